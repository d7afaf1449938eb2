"""The `demo` command: simulated traffic through the ordinary pipeline, one hour at a time."""

import sys
import time
from contextlib import suppress
from datetime import UTC, datetime
from itertools import count

import numpy as np
import polars as pl
from rich.console import Console

from pagecast.api.serving import ServerConfig, start_server
from pagecast.cli.charts import BAR_CHARACTERS
from pagecast.cli.demo_traffic import (
    HISTORY_START,
    PLAYBACK_END,
    PLAYBACK_START,
    SEASONAL_PAGE,
    SEASONAL_PEAK,
    simulate_traffic,
)
from pagecast.models.state import SITE_ROW
from pagecast.stream.core.batches import CountBatch
from pagecast.stream.core.outputs import SITE_NAME, Alert
from pagecast.stream.core.record_stats import RecordStats
from pagecast.stream.core.secret import Secret
from pagecast.stream.core.settings import DAY_S, HOUR_S, Settings
from pagecast.stream.pipeline.handle import EngineHandle
from pagecast.stream.pipeline.task import Pipeline

# The delay before each simulated hour, in seconds of wall time, when the demo is interactive and when it is piped.
INTERACTIVE_HOUR_DELAY_S = 0.6
PIPED_HOUR_DELAY_S = 0.02
FULL_BAR_VIEWS = 7000  # site views per hour at the top of the sparkline
HOURS_PER_DAY = DAY_S // HOUR_S


def run_demo(serve: str | None, token: Secret | None) -> None:
    """Serve the web page, learn two years of simulated traffic, then play back and print one day at a time.

    It runs until Ctrl-C if there is a terminal or a `serve` address, and otherwise until `PLAYBACK_END`.

    Args:
        serve: Value of `--serve`, or None for any free port on loopback.
        token: Value of `--token`.

    Raises:
        ConfigurationError: `serve` is malformed, cannot be bound, or is not loopback and there is no `token`.
    """
    console = Console(markup=False, highlight=False, soft_wrap=True)
    is_interactive = bool(serve) or sys.stdout.isatty()
    start_s = int(PLAYBACK_START.timestamp())
    day_starts_s = count(start_s, DAY_S) if is_interactive else range(start_s, int(PLAYBACK_END.timestamp()), DAY_S)
    console.print("pagecast demo. All of this traffic is simulated.", style="bold")
    with start_server(ServerConfig.parse(serve or 0, token)) as handle, suppress(KeyboardInterrupt):
        player = _TrafficPlayer(console, handle)
        history = simulate_traffic(int(HISTORY_START.timestamp()), start_s)
        page_count = history["page"].n_unique()
        console.print(f"Learning from {len(history):,} hourly counts of {page_count} pages, since {HISTORY_START:%Y}.")
        player.process_counts(history, start_s)
        exit_hint = ". Ctrl-C ends it." if is_interactive else ""
        console.print(f"Watch it at {handle.address}{exit_hint}", style="bold")
        console.print(f"\n{'day':12}{'the site, hour by hour':26}{'forecast':>9}{'views':>9}", style="bold")
        for day_start_s in day_starts_s:
            player.play_day(day_start_s, INTERACTIVE_HOUR_DELAY_S if is_interactive else PIPED_HOUR_DELAY_S)
        console.print(f"\nThe forecast of {SITE_NAME} for the next day: {player.forecast_next_day():,.0f} views.")
    console.print("\nOn your own traffic: pagecast forecast export.csv")


