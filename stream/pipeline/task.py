"""The model and alert steps as one task. Its outputs are a pure function of the batches that it has consumed.

An impulse is a surge or drop of one series. A silence is a period in which no page has a measured view, and chance
cannot explain that. A warm start learns past traffic before the live input.
"""

from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from typing import Any, Self

import msgspec

from pagecast.stream.alerting.incidents import Incident, IncidentTable, IncidentTableState, Phase
from pagecast.stream.alerting.stall import detect_stall
from pagecast.stream.alerting.step import AlertStep
from pagecast.stream.core.batches import NO_TIME, CountBatch
from pagecast.stream.core.outputs import Impulse, Outputs, compute_id, to_json_count
from pagecast.stream.core.settings import Settings
from pagecast.stream.counting.gaps import GapTracker
from pagecast.stream.counting.watermark import Watermark
from pagecast.stream.modeling.detectors import Detectors
from pagecast.stream.modeling.late_data import LateDataHandler, LateDataStats
from pagecast.stream.modeling.persistence import restore_model, snapshot_model
from pagecast.stream.modeling.query import ImpulseEvent, ModelQuery
from pagecast.stream.modeling.scorecard import to_score_rows
from pagecast.stream.modeling.step import ModelStep
from pagecast.stream.pipeline.history import ChartHistory
from pagecast.stream.pipeline.intake import CountIntake
from pagecast.stream.pipeline.lock import FairLock
from pagecast.stream.pipeline.redaction import redact_state
from pagecast.stream.pipeline.schedule import PublishScheduler, ScheduleState, create_forecast_records
from pagecast.stream.state.migrations.version_1 import migrate_incident
from pagecast.stream.state.schema import StoredStruct, decode_struct
from pagecast.stream.state.snapshot import Snapshot

# A check of the open bucket visits every page, so its minimum interval grows by this much for each so many pages.
EARLY_CHECK_INTERVAL_MS = 1000
PAGES_PER_EARLY_CHECK_INTERVAL = 20_000


class PipelineState(StoredStruct):
    """The pipeline's own stored fields.

    Attributes:
        now_ms: The wall time at which the last batch was read.
        in_history: Whether that batch belonged to a warm start.
        capacity_checked_bucket: The next bucket when the capacity limit was last checked.
        early_check_ms: When the open bucket was last checked for surges.
        has_unchecked_counts: Whether counts have arrived since then.
    """

    now_ms: int = NO_TIME
    in_history: bool = False
    capacity_checked_bucket: int = NO_TIME
    early_check_ms: int = NO_TIME
    has_unchecked_counts: bool = False


