"""The filter, the smoother and EM against statsmodels' general state space model."""

import numpy as np
import pytest
from statsmodels.tsa.statespace.kalman_smoother import KalmanSmoother

from pagecast.models.estimators import kalman, smoother

H = 0.04
Q = np.array([[2e-3, 3e-4], [3e-4, 5e-3]])


def simulate_values_with_gaps(days=90):
    """Return a random walk with a weekend effect, noise and five missing days."""
    rng = np.random.default_rng(3)
    values = 4 + np.cumsum(rng.normal(0, 0.07, days)) + 0.3 * (np.arange(days) % 7 > 4) + rng.normal(0, 0.2, days)
    values[[5, 40, 41, 42, days - 1]] = np.nan
    return values


def run_statsmodels(values, size, h, q):
    """Return statsmodels' smoother results for the same model, with state length `size` and variances H and Q."""
    transition = np.eye(size, k=-1)
    design = np.zeros((1, size))
    selection = np.zeros((size, 2))
    transition[0, :6] = -1
    transition[6, 5] = 0
    transition[6, 6:] = 1 / (size - 6)
    design[0, [0, 6]] = 1
    selection[0, 0] = 1
    selection[6, 1] = 1
    prior = np.zeros((size, size))
    prior[:6, :6] = kalman.SEASON_PRIOR_VARIANCE * (np.eye(6) - 1 / 7)
    prior[6:, 6:] = 1
    model = KalmanSmoother(
        1, size, 2, design=design, transition=transition, selection=selection, obs_cov=[[h]], state_cov=q
    )
    model.tolerance = 0
    model.bind(values.copy())
    model.initialize_known(np.where(np.arange(size) >= 6, 4.0, 0.0), prior)
    return model.smooth()


@pytest.mark.parametrize("size", [7, 10])
def test_filter_matches_statsmodels(size):
    values = simulate_values_with_gaps()
    mean = np.empty(size)
    covariance = np.empty((size, size))
    expected = run_statsmodels(values, size, H, Q)
    kalman.set_prior(mean, covariance, 4.0)
    for t, value in enumerate(values):
        assert kalman.predict_observation(mean) == pytest.approx(expected.forecasts[0, t])
        assert kalman.compute_innovation_variance(covariance, H) == pytest.approx(expected.forecasts_error_cov[0, 0, t])
        if not np.isnan(value):
            kalman.apply_measurement_update(mean, covariance, H, value, np.empty(size))
        kalman.apply_time_update(mean, covariance, Q)


@pytest.mark.parametrize("size", [7, 10])
def test_smoother_matches_statsmodels(size):
    values = simulate_values_with_gaps()
    actual = np.empty(len(values), smoother.DISTURBANCES)
    expected = run_statsmodels(values, size, H, Q)
    smoother.smooth_disturbances(values, 4.0, size, H, Q, actual)
    np.testing.assert_allclose(actual["eps"], expected.smoothed_measurement_disturbance[0], atol=1e-10)
    np.testing.assert_allclose(actual["eps_variance"], expected.smoothed_measurement_disturbance_cov[0, 0], atol=1e-10)
    np.testing.assert_allclose(actual["eta"].T, expected.smoothed_state_disturbance, atol=1e-10)
    np.testing.assert_allclose(actual["eta_variance"].T, expected.smoothed_state_disturbance_cov, atol=1e-10)


def test_em_increases_the_likelihood_and_recovers_the_noise_variance():
    values = simulate_values_with_gaps(300)
    h = 0.5
    q = np.diag([0.01, 0.1])
    likelihoods = [run_statsmodels(values, 7, h, q).llf]
    for _ in range(25):
        h = smoother.run_em_step(values, 4.0, 7, h, q)
        likelihoods.append(run_statsmodels(values, 7, h, q.copy()).llf)
    assert (np.diff(likelihoods) > 0).all()
    assert h == pytest.approx(0.2**2, rel=0.3)
