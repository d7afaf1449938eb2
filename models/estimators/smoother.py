"""The disturbance smoother of the model in `kalman`, and EM for its variances H and Q."""

import math

import numpy as np

from pagecast.models.estimators import kalman
from pagecast.models.estimators.kalman import LEVEL_INDEX
from pagecast.models.jit import inline, kernel
from pagecast.models.numerics import dot
from pagecast.models.types import Floats, Records, create_record_dtype

DISTURBANCES = create_record_dtype(
    eps="f8",  # posterior mean of the observation disturbance
    eps_variance="f8",  # its posterior variance
    eta="(2,)f8",  # posterior mean of the season and level disturbances
    eta_variance="(2,2)f8",  # their posterior covariance
)


@kernel
def smooth_disturbances(
    values: Floats,
    initial_level: float,
    state_size: int,
    observation_variance: float,
    disturbance_covariance: Floats,
    out: Records,
) -> None:
    """Compute the posterior of each day's disturbances, given all of `values`.

    With innovation v, its variance F, gain K and L = T - K Z:

        r[t-1] = Z' v/F + L' r[t]         N[t-1] = Z'Z/F + L' N[t] L
        eps = H (v/F - K' r[t])           var = H - H^2 (1/F + K' N[t] K)
        eta = Q R' r[t]                   var = Q - Q R' N[t] R Q

    Args:
        values: Daily observations, shape (days,); NaN where missing.
        initial_level: Prior mean of the level.
        state_size: Length of the state vector, 6 + q.
        observation_variance: H.
        disturbance_covariance: Q, shape (2, 2).
        out: Output: `DISTURBANCES` records, shape (days,).
    """
    h = observation_variance  # The single letters are the symbols of the formulas above.
    q = disturbance_covariance
    mean = np.empty(state_size)
    covariance = np.empty((state_size, state_size))
    kalman.set_prior(mean, covariance, initial_level)
    innovations = np.zeros(len(values))
    precisions = np.zeros(len(values))
    gains = np.zeros((len(values), state_size))
    for day in range(len(values)):
        if not math.isnan(values[day]):
            innovations[day] = values[day] - kalman.predict_observation(mean)
            precisions[day] = 1 / kalman.compute_innovation_variance(covariance, h)
            kalman.apply_measurement_update(mean, covariance, h, values[day], gains[day])
            kalman.apply_transition(gains[day])
        kalman.apply_time_update(mean, covariance, q)

    r = np.zeros(state_size)
    n = np.zeros((state_size, state_size))
    for day in range(len(values) - 1, -1, -1):
        gain = gains[day]
        posterior = out[day]
        smoothed_precision = precisions[day]
        for row in range(state_size):
            smoothed_precision += gain[row] * dot(n[row], gain)
        posterior.eps = h * (innovations[day] * precisions[day] - dot(gain, r))
        posterior.eps_variance = h - h * h * smoothed_precision
        for i in range(2):
            posterior.eta[i] = q[i, 0] * r[0] + q[i, 1] * r[LEVEL_INDEX]
            for j in range(2):
                season_term = n[0, 0] * q[0, j] + n[0, LEVEL_INDEX] * q[1, j]
                level_term = n[LEVEL_INDEX, 0] * q[0, j] + n[LEVEL_INDEX, LEVEL_INDEX] * q[1, j]
                posterior.eta_variance[i, j] = q[i, j] - q[i, 0] * season_term - q[i, 1] * level_term
        _apply_backward_transition(r, gain)
        for row in range(state_size):
            _apply_backward_transition(n[row], gain)
        for column in range(state_size):
            _apply_backward_transition(n[:, column], gain)
        for i in range(2):
            r[i * LEVEL_INDEX] += innovations[day] * precisions[day]
            for j in range(2):
                n[i * LEVEL_INDEX, j * LEVEL_INDEX] += precisions[day]


@inline
def _apply_backward_transition(vector: Floats, gain: Floats) -> None:
    """Multiply `vector` by L' = (T - K Z)' in place, where K is `gain`: one step of the smoother's backward pass."""
    gain_product = dot(gain, vector)
    season = vector[0]
    level = vector[LEVEL_INDEX] / (len(vector) - LEVEL_INDEX)
    for index in range(len(vector)):
        following = vector[index + 1] if index + 1 != LEVEL_INDEX and index + 1 < len(vector) else 0.0
        vector[index] = following + (level if index >= LEVEL_INDEX else -season)
    vector[0] -= gain_product
    vector[LEVEL_INDEX] -= gain_product


@kernel
def run_em_step(
    values: Floats, initial_level: float, state_size: int, observation_variance: float, disturbance_covariance: Floats
) -> float:
    """Run one expectation-maximization step for the variances of the state space model.

    Args:
        values: Daily observations, shape (days,); NaN where missing. At least one must be observed.
        initial_level: Prior mean of the level.
        state_size: Length of the state vector, 6 + q.
        observation_variance: H.
        disturbance_covariance: Q, shape (2, 2). Overwritten with the new estimate.

    Returns:
        The new estimate of H.
    """
    disturbances = np.empty(len(values), DISTURBANCES)
    smooth_disturbances(values, initial_level, state_size, observation_variance, disturbance_covariance, disturbances)
    disturbance_covariance[:] = 0
    square_sum = 0.0
    observed_count = 0
    for day in range(len(values)):
        posterior = disturbances[day]
        if not math.isnan(values[day]):
            square_sum += posterior.eps * posterior.eps + posterior.eps_variance
            observed_count += 1
        for i in range(2):
            for j in range(2):
                second_moment = posterior.eta[i] * posterior.eta[j] + posterior.eta_variance[i, j]
                disturbance_covariance[i, j] += second_moment / len(values)
    off_diagonal = (disturbance_covariance[0, 1] + disturbance_covariance[1, 0]) / 2
    disturbance_covariance[0, 1] = off_diagonal
    disturbance_covariance[1, 0] = off_diagonal
    return square_sum / observed_count
