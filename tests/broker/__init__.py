"""Real Apache Kafka brokers without Docker: their jars come from Maven, and they listen on loopback."""

import hashlib
import os
import shutil
import socket
import subprocess
import time
from itertools import islice
from pathlib import Path

from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient
from filelock import FileLock

from tests.processes import wait_until

POM = Path(__file__).with_name("pom.xml")
JARS = POM.parents[2] / ".cache" / f"kafka-{hashlib.sha256(POM.read_bytes()).hexdigest()[:8]}"
CAN_RUN = bool(shutil.which("java") and (JARS.exists() or shutil.which("mvn")))
PASSWORD = "test-only-password"
# One port range for each process, below the ephemeral range, from which a stopped server's port could be reassigned.
_PORTS = iter(range(10_000 + os.getpid() % 200 * 100, 32_768))

_SETTINGS = """
process.roles=broker,controller
node.id=1
controller.quorum.voters=1@127.0.0.1:{CONTROLLER}
controller.listener.names=CONTROLLER
inter.broker.listener.name=PLAINTEXT
listener.security.protocol.map=CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT,SSL:SSL,SASL_SSL:SASL_SSL
listeners={listeners}
log.dirs={directory}/log
offsets.topic.replication.factor=1
offsets.topic.num.partitions=2
transaction.state.log.replication.factor=1
transaction.state.log.min.isr=1
transaction.state.log.num.partitions=2
group.initial.rebalance.delay.ms=0
"""
# The topic defaults stay at one replica, so a topic is replicated only if its creator asks for that.
_CLUSTER_SETTINGS = """
process.roles=broker,controller
node.id={node_id}
controller.quorum.voters={voters}
controller.listener.names=CONTROLLER
listeners=CONTROLLER://127.0.0.1:{controller_port},PLAINTEXT://{address}
log.dirs={directory}/log
min.insync.replicas=2
offsets.topic.replication.factor=3
offsets.topic.num.partitions={coordinator_partition_count}
transaction.state.log.replication.factor=3
transaction.state.log.min.isr=2
transaction.state.log.num.partitions={coordinator_partition_count}
group.initial.rebalance.delay.ms=0
broker.heartbeat.interval.ms=500
broker.session.timeout.ms=4000
replica.fetch.backoff.ms=200
log.cleaner.dedupe.buffer.size=8388608
"""
_COORDINATOR_PARTITION_COUNT = 3
_CLUSTER_ID = "cGFnZWNhc3QtdGVzdGluZw"
# These shorten the detection of a dead worker.
_SHORT_TIMEOUT_SETTINGS = """
group.min.session.timeout.ms=1000
transaction.abort.timed.out.transaction.cleanup.interval.ms=500
"""
# Without SASL everything is allowed. With it, only what an ACL allows.
_SECURITY_SETTINGS = """
authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer
super.users=User:ANONYMOUS
ssl.keystore.type=PKCS12
ssl.keystore.location={directory}/broker.p12
ssl.keystore.password={password}
sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-256,SCRAM-SHA-512
listener.name.sasl_ssl.plain.sasl.jaas.config={module}.plain.PlainLoginModule required user_pagecast="{password}";
listener.name.sasl_ssl.scram-sha-256.sasl.jaas.config={module}.scram.ScramLoginModule required;
listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config={module}.scram.ScramLoginModule required;
"""


def find_free_ports(count):
    """Return `count` loopback ports that are free, and that this process has not returned before."""
    return list(islice(filter(_is_free, _PORTS), count))


def _is_free(port):
    """Return whether a server can bind to `port` on loopback."""
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return False
    return True


def create_java_command(main, *arguments, heap_mb=1024):
    """Return the command that runs Kafka's class `main` with `arguments`. The first call downloads the jars."""
    with FileLock(JARS.with_suffix(".lock")):
        if not JARS.exists():
            partial_directory = JARS.with_suffix(".partial")
            fetch = [
                "mvn",
                "-q",
                "-B",
                "-f",
                POM,
                "dependency:copy-dependencies",
                f"-DoutputDirectory={partial_directory}",
            ]
            subprocess.run(fetch, check=True)
            partial_directory.rename(JARS)
    options = [f"-Xmx{heap_mb}m", "-XX:TieredStopAtLevel=1", "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"]
    return ["java", *options, "-cp", f"{JARS}/*", main, *map(str, arguments)]


