"""The records of `NAME.counts`. They use the snapshots' container, and have a format version of their own."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import msgspec
import polars as pl

from pagecast.stream.core.batches import NO_TIME, CountBatch, Origin
from pagecast.stream.engines.kafka.store import MAX_CHUNK_BYTES
from pagecast.stream.state.container import Container
from pagecast.stream.state.schema import StoredStruct, decode_struct

COUNTS_FORMAT_VERSION = 1
_FIXED_BYTES_PER_ROW = 56  # An upper bound for a row without its strings.


class CountBatchHeader(StoredStruct):
    """The stored form of a `CountBatch` without its counts. That class documents the attributes."""

    partition: int
    partitions: int
    read_at_ms: int
    origin: Origin
    watermark_s: int = msgspec.field(name="through_s")
    complete_s: int
    idle_since_ms: int | None
    late_by_s: int
    first_s: int
    lost_from_s: int | None
    history: bool


def split_table(table: pl.DataFrame) -> list[pl.DataFrame]:
    """Split counts or records into one or more consecutive parts, each of which fits in a Kafka record."""
    row_bytes = table["page"].str.len_bytes().cast(pl.Int64).fill_null(0) + _FIXED_BYTES_PER_ROW
    if "reason" in table:
        row_bytes += table["reason"].str.len_bytes().fill_null(0)
    if row_bytes.sum() <= MAX_CHUNK_BYTES:
        return [table]
    return table.with_columns(part=row_bytes.cum_sum() // MAX_CHUNK_BYTES).partition_by("part", include_key=False)


def encode_count_batch(batch: CountBatch) -> Iterator[bytes]:
    """Yield `batch` as one or more record values. Only the first reports a loss, and only the last advances time."""
    *leading_parts, last_part = split_table(batch.counts)
    for part in leading_parts:
        yield _encode_part(replace(batch, counts=part, watermark_s=NO_TIME, complete_s=NO_TIME))
        batch = replace(batch, lost_from_s=None)
    yield _encode_part(replace(batch, counts=last_part))


def encode_record(header: StoredStruct, tables: dict[str, pl.DataFrame]) -> bytes:
    """Return the value of one record of `NAME.counts`, with `header` and the named `tables`."""
    return b"".join(Container(COUNTS_FORMAT_VERSION, msgspec.to_builtins(header), tables=tables).encode_parts())


def decode_record(value: bytes, description: str) -> Container:
    """Invert `encode_record`, leaving the header as JSON values. `description` names the record in error messages.

    Raises:
        CorruptStateError: `value` is truncated, fails its checksum, or is not a container.
        IncompatibleStateError: Its version is newer than `COUNTS_FORMAT_VERSION`.
    """
    return Container.from_chunks([value], description, COUNTS_FORMAT_VERSION)


def decode_count_batch(record: Container) -> CountBatch:
    """Return the batch in `record`, or raise `IncompatibleStateError` if its header is not a `CountBatchHeader`."""
    header = decode_struct(record.values, CountBatchHeader, "The header of a count batch")
    fields: dict[str, Any] = msgspec.structs.asdict(header) | record.tables
    return CountBatch(**fields)


def _encode_part(batch: CountBatch) -> bytes:
    """Return `batch` as one record value, without splitting it. Empty counts are omitted."""
    header = CountBatchHeader(**{name: getattr(batch, name) for name in CountBatchHeader.__struct_fields__})
    return encode_record(header, {"counts": batch.counts} if len(batch.counts) else {})
