"""What finite input shows about time: its step, its outlying timestamps, and how far it is complete."""

import math

import numpy as np
import polars as pl

from pagecast.models.types import Floats, Ints
from pagecast.stream.core.buckets import Buckets
from pagecast.stream.core.records import select_records
from pagecast.stream.core.settings import DAY_S, HOUR_S, MINUTE_S

YEAR_S = 366 * DAY_S


def find_inlier_range(times_s: Ints, weights: Ints | Floats) -> tuple[int, int]:
    """Return the first and last time that is not in a small cluster far from the rest.

    Args:
        times_s: Distinct Unix times in ascending order; at least one.
        weights: The number of records or views at each time.
    """
    gaps_s = np.diff(times_s)
    total_weight = weights.sum()
    weight_before = np.cumsum(weights)[:-1]
    minority_weight = np.minimum(weight_before, total_weight - weight_before)  # on the lighter side of each gap
    isolates_few = minority_weight <= min(max(3, total_weight / 1000), total_weight / 4)
    typical_gaps_s = gaps_s[~isolates_few & (gaps_s < 5 * YEAR_S)]
    max_gap_s = 12.0 * DAY_S
    if len(typical_gaps_s):
        median_s, p99_s, longest_s = np.quantile(typical_gaps_s, [0.5, 0.99, 1])
        # The longer the input has gone without a pause, the shorter the gap that makes an outlier.
        covered_s = typical_gaps_s.sum()
        floor_s = np.interp(covered_s, [3 * HOUR_S, 12 * HOUR_S, 2 * DAY_S], [16 * HOUR_S, 6 * HOUR_S, HOUR_S])
        max_gap_s = max(floor_s, 12 * median_s, 3 * p99_s, min(2 * longest_s, 20 * HOUR_S))
        # Traffic that resumes steadily after a pause is not an outlier.
        for index in np.flatnonzero(isolates_few & (gaps_s > max_gap_s) & (gaps_s < YEAR_S)):
            is_trailing = 2 * weight_before[index] > total_weight
            cluster_s = times_s[index + 1 : index + 4] if is_trailing else times_s[max(index - 2, 0) : index + 1]
            is_steady = len(cluster_s) == 3 and np.diff(cluster_s).max() <= max_gap_s
            isolates_few[index] = not (is_steady and np.ptp(cluster_s) >= max(2 * median_s, 10 * MINUTE_S))
    is_decades_apart = (2 * minority_weight < total_weight) & (minority_weight <= 1000) & (gaps_s > 10 * YEAR_S)
    cuts = np.flatnonzero((isolates_few & (gaps_s > max_gap_s)) | is_decades_apart)
    is_leading = 2 * weight_before[cuts] < total_weight
    first_index = cuts[is_leading].max(initial=-1) + 1
    last_index = cuts[~is_leading].min(initial=len(times_s) - 1)
    return int(times_s[first_index]), int(times_s[last_index])


def find_last_plausible_time(times_s: Ints, weights: Ints | Floats, max_time_s: int) -> int:
    """Return the last time, leaving out a minority that lies past `max_time_s` and does not continue the others.

    Args:
        times_s: Distinct Unix times in ascending order.
        weights: The number of records at each time.
        max_time_s: The wall clock, plus the tolerance for clock skew.
    """
    past_count = int(np.searchsorted(times_s, max_time_s, side="right"))
    if not 1 < past_count < len(times_s) or weights[past_count:].sum() >= weights[:past_count].sum():
        return int(times_s[-1])
    gaps_s = np.diff(times_s[:past_count])
    max_gap_s = max(HOUR_S / 4, 12 * np.median(gaps_s), min(2 * gaps_s.max(), 20 * HOUR_S))
    return int(times_s[past_count - 1 if times_s[past_count] - times_s[past_count - 1] > max_gap_s else -1])


def infer_step(records: pl.DataFrame, timezone: str) -> int | None:
    """Return the largest divisor of a day, in seconds, that divides the common gaps between the times of counts.

    Gaps are taken in UTC and in `timezone`. The result is None if it would be under a minute, or if `records` is empty
    or has raw events. A single time gives one day if it is a local midnight, else None.
    """
    if records.is_empty() or not records["is_count"].all():
        return None
    times_s = records["time"].unique().sort().to_numpy()
    local_times_s = Buckets(DAY_S, timezone).to_local_times(times_s)
    if len(times_s) == 1:
        return DAY_S if local_times_s[0] % DAY_S == 0 else None
    steps_s = []
    for axis_s in times_s, local_times_s:  # Hours are evenly spaced in UTC, and days in local time.
        gaps_s, occurrences = np.unique(np.diff(axis_s), return_counts=True)
        common_gaps_s = gaps_s[occurrences >= occurrences.max() / 20]
        steps_s.append(math.gcd(DAY_S, *common_gaps_s.tolist()))
    return max(steps_s) if max(steps_s) >= MINUTE_S else None


def are_whole_bucket_counts(records: pl.DataFrame, buckets: Buckets) -> bool:
    """Return whether all `records` are counts, and at least 90% of their distinct times are bucket starts."""
    times_s = records["time"].unique().to_numpy()
    is_aligned = buckets.get_start_times(buckets.get_buckets(times_s)) == times_s
    return records["is_count"].all() and bool(is_aligned.mean() >= 0.9)


def find_complete_time(records: pl.DataFrame, buckets: Buckets) -> int | None:
    """Return the Unix time before which finite input is complete, or None if it has no usable time.

    The last bucket of raw events, or of counts finer than the step, is not complete.
    """
    ends_s = records.filter("is_mark", pl.col("reason").is_null())["time"].to_list()
    views = select_records(records)
    if len(views):
        newest_s = int(views["time"].to_numpy().max())
        last_bucket = buckets.get_bucket(newest_s)
        is_complete = buckets.get_start_time(last_bucket) == newest_s and are_whole_bucket_counts(views, buckets)
        ends_s.append(buckets.get_start_time(last_bucket + 1) if is_complete else newest_s)
    return max(ends_s, default=None)
