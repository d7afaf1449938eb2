"""The features that describe one series at the forecast origin. `schema` defines each; an unknown value is NaN."""

import math

from pagecast.models import calendar
from pagecast.models.calendar import DAYS_PER_WEEK, DAYS_PER_YEAR
from pagecast.models.components import daily, residuals
from pagecast.models.config import ModelConfig
from pagecast.models.estimators import holt_winters, kalman
from pagecast.models.features.daily_window import (
    CLIP_SIGMAS,
    DailyWindow,
    estimate_noise_std,
    get_mean,
    get_observed,
    get_recent_mean,
)
from pagecast.models.jit import inline
from pagecast.models.numerics import clip_magnitude, compute_quantile, insert_sorted
from pagecast.models.state import SITE_ROW, State
from pagecast.models.types import Floats, Record

HISTORY_WEEKS = daily.HISTORY_DAYS // DAYS_PER_WEEK  # length of the stored history
MIN_NOISE_STD = 0.004  # floor on the noise, in log(1 + views)
MIN_INPUT_SCALE = 0.03  # floor on `input_scale`


@inline
def write_level_features(out: Record, window: DailyWindow, observed_count: int, default_level: float) -> None:
    """Write `reference`, and the medians, means, peak and past-year levels of the series relative to it.

    This overwrites `window.scratch`.

    Args:
        out: `SERIES_FEATURES` record to write.
        window: The series' stored days.
        observed_count: Number of observed days in `window`.
        default_level: The reference if no day has been observed, in log(1 + views).
    """
    sorted_values = window.scratch
    reference = default_level
    median_7 = math.nan
    median_14 = math.nan
    p20_28 = math.nan
    for length in range(1, min(observed_count, 56) + 1):
        insert_sorted(sorted_values, length - 1, get_observed(window, length - 1))
        if length == min(observed_count, 7):
            median_7 = compute_quantile(sorted_values, length, 0.5)
        if length == min(observed_count, 14):
            median_14 = compute_quantile(sorted_values, length, 0.5)
        if length == min(observed_count, 28):
            reference = compute_quantile(sorted_values, length, 0.5)
            p20_28 = compute_quantile(sorted_values, length, 0.2)
    out.reference = reference
    out.median_7 = median_7 - reference
    out.median_14 = median_14 - reference
    out.p20_28 = p20_28 - reference
    out.median_56 = compute_quantile(sorted_values, min(observed_count, 56), 0.5) - reference
    out.p20_56 = compute_quantile(sorted_values, min(observed_count, 56), 0.2) - reference
    if observed_count:
        out.last_day = get_observed(window, 0) - reference
        out.previous_day = get_observed(window, 1) - reference
        out.mean_3 = (out.last_day + out.previous_day + get_observed(window, 2) - reference) / 3
    out.mean_28 = get_recent_mean(window, 28) - reference
    out.mean_91 = get_recent_mean(window, 91) - reference
    out.mean_182 = get_recent_mean(window, 182) - reference
    out.mean_365 = get_recent_mean(window, DAYS_PER_YEAR) - reference
    out.mean_730 = get_recent_mean(window, 2 * DAYS_PER_YEAR) - reference
    out.yearly_growth = get_mean(window, 0, 91) - get_mean(window, DAYS_PER_YEAR, DAYS_PER_YEAR + 91)

    block_count = 0
    for lag in range(0, DAYS_PER_YEAR - 1, 14):
        block_mean = get_mean(window, lag, lag + 14)
        if not math.isnan(block_mean):
            insert_sorted(sorted_values, block_count, block_mean)
            block_count += 1
    median = compute_quantile(sorted_values, block_count, 0.5)
    minimum = sorted_values[0]
    maximum = sorted_values[max(block_count - 1, 0)]
    out.biweekly_median = median - reference
    out.biweekly_p10 = compute_quantile(sorted_values, block_count, 0.1) - reference
    out.biweekly_asymmetry = 2 * (maximum + minimum - 2 * median) / (maximum - minimum + 0.1)

    peak = reference
    peak_index = 0
    for index in range(min(observed_count, 120)):
        if get_observed(window, index) > peak:
            peak = get_observed(window, index)
            peak_index = index
    out.peak_height = peak - reference
    out.peak_age = math.log1p(peak_index) - 2

    reference_1 = get_mean(window, DAYS_PER_YEAR, DAYS_PER_YEAR + 28)
    reference_2 = get_mean(window, 2 * DAYS_PER_YEAR, 2 * DAYS_PER_YEAR + 28)
    out.past_week_1 = get_mean(window, DAYS_PER_YEAR, DAYS_PER_YEAR + DAYS_PER_WEEK) - reference_1
    out.past_week_2 = get_mean(window, 2 * DAYS_PER_YEAR, 2 * DAYS_PER_YEAR + DAYS_PER_WEEK) - reference_2
    out.past_quarter_1 = get_mean(window, DAYS_PER_YEAR, DAYS_PER_YEAR + 91) - reference_1
    out.past_quarter_2 = get_mean(window, 2 * DAYS_PER_YEAR - 63, 2 * DAYS_PER_YEAR + 28) - reference_2
    out.past_year_1 = get_mean(window, DAYS_PER_YEAR - 168, 2 * DAYS_PER_YEAR - 168) - reference_1
    out.past_year_2 = get_mean(window, DAYS_PER_YEAR + 28, 2 * DAYS_PER_YEAR + 28) - reference_2


