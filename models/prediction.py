"""Predictions of the streaming models for one series, shared by the update and the forecasts. Nothing here mutates."""

import math

from pagecast.models import calendar
from pagecast.models.calendar import DAYS_PER_WEEK
from pagecast.models.components import calendar_effects, daily, profiles, residuals
from pagecast.models.config import ModelConfig
from pagecast.models.detection.alarms import Observation
from pagecast.models.estimators import holt_winters, kalman
from pagecast.models.jit import inline
from pagecast.models.numerics import to_views
from pagecast.models.state import State
from pagecast.models.types import Record

UNOBSERVED_SEASON_VARIANCE = 0.35  # prior variance of an unobserved seasonal slot, and of an event day


@inline
def predict_baseline(state: State, row: int, bucket_time: Record, config: ModelConfig) -> float:
    """Return a series' forecast for the next bucket in log(1 + views), before the autoregressive correction."""
    value = holt_winters.predict_value(state.holt_winters[row], state.season[row], bucket_time, config)
    return value + float(state.daily[row].model_offset)


@inline
def compute_prior_variance(hw_state: Record, config: ModelConfig) -> float:
    """Return the extra forecast variance due to unobserved seasonal slots.

    Args:
        hw_state: `holt_winters.STATE` record of the series.
        config: Constants of the step and the model.

    Returns:
        Variance of log(1 + views): constant during the first cycle, then decaying within each new weekday; 0 after one
        week of observations.
    """
    if hw_state.observation_count < config.cycle_length:
        return UNOBSERVED_SEASON_VARIANCE
    if hw_state.observation_count < DAYS_PER_WEEK * config.buckets_per_day:
        return float(UNOBSERVED_SEASON_VARIANCE / (1 + hw_state.observations_today) ** 2)
    return 0.0


@inline
def build_observation(state: State, row: int, bucket_time: Record, config: ModelConfig, views: float) -> Observation:
    """Return the next bucket's views together with the series' one-step forecast and its variances.

    Args:
        state: State of all series.
        row: Row of the series.
        bucket_time: `BUCKET_TIME` record of the bucket.
        config: Constants of the step and the model.
        views: Views in the bucket; NaN if missing.
    """
    hw_state = state.holt_winters[row]
    residual_state = state.residuals[row]
    baseline = predict_baseline(state, row, bucket_time, config)
    expected = max(baseline + residuals.predict_residual(residual_state), 0.0)
    expected_views = to_views(expected)
    variance_factor = profiles.get_variance_factor(state.profiles[row], state.hourly_profiles[row], bucket_time)
    return Observation(
        views=views / bucket_time.exposure,
        expected_views=expected_views,
        correction=expected - max(baseline, 0.0),
        level=float(hw_state.level),
        variance=residuals.predict_variance(residual_state, expected_views) * variance_factor,
        prior_variance=compute_prior_variance(hw_state, config) + float(state.daily[row].calendar_effect_variance),
        surge_allowed=not calendar.get_day(config.calendar, bucket_time.day).is_event,
    )


@inline
def predict_calendar_effect(state: State, row: int, config: ModelConfig, day: int) -> float:
    """Return the effect of holidays, events and monthly or yearly peaks on a day, in log(1 + views).

    Args:
        state: State of all series.
        row: Row of the series.
        config: Constants of the step and the model.
        day: The target day, in days since 1970; not before the open day.
    """
    daily_state = state.daily[row]
    effect = calendar_effects.estimate_effect(
        daily_state, state.daily_history[row], state.season[row], config.calendar, day
    )
    return effect + calendar_effects.get_event_correction(daily_state, config.calendar, day)


@inline
def predict_model_offset(state: State, row: int, config: ModelConfig, day: int) -> float:
    """Return the selected model's forecast for a day minus that of Holt-Winters, in log(1 + views).

    The calendar effect is not included.

    Args:
        state: State of all series.
        row: Row of the series.
        config: Constants of the step and the model.
        day: The target day, in days since 1970; not before the open day.
    """
    daily_state = state.daily[row]
    days_ahead = day - daily_state.current_day
    day_of_year = calendar.get_day(config.calendar, day).day_of_year
    # Below a daily step Holt-Winters learns each new weekday within an hour, so the filter is unused for a week.
    kalman_ready = daily_state.observed_days >= (1 if config.buckets_per_day == 1 else DAYS_PER_WEEK)
    kalman_forecast = kalman.predict_ahead(state.kalman[row].estimate, days_ahead) if kalman_ready else math.nan
    weekday = calendar.get_weekday(day)
    weekday_effect = holt_winters.get_weekday_effect(state.holt_winters[row], state.season[row], weekday, config)
    return daily.compute_model_offset(
        daily_state, state.daily_history[row], config, days_ahead, day_of_year, weekday_effect, kalman_forecast
    )
