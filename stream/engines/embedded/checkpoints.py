"""The embedded engine's checkpoints.

A checkpoint syncs the output files, then writes a snapshot that holds their lengths and the input's fingerprints.
A restart truncates the files to those lengths and continues, so it writes what an uninterrupted run would have.
Hooks get an alert only after its checkpoint, or a crash could lose an incident that they had fired.
"""

import math
import time
from collections.abc import Mapping
from typing import Self

import msgspec

from pagecast.stream.core.clock import get_wall_time_ms
from pagecast.stream.core.outputs import Outputs
from pagecast.stream.engines.embedded.directories import OutputDirectory, OutputEnd, StateDirectory
from pagecast.stream.pipeline.task import Pipeline
from pagecast.stream.sources.deduplication import IngestedFiles
from pagecast.stream.sources.fingerprints import StoredFingerprint
from pagecast.stream.state.schema import StoredStruct
from pagecast.stream.state.snapshot import Snapshot

MIN_CHECKPOINT_INTERVAL_S = 1.0
_INTERVAL_TO_DURATION_RATIO = 20  # Periodic checkpoints of a large state take about a twentieth of the time.


class EngineState(StoredStruct):
    """The embedded engine's part of a snapshot. Each field is a top-level value of it, beside the pipeline's.

    Attributes:
        ingested_files: The fingerprints of the input.
        record_counts: How many records all runs have "read", and how many of them have each reason.
        written_at_ms: The wall time of the checkpoint.
        output_ends: Where each output file ended, by output name.
    """

    ingested_files: list[StoredFingerprint]
    record_counts: dict[str, int]
    written_at_ms: int
    output_ends: dict[str, OutputEnd]

    @classmethod
    def from_snapshot(cls, snapshot: Snapshot) -> Self:
        """Decode the engine's values of `snapshot`, or raise `IncompatibleStateError` if one does not fit its type."""
        fields = msgspec.structs.fields(cls)
        return cls(**{field.name: snapshot.decode_value(field.encode_name, field.type) for field in fields})


class Checkpointer:
    """Decides when a checkpoint is due, and writes it. The pipeline must be able to snapshot when one is saved."""

    def __init__(
        self,
        state_directory: StateDirectory | None,
        output_directory: OutputDirectory,
        pipeline: Pipeline,
        ingested_files: IngestedFiles,
        is_restored: bool,
    ) -> None:
        """Start the interval until the first periodic checkpoint.

        Args:
            state_directory: Receives the snapshots. With None, nothing is ever saved.
            output_directory: Is synced at each checkpoint.
            pipeline: Supplies the state of the models.
            ingested_files: Supplies the fingerprints.
            is_restored: Whether the state came from a snapshot, so that there is nothing to save yet.
        """
        self._state_directory = state_directory
        self._output_directory = output_directory
        self._pipeline = pipeline
        self._ingested_files = ingested_files
        self._has_unsaved_changes = not is_restored
        self._last_saved_s = time.monotonic()
        self._last_duration_s = 0.0

    @property
    def is_due(self) -> bool:
        """Whether a live alert awaits a checkpoint, or the interval has passed. A slow checkpoint lengthens it."""
        interval_s = max(MIN_CHECKPOINT_INTERVAL_S, _INTERVAL_TO_DURATION_RATIO * self._last_duration_s)
        return time.monotonic() - self._last_saved_s > interval_s

    def record_change(self, outputs: Outputs) -> None:
        """Note that the state changed and produced `outputs`. A live alert among them makes a checkpoint due."""
        self._has_unsaved_changes = True
        if any(alert.live for alert in outputs.alerts):
            self._last_saved_s = -math.inf

    def save_checkpoint(self, record_counts: Mapping[str, int]) -> None:
        """Sync the outputs, write a snapshot, and release the alerts so far to the hooks, if anything has changed.

        It does nothing without a state directory. A checkpoint restarts the interval of `is_due`.

        Args:
            record_counts: The totals of all runs, as in `EngineState`.
        """
        if self._state_directory is None or not self._has_unsaved_changes:
            return
        started_s = time.monotonic()
        snapshot = self._pipeline.create_snapshot()
        state = EngineState(
            ingested_files=self._ingested_files.export_state(),
            record_counts=dict(record_counts),
            written_at_ms=get_wall_time_ms(),
            output_ends=self._output_directory.sync_files(),
        )
        self._state_directory.save_snapshot(snapshot.with_values(**msgspec.structs.asdict(state)))
        self._output_directory.checkpointed_alert_bytes = state.output_ends["alerts"].size_bytes
        self._has_unsaved_changes = False
        self._last_saved_s = time.monotonic()
        self._last_duration_s = self._last_saved_s - started_s
