"""A local broker, input topics and worker processes for the Kafka benchmarks."""

import re
import subprocess
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from confluent_kafka.admin import NewTopic

from benchmarks.timing import PAGECAST_COMMAND
from pagecast.stream.engines.kafka.cluster import Cluster
from tests.broker import LocalBroker
from tests.processes import wait_until

PARTITION_COUNT = 4
# Substrings of a worker's log messages.
STARTED_MESSAGE = "Reading"
MODEL_READY_MESSAGE = "runs the model"
RESTORED_MESSAGE = "restored in"
TASK_RESTART_MESSAGE = "starts again"


@dataclass(frozen=True)
class Worker:
    """A running subprocess, and the file that receives its standard output and standard error."""

    process: subprocess.Popen[bytes]
    log_path: Path

    def read_log(self) -> str:
        """Return everything that the process has printed so far."""
        return self.log_path.read_text()

    def wait_for_log(self, pattern: str, timeout_s: float = 90) -> str:
        """Block until the log matches the regular expression `pattern`, and return the first match.

        If `pattern` has a group, only that group is returned.

        Raises:
            AssertionError: There was no match within `timeout_s`.
        """
        return wait_until(lambda: re.findall(pattern, self.read_log()), timeout_s)[0]

    def wait_for_restore(self) -> float:
        """Block until the worker has restored the model task, and return the duration that it logs, in seconds."""
        return float(self.wait_for_log(rf"{RESTORED_MESSAGE} ([\d.]+) s", timeout_s=600))

    def wait_for_server_url(self) -> str:
        """Block until a worker with `--serve` has logged the base URL of its HTTP server, and return it."""
        return self.wait_for_log(r"http://\S+")


@contextmanager
def run_broker() -> Iterator[LocalBroker]:
    """Run a single Kafka broker with default timeouts, in a temporary directory, until the context exits."""
    with tempfile.TemporaryDirectory() as directory, LocalBroker(Path(directory), short_timeouts=False) as broker:
        yield broker


@contextmanager
def run_worker(command: list[str]) -> Iterator[Worker]:
    """Start `command` in a temporary directory with its output logged, and kill it when the context exits."""
    with tempfile.TemporaryDirectory() as directory:
        log_path = Path(directory) / "log"
        with log_path.open("wb") as log_file:
            process = subprocess.Popen(command, cwd=directory, stdout=log_file, stderr=log_file)
        try:
            yield Worker(process, log_path)
        finally:
            process.kill()
            process.wait()


def create_input_topic(broker_address: str) -> Cluster:
    """Create a topic of `PARTITION_COUNT` partitions, and return a `Cluster` for it with a random `--name`."""
    name = uuid.uuid4().hex[:8]
    cluster = Cluster(f"kafka://{broker_address}/views-{name}", name)
    futures = cluster.call_admin("create_topics", [NewTopic(cluster.topic, PARTITION_COUNT)])
    futures[cluster.topic].result()
    return cluster


def format_source_url(cluster: Cluster) -> str:
    """Return the `kafka://` URL of the input topic of `cluster`."""
    return f"kafka://{cluster.servers}/{cluster.topic}"


def build_worker_command(cluster: Cluster, *flags: str) -> list[str]:
    """Return the `pagecast run` command for the input topic and name of `cluster`, with `flags` appended."""
    return [*PAGECAST_COMMAND, "run", format_source_url(cluster), "--name", cluster.name, *flags]


def measure_internal_topics_mb(broker: LocalBroker, cluster: Cluster) -> float:
    """Return the size on the broker's disk of the counts, snapshots and state topics of `cluster`, in megabytes."""
    total_bytes = 0
    for suffix in "counts", "snapshots", "state":
        segments = broker.directory.glob(f"**/{cluster.get_prefixed_name(suffix)}-0/*.log")
        total_bytes += sum(segment.stat().st_size for segment in segments)
    return total_bytes / 1e6
