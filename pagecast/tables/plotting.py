"""Matplotlib figures of forecasts and of backtest scores. Importing this module requires the `plot` extra."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from pagecast.models.state import SITE_ROW
from pagecast.models.types import Ints
from pagecast.stream.core.errors import ConfigurationError
from pagecast.stream.core.settings import DEFAULT_LEVEL, format_duration
from pagecast.stream.core.text import truncate_text
from pagecast.stream.modeling.query import ModelQuery
from pagecast.stream.modeling.scorecard import Scorecard
from pagecast.tables.frames import get_recent_views, require_row

try:
    from matplotlib.axes import Axes
    from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter
except ImportError:
    raise ConfigurationError("Plots need matplotlib. Install it, or install pagecast with its [plot] extra.") from None

DEFAULT_PAGE_COUNT = 5
HISTORY_TO_HORIZON_RATIO = 6
PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_DPI = 110


def validate_plot_path(path: Path) -> None:
    """Raise `ConfigurationError` unless `path` has one of `PLOT_SUFFIXES`.

    For a valid path, this also suppresses missing-glyph warnings in the whole process.
    """
    if path.suffix.lower() not in PLOT_SUFFIXES:
        raise ConfigurationError(f"--plot takes a file that ends in {', '.join(PLOT_SUFFIXES)}, and {path} does not.")
    warnings.filterwarnings("ignore", "Glyph .* missing")  # A page's name may be in any script.


def plot_forecasts(
    query: ModelQuery, counts: pl.DataFrame, onsets: pl.DataFrame, horizon: int, pages: Sequence[str] | None = None
) -> Figure:
    """Return a figure with a panel for each page: its recent views, its impulses and its forecast.

    Args:
        query: The models to forecast from.
        counts: Past traffic, as `page, bucket, views`.
        onsets: The `page` and `bucket` of each point to mark as an impulse.
        horizon: The number of buckets to forecast.
        pages: The pages to draw. By default, the site and its busiest pages.

    Raises:
        InputError: One of `pages` has no model.
    """
    rows = _select_default_rows(query) if pages is None else np.array([require_row(query, page) for page in pages])
    figure = Figure(figsize=(11, 1.6 + 1.9 * len(rows)), dpi=_DPI, layout="constrained")
    panels = figure.subplots(len(rows), sharex=True, squeeze=False)[:, 0]
    for panel, row in zip(panels, rows, strict=True):
        _draw_series(panel, query, row, counts, onsets, horizon)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper right", ncols=4, frameon=False)
    locator = AutoDateLocator()  # type: ignore[no-untyped-call]
    panels[-1].xaxis.set_major_locator(locator)
    panels[-1].xaxis.set_major_formatter(ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]
    panels[-1].set_xlabel(f"views per {format_duration(query.buckets.step_s)}, {query.buckets.zone.key}", color="0.4")
    return figure


def plot_scores(scorecard: Scorecard, step: str, path: Path) -> None:
    """Plot each method's sMAPE, adjusted relative error and coverage by horizon, and save the figure to `path`.

    Args:
        scorecard: A backtest's scorecard, whose last band covers all horizons.
        step: The bucket length, such as `1h`, for the axis label.

    Raises:
        OSError: `path` cannot be written.
    """
    bands = scorecard[:-1] or scorecard
    figure = Figure(figsize=(12, 4), layout="constrained")
    smape_panel, relative_error_panel, coverage_panel = figure.subplots(1, 3)
    labels = [f"{first} to {last}" if last > first else str(last) for first, last, _ in bands]
    metrics_by_band = [metrics_by_method for _, _, metrics_by_method in bands]
    for method in metrics_by_band[0]:
        scores = [metrics_by_method[method] for metrics_by_method in metrics_by_band]
        is_baseline = scores[0].coverage is None
        line_style: dict[str, Any] = {
            "marker": "o",
            "linestyle": ":" if is_baseline else "-",
            "linewidth": 2.5 if method == "auto" else 1.2,
        }
        smape_panel.plot(labels, [score.smape for score in scores], label=method, **line_style)
        relative_error_panel.plot(labels, [score.adjusted_re for score in scores], **line_style)
        if not is_baseline:
            coverage_panel.plot(labels, [score.coverage or 0 for score in scores], **line_style)
    coverage_panel.axhline(DEFAULT_LEVEL, color="0.5", linewidth=0.8)
    coverage_panel.set_ylim(40, 100)
    for panel, title in (
        (smape_panel, "sMAPE, %"),
        (relative_error_panel, "Adjusted Re, %"),
        (coverage_panel, f"Share in the {DEFAULT_LEVEL}% interval"),
    ):
        panel.set_title(title, loc="left", fontsize=10)
        panel.set_xlabel(f"{step} buckets ahead")
        panel.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=7, frameon=False)
    figure.savefig(path, dpi=_DPI)


def _select_default_rows(query: ModelQuery) -> Ints:
    """Return the rows of the site and its busiest pages. With a single page, the site is left out."""
    page_rows = query.find_busiest_pages(DEFAULT_PAGE_COUNT)
    return page_rows if len(page_rows) == 1 else np.append(SITE_ROW, page_rows)


def _draw_series(
    panel: Axes, query: ModelQuery, row: int, counts: pl.DataFrame, onsets: pl.DataFrame, horizon: int
) -> None:
    """Draw the recent views, impulses and forecast of the series in `row` on `panel`. See `plot_forecasts`."""
    rows = np.array([row])
    page = query.get_names(rows)[0]
    forecast = query.forecast_views(rows, horizon, DEFAULT_LEVEL)
    first_bucket = max(query.get_first_bucket(row), query.next_bucket - HISTORY_TO_HORIZON_RATIO * horizon)
    past_views = get_recent_views(counts, page, first_bucket, query.next_bucket)
    starts_s = query.buckets.get_start_times(np.arange(first_bucket, query.next_bucket + horizon))
    local_times = query.buckets.to_local_times(starts_s).astype("datetime64[s]")
    past_times, future_times = np.split(local_times, [len(past_views)])
    is_visible = pl.col("bucket").is_between(first_bucket, query.next_bucket - 1)
    onset_indices = onsets.filter(is_visible, page=page)["bucket"].to_numpy() - first_bucket

    panel.plot(past_times, past_views, color="0.3", linewidth=0.8, label="views")
    panel.plot(
        past_times[onset_indices],
        past_views[onset_indices],
        "o",
        color="tab:red",
        markersize=4,
        label="impulse",
        clip_on=not len(onset_indices),
    )
    line_format = ".-" if horizon == 1 else "-"
    panel.plot(future_times, forecast.median[0], line_format, color="tab:blue", linewidth=1.2, label="forecast")
    panel.fill_between(
        future_times,
        forecast.lower[0],
        forecast.upper[0],
        color="tab:blue",
        alpha=0.2,
        linewidth=0,
        label=f"{DEFAULT_LEVEL}% interval",
    )
    panel.yaxis.set_major_formatter(EngFormatter(sep=""))
    panel.grid(axis="y", color="0.92")
    panel.set_title(truncate_text(page, 100), loc="left", fontsize=10, parse_math=False)
    panel.set_ylim(bottom=0)
    panel.spines[["top", "right"]].set_visible(False)
