"""The update of one series: score a bucket, then update the estimators with it or exclude it as an impulse."""

import math

import numpy as np

from pagecast.models import calendar, prediction
from pagecast.models.calendar import DAYS_PER_WEEK
from pagecast.models.components import daily, profiles, recurrence, repair, residuals
from pagecast.models.config import AUTO, ESSF, KALMAN, ModelConfig
from pagecast.models.detection import impulses
from pagecast.models.detection.alarms import Observation
from pagecast.models.estimators import holt_winters, kalman
from pagecast.models.jit import inline, prefetch
from pagecast.models.numerics import to_log
from pagecast.models.state import State
from pagecast.models.types import Floats, Record

EM_INTERVAL_DAYS = 4 * DAYS_PER_WEEK  # between refits of the Kalman variances
OUTLIER_SCORE = 3.0  # absolute score from which a bucket is checked for a model error or an impulse
EVENT_CORRECTION_GAIN = 0.5  # per day of an event in progress
NO_CHANGE = -1  # result of `observe_bucket`: no impulse closed
MODEL_CORRECTED = -2  # result of `observe_bucket`: an outlier was the model's own error, which has been corrected


@inline
def prefetch_row(state: State, row: int, bucket_time: Record, config: ModelConfig) -> None:
    """Load into the CPU cache the scattered parts of row `row` that updating it with this bucket will access."""
    repair_state = state.repair[row]
    season = state.season[row]
    history = state.daily_history[row]
    prefetch(repair_state.squared_errors, repair_state.step_count % repair.ERROR_COUNT)
    prefetch(state.repair, min(row + 4, len(state.repair) - 1))
    prefetch(repair_state.slots, 0)
    prefetch(state.recurring_impulses, row)
    if config.buckets_per_day > 1:
        prefetch(season, 0)
        prefetch(season, bucket_time.cycle_slot)
        prefetch(season, bucket_time.week_slot)
        prefetch(state.hourly_profiles[row], bucket_time.hour_slot)
    if bucket_time.ends_day:
        tomorrow = calendar.get_day(config.calendar, bucket_time.day + 1)
        prefetch(history.yearly_season, tomorrow.day_of_year)
        for slot in range(DAYS_PER_WEEK, DAYS_PER_WEEK + config.day_slot_count, 16):  # one slot per cache line
            prefetch(season, slot)
        for lag_days in (np.int16(1), tomorrow.month_lag_days, tomorrow.year_lag_days):
            prefetch(history.daily_values, (bucket_time.day + 1 - lag_days) % daily.HISTORY_DAYS)


