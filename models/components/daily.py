"""Daily state: about two years of daily values, the yearly season, and each model's offset from Holt-Winters.

A day's value is the mean over its buckets of log(1 + views) minus the intraday season. Buckets inside an impulse or on
a day with a calendar effect are excluded: they are stored, but do not update the estimators.
"""

import math

from pagecast.models.calendar import DAYS_PER_WEEK, DAYS_PER_YEAR
from pagecast.models.config import AUTO, ESSF, KALMAN, ModelConfig
from pagecast.models.jit import inline
from pagecast.models.types import Record, create_record_dtype

TWO_YEARS_DAYS = 2 * DAYS_PER_YEAR + 1  # enough even if the two years contain a leap day
# Two years plus the preceding month, which is the baseline of the features two years back.
HISTORY_DAYS = 110 * DAYS_PER_WEEK
QUANTIZATION_STEP = 1 / 900  # of the 16-bit values, in log(1 + views); they reach 6 x 10^15 views
SLOW_LEVEL_GAIN = 0.02  # per day; also that of the mean squared error
LEVEL_VARIANCE_GAIN = 0.005  # per day
TREND_DAMPING_DAYS = 90  # time constant over which the trend of `essf` decays

STATE = create_record_dtype(
    age_days="i4",  # days closed since the first observation
    observed_days="i4",  # those among them that updated the estimators
    current_day="i8",  # the open day, in days since 1970
    refit_due="?",  # a refit must run before the next bucket
    bucket_count="i4",  # today's included buckets
    value_sum="f8",  # sum of their values minus the intraday season
    excluded_bucket_count="i4",  # today's excluded buckets
    excluded_value_sum="f8",  # sum of their values minus the intraday season
    opening_level="f8",  # Holt-Winters level at the start of today
    model_offset="f8",  # the selected model's forecast for today minus that of Holt-Winters
    slow_level="f8",  # slow EWMA of the daily values, without the weekly and yearly seasons
    level_variance="f4",  # mean squared distance between the Holt-Winters level and `slow_level`
    yearly_in_level="f4",  # the part of the Holt-Winters level that is due to the yearly season
    trend="f4",  # slope per day, from the last ESSF fit
    mean_squared_error="f4",  # of the one-day-ahead errors
    has_calendar_effect="?",  # today is an event or a recurring peak, so it does not update the season
    calendar_effect="f4",  # today's expected effect, which is included in `model_offset`
    calendar_effect_variance="f4",  # uncertainty of that effect
    event_correction="f4",  # how far the event in progress has exceeded its forecast
)
HISTORY = create_record_dtype(
    # Ring buffer of quantized values, indexed by day modulo HISTORY_DAYS. 0 is missing; negative is excluded.
    daily_values=f"({HISTORY_DAYS},)i2",
    yearly_season=f"({DAYS_PER_YEAR},)i2",  # by day of the year, in units of QUANTIZATION_STEP
)


@inline
def accumulate_bucket(state: Record, value: float, excluded: bool) -> None:
    """Add one bucket to today's sums in `state`.

    Args:
        state: Daily `STATE` record of the series.
        value: log(1 + views) minus the intraday season.
        excluded: Whether the bucket is inside an impulse or on a day with a calendar effect.
    """
    if excluded:
        state.excluded_bucket_count += 1
        state.excluded_value_sum += value
    else:
        state.bucket_count += 1
        state.value_sum += value


@inline
def close_day(state: Record, history: Record, bucket_time: Record, config: ModelConfig) -> float:
    """Store today's value in `history`, reset the sums in `state`, and advance it to the next day.

    The day's value is a mean per bucket: that of log(1 + views), less the intraday season, over the included buckets.
    If under half are included, `history` gets the negated mean of all observed buckets, or 0 if under half were
    observed.

    Args:
        state: Daily `STATE` record of the series.
        history: `daily.HISTORY` record of the series.
        bucket_time: `BUCKET_TIME` record of the day's last bucket.
        config: Constants of the step and the model.

    Returns:
        The day's value in log(1 + views), or NaN if most of its buckets were missing or excluded.
    """
    value = math.nan
    stored = 0
    observed_count = state.bucket_count + state.excluded_bucket_count
    if 2 * state.bucket_count >= config.buckets_per_day:
        value = state.value_sum / state.bucket_count
        stored = _quantize_value(value)
    elif 2 * observed_count >= config.buckets_per_day:
        stored = -_quantize_value((state.value_sum + state.excluded_value_sum) / observed_count)
    history.daily_values[bucket_time.day % HISTORY_DAYS] = stored
    state.bucket_count = 0
    state.excluded_bucket_count = 0
    state.value_sum = 0
    state.excluded_value_sum = 0
    state.age_days += 1
    state.current_day = bucket_time.day + 1
    return value


