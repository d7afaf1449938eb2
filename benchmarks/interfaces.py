"""CPU time and memory of each command and Python call, by input shape, page count and history length.

python -m benchmarks.interfaces
"""

import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

import pagecast
from benchmarks import clickstream, simulation
from benchmarks.arguments import create_parser
from benchmarks.simulation import simulate_daily_table
from benchmarks.timing import PAGECAST_COMMAND, measure_command
from pagecast.models import MODEL_NAMES
from pagecast.stream.core.settings import DAY_S
from pagecast.stream.formats.user_settings import parse_settings


class Workload(NamedTuple):
    """An input table, and the `pagecast` subcommands, with their flags, to run on it."""

    create_table: Callable[[], pl.DataFrame]
    commands: list[str]


def simulate_zipf_events() -> pl.DataFrame:
    """Return a million raw events over two days on 20,000 pages, most of whose 5-minute buckets are empty."""
    rng = np.random.default_rng(0)
    times_s = np.sort(rng.integers(0, 2 * DAY_S, 1_000_000)) + clickstream.START_TIME_S
    return pl.DataFrame({"page": clickstream.sample_zipf_pages(rng, 20_000, len(times_s)), "time": times_s})


def simulate_hourly_table() -> pl.DataFrame:
    """Return ten years of hourly counts of one page, as page, time and views."""
    times_s = np.arange(simulation.NEW_YEAR_S - 3650 * DAY_S, simulation.NEW_YEAR_S, 3600)
    return pl.DataFrame({"page": "/", "time": times_s, "views": simulation.simulate_views(times_s, 1).ravel()})


ALL_COMMANDS = ["count", "forecast", "run", "backtest", "fill"]
PAGE_COUNTS = (10_000, 100_000, 1_000_000)
WORKLOADS = {
    "1 page x 10 years": Workload(partial(simulate_daily_table, 1, 3650), ALL_COMMANDS),
    "1 page x 10 years, hourly": Workload(simulate_hourly_table, ALL_COMMANDS),
    "1,000 pages x 1 year": Workload(
        partial(simulate_daily_table, 1000, 365),
        ALL_COMMANDS + [f"forecast --model {model_name}" for model_name in MODEL_NAMES[1:]],
    ),
    "1,000 pages x 10 years": Workload(partial(simulate_daily_table, 1000, 3650), ["forecast", "run"]),
    "the same, shuffled": Workload(
        lambda: simulate_daily_table(1000, 3650).sample(fraction=1, shuffle=True), ["forecast"]
    ),
    "Zipf events, 5m": Workload(simulate_zipf_events, ["count", "forecast --horizon 12", "run --horizon 12"]),
    **{
        f"{page_count:,} pages x 1 day": Workload(
            partial(simulate_daily_table, page_count, 1), ["forecast --horizon 1 --max-pages 1000000"]
        )
        for page_count in PAGE_COUNTS
    },
}


def report_commands(working_directory: Path) -> None:
    """Print the CPU time and peak memory of each command of `WORKLOADS`, on a CSV file in `working_directory`."""
    for label, workload in WORKLOADS.items():
        table = workload.create_table()
        table.write_csv(working_directory / "views.csv")
        for command in workload.commands:
            arguments = [*command.split(), "views.csv"]
            usage = measure_command(*PAGECAST_COMMAND, *arguments, working_directory=working_directory)
            print(
                f"{label:26}{len(table):10,} rows  {command:42}{usage.cpu_s:6.1f} CPU-s{usage.peak_mb:6,.0f} MB",
                flush=True,
            )


@contextmanager
def report_time_per_call(label: str, call_count: int = 1) -> Iterator[None]:
    """Print `label` with the CPU time of the `with` block divided by `call_count`, in milliseconds."""
    start_s = time.process_time()
    yield
    print(f"{label:60}{1000 * (time.process_time() - start_s) / call_count:9.2f} ms", flush=True)


def report_frame_libraries() -> None:
    """Print the CPU time of `pagecast.forecast` on the same table as a polars, pandas and pyarrow frame."""
    table = simulate_daily_table(1000, 365)
    pagecast.forecast(table)  # Loads the kernels outside the timed region.
    for library, frame in ("polars", table), ("pandas", table.to_pandas()), ("pyarrow", table.to_arrow()):
        with report_time_per_call(f"pagecast.forecast, 1,000 pages x 1 year, {library}"):
            pagecast.forecast(frame)


def report_call_overhead() -> None:
    """Print the CPU time of `Forecaster.update` with one row, and of `Forecaster.forecast` with one page."""
    polars_rows = list(simulate_daily_table(1, 400).iter_slices(1))
    pandas_rows = [row.to_pandas() for row in polars_rows]
    for library, rows in ("polars", polars_rows), ("pandas", pandas_rows):
        forecaster = pagecast.Forecaster()
        with report_time_per_call(f"update, one row per call, {library}", len(rows)):
            for row in rows:
                forecaster.update(row)
    call_count = 100
    with report_time_per_call("forecast of that page", call_count):
        for _ in range(call_count):
            forecaster.forecast()


def report_update_time(page_count: int) -> None:
    """Print the CPU time of `Forecaster.update` at `page_count` pages: for a whole day, and for one unclosed row."""
    first_day = simulate_daily_table(page_count, 1)
    days = [first_day.with_columns(pl.col("time") + timedelta(offset)) for offset in range(8)]
    forecaster = pagecast.Forecaster()
    for day in days[:2]:
        forecaster.update(day)
    timed_days = days[2:-1]
    with report_time_per_call(f"update, one day of {page_count:,} pages", len(timed_days)):
        for day in timed_days:
            forecaster.update(day)
    call_count = 200
    with report_time_per_call("  one row of the next day, close=False", call_count):
        for index in range(call_count):
            forecaster.update(days[-1][index], close=False)


def measure_snapshot_bytes(page_count: int, step: str) -> int:
    """Return the encoded size of a snapshot of `page_count` pages with two years of state at a `step` such as "5m"."""
    pipeline = simulation.create_warm_pipeline(page_count, parse_settings(step), simulation.NEW_YEAR_S)
    return sum(map(len, pipeline.create_snapshot().encode_parts()))


def main() -> None:
    """Print the cost of the commands and the Python calls, and the snapshot size per page."""
    create_parser(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as directory:
        report_commands(Path(directory))
    report_frame_libraries()
    report_call_overhead()
    for page_count in PAGE_COUNTS:
        report_update_time(page_count)
    for step in "1d", "5m":
        bytes_per_page = (measure_snapshot_bytes(11_000, step) - measure_snapshot_bytes(1000, step)) / 10_000
        print(f"snapshot size per page with two years at a {step} step: {bytes_per_page:,.0f} bytes")


if __name__ == "__main__":
    main()
