"""The Kalman filter of Li and Moore's state space model, with a weekly season i and a level mu:

    x[t]  = mu[t] + i[t] + eps                      eps ~ N(0, H)
    i[t]  = -(i[t-1] + ... + i[t-6]) + eta1
    mu[t] = (mu[t-1] + ... + mu[t-q]) / q + eta2    (eta1, eta2) ~ N(0, Q)

One step is one day. The state vector a is (i[t] .. i[t-5], mu[t] .. mu[t-q+1]), predicted for the next day, with
covariance P; q follows from its length. The transition matrix T is a shift plus two rows, so no step multiplies
matrices.
"""

from pagecast.models.calendar import DAYS_PER_WEEK
from pagecast.models.jit import inline
from pagecast.models.types import Floats, Record, create_record_dtype

LEVEL_INDEX = DAYS_PER_WEEK - 1  # index of mu[t] in the state vector
STATE_SIZE = LEVEL_INDEX + 1  # length of the stored state vector, which has q = 1
INITIAL_OBSERVATION_VARIANCE = 0.1  # H until EM refits it
INITIAL_SEASON_VARIANCE = 2e-5  # Q[0, 0], likewise
INITIAL_LEVEL_VARIANCE = 1e-3  # Q[1, 1], likewise
SEASON_PRIOR_VARIANCE = 0.05  # of each weekday effect

STATE = create_record_dtype(
    estimate=f"({STATE_SIZE},)f8",  # a, in log(1 + views)
    observation_variance="f8",  # H; 0 until the filter is initialized
    disturbance_covariance="(2,2)f8",  # Q
    covariance=f"({STATE_SIZE},{STATE_SIZE})f4",  # P
)


@inline
def is_initialized(state: Record) -> bool:
    """Return whether `initialize_state` has been called on a Kalman `STATE` record."""
    return bool(state.observation_variance > 0)


@inline
def initialize_state(state: Record, level: float) -> None:
    """Set a Kalman `STATE` record to the initial H and Q, and to a prior centered on `level`, in log(1 + views)."""
    state.observation_variance = INITIAL_OBSERVATION_VARIANCE
    state.disturbance_covariance[0, 0] = INITIAL_SEASON_VARIANCE
    state.disturbance_covariance[1, 1] = INITIAL_LEVEL_VARIANCE
    set_prior(state.estimate, state.covariance, level)


@inline
def set_prior(mean: Floats, covariance: Floats, level: float) -> None:
    """Overwrite `mean` and `covariance` with a diffuse level and exchangeable weekday effects that sum to zero.

    Args:
        mean: State vector a, shape (state size,).
        covariance: State covariance P, shape (state size, state size).
        level: Prior mean of the level.
    """
    for row in range(len(mean)):
        mean[row] = level if row >= LEVEL_INDEX else 0.0
        for column in range(len(mean)):
            if row < LEVEL_INDEX and column < LEVEL_INDEX:
                covariance[row, column] = SEASON_PRIOR_VARIANCE * ((row == column) - 1 / DAYS_PER_WEEK)
            else:
                covariance[row, column] = 1.0 if row >= LEVEL_INDEX and column >= LEVEL_INDEX else 0.0


@inline
def predict_observation(mean: Floats) -> float:
    """Return Z a, the weekday effect plus the level of the state vector `mean`."""
    return float(mean[0] + mean[LEVEL_INDEX])


@inline
def predict_ahead(mean: Floats, days_ahead: int) -> float:
    """Return Z T^days_ahead a, the forecast `days_ahead` days after the day of the state vector `mean`, for q = 1."""
    if days_ahead % DAYS_PER_WEEK != 1:
        return float(mean[LEVEL_INDEX] + mean[-days_ahead % DAYS_PER_WEEK])
    total = float(mean[LEVEL_INDEX])
    for index in range(LEVEL_INDEX):
        total -= mean[index]
    return total


@inline
def compute_innovation_variance(covariance: Floats, observation_variance: float) -> float:
    """Return F = Z P Z' + H, the variance of the next one-step error, given the state covariance P."""
    level = LEVEL_INDEX
    return float(covariance[0, 0] + 2 * covariance[0, level] + covariance[level, level] + observation_variance)


@inline
def apply_measurement_update(
    mean: Floats, covariance: Floats, observation_variance: float, value: float, gain: Floats
) -> None:
    """Condition `mean` and `covariance` on one observation, in place.

    Args:
        mean: State vector a, shape (state size,).
        covariance: State covariance P, shape (state size, state size).
        observation_variance: H.
        value: The observation.
        gain: Output: the Kalman gain P Z' / F, shape (state size,).
    """
    innovation = value - predict_observation(mean)
    variance = compute_innovation_variance(covariance, observation_variance)
    for row in range(len(mean)):
        gain[row] = (covariance[row, 0] + covariance[row, LEVEL_INDEX]) / variance
    for row in range(len(mean)):
        mean[row] += gain[row] * innovation
        for column in range(len(mean)):
            covariance[row, column] -= gain[row] * gain[column] * variance


@inline
def apply_transition(vector: Floats) -> None:
    """Multiply a vector of the state's size by the transition matrix T, in place."""
    season = 0.0
    level_sum = 0.0
    for index in range(LEVEL_INDEX):
        season -= vector[index]
    for index in range(LEVEL_INDEX, len(vector)):
        level_sum += vector[index]
    for index in range(len(vector) - 1, 0, -1):
        vector[index] = vector[index - 1]
    vector[0] = season
    vector[LEVEL_INDEX] = level_sum / (len(vector) - LEVEL_INDEX)


@inline
def apply_time_update(mean: Floats, covariance: Floats, disturbance_covariance: Floats) -> None:
    """Advance the filter by one day, in place: a <- T a and P <- T P T' + R Q R'.

    Args:
        mean: State vector a, shape (state size,).
        covariance: State covariance P, shape (state size, state size).
        disturbance_covariance: Q, shape (2, 2).
    """
    apply_transition(mean)
    for row in range(len(mean)):
        apply_transition(covariance[row])
    for column in range(len(mean)):
        apply_transition(covariance[:, column])
    for row in range(2):
        for column in range(2):
            covariance[row * LEVEL_INDEX, column * LEVEL_INDEX] += disturbance_covariance[row, column]


@inline
def shift_level(state: Record, amount: float) -> None:
    """Add `amount`, in log(1 + views), to the level estimate of a Kalman `STATE` record."""
    for index in range(LEVEL_INDEX, STATE_SIZE):
        state.estimate[index] += amount
