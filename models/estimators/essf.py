"""Elastic Smooth Season Fitting (Li and Moore): one yearly template y, multiplied by a scale c[k] for each year k.

Both variants alternate between fitting a linear trend and fitting the season to the detrended levels z.
"""

import numpy as np

from pagecast.models.jit import inline, kernel
from pagecast.models.types import Floats

SMOOTHNESS = 1000.0  # lambda, the penalty on the template's second differences
SMOOTHING_WINDOW_DAYS = 15  # width of the fast variant's moving average
TREND_ITERATIONS = 5  # alternations between trend and season
SCALE_ITERATIONS = 2  # alternations between template and scales
# Bounds on a scale. The last one multiplies the whole forecast, and is poorly determined if the year ends flat.
SCALE_LIMITS = (0.5, 1.5)


@kernel
def fit_season(levels: Floats, fast: bool, next_season: Floats, detrended: Floats) -> float:
    """Fit a linear trend and a yearly season to whole years of daily levels.

    Args:
        levels: Daily levels without weekday effects, shape (years, days).
        fast: Whether to use `fit_fast` instead of `fit_elastic`.
        next_season: Output: the season forecast for the next year, shape (days,).
        detrended: Output: `levels` minus the trend line, shape (years, days).

    Returns:
        The slope of the trend, per day.
    """
    year_count, day_count = levels.shape
    season = np.zeros((year_count, day_count))
    scales = np.ones(year_count + 1)
    slope = 0.0
    for _ in range(TREND_ITERATIONS):
        slope = _remove_trend(levels, season, detrended)
        if fast:
            fit_fast(detrended, next_season, scales)
        else:
            fit_elastic(detrended, next_season, scales)
        for year in range(year_count):
            for day in range(day_count):
                scale = scales[year + 1] if fast else _interpolate_scale(scales, year, day / day_count)
                season[year, day] = next_season[day] * scale
    for day in range(day_count):
        next_season[day] *= scales[year_count]
    return slope


@inline
def _remove_trend(levels: Floats, season: Floats, detrended: Floats) -> float:
    """Fit a least-squares line to `levels - season`, and return its slope per day.

    Args:
        levels: Daily levels without weekday effects, shape (years, days).
        season: Current estimate of the season, shape (years, days).
        detrended: Output: `levels` minus the line, shape (years, days).
    """
    year_count, day_count = levels.shape
    count = year_count * day_count
    midpoint = (count - 1) / 2
    total = 0.0
    moment = 0.0
    for year in range(year_count):
        for day in range(day_count):
            total += levels[year, day] - season[year, day]
            moment += (levels[year, day] - season[year, day]) * (year * day_count + day - midpoint)
    mean = total / count
    slope = moment * 12 / (count * (count * count - 1.0))
    for year in range(year_count):
        for day in range(day_count):
            detrended[year, day] = levels[year, day] - mean - slope * (year * day_count + day - midpoint)
    return float(slope)


@inline
def _interpolate_scale(scales: Floats, year: int, year_fraction: float) -> float:
    """Return the template's scale at `year_fraction` (0 to 1) of `year`: linear from `scales[year]` to the next."""
    return float((1 - year_fraction) * scales[year] + year_fraction * scales[year + 1])


@inline
def _clip_scale(scale: float) -> float:
    """Return a year's `scale` clipped to `SCALE_LIMITS`."""
    return min(max(scale, SCALE_LIMITS[0]), SCALE_LIMITS[1])


@kernel
def fit_elastic(detrended: Floats, template: Floats, scales: Floats) -> None:
    """Fit full ESSF: minimize sum (z - scale y)^2 + lambda sum (second differences of y)^2.

    Args:
        detrended: Detrended levels z, shape (years, days).
        template: Output: y, shape (days,).
        scales: Output: c, shape (years + 1,). Within year k the scale runs linearly from c[k] to c[k + 1].
    """
    year_count, day_count = detrended.shape
    weights = np.empty(day_count)
    scales[:] = 1
    for _ in range(SCALE_ITERATIONS):
        for day in range(day_count):
            weights[day] = 0
            template[day] = 0
            for year in range(year_count):
                scale = _interpolate_scale(scales, year, day / day_count)
                weights[day] += scale * scale
                template[day] += scale * detrended[year, day]
        solve_template(weights, template)
        solve_scales(detrended, template, scales)
        for year in range(year_count + 1):
            scales[year] = _clip_scale(scales[year])


