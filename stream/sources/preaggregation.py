"""Sums raw events while finite input is read, so that memory does not grow with the number of lines."""

from collections.abc import Iterable

import polars as pl

from pagecast.stream.core.buckets import Buckets
from pagecast.stream.core.name_index import compact_strings
from pagecast.stream.core.records import IS_FILTERED, IS_VIEW, RECORD_SCHEMA
from pagecast.stream.core.settings import HOUR_S, Settings

PREAGGREGATION_THRESHOLD_ROWS = 200_000
_AGGREGATIONS = (pl.max("time"), pl.sum("records"), pl.min("position"))


def preaggregate_events(batches: Iterable[pl.DataFrame], settings: Settings, prior_record_count: int) -> pl.DataFrame:
    """Concatenate one source's batches, summing its raw events if there are over `PREAGGREGATION_THRESHOLD_ROWS`.

    Filtered records are summed to a row per batch and reason. Counts, `complete_through` records and rejected
    records keep their rows.

    Args:
        batches: The source's records, in order.
        settings: Supplies the step and the time zone.
        prior_record_count: How many records earlier sources had. Above the threshold, a short source is summed too.
    """
    buckets = Buckets(settings.step_s, settings.timezone)
    other_tables = []
    event_tables = []
    event_row_count = 0
    summed_row_count = 0  # just after the last summation
    for batch in batches:
        if batch["reason"].null_count() == len(batch) and batch["is_count"].all():
            other_tables.append(batch)
            continue
        masks = batch.select(is_filtered=IS_FILTERED, is_event=IS_VIEW & ~pl.col("is_count"))
        filtered = batch.select("reason", "time", "records", "position").filter(masks["is_filtered"])
        filtered_sums = filtered.group_by("reason").agg(*_AGGREGATIONS)
        other_tables.append(_convert_sums_to_records(filtered_sums.with_columns(page=pl.lit(None, pl.String))))
        other_tables.append(_compact_pages(batch.filter(~masks["is_filtered"] & ~masks["is_event"])))
        event_tables.append(batch.filter(masks["is_event"]))
        event_row_count += len(event_tables[-1])
        if event_row_count > max(PREAGGREGATION_THRESHOLD_ROWS, 2 * summed_row_count):
            event_tables = [_sum_events(pl.concat(event_tables), buckets)]
            summed_row_count = len(event_tables[0])
            event_row_count = summed_row_count
    if event_row_count and (summed_row_count or prior_record_count > PREAGGREGATION_THRESHOLD_ROWS):
        event_tables = [_sum_events(pl.concat(event_tables), buckets)]
    records = pl.concat(other_tables + event_tables)
    return records.sort("position", maintain_order=True) if event_tables else records


def _sum_events(events: pl.DataFrame, buckets: Buckets) -> pl.DataFrame:
    """Return one record per page, bucket and hour of `events`, with their latest time and first position."""
    times_s = events["time"].to_numpy()
    bucket_hours = buckets.get_buckets(times_s) * 2**20 + times_s // HOUR_S % 2**20
    sums = events.group_by("page", pl.lit(bucket_hours).alias("bucket_hour")).agg(*_AGGREGATIONS)
    return _compact_pages(_convert_sums_to_records(sums.with_columns(reason=pl.lit(None, pl.String))))


def _convert_sums_to_records(sums: pl.DataFrame) -> pl.DataFrame:
    """Return rows of `page`, `reason`, `time`, `records` and `position` in `RECORD_SCHEMA`, with a view per record."""
    views = pl.col("records").cast(pl.Float64)
    events = sums.with_columns(written="page", day=pl.lit(None, pl.Date), views=views, is_count=False, is_mark=False)
    return events.select(RECORD_SCHEMA.names())


def _compact_pages(records: pl.DataFrame) -> pl.DataFrame:
    """Return `records` with copied page names as `page` and `written`, so that the input buffer can be freed."""
    names = compact_strings(records["page"].unique())
    page = pl.col("page").replace_strict(names, names, return_dtype=pl.String)
    return records.with_columns(page, written=page) if len(records) else RECORD_SCHEMA.to_frame()
