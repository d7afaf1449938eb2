"""The hierarchy of series: which page has which row of the state, its section, and which page is evicted."""

import zlib

import numpy as np
import polars as pl

from pagecast.models.calendar import DAYS_PER_WEEK
from pagecast.models.config import ModelConfig
from pagecast.models.state import OTHER_ROW, SITE_ROW, SectionState, State
from pagecast.models.types import Floats, Ints, Records
from pagecast.stream.core.name_index import NameIndex, compact_strings, find_positions
from pagecast.stream.core.outputs import OTHER_NAME, SITE_NAME
from pagecast.stream.state.snapshot import Snapshot

FIRST_PAGE_ROW = OTHER_ROW + 1
INACTIVE_AFTER_DAYS = 4 * DAYS_PER_WEEK
MAX_SECTIONS = 2000
_SECTION_PATTERN = r"^((?:\w+://[^/]*)?/?[^/]+/)"
_SECTION_ARRAY_PREFIX = "section_"


def extract_sections(pages: pl.Series) -> pl.Series:
    """Return each page's section, which is its name through its first directory, such as `/docs/`; or null."""
    return pages.str.extract(_SECTION_PATTERN)


class SeriesTable:
    """The state arrays, and the names of their rows. Rows `SITE_ROW` and `OTHER_ROW` are aggregates; the rest, pages.

    Attributes:
        max_pages: The maximum number of page rows.
        state: The state of all series. It is replaced when rows are added.
        sections: The state of all sections. It is replaced when sections are added.
        section_names: The name of each row of `sections`.
    """

    def __init__(self, config: ModelConfig, max_pages: int) -> None:
        self.max_pages = max_pages
        self.state = State.create_empty(FIRST_PAGE_ROW, config)
        self.sections = SectionState.create_empty(1)
        self.section_names = pl.Series("page", [None], pl.String)
        self._config = config
        self._allocated_state = self.state  # `state` is a view of its first rows.
        # The site's name is null here, so that no page can be mapped to its row.
        self._name_index = NameIndex(pl.Series("page", [None, OTHER_NAME], pl.String))

    @property
    def names(self) -> pl.Series:
        """The name of each row of `state`; null for the site and for a removed page."""
        return self._name_index.names

    @property
    def free_row_count(self) -> int:
        """How many more pages can be added without eviction."""
        return max(self.max_pages + FIRST_PAGE_ROW - len(self.names), 0)

    def get_arrays(self) -> dict[str, Records]:
        """Return the state arrays by snapshot name, without copying them."""
        sections = {_SECTION_ARRAY_PREFIX + name: array for name, array in self.sections._asdict().items()}
        return self.state._asdict() | sections

    def restore_state(self, snapshot: Snapshot) -> None:
        """Replace all names and arrays with the snapshot's. The arrays are moved out of `snapshot`.

        Raises:
            IncompatibleStateError: An array is missing, or does not match today's type or shape.
        """
        self._name_index = NameIndex(snapshot.tables["names"].to_series())
        self.section_names = snapshot.tables["sections"].to_series()
        self.state = State._make(
            snapshot.pop_array(name, array.dtype, (len(self.names), *array.shape[1:]))
            for name, array in self.state._asdict().items()
        )
        self._allocated_state = self.state
        self.sections = SectionState._make(
            snapshot.pop_array(_SECTION_ARRAY_PREFIX + name, array.dtype, (len(self.section_names),))
            for name, array in self.sections._asdict().items()
        )

    def find_rows(self, names: pl.Series) -> Ints:
        """Return the row of each of `names`, or -1."""
        return self._name_index.find_indices(names)

    def get_names(self, rows: Ints) -> list[str]:
        """Return the name of each of `rows`, with `(site)` for the site."""
        return self.names.gather(rows).fill_null(SITE_NAME).to_list()

    def start_aggregate(self, row: int, bucket: int) -> None:
        """Start the series `(site)` or `(other)` at `bucket`, unless it has started earlier."""
        assert row in (SITE_ROW, OTHER_ROW)
        summary = self.state.series_summary
        if not summary["in_use"][row] or bucket < summary["first_bucket"][row]:
            self._start_series(np.array([row]), bucket)

    def add_pages(self, names: pl.Series, first_buckets: Ints | int) -> Ints:
        """Append a row for each of the new `names`, which must fit in `free_row_count`, and return the rows."""
        old_row_count = len(self.names)
        row_count = old_row_count + len(names)
        if row_count > len(self._allocated_state.series_summary):
            self._reallocate_state(max(row_count, min(2 * old_row_count, self.max_pages + FIRST_PAGE_ROW)))
        self.state = self._allocated_state.select_rows(slice(row_count))
        self._name_index.add_names(names)
        rows = np.arange(old_row_count, row_count)
        self._start_series(rows, first_buckets)
        self._index_names(rows)
        return rows

    def replace_pages(self, names: pl.Series, views: Floats, active_rows: Ints, bucket: int) -> Ints:
        """Give each new page the row of a page whose priority is below the new page's views.

        A page's priority is twice its mean count, decaying while it has no views, and at least 1. It is 0 if the page
        is idle and has had one view ever, or is inactive. So a flood of one-view pages evicts only its own kind.
        An evicted page's state is erased. A page with an open impulse or alarm is never evicted.

        Args:
            names: The new pages, at least one, in descending order of `views`.
            views: Their views in `bucket`.
            active_rows: The existing pages that have views in `bucket`.
            bucket: The bucket that is about to close.

        Returns:
            The row of each new page, or -1.
        """
        summary = self.state.series_summary
        idle_buckets = bucket - summary["last_active_bucket"]
        idle_buckets[active_rows] = 0
        is_inactive = idle_buckets > INACTIVE_AFTER_DAYS * self._config.buckets_per_day
        is_expendable = (idle_buckets > 0) & ((summary["total_views"] <= 1) | is_inactive)
        mean_views = summary["total_views"] / np.maximum(summary["active_buckets"], 1)
        priorities = np.where(is_expendable, 0, np.maximum(2 * mean_views / (1 + idle_buckets), 1))
        is_evictable = (priorities < views[0]) & (summary["first_bucket"] < bucket)
        # A page keeps its row while it has an impulse to end or an incident to resolve.
        is_evictable &= (self.state.impulses["sign"] == 0) & (self.state.alarms["sign"] == 0)
        is_evictable[:FIRST_PAGE_ROW] = False
        rows = np.full(len(names), -1)
        candidates = np.flatnonzero(is_evictable)
        if not len(candidates):
            return rows
        sort_keys = {
            "is_needed": ~is_expendable[candidates],
            "recency": -idle_buckets[candidates],
            "mean_views": mean_views[candidates],
            "page": self.names.gather(candidates),
        }
        ranking = pl.DataFrame(sort_keys | {"row": candidates}).bottom_k(len(names), by=list(sort_keys))
        eviction_order = ranking.sort(list(sort_keys))["row"].to_numpy()
        admitted = np.flatnonzero(views[: len(eviction_order)] > priorities[eviction_order])
        freed_rows = eviction_order[admitted]
        rows[admitted] = freed_rows
        self.state.assign_rows(freed_rows, State.create_empty(1, self._config))
        self._name_index.replace_names(freed_rows, names.gather(admitted))
        self._start_series(freed_rows, bucket)
        self._index_names(freed_rows)
        return rows

    def rename_pages(self, new_names: dict[str, str | None]) -> None:
        """Give each page that is a key of `new_names` its value, which no page may have yet, and keep its state.

        None removes the page. Its row then has a null name and empty state, until eviction reuses it.
        """
        names = compact_strings(self.names.replace(new_names))
        removed_rows = (names.is_null() & self.names.is_not_null()).arg_true().to_numpy()
        self.state.assign_rows(removed_rows, State.create_empty(1, self._config))
        self._name_index = NameIndex(names)

    def _reallocate_state(self, capacity: int) -> None:
        """Grow the arrays to `capacity` rows, one array at a time, so that memory never holds the state twice."""
        row_count = len(self.names)
        for name in State._fields:
            old = getattr(self._allocated_state, name)
            new = np.zeros((capacity, *old.shape[1:]), old.dtype)
            new[:row_count].view(np.uint8)[...] = old[:row_count].view(np.uint8)
            self._allocated_state = self._allocated_state._replace(**{name: new})
            self.state = self._allocated_state.select_rows(slice(row_count))

    def _index_names(self, rows: Ints) -> None:
        """If alarms are on, store the name hash and section of `rows`. Sections beyond `MAX_SECTIONS` get no row.

        A new section is appended to `sections` and `section_names`. A page whose section has no row gets section 0.
        """
        if not self._config.false_alarm_rate or not len(rows):
            return
        summary = self.state.series_summary
        summary["name_hash"][rows] = [zlib.crc32(name.encode()) for name in self.get_names(rows)]
        sections = extract_sections(self.names.gather(rows))
        distinct = sections.drop_nulls().unique(maintain_order=True)
        new_names = distinct.filter(find_positions(distinct, self.section_names) < 0)
        new_names = new_names.head(MAX_SECTIONS - len(self.section_names))
        if len(new_names):
            self.section_names = pl.concat([self.section_names, compact_strings(new_names)], rechunk=True)
            pairs = zip(self.sections, SectionState.create_empty(len(new_names)), strict=True)
            self.sections = SectionState._make(map(np.concatenate, pairs))
        summary["section"][rows] = find_positions(sections, self.section_names).clip(0)

    def _start_series(self, rows: Ints, first_buckets: Ints | int) -> None:
        """Mark `rows` as in use from `first_buckets` on."""
        summary = self.state.series_summary
        summary["in_use"][rows] = True
        summary["first_bucket"][rows] = first_buckets
        summary["last_active_bucket"][rows] = first_buckets