@kernel
def solve_template(weights: Floats, template: Floats) -> None:
    """Solve (diag(weights) + lambda C) y = b for the template y, where C is circulant on (1, -4, 6, -4, 1).

    Symmetric elimination keeps the matrix inside its band and its last two columns, so the cost is linear.

    Args:
        weights: Sum of the squared scales for each day of the year, shape (days,).
        template: The right-hand side b, shape (days,). Overwritten with y.
    """
    day_count = len(template)
    band_size = day_count - 2
    # Row j holds columns j, j + 1 and j + 2 in `band`, except for the last two columns, which are in `border`.
    band = np.zeros((day_count, 3))
    border = np.zeros((day_count, 2))
    for j in range(day_count):
        for offset in range(3):
            entry = weights[j] + 6 * SMOOTHNESS if offset == 0 else (-4 * SMOOTHNESS if offset == 1 else SMOOTHNESS)
            row = min(j, (j + offset) % day_count)
            column = max(j, (j + offset) % day_count)
            if column < band_size:
                band[row, offset] = entry
            else:
                border[row, column - band_size] = entry
    for j in range(band_size):
        inverse_pivot = 1 / band[j, 0]
        band[j, 0] = inverse_pivot
        for offset in range(1, 3):
            factor = band[j, offset] * inverse_pivot
            for column in range(offset, 3):
                band[j + offset, column - offset] -= factor * band[j, column]
            template[j + offset] -= factor * template[j]
            for column in range(2):
                border[j + offset, column] -= factor * border[j, column]
        for row in range(2):
            factor = border[j, row] * inverse_pivot
            template[band_size + row] -= factor * template[j]
            for column in range(row, 2):
                border[band_size + row, column] -= factor * border[j, column]
    factor = border[band_size, 1] / border[band_size, 0]
    template[-1] = (template[-1] - factor * template[-2]) / (border[-1, 1] - factor * border[band_size, 1])
    template[-2] = (template[-2] - border[band_size, 1] * template[-1]) / border[band_size, 0]
    for j in range(band_size - 1, -1, -1):
        band_terms = band[j, 1] * template[j + 1] + band[j, 2] * template[j + 2]
        solved_terms = band_terms + border[j, 0] * template[-2] + border[j, 1] * template[-1]
        template[j] = (template[j] - solved_terms) * band[j, 0]


@kernel
def solve_scales(detrended: Floats, template: Floats, scales: Floats) -> None:
    """Solve the tridiagonal least-squares system for the yearly scales c[1..K], with c[0] = 1.

    The paper's appendix misprints the last row of this system.

    Args:
        detrended: Detrended levels z, shape (years, days).
        template: Yearly template y, shape (days,).
        scales: Output: c, shape (years + 1,); all 1 if the template is flat.
    """
    year_count, day_count = detrended.shape
    # Inner products of the template under a rising ramp (weight of a year's end) and a falling one (of its start).
    rising_square = 0.0
    cross_product = 0.0
    falling_square = 0.0
    right_side = np.zeros(year_count + 1)
    diagonal = np.empty(year_count + 1)
    for day in range(day_count):
        rising = template[day] * day / day_count
        falling = template[day] - rising
        rising_square += rising * rising
        cross_product += rising * falling
        falling_square += falling * falling
        for year in range(year_count):
            right_side[year] += falling * detrended[year, day]
            right_side[year + 1] += rising * detrended[year, day]
    scales[:] = 1
    if rising_square < 1e-12:
        return
    right_side[1] -= cross_product
    for year in range(1, year_count + 1):
        diagonal[year] = rising_square + falling_square if year < year_count else rising_square
        if year > 1:
            diagonal[year] -= cross_product * cross_product / diagonal[year - 1]
            right_side[year] -= cross_product * right_side[year - 1] / diagonal[year - 1]
    for year in range(year_count, 0, -1):
        solved_term = cross_product * scales[year + 1] if year < year_count else 0.0
        scales[year] = (right_side[year] - solved_term) / diagonal[year]


@kernel
def fit_fast(detrended: Floats, template: Floats, scales: Floats) -> None:
    """Fit fast ESSF: one constant scale per year and no penalty, then a moving average of the template.

    Args:
        detrended: Detrended levels z, shape (years, days).
        template: Output: y, shape (days,).
        scales: Output, shape (years + 1,); the scale of year k is `scales[k + 1]`.
    """
    year_count, day_count = detrended.shape
    raw_template = np.empty(day_count)
    scales[:] = 1
    for _ in range(SCALE_ITERATIONS):
        scale_square_sum = 0.0
        template_square_sum = 0.0
        for year in range(year_count):
            scale_square_sum += scales[year + 1] ** 2
        for day in range(day_count):
            raw_template[day] = 0
            for year in range(year_count):
                raw_template[day] += scales[year + 1] * detrended[year, day] / scale_square_sum
            template_square_sum += raw_template[day] ** 2
        for year in range(year_count):
            product = 0.0
            for day in range(day_count):
                product += detrended[year, day] * raw_template[day]
            scales[year + 1] = _clip_scale(product / template_square_sum) if template_square_sum > 1e-12 else 1.0
    smooth_circular(raw_template, template)


@inline
def smooth_circular(values: Floats, out: Floats) -> None:
    """Write to `out` the centered moving average of `values` over `SMOOTHING_WINDOW_DAYS`, wrapping at the ends."""
    day_count = len(values)
    radius = SMOOTHING_WINDOW_DAYS // 2
    total = 0.0
    for day in range(-radius - 1, radius):
        total += values[day]
    for day in range(day_count):
        entering = day + radius - day_count if day + radius >= day_count else day + radius
        total += values[entering] - values[day - radius - 1]
        out[day] = total / SMOOTHING_WINDOW_DAYS
