"""A million pages at a 1-minute step with --horizon 60, on a real broker.

    python -m benchmarks.million_pages [--pages 1000000]

The worker starts with two full years of state, just before a new year. Every page has a count record in every bucket,
and a `complete_through` record closes the bucket. Buckets are sent as fast as they are consumed, so hourly forecasts,
the yearly refit and snapshots all occur within a few minutes. A bucket's close latency is from its `complete_through`
record to the commit that shows it closed.
"""

import multiprocessing
import threading
import time
from collections.abc import Callable
from dataclasses import asdict
from statistics import median
from typing import Any

import numpy as np
import orjson
import polars as pl
from confluent_kafka import OFFSET_BEGINNING, TopicPartition

from benchmarks import clickstream, kafka_harness, simulation
from benchmarks.arguments import create_parser
from benchmarks.timing import read_cpu_time_s, read_memory_mb
from pagecast.stream.core.clock import get_wall_time_ms
from pagecast.stream.core.settings import Settings
from pagecast.stream.engines.kafka.cluster import Cluster, is_partition_eof, produce_record
from pagecast.stream.engines.kafka.status import read_status
from pagecast.stream.engines.kafka.store import SnapshotStore
from pagecast.stream.engines.kafka.transactions import Transactions
from pagecast.stream.engines.kafka.worker import KafkaJob, prepare_worker
from tests.processes import wait_until

STEP_S = 60
HORIZON = 60
BUCKETS_BEFORE_NEW_YEAR = 8
BUCKET_COUNT = 13
START_TIME_S = simulation.NEW_YEAR_S - BUCKETS_BEFORE_NEW_YEAR * STEP_S
IDLE_WINDOW_S = 1.5
MAX_IDLE_CPU_S = 0.15  # within that window


def _commit_warm_state(source_url: str, name: str, page_count: int, stop_s: int) -> float:
    """Create the topics of `name`, commit a snapshot with history up to `stop_s`, and return its size in megabytes."""
    cluster = Cluster(source_url, name)
    settings = Settings(STEP_S, horizon=HORIZON, max_pages=page_count)
    prepare_worker(KafkaJob(cluster, settings), threading.Event())
    pipeline = simulation.create_warm_pipeline(page_count, settings, stop_s)
    snapshot = pipeline.create_snapshot().with_values(feed={})
    manifest = SnapshotStore(cluster).write_snapshot(snapshot, 0, get_wall_time_ms())
    model_state = {
        "position": [0, pipeline.model.next_bucket, 0],
        "snapshots": [asdict(manifest)],
        "refused": {},
        "status": pipeline.get_status(),
    }
    Transactions(cluster, "model", 60).commit({"model": model_state}, None, [])
    return sum(array.nbytes for array in snapshot.arrays.values()) / 1e6


def seed_state(cluster: Cluster, page_count: int, stop_s: int) -> tuple[list[str], float]:
    """Store on the broker the state of `page_count` pages with two years of history up to the Unix time `stop_s`.

    A subprocess builds the state, so that its memory is freed before the worker starts.

    Returns:
        The command of a worker that resumes from that state, and the state's size in megabytes.
    """
    source_url = kafka_harness.format_source_url(cluster)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        size_mb = pool.apply(_commit_warm_state, [source_url, cluster.name, page_count, stop_s])
    flags = ["--step", "1m", "--horizon", str(HORIZON), "--max-pages", str(page_count)]
    return kafka_harness.build_worker_command(cluster, *flags), size_mb


