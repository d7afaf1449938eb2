"""Output for a terminal: progress bars and summary tables. rich is imported only when one is shown."""

import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from pagecast.cli.charts import TimeGrid, format_views, print_site_chart, render_sparkline
from pagecast.models.state import SITE_ROW
from pagecast.offline.replay import Replay
from pagecast.stream.core.outputs import SITE_NAME
from pagecast.stream.core.settings import DEFAULT_LEVEL
from pagecast.stream.core.text import truncate_text
from pagecast.stream.sources.finite import ProgressCallback, ignore_progress
from pagecast.tables.frames import get_recent_views

if TYPE_CHECKING:
    from rich.console import Console

MAX_PAGES_SHOWN = 20
MIN_WIDTH_FOR_SPARKLINES = 100  # terminal columns
PROGRESS_DELAY_S = 0.5
_DATE_FORMAT = "%Y-%m-%d"
_TIME_FORMAT = "%Y-%m-%d %H:%M"
_SPARKLINE_COLUMNS = ("times_s", "values")
_METRIC_HEADINGS = {"smape": "sMAPE", "re": "Re", "adjusted_re": "adj. Re", "coverage": "in band"}

_visible_progress_bar = ExitStack()


@contextmanager
def show_progress() -> Iterator[ProgressCallback]:
    """Yield a callback that draws a progress bar on standard error, if that is a terminal, after `PROGRESS_DELAY_S`."""
    if not sys.stderr.isatty():
        yield ignore_progress
        return
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True, markup=False, highlight=False)
    bar = Progress(console=console, transient=True, redirect_stdout=False)
    start_s = time.monotonic()
    task_id = bar.add_task("")

    def update_bar(description: str, completed: int, total: int) -> None:
        """Show `completed` out of `total`, which is 0 if unknown. A new `description` restarts the bar."""
        if not bar.live.is_started and time.monotonic() - start_s > PROGRESS_DELAY_S:
            _visible_progress_bar.enter_context(bar)
        if description != bar.tasks[0].description:
            bar.reset(task_id, description=description)
        bar.update(task_id, completed=completed, total=total or None)

    with _visible_progress_bar:
        yield update_bar


def hide_progress() -> None:
    """Remove the progress bar, if one is visible, so that results can be printed."""
    _visible_progress_bar.close()


def print_summary(tables: Iterable[pl.DataFrame], replay: Replay | None) -> None:
    """Print a chart of the site, then one line for each of the `MAX_PAGES_SHOWN` busiest pages.

    This removes any progress bar. Charts and sparklines are omitted for totals, and unless the encoding is Unicode.

    Args:
        tables: Counts, forecasts or totals, in chunks of whole pages.
        replay: The models and past counts behind a forecast; None for counts.
    """
    from rich.console import Console

    top_summaries = []
    partial_site_counts = []
    page_count = 0
    for table in tables:
        summaries = _summarize_pages(table)
        page_count += len(summaries)
        top_summaries.append(summaries.top_k(MAX_PAGES_SHOWN, by=summaries.columns[1]))
        if "views" in table:
            partial_site_counts.append(table.group_by("time").agg(pl.sum("views")))
    summaries = pl.concat(top_summaries).sort(pl.nth(1), "page", descending=[True, False]).head(MAX_PAGES_SHOWN)
    hide_progress()
    console = Console(markup=False, emoji=False, highlight=False)
    has_chart = console.encoding.startswith("utf") and "values" in summaries
    grid = None
    if has_chart and replay:
        _print_forecast_chart(console, replay)
    elif has_chart:
        grid = _print_count_chart(console, pl.concat(partial_site_counts))
        has_chart = grid is not None
    _print_page_table(console, summaries, has_chart and console.width >= MIN_WIDTH_FOR_SPARKLINES, grid)
    omitted_note = f"{page_count - MAX_PAGES_SHOWN:,} more pages. " if page_count > MAX_PAGES_SHOWN else ""
    console.print(f"{omitted_note}Pipe this to a file for all of it, as CSV.", style="dim")


def print_score_table(rows: list[dict[str, Any]]) -> None:
    """Print the result of `to_score_rows`, with a section per range of horizons and its lowest sMAPE in bold."""
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    columns = (Column(heading, justify="right") for heading in (*_METRIC_HEADINGS.values(), "values"))
    table = Table("ahead", Column("method", no_wrap=True), *columns, box=box.HORIZONTALS, padding=(0, 1, 0, 0))
    for horizon, group in groupby(rows, lambda row: row["horizon"]):
        section = list(group)
        min_smape = min(row["smape"] for row in section)
        for row in section:
            table.add_row(
                horizon if row is section[0] else "",
                row["method"],
                *("" if row[metric] is None else f"{row[metric]:.1f}%" for metric in _METRIC_HEADINGS),
                f"{row['values']:,}",
                style="bold" if row["smape"] == min_smape else None,
                end_section=row is section[-1],
            )
    table.caption = f"ahead: buckets. Lower errors are better. The band should hold {DEFAULT_LEVEL}%."
    Console(highlight=False).print(table)


