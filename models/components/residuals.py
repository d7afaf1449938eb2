"""Statistics of a series' one-step errors: variance, skew and autocorrelation, and the anomaly score built on them."""

import math

from pagecast.models.config import ModelConfig
from pagecast.models.jit import inline
from pagecast.models.types import Record, create_record_dtype

MIN_VARIANCE = 0.03**2  # floor on the error variance in a score
ERROR_CLIP_SIGMAS = 3.0  # an error counts toward the variance up to this many standard deviations

STATE = create_record_dtype(
    observation_count="i8",  # errors that have updated the variance
    mean_squared_error="f4",  # EWMA of the clipped squared errors
    poisson_variance="f4",  # the part of it that Poisson counts would explain
    mean_expected="f4",  # EWMA of 1 + expected views
    relative_excess="f4",  # fraction by which the sum of 1 + views has exceeded the sum of 1 + expected views
    mean_error="f4",  # EWMA of the errors
    residual_ewma="f4",  # fast EWMA of the residuals, which are the errors before the autoregressive correction
    ewma_square="f4",  # mean of `residual_ewma` squared
    ewma_product="f4",  # mean of `residual_ewma` times the next residual
)


@inline
def compute_poisson_variance(views: float) -> float:
    """Return the approximate variance of log(1 + X), where X is a Poisson count with mean `views`."""
    return views / ((1 + views) * (1 + views))


@inline
def predict_variance(state: Record, expected_views: float) -> float:
    """Return the variance of the next error in log(1 + views), with its Poisson part rescaled to `expected_views`."""
    poisson_part = min(state.mean_squared_error, state.poisson_variance)
    rescaled = poisson_part * (compute_poisson_variance(expected_views) + 1e-4) / (state.poisson_variance + 1e-4)
    return float((state.mean_squared_error - poisson_part + rescaled) * (1 + 3 / (state.observation_count + 1)))


@inline
def predict_residual(state: Record) -> float:
    """Return the autoregressive correction: the next residual expected from the recent ones, in log(1 + views)."""
    return float(state.residual_ewma) * compute_persistence(state)


@inline
def compute_persistence(state: Record) -> float:
    """Return the slope of the regression of the next residual on the residual EWMA, clipped to 0 to 1."""
    return float(min(max((state.ewma_product + 1e-9) / (state.ewma_square + 2e-9), 0.0), 1.0))


@inline
def update_variance(state: Record, config: ModelConfig, error: float, expected_views: float) -> None:
    """Update the error variance in `state` with one error, clipped so that one impulse does not mask the next.

    It also updates `poisson_variance` and `observation_count`. The first 5 errors are not clipped.

    Args:
        state: Residual `STATE` record of the series.
        config: Constants of the step and the model.
        error: Observed minus expected log(1 + views).
        expected_views: Median of the one-step forecast, in views.
    """
    square = error * error
    if state.observation_count >= 5:
        variance = max(predict_variance(state, expected_views), MIN_VARIANCE, 0.25 / (1 + expected_views))
        square = min(square, ERROR_CLIP_SIGMAS**2 * variance)
    state.observation_count += 1
    gain = max(config.variance_gain, 1 / state.observation_count)
    state.mean_squared_error += gain * (square - state.mean_squared_error)
    state.poisson_variance += gain * (compute_poisson_variance(expected_views) - state.poisson_variance)


@inline
def compute_skew(state: Record) -> float:
    """Return (mean - median) / (1 + median) of the series' views, which converts a median forecast to a mean.

    It is a ratio of sums, so that means add up to the observed total, minus the bias of a lagging level.
    """
    return float(max(state.relative_excess - state.mean_error, 0.1 * state.mean_squared_error))


@inline
def update_skew_and_persistence(
    state: Record, config: ModelConfig, error: float, views: float, expected_views: float, residual: float
) -> None:
    """Update the skew statistics, the residual EWMA and its regression in `state` with a bucket outside impulses.

    `update_variance` must have run at least once, since the gain divides by `observation_count`.

    Args:
        state: Residual `STATE` record of the series.
        config: Constants of the step and the model.
        error: Observed minus expected log(1 + views).
        views: Observed views.
        expected_views: Median of the one-step forecast, in views.
        residual: The error before the autoregressive correction.
    """
    gain = max(config.variance_gain / 4, 1 / state.observation_count)
    state.mean_expected += gain * (1 + expected_views - state.mean_expected)
    excess = min((1 + views) / (1 + expected_views) - 1, 20.0)
    state.relative_excess += gain * (1 + expected_views) / state.mean_expected * (excess - state.relative_excess)
    state.mean_error += gain * (error - state.mean_error)
    gain = max(config.variance_gain, 1 / state.observation_count)
    state.ewma_square += gain * (state.residual_ewma * state.residual_ewma - state.ewma_square)
    state.ewma_product += gain * (state.residual_ewma * residual - state.ewma_product)
    state.residual_ewma += config.residual_gain * (residual - state.residual_ewma)


@inline
def compute_score(views: float, expected_views: float, error: float, variance: float, prior_variance: float) -> float:
    """Return a bucket's anomaly score: its signed error in standard deviations.

    The log scale overstates how rare a small count is, so a magnitude above 2 is capped by `compute_deviance_score`.

    Args:
        views: Observed views.
        expected_views: Median of the one-step forecast, in views.
        error: Observed minus expected log(1 + views).
        variance: Error variance, on the scale of log(1 + views).
        prior_variance: Extra variance due to unobserved seasonal slots and calendar effects.
    """
    magnitude = abs(error) / math.sqrt(max(variance, MIN_VARIANCE) + prior_variance)
    if magnitude > 2:
        magnitude = min(magnitude, compute_deviance_score(views, expected_views, variance, 1.0))
    return math.copysign(magnitude, error)


@inline
def compute_deviance_score(views: float, expected_views: float, variance: float, dispersion_fraction: float) -> float:
    """Return the square root of the negative binomial deviance of a count, and at least 2.

    Args:
        views: Observed views.
        expected_views: Median of the one-step forecast, in views.
        variance: Error variance, on the scale of log(1 + views).
        dispersion_fraction: Fraction of `variance` beyond the Poisson variance that is treated as overdispersion.
    """
    mean = max(expected_views, 0.5)
    size = 1 / max(dispersion_fraction * (variance - compute_poisson_variance(mean)), MIN_VARIANCE)
    half_deviance = -(views + size) * math.log((views + size) / (mean + size))
    if views > 0:
        half_deviance += views * math.log(views / mean)
    return math.sqrt(max(2 * half_deviance, 4.0))
