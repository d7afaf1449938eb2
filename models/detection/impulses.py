"""The onset test: an impulse starts at the first score past a threshold, and is excluded from the estimators."""

import math

from pagecast.models.config import ModelConfig
from pagecast.models.jit import inline
from pagecast.models.types import Record, Records, create_record_dtype

STARTED, ENDED, SHIFTED = range(3)  # statuses of an impulse or alarm; SHIFTED is a close by a level shift
STATUS_NAMES = ("started", "ended", "shifted")  # by status, as published
END_THRESHOLD = 2.0  # score below which a bucket is normal again
SHIFT_REVERSAL_DAYS = 28  # how long a level shift can be reverted
LOG_LENGTH = 5  # impulses kept per series

STATE = create_record_dtype(
    length="i4",  # buckets in the open impulse
    sign="i1",  # 1 in a surge, -1 in a drop, else 0
    recent_error="f4",  # EWMA of the errors in the open impulse
    mean_error="f4",  # their mean
    shift_reversal="f4",  # the level change that would revert the last shift
    shift_day="i4",  # day of that shift
    impulse_count="i4",  # impulses so far; modulo LOG_LENGTH, the index of the newest log entry
)
LOG_ENTRY = create_record_dtype(
    bucket="i4",  # first bucket of the impulse
    length="i4",  # in buckets; 0 in an unused entry
    views="f4",  # total views
    expected="f4",  # total expected views
)


@inline
def log_bucket(state: Record, log: Records, bucket: int, views: float, expected_views: float) -> None:
    """Add a bucket to the open impulse's entry in `log`, starting one if needed. Call it before `extend_impulse`.

    Args:
        state: Impulse `STATE` record of the series.
        log: Ring buffer of `LOG_ENTRY` records, shape (LOG_LENGTH,).
        bucket: Bucket number.
        views: Observed views.
        expected_views: Expected views.
    """
    state.impulse_count += state.length == 0
    entry = log[state.impulse_count % LOG_LENGTH]
    if state.length == 0:
        entry.bucket = bucket
        entry.views = 0
        entry.expected = 0
    entry.length = state.length + 1
    entry.views += views
    entry.expected += expected_views


@inline
def has_ended(state: Record, score: float) -> bool:
    """Return whether an impulse is open and the bucket's `score` is below `END_THRESHOLD` in its direction."""
    return bool(state.sign != 0 and score * state.sign < END_THRESHOLD)


@inline
def extend_impulse(state: Record, config: ModelConfig, error: float) -> None:
    """Add one bucket, whose `error` is in log(1 + views), to the length and mean errors of the open impulse."""
    state.length += 1
    state.mean_error += (error - state.mean_error) / state.length
    state.recent_error += (error - state.recent_error) * max(1 / state.length, 4 / config.min_shift_buckets)


@inline
def is_level_shift(state: Record, config: ModelConfig) -> bool:
    """Return whether the open impulse has lasted `min_shift_buckets`, or three times that if it is decaying."""
    is_steady = abs(state.recent_error) > 0.8 * abs(state.mean_error)
    return bool(state.length >= config.min_shift_buckets * (1 if is_steady else 3))


@inline
def close_impulse(state: Record) -> None:
    """Reset an impulse `STATE` record to having no open impulse."""
    state.sign = 0
    state.length = 0
    state.recent_error = 0
    state.mean_error = 0


@inline
def is_shift_reversal(state: Record, day: int, error: float) -> bool:
    """Return whether an error returns the series to its level before a recent shift, as when a long outage ends.

    Args:
        state: Impulse `STATE` record of the series.
        day: Day of the bucket, in days since 1970.
        error: Observed minus expected log(1 + views).
    """
    is_recent = day - state.shift_day <= SHIFT_REVERSAL_DAYS
    return bool(is_recent and abs(error - state.shift_reversal) < 0.4 * abs(state.shift_reversal))


@inline
def predict_remaining_surge(state: Record, steps_ahead: int) -> float:
    """Return the part of an open surge that is expected to remain `steps_ahead` buckets later, in log(1 + views).

    A longer surge decays more slowly. The result is 0 in a drop, which carries no information about demand.
    """
    if state.sign <= 0:
        return 0.0
    return float(state.recent_error * math.exp(-steps_ahead / (state.length - 0.75)))
