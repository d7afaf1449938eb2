"""The work of the two agents. It blocks, so it runs on threads outside Faust's event loop."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import polars as pl
from confluent_kafka import KafkaError, KafkaException, Message

from pagecast.stream.core.clock import get_wall_time_ms
from pagecast.stream.core.errors import ConfigurationError
from pagecast.stream.core.outputs import Outputs
from pagecast.stream.core.settings import Settings
from pagecast.stream.counting.idleness import IdleTimer
from pagecast.stream.engines.faust import relay
from pagecast.stream.engines.kafka import wire
from pagecast.stream.engines.kafka.cluster import INTERNAL_PARTITION, Cluster, flush_producer, produce_record
from pagecast.stream.engines.kafka.count_task import MAX_BATCH_RECORDS
from pagecast.stream.engines.kafka.decoding import Decoder
from pagecast.stream.engines.kafka.log_replay import DurablePipeline
from pagecast.stream.engines.kafka.recovery import load_state
from pagecast.stream.engines.kafka.state_topic import MODEL_KEY, SNAPSHOT_PREFIX, DeploymentState, ModelRecord
from pagecast.stream.pipeline.handle import EngineHandle

type FaustMessage = Any  # `faust.types.Message`, whose timestamp is in seconds.


class GaplessProducer:
    """Writes records in order and without gaps: once one has failed, no later one is written."""

    def __init__(self, cluster: Cluster) -> None:
        """Create an idempotent producer that has no delivery timeout."""
        self._cluster = cluster
        self._errors: list[KafkaError] = []
        self._producer = cluster.create_producer({"message.timeout.ms": 0, "enable.gapless.guarantee": True})

    def send_record(self, topic_suffix: str, key: str | None, value: bytes) -> None:
        """Queue a record for the topic `NAME.topic_suffix`, blocking while the producer's queue is full."""
        topic = self._cluster.get_prefixed_name(topic_suffix)
        produce_record(self._producer, topic, key, value, on_delivery=self._record_delivery)

    def send_outputs(self, outputs: Outputs) -> None:
        """Queue each of `outputs`, keyed by page, for the topic of its kind."""
        for topic_suffix, page, value in outputs.encode_records():
            self.send_record(topic_suffix, page, value)

    def flush_records(self) -> None:
        """Block until every queued record is acknowledged. Raise `KafkaException` if any has ever failed."""
        flush_producer(self._producer)
        if self._errors:
            raise KafkaException(self._errors[0])

    def _record_delivery(self, error: KafkaError | None, _: Message) -> None:
        """Keep the `error` of a delivery report for `flush_records`."""
        if error:
            self._errors.append(error)


class RecordForwarder:
    """The count agent's work: decoding input records, and relaying them to `NAME.counts`.

    Around a rebalance or a crash, Faust may skip records, so its offsets are not trusted. A partition is forwarded
    without a gap from the offset that the model has counted to, and records that Faust omits are read from the broker.
    """

    def __init__(self, cluster: Cluster, settings: Settings) -> None:
        """Create the producer and the decoder. A partition's offset is loaded when it is first forwarded."""
        self._cluster = cluster
        self._producer = GaplessProducer(cluster)
        self._decoder = Decoder(cluster, settings)
        self._idle_timers = defaultdict[int, IdleTimer](IdleTimer)
        self._next_offsets: dict[int, int] = {}

    def forward_messages(self, messages: Sequence[FaustMessage], assigned_partitions: list[int]) -> None:
        """Relay `messages` and the due heartbeats of `assigned_partitions`, and wait for the acknowledgements.

        Raises:
            ConfigurationError: The input topic has been recreated.
            KafkaException: A read or write failed. This object must then be discarded.
        """
        cluster = self._cluster
        batches = defaultdict[int, list[FaustMessage]](list)
        for message in messages:
            batches[message.partition].append(message)
        idle_partitions = [
            partition
            for partition in assigned_partitions
            if self._idle_timers[partition].is_heartbeat_due(partition not in batches, get_wall_time_ms())
        ]
        self._next_offsets = {
            partition: offset
            for partition, offset in self._next_offsets.items()
            if partition in assigned_partitions or partition in batches
        }
        partitions = [*batches, *idle_partitions]
        if not partitions:
            return
        if new_partitions := [partition for partition in partitions if partition not in self._next_offsets]:
            state = load_state(cluster)
            self._next_offsets |= {partition: state.get_input_offset(partition) for partition in new_partitions}
        start_offsets = cluster.get_start_offsets(cluster.topic, partitions)
        min_offsets = {partition: self._next_offsets[partition] for partition in partitions}
        end_offsets = cluster.confirm_end_offsets(cluster.topic, min_offsets)
        partition_count = max(cluster.get_partition_count(cluster.topic), max(partitions) + 1)
        for partition in partitions:
            start = start_offsets[partition]
            end = end_offsets[partition]
            if self._next_offsets[partition] > end:
                raise ConfigurationError(
                    f"{cluster.topic} has been recreated since it was last read. Use a new --name."
                )
            is_idle = partition in idle_partitions
            for records in self._read_unsent_records(partition, start, batches[partition], end if is_idle else None):
                is_idle = False
                for value in relay.encode_relay_records(records, partition, partition_count, start, get_wall_time_ms()):
                    self._producer.send_record("counts", None, value)
                self._next_offsets[partition] = records["position"][-1] + 1
            if is_idle:
                heartbeat = relay.RelayHeader(partition, partition_count, start, end, get_wall_time_ms())
                self._producer.send_record("counts", None, wire.encode_record(heartbeat, {}))
                self._next_offsets[partition] = end
            else:
                self._idle_timers[partition].reset_timer()
        self._producer.flush_records()

    def _read_unsent_records(
        self, partition: int, start_offset: int, messages: list[FaustMessage], end_offset: int | None
    ) -> Iterator[pl.DataFrame]:
        """Yield the decoded records of `partition` that have not been forwarded, in order and without a gap.

        Args:
            partition: The partition's index.
            start_offset: Its oldest offset.
            messages: What Faust delivered. Unless they continue without a gap, the range is read from the broker.
            end_offset: The exclusive end of that read. None means after the last of `messages`.
        """
        first_offset = max(self._next_offsets[partition], start_offset)
        unsent = [message for message in messages if message.offset >= first_offset]
        offsets = np.array([message.offset for message in unsent], np.int64)
        if unsent and (offsets == first_offset + np.arange(len(unsent))).all():
            values = [message.value for message in unsent]
            yield self._decoder.decode_values(values, offsets, lambda index: int(unsent[index].timestamp))
            return
        stop_offset = end_offset or int(offsets.max(initial=-1)) + 1
        if first_offset < stop_offset:  # This read waits for any open transaction.
            fetched = self._cluster.read_partition(self._cluster.topic, partition, first_offset, stop_offset)
            while part := list(islice(fetched, MAX_BATCH_RECORDS)):
                yield self._decoder.decode_messages(part).records[partition]


