"""The matrix-variate t model (Zhu, Yu and Gong): a partly observed p x m matrix Y is low-rank plus Gaussian noise.

The prior's log-determinant favors low rank. Both estimators bound it by its tangent, so that rows decouple and no
update raises the objective. Zero is a local minimum for each component, which prunes the rank and requires initial
values that are not small.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from pagecast.models.estimators.least_squares import SparseRows, solve_systems
from pagecast.models.types import Flags, Floats

DEGREES_OF_FREEDOM = 1  # nu
MAX_RANK = 10  # k, the number of components fitted
MAX_FITTED_ROWS = 2000  # further rows are folded in
FOLD_COUNT = 10  # cross-validation folds for the noise variance
MIN_HELD_OUT_ENTRIES = 500  # only as many folds are evaluated as hold about this many entries
NOISE_VARIANCE_GRID = 2.0 ** np.arange(-12, 0.1, 2 / 3)  # candidates, as fractions of the entries' variance
_FOLD_IN_BATCH_ROWS = 5000  # bounds the memory of folding in


class Completion(NamedTuple):
    """The result of `complete`."""

    values: Floats  # the model's value for every entry, observed or not
    rank: int  # number of components above the noise
    noise_variance: float  # as given or as selected, in the squared units of the matrix


class ObservedMatrix:
    """A standardized matrix in sparse form, by rows and by columns, with the SVD that initializes an estimator."""

    def __init__(self, matrix: Floats) -> None:
        """Compress `matrix`, in which NaN is missing, and compute its truncated SVD with those entries as zeros."""
        self.rows = SparseRows.from_dense(matrix)
        self.columns = SparseRows.from_dense(matrix.T)
        self.shape = matrix.shape
        self.square_sum = float(np.square(self.rows.values).sum())
        observed_fraction = max(len(self.rows.values), 1) / matrix.size
        right: Floats = np.random.default_rng(0).normal(size=(matrix.shape[1], min(MAX_RANK + 4, *matrix.shape)))
        for _ in range(3):  # Subspace iteration, so that no matrix of rows x rows is formed.
            left = np.linalg.qr(self.rows.build_normal_equations(right)[1])[0]
            right = self.columns.build_normal_equations(left)[1] / observed_fraction
        rotation, singular_values, right_vectors = np.linalg.svd(right.T, full_matrices=False)
        self.truncated_svd = (left @ rotation)[:, :MAX_RANK], singular_values[:MAX_RANK], right_vectors[:MAX_RANK].T


class ModeEstimator:
    """The posterior mode T = U V'. With c = nu + p + m - 1, it minimizes

    sum (T - Y)^2 / (2 s2) + (c/2) ln|I + T T'|
    """

    def __init__(self, observed: ObservedMatrix, noise_variance: float) -> None:
        """Initialize U and V from the truncated SVD of `observed`. `noise_variance` is s2."""
        left, singular_values, right = observed.truncated_svd
        self.observed = observed
        self.noise_variance = noise_variance
        self.u: Floats = left * singular_values
        self.v: Floats = right
        self._prior_weight = DEGREES_OF_FREEDOM + sum(observed.shape) - 1

    @property
    def factors(self) -> Floats:
        """The column factors V, shape (columns, rank). The estimate of the matrix is `u @ factors.T`."""
        return self.v

    def run_sweep(self) -> None:
        """Run one iteration of alternating least squares, which updates V and then U."""
        self.u, triangular = np.linalg.qr(self.u)
        self.v = self._solve_factor(self.observed.columns, self.u, self.v @ triangular.T)
        self.v, triangular = np.linalg.qr(self.v)
        self.u = self.u @ triangular.T
        self.u = self.fold_in(self.observed.rows)

    def fold_in(self, rows: SparseRows) -> Floats:
        """Return the loadings of `rows` on the fitted column factors, shape (rows, rank)."""
        return self._solve_factor(rows, self.v, self.u)

    def compute_objective(self) -> float:
        """Return the negative log posterior at the current U and V, up to a constant."""
        log_determinant = _compute_log_determinant(self.u @ np.linalg.qr(self.v)[1].T)
        return _compute_squared_error(self) / (2 * self.noise_variance) + self._prior_weight / 2 * log_determinant

    def _solve_factor(self, rows: SparseRows, regressors: Floats, previous: Floats) -> Floats:
        """Solve for one factor, U or V, with the other fixed.

        Args:
            rows: The matrix's rows to solve for U, or its columns to solve for V.
            regressors: The fixed factor, with orthonormal columns.
            previous: Current value of the factor, at which the prior is linearized.

        Returns:
            The new factor, shape (rows, rank).
        """
        grams, right_sides = rows.build_normal_equations(regressors)
        grams += self._prior_weight * self.noise_variance * _compute_prior_tangent(previous)
        return solve_systems(grams, right_sides)


class MeanEstimator:
    """The variational posterior mean U S V'. With N = nu + 2k, it minimizes

    1/(2 s2) sum [(Y - u' S v)^2 + (1 + |u|^2)(1 + |v|^2)/(N - 2)]
      + (N+p-1)/2 ln|I + U'U| + (N+m-1)/2 ln|I + V'V| + (N+p+m-1)/2 ln|I + S S'|
    """

    def __init__(self, observed: ObservedMatrix, noise_variance: float) -> None:
        """Initialize U, S and V from the cube roots of the singular values of `observed`. `noise_variance` is s2."""
        left, singular_values, right = observed.truncated_svd
        self.observed = observed
        self.noise_variance = noise_variance
        self.u: Floats = left * np.cbrt(singular_values)
        self.s = np.diag(np.cbrt(singular_values))
        self.v: Floats = right * np.cbrt(singular_values)
        self._degrees_of_freedom = DEGREES_OF_FREEDOM + 2 * MAX_RANK  # N

    @property
    def factors(self) -> Floats:
        """The column factors V S', shape (columns, rank). The estimate of the matrix is `u @ factors.T`."""
        return np.asarray(self.v @ self.s.T)

    def run_sweep(self) -> None:
        """Run one iteration of alternating least squares, which updates V, S and then U."""
        rows = self.observed.rows
        rank = len(self.s)
        self.v = self._solve_factor(self.observed.columns, self.u @ self.s, self.u, self.v)
        grams, right_sides = rows.build_normal_equations(self.v)
        outer_products = (self.u[:, :, None] * self.u[:, None, :]).reshape(len(self.u), -1)
        system = outer_products.T @ grams.reshape(len(grams), -1)
        system = system.reshape((rank,) * 4).swapaxes(1, 2).reshape(rank**2, -1)
        prior_weight = self.noise_variance * (self._degrees_of_freedom + sum(self.observed.shape) - 1)
        system += np.kron(prior_weight * _compute_prior_tangent(self.s.T), np.eye(rank))
        self.s = np.linalg.solve(system, (self.u.T @ right_sides).ravel()).reshape(rank, rank)
        self.u = self.fold_in(rows)

    def fold_in(self, rows: SparseRows) -> Floats:
        """Return the loadings of `rows` on the fitted column factors, shape (rows, rank)."""
        return self._solve_factor(rows, self.factors, self.v, self.u)

    def compute_objective(self) -> float:
        """Return the variational objective in the class docstring at the current U, S and V."""
        row_count, column_count = self.observed.shape
        variance_term = (1 + np.square(self.u).sum(axis=1)) @ self._sum_variance_terms(self.observed.rows, self.v)
        prior_term = sum(
            (self._degrees_of_freedom + count - 1) / 2 * _compute_log_determinant(factor)
            for count, factor in ((row_count, self.u), (column_count, self.v), (row_count + column_count, self.s))
        )
        return float((_compute_squared_error(self) + variance_term) / (2 * self.noise_variance) + prior_term)

    def _solve_factor(self, rows: SparseRows, regressors: Floats, fixed_factor: Floats, previous: Floats) -> Floats:
        """Solve for one factor, U or V, with S and the other factor fixed.

        Args:
            rows: The matrix's rows to solve for U, or its columns to solve for V.
            regressors: `fixed_factor` multiplied by S.
            fixed_factor: The other factor.
            previous: Current value of the factor, at which the prior is linearized.

        Returns:
            The new factor, shape (rows, rank).
        """
        grams, right_sides = rows.build_normal_equations(regressors)
        grams += self._sum_variance_terms(rows, fixed_factor)[:, None, None] * np.eye(len(self.s))
        grams += self.noise_variance * (self._degrees_of_freedom + len(previous) - 1) * _compute_prior_tangent(previous)
        return solve_systems(grams, right_sides)

    def _sum_variance_terms(self, rows: SparseRows, fixed_factor: Floats) -> Floats:
        """Return for each row the sum of (1 + |v|^2)/(N - 2) over its observed columns' rows v of `fixed_factor`."""
        terms = (1 + np.square(fixed_factor).sum(axis=1, keepdims=True)) / (self._degrees_of_freedom - 2)
        grams, _ = rows.build_normal_equations(np.sqrt(terms))
        return grams[:, 0, 0]


type Estimator = ModeEstimator | MeanEstimator
ESTIMATORS: dict[str, type[Estimator]] = {"mode": ModeEstimator, "mean": MeanEstimator}  # by name in `complete`


def fit_estimator(
    estimator_class: type[Estimator], observed: ObservedMatrix, noise_variance: float, max_sweeps: int
) -> Estimator:
    """Return an estimator that has swept until its objective converged, or `max_sweeps` times.

    Args:
        estimator_class: `ModeEstimator` or `MeanEstimator`.
        observed: The standardized matrix.
        noise_variance: s2, in the units of the standardized matrix.
        max_sweeps: Maximum number of sweeps per fit.
    """
    model = estimator_class(observed, noise_variance)
    previous_objective = np.inf
    for sweep in range(1, max_sweeps + 1):
        model.run_sweep()
        if sweep % 5 == 0:
            objective = model.compute_objective()
            if previous_objective - objective < 1e-5 * objective:
                break
            previous_objective = objective
    return model


def select_noise_variance(
    estimator_class: type[Estimator], matrix: Floats, folds: Iterable[Flags], candidates: Floats, max_sweeps: int
) -> float:
    """Return the candidate noise variance with the lowest cross-validated squared error.

    Args:
        estimator_class: `ModeEstimator` or `MeanEstimator`.
        matrix: Standardized matrix; NaN where missing.
        folds: For each fold, a mask of the held-out entries, shaped like `matrix`.
        candidates: Noise variances, tried from the largest down until the error rises.
        max_sweeps: Maximum number of sweeps per fit.
    """
    splits = [(ObservedMatrix(np.where(fold, np.nan, matrix)), np.nonzero(fold & ~np.isnan(matrix))) for fold in folds]
    best_variance = float(candidates.max())
    best_error = np.inf
    for variance in np.sort(candidates)[::-1]:
        error = 0.0
        for training_entries, held_out in splits:
            model = fit_estimator(estimator_class, training_entries, variance, max_sweeps)
            predicted = (model.u[held_out[0]] * model.factors[held_out[1]]).sum(axis=1)
            error += np.square(predicted - matrix[held_out]).sum()
        if error < 0.99 * best_error:  # Too low a variance never finds the rank, so the larger one wins a near tie.
            best_variance = float(variance)
            best_error = error
        elif error > 1.2 * best_error:
            break
    return best_variance


def estimate_rank(model: Estimator) -> int:
    """Return the number of fitted singular values above half of what noise alone would produce."""
    singular_values = np.linalg.svd(np.linalg.qr(model.u)[1] @ np.linalg.qr(model.factors)[1].T, compute_uv=False)
    return int((singular_values > 0.5 * np.sqrt(model.noise_variance * max(model.observed.shape))).sum())


def complete(matrix: Floats, estimator: str = "mean", noise_variance: float | None = None) -> Completion:
    """Estimate every entry of a partly observed matrix, up to a rank of 10.

    A tall matrix is fitted on 2,000 of its rows, and the others are folded in.

    >>> truth = np.outer(np.arange(30.0), np.arange(20.0)) / 100
    >>> observed = np.where(np.random.default_rng(0).random(truth.shape) < 0.3, np.nan, truth)
    >>> bool(np.abs(complete(observed).values - truth).max() < 0.1)
    True

    Args:
        matrix: 2-D array in which NaN or a masked entry is missing. It is not modified.
        estimator: "mean" for the variational posterior mean, or "mode" for the posterior mode.
        noise_variance: Variance of the noise on each entry. By default it is selected by cross-validation.

    Returns:
        The estimates, shaped like `matrix`, with the rank and the noise variance.

    Raises:
        ValueError: `estimator` is unknown; `matrix` is not 2-D, contains infinity or has no observed entry; or
        `noise_variance` is not positive.
    """
    if not (type(matrix) is np.ndarray and matrix.dtype.kind == "f"):
        matrix = np.ma.filled(np.ma.asarray(matrix, np.float64), np.nan)
    if estimator not in ESTIMATORS:
        raise ValueError(f"estimator must be 'mean' or 'mode', not {estimator!r}.")
    if matrix.ndim != 2 or np.isinf(matrix).any() or np.isnan(matrix).all():
        raise ValueError(
            "matrix must have two dimensions, no infinity, and at least one entry that is not NaN; "
            f"it has shape {matrix.shape}, {np.isinf(matrix).sum()} infinite and {np.isnan(matrix).sum()} NaN entries."
        )
    if noise_variance is not None and not noise_variance > 0:
        raise ValueError(f"noise_variance must be above 0, not {noise_variance}.")
    if len(matrix) < matrix.shape[1] > MAX_FITTED_ROWS:
        transposed = complete(matrix.T, estimator, noise_variance)
        return transposed._replace(values=transposed.values.T)
    rng = np.random.default_rng(0)
    estimator_class = ESTIMATORS[estimator]
    sampled_rows = rng.permutation(np.flatnonzero(~np.isnan(matrix).all(axis=1)))[:MAX_FITTED_ROWS]
    sample = matrix[sampled_rows].astype(np.float64)
    center = np.nanmean(sample)
    scale = np.nanstd(sample) or 1.0
    sample = (sample - center) / scale
    if noise_variance is None:
        fold_numbers = rng.integers(0, FOLD_COUNT, sample.shape)
        evaluated_count = min(MIN_HELD_OUT_ENTRIES * FOLD_COUNT // sample.size + 1, FOLD_COUNT)
        folds = [fold_numbers == number for number in range(evaluated_count)]
        noise_variance = scale**2 * select_noise_variance(estimator_class, sample, folds, NOISE_VARIANCE_GRID, 15)
    model = fit_estimator(estimator_class, ObservedMatrix(sample), noise_variance / scale**2, 20)
    # The mean of the observed entries differs from that of all entries by a constant too small to get a component.
    bias = np.nanmean(sample - model.u @ model.factors.T)
    center += scale * bias
    model = fit_estimator(estimator_class, ObservedMatrix(sample - bias), model.noise_variance, 200)
    values = np.empty(matrix.shape, np.result_type(matrix, np.float32))
    for start in range(0, len(matrix), _FOLD_IN_BATCH_ROWS):
        batch = slice(start, start + _FOLD_IN_BATCH_ROWS)
        rows = SparseRows.from_dense((matrix[batch] - center) / scale)
        values[batch] = center + scale * model.fold_in(rows) @ model.factors.T
    return Completion(values, estimate_rank(model), float(noise_variance))


def _compute_prior_tangent(factor: Floats) -> Floats:
    """Return (I + X'X)^-1 for X = `factor`: the ridge matrix of the tangent bound on the prior's ln|I + X'X|."""
    return np.linalg.inv(np.eye(factor.shape[1]) + factor.T @ factor)


def _compute_log_determinant(factor: Floats) -> float:
    """Return ln|I + X'X| for X = `factor`."""
    return float(np.linalg.slogdet(np.eye(factor.shape[1]) + factor.T @ factor)[1])


def _compute_squared_error(model: Estimator) -> float:
    """Return the sum of the squared errors of `model` on its observed entries."""
    grams, right_sides = model.observed.rows.build_normal_equations(model.factors)
    fitted_terms = ((grams @ model.u[:, :, None])[..., 0] - 2 * right_sides) * model.u
    return float(model.observed.square_sum + fitted_terms.sum())