@inline
def write_noise_features(
    out: Record,
    state: State,
    row: int,
    config: ModelConfig,
    window: DailyWindow,
    observed_count: int,
    long_term_noise_std: float,
) -> None:
    """Write the scales, and the features on noise, outliers and missing days. A new series starts from a prior.

    Args:
        out: `SERIES_FEATURES` record to write, with `reference` already set.
        state: State of all series.
        row: Row of the series.
        config: Constants of the step and the model.
        window: The series' stored days.
        observed_count: Number of observed days in `window`.
        long_term_noise_std: Standard deviation of the daily noise over the whole window.
    """
    views = max(math.expm1(out.reference), 0.0)
    residual_state = state.residuals[row]
    noise_floor = MIN_NOISE_STD + 0.2 / (1 + views)  # includes the rounding of small counts
    recent_std = estimate_noise_std(window, min(observed_count, 56))
    daily_std = recent_std + 0.3 / (1 + observed_count) + noise_floor / math.sqrt(config.buckets_per_day)
    error_std = math.sqrt(residual_state.mean_squared_error)
    bucket_std = (
        daily_std
        if config.buckets_per_day == 1
        else error_std + 0.3 / (1 + residual_state.observation_count) + noise_floor
    )
    out.input_scale = math.sqrt(daily_std * bucket_std) + MIN_INPUT_SCALE
    out.noise_scale = bucket_std
    out.bias_scale = min(bucket_std, 4 * error_std)
    out.mean_views = max(residual_state.mean_expected * (1 + residual_state.relative_excess) - 1, views / 2, 1e-3)
    out.mean_median_gap = clip_magnitude(math.log((out.mean_views + 0.1) / (views + 0.1)) / min(bucket_std, 0.5), 4.0)
    out.traffic_level = min(out.reference, 9.0) / 2
    out.log_daily_noise = math.log(daily_std)
    out.log_bucket_noise = math.log(bucket_std)
    out.recent_noise_ratio = math.log(
        (estimate_noise_std(window, min(observed_count, 14)) + 0.2 * daily_std) / daily_std
    )
    out.long_term_noise_ratio = math.log((long_term_noise_std + 0.2 * daily_std) / daily_std)
    out.poisson_noise_ratio = 3 * math.sqrt(residuals.compute_poisson_variance(views)) / bucket_std

    spike_count = 0.0
    dip_count = 0.0
    spike_sum = 0.0
    for index in range(min(observed_count, DAYS_PER_YEAR)):
        residual = window.residuals[window.observed_lags[index]]
        if abs(residual) > CLIP_SIGMAS * daily_std:
            spike_count += residual > 0
            dip_count += residual < 0
            spike_sum += max(residual, 0.0)
    weight = 20 / (10 + min(observed_count, DAYS_PER_YEAR))
    out.spike_rate = spike_count * weight
    out.dip_rate = dip_count * weight
    out.spike_mass = spike_sum * weight

    out.log_observed_days = math.log1p(observed_count) - 4
    out.staleness = math.log1p(window.observed_lags[0] if observed_count else 0)
    out.missing_rate = 2 - 2 * window.prefix_counts[28] / max(min(state.daily[row].age_days, 28), 1)
    out.coverage_year_1 = window.prefix_counts[DAYS_PER_YEAR] / DAYS_PER_YEAR
    out.coverage_year_2 = (
        window.prefix_counts[2 * DAYS_PER_YEAR] - window.prefix_counts[DAYS_PER_YEAR]
    ) / DAYS_PER_YEAR


