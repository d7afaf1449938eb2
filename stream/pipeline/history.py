"""The data of the web page's charts: each series' last buckets beside their forecasts.

Memory is bounded. The busiest series have a slot in a long ring buffer, and all series share a short one, whose length
shrinks as their number grows. A silence is a run of buckets that close as missing for the whole site.
"""

from typing import NamedTuple

import numpy as np

from pagecast.models.state import SITE_ROW
from pagecast.models.types import Floats, Ints, Records
from pagecast.stream.core.ranking import find_top_indices
from pagecast.stream.core.settings import DAY_S
from pagecast.stream.modeling.query import LastBucket, ModelQuery
from pagecast.stream.state.schema import StoredStruct
from pagecast.stream.state.snapshot import Snapshot

SLOT_COUNT = 1000
MAX_BUCKETS = 2016
MAX_DAYS = 14
MAX_DAILY_BUCKETS = 400
SHORT_RING_BYTES = 96_000_000
REASSIGN_INTERVAL_BUCKETS = 48
MAX_UPDATES_PER_SLICE = 50_000  # Requests wait for the pipeline's lock, so slices are short while there is history.

# `expected` is 1 + log(1 + views) x _LOG_SCALE, or 0 if there was no forecast. `spread` is 1 + the fourth root of the
# variance x _SPREAD_SCALE, or 0 in a cell that was never written. `impulse` is the impulse's sign.
_CELL = np.dtype([("views", "f4"), ("expected", "u2"), ("spread", "u1"), ("impulse", "i1")])
_LOG_SCALE = 1500
_SPREAD_SCALE = 140
_EMPTY = -1


class SeriesHistory(NamedTuple):
    """The recent buckets of one series, oldest first."""

    buckets: Ints
    views: Floats  # NaN if not measured
    expected: Floats  # NaN if there was no forecast
    variance: Floats  # of the forecast, in log(1 + views)
    impulse_sign: Ints


class _HistoryState(StoredStruct):
    """The part of a `ChartHistory` that is not an array."""

    short_ring_shape: tuple[int, int]


class _RingBuffer:
    """Cells by bucket and column. Bucket b is at index b modulo the length, and `buckets` says which is held there."""

    def __init__(self, length: int, column_count: int) -> None:
        self.buckets = np.full(length, _EMPTY)
        self.cells = np.zeros((length, column_count), _CELL)

    @property
    def column_count(self) -> int:
        """The number of series that fit in each bucket of the ring."""
        return int(self.cells.shape[1])

    def write_bucket(self, bucket: int, cells: Records) -> None:
        """Store the `cells` of `bucket` in the first columns."""
        index = bucket % len(self.buckets)
        self.buckets[index] = bucket
        self.cells[index, : len(cells)] = cells

    def copy_columns(
        self, source: _RingBuffer, columns: Ints | slice, source_columns: Ints | slice, existing_only: bool
    ) -> None:
        """Copy `source_columns` of `source` into `columns`; if `existing_only`, just for the buckets held here."""
        for source_index in np.argsort(source.buckets):
            bucket = source.buckets[source_index]
            index = bucket % len(self.buckets)
            if bucket != _EMPTY and (not existing_only or self.buckets[index] == bucket):
                self.buckets[index] = bucket
                self.cells[index, columns] = source.cells[source_index, source_columns]