def _summarize_pages(table: pl.DataFrame) -> pl.DataFrame:
    """Reduce a table of counts, forecasts or totals to one row per page.

    Returns:
        `page`, the number by which pages are ranked, and the other columns to print. Counts and forecasts also have
        the list column `values` for a sparkline, and counts have its `times_s`.
    """
    if "time" not in table:
        return table.select("page", pl.col(pl.Float64), pl.selectors.datetime().dt.to_string(_TIME_FORMAT))
    times = pl.col("time")
    distinct_times = table["time"].unique()
    is_daily = len(distinct_times) == distinct_times.dt.date().n_unique() > 1
    time_format = _DATE_FORMAT if is_daily else _TIME_FORMAT
    pages = table.group_by("page", maintain_order=True)
    if "views" in table:
        return pages.agg(
            pl.sum(*(name for name in ("views", "filled") if name in table)),
            first=times.min().dt.to_string(time_format),
            last=times.max().dt.to_string(time_format),
            times_s=times.dt.epoch("s"),
            values=pl.col("views").cast(pl.Float64).fill_null(0),
        )
    peak_index = pl.col("median").arg_max()
    return pages.agg(
        pl.sum("mean").alias(f"next {len(distinct_times)} buckets"),
        times.get(peak_index).dt.to_string(time_format).alias("peak at"),
        *(pl.col(name).get(peak_index) for name in ("median", "lower", "upper")),
        values="mean",
    )


def _print_page_table(console: Console, summaries: pl.DataFrame, has_sparklines: bool, grid: TimeGrid | None) -> None:
    """Print a result of `_summarize_pages` as a table. Any sparklines are aligned on `grid`, if there is one."""
    from rich.table import Column, Table

    headings = [name for name in summaries.columns[1:] if name not in _SPARKLINE_COLUMNS]
    table = Table(Column("page", overflow="fold"), box=None, header_style="bold", pad_edge=False)
    for heading in headings:
        table.add_column(heading, justify="right", no_wrap=True)
    if has_sparklines:
        table.add_column("", justify="right", no_wrap=True, style="blue")
    for row in summaries.iter_rows(named=True):
        cells = [row[name] if isinstance(row[name], str) else format_views(row[name] or 0) for name in headings]
        if has_sparklines:
            views = np.array(row["values"], float)
            if grid:
                views = grid.resample_views(np.array(row["times_s"]), views)
            cells.append(render_sparkline(views))
        table.add_row(truncate_text(row["page"], 300), *cells)
    console.print(table)


def _print_count_chart(console: Console, counts: pl.DataFrame) -> TimeGrid | None:
    """Chart the sum of `views` at each `time` of `counts`.

    Returns:
        The chart's time axis; or None, with nothing printed, if there are fewer than two distinct times.
    """
    site_counts = counts.group_by("time").agg(pl.sum("views")).sort("time")
    if len(site_counts) < 2:
        return None
    times_s = site_counts["time"].dt.epoch("s").to_numpy()
    grid = TimeGrid(times_s[0], times_s[-1], np.diff(times_s).min())
    labels = [site_counts["time"][index].strftime(_TIME_FORMAT).removesuffix(" 00:00") for index in (0, -1)]
    print_site_chart(console, grid.resample_views(times_s, site_counts["views"].cast(pl.Float64).to_numpy()), 0, labels)
    return grid


def _print_forecast_chart(console: Console, replay: Replay) -> None:
    """Chart up to two horizons of the site's past views, followed by its median forecast."""
    query = replay.query
    horizon = replay.settings.effective_horizon
    first_bucket = max(int(query.get_first_bucket(SITE_ROW)), query.next_bucket - 2 * horizon)
    last_bucket = query.next_bucket + horizon - 1
    past_views = get_recent_views(replay.counts, SITE_NAME, first_bucket, query.next_bucket)
    timestamps = (query.buckets.format_bucket(bucket) for bucket in (first_bucket, last_bucket))
    labels = [timestamp[:16].replace("T", " ").removesuffix(" 00:00") for timestamp in timestamps]
    print_site_chart(console, np.append(past_views, query.forecast_site(horizon)), horizon, labels)