@inline
def write_estimator_features(out: Record, state: State, row: int, config: ModelConfig) -> None:
    """Write the features taken from the streaming state: levels, seasonal amplitudes, the open impulse and skew.

    Args:
        out: `SERIES_FEATURES` record to write, with `reference` and `input_scale` already set.
        state: State of all series.
        row: Row of the series.
        config: Constants of the step and the model.
    """
    hw_state = state.holt_winters[row]
    daily_state = state.daily[row]
    residual_state = state.residuals[row]
    impulse = state.impulses[row]
    season = state.season[row]
    reference = out.reference
    yearly_effect = 0.0
    for days_back in range(1, 29):
        day_of_year = calendar.get_day(config.calendar, daily_state.current_day - days_back).day_of_year
        yearly_effect += daily.get_yearly_effect(state.daily_history[row], day_of_year) / 28
    for days_back in range(1, min(daily_state.age_days, DAYS_PER_WEEK) + 1):
        out.year_end_recent += (
            compute_year_end_effect(state, row, config, daily_state.current_day - days_back) / DAYS_PER_WEEK
        )
    out.essf_recent = yearly_effect
    out.holt_winters_level = hw_state.level - reference
    out.impulse_error = impulse.recent_error
    if daily_state.observed_days:
        out.slow_level = daily_state.slow_level + yearly_effect - reference
        out.kalman_level = state.kalman[row].estimate[kalman.LEVEL_INDEX] + yearly_effect - reference
    if config.buckets_per_day > 1:
        recent_levels = state.profiles[row].recent_levels
        out.recent_level_0 = recent_levels[0] - reference
        out.recent_level_1 = recent_levels[1] - reference
        out.recent_level_2 = recent_levels[2] - reference
        out.recent_level_3 = recent_levels[3] - reference
        out.recent_level_4 = recent_levels[4] - reference
    if holt_winters.has_full_cycle(hw_state, config):
        out.weekly_amplitude = _compute_mean_magnitude(season[:DAYS_PER_WEEK]) / out.input_scale
        out.daily_amplitude = (
            _compute_mean_magnitude(season[DAYS_PER_WEEK : DAYS_PER_WEEK + config.day_slot_count]) / out.input_scale
        )
    out.log_buckets_per_day = math.log(config.buckets_per_day)
    out.log_cycle_count = math.log1p(min(hw_state.observation_count / config.cycle_length, 60.0))
    out.impulse_length = impulse.sign * math.log1p(impulse.length)
    out.persistence = residuals.compute_persistence(residual_state)
    out.skew = math.log1p(residuals.compute_skew(residual_state))