class LocalBroker:
    """One KRaft broker, which runs while the context manager is open.

    Attributes:
        directory: The directory of its configuration, data and log.
        ports: By listener name.
        address: Of the PLAINTEXT listener.
        certificate: The path of its self-signed certificate, if it is secure.
    """

    replication_factor = 1

    def __init__(self, directory, secure=False, short_timeouts=True):
        """Format a broker in `directory`. `secure` adds TLS, SASL and ACLs."""
        self.directory = Path(directory)
        self._process = None
        names = ["CONTROLLER", "PLAINTEXT", *(["SSL", "SASL_SSL"] if secure else [])]
        self.ports = dict(zip(names, find_free_ports(len(names)), strict=True))
        self.address = f"127.0.0.1:{self.ports['PLAINTEXT']}"
        self.certificate = self.directory / "broker.pem"
        self._properties = self.directory / "server.properties"
        listeners = ",".join(f"{name}://127.0.0.1:{port}" for name, port in self.ports.items())
        values = {
            "directory": directory,
            "password": PASSWORD,
            "module": "org.apache.kafka.common.security",
            **self.ports,
        }
        self._properties.write_text(
            (_SETTINGS + short_timeouts * _SHORT_TIMEOUT_SETTINGS + secure * _SECURITY_SETTINGS).format(
                listeners=listeners, **values
            )
        )
        users = [f"--add-scram=SCRAM-SHA-{bits}=[name=pagecast,password={PASSWORD}]" for bits in (256, 512) if secure]
        arguments = ["format", "--cluster-id", _CLUSTER_ID, "--config", self._properties, *users]
        subprocess.run(create_java_command("kafka.tools.StorageTool", *arguments), check=True, capture_output=True)
        if secure:
            self._create_certificate()

    def __enter__(self):
        """Start the broker, and return it."""
        self.start()
        return self

    def __exit__(self, *_):
        """Kill the broker."""
        self.kill()

    def start(self):
        """Start the process, and wait until it serves metadata. Raise `RuntimeError` if it exits or takes 120 s."""
        log = self.directory / "broker.log"
        with log.open("ab") as file:
            self._process = subprocess.Popen(
                create_java_command("kafka.Kafka", self._properties), stdout=file, stderr=file
            )
        admin = AdminClient({"bootstrap.servers": self.address, "log_level": 0, "reconnect.backoff.max.ms": 200})
        deadline = time.monotonic() + 120
        while self._process.poll() is None and time.monotonic() < deadline:
            try:
                if admin.list_topics(timeout=1).brokers:
                    return
            except KafkaException:
                continue
        self.kill()
        raise RuntimeError(f"The broker did not start:\n{log.read_text()[-3000:]}")

    def kill(self):
        """Send SIGKILL, and wait for the exit."""
        self._process.kill()
        self._process.wait()

    def _create_certificate(self):
        """Create the broker's key store, and export its self-signed certificate for 127.0.0.1."""
        store = ["-keystore", self.directory / "broker.p12", "-storepass", PASSWORD, "-alias", "broker"]
        subject = ["-keyalg", "RSA", "-dname", "CN=127.0.0.1", "-ext", "SAN=ip:127.0.0.1"]
        for action in ["-genkeypair", *subject], ["-exportcert", "-rfc", "-file", self.certificate]:
            subprocess.run(["keytool", *action, *store], check=True, capture_output=True)


class ClusterNode:
    """One process of a `LocalCluster`, which is both a broker and a controller."""

    def __init__(self, directory, node_id, port, controller_ports):
        """Write the node's configuration to a new `directory`. `controller_ports` are those of all nodes, by id."""
        self.node_id = node_id
        self.address = f"127.0.0.1:{port}"
        self.process = None
        self.log_path = directory / "broker.log"
        self._data_directory = directory / "log"
        self._properties = directory / "server.properties"
        directory.mkdir()
        settings = _CLUSTER_SETTINGS.format(
            node_id=node_id,
            voters=",".join(f"{voter}@127.0.0.1:{voter_port}" for voter, voter_port in controller_ports.items()),
            controller_port=controller_ports[node_id],
            address=self.address,
            directory=directory,
            coordinator_partition_count=_COORDINATOR_PARTITION_COUNT,
        )
        self._properties.write_text(settings + _SHORT_TIMEOUT_SETTINGS)

    @property
    def is_running(self):
        """Whether the process has been started and has not exited."""
        return self.process is not None and self.process.poll() is None

    def format_disk(self):
        """Delete all partitions and the metadata log, and format an empty data directory."""
        shutil.rmtree(self._data_directory, ignore_errors=True)
        command = create_java_command(
            "kafka.tools.StorageTool", "format", "--cluster-id", _CLUSTER_ID, "--config", self._properties
        )
        subprocess.run(command, check=True, capture_output=True)

    def start_process(self):
        """Start the process, without waiting until it is ready."""
        with self.log_path.open("ab") as file:
            self.process = subprocess.Popen(
                create_java_command("kafka.Kafka", self._properties, heap_mb=300), stdout=file, stderr=file
            )

    def stop_process(self, graceful=False):
        """Send SIGKILL, or SIGTERM for a controlled shutdown, and wait for the exit."""
        if self.is_running:
            (self.process.terminate if graceful else self.process.kill)()
            self.process.wait(120)


