"""Additive Holt-Winters without a slope, in error-correction form:

    e = x - l - s        l <- l + a e        s <- s + g (1 - a) e

Gains are per day or per cycle, whatever the step. A new series uses running means, so that its initial values have no
lasting weight. Below a daily step the season is a sum: weekday + time of day + hour of the week.
"""

import math
from functools import partial

import numpy as np

from pagecast.models.calendar import DAYS_PER_WEEK
from pagecast.models.config import ModelConfig
from pagecast.models.jit import inline
from pagecast.models.types import Floats, Record, create_record_dtype

LEVEL_GAIN = 0.2  # per day
WEEKDAY_GAIN = 0.05  # per week
TIME_OF_DAY_GAIN = 0.08  # per day
HOUR_OF_WEEK_GAIN = 0.06  # per week

STATE = create_record_dtype(
    level="f8",  # in log(1 + views)
    observation_count="i8",  # buckets that have updated the state
    observations_today="i4",  # those of the current day, not counting the first cycle
)


@inline
def has_full_cycle(state: Record, config: ModelConfig) -> bool:
    """Return whether the series has observed one full seasonal cycle, after which its season is valid."""
    return bool(state.observation_count >= config.cycle_length)


@inline
def get_weekday_effect(state: Record, season: Floats, weekday: int, config: ModelConfig) -> float:
    """Return the seasonal effect of `weekday` (Monday is 0) in log(1 + views); 0 during the first cycle."""
    return float(season[weekday]) if has_full_cycle(state, config) else 0.0


@inline
def get_intraday_effect(state: Record, season: Floats, bucket_time: Record, config: ModelConfig) -> float:
    """Return a bucket's time-of-day plus hour-of-week effect.

    Args:
        state: Holt-Winters `STATE` record of the series.
        season: Season vector of the series, shape (season_length,).
        bucket_time: `BUCKET_TIME` record of the bucket.
        config: Constants of the step and the model.

    Returns:
        The effect in log(1 + views); 0 at a daily step and during the first cycle.
    """
    if config.buckets_per_day == 1 or not has_full_cycle(state, config):
        return 0.0
    return float(season[bucket_time.cycle_slot] + season[bucket_time.week_slot])


@inline
def predict_value(state: Record, season: Floats, bucket_time: Record, config: ModelConfig) -> float:
    """Return the Holt-Winters forecast of a bucket, level plus seasonal effects, in log(1 + views)."""
    weekday_effect = get_weekday_effect(state, season, bucket_time.weekday, config)
    return float(state.level) + weekday_effect + get_intraday_effect(state, season, bucket_time, config)


@inline
def update_state(state: Record, season: Floats, bucket_time: Record, config: ModelConfig, value: float) -> None:
    """Update the level in `state` and the bucket's slots in `season` with one observation.

    Args:
        state: Holt-Winters `STATE` record of the series.
        season: Season vector of the series, shape (season_length,).
        bucket_time: `BUCKET_TIME` record of the bucket.
        config: Constants of the step and the model.
        value: Observed log(1 + views).
    """
    if not has_full_cycle(state, config):
        _update_first_cycle(state, season, bucket_time, config, value)
        return
    error = value - predict_value(state, season, bucket_time, config)
    week_count = state.observation_count // (DAYS_PER_WEEK * config.buckets_per_day)
    state.observation_count += 1
    state.observations_today += 1
    level_update = error * max(LEVEL_GAIN / config.buckets_per_day, 1 / state.observation_count)
    state.level += level_update
    error -= level_update
    weekday_observations = week_count * config.buckets_per_day + state.observations_today
    weekday_update = error * max(WEEKDAY_GAIN / config.buckets_per_day, 1 / weekday_observations)
    season[bucket_time.weekday] += weekday_update
    if config.buckets_per_day > 1:
        error -= weekday_update
        day_count = math.ceil(state.observation_count / config.buckets_per_day)
        time_update = error * max(TIME_OF_DAY_GAIN, 1 / day_count) * config.day_slot_count / config.buckets_per_day
        season[bucket_time.cycle_slot] += time_update
        week_gain = max(HOUR_OF_WEEK_GAIN, 1 / (week_count + 5))
        season[bucket_time.week_slot] += (
            (error - time_update) * week_gain * config.hour_slot_count / config.buckets_per_day
        )