@inline
def write_correlation_features(out: Record, window: DailyWindow, observed_count: int) -> None:
    """Write the features on how much the level changes over various lags, and the autocorrelations.

    This overwrites `window.scratch`.

    Args:
        out: `SERIES_FEATURES` record to write, with `input_scale` already set.
        window: The series' stored days.
        observed_count: Number of observed days in `window`.
    """
    weekly_means = window.scratch[:HISTORY_WEEKS]
    band_pass = window.scratch[HISTORY_WEEKS : 2 * HISTORY_WEEKS]
    high_pass = window.scratch[2 * HISTORY_WEEKS : 3 * HISTORY_WEEKS]
    for week in range(HISTORY_WEEKS):
        lag = DAYS_PER_WEEK * week
        five_week_mean = get_mean(window, lag - 14, lag + 21)
        weekly_means[week] = get_mean(window, lag, lag + DAYS_PER_WEEK)
        high_pass[week] = weekly_means[week] - five_week_mean
        band_pass[week] = five_week_mean - get_mean(window, lag - 56, lag + 63)
    scale = out.input_scale
    out.change_7 = _compute_log_mean_change(weekly_means[:53], 1, scale)
    out.change_28 = _compute_log_mean_change(weekly_means[:56], 4, scale)
    out.change_91 = _compute_log_mean_change(weekly_means, 13, scale)
    out.change_364 = _compute_log_mean_change(weekly_means, 52, scale)
    out.yearly_correlation = _compute_autocorrelation(weekly_means[:104], 52, math.inf)
    out.yearly_recent_correlation = _compute_autocorrelation(weekly_means[:69], 52, math.inf)
    out.yearly_band_pass_correlation = _compute_autocorrelation(band_pass, 52, math.inf)
    out.yearly_high_pass_correlation = _compute_autocorrelation(high_pass, 52, math.inf)
    out.high_pass_amplitude = _compute_mean_magnitude(high_pass) / scale
    daily_residuals = window.residuals[: window.observed_lags[observed_count - 1] + 1 if observed_count else 0]
    limit = 3 * CLIP_SIGMAS * scale
    out.yearly_date_correlation = _compute_autocorrelation(daily_residuals, DAYS_PER_YEAR, limit)
    out.yearly_weekday_correlation = _compute_autocorrelation(daily_residuals, 52 * DAYS_PER_WEEK, limit)
    out.autocorrelation_61 = _compute_autocorrelation(daily_residuals[:DAYS_PER_YEAR], 61, limit)
    out.autocorrelation_1 = _compute_autocorrelation(daily_residuals[:182], 1, limit)
    out.autocorrelation_7 = _compute_autocorrelation(daily_residuals[:182], DAYS_PER_WEEK, limit)


@inline
def write_intraday_features(out: Record, state: State, row: int, config: ModelConfig) -> None:
    """Below a daily step, write the site's recent deviations and how the series' time-of-day profile compares.

    Args:
        out: `SERIES_FEATURES` record to write, with `reference` already set.
        state: State of all series.
        row: Row of the series.
        config: Constants of the step and the model.
    """
    site_recent_levels = state.profiles[SITE_ROW].recent_levels
    site_level = state.holt_winters[SITE_ROW].level
    site_daily_state = state.daily[SITE_ROW]
    sensitivity = compute_rate_sensitivity(out.reference)
    out.site_recent_deviation = sensitivity * (site_recent_levels[1] - site_level)
    out.site_day_deviation = sensitivity * (site_recent_levels[4] - site_level)
    if site_daily_state.observed_days:
        out.site_level_deviation = sensitivity * (site_level - site_daily_state.slow_level)
    out.site_level_gap = min(site_level - state.holt_winters[row].level, 6.0) / 2

    product = 1e-9
    series_square = 1e-9
    site_square = 1e-9
    for slot in range(DAYS_PER_WEEK, DAYS_PER_WEEK + config.day_slot_count):
        series_effect = state.season[row, slot]
        site_effect = state.season[SITE_ROW, slot]
        product += series_effect * site_effect
        series_square += series_effect * series_effect
        site_square += site_effect * site_effect
    out.site_profile_similarity = -math.log(1.02 - product / math.sqrt(series_square * site_square))

    hourly_product = 1e-9
    slow_square = 1e-9
    for hour in state.hourly_profiles[row]:
        hourly_product += hour.fast_effect * hour.slow_effect
        slow_square += hour.slow_effect * hour.slow_effect
    out.hourly_amplitude_change = 4 * clip_magnitude(hourly_product / slow_square - 1, 1.0)


