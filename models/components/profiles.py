"""Variance by weekday and hour, and levels and hourly effects at other time scales than those of Holt-Winters."""

from pagecast.models.calendar import DAYS_PER_WEEK
from pagecast.models.config import ModelConfig
from pagecast.models.jit import inline
from pagecast.models.types import Record, Records, create_record_dtype

LEVEL_COUNT = 5  # number of recent levels
VARIANCE_GAIN = 0.025  # per occurrence of a weekday or hour
FAST_HOUR_GAIN = 0.3  # per day
SLOW_HOUR_GAIN = 0.02  # per day
INTERVAL_WIDTH_GAIN = 0.02  # per bucket
INTERVAL_MISS_RATE = 0.2  # target fraction of values outside the 80% interval
INTERVAL_Z_SCORE = 1.2816  # half-width of a normal 80% interval

STATE = create_record_dtype(
    recent_levels=f"({LEVEL_COUNT},)f4",  # EWMAs with memories from one bucket to about a day, impulses included
    weekday_variance_excess=f"({DAYS_PER_WEEK},)f4",  # each weekday's error variance over that of the series, minus 1
    interval_width_excess="f4",  # width that covers 80% of the errors over that of a normal, minus 1
)
HOUR = create_record_dtype(
    variance_excess="f4",  # this hour's error variance over that of the series, minus 1
    fast_effect="f4",  # fast EWMA of this hour's deviation from the day's level
    slow_effect="f4",  # slow EWMA of the same
    zero_fraction="f4",  # fraction of this hour's buckets with no views
)


@inline
def get_variance_factor(state: Record, hours: Records, bucket_time: Record) -> float:
    """Return the factor on the series' error variance for the weekday and hour of a bucket.

    Args:
        state: Profile `STATE` record of the series.
        hours: Its `HOUR` records, shape (hour_slot_count,); empty at a daily step.
        bucket_time: `BUCKET_TIME` record of the bucket.
    """
    hour_factor = 1 + hours[bucket_time.hour_slot].variance_excess if len(hours) else 1.0
    return float((1 + state.weekday_variance_excess[bucket_time.weekday]) * hour_factor)


@inline
def update_variance_factors(
    state: Record, hours: Records, bucket_time: Record, config: ModelConfig, squared_z_score: float
) -> None:
    """Update the variance factors of the bucket's weekday and hour, and the interval width, with one error.

    Args:
        state: Profile `STATE` record of the series.
        hours: Its `HOUR` records, shape (hour_slot_count,); empty at a daily step.
        bucket_time: `BUCKET_TIME` record of the bucket.
        config: Constants of the step and the model.
        squared_z_score: The squared error over its predicted variance, including the current factors.
    """
    relative_error = min(squared_z_score, 9.0) - 1
    weekday_excess = state.weekday_variance_excess[bucket_time.weekday]
    weekday_update = (1 + weekday_excess) * relative_error * VARIANCE_GAIN / config.buckets_per_day
    state.weekday_variance_excess[bucket_time.weekday] = _clip_variance_excess(weekday_excess + weekday_update)
    if len(hours):
        hour = hours[bucket_time.hour_slot]
        hour_update = (1 + hour.variance_excess) * relative_error * VARIANCE_GAIN * len(hours) / config.buckets_per_day
        hour.variance_excess = _clip_variance_excess(hour.variance_excess + hour_update)
    is_outside = squared_z_score > (INTERVAL_Z_SCORE * (1 + state.interval_width_excess)) ** 2
    width_excess = state.interval_width_excess + INTERVAL_WIDTH_GAIN * (is_outside - INTERVAL_MISS_RATE)
    state.interval_width_excess = min(max(width_excess, -0.4), 0.6)


@inline
def update_recent_levels(state: Record, config: ModelConfig, value: float, is_first: bool) -> None:
    """Update the EWMAs in `state.recent_levels`, from the fastest to the slowest, with one bucket.

    Args:
        state: Profile `STATE` record of the series.
        config: Constants of the step and the model.
        value: log(1 + views) minus the seasonal and calendar effects.
        is_first: Whether this is the first observation, which initializes every level.
    """
    gain = 1.0
    for index in range(LEVEL_COUNT):
        state.recent_levels[index] += (value - state.recent_levels[index]) * (1.0 if is_first else gain)
        gain *= config.level_gain_ratio


@inline
def update_hour(hour: Record, config: ModelConfig, deviation: float, is_zero: bool, day_count: int) -> None:
    """Update the fast and slow effects and the zero fraction of one hour of the day with one bucket.

    Args:
        hour: The `HOUR` record to update.
        config: Constants of the step and the model.
        deviation: log(1 + views) minus the level and the weekday effect.
        is_zero: Whether the bucket had no views.
        day_count: Whole days observed so far; at least 1.
    """
    bucket_weight = config.hour_slot_count / config.buckets_per_day
    hour.fast_effect += (deviation - hour.fast_effect) * max(FAST_HOUR_GAIN, 1 / day_count) * bucket_weight
    hour.slow_effect += (deviation - hour.slow_effect) * max(SLOW_HOUR_GAIN, 1 / day_count) * bucket_weight
    hour.zero_fraction += (is_zero - hour.zero_fraction) * max(2 * SLOW_HOUR_GAIN, 1 / day_count) * bucket_weight


@inline
def _clip_variance_excess(excess: float) -> float:
    """Clip a variance factor minus 1, so that the factor stays between 0.2 and 9."""
    return min(max(excess, -0.8), 8.0)
