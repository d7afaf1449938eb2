"""The layout of a table: which columns hold its pages, times and views, and how its cells become records.

A table is long (a row for each count or event), or wide, with a column for each page or for each time.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import polars as pl

from pagecast.stream.core.reasons import Reason
from pagecast.stream.core.records import DEFAULT_PAGE, assign_reason
from pagecast.stream.core.settings import Settings
from pagecast.stream.formats.column_roles import (
    ALL_USERS_PATTERN,
    FALLBACK_COUNT_RANK,
    PAGE_VIEWS_RANK,
    TOTAL_LABEL_PATTERN,
    get_rank,
    normalize_name,
    quote_name,
)
from pagecast.stream.formats.filters import TRAITS, apply_filters, split_request_lines
from pagecast.stream.formats.locale_format import LocaleFormat
from pagecast.stream.formats.timestamps import parse_midnight_dates, parse_timestamps, resolve_repeated_hours

# The unit of each Google Analytics column that gives times as offsets from a start date.
OFFSET_UNIT_HOURS = {"nthday": 24, "dayindex": 24, "nthhour": 1, "hourindex": 1}

type LayoutRank = tuple[bool, int, bool]


@dataclass(frozen=True)
class Layout:
    """The roles of a table's columns.

    Attributes:
        columns: The names of all columns.
        role_indexes: The column index of each role that has one: "page", "time", "views", "segment", the `TRAITS`,
            and "year", "month" and "time_of_day", which are parts of the time.
        wide_indexes: The indexes of a wide table's columns of views. Empty for a long table.
        start_date: The date, as YYYYMMDD, if the times are offsets from it in days or hours.
    """

    columns: Sequence[str]
    role_indexes: dict[str, int]
    wide_indexes: list[int] = field(default_factory=list)
    start_date: str | None = None

    @property
    def used_indexes(self) -> list[int]:
        """The indexes of the columns that must be read, in ascending order."""
        return sorted({*self.role_indexes.values(), *self.wide_indexes})

    @property
    def has_counts(self) -> bool:
        """Whether the table holds counts, and not raw events."""
        return "views" in self.role_indexes or bool(self.wide_indexes)

    @property
    def rank(self) -> LayoutRank:
        """The key by which the best of a file's tables is chosen, lowest first.

        It is whether the time column has an unknown name, the rank of the views column, and whether there is no page.
        """
        has_unknown_time = "time" in self.role_indexes and self._get_rank("time") is None and self.start_date is None
        views_rank = self._get_rank("views") if "views" in self.role_indexes else None
        if views_rank is None:
            views_rank = FALLBACK_COUNT_RANK + 2
        return has_unknown_time, views_rank, "page" not in self.role_indexes

    def get_column_name(self, role: str) -> str:
        """Return the name of the column that has `role`, which must be in `role_indexes`."""
        return self.columns[self.role_indexes[role]]

    def describe_views_source(self) -> str | None:
        """Return a phrase that tells the user which columns are read as views, or None if that is obvious."""
        if self.wide_indexes:
            return f"a column for each {'page' if 'time' in self.role_indexes else 'time'}"
        has_unused_columns = len(self.columns) > len(self.role_indexes)
        if "views" in self.role_indexes and self._get_rank("views") != PAGE_VIEWS_RANK and has_unused_columns:
            return f"the column {quote_name(self.get_column_name('views'))}"
        return None

    def to_long_table(self, cells: pl.DataFrame) -> pl.DataFrame:
        """Return a row for each count or event, with `position` and a column for each role. Values are not parsed.

        The parts of a time are joined, and a table without pages gets `DEFAULT_PAGE`.

        Args:
            cells: The columns of `used_indexes`, each named by its index, and `position`.
        """
        table = cells.select("position", **{role: str(index) for role, index in self.role_indexes.items()})
        table = self._join_time_parts(table)
        if self.wide_indexes:
            table = self._unpivot_views(table, cells)
        return table if "page" in table else table.with_columns(page=pl.lit(DEFAULT_PAGE))

    def parse_records(self, table: pl.DataFrame, settings: Settings, locale_format: LocaleFormat) -> pl.DataFrame:
        """Parse and filter `table`, a result of `to_long_table`, and return its rows in `RECORD_SCHEMA`.

        It updates `locale_format`. A time column whose name ends in "tstamp" is read in UTC, not in
        `settings.timezone`.

        Raises:
            AmbiguousFormatError: `locale_format` cannot resolve the format of the dates or numbers.
        """
        is_count = "views" in table
        timezone = settings.timezone
        if "time" in self.role_indexes and self._get_normalized_name("time").endswith("tstamp"):
            timezone = "UTC"  # Snowplow's times have no offset.
        table = table.with_columns(pl.col(name).cast(pl.String) for name in ("page", *TRAITS) if name in table)
        times_s = parse_timestamps(table["time"], timezone, locale_format)
        times_s = resolve_repeated_hours(times_s, table["time"], table["page"] if is_count else None, timezone)
        views: pl.Series | float = 1.0
        has_invalid_views: pl.Series | bool = False
        if is_count:
            views, has_invalid_views = locale_format.parse_views(table["views"])
        reason: pl.Expr = pl.when(pl.lit(has_invalid_views)).then(pl.lit(Reason.VIEWS_NOT_NUMERIC.value))
        if "segment" in table:
            is_subset = ~pl.col("segment").cast(pl.String).str.contains(ALL_USERS_PATTERN)
            reason = pl.when(is_subset, times_s.is_not_null()).then(pl.lit(Reason.SEGMENT.value)).otherwise(reason)
        if is_count and (dates := parse_midnight_dates(table["time"])) is not None:
            table = table.with_columns(day=dates)
        table = table.with_columns(time=times_s, views=views, is_count=is_count, reason=reason)
        if is_count:
            table = self._filter_totals(table, locale_format).with_columns(is_event_count="event" in table)
        elif table["page"].str.contains(" HTTP/", literal=True).any():
            table = split_request_lines(table)
        is_generic_series = is_count and not self.wide_indexes and self._get_normalized_name("views") in ("y", "value")
        return apply_filters(table, settings, require_integer_views=not is_generic_series)

    def _join_time_parts(self, table: pl.DataFrame) -> pl.DataFrame:
        """Return `table` with its `year`, `month` and `time_of_day` columns, or `start_date`, merged into `time`."""
        if "year" in table:
            parts = pl.col("year", "month", "time").cast(pl.String).str.strip_chars().str.strip_suffix(".0")
            table = table.with_columns(time=pl.concat_str(parts, separator="-")).drop("year", "month")
        if "time_of_day" in table:
            time_of_day = pl.col("time_of_day").cast(pl.String).str.strip_chars().str.replace(r"^(\d\d?)$", "$1:00")
            date = pl.col("time").cast(pl.String).str.strip_chars().str.strip_suffix(" 00:00:00")
            date = date.str.replace(r"^(\d{4})(\d\d)(\d\d)$", "$1-$2-$3")
            table = table.with_columns(time=date + " " + time_of_day).drop("time_of_day")
        if self.start_date:
            unit_hours = OFFSET_UNIT_HOURS[self._get_normalized_name("time")]
            offset = pl.duration(hours=unit_hours * pl.col("time").cast(pl.Int16, strict=False).cast(pl.Int64))
            start = pl.lit(self.start_date).str.to_date("%Y%m%d", strict=False).cast(pl.Datetime)
            table = table.with_columns(time=start + offset)
        return table

    def _unpivot_views(self, table: pl.DataFrame, cells: pl.DataFrame) -> pl.DataFrame:
        """Repeat each row of `table` for each wide column of `cells`, whose name is its `page` or its `time`."""
        columns = [cells[str(index)] for index in self.wide_indexes]
        dtype = columns[0].dtype if len({column.dtype for column in columns}) == 1 else pl.String
        column_names = pl.Series([self.columns[index] for index in self.wide_indexes])
        cell_indexes = pl.int_range(len(columns) * len(table), eager=True)
        row_count = max(len(table), 1)
        table = table[cell_indexes % row_count].with_columns(
            column_names.gather(cell_indexes // row_count).alias("page" if "time" in table else "time"),
            views=pl.concat([column.cast(dtype) for column in columns], rechunk=True),
        )
        return table.sort("position", maintain_order=True)

    def _filter_totals(self, table: pl.DataFrame, locale_format: LocaleFormat) -> pl.DataFrame:
        """Set `Reason.TOTAL` on the counts that are totals. A long table's labels are added to `locale_format`."""
        short_pages = table["page"].filter(table["page"].str.len_bytes().is_between(3, 14)).unique()
        labels = short_pages.filter(short_pages.str.contains(TOTAL_LABEL_PATTERN))
        if labels.is_empty():
            return table
        if not self.wide_indexes:
            locale_format.total_labels |= set(labels)
            return filter_matching_totals(table, set(labels))
        if table["page"].n_unique() == 1 and "page" not in self.role_indexes:
            return table
        return assign_reason(table, pl.col("page").is_in(labels.implode()), Reason.TOTAL)

    def _get_rank(self, role: str) -> int | None:
        """Return how well the name of the column with `role` fits it (0 is best), or None for an unknown name."""
        return get_rank(role, self.get_column_name(role))

    def _get_normalized_name(self, role: str) -> str:
        """Return the name of the column with `role`, in lower case and without spaces and punctuation."""
        return normalize_name(self.get_column_name(role))


def filter_matching_totals(table: pl.DataFrame, total_labels: set[str]) -> pl.DataFrame:
    """Set `Reason.TOTAL` on each row whose page is in `total_labels` and whose views equal the other pages' sum.

    The sum is over the rows with the same time, and is required because "Total" may also be a real page. A labelled
    row without a time is always a total. A table with a single page is returned unchanged.
    """
    if not total_labels or table["page"].n_unique() == 1:
        return table
    views = pl.col("views")
    is_sum = (2 * views == views.sum().over("time")) | pl.col("time").is_null()
    return assign_reason(table, pl.col("page").is_in(total_labels) & is_sum, Reason.TOTAL)
