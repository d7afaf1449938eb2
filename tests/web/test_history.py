"""The memory bound of the charts' history."""

import numpy as np

from pagecast.models.state import SITE_ROW
from pagecast.stream.core.buckets import Buckets
from pagecast.stream.modeling.query import LastBucket
from pagecast.stream.pipeline import history
from tests.traffic import HOUR


class FakeModelQuery:
    """The part of `ModelQuery` that `ChartHistory` reads. A row's views are 1,000 x the bucket + the row."""

    def __init__(self, max_row_count):
        """Create hourly series whose levels and first buckets are 0, until a test sets them."""
        self.buckets = Buckets(HOUR, "UTC")
        self.next_bucket = 0
        self.row_count = 0
        self.levels = np.zeros(max_row_count)
        self.first_buckets = np.zeros(max_row_count, int)

    def get_last_bucket(self, rows):
        """Return the views of `rows` in the bucket before `next_bucket`, with zeros in the other fields."""
        zeros = np.zeros(len(rows))
        return LastBucket(1000.0 * (self.next_bucket - 1) + rows, zeros, zeros, zeros, zeros.astype(np.int8))

    def get_levels(self, rows):
        """Return a copy of the levels of `rows`."""
        return self.levels[rows]

    def get_first_bucket(self, row):
        """Return the first bucket of `row`."""
        return self.first_buckets[row]


def test_history_is_bounded_and_longest_for_busiest_series(monkeypatch):
    monkeypatch.setattr(history, "SLOT_COUNT", 3)
    monkeypatch.setattr(history, "SHORT_RING_BYTES", 10_000)
    query = FakeModelQuery(100)
    chart_history = history.ChartHistory(query)
    for bucket in range(100):
        query.next_bucket = bucket + 1
        query.row_count = 10 + bucket * 9 // 10
        query.levels[[5, 7 if bucket < 60 else 8]] = 1 + bucket
        chart_history.record_bucket(remaining_count=0)
    series = {row: chart_history.get_series(row) for row in (SITE_ROW, 5, 8, 9)}
    lengths = {row: len(stored.views) for row, stored in series.items()}
    assert lengths[SITE_ROW] == lengths[5] == 100 > lengths[8] > lengths[9] > 5
    assert lengths[9] * 8 * 99 <= 10_000
    for row, stored in series.items():
        assert stored.views.tolist() == (1000 * stored.buckets + row).tolist()
    query.first_buckets[5] = 98
    assert chart_history.get_series(5).buckets.tolist() == [98, 99]
