"""The forecasts of `holt-winters`, `kalman` and `essf`: the state is extrapolated, with normal errors in the log."""

import numpy as np

from pagecast.models import calendar, prediction
from pagecast.models.components import daily, profiles, residuals
from pagecast.models.config import KALMAN, ModelConfig
from pagecast.models.detection import impulses
from pagecast.models.estimators import holt_winters, kalman
from pagecast.models.jit import kernel
from pagecast.models.numerics import to_views
from pagecast.models.state import State
from pagecast.models.types import Ints, Records, create_record_dtype

MAX_VARIANCE = 9.0  # cap on the forecast variance

PROJECTION = create_record_dtype(
    median="f8",  # in log(1 + views)
    variance="f8",  # on the same scale
    error_correlation="f8",  # fraction of the variance that is common to nearby buckets
    skew="f8",  # (mean - median) / (1 + median), in views
    daily="f8",  # the part of `median` due to the intraday season
    weekly="f8",  # the part due to the weekday
    yearly="f8",  # the part due to the yearly season
    events="f8",  # the part due to calendar effects
    borrowed="f8",  # the part due to the pool; always 0 for these models
)


@kernel
def project_state(
    state: State, rows: Ints, next_bucket: int, bucket_times: Records, config: ModelConfig, out: Records
) -> None:
    """Extrapolate the streaming model of each series to the forecast buckets.

    Args:
        state: State of all series.
        rows: Rows of the series.
        next_bucket: The first bucket that is not closed.
        bucket_times: `BUCKET_TIME` records of the forecast buckets: ascending, but not necessarily consecutive.
        config: Constants of the step and the model.
        out: Output: zeroed `PROJECTION` records, shape (rows, buckets).
    """
    kalman_copy = np.empty(1, kalman.STATE)
    for position in range(len(rows)):
        row = rows[position]
        hw_state = state.holt_winters[row]
        residual_state = state.residuals[row]
        daily_state = state.daily[row]
        season = state.season[row]
        kalman_copy[0] = state.kalman[row]
        kalman_state = kalman_copy[0]
        kalman_noise = kalman_state.observation_variance
        one_day_variance = kalman.compute_innovation_variance(kalman_state.covariance, kalman_noise)
        correction = residuals.predict_residual(residual_state)
        correction_variance = max(min(residual_state.ewma_product, residual_state.ewma_square), 0.0)
        skew = residuals.compute_skew(residual_state)
        # The level also follows noise, and that part of its variance is already in the one-step error.
        level_variance = max(
            daily_state.level_variance - 0.1 * residual_state.mean_squared_error / config.buckets_per_day, 0.0
        )
        days_ahead = 0
        offset = daily_state.model_offset
        calendar_effect = daily_state.calendar_effect
        drift_variance = 0.0
        for index in range(len(bucket_times)):
            bucket_time = bucket_times[index]
            if daily_state.age_days and bucket_time.day > daily_state.current_day + days_ahead:
                elapsed_days = bucket_time.day - daily_state.current_day - days_ahead
                days_ahead += elapsed_days
                calendar_effect = prediction.predict_calendar_effect(state, row, config, bucket_time.day)
                offset = prediction.predict_model_offset(state, row, config, bucket_time.day) + calendar_effect
                if config.model == KALMAN:
                    for _ in range(elapsed_days):
                        kalman.apply_time_update(
                            kalman_state.estimate, kalman_state.covariance, kalman_state.disturbance_covariance
                        )
                    day_variance = kalman.compute_innovation_variance(kalman_state.covariance, kalman_noise)
                    growth = day_variance / max(one_day_variance, 1e-12) - 1
                    drift_variance = max(growth, 0.0) * min(kalman_noise, residual_state.mean_squared_error)
                else:
                    drift_variance = level_variance * (2 * days_ahead / (days_ahead + 14) + days_ahead / 365)
            steps = bucket_time.bucket - next_bucket
            decay = config.residual_decay**steps
            surge = impulses.predict_remaining_surge(state.impulses[row], steps + 1)
            value = holt_winters.predict_value(hw_state, season, bucket_time, config) + offset + correction * decay
            median = max(value + surge, 0.0)
            common_variance = drift_variance + correction_variance * (1 - decay * decay) + surge * surge / 2
            variance_factor = profiles.get_variance_factor(state.profiles[row], state.hourly_profiles[row], bucket_time)
            noise_variance = residuals.predict_variance(residual_state, to_views(median)) * variance_factor
            day_of_year = calendar.get_day(config.calendar, bucket_time.day).day_of_year
            projection = out[position, index]
            projection.median = median
            projection.variance = min(noise_variance + common_variance, MAX_VARIANCE)
            projection.error_correlation = min(0.1 + common_variance / (projection.variance + 1e-12), 1.0)
            projection.skew = skew + (1 + skew) * min(common_variance, 1.0) / 2
            projection.daily = holt_winters.get_intraday_effect(hw_state, season, bucket_time, config)
            projection.weekly = holt_winters.get_weekday_effect(hw_state, season, bucket_time.weekday, config)
            projection.yearly = daily.get_yearly_effect(state.daily_history[row], day_of_year)
            projection.events = calendar_effect
