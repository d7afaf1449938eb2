"""Writers of CSV, JSON Lines and Parquet. Page names are untrusted input, and are written as inert text."""

import io
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import IO

import polars as pl

from pagecast.stream.core.errors import ConfigurationError
from pagecast.stream.formats.delimited import FORMULA_START_PATTERN

type Tables = Iterable[pl.DataFrame]  # consecutive chunks of one table


def create_file_writer(path: Path) -> Callable[[Tables], None]:
    """Return a function that writes tables to `path`, in the format of its suffix. The file is not opened yet.

    Raises:
        ConfigurationError: The suffix is not `.csv`, `.jsonl` or `.parquet`.
    """
    writers = {".csv": write_csv, ".jsonl": write_json_lines, ".parquet": _write_parquet}
    suffix = path.suffix.lower()
    if suffix not in writers:
        raise ConfigurationError(f"--output takes a file that ends in {', '.join(writers)}, and {path} does not.")
    return partial(_write_file, path, writers[suffix])


def write_csv(tables: Tables, file: IO[bytes]) -> None:
    """Write `tables` to `file` as CSV with one header, and flush it.

    A `page` that a spreadsheet would evaluate as a formula is prefixed with an apostrophe.
    """
    escaped_page = pl.col("page").str.replace(f"^('*{FORMULA_START_PATTERN})", "'$1")
    for index, table in enumerate(tables):
        buffer = io.BytesIO()  # Python writes to the file, so that a closed pipe raises a plain BrokenPipeError.
        formatted = _format_datetime_columns(table).with_columns(escaped_page)
        formatted.write_csv(buffer, include_header=index == 0, float_scientific=False)
        file.write(buffer.getbuffer())
    file.flush()


def write_json_lines(tables: Tables, file: IO[bytes]) -> None:
    """Write each row of `tables` to `file` as a line of JSON, and flush it."""
    for table in tables:
        file.write(_format_datetime_columns(table).write_ndjson().encode())
    file.flush()


def _write_parquet(tables: Tables, file: IO[bytes]) -> None:
    """Concatenate `tables` in memory, and write them to `file` as Parquet."""
    pl.concat(tables).write_parquet(file)


def _write_file(path: Path, write_tables: Callable[[Tables, IO[bytes]], None], tables: Tables) -> None:
    """Create or truncate `path`, and write `tables` to it with `write_tables`."""
    with path.open("wb") as file:
        write_tables(tables, file)


def _format_datetime_columns(table: pl.DataFrame) -> pl.DataFrame:
    """Return `table` with its datetime columns as RFC 3339 text. Each distinct time is formatted once."""
    for column in table.select(pl.selectors.datetime()):
        distinct_times = column.unique()
        texts = distinct_times.dt.to_string("%Y-%m-%dT%H:%M:%S%:z")
        table = table.with_columns(column.replace_strict(distinct_times, texts, return_dtype=pl.String))
    return table
