"""A series' stored days, decoded and with prefix sums, so that the mean of any range takes constant time.

A lag is a number of days before the last closed day, which has lag 0.
"""

import math
from typing import NamedTuple

import numpy as np

from pagecast.models import calendar
from pagecast.models.calendar import DAYS_PER_WEEK
from pagecast.models.components import daily
from pagecast.models.components.daily import HISTORY_DAYS
from pagecast.models.jit import inline
from pagecast.models.numerics import clip_magnitude, compute_median_of_seven
from pagecast.models.types import Floats, Ints, Record, Records

MEDIAN_RADIUS = DAYS_PER_WEEK // 2  # observed days on each side in the running median
CLIP_SIGMAS = 2.5  # limit on a residual, in standard deviations of the noise


class DailyWindow(NamedTuple):
    """Daily log(1 + views) minus weekday effects. Holidays and events count as missing."""

    observed: Floats  # the observed values, newest first, with MEDIAN_RADIUS mirrored values at each end
    observed_lags: Ints  # lag of each observed value
    values: Floats  # by lag; NaN where missing
    residuals: Floats  # by lag: the value minus the running median; 0 where missing
    prefix_sums: Floats  # element i sums the values at lags below i, with their residuals clipped
    prefix_counts: Floats  # element i counts those values
    scratch: Floats  # work buffer for any function that takes the window

    @classmethod
    def create_empty(cls) -> DailyWindow:
        """Allocate a window for `HISTORY_DAYS` days, with zero values and residuals."""
        observed, values, residuals, scratch = np.zeros((4, HISTORY_DAYS + DAYS_PER_WEEK), np.float32)
        prefix_sums, prefix_counts = np.zeros((2, HISTORY_DAYS + 1))
        return cls(observed, np.empty(HISTORY_DAYS, np.int64), values, residuals, prefix_sums, prefix_counts, scratch)


@inline
def load_window(
    window: DailyWindow, daily_state: Record, history: Record, weekday_effects: Floats, calendar_table: Records
) -> tuple[int, float]:
    """Overwrite `window` with the stored days of one series.

    Args:
        window: Output.
        daily_state: `daily.STATE` record of the series.
        history: `daily.HISTORY` record of the series.
        weekday_effects: Effects to subtract, in log(1 + views), shape (7,).
        calendar_table: From `calendar.build_table`.

    Returns:
        The number of observed days, and the standard deviation of their noise.
    """
    observed = window.observed
    medians = window.scratch
    count = 0
    for lag in range(HISTORY_DAYS):
        window.values[lag] = math.nan
        window.residuals[lag] = 0
    for lag in range(min(daily_state.age_days, HISTORY_DAYS)):
        day = daily_state.current_day - 1 - lag
        value = daily.get_value(history, day)
        if not math.isnan(value) and not calendar.get_day(calendar_table, day).is_event:
            window.values[lag] = value - weekday_effects[calendar.get_weekday(day)]
            observed[MEDIAN_RADIUS + count] = window.values[lag]
            window.observed_lags[count] = lag
            count += 1
    for offset in range(MEDIAN_RADIUS if count else 0):
        observed[MEDIAN_RADIUS - 1 - offset] = observed[MEDIAN_RADIUS + min(offset + 1, count - 1)]
        observed[MEDIAN_RADIUS + count + offset] = observed[MEDIAN_RADIUS + max(count - 2 - offset, 0)]
    for index in range(count):
        medians[index] = compute_median_of_seven(observed[index : index + DAYS_PER_WEEK])
    noise_std = estimate_noise_std(window, count)
    for index in range(count):
        window.residuals[window.observed_lags[index]] = observed[MEDIAN_RADIUS + index] - medians[index]
    update_prefix_sums(window, noise_std)
    return count, noise_std


@inline
def update_prefix_sums(window: DailyWindow, noise_std: float) -> None:
    """Recompute the prefix sums and counts of `window`, with residuals clipped to `CLIP_SIGMAS` x `noise_std`."""
    total = 0.0
    count = 0.0
    for lag in range(HISTORY_DAYS):
        if not math.isnan(window.values[lag]):
            residual = window.residuals[lag]
            total += window.values[lag] - residual + clip_magnitude(residual, CLIP_SIGMAS * noise_std)
            count += 1
        window.prefix_sums[lag + 1] = total
        window.prefix_counts[lag + 1] = count


@inline
def get_observed(window: DailyWindow, index: int) -> float:
    """Return the value of the `index`-th newest observed day, counting from 0 and skipping missing days."""
    return float(window.observed[MEDIAN_RADIUS + index])


@inline
def estimate_noise_std(window: DailyWindow, count: int) -> float:
    """Return a robust standard deviation of the noise in the newest `count` observed days, from their differences.

    The result is 0 if `count` is under 2.
    """
    mean_difference = math.inf
    for _ in range(2):  # The second pass clips at three times the first one's mean.
        total = 0.0
        for index in range(count - 1):
            total += min(abs(get_observed(window, index) - get_observed(window, index + 1)), 3 * mean_difference)
        mean_difference = total / max(count - 1, 1)
    return 0.9 * mean_difference


@inline
def get_mean(window: DailyWindow, start_lag: int, stop_lag: int) -> float:
    """Return the robust mean of the days from `start_lag` to before `stop_lag`; NaN if under a third are observed."""
    start = min(max(start_lag, 0), HISTORY_DAYS)
    stop = min(max(stop_lag, 0), HISTORY_DAYS)
    count = window.prefix_counts[stop] - window.prefix_counts[start]
    if 3 * count < stop_lag - start_lag:
        return math.nan
    return float((window.prefix_sums[stop] - window.prefix_sums[start]) / count)


@inline
def get_recent_mean(window: DailyWindow, day_count: int) -> float:
    """Return the robust mean of the observed days among the last `day_count`, however few; NaN if there are none."""
    count = window.prefix_counts[day_count]
    return float(window.prefix_sums[day_count] / count) if count else math.nan


@inline
def get_value(window: DailyWindow, lag: int) -> float:
    """Return the value `lag` days before the last closed day; NaN if it is missing or outside the window."""
    return float(window.values[lag]) if 0 <= lag < HISTORY_DAYS else math.nan


@inline
def get_residual(window: DailyWindow, lag: int) -> float:
    """Return the deviation from the running median `lag` days before the last closed day; 0 if there is none."""
    return float(window.residuals[lag]) if 0 <= lag < HISTORY_DAYS else 0.0
