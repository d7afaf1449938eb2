"""Li and Moore's impulse rule, which repairs the Holt-Winters state after an impulse has ended.

z = |e| / (trimmed deviation of the previous 50 errors). Two errors of opposite signs, with z > 2.5 and at most 9 steps
apart, bound an impulse. With W = 10:

    s[v] = s[v - d] for the last W steps        l[t] = (l[t - W] + x[t] - s[t]) / 2

The first formula reverts the last W seasonal updates. The second is a gain of 1/2 per day, so it scales with the step.
"""

from pagecast.models.jit import inline
from pagecast.models.numerics import sort_pair
from pagecast.models.types import Floats, Record, create_record_dtype

ERROR_COUNT = 50  # errors in the trimmed deviation
TRIMMED_COUNT = 5  # the largest of them, which are left out
WINDOW = 10  # W, in buckets
Z_THRESHOLD = 2.5  # z above which an error is an outlier

STATE = create_record_dtype(
    capped_sum="f8",  # sum of `squared_errors`, each limited to `cap`
    cap="f4",  # the largest square that the trim kept when it was last computed
    step_count="i4",  # updates recorded
    last_positive_step="i4",  # `step_count` at the latest positive outlier
    last_negative_step="i4",  # `step_count` at the latest negative outlier
    squared_errors=f"({ERROR_COUNT},)f4",  # ring buffer, indexed by step
    level_updates=f"({WINDOW},)f4",  # ring buffer of the changes to the level
    season_updates=f"({WINDOW},)f4",  # ring buffer of the changes to the season
    slots=f"({WINDOW},)i2",  # season index of each of those changes
)


@inline
def record_update(state: Record, error: float, slot: int, level_update: float, season_update: float) -> bool:
    """Record one Holt-Winters update in `state`, and test whether its error ends an impulse.

    Args:
        state: Repair `STATE` record of the series.
        error: One-step error in log(1 + views).
        slot: Season index of the current bucket.
        level_update: The change that the update made to the level.
        season_update: The change that it made to `season[slot]`.

    Returns:
        Whether the error is an outlier that follows one of the opposite sign within `WINDOW` steps.
    """
    is_outlier = state.step_count >= ERROR_COUNT and _is_outlier(state, error * error)
    error_index = state.step_count % ERROR_COUNT
    state.capped_sum -= min(state.squared_errors[error_index], state.cap)
    state.squared_errors[error_index] = error * error
    state.capped_sum += min(state.squared_errors[error_index], state.cap)
    update_index = state.step_count % WINDOW
    state.level_updates[update_index] = level_update
    state.season_updates[update_index] = season_update
    state.slots[update_index] = slot
    state.step_count += 1
    if not is_outlier:
        return False
    if error > 0:
        state.last_positive_step = state.step_count
    else:
        state.last_negative_step = state.step_count
    return bool(abs(state.last_positive_step - state.last_negative_step) < WINDOW)


@inline
def revert_updates(state: Record, level: float, season: Floats, slot: int, value: float, buckets_per_day: int) -> float:
    """Revert the last `WINDOW` Holt-Winters updates in `season`, clear them in `state`, and return the repaired level.

    Args:
        state: Repair `STATE` record of the series.
        level: Current Holt-Winters level.
        season: Season vector of the series, shape (season_length,).
        slot: Season index of the current bucket.
        value: The bucket's log(1 + views) minus all seasonal effects except `season[slot]`.
        buckets_per_day: Scales the step that the reverted level takes toward `value`.
    """
    for index in range(WINDOW):
        level -= state.level_updates[index]
        season[state.slots[index]] -= state.season_updates[index]
        state.level_updates[index] = 0
        state.season_updates[index] = 0
    level_update = float(value - season[slot] - level) / (2 * buckets_per_day)
    state.level_updates[(state.step_count - 1) % WINDOW] = level_update
    return level + level_update


@inline
def _is_outlier(state: Record, squared_error: float) -> bool:
    """Return whether an error exceeds `Z_THRESHOLD` trimmed deviations. May refresh `state.cap` and its sum."""
    limit = squared_error * (ERROR_COUNT - TRIMMED_COUNT) / Z_THRESHOLD**2
    # For any c, sum(min(e^2, c)) - 5 c is at most the trimmed sum, and equal when c is the largest square kept.
    # So the previous cap decides nearly every step, and the exact one is rarely needed.
    if limit <= state.capped_sum - TRIMMED_COUNT * state.cap:
        return False
    if _count_squares_above(state, state.cap) != TRIMMED_COUNT:
        state.cap = _find_sixth_largest_square(state)
    state.capped_sum = 0
    for square in state.squared_errors:
        state.capped_sum += min(square, state.cap)
    return bool(limit > state.capped_sum - TRIMMED_COUNT * state.cap + 1e-9)


@inline
def _count_squares_above(state: Record, threshold: float) -> int:
    """Return how many of the stored squared errors exceed `threshold`."""
    count = 0
    for index in range(ERROR_COUNT):
        count += state.squared_errors[index] > threshold
    return count


@inline
def _find_sixth_largest_square(state: Record) -> float:
    """Return the sixth largest stored squared error, by branchless insertion into the six largest so far."""
    zero = state.cap - state.cap  # in single precision
    first = zero
    second = zero
    third = zero
    fourth = zero
    fifth = zero
    sixth = zero
    for index in range(ERROR_COUNT):
        square = state.squared_errors[index]
        square, first = sort_pair(first, square)
        square, second = sort_pair(second, square)
        square, third = sort_pair(third, square)
        square, fourth = sort_pair(fourth, square)
        square, fifth = sort_pair(fifth, square)
        sixth = max(sixth, square)
    return float(sixth)