class _TrafficPlayer:
    """Passes simulated counts to a pipeline that the web server reads, and prints the results."""

    def __init__(self, console: Console, handle: EngineHandle) -> None:
        """Create an hourly pipeline with chart history, and expose it to the web server through `handle`."""
        self._console = console
        self._handle = handle
        self._record_count = 0
        self._pipeline = Pipeline(Settings(HOUR_S), live=False)
        self._pipeline.enable_history()
        handle.pipeline = self._pipeline
        handle.source = "simulated"

    def process_counts(self, records: pl.DataFrame, complete_s: int) -> tuple[list[Alert], bool]:
        """Pass a result of `simulate_traffic` through the pipeline, closing the buckets before Unix time `complete_s`.

        This also updates the record count in the web server's status.

        Returns:
            The alerts that were raised, and whether the yearly season was refitted.
        """
        pipeline = self._pipeline
        buckets = pl.Series(pipeline.query.buckets.get_buckets(records["time"].to_numpy()))
        counts = records.select("page", bucket=buckets, views=pl.col("views").cast(pl.Float64))
        batch = CountBatch(0, 1, 1000 * complete_s, counts=counts, complete_s=complete_s)
        alerts: list[Alert] = []
        has_refitted = False
        for outputs in pipeline.process_batch(batch):
            alerts += outputs.alerts
            has_refitted |= pipeline.model.is_refitting
        self._record_count += len(records)
        self._handle.health = RecordStats(self._record_count, {}, {}).to_status()
        return alerts, has_refitted

    def play_day(self, start_s: int, hour_delay_s: float) -> None:
        """Simulate and process one day, then print its sparkline, forecast, views, alerts and any refit.

        Args:
            start_s: Unix time at which the day starts.
            hour_delay_s: Seconds to sleep before each simulated hour.
        """
        day = datetime.fromtimestamp(start_s, UTC)
        records = simulate_traffic(start_s, start_s + DAY_S)
        forecast_views = self.forecast_next_day()
        previous_peak_views = self._forecast_seasonal_peak(day.year + 1)
        alerts: list[Alert] = []
        has_refitted = False
        for (hour_start_s,), hour_records in records.group_by("time", maintain_order=True):
            time.sleep(hour_delay_s)
            hour_alerts, hour_has_refitted = self.process_counts(hour_records, hour_start_s + HOUR_S)
            alerts += hour_alerts
            has_refitted |= hour_has_refitted
        self._print_day(day, records, forecast_views, alerts)
        if has_refitted:
            self._console.print(
                f"  {'refit':9} Year boundary: the yearly season (ESSF) is refitted. The forecast for "
                f"{SEASONAL_PAGE} on {SEASONAL_PEAK:%d %B} goes from {previous_peak_views:,.0f} views "
                f"to {self._forecast_seasonal_peak(day.year + 1):,.0f}.",
                style="cyan",
            )

    def forecast_next_day(self) -> float:
        """Return the mean forecast of the site's total views over the next 24 hours."""
        return float(self._pipeline.query.forecast_views(np.array([SITE_ROW]), HOURS_PER_DAY).mean.sum())

    def _forecast_seasonal_peak(self, year: int) -> float:
        """Return the mean forecast of the views of `SEASONAL_PAGE` on its peak day in `year`."""
        query = self._pipeline.query
        first_bucket = query.buckets.get_bucket(int(SEASONAL_PEAK.replace(year=year).timestamp()))
        steps_ahead = first_bucket - query.next_bucket + np.arange(HOURS_PER_DAY)
        return float(query.forecast_total(query.find_rows(pl.Series([SEASONAL_PAGE])), steps_ahead).mean.sum())

    def _print_day(self, day: datetime, records: pl.DataFrame, forecast_views: float, alerts: list[Alert]) -> None:
        """Print a line with the hourly sparkline, forecast and total of the day's `records`, then one per alert."""
        console = self._console
        hourly_views = records.group_by("time", maintain_order=True).agg(pl.sum("views"))["views"]
        sparkline = ""
        if console.encoding.startswith("utf"):
            heights = (min(int(np.ceil(8 * views / FULL_BAR_VIEWS)), 8) for views in hourly_views)
            sparkline = "".join(BAR_CHARACTERS[height] for height in heights)
        console.print(f"{day:%a %d %b}  {sparkline:26}{forecast_views:9,.0f}{hourly_views.sum():9,}")
        for alert in alerts:
            label = "outage" if alert.views == 0 and alert.status == "firing" else alert.status
            console.print(f"  {label:9} {alert.summary}", style="green" if alert.status == "resolved" else "red")
