"""The watermark of all partitions together. It reads no clock: wall times arrive with the batches."""

import msgspec

from pagecast.stream.core.batches import NO_TIME, CountBatch
from pagecast.stream.counting.idleness import IDLE_AFTER_MS
from pagecast.stream.state.schema import StoredStruct

_ADVANCE_RETENTION_MS = 60_000


class Watermark(StoredStruct):
    """The progress of each partition. `_s` fields are event times and `_ms` fields are wall times, both Unix.

    Attributes:
        partition_times_s: Each partition's watermark or, if it is idle, that of the data read before it became so.
        idle_since_ms: Each partition's last reported idleness.
        advances: The (wall time, event time) pairs at which the furthest watermark recently advanced.
        last_record_ms: When a record with a usable time was last read.
        rejecting_ms: By partition that gives only rejected records, the wall times of its first and last such batch.
    """

    partition_times_s: list[int] = msgspec.field(default_factory=list)
    idle_since_ms: list[int] = msgspec.field(default_factory=list)
    advances: list[tuple[int, int]] = msgspec.field(default_factory=list)
    last_record_ms: int = NO_TIME
    rejecting_ms: dict[str, tuple[int, int]] = msgspec.field(default_factory=dict)

    @property
    def time_s(self) -> int:
        """The event time that every partition has passed, or `NO_TIME` until each has sent a batch."""
        return min(self.partition_times_s, default=NO_TIME)

    @property
    def furthest_time_s(self) -> int:
        """The highest watermark that any partition has reached, or 0."""
        return self.advances[-1][1] if self.advances else 0

    @property
    def stalled_ms(self) -> int:
        """For how long every partition is known to have had no record with a usable time, or 0."""
        known_until_ms = [since_ms + IDLE_AFTER_MS for since_ms in self.idle_since_ms]
        for partition, (first_ms, last_ms) in self.rejecting_ms.items():
            index = int(partition)
            if last_ms - first_ms >= IDLE_AFTER_MS and index < len(known_until_ms):
                known_until_ms[index] = max(known_until_ms[index], last_ms)
        stalled_ms = min(known_until_ms, default=NO_TIME) - self.last_record_ms
        return stalled_ms if stalled_ms >= IDLE_AFTER_MS and self.last_record_ms != NO_TIME else 0

    def reset_partitions(self) -> None:
        """Clear the state of each partition. `last_record_ms` is kept, so that a restart cannot hide stalled input."""
        self.partition_times_s = []
        self.idle_since_ms = []
        self.rejecting_ms = {}

    def observe_batch(self, batch: CountBatch) -> None:
        """Advance the batch's partition to its watermark, or for a heartbeat as far as idleness allows.

        This also updates the wall-time attributes. A batch that reports a loss drops the partitions beyond its count.
        """
        for per_partition in self.partition_times_s, self.idle_since_ms:
            if batch.lost_from_s is not None:  # A recreated topic may have fewer partitions.
                del per_partition[batch.partitions :]
            per_partition += [NO_TIME] * (max(batch.partitions, batch.partition + 1) - len(per_partition))
        if batch.idle_since_ms is None:
            reached_s = max(batch.watermark_s, batch.complete_s)
            self._record_arrival(batch, reached_s)
        else:
            # Only data read before the idleness counts: the first backlog after a stall must not make others late.
            self.idle_since_ms[batch.partition] = batch.idle_since_ms
            earlier_times_s = (time_s for read_ms, time_s in self.advances if read_ms <= batch.idle_since_ms)
            reached_s = max(earlier_times_s, default=NO_TIME)
        self.partition_times_s[batch.partition] = max(self.partition_times_s[batch.partition], reached_s)

    def _record_arrival(self, batch: CountBatch, reached_s: int) -> None:
        """Record the wall time of a batch of records whose partition has reached the event time `reached_s`."""
        partition = str(batch.partition)
        if len(batch.counts) or max(batch.first_s, batch.complete_s) != NO_TIME:
            self.last_record_ms = max(self.last_record_ms, batch.read_at_ms)
            self.rejecting_ms.pop(partition, None)
        else:
            first_ms, _ = self.rejecting_ms.get(partition, (batch.read_at_ms, NO_TIME))
            self.rejecting_ms[partition] = (first_ms, batch.read_at_ms)
        if not self.advances or reached_s > self.furthest_time_s:
            self.advances.append((batch.read_at_ms, reached_s))
        while len(self.advances) > 1 and self.advances[1][0] < batch.read_at_ms - _ADVANCE_RETENTION_MS:
            del self.advances[0]
