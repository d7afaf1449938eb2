"""User-defined calendar events, such as sales and launches, from a CSV file or a table."""

import re
from pathlib import Path

import numpy as np
import polars as pl

from pagecast.models.calendar import CalendarEvent
from pagecast.stream.core.buckets import MAX_TIME_S, Buckets
from pagecast.stream.core.errors import InputError
from pagecast.stream.core.settings import DAY_S
from pagecast.stream.formats.csv_header import SEPARATORS
from pagecast.stream.formats.locale_format import AmbiguousFormatError, LocaleFormat
from pagecast.stream.formats.timestamps import parse_timestamps

MAX_EVENT_DAYS = 366
_REQUIRED_FIELDS = {"name", "start"}
# Best first.
_COLUMN_NAMES_BY_FIELD = {
    "name": ("name", "event", "holiday", "title"),
    "start": ("start", "startdate", "date", "day", "time", "ds", "from"),
    "end": ("end", "enddate", "to", "until"),
}


def read_event_file(path: Path, timezone: str) -> tuple[CalendarEvent, ...]:
    """Read calendar events from a CSV file, as `parse_event_table` does. Lines above the header are skipped.

    Raises:
        InputError: The file has no header with `name` and `start`, is not valid CSV, or has an invalid event.
        OSError: The file cannot be opened.
    """
    lines = path.read_text("utf-8-sig", "replace").splitlines()
    for index, line in enumerate(lines):
        for separator in SEPARATORS:
            if _match_columns(line.split(separator)).keys() >= _REQUIRED_FIELDS:
                try:
                    table = pl.read_csv("\n".join(lines[index:]).encode(), separator=separator, infer_schema=False)
                except pl.exceptions.PolarsError as error:
                    raise InputError(f"{path} is not readable CSV: {str(error).splitlines()[0]}") from None
                table = table.select(pl.all().str.strip_chars().replace("", None))
                return parse_event_table(table, timezone, str(path))
    raise InputError(f"{path} must be UTF-8 CSV with the header name,start or name,start,end.")


def parse_event_table(table: pl.DataFrame, timezone: str, source_name: str) -> tuple[CalendarEvent, ...]:
    """Convert each row of `table` to a calendar event. A row without a name, start and end is skipped.

    Args:
        table: Has the columns `name` and `start`, and `end` (inclusive) for events of several days.
        timezone: The IANA zone in which days are counted.
        source_name: The table's name, for error messages.

    Returns:
        (name, first day, last day) for each row, in days since 1970. Names are case-folded, so that all occurrences
        of an event share one effect.

    Raises:
        InputError: A column is missing, the date order is ambiguous, or an event is invalid or too long.
    """
    columns = _match_columns(table.columns)
    if not columns.keys() >= _REQUIRED_FIELDS:
        raise InputError(f"{source_name} needs the columns name and start, and may have end.")
    columns.setdefault("end", columns["start"])
    table = table.select(**columns).filter(~pl.all_horizontal(pl.all().is_null()))
    if table.is_empty():
        return ()
    locale_format = _infer_locale_format(table, source_name)
    starts_s = _parse_event_times(table["start"], timezone, locale_format)
    ends_s = _parse_event_times(table["end"], timezone, locale_format)
    ends_s = ends_s.zip_with(table["end"].is_not_null(), starts_s)
    buckets = Buckets(DAY_S, timezone)
    events: list[CalendarEvent] = []
    for name, start_s, end_s in zip(table["name"].cast(pl.String), starts_s, ends_s, strict=True):
        label = f"Event {len(events) + 1} in {source_name}"
        if name is None or start_s is None or end_s is None or not 0 <= start_s <= end_s < MAX_TIME_S:
            raise InputError(f"{label} needs a name, a date, and no end before its start.")
        first_day = int(buckets.to_local_times(np.array(start_s))) // DAY_S
        last_day = int(buckets.to_local_times(np.array(end_s))) // DAY_S
        day_count = last_day - first_day + 1
        if day_count > MAX_EVENT_DAYS:
            raise InputError(f"{label} lasts {day_count} days, which is more than {MAX_EVENT_DAYS} days.")
        events.append((name.casefold(), max(first_day, 0), last_day))
    return tuple(events)


def _infer_locale_format(table: pl.DataFrame, source_name: str) -> LocaleFormat:
    """Infer the date order from the columns `start` and `end` together, since either may resolve the other's.

    Raises:
        InputError: The order is ambiguous.
    """
    locale_format = LocaleFormat(source_name)
    text_columns = [column for column in (table["start"], table["end"]) if column.dtype == pl.String]
    if text_columns:
        dates = pl.concat(text_columns)
        try:
            locale_format.infer_slashed_date_formats(dates)
            locale_format.infer_dotted_date_formats(dates)
        except AmbiguousFormatError:
            raise InputError(
                f"Dates in {source_name} could be in several orders. Write them like 2027-01-31."
            ) from None
    return locale_format


def _parse_event_times(column: pl.Series, timezone: str, locale_format: LocaleFormat) -> pl.Series:
    """Return a `start` or `end` column as Unix seconds, or null. Datetimes that are all midnights are read as dates.

    A number below 10**7, such as a spreadsheet's serial date, gives null.
    """
    if column.null_count() == len(column):
        return column.cast(pl.Int64)
    if column.dtype.is_numeric() or column.dtype == pl.String:
        # A spreadsheet's serial date, such as 46035, must not be read as a Unix time in 1970.
        is_serial_date = (column.cast(pl.Float64, strict=False) < 10**7).fill_null(False)
        column = column.set(is_serial_date, None)
    are_dates = isinstance(column.dtype, pl.Datetime) and (column.dt.truncate("1d") == column).all()
    return parse_timestamps(column.dt.date() if are_dates else column, timezone, locale_format)


def _match_columns(columns: list[str]) -> dict[str, str]:
    """Return the best of `columns` for each of the fields "name", "start" and "end" that has one."""
    by_normalized_name = {re.sub(r"[\W_]", "", column.lower()): column for column in columns}
    matches = {}
    for field, names in _COLUMN_NAMES_BY_FIELD.items():
        if candidates := [by_normalized_name[name] for name in names if name in by_normalized_name]:
            matches[field] = candidates[0]
    return matches
