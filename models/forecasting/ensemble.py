"""The ensemble network of `auto`: it predicts a coefficient for each additive feature, and the spread of the forecast.

The same code runs on numpy for forecasts and on JAX for training.
"""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pagecast.models.features import schema

type Array = Any  # of numpy or JAX
type Weights = Mapping[str, Array]

WEIGHTS_PATH = Path(__file__).parents[1] / "weights.npz"  # written by `python -m training`
# The predicted quantiles, as standard normal z-scores.
KNOTS = np.array([-2.576, -1.96, -1.2816, -0.6, 0, 0.6, 1.2816, 1.96, 2.576], np.float32)
MEDIAN_INDEX = len(KNOTS) // 2  # into KNOTS
HEAD_COUNT = len(KNOTS) + 2  # outputs: the median's offset, each gap between knots, the mean, the error correlation
# The coefficient of each additive feature before the network's adjustment.
PRIOR_COEFFICIENTS = np.array(
    [name in ("time_of_day", "hour_of_week", "weekday", "calendar_effect") for name in schema.ADDITIVE_NAMES],
    np.float32,
)

# Positions in the feature vectors, which hold the scales, then the additive features, then the gating features.
_SCALE_COUNT = len(schema.SCALE_NAMES)
_SERIES_ADDITIVE_COUNT = len(schema.SERIES_ADDITIVE_NAMES)
_HORIZON_ADDITIVE_COUNT = len(schema.HORIZON_ADDITIVE_NAMES)
_WEEKDAY_NOISE_INDEX = _HORIZON_ADDITIVE_COUNT + schema.HORIZON_GATING.index("weekday_noise")
_HOUR_NOISE_INDEX = _HORIZON_ADDITIVE_COUNT + schema.HORIZON_GATING.index("hour_noise")
# Maps a factor for each gap between adjacent knots to each knot's distance from the median. Shape (gaps, knots).
_GAPS_TO_KNOTS = np.array(
    [
        [width * ((MEDIAN_INDEX <= gap < knot) - (knot <= gap < MEDIAN_INDEX)) for knot in range(len(KNOTS))]
        for gap, width in enumerate(np.diff(KNOTS))
    ],
    np.float32,
)


class NetworkOutput(NamedTuple):
    """The network's forecast, by series and bucket."""

    quantiles: Array  # at the `KNOTS`, of log(1 + views + u); u is uniform on -1/2 to 1/2 and dithers integer counts
    mean_views: Array  # in views
    error_correlation: Array  # between this bucket's error and those of nearby buckets


@cache
def load_weights(is_daily: bool) -> Weights:
    """Load and cache the weights of the network for a daily step, or of the one for all finer steps."""
    prefix = "daily/" if is_daily else "fine/"
    with np.load(WEIGHTS_PATH) as stored:
        return {name.removeprefix(prefix): stored[name] for name in stored.files if name.startswith(prefix)}


def run_network(weights: Weights, series_features: Array, horizon_features: Array, xp: Any = np) -> NetworkOutput:
    """Run the forward pass of the ensemble network.

    Args:
        weights: The network's arrays by name, from `load_weights`.
        series_features: Shape (..., 1, len(SERIES_FEATURES)).
        horizon_features: Shape (..., buckets, len(HORIZON_FEATURES)).
        xp: Array namespace: `numpy` or `jax.numpy`.

    Returns:
        Arrays of shape (..., buckets); the quantiles have a further axis for the `KNOTS`.
    """
    reference, _, noise_scale, bias_scale, mean_views = (series_features[..., i : i + 1] for i in range(_SCALE_COUNT))
    hidden = _compute_hidden_layer(weights, series_features, horizon_features, xp)
    heads = xp.clip(hidden @ weights["heads"] + weights["heads_bias"], -7, 5)
    weighted_sum = _sum_additive_features(weights, hidden, series_features, horizon_features, xp)
    median = xp.minimum(reference + weighted_sum + bias_scale * heads[..., :1], 37)
    factors = xp.exp(heads)
    seasonal_noise = horizon_features[..., _WEEKDAY_NOISE_INDEX, None] + horizon_features[..., _HOUR_NOISE_INDEX, None]
    quantiles = median + noise_scale * xp.exp(seasonal_noise / 4) * (factors[..., 1 : len(KNOTS)] @ _GAPS_TO_KNOTS)
    # The median of a series with almost no views is 0, so its mean starts from the recent mean instead.
    base_mean = (xp.expm1(xp.maximum(median, 0)) * mean_views + mean_views) / (1 + mean_views)
    mean_factor = xp.exp(xp.minimum(noise_scale, 0.5) * heads[..., -2:-1] * 2)
    return NetworkOutput(quantiles, (base_mean * mean_factor)[..., 0], factors[..., -1] / (1 + factors[..., -1]))


