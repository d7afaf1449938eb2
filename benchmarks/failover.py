"""Time from stopping the worker that owns the model task until a standby closes the next bucket, on a real broker.

    python -m benchmarks.failover [--pages 100000]

Every page has a count in each 5-minute bucket for over a day, so the snapshot is as incompressible as a real one.
"""

import signal
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import orjson
import polars as pl

from benchmarks import clickstream, kafka_harness
from benchmarks.arguments import create_parser
from pagecast import PagecastError
from pagecast.stream.engines.kafka.cluster import Cluster, produce_record
from pagecast.stream.engines.kafka.status import read_status
from tests.processes import wait_until
from tests.traffic import format_time

STEP_S = 300
HISTORY_BUCKETS = 300
SIGTERM_EXIT_TIMEOUT_S = 10


def get_start_time_s(bucket: int) -> int:
    """Return the Unix start time of `bucket`, which is counted from the start of the history."""
    return clickstream.START_TIME_S + bucket * STEP_S


def simulate_counts(page_count: int, bucket: int) -> pl.DataFrame:
    """Return one Poisson count per page for `bucket`, as page, time and views."""
    views = np.random.default_rng(bucket).poisson(50, page_count)
    page_names = clickstream.create_page_names(page_count)
    return pl.DataFrame({"page": page_names, "time": get_start_time_s(bucket), "views": views})


def produce_bucket(cluster: Cluster, page_count: int, bucket: int) -> None:
    """Produce a count per page for `bucket`, then to every partition the `complete_through` record that closes it."""
    producer = cluster.create_producer()
    for value in simulate_counts(page_count, bucket).to_struct().struct.json_encode():
        produce_record(producer, cluster.topic, None, value)
    producer.flush()
    complete_through = orjson.dumps({"complete_through": get_start_time_s(bucket + 1)})
    for partition in range(kafka_harness.PARTITION_COUNT):
        produce_record(producer, cluster.topic, None, complete_through, partition=partition)
    producer.flush()


def wait_until_closed(cluster: Cluster, bucket: int) -> None:
    """Block until the committed status shows `bucket` as the last closed bucket. Fail after 10 minutes."""
    expected = format_time(get_start_time_s(bucket + 1))

    def is_closed() -> bool:
        """Sleep 0.2 s, then return whether the status is readable and shows `bucket` as the last closed one."""
        time.sleep(0.2)
        try:
            return read_status(cluster).get("closed_before") == expected
        except PagecastError:
            return False

    wait_until(is_closed, 600)


def main() -> None:
    """Print the failover time after each of SIGKILL, SIGSTOP and SIGTERM."""
    parser = create_parser(__doc__)
    parser.add_argument("--pages", type=int, default=100_000)
    page_count = parser.parse_args().pages
    with kafka_harness.run_broker() as broker, tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        cluster = kafka_harness.create_input_topic(broker.address)
        history_path = Path(directory) / "history.parquet"
        pl.concat(simulate_counts(page_count, bucket) for bucket in range(HISTORY_BUCKETS)).write_parquet(history_path)
        command = kafka_harness.build_worker_command(cluster, "--history", str(history_path))
        owner = stack.enter_context(kafka_harness.run_worker(command))
        bucket = HISTORY_BUCKETS
        for stop_signal in signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM:
            for _ in range(3):
                produce_bucket(cluster, page_count, bucket)
                wait_until_closed(cluster, bucket)
                bucket += 1
            standby = stack.enter_context(kafka_harness.run_worker(command))
            standby.wait_for_log(kafka_harness.STARTED_MESSAGE)
            produce_bucket(cluster, page_count, bucket)
            wait_until_closed(cluster, bucket)
            bucket += 1
            assert kafka_harness.MODEL_READY_MESSAGE not in standby.read_log()
            owner.process.send_signal(stop_signal)
            signal_time_s = time.monotonic()
            produce_bucket(cluster, page_count, bucket)
            if stop_signal == signal.SIGTERM:
                exit_code = owner.process.wait(signal_time_s + SIGTERM_EXIT_TIMEOUT_S - time.monotonic())
                assert exit_code == 0, owner.read_log()
            wait_until_closed(cluster, bucket)
            failover_s = time.monotonic() - signal_time_s
            print(f"{stop_signal.name}: {failover_s:.1f} s. {standby.read_log().splitlines()[-1]}")
            owner = standby
            bucket += 1


if __name__ == "__main__":
    main()