@inline
def observe_bucket(
    state: State, row: int, bucket_time: Record, config: ModelConfig, views: float, observation: Observation
) -> int:
    """Score one closed bucket of a series, run the impulse test, and update the estimators unless it is excluded.

    The bucket's views, forecast and score are left in `state.series_summary[row]`.

    Args:
        state: State of all series; row `row` is modified.
        row: Row of the series.
        bucket_time: `BUCKET_TIME` record of the bucket.
        config: Constants of the step and the model.
        views: Views in the bucket; NaN if missing.
        observation: From `prediction.build_observation`, for the same bucket.

    Returns:
        `impulses.ENDED` or `impulses.SHIFTED` if an impulse closed; otherwise `MODEL_CORRECTED` or `NO_CHANGE`.
    """
    summary = state.series_summary[row]
    hw_state = state.holt_winters[row]
    season = state.season[row]
    residual_state = state.residuals[row]
    daily_state = state.daily[row]
    impulse = state.impulses[row]
    profile = state.profiles[row]
    hours = state.hourly_profiles[row]

    baseline = prediction.predict_baseline(state, row, bucket_time, config)
    expected = max(baseline + residuals.predict_residual(residual_state), 0.0)
    expected_views = observation.expected_views
    variance_factor = profiles.get_variance_factor(profile, hours, bucket_time)
    variance = observation.variance / variance_factor  # without the weekday and hour factors
    previous_views = summary.views
    summary.views = views
    summary.score = math.nan
    summary.expected = expected_views * bucket_time.exposure if hw_state.observation_count > 0 else math.nan
    interval_variance = variance * variance_factor * (1 + profile.interval_width_excess) ** 2
    summary.variance = interval_variance + daily_state.calendar_effect_variance / 4
    if math.isnan(views):
        residual_state.residual_ewma *= config.residual_decay
        return NO_CHANGE
    _count_views(summary, bucket_time.bucket, views)

    # Score the bucket, and open or close an impulse.
    value = to_log(observation.views)
    error = value - expected
    status = NO_CHANGE
    if hw_state.observation_count > 0:
        score_variance = max(variance, observation.variance)
        score = residuals.compute_score(
            observation.views, expected_views, error, score_variance, observation.prior_variance
        )
        summary.score = score
        if impulses.has_ended(impulse, score):
            impulses.close_impulse(impulse)
            status = impulses.ENDED
        if impulse.sign == 0 and abs(score) > OUTLIER_SCORE and residual_state.observation_count >= 4:
            if _correct_model_error(state, row, bucket_time, config, value, error, previous_views):
                return MODEL_CORRECTED if status == NO_CHANGE else status
            if score < -config.onset_threshold or (score > config.onset_threshold and observation.surge_allowed):
                impulse.sign = 1 if score > 0 else -1
        # Only the first buckets of an impulse count toward the variance.
        if impulse.length < 2 and not daily_state.has_calendar_effect:
            residuals.update_variance(residual_state, config, error, expected_views)
            if residual_state.observation_count > DAYS_PER_WEEK and variance > 0:
                squared_z_score = error * error / (variance * variance_factor)
                profiles.update_variance_factors(profile, hours, bucket_time, config, squared_z_score)

    # Every observed bucket counts toward the day's value and the recent levels.
    deseasonalized = value - holt_winters.get_intraday_effect(hw_state, season, bucket_time, config)
    daily.accumulate_bucket(daily_state, deseasonalized, impulse.sign != 0 or daily_state.has_calendar_effect)
    weekday_effect = holt_winters.get_weekday_effect(hw_state, season, bucket_time.weekday, config)
    if len(hours):
        level = deseasonalized - weekday_effect - daily_state.calendar_effect
        profiles.update_recent_levels(profile, config, level, hw_state.observation_count == 0)

    # A day with a calendar effect updates only the autoregressive correction.
    if daily_state.has_calendar_effect and impulse.sign == 0:
        residual_state.residual_ewma += config.residual_gain * (value - baseline - residual_state.residual_ewma)
        return status

    # A normal bucket updates the estimators.
    recurrence.track_impulse(
        state.recurring_impulses[row], season, bucket_time, config, error if impulse.sign != 0 else 0.0
    )
    if impulse.sign == 0:
        if hw_state.observation_count > 0:
            residual = value - baseline
            residuals.update_skew_and_persistence(
                residual_state, config, error, observation.views, expected_views, residual
            )
        if len(hours) and holt_winters.has_full_cycle(hw_state, config):
            deviation = value - hw_state.level - weekday_effect
            day_count = hw_state.observation_count // config.buckets_per_day
            profiles.update_hour(hours[bucket_time.hour_slot], config, deviation, views == 0, day_count)
        update_holt_winters(state, row, bucket_time, config, value)
        return status

    # A bucket inside an impulse is excluded, unless the impulse has become a level shift.
    impulses.log_bucket(impulse, state.impulse_log[row], bucket_time.bucket, views, summary.expected)
    residual_state.residual_ewma *= config.residual_decay
    impulses.extend_impulse(impulse, config, error)
    if not impulses.is_level_shift(impulse, config):
        return status
    _shift_levels(state, row, impulse.recent_error)
    impulse.shift_reversal = -impulse.recent_error
    impulse.shift_day = bucket_time.day
    impulses.close_impulse(impulse)
    return impulses.SHIFTED


