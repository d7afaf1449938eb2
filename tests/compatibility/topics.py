"""Dump a deployment's topics and group offsets, and restore them on another broker at the same offsets.

Snapshot manifests and saved positions refer to offsets, so a restore must also reproduce the gaps that transaction
markers, aborted records and deleted records left. This module uses no pagecast code.
"""

import base64
import uuid

from confluent_kafka import (
    OFFSET_BEGINNING,
    Consumer,
    ConsumerGroupTopicPartitions,
    IsolationLevel,
    KafkaError,
    KafkaException,
    Producer,
    TopicCollection,
    TopicPartition,
)
from confluent_kafka.admin import AdminClient, ConfigResource, ConfigSource, NewTopic, OffsetSpec

from tests.processes import wait_until

TIMEOUT_S = 60


class TopicClient:
    """Reads and writes whole topics on the broker at `address`."""

    def __init__(self, address):
        self.address = address
        self._config = {"bootstrap.servers": address, "log_level": 3}
        self._admin = AdminClient(self._config)

    def create_topic(self, topic, partition_count, config=None):
        """Create `topic`, and wait until each partition has a leader."""
        new_topic = NewTopic(topic, partition_count, config=config or {})
        self._admin.create_topics([new_topic])[topic].result(TIMEOUT_S)

        def has_leaders():
            # This also refreshes the client's metadata cache, which may hold the topic as unknown.
            if len(self._list_partitions(topic)) < partition_count:
                return False
            try:
                return [self._get_offset(topic, index, OffsetSpec.latest()) for index in range(partition_count)]
            except KafkaException:
                return False

        wait_until(has_leaders)

    def get_topic_id(self, topic):
        """Return the id of `topic`, in the text form that version 1 stores."""
        return str(self._admin.describe_topics(TopicCollection([topic]))[topic].result(TIMEOUT_S).topic_id)

    def send_values(self, topic, values_by_partition):
        """Append each list of values to the partition with its index, and wait for the acknowledgements."""
        producer = Producer(self._config | {"enable.idempotence": True})
        for partition, values in enumerate(values_by_partition):
            for value in values:
                producer.produce(topic, value, partition=partition)
        assert producer.flush(TIMEOUT_S) == 0

    def read_values(self, topic):
        """Return the committed values of `topic`, partition by partition."""
        partitions = self._list_partitions(topic)
        return [message.value() for partition in partitions for message in self._read_partition(topic, partition)]

    def dump_deployment(self, prefix, input_topic):
        """Return a JSON-compatible dump of every topic and consumer group whose name starts with `prefix`."""
        topics = sorted(
            topic for topic in self._admin.list_topics(timeout=TIMEOUT_S).topics if topic.startswith(prefix)
        )
        groups = [group.group_id for group in self._admin.list_consumer_groups().result(TIMEOUT_S).valid]
        return {
            "input_topic": input_topic,
            "input_topic_id": self.get_topic_id(input_topic),
            "topics": {topic: self._dump_topic(topic) for topic in topics},
            "groups": {group: self._dump_group(group) for group in sorted(groups) if group.startswith(prefix)},
        }

    def restore_deployment(self, dump):
        """Create the topics and group offsets of `dump`.

        The broker assigns a new id to the input topic. It replaces the old id in `NAME.state`, which is the only
        change to the data: otherwise pagecast would correctly report that the input topic has been recreated.
        """
        for topic, content in dump["topics"].items():
            self.create_topic(topic, len(content["partitions"]), content["config"])
        old_id = dump["input_topic_id"].encode()
        new_id = self.get_topic_id(dump["input_topic"]).encode()
        producer = Producer(self._config | {"enable.idempotence": True})
        transactional_producer = Producer(self._config | {"transactional.id": uuid.uuid4().hex, "retry.backoff.ms": 5})
        transactional_producer.init_transactions(TIMEOUT_S)
        for topic, content in dump["topics"].items():
            for partition, log in enumerate(content["partitions"]):
                records = {offset: (_decode_bytes(key), _decode_bytes(value)) for offset, key, value in log["records"]}
                if topic.endswith(".state"):
                    records = {
                        offset: (key, value and value.replace(old_id, new_id))
                        for offset, (key, value) in records.items()
                    }
                self._write_partition(producer, transactional_producer, topic, partition, records, log["end"])
                if log["start"]:
                    (future,) = self._admin.delete_records([TopicPartition(topic, partition, log["start"])]).values()
                    future.result(TIMEOUT_S)
                restored = self._read_partition(topic, partition)
                assert {message.offset(): (message.key(), message.value()) for message in restored} == records
        for group, offsets in dump["groups"].items():
            if offsets:
                request = ConsumerGroupTopicPartitions(group, [TopicPartition(*offset) for offset in offsets])
                result = self._admin.alter_consumer_group_offsets([request])[group].result(TIMEOUT_S)
                assert not any(partition.error for partition in result.topic_partitions)

    def _write_partition(self, producer, transactional_producer, topic, partition, records, end_offset):
        """Write `records`, a mapping of offset to key and value, to an empty partition.

        A gap of one offset is the commit marker of the records before it. A longer gap is an aborted transaction.
        """
        offset = 0
        while offset < end_offset:
            gap_start = next(index for index in range(offset, end_offset + 1) if index not in records)
            gap_end = next((index for index in range(gap_start, end_offset) if index in records), end_offset)
            gap_length = gap_end - gap_start
            batch = [records[index] for index in range(offset, gap_start)]
            if gap_length == 1:
                transactional_producer.begin_transaction()
                _send_batch(transactional_producer, topic, partition, batch)
                transactional_producer.commit_transaction(TIMEOUT_S)
            else:
                _send_batch(producer, topic, partition, batch)
            if gap_length > 1:
                transactional_producer.begin_transaction()
                _send_batch(transactional_producer, topic, partition, [(b"aborted", b"")] * (gap_length - 1))
                transactional_producer.abort_transaction(TIMEOUT_S)
            # The coordinator writes a marker after it has answered.
            wait_until(lambda expected=gap_end: self._get_offset(topic, partition, OffsetSpec.latest()) == expected)
            offset = gap_end

    def _dump_topic(self, topic):
        """Return the configuration overrides of `topic`, and each partition's offset range and committed records."""
        (future,) = self._admin.describe_configs([ConfigResource("topic", topic)]).values()
        entries = future.result(TIMEOUT_S).values()
        overrides = [entry for entry in entries if ConfigSource(entry.source) == ConfigSource.DYNAMIC_TOPIC_CONFIG]
        partitions = []
        for partition in self._list_partitions(topic):
            messages = self._read_partition(topic, partition)
            partitions.append(
                {
                    "start": self._get_offset(topic, partition, OffsetSpec.earliest()),
                    "end": self._get_offset(topic, partition, OffsetSpec.latest()),
                    "records": [
                        [one.offset(), _encode_bytes(one.key()), _encode_bytes(one.value())] for one in messages
                    ],
                }
            )
        return {"config": {entry.name: entry.value for entry in overrides}, "partitions": partitions}

    def _dump_group(self, group):
        """Return the topic, partition and committed offset of each partition that `group` has consumed."""
        result = self._admin.list_consumer_group_offsets([ConsumerGroupTopicPartitions(group)])[group].result(TIMEOUT_S)
        return [[one.topic, one.partition, one.offset] for one in result.topic_partitions]

    def _list_partitions(self, topic):
        """Return the partition numbers of `topic`."""
        return sorted(self._admin.list_topics(topic, TIMEOUT_S).topics[topic].partitions)

    def _get_offset(self, topic, partition, spec):
        """Return the offset that `spec` names, including records of open transactions."""
        request = {TopicPartition(topic, partition): spec}
        (future,) = self._admin.list_offsets(request, isolation_level=IsolationLevel.READ_UNCOMMITTED).values()
        return future.result(TIMEOUT_S).offset

    def _read_partition(self, topic, partition):
        """Return the committed messages of a partition, after any transaction that is open now has ended."""
        end_offset = self._get_offset(topic, partition, OffsetSpec.latest())
        config = {"group.id": "unused", "enable.auto.commit": False, "enable.partition.eof": True}
        consumer = Consumer(self._config | config | {"isolation.level": "read_committed", "fetch.wait.max.ms": 10})
        consumer.assign([TopicPartition(topic, partition, OFFSET_BEGINNING)])
        messages = []
        try:
            while True:
                message = consumer.poll(TIMEOUT_S)
                assert message is not None, f"Reading {topic} timed out after {TIMEOUT_S} s."
                if not message.error():
                    messages.append(message)
                elif message.error().code() != KafkaError._PARTITION_EOF:
                    raise KafkaException(message.error())
                elif message.offset() >= end_offset:
                    return messages
        finally:
            consumer.close()


def _send_batch(producer, topic, partition, batch):
    """Produce each key and value of `batch`, and wait for the acknowledgements."""
    for key, value in batch:
        producer.produce(topic, value, key, partition=partition)
    assert producer.flush(TIMEOUT_S) == 0


def _encode_bytes(data):
    """Return `data` as Base64 text, or None for a null key or a tombstone."""
    return None if data is None else base64.b64encode(data).decode()


def _decode_bytes(text):
    """Invert `_encode`."""
    return None if text is None else base64.b64decode(text)
