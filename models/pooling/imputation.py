"""Imputation of missing views in a whole table, from each page's season, its smoothed level and the other pages.

Several candidate estimates are computed, and each page takes the one that best predicts its own held-out blocks.
"""

import math

import numpy as np

from pagecast.models.calendar import DAYS_PER_WEEK
from pagecast.models.estimators import mvtm
from pagecast.models.estimators.least_squares import SparseRows
from pagecast.models.jit import kernel
from pagecast.models.pooling.factors import MEMBER, MIN_MEMBERS, fit_standardization
from pagecast.models.types import Flags, Floats, Ints

MAX_FITTED_PAGES = 400  # in the sample that the factor model is fitted to
MAX_FITTED_VALUES = 2_000_000  # pages x buckets in that sample
BATCH_VALUES = 250_000  # pages x buckets processed at once
# The candidate estimates are the combinations of the next three.
POOL_WEIGHTS = (0.0, 0.5, 1.0)  # weight of the other pages
LEVEL_SETTINGS = [(3, 0.3), (3, 5), (15, 0.5), (15, 10), (100, 2), (100, 100)]  # (memory in days, signal variance)
SEASON_DRIFT_VARIANCES = (0.1, 3.0)  # signal variance of the season's drift over about 20 weeks; or no drift


def impute_views(views: Floats, buckets_per_day: int) -> Floats:
    """Return a copy of `views` with an estimate for every NaN, except on pages that have no observation at all.

    Args:
        views: Views, shape (pages, buckets).
        buckets_per_day: Buckets per day.
    """
    imputed = views.copy()
    rows = np.flatnonzero(~np.isnan(views).all(axis=1))
    incomplete_rows = rows[np.isnan(views[rows]).any(axis=1)]
    if not len(incomplete_rows):
        return imputed
    padded_length = max(views.shape[1], DAYS_PER_WEEK * buckets_per_day)
    batch_size = BATCH_VALUES // padded_length + 1
    block_length = max(min(14 * buckets_per_day, views.shape[1] // 28), 1)

    def get_held_out_mask(pages: Ints) -> Flags:
        """Mask every sixth block of the rows `pages`, except on a page that would have no observation left."""
        mask = (np.arange(views.shape[1]) // block_length + pages[:, None]) % 6 == 0
        return np.asarray(mask & (~np.isnan(views[pages]) & ~mask).any(axis=1, keepdims=True))

    def split_batches(pages: Ints) -> list[Ints]:
        """Split the row indexes `pages` into batches of at most `batch_size`."""
        return [pages[start : start + batch_size] for start in range(0, len(pages), batch_size)]

    sample = rows[np.argsort(-np.nanmean(views[rows], axis=1), kind="stable")][: 8 * MAX_FITTED_PAGES]
    sample = sample[np.linspace(0, len(sample) - 1, min(len(sample), MAX_FITTED_PAGES)).astype(np.int64)]
    sample = sample[: max(MAX_FITTED_VALUES // padded_length, 2 * MIN_MEMBERS)]
    standardized = [
        _Decomposition(np.log1p(views[pages]), buckets_per_day).standardized for pages in split_batches(sample)
    ]
    validation_model, final_model = _fit_factor_models(np.concatenate(standardized), get_held_out_mask(sample))
    sample_errors = [
        _compute_validation_errors(np.log1p(views[pages]), get_held_out_mask(pages), validation_model, buckets_per_day)
        for pages in split_batches(sample)
    ]
    # One page's own errors are too noisy to choose by, so the sample's mean errors are added to them.
    mean_errors = np.concatenate(sample_errors, axis=1).mean(axis=1, keepdims=True)
    for pages in split_batches(incomplete_rows):
        values = np.log1p(views[pages])
        errors = _compute_validation_errors(values, get_held_out_mask(pages), validation_model, buckets_per_day)
        best = (errors + mean_errors).argmin(axis=0)
        estimates = np.choose(best[:, None], _Decomposition(values, buckets_per_day).compute_candidates(final_model))
        imputed[pages] = np.where(np.isnan(values), np.expm1(np.maximum(estimates, 0)), views[pages])
    return imputed


class _Decomposition:
    """A batch of pages, split into a daily and weekly season and a remainder."""

    def __init__(self, values: Floats, buckets_per_day: int) -> None:
        """Decompose `values`, in log(1 + views) with shape (pages, buckets) and NaN where missing."""
        self._buckets_per_day = buckets_per_day
        self._season = np.zeros_like(values)
        for period in dict.fromkeys((buckets_per_day, DAYS_PER_WEEK * buckets_per_day)):
            remainder = values - self._season
            self._season += _estimate_season(remainder - _smooth_level(remainder, 100 * buckets_per_day, 1), period)
        self._remainder = values - self._season
        members = np.zeros(len(values), MEMBER)
        self.standardized = fit_standardization(self._remainder, members)  # the input of the factor model
        self._scale = members["scale"][:, None]

    def compute_candidates(self, model: mvtm.Estimator | None) -> list[Floats]:
        """Return an estimate of every value for each combination of level setting, pool weight and season drift.

        Args:
            model: Factor model of the other pages, or None if there are too few.

        Returns:
            Arrays of log(1 + views), each of shape (pages, buckets).
        """
        pooled = np.zeros_like(self._remainder)
        if model:
            pooled = self._scale * (model.fold_in(SparseRows.from_dense(self.standardized)) @ model.factors.T)
        has_pool = model is not None and np.diff(model.observed.columns.offsets) >= MIN_MEMBERS - 1
        pooled_where_observed = np.where(np.isnan(self._remainder), np.nan, pooled)
        drifts = self._estimate_season_drifts()
        candidates = list[Floats]()
        for setting in LEVEL_SETTINGS:
            own_estimate = self._season + self._interpolate_level(self._remainder, *setting)
            pool_term = (pooled - self._interpolate_level(pooled_where_observed, *setting)) * has_pool
            candidates += [
                own_estimate + weight * pool_term + drift
                for weight in POOL_WEIGHTS
                for drift in [0 * pool_term, *drifts]
            ]
        return candidates

    def _estimate_season_drifts(self) -> list[Floats]:
        """Return the weekly season's slow change for each of `SEASON_DRIFT_VARIANCES`, shape (pages, buckets)."""
        deviations = self._remainder - self._interpolate_level(self._remainder, 15, 0.1 / self._buckets_per_day)
        page_count, bucket_count = deviations.shape
        by_phase = _reshape_to_cycles(deviations, DAYS_PER_WEEK * self._buckets_per_day).swapaxes(1, 2)
        drifts = []
        for variance in SEASON_DRIFT_VARIANCES:
            drift = _smooth_zero_mean(by_phase.reshape(-1, by_phase.shape[2]), 20, variance)
            drifts.append(drift.reshape(by_phase.shape).swapaxes(1, 2).reshape(page_count, -1)[:, :bucket_count])
        return drifts

    def _interpolate_level(self, values: Floats, memory_days: float, signal_variance: float) -> Floats:
        """Return the level of `values` at every bucket, missing or not: a 300-day smoother plus a faster one.

        Args:
            values: Shape (pages, buckets); NaN where missing.
            memory_days: Time constant of the faster smoother.
            signal_variance: Variance of the level, as a multiple of the noise variance.
        """
        slow_level = _smooth_level(values, 300 * self._buckets_per_day, 0.3 / self._buckets_per_day)
        return slow_level + _smooth_level(values - slow_level, memory_days * self._buckets_per_day, signal_variance)


def _fit_factor_models(standardized: Floats, held_out: Flags) -> list[mvtm.Estimator | None]:
    """Fit two factor models to a matrix of pages x buckets: one without the `held_out` entries, and one with them.

    Both are None if there are fewer than `MIN_MEMBERS` pages.
    """
    if len(standardized) < MIN_MEMBERS:
        return [None, None]
    noise_variance = mvtm.select_noise_variance(
        mvtm.ModeEstimator, standardized, [held_out], 2.0 ** np.arange(-3, 2), 10
    )
    return [
        mvtm.fit_estimator(mvtm.ModeEstimator, mvtm.ObservedMatrix(matrix), noise_variance, 15)
        for matrix in (np.where(held_out, np.nan, standardized), standardized)
    ]


def _compute_validation_errors(
    values: Floats, held_out: Flags, model: mvtm.Estimator | None, buckets_per_day: int
) -> Floats:
    """Return each candidate's absolute error on each page's held-out values, over the mean error of all candidates.

    Args:
        values: log(1 + views), shape (pages, buckets); NaN where missing.
        held_out: Mask of the values to hide and predict.
        model: Factor model fitted without the held-out values, or None.
        buckets_per_day: Buckets per day.

    Returns:
        Shape (candidates, pages).
    """
    candidates = _Decomposition(np.where(held_out, np.nan, values), buckets_per_day).compute_candidates(model)
    errors = np.array(
        [np.nansum(np.minimum(np.abs(estimate - values), 1.5) * held_out, axis=1) for estimate in candidates]
    )
    relative_errors: Floats = errors / (errors.mean(axis=0) + 1e-9)
    return relative_errors


def _reshape_to_cycles(values: Floats, period: int) -> Floats:
    """Reshape (pages, buckets) to (pages, cycles, period), padding the last cycle with NaN."""
    padded = np.pad(values, [(0, 0), (0, -values.shape[1] % period)], constant_values=np.nan)
    return padded.reshape(len(values), -1, period)


def _estimate_season(values: Floats, period: int) -> Floats:
    """Return the robust mean of `values` at each phase of `period` buckets, tiled to their shape (pages, buckets).

    A mean of few values is shrunk toward 0.
    """
    cycles = _reshape_to_cycles(values, period)
    counts = (~np.isnan(cycles)).sum(axis=1, keepdims=True)
    means = np.nansum(cycles, axis=1, keepdims=True) / np.maximum(counts, 1)
    limit = 2 * np.nanmean(np.abs(cycles - means), axis=(1, 2), keepdims=True)
    means += np.nansum((cycles - means).clip(-limit, limit), axis=1, keepdims=True) / np.maximum(counts, 1)
    return np.tile((means * counts / (counts + 0.3))[:, 0], cycles.shape[1])[:, : values.shape[1]]


def _smooth_level(values: Floats, memory_steps: float, signal_variance: float) -> Floats:
    """Return the Kalman-smoothed AR(1) level of each row around that row's mean, with missing values interpolated.

    Args:
        values: Shape (pages, buckets); NaN where missing.
        memory_steps: Time constant of the level, in columns.
        signal_variance: Variance of the level, as a multiple of the noise variance.
    """
    mean = np.nanmean(values, axis=1, keepdims=True)
    return np.asarray(mean + _smooth_zero_mean(values - mean, memory_steps, signal_variance))


def _smooth_zero_mean(values: Floats, memory_steps: float, signal_variance: float) -> Floats:
    """Return the Kalman-smoothed AR(1) level of each row around 0, with missing values interpolated.

    Args:
        values: Shape (pages, buckets); NaN where missing.
        memory_steps: Time constant of the level, in columns.
        signal_variance: Variance of the level, as a multiple of the noise variance.
    """
    smoothed = np.array(values, np.float64, order="C")
    _smooth_in_place(smoothed, math.exp(-1 / memory_steps), float(signal_variance), np.empty((2, values.shape[1])))
    return smoothed


@kernel
def _smooth_in_place(values: Floats, coefficient: float, signal_variance: float, filtered: Floats) -> None:
    """Overwrite each row of `values` with its Kalman-smoothed zero-mean AR(1) level, under noise of variance 1.

    Args:
        values: Shape (pages, buckets); NaN where missing.
        coefficient: Autoregressive coefficient, between 0 and 1.
        signal_variance: Variance of the level, as a multiple of the noise variance.
        filtered: Scratch for the filtered means and variances, shape (2, buckets).
    """
    innovation_variance = signal_variance * (1 - coefficient * coefficient)
    for row in range(len(values)):
        mean = 0.0
        variance = signal_variance
        for column in range(values.shape[1]):
            if not math.isnan(values[row, column]):
                variance /= variance + 1
                mean += variance * (values[row, column] - mean)
            filtered[0, column] = mean
            filtered[1, column] = variance
            mean = coefficient * mean
            variance = coefficient * coefficient * variance + innovation_variance
        for column in range(values.shape[1] - 1, -1, -1):
            predicted_variance = coefficient * coefficient * filtered[1, column] + innovation_variance
            gain = coefficient * filtered[1, column] / predicted_variance
            mean = filtered[0, column] + gain * (mean - coefficient * filtered[0, column])
            values[row, column] = mean