class CommitMonitor:
    """Consumes `NAME.state` to track what the worker has committed.

    Attributes:
        snapshot_durations_s: By snapshot key, the time from the start of its write until its commit was consumed.
    """

    def __init__(self, cluster: Cluster) -> None:
        """Assign a consumer to the beginning of the state topic of `cluster`."""
        self.snapshot_durations_s: dict[str, float] = {}
        self._state: dict[str, Any] = {}
        self._consumer = cluster.create_consumer("benchmark", {"fetch.wait.max.ms": 10})
        self._consumer.assign([TopicPartition(cluster.get_prefixed_name("state"), 0, OFFSET_BEGINNING)])

    @property
    def read_record_count(self) -> int:
        """The number of input records that the count tasks have read and committed, over all partitions."""
        count_states = [value["step"] for key, value in self._state.items() if key.startswith("count/")]
        return sum(count_state["tally"].get("read", 0) for count_state in count_states)

    @property
    def next_bucket(self) -> int:
        """The first bucket that is not closed, as of the model task's last commit."""
        return self._state["model"]["position"][1]

    @property
    def pending_forecast_count(self) -> int:
        """The number of forecasts that are due but not published, as of the model task's last commit."""
        return self._state["model"]["position"][2]

    def wait_until(self, condition: Callable[[], bool]) -> None:
        """Consume commits until there is a snapshot and `condition()` is true. Fail after 10 minutes."""
        wait_until(lambda: self._poll_commits() and condition(), 600)

    def _poll_commits(self) -> bool:
        """Apply the available state records, time any new snapshot, and return whether a snapshot is committed."""
        for message in self._consumer.consume(10_000, 0.02):
            if is_partition_eof(message):
                continue
            key = message.key()
            value = message.value()
            if key and value:
                self._state[key.decode()] = orjson.loads(value)
        manifests = self._state.get("model", {}).get("snapshots")
        if not manifests:
            return False
        age_s = (get_wall_time_ms() - manifests[-1]["written_at_ms"]) / 1000
        self.snapshot_durations_s.setdefault(manifests[-1]["key"], age_s)
        return True


def produce_counts(cluster: Cluster, page_count: int, time_s: int) -> None:
    """Produce and flush one simulated count record per page, for the bucket that starts at the Unix time `time_s`."""
    producer = cluster.create_producer({"linger.ms": 50})
    views = simulation.simulate_views(np.array([time_s]), page_count)[0]
    table = pl.DataFrame({"page": clickstream.create_page_names(page_count), "time": time_s, "views": views})
    for value in table.to_struct().struct.json_encode().to_list():
        produce_record(producer, cluster.topic, None, value)
    producer.flush()


def produce_complete_through(cluster: Cluster, time_s: int) -> float:
    """Produce a `complete_through` record for `time_s` to every partition, and return the monotonic send time."""
    producer = cluster.create_producer()
    producer.list_topics(cluster.topic)  # Connects outside the timed region.
    send_time_s = time.monotonic()
    value = orjson.dumps({"complete_through": time_s})
    for partition in range(kafka_harness.PARTITION_COUNT):
        produce_record(producer, cluster.topic, None, value, partition=partition)
    producer.flush()
    return send_time_s


def wait_until_idle(pid: int, monitor: CommitMonitor) -> None:
    """Poll `monitor` until the process `pid` uses almost no CPU, as a worker does for most of a real minute.

    It also waits for a committed snapshot, and fails after 10 minutes.
    """
    samples = [(time.monotonic(), read_cpu_time_s(pid))]

    def is_idle() -> bool:
        """Sample the process's CPU time, and return whether it grew by under `MAX_IDLE_CPU_S` in `IDLE_WINDOW_S`."""
        now_s = time.monotonic()
        cpu_s = read_cpu_time_s(pid)
        samples.append((now_s, cpu_s))
        earlier_cpu_s = [sample_cpu_s for time_s, sample_cpu_s in samples if time_s < now_s - IDLE_WINDOW_S]
        return bool(earlier_cpu_s) and cpu_s - earlier_cpu_s[-1] < MAX_IDLE_CPU_S

    monitor.wait_until(is_idle)


