"""Simulated view counts, and a pipeline with two years of state."""

from datetime import UTC, date, datetime, timedelta

import numpy as np
import polars as pl

from benchmarks.clickstream import create_page_names
from pagecast.models.components.daily import HISTORY_DAYS, QUANTIZATION_STEP
from pagecast.models.state import SITE_ROW, State
from pagecast.stream.core.batches import CountBatch
from pagecast.stream.core.settings import DAY_S, Settings
from pagecast.stream.modeling.series_table import FIRST_PAGE_ROW, SeriesTable
from pagecast.stream.pipeline.task import Pipeline

# Workers receive times around this one, and reject any that are ahead of the wall clock.
NEW_YEAR_S = int(datetime(2027, 1, 1, tzinfo=UTC).timestamp())
TEMPLATE_COUNT = 64  # distinct traffic patterns; page N has pattern N % TEMPLATE_COUNT
_WARM_UP_DAYS = 780
_BATCH_DAYS = 20
_TEMPLATE_LOG_RATES = np.random.default_rng(0).normal(1, 1.2, TEMPLATE_COUNT)
_TEMPLATE_PHASES = np.linspace(0, 2, TEMPLATE_COUNT)


def simulate_daily_table(page_count: int, day_count: int) -> pl.DataFrame:
    """Return daily counts with weekly and yearly seasonality and noise, ending on 2026-12-31.

    Returns:
        The columns page, time and views, grouped by page and then in time order.
    """
    rng = np.random.default_rng(page_count)
    days = np.arange(day_count)
    log_rates = rng.normal(4, 1.5, (page_count, 1)) + rng.normal(0, 0.2, (page_count, day_count))
    weekly = 0.3 * np.sin(2 * np.pi * days / 7)
    yearly = 0.3 * np.sin(2 * np.pi * days / 365 + rng.uniform(0, 6, (page_count, 1)))
    log_rates += weekly + yearly
    dates = pl.date_range(date(2027, 1, 1) - timedelta(day_count), date(2026, 12, 31), eager=True)
    return pl.DataFrame(
        {
            "page": create_page_names(page_count).gather(np.arange(page_count).repeat(day_count)),
            "time": dates.gather(np.tile(days, page_count)),
            "views": rng.poisson(np.exp(log_rates)).ravel(),
        }
    )


def simulate_views(times_s: np.ndarray, page_count: int) -> np.ndarray:
    """Return Poisson counts with daily and yearly seasonality at the Unix times `times_s`, of shape (times, pages)."""
    days = times_s[:, None] / DAY_S
    daily = 0.6 * np.cos(2 * np.pi * days)
    yearly = 0.3 * np.sin(2 * np.pi * days / 365 + _TEMPLATE_PHASES)
    template_rates = np.exp(_TEMPLATE_LOG_RATES + daily + yearly)
    return np.random.default_rng(times_s[0]).poisson(template_rates[:, np.arange(page_count) % TEMPLATE_COUNT])


def create_warm_pipeline(page_count: int, settings: Settings, stop_s: int) -> Pipeline:
    """Return a live pipeline, with its outputs muted, whose pages all have 26 months of history.

    Only `TEMPLATE_COUNT` pages are simulated. The others are copies of their state.

    Args:
        page_count: The number of pages, at least `TEMPLATE_COUNT`.
        settings: The pipeline's settings.
        stop_s: The Unix time at which the history ends.
    """
    pipeline = Pipeline(settings, live=False)
    pipeline.muted = True
    page_names = create_page_names(page_count)
    _feed_history(pipeline, page_names.head(TEMPLATE_COUNT), stop_s)
    _clone_templates(pipeline.model.series, page_names)
    _shift_site_level(pipeline.model.series.state, np.log(page_count / TEMPLATE_COUNT))
    pipeline.reset_partitions()
    pipeline.live = True
    return pipeline


def _feed_history(pipeline: Pipeline, page_names: pl.Series, stop_s: int) -> None:
    """Run `pipeline` on simulated counts of `page_names` for the `_WARM_UP_DAYS` before the Unix time `stop_s`."""
    step_s = pipeline.settings.step_s
    page_count = len(page_names)
    batch_s = _BATCH_DAYS * DAY_S
    for start_s in range(stop_s - _WARM_UP_DAYS * DAY_S, stop_s, batch_s):
        times_s = np.arange(start_s, start_s + batch_s, step_s)
        counts = pl.DataFrame(
            {
                "page": page_names.gather(np.tile(np.arange(page_count), len(times_s))),
                "bucket": (times_s // step_s).repeat(page_count),
                "views": simulate_views(times_s, page_count).ravel().astype(float),
            }
        )
        pipeline.consume_batch(CountBatch(0, 1, 0, counts=counts, complete_s=start_s + batch_s))
        while pipeline.is_busy:
            pipeline.run_slice()


def _clone_templates(series: SeriesTable, page_names: pl.Series) -> None:
    """Add `page_names` after the first `TEMPLATE_COUNT` to `series`, each with a copy of the state of one of those.

    The copies get random noise, so that a snapshot is not unrealistically compressible.
    """
    rng = np.random.default_rng(0)
    templates = series.state.select_rows(series.find_rows(page_names.head(TEMPLATE_COUNT)))
    new_rows = series.add_pages(page_names.slice(TEMPLATE_COUNT), 0)
    state = series.state
    for rows in np.array_split(new_rows, len(page_names) // 10_000 + 1):
        name_hashes = state.series_summary["name_hash"][rows]
        state.assign_rows(rows, templates.select_rows((rows - FIRST_PAGE_ROW) % TEMPLATE_COUNT))
        state.series_summary["name_hash"][rows] = name_hashes
        state.season[rows] += rng.random((len(rows), state.season.shape[1]), np.float32) / 1000
        state.daily_history["daily_values"][rows] += rng.integers(0, 30, (len(rows), HISTORY_DAYS), np.int16)


def _shift_site_level(state: State, log_factor: float) -> None:
    """Add `log_factor` to every level and stored daily value of the site's total, so it matches the cloned pages."""
    state.holt_winters["level"][SITE_ROW] += log_factor
    state.daily["opening_level"][SITE_ROW] += log_factor
    state.daily["slow_level"][SITE_ROW] += log_factor
    state.kalman["estimate"][SITE_ROW, -1] += log_factor
    state.daily["value_sum"][SITE_ROW] += log_factor * state.daily["bucket_count"][SITE_ROW]
    state.daily_history["daily_values"][SITE_ROW] += int(log_factor / QUANTIZATION_STEP)
