"""Raw JSON events per CPU-second of a worker, on a real broker, against Quix Streams and Faust.

    python -m benchmarks.throughput --quix-python PATH

Quix Streams pins an older confluent-kafka, so it needs a separate environment. The events have two fields and are
Zipf-distributed over 10,000 pages, 10,000 per second of event time. They are keyed by page, so the peers need no
repartition. The peers only count; pagecast also runs its models and alerts. Each figure excludes start-up, measured as
the CPU time of a run on 1,000 events.
"""

import os
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
from confluent_kafka import Consumer, TopicPartition

from benchmarks import clickstream, kafka_harness
from benchmarks.arguments import create_parser
from pagecast.stream.core.errors import ConfigurationError
from pagecast.stream.engines.kafka.cluster import Cluster, produce_record
from pagecast.stream.engines.kafka.status import read_status

PAGE_COUNT = 10_000
STARTUP_EVENT_COUNT = 1000
BATCH_SIZE = 1_000_000
PEERS_DIRECTORY = Path(__file__).resolve().parent / "peers"


class Job(NamedTuple):
    """A stream processor to measure, and the number of events to measure it on."""

    event_count: int
    measure_cpu_s: Callable[[Cluster, str], float]  # takes the input topic and an unused consumer group name


def create_populated_topic(broker_address: str, event_count: int) -> Cluster:
    """Create an input topic that holds `event_count` simulated events, and return its `Cluster`."""
    cluster = kafka_harness.create_input_topic(broker_address)
    rng = np.random.default_rng(0)
    producer = cluster.create_producer({"linger.ms": 50})
    for first_index in range(0, event_count, BATCH_SIZE):
        indices = np.arange(first_index, min(first_index + BATCH_SIZE, event_count))
        times_ms = 1000 * clickstream.START_TIME_S + indices // 10
        if event_count == STARTUP_EVENT_COUNT:  # Spans several buckets, so that start-up includes loading the kernels.
            times_ms += 200 * indices
        pages = clickstream.sample_zipf_pages(rng, PAGE_COUNT, len(times_ms))
        keys, values = clickstream.encode_events(pages, times_ms)
        for key, value in zip(keys, values, strict=True):
            produce_record(producer, cluster.topic, key, value)
    producer.flush()
    return cluster


def measure_cpu_until(command: list[str], is_done: Callable[[], bool]) -> float:
    """Run `command` until `is_done()` is true, kill it, and return its user plus system CPU time in seconds."""
    with kafka_harness.run_worker(command) as worker:
        while not is_done():
            assert worker.process.poll() is None, worker.read_log()
            time.sleep(0.25)
        worker.process.kill()
        _, _, usage = os.wait4(worker.process.pid, 0)
    return usage.ru_utime + usage.ru_stime


def measure_pagecast(engine: str, source: Cluster, name: str) -> float:
    """Return the CPU-seconds in which a worker with that `--engine` and `--name` consumes the topic of `source`."""
    cluster = Cluster(kafka_harness.format_source_url(source), name)

    def is_done() -> bool:
        """Return whether the committed status has a watermark, no input lag and, except on Faust, no model lag."""
        try:
            status = read_status(cluster)
        except ConfigurationError:  # The worker has not committed its settings yet.
            return False
        has_model_lag = engine != "faust" and status["model_lag"] > 0
        return status["lag"] == 0 and not has_model_lag and bool(status.get("watermark"))

    return measure_cpu_until(kafka_harness.build_worker_command(cluster, "--step", "1m", "--engine", engine), is_done)


def measure_peer(python: str, script_name: str, script_option: str, source: Cluster, group_id: str) -> float:
    """Return the CPU-seconds in which a peer's script consumes the whole topic of `source`.

    Args:
        python: The path of the interpreter.
        script_name: A file in `PEERS_DIRECTORY`.
        script_option: The script's last argument, after the broker address, topic and group.
        source: Supplies the broker address and the topic.
        group_id: An unused consumer group.
    """
    end_offsets = source.get_end_offsets(source.topic, list(range(kafka_harness.PARTITION_COUNT)))
    offset_reader = Consumer(
        {"bootstrap.servers": source.servers, "group.id": group_id, "isolation.level": "read_uncommitted"}
    )

    def is_done() -> bool:
        """Return whether the peer's committed offsets have reached the last record of every partition."""
        committed = offset_reader.committed([TopicPartition(source.topic, index) for index in end_offsets], 30)
        return all(position.offset >= end_offsets[position.partition] - 1 for position in committed)

    command = [python, str(PEERS_DIRECTORY / script_name), source.servers, source.topic, group_id, script_option]
    return measure_cpu_until(command, is_done)


def create_jobs(quix_python: str) -> dict[str, Job]:
    """Return the job of each pagecast engine and peer, by label. Quix Streams runs under `quix_python`."""
    measure_quix = partial(measure_peer, quix_python, "quix_count.py")
    measure_faust = partial(measure_peer, sys.executable, "faust_count.py", str(kafka_harness.PARTITION_COUNT))
    return {
        "pagecast": Job(10_000_000, partial(measure_pagecast, "kafka")),
        "pagecast, faust engine": Job(200_000, partial(measure_pagecast, "faust")),
        "Quix Streams, plain state": Job(1_000_000, partial(measure_quix, "state")),
        "Quix Streams, windows": Job(200_000, partial(measure_quix, "window")),
        "Faust, a table": Job(60_000, measure_faust),
    }


def main() -> None:
    """Print each job's median throughput and range over the rounds, and the first job's speedup over it."""
    parser = create_parser(__doc__)
    parser.add_argument("--quix-python", required=True, type=os.path.abspath)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="run only the jobs whose label has this suffix")
    arguments = parser.parse_args()
    jobs = {label: job for label, job in create_jobs(arguments.quix_python).items() if label.endswith(arguments.only)}
    rates_by_label: dict[str, list[float]] = {label: [] for label in jobs}
    event_counts = {STARTUP_EVENT_COUNT} | {job.event_count for job in jobs.values()}
    with kafka_harness.run_broker() as broker:
        topics = {event_count: create_populated_topic(broker.address, event_count) for event_count in event_counts}
        for round_index in range(arguments.rounds):
            for job_index, (label, job) in enumerate(jobs.items()):
                prefix = f"run-{round_index}-{job_index}"
                job.measure_cpu_s(topics[STARTUP_EVENT_COUNT], f"{prefix}-0")  # Populates the compilation caches.
                startup_s = job.measure_cpu_s(topics[STARTUP_EVENT_COUNT], f"{prefix}-1")
                total_s = job.measure_cpu_s(topics[job.event_count], f"{prefix}-2")
                rates_by_label[label].append((job.event_count - STARTUP_EVENT_COUNT) / (total_s - startup_s))
                print(f"{label}: {total_s:.1f} CPU-s, of which {startup_s:.1f} start-up", file=sys.stderr)
    first_label = next(iter(jobs))
    for label, rates in rates_by_label.items():
        speedup = median(rates_by_label[first_label]) / median(rates)
        print(
            f"{label:26} {median(rates):9,.0f} per CPU-second ({min(rates):,.0f} to {max(rates):,.0f}); "
            f"{first_label}: {speedup:.1f} x"
        )


if __name__ == "__main__":
    main()
