"""The forecast of any model: a predictive distribution, and the median, mean and interval that are read from it."""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from pagecast.models.config import AUTO
from pagecast.models.features.extraction import ForecastContext, compute_features
from pagecast.models.features.schema import COMPONENTS
from pagecast.models.forecasting import ensemble, projection
from pagecast.models.forecasting.ensemble import KNOTS, MEDIAN_INDEX
from pagecast.models.types import Floats, Ints, Records

BATCH_VALUES = 2000  # series x buckets per network call, so that its layers stay in the CPU cache
# Each matrix product covers one series and at most this many buckets. The order of summation is then independent of
# which series are requested, so results are bit-identical, and no product is large enough to start BLAS threads.
MAX_BLOCK_BUCKETS = 45
MAX_LOG_VIEWS = 40.0  # cap on a quantile, in log(1 + views)


class Forecast(NamedTuple):
    """Views, each of shape (series, buckets)."""

    median: Floats  # the point forecast
    mean: Floats  # the expected value, which is additive over buckets
    lower: Floats  # lower bound of the prediction interval
    upper: Floats  # its upper bound


class PredictiveDistribution(NamedTuple):
    """The distribution of views by series and forecast bucket, for buckets of one whole step."""

    quantiles: Floats  # of log(1 + views), shape (series, buckets, len(KNOTS))
    mean_views: Floats  # shape (series, buckets)
    error_correlation: Floats  # between a bucket's error and those of nearby buckets, shape (series, buckets)

    def interpolate_quantiles(self, z_scores: Floats) -> Floats:
        """Return the quantile at one standard normal z-score per bucket, extrapolating linearly past the `KNOTS`.

        Args:
            z_scores: Shape (buckets,).

        Returns:
            log(1 + views), shape (series, buckets).
        """
        segments = np.searchsorted(KNOTS[1:-1], z_scores, side="right")
        fractions = (z_scores - KNOTS[segments]) / np.diff(KNOTS)[segments]
        buckets = np.arange(self.quantiles.shape[1])
        lower = self.quantiles[:, buckets, segments]
        upper = self.quantiles[:, buckets, segments + 1]
        values: Floats = lower + fractions * (upper - lower)
        return values


def predict_distribution(context: ForecastContext, rows: Ints, bucket_times: Records) -> PredictiveDistribution:
    """Return the predictive distribution of the configured model for some series and forecast buckets.

    Args:
        context: The state to forecast from.
        rows: Rows of the series.
        bucket_times: `BUCKET_TIME` records of the buckets, in ascending order.
    """
    if context.config.model != AUTO:
        projected = _compute_projection(context, rows, bucket_times)
        median = projected["median"]
        quantiles = median[..., None] + np.sqrt(projected["variance"])[..., None] * KNOTS
        mean_views = np.expm1(median) + np.exp(median) * projected["skew"]
        return PredictiveDistribution(quantiles, mean_views, projected["error_correlation"])
    shape = len(rows), len(bucket_times)
    distribution = PredictiveDistribution(
        np.empty((*shape, len(KNOTS)), np.float32), np.empty(shape), np.empty(shape, np.float32)
    )
    batch_size = BATCH_VALUES // len(bucket_times) + 1
    for start in range(0, len(rows), batch_size):
        output = _run_ensemble(context, rows[start : start + batch_size], bucket_times)
        for name, values in distribution._asdict().items():
            values[start : start + batch_size] = getattr(output, name)
    return distribution


