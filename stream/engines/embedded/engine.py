"""The embedded engine: files or standard input in, a directory of outputs out."""

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from pagecast.stream.core.batches import NO_TIME, CountBatch
from pagecast.stream.core.clock import get_wall_time_ms
from pagecast.stream.core.errors import ConfigurationError
from pagecast.stream.core.outputs import Outputs
from pagecast.stream.core.reasons import Reason
from pagecast.stream.core.record_stats import RecordStats
from pagecast.stream.core.records import count_records_by_reason
from pagecast.stream.core.settings import HOUR_S, Settings, require_same_settings
from pagecast.stream.engines.embedded.checkpoints import Checkpointer, EngineState
from pagecast.stream.engines.embedded.directories import OutputDirectory, StateDirectory
from pagecast.stream.engines.embedded.hook_task import FileHookTask, finish_hook_tasks, read_delivery_stats
from pagecast.stream.engines.embedded.initial_input import InitialInput
from pagecast.stream.hooks.delivery import HookDispatcher, summarize_delivery_stats
from pagecast.stream.hooks.routes import Hook
from pagecast.stream.pipeline.handle import EngineHandle
from pagecast.stream.pipeline.task import Pipeline
from pagecast.stream.sources.base import Source
from pagecast.stream.sources.deduplication import IngestedFiles
from pagecast.stream.sources.finite import FiniteInput, ProgressCallback, ignore_progress
from pagecast.stream.sources.live import POLL_INTERVAL_S, LiveInput
from pagecast.stream.sources.readers import open_sources

_OUTLIER_CONTEXT_BUCKETS = 50  # New finite input is tested for time outliers together with this many closed buckets.


@dataclass(frozen=True)
class EmbeddedJob:
    """The configuration of one run.

    Attributes:
        paths: Files, directories, glob patterns, `-` or `wikipedia:` articles.
        settings: How to parse, count and forecast.
        output_directory: The output directory.
        state_directory: The state directory, or None to keep no state.
        infer_step: Whether the stored step, or else that of a table of counts, overrides the one in `settings`.
        follow: Whether to keep reading files as they grow or appear.
        hooks: Where to deliver alerts.
        handle: Receives the pipeline and the status for a web server, if there is one.
    """

    paths: Sequence[str]
    settings: Settings
    output_directory: Path
    state_directory: Path | None = None
    infer_step: bool = True
    follow: bool = False
    hooks: Sequence[Hook] = ()
    handle: EngineHandle | None = None


@dataclass(frozen=True)
class RunReport:
    """What one run read and wrote.

    Attributes:
        record_stats: How many new records were counted, filtered and rejected.
        skipped_record_count: How many more were skipped as already ingested.
        written_counts: How many records were written, by output name.
        was_interrupted: Whether the run was stopped before it had processed all of its finite input.
    """

    record_stats: RecordStats
    skipped_record_count: int
    written_counts: dict[str, int]
    was_interrupted: bool

    def format_report(self, output_directory: Path) -> str:
        """Return the summary that the command prints at the end of a run that wrote to `output_directory`."""
        lines = [self.record_stats.format_report()]
        if self.skipped_record_count:
            lines.append(f"It skipped {self.skipped_record_count:,} more, which the state already had.")
        written = ", ".join(f"{count:,} {name}" for name, count in self.written_counts.items())
        lines.append(f"Wrote to {output_directory}: {written}.")
        return "\n".join(lines)


