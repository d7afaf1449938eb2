"""Counts by page and bucket, and the batches in which they pass from the count step to the model step."""

from dataclasses import dataclass, field
from typing import Any

import polars as pl

NO_TIME = -1  # The value of a time or bucket field that is not known yet.
COUNT_SCHEMA = pl.Schema({"page": pl.String, "bucket": pl.Int64, "views": pl.Float64})

type Origin = dict[str, Any]  # {"file": name}, or {"topic": name, "partition": number}


def _create_empty_counts() -> pl.DataFrame:
    """Return a table of counts, with record positions, that has no rows."""
    return COUNT_SCHEMA.to_frame().with_columns(first=0, last=0, records=0)


@dataclass(frozen=True)
class CountBatch:
    """Partial counts from one input partition, with that partition's progress in event time.

    Attributes:
        partition: The partition's index.
        partitions: The number of partitions of the input.
        read_at_ms: The wall time at which the batch was read, in Unix milliseconds.
        origin: The file or topic partition, for rejected records.
        counts: `COUNT_SCHEMA`, optionally with each row's number of `records` and their `first` and `last` position.
        watermark_s: No more records are expected from before this Unix time.
        complete_s: Like `watermark_s`, but stated by a `complete_through` record or by the end of a file.
        idle_since_ms: Set only in a heartbeat: the partition has had no record since this wall time.
        late_by_s: The largest delay of a record behind the partition's newest event time.
        first_s: The earliest event time in the batch, late records excluded.
        lost_from_s: Set if the records from this event time on were deleted before they were read.
        history: Whether the batch belongs to a warm start on past traffic, whose incidents are never live.
    """

    partition: int
    partitions: int
    read_at_ms: int
    origin: Origin = field(default_factory=dict)
    counts: pl.DataFrame = field(default_factory=_create_empty_counts)
    watermark_s: int = NO_TIME
    complete_s: int = NO_TIME
    idle_since_ms: int | None = None
    late_by_s: int = 0
    first_s: int = NO_TIME
    lost_from_s: int | None = None
    history: bool = False


def aggregate_counts(counts: pl.DataFrame) -> pl.DataFrame:
    """Sum `counts` to one row per page and bucket, in no particular order. A sum of only nulls is null.

    If `counts` has `first`, `last` and `records`, they become their minimum, maximum and sum.
    """
    views = pl.col("views")
    total = pl.when(views.count() > 0).then(views.sum()) if counts["views"].has_nulls() else views.sum()
    positions = [pl.col("first").min(), pl.col("last").max(), pl.sum("records")] if "first" in counts else []
    return counts.group_by("page", "bucket").agg(total.alias("views"), *positions)


def describe_source(origin: Origin, first_position: int, last_position: int) -> dict[str, Any]:
    """Return the `source` field of a rejected record: `origin` plus a line number or a range of offsets."""
    if "file" in origin:
        return origin | {"line": first_position}
    return origin | {"offsets": [first_position, last_position]}
