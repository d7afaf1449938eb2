"""The counts of buckets that are still open, and the buckets that are known to be incomplete."""

import numpy as np
import polars as pl

from pagecast.models.types import Flags, Ints
from pagecast.stream.core.batches import COUNT_SCHEMA, aggregate_counts

_MIN_PARTS_TO_MERGE = 64
_MAX_PARTS = 1024


class BucketBuffer:
    """Holds `COUNT_SCHEMA` rows until their bucket closes. A page and bucket may have several rows.

    Attributes:
        missing_ranges: The (first, stop) ranges of buckets that close as missing, whatever the site's forecast.
    """

    def __init__(self) -> None:
        self.missing_ranges: list[tuple[int, int]] = []
        self._parts = [COUNT_SCHEMA.to_frame()]

    def add_counts(self, counts: pl.DataFrame) -> None:
        """Append `counts`, dropping any columns beyond `COUNT_SCHEMA`."""
        parts = self._parts
        parts.append(counts.select(COUNT_SCHEMA.names()))
        # Merging only once the new rows outnumber the old keeps the total cost linear.
        if len(parts) > _MIN_PARTS_TO_MERGE and (len(parts) > _MAX_PARTS or sum(map(len, parts)) > 2 * len(parts[0])):
            self._parts = [aggregate_counts(pl.concat(parts))]

    def get_counts(self) -> pl.DataFrame:
        """Return all buffered counts."""
        if len(self._parts) > 1:
            self._parts = [pl.concat(self._parts)]
        return self._parts[0]

    def replace_counts(self, counts: pl.DataFrame) -> None:
        """Make `counts` the only buffered counts."""
        self._parts = [counts]

    def pop_buckets(self, buckets: Ints) -> pl.DataFrame:
        """Remove and return the counts of `buckets`."""
        return self._pop_rows(self.get_counts()["bucket"].is_in(buckets.tolist()))

    def pop_before(self, stop_bucket: int) -> pl.DataFrame:
        """Remove and return the counts of the buckets before `stop_bucket`."""
        return self._pop_rows(self.get_counts()["bucket"] < stop_bucket)

    def is_missing(self, buckets: Ints) -> Flags:
        """Return whether each of `buckets` is in `missing_ranges`."""
        is_missing = np.zeros(len(buckets), np.bool_)
        for first, stop in self.missing_ranges:
            is_missing |= (first <= buckets) & (buckets < stop)
        return is_missing

    def list_incomplete_buckets(self, stop_bucket: int) -> Ints:
        """Return the buckets before `stop_bucket` that are marked as missing and have counts."""
        if not self.missing_ranges:
            return np.empty(0, np.int64)
        buckets = self.get_counts()["bucket"].unique().to_numpy()
        return buckets[(buckets < stop_bucket) & self.is_missing(buckets)]

    def _pop_rows(self, is_selected: pl.Series) -> pl.DataFrame:
        """Remove and return the rows of `get_counts` where `is_selected` is true."""
        counts = self.get_counts()
        self._parts = [counts.filter(~is_selected)]
        return counts if is_selected.all() else counts.filter(is_selected)
