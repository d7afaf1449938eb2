"""Scalar and vector primitives for kernels."""

import math
from functools import partial

from pagecast.models.jit import inline
from pagecast.models.types import Floats


@partial(inline, fastmath={"reassoc", "contract"})
def dot(left: Floats, right: Floats) -> float:
    """Return the dot product over the length of `left`. Terms are added in any order, so that the loop vectorizes."""
    total = 0.0
    for index in range(len(left)):
        total += left[index] * right[index]
    return total


@inline
def to_log(views: float) -> float:
    """Return log(1 + views). `log1p` takes four times as long, for precision that counts do not need."""
    return math.log(1.0 + views)


@inline
def to_views(value: float) -> float:
    """Convert a `value` in log(1 + views) to views."""
    return math.exp(value) - 1.0


@inline
def clip_magnitude(value: float, limit: float) -> float:
    """Return `value` clipped to the range from `-limit` to `limit`."""
    return min(max(value, -limit), limit)


@inline
def minmod(first: float, second: float) -> float:
    """Return the argument of smaller magnitude if both have the same sign; 0 if they do not, or if one is NaN."""
    return (first if abs(first) < abs(second) else second) if first * second > 0 else 0.0


@inline
def insert_sorted(sorted_values: Floats, length: int, value: float) -> None:
    """Insert `value` into the ascending prefix `sorted_values[:length]`, which grows by one element."""
    while length and sorted_values[length - 1] > value:
        sorted_values[length] = sorted_values[length - 1]
        length -= 1
    sorted_values[length] = value


@inline
def compute_quantile(sorted_values: Floats, length: int, probability: float) -> float:
    """Return a linearly interpolated quantile of the ascending prefix `sorted_values[:length]`; NaN if it is empty."""
    if length == 0:
        return math.nan
    position = probability * (length - 1)
    lower = int(position)
    upper = min(lower + 1, length - 1)
    return float(sorted_values[lower] + (position - lower) * (sorted_values[upper] - sorted_values[lower]))


@inline
def sort_pair(first: float, second: float) -> tuple[float, float]:
    """Return the two values in ascending order, without branching."""
    return min(first, second), max(first, second)


@inline
def compute_median_of_seven(values: Floats) -> float:
    """Return the median of `values[:7]`, with a branchless selection network."""
    # The minimum and maximum of the first five values cannot be the median. Keep the other three.
    low_1, high_1 = sort_pair(values[0], values[1])
    low_2, high_2 = sort_pair(values[2], values[3])
    minimum, middle_1 = sort_pair(low_1, low_2)
    middle_2, maximum = sort_pair(high_1, high_2)
    middle_3 = max(min(values[4], maximum), minimum)
    # Of those three and the sixth value, keep the middle two.
    low_1, high_1 = sort_pair(middle_2, middle_1)
    low_2, high_2 = sort_pair(middle_3, values[5])
    low, high = sort_pair(max(low_1, low_2), min(high_1, high_2))
    return float(max(low, min(high, values[6])))
