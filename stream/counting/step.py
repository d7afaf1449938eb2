"""The count step: one live partition's records become partial counts and a watermark."""

from collections import Counter
from typing import Any

import msgspec
import numpy as np
import polars as pl

from pagecast.models.types import Ints
from pagecast.stream.core.batches import NO_TIME, CountBatch, Origin, aggregate_counts, describe_source
from pagecast.stream.core.buckets import MAX_TIME_S, Buckets
from pagecast.stream.core.outputs import Rejected, compute_id, to_json_count
from pagecast.stream.core.reasons import Reason
from pagecast.stream.core.records import (
    IS_REJECTED,
    IS_TIMED,
    assign_reason,
    count_records_by_reason,
    select_records,
    strip_query,
)
from pagecast.stream.counting.event_clock import advance_event_clock
from pagecast.stream.counting.idleness import IDLE_AFTER_MS
from pagecast.stream.state.schema import StoredStruct, decode_struct

MAX_CLOCK_SKEW_S = 900
MAX_REJECTED_PAGE_LENGTH = 500


class CountState(StoredStruct):
    """What a `CountStep` stores.

    Attributes:
        event_clock: The newest confirmed event time, then the later times that await confirmation, in Unix seconds.
        lost_from_s: The event time at which a loss began, until a batch has reported it.
        lost_record_count: How many records were deleted before they were read.
        record_counts: How many records were "read", and how many of them have each `Reason`.
    """

    event_clock: list[int] = msgspec.field(name="clock", default_factory=lambda: [NO_TIME])
    lost_from_s: int | None = None
    lost_record_count: int = msgspec.field(name="lost", default=0)
    record_counts: dict[str, int] = msgspec.field(name="tally", default_factory=dict)


def count_views(records: pl.DataFrame, buckets: Buckets) -> pl.DataFrame:
    """Return views by page and bucket, with the number of `records` and their `first` and `last` position.

    If every view is a count, not a raw event, nothing is summed, so a page and bucket may have several rows.
    """
    views = select_records(records)
    bucket = pl.Series(buckets.get_buckets(views["time"].to_numpy()))
    counts = views.select("page", bucket=bucket, views="views", first="position", last="position", records="records")
    return counts if views["is_count"].all() else aggregate_counts(counts)


def select_rejected_page() -> pl.Expr:
    """Return the expression for a rejected record's page: without its query, and truncated."""
    return strip_query(pl.col("page")).str.head(MAX_REJECTED_PAGE_LENGTH)


def list_rejections(records: pl.DataFrame, origin: Origin, buckets: Buckets) -> list[Rejected]:
    """Return an output record for each rejected one of `records`. Filtered records have none."""
    if records["reason"].null_count() == len(records):
        return []
    valid_time = pl.when(pl.col("time").is_between(0, MAX_TIME_S)).then("time")
    rows = records.filter(IS_REJECTED).select("reason", "position", select_rejected_page(), valid_time, "views")
    rejected = []
    for reason, position, page, time_s, views in rows.iter_rows():
        source = describe_source(origin, position, position)
        time = None if time_s is None else buckets.format_time(time_s)
        record_id = compute_id("rejected", source, page, time)
        rejected.append(Rejected(record_id, reason, source, page, time, to_json_count(views)))
    return rejected