class LocalCluster:
    """Three KRaft nodes with `min.insync.replicas` 2. They run while the context manager is open."""

    replication_factor = 3

    def __init__(self, directory):
        """Configure the nodes under `directory`, without starting them."""
        controller_ports = dict(enumerate(find_free_ports(3), 1))
        self.nodes = {
            node_id: ClusterNode(Path(directory) / f"node-{node_id}", node_id, port, controller_ports)
            for node_id, port in enumerate(find_free_ports(3), 1)
        }
        self.address = ",".join(node.address for node in self.nodes.values())

    def __enter__(self):
        """Format and start the nodes, and return the cluster once they are in sync."""
        try:
            for node in self.nodes.values():
                node.format_disk()
            self.start_stopped_nodes()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        """Kill every node."""
        for node in self.nodes.values():
            node.stop_process()

    def start_stopped_nodes(self):
        """Start every node that is not running, and wait until all replicas are in sync."""
        stopped = [node for node in self.nodes.values() if not node.is_running]
        for node in stopped:
            node.start_process()
        # A node accepts clients only once it has registered, so its own answer is never from before its restart.
        for node in stopped:
            self._wait_for_metadata([node], self._is_in_sync)

    def find_leader(self, topic, partition=0):
        """Return the node that leads a partition."""

        def get_leader(metadata):
            """Return the partition's leader in `metadata`, or a false value if it has none."""
            topic_metadata = metadata.topics.get(topic)
            return (
                topic_metadata
                and partition in topic_metadata.partitions
                and self.nodes.get(topic_metadata.partitions[partition].leader)
            )

        return self._wait_for_metadata(self.nodes.values(), get_leader)

    def find_group_coordinator(self, group_id):
        """Return the node that coordinates the consumer group `group_id`."""
        return self.find_leader("__consumer_offsets", _get_coordinator_partition(group_id))

    def find_transaction_coordinator(self, transactional_id):
        """Return the node that coordinates the transactions of `transactional_id`."""
        return self.find_leader("__transaction_state", _get_coordinator_partition(transactional_id))

    def _is_in_sync(self, metadata):
        """Return whether `metadata` lists every node, and every replica as in sync."""
        partitions = [partition for topic in metadata.topics.values() for partition in topic.partitions.values()]
        return len(metadata.brokers) == len(self.nodes) and all(
            len(partition.isrs) == len(partition.replicas) for partition in partitions
        )

    def _wait_for_metadata(self, nodes, condition):
        """Return the first true value of `condition(metadata)`, from a client that bootstraps from `nodes`."""
        servers = ",".join(node.address for node in nodes)
        admin = AdminClient({"bootstrap.servers": servers, "log_level": 0, "reconnect.backoff.max.ms": 200})

        def evaluate_condition():
            """Return `condition` of fresh metadata, or None if the request fails. Fail if a node has exited."""
            for node in nodes:
                assert node.is_running, f"Node {node.node_id} exited:\n{node.log_path.read_text()[-3000:]}"
            try:
                return condition(admin.list_topics(timeout=1))
            except KafkaException:
                return None

        return wait_until(evaluate_condition, timeout_s=240)


def _get_coordinator_partition(key):
    """Return the partition of a group or transactional id, which Kafka derives from Java's `String.hashCode`."""
    hash_code = 0
    for character in key:
        hash_code = (31 * hash_code + ord(character)) % 2**32
    return min(hash_code, 2**32 - hash_code) % 2**31 % _COORDINATOR_PARTITION_COUNT
