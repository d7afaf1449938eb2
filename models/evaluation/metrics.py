"""Forecast error metrics, and the baseline forecasts that models are compared with."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from pagecast.models.config import ModelConfig
from pagecast.models.types import Flags, Floats, Ints

SEASONAL_NAIVE = "seasonal naive"  # the latest value at the same phase
MEAN_OF_PAST = "mean of past"  # the mean of all past values
MOVING_AVERAGE = "moving average"  # the mean of the last AVERAGED_CYCLES values at the same phase
BASELINES = (SEASONAL_NAIVE, MEAN_OF_PAST, MOVING_AVERAGE)  # names as published, in stored order
AVERAGED_CYCLES = 4  # seasonal cycles that the seasonal baselines read
TRIMMED_FRACTION = 0.05  # of each page's largest errors, which the adjusted Re leaves out


class Metrics(NamedTuple):
    """Error metrics of one method. The field names are published as column names."""

    values: int  # number of forecasts scored
    smape: float  # symmetric mean absolute percentage error of the rounded forecasts
    re: float  # Li and Moore's relative error in percent, averaged over pages
    adjusted_re: float  # the same without each page's largest errors
    coverage: float | None  # percentage of values inside their interval; None without intervals


def get_horizon_band_ends(config: ModelConfig) -> Ints:
    """Return the last horizon, in buckets, of each band of horizons that is scored separately; ascending."""
    if config.buckets_per_day == 1:
        return np.array([1, 7, 30, 90, 365])
    return np.unique(
        [
            1,
            max(config.buckets_per_day // 24, 1),
            config.buckets_per_day,
            7 * config.buckets_per_day,
            30 * config.buckets_per_day,
        ]
    )


def compute_seasonal_baselines(recent_views: Floats, steps_ahead: Ints, cycle_length: int) -> Mapping[str, Floats]:
    """Return the seasonal naive and the seasonal moving average forecasts.

    Args:
        recent_views: The last `AVERAGED_CYCLES` cycles, oldest first, shape (buckets, pages); NaN where missing.
        steps_ahead: Horizons to forecast, where 0 is the next bucket.
        cycle_length: Buckets per seasonal cycle.

    Returns:
        Views of shape (pages, horizons), by baseline name; NaN where a phase has no observation.
    """
    same_phase = recent_views.reshape(AVERAGED_CYCLES, cycle_length, -1)[::-1, steps_ahead % cycle_length]
    observed = ~np.isnan(same_phase)
    latest = np.take_along_axis(same_phase, observed.argmax(axis=0)[None], 0)[0]
    average = np.nansum(same_phase, axis=0) / np.where(observed.any(axis=0), observed.sum(axis=0), np.nan)
    return {SEASONAL_NAIVE: latest.T, MOVING_AVERAGE: average.T}


def compute_metrics(
    page_ids: Ints, views: Floats, median: Floats, bounds: tuple[Floats, Floats] | None = None
) -> Metrics:
    """Score forecasts against observed views. All arrays have shape (forecasts,).

    Re is sqrt(sum error^2 / sum views^2) per page. The adjusted Re leaves a page's worst 5% out of both sums.
    Pages without views are left out of Re, which is 0 if no page has any.

    Args:
        page_ids: Identifies the page of each forecast.
        views: Observed views.
        median: Forecast views.
        bounds: Lower and upper bounds in views, if the method has intervals.
    """
    squared_errors = (median - views) ** 2
    order = np.lexsort((-squared_errors, page_ids))
    _, starts, page_indexes, counts = np.unique(
        page_ids[order], return_index=True, return_inverse=True, return_counts=True
    )
    is_untrimmed = np.arange(len(order)) - starts[page_indexes] >= np.floor(TRIMMED_FRACTION * counts)[page_indexes]

    def compute_relative_error(included: Flags | bool) -> float:
        """Return Re in percent over the `included` forecasts in sorted order, averaged over pages with views."""
        errors, totals = (np.bincount(page_indexes, values[order] * included) for values in (squared_errors, views**2))
        return float(100 * np.sqrt(errors[totals > 0] / totals[totals > 0]).mean()) if totals.any() else 0.0

    rounded = median.round()
    smape = float((200 * np.abs(rounded - views.round()) / np.maximum(rounded + views.round(), 1)).mean())
    coverage = bounds and float(100 * ((bounds[0].round() <= views) & (views <= bounds[1].round())).mean())
    return Metrics(len(views), smape, compute_relative_error(True), compute_relative_error(is_untrimmed), coverage)
