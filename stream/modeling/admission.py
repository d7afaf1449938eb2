"""Mapping the counts of closing buckets to rows of the state, and admitting new pages."""

import numpy as np
import polars as pl

from pagecast.models.state import OTHER_ROW
from pagecast.models.types import Ints
from pagecast.stream.core.name_index import NameIndex
from pagecast.stream.modeling.series_table import FIRST_PAGE_ROW, SeriesTable


class RowAssignment:
    """Counts that are scheduled to close, as arrays in bucket order.

    Each name is looked up once, and then has a page id: its row at that time, or for a new page a number past the last
    row. New pages get their rows at once while rows are free, and after that bucket by bucket, through eviction.
    The constructor already mutates `series`: it adds the pages that fit, and starts `(other)` if `counts` has it.

    Attributes:
        counts: The counts, in their original order.
        order: The permutation that sorts `counts` by bucket.
        buckets: Each count's bucket.
        rows: Each count's row of the state. It is valid for the buckets that `assign_rows` has passed.
        views: Each count's views, with NaN for null.
    """

    def __init__(self, counts: pl.DataFrame, series: SeriesTable) -> None:
        self.counts = counts
        self._series = series
        buckets = counts["bucket"].to_numpy()
        page_ids = series.find_rows(counts["page"])
        is_other = page_ids == OTHER_ROW  # Some exports have their own `(other)` row.
        if is_other.any():
            series.start_aggregate(OTHER_ROW, int(buckets[is_other].min()))
        first_buckets = self._number_new_pages(page_ids, buckets) if page_ids.min(initial=0) < 0 else None
        self.order = _sort_by_bucket(buckets)
        self.buckets = buckets[self.order]
        self.rows = page_ids[self.order]
        self.views = counts["views"].to_numpy(writable=True)[self.order]
        self._assigned_count = len(counts)  # `rows` is valid up to this index.
        if first_buckets is not None:
            self._admit_into_free_rows(first_buckets)

    def assign_rows(self, bucket: int, stop_bucket: int) -> int:
        """Admit the new pages of `bucket`, and return the first later bucket without rows, or `stop_bucket`.

        Admission may evict other pages from the series table.
        """
        if self._assigned_count < len(self.rows) and self.buckets[self._assigned_count] == bucket:
            self._admit_with_eviction(bucket)
        if self._assigned_count == len(self.rows):
            return stop_bucket
        return min(stop_bucket, int(self.buckets[self._assigned_count]))

    def _number_new_pages(self, page_ids: Ints, buckets: Ints) -> Ints:
        """Replace each -1 in `page_ids` with a new id, ordered by first bucket and name, and return those buckets.

        This also sets `_names_by_id`. `buckets` has the bucket of each count, and the result one bucket per new page.
        """
        unknown = slice(None) if page_ids.max() < 0 else np.flatnonzero(page_ids < 0)
        unknown_names = self.counts["page"][unknown]
        new_names = unknown_names.unique()
        name_indices = NameIndex(new_names).find_indices(unknown_names)
        first_buckets = np.full(len(new_names), np.iinfo(np.int64).max)
        np.minimum.at(first_buckets, name_indices, buckets[unknown])
        ranked = pl.DataFrame({"first": first_buckets, "page": new_names}).with_row_index().sort("first", "page")
        page_ids[unknown] = (len(self._series.names) + np.argsort(ranked["index"].to_numpy()))[name_indices]
        self._names_by_id = pl.concat([self._series.names, ranked["page"]])
        return ranked["first"].to_numpy()

    def _admit_into_free_rows(self, first_buckets: Ints) -> None:
        """Give rows to the new pages, whose sorted `first_buckets` are given, of every bucket whose pages all fit.

        If some do not fit, this lowers `_assigned_count` and creates the id tables that `_admit_with_eviction` reads.
        """
        series = self._series
        known_count = len(series.names)
        admitted_count = len(first_buckets)
        if admitted_count > series.free_row_count:
            admitted_count = int(np.searchsorted(first_buckets, first_buckets[series.free_row_count]))
            self._assigned_count = int(np.searchsorted(self.buckets, first_buckets[admitted_count]))
            self._page_ids = self.rows.copy()
            self._rows_by_id = np.arange(len(self._names_by_id))
            self._rows_by_id[known_count + admitted_count :] = -1
        if admitted_count:
            series.add_pages(self._names_by_id.slice(known_count, admitted_count), first_buckets[:admitted_count])

    def _admit_with_eviction(self, bucket: int) -> None:
        """Admit the pages of `bucket` that have no row, by views and then name. The rest are summed in `(other)`.

        They take free rows, then those of evicted pages. This fills `rows` and advances `_assigned_count` past
        `bucket`.
        """
        series = self._series
        span = slice(self._assigned_count, int(np.searchsorted(self.buckets, bucket, side="right")))
        page_ids = self._page_ids[span]
        views = np.nan_to_num(self.views[span])
        rows = self._rows_by_id[page_ids]
        is_new = rows < 0
        if is_new.any():
            new_ids, inverse = np.unique(page_ids[is_new], return_inverse=True)
            ranked = pl.DataFrame(
                {"id": new_ids, "views": np.bincount(inverse, views[is_new]), "page": self._names_by_id.gather(new_ids)}
            ).sort("views", "page", descending=[True, False])
            fitting = ranked.head(series.free_row_count)
            overflow = ranked.slice(series.free_row_count)
            if len(fitting):
                self._rows_by_id[fitting["id"].to_numpy()] = series.add_pages(fitting["page"], bucket)
            active_rows = rows[~is_new & (views > 0)]
            new_rows = series.replace_pages(overflow["page"], overflow["views"].to_numpy(), active_rows, bucket)
            reused_rows = new_rows[new_rows >= FIRST_PAGE_ROW]
            if len(reused_rows):
                self._rows_by_id[np.isin(self._rows_by_id, reused_rows)] = -1
                self._rows_by_id[overflow["id"].to_numpy()] = new_rows
            rows = self._rows_by_id[page_ids]
        if (rows < 0).any():
            series.start_aggregate(OTHER_ROW, bucket)
        self.rows[span] = np.where(rows < 0, OTHER_ROW, rows)
        self._assigned_count = span.stop


def _sort_by_bucket(buckets: Ints) -> Ints | slice:
    """Return the stable permutation that sorts `buckets`, or a full slice if they are sorted."""
    if (buckets[1:] >= buckets[:-1]).all():
        return slice(None)
    offsets = buckets - buckets.min()  # numpy sorts 16-bit integers in linear time.
    return np.argsort(offsets.astype(np.uint16) if offsets.max() < 2**16 else offsets, kind="stable")
