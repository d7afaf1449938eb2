"""Refits that run between days: ESSF for `essf` and `auto`, and EM for `kalman`."""

import math

import numpy as np

from pagecast.models import calendar
from pagecast.models.calendar import DAYS_PER_WEEK, DAYS_PER_YEAR
from pagecast.models.components import daily
from pagecast.models.components.daily import HISTORY_DAYS, TWO_YEARS_DAYS
from pagecast.models.config import AUTO, KALMAN, ModelConfig
from pagecast.models.estimators import essf, holt_winters, kalman, smoother
from pagecast.models.jit import inline, kernel
from pagecast.models.pooling.factors import PoolFactors
from pagecast.models.pooling.loadings import Workspace, fit_loadings
from pagecast.models.state import State
from pagecast.models.types import Floats, Ints, Record
from pagecast.models.update import series

EM_WINDOW_DAYS = 26 * DAYS_PER_WEEK  # most recent days that EM is run on
EM_STEP_COUNT = 3  # per refit, starting from the previous estimates
MIN_OBSERVATION_VARIANCE = 1e-6  # floor on H
MIN_EFFECTIVE_DAYS = DAYS_PER_YEAR + DAYS_PER_YEAR // 3  # of the last two years, for a yearly season to be fitted


def refit_series(state: State, rows: Ints, config: ModelConfig, pool: PoolFactors) -> None:
    """Refit the Kalman variances or the yearly season of `rows`, as the model requires, and clear `refit_due`.

    Args:
        state: State of all series; `rows` are modified.
        rows: Rows that are due; at least one, all at the start of the same day.
        config: Constants of the step and the model.
        pool: Used to impute missing days before a yearly season is fitted.
    """
    if config.model == KALMAN:
        _refit_kalman_variances(state, rows)
    else:
        today = int(state.daily["current_day"][rows[0]])
        days = np.arange(today - TWO_YEARS_DAYS, today)
        days_of_year = config.calendar["day_of_year"][days].astype(np.int64)
        selected = np.flatnonzero(np.diff(days_of_year, prepend=-1))[-2 * DAYS_PER_YEAR :]  # without a leap day
        _refit_yearly_seasons(
            state, rows, config, days[selected], days_of_year[selected], pool, Workspace.create_empty()
        )
    state.daily["refit_due"][rows] = False


@kernel
def apply_calendar_change(state: State, config: ModelConfig) -> None:
    """Recompute the open day's calendar effect and model offset of every series, after `config.calendar` changed."""
    for row in range(len(state.daily)):
        if state.daily[row].age_days:
            series.prepare_day(state, row, config)


@kernel
def _refit_kalman_variances(state: State, rows: Ints) -> None:
    """Update H and Q of `rows` in place, by EM on the last `EM_WINDOW_DAYS`. A row with too few days is skipped."""
    for row in rows:
        daily_state = state.daily[row]
        history = state.daily_history[row]
        kalman_state = state.kalman[row]
        values = np.empty(min(EM_WINDOW_DAYS, daily_state.age_days))
        initial_level = math.nan
        observed_count = 0
        for index in range(len(values)):
            day = daily_state.current_day - len(values) + index
            values[index] = daily.get_value(history, day) if daily.is_included(history, day) else math.nan
            observed_count += not math.isnan(values[index])
            if math.isnan(initial_level):
                initial_level = values[index]
        if observed_count >= series.EM_INTERVAL_DAYS:
            for _ in range(EM_STEP_COUNT):
                variance = smoother.run_em_step(
                    values,
                    initial_level,
                    kalman.STATE_SIZE,
                    kalman_state.observation_variance,
                    kalman_state.disturbance_covariance,
                )
                kalman_state.observation_variance = max(variance, MIN_OBSERVATION_VARIANCE)


