"""Holt-Winters and the paper's impulse repair, each against an oracle that shares no code with it."""

import numpy as np
import pytest
from statsmodels.tsa.holtwinters import ExponentialSmoothing

from pagecast.models.components import repair
from pagecast.models.config import DAY_S, ModelConfig
from pagecast.models.estimators import holt_winters
from pagecast.models.state import State
from pagecast.models.update.series import update_holt_winters

CONFIG = ModelConfig.from_step(DAY_S, "holt-winters")
SEASON = np.array([0.2, 0.1, 0.0, 0.1, 0.0, -0.2, -0.2])
FIRST_MONDAY = 4


def create_bucket_times(days):
    """Return `BUCKET_TIME` records for that many days, from a Monday."""
    buckets = FIRST_MONDAY + np.arange(days)
    return CONFIG.create_bucket_times(buckets, buckets * DAY_S, (buckets + 1) * DAY_S, np.ones(days))


def create_steady_state():
    """Return the state of one series with enough observations for constant gains."""
    state = State.create_empty(1, CONFIG)
    state.holt_winters["level"] = 5
    state.holt_winters["observation_count"] = 7000
    state.season[0] = SEASON
    return state


def simulate_values(days, seed):
    """Return daily log values: a level of 5, `SEASON` and Gaussian noise."""
    return 5 + np.resize(SEASON, days) + np.random.default_rng(seed).normal(0, 0.1, days)


def test_predictions_match_statsmodels():
    values = simulate_values(120, seed=1)
    state = create_steady_state()
    predicted = []
    for bucket_time, value in zip(create_bucket_times(120), values, strict=True):
        predicted.append(holt_winters.predict_value(state.holt_winters[0], state.season[0], bucket_time, CONFIG))
        holt_winters.update_state(state.holt_winters[0], state.season[0], bucket_time, CONFIG, value)
    initial_state = {"initialization_method": "known", "initial_level": 5, "initial_seasonal": SEASON}
    oracle = ExponentialSmoothing(values, seasonal="add", seasonal_periods=7, **initial_state).fit(
        smoothing_level=holt_winters.LEVEL_GAIN,
        smoothing_seasonal=holt_winters.WEEKDAY_GAIN * (1 - holt_winters.LEVEL_GAIN),
        optimized=False,
    )
    np.testing.assert_allclose(predicted, oracle.fittedvalues, atol=1e-6)


@pytest.mark.parametrize("seed", range(4))
def test_impulse_rule_matches_the_paper(seed):
    errors = np.random.default_rng(seed).standard_t(3, 600)
    signs = np.zeros(len(errors))
    expected = []
    for t in range(50, len(errors)):
        deviation = np.sqrt(np.sort(errors[t - 50 : t] ** 2)[:45].mean())
        signs[t] = np.sign(errors[t]) * (abs(errors[t]) > 2.5 * deviation)
        expected += [t] if signs[t] and -signs[t] in signs[t - 9 : t] else []
    repair_state = np.zeros(1, repair.STATE)[0]
    assert len(expected) > 5
    assert [t for t, error in enumerate(errors) if repair.record_update(repair_state, error, 0, 0.0, 0.0)] == expected


def test_repair_matches_the_formulas_of_the_paper():
    values = simulate_values(80, seed=2)
    values[70] += 1
    values[71] -= 0.4
    state = create_steady_state()
    levels = []
    seasons = []
    for bucket_time, value in zip(create_bucket_times(72), values[:72], strict=True):
        update_holt_winters(state, 0, bucket_time, CONFIG, value)
        levels.append(state.holt_winters["level"][0])
        seasons.append(state.season[0].copy())
    np.testing.assert_allclose(seasons[71], seasons[61], atol=1e-6)
    assert levels[71] == pytest.approx((levels[61] + values[71] - seasons[61][71 % 7]) / 2, abs=1e-5)