class ModelRunner:
    """The model agent's work. Outputs are acknowledged before the state is stored, so a crash can only repeat them.

    Nothing fences a worker that resumes after it has lost the partition. So each commit is also stored under the key of
    its newest snapshot, which such a worker cannot overwrite, and a restore uses the record with the highest offset.

    Attributes:
        pipeline: The restored pipeline.
    """

    def __init__(
        self,
        cluster: Cluster,
        settings: Settings,
        store_state: Callable[[dict[str, Any]], None],
        handle: EngineHandle | None,
        state: DeploymentState,
    ) -> None:
        """Load the newest snapshot.

        Args:
            cluster: The deployment's cluster.
            settings: The worker's settings.
            store_state: Writes records to `NAME.state` by key, and returns once they are acknowledged.
            handle: Shares the pipeline with this worker's web server, if it has one.
            state: The state as read from the changelog, since Faust's own copy of the table may lack records.

        Raises:
            CorruptStateError: No snapshot is valid, or `NAME.counts` lacks records that the replay needs.
        """
        assert state.settings
        self._cluster = cluster
        producer = GaplessProducer(cluster)
        snapshot_keys = set(state.models_by_snapshot)
        handler = relay.RelayRecordHandler(cluster.topic, state.settings.cutoff_s)
        if snapshot_keys:
            newest_model = max(state.models_by_snapshot.values(), key=lambda model: model.position.counts_offset)
            state = replace(state, model=newest_model)

        def commit_state(records: dict[str, Any], _: int) -> None:
            """Flush the outputs, then store `records` and replace the `snapshot/KEY` records by the newest one."""
            producer.flush_records()
            model: ModelRecord = records[MODEL_KEY]
            newest_key = SNAPSHOT_PREFIX + model.manifests[-1].key
            store_state(records | {newest_key: model} | dict.fromkeys(snapshot_keys - {newest_key}))
            snapshot_keys.clear()
            snapshot_keys.add(newest_key)

        self.pipeline = DurablePipeline(cluster, settings, state, handler, producer.send_outputs, commit_state, handle)

    def consume_record(self, offset: int, value: bytes) -> None:
        """Process the record of `NAME.counts` at `offset`, unless it is a duplicate.

        Faust's position in the log is not trusted, so any records before it that are missing are read from the broker.
        It runs the pipeline until idle, which may send outputs and commit. A failure of Kafka raises `KafkaException`.
        """
        if offset > self.pipeline.offset:
            topic = self._cluster.get_prefixed_name("counts")
            for message in self._cluster.read_partition(topic, INTERNAL_PARTITION, self.pipeline.offset, offset):
                self._process_record(message.offset() or 0, message.value() or b"")
        if offset >= self.pipeline.offset:
            self._process_record(offset, value)

    def _process_record(self, offset: int, value: bytes) -> None:
        """Queue the next record of `NAME.counts`, and run the pipeline until it is idle."""
        self.pipeline.enqueue_record(offset, value)
        while self.pipeline.has_work:
            self.pipeline.run_slice()
