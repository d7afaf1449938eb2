"""A hook's task: it reads `NAME.alerts` in its own consumer group, so that a failing endpoint blocks nothing else."""

import threading
from functools import partial
from typing import Any

import orjson
from confluent_kafka import TopicPartition

from pagecast.stream.core.settings import DAY_S
from pagecast.stream.engines.kafka.cluster import TIMEOUT_S, Cluster, is_partition_eof, produce_record
from pagecast.stream.engines.kafka.offsets import extract_offsets, get_committed_offsets
from pagecast.stream.engines.kafka.recovery import load_state
from pagecast.stream.engines.kafka.session import Task
from pagecast.stream.engines.kafka.state_topic import format_hook_key
from pagecast.stream.hooks.delivery import HookDispatcher
from pagecast.stream.hooks.routes import Hook

POLL_TIMEOUT_S = 0.1
_CONSUMER_DEFAULTS = {"max.poll.interval.ms": 1000 * DAY_S}  # A delivery is retried between two polls.


class HookTask(Task):
    """Delivers alerts to one hook, at least once and in the order of each partition."""

    def __init__(self, cluster: Cluster, hook: Hook, step_s: int, started_ms: int, stop: threading.Event) -> None:
        """Create the clients.

        Args:
            cluster: The deployment's cluster.
            hook: The destination and its filters.
            step_s: The length of a bucket, in seconds.
            started_ms: The worker's start, in Unix milliseconds. A hook without a committed offset begins there.
            stop: Interrupts the retries of a delivery.
        """
        super().__init__(cluster, f"hook.{hook.name}", cluster.get_prefixed_name("alerts"), _CONSUMER_DEFAULTS)
        self._hook = hook
        self._step_s = step_s
        self._started_ms = started_ms
        self._stop = stop
        self._dispatchers: dict[int, HookDispatcher] = {}
        self._partitions_at_end: set[int] = set()
        self._producer = cluster.create_producer()

    def restore_partitions(self, partitions: list[int]) -> dict[int, int]:
        """Restore a dispatcher for each of `partitions`, and return the offset of each one's next alert.

        A hook that has mutes or repeats its alerts also replays the earlier alerts, to find the open incidents.
        The offsets are committed to the group, and a dispatcher's state is written to `NAME.state` if it has changed.
        """
        start_times = [TopicPartition(self.topic, partition, self._started_ms) for partition in partitions]
        committed_offsets = get_committed_offsets(self.consumer, self.topic, partitions)
        start_offsets = self.cluster.get_start_offsets(self.topic, partitions)
        end_offsets = self.cluster.confirm_end_offsets(self.topic, dict.fromkeys(partitions, 0) | committed_offsets)
        # An alert in an open transaction has no offset for its time yet, so the default is the last stable offset.
        offsets = self.cluster.get_stable_offsets(self.topic, partitions)
        offsets |= extract_offsets(self.consumer.offsets_for_times(start_times, TIMEOUT_S), partitions)
        for partition, offset in committed_offsets.items():
            offsets[partition] = min(max(offset, start_offsets[partition]), end_offsets[partition])
        self._commit_offsets(offsets)
        hook_states = load_state(self.cluster).hooks
        for partition, offset in offsets.items():
            stored = hook_states.get(format_hook_key(self._hook.name, partition))
            on_failure = partial(self._store_changed_state, partition, {})
            dispatcher = HookDispatcher(self._hook, self._step_s, self._stop, stored, on_failure)
            self._dispatchers[partition] = dispatcher
            self._store_changed_state(partition, stored or {})
            if offset > start_offsets[partition] and (self._hook.mutes or self._hook.service.repeat_interval_s):
                for message in self.cluster.read_partition(self.topic, partition, start_offsets[partition], offset):
                    dispatcher.replay_alert(orjson.loads(message.value() or b""))
        return offsets

    def release_partitions(self, partitions: list[int]) -> None:
        """Discard the dispatchers of the revoked `partitions`."""
        for partition in partitions:
            self._partitions_at_end.discard(partition)
            self._dispatchers.pop(partition, None)

    def run_iteration(self) -> None:
        """Deliver the next alert and commit its offset. Without one, send the repeated and postponed alerts.

        A delivery blocks during its retries. A dispatcher's changed state is written to `NAME.state`.
        """
        message = self.consumer.poll(POLL_TIMEOUT_S)
        previous_states = {partition: dispatcher.export_state() for partition, dispatcher in self._dispatchers.items()}
        if message is None:
            for partition in self._partitions_at_end:
                self._dispatchers[partition].send_due_alerts()
                self._store_changed_state(partition, previous_states[partition])
            return
        partition = message.partition() or 0
        if is_partition_eof(message):
            self._partitions_at_end.add(partition)
            self._commit_offsets({partition: message.offset() or 0})
        else:
            self._partitions_at_end.discard(partition)
            if self._dispatchers[partition].deliver_alert(orjson.loads(message.value() or b"")):
                self._store_changed_state(partition, previous_states[partition])
                self.consumer.commit(message=message, asynchronous=True)

    def _commit_offsets(self, offsets: dict[int, int]) -> None:
        """Commit the group's `offsets`, by partition, without waiting for the result."""
        entries = [TopicPartition(self.topic, partition, offset) for partition, offset in offsets.items()]
        self.consumer.commit(offsets=entries, asynchronous=True)

    def _store_changed_state(self, partition: int, previous_state: dict[str, Any]) -> None:
        """Write the state of the dispatcher of `partition` to `NAME.state`, unless it equals `previous_state`.

        It waits up to `TIMEOUT_S` for the acknowledgement, and ignores a failed delivery.
        """
        state = self._dispatchers[partition].export_state()
        if state != previous_state:
            key = format_hook_key(self._hook.name, partition)
            produce_record(self._producer, self.cluster.get_prefixed_name("state"), key, orjson.dumps(state))
            self._producer.flush(TIMEOUT_S)
