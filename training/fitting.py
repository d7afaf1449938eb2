"""Gradient descent on the weights of the ensemble network."""

from collections.abc import Collection, Sequence
from statistics import NormalDist

import jax
import jax.numpy as jnp
import numpy as np
import optax

from pagecast.models.features import schema
from pagecast.models.forecasting import ensemble
from pagecast.models.forecasting.ensemble import KNOTS, MEDIAN_INDEX, Array, Weights
from training.examples import Examples

FIRST_LAYER_WIDTH = 64  # hidden units
SECOND_LAYER_WIDTH = 40  # hidden units
BATCH_SIZE = 192  # examples per gradient step
LEARNING_RATE = 4e-3  # peak of the schedule
WEIGHT_DECAY = 0.1  # of AdamW
SMAPE_WEIGHT = 1.8  # of the median's sMAPE in the loss
KNOT_PROBABILITIES = np.array([NormalDist().cdf(knot) for knot in KNOTS], np.float32)  # quantile level of each knot
KNOT_WEIGHTS = np.array([0.7, 0.7, 1, 0.3, 0.6, 0.3, 1, 0.5, 0.3], np.float32)  # of each knot's pinball loss
MAX_MEAN_RATIO = 20  # an unpredictable surge counts toward the mean up to this multiple of it


def fit_weights(
    sources: list[tuple[float, Examples]], step_count: int, seed: int, ablated_features: Collection[str] = ()
) -> Weights:
    """Train one network with AdamW, and return its weights as numpy arrays.

    Args:
        sources: Sets of examples, each with its fraction of every batch.
        step_count: Gradient steps.
        seed: Seed of the initial weights, the batches and the dither.
        ablated_features: Features that are prevented from having any effect.
    """
    rng = np.random.default_rng(seed)
    schedule = optax.warmup_cosine_decay_schedule(
        0, LEARNING_RATE, step_count // 30 + 1, step_count, LEARNING_RATE / 100
    )
    optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(schedule, b2=0.99, weight_decay=WEIGHT_DECAY))

    @jax.jit
    def apply_step(weights: Weights, optimizer_state: optax.OptState, *batch: Array) -> tuple[Weights, optax.OptState]:
        """Return the weights and the optimizer's state after one gradient step on `batch`."""
        updates, optimizer_state = optimizer.update(jax.grad(compute_loss)(weights, *batch), optimizer_state, weights)
        return _mask_weights(optax.apply_updates(weights, updates), ablated_features), optimizer_state

    weights = _mask_weights(_initialize_weights(rng), ablated_features)
    optimizer_state = optimizer.init(weights)
    for _ in range(step_count):
        batch = Examples.concatenate(
            source.sample_batch(rng, int(fraction * BATCH_SIZE)) for fraction, source in sources
        )
        dither = rng.random(batch.views.shape, np.float32) - 0.5
        weights, optimizer_state = apply_step(weights, optimizer_state, *batch, dither)
    return {name: np.asarray(values) for name, values in weights.items()}


def compute_loss(
    weights: Weights, series_features: Array, horizon_features: Array, views: Array, dither: Array
) -> Array:
    """Return the scalar loss of a batch: pinball loss, the median's sMAPE, and terms for the mean and the correlation.

    Args:
        weights: The network's arrays by name.
        series_features: Shape (examples, features).
        horizon_features: Shape (examples, targets, features).
        views: Observed views, shape (examples, targets); NaN where missing.
        dither: Uniform noise from -1/2 to 1/2 that is added to integer counts, shaped like `views`.
    """
    output = ensemble.run_network(weights, series_features[:, None], horizon_features, jnp)
    observed = ~jnp.isnan(views)
    views = jnp.nan_to_num(views)
    errors = jnp.log1p(views + dither)[..., None] - output.quantiles
    median_error = errors[..., MEDIAN_INDEX]
    pinball_loss = jnp.maximum(KNOT_PROBABILITIES * errors, (KNOT_PROBABILITIES - 1) * errors) @ KNOT_WEIGHTS
    losses = pinball_loss + SMAPE_WEIGHT * _compute_smooth_smape(output.quantiles[..., MEDIAN_INDEX], views, dither)
    # Without this normalization, noisy pages would dominate the gradient.
    losses /= jnp.sqrt(0.02 + 3 * series_features[:, schema.SCALE_NAMES.index("noise_scale"), None])

    # Poisson loss on the mean, relative to the current prediction.
    detached = jax.lax.stop_gradient(output)
    scale = detached.mean_views + 0.2
    relative_views = jnp.minimum(views / scale, MAX_MEAN_RATIO)
    relative_mean = output.mean_views / scale + 1e-3
    losses += 0.4 * (relative_mean - relative_views * jnp.log(relative_mean))

    # Squared error of the predicted correlation against the product of a pair's z-scores.
    interval_width = detached.quantiles[..., MEDIAN_INDEX + 2] - detached.quantiles[..., MEDIAN_INDEX - 2]
    std = interval_width / (2 * KNOTS[MEDIAN_INDEX + 2])
    z_scores = jnp.clip(jax.lax.stop_gradient(median_error) / std, -3, 3) * observed
    first = z_scores[:, ::2]
    second = z_scores[:, 1::2]
    correlation = (output.error_correlation[:, ::2] + output.error_correlation[:, 1::2]) / 2
    pair_losses = (first * second - correlation) ** 2 * observed[:, ::2] * observed[:, 1::2]
    return (losses * observed).mean() + 0.02 * pair_losses.mean()


