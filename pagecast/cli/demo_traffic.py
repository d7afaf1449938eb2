"""Simulated hourly traffic for the demo: two years without incidents, then a surge and an outage every nine days."""

from datetime import UTC, datetime

import numpy as np
import polars as pl

from pagecast.models.types import Floats, Ints
from pagecast.stream.core.settings import DAY_S, HOUR_S

HISTORY_START = datetime(2025, 1, 1, tzinfo=UTC)
PLAYBACK_START = datetime(2026, 12, 27, tzinfo=UTC)
PLAYBACK_END = datetime(2027, 1, 4, tzinfo=UTC)  # applies only if the demo is not interactive
FIRST_SURGE = datetime(2026, 12, 28, 14, tzinfo=UTC)
FIRST_OUTAGE = datetime(2026, 12, 30, 10, tzinfo=UTC)
INCIDENT_INTERVAL_S = 9 * DAY_S
OUTAGE_HOURS = 5
SURGE_PAGE = "/blog/launch"
OUTAGE_PAGE = "/checkout"
SEASONAL_PAGE = "/tax-guide"
SEASONAL_PEAK = datetime(2027, 4, 10, tzinfo=UTC)
_BASE_HOURLY_VIEWS = {
    "/": 900,
    "/pricing": 240,
    "/docs": 420,
    OUTAGE_PAGE: 110,
    SURGE_PAGE: 45,
    SEASONAL_PAGE: 60,
    "/docs/install": 150,
    "/docs/api": 95,
    "/about": 30,
    "/careers": 18,
    "/blog/changelog": 25,
}


def simulate_traffic(start_s: int, stop_s: int) -> pl.DataFrame:
    """Return hourly counts of every demo page, from Unix time `start_s`, which is also the seed, until `stop_s`.

    Returns:
        The columns `page`, `time` in Unix seconds, and `views`, in time order.
    """
    generator = np.random.default_rng(start_s)
    times_s = np.arange(start_s, stop_s, HOUR_S)
    days = times_s / DAY_S
    is_weekend = (days + 3) % 7 >= 5  # Day 0 was a Thursday.
    log_factor = 0.7 * np.cos(2 * np.pi * (days - 14 / 24)) - 0.35 * is_weekend
    log_factor += 0.0002 * (days - HISTORY_START.timestamp() / DAY_S)
    days_from_peak = (days - SEASONAL_PEAK.timestamp() / DAY_S + 182.5) % 365 - 182.5
    page_factors = {
        SEASONAL_PAGE: np.exp(1.4 * np.exp(-((days_from_peak / 30) ** 2))),
        SURGE_PAGE: 1 + 30 * np.exp(-_compute_incident_age_hours(times_s, FIRST_SURGE) / 2.5),
        OUTAGE_PAGE: _compute_incident_age_hours(times_s, FIRST_OUTAGE) >= OUTAGE_HOURS,
    }
    tables = []
    for page, base_views in _BASE_HOURLY_VIEWS.items():
        log_noise = generator.normal(0, 0.06, len(times_s))
        mean_views = base_views * np.exp(log_factor + log_noise) * page_factors.get(page, 1)
        tables.append(pl.DataFrame({"page": page, "time": times_s, "views": generator.poisson(mean_views)}))
    return pl.concat(tables).sort("time", maintain_order=True)


def _compute_incident_age_hours(times_s: Ints, first_start: datetime) -> Floats:
    """Return the hours since a recurring incident last started, at each Unix time; infinity before `first_start`."""
    elapsed_s = times_s - first_start.timestamp()
    return np.where(elapsed_s < 0, np.inf, elapsed_s % INCIDENT_INTERVAL_S / HOUR_S)
