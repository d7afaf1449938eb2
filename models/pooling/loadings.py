"""Bayesian regression of one series on the pool's factors, with the members' loadings as the prior."""

import math
from typing import NamedTuple

import numpy as np

from pagecast.models.calendar import DAYS_PER_WEEK
from pagecast.models.estimators.least_squares import solve_cholesky
from pagecast.models.jit import inline
from pagecast.models.numerics import clip_magnitude, dot
from pagecast.models.pooling.factors import FACTOR_COUNT, PoolFactors
from pagecast.models.types import Floats

FITTED_DAYS = 560  # most recent days used in the regression
LEVEL_GAIN = 0.06  # per day, of the moving level that is removed from both sides
FOLD_DAYS = 14  # blocks of this length alternate between the two cross-validation folds
_NO_FOLD = -1  # as the held-out fold: fit on both


class Workspace(NamedTuple):
    """Scratch arrays of `fit_loadings`, which cannot allocate."""

    deviations: Floats  # by fold: a row for each factor and a last one for the series, by observed day
    equations: Floats  # normal equations of each fold, then those being solved; the right side is the last row
    factor_levels: Floats  # moving level of each factor

    @classmethod
    def create_empty(cls) -> Workspace:
        """Allocate uninitialized scratch arrays."""
        return cls(
            deviations=np.empty((2, FACTOR_COUNT + 1, FITTED_DAYS // 2), np.float32),
            equations=np.empty((3, FACTOR_COUNT + 1, FACTOR_COUNT)),
            factor_levels=np.empty(FACTOR_COUNT, np.float32),
        )


@inline
def fit_loadings(pool: PoolFactors, values: Floats, noise_std: float, workspace: Workspace, fitted: Floats) -> float:
    """Regress a series' daily values on the pool's factors, and cross-validate the fit on alternating 14-day blocks.

    A series' own level drifts, so both sides are fitted as deviations from a moving level.

    Args:
        pool: The pool's factors and priors.
        values: Daily log(1 + views) minus weekday effects, by lag in days; NaN where missing.
        noise_std: Standard deviation of the series' daily noise.
        workspace: Scratch arrays; overwritten.
        fitted: Output: loadings times factors, by lag in days; NaN where the factors are.

    Returns:
        The fraction of the held-out variance that the pool explains; at least -1.
    """
    deviations, equations, factor_levels = workspace
    level = 0.0
    square_sum = 0.0
    count = 0
    odd_count = 0
    for lag in range(min(FITTED_DAYS, len(pool.factors))):
        if math.isnan(values[lag] + pool.factors[lag, 0]):
            continue
        if count == 0:
            level = values[lag]
            for i in range(FACTOR_COUNT):
                factor_levels[i] = pool.factors[lag, i]
        fold = lag // FOLD_DAYS % 2
        index = odd_count if fold else count - odd_count
        gain = np.float32(max(LEVEL_GAIN, 1 / (count + 1)))
        deviation = clip_magnitude(values[lag] - level, 5 * noise_std)
        deviations[fold, FACTOR_COUNT, index] = deviation
        level += gain * (values[lag] - level)
        square_sum += deviation * deviation
        for i in range(FACTOR_COUNT):
            factor_deviation = pool.factors[lag, i] - factor_levels[i]
            deviations[fold, i, index] = factor_deviation
            factor_levels[i] += gain * factor_deviation
        count += 1
        odd_count += fold
    for fold in range(2):
        fold_count = odd_count if fold else count - odd_count
        for i in range(FACTOR_COUNT + 1):
            for j in range(min(i + 1, FACTOR_COUNT)):
                equations[fold, i, j] = dot(deviations[fold, i][:fold_count], deviations[fold, j])
    variance = 2 * (square_sum + 3 * noise_std * noise_std) / (count + 3)
    explained = 0.0
    loadings = equations[2, FACTOR_COUNT]
    for held_out_fold in range(2):
        _solve_loadings(pool, equations, variance, held_out_fold)
        held_out = equations[held_out_fold]
        for i in range(FACTOR_COUNT):
            explained += loadings[i] * (2 * held_out[FACTOR_COUNT, i] - held_out[i, i] * loadings[i])
            for j in range(i):
                explained -= 2 * loadings[i] * held_out[i, j] * loadings[j]
    _solve_loadings(pool, equations, variance, _NO_FOLD)
    for lag in range(len(pool.factors)):
        total = 0.0
        for i in range(FACTOR_COUNT):
            total += loadings[i] * pool.factors[lag, i]
        fitted[lag] = total
    return max(explained / (square_sum + 10 * noise_std * noise_std), -1.0)


@inline
def compute_weekday_shrinkage(
    pool: PoolFactors, weekday_effects: Floats, variance: float, workspace: Workspace, adjustments: Floats
) -> None:
    """Compute how far the members' weekday effects, as a Gaussian prior, move those of one series.

    Args:
        pool: The pool's factors and priors.
        weekday_effects: The series' own estimates in log(1 + views), shape (7,).
        variance: Sampling variance of each estimate.
        workspace: Scratch arrays; overwritten.
        adjustments: Output: posterior mean minus own estimate, shape (7,).
    """
    system = workspace.equations[2, :DAYS_PER_WEEK, :DAYS_PER_WEEK]
    mean = 0.0
    for effect in weekday_effects:
        mean += effect / DAYS_PER_WEEK
    for i in range(DAYS_PER_WEEK):
        adjustments[i] = variance * (pool.weekday_mean[i] - weekday_effects[i] + mean)
        for j in range(DAYS_PER_WEEK):
            system[i, j] = pool.weekday_covariance[i, j] + variance * (i == j)
    solve_cholesky(system, adjustments)


@inline
def _solve_loadings(pool: PoolFactors, equations: Floats, variance: float, held_out_fold: int) -> None:
    """Solve for the posterior mean of a series' loadings, and leave it in `equations[2, FACTOR_COUNT]`.

    Args:
        pool: The pool's factors and priors.
        equations: `Workspace.equations`, with both folds filled in.
        variance: Noise variance of the regression, which weights the prior.
        held_out_fold: The fold to leave out: 0, 1 or `_NO_FOLD`.
    """
    system = equations[2, :FACTOR_COUNT]
    right_side = equations[2, FACTOR_COUNT]
    use_even = held_out_fold != 0
    use_odd = held_out_fold != 1
    for i in range(FACTOR_COUNT):
        right_side[i] = use_even * equations[0, FACTOR_COUNT, i] + use_odd * equations[1, FACTOR_COUNT, i]
        for j in range(FACTOR_COUNT):
            right_side[i] += variance * pool.loading_precision[i, j] * pool.loading_mean[j]
        for j in range(i + 1):
            gram_entry = use_even * equations[0, i, j] + use_odd * equations[1, i, j]
            system[i, j] = gram_entry + variance * pool.loading_precision[i, j]
    solve_cholesky(system, right_side)
