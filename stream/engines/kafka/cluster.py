"""Queries, reads and writes on the Kafka cluster of one deployment.

Every query of offsets and metadata is validated here. It returns a real value or raises `KafkaException`, so no caller
can mistake a sentinel, an empty reply or an early end of partition for an empty topic.
"""

import re
import time
from collections.abc import Callable, Collection, Generator, Mapping
from concurrent import futures
from functools import cached_property
from typing import Any

import tenacity
from confluent_kafka import (
    Consumer,
    IsolationLevel,
    KafkaError,
    KafkaException,
    Message,
    Producer,
    TopicCollection,
    TopicPartition,
)
from confluent_kafka.admin import AdminClient, OffsetSpec  # type: ignore[attr-defined]

from pagecast.stream.core.errors import BrokerError, ConfigurationError
from pagecast.stream.core.secret import Secret
from pagecast.stream.engines.kafka.clients import ClientFactory
from pagecast.stream.engines.kafka.errors import (
    create_timeout_error,
    create_transient_error,
    get_error_code,
    is_transient_error,
)
from pagecast.stream.engines.kafka.offsets import validate_offset

INTERNAL_PARTITION = 0  # The only partition of `NAME.counts`, `NAME.snapshots` and `NAME.state`.
TIMEOUT_S = 10
BARRIER_TIMEOUT_S = 30
READ_TIMEOUT_S = 60
CONFIRMATION_S = 10  # A broker can serve stale data until its session expires, after 9 s by default.
RETRY_BACKOFF_S = 0.2
MAX_REPLICATION_FACTOR = 32_767
UNKNOWN_TOPIC_ID = "A" * 22  # The zero UUID, from a broker that does not report topic ids.
_NAME_PATTERN = r"[A-Za-z0-9._-]{1,200}"
_HANDSHAKE_ERROR_CODES = (KafkaError._AUTHENTICATION, KafkaError._SSL)

type AdminFutures = dict[Any, futures.Future[Any]]


