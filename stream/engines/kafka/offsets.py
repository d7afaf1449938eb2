"""Validation of the offsets in a broker's replies, in which a sentinel or an error can look like "no offset"."""

from confluent_kafka import Consumer, KafkaException, TopicPartition

from pagecast.stream.engines.kafka.errors import create_transient_error

COMMITTED_OFFSETS_TIMEOUT_S = 30


def get_committed_offsets(consumer: Consumer, topic: str, partitions: list[int]) -> dict[int, int]:
    """Return the offsets of `consumer`'s group by partition, without the partitions for which it has none.

    Raises:
        KafkaException: The coordinator did not reply for every partition.
    """
    requests = [TopicPartition(topic, partition) for partition in partitions]
    return extract_offsets(consumer.committed(requests, COMMITTED_OFFSETS_TIMEOUT_S), partitions)


def extract_offsets(replies: list[TopicPartition], partitions: list[int]) -> dict[int, int]:
    """Return the offsets in a consumer's `replies` by partition, without the partitions that have none.

    Raises:
        KafkaException: One of `partitions` has an error, whose offset would also read as "none", or is absent.
    """
    for reply in replies:
        if reply.error:
            raise KafkaException(reply.error)
    if missing := set(partitions) - {reply.partition for reply in replies}:
        raise create_transient_error(f"The broker returned no offset for partition {min(missing)}.")
    return {reply.partition: reply.offset for reply in replies if reply.offset >= 0}


def validate_offset(offset: int | None, topic: str, partition: int) -> int:
    """Return `offset`, or raise a transient `KafkaException` if it is None or a negative sentinel."""
    if offset is None or offset < 0:
        raise create_transient_error(f"The leader of partition {partition} of {topic} returned no offset.")
    return offset