class ChartHistory:
    """Records closed buckets of the models behind `query`.

    Attributes:
        length: The number of buckets that are kept for the busiest series.
    """

    def __init__(self, query: ModelQuery) -> None:
        buckets_per_day = DAY_S // query.buckets.step_s
        self.length = MAX_DAILY_BUCKETS if buckets_per_day == 1 else min(MAX_DAYS * buckets_per_day, MAX_BUCKETS)
        self._query = query
        self._slot_rows: Ints = np.full(SLOT_COUNT, _EMPTY)
        self._long_ring = _RingBuffer(self.length, SLOT_COUNT)
        self._short_ring = _RingBuffer(1, 0)

    def get_slice_limit(self, target_bucket: int) -> int:
        """Return the bucket before which the next slice must stop, so that each bucket that is kept closes alone."""
        first_bucket = self._query.next_bucket
        max_bucket_count = MAX_UPDATES_PER_SLICE // self._query.row_count + 1
        return min(first_bucket + max_bucket_count, max(target_bucket - self.length, first_bucket + 1))

    def forecast_silent_bucket(self, target_bucket: int) -> LastBucket | None:
        """Return the site's values for the next bucket if it may continue a silence, which the kernels skip.

        Return None outside a silence, or if the bucket is more than `length` before `target_bucket`, so is not kept.
        """
        query = self._query
        if not query.is_silent or target_bucket - query.next_bucket > self.length:
            return None
        site = query.get_last_bucket(np.array([SITE_ROW]))
        return site._replace(expected=query.forecast_site(1), impulse_sign=np.zeros(1, np.int8))

    def record_bucket(self, remaining_count: int, silent_site: LastBucket | None = None) -> None:
        """Store the bucket that has just closed, unless later ones will overwrite it.

        This may also widen the short ring and reassign the long ring's slots.

        Args:
            remaining_count: The number of buckets that are still scheduled to close.
            silent_site: If the bucket continued a silence, the result of `forecast_silent_bucket`. Pages then get
                unmeasured cells.
        """
        if remaining_count >= self.length:
            return
        query = self._query
        bucket = query.next_bucket - 1
        row_count = query.row_count

        def create_cells(rows: Ints) -> Records:
            """Return the cells of `rows` for this bucket."""
            return _encode_cells(query.get_last_bucket(rows)) if silent_site is None else _create_gap_cells(len(rows))

        if row_count > SLOT_COUNT and remaining_count < self._get_short_length(row_count):
            if row_count > self._short_ring.column_count:
                self._widen_short_ring(row_count)
            self._short_ring.write_bucket(bucket, create_cells(np.arange(row_count)))
        has_free_slot = np.count_nonzero(self._slot_rows != _EMPTY) < min(row_count, SLOT_COUNT)
        if has_free_slot or (row_count > SLOT_COUNT and bucket % REASSIGN_INTERVAL_BUCKETS == 0):
            self._reassign_slots()
        rows = self._slot_rows[self._slot_rows != _EMPTY]
        cells = create_cells(rows)
        if silent_site is not None:
            cells[rows == SITE_ROW] = _encode_cells(silent_site)
        self._long_ring.write_bucket(bucket, cells)

    def get_series(self, row: int) -> SeriesHistory:
        """Return the stored buckets of `row`, without those of an earlier page in that row."""
        slots = np.flatnonzero(self._slot_rows == row)
        ring = self._long_ring if len(slots) else self._short_ring
        column = slots[0] if len(slots) else row
        is_own = ring.buckets >= max(self._query.get_first_bucket(row), 0)
        indices = np.flatnonzero(is_own & (column < ring.column_count))
        indices = indices[np.argsort(ring.buckets[indices])]
        cells = ring.cells[indices, column] if len(indices) else np.zeros(0, _CELL)
        is_written = cells["spread"] > 0
        cells = cells[is_written]
        return SeriesHistory(
            buckets=ring.buckets[indices][is_written],
            views=cells["views"].astype(np.float64),
            expected=np.where(cells["expected"] > 0, np.expm1((cells["expected"] - 1.0) / _LOG_SCALE), np.nan),
            variance=((cells["spread"] - 1.0) / _SPREAD_SCALE) ** 4,
            impulse_sign=cells["impulse"],
        )

    def add_to_snapshot(self, snapshot: Snapshot) -> Snapshot:
        """Return `snapshot` with this history in it."""
        state = _HistoryState((len(self._short_ring.buckets), self._short_ring.column_count))
        return Snapshot(snapshot.values, snapshot.arrays | self._get_arrays(), snapshot.tables).with_values(
            history=state
        )

    def restore_state(self, snapshot: Snapshot) -> None:
        """Replace the contents with those that `add_to_snapshot` stored. The arrays are moved out of `snapshot`.

        Raises:
            IncompatibleStateError: The stored history is missing, or does not match today's fields.
        """
        self._short_ring = _RingBuffer(*snapshot.decode_value("history", _HistoryState).short_ring_shape)
        snapshot.pop_into(self._get_arrays())

    def _get_arrays(self) -> dict[str, Records]:
        """Return the arrays by snapshot name."""
        return {
            "history_long_buckets": self._long_ring.buckets,
            "history_long_cells": self._long_ring.cells,
            "history_short_buckets": self._short_ring.buckets,
            "history_short_cells": self._short_ring.cells,
            "history_slot_rows": self._slot_rows,
        }

    def _get_short_length(self, row_count: int) -> int:
        """Return how many buckets of `row_count` series, and a quarter more, fit in `SHORT_RING_BYTES`."""
        return min(max(SHORT_RING_BYTES // (_CELL.itemsize * row_count * 5 // 4), 1), self.length)

    def _widen_short_ring(self, row_count: int) -> None:
        """Replace the short ring with one that has room for `row_count` series and a quarter more."""
        old_ring = self._short_ring
        self._short_ring = _RingBuffer(self._get_short_length(row_count), row_count * 5 // 4)
        if old_ring.cells.size:
            self._short_ring.copy_columns(old_ring, slice(old_ring.column_count), slice(None), existing_only=False)
        else:  # So far every series has had a slot.
            slots = np.flatnonzero(self._slot_rows != _EMPTY)
            self._short_ring.copy_columns(self._long_ring, self._slot_rows[slots], slots, existing_only=False)

    def _reassign_slots(self) -> None:
        """Give the long ring's slots to the site and the series with the highest levels.

        A reassigned slot is erased, then filled from the short ring if that has all the new series.
        """
        levels = self._query.get_levels(np.arange(self._query.row_count))
        levels[SITE_ROW] = np.inf
        busiest_rows = np.sort(find_top_indices(levels, SLOT_COUNT))
        new_rows = np.setdiff1d(busiest_rows, self._slot_rows)
        slots = np.flatnonzero(~np.isin(self._slot_rows, busiest_rows))[: len(new_rows)]
        self._slot_rows[slots] = new_rows
        self._long_ring.cells[:, slots] = 0
        if len(new_rows) and new_rows.max() < self._short_ring.column_count:
            self._long_ring.copy_columns(self._short_ring, slots, new_rows, existing_only=True)


def _encode_cells(last: LastBucket) -> Records:
    """Quantize one bucket of some series to `_CELL` records."""
    cells = np.zeros(len(last.views), _CELL)
    cells["views"] = last.views
    cells["expected"] = np.nan_to_num(np.log1p(last.expected.astype(np.float32)) * _LOG_SCALE + 1.5).clip(0, 65_535)
    cells["spread"] = np.nan_to_num(np.sqrt(np.sqrt(last.variance)) * _SPREAD_SCALE + 1.5).clip(1, 255)
    cells["impulse"] = last.impulse_sign
    return cells


def _create_gap_cells(count: int) -> Records:
    """Return `count` cells that are written, but have neither views nor a forecast."""
    cells = np.zeros(count, _CELL)
    cells["views"] = np.nan
    cells["spread"] = 1
    return cells
