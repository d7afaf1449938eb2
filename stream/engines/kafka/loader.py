"""`pagecast send`: writing finite input to the input topic."""

import orjson
import polars as pl
from confluent_kafka import KafkaError, KafkaException

from pagecast.stream.core.buckets import Buckets
from pagecast.stream.core.errors import BrokerError, InputError
from pagecast.stream.core.records import select_records
from pagecast.stream.counting.time_inference import find_complete_time
from pagecast.stream.engines.kafka.cluster import Cluster, flush_producer, produce_record
from pagecast.stream.engines.kafka.topics import TopicSpec, create_topics
from pagecast.stream.formats.timestamps import to_datetimes

RECORDS_PER_SLICE = 100_000


def send_records(records: pl.DataFrame, buckets: Buckets, cluster: Cluster) -> int:
    """Send the valid `records` to the input topic in time order, then a `complete_through` record to each partition.

    The topic is created if it is missing. `buckets` determines the time through which the input is complete. If there
    is none, no `complete_through` record is sent.

    Returns:
        The number of records sent, without the `complete_through` records.

    Raises:
        InputError: A record has fractional views.
        BrokerError: The broker is unreachable, or did not accept every record.
        ConfigurationError: A client setting is invalid, or the broker refused to create the topic.
    """
    views = select_records(records).sort("time", maintain_order=True)
    fractional_views = views["views"].filter(views["views"] % 1 != 0)
    if len(fractional_views):
        raise InputError(f"Views on a topic are whole numbers, but a record has views={fractional_views[0]}.")
    errors: list[KafkaError] = []
    acl_hint = f"Sending requires the right to write to {cluster.topic}."
    cluster.connect()
    try:
        if not cluster.find_partition_count(cluster.topic):
            create_topics(cluster, {cluster.topic: TopicSpec()}, cluster.replication_factor)
        producer = cluster.create_producer(
            {"delivery.report.only.error": True, "on_delivery": lambda error, _: errors.append(error), "linger.ms": 50}
        )
        for part in views.iter_slices(RECORDS_PER_SLICE):
            for page, value in zip(part["page"].to_list(), _encode_json(part).to_list(), strict=True):
                produce_record(producer, cluster.topic, page, value)
        flush_producer(producer)
        complete_s = None if errors else find_complete_time(records, buckets)
        if complete_s is not None:
            value = orjson.dumps({"complete_through": buckets.format_time(complete_s)})
            for partition in range(cluster.get_partition_count(cluster.topic)):
                produce_record(producer, cluster.topic, None, value, partition=partition)
            flush_producer(producer)
    except KafkaException as error:
        raise cluster.create_broker_error(error, acl_hint) from None
    if errors:
        cause = cluster.create_broker_error(KafkaException(errors[0]), acl_hint)
        raise BrokerError(f"{len(errors):,} of the records were not sent. {cause}")
    return len(views)


def _encode_json(records: pl.DataFrame) -> pl.Series:
    """Return each of `records` as the bytes of a JSON object: its page, its UTC time and, for a count, its views."""
    time = to_datetimes(records["time"], "UTC").dt.to_string("%Y-%m-%dT%H:%M:%SZ")
    table = records.with_columns(pl.col("views").cast(pl.Int64), time=time)
    count_json = pl.struct("page", "time", "views").struct.json_encode()
    event_json = pl.struct("page", "time").struct.json_encode()
    return table.select(pl.when("is_count").then(count_json).otherwise(event_json)).to_series().cast(pl.Binary)