@inline
def write_pool_features(out: Record, pool_window: DailyWindow) -> None:
    """Write the level, amplitude and yearly correlation features of the series' values as fitted by the pool.

    This overwrites `pool_window.scratch`.

    Args:
        out: `SERIES_FEATURES` record to write, with `input_scale` already set.
        pool_window: The series' days as fitted by the pool.
    """
    reference = get_recent_mean(pool_window, 28)
    reference_1 = get_mean(pool_window, DAYS_PER_YEAR, DAYS_PER_YEAR + 28)
    out.pool_mean_3 = get_mean(pool_window, 0, 3) - reference
    out.pool_mean_7 = get_mean(pool_window, 0, DAYS_PER_WEEK) - reference
    out.pool_mean_91 = get_recent_mean(pool_window, 91) - reference
    out.pool_mean_365 = get_recent_mean(pool_window, DAYS_PER_YEAR) - reference
    out.pool_yearly_growth = reference - reference_1
    out.pool_past_week = get_mean(pool_window, DAYS_PER_YEAR, DAYS_PER_YEAR + DAYS_PER_WEEK) - reference_1
    weekly_means = pool_window.scratch[:HISTORY_WEEKS]
    for week in range(HISTORY_WEEKS):
        weekly_means[week] = get_mean(pool_window, DAYS_PER_WEEK * week, DAYS_PER_WEEK * week + DAYS_PER_WEEK)
    out.pool_amplitude = math.log1p(_compute_mean_magnitude(weekly_means) / out.input_scale)
    out.pool_yearly_correlation = _compute_autocorrelation(weekly_means, 52, math.inf)


@inline
def compute_rate_sensitivity(level: float) -> float:
    """Return the approximate change in log(1 + views) per unit of log rate at `level`: 0 at no views, 1 at many."""
    return 1 - math.exp(-1.5 * max(level, 0.0))


@inline
def compute_year_end_effect(state: State, row: int, config: ModelConfig, day: int) -> float:
    """Return the change in log(1 + views) if `day` behaves like a weekend, as the end of the year does on many sites.

    Args:
        state: State of all series.
        row: Row of the series.
        config: Constants of the step and the model.
        day: In days since 1970.

    Returns:
        The whole change from 24 December to 1 January, half of it on 21-23 December and 2 January, otherwise 0.
    """
    day_of_year = calendar.get_day(config.calendar, day).day_of_year
    season = state.season[row]
    if 2 <= day_of_year < DAYS_PER_YEAR - 11 or not holt_winters.has_full_cycle(state.holt_winters[row], config):
        return 0.0
    weight = 1.0 if day_of_year == 0 or day_of_year >= DAYS_PER_YEAR - 8 else 0.5
    return float(weight * ((season[5] + season[6]) / 2 - season[calendar.get_weekday(day)]))


@inline
def _compute_mean_magnitude(values: Floats) -> float:
    """Return the mean absolute value of `values`, ignoring NaN; 0 if there are none."""
    total = 0.0
    count = 0
    for value in values:
        if not math.isnan(value):
            total += abs(value)
            count += 1
    return total / max(count, 1)


@inline
def _compute_log_mean_change(values: Floats, lag: int, scale: float) -> float:
    """Return log(1 + m / `scale`), where m is the mean absolute difference of values `lag` apart; NaN with no pair."""
    total = 0.0
    count = 0
    for index in range(len(values) - lag):
        change = values[index] - values[index + lag]
        if not math.isnan(change):
            total += abs(change)
            count += 1
    return math.log1p(total / count / scale) if count else math.nan


@inline
def _compute_autocorrelation(values: Floats, lag: int, limit: float) -> float:
    """Return three times the autocorrelation of `values` at `lag`, shrunk toward 0 when there are few pairs.

    Args:
        values: NaN where missing.
        lag: In elements.
        limit: Values are first clipped to this magnitude.
    """
    count = 0.0
    first_sum = 0.0
    second_sum = 0.0
    product = 0.0
    first_square = 0.0
    second_square = 0.0
    for index in range(len(values) - lag):
        if not math.isnan(values[index] + values[index + lag]):
            first = clip_magnitude(values[index], limit)
            second = clip_magnitude(values[index + lag], limit)
            count += 1
            first_sum += first
            second_sum += second
            product += first * second
            first_square += first * first
            second_square += second * second
    covariance = count * product - first_sum * second_sum
    variances = (count * first_square - first_sum * first_sum) * (count * second_square - second_sum * second_sum)
    return 3 * covariance / math.sqrt(max(variances, 0.0) + 1e-6) * count / (count + 6)