def run_embedded(
    job: EmbeddedJob,
    stop: threading.Event,
    on_start: Callable[[], None] = lambda: None,
    on_progress: ProgressCallback = ignore_progress,
) -> RunReport:
    """Run `job` on this thread until its input ends or `stop` is set, and wait for its hooks.

    Args:
        job: What to read, and where to write.
        stop: Ends the run after a checkpoint.
        on_start: Called once the initial input is read and validated. Until then there is nothing to save.
        on_progress: Receives the progress of reading and modeling finite input.

    Raises:
        InputError: A source is missing or unreadable.
        ConfigurationError: Another run has locked a directory.
        CorruptStateError: Every snapshot is corrupt.
        IncompatibleStateError: An immutable setting differs from the state's, or the state's format is unsupported.
    """
    with ExitStack() as cleanup:
        sources = open_sources(job.paths, job.settings, job.follow)
        state_directory = StateDirectory(job.state_directory) if job.state_directory else None
        if state_directory:
            state_directory.acquire_lock()
            cleanup.callback(state_directory.release_lock)
        engine = _Engine(job, sources, state_directory, stop, on_progress)
        del sources  # The sources of deleted files must not stay in memory.
        output_directory = engine.output_directory
        cleanup.callback(output_directory.close)
        on_start()
        hook_tasks = [
            FileHookTask(hook, engine.settings.step_s, output_directory, job.state_directory) for hook in job.hooks
        ]
        engine.dispatchers = [task.dispatcher for task in hook_tasks]
        cleanup.callback(engine.update_handle)
        cleanup.callback(lambda: finish_hook_tasks(hook_tasks, is_interrupted=stop.is_set()))
        cleanup.callback(output_directory.flush_files)
        return engine.run_job()


