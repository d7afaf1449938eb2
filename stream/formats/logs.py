"""Records from logs: Apache's and nginx's, those in the W3C extended format, and Snowplow's enriched events."""

import re

import polars as pl

from pagecast.stream.core.reasons import Reason
from pagecast.stream.core.records import MAX_RECORD_BYTES, RECORD_SCHEMA, assign_reasons
from pagecast.stream.core.settings import Settings
from pagecast.stream.formats.column_roles import rank_columns
from pagecast.stream.formats.filters import apply_filters
from pagecast.stream.formats.timestamps import parse_timestamps

_ACCESS_LOG_LINE = re.compile(rb'[^"{]{0,500}(?:"" )?\[[^\[\]]{10,40}\][^"]{0,200}"(?:[^"\\]|\\.)*" \d{3}\b')
_SNOWPLOW_LINE = re.compile(rb"(?:[^\t]*\t){3}\d{4}-(?:[^\t]*\t){2}[a-z]")
_SNOWPLOW_FIELD_COUNT = 131
_SNOWPLOW_INDEXES = {"collector_time": 3, "event": 5, "page": 35, "agent": 77, "time": 124}
_W3C_FIELDS_DIRECTIVE = re.compile(rb"^#Fields:(.*)\n", re.MULTILINE)


def is_access_log_line(line: bytes) -> bool:
    """Return whether `line` is in the common or combined access log format."""
    return bool(_ACCESS_LOG_LINE.match(line))


def is_snowplow_line(line: bytes) -> bool:
    """Return whether `line` is a Snowplow enriched event in TSV."""
    return line.count(b"\t") == _SNOWPLOW_FIELD_COUNT - 1 and bool(_SNOWPLOW_LINE.match(line))


def is_w3c_header(line: bytes) -> bool:
    """Return whether `line` is the `#Fields:` directive of a W3C extended log that has a URI field."""
    return line.startswith(b"#Fields:") and b"cs-uri" in line


class W3cLogReader:
    """Reads one log in the W3C extended format of IIS and CloudFront, chunk by chunk.

    Attributes:
        _field_names: The fields of the latest `#Fields:` directive, which applies to all lines until the next.
    """

    def __init__(self, settings: Settings) -> None:
        """Create a reader that applies the filters of `settings`."""
        self._settings = settings
        self._field_names: list[str] = []

    def read_lines(self, data: bytes, first_line_number: int) -> pl.DataFrame:
        """Return the records of the log's next whole lines, in `RECORD_SCHEMA`, numbered from `first_line_number`.

        Times are read in UTC, whatever `settings.timezone` is. A `#Fields:` directive also applies to later calls.
        """
        tables = []
        line_number = first_line_number
        for index, part in enumerate(_W3C_FIELDS_DIRECTIVE.split(data)):
            if index % 2:  # The split alternates between sections and the directives' field lists.
                self._field_names = part.decode(errors="replace").split()
                line_number += 1
            elif part:
                tables.append(self._read_section(part.decode(errors="replace"), line_number))
                line_number += part.count(b"\n")
        return pl.concat(tables) if tables else RECORD_SCHEMA.to_frame()

    def _read_section(self, text: str, first_line_number: int) -> pl.DataFrame:
        """Return the records of lines that all have the current fields. Comments and blank lines are skipped."""
        line = pl.col("line")
        table = pl.DataFrame({"line": text.split("\n")})
        table = table.with_columns(position=first_line_number + pl.int_range(pl.len()))
        table = table.filter(line.str.contains(r"^\s*[^#\s]"))
        if table.is_empty():
            return RECORD_SCHEMA.to_frame()
        space_separated = line.str.extract_all(r'"(?:[^"]|"")*"|[^ ]+')
        cells = pl.when(line.str.contains("\t")).then(line.str.split("\t")).otherwise(space_separated)
        query = self._select_field("cs-uri-query").replace("-", None)
        table = table.with_columns(cells=cells).select(
            "position",
            length=line.str.len_bytes(),
            is_well_formed=pl.col("cells").list.len() == len(self._field_names),
            time=self._select_field("date") + " " + self._select_field("time"),
            page=pl.concat_str(self._select_role("page"), query, separator="?", ignore_nulls=True),
            agent=self._select_role("agent").str.replace_all(r"\+|%(25)?20", " "),
            status=self._select_role("status"),
            method=self._select_role("method"),
        )
        times_s = parse_timestamps(table["time"], "UTC", None)  # The format allows no other zone.
        return _create_records(table.with_columns(time=times_s), pl.col("is_well_formed"), self._settings)

    def _select_field(self, name: str) -> pl.Expr:
        """Return the expression for each line's value of the field `name`, which is null if the log lacks it."""
        return _select_cell(self._field_names.index(name) if name in self._field_names else None)

    def _select_role(self, role: str) -> pl.Expr:
        """Return the expression for each line's value of the field that fits `role` best, or for null if none does."""
        ranked = rank_columns(role, ["cs-uri-stem" if name == "cs-uri" else name for name in self._field_names])
        return _select_cell(ranked[0][1] if ranked else None)


