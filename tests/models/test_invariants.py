"""Invariants of every model, at a daily step and at a finer one."""

import os
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

from pagecast import Forecaster
from pagecast.models import MODEL_NAMES
from tests.traffic import DAY, HOUR, make_frame, simulate_pages

STEPS = {"1d": (DAY, 1100), "1h": (HOUR, 40 * 24)}  # The daily run passes two yearly refits, and both pass EM's.
every_model = pytest.mark.parametrize("model", MODEL_NAMES)
every_step = pytest.mark.parametrize("step", STEPS)


def create_traffic(step):
    """Return three pages at `step`, with nulls, a late start and a site-wide gap."""
    step_s, buckets = STEPS[step]
    pages = {page: list(views) for page, views in simulate_pages(3, buckets, DAY // step_s).items()}
    pages["/page/0"][100:120] = [None] * 20
    pages["/page/1"][:300] = [np.nan] * 300
    for views in pages.values():
        views[500:510] = [np.nan] * 10
    return make_frame(pages, step_s)


def train_forecaster(step, model):
    """Return a forecaster updated with `create_traffic`, and the scored frame."""
    forecaster = Forecaster(step, model)
    return forecaster, forecaster.update(create_traffic(step))


@every_model
@every_step
def test_batch_update_equals_incremental_updates(step, model):
    batched, scored = train_forecaster(step, model)
    stepwise = Forecaster(step, model)
    assert_frame_equal(
        pl.concat(map(stepwise.update, create_traffic(step).partition_by("time"))), scored, check_exact=True
    )
    assert_frame_equal(stepwise.forecast(), batched.forecast(), check_exact=True)


@every_model
@every_step
def test_restore_and_forecast_leave_the_state_unchanged(step, model, tmp_path):
    uninterrupted = train_forecaster(step, model)[0]
    forecaster = Forecaster(step, model)
    for part in create_traffic(step).with_columns(part=pl.col("time").rank("dense") // 73).partition_by("part"):
        forecaster.update(part)
        forecaster.forecast(400)
        forecaster.save(tmp_path / "state")
        forecaster = Forecaster.load(tmp_path / "state")
    assert_frame_equal(forecaster.forecast(), uninterrupted.forecast(), check_exact=True)


@every_model
@every_step
def test_state_size_is_constant(step, model, tmp_path):
    forecaster = Forecaster(step, model)
    sizes = []
    for part in create_traffic(step).with_columns(part=pl.col("time").rank("dense") > 320).partition_by("part"):
        forecaster.update(part)
        forecaster.save(tmp_path / "state")
        sizes.append((tmp_path / "state").stat().st_size)
    assert sizes[0] == sizes[1]


@every_model
@every_step
@given(views=st.lists(st.none() | st.integers(0, 5) | st.integers(0, 10**15), min_size=1, max_size=90))
def test_bounds_are_ordered_and_finite(step, model, views):
    forecaster = Forecaster(step, model)
    scored = forecaster.update(make_frame({"/": views}, STEPS[step][0])).drop_nulls("expected")
    forecast = forecaster.forecast(400)
    for table, center_column in (scored, "expected"), (forecast, "median"):
        bounds = table.select("lower", center_column, "upper").to_numpy()
        assert np.isfinite(bounds).all()
        assert (np.diff(bounds, prepend=0) >= 0).all()
    assert forecast["mean"].is_finite().all()


@every_model
@every_step
def test_interval_coverage_is_near_nominal(step, model):
    steady_state = train_forecaster(step, model)[1].drop_nulls().tail(1000)
    assert 0.72 < steady_state.select(pl.col("views").is_between("lower", "upper")).to_series().mean() < 0.9


def forecast_every_model():
    """Return the upper bounds of a forecast by each model, as one array."""
    cases = ("1d", "auto"), ("1h", "auto"), ("1d", "essf"), ("1h", "kalman"), ("1h", "holt-winters")
    return np.array([train_forecaster(step, model)[0].forecast(60)["upper"] for step, model in cases])


def test_uncompiled_forecasts_match_compiled_forecasts(tmp_path):
    """Compiled code does not check its indexes, and Python does."""
    program = f"import numpy, {__name__} as module; numpy.save('{tmp_path}/plain', module.forecast_every_model())"
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"NUMBA_DISABLE_JIT": "1"}, check=True)
    np.testing.assert_allclose(np.load(tmp_path / "plain.npy"), forecast_every_model(), rtol=0.005)