def read_state_status(path: Path) -> dict[str, Any]:
    """Return the status as of the newest valid snapshot in the state directory `path`, without locking it.

    Raises:
        ConfigurationError: The directory has no snapshot.
        CorruptStateError: Every snapshot is corrupt.
        IncompatibleStateError: The state's format is unsupported.
    """
    snapshot = StateDirectory(path).load_snapshot()
    if snapshot is None:
        raise ConfigurationError(f"There is no state in {path}.")
    pipeline = Pipeline.from_snapshot(snapshot)
    state = EngineState.from_snapshot(snapshot)
    return (
        pipeline.settings.immutable_settings
        | pipeline.get_status()
        | RecordStats.from_counts(state.record_counts).to_status()
        | read_delivery_stats(path)
        | {"snapshot_age_s": (get_wall_time_ms() - state.written_at_ms) // 1000}
    )


def _reconcile_settings(job: EmbeddedJob, stored_settings: Settings) -> Settings:
    """Return the job's settings, with the stored step if the job leaves the step to be inferred.

    Raises:
        IncompatibleStateError: An immutable setting differs from that in `stored_settings`.
    """
    settings = replace(job.settings, step_s=stored_settings.step_s) if job.infer_step else job.settings
    require_same_settings(
        stored_settings.immutable_settings,
        settings.immutable_settings,
        str(job.state_directory),
        "a new --state directory",
    )
    return settings


class _Engine:
    """Feeds finite or live input to the pipeline, and writes its outputs.

    Attributes:
        settings: The job's settings, with the step that the run uses.
        output_directory: The open output files, which the caller closes.
        dispatchers: Those of the job's hooks, for the status. The caller sets them.
    """

    def __init__(
        self,
        job: EmbeddedJob,
        sources: list[Source],
        state_directory: StateDirectory | None,
        stop: threading.Event,
        report_progress: ProgressCallback,
    ) -> None:
        """Restore the state, read and validate the initial input, and open the output files.

        The output files are opened last, so that invalid input or settings change no file. It raises the errors that
        `run_embedded` lists.
        """
        self.dispatchers: list[HookDispatcher] = []
        self._job = job
        self._stop = stop
        self._report_progress = report_progress
        self._has_state = state_directory is not None

        snapshot = state_directory.load_snapshot() if state_directory else None
        restored_pipeline = Pipeline.from_snapshot(snapshot) if snapshot else None
        stored = EngineState.from_snapshot(snapshot) if snapshot else None
        settings = _reconcile_settings(job, restored_pipeline.settings) if restored_pipeline else job.settings
        self._ingested_files = IngestedFiles(stored.ingested_files if stored else [])

        # A fingerprint needs each record, so a run with a state does not preaggregate.
        initial_input = InitialInput(job.paths, sources, settings, job.follow, not self._has_state, report_progress)
        if stored:
            initial_input.read_missed_parts(self._ingested_files, stored.written_at_ms / 1000)
        initial_input.require_readable(allow_empty=stored is not None)
        step_s = initial_input.choose_step(infer=job.infer_step and stored is None)
        self.settings = replace(settings, step_s=step_s)
        self._initial_input = initial_input
        self._is_live = initial_input.is_live
        self._live_input: LiveInput | None = None

        self._pipeline = restored_pipeline or Pipeline(self.settings, self._is_live)
        if job.handle:
            self._pipeline.enable_history()
        self._stored_record_counts = Counter[str](stored.record_counts if stored else {})
        self._stored_late_counts = Counter(self._pipeline.late_data.record_counts)
        self._finite_record_counts = Counter[str]()

        self.output_directory = OutputDirectory(job.output_directory, stored.output_ends if stored else None)
        self._checkpointer = Checkpointer(
            state_directory, self.output_directory, self._pipeline, self._ingested_files, stored is not None
        )

    def run_job(self) -> RunReport:
        """Finish any interrupted work, process the input until it ends or a stop is requested, and checkpoint."""
        pipeline = self._pipeline
        self.update_handle()
        self._save_checkpoint()  # So that a first run, too, has an older snapshot as a fallback.
        self._run_until_idle()  # What an interrupted run left, under that run's settings.
        if not pipeline.is_busy:
            pipeline.change_settings(self.settings)
            pipeline.live = self._is_live
            pipeline.reset_partitions()
            if self._is_live:
                self._process_live_input()
            else:
                self._process_finite_input()
        self._save_checkpoint()
        return RunReport(
            record_stats=RecordStats.from_counts(self._count_run_records()),
            skipped_record_count=self._ingested_files.skipped_record_count,
            written_counts=self.output_directory.written_counts,
            was_interrupted=pipeline.is_busy and not self._is_live,
        )

    def update_handle(self) -> None:
        """Publish the pipeline, the record counts and the hooks' statistics to the web server, if there is one."""
        if handle := self._job.handle:
            hook_stats = summarize_delivery_stats(
                (dispatcher.hook.name, dispatcher.stats) for dispatcher in self.dispatchers
            )
            handle.health = RecordStats.from_counts(self._count_all_records()).to_status() | hook_stats
            handle.pipeline = self._pipeline
            handle.source = "live" if self._is_live else "files"

    def _count_run_records(self) -> Counter[str]:
        """Return how many records this run has "read", and how many of them have each reason."""
        late_counts = Counter(self._pipeline.late_data.record_counts) - self._stored_late_counts
        count_steps = self._live_input.count_steps if self._live_input else []
        return sum((step.record_counts for step in count_steps), self._finite_record_counts + late_counts)

    def _count_all_records(self) -> Counter[str]:
        """Return the record counts of this run plus those of all earlier runs on the state."""
        return self._stored_record_counts + self._count_run_records()

    def _process_finite_input(self) -> None:
        """Count the records that were not ingested before, and run the pipeline through the buckets they complete.

        It consumes the initial input, writes the outputs, and sets `_finite_record_counts`.
        """
        query = self._pipeline.query
        finite_input = self._initial_input.pop_finite_input()
        if self._has_state:
            register_file = self._ingested_files.register_file
            finite_input = FiniteInput(
                [(name, register_file(records, name)[0]) for name, records in finite_input.files]
            )
            self._prune_fingerprints()
        if finite_input.records.is_empty():
            return
        closed_times_s = None
        if query.has_started:
            closed_buckets = self._pipeline.model.target_bucket - np.arange(_OUTLIER_CONTEXT_BUCKETS, 0, -1)
            closed_times_s = query.buckets.get_start_times(closed_buckets)
        finite_input = finite_input.reject_time_outliers(closed_times_s).align_to_local_days(self.settings)
        self._finite_record_counts = count_records_by_reason(finite_input.records)
        self.update_handle()
        self._write_outputs(Outputs(rejected=finite_input.list_rejections(query.buckets)))
        for batch in finite_input.create_batches(query.buckets, get_wall_time_ms()):
            self._write_outputs(self._pipeline.consume_batch(batch))
        self._run_until_idle()

    def _process_live_input(self) -> None:
        """Poll the sources and process their batches, with periodic checkpoints, until they end or a stop.

        It consumes the initial input, and sets `_live_input`. If the sources end, the open buckets are closed.
        """
        live_input = self._initial_input.pop_live_input(self.settings, self._ingested_files)
        self._live_input = live_input
        with closing(live_input):
            while not self._stop.is_set():
                # A batch is consumed before a checkpoint can record it as ingested.
                for batch, rejected in live_input.poll_sources():
                    self._write_outputs(Outputs(rejected=rejected))
                    self._process_batch(batch)
                    if self._stop.is_set():
                        return
                if live_input.has_ended:
                    self._close_final_buckets(live_input)
                    return
                self._prune_fingerprints()
                self.update_handle()
                if self._checkpointer.is_due:
                    self._save_checkpoint()
                self.output_directory.flush_files()
                self._stop.wait(0 if live_input.found_records else POLL_INTERVAL_S)

    def _prune_fingerprints(self) -> None:
        """Drop excess fingerprints of deleted files, keeping more of those whose records reach an open bucket."""
        query = self._pipeline.query
        open_from_s = query.buckets.get_start_time(self._pipeline.model.target_bucket) if query.has_started else NO_TIME
        self._ingested_files.prune_fingerprints(open_from_s)

    def _close_final_buckets(self, live_input: LiveInput) -> None:
        """Close the open buckets once `live_input` has ended, as the end of a file does.

        The counts of buckets far beyond the confirmed event time are rejected as time outliers instead.
        """
        count_steps = live_input.count_steps
        buckets = self._pipeline.query.buckets
        open_buckets = self._pipeline.query.list_open_buckets()
        newest_s = max(step.newest_time_s for step in count_steps)
        is_outlier = buckets.get_start_times(open_buckets) > newest_s + max(6 * HOUR_S, 12 * buckets.step_s)
        origin = count_steps[0].origin
        rejected = self._pipeline.late_data.reject_open_buckets(open_buckets[is_outlier], origin, Reason.TIME_OUTLIER)
        self._write_outputs(Outputs(rejected=rejected))
        if is_outlier.all():
            return
        last_bucket = int(open_buckets[~is_outlier].max())
        complete_s = buckets.get_start_time(last_bucket + 1 if live_input.has_whole_bucket_counts else last_bucket)
        for partition in range(len(count_steps)):
            self._process_batch(CountBatch(partition, len(count_steps), get_wall_time_ms(), complete_s=complete_s))

    def _process_batch(self, batch: CountBatch) -> None:
        """Give `batch` to the pipeline and run it until idle. Do nothing if a stop has left the pipeline busy."""
        if not self._pipeline.is_busy:
            self._write_outputs(self._pipeline.consume_batch(batch))
            self._run_until_idle()

    def _run_until_idle(self) -> None:
        """Run pipeline slices, with periodic checkpoints, until it is idle or, after a stop, can be saved."""
        pipeline = self._pipeline
        first_bucket = pipeline.query.next_bucket
        while pipeline.is_busy and not (self._stop.is_set() and pipeline.can_snapshot):
            if not self._is_live:
                closed_count = pipeline.query.next_bucket - first_bucket
                self._report_progress("Modelling", closed_count, pipeline.model.target_bucket - first_bucket)
            self._write_outputs(pipeline.run_slice())
            if pipeline.can_snapshot and pipeline.is_busy and self._checkpointer.is_due:
                self._save_checkpoint()

    def _write_outputs(self, outputs: Outputs) -> None:
        """Append `outputs` to the output files, and mark the state as changed even if they are empty."""
        self.output_directory.write_outputs(outputs)
        self._checkpointer.record_change(outputs)

    def _save_checkpoint(self) -> None:
        """Write a checkpoint now, if the run has a state directory and anything has changed."""
        if self._has_state:
            self._checkpointer.save_checkpoint(self._count_all_records())
