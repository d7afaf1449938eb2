"""The pipeline as a pure function of the log `NAME.counts`.

A commit stores only its position. A restore loads the newest snapshot, and replays the log up to that position with
the outputs muted.
"""

import logging
import math
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from pagecast.stream.core.clock import get_wall_time_ms
from pagecast.stream.core.errors import CorruptStateError
from pagecast.stream.core.outputs import Outputs
from pagecast.stream.core.settings import Settings
from pagecast.stream.engines.kafka import wire
from pagecast.stream.engines.kafka.cluster import Cluster
from pagecast.stream.engines.kafka.state_topic import (
    INCIDENT_PREFIX,
    MODEL_KEY,
    DeploymentState,
    ModelPosition,
    ModelRecord,
    PartitionRecord,
)
from pagecast.stream.engines.kafka.store import Manifest, SnapshotStore
from pagecast.stream.pipeline.handle import EngineHandle
from pagecast.stream.pipeline.task import Pipeline
from pagecast.stream.state.container import Container

OUTPUT_COMMIT_INTERVAL_S = 0.2  # While there is a backlog.
POSITION_COMMIT_INTERVAL_S = 1.0  # While there are no outputs.
SNAPSHOT_INTERVAL_S = 300
MAX_REPLAY_S = 5.0  # A snapshot is due once a replay would take this much CPU time.
MAX_SHUTDOWN_SNAPSHOT_S = 3.0

log = logging.getLogger(__name__)


class RecordHandler:
    """Passes the records of `NAME.counts` to the pipeline. Those of the `kafka` engine are count batches.

    Attributes:
        is_transactional: Whether the engine's commits are atomic, so that they can store the published incidents.
        partition_records: The handler's own state by key of `NAME.state`. It is part of every commit and snapshot.
    """

    is_transactional = True

    def __init__(self) -> None:
        """Start without state."""
        self.partition_records: dict[str, PartitionRecord] = {}

    def handle_record(self, record: Container, pipeline: Pipeline) -> Outputs:
        """Pass the count batch in `record` to `pipeline`, and return the resulting outputs.

        Raises:
            IncompatibleStateError: The header of `record` is not that of a count batch.
        """
        return pipeline.consume_batch(wire.decode_count_batch(record))