def compute_contributions(weights: Weights, series_features: Array, horizon_features: Array) -> dict[str, Array]:
    """Return what the additive features of each of `schema.COMPONENTS` add to the median, in log(1 + views).

    Args:
        weights: The network's arrays by name, from `load_weights`.
        series_features: Shape (..., 1, len(SERIES_FEATURES)).
        horizon_features: Shape (..., buckets, len(HORIZON_FEATURES)).

    Returns:
        An array of shape (..., buckets) for each component.
    """
    hidden = _compute_hidden_layer(weights, series_features, horizon_features, np)
    contributions = {}
    for index, component in enumerate(schema.COMPONENTS):
        mask = np.array(schema.COMPONENT_INDEXES) == index
        masked_weights = {
            "shares": weights["shares"] * mask,
            "shares_bias": np.where(mask, weights["shares_bias"], -PRIOR_COEFFICIENTS),
        }
        contributions[component] = _sum_additive_features(
            masked_weights, hidden, series_features, horizon_features, np
        )[..., 0]
    return contributions


def _compute_hidden_layer(weights: Weights, series_features: Array, horizon_features: Array, xp: Any) -> Array:
    """Return the activations of the network's second ReLU layer, shape (..., buckets, width).

    Args:
        weights: The network's arrays by name, from `load_weights`.
        series_features: Shape (..., 1, len(SERIES_FEATURES)).
        horizon_features: Shape (..., buckets, len(HORIZON_FEATURES)).
        xp: Array namespace: `numpy` or `jax.numpy`.
    """
    scale = series_features[..., schema.SCALE_NAMES.index("input_scale"), None]
    series_inputs = _normalize_inputs(series_features[..., _SCALE_COUNT:], _SERIES_ADDITIVE_COUNT, scale, xp)
    horizon_inputs = _normalize_inputs(horizon_features, _HORIZON_ADDITIVE_COUNT, scale, xp)
    series_term = series_inputs @ weights["page"] + weights["first_bias"]
    first_layer = xp.maximum(horizon_inputs @ weights["bucket"] + series_term, 0)
    return xp.maximum(first_layer @ weights["second"] + weights["second_bias"], 0)


def _sum_additive_features(
    weights: Weights, hidden: Array, series_features: Array, horizon_features: Array, xp: Any
) -> Array:
    """Return the sum of the additive features times their predicted coefficients, shape (..., buckets, 1).

    Args:
        weights: Must contain the coefficient layer, "shares" and "shares_bias".
        hidden: From `_compute_hidden_layer`.
        series_features: Shape (..., 1, len(SERIES_FEATURES)).
        horizon_features: Shape (..., buckets, len(HORIZON_FEATURES)).
        xp: Array namespace: `numpy` or `jax.numpy`.
    """
    split = _SERIES_ADDITIVE_COUNT
    matrix = weights["shares"]
    bias = weights["shares_bias"] + PRIOR_COEFFICIENTS
    series_values = series_features[..., _SCALE_COUNT : _SCALE_COUNT + split]
    # All buckets share the series' features, so those are multiplied into the weights first.
    series_sum = hidden @ (matrix[:, :split] @ xp.swapaxes(series_values, -1, -2)) + series_values @ bias[:split, None]
    coefficients = hidden @ matrix[:, split:] + bias[split:]
    return (
        series_sum
        + xp.einsum("...c,...c->...", coefficients, horizon_features[..., :_HORIZON_ADDITIVE_COUNT])[..., None]
    )


def _normalize_inputs(features: Array, additive_count: int, scale: Array, xp: Any) -> Array:
    """Return `features` as network inputs: scaled, and soft-clipped to a magnitude of 5 to stay in the trained range.

    Args:
        features: Additive features, then gating features, along the last axis.
        additive_count: Number of additive features.
        scale: The series' `input_scale`, which divides the additive features only.
        xp: Array namespace: `numpy` or `jax.numpy`.
    """
    return features / (xp.where(np.arange(features.shape[-1]) < additive_count, scale, 1) + 0.2 * xp.abs(features))
