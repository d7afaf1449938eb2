"""The count task: it turns input partitions into partial counts and watermarks. Each batch is one transaction."""

import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from confluent_kafka import KafkaException, TopicPartition

from pagecast.stream.core.batches import CountBatch
from pagecast.stream.core.buckets import Buckets
from pagecast.stream.core.clock import get_wall_time_ms
from pagecast.stream.core.outputs import Outputs
from pagecast.stream.core.settings import Settings
from pagecast.stream.counting.idleness import IdleTimer
from pagecast.stream.engines.kafka import wire
from pagecast.stream.engines.kafka.cluster import UNKNOWN_TOPIC_ID, Cluster, is_same_topic
from pagecast.stream.engines.kafka.decoding import Decoder
from pagecast.stream.engines.kafka.partition_counter import PartitionCounter
from pagecast.stream.engines.kafka.recovery import load_count_state
from pagecast.stream.engines.kafka.session import Task
from pagecast.stream.engines.kafka.state_topic import format_partition_key
from pagecast.stream.engines.kafka.transactions import Transactions

MAX_BATCH_RECORDS = 50_000
POLL_TIMEOUT_S = 0.2
HEARTBEAT_QUERY_TIMEOUT_S = 2
TRANSACTION_TIMEOUT_S = 10  # A worker that crashes in a transaction blocks the model task for this long.
TRANSACTIONAL_ID_SUFFIX = f"count.{uuid.uuid4().hex}"  # One for each process.
_PARTITION_COUNT_PLACEHOLDER = 0  # `_commit_batches` replaces it.
_CONSUMER_DEFAULTS = {
    # A short prefetch queue stays in the processor's cache, and saves a third of the cost of consuming.
    "queued.min.messages": 5000,
    "fetch.queue.backoff.ms": 2,
    "topic.metadata.refresh.interval.ms": 3000,  # No bucket closes until a new partition is read.
}


@dataclass
class _AssignedPartition:
    """The state of one input partition that this worker owns.

    Attributes:
        counter: Its count step and offset.
        is_at_end: Whether the consumer has reported its end since its last record.
        idle_timer: Decides when a heartbeat is due.
    """

    counter: PartitionCounter
    is_at_end: bool = False
    idle_timer: IdleTimer = field(default_factory=IdleTimer)


