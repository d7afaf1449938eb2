"""Intervals, means and totals, against held-out views."""

import numpy as np
import polars as pl
import pytest

from pagecast import Forecaster, PagecastError
from tests.traffic import DAY, HOUR, MONDAY, make_table

NOISES = {
    "normal": lambda rng, size: 0.3 * rng.normal(size=size),
    "heavy": lambda rng, size: 0.15 * rng.standard_t(2.5, size).clip(-20, 20),
    "flat": lambda rng, size: rng.uniform(-0.5, 0.5, size),
}


def train_with_holdout(views, horizon, step="1d"):
    """Return a forecaster updated with all but the last `horizon` buckets, and those buckets' views, flattened."""
    forecaster = Forecaster(step)
    forecaster.update(make_table(views[:, :-horizon], {"1d": DAY, "1h": HOUR, "5m": 300}[step]))
    return forecaster, views[:, -horizon:].ravel()


def compute_coverage(forecast, views):
    """Return the fraction of `views` inside the forecast's intervals."""
    return ((forecast["lower"].to_numpy() <= views) & (views <= forecast["upper"].to_numpy())).mean()


@pytest.mark.parametrize("noise", NOISES)
def test_coverage_matches_the_requested_level(noise):
    forecaster, views = train_with_holdout(
        np.round(1000 * np.exp(NOISES[noise](np.random.default_rng(1), (120, 700)))), 28
    )
    for level, tolerance in (50, 0.05), (80, 0.04), (95, 0.02), (99, 0.011):
        assert compute_coverage(forecaster.forecast(28, level), views) == pytest.approx(level / 100, abs=tolerance)


@pytest.mark.parametrize(
    ("step", "buckets_per_day", "noisy"),
    [("1d", 1, lambda bucket: bucket % 7 == 2), ("1h", 24, lambda bucket: bucket % 24 < 4)],
)
def test_noisier_weekdays_and_hours_have_wider_intervals(step, buckets_per_day, noisy):
    is_noisy = noisy(np.arange(560 if buckets_per_day == 1 else 70 * 24))
    views = np.round(
        1000 * np.exp(np.random.default_rng(2).normal(0, np.where(is_noisy, 0.4, 0.1), (10, len(is_noisy))))
    )
    forecast = train_with_holdout(views, 7 * buckets_per_day, step)[0].forecast(7 * buckets_per_day)
    widths = np.log(forecast["upper"] / forecast["lower"]).to_numpy()
    is_noisy = np.tile(is_noisy[: 7 * buckets_per_day], 10)
    assert widths[is_noisy].mean() > 1.7 * widths[~is_noisy].mean()


@pytest.mark.parametrize(("step", "length"), [("1d", 400), ("1h", 900), ("5m", 3000)])
@pytest.mark.parametrize("rate", [0.1, 2, 1e6])
def test_mean_is_unbiased_at_any_rate(step, length, rate):
    forecaster, _ = train_with_holdout(np.random.default_rng(3).poisson(rate, (60, length)), 24, step)
    assert forecaster.forecast(24)["mean"].mean() == pytest.approx(rate, rel=0.08, abs=0.015)


@pytest.mark.parametrize("random_walk_std", [0.0, 0.03])
def test_total_interval_allows_for_correlated_errors(random_walk_std):
    rng = np.random.default_rng(4)
    logs = np.cumsum(rng.normal(0, random_walk_std, (300, 400)), axis=1) + rng.normal(0, 0.15, (300, 400))
    forecaster, views = train_with_holdout(rng.poisson(500 * np.exp(logs)), 30)
    site = (totals := forecaster.total("30d"))[0]
    pages = totals[1:]
    assert 0.7 < compute_coverage(pages, views.reshape(300, 30).sum(axis=1)) < (0.92 if random_walk_std else 0.99)
    np.testing.assert_allclose(pages["mean"], forecaster.forecast(30)["mean"].to_numpy().reshape(300, 30).sum(axis=1))
    assert site["page"].item() == "(site)"
    assert site["mean"].item() == pytest.approx(views.sum(), rel=0.05)


@pytest.mark.parametrize(
    ("period", "first", "last"),
    [
        ("next-month", "2024-03-01", "2024-03-31"),
        ("next week", "2024-02-12", "2024-02-18"),
        ("2024-04", "2024-04-01", "2024-04-30"),
        ("2024-02-20..2024-02-29", "2024-02-20", "2024-02-29"),
        ("3d", "2024-02-10", "2024-02-12"),
    ],
)
def test_period_parsing(period, first, last):
    forecaster = Forecaster("1d")
    forecaster.update(make_table(np.full((1, 40), 100), DAY, MONDAY))
    (row,) = forecaster.total(period).filter(pl.col("page") != "(site)").iter_rows(named=True)
    assert (str(row["first"].date()), str(row["last"].date())) == (first, last)
    assert row["median"] == pytest.approx(100 * (1 + (row["last"] - row["first"]).days), rel=0.03)
    for invalid_period in "2024-02", "3m", "soon", "2024-05-02..2024-05-01", "2999-01":
        with pytest.raises(PagecastError, match="period"):
            forecaster.total(invalid_period)


def test_total_of_a_sparse_page():
    totals = train_with_holdout(np.random.default_rng(5).poisson(0.1, (50, 400)), 30)[0].total("30d")[1:]
    assert totals["median"].mean() == pytest.approx(3, abs=1)