@inline
def _count_views(summary: Record, bucket: int, views: float) -> None:
    """Add an observed bucket's `views` to the lifetime counters of a `SERIES_SUMMARY` record."""
    summary.observed_buckets += 1
    if views > 0:
        summary.last_active_bucket = bucket
        summary.active_buckets += 1
        summary.total_views += views
        summary.has_fractional_views |= views != math.floor(views)


@inline
def update_holt_winters(state: State, row: int, bucket_time: Record, config: ModelConfig, value: float) -> None:
    """Update Holt-Winters with one bucket, then apply the `repair` rule to impulses too small for the onset test.

    Args:
        state: State of all series; row `row` is modified.
        row: Row of the series.
        bucket_time: `BUCKET_TIME` record of the bucket.
        config: Constants of the step and the model.
        value: Observed log(1 + views).
    """
    hw_state = state.holt_winters[row]
    season = state.season[row]
    repair_state = state.repair[row]
    slot = bucket_time.cycle_slot
    had_full_cycle = holt_winters.has_full_cycle(hw_state, config)
    previous_level = hw_state.level
    previous_effect = season[slot]
    predicted = holt_winters.predict_value(hw_state, season, bucket_time, config)
    holt_winters.update_state(hw_state, season, bucket_time, config, value)
    level_update = hw_state.level - previous_level
    season_update = season[slot] - previous_effect
    if had_full_cycle and repair.record_update(repair_state, value - predicted, slot, level_update, season_update):
        other_effects = predicted - previous_level - previous_effect
        hw_state.level = repair.revert_updates(
            repair_state, hw_state.level, season, slot, value - other_effects, config.buckets_per_day
        )


@inline
def _correct_model_error(
    state: State, row: int, bucket_time: Record, config: ModelConfig, value: float, error: float, previous_views: float
) -> bool:
    """Correct the model if it caused an outlier: revert a recent level shift, or replace a once-observed seasonal slot.

    Args:
        state: State of all series; row `row` is modified.
        row: Row of the series.
        bucket_time: `BUCKET_TIME` record of the bucket.
        config: Constants of the step and the model.
        value: Observed log(1 + views).
        error: Observed minus expected log(1 + views).
        previous_views: Views in the previous bucket.

    Returns:
        Whether a correction was made, in which case the outlier is not an impulse.
    """
    hw_state = state.holt_winters[row]
    impulse = state.impulses[row]
    is_onset = abs(state.series_summary[row].score) > config.onset_threshold
    if is_onset and impulses.is_shift_reversal(impulse, bucket_time.day, error):
        _shift_levels(state, row, impulse.shift_reversal)
        impulse.shift_reversal = 0
        return True
    # A slot observed only once may have held an impulse, or an incomplete bucket.
    is_typical = min(abs(value - hw_state.level), abs(value - to_log(previous_views))) < abs(error) / 3
    if config.cycle_length <= hw_state.observation_count < 2 * config.cycle_length and is_typical:
        state.season[row, bucket_time.cycle_slot] += error
        return True
    return False


@inline
def _shift_levels(state: State, row: int, amount: float) -> None:
    """Add `amount`, in log(1 + views), to every estimator's level of series `row`, and clear its recurring impulses."""
    daily_state = state.daily[row]
    state.holt_winters[row].level += amount
    daily_state.opening_level += amount
    daily_state.slow_level += amount
    daily_state.value_sum += amount * daily_state.bucket_count
    kalman.shift_level(state.kalman[row], amount)
    recurrence.clear_entries(state.recurring_impulses[row])


