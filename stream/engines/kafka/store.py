"""Snapshots on the broker, stored in chunks in `NAME.snapshots`."""

import logging
import uuid
from dataclasses import dataclass

from confluent_kafka import KafkaError, KafkaException, Message, TopicPartition

from pagecast.stream.engines.kafka.cluster import INTERNAL_PARTITION, Cluster, flush_producer, produce_record
from pagecast.stream.engines.kafka.errors import create_transient_error
from pagecast.stream.state.snapshot import Snapshot, load_newest_snapshot

MAX_CHUNK_BYTES = 900_000  # A broker accepts records of up to 1 MB by default.
_CONSUMER_DEFAULTS = {"fetch.message.max.bytes": 4 << 20}
# Only this topic is compressed, since some clients need an extra library to read compressed outputs.
_PRODUCER_DEFAULTS = {"compression.type": "lz4", "queue.buffering.max.kbytes": 32_768, "message.timeout.ms": 60_000}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Manifest:
    """The location of a snapshot, which is valid only once this is committed. The field names are stored.

    Attributes:
        key: The record key of all its chunks.
        start: The offset of its first chunk.
        end: The offset after its last chunk.
        counts_offset: The first offset of `NAME.counts` that it does not include.
        written_at_ms: The wall time of the write, in Unix milliseconds.
    """

    key: str
    start: int
    end: int
    counts_offset: int
    written_at_ms: int


class SnapshotStore:
    """Writes, reads and deletes the snapshots of one deployment."""

    def __init__(self, cluster: Cluster) -> None:
        """Create the producer for `NAME.snapshots`."""
        self._cluster = cluster
        self._topic = cluster.get_prefixed_name("snapshots")
        self._producer = cluster.create_producer(_PRODUCER_DEFAULTS)

    def write_snapshot(self, snapshot: Snapshot, counts_offset: int, now_ms: int) -> Manifest:
        """Write `snapshot` outside any transaction, and return its manifest once every chunk is acknowledged.

        Args:
            snapshot: The state to store.
            counts_offset: The first offset of `NAME.counts` that it does not include.
            now_ms: The wall time, in Unix milliseconds.

        Raises:
            KafkaException: A chunk was not written, or its offset is unknown.
        """
        key = uuid.uuid4().hex
        offsets: list[int] = []
        errors: list[KafkaError] = []

        def record_delivery(error: KafkaError | None, message: Message) -> None:
            """Collect the offset and any error from one chunk's delivery report."""
            if error:
                errors.append(error)
            offsets.append(message.offset() or 0)

        for part in snapshot.encode_parts():
            for start in range(0, len(part), MAX_CHUNK_BYTES):
                chunk = bytes(part[start : start + MAX_CHUNK_BYTES])
                produce_record(self._producer, self._topic, key, chunk, on_delivery=record_delivery)
        flush_producer(self._producer)
        if errors:
            raise KafkaException(errors[0])
        if min(offsets) < 0:  # A retry that the broker recognized as a duplicate is acknowledged without an offset.
            raise create_transient_error(f"{self._topic} acknowledged a chunk without its offset.")
        return Manifest(key, min(offsets), max(offsets) + 1, counts_offset, now_ms)

    def load_newest_snapshot(self, manifests: list[Manifest]) -> tuple[Snapshot, Manifest]:
        """Return the newest valid snapshot among `manifests`, which are oldest first, and its manifest.

        Raises:
            CorruptStateError: All are corrupt or deleted.
            IncompatibleStateError: A snapshot has a newer format.
            KafkaException: A read failed.
        """
        return load_newest_snapshot(manifests, self._read_snapshot, "Start again under a new --name.")

    def trim_topics(self, oldest: Manifest) -> None:
        """Delete the chunks and counts from before `oldest`, the oldest retained snapshot. A refusal is only logged.

        Raises:
            KafkaException: The broker did not reply in time.
        """
        new_starts = [
            TopicPartition(self._topic, INTERNAL_PARTITION, oldest.start),
            TopicPartition(self._cluster.get_prefixed_name("counts"), INTERNAL_PARTITION, oldest.counts_offset),
        ]
        for request, reply in self._cluster.call_admin("delete_records", new_starts).items():
            if error := reply.exception():
                reason = self._cluster.describe_error(error)
                log.warning("Cannot trim %s, so it grows until a later trim succeeds: %s", request.topic, reason)

    def _read_snapshot(self, manifest: Manifest) -> Snapshot:
        """Return the snapshot at `manifest`, or raise `CorruptStateError` if it is corrupt or has been deleted."""
        description = f"The snapshot at offset {manifest.start} of {self._topic}"
        if not self._cluster.has_offset_range(self._topic, manifest.start, manifest.end):
            return Snapshot.from_chunks([], description)  # This raises the error for truncated data.
        messages = self._cluster.read_partition(
            self._topic, INTERNAL_PARTITION, manifest.start, manifest.end, _CONSUMER_DEFAULTS
        )
        # A former owner of the model task may have written chunks of its own in between.
        chunks = (message.value() or b"" for message in messages if message.key() == manifest.key.encode())
        return Snapshot.from_chunks(chunks, description)
