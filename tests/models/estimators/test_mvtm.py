"""The matrix-variate t model against its reference result and dense formulas."""

import numpy as np
import pytest

import pagecast
from pagecast.models.estimators import mvtm
from pagecast.models.estimators.least_squares import SparseRows, solve_systems

every_estimator = pytest.mark.parametrize("estimator", mvtm.ESTIMATORS)


def simulate_reference_matrix(seed, rows=30):
    """Return a rank-2 matrix, a mask of 30% of its entries, and a noisy copy with those entries as NaN."""
    rng = np.random.default_rng(seed)
    truth = rng.normal(size=(rows, 2)) @ rng.normal(size=(2, 20))
    truth /= truth.std()
    hidden = rng.random(truth.shape) < 0.3
    return truth, hidden, np.where(hidden, np.nan, truth + rng.normal(0, 0.1**0.5, truth.shape))


@pytest.mark.parametrize("missing_fraction", [0.1, 0.8])
def test_normal_equations_match_dense_solution(missing_fraction):
    rng = np.random.default_rng(0)
    matrix = np.where(rng.random((9, 41)) < missing_fraction, np.nan, rng.normal(size=(9, 41)))
    factors = rng.normal(size=(41, 3))
    grams, right_sides = SparseRows.from_dense(matrix).build_normal_equations(factors)
    for row, actual in zip(matrix, solve_systems(grams + np.eye(3), right_sides), strict=True):
        observed_factors = factors[~np.isnan(row)]
        np.testing.assert_allclose(
            actual,
            np.linalg.solve(
                observed_factors.T @ observed_factors + np.eye(3), observed_factors.T @ row[~np.isnan(row)]
            ),
        )


@every_estimator
@pytest.mark.parametrize("noise_variance", [0.1, None])
def test_reference_error_and_rank(estimator, noise_variance):
    errors = []
    ranks = []
    for truth, hidden, observed in map(simulate_reference_matrix, range(20 if noise_variance else 5)):
        actual = pagecast.complete(observed, estimator, noise_variance)
        errors.append(np.sqrt(np.square(actual.values - truth)[hidden].mean()))
        ranks.append(actual.rank)
    assert np.mean(errors) == pytest.approx(0.18, abs=0.02 if noise_variance else 0.03)
    assert ranks.count(2) >= len(ranks) * (1 if estimator == "mean" else 0.7)


@every_estimator
@pytest.mark.parametrize("noise", [0.02, 0.1, 0.5])
def test_objective_is_nonincreasing(estimator, noise):
    for seed in range(5):
        model = mvtm.ESTIMATORS[estimator](mvtm.ObservedMatrix(simulate_reference_matrix(seed)[2]), noise)
        objectives = [model.compute_objective(), *(model.run_sweep() or model.compute_objective() for _ in range(40))]
        assert (np.diff(objectives) < 1e-8).all()
        assert objectives[-1] < objectives[0]


def test_mode_objective_matches_dense_formula():
    model = mvtm.fit_estimator(
        mvtm.ModeEstimator, mvtm.ObservedMatrix(observed := simulate_reference_matrix(0)[2]), 0.1, 3
    )
    full = model.u @ model.v.T
    dense = np.nansum((full - observed) ** 2) / 0.2 + 50 / 2 * np.linalg.slogdet(np.eye(30) + full @ full.T)[1]
    assert model.compute_objective() == pytest.approx(dense)


@every_estimator
def test_tall_wide_and_tiny_matrices(estimator):
    truth, hidden, observed = simulate_reference_matrix(1, rows=2500)
    for values in (
        pagecast.complete(observed, estimator, 0.1).values,
        pagecast.complete(observed.T, estimator, 0.1).values.T,
    ):
        assert np.sqrt(np.square(values - truth)[hidden].mean()) < 0.16
    for tiny in [[3.0]], [[3.0, np.nan]], [[3.0, 3.0], [np.nan, np.nan]]:
        np.testing.assert_allclose(pagecast.complete(tiny, estimator).values, 3)
    with pytest.raises(ValueError, match="at least one entry"):
        pagecast.complete([[np.nan]], estimator)
