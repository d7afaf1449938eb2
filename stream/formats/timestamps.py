"""Conversion of timestamp columns, in any supported format, to Unix seconds."""

from contextlib import suppress
from datetime import time

import numpy as np
import polars as pl

from pagecast.models.types import Ints
from pagecast.stream.core.settings import DAY_S, HOUR_S
from pagecast.stream.formats.locale_format import DOTTED_DATE_PATTERN, SLASHED_DATE_PATTERN, LocaleFormat

SAMPLE_LENGTH = 9  # the number of leading values from which a column's format is guessed
_MIN_ARROW_LENGTH = 5000  # Shorter columns are not worth the import of pyarrow.
_TICKS_PER_SECOND = {"ms": 10**3, "us": 10**6, "ns": 10**9}
_OFFSET_FORMATS = (
    "%Y-%m-%dT%H:%M:%S%.f%#z",
    "%+",
    "%Y-%m-%d %H:%M:%S%.f%#z",
    "%Y-%m-%dT%H:%M%#z",
    "%Y-%m-%d %H:%M%#z",
)
_MIDNIGHT_PATTERN = r"^\s*(\d{4}-\d\d-\d\d)[T ]00:00(?::00(?:\.0+)?)? ?[+-]\d\d(?::?\d\d)?\s*$"
_ACCESS_LOG_FORMAT = "%d/%b/%Y:%H:%M:%S %z"
_TIME_FORMATS = ("", " %H:%M:%S%.f", "T%H:%M:%S%.f", " %H:%M", "T%H:%M", " %I:%M:%S %p", " %I:%M %p", " %H:%M:%S%#z")
# Replacements that remove brackets, ordinal suffixes and the t of Sept, and put a space between date and time.
_NORMALIZATIONS = {
    r"^\[|\]$": "",
    r"(\d)(?:st|nd|rd|th)\b": "$1",
    r"\b(Sep)t\b": "$1",
    r"(\d{4})(?:,| at|:) ?(\d\d?:)": "$1 $2",
}
# Date formats, which are tried only if a value matches their key.
_DATE_FORMATS = {
    r"^\d{4}-": ("%Y-%m-%d",),
    r"^\d{4}/": ("%Y/%m/%d",),
    r"^\d{4}\.\d+\.": ("%Y.%m.%d",),
    r"^\d\d?/[A-Za-z]+/\d{4}": ("%d/%B/%Y",),
    r"^[A-Za-z]": ("%B %d, %Y", "%B %d %Y", "%A, %B %d, %Y", "%A, %d %B %Y", "%A %d %B %Y"),
    r"^\d\d?[ -][A-Za-z]+[ -]\d{4}": ("%d %B %Y", "%d-%B-%Y"),
    r"^\d\d?-[A-Za-z]+-\d\d\b": ("%d-%B-%y",),
}
_COMPACT_FORMATS = {8: "%Y%m%d", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}  # by number of digits


def parse_timestamps(column: pl.Series, timezone: str, locale_format: LocaleFormat | None) -> pl.Series:
    """Return `column` as Unix seconds (Int64), with null for each value that is not a timestamp.

    A number, or a numeric string, is a Unix time in seconds to nanoseconds, by its magnitude. But one that resembles a
    compact date, such as 20270102 or 202701021530, is a local time in `timezone`. A time that DST repeats gives its
    first occurrence, and one that DST skips is read as one hour later.

    Args:
        column: Dates, datetimes, numbers or strings.
        timezone: The IANA zone of values that have no UTC offset.
        locale_format: The input's conventions, which this call may update. With None, as for a Kafka topic, a
            locale-dependent date such as 01/02/2027 gives null.

    Raises:
        AmbiguousFormatError: The order of day, month and year is ambiguous.
    """
    if column.dtype == pl.Date and timezone == "UTC":
        return column.to_physical().cast(pl.Int64) * DAY_S
    if column.dtype == pl.Date:
        dates = column.unique()
        midnights_s = _convert_local_times(dates.cast(pl.Datetime), timezone)
        return column.replace_strict(dates, midnights_s, return_dtype=pl.Int64)
    if isinstance(column.dtype, pl.Datetime):
        if column.dtype.time_zone is None and timezone != "UTC":
            return _convert_local_times(column, timezone)
        return column.to_physical() // _TICKS_PER_SECOND[column.dtype.time_unit]
    if column.dtype.is_numeric():
        return _parse_numbers(column.cast(pl.Float64), timezone, locale_format)
    if column.dtype.is_nested() or column.dtype.is_object() or isinstance(column.dtype, pl.BaseExtension):
        return pl.Series(dtype=pl.Int64).clear(len(column))
    text = column.cast(pl.String)
    if len(text) >= _MIN_ARROW_LENGTH and (parsed := _parse_iso_with_arrow(text)) is not None:
        return parse_timestamps(parsed, timezone, locale_format)
    distinct = text.drop_nulls().unique()
    normalized = distinct.str.strip_chars().str.replace(r" ?(?:UTC|GMT)$", "Z")
    times_s = _parse_strings(normalized, timezone, locale_format)
    return text.replace_strict(distinct, times_s, default=None, return_dtype=pl.Int64)


