"""Backtests, scorecards, explanations and gap filling."""

import io
import json

import numpy as np
import polars as pl
import pytest

from pagecast import Forecaster
from pagecast.models import MODEL_NAMES
from pagecast.models.evaluation import metrics
from pagecast.offline.backtest import Backtest
from pagecast.offline.input import OfflineInput
from pagecast.stream.core.settings import Settings
from tests.models.pooling.test_factors import simulate_two_sections
from tests.traffic import HOUR, make_table

METHODS = [*MODEL_NAMES, *metrics.BASELINES]


def simulate_weekly_views(day_count, page_count=5):
    """Return Poisson views with a weekly season, of shape (pages, `day_count` rounded down to whole weeks)."""
    rates = np.resize([200, 210, 220, 200, 180, 90, 80], (page_count, day_count // 7 * 7))
    return np.random.default_rng(0).poisson(rates)


def test_metrics_match_published_definitions():
    views = np.full(40, 100.0)
    median = np.array([110.0] * 19 + [300.0] + [100.0] * 20)
    scores = metrics.compute_metrics(np.arange(40) // 20, views, median, (median - 10, median + 10))
    assert scores.re == pytest.approx(100 * np.sqrt((19 * 10**2 + 200**2) / (20 * 100**2)) / 2)
    assert scores.adjusted_re == pytest.approx(10 / 2)
    assert scores.smape == pytest.approx((19 * 200 * 10 / 210 + 100) / 40)
    assert scores.coverage == 97.5


def test_backtest_forecasts_do_not_depend_on_future_views(tmp_path):
    def run_backtest(views):
        """Return the origins and, for each, every method's forecasts of `views` with the pages sorted by name."""
        make_table(views).write_parquet(tmp_path / "views.parquet")
        backtest = Backtest(OfflineInput.from_sources([str(tmp_path / "views.parquet")], Settings(), True))
        order = backtest.pages.arg_sort().to_numpy()
        return backtest.origins, [
            {method: np.array(arrays)[:, order] for method, arrays in forecasts.items()}
            for forecasts in backtest.compute_forecasts()
        ]

    views = simulate_weekly_views(300)
    origins, before = run_backtest(views)
    views[:, origins[5] :] *= np.arange(2, 7)[:, None]
    after = run_backtest(views)[1]
    for method in METHODS:
        assert all(np.array_equal(before[index][method], after[index][method]) for index in range(6))
        assert not np.array_equal(before[6][method], after[6][method])


def test_backtest_command_scores_every_method_by_horizon(pagecast):
    make_table(simulate_weekly_views(300)).write_csv(pagecast.directory / "views.csv")
    report = json.loads(pagecast("backtest", "views.csv", "--json", "--plot", "scores.png").stdout)
    assert (pagecast.directory / "scores.png").read_bytes().startswith(b"\x89PNG")
    assert pl.read_csv(io.StringIO(pagecast("backtest", "views.csv").stdout)).to_dicts() == report["scores"]
    assert [(row["horizon"], row["method"]) for row in report["scores"]] == [
        (horizon, method) for horizon in ("1", "2-7", "8-28", "1-28") for method in METHODS
    ]
    overall = {row["method"]: row for row in report["scores"][-len(METHODS) :]}
    assert overall["auto"]["values"] == 5 * 12 * 28
    assert 70 < overall["auto"]["coverage"] < 93
    errors = [overall[name]["smape"] for name in ("auto", "moving average", "seasonal naive", "mean of past")]
    assert errors == sorted(errors)
    make_table(simulate_weekly_views(14)).write_csv(pagecast.directory / "short.csv")
    assert "needs over 14 buckets" in pagecast.expect_error("backtest", "short.csv")


def test_run_scorecard_equals_forecaster_scorecard(pagecast):
    make_table(simulate_weekly_views(300)).write_csv(pagecast.directory / "views.csv")
    pagecast("run", "views.csv", "--state", "state")
    run_scores = json.loads(pagecast("status", "--state", "state", "--json").stdout)["scores"]
    forecaster = Forecaster("1d")
    forecaster.update(make_table(simulate_weekly_views(300)))
    assert forecaster.scorecard().to_dicts() == run_scores
    by_method = {row["method"]: row for row in run_scores if row["horizon"] == "2-7"}
    assert by_method["auto"]["smape"] < by_method["seasonal naive"]["smape"] < 12 < by_method["mean of past"]["smape"]
    assert "seasonal naive" in pagecast("status", "--state", "state").stdout


def test_seasonal_baselines_are_exact_on_periodic_views():
    forecaster = Forecaster("1h")
    forecaster.update(make_table(np.resize(np.arange(100, 124), (2, 24 * 20)), HOUR))
    seasonal = forecaster.scorecard().filter(pl.col("method").is_in(["seasonal naive", "moving average"]))
    assert len(seasonal) == 8
    assert (seasonal["smape"] == 0).all()


@pytest.mark.parametrize("model", MODEL_NAMES)
def test_explanation_components_multiply_to_median(model):
    forecaster = Forecaster("1d", model)
    views = simulate_weekly_views(140, 1)
    views[0, 100:102] = 5000
    forecaster.update(make_table(views).to_pandas())
    explanation = forecaster.explain("/0000", 14)
    factors = explanation.parts[["daily", "weekly", "yearly", "events"]]
    product = (1 + explanation.parts["level"]) * factors.prod(axis=1) - 1
    np.testing.assert_allclose(product, forecaster.forecast(14)["median"], atol=0.51)
    assert explanation.parts["weekly"][5] < 0.55 * explanation.parts["weekly"][2]
    assert explanation.impulses[["kind", "buckets", "views"]].to_numpy().tolist() == [["surge", 2, 10_000]]
    assert "surge" in str(forecaster.explain("(site)"))


def test_fill_marks_imputed_values_and_preserves_measured_ones(pagecast):
    rates, views = simulate_two_sections(400, pages=12)
    views[0, 100:130] = np.nan
    views[1, 200:230] = np.nan
    views[2, :50] = np.nan
    views[:, 300:303] = np.nan
    views[11] = np.resize([1, 2, np.nan], 400)
    rows = make_table(views).filter((pl.col("page") == "/0000") | pl.col("views").is_not_null())  # nulls, or no rows
    rows.write_csv(pagecast.directory / "views.csv")
    result = pl.read_csv(io.StringIO(pagecast("fill", "views.csv").stdout), try_parse_dates=True)
    assert len(result) == 12 * 400 - 50
    measured = result.join(rows.drop_nulls(), on=["page", "time"])
    assert ((measured["views"] == measured["views_right"]) & ~measured["filled"]).all()
    for page, gap in (0, slice(100, 130)), (1, slice(200, 230)):
        page_result = result.filter(page=f"/000{page}")
        assert page_result["filled"].sum() == 33
        log_errors = np.log(page_result["views"][gap].to_numpy() / rates[page, gap])
        assert np.abs(log_errors).mean() < 0.05  # The simulated daily noise is 0.08.
    assert result.filter(page="/0011")["views"][:6].to_list() == [1, 2, 0, 1, 2, 0]
