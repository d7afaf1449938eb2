"""Maps live sources to a fixed number of watermark partitions, however many files come and go."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from statistics import median_low
from typing import NamedTuple

import polars as pl

from pagecast.stream.core.batches import NO_TIME, CountBatch
from pagecast.stream.core.buckets import Buckets
from pagecast.stream.core.clock import get_wall_time_ms
from pagecast.stream.core.outputs import Rejected
from pagecast.stream.core.records import IS_TIMED, select_records
from pagecast.stream.counting.idleness import IDLE_AFTER_MS, IdleTimer
from pagecast.stream.counting.step import CountStep

_RECENT_TIME_COUNT = 5  # A file's event time is the median of this many, which ignores one outlier.


class CountResult(NamedTuple):
    """The result of counting some records.

    Attributes:
        batch: The counts and the watermark, for the pipeline.
        rejected: The rejected records, for the output.
    """

    batch: CountBatch
    rejected: list[Rejected]


@dataclass
class _ActiveFile:
    """A shared file that has recently had records.

    Attributes:
        read_at_ms: The wall time at which they were read.
        recent_times_s: The event times of the last ones.
    """

    read_at_ms: int = NO_TIME
    recent_times_s: deque[int] = field(default_factory=lambda: deque(maxlen=_RECENT_TIME_COUNT))


class FilePartitions:
    """Counts batches of records, and reports the watermark of each partition.

    A dedicated source is one partition. All other files share three, and the watermark is the least of theirs:

    - The first counts the records. Its clock runs across files, so files of a few records each move it too.
    - The second is at the slowest file that had records in the last `IDLE_AFTER_MS`.
    - The third stands for files that have yet to appear. It is always idle, so it lags by `IDLE_AFTER_MS`.

    Attributes:
        dedicated_partitions: The partition index of each dedicated source, by name.
        count_steps: The count step of each partition.
    """

    def __init__(self, dedicated_names: Sequence[str], has_shared: bool, buckets: Buckets, lateness_s: int) -> None:
        """Create a partition for each of `dedicated_names`, and the shared ones if `has_shared` is set."""
        self.dedicated_partitions = {name: partition for partition, name in enumerate(dedicated_names)}
        names = [*dedicated_names, *[""] * (3 if has_shared else 0)]
        self.count_steps = [CountStep(buckets, lateness_s, {"file": name}) for name in names]
        self._shared_partition = len(dedicated_names)
        self._lateness_s = lateness_s
        self._idle_timers = [IdleTimer() for _ in names]
        self._active_partitions: set[int] = set()  # that had records in this poll
        self._active_files: dict[str, _ActiveFile] = {}
        self._shared_watermark_s = NO_TIME

    def count_records(self, name: str, records: pl.DataFrame) -> CountResult:
        """Count a batch of `records` from the source `name`, in its dedicated partition or the shared one.

        It marks the partition and the file as active for `end_poll`, and makes `name` the count step's origin.
        """
        partition = self.dedicated_partitions.get(name, self._shared_partition)
        step = self.count_steps[partition]
        step.origin = {"file": name}
        batch, rejected = step.count_records(records, partition, len(self.count_steps), get_wall_time_ms())
        self._active_partitions.add(partition)
        if partition == self._shared_partition:
            for shared_step in self.count_steps[partition:]:
                shared_step.origin = step.origin
            self._shared_watermark_s = batch.watermark_s
            times_s = select_records(records, IS_TIMED)["time"]
            if len(times_s):
                file = self._active_files.setdefault(name, _ActiveFile())
                file.read_at_ms = batch.read_at_ms
                file.recent_times_s.extend(times_s.tail(_RECENT_TIME_COUNT))
        return CountResult(batch, rejected)

    def end_poll(self, started_ms: int, is_scan: bool) -> Iterator[CountBatch]:
        """Yield the slowest shared file's watermark and the heartbeats that are due after a poll.

        Consuming it updates the idle timers, and resets the activity that `count_records` has recorded.

        Args:
            started_ms: Wall time at which the poll began. A source is known to have been empty only until then.
            is_scan: Whether the poll checked every file and looked for new ones. Only then can shared files be idle.
        """
        active_partitions = self._active_partitions
        self._active_partitions = set()
        partition_count = len(self.count_steps)
        slowest_partition = self._shared_partition + 1
        if is_scan:
            self._active_files = {
                name: file for name, file in self._active_files.items() if started_ms - file.read_at_ms < IDLE_AFTER_MS
            }
        if self._shared_partition in active_partitions and self._active_files:
            slowest_s = min(median_low(file.recent_times_s) for file in self._active_files.values())
            watermark_s = max(min(slowest_s - self._lateness_s, self._shared_watermark_s), NO_TIME)
            active_partitions.add(slowest_partition)
            origin = self.count_steps[slowest_partition].origin
            yield CountBatch(slowest_partition, partition_count, get_wall_time_ms(), origin, watermark_s=watermark_s)
        for partition, step in enumerate(self.count_steps):
            idle_timer = self._idle_timers[partition]
            was_checked = is_scan or partition < self._shared_partition
            if partition in active_partitions:
                idle_timer.reset_timer()
            elif was_checked and idle_timer.is_heartbeat_due(True, started_ms):
                heartbeat = step.create_heartbeat(partition, partition_count, get_wall_time_ms())
                yield replace(heartbeat, idle_since_ms=started_ms - IDLE_AFTER_MS)
