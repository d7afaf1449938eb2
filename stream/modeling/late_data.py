"""Counts that the model step rejects after they were counted: late ones, and those of a discarded bucket."""

import logging

import msgspec
import numpy as np
import polars as pl

from pagecast.models.types import Ints
from pagecast.stream.core.batches import NO_TIME, CountBatch, Origin, aggregate_counts, describe_source
from pagecast.stream.core.outputs import Rejected, compute_id, to_json_count
from pagecast.stream.core.reasons import Reason
from pagecast.stream.core.settings import DAY_S
from pagecast.stream.counting.time_inference import find_inlier_range
from pagecast.stream.modeling.step import ModelStep
from pagecast.stream.state.schema import StoredStruct

_WARNING_INTERVAL_MS = 60_000

log = logging.getLogger(__name__)


class LateDataStats(StoredStruct):
    """What a `LateDataHandler` stores.

    Attributes:
        late_views: The views that arrived after their bucket had closed.
        record_counts: The number of rejected records, by reason.
        open_record_counts: On a live source, the number of records in each open bucket. The buffer sums counts, and so
            loses it.
    """

    late_views: float = 0.0
    record_counts: dict[str, int] = msgspec.field(default_factory=dict)
    open_record_counts: dict[str, int] = msgspec.field(default_factory=dict)


class LateDataHandler:
    """Turns counts into rejected records, one for each page and bucket, and keeps their totals in `stats`."""

    def __init__(self, model: ModelStep) -> None:
        self.stats = LateDataStats()
        self._model = model
        self._last_warning_ms = NO_TIME

    @property
    def record_counts(self) -> dict[str, int]:
        """The number of rejected records, by reason."""
        return self.stats.record_counts

    def track_open_records(self, counts: pl.DataFrame) -> None:
        """Add the `records` column of `counts` to `open_record_counts`, and drop the closed buckets from it."""
        totals = self.stats.open_record_counts
        for bucket, record_count in counts.group_by("bucket").agg(pl.sum("records")).sort("bucket").iter_rows():
            totals[str(bucket)] = totals.get(str(bucket), 0) + record_count
        self.stats.open_record_counts = {
            bucket: record_count for bucket, record_count in totals.items() if int(bucket) >= self._model.target_bucket
        }

    def reject_late_counts(self, counts: pl.DataFrame, origin: Origin) -> list[Rejected]:
        """Return the rejected records of `counts`, whose buckets have closed, and add their totals to `stats`."""
        self.stats.late_views += float(counts["views"].sum())
        record_count = int(counts["records"].sum()) if "records" in counts else len(counts)
        return self._reject_counts(counts, record_count, Reason.LATE, origin)

    def reject_open_buckets(self, buckets: Ints, origin: Origin, reason: Reason) -> list[Rejected]:
        """Remove the counts of `buckets` from the model's buffer, add them to `stats`, and return their rejections."""
        record_count = sum(self.stats.open_record_counts.pop(str(bucket), 0) for bucket in buckets)
        return self._reject_counts(self._model.buffer.pop_buckets(buckets), record_count, reason, origin)

    def reject_early_outliers(self, origin: Origin) -> list[Rejected]:
        """Apply `reject_open_buckets` to the open buckets that are far before the rest.

        Until the first bucket closes no count is late, so such a bucket would become the start of the run.
        """
        totals = self._model.buffer.get_counts().group_by("bucket").agg(pl.col("views").sum()).sort("bucket")
        if totals.is_empty():
            return []
        buckets = totals["bucket"].to_numpy()
        starts_s = self._model.buckets.get_start_times(buckets)
        first_s, _ = find_inlier_range(starts_s, np.maximum(totals["views"].to_numpy(), 1))
        return self.reject_open_buckets(buckets[starts_s < first_s], origin, Reason.TIME_OUTLIER)

    def log_late_counts(self, counts: pl.DataFrame, batch: CountBatch, lateness_s: int) -> None:
        """Warn of the late `counts` of `batch`, at most once a minute of `batch.read_at_ms`.

        The warning advises a `--lateness` that would have kept them only if that is under a day and above `lateness_s`,
        the current allowed lateness.
        """
        if batch.read_at_ms - self._last_warning_ms < _WARNING_INTERVAL_MS:
            return
        self._last_warning_ms = batch.read_at_ms
        required_s = batch.late_by_s + 1
        advice = f" --lateness {required_s}s would have kept them." if lateness_s < required_s < DAY_S else ""
        buckets = self._model.buckets
        if buckets.get_start_time(self._model.target_bucket) > batch.read_at_ms // 1000:
            advice = (
                f" The state is closed up to {buckets.format_bucket(self._model.target_bucket)}, which is in the "
                "future. To count views before then, use a new --state or --name."
            )
        log.warning(
            "%.0f views arrived after their bucket had closed, and were rejected.%s", counts["views"].sum(), advice
        )

    def _reject_counts(self, counts: pl.DataFrame, record_count: int, reason: Reason, origin: Origin) -> list[Rejected]:
        """Add `record_count` to the total of `reason`, and return a record for each page and bucket of `counts`."""
        self.record_counts[reason.value] = self.record_counts.get(reason, 0) + record_count
        rejected = []
        for row in aggregate_counts(counts).sort("bucket", "page").iter_rows(named=True):
            source = describe_source(origin, row["first"], row["last"]) if "first" in row else origin
            time = self._model.buckets.format_bucket(row["bucket"])
            record_id = compute_id(reason, source, row["page"], time)
            rejected.append(Rejected(record_id, reason.value, source, row["page"], time, to_json_count(row["views"])))
        return rejected
