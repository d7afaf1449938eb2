"""The sum of a forecast over its buckets, with an interval that allows for correlated errors."""

import numpy as np

from pagecast.models.forecasting.ensemble import KNOTS, MEDIAN_INDEX
from pagecast.models.forecasting.quantiles import Forecast, PredictiveDistribution, compute_z_score
from pagecast.models.types import Floats

BUCKET_LEVEL = 80  # coverage, in percent, of the bucket intervals that `sum_forecast` takes
CORRELATED_STD_FACTOR = 1.2  # A surge or a level shift moves many buckets further than their 80% intervals imply.
MIN_RELATIVE_STD = 0.03  # floor on a bucket's standard deviation, as a fraction of its mean


def sum_forecast(distribution: PredictiveDistribution, forecast: Forecast, level: float) -> Forecast:
    """Return the forecast of each series' total views over all buckets, taking the sum as log-normal with

        var = (sum sd_i sqrt(r_i))^2 + sum sd_i^2 (1 - r_i) + sum mean_i

    r is the error correlation. The last term is Poisson noise, which is uncorrelated and so is left out of each sd.

    Args:
        distribution: Supplies the error correlations.
        forecast: The same buckets, with intervals at `BUCKET_LEVEL`.
        level: Coverage of the total's interval, in percent.

    Returns:
        Views, each array of shape (series, 1).
    """
    mean = forecast.mean.sum(axis=1, keepdims=True)
    bucket_std = (forecast.upper - forecast.lower) / (2 * KNOTS[MEDIAN_INDEX + 2])
    poisson_variance = np.minimum(forecast.mean, bucket_std**2 + (forecast.mean < 1))
    std = np.sqrt(np.maximum(bucket_std**2 - poisson_variance, 0) + (MIN_RELATIVE_STD * forecast.mean) ** 2)
    correlation = distribution.error_correlation
    correlated_variance = (CORRELATED_STD_FACTOR * std * np.sqrt(correlation)).sum(axis=1, keepdims=True) ** 2
    independent_variance = (std**2 * (1 - correlation) + poisson_variance).sum(axis=1, keepdims=True)
    log_variance: Floats = np.log1p((correlated_variance + independent_variance) / (mean + 1) ** 2)
    log_median = np.log1p(mean) - log_variance / 2
    half_width = compute_z_score(level) * np.sqrt(log_variance)
    median, lower, upper = (
        np.expm1(np.maximum(values, 0)) for values in (log_median, log_median - half_width, log_median + half_width)
    )
    return Forecast(median, mean, lower, upper)