def resolve_repeated_hours(
    times_s: pl.Series, raw_times: pl.Series, pages: pl.Series | None, timezone: str
) -> pl.Series:
    """Return `times_s`, with an hour added to the rows from the second occurrence of an hour that DST repeats.

    For counts, these are the second half of a page's rows for one time. For raw events, they are all rows after a
    single backward step in time. A timestamp with a UTC offset never changes.

    Args:
        times_s: The result of `parse_timestamps`, which chooses the first occurrence.
        raw_times: The column that was parsed.
        pages: Each row's page for counts, or None for raw events.
        timezone: The zone in which the column was parsed.
    """
    if timezone == "UTC":
        return times_s
    distinct_s = times_s.drop_nulls().unique()
    distinct_s = distinct_s.filter(distinct_s.is_between(0, 2**33))
    local_times = to_datetimes(distinct_s, timezone).dt.replace_time_zone(None)
    local_times_hour_later = to_datetimes(distinct_s + HOUR_S, timezone).dt.replace_time_zone(None)
    repeated_s = distinct_s.filter(local_times == local_times_hour_later)
    rows = times_s.is_in(repeated_s.implode()).arg_true()
    has_no_offset = parse_timestamps(raw_times.gather(rows), "UTC", None).ne_missing(times_s.gather(rows))
    rows = rows.filter(has_no_offset)
    time_s = pl.col("time")
    if pages is not None:
        is_second = (2 * pl.int_range(pl.len()) >= pl.len()).over(time_s, pl.lit(pages.gather(rows)))
    else:
        is_backward_step = (time_s.diff() < -HOUR_S // 2).fill_null(False)
        follows_only_step = (is_backward_step.cum_sum() == 1) & (is_backward_step.sum() == 1)
        is_second = follows_only_step.over(time_s // (12 * HOUR_S))
    shifted = pl.DataFrame({"row": rows, "time": times_s.gather(rows)}).filter(is_second)
    return times_s.clone().scatter(shifted["row"], shifted["time"] + HOUR_S)


def parse_midnight_dates(column: pl.Series) -> pl.Series | None:
    """Return the local date of each timestamp that is a midnight with a UTC offset or a zone, and null for the others.

    Returns:
        None if the first `SAMPLE_LENGTH` values show that `column` is not of that kind, or if all are in UTC.
    """
    sample = column.head(SAMPLE_LENGTH)
    if isinstance(column.dtype, pl.Datetime) and column.dtype.time_zone not in (None, "UTC"):
        if not (sample.dt.time() == time.min).all():
            return None
        return column.dt.date().set((column.dt.time() != time.min).fill_null(False), None)
    if column.dtype != pl.String or 2 * sample.str.contains(_MIDNIGHT_PATTERN).sum() <= sample.count():
        return None
    if column.str.ends_with("+00:00").all():  # The Unix times already give these dates.
        return None
    distinct = column.drop_nulls().unique()
    dates = distinct.str.extract(_MIDNIGHT_PATTERN).str.to_date("%Y-%m-%d", strict=False)
    return column.replace_strict(distinct, dates, default=None, return_dtype=pl.Date)


def to_datetimes(times_s: Ints | pl.Series, timezone: str) -> pl.Series:
    """Return Unix seconds as millisecond datetimes in the IANA zone `timezone`."""
    return (pl.Series(times_s) * 1000).cast(pl.Datetime("ms", "UTC")).dt.convert_time_zone(timezone)


def _parse_iso_with_arrow(text: pl.Series) -> pl.Series | None:
    """Return `text` as dates or UTC datetimes if all of it is ISO dates or RFC 3339, and otherwise None.

    Arrow accepts only those formats, but is ten times as fast as polars.
    """
    sample = text.head(SAMPLE_LENGTH)
    are_dates = sample.str.contains(r"^\d{4}-\d\d-\d\d$").all()
    are_timestamps = sample.str.contains(r"^\d{4}-\d\d-\d\d.*(Z|:\d\d)$").all()
    if are_dates or (are_timestamps and (text.str.len_bytes() >= len("2027-01-02T10:00:03Z")).all()):
        import pyarrow as pa

        with suppress(pa.ArrowInvalid):
            arrow_type = pa.date32() if are_dates else pa.timestamp("ns", "UTC")
            return pl.Series(text.name, text.to_arrow(compat_level=pl.CompatLevel.oldest()).cast(arrow_type))
    return None


def _convert_local_times(local_times: pl.Series, timezone: str) -> pl.Series:
    """Return naive datetimes in `timezone` as Unix seconds.

    A time that DST repeats gives its first occurrence. One that DST skips is read as one hour later.
    """

    def to_unix_seconds(times: pl.Series) -> pl.Series:
        """Return naive `times` in `timezone` as Unix seconds, with null for each that DST skips."""
        return times.dt.replace_time_zone(timezone, ambiguous="earliest", non_existent="null").dt.epoch("s")

    times_s = to_unix_seconds(local_times)
    if times_s.null_count() > local_times.null_count():
        return times_s.fill_null(to_unix_seconds(local_times.dt.offset_by("1h")))
    return times_s


def _parse_numbers(numbers: pl.Series, timezone: str, locale_format: LocaleFormat | None) -> pl.Series:
    """Return numeric timestamps as Unix seconds.

    A number is a Unix time whose unit, from seconds to nanoseconds, follows from its magnitude; or a compact local
    date such as 20270102. YYYYMMDDHH needs a `locale_format`, in which `has_compact_hours` is updated.
    """
    values = numbers.to_numpy()
    ticks_per_second = np.select([values >= 1e17, values >= 1e14, values >= 1e11], [1e9, 1e6, 1e3], 1)
    times_s = pl.Series(np.floor(values / ticks_per_second)).cast(pl.Int64, strict=False)
    for digit_count, compact_format in _COMPACT_FORMATS.items():
        is_compact = numbers.is_between(1.99 * 10 ** (digit_count - 1), 2.1 * 10 ** (digit_count - 1))
        if is_compact.any():
            local_times = _parse_compact_dates(numbers, compact_format)
            times_s = _convert_local_times(local_times, timezone).zip_with(is_compact.fill_null(False), times_s)
    if locale_format is None or locale_format.has_compact_hours is False:
        return times_s
    is_compact = numbers.is_between(1.99e9, 2.1e9)
    if is_compact.any():
        local_times = _parse_compact_dates(numbers * 100, "%Y%m%d%H%M")
        if locale_format.has_compact_hours is None:
            locale_format.has_compact_hours = 2 * local_times.filter(is_compact).count() > numbers.count()
        if locale_format.has_compact_hours:
            times_s = _convert_local_times(local_times, timezone).zip_with(is_compact.fill_null(False), times_s)
    return times_s


def _parse_compact_dates(numbers: pl.Series, compact_format: str) -> pl.Series:
    """Return numbers such as 20270102 as naive datetimes, with null where the digits do not fit `compact_format`."""
    return numbers.cast(pl.Int64, strict=False).cast(pl.String).str.to_datetime(compact_format, strict=False)


def _parse_strings(text: pl.Series, timezone: str, locale_format: LocaleFormat | None) -> pl.Series:
    """Return string timestamps as Unix seconds, each by the first format that fits it, or null if none does.

    It may update `locale_format`, which raises `AmbiguousFormatError` if the date order is ambiguous.
    """
    is_access_log = text.head(SAMPLE_LENGTH).str.contains(r"^\d\d/[A-Z]").any()
    times_s = _parse_with_format(text, _ACCESS_LOG_FORMAT if is_access_log else _OFFSET_FORMATS[0], timezone)
    if not times_s.has_nulls():
        return times_s
    times_s = times_s.fill_null(_parse_numbers(text.cast(pl.Float64, strict=False), timezone, locale_format))
    if not times_s.has_nulls():
        return times_s
    for pattern, replacement in _NORMALIZATIONS.items():
        text = text.str.replace_all(pattern, replacement)
    for timestamp_format in _list_candidate_formats(text, locale_format):
        if times_s.has_nulls():
            unparsed_rows = times_s.is_null().arg_true()
            parsed_s = _parse_with_format(text.gather(unparsed_rows), timestamp_format, timezone)
            # %Y also accepts "27", as the year 27.
            times_s.scatter(unparsed_rows, parsed_s.set(parsed_s < -(10**9), None))
    return times_s


def _list_candidate_formats(text: pl.Series, locale_format: LocaleFormat | None) -> list[str]:
    """Return the strptime formats that a timestamp in `text` may have, in the order in which to try them.

    It may update `locale_format`, which raises `AmbiguousFormatError` if the date order is ambiguous. With None, dotted
    dates are day first, and dates like 01/02/2027 get no format.
    """
    locale_formats = {DOTTED_DATE_PATTERN: ["%d.%m.%Y", "%d.%m.%y"]}
    if locale_format:
        locale_formats[DOTTED_DATE_PATTERN] = locale_format.infer_dotted_date_formats(text)
        locale_formats[SLASHED_DATE_PATTERN] = locale_format.infer_slashed_date_formats(text)
    formats = list(_OFFSET_FORMATS)
    for pattern, date_formats in [*_DATE_FORMATS.items(), *locale_formats.items()]:
        if text.str.contains(pattern).any():
            formats += [date_format + time_format for date_format in date_formats for time_format in _TIME_FORMATS]
    return formats


def _parse_with_format(text: pl.Series, timestamp_format: str, timezone: str) -> pl.Series:
    """Return `text` as Unix seconds, with null where it does not fit the strptime format `timestamp_format`."""
    datetimes = text.str.to_datetime(timestamp_format, time_unit="ms", strict=False, cache=False)
    return parse_timestamps(datetimes, timezone, None)
