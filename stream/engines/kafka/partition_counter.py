"""Counting of one input partition by offset, for both engines: each record counts once, and a gap is reported."""

import logging

import numpy as np
import polars as pl

from pagecast.stream.core.batches import CountBatch
from pagecast.stream.core.buckets import Buckets
from pagecast.stream.core.outputs import Rejected
from pagecast.stream.counting.step import CountStep
from pagecast.stream.engines.kafka.state_topic import PartitionRecord

log = logging.getLogger(__name__)


class PartitionCounter:
    """A `CountStep` with the offset up to which it has counted.

    Attributes:
        offset: The next offset to count.
    """

    def __init__(
        self,
        topic: str,
        partition: int,
        buckets: Buckets,
        lateness_s: int,
        cutoff_s: int,
        stored: PartitionRecord | None,
        start_offset: int,
    ) -> None:
        """Continue from `stored` or, if that is None, begin at `start_offset`.

        Args:
            topic: The input topic.
            partition: The partition's index.
            buckets: The run's buckets.
            lateness_s: How far the watermark trails the newest confirmed event time.
            cutoff_s: Records from before this Unix time are filtered, since the warm start's history has them.
            stored: An earlier result of `export_record`.
            start_offset: The partition's oldest offset.
        """
        self.offset = stored.offset if stored else start_offset
        self._topic = topic
        self._partition = partition
        origin = {"topic": topic, "partition": partition}
        self._step = CountStep(buckets, lateness_s, origin, cutoff_s, stored.count_state if stored else None)

    def skip_lost_records(self, resume_offset: int) -> None:
        """Log that unread records were deleted, and continue at `resume_offset`. The next batch reports the gap."""
        log.error(
            "RECORDS LOST: partition %d of %s was read up to offset %d, which it no longer has. It resumes at %d, and "
            "the buckets in between will be missing. Give the topic a longer retention.",
            self._partition,
            self._topic,
            self.offset,
            resume_offset,
        )
        self._step.record_loss(max(resume_offset - self.offset, 0))  # A recreated topic resumes at a lower offset.
        self.offset = resume_offset

    def count_new_records(
        self, records: pl.DataFrame, partition_count: int, now_ms: int
    ) -> tuple[CountBatch, list[Rejected]] | None:
        """Count those of `records` that have not been counted, and advance `offset` past them.

        Args:
            records: Rows of `RECORD_SCHEMA` with offsets as positions. Faust, or a rebalance during a poll, may
                repeat some.
            partition_count: The number of input partitions.
            now_ms: The wall time, in Unix milliseconds.

        Returns:
            The counts and the rejected records, or None if no record is new.
        """
        offsets = records["position"].to_numpy()
        is_new = offsets > np.maximum.accumulate(np.append(self.offset - 1, offsets))[:-1]
        if not is_new.any():
            return None
        new_records = records if is_new.all() else records.filter(is_new)
        result = self._step.count_records(new_records, self._partition, partition_count, now_ms)
        self.offset = new_records["position"][-1] + 1
        return result

    def advance_to_end(self, end_offset: int) -> None:
        """Move `offset` up to `end_offset`, past transaction markers and aborted records. It never moves back."""
        self.offset = max(self.offset, end_offset)

    def create_heartbeat(self, partition_count: int, now_ms: int) -> CountBatch:
        """Return the batch that reports the partition as idle at the wall time `now_ms`.

        The batch also reports any loss that no earlier batch has reported.
        """
        return self._step.create_heartbeat(self._partition, partition_count, now_ms)

    def export_record(self, topic_id: str | None = None) -> PartitionRecord:
        """Return the offset and the count step's state, with the input topic's `topic_id`, for `NAME.state`."""
        return PartitionRecord(self.offset, self._step.export_state(), topic_id)
