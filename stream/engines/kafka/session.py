"""The loop that runs every task: join a group, restore the assigned partitions, then poll, process and commit."""

import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition

from pagecast.stream.engines.kafka.cluster import Cluster
from pagecast.stream.engines.kafka.transactions import Transactions

RESTART_BACKOFF_S = 1

type TaskFactory = Callable[[], Task]

log = logging.getLogger(__name__)


class Task(ABC):
    """A member of one consumer group, from joining until an error or shutdown. The broker holds all its durable state.

    Attributes:
        cluster: The deployment's cluster.
        topic: The topic that it consumes.
        consumer: Its consumer.
        transactions: Its transactional producer, if it has one.
    """

    def __init__(self, cluster: Cluster, group: str, topic: str, defaults: Mapping[str, Any] | None = None) -> None:
        """Create a consumer of the group `NAME.group`, with the librdkafka properties `defaults`."""
        self.cluster = cluster
        self.topic = topic
        self.consumer = cluster.create_consumer(group, defaults)
        self.transactions: Transactions | None = None

    @abstractmethod
    def restore_partitions(self, partitions: list[int]) -> dict[int, int]:
        """Load the committed state of newly assigned `partitions`, and return the offset at which to read each."""

    @abstractmethod
    def release_partitions(self, partitions: list[int]) -> None:
        """Discard the state of revoked `partitions`, including any uncommitted work."""

    @abstractmethod
    def run_iteration(self) -> None:
        """Poll the consumer, do a bounded amount of work, and commit it if that is due."""

    def commit_before_shutdown(self) -> None:  # noqa: B027
        """Commit pending work at a graceful shutdown. A task that commits in every iteration has none."""

    def discard_uncommitted_work(self) -> None:
        """Abort any open transaction. A failure is ignored, since the broker aborts it after its timeout."""
        with suppress(KafkaException):
            if self.transactions:
                self.transactions.abort()


def run_task(cluster: Cluster, task_name: str, create_task: TaskFactory, stop: threading.Event) -> None:
    """Run a task until `stop` is set. After a transient Kafka error, a new instance continues from the last commit.

    `create_task` makes each instance, and `task_name` is for the log. An error that is not Kafka's propagates.

    Raises:
        BrokerError: Kafka reported a permanent error.
    """
    while not stop.is_set():
        try:
            _run_session(create_task(), stop)
        except KafkaException as error:
            cluster.raise_if_permanent(error)
            log.warning("The %s task starts again from its last commit: %s", task_name, cluster.describe_error(error))
            stop.wait(RESTART_BACKOFF_S)


def _run_session(task: Task, stop: threading.Event) -> None:
    """Subscribe `task` to its topic, and run it until `stop` is set or it raises. Then close its consumer.

    It commits after a stop, and aborts any open transaction in either case. Lost partitions raise `KafkaException`.
    """
    is_closing = False

    def on_assign(consumer: Consumer, assigned: list[TopicPartition]) -> None:
        """Restore the `assigned` partitions, and start to fetch each at its restored offset."""
        if assigned and not is_closing:
            offsets = task.restore_partitions([entry.partition for entry in assigned])
            consumer.incremental_assign(
                [TopicPartition(task.topic, partition, offset) for partition, offset in offsets.items()]
            )

    def on_revoke(_: Consumer, revoked: list[TopicPartition]) -> None:
        """Release the partitions that a rebalance has `revoked`."""
        if revoked and not is_closing:
            task.release_partitions([entry.partition for entry in revoked])

    def on_lost(_: Consumer, lost: list[TopicPartition]) -> None:
        """End the session with a transient error, since another worker may already own the `lost` partitions."""
        if not is_closing:
            raise KafkaException(KafkaError(KafkaError._ASSIGNMENT_LOST, "Its partitions went to another worker."))

    try:
        task.consumer.subscribe([task.topic], on_assign=on_assign, on_revoke=on_revoke, on_lost=on_lost)
        while not stop.is_set():
            task.run_iteration()
        task.commit_before_shutdown()
    finally:
        is_closing = True
        task.discard_uncommitted_work()
        task.consumer.close()
