"""The commit order of the `kafka` engine.

1. Produce the outputs, then the task's state.
2. Flush. From here on, the task's next owner sees an open transaction on `NAME.state`, and waits for its result.
3. Send the offsets with the group's generation. This fails if the task has moved to another worker.
4. Commit.

Any failure ends the task's session: it discards its state, rejoins its group, and restores what was committed.
"""

import threading
from collections.abc import Callable, Mapping
from concurrent import futures
from functools import partial

import tenacity
from confluent_kafka import Consumer, KafkaException, TopicPartition

from pagecast.stream.core.outputs import Outputs
from pagecast.stream.engines.kafka.cluster import TIMEOUT_S, Cluster, produce_record
from pagecast.stream.engines.kafka.errors import create_timeout_error
from pagecast.stream.engines.kafka.state_topic import encode_state_value

MAX_ATTEMPTS = 3
FLUSH_TIMEOUT_S = 30
ABORT_TIMEOUT_S = 2


class Transactions:
    """A transactional producer. The first record after a commit or an abort begins a new transaction."""

    def __init__(self, cluster: Cluster, id_suffix: str, timeout_s: int) -> None:
        """Fence any other producer with the transactional id `NAME.id_suffix`, and abort its open transaction.

        Args:
            cluster: The deployment's cluster.
            id_suffix: The transactional id, without the deployment's prefix.
            timeout_s: The broker aborts a transaction that has been open for this many seconds.

        Raises:
            KafkaException: The transactions could not be initialized.
        """
        self._cluster = cluster
        self._is_open = False
        self._producer = cluster.create_producer(
            {
                "transactional.id": cluster.get_prefixed_name(id_suffix),
                "transaction.timeout.ms": 1000 * timeout_s,
                "queue.buffering.max.kbytes": 65_536,
            }
        )
        _call_with_retry(self._producer.init_transactions)

    def send_record(self, topic_suffix: str, key: str | None, value: bytes | None) -> None:
        """Add a record for the topic `NAME.topic_suffix` to the transaction, which begins if none is open."""
        if not self._is_open:
            self._producer.begin_transaction()
            self._is_open = True
        produce_record(self._producer, self._cluster.get_prefixed_name(topic_suffix), key, value)

    def send_outputs(self, outputs: Outputs) -> None:
        """Add each of `outputs` to the transaction, keyed by page, for the topic of its kind."""
        for topic_suffix, page, value in outputs.encode_records():
            self.send_record(topic_suffix, page, value)

    def commit(self, state: Mapping[str, object], consumer: Consumer | None, offsets: list[TopicPartition]) -> None:
        """Commit the records sent so far together with `state` and `offsets`, atomically.

        Args:
            state: Structs or JSON values for `NAME.state`, by key; at least one. None deletes its key.
            consumer: The group member that has read up to `offsets`, or None to commit no offsets.
            offsets: The next offset to read in each partition.

        Raises:
            KafkaException: The commit failed or its result is unknown, so the task must restore its state.
        """
        for key, value in state.items():
            self.send_record("state", key, encode_state_value(value))
        if pending_count := self._producer.flush(FLUSH_TIMEOUT_S):
            raise create_timeout_error(f"{pending_count} records were not acknowledged within {FLUSH_TIMEOUT_S} s.")
        if consumer is not None:
            # After a broker's restart this call can ignore its timeout: github.com/confluentinc/librdkafka/issues/5456
            send = partial(self._producer.send_offsets_to_transaction, offsets, consumer.consumer_group_metadata())
            _call_with_timeout(partial(_call_with_retry, send), TIMEOUT_S, "send_offsets_to_transaction")
        _call_with_retry(self._producer.commit_transaction)
        self._is_open = False

    def abort(self) -> None:
        """Abort any open transaction, so that `read_committed` consumers need not wait for its timeout.

        Raises:
            KafkaException: The abort failed, or took longer than `ABORT_TIMEOUT_S`.
        """
        if self._is_open:
            self._is_open = False
            self._producer.abort_transaction(ABORT_TIMEOUT_S)


def _call_with_retry(function: Callable[[float], None]) -> None:
    """Call `function(TIMEOUT_S)` up to `MAX_ATTEMPTS` times, while librdkafka marks its error as retriable.

    The last error is raised.
    """
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(
            lambda error: isinstance(error, KafkaException) and error.args[0].retriable()
        ),
        stop=tenacity.stop_after_attempt(MAX_ATTEMPTS),
        reraise=True,
    )
    retrying(function, TIMEOUT_S)


def _call_with_timeout(function: Callable[[], object], timeout_s: float, operation: str) -> None:
    """Run `function` on a daemon thread, which is abandoned on timeout.

    Args:
        function: A blocking call. Its exception is raised in the caller.
        timeout_s: The maximum wait, in seconds.
        operation: The name of the call, for the error message.

    Raises:
        KafkaException: `function` did not return within `timeout_s`.
    """
    future = futures.Future[object]()

    def complete_future() -> None:
        """Call `function`, and store its result or exception in `future`."""
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=complete_future, daemon=True).start()
    if futures.wait([future], timeout_s).not_done:
        raise create_timeout_error(f"{operation} did not return within timeout_s={timeout_s}.")
    future.result()
