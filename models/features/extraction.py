"""Computing all inputs of the ensemble network for some series and forecast buckets."""

import math
from typing import NamedTuple

import numpy as np

from pagecast.models import calendar
from pagecast.models.calendar import DAYS_PER_WEEK
from pagecast.models.config import ModelConfig
from pagecast.models.estimators import holt_winters
from pagecast.models.features import daily_window, horizon, series
from pagecast.models.features.daily_window import DailyWindow
from pagecast.models.features.schema import HORIZON_FEATURES, SERIES_FEATURES
from pagecast.models.jit import kernel
from pagecast.models.pooling import loadings
from pagecast.models.pooling.factors import PoolFactors
from pagecast.models.state import State
from pagecast.models.types import Floats, Ints, Records


class ForecastContext(NamedTuple):
    """Everything that a forecast is computed from."""

    state: State  # after the last closed bucket
    config: ModelConfig
    next_bucket: int  # the first bucket that is not closed
    pool: PoolFactors  # up to the last closed day


class _Buffers(NamedTuple):
    """Scratch arrays of `_write_features`, reused for each series."""

    window: DailyWindow  # the series' stored days
    pool_window: DailyWindow  # the same days as fitted by the pool
    workspace: loadings.Workspace  # for the regression on the pool
    weekday_effects: Floats  # Holt-Winters effects, shape (7,)
    weekday_adjustments: Floats  # the pool's shrinkage of them, shape (7,)
    weekday_features: Records  # `HORIZON_FEATURES` with only the weekday's fields set, shape (7,)
    analog_lags: Records  # `horizon.ANALOG_LAGS`, shape (buckets,)


def compute_features(context: ForecastContext, rows: Ints, bucket_times: Records) -> tuple[Floats, Floats]:
    """Compute the inputs of the ensemble network, with unknown values as 0.

    Args:
        context: The state to forecast from.
        rows: Rows of the series.
        bucket_times: `BUCKET_TIME` records of the buckets, in ascending order.

    Returns:
        Series features, shape (rows, len(SERIES_FEATURES)), and horizon features, shape (rows, buckets,
        len(HORIZON_FEATURES)), both float32.
    """
    series_records = np.zeros(len(rows), SERIES_FEATURES)
    horizon_records = np.zeros((len(rows), len(bucket_times)), HORIZON_FEATURES)
    buffers = _Buffers(
        window=DailyWindow.create_empty(),
        pool_window=DailyWindow.create_empty(),
        workspace=loadings.Workspace.create_empty(),
        weekday_effects=np.zeros(DAYS_PER_WEEK),
        weekday_adjustments=np.zeros(DAYS_PER_WEEK),
        weekday_features=np.zeros(DAYS_PER_WEEK, HORIZON_FEATURES),
        analog_lags=np.empty(len(bucket_times), horizon.ANALOG_LAGS),
    )
    _write_features(context, rows, bucket_times, buffers, series_records, horizon_records)
    features = series_records[..., None].view(np.float32), horizon_records[..., None].view(np.float32)
    for values in features:
        _replace_nan_with_zero(values.reshape(-1))
    return features


@kernel
def _replace_nan_with_zero(values: Floats) -> None:
    """Replace each NaN in the 1-D array `values` with 0, in place."""
    for index in range(len(values)):
        values[index] = 0 if math.isnan(values[index]) else values[index]


