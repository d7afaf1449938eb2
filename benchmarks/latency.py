"""Latency from the record that closes a bucket to its alert at a read_committed consumer, on a real broker.

    python -m benchmarks.latency [--rate 100000] [--buckets 120]

Events are Zipf-distributed over 10,000 pages. Event time starts in the past and runs 30 times as fast as wall time, so
a 1-minute bucket closes every 2 seconds, and the run includes hourly forecasts and snapshots. In each bucket a
different page surges.
"""

import json
import threading
import time
from datetime import datetime

import numpy as np
import polars as pl
from confluent_kafka import OFFSET_BEGINNING, TopicPartition

from benchmarks import clickstream, kafka_harness
from benchmarks.arguments import create_parser
from pagecast.stream.engines.kafka.cluster import Cluster, is_partition_eof, produce_record
from tests.processes import wait_until

PAGE_COUNT = 10_000
STEP_S = 60
WALL_S_PER_BUCKET = 2
LATENESS_S = 30  # the worker's default
WARM_UP_BUCKETS = 24
SURGE_VIEWS = 2000
SURGE_OFFSET_S = 10  # from the start of the bucket


def get_surging_page(bucket: int) -> str:
    """Return the name of the page that surges in `bucket`, which is counted from the start of the run."""
    return clickstream.create_page_names(PAGE_COUNT)[1000 + bucket]


def produce_events(cluster: Cluster, events_per_s: int, bucket_count: int) -> tuple[dict[int, float], float]:
    """Produce enough events to close `bucket_count` buckets, with a surge in each one after the warm-up.

    Args:
        cluster: Supplies the input topic.
        events_per_s: The target rate, per second of wall time.
        bucket_count: The number of buckets, including the warm-up.

    Returns:
        By bucket, the Unix wall time at which its closing record was sent; and the achieved events per second.
    """
    rng = np.random.default_rng(0)
    producer = cluster.create_producer()
    batch_size = events_per_s * WALL_S_PER_BUCKET // STEP_S  # There is one batch per second of event time.
    batch_count = STEP_S * (bucket_count + 1)
    page_sample = clickstream.sample_zipf_pages(rng, PAGE_COUNT, 100 * batch_size)
    close_times_s = {}
    start_s = time.time()
    for event_time_s in range(batch_count):
        bucket, offset_s = divmod(event_time_s, STEP_S)
        pages = page_sample.slice(int(rng.integers(99 * batch_size)), batch_size)
        if offset_s == SURGE_OFFSET_S and bucket >= WARM_UP_BUCKETS:
            pages = pl.concat([pages, pl.Series([get_surging_page(bucket)] * SURGE_VIEWS)])
        times_ms = np.full(len(pages), 1000 * (clickstream.START_TIME_S + event_time_s))
        keys, values = clickstream.encode_events(pages, times_ms)
        send_time_s = start_s + event_time_s * WALL_S_PER_BUCKET / STEP_S
        time.sleep(max(send_time_s - time.time(), 0))
        if offset_s == LATENESS_S:
            close_times_s[bucket - 1] = time.time()
        for key, value in zip(keys, values, strict=True):
            produce_record(producer, cluster.topic, key, value)
        producer.poll(0)
    producer.flush()
    return close_times_s, batch_size * batch_count / (time.time() - start_s)


def record_alert_times(cluster: Cluster, alert_times_s: dict[int, float], stop: threading.Event) -> None:
    """Consume alerts until `stop` is set, storing in `alert_times_s` the wall time of each bucket's surge alert."""
    consumer = cluster.create_consumer("benchmark", {"fetch.wait.max.ms": 10})
    consumer.assign([TopicPartition(cluster.get_prefixed_name("alerts"), 0, OFFSET_BEGINNING)])
    while not stop.is_set():
        message = consumer.poll(0.1)
        if message is None or is_partition_eof(message):
            continue
        alert = json.loads(message.value() or b"")
        event_time_s = int(datetime.fromisoformat(alert["time"]).timestamp())
        bucket = (event_time_s - clickstream.START_TIME_S) // STEP_S
        if alert["status"] == "firing" and alert["page"] == get_surging_page(bucket):
            alert_times_s[bucket] = time.time()


def main() -> None:
    """Print the median, 99th percentile and maximum of the alert latency."""
    parser = create_parser(__doc__)
    parser.add_argument("--rate", type=int, default=100_000)
    parser.add_argument("--buckets", type=int, default=120)
    arguments = parser.parse_args()
    alert_times_s: dict[int, float] = {}
    stop = threading.Event()
    with kafka_harness.run_broker() as broker:
        cluster = kafka_harness.create_input_topic(broker.address)
        with kafka_harness.run_worker(kafka_harness.build_worker_command(cluster, "--step", "1m")) as worker:
            worker.wait_for_log(kafka_harness.MODEL_READY_MESSAGE)
            threading.Thread(target=record_alert_times, args=[cluster, alert_times_s, stop]).start()
            try:
                bucket_count = WARM_UP_BUCKETS + arguments.buckets
                close_times_s, events_per_s = produce_events(cluster, arguments.rate, bucket_count)
                wait_until(lambda: len(alert_times_s) == arguments.buckets)
            finally:
                stop.set()
    latencies_s = {bucket: alert_time_s - close_times_s[bucket] for bucket, alert_time_s in alert_times_s.items()}
    median_s, p99_s, max_s = np.quantile(list(latencies_s.values()), [0.5, 0.99, 1])
    print(f"{events_per_s:,.0f} events a second; {len(latencies_s)} alerts")
    print(f"median {median_s:.2f} s, 99th percentile {p99_s:.2f} s, maximum {max_s:.2f} s")
    print("over 1 s:", {bucket: round(latency_s, 2) for bucket, latency_s in latencies_s.items() if latency_s > 1})


if __name__ == "__main__":
    main()