@kernel
def _refit_yearly_seasons(
    state: State,
    rows: Ints,
    config: ModelConfig,
    days: Ints,
    days_of_year: Ints,
    pool: PoolFactors,
    workspace: Workspace,
) -> None:
    """Fit ESSF to the last two years of `rows`, store the yearly season and trend, and adjust the levels to match.

    A row with fewer than `MIN_EFFECTIVE_DAYS` is skipped. The others also get the open day's model offset recomputed.

    Args:
        state: State of all series; `rows` are modified.
        rows: Rows of the series.
        config: Constants of the step and the model.
        days: The 730 days to fit, in days since 1970: ascending, without a leap day.
        days_of_year: Day of the year of each.
        pool: The pool's factors and priors.
        workspace: Scratch arrays; overwritten.
    """
    levels = np.empty((2, DAYS_PER_YEAR))
    flat_levels = levels.reshape(-1)
    detrended = np.empty((2, DAYS_PER_YEAR))
    smoothed = np.empty((2, DAYS_PER_YEAR))
    next_season = np.empty(DAYS_PER_YEAR)
    values = np.empty(HISTORY_DAYS, np.float32)
    pooled = np.empty(HISTORY_DAYS, np.float32)
    for row in rows:
        daily_state = state.daily[row]
        history = state.daily_history[row]
        effective_days = _impute_history(daily_state, history, state.season[row], pool, workspace, values, pooled)
        if effective_days < MIN_EFFECTIVE_DAYS:
            continue
        for index in range(len(days)):
            flat_levels[index] = values[daily_state.current_day - 1 - days[index]]
        trend = essf.fit_season(levels, config.model == AUTO, next_season, detrended)
        essf.smooth_circular(detrended[0], smoothed[0])
        essf.smooth_circular(detrended[1], smoothed[1])
        # A season that the two years do not share is noise, so it is shrunk by their correlation.
        weight = min(max(1.25 * (_compute_uncentered_correlation(smoothed[0], smoothed[1]) - 0.1), 0.0), 1.0)
        # The features of `auto` include the last two years, so its template retains part of the earlier ones.
        retained = min(max(1 - TWO_YEARS_DAYS / daily_state.age_days, 0.0), 0.6) if config.model == AUTO else 0.0
        # The part of the change in the season that the slow level and the Holt-Winters level have absorbed.
        slow_change = 0.0
        fast_change = 0.0
        for index in range(DAYS_PER_YEAR):
            day_of_year = days_of_year[DAYS_PER_YEAR + index]
            previous_effect = daily.get_yearly_effect(history, day_of_year)
            effect = retained * previous_effect + (1 - retained) * weight * next_season[index]
            history.yearly_season[day_of_year] = round(effect / daily.QUANTIZATION_STEP)
            change = daily.get_yearly_effect(history, day_of_year) - previous_effect
            slow_change += daily.SLOW_LEVEL_GAIN * (change - slow_change)
            fast_change += holt_winters.LEVEL_GAIN * (change - fast_change)
        daily_state.slow_level -= slow_change
        daily_state.yearly_in_level += fast_change
        daily_state.trend = trend * weight
        kalman.shift_level(state.kalman[row], -(slow_change + fast_change) / 2)
        series.prepare_day(state, row, config)


@inline
def _impute_history(
    daily_state: Record,
    history: Record,
    season: Floats,
    pool: PoolFactors,
    workspace: Workspace,
    values: Floats,
    pooled: Floats,
) -> float:
    """Write a series' daily values minus weekday effects to `values`, with missing and excluded days imputed.

    A gap follows the pool, weighted by how well that predicts the series' held-out days; the remainder is interpolated
    linearly.

    Args:
        daily_state: `daily.STATE` record of the series.
        history: `daily.HISTORY` record of the series.
        season: Season vector of the series, shape (season_length,).
        pool: The pool's factors and priors.
        workspace: Scratch arrays; overwritten.
        values: Output: log(1 + views) by lag in days, shape (HISTORY_DAYS,).
        pooled: Scratch of the same shape.

    Returns:
        The effective number of days in the last two years: an observed day counts 1, an imputed one up to 1/2.
    """
    observed_count = 0
    for lag in range(len(values)):
        day = daily_state.current_day - 1 - lag
        pooled[lag] = 0
        if daily.is_included(history, day):
            values[lag] = daily.get_value(history, day) - season[calendar.get_weekday(day)]
            observed_count += lag < TWO_YEARS_DAYS
        else:
            values[lag] = math.nan
    pool_weight = 0.0
    if pool.member_count and 0 < observed_count < TWO_YEARS_DAYS:
        noise_std = math.sqrt(daily_state.mean_squared_error) + 0.01
        pool_weight = min(max(5 * fit_loadings(pool, values, noise_std, workspace, pooled), 0.0), 1.0)
    previous_lag = -1
    previous_remainder = 0.0
    for lag in range(len(values)):
        pooled[lag] = 0 if math.isnan(pooled[lag]) else pool_weight * pooled[lag]
        if not math.isnan(values[lag]):
            remainder = values[lag] - pooled[lag]
            for gap_lag in range(previous_lag + 1, lag):
                fraction = 1.0 if previous_lag < 0 else (gap_lag - previous_lag) / (lag - previous_lag)
                values[gap_lag] = pooled[gap_lag] + previous_remainder + fraction * (remainder - previous_remainder)
            previous_lag = lag
            previous_remainder = remainder
    for lag in range(previous_lag + 1, len(values)):
        values[lag] = pooled[lag] + previous_remainder
    return observed_count + pool_weight * (TWO_YEARS_DAYS - observed_count) / 2


@inline
def _compute_uncentered_correlation(first: Floats, second: Floats) -> float:
    """Return the cosine similarity of two vectors: their correlation around 0, which is the trend line here."""
    product = 0.0
    first_square = 0.0
    second_square = 0.0
    for index in range(len(first)):
        product += first[index] * second[index]
        first_square += first[index] ** 2
        second_square += second[index] ** 2
    return product / (math.sqrt(first_square * second_square) + 1e-9)