def _compute_smooth_smape(median: Array, views: Array, dither: Array) -> Array:
    """Return a differentiable approximation of the rounded median's sMAPE, from 0 to 2, for each target.

    Args:
        median: Forecast in log(1 + views), shaped like `views`.
        views: Observed views, shape (examples, targets).
        dither: Uniform noise from -1/2 to 1/2 that is added to integer counts, shaped like `views`.
    """
    forecast = jnp.expm1(jnp.clip(median, -1, 30))
    is_nonzero = jax.nn.sigmoid((forecast - 0.5) / 0.15)
    predicted = jnp.maximum(forecast, 0.5)
    actual = jnp.maximum(views + dither, 0.5)
    nonzero_loss = 1 - is_nonzero + is_nonzero * jnp.abs(predicted - actual) / (predicted + actual)
    return 2 * jnp.where(views == 0, is_nonzero, nonzero_loss)


def _mask_weights(weights: Weights, ablated_features: Collection[str]) -> Weights:
    """Return `weights` with `ablated_features` disconnected, and the coefficient of `calendar_effect` fixed at 1.

    That coefficient is never learned: the effect is already shrunk, and real examples of it are too few.
    """

    def get_enabled_mask(names: Sequence[str]) -> Array:
        """Return for each of `names` whether it is not ablated."""
        return np.array([name not in ablated_features for name in names])

    enabled = get_enabled_mask(schema.ADDITIVE_NAMES)
    trainable = enabled & (np.array(schema.ADDITIVE_NAMES) != "calendar_effect")
    return {
        **weights,
        "page": weights["page"] * get_enabled_mask(schema.SERIES_ADDITIVE_NAMES + schema.SERIES_GATING)[:, None],
        "bucket": weights["bucket"] * get_enabled_mask(schema.HORIZON_ADDITIVE_NAMES + schema.HORIZON_GATING)[:, None],
        "shares": weights["shares"] * trainable,
        "shares_bias": jnp.where(enabled, weights["shares_bias"] * trainable, -ensemble.PRIOR_COEFFICIENTS),
    }


def _initialize_weights(rng: np.random.Generator) -> Weights:
    """Return random weights whose output layers are near 0, so that the first forecast is reference plus seasons."""
    layers = {  # input count, output count, and standard deviation of the weights
        "page": (len(schema.SERIES_FEATURES) - len(schema.SCALE_NAMES), FIRST_LAYER_WIDTH, 0.06),
        "bucket": (len(schema.HORIZON_FEATURES), FIRST_LAYER_WIDTH, 0.08),
        "second": (FIRST_LAYER_WIDTH, SECOND_LAYER_WIDTH, 0.12),
        "shares": (SECOND_LAYER_WIDTH, len(schema.ADDITIVE_NAMES), 0.002),
        "heads": (SECOND_LAYER_WIDTH, ensemble.HEAD_COUNT, 0.01),
    }
    weights = {name: rng.normal(0, std, (inputs, outputs)) for name, (inputs, outputs, std) in layers.items()}
    weights |= {f"{name}_bias": np.zeros(layers[name][1]) for name in ("second", "shares", "heads")}
    weights["first_bias"] = np.zeros(FIRST_LAYER_WIDTH)
    return {name: jnp.asarray(values, jnp.float32) for name, values in weights.items()}
