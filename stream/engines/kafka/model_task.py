"""The model task: the worker that is assigned the only partition of `NAME.counts` runs the pipeline."""

import time
from typing import Any

from confluent_kafka import TopicPartition

from pagecast.stream.core.settings import Settings
from pagecast.stream.engines.kafka.cluster import INTERNAL_PARTITION, Cluster, is_partition_eof
from pagecast.stream.engines.kafka.log_replay import DurablePipeline, RecordHandler
from pagecast.stream.engines.kafka.recovery import restore_model
from pagecast.stream.engines.kafka.session import Task
from pagecast.stream.engines.kafka.state_topic import DeploymentState
from pagecast.stream.engines.kafka.transactions import Transactions
from pagecast.stream.pipeline.handle import EngineHandle

TRANSACTION_TIMEOUT_S = 45  # It matters only if there is no next owner, which aborts an open transaction at once.
POLL_TIMEOUT_S = 0.1
BUSY_POLL_INTERVAL_S = 1.0  # Polling keeps the worker in its group during a long refit.


class ModelTask(Task):
    """Runs the pipeline on `NAME.counts` while this worker owns that partition, and is a standby otherwise."""

    def __init__(self, cluster: Cluster, settings: Settings, handle: EngineHandle | None) -> None:
        """Create the consumer. `handle` shares the pipeline with this worker's web server, if it has one."""
        super().__init__(cluster, "model", cluster.get_prefixed_name("counts"))
        self._settings = settings
        self._handle = handle
        self._last_poll_s = 0.0
        self._pipeline: DurablePipeline | None = None

    def restore_partitions(self, partitions: list[int]) -> dict[int, int]:
        """Fence the previous owner, load the newest snapshot, and return the offset at which the replay begins.

        It sets `transactions` and the pipeline, and raises as `restore_model` does. `partitions` is unused.
        """
        transactions = Transactions(self.cluster, "model", TRANSACTION_TIMEOUT_S)
        self.transactions = transactions

        def commit_state(state: dict[str, Any], offset: int) -> None:
            """Commit the open transaction with the records `state`, and the group's `offset` in `NAME.counts`."""
            transactions.commit(state, self.consumer, [TopicPartition(self.topic, INTERNAL_PARTITION, offset)])

        def create_pipeline(state: DeploymentState) -> DurablePipeline:
            """Return a pipeline that continues from `state`, and writes through this task's transactions."""
            return DurablePipeline(
                self.cluster,
                self._settings,
                state,
                RecordHandler(),
                transactions.send_outputs,
                commit_state,
                self._handle,
            )

        self._pipeline = restore_model(self.cluster, self.consumer, create_pipeline)
        return {INTERNAL_PARTITION: self._pipeline.offset}

    def release_partitions(self, partitions: list[int]) -> None:
        """Abort any open transaction, and discard the pipeline and its producer."""
        self.discard_uncommitted_work()
        self._pipeline = None
        self.transactions = None

    def discard_uncommitted_work(self) -> None:
        """Abort any open transaction, and stop the web server from querying the pipeline."""
        super().discard_uncommitted_work()
        if self._pipeline:
            self._pipeline.detach_from_server()

    def run_iteration(self) -> None:
        """Poll for one record, only at intervals while the pipeline is busy, and run one slice of the pipeline."""
        is_busy = self._pipeline is not None and self._pipeline.has_work
        if not is_busy or time.monotonic() - self._last_poll_s > BUSY_POLL_INTERVAL_S:
            message = self.consumer.poll(0 if is_busy else POLL_TIMEOUT_S)
            self._last_poll_s = time.monotonic()
            if message is not None and not is_partition_eof(message) and self._pipeline:
                self._pipeline.enqueue_record(message.offset() or 0, message.value() or b"")
        if self._pipeline:
            self._pipeline.run_slice()

    def commit_before_shutdown(self) -> None:
        """Commit the pipeline's progress, with a snapshot if that shortens the next owner's restore."""
        if self._pipeline:
            self._pipeline.commit_before_shutdown()
