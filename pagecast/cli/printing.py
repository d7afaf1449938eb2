"""Results on standard output: JSON on request, a summary on a terminal, and otherwise CSV."""

import sys
from typing import Any

import orjson
import polars as pl

from pagecast.cli import terminal
from pagecast.offline.replay import Replay
from pagecast.stream.modeling.scorecard import Scorecard, to_score_rows, to_score_table
from pagecast.tables.writers import Tables, write_csv, write_json_lines


def print_tables(tables: Tables, as_json: bool, replay: Replay | None = None) -> None:
    """Print counts, forecasts or totals: as JSON Lines, as a summary on a terminal, or otherwise as CSV.

    Args:
        tables: The result, in chunks of whole pages.
        as_json: Whether to print JSON Lines.
        replay: For a forecast, the models and past counts that a terminal's chart shows.
    """
    if as_json:
        write_json_lines(tables, sys.stdout.buffer)
    elif sys.stdout.isatty():
        terminal.print_summary(tables, replay)
    else:
        write_csv(tables, sys.stdout.buffer)


def print_fields(fields: dict[str, Any], as_json: bool) -> None:
    """Print `fields` as one JSON object, or as a labelled line each, followed by a table of any `scores`.

    Unless `as_json`, this first removes any progress bar.
    """
    if as_json:
        print(orjson.dumps(fields).decode())
        return
    terminal.hide_progress()
    for name, value in fields.items():
        if name != "scores":
            print(_format_field(name, value))
    if fields.get("scores"):
        terminal.print_score_table(fields["scores"])


def print_scorecard(fields: dict[str, Any], scorecard: Scorecard, as_json: bool) -> None:
    """Print a backtest's descriptive `fields` and `scorecard` as JSON or on a terminal; else the scorecard as CSV."""
    if as_json or sys.stdout.isatty():
        print_fields(fields | {"scores": to_score_rows(scorecard)}, as_json)
    else:
        sys.stdout.write(to_score_table(scorecard).write_csv())


def print_incidents(incidents: pl.DataFrame, as_json: bool) -> None:
    """Print a backtest's incidents: as JSON, as a date and summary each on a terminal, or otherwise as CSV."""
    if as_json:
        print_fields({"incidents": incidents.to_dicts()}, as_json)
    elif sys.stdout.isatty():
        terminal.hide_progress()
        for time, summary in incidents.select("time", "summary").iter_rows():
            print(time[:10], summary)
        print(f"{len(incidents):,} incidents would have fired. Nothing was sent.")
    else:
        write_csv([incidents], sys.stdout.buffer)


def _format_field(name: str, value: object) -> str:
    """Return an aligned line for one status field. A `name` that ends in `_s` is in seconds; a dict holds counts."""
    match value:
        case None:
            text = "none yet"
        case dict():
            text = "; ".join(f"{count:,} {key}" for key, count in value.items()) or "none"
        case int():
            text = f"{value:,}"
        case _:
            text = str(value)
    if name.endswith("_s") and value is not None:
        name = name.removesuffix("_s")
        text += " s"
    return f"{name.replace('_', ' '):24}{text}"
