"""Records from JSON lines or Kafka values. Each is decoded separately, so that none can affect another."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import numpy as np
import polars as pl

from pagecast.models.types import Ints
from pagecast.stream.core.reasons import Reason
from pagecast.stream.core.records import DEFAULT_PAGE, MAX_RECORD_BYTES
from pagecast.stream.core.settings import Settings
from pagecast.stream.formats.column_roles import create_ambiguous_role_error, normalize_name
from pagecast.stream.formats.filters import TRAITS, apply_filters, split_request_lines
from pagecast.stream.formats.json_fields import ABSENT, FieldExtractor, Fields
from pagecast.stream.formats.locale_format import LocaleFormat
from pagecast.stream.formats.timestamps import SAMPLE_LENGTH, parse_midnight_dates, parse_timestamps

MAX_NESTING_DEPTH = 200  # `Reason.NESTING_TOO_DEEP` quotes it.
_MAX_NUMBER = 1e30  # It exceeds any valid time or views.

type _Reasons = dict[int, Reason]  # the rejection reason of each rejected value, by its index in the batch


class JsonRecordReader:
    """Reads the JSON records of one file or topic, batch by batch.

    Attributes:
        _has_pages: Whether records must have a page. If not, the file is one series, whose counts get `DEFAULT_PAGE`.
    """

    def __init__(self, settings: Settings, locale_format: LocaleFormat | None) -> None:
        """Create a reader for a file with the conventions `locale_format`, or with None for a Kafka topic."""
        self._settings = settings
        self._locale_format = locale_format
        self._extractor = FieldExtractor(settings.named_fields)
        self._has_pages = locale_format is None

    def read_records(
        self, values: Sequence[bytes | None], positions: Ints, get_default_time_s: Callable[[int], int] | None = None
    ) -> pl.DataFrame:
        """Decode and filter `values`, and return one record for each, in `RECORD_SCHEMA`.

        For a file, a batch may update the locale format and `_has_pages`, which affect later batches.

        Args:
            values: JSON objects. Anything else gives a rejected record.
            positions: Each value's line number or offset.
            get_default_time_s: Returns the Unix time for the value at an index, if that value has no time.

        Raises:
            InputError: In a file, two keys fit the views equally well, or the date or number format is ambiguous.
        """
        fields, reasons = self._extract_fields(values)
        locale_format = self._locale_format
        if locale_format and not locale_format.is_live:
            _require_single_views_key(fields, locale_format.source_name)
        elif locale_format and positions[0] == 1:  # A later line must not be able to fail every restart.
            first_fields, _ = JsonRecordReader(self._settings, None)._extract_fields(values[:1])
            _require_single_views_key(first_fields, locale_format.source_name)
        columns = fields.columns
        absent_column = [ABSENT] * len(values)
        timestamps = columns.get("time", absent_column)
        marks = columns.get("mark", [])
        is_mark = []
        if marks.count(ABSENT) < len(marks):
            is_mark = [mark not in (ABSENT, None) for mark in marks]
            rows = zip(timestamps, marks, is_mark, strict=True)
            timestamps = [mark if has_mark else timestamp for timestamp, mark, has_mark in rows]
        times_s = self._parse_times(timestamps, columns.get("utc_time"))
        if get_default_time_s and times_s.has_nulls():
            untimed = [index for index, timestamp in enumerate(timestamps) if timestamp is ABSENT or timestamp is None]
            times_s.scatter(untimed, list(map(get_default_time_s, untimed)))
        pages = _convert_pages(columns.get("page", absent_column), reasons)
        views, is_count = self._parse_views(columns, absent_column, reasons)
        table = pl.DataFrame({"page": pages, "time": times_s}).with_columns(
            **{trait: _coerce_strings(columns[trait]) for trait in TRAITS if trait in columns},
            views=views,
            is_count=is_count,
            is_mark=pl.Series(is_mark, dtype=pl.Boolean) if is_mark else False,
            position=positions,
            reason=_create_reason_column(reasons, len(values)),
        )
        if locale_format and table["is_count"].any():
            has_midnights = parse_midnight_dates(_coerce_strings(timestamps[:SAMPLE_LENGTH])) is not None
            if has_midnights:
                table = table.with_columns(day=parse_midnight_dates(_coerce_strings(timestamps)))
        if "count" in columns and ("event" in columns or "type" in columns):
            table = table.with_columns(is_event_count=_create_presence_mask(columns["count"]))
        if "request" in columns and columns["request"].count(ABSENT) < len(values):
            table = split_request_lines(table, pl.lit(_create_presence_mask(columns["request"])))
        return apply_filters(self._fill_default_page(table), self._settings)

    def _extract_fields(self, values: Sequence[bytes | None]) -> tuple[Fields, _Reasons]:
        """Return the fields of `values`, and the rejection reason for each index that cannot be decoded."""
        reasons: _Reasons = {}
        if not all(values) or max(map(len, values), default=0) > 2 * MAX_NESTING_DEPTH:  # type: ignore[arg-type]
            for index, value in enumerate(values):
                if value and (reason := _find_exceeded_limit(value)):
                    reasons[index] = reason
            values = [b"{}" if index in reasons else value or b"" for index, value in enumerate(values)]
        fields = self._extractor.extract_fields(values)  # type: ignore[arg-type]
        return fields, reasons | dict.fromkeys(fields.invalid_indexes, Reason.NOT_JSON)

    def _parse_views(
        self, columns: dict[str, list[Any]], absent_column: list[Any], reasons: _Reasons
    ) -> tuple[pl.Series | float, pl.Series | bool]:
        """Return the columns `views` and `is_count`, or a scalar for one that is constant. A raw event is one view.

        A key for page views, or `count`, makes a record a count. A key such as `visits` does so only beside a date,
        since a raw event may carry its visitor's number of visits.

        Args:
            columns: `Fields.columns` of the batch.
            absent_column: `ABSENT` for each record.
            reasons: Gains an entry for each record whose views are not a number.
        """
        views = columns.get("views", absent_column)
        if "other_views" in columns and "date" in columns:
            rows = zip(views, columns["other_views"], columns["date"], strict=True)
            views = [other if value is ABSENT and _is_bucket_time(date) else value for value, other, date in rows]
        if views is absent_column:
            return 1.0, False
        value_types = set(map(type, views))
        if value_types <= {int, float, type(None)}:
            return _convert_numbers(views), True
        if self._locale_format and str in value_types:  # "1.000" is read as it would be in CSV.
            parsed, is_invalid = self._locale_format.parse_views(_select_strings(views))
            views = [value if number is None else number for value, number in zip(views, parsed, strict=True)]
            if isinstance(is_invalid, pl.Series):
                for index in is_invalid.arg_true():
                    reasons.setdefault(index, Reason.VIEWS_NOT_NUMERIC)
        numbers = [
            1.0 if value is ABSENT else _coerce_views(value, index, reasons) for index, value in enumerate(views)
        ]
        return _convert_numbers(numbers), _create_presence_mask(views)

    def _parse_times(self, timestamps: list[Any], utc_timestamps: list[Any] | None) -> pl.Series:
        """Return `timestamps` as Unix seconds: in UTC where `utc_timestamps` has the same value, and else as local."""
        timezone = self._settings.timezone
        times_s = self._parse_times_in_zone(timestamps, timezone)
        if utc_timestamps is None or timezone == "UTC":
            return times_s
        is_utc = pl.Series([value == utc for value, utc in zip(timestamps, utc_timestamps, strict=True)])
        return self._parse_times_in_zone(timestamps, "UTC").zip_with(is_utc, times_s)

    def _parse_times_in_zone(self, timestamps: list[Any], timezone: str) -> pl.Series:
        """Return a mix of JSON strings and numbers as Unix seconds, with null for any other or unparsable value."""
        present_types = set(map(type, timestamps))
        times_s = pl.Series(dtype=pl.Int64).clear(len(timestamps))
        for types in {str}, {int, float}:
            if present_types & types:
                values = timestamps
                if not present_types <= types:
                    values = [value if type(value) in types else None for value in timestamps]
                column = pl.Series(values, dtype=pl.String) if str in types else _convert_numbers(values)
                times_s = times_s.fill_null(parse_timestamps(column, timezone, self._locale_format))
        return times_s

    def _fill_default_page(self, table: pl.DataFrame) -> pl.DataFrame:
        """Give `DEFAULT_PAGE` to the counts without a page, unless the input has shown that its records have pages.

        It updates `_has_pages` from `table`, unless the locale format is frozen.
        """
        locale_format = self._locale_format
        if locale_format and not self._has_pages and not locale_format.is_frozen:
            page_count = table["page"].count()
            unnamed_count = (table["is_count"] & table["page"].is_null()).sum()
            self._has_pages = page_count > (unnamed_count // 2 if locale_format.is_live else 0)
        if self._has_pages:
            return table
        return table.with_columns(page=pl.coalesce("page", pl.when("is_count").then(pl.lit(DEFAULT_PAGE))))


def _require_single_views_key(fields: Fields, source_name: str) -> None:
    """Raise `InputError` if two differently named keys of `fields` share the best rank for the views."""
    ranks = fields.ranks["views"] or (fields.ranks["other_views"] if "date" in fields.columns else {})
    best_keys = sorted(path[0] for path, rank in ranks.items() if rank == min(ranks.values()))
    if len(set(map(normalize_name, best_keys))) > 1:
        raise create_ambiguous_role_error("views", best_keys, source_name)


def _create_reason_column(reasons: _Reasons, record_count: int) -> pl.Series | pl.Expr:
    """Return the `reason` column for `record_count` records, which is null at each index not in `reasons`."""
    if not reasons:
        return pl.lit(None, pl.String)
    nulls = pl.Series(dtype=pl.String).clear(record_count)
    return nulls.scatter(list(reasons), list(map(str, reasons.values())))


def _create_presence_mask(values: list[Any]) -> pl.Series:
    """Return whether each of `values` is present, that is, not `ABSENT`. A JSON null is present."""
    return pl.Series([value is not ABSENT for value in values], dtype=pl.Boolean)


def _convert_numbers(numbers: list[Any]) -> pl.Series:
    """Return ints, floats and `None` as floats. An int too large for a float stays out of range, and is not null."""
    try:
        return pl.Series(numbers, dtype=pl.Float64)
    except OverflowError, TypeError:
        clamped = [number and min(max(number, -_MAX_NUMBER), _MAX_NUMBER) for number in numbers]
        return pl.Series(clamped, dtype=pl.Float64)


def _find_exceeded_limit(value: bytes) -> Reason | None:
    """Return the rejection reason if the JSON `value` exceeds `MAX_RECORD_BYTES` or `MAX_NESTING_DEPTH`, else None."""
    if len(value) > MAX_RECORD_BYTES:
        return Reason.RECORD_TOO_LONG
    if len(value) > 2 * MAX_NESTING_DEPTH and value.count(b"[") + value.count(b"{") > MAX_NESTING_DEPTH:
        without_strings = pl.Series([value.decode(errors="replace")]).str.replace_all(r'"(?:[^"\\]|\\.)*"', "").item()
        codes = np.frombuffer(without_strings.encode(), np.uint8) | 0x20  # This maps brackets to braces.
        depths = np.cumsum((codes == ord("{")).astype(int) - (codes == ord("}")))
        if depths.max(initial=0) > MAX_NESTING_DEPTH:
            return Reason.NESTING_TOO_DEEP
    return None


def _is_bucket_time(date: Any) -> bool:
    """Return whether the value of a date field is present, and is a date alone or a time on the hour."""
    return date is not ABSENT and (len(str(date)) <= len("2027-01-02") or ":00:00" in str(date))


def _select_strings(values: list[Any]) -> pl.Series:
    """Return `values` as a string column, with null for each that is not a string."""
    return pl.Series([value if type(value) is str else None for value in values], dtype=pl.String)


def _convert_pages(values: list[Any], reasons: _Reasons) -> pl.Series:
    """Return `values` as a string column. One of another type becomes null, and adds `PAGE_NOT_TEXT` to `reasons`."""
    if set(map(type, values)) <= {str, type(None)}:
        return pl.Series(values, dtype=pl.String)
    valid_types = (str, type(None), type(ABSENT))
    for index, value in enumerate(values):
        if type(value) not in valid_types:
            reasons.setdefault(index, Reason.PAGE_NOT_TEXT)
    return _select_strings(values)


def _coerce_strings(values: list[Any]) -> pl.Series:
    """Return `values` as a string column: a list (an HTTP header) gives its first item, an int its digits.

    Any other value that is not a string gives null.
    """
    if set(map(type, values)) <= {str, type(None)}:
        return pl.Series(values, dtype=pl.String)
    values = [value[0] if type(value) is list and value else value for value in values]
    return _select_strings([str(value) if type(value) is int else value for value in values])


def _coerce_views(value: Any, index: int, reasons: _Reasons) -> float | None:
    """Return a JSON `value` as a number, or None for null and NaN. A non-number is None, and sets `reasons[index]`.

    A numeric string is converted. An existing reason is kept.
    """
    if type(value) is int:
        return value
    try:
        number: float | None = msgspec.convert(value, float | None, strict=False)
    except msgspec.ValidationError:
        reasons.setdefault(index, Reason.VIEWS_NOT_NUMERIC)
        return None
    return None if number is None or math.isnan(number) else number
