"""Exact counts without transactions.

Faust may deliver a record twice, and a sum cannot be deduplicated. So decoded records are relayed to `NAME.counts` with
their offsets, at least once. They are counted there, where each partition's offset is stored with the model's state.
"""

from collections.abc import Iterator

import msgspec
import polars as pl

from pagecast.stream.core.outputs import Outputs
from pagecast.stream.core.records import IS_REJECTED
from pagecast.stream.counting.step import select_rejected_page
from pagecast.stream.engines.kafka import wire
from pagecast.stream.engines.kafka.log_replay import RecordHandler
from pagecast.stream.engines.kafka.partition_counter import PartitionCounter
from pagecast.stream.engines.kafka.state_topic import format_partition_key
from pagecast.stream.pipeline.task import Pipeline
from pagecast.stream.state.container import Container
from pagecast.stream.state.schema import StoredStruct, decode_struct


class RelayHeader(StoredStruct):
    """The header of a record of `NAME.counts` that holds relayed input records or a heartbeat.

    Attributes:
        partition: The input partition's index.
        partition_count: The number of input partitions.
        start_offset: The partition's oldest offset.
        end_offset: In a heartbeat, the partition's end offset. Otherwise 0.
        now_ms: The wall time of the read, in Unix milliseconds.
    """

    partition: int
    partition_count: int = msgspec.field(name="partitions")
    start_offset: int = msgspec.field(name="start")
    end_offset: int = msgspec.field(name="end")
    now_ms: int


def encode_relay_records(
    records: pl.DataFrame, partition: int, partition_count: int, start_offset: int, now_ms: int
) -> Iterator[bytes]:
    """Yield one input partition's `records` as values for `NAME.counts`. `RelayHeader` documents the other arguments.

    Filtered records lose their page, and rejected ones lose their page's query string.
    """
    header = RelayHeader(partition, partition_count, start_offset, 0, now_ms)
    page = pl.when(pl.col("reason").is_null()).then("page").when(IS_REJECTED).then(select_rejected_page())
    for part in wire.split_table(records.with_columns(page, written=None)):
        yield wire.encode_record(header, {"records": part})


class RelayRecordHandler(RecordHandler):
    """Counts relayed input records, each once, and passes the counts to the pipeline."""

    is_transactional = False

    def __init__(self, topic: str, cutoff_s: int) -> None:
        """Count the input `topic`. Records from before the Unix time `cutoff_s` are filtered: the history has them."""
        super().__init__()
        self._topic = topic
        self._cutoff_s = cutoff_s

    def handle_record(self, record: Container, pipeline: Pipeline) -> Outputs:
        """Pass relayed records, a heartbeat or a count batch of the history to `pipeline`, and return the outputs.

        Relayed records and heartbeats update `partition_records`. Offsets that were counted before are skipped, and
        deleted ones are reported as lost.

        Raises:
            IncompatibleStateError: The header of `record` does not match its type.
        """
        if "history" in record.values:  # Only a `CountBatchHeader` has this key.
            return super().handle_record(record, pipeline)
        header = decode_struct(record.values, RelayHeader, "The header of relayed records")
        key = format_partition_key(header.partition)
        counter = PartitionCounter(
            self._topic,
            header.partition,
            pipeline.model.buckets,
            pipeline.settings.lateness_s,
            self._cutoff_s,
            self.partition_records.get(key),
            header.start_offset,
        )
        records = record.tables.get("records")
        resume_offset = header.start_offset if records is None else min(header.start_offset, records["position"][0])
        if counter.offset < resume_offset:
            counter.skip_lost_records(resume_offset)
        outputs = Outputs()
        if records is None:
            outputs = pipeline.consume_batch(counter.create_heartbeat(header.partition_count, header.now_ms))
            counter.advance_to_end(header.end_offset)
        elif result := counter.count_new_records(records, header.partition_count, header.now_ms):
            batch, rejected = result
            outputs = pipeline.consume_batch(batch)
            outputs.rejected.extend(rejected)
        self.partition_records[key] = counter.export_record()
        return outputs