def read_access_log(settings: Settings, data: bytes, first_line_number: int) -> pl.DataFrame:
    """Return the records of common or combined access log lines, in `RECORD_SCHEMA`.

    The format, with any text before the address or after the user agent, is:

        ADDRESS - USER [TIME] "METHOD PAGE PROTOCOL" STATUS BYTES "REFERRER" "AGENT"

    Args:
        settings: Supplies the filters, and the zone of times without an offset.
        data: Whole lines, each ending in a line feed.
        first_line_number: The `position` of the first line.
    """
    if b"\\" in data:
        data = data.replace(b"\\\\", b"%5C").replace(b'\\"', b"%22")
    indexes = list(range(6))
    cells = _split_lines(data, '"', indexes, first_line_number)
    if cells["1"].has_nulls() and b' "" [' in data:  # Apache logs an empty user name as "".
        cells = _split_lines(data.replace(b' "" [', b" - ["), '"', indexes, first_line_number)
    table = cells.select(
        "position",
        "length",
        request=pl.col("1").str.split_exact(" ", 1).struct.rename_fields(["method", "page"]),
        time=pl.col("0").str.split("[").list.last(),
        status=pl.col("2").str.slice(1, 3).cast(pl.Int16, strict=False),
        agent="5",
    ).unnest("request")
    distinct = table["time"].unique()
    distinct_s = parse_timestamps(distinct.str.split_exact("]", 0).struct[0], settings.timezone, None)
    times_s = table["time"].replace_strict(distinct, distinct_s, default=None, return_dtype=pl.Int64)
    return _create_records(table.with_columns(time=times_s), pl.col("status").is_not_null(), settings)


def read_snowplow_log(settings: Settings, data: bytes, first_line_number: int) -> pl.DataFrame:
    """Return the records of Snowplow TSV lines, in `RECORD_SCHEMA`, numbered from `first_line_number`.

    An event's time is its derived timestamp, or else the collector's. Both are read in UTC.
    """
    cells = _split_lines(data, "\t", [0, *_SNOWPLOW_INDEXES.values()], first_line_number)
    table = cells.select("position", "length", **{name: str(index) for name, index in _SNOWPLOW_INDEXES.items()})
    collector_times_s = parse_timestamps(table["collector_time"], "UTC", None)
    times_s = parse_timestamps(table["time"], "UTC", None).fill_null(collector_times_s)
    return _create_records(table.with_columns(time=times_s), pl.lit(collector_times_s.is_not_null()), settings)


def _select_cell(index: int | None) -> pl.Expr:
    """Return the expression for item `index` of the list column `cells`, unquoted, or for null if `index` is None."""
    if index is None:
        return pl.lit(None, pl.String)
    return pl.col("cells").list.get(index, null_on_oob=True).str.strip_chars('"')


def _split_lines(data: bytes, separator: str, indexes: list[int], first_line_number: int) -> pl.DataFrame:
    """Split each non-blank line of `data` at `separator`, without quoting, and keep the cells at ascending `indexes`.

    Returns:
        A string column for each index, named by it; the cells' total `length` in bytes; and the line's `position`.
    """
    header = separator.join(map(str, range(indexes[-1] + 1))) + "\n"
    cells = pl.read_csv(
        header.encode() + data,
        separator=separator,
        quote_char=None,
        infer_schema=False,
        truncate_ragged_lines=True,
        encoding="utf8-lossy",
        columns=list(map(str, indexes)),
    )
    cells = cells.with_columns(
        length=pl.sum_horizontal(pl.all().str.len_bytes()),
        position=pl.int_range(first_line_number, first_line_number + pl.len()),
    )
    if (cells["length"] > 40).all():  # No line is short enough to be blank.
        return cells
    return cells.filter([bool(line.strip()) for line in data.split(b"\n")[:-1]])


def _create_records(table: pl.DataFrame, is_well_formed: pl.Expr, settings: Settings) -> pl.DataFrame:
    """Convert parsed log lines to filtered raw events, and reject those that are too long or not `is_well_formed`.

    A malformed line's page is erased, since any of its cells may be a visitor's IP address.
    """
    table = table.with_columns(views=1.0, is_count=False, reason=pl.lit(None, pl.String))
    is_too_long = pl.col("length") > MAX_RECORD_BYTES
    table = assign_reasons(table, {Reason.RECORD_TOO_LONG: is_too_long, Reason.MALFORMED_LOG_LINE: ~is_well_formed})
    if table["reason"].null_count() < len(table):
        table = table.with_columns(page=pl.when(is_well_formed).then("page"))
    return apply_filters(table, settings)