class CountTask(Task):
    """Counts this worker's share of the input partitions into `NAME.counts`."""

    transactions: Transactions

    def __init__(self, cluster: Cluster, settings: Settings, cutoff_s: int) -> None:
        """Create the clients. Records from before the Unix time `cutoff_s` are filtered, since the history has them.

        This fences the process's previous count task, and aborts that task's open transaction.
        """
        transactions = Transactions(cluster, TRANSACTIONAL_ID_SUFFIX, TRANSACTION_TIMEOUT_S)
        super().__init__(cluster, "count", cluster.topic, _CONSUMER_DEFAULTS)
        self.transactions = transactions
        self._settings = settings
        self._cutoff_s = cutoff_s
        self._buckets = Buckets(settings.step_s, settings.timezone)
        self._decoder = Decoder(cluster, settings)
        self._topic_id = UNKNOWN_TOPIC_ID
        self._assigned: dict[int, _AssignedPartition] = {}

    def restore_partitions(self, partitions: list[int]) -> dict[int, int]:
        """Load the counters of `partitions`, and return the offset at which to read each.

        If the stored offset has been deleted or the topic recreated, the partition reports a loss and resumes at its
        oldest offset.

        Raises:
            CorruptStateError: `NAME.state` has lost its settings or a committed offset.
            KafkaException: A request to the broker failed.
        """
        state = load_count_state(self.cluster, self.consumer, partitions)
        stored = {partition: state.partitions[partition] for partition in partitions if partition in state.partitions}
        stored_ids = {partition: record.topic_id or UNKNOWN_TOPIC_ID for partition, record in stored.items()}
        self._topic_id = self.cluster.confirm_topic_id(set(stored_ids.values()))
        resumable_offsets = {
            partition: record.offset
            for partition, record in stored.items()
            if is_same_topic(stored_ids[partition], self._topic_id)
        }
        start_offsets = self.cluster.get_start_offsets(self.topic, partitions)
        end_offsets = self.cluster.confirm_end_offsets(self.topic, resumable_offsets)
        for partition in partitions:
            start = start_offsets[partition]
            counter = PartitionCounter(
                self.topic,
                partition,
                self._buckets,
                self._settings.lateness_s,
                self._cutoff_s,
                stored.get(partition),
                start,
            )
            self._assigned[partition] = _AssignedPartition(counter)
            is_intact = partition in resumable_offsets and start <= counter.offset <= end_offsets[partition]
            if partition in stored and not is_intact:
                counter.skip_lost_records(start)
        return {partition: self._assigned[partition].counter.offset for partition in partitions}

    def release_partitions(self, partitions: list[int]) -> None:
        """Discard the counters of the revoked `partitions`."""
        for partition in partitions:
            self._assigned.pop(partition, None)

    def run_iteration(self) -> None:
        """Consume and count one batch of messages, and commit its counts, heartbeats and offsets."""
        decoded = self._decoder.decode_messages(self.consumer.consume(MAX_BATCH_RECORDS, POLL_TIMEOUT_S))
        now_ms = get_wall_time_ms()
        advanced_partitions: set[int] = set()
        batches: list[CountBatch] = []
        outputs = Outputs()
        for partition, assigned in self._assigned.items():
            counter = assigned.counter
            previous_offset = counter.offset
            result = counter.count_new_records(decoded.get_records(partition), _PARTITION_COUNT_PLACEHOLDER, now_ms)
            if result:
                batch, rejected = result
                batches.append(batch)
                outputs.rejected.extend(rejected)
                assigned.is_at_end = False
                assigned.idle_timer.reset_timer()
            if decoded.end_offsets.get(partition, -1) >= counter.offset:
                counter.advance_to_end(decoded.end_offsets[partition])
                assigned.is_at_end = True
            if counter.offset != previous_offset:
                advanced_partitions.add(partition)
        batches += self._create_heartbeats(now_ms)
        if batches or advanced_partitions:
            self._commit_batches(batches, outputs, advanced_partitions | {batch.partition for batch in batches})

    def _create_heartbeats(self, now_ms: int) -> Iterator[CountBatch]:
        """Yield a heartbeat for each idle partition that is due at the wall time `now_ms`.

        A partition whose leader is down delivers no records either, so the broker must confirm the end offset.
        If it does not, or the query fails, the partition's idle timer restarts.
        """
        due_partitions = [
            partition
            for partition, assigned in self._assigned.items()
            if assigned.idle_timer.is_heartbeat_due(assigned.is_at_end, now_ms)
        ]
        try:
            end_offsets = self.cluster.get_end_offsets(self.topic, due_partitions, HEARTBEAT_QUERY_TIMEOUT_S)
        except KafkaException:
            end_offsets = {}
        for partition in due_partitions:
            assigned = self._assigned[partition]
            if end_offsets.get(partition) == assigned.counter.offset:
                yield assigned.counter.create_heartbeat(_PARTITION_COUNT_PLACEHOLDER, now_ms)
            else:
                assigned.idle_timer.reset_timer()

    def _commit_batches(self, batches: list[CountBatch], outputs: Outputs, changed_partitions: set[int]) -> None:
        """Commit `batches`, `outputs`, and the state and offsets of `changed_partitions` in one transaction.

        Raises:
            KafkaException: The commit failed or its result is unknown.
        """
        # Queried after the read, so that no watermark can close a bucket that has records in a new partition.
        partition_count = self.cluster.get_partition_count(self.topic, self.consumer)
        partition_count = max(partition_count, max(self._assigned) + 1)  # The broker may have stale metadata.
        for batch in batches:
            for value in wire.encode_count_batch(replace(batch, partitions=partition_count)):
                self.transactions.send_record("counts", None, value)
        self.transactions.send_outputs(outputs)
        records = {
            partition: self._assigned[partition].counter.export_record(self._topic_id)
            for partition in changed_partitions
        }
        state = {format_partition_key(partition): record for partition, record in records.items()}
        offsets = [TopicPartition(self.topic, partition, record.offset) for partition, record in records.items()]
        self.transactions.commit(state, self.consumer, offsets)
