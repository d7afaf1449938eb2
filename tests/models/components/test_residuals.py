"""The anomaly score against scipy's negative binomial."""

import numpy as np
import pytest
from scipy import stats

from pagecast.models.components import residuals


@pytest.mark.parametrize(("views", "expected"), [(9, 2.0), (0, 12.0), (30, 10.0)])
def test_small_count_score_equals_negative_binomial_deviance(views, expected):
    size = 1 / residuals.MIN_VARIANCE

    def compute_log_likelihood(mean):
        return stats.nbinom.logpmf(views, size, size / (size + mean))

    error = np.log1p(views) - np.log1p(expected)
    score = residuals.compute_score(float(views), expected, error, residuals.MIN_VARIANCE, 0.0)
    assert score == pytest.approx(
        np.sign(error) * np.sqrt(2 * (compute_log_likelihood(views) - compute_log_likelihood(expected)))
    )