def measure_bucket(
    cluster: Cluster, monitor: CommitMonitor, pid: int, page_count: int, bucket_index: int
) -> tuple[float, float]:
    """Send and close the run's bucket `bucket_index`, print its timings, and wait until the worker `pid` is idle.

    Returns:
        The close latency, and the worker's CPU time for the whole bucket, both in seconds.
    """
    start_s = START_TIME_S + bucket_index * STEP_S
    stop_s = start_s + STEP_S
    initial_cpu_s = read_cpu_time_s(pid)
    produce_counts(cluster, page_count, start_s)
    monitor.wait_until(lambda: monitor.read_record_count == (bucket_index + 1) * page_count)
    wait_until_idle(pid, monitor)
    send_time_s = produce_complete_through(cluster, stop_s)
    monitor.wait_until(lambda: monitor.next_bucket >= stop_s // STEP_S)
    latency_s = time.monotonic() - send_time_s
    if stop_s == simulation.NEW_YEAR_S:
        monitor.wait_until(lambda: monitor.pending_forecast_count == 0)
        print(f"the year's last bucket, refit and hourly forecasts: {time.monotonic() - send_time_s:.0f} s")
    wait_until_idle(pid, monitor)
    cpu_s = read_cpu_time_s(pid) - initial_cpu_s
    print(f"  closed in {latency_s:.2f} s; {cpu_s:.1f} CPU-s for the bucket", flush=True)
    return latency_s, cpu_s


def report_run(cluster: Cluster, worker: kafka_harness.Worker, monitor: CommitMonitor, page_count: int) -> None:
    """Send `BUCKET_COUNT` buckets, assert that no record was lost and no task restarted, and print a summary."""
    pid = worker.process.pid
    timings = [measure_bucket(cluster, monitor, pid, page_count, index) for index in range(BUCKET_COUNT)]
    latencies_s, cpu_times_s = zip(*timings, strict=True)
    status = read_status(cluster)
    log = worker.read_log()
    assert status["counted_records"] == BUCKET_COUNT * page_count, status
    assert log.count(kafka_harness.MODEL_READY_MESSAGE) == 1, log
    assert kafka_harness.TASK_RESTART_MESSAGE not in log, log
    forecast_count = cluster.get_end_offsets(cluster.get_prefixed_name("forecasts"), [0])[0]
    _, *snapshot_durations_s = monitor.snapshot_durations_s.values()  # The first is the seeded snapshot.
    print(f"median close latency {median(latencies_s):.2f} s; median {median(cpu_times_s):.1f} CPU-s per bucket")
    print(f"no record lost, no rebalance; about {forecast_count:,} forecasts")
    print("snapshot durations:", ", ".join(f"{duration_s:.0f} s" for duration_s in snapshot_durations_s))
    print(f"peak memory {read_memory_mb(pid, 'VmHWM'):,.0f} MB")


def main() -> None:
    """Measure a worker on seeded state, then its restore after SIGKILL and the size of the internal topics."""
    parser = create_parser(__doc__)
    parser.add_argument("--pages", type=int, default=1_000_000)
    page_count = parser.parse_args().pages
    with kafka_harness.run_broker() as broker:
        cluster = kafka_harness.create_input_topic(broker.address)
        command, state_mb = seed_state(cluster, page_count, START_TIME_S)
        monitor = CommitMonitor(cluster)
        with kafka_harness.run_worker(command) as worker:
            restore_s = worker.wait_for_restore()
            print(f"{page_count:,} pages, {state_mb:,.0f} MB of state, restored in {restore_s:.0f} s", flush=True)
            report_run(cluster, worker, monitor, page_count)
        with kafka_harness.run_worker(command) as worker:
            print(f"after SIGKILL, restored and replayed in {worker.wait_for_restore():.0f} s")
        topics_mb = kafka_harness.measure_internal_topics_mb(broker, cluster)
        print(f"internal topics on the broker's disk: {topics_mb:,.0f} MB")


if __name__ == "__main__":
    main()
