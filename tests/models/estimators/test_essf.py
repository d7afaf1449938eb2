"""ESSF's banded solves against dense ones."""

from itertools import pairwise

import numpy as np
import pytest

from pagecast.models.estimators import essf

DAYS = 365
YEAR_FRACTION = np.arange(DAYS) / DAYS
TEMPLATE = 0.6 * np.sin(2 * np.pi * YEAR_FRACTION) + 0.2 * np.cos(6 * np.pi * YEAR_FRACTION)


def simulate_years(scales, noise_std):
    """Return `TEMPLATE` under linearly interpolated yearly `scales`, plus noise; shape (years, days)."""
    clean = np.array([TEMPLATE * ((1 - YEAR_FRACTION) * a + YEAR_FRACTION * b) for a, b in pairwise(scales)])
    return clean + np.random.default_rng(4).normal(0, noise_std, clean.shape)


def solve_dense_template(weights, right_side):
    """Solve the penalized system for the template with a dense matrix."""
    second_difference = np.roll(np.eye(DAYS), 1, 1) - 2 * np.eye(DAYS) + np.roll(np.eye(DAYS), -1, 1)
    return np.linalg.solve(np.diag(weights) + essf.SMOOTHNESS * second_difference.T @ second_difference, right_side)


def solve_dense_scales(detrended, y):
    """Return the least-squares yearly scales of the template `y`, with the first fixed at 1."""
    design = np.zeros((*detrended.shape, len(detrended) + 1))
    for year in range(len(detrended)):
        design[year, :, year] = (1 - YEAR_FRACTION) * y
        design[year, :, year + 1] = YEAR_FRACTION * y
    design = design.reshape(detrended.size, -1)
    return np.append(1, np.linalg.lstsq(design[:, 1:], detrended.ravel() - design[:, 0])[0])


@pytest.mark.parametrize("true_scales", [[1, 1.2, 0.9], [1, 0.8, 1.1, 1.3, 1.0]])
def test_elastic_fit_matches_dense_solution(true_scales):
    detrended = simulate_years(true_scales, 0.1)
    expected = np.ones(len(true_scales))
    for _ in range(essf.SCALE_ITERATIONS):
        daily_scales = np.outer(expected[:-1], 1 - YEAR_FRACTION) + np.outer(expected[1:], YEAR_FRACTION)
        template = solve_dense_template((daily_scales**2).sum(0), (daily_scales * detrended).sum(0))
        expected = solve_dense_scales(detrended, template)
    y = np.empty(DAYS)
    scales = np.empty(len(true_scales))
    essf.fit_elastic(detrended, y, scales)
    np.testing.assert_allclose(y, template, atol=1e-8)
    np.testing.assert_allclose(scales, expected, atol=1e-8)


def test_fast_fit_matches_dense_solution():
    detrended = simulate_years([1, 1.2, 0.9, 1.0], 0.1)
    expected = np.ones(3)
    for _ in range(essf.SCALE_ITERATIONS):
        raw_template = np.linalg.lstsq(expected[:, None], detrended)[0][0]
        expected = np.linalg.lstsq(raw_template[:, None], detrended.T)[0][0]
    y = np.empty(DAYS)
    scales = np.empty(4)
    essf.fit_fast(detrended, y, scales)
    np.testing.assert_allclose(y, np.mean([np.roll(raw_template, shift) for shift in range(-7, 8)], axis=0), atol=1e-10)
    np.testing.assert_allclose(scales[1:], expected)


@pytest.mark.parametrize("fast", [False, True])
def test_fit_separates_trend_from_season(fast):
    levels = 5 + simulate_years([1, 1, 1], 0.05) + 0.001 * np.arange(2 * DAYS).reshape(2, DAYS)
    next_season = np.empty(DAYS)
    assert essf.fit_season(levels, fast, next_season, np.empty_like(levels)) == pytest.approx(0.001, rel=0.1)
    assert np.abs(next_season - TEMPLATE).max() < 0.1