class CountStep:
    """Counts the records of one live partition.

    Args:
        buckets: The run's buckets.
        lateness_s: How far the watermark trails the newest confirmed event time.
        origin: The file or topic partition.
        cutoff_s: Records from before this Unix time are filtered, since the warm start's history has them.
        stored_state: The result of an earlier `export_state`, to continue from.

    Raises:
        IncompatibleStateError: `stored_state` does not match `CountState`.
    """

    def __init__(
        self,
        buckets: Buckets,
        lateness_s: int,
        origin: Origin,
        cutoff_s: int = NO_TIME,
        stored_state: dict[str, Any] | None = None,
    ) -> None:
        self.origin = origin
        self._buckets = buckets
        self._lateness_s = lateness_s
        self._cutoff_s = cutoff_s
        self._state = decode_struct(stored_state or {}, CountState, "The stored state of a count step")

    @property
    def record_counts(self) -> Counter[str]:
        """How many records were "read", and how many of them have each reason."""
        return Counter(self._state.record_counts)

    @property
    def newest_time_s(self) -> int:
        """The newest confirmed event time or, if there is none, the newest unconfirmed one."""
        confirmed_s = self._state.event_clock[0]
        return confirmed_s if confirmed_s != NO_TIME else max(self._state.event_clock)

    @property
    def _watermark_s(self) -> int:
        """The newest confirmed event time less the lateness, or `NO_TIME`."""
        return max(self._state.event_clock[0] - self._lateness_s, NO_TIME)

    def export_state(self) -> dict[str, Any]:
        """Return the `CountState` as JSON values."""
        return dict(msgspec.to_builtins(self._state))

    def record_loss(self, record_count: int) -> None:
        """Note that the next `record_count` records were deleted unread. The next batch reports the gap."""
        self._state.lost_from_s = self._watermark_s
        self._state.lost_record_count += record_count

    def count_records(
        self, records: pl.DataFrame, partition: int, partitions: int, now_ms: int
    ) -> tuple[CountBatch, list[Rejected]]:
        """Count the partition's next records, and return the batch and the rejected records.

        This advances the event clock, adds to `record_counts`, and marks any loss as reported.

        Args:
            records: Rows of `RECORD_SCHEMA`, in partition order.
            partition: This partition's index.
            partitions: The number of partitions.
            now_ms: The wall time, which bounds event time. A record over `MAX_CLOCK_SKEW_S` ahead of it is rejected,
                and neither a record nor a `complete_through` moves the watermark past it.
        """
        state = self._state
        bound_s = max(now_ms // 1000, state.event_clock[0])  # The wall clock may have been set back.
        max_time_s = bound_s + MAX_CLOCK_SKEW_S
        time = pl.col("time")
        if (records["time"] > max_time_s).any():
            records = assign_reason(records, (time > max_time_s) & ~pl.col("is_mark"), Reason.FUTURE_TIME)
        if self._cutoff_s != NO_TIME:
            records = assign_reason(records, (time < self._cutoff_s) & ~pl.col("is_mark"), Reason.IN_HISTORY)
        timed = select_records(records, IS_TIMED & (time <= max_time_s))  # Filtered records advance event time too.
        times_s = np.minimum(timed["time"].to_numpy(), bound_s)
        punctual_times_s = times_s[times_s >= self._watermark_s]
        thresholds_s = self._compute_trust_thresholds(times_s, timed["is_count"])
        state.event_clock, late_by_s = advance_event_clock(state.event_clock, times_s, thresholds_s, self._lateness_s)
        complete_times_s = records["time"].filter(records["is_mark"] & records["reason"].is_null()).to_numpy()
        record_counts = self.record_counts
        record_counts.update(count_records_by_reason(records))
        state.record_counts = dict(record_counts)
        batch = CountBatch(
            partition,
            partitions,
            now_ms,
            self.origin,
            counts=count_views(records, self._buckets),
            watermark_s=self._watermark_s,
            complete_s=min(int(complete_times_s.max(initial=NO_TIME)), bound_s),
            late_by_s=late_by_s,
            first_s=int(punctual_times_s.min()) if len(punctual_times_s) else NO_TIME,
            lost_from_s=self._pop_loss(),
        )
        return batch, list_rejections(records, self.origin, self._buckets)

    def create_heartbeat(self, partition: int, partitions: int, now_ms: int) -> CountBatch:
        """Return the batch that says that the partition has had no record for `IDLE_AFTER_MS` up to `now_ms`.

        The batch also carries any unreported loss, which is then marked as reported.
        """
        idle_since_ms = now_ms - IDLE_AFTER_MS
        return CountBatch(
            partition, partitions, now_ms, self.origin, idle_since_ms=idle_since_ms, lost_from_s=self._pop_loss()
        )

    def _compute_trust_thresholds(self, times_s: Ints, is_count: pl.Series) -> Ints:
        """Return for each of `times_s` the lowest confirmed event time at which it needs no confirmation.

        From there, accepting the record makes no other late. `is_count` marks the counts among the records.
        """
        thresholds_s: Ints = times_s - self._lateness_s
        if is_count.any():  # A count for the next bucket does not close the clock's own bucket.
            buckets = self._buckets.get_buckets(times_s)
            is_aligned = is_count.to_numpy() & (self._buckets.get_start_times(buckets) == times_s)
            thresholds_s[is_aligned] = np.minimum(thresholds_s, self._buckets.get_start_times(buckets - 1))[is_aligned]
        return thresholds_s

    def _pop_loss(self) -> int | None:
        """Return the start of an unreported loss, and mark it as reported."""
        lost_from_s = self._state.lost_from_s
        self._state.lost_from_s = None
        return lost_from_s