@inline
def close_day(state: State, row: int, bucket_time: Record, config: ModelConfig, kalman_gain: Floats) -> bool:
    """Store the day that ends, update the daily estimators with it, and prepare the next day.

    The result is also stored as `refit_due`. A series with no observation yet is left unchanged.

    Args:
        state: State of all series; row `row` is modified.
        row: Row of the series.
        bucket_time: `BUCKET_TIME` record of the day's last bucket.
        config: Constants of the step and the model.
        kalman_gain: Scratch, shape (kalman.STATE_SIZE,).

    Returns:
        Whether the series must be refitted before its next bucket.
    """
    hw_state = state.holt_winters[row]
    if hw_state.observation_count == 0:
        return False
    daily_state = state.daily[row]
    history = state.daily_history[row]
    kalman_state = state.kalman[row]
    season = state.season[row]
    holt_winters.close_day(
        hw_state, season, bucket_time.weekday, config, math.sqrt(state.residuals[row].mean_squared_error)
    )
    value = daily.close_day(daily_state, history, bucket_time, config)
    yearly_effect = daily.get_yearly_effect(history, calendar.get_day(config.calendar, bucket_time.day).day_of_year)
    weekday_effect = holt_winters.get_weekday_effect(hw_state, season, bucket_time.weekday, config)
    tomorrow = calendar.get_day(config.calendar, daily_state.current_day)
    if not (daily_state.has_calendar_effect and tomorrow.continues_event):
        daily_state.event_correction = 0
    elif state.impulses[row].sign == 0 and history.daily_values[bucket_time.day % daily.HISTORY_DAYS] != 0:
        error = (
            daily.get_value(history, bucket_time.day)
            - daily_state.opening_level
            - weekday_effect
            - daily_state.model_offset
        )
        daily_state.event_correction += EVENT_CORRECTION_GAIN * error
    if not math.isnan(value):
        deseasonalized = value - weekday_effect - yearly_effect
        daily.update_statistics(daily_state, hw_state.level, deseasonalized, yearly_effect, holt_winters.LEVEL_GAIN)
        if config.model == AUTO or config.model == KALMAN:
            if not kalman.is_initialized(kalman_state):
                kalman.initialize_state(kalman_state, value)
            kalman.apply_measurement_update(
                kalman_state.estimate,
                kalman_state.covariance,
                kalman_state.observation_variance,
                value - yearly_effect,
                kalman_gain,
            )
    if kalman.is_initialized(kalman_state):
        kalman.apply_time_update(kalman_state.estimate, kalman_state.covariance, kalman_state.disturbance_covariance)
    daily_state.opening_level = hw_state.level
    prepare_day(state, row, config)
    if config.model == KALMAN:
        is_em_day = daily_state.current_day % EM_INTERVAL_DAYS == 0
        daily_state.refit_due = is_em_day and daily_state.observed_days >= EM_INTERVAL_DAYS
    elif config.model == AUTO or config.model == ESSF:
        is_first_fit = daily_state.age_days == daily.TWO_YEARS_DAYS - 1
        is_new_year = daily_state.age_days >= daily.TWO_YEARS_DAYS and tomorrow.day_of_year == 0
        daily_state.refit_due = is_first_fit or is_new_year
    return bool(daily_state.refit_due)


@inline
def prepare_day(state: State, row: int, config: ModelConfig) -> None:
    """Store the open day's calendar effect, its variance and the model offset in `state.daily[row]`."""
    daily_state = state.daily[row]
    today = daily_state.current_day
    is_event = calendar.get_day(config.calendar, today).is_event
    effect = prediction.predict_calendar_effect(state, row, config, today)
    has_season = holt_winters.has_full_cycle(state.holt_winters[row], config)
    daily_state.has_calendar_effect = (is_event or effect != 0) and has_season
    daily_state.calendar_effect = effect
    daily_state.calendar_effect_variance = is_event * prediction.UNOBSERVED_SEASON_VARIANCE + effect * effect / 9
    daily_state.model_offset = prediction.predict_model_offset(state, row, config, today) + effect
