"""Inference of a table's layout from its column names and a sample of its rows."""

import re
from collections.abc import Sequence

import polars as pl

from pagecast.stream.core.errors import InputError, NotTrafficError
from pagecast.stream.core.settings import Settings
from pagecast.stream.formats import cells
from pagecast.stream.formats.column_roles import (
    ALL_USERS_PATTERN,
    FALLBACK_COUNT_RANK,
    OTHER_COUNT_RANK,
    PAGE_VIEWS_RANK,
    create_ambiguous_role_error,
    get_nested_rank,
    get_rank,
    normalize_name,
    quote_name,
    rank_columns,
)
from pagecast.stream.formats.filters import TRAITS, is_view_event
from pagecast.stream.formats.layout import OFFSET_UNIT_HOURS, Layout
from pagecast.stream.formats.locale_format import MISSING_VALUE_PATTERN

SAMPLE_CELL_COUNT = 20_000
_MAX_CLASSIFIED_VALUES = 200  # per column
_START_DATE = re.compile(r"(?i)(?:start date\W+|\b(?=\d{8}-\d{8}\b))(\d{4})-?(\d\d)-?(\d\d)")


class NoViewsColumnError(InputError):
    """A table appears to hold counts, but no column has a name that denotes views."""


def infer_layout_from_rows(
    columns: Sequence[str], rows: Sequence[Sequence[str]], settings: Settings, source_name: str, preamble: str = ""
) -> Layout:
    """Infer which columns of a table hold its pages, times and views.

    Args:
        columns: The column names.
        rows: The first rows, as text.
        settings: Supplies the columns that the user has named.
        source_name: The table's name, for error messages.
        preamble: The text above the header, which may give a start date.

    Raises:
        NotTrafficError: There is no time column, neither a page nor a views column, or no column that the user named.
        NoViewsColumnError: The table appears to hold counts, but has no views column.
        InputError: Several columns fit a role equally well.
    """
    return _LayoutInference(columns, rows, settings, source_name).infer_layout(preamble)


