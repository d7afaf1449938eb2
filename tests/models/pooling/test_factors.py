"""What pages gain from the factors that they share."""

import numpy as np
import polars as pl

from pagecast import Forecaster
from pagecast.stream.modeling.step import ModelStep
from tests.traffic import make_table


def simulate_two_sections(days, pages=40, seed=0):
    """Return rates and views of pages x days. Half the pages peak in summer and half in winter, with opposite noise."""
    rng = np.random.default_rng(seed)
    sign = np.resize([1, -1], pages)[:, None]
    log_rate = 0.7 * np.sin(2 * np.pi * np.arange(days) / 365) + rng.normal(0, 0.1, days)
    rates = rng.uniform(100, 400, (pages, 1)) * np.exp(sign * log_rate)
    return rates, rng.poisson(rates).astype(float)


def test_new_page_borrows_the_season_of_correlated_pages(monkeypatch):
    rates, views = simulate_two_sections(800 + 120)
    errors = {}
    views[:2, : 800 - 42] = np.nan
    for pooling in False, True:
        monkeypatch.setattr(ModelStep, "use_pool", pooling)
        forecaster = Forecaster("1d")
        forecaster.update(make_table(views[:, :800]).drop_nulls())
        median = forecaster.forecast(120).sort("page", "time")["median"].to_numpy().reshape(40, 120)
        errors[pooling] = np.abs(np.log(median / rates[:, 800:]))[:2].mean(axis=1)
        assert forecaster.explain("/0000", 120).borrowed == pooling
        assert not forecaster.explain("/0002", 120).borrowed
    assert (errors[True] < 0.7 * errors[False]).all()


def test_gap_is_imputed_before_the_yearly_refit(monkeypatch):
    rates, views = simulate_two_sections(731 + 200)
    errors = {}
    views[0, 20:160] = np.nan
    views[0, 385:525] = np.nan
    for pooling in False, True:
        monkeypatch.setattr(ModelStep, "use_pool", pooling)
        forecaster = Forecaster("1d", "essf")
        scored = forecaster.update(make_table(views[:, :731]))
        median = forecaster.forecast(200).filter(page="/0000")["median"].to_numpy()
        errors[pooling] = np.abs(np.log(median / rates[0, 731:])).mean()
        assert scored["views"].null_count() == scored.filter(pl.col("views").is_null())["score"].null_count() == 280
    assert errors[True] < 0.6 * errors[False]


def test_pooling_is_invariant_to_batching_and_restores(tmp_path):
    rows = make_table(simulate_two_sections(770, pages=6)[1])
    batched = Forecaster("1d")
    incremental = Forecaster("1d")
    batched.update(rows)
    for part in rows.iter_slices(6 * 37):
        incremental.update(part)
        incremental.save(tmp_path / "state")
        incremental = Forecaster.load(tmp_path / "state")
    assert incremental.forecast().equals(batched.forecast())
    assert incremental.scorecard().equals(batched.scorecard())