class DurablePipeline:
    """A `Pipeline` with commits, snapshots and recovery by replay.

    The caller passes the log from `offset` on to `enqueue_record`. It calls `run_slice` while `has_work` is true, and
    periodically otherwise.

    Attributes:
        offset: The next offset of `NAME.counts` that the pipeline consumes.
    """

    def __init__(
        self,
        cluster: Cluster,
        settings: Settings,
        state: DeploymentState,
        handler: RecordHandler,
        send_outputs: Callable[[Outputs], None],
        commit_state: Callable[[dict[str, Any], int], None],
        handle: EngineHandle | None,
    ) -> None:
        """Load the newest valid snapshot of `state`, or create an empty pipeline. `run_slice` does the replay.

        Args:
            cluster: The deployment's cluster.
            settings: The worker's settings, which take effect after the replay.
            state: The committed state.
            handler: Passes records to the pipeline.
            send_outputs: Queues outputs for the next commit.
            commit_state: Commits the queued outputs, records for `NAME.state` by key, and `offset`.
            handle: Receives the pipeline after the replay, if this worker has a web server.

        Raises:
            CorruptStateError: No snapshot is valid, or the log lacks records that the replay needs.
            IncompatibleStateError: The snapshot's format is unsupported.
        """
        self._settings = settings
        self._handler = handler
        self._send_outputs = send_outputs
        self._commit_state = commit_state
        self._handle = handle
        self._topic = cluster.get_prefixed_name("counts")
        self._store = SnapshotStore(cluster)
        self._queue: deque[tuple[int, bytes]] = deque()
        self._created_s = time.monotonic()
        self._last_commit_s = self._created_s
        self._last_snapshot_s = self._created_s
        self._replay_cost_s = 0.0  # The CPU time spent since the last snapshot.
        self._snapshot_cost_s = 0.0  # The duration of the last snapshot.
        self._committed_incidents = state.incidents
        self._has_uncommitted_outputs = False
        self._manifests: list[Manifest] = []
        self.offset = 0
        self._pipeline = Pipeline(settings, live=True)
        if state.model:
            self._load_snapshot(state.model.manifests)
        self._committed_position = state.model.position if state.model else self._position
        if not cluster.has_offset_range(self._topic, self.offset, self._committed_position.counts_offset):
            raise CorruptStateError(f"{self._topic} has lost records that the state needs. Start under a new --name.")
        if handle:
            self._pipeline.enable_history()
        self._pipeline.muted = True
        self._last_checked_bucket = self._pipeline.model.next_bucket

    @property
    def has_work(self) -> bool:
        """Whether the pipeline has unfinished work, or a record is queued."""
        return self._pipeline.is_busy or bool(self._queue)

    def enqueue_record(self, offset: int, value: bytes) -> None:
        """Queue the next record of `NAME.counts` for `run_slice`."""
        self._queue.append((offset, value))

    def run_slice(self) -> None:
        """Do one bounded unit of replay or of new work, then commit and write a snapshot if those are due.

        Raises:
            KafkaException: A write or a commit failed.
            CorruptStateError: A record of `NAME.counts` is corrupt.
            IncompatibleStateError: A record's format is unsupported.
        """
        pipeline = self._pipeline
        start_cpu_s = time.thread_time()
        outputs = Outputs()
        if pipeline.muted:
            self._replay_slice()
        elif pipeline.can_snapshot and (pipeline.settings != self._settings or not self._manifests):
            # A replay runs under its snapshot's settings, so other settings start with a snapshot of their own.
            pipeline.change_settings(self._settings)
            self._write_snapshot(retained=[])
        elif self.has_work:
            outputs = pipeline.run_slice() if pipeline.is_busy else self._consume_record()
            self._publish_outputs(outputs)
        self._replay_cost_s += time.thread_time() - start_cpu_s
        if not pipeline.muted and self._manifests:
            # The newest bucket's alerts are committed at once, ahead of its forecasts.
            is_urgent = bool(outputs.alerts) and pipeline.model.next_bucket == pipeline.model.target_bucket
            self._commit_if_due(is_urgent)
            self._write_snapshot_if_due()

    def detach_from_server(self) -> None:
        """Stop the web server from querying this pipeline, since this worker no longer runs the model with it."""
        if self._handle and self._handle.pipeline is self._pipeline:
            self._handle.pipeline = None

    def commit_before_shutdown(self) -> None:
        """Commit, and write a snapshot if that is faster than both a replay and `MAX_SHUTDOWN_SNAPSHOT_S`.

        It does nothing during the replay, or before the first snapshot.
        """
        if not self._pipeline.muted and self._manifests:
            self._commit_position()
            max_cost_s = min(self._replay_cost_s, MAX_SHUTDOWN_SNAPSHOT_S)
            if self._pipeline.can_snapshot and self._snapshot_cost_s < max_cost_s:
                self._write_snapshot(retained=self._manifests[-1:])

    @property
    def _position(self) -> ModelPosition:
        """The pipeline's current progress, which may be uncommitted."""
        return ModelPosition(self.offset, self._pipeline.model.next_bucket, self._pipeline.pending_forecast_count)

    def _load_snapshot(self, manifests: list[Manifest]) -> None:
        """Restore the pipeline, the handler's state and `offset` from the newest valid one of `manifests`.

        `_manifests` becomes the manifests up to that one. If none is valid, it raises `CorruptStateError`.
        """
        snapshot, manifest = self._store.load_newest_snapshot(manifests)
        self._manifests = manifests[: manifests.index(manifest) + 1]
        self._handler.partition_records = snapshot.decode_value("feed", dict[str, PartitionRecord])
        self.offset = manifest.counts_offset
        self._pipeline = Pipeline.from_snapshot(snapshot)

    def _consume_record(self) -> Outputs:
        """Pass the oldest queued record to the pipeline, advance `offset`, and return the resulting outputs.

        An undecodable record raises `CorruptStateError` or `IncompatibleStateError`.
        """
        offset, value = self._queue.popleft()
        self.offset = offset + 1
        record = wire.decode_record(value, f"The record at offset {offset} of {self._topic}")
        return self._handler.handle_record(record, self._pipeline)

    def _publish_outputs(self, outputs: Outputs) -> None:
        """Send `outputs`, and note that a commit is needed if there are any."""
        self._send_outputs(outputs)
        if outputs.forecasts or outputs.impulses or outputs.alerts or outputs.rejected:
            self._has_uncommitted_outputs = True

    def _replay_slice(self) -> None:
        """Do one unit of muted work towards the committed position, or end the replay if it has been reached."""
        pipeline = self._pipeline
        model = pipeline.model
        committed = self._committed_position
        is_behind = self.offset < committed.counts_offset
        stop_bucket = model.target_bucket if is_behind else min(committed.next_bucket, model.target_bucket)
        max_pending_count = 0 if is_behind else committed.pending_forecast_count
        if model.is_refitting or model.next_bucket < stop_bucket or pipeline.pending_forecast_count > max_pending_count:
            pipeline.run_slice(stop_bucket)
        elif not is_behind:
            self._end_replay()
        elif self._queue:
            self._consume_record()

    def _end_replay(self) -> None:
        """Unmute the pipeline, reconcile its incidents with the committed ones, and pass it to the web server."""
        pipeline = self._pipeline
        pipeline.muted = False
        if self._handler.is_transactional:
            self._publish_outputs(pipeline.adopt_incidents(self._committed_incidents))
        if self._handle:
            self._handle.pipeline = pipeline
            if self._manifests:  # Force a commit, which gives the other workers this server's address.
                self._has_uncommitted_outputs = True
        page_count = pipeline.get_status()["pages"]
        elapsed_s = time.monotonic() - self._created_s
        log.info("This worker runs the model: %s pages, restored in %.1f s.", f"{page_count:,}", elapsed_s)

    def _commit_if_due(self, is_urgent: bool) -> None:
        """Commit new outputs or closed buckets at once if `is_urgent` or idle, and other progress at intervals."""
        position = self._position
        if self._has_uncommitted_outputs or position.next_bucket != self._committed_position.next_bucket:
            interval_s = OUTPUT_COMMIT_INTERVAL_S if self.has_work and not is_urgent else 0
        else:
            interval_s = POSITION_COMMIT_INTERVAL_S if position != self._committed_position else math.inf
        if time.monotonic() - self._last_commit_s >= interval_s:
            self._commit_position()

    def _commit_position(self) -> None:
        """Commit the outputs sent so far, the changed incidents, the handler's state and a new `ModelRecord`."""
        pipeline = self._pipeline
        previous_incidents = self._committed_incidents
        incidents = pipeline.export_incidents() if self._handler.is_transactional else {}
        state: dict[str, Any] = {
            INCIDENT_PREFIX + key: incidents.get(key)
            for key in previous_incidents.keys() | incidents.keys()
            if previous_incidents.get(key) != incidents.get(key)
        }
        state |= self._handler.partition_records
        state[MODEL_KEY] = ModelRecord(
            position=self._position,
            manifests=self._manifests,
            status=pipeline.get_status(),
            late_record_counts=dict(pipeline.late_data.record_counts),
            server_address=self._handle.address if self._handle else None,
        )
        self._commit_state(state, self.offset)
        self._committed_position = self._position
        self._committed_incidents = incidents
        self._has_uncommitted_outputs = False
        self._last_commit_s = time.monotonic()

    def _write_snapshot_if_due(self) -> None:
        """Write a snapshot if the last is too old or a replay too slow, unless the snapshot costs more than it saves.

        The limits are doubled except just after a bucket has closed, when a snapshot cannot delay an alert.
        """
        if not self._pipeline.can_snapshot or self._pipeline.is_warming_up:
            return
        bucket = self._pipeline.model.next_bucket
        has_closed_bucket = bucket != self._last_checked_bucket
        self._last_checked_bucket = bucket
        age_s = time.monotonic() - self._last_snapshot_s
        limit_ratio = max(age_s / SNAPSHOT_INTERVAL_S, self._replay_cost_s / MAX_REPLAY_S)
        is_due = limit_ratio > (1 if has_closed_bucket else 2)
        min_replay_cost_s = (4 if self._queue else 1) * self._snapshot_cost_s
        is_affordable = age_s > 10 * self._snapshot_cost_s or self._replay_cost_s > min_replay_cost_s
        if is_due and is_affordable:
            self._write_snapshot(retained=self._manifests[-1:])

    def _write_snapshot(self, retained: list[Manifest]) -> None:
        """Commit, write a snapshot, commit its manifest after those in `retained`, and trim what no manifest needs."""
        start_s = time.monotonic()
        if self._has_uncommitted_outputs or (self._manifests and self._position != self._committed_position):
            self._commit_position()
        snapshot = self._pipeline.create_snapshot().with_values(feed=self._handler.partition_records)
        self._manifests = [*retained, self._store.write_snapshot(snapshot, self.offset, get_wall_time_ms())]
        self._commit_position()
        self._store.trim_topics(self._manifests[0])
        self._last_snapshot_s = time.monotonic()
        self._replay_cost_s = 0.0
        self._snapshot_cost_s = self._last_snapshot_s - start_s