def infer_layout(table: pl.DataFrame, settings: Settings, source_name: str) -> Layout:
    """Infer which columns of `table` hold its pages, times and views, by `infer_layout_from_rows` on its first rows.

    Raises:
        InputError: As `infer_layout_from_rows` does.
    """
    sample = table.head(SAMPLE_CELL_COUNT // (table.width + 1) + 5)
    rows = [["" if cell is None else str(cell).strip() for cell in row] for row in sample.iter_rows()]
    return infer_layout_from_rows(table.columns, rows, settings, source_name)


class _LayoutInference:
    """Assigns roles to the columns of one table. Columns are identified by index throughout.

    Attributes:
        _values: For each column, its non-empty cells in the sample.
        _role_indexes: The column of each role that has been assigned so far.
        _may_have_more_rows: Whether the table probably continues after the sample.
    """

    def __init__(
        self, columns: Sequence[str], rows: Sequence[Sequence[str]], settings: Settings, source_name: str
    ) -> None:
        """Store the sample `rows` by column, and assign the roles whose columns `settings` names.

        A name that matches no column raises `NotTrafficError`, and one that matches several `InputError`.
        """
        self._columns = columns
        self._source_name = source_name
        self._may_have_more_rows = len(rows) == 1 or 2 * len(rows) * len(columns) > SAMPLE_CELL_COUNT
        self._values = [
            [row[index] for row in rows if index < len(row) and row[index]] for index in range(len(columns))
        ]
        self._role_indexes = {role: self._find_named_column(role, name) for role, name in settings.named_fields.items()}

    def infer_layout(self, preamble: str) -> Layout:
        """Assign the remaining roles and return the layout. `preamble` is the text above the header.

        Raises:
            InputError: As `infer_layout_from_rows` does.
        """
        if layout := self._infer_date_columns_layout():
            return layout
        start_date = self._assign_time(preamble)
        numeric = [index for index in self._list_unassigned() if self._is_numeric(index)]
        page_candidates = [index for index in self._list_unassigned() if index not in numeric or self._is_id(index)]
        self._assign_by_name("page", page_candidates)
        wide_indexes = self._assign_views([index for index in numeric if index in self._list_unassigned()])
        has_counts = bool(wide_indexes) or "views" in self._role_indexes
        if has_counts:
            self._assign_segment()
        if not wide_indexes and "page" not in self._role_indexes:
            self._assign_page_by_values()
        if not has_counts:
            for trait in TRAITS:
                self._assign_by_name(trait, self._list_unassigned())
                self._assign_by_last_key(trait, self._list_unassigned())
        return Layout(self._columns, self._role_indexes, wide_indexes, start_date)

    def _infer_date_columns_layout(self) -> Layout | None:
        """Return the layout of a wide table with a column for each time, or None if the table is of another kind.

        For such a table it assigns the page role, or raises `InputError` if several columns fit that role equally well.
        """
        columns = self._columns
        date_indexes = [index for index in self._list_unassigned() if cells.is_date(columns[index])]
        if not date_indexes or self._role_indexes.keys() & {"time", "views"}:
            return None
        has_row_times = get_rank("time", columns[0]) is not None and self._matches_mostly(0, cells.DATE)
        if has_row_times or not all(map(self._is_numeric, date_indexes)):
            return None
        other_indexes = [index for index in self._list_unassigned() if index not in date_indexes]
        text_indexes = [index for index in other_indexes if not self._is_numeric(index)]
        self._assign_by_name("page", text_indexes or other_indexes)
        if "page" not in self._role_indexes and text_indexes:
            url_indexes = self._select_matching(text_indexes, cells.URL)
            self._role_indexes["page"] = self._require_single("page", url_indexes or text_indexes)
        return Layout(columns, self._role_indexes, date_indexes)

    def _assign_time(self, preamble: str) -> str | None:
        """Assign the time role, and the roles "year", "month" and "time_of_day" if the time is split over columns.

        Returns:
            The start date in `preamble`, as YYYYMMDD, if the times are offsets from it; otherwise None.

        Raises:
            NotTrafficError: No column holds dates or timestamps.
            InputError: Several columns fit equally well.
        """
        roles = self._role_indexes
        small_number_indexes = self._select_matching(range(len(self._columns)), cells.SMALL_NUMBER)
        small_numbers = {self._get_normalized_name(index): index for index in small_number_indexes}
        offset_indexes = [index for name, index in small_numbers.items() if name in OFFSET_UNIT_HOURS]
        if offset_indexes and (start_dates := _START_DATE.findall(preamble)):
            roles["time"] = offset_indexes[-1]
            return "".join(start_dates[-1])
        unassigned = self._list_unassigned()
        date_indexes = self._select_matching(unassigned, cells.DATE)
        unix_time_indexes = self._select_matching(unassigned, cells.UNIX_TIME)
        self._assign_by_name("time", date_indexes + unix_time_indexes)
        if "time" not in roles and date_indexes:
            roles["time"] = self._require_single("time", date_indexes)
        if "time" not in roles and small_numbers.keys() >= {"year", "month", "day"}:
            roles.update(time=small_numbers["day"], year=small_numbers["year"], month=small_numbers["month"])
        self._assign_by_name("time", unassigned)
        self._assign_by_last_key("time", unix_time_indexes)
        self._validate_time_column(unassigned)
        self._assign_time_of_day()
        return None

    def _validate_time_column(self, candidates: list[int]) -> None:
        """Raise `NotTrafficError` if there is no time column, or if it holds months or small numbers.

        Args:
            candidates: The columns that were considered. Without a time column, the error names one that holds months.
        """
        time_index = self._role_indexes.get("time")
        if month_indexes := self._select_matching(candidates if time_index is None else [time_index], cells.MONTH):
            name = quote_name(self._columns[month_indexes[0]])
            raise NotTrafficError(f"In {self._source_name}, {name} holds months. Export it by day or hour.")
        if time_index is None:
            raise NotTrafficError(
                f"{self._source_name} has no time column. Export it by date, or name one with --time-field."
            )
        values = self._values[time_index]
        if values and all(map(cells.SMALL_NUMBER.match, values)) and "year" not in self._role_indexes:
            name = quote_name(self._columns[time_index])
            raise NotTrafficError(f"In {self._source_name}, {name} holds numbers such as {values[0]}, and not dates.")

    def _assign_time_of_day(self) -> None:
        """If the time column has only dates, assign the role "time_of_day" to the first column of hours or times."""
        values = self._values[self._role_indexes["time"]]
        if any(re.search(r"\d:(?!00:00$|00$)\d\d", value) or cells.UNIX_TIME.match(value) for value in values):
            return
        for index in self._list_unassigned():
            name = self._get_normalized_name(index)
            has_hours = name in ("hour", "hourofday", "stunde") and self._is_numeric(index)
            has_time_name = name in ("time", "hour", "timeofday", "uhrzeit", "zeit")
            if has_hours or (has_time_name and self._matches_mostly(index, cells.TIME_OF_DAY)):
                self._role_indexes.setdefault("time_of_day", index)

    def _assign_views(self, numeric: list[int]) -> list[int]:
        """Assign the views role, unless the table is wide or holds raw events.

        Counts that may include events other than page views also get the role "event", if a column fits it.

        Args:
            numeric: The unassigned numeric columns.

        Returns:
            The columns of views if the table has one for each page; otherwise an empty list.

        Raises:
            NoViewsColumnError: The table appears to hold counts, but has no views column.
            InputError: Several columns fit equally well.
        """
        roles = self._role_indexes
        columns = self._columns
        if "views" in roles:
            return []
        times = self._values[roles["time"]] + (self._values[roles["time_of_day"]] if "time_of_day" in roles else [])
        seconds = set(map(cells.get_second_of_minute, times))
        has_irregular_times = len(seconds) > 1  # This is typical of raw events, and rare in counts.
        candidates = self._rank_views_candidates(numeric, has_irregular_times)
        numeric = [
            index for index in numeric if columns[index] and self._values[index] and not self._is_calendar(index)
        ]
        has_url_names = any(cells.URL.match(columns[index]) for index in numeric)
        if candidates and not has_url_names:
            best_rank = candidates[0][0]
            if best_rank != FALLBACK_COUNT_RANK or len(numeric) <= 2:
                roles["views"] = self._require_single(
                    "views", [index for rank, index in candidates if rank == best_rank]
                )
                if best_rank >= OTHER_COUNT_RANK:  # The counts may include clicks and scrolls.
                    unassigned = self._list_unassigned()
                    event_indexes = [index for index in unassigned if any(map(is_view_event, self._values[index]))]
                    self._assign_by_name("event", event_indexes)
                return []
        data_indexes = [index for index in self._list_unassigned() if not self._is_calendar(index)]
        has_text = not all(map(self._is_numeric, data_indexes))
        if "page" not in roles and numeric and (has_url_names or not (has_text or has_irregular_times)):
            return [index for index in data_indexes if columns[index] and self._is_numeric(index)]
        count_indexes = [index for index in numeric if not self._is_id(index)]
        has_request_fields = any(rank_columns(trait, columns) for trait in ("status", "method", "agent"))
        has_regular_times = seconds == {0} and (len(times) > 2 or all(map(cells.is_date_only, times)))
        if count_indexes and has_regular_times and not has_request_fields and "time_of_day" not in roles:
            names = ", ".join(quote_name(columns[index]) for index in count_indexes[:6])
            raise NoViewsColumnError(
                f"{self._source_name} appears to be a table of counts, but has no views column. "
                f"Specify one of {names} with --views-field."
            )
        return []

    def _rank_views_candidates(self, numeric: list[int], has_irregular_times: bool) -> list[tuple[int, int]]:
        """Return (rank, index) for each unassigned column that may hold the views, best first.

        Args:
            numeric: The unassigned numeric columns.
            has_irregular_times: Whether the times fall on different seconds of the minute, as raw events do.
        """
        unassigned = self._list_unassigned()
        # Among other numbers, and without Prophet's `ds`, `y` is a click's coordinate.
        is_y_coordinate = self._get_normalized_name(self._role_indexes["time"]) != "ds" and len(numeric) > 1
        # A raw event may have a `value`, or its visitor's number of `visits`.
        may_be_raw_events = has_irregular_times and "page" in self._role_indexes
        candidates = []
        for rank, index in rank_columns("views", self._columns):
            name = self._get_normalized_name(index)
            if index not in unassigned or (name == "y" and is_y_coordinate):
                continue
            is_explicit_count = rank < OTHER_COUNT_RANK or name in ("count", "eventcount", "hits", "requests", "y")
            if (index in numeric or rank == PAGE_VIEWS_RANK) and (is_explicit_count or not may_be_raw_events):
                candidates.append((rank, index))
        return candidates

    def _assign_segment(self) -> None:
        """Assign the role "segment" to a column that separates the counts of "All Users" from those of subsets."""
        for index in self._list_unassigned():
            name = self._get_normalized_name(index)
            has_segment_name = re.fullmatch("segment(name)?|comparison|audience(name)?|vergleich", name)
            if has_segment_name and any(re.match(ALL_USERS_PATTERN, value) for value in self._values[index]):
                self._role_indexes.setdefault("segment", index)

    def _assign_page_by_values(self) -> None:
        """Assign the page role to the column of URLs, or else to the text column that distinguishes rows of one time.

        Counts that have neither are one series, and get no page column.

        Raises:
            NotTrafficError: There is neither a column of URLs nor a views column.
            InputError: Several columns fit equally well.
        """
        roles = self._role_indexes
        text_indexes = [index for index in self._list_unassigned() if self._may_hold_pages(index)]
        time_parts = [self._values[roles[part]] for part in ("year", "month", "time", "time_of_day") if part in roles]
        times = list(zip(*time_parts, strict=False))
        if url_indexes := self._select_matching(text_indexes, cells.URL):
            roles["page"] = self._require_single("page", url_indexes)
        elif "views" not in roles:
            raise NotTrafficError(
                f"{self._source_name} has no page column and no views column. Specify one with --page-field."
            )
        elif len(set(times)) < 0.9 * len(times):
            if varying_indexes := [index for index in text_indexes if len(set(self._values[index])) > 1]:
                roles["page"] = self._require_single("page", varying_indexes)
        elif len(text_indexes) == 1 and len(set(self._values[text_indexes[0]])) == 1 and self._may_have_more_rows:
            roles["page"] = text_indexes[0]  # Later rows may have other pages.

    def _assign_by_name(self, role: str, candidates: list[int]) -> None:
        """Assign `role`, if it is unassigned, to the one of `candidates` whose name fits it best, if any does.

        Raises:
            InputError: Several fit equally well. For a trait, the first is taken instead.
        """
        ranked = [(rank, index) for rank, index in rank_columns(role, self._columns) if index in candidates]
        if ranked and role not in self._role_indexes:
            best_indexes = [index for rank, index in ranked if rank == ranked[0][0]]
            self._role_indexes[role] = best_indexes[0] if role in TRAITS else self._require_single(role, best_indexes)

    def _assign_by_last_key(self, role: str, candidates: list[int]) -> None:
        """Assign `role`, if it is unassigned, to the one of `candidates` whose dotted name has the best last key."""
        ranks = ((get_nested_rank(role, self._columns[index].split(".")), index) for index in candidates)
        if ranked := [(rank, index) for rank, index in ranks if rank is not None]:
            self._role_indexes.setdefault(role, min(ranked)[1])

    def _require_single(self, role: str, candidates: list[int]) -> int:
        """Return the only column in `candidates`, or raise `InputError` if there are several for `role`."""
        names = [self._columns[index] for index in candidates]
        if len(set(names)) < len(names):
            raise InputError(f"{self._source_name} has {len(names)} columns named {quote_name(names[0])}. Keep one.")
        if len(candidates) > 1:
            raise create_ambiguous_role_error(role, names, self._source_name)
        return candidates[0]

    def _find_named_column(self, role: str, name: str) -> int:
        """Return the index of the column `name` that the user gave for `role`: an exact match, or a normalized one.

        Raises:
            NotTrafficError: No column matches.
            InputError: Several columns match.
        """
        matches = [index for index, column in enumerate(self._columns) if column == name]
        if not matches and (normalized := normalize_name(name)):
            matches = [index for index, column in enumerate(self._columns) if normalize_name(column) == normalized]
        if not matches:
            names = ", ".join(quote_name(column) for column in self._columns[:12])
            raise NotTrafficError(f"{self._source_name} has no column {name!r} for --{role}-field. It has {names}.")
        return self._require_single(role, matches)

    def _list_unassigned(self) -> list[int]:
        """Return the indexes of the columns that have no role yet."""
        assigned = set(self._role_indexes.values())
        return [index for index in range(len(self._columns)) if index not in assigned]

    def _get_normalized_name(self, index: int) -> str:
        """Return the name of column `index`, in lower case and without spaces and punctuation."""
        return normalize_name(self._columns[index])

    def _select_matching(self, indexes: Sequence[int], pattern: re.Pattern[str]) -> list[int]:
        """Return those of the columns `indexes` in which at least half of the sampled values match `pattern`."""
        return [index for index in indexes if self._matches_mostly(index, pattern)]

    def _matches_mostly(self, index: int, pattern: re.Pattern[str]) -> bool:
        """Return whether column `index` has values, and at least half of the sampled ones match `pattern`."""
        values = self._values[index][:_MAX_CLASSIFIED_VALUES]
        return 2 * sum(bool(pattern.match(value)) for value in values) >= len(values) > 0

    def _is_numeric(self, index: int) -> bool:
        """Return whether at least half of the sampled values of column `index` are numbers. An empty column is."""
        sample = self._values[index][:_MAX_CLASSIFIED_VALUES]
        values = [value for value in sample if not re.match(MISSING_VALUE_PATTERN, value)]
        return 2 * sum(bool(cells.NUMBER.match(value)) for value in values) >= len(values)

    def _is_id(self, index: int) -> bool:
        """Return whether the name of column `index` says that its numbers are ids and not counts, as `page_id` does.

        A column named page, article or path counts too.
        """
        has_id_suffix = bool(re.search(r"(?i)(^|\W|_|unique)id$", self._columns[index]))
        return has_id_suffix or self._get_normalized_name(index) in ("page", "article", "path")

    def _is_calendar(self, index: int) -> bool:
        """Return whether column `index` only repeats the time or the row order, as a weekday or a row number does."""
        if self._get_normalized_name(index) in ("row", "index", "unnamed0", "weekday", "dayofweek", "dayname"):
            return True
        return self._columns[index].lower() in ("day", "week", "month", "year") and len(set(self._values[index])) < 54

    def _may_hold_pages(self, index: int) -> bool:
        """Return whether column `index` is text other than referrers, visitors' addresses, quantities or dates."""
        if self._is_numeric(index) or self._is_calendar(index) or "refer" in self._columns[index].lower():
            return False
        patterns = (cells.VISITOR_ADDRESS, cells.QUANTITY, cells.DATE)
        return not any(self._matches_mostly(index, pattern) for pattern in patterns)