class Pipeline:
    """Call `consume_batch`, then `run_slice` while it `is_busy`. It can be saved whenever it `can_snapshot`.

    Attributes:
        live: Whether the source is live, so that forecasts are published periodically and the wall clock is watched.
        muted: Set while replaying to outputs that are already published, to skip forecasts and warnings.
        query: Read access to the models.
        history: The web page's chart data, if it is kept.
        lock: Held while the models change. Another thread holds it while it runs a kernel on them.
    """

    def __init__(self, settings: Settings, live: bool) -> None:
        self.settings = settings
        self.live = live
        self.muted = False
        self.model = ModelStep(settings, detect_alarms=True)
        self.query = ModelQuery(self.model)
        self.history: ChartHistory | None = None
        self.lock = FairLock()
        self._state = PipelineState()
        self._intake = CountIntake(self.model)
        self._scheduler = PublishScheduler(self.query, settings)
        self._alerts = AlertStep(self.query, partial(Detectors, self.model))
        self._scores_expire_at_bucket = NO_TIME
        self._scores: list[dict[str, Any]] = []

    @property
    def is_busy(self) -> bool:
        """Whether `run_slice` has work to do."""
        return self.model.is_busy or not self.can_snapshot

    @property
    def can_snapshot(self) -> bool:
        """Whether no refit or publication of forecasts is partly done."""
        return not self.model.is_refitting and not self.pending_forecast_count

    @property
    def is_warming_up(self) -> bool:
        """Whether a warm start's history is still being learned."""
        return self._state.in_history and (self.is_busy or not self.model.has_started)

    @property
    def pending_forecast_count(self) -> int:
        """How many forecasts are yet to be published for the last closed bucket."""
        return len(self._scheduler.pending_rows)

    @property
    def incidents(self) -> IncidentTable:
        """The open and the last resolved incidents."""
        return self._alerts.incidents

    @property
    def late_data(self) -> LateDataHandler:
        """The handler that rejects late counts, and keeps their totals."""
        return self._intake.late_data

    @property
    def _is_reading_live(self) -> bool:
        """Whether the source is live, and the last batch was not part of a warm start's history."""
        return self.live and not self._state.in_history

    @property
    def _now_s(self) -> int | None:
        """The wall time for the alert step, or None during a warm start."""
        return None if self._state.in_history else self._state.now_ms // 1000

    def consume_batch(self, batch: CountBatch) -> Outputs:
        """Take the next batch, and schedule the buckets that it completes. The pipeline must not be busy.

        The outputs hold the rejected counts, and any alerts for a silence, the capacity limit or the open bucket.
        """
        assert not self.is_busy
        self._state.now_ms = batch.read_at_ms
        self._state.in_history = batch.history
        lateness_s = self.settings.lateness_s
        outputs = Outputs(rejected=self._intake.consume_batch(batch, lateness_s, self._is_reading_live, not self.muted))
        self._scheduler.observe_complete_time(batch.complete_s)
        if not self.model.is_busy:
            self._finish_scheduling(outputs)
            self._check_for_stall(outputs)
        self._check_open_bucket(outputs, has_new_counts=len(batch.counts) > 0)
        return outputs

    def run_slice(self, stop_bucket: int | None = None) -> Outputs:
        """Do a bounded amount of work: part of a refit, some forecasts, or some buckets before `stop_bucket`.

        Call it only while `is_busy`. A `stop_bucket` of None means the model's `target_bucket`.
        """
        outputs = Outputs()
        if self.model.is_refitting:
            with self.lock:
                self.model.run_slice()
        elif self.pending_forecast_count:
            rows = self._scheduler.pop_rows()
            if not self.muted:
                outputs.forecasts.extend(create_forecast_records(self.query, self.settings, rows))
        else:
            self._close_buckets(self.model.target_bucket if stop_bucket is None else stop_bucket, outputs)
        return outputs

    def process_batch(self, batch: CountBatch) -> Iterator[Outputs]:
        """Consume `batch` and run slices until idle, yielding the outputs of each. For callers that never interrupt."""
        yield self.consume_batch(batch)
        while self.is_busy:
            yield self.run_slice()

    def change_settings(self, settings: Settings) -> None:
        """Apply new `settings`, whose `immutable_settings` must equal the current ones.

        If `settings` no longer keeps identifiers, the identifiers in the state are replaced, under `lock`.
        """
        if self.settings.is_kept("identifiers") and not settings.is_kept("identifiers"):
            with self.lock:
                redact_state(self.model, self.incidents)
        self.settings = settings
        self._scheduler.settings = settings
        self.model.change_settings(settings)

    def reset_partitions(self) -> None:
        """Forget the partitions of an earlier run. Closed buckets stay closed."""
        self._intake.watermark.reset_partitions()

    def enable_history(self) -> None:
        """Start to keep chart history, unless it is kept already. From then on it is part of the state."""
        if self.history is None:
            self.history = ChartHistory(self.query)
            if self.model.has_started and not self.model.is_silent:
                self.history.record_bucket(remaining_count=0)

    def get_status(self) -> dict[str, Any]:
        """Return `get_progress` and `get_scores` together."""
        return self.get_progress() | {"scores": self.get_scores()}

    def get_progress(self) -> dict[str, Any]:
        """Return the pipeline's fields of the status. Any thread may call it without the lock."""
        query = self.query
        partition_times_s = list(self._intake.watermark.partition_times_s)
        watermark_s = min(partition_times_s, default=NO_TIME)
        return {
            "watermark": query.buckets.format_time(watermark_s) if watermark_s != NO_TIME else None,
            "held_back_by_partition": partition_times_s.index(watermark_s) if partition_times_s else None,
            "closed_before": query.buckets.format_bucket(query.next_bucket) if query.has_started else None,
            "pages": query.page_count,
            "open_incidents": len(self.incidents.open),
            "late_views": round(self.late_data.stats.late_views),
        }

    def get_scores(self) -> list[dict[str, Any]]:
        """Return the live scorecard as rows. It is cached for each calibration round, since every commit reads it."""
        expires_at_bucket = self.query.get_next_calibration_bucket()
        if self._scores_expire_at_bucket != expires_at_bucket:
            self._scores = to_score_rows(self.query.compute_scorecard(self.settings.model))
            self._scores_expire_at_bucket = expires_at_bucket
        return self._scores

    def export_incidents(self) -> dict[str, Any]:
        """Return the open incidents by key, as JSON values."""
        return dict(msgspec.json.decode(msgspec.json.encode(self.incidents.open)))

    def adopt_incidents(self, published: dict[str, Any]) -> Outputs:
        """After a replay, continue with the incidents that were `published`, as any release exported them.

        The outputs resolve the published incidents that the replay did not find.

        Raises:
            IncompatibleStateError: A published incident does not match today's fields.
        """
        migrated = {key: migrate_incident(incident) for key, incident in published.items()}
        incidents = decode_struct(migrated, dict[str, Incident], "A stored incident")
        return Outputs(alerts=self._alerts.adopt_incidents(incidents))

    def create_snapshot(self) -> Snapshot:
        """Return the whole state. It requires `can_snapshot`, and shares the arrays, so encode it before going on."""
        assert self.can_snapshot
        snapshot = snapshot_model(self.model).with_values(
            settings=asdict(self.settings),
            live=self.live,
            pipeline=self._state,
            watermark=self._intake.watermark,
            gaps=self._intake.gaps,
            late_data=self.late_data.stats,
            schedule=self._scheduler.state,
            incidents=self.incidents.export_state(),
        )
        return self.history.add_to_snapshot(snapshot) if self.history else snapshot

    @classmethod
    def from_snapshot(cls, snapshot: Snapshot) -> Self:
        """Restore the result of `create_snapshot`, under its own settings. The arrays are moved out of `snapshot`.

        Raises:
            IncompatibleStateError: The stored fields do not match today's.
        """
        pipeline = cls(Settings(**snapshot.values["settings"]), snapshot.values["live"])
        restore_model(pipeline.model, snapshot)
        pipeline._state = snapshot.decode_value("pipeline", PipelineState)
        pipeline._intake.watermark = snapshot.decode_value("watermark", Watermark)
        pipeline._intake.gaps = snapshot.decode_value("gaps", GapTracker)
        pipeline.late_data.stats = snapshot.decode_value("late_data", LateDataStats)
        pipeline._scheduler.state = snapshot.decode_value("schedule", ScheduleState)
        pipeline.incidents.restore_state(snapshot.decode_value("incidents", IncidentTableState))
        if "history" in snapshot.values:
            pipeline.history = ChartHistory(pipeline.query)
            pipeline.history.restore_state(snapshot)
        return pipeline

    def _close_buckets(self, stop_bucket: int, outputs: Outputs) -> None:
        """Close buckets up to the next that needs attention, before `stop_bucket`, and add the results to `outputs`.

        This also sets `model.publishes_periodically`, updates the incidents, and queues the forecasts that are due.
        """
        model = self.model
        model.publishes_periodically = self._is_reading_live or self.settings.publish_every_s is not None
        resume_bucket = model.find_resume_bucket()
        if self._alerts.silence:  # Its phase depends on each measured bucket.
            stop_bucket = min(stop_bucket, max(resume_bucket, model.next_bucket + 1))
        if model.publishes_periodically:
            stop_bucket = min(stop_bucket, self._scheduler.find_next_period_start(resume_bucket))
        with self.lock:
            events = self._run_model_slice(stop_bucket)
        for event in events:
            if event.kind != "silence":
                outputs.impulses.append(self._create_impulse_record(event))
            elif event.status == "started":
                alerts = self._alerts.report_silence(Phase.SILENT, event.bucket, event.expected, self._now_s)
                outputs.alerts.extend(alerts)
        outputs.alerts.extend(self._alerts.review_bucket(self._now_s))
        if model.publishes_periodically:
            self._scheduler.enqueue_periodic_rows()
        self._finish_scheduling(outputs)
        self._check_open_bucket(outputs, has_new_counts=not model.is_busy)

    def _run_model_slice(self, stop_bucket: int) -> list[ImpulseEvent]:
        """Close some buckets before `stop_bucket`, record the last in any chart history, and return their events."""
        model = self.model
        if self.history is None:
            return self.query.describe_events(model.run_slice(stop_bucket))
        silent_site = self.history.forecast_silent_bucket(model.target_bucket)
        events = model.run_slice(min(stop_bucket, self.history.get_slice_limit(model.target_bucket)))
        self.history.record_bucket(model.target_bucket - model.next_bucket, silent_site if model.is_silent else None)
        return self.query.describe_events(events)

    def _finish_scheduling(self, outputs: Outputs) -> None:
        """Queue all forecasts if the input is complete, and check the capacity limit before any are published.

        Capacity alerts are added to `outputs`. The limit is checked at most once per bucket.
        """
        next_bucket = self.model.next_bucket
        if next_bucket == self.model.target_bucket:
            self._scheduler.enqueue_all_if_complete(self._is_reading_live)
        if self.pending_forecast_count and self._state.capacity_checked_bucket != next_bucket:
            self._state.capacity_checked_bucket = next_bucket
            outputs.alerts.extend(self._alerts.review_capacity(self.settings, self._now_s))

    def _check_for_stall(self, outputs: Outputs) -> None:
        """Fire `silence`, adding its alert to `outputs`, if the wall clock shows that views have stopped."""
        silence = self._alerts.silence
        if not self.model.has_started or (silence and silence.phase == Phase.STALLED):
            return
        if stall := detect_stall(self.query, self._intake.watermark, self.settings.lateness_s):
            now_s = self._state.now_ms // 1000
            outputs.alerts.extend(
                self._alerts.report_silence(Phase.STALLED, stall.first_bucket, stall.expected_views, now_s)
            )

    def _check_open_bucket(self, outputs: Outputs, has_new_counts: bool) -> None:
        """Fire early for surges in the first open bucket, while the wall clock is in it or in the next.

        Alerts are added to `outputs`. The check is rate-limited, and runs only on live input while the model is idle.
        `has_new_counts` is recorded until a check runs.
        """
        state = self._state
        model = self.model
        state.has_unchecked_counts |= has_new_counts
        interval_ms = EARLY_CHECK_INTERVAL_MS * (1 + self.query.row_count // PAGES_PER_EARLY_CHECK_INTERVAL)
        is_due = state.has_unchecked_counts and state.now_ms - state.early_check_ms >= interval_ms
        if not (is_due and self._is_reading_live and model.has_started) or model.is_busy:
            return
        now_s = state.now_ms // 1000
        if model.buckets.get_bucket(now_s) - model.next_bucket in (0, 1):
            state.early_check_ms = state.now_ms
            state.has_unchecked_counts = False
            outputs.alerts.extend(self._alerts.review_open_bucket(now_s))

    def _create_impulse_record(self, event: ImpulseEvent) -> Impulse:
        """Return the output record of an impulse that has started or ended."""
        time = self.query.buckets.format_bucket(event.bucket)
        return Impulse(
            id=compute_id("impulse", event.page, time, event.kind, event.status),
            page=event.page,
            time=time,
            kind=event.kind,
            status=event.status,
            views=to_json_count(event.views),
            expected=to_json_count(event.expected),
            score=round(event.score, 2),
        )
