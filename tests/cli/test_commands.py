"""Output formats, setting precedence, usage errors and signal handling of the commands."""

import csv
import os
import pty
from pathlib import Path

import polars as pl
import pytest

from tests.traffic import DAY, MONDAY, format_time, make_count_records, make_event_records, simulate_pages, write_lines


def parse_csv_output(result):
    """Return the standard output of a completed command as a dict per CSV row."""
    return list(csv.DictReader(result.stdout.splitlines()))


@pytest.fixture
def views_path(pagecast):
    """A file with 60 days of daily counts for two pages."""
    return write_lines("views.jsonl", make_count_records(simulate_pages(2, 60, 1), DAY))


def test_forecast_prints_csv_and_writes_files(pagecast, views_path):
    rows = parse_csv_output(pagecast("forecast", "-", "--horizon", "3", input=views_path.read_text()))
    assert list(rows[0]) == ["page", "time", "median", "mean", "lower", "upper"]
    assert [(row["page"], row["time"]) for row in rows] == [
        (page, format_time(MONDAY + day * DAY)) for page in ("(site)", "/page/0", "/page/1") for day in (60, 61, 62)
    ]
    pagecast("forecast", views_path, "--horizon", "3", "--output", "forecast.parquet", "--plot", "forecast.png")
    assert pl.read_parquet("forecast.parquet")["median"].to_list() == [float(row["median"]) for row in rows]
    assert Path("forecast.png").read_bytes().startswith(b"\x89PNG")


def test_count_defaults_to_hourly_buckets(pagecast):
    counted = pagecast("count", write_lines("views.jsonl", make_event_records({"/a": [3, 0, 2]})[::-1])).stdout
    assert counted == "page,time,views\n/a,2024-01-01T00:00:00+00:00,3\n/a,2024-01-01T02:00:00+00:00,2\n"


def test_precedence_is_flag_then_variable_then_file(pagecast, views_path):
    Path("pagecast.toml").write_text('horizon = 2\nmax-pages = 10\nlateness = "1m"')
    environment = os.environ | {"PAGECAST_HORIZON": "3"}
    assert len(parse_csv_output(pagecast("forecast", views_path))) == 3 * 2
    assert len(parse_csv_output(pagecast("forecast", views_path, env=environment))) == 3 * 3
    assert len(parse_csv_output(pagecast("forecast", views_path, "--horizon", "4", env=environment))) == 3 * 4
    Path("pagecast.toml").write_text("horizn = 2")
    assert "Did you mean horizon?" in pagecast.expect_error("forecast", views_path)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("run views.jsonl --step 7m", "7m"),
        ("run views.jsonl --lateness soon", "lateness 'soon'"),
        ("run views.jsonl --webhook example", "--webhook"),
        ("run views.jsonl --out views.jsonl", "views.jsonl"),
        ("run views.jsonl kafka://127.0.0.1/views", "only source"),
        ("run kafka://127.0.0.1", "kafka://HOST:PORT/TOPIC"),
        ("forecast views.jsonl --horizon 0", "horizon"),
        ("forecast views.jsonl --output forecast.doc", "--output"),
        ("forecast views.jsonl --plot missing_directory/forecast.png", "missing_directory"),
        ("count *.csv", "No file matches"),
        ("count views.jsonl --keep robots", "--keep takes"),
        ("send views.jsonl", "kafka://"),
    ],
)
def test_usage_error_is_one_line(pagecast, views_path, arguments, expected):
    assert expected in pagecast.expect_error(*arguments.split())


@pytest.mark.parametrize("command", [[], ["run"], ["hooks", "test"]])
def test_help_imports_no_large_package(pagecast, command):
    result = pagecast(*command, "--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in modules
    assert not modules & {"pydantic", "numba", "numpy", "polars", "httpx", "tenacity"}


def test_page_names_are_escaped_in_csv_and_terminal(pagecast):
    names = ["=1+1", "'=1", "[red]$\\frac$", "/\x1b[2J", '/a,"b"\nc']
    path = write_lines("views.jsonl", make_count_records({name: [5] * 9 for name in names}, DAY))
    counted = pagecast("count", path).stdout
    Path("counted.csv").write_text(counted)
    assert "\n'=1+1," in counted
    assert pagecast("count", "counted.csv").stdout == counted
    master_fd, terminal_fd = pty.openpty()
    assert pagecast.start("forecast", path, "--plot", "forecast.svg", stdout=terminal_fd).wait(120) == 0
    output = os.read(master_fd, 100_000).decode()
    assert "[red]$\\frac$" in output
    assert "/\\x1b[2J" in output


def test_demo_prints_surge_outage_and_refit(pagecast):
    output = pagecast("demo").stdout
    assert all(text in output for text in ("simulated", "Surge on /blog/launch", "Drop on /checkout", "Year boundary"))


def test_sigint_does_not_cancel_worker_query(pagecast):
    script = """
import os, signal, threading
from pagecast.cli import process
stop = process.configure_worker_process()
import polars as pl
assert pl.thread_pool_size() == 1

def send_sigint(rows):
    os.kill(os.getpid(), signal.SIGINT)
    return rows

query = pl.LazyFrame({"views": range(1_000_000)}).map_batches(send_sigint).select(pl.col("views").shuffle(0).sort())
thread = threading.Thread(target=lambda: print(len(query.collect()), "rows"))
thread.start()
thread.join()
assert stop.wait(60)
"""
    worker = pagecast.start_script("-c", script)
    assert (worker.wait(120), worker.log()) == (0, "1000000 rows\n")