@inline
def _update_first_cycle(state: Record, season: Floats, bucket_time: Record, config: ModelConfig, value: float) -> None:
    """Initialize `state` and `season` from one observation of the first seasonal cycle.

    Until the cycle is complete, a slot holds 1 + its value, or 0 if it is unobserved. The last observation converts the
    slots to deviations from the level.

    Args:
        state: Holt-Winters `STATE` record of the series.
        season: Season vector of the series, shape (season_length,).
        bucket_time: `BUCKET_TIME` record of the bucket.
        config: Constants of the step and the model.
        value: Observed log(1 + views).
    """
    slot = bucket_time.cycle_slot
    state.observation_count += 1
    state.level += (value - state.level) / state.observation_count
    season[slot] += (1 + value - season[slot]) * (1.0 if season[slot] == 0 else 1 / 3)
    if has_full_cycle(state, config):
        for index in range(len(season)):
            if season[index] != 0:
                season[index] -= 1 + state.level


@inline
def close_day(state: Record, season: Floats, weekday: int, config: ModelConfig, error_std: float) -> None:
    """Smooth the time-of-day profile and center the intraday seasons, so that level + weekday is the day's mean.

    Mutates `state` and `season`. At a daily step and in the first cycle, it only resets `observations_today`.

    Args:
        state: Holt-Winters `STATE` record of the series.
        season: Season vector of the series, shape (season_length,).
        weekday: Weekday of the day that ends; Monday is 0.
        config: Constants of the step and the model.
        error_std: Standard deviation of the one-step errors, in log(1 + views).
    """
    state.observations_today = 0
    if config.buckets_per_day == 1 or not has_full_cycle(state, config):
        return
    profile = season[DAYS_PER_WEEK : DAYS_PER_WEEK + config.day_slot_count]
    # The current gain over its steady-state value. A newer profile is noisier and is smoothed more.
    gain_ratio = max(1.0, config.buckets_per_day / (state.observation_count * TIME_OF_DAY_GAIN))
    if config.day_slot_count > 24:
        pass_count = int(gain_ratio * gain_ratio * (config.day_slot_count / 144) ** 2 / 4 + 0.9)
        for _ in range(min(pass_count, 24)):
            _smooth_profile(profile, 1.5 * error_std * math.sqrt(gain_ratio * TIME_OF_DAY_GAIN))
    state.level += _subtract_mean(profile)
    first_slot = DAYS_PER_WEEK + config.day_slot_count + weekday * config.hour_slot_count
    season[weekday] += _subtract_mean(season[first_slot : first_slot + config.hour_slot_count])


@inline
def _smooth_profile(profile: Floats, edge_threshold: float) -> None:
    """Apply one pass of edge-preserving diffusion to a circular time-of-day profile, in place.

    Args:
        profile: Seasonal effects in log(1 + views), shape (day_slot_count,).
        edge_threshold: Differences between adjacent slots well above this are kept, such as a job at 09:00 sharp.
    """
    inverse_scale = np.float32(1 / (2 * edge_threshold + 1e-6))
    wraparound_flux = _compute_flux(profile[0] - profile[-1], inverse_scale)
    left_flux = wraparound_flux
    for slot in range(len(profile) - 1):  # Each flux depends only on old values, so the loop vectorizes.
        right_flux = _compute_flux(profile[slot + 1] - profile[slot], inverse_scale)
        profile[slot] += right_flux - left_flux
        left_flux = right_flux
    profile[-1] += wraparound_flux - left_flux


@inline
def _compute_flux(difference: np.float32, inverse_scale: np.float32) -> np.float32:
    """Return the diffusion flux between adjacent slots: `difference` / 5, falling to 0 beyond 1 / `inverse_scale`."""
    square = difference * inverse_scale * difference * inverse_scale
    return difference / (np.float32(5) + np.float32(5) * square * square)


@partial(inline, fastmath={"reassoc"})
def _subtract_mean(values: Floats) -> float:
    """Subtract the mean from `values` in place, and return that mean."""
    total = 0.0
    for index in range(len(values)):
        total += values[index]
    mean = total / len(values)
    for index in range(len(values)):
        values[index] -= mean
    return mean