@inline
def _quantize_value(value: float) -> int:
    """Encode a day's `value`, in log(1 + views), as an integer from 1 to 32,767; 0 is reserved for a missing day."""
    return min(max(round(value / QUANTIZATION_STEP), 0), 32_766) + 1


@inline
def get_value(history: Record, day: int) -> float:
    """Return the stored log(1 + views) of `day`, in days since 1970, even if it was excluded; NaN if it is missing.

    `day` must be among the last `HISTORY_DAYS` closed days: any other reads a different day's slot of the ring buffer.
    """
    stored = history.daily_values[day % HISTORY_DAYS]
    return float((abs(stored) - 1) * QUANTIZATION_STEP) if stored != 0 else math.nan


@inline
def is_included(history: Record, day: int) -> bool:
    """Return whether `day`, in days since 1970, is stored in `history` and was not excluded from the estimators."""
    return bool(history.daily_values[day % HISTORY_DAYS] > 0)


@inline
def is_excluded(history: Record, day: int) -> bool:
    """Return whether `day`, in days since 1970, is stored in `history` as an impulse or a calendar effect."""
    return bool(history.daily_values[day % HISTORY_DAYS] < 0)


@inline
def get_yearly_effect(history: Record, day_of_year: int) -> float:
    """Return the yearly season on `day_of_year` (0 to 364), in log(1 + views)."""
    return float(history.yearly_season[day_of_year] * QUANTIZATION_STEP)


@inline
def update_statistics(state: Record, level: float, value: float, yearly_effect: float, level_gain: float) -> None:
    """Update the slow level, the error variance and the level variance in `state` with one closed day.

    Args:
        state: Daily `STATE` record of the series.
        level: Holt-Winters level at the end of the day.
        value: The day's log(1 + views) minus its weekday effect and `yearly_effect`.
        yearly_effect: The yearly season on that day.
        level_gain: Gain per day of the Holt-Winters level, at which that level absorbs the yearly season.
    """
    state.observed_days += 1
    error = value + state.yearly_in_level - state.opening_level if state.observed_days > 1 else 0.0
    gain = max(SLOW_LEVEL_GAIN, 1 / state.observed_days)
    state.mean_squared_error += gain * (error * error - state.mean_squared_error)
    state.slow_level += gain * (value - state.slow_level)
    state.yearly_in_level += level_gain * (yearly_effect - state.yearly_in_level)
    distance = level - state.yearly_in_level - state.slow_level
    variance_gain = max(LEVEL_VARIANCE_GAIN, 1 / state.observed_days)
    state.level_variance += variance_gain * (min(distance * distance, 1.0) - state.level_variance)


@inline
def compute_model_offset(
    state: Record,
    history: Record,
    config: ModelConfig,
    days_ahead: int,
    day_of_year: int,
    weekday_effect: float,
    kalman_forecast: float,
) -> float:
    """Return the selected model's forecast for a day minus that of Holt-Winters, in log(1 + views).

    For `auto` the forecast is a fixed mix of the three streaming models, not the ensemble network.

    Args:
        state: Daily `STATE` record of the series.
        history: `daily.HISTORY` record of the series.
        config: Constants of the step and the model.
        days_ahead: Days from the open day to the target day.
        day_of_year: The target day's day of the year, 0 to 364.
        weekday_effect: Holt-Winters effect of the target day's weekday.
        kalman_forecast: The Kalman filter's forecast for the target day, or NaN if it has none yet.
    """
    level = float(state.opening_level)
    kalman_offset = 0.0 if math.isnan(kalman_forecast) else kalman_forecast - level - weekday_effect
    if config.model == KALMAN:
        return kalman_offset
    if config.model == ESSF:
        trend = state.trend * TREND_DAMPING_DAYS * (1 - math.exp(-(days_ahead + 1) / TREND_DAMPING_DAYS))
        return float(get_yearly_effect(history, day_of_year) - state.yearly_in_level + trend)
    if config.model != AUTO or math.isnan(kalman_forecast):
        return 0.0
    # The weight of the Holt-Winters level falls with the horizon, in favor of the filter and the slow level.
    level_weight = 0.1 + 0.6 / (1 + days_ahead / 7)
    slow_offset = 0.5 * (kalman_offset + state.slow_level - level)
    yearly_effect = get_yearly_effect(history, day_of_year)
    return float(yearly_effect - level_weight * state.yearly_in_level + (1 - level_weight) * slow_offset)