class Cluster(ClientFactory):
    """The clients and queries of one deployment on one Kafka cluster.

    Attributes:
        topic: The input topic.
        replication_factor: Of the topics that pagecast creates. None means that of the input topic.
        has_connected: Whether `connect` has succeeded.
    """

    def __init__(
        self,
        url: str,
        name: str = "pagecast",
        client_settings: Mapping[str, str | Secret] | None = None,
        replication_factor: int | None = None,
    ) -> None:
        """Validate the arguments, without connecting.

        Args:
            url: `kafka://HOST:PORT/TOPIC`, with the input topic.
            name: The prefix of every topic, consumer group and transactional id.
            client_settings: librdkafka properties, and `schema.registry.*` properties for the registry's client.
            replication_factor: See the attribute.

        Raises:
            ConfigurationError: An argument is invalid. The message shows neither the URL nor a setting's value.
        """
        if replication_factor is not None and (
            type(replication_factor) is not int or not 1 <= replication_factor <= MAX_REPLICATION_FACTOR
        ):
            raise ConfigurationError(
                f"--replication-factor takes an integer from 1 to {MAX_REPLICATION_FACTOR}, not {replication_factor!r}."
            )
        match = re.fullmatch(rf"kafka://([^/@\s]+)/({_NAME_PATTERN})", url)
        if not match:  # The URL is not shown: it may hold a password.
            raise ConfigurationError(
                "Write a Kafka topic as kafka://HOST:PORT/TOPIC. Credentials go in --kafka-config."
            )
        if not re.fullmatch(_NAME_PATTERN, name):
            raise ConfigurationError(f"--name takes up to 200 letters, digits, dots, dashes and underscores: {name!r}.")
        super().__init__(match[1], name, client_settings or {})
        self.topic = match[2]
        self.replication_factor = replication_factor
        self.has_connected = False

    def connect(self) -> None:
        """Wait until a broker responds. Raise `BrokerError` after `TIMEOUT_S`, or at once if TLS or SASL fails.

        Success sets `has_connected`. A client setting that librdkafka rejects raises `ConfigurationError`.
        """
        client_errors: list[KafkaError] = []
        probe = self._create_plain_producer({"error_cb": client_errors.append})

        def request_metadata() -> KafkaError | None:
            """Make one request. Return None on success, and otherwise the most specific cause of the failure."""
            try:
                probe.list_topics(timeout=1)
            except KafkaException as error:
                probe.poll(0)
                causes = [cause for cause in client_errors if cause.code() != KafkaError._ALL_BROKERS_DOWN]
                return causes[-1] if causes else error.args[0]
            return None

        cause = _poll_until(
            request_metadata, lambda cause: cause is None or cause.code() in _HANDSHAKE_ERROR_CODES, TIMEOUT_S
        )
        if cause is not None:
            reason = re.sub(r" \(after \d+ms in state.*", "", self.describe_error(cause))
            raise BrokerError(f"Cannot connect to Kafka at {self.servers}: {reason}")
        self.has_connected = True

    def call_admin(self, method: str, subject: object, timeout_s: float = TIMEOUT_S, **options: Any) -> AdminFutures:
        """Call `AdminClient.method(subject, **options)`, and return its futures once all are done.

        A failed request does not raise: its future holds the error. Any failure discards the cached admin client.

        Raises:
            KafkaException: A future is still pending after twice the request timeout `timeout_s`.
        """
        admin = self._admin  # This reference keeps the client alive if another thread discards it.
        replies: AdminFutures = getattr(admin, method)(subject, request_timeout=timeout_s, **options)
        pending = futures.wait(replies.values(), 2 * timeout_s).not_done
        if pending or any(reply.exception() for reply in replies.values()):
            self._discard_admin()  # Its metadata may name a leader that has moved.
        if pending:
            raise create_timeout_error(f"The broker did not reply to {method} within {2 * timeout_s} s.")
        return replies

    def find_partition_count(self, topic: str) -> int:
        """Return the number of partitions, or 0 if the broker knows no such topic. Compare `get_partition_count`."""

        def query_partition_count() -> int:
            """Request the topic's metadata once, and return 0 if the topic is unknown."""
            try:
                return len(self._query_replica_counts(topic, None))
            except KafkaException as error:
                if get_error_code(error) != KafkaError.UNKNOWN_TOPIC_OR_PART:
                    raise
                return 0

        return self._retry_query(query_partition_count, TIMEOUT_S)

    def get_partition_count(self, topic: str, client: Consumer | None = None, timeout_s: float = TIMEOUT_S) -> int:
        """Return the number of partitions of an existing topic, which is at least 1.

        Args:
            topic: The topic's full name.
            client: The consumer that sends the request, which also refreshes its metadata. None means the admin client.
            timeout_s: How long to retry, in seconds.

        Raises:
            KafkaException: No broker described the topic within `timeout_s`.
        """
        return len(self._retry_query(lambda: self._query_replica_counts(topic, client), timeout_s))

    def get_replication_factor(self, topic: str) -> int:
        """Return the lowest replica count of an existing topic's partitions. A reassignment adds to some of them."""
        return min(self._retry_query(lambda: self._query_replica_counts(topic, None), TIMEOUT_S))

    def get_topic_id(self) -> str:
        """Return the input topic's UUID, which changes if the topic is deleted and recreated."""

        def query_topic_id() -> str:
            """Describe the input topic once, and return its UUID."""
            (reply,) = self.call_admin("describe_topics", TopicCollection([self.topic])).values()
            return str(reply.result().topic_id)

        return self._retry_query(query_topic_id, TIMEOUT_S)

    def confirm_topic_id(self, stored_ids: Collection[str]) -> str:
        """Return the input topic's id. One that differs from any of `stored_ids` has persisted for `CONFIRMATION_S`."""
        return self._confirm_query(
            self.get_topic_id, lambda topic_id: all(is_same_topic(topic_id, stored_id) for stored_id in stored_ids)
        )

    def get_start_offsets(self, topic: str, partitions: list[int]) -> dict[int, int]:
        """Return, by partition, the oldest offset that has not been deleted."""
        return self._list_offsets(topic, partitions, OffsetSpec.earliest(), TIMEOUT_S)  # type: ignore[no-untyped-call]

    def get_end_offsets(self, topic: str, partitions: list[int], timeout_s: float = TIMEOUT_S) -> dict[int, int]:
        """Return, by partition, the offset after the last record, whether that is committed or not."""
        return self._list_offsets(topic, partitions, OffsetSpec.latest(), timeout_s)  # type: ignore[no-untyped-call]

    def get_stable_offsets(self, topic: str, partitions: list[int]) -> dict[int, int]:
        """Return each partition's last stable offset: its end, or the start of its oldest open transaction."""
        latest = OffsetSpec.latest()  # type: ignore[no-untyped-call]
        return self._list_offsets(topic, partitions, latest, TIMEOUT_S, IsolationLevel.READ_COMMITTED)

    def confirm_end_offsets(self, topic: str, min_offsets: Mapping[int, int]) -> dict[int, int]:
        """Return the end offsets of partitions that are known to have reached `min_offsets`.

        A lower offset is returned only after it has persisted for `CONFIRMATION_S`, so it means that records are lost.
        """
        return self._confirm_query(
            lambda: self.get_end_offsets(topic, list(min_offsets)),
            lambda offsets: all(offsets[partition] >= minimum for partition, minimum in min_offsets.items()),
        )

    def has_offset_range(self, topic: str, start: int, end: int) -> bool:
        """Return whether the internal `topic` still holds the offsets from `start` up to, but excluding, `end`."""
        log_start = self.get_start_offsets(topic, [INTERNAL_PARTITION])[INTERNAL_PARTITION]
        log_end = self.confirm_end_offsets(topic, {INTERNAL_PARTITION: end})[INTERNAL_PARTITION]
        return log_start <= start <= end <= log_end

    def append_barrier(self, topic: str, key: str, value: bytes) -> int:
        """Write a record to the internal `topic`, and return the offset after it.

        Only the current leader can get a write acknowledged by the in-sync replicas. So, unlike the reply to a query,
        this offset is certain to lie after every record that was acknowledged before the call.

        Raises:
            KafkaException: The write was not acknowledged.
        """
        reports: list[tuple[KafkaError | None, Message]] = []
        producer = self._create_plain_producer({"acks": "all"})
        producer.produce(topic, value, key, INTERNAL_PARTITION, on_delivery=lambda *report: reports.append(report))
        producer.flush(BARRIER_TIMEOUT_S)
        if not reports:
            raise create_timeout_error(f"{topic} did not acknowledge a write within {BARRIER_TIMEOUT_S} s.")
        error, message = reports[0]
        if error:
            raise KafkaException(error)
        return validate_offset(message.offset(), topic, INTERNAL_PARTITION) + 1

    def read_partition(
        self, topic: str, partition: int, start: int, end: int | None = None, defaults: Mapping[str, Any] | None = None
    ) -> Generator[Message]:
        """Yield the committed records of one partition in a range of offsets.

        Args:
            topic: The topic's full name.
            partition: The partition's index.
            start: The first offset, or `OFFSET_BEGINNING`.
            end: The exclusive end; the read waits for open transactions before it. None means the last stable offset.
            defaults: librdkafka properties for the consumer.

        Raises:
            KafkaException: The fetch failed, or returned nothing for `READ_TIMEOUT_S`.
        """
        if end is None:  # A new leader reports an early end to a fetch, but not to an offset query (KIP-207).
            end = self.get_stable_offsets(topic, [partition])[partition]
        if max(start, 0) >= end:
            return
        consumer = self.create_consumer("reader", defaults)
        try:
            consumer.assign([TopicPartition(topic, partition, start)])
            while (message := consumer.poll(READ_TIMEOUT_S)) is not None:
                offset = message.offset() or 0
                is_eof = is_partition_eof(message)
                if not is_eof and offset < end:
                    yield message
                next_offset = offset if is_eof else offset + 1
                if next_offset >= end:
                    return
            raise create_timeout_error(f"Partition {partition} of {topic} returned no record for {READ_TIMEOUT_S} s.")
        finally:
            consumer.close()

    @cached_property
    def _admin(self) -> AdminClient:
        """The shared admin client, created on first use and again after `_discard_admin`."""
        return self._create_admin_client()

    def _discard_admin(self) -> None:
        """Drop the cached admin client, so that the next request uses fresh metadata."""
        self.__dict__.pop("_admin", None)

    def _list_offsets(
        self,
        topic: str,
        partitions: list[int],
        spec: OffsetSpec,
        timeout_s: float,
        isolation_level: IsolationLevel = IsolationLevel.READ_UNCOMMITTED,
    ) -> dict[int, int]:
        """Return, by partition, the earliest or latest offset as `spec` selects. It retries for `timeout_s` seconds."""

        def query_offsets() -> dict[int, int]:
            """Request the offsets once, and raise `KafkaException` unless every partition has a valid one."""
            requests = {TopicPartition(topic, partition): spec for partition in partitions}
            replies = self.call_admin("list_offsets", requests, timeout_s, isolation_level=isolation_level)
            # If the connection to a leader fails, librdkafka reports offset -1001 and no error.
            offsets = {request.partition: reply.result().offset for request, reply in replies.items()}
            return {partition: validate_offset(offsets.get(partition), topic, partition) for partition in partitions}

        return self._retry_query(query_offsets, timeout_s) if partitions else {}

    def _query_replica_counts(self, topic: str, client: Consumer | None) -> list[int]:
        """Return the number of replicas of each partition, from one metadata request. The list is never empty.

        `client` sends the request, or the admin client for None. Missing or incomplete metadata raises
        `KafkaException`.
        """
        metadata = (self._admin if client is None else client).list_topics(topic, timeout=TIMEOUT_S).topics.get(topic)
        if metadata and metadata.error:
            raise KafkaException(KafkaError(metadata.error.code(), f"{metadata.error.str()} ({topic})"))
        replica_counts = [len(partition.replicas) for partition in metadata.partitions.values()] if metadata else []
        if not replica_counts or not all(replica_counts):
            raise create_transient_error(f"The broker returned incomplete metadata for {topic}.")
        return replica_counts

    def _retry_query[T](self, query: Callable[[], T], timeout_s: float) -> T:
        """Return `query()`, repeating it after transient errors. No attempt starts after `timeout_s` seconds.

        Each transient error discards the cached admin client. A permanent error, or the last transient one, is raised.
        """
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(is_transient_error),
            wait=tenacity.wait_fixed(RETRY_BACKOFF_S),
            stop=tenacity.stop_before_delay(timeout_s),
            after=lambda _: self._discard_admin(),
            reraise=True,
        )
        return retrying(query)

    def _confirm_query[T](self, query: Callable[[], T], is_expected: Callable[[T], bool]) -> T:
        """Return `query()`. An unexpected result is requested again with fresh metadata, for `CONFIRMATION_S`.

        The last result is returned even if `is_expected` is still false for it.
        """

        def repeat_query() -> T:
            """Return `query()` from a new admin client, after the backoff."""
            self._discard_admin()
            time.sleep(RETRY_BACKOFF_S)
            return query()

        result = query()  # The confirmation period starts after it, however long it takes.
        return result if is_expected(result) else _poll_until(repeat_query, is_expected, CONFIRMATION_S)