def build_forecast(
    distribution: PredictiveDistribution, context: ForecastContext, rows: Ints, bucket_times: Records, z_scores: Floats
) -> Forecast:
    """Convert a predictive distribution to a median, a mean and an interval in views, scaled by each bucket's exposure.

    Under `auto`, the quantiles of a series with only integer counts are rounded. The mean is 0 for a series that
    has never had a view.

    Args:
        distribution: From `predict_distribution`, for the same `rows` and `bucket_times`.
        context: The state to forecast from.
        rows: Rows of the series.
        bucket_times: `BUCKET_TIME` records of the buckets, in ascending order.
        z_scores: Half-width of each bucket's interval as a standard normal z-score, shape (buckets,).
    """
    log_quantiles = (
        distribution.interpolate_quantiles(-z_scores),
        distribution.quantiles[..., MEDIAN_INDEX].astype(np.float64),
        distribution.interpolate_quantiles(z_scores),
    )
    exposure = bucket_times["exposure"]
    lower, median, upper = (np.expm1(values.clip(0, MAX_LOG_VIEWS), order="C") * exposure for values in log_quantiles)
    summary = context.state.series_summary[rows]
    if context.config.model == AUTO:
        is_integer = ~summary["has_fractional_views"][:, None]
        lower, median, upper = (np.where(is_integer, views.round(), views) for views in (lower, median, upper))
    mean = distribution.mean_views * exposure * (summary["total_views"] > 0)[:, None]
    return Forecast(median, mean, lower, upper)


def decompose_forecast(context: ForecastContext, row: int, bucket_times: Records) -> dict[str, Floats]:
    """Split one series' median forecast into additive components.

    Args:
        context: The state to forecast from.
        row: Row of the series.
        bucket_times: `BUCKET_TIME` records of the buckets, in ascending order.

    Returns:
        For each of `COMPONENTS`, an array of shape (buckets,). They sum to the median in log(1 + views).
    """
    rows = np.array([row])
    if context.config.model == AUTO:
        series_features, horizon_features = compute_features(context, rows, bucket_times)
        weights = ensemble.load_weights(context.config.buckets_per_day == 1)
        components = ensemble.compute_contributions(weights, series_features, horizon_features[0])
        median = predict_distribution(context, rows, bucket_times).quantiles[0, :, MEDIAN_INDEX]
    else:
        (projected,) = _compute_projection(context, rows, bucket_times)
        components = {name: projected[name] for name in COMPONENTS if name != "level"}
        median = projected["median"]
    return components | {"level": median - sum(components[name] for name in COMPONENTS if name != "level")}


def compute_z_score(level: float) -> float:
    """Return z such that `level` percent of a standard normal distribution lies between -z and z.

    Raises `statistics.StatisticsError` if `level` is 100 or more.
    """
    return NormalDist().inv_cdf(0.5 + level / 200)


def compute_interval(median: Floats, variance: Floats, level: float) -> tuple[Floats, Floats]:
    """Return the lower and upper bounds, in views, of an interval that is normal in log(1 + views).

    Args:
        median: In views.
        variance: Of log(1 + views), shaped like `median`.
        level: Coverage in percent.
    """
    factor = np.exp(np.float32(compute_z_score(level)) * np.sqrt(variance))
    upper_width = (1 + median) * (factor - 1)
    return np.maximum(median - upper_width / factor, 0), median + upper_width


def _compute_projection(context: ForecastContext, rows: Ints, bucket_times: Records) -> Records:
    """Return the forecast of a model other than `auto` as `projection.PROJECTION` records, shape (rows, buckets)."""
    projected = np.zeros((len(rows), len(bucket_times)), projection.PROJECTION)
    projection.project_state(context.state, rows, context.next_bucket, bucket_times, context.config, projected)
    return projected


def _run_ensemble(context: ForecastContext, rows: Ints, bucket_times: Records) -> ensemble.NetworkOutput:
    """Compute the features of `rows` and run the network on equal blocks of buckets; outputs are (rows, buckets)."""
    block_count = -(-len(bucket_times) // MAX_BLOCK_BUCKETS)
    block_length = -(-len(bucket_times) // block_count)
    padded_times = bucket_times[np.arange(block_count * block_length).clip(max=len(bucket_times) - 1)]
    series_features, horizon_features = compute_features(context, rows, padded_times)
    output = ensemble.run_network(
        ensemble.load_weights(context.config.buckets_per_day == 1),
        series_features[:, None, None],
        horizon_features.reshape(len(rows), block_count, -1, horizon_features.shape[-1]),
    )
    return ensemble.NetworkOutput._make(
        values.reshape(len(rows), len(padded_times), *values.shape[3:])[:, : len(bucket_times)] for values in output
    )
