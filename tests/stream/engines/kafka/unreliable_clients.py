"""Run inside a worker: real Kafka clients that corrupt replies as brokers do during a failover."""

import random
import threading
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from confluent_kafka import OFFSET_INVALID, Consumer, KafkaError, KafkaException
from confluent_kafka.admin import AdminClient

from pagecast.stream.engines.kafka import clients, topics

_thread_state = threading.local()


def create_future(result=None, error=None):
    """Return a completed future with `result`, or with a `KafkaException` of the code `error`."""
    future = Future()
    if error:
        future.set_exception(KafkaException(KafkaError(error)))
    else:
        future.set_result(result)
    return future


def _is_due(kind):
    """Return True for the thread's first call of a kind, and then at random but never twice in a row."""
    was_due = getattr(_thread_state, kind, None)
    is_due = was_due is None or (not was_due and random.random() < 0.3)
    setattr(_thread_state, kind, is_due)
    if is_due:
        Path(f"corrupted {kind}").touch()
    return is_due


class UnreliableAdminClient(AdminClient):
    """An admin client that corrupts some of its replies."""

    def list_offsets(self, partitions, **options):
        """Return the real offsets, or sometimes a negative sentinel without an error."""
        if _is_due("offset"):
            reply = SimpleNamespace(offset=random.choice([OFFSET_INVALID, -1]))
            return {partition: create_future(reply) for partition in partitions}
        return super().list_offsets(partitions, **options)

    def list_topics(self, topic, **options):
        """Return the real metadata, or sometimes report `topic` as unknown."""
        metadata = super().list_topics(topic, **options)
        if _is_due("metadata"):
            metadata.topics[topic].error = KafkaError(KafkaError.UNKNOWN_TOPIC_OR_PART)
            metadata.topics[topic].partitions = {}
        return metadata

    def describe_topics(self, collection, **options):
        """Return the real descriptions, or sometimes a stale topic id."""
        if _is_due("topic_id"):
            return {name: create_future(SimpleNamespace(topic_id="stale")) for name in collection.topic_names}
        return super().describe_topics(collection, **options)


class UnreliableConsumer(Consumer):
    """A consumer that, outside a group, first reports a false end of partition."""

    def poll(self, timeout=-1):
        """Poll the broker, except that the first call without group membership returns an end at offset 0."""
        if not getattr(self, "_has_reported_end", False) and self.assignment() and not self.memberid():
            self._has_reported_end = True
            Path("corrupted end").touch()
            return SimpleNamespace(error=lambda: KafkaError(KafkaError._PARTITION_EOF), offset=lambda: 0)
        return super().poll(timeout)


def install_clients():
    """Make this process use the unreliable clients, and fail its first attempt to prepare the topics."""
    prepare_patch = patch.object(topics, "prepare_topics")

    def fail_once(_):
        """Restore the real `prepare_topics`, and raise a transient error."""
        prepare_patch.stop()
        raise KafkaException(KafkaError(KafkaError.NOT_CONTROLLER))

    prepare_patch.start().side_effect = fail_once
    patch.object(clients, "AdminClient", UnreliableAdminClient).start()
    patch.object(clients, "Consumer", UnreliableConsumer).start()
