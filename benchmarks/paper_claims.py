"""Test Li and Moore's four claims, with their methods as published, on raw views.

    python -m benchmarks.paper_claims daily.parquet

It uses every page without missing values. Each figure is the median over pages of Re or adjusted Re, in percent, for
forecasts made on each day from the 730th on. A page is spiky if its top 1% of days are over 5 times its median, and
stable otherwise. Its yearly seasonality is strong if its first two years correlate above 0.6 by week, and weak below
0.2.
"""

from pathlib import Path

import numpy as np
from numba import njit

from benchmarks import datasets
from benchmarks.arguments import create_parser
from pagecast.models.estimators import essf, kalman, smoother
from pagecast.models.evaluation import metrics

YEAR_DAYS = 365
TRAINING_DAYS = 2 * YEAR_DAYS
REPAIR_WINDOW_DAYS = 10
IMPULSE_Z_THRESHOLD = 2.5
SUM_DAYS = 28
LONG_HORIZON_DAYS = 180

type ErrorTable = dict[tuple[str, str], tuple[float, float]]  # (Re, adjusted Re) by (method, forecast target)


@njit
def run_holt_winters(views: np.ndarray, repair_impulses: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Run the paper's additive Holt-Winters with a weekly season over one page's daily `views`.

    Args:
        views: Shape (days,).
        repair_impulses: Whether to revert the updates of a window that has outliers of both signs.

    Returns:
        The level after each day, of shape (days,); the seasonal effects of the 7 days that follow each day, of shape
        (days, 7); and `views` with the repaired impulses replaced by fitted values.
    """
    day_count = len(views)
    levels = np.zeros(day_count)
    season = np.zeros(day_count)
    errors = np.zeros(day_count)
    z_scores = np.zeros(day_count)
    weekly_effects = np.zeros((day_count, 7))
    repaired = views.copy()
    centered_days = np.arange(7) - 3
    slope = (centered_days * views[:7]).sum() / 28
    levels[:7] = views[:7].mean() + slope * centered_days
    season[:7] = views[:7] - levels[:7]
    for day in range(7, day_count):
        errors[day] = views[day] - levels[day - 1] - season[day - 7]
        levels[day] = 0.5 * (views[day] - season[day - 7]) + 0.5 * levels[day - 1]
        season[day] = 0.25 * (views[day] - levels[day]) + 0.75 * season[day - 7]
        if repair_impulses and day >= 57:
            trimmed_rmse = np.sqrt(np.sort(errors[day - 50 : day] ** 2)[:45].mean())
            z_scores[day] = errors[day] / (trimmed_rmse + 1e-9)
            window_start = day - REPAIR_WINDOW_DAYS + 1
            aligned_z_scores = z_scores[window_start:day] * np.sign(z_scores[day])
            opposite_outliers = np.flatnonzero(aligned_z_scores < -IMPULSE_Z_THRESHOLD)
            if abs(z_scores[day]) > IMPULSE_Z_THRESHOLD and len(opposite_outliers):
                for window_day in range(window_start, day + 1):
                    season[window_day] = season[window_day - 7]
                levels[day] = (levels[day - REPAIR_WINDOW_DAYS] + views[day] - season[day]) / 2
                for impulse_day in range(window_start + opposite_outliers[0], day + 1):
                    repaired[impulse_day] = levels[day] + season[impulse_day]
        weekly_effects[day] = season[day - 6 : day + 1]
    return levels, weekly_effects, repaired


@njit
def run_kalman_filter(
    values: np.ndarray, state_size: int, observation_variance: float, disturbance_covariance: np.ndarray, horizon: int
) -> np.ndarray:
    """Filter the daily `values`, and return the forecast made after each day, of shape (days, horizon)."""
    mean = np.empty(state_size)
    covariance = np.empty((state_size, state_size))
    gain = np.empty(state_size)
    forecasts = np.empty((len(values), horizon))
    kalman.set_prior(mean, covariance, values[0])
    for day in range(len(values)):
        kalman.apply_measurement_update(mean, covariance, observation_variance, values[day], gain)
        kalman.apply_time_update(mean, covariance, disturbance_covariance)
        projected_mean = mean.copy()
        for step in range(horizon):
            forecasts[day, step] = kalman.predict_observation(projected_mean)
            kalman.apply_transition(projected_mean)
    return forecasts


def forecast_state_space(views: np.ndarray, repaired: np.ndarray, order: int) -> np.ndarray:
    """Fit the variances H and Q by EM on the first two years of `repaired`, then filter the raw `views`.

    Args:
        views: One page's daily views.
        repaired: The same, with impulses repaired.
        order: The paper's q, the number of level terms in the state.

    Returns:
        The views forecast after each day, of shape (days, `SUM_DAYS`).
    """
    scale = np.median(views[:TRAINING_DAYS]) + 1
    state_size = 6 + order
    observation_variance = 0.1
    disturbance_covariance = np.diag([1e-4, 1e-2])
    for _ in range(8):
        observation_variance = smoother.run_em_step(
            repaired[:TRAINING_DAYS] / scale, views[0] / scale, state_size, observation_variance, disturbance_covariance
        )
    return scale * run_kalman_filter(views / scale, state_size, observation_variance, disturbance_covariance, SUM_DAYS)


def fit_yearly_season(levels: np.ndarray, smoothness: float | None, fit_scales: bool) -> np.ndarray:
    """Fit ESSF to two years of daily `levels`, and return the next year's seasonal effects, of shape (365,).

    Args:
        levels: Holt-Winters levels, of shape (730,).
        smoothness: The paper's lambda, or None for the fast variant, which ignores `fit_scales`.
        fit_scales: Whether the season's amplitude may vary from year to year.
    """
    if smoothness is None:
        years = levels.reshape(2, YEAR_DAYS)
        next_season = np.empty(YEAR_DAYS)
        essf.fit_season(years, True, next_season, np.empty_like(years))
        return next_season
    days = np.arange(TRAINING_DAYS)
    year_fractions = np.arange(YEAR_DAYS) / YEAR_DAYS
    data_weight = essf.SMOOTHNESS / smoothness  # The solver's lambda is fixed, so the data term is scaled instead.
    fitted_season = np.zeros(TRAINING_DAYS)
    for _ in range(5):
        trend = np.polyval(np.polyfit(days, levels - fitted_season, 1), days)
        detrended = (levels - trend).reshape(2, YEAR_DAYS)
        scales = np.ones(3)
        for _ in range(2):
            daily_scales = np.outer(scales[:-1], 1 - year_fractions) + np.outer(scales[1:], year_fractions)
            template = data_weight * (daily_scales * detrended).sum(axis=0)
            essf.solve_template(data_weight * (daily_scales**2).sum(axis=0), template)
            if fit_scales:
                essf.solve_scales(detrended, template, scales)
                scales = scales.clip(*essf.SCALE_LIMITS)
        fitted_season = (daily_scales * template).ravel()
    return scales[-1] * template


def compute_relative_errors(
    views: np.ndarray, forecasts: np.ndarray, days_ahead: int, summed_days: int = 1
) -> tuple[float, float]:
    """Return the paper's Re and adjusted Re, in percent, over the forecasts made in the year after training.

    Args:
        views: One page's daily views.
        forecasts: At each index, the forecast made after that day.
        days_ahead: The distance from that day to the first day that is forecast.
        summed_days: The number of consecutive days whose sum is forecast.
    """
    rolling_sums = np.convolve(views, np.ones(summed_days), "valid")
    actual = rolling_sums[TRAINING_DAYS + days_ahead :][:YEAR_DAYS]
    predicted = forecasts[TRAINING_DAYS:][: len(actual)]
    result = metrics.compute_metrics(np.zeros(len(actual), int), actual, predicted)
    return result.re, result.adjusted_re


def evaluate_essf(
    views: np.ndarray, levels: np.ndarray, weekly_effects: np.ndarray, repaired: np.ndarray
) -> ErrorTable:
    """Return the errors of each ESSF variant on `views`, 1 and 180 days ahead, given `run_holt_winters`' results."""
    variants: dict[str, tuple[float | None, bool]] = {
        f"lambda {smoothness:g}": (smoothness, True) for smoothness in (1000, 1e-6, 10, 100, 10_000)
    }
    variants["no scaling"] = (1000, False)
    variants["fast"] = (None, True)
    days = np.arange(len(views))
    training_levels, _, _ = run_holt_winters(repaired[:TRAINING_DAYS], False)
    centered_days = np.arange(TRAINING_DAYS) - (TRAINING_DAYS - 1) / 2
    slope_weights = centered_days / (centered_days @ centered_days)  # least squares over a two-year window
    errors: ErrorTable = {}
    for variant, (smoothness, fit_scales) in variants.items():
        yearly_effects = fit_yearly_season(training_levels, smoothness, fit_scales)
        deseasonalized = levels - yearly_effects[days % YEAR_DAYS]
        slopes = np.append(np.zeros(TRAINING_DAYS - 1), np.correlate(deseasonalized, slope_weights))
        for target, days_ahead in ("1 day", 1), ("180 days", LONG_HORIZON_DAYS):
            trend = deseasonalized + days_ahead * slopes
            forecasts = (
                trend + yearly_effects[(days + days_ahead) % YEAR_DAYS] + weekly_effects[:, (days_ahead - 1) % 7]
            )
            errors[f"ESSF, {variant}", target] = compute_relative_errors(views, forecasts, days_ahead)
    return errors


def evaluate_page(views: np.ndarray) -> ErrorTable:
    """Return Re and adjusted Re on one page's daily `views`, for each method and forecast target."""
    errors: ErrorTable = {}
    levels, weekly_effects, _ = run_holt_winters(views, False)
    errors["Holt-Winters, no repair", "1 day"] = compute_relative_errors(views, levels + weekly_effects[:, 0], 1)
    levels, weekly_effects, repaired = run_holt_winters(views, True)
    errors["Holt-Winters", "1 day"] = compute_relative_errors(views, levels + weekly_effects[:, 0], 1)
    sums = SUM_DAYS * levels + SUM_DAYS // 7 * weekly_effects.sum(axis=1)
    errors["Holt-Winters", "sum of 28 days"] = compute_relative_errors(views, sums, 1, SUM_DAYS)
    long_forecasts = levels + weekly_effects[:, (LONG_HORIZON_DAYS - 1) % 7]
    errors["Holt-Winters", "180 days"] = compute_relative_errors(views, long_forecasts, LONG_HORIZON_DAYS)
    for order in 1, 14:
        method = f"GLS, q = {order}"
        forecasts = forecast_state_space(views, repaired, order)
        errors[method, "1 day"] = compute_relative_errors(views, forecasts[:, 0], 1)
        errors[method, "sum of 28 days"] = compute_relative_errors(views, forecasts.sum(axis=1), 1, SUM_DAYS)
    return errors | evaluate_essf(views, levels, weekly_effects, repaired)


def classify_pages(pages: list[np.ndarray]) -> dict[str, np.ndarray]:
    """Return a boolean mask over `pages` for each group: all, spiky, stable, and strong or weak yearly seasonality."""
    is_spiky = np.empty(len(pages), bool)
    yearly_correlations = np.empty(len(pages))
    for index, views in enumerate(pages):
        test_views = views[TRAINING_DAYS:]
        is_spiky[index] = np.quantile(test_views, 0.99) > 5 * np.median(test_views)
        weekly_medians = np.median(np.log1p(views[:728]).reshape(2, 52, 7), axis=2)
        yearly_correlations[index] = np.corrcoef(weekly_medians)[0, 1]
    return {
        "all": np.ones(len(pages), bool),
        "spiky": is_spiky,
        "stable": ~is_spiky,
        "strong": yearly_correlations > 0.6,
        "weak": yearly_correlations < 0.2,
    }


def main() -> None:
    """Print a table of median errors, with a row per method and forecast target and a column per group of pages."""
    parser = create_parser(__doc__)
    parser.add_argument("data", type=Path)
    arguments = parser.parse_args()
    pages: list[np.ndarray] = []
    for _, site_views in datasets.read_sites(arguments.data):
        pages.extend(site_views.dropna(axis=1).to_numpy().T.copy())
    error_tables = [evaluate_page(views) for views in pages]
    masks = classify_pages(pages)
    headers = [f"{group} ({mask.sum()})".rjust(13) for group, mask in masks.items()]
    print("Re / adjusted Re".ljust(42), *headers)
    for key in error_tables[0]:
        errors = np.array([table[key] for table in error_tables])
        medians = [np.median(errors[mask], axis=0) for mask in masks.values()]
        print(", ".join(key).ljust(42), *(f"{re:6.1f} /{adjusted_re:5.1f}" for re, adjusted_re in medians))


if __name__ == "__main__":
    main()