@kernel
def _write_features(
    context: ForecastContext,
    rows: Ints,
    bucket_times: Records,
    buffers: _Buffers,
    series_records: Records,
    horizon_records: Records,
) -> None:
    """Write the features of each series and forecast bucket, with unknown values as NaN.

    Args:
        context: The state to forecast from.
        rows: Rows of the series.
        bucket_times: `BUCKET_TIME` records of the buckets, in ascending order.
        buffers: Scratch arrays; overwritten.
        series_records: Output: zeroed `SERIES_FEATURES` records, shape (rows,).
        horizon_records: Output: `HORIZON_FEATURES` records, shape (rows, buckets).
    """
    state, config, next_bucket, pool = context
    window, pool_window, workspace, weekday_effects, weekday_adjustments, weekday_features, analog_lags = buffers
    analog_lags_day = -1  # the open day for which `analog_lags` was computed
    for position in range(len(rows)):
        row = rows[position]
        hw_state = state.holt_winters[row]
        daily_state = state.daily[row]
        season = state.season[row]
        has_intraday_season = config.buckets_per_day > 1 and holt_winters.has_full_cycle(hw_state, config)
        uses_pool = pool.member_count > 0 and daily_state.age_days > 0

        # Features of the series. Later groups read the scales that earlier ones write.
        series_out = series_records[position]
        for weekday in range(DAYS_PER_WEEK):
            weekday_effects[weekday] = holt_winters.get_weekday_effect(hw_state, season, weekday, config)
        history = state.daily_history[row]
        observed_count, noise_std = daily_window.load_window(
            window, daily_state, history, weekday_effects, config.calendar
        )
        series.write_level_features(series_out, window, observed_count, hw_state.level)
        series.write_noise_features(series_out, state, row, config, window, observed_count, noise_std)
        series.write_estimator_features(series_out, state, row, config)
        series.write_correlation_features(series_out, window, observed_count)
        if has_intraday_season:
            series.write_intraday_features(series_out, state, row, config)
        if uses_pool:
            daily_std = math.exp(series_out.log_daily_noise)
            explained = loadings.fit_loadings(pool, window.values, daily_std, workspace, pool_window.values)
            series_out.pool_explained_variance = 4 * explained
            series_out.pool_log_members = math.log(pool.member_count) / 2
            daily_window.update_prefix_sums(pool_window, 0.0)
            series.write_pool_features(series_out, pool_window)
            variance = daily_std * daily_std / min(observed_count / DAYS_PER_WEEK + 0.01, 30.0)
            loadings.compute_weekday_shrinkage(pool, weekday_effects, variance, workspace, weekday_adjustments)

        # Values that many buckets share.
        if daily_state.age_days and daily_state.current_day != analog_lags_day:
            analog_lags_day = daily_state.current_day
            for index in range(len(bucket_times)):
                horizon.find_analog_lags(analog_lags[index], config.calendar, analog_lags_day, bucket_times[index].day)
        for days_ahead in range(DAYS_PER_WEEK):
            weekday = calendar.get_weekday(daily_state.current_day + days_ahead)
            weekday_out = weekday_features[weekday]
            weekday_out.pool_weekday = weekday_adjustments[weekday] if uses_pool else 0.0
            horizon.write_weekday_features(
                weekday_out, state, row, window, days_ahead, weekday_effects[weekday], noise_std
            )

        # Features of each bucket. Those of a day are computed for its first bucket and copied to the others.
        for index in range(len(bucket_times)):
            bucket_time = bucket_times[index]
            out = horizon_records[position, index]
            if index and bucket_time.day == bucket_times[index - 1].day:
                horizon_records[position, index] = horizon_records[position, index - 1]
            else:
                horizon_records[position, index] = weekday_features[bucket_time.weekday]
                if daily_state.age_days:
                    horizon.write_calendar_features(out, state, row, config, bucket_time.day)
                    horizon.write_analog_features(out, window, analog_lags[index], noise_std)
                    out.essf -= series_out.essf_recent
                if uses_pool:
                    horizon.write_pool_analog_features(out, pool_window, analog_lags[index])
            horizon.write_distance_features(out, config, bucket_time.bucket - next_bucket + 1)
            if has_intraday_season:
                has_hourly_profile = hw_state.observation_count >= 2 * config.buckets_per_day
                horizon.write_hour_features(
                    out, season, state.hourly_profiles[row], bucket_time, config, has_hourly_profile
                )
                horizon.write_site_hour_features(out, state, series_out.reference + out.weekday, bucket_time)
            level = max(series_out.reference + out.weekday + out.time_of_day + out.hour_of_week, 0.0)
            out.seasonal_level = min(level, 4.0) - 2
            out.low_count_weight = 4 / (1 + 2 * level * level)
