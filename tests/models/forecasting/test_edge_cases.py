"""Small series on which forecasters are known to fail."""

import numpy as np
import polars as pl
import pytest

from pagecast import Forecaster
from pagecast.models import MODEL_NAMES
from tests.traffic import DAY, make_frame

pytestmark = pytest.mark.parametrize("model", MODEL_NAMES)


def fit_and_forecast(model, views, horizon):
    """Return the forecast of `model` after one page's daily `views`."""
    forecaster = Forecaster("1d", model)
    forecaster.update(make_frame({"/": views}))
    return forecaster.forecast(horizon)


def test_declining_series_forecast_is_nonnegative(model):
    assert fit_and_forecast(model, [100, 80, 60, 40, 20], 10).select(pl.col(pl.Float64)).to_numpy().min() >= 0


@pytest.mark.parametrize("views", [[1] * 1000, [0] * 1000, [7], [10**12 + 1000 * (day % 3) for day in range(1000)]])
def test_degenerate_series_forecast_equals_its_value(model, views):
    forecaster = Forecaster("1d", model)
    assert not forecaster.update(make_frame({"/": views}))["impulse"].any()
    forecast = forecaster.forecast(30)
    assert np.isfinite(forecast.select(pl.col(pl.Float64)).to_numpy()).all()
    np.testing.assert_allclose(forecast["median"], views[0], rtol=0.01, atol=1e-6)


def test_spike_does_not_bias_the_next_week(model):
    np.testing.assert_allclose(fit_and_forecast(model, [100] * 56 + [5000] + [100] * 6, 7)["median"], 100, rtol=0.05)


def test_null_does_not_update_the_model(model):
    with_null = fit_and_forecast(model, [100] * 30 + [None] + [100] * 30, 14)
    complete = fit_and_forecast(model, [100] * 61, 14)
    np.testing.assert_allclose(with_null.select(pl.col(pl.Float64)), complete.select(pl.col(pl.Float64)), rtol=0.015)
    np.testing.assert_allclose(with_null["median"], complete["median"], rtol=1e-4)


def test_twenty_flat_values_produce_no_trend(model):
    np.testing.assert_allclose(
        fit_and_forecast(model, [100 + day // 7 + day % 2 for day in range(20)], 365)["median"], 102, rtol=0.05
    )


def test_one_rising_year_produces_no_yearly_season(model):
    median = fit_and_forecast(model, np.linspace(100, 300, 396), 365)["median"]
    assert 260 < median.min() <= median.max() < (600 if model == "auto" else 330)  # The line itself would reach 485.


def test_mean_is_unbiased_under_skewed_noise(model):
    rng = np.random.default_rng(5)
    log_std = 0.8
    forecaster = Forecaster("1d", model)
    forecaster.update(make_frame({f"/{page}": rng.lognormal(np.log(200), log_std, 400) for page in range(100)}))
    forecast = forecaster.forecast(28)
    assert (forecast["mean"] > forecast["median"]).all()
    assert forecast["mean"].mean() == pytest.approx(200 * np.exp(log_std**2 / 2), rel=0.06)


def test_yearly_season_is_fitted_after_two_years(model):
    season = 200 * np.exp(np.cos(2 * np.pi * (np.arange(3 * 365 + 1) - 180) / 365))
    median = fit_and_forecast(model, np.random.default_rng(6).poisson(season[:731]), 365)["median"].to_numpy()
    error = np.abs(np.log(median / season[731:])).mean()
    assert (error < 0.1) == (model in ("auto", "essf"))


def test_long_gap_is_missing_not_zero(model):
    forecaster = Forecaster("1d", model)
    before = make_frame({"/": [500] * 60})
    forecaster.update(before)
    scored = forecaster.update(before.with_columns(pl.col("time") + pl.duration(seconds=5000 * DAY)))
    assert not scored["impulse"].any()
    np.testing.assert_allclose(scored["expected"], 500, rtol=0.01)
