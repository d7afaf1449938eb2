"""One test's input topic and name. It uses kafka-python, a client that pagecast does not use."""

import json
import uuid
from contextlib import closing
from pathlib import Path

from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer, TopicPartition

from pagecast import PagecastError
from pagecast.stream.engines.kafka.cluster import Cluster
from pagecast.stream.engines.kafka.state_topic import read_state
from pagecast.stream.engines.kafka.status import read_status
from tests.processes import read_output, wait_until
from tests.traffic import format_time, write_lines

ROOT = Path(__file__).parents[4]


class Deployment:
    """A unique name and input topic on a broker. As a context manager, it kills the test's processes on exit.

    Attributes:
        address: The broker's address.
        pagecast: The test's `Processes`.
        engine: "kafka" or "faust".
        name: The value of `--name`.
        topic: The input topic.
        partition_count: Of the input topic; 0 until it is created.
        url: The input topic's URL.
        cluster: pagecast's own client for the deployment.
    """

    def __init__(self, address, pagecast, engine="kafka"):
        """Choose the names, without creating anything on the broker."""
        self.address = address
        self.pagecast = pagecast
        self.engine = engine
        self.name = f"test-{uuid.uuid4().hex[:8]}"
        self.topic = f"views-{self.name}"
        self.partition_count = 0
        self.url = f"kafka://{address}/{self.topic}"
        self.cluster = Cluster(self.url, self.name)

    def __enter__(self):
        """Return this deployment."""
        return self

    def __exit__(self, *_):
        """Kill every process that the test has started."""
        for process in self.pagecast.started:
            process.kill()

    def open_admin_client(self):
        """Return a context manager for a kafka-python admin client."""
        return closing(KafkaAdminClient(bootstrap_servers=self.address))

    def create_topic(self, partition_count, replication_factor=1):
        """Create the input topic, or grow it to `partition_count` partitions, and return this deployment."""
        with self.open_admin_client() as admin:
            if self.partition_count:
                admin.create_partitions({self.topic: partition_count})
            else:
                options = {"num_partitions": partition_count, "replication_factor": replication_factor}
                admin.create_topics({self.topic: options})
        self.partition_count = partition_count
        wait_until(lambda: self.cluster.find_partition_count(self.topic) == partition_count)
        return self

    def send_records(self, records, partitions=None):
        """Send `records`, bytes or JSON values, round-robin to `partitions`, by default all of them."""
        partitions = partitions or range(self.partition_count)
        with closing(KafkaProducer(bootstrap_servers=self.address, linger_ms=20)) as producer:
            values = (record if isinstance(record, bytes) else json.dumps(record).encode() for record in records)
            futures = [
                producer.send(self.topic, value, partition=partitions[index % len(partitions)])
                for index, value in enumerate(values)
            ]
            producer.flush()
            assert all(future.succeeded() for future in futures)

    def send_complete_through(self, time_s):
        """Send a `complete_through` record for the Unix time `time_s` to every partition."""
        self.send_records([{"complete_through": format_time(time_s)}] * self.partition_count)

    def start_worker(self, *flags, overrides=None, **options):
        """Start `pagecast run` with `flags`, and return the process. A partition is idle after 1 s instead of 10 s."""
        overrides = {"pagecast.stream.counting.idleness.IDLE_AFTER_MS": 1000} | (overrides or {})
        arguments = ["run", self.url, "--name", self.name, "--engine", self.engine, *flags]
        return self.pagecast.start(*arguments, overrides=overrides, **options)

    def read_status(self):
        """Return the committed status, or {} if no worker has started or the broker is restarting."""
        try:
            return read_status(self.cluster)
        except PagecastError:
            return {}

    def read_state(self):
        """Return the committed content of `NAME.state`, without writing a barrier."""
        return read_state(self.cluster, use_barrier=False)

    def wait_until_closed(self, time_s, timeout_s=90):
        """Wait until every bucket before the Unix time `time_s` is closed and committed."""

        def is_closed():
            """Return whether the status has reached `time_s`. Fail if no process is running."""
            assert any(process.poll() is None for process in self.pagecast.started), "No worker is running."
            return (self.read_status().get("closed_before") or "") >= format_time(time_s)

        wait_until(is_closed, timeout_s)

    def read_messages(self, topic_suffix):
        """Return the committed messages of the topic `NAME.topic_suffix`."""
        topic = f"{self.name}.{topic_suffix}"
        settings = {"isolation_level": "read_committed", "auto_offset_reset": "earliest", "fetch_max_wait_ms": 50}
        with closing(KafkaConsumer(bootstrap_servers=self.address, **settings)) as consumer:
            assignment = [TopicPartition(topic, partition) for partition in consumer.partitions_for_topic(topic)]
            consumer.assign(assignment)
            end_offsets = self.cluster.get_end_offsets(topic, [entry.partition for entry in assignment])
            messages = []

            def poll_messages():
                """Add one poll to `messages`, and return whether every partition is at its end."""
                for batch in consumer.poll(50).values():
                    messages.extend(batch)
                return all(consumer.position(entry) >= end_offsets[entry.partition] for entry in assignment)

            wait_until(poll_messages)
        return messages

    def read_output(self, output):
        """Return the published records of one `output`. For the faust engine, byte-identical repeats are dropped."""
        values = [message.value for message in self.read_messages(output)]
        return list(map(json.loads, dict.fromkeys(values) if self.engine == "faust" else values))

    def run_embedded(self, records, *flags, outputs=("forecasts", "impulses", "alerts")):
        """Run the embedded engine on `records` with `flags`, and return its `outputs` by name."""
        directory = self.pagecast.directory / f"embedded-{uuid.uuid4().hex[:8]}"
        self.pagecast("run", write_lines(directory.with_suffix(".jsonl"), records), "--out", directory, *flags)
        return {output: read_output(directory, output) for output in outputs}

    def assert_published(self, expected, expected_rejected=()):
        """Assert that exactly the `expected` records, by output, and `expected_rejected` were published, each once."""
        for output, records in expected.items():
            actual = self.read_output(output)
            assert len(actual) == len(records), f"{len(actual)} {output} were published, not {len(records)}"
            assert index_by_id(actual) == index_by_id(records)
        assert _sort_without_ids(self.read_output("rejected")) == _sort_without_ids(expected_rejected)


def index_by_id(records):
    """Return `records` as a dict by their id."""
    return {record["id"]: record for record in records}


def create_prelude(module, call):
    """Return Python source that imports `module` of this test package in a worker, and runs `module.call`."""
    return f"import sys\nsys.path.append({str(ROOT)!r})\nfrom {__package__} import {module}\n{module}.{call}"


def _sort_without_ids(records):
    """Return rejected `records` as sorted JSON without their ids, which hash the file or topic that they came from."""
    return sorted(json.dumps(record | {"id": None}, sort_keys=True) for record in records)
