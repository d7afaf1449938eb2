"""Buckets whose records are known to be incomplete. They close as missing, never as zero."""

import msgspec

from pagecast.stream.core.batches import NO_TIME, CountBatch
from pagecast.stream.core.buckets import Buckets
from pagecast.stream.state.schema import StoredStruct


class GapTracker(StoredStruct):
    """Finds the gaps that retention leaves in a topic, and the gap between a warm start's history and the topic.

    Attributes:
        lost_from_s: By partition, the event time at which a loss began, until its end is known.
        history_end_s: The end of the history, until the start of the topic is known.
        topic_start_s: The earliest event time on the topic.
    """

    lost_from_s: dict[str, int] = msgspec.field(default_factory=dict)
    history_end_s: int = NO_TIME
    topic_start_s: int = NO_TIME

    def observe_batch(self, batch: CountBatch, partition_time_s: int, buckets: Buckets, lateness_s: int) -> range:
        """Update the attributes from `batch`, and return the buckets of a loss whose end it shows, or an empty range.

        `partition_time_s` is the event time that the batch's partition has passed. The loss's end is extended by the
        allowed lateness, `lateness_s`. Each loss is returned once.
        """
        if batch.history:
            self.history_end_s = batch.complete_s
        elif batch.first_s != NO_TIME and not NO_TIME < self.topic_start_s < batch.first_s:
            self.topic_start_s = batch.first_s
        partition = str(batch.partition)
        if batch.lost_from_s is not None:
            self.lost_from_s.setdefault(partition, batch.lost_from_s)
        if partition not in self.lost_from_s:
            return range(0)
        if batch.first_s == NO_TIME and partition_time_s <= self.lost_from_s[partition] + lateness_s:
            return range(0)
        # If a partition has lost all its records their times are unknown, so every bucket that it delays is missing.
        end_s = (partition_time_s if batch.first_s == NO_TIME else batch.first_s) + lateness_s
        return range(buckets.get_bucket(self.lost_from_s.pop(partition)), buckets.get_bucket(end_s) + 1)

    def pop_history_gap(self, watermark_s: int, buckets: Buckets, lateness_s: int) -> range:
        """Return the buckets between the history and the topic, once, when `watermark_s` has passed the history.

        The topic's first bucket is included, unless the topic starts within `lateness_s` or 5% of a step of its start.
        """
        if self.history_end_s == NO_TIME or watermark_s <= self.history_end_s:
            return range(0)
        first_bucket = buckets.get_bucket(self.history_end_s)
        self.history_end_s = NO_TIME
        # The topic's first bucket is complete only if the topic starts within this time of it.
        tolerance_s = max(lateness_s, buckets.step_s // 20)
        return range(first_bucket, buckets.get_bucket(self.topic_start_s - tolerance_s - 1) + 1)