def is_same_topic(first_id: str, second_id: str) -> bool:
    """Return whether two topic ids can be of one topic. An unknown id is no evidence of a recreated topic."""
    return first_id == second_id or UNKNOWN_TOPIC_ID in (first_id, second_id)


def is_partition_eof(message: Message) -> bool:
    """Return True for an end-of-partition event and False for a record. Raise `KafkaException` for any other error."""
    error = message.error()
    if error and error.code() != KafkaError._PARTITION_EOF:
        raise KafkaException(error)
    return error is not None


def produce_record(
    producer: Producer, topic: str, key: str | bytes | None, value: bytes | None, **options: Any
) -> None:
    """Queue a record, blocking while the producer's queue is full. `options` are those of `Producer.produce`."""
    while True:
        try:
            return producer.produce(topic, value, key, **options)
        except BufferError:
            _run_delivery_callbacks(producer.poll, 0.05)


def flush_producer(producer: Producer) -> None:
    """Block, without a timeout, until every queued record has been acknowledged or has failed.

    A failed record is reported only to its delivery callback. A fatal producer error raises `KafkaException`.
    """
    _run_delivery_callbacks(producer.flush, -1)


def _run_delivery_callbacks(poll_or_flush: Callable[[float], object], timeout_s: float) -> None:
    """Call a producer's `poll` or `flush`, and unwrap the `SystemError` in which its callbacks hide a fatal error."""
    try:
        poll_or_flush(timeout_s)
    except SystemError as wrapper:
        raise (wrapper.__cause__ or wrapper) from None


def _poll_until[T](query: Callable[[], T], is_final: Callable[[T], bool], timeout_s: float) -> T:
    """Repeat `query` until its result `is_final` or `timeout_s` seconds have passed, and return the last result."""
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_not_result(is_final),
        stop=tenacity.stop_after_delay(timeout_s),
        retry_error_callback=lambda attempt: attempt.outcome and attempt.outcome.result(),
    )
    return retrying(query)
