"""The alert step: it turns alarms, silence and the capacity limit into incidents.

An alarm is one detector's open surge or drop. A silence is a period in which no page has a measured view, and chance
cannot explain that. A warm start learns past traffic before the live input.
"""

import math
from collections.abc import Callable

import numpy as np
import polars as pl
from msgspec.structs import replace

from pagecast.models.state import SITE_ROW
from pagecast.models.update.outputs import DROP, SURGE
from pagecast.stream.alerting.grouping import AlarmGrouper
from pagecast.stream.alerting.incidents import (
    SITE_SCOPE,
    Incident,
    IncidentKind,
    IncidentTable,
    Phase,
    Scope,
    ScopeLevel,
)
from pagecast.stream.alerting.messages import SummaryFormatter
from pagecast.stream.core.outputs import Alert
from pagecast.stream.core.settings import HOUR_S, MINUTE_S, Settings
from pagecast.stream.modeling.detectors import Detectors
from pagecast.stream.modeling.query import ModelQuery

GROUPING_WINDOW_S = 15 * MINUTE_S  # For this long, and at least two buckets, a group absorbs the alarms that follow.
MAX_RECOVERY_S = 10 * MINUTE_S  # After views for this long, and at least two buckets, a silence is over.
CAPACITY_CLEAR_SHARE = 0.9  # A capacity incident resolves when the forecast is below this share of the limit.
OUTAGE_SHARE = 0.3  # A drop to less than this share of the expected views is an outage.
_SIGNS = {IncidentKind.DROP: DROP, IncidentKind.SURGE: SURGE}


class AlertStep:
    """Opens, updates and resolves the incidents in `incidents`. Each method returns the resulting alerts.

    A `now_s` parameter is the wall time in Unix seconds, or None during a warm start, when no incident is live.

    Args:
        query: The models' forecasts and last closed bucket.
        get_detectors: Returns the current alarms.
    """

    def __init__(self, query: ModelQuery, get_detectors: Callable[[], Detectors]) -> None:
        self._query = query
        self._get_detectors = get_detectors
        self._formatter = SummaryFormatter(query.buckets)
        self.incidents = IncidentTable(query.buckets)

    @property
    def silence(self) -> Incident | None:
        """The open `silence` incident."""
        return self.incidents.find_incident(IncidentKind.SILENCE)

    def review_bucket(self, now_s: int | None) -> list[Alert]:
        """Update the incidents from the last closed bucket.

        Call it after each bucket in which an alarm changed, and while a silence is open after each measured bucket.
        """
        bucket = self._query.next_bucket - 1
        alerts = self._resolve_removed_pages(bucket)
        silence_alerts = self._advance_silence(bucket)
        if not silence_alerts and not self._query.has_alarm_change:
            return alerts
        alerts += silence_alerts
        for kind in _SIGNS:
            grouper = self._create_grouper(kind)
            incidents = self.incidents.list_incidents(kind)
            names = pl.Series([incident.scope.name for incident in incidents], dtype=pl.String)
            for incident, row in zip(incidents, self._query.find_rows(names).tolist(), strict=True):
                alerts += self._review_incident(incident, row, grouper, bucket, now_s)
            if not self._query.is_silent:
                alerts += self._fire_new_incidents(kind, grouper, bucket, now_s)
        self.incidents.prune_retired_ids(bucket)
        return alerts

    def review_open_bucket(self, now_s: int) -> list[Alert]:
        """Open the surge alarms that the counts of the open bucket already show, and fire their incidents."""
        detectors = self._get_detectors()
        partial_counts = detectors.detect_early_surges()
        if not partial_counts:
            return []
        views, expected = partial_counts
        grouper = AlarmGrouper(detectors, SURGE, np.maximum(views, expected), expected, scores=None)
        return self._fire_new_incidents(IncidentKind.SURGE, grouper, self._query.next_bucket, now_s)

    def report_silence(self, phase: Phase, first_bucket: int, expected: float, now_s: int | None) -> list[Alert]:
        """Fire `silence`, unless an open incident already stands for the outage.

        In that case the open incident absorbs the site's alarm instead: a drop is marked as an outage, and a silence
        moves to STALLED if that is `phase`.

        Args:
            phase: STALLED if the wall clock shows the silence, and SILENT if a closed bucket does.
            first_bucket: The first bucket without views.
            expected: The views that were expected in the silence so far.
            now_s: See the class.
        """
        grouper = self._create_grouper(IncidentKind.DROP)
        outages = [
            incident
            for incident in self.incidents.list_incidents(IncidentKind.DROP)
            if self._represents_outage(incident, self._query.next_bucket - 1)
            and grouper.was_expected_to_cover_site(incident.scope)
        ]
        for incident in outages:
            self.incidents.update_incident(replace(incident, depth=_compute_depth(0, 1 / OUTAGE_SHARE**2)))
        silence = self.silence
        if silence and phase == Phase.STALLED != silence.phase:
            self.incidents.update_incident(silence.enter_phase(phase, first_bucket))
        if silence or outages:
            grouper.absorb_site_alarm()
            return []
        fired_bucket = first_bucket
        if phase == Phase.STALLED and now_s is not None:
            fired_bucket = max(first_bucket, self._query.buckets.get_bucket(now_s))
        incident = self._create_incident(IncidentKind.SILENCE, SITE_SCOPE, fired_bucket, now_s, first_bucket)
        summary = self._formatter.format_silence(first_bucket, expected)
        incident = replace(incident, phase=phase, summary=summary, depth=_compute_depth(0, expected))
        return [self.incidents.fire_incident(incident, math.nan, expected)]

    def review_capacity(self, settings: Settings, now_s: int | None) -> list[Alert]:
        """Fire `capacity` if the site's median forecast exceeds `settings.capacity_views`.

        An open incident resolves once the forecast is below `CAPACITY_CLEAR_SHARE` of the limit, or there is no limit.
        """
        incident = self.incidents.find_incident(IncidentKind.CAPACITY)
        limit = settings.capacity_views
        bucket = self._query.next_bucket
        if not limit:
            return [self._resolve_incident(incident, bucket, "ended")] if incident else []
        medians = self._query.forecast_site(settings.effective_horizon)
        peak_views = float(medians.max())
        if incident:
            is_clear = peak_views < CAPACITY_CLEAR_SHARE * limit
            return [self._resolve_incident(incident, bucket, "ended", limit, peak_views)] if is_clear else []
        if peak_views <= limit:
            return []
        crossing_bucket = bucket + int((medians > limit).argmax())
        summary = self._formatter.format_capacity(limit, crossing_bucket, bucket + int(medians.argmax()), peak_views)
        incident = self._create_incident(IncidentKind.CAPACITY, SITE_SCOPE, bucket, now_s, bucket)
        return [self.incidents.fire_incident(replace(incident, summary=summary), limit, peak_views)]

    def adopt_incidents(self, published: dict[str, Incident]) -> list[Alert]:
        """After a replay, replace the open incidents with those that were published, by key.

        Newer models may not find a published incident in the replay. Nothing would end it, so it is resolved here.
        One that the replay did find takes the replay's phase.
        """
        replayed = self.incidents.open
        self.incidents.open = dict(published)
        for key in published.keys() & replayed.keys():  # The phase follows from the log, which the replay has read.
            current = replayed[key]
            self.incidents.open[key] = replace(published[key], phase=current.phase, phase_bucket=current.phase_bucket)
        return [
            self._resolve_incident(published[key], self._query.next_bucket, "ended")
            for key in sorted(published.keys() - replayed.keys())
        ]

    def _resolve_removed_pages(self, bucket: int) -> list[Alert]:
        """Resolve, in `bucket`, the incidents of pages that no longer have a model. No alarm could end them."""
        if not self._query.has_removed_pages:
            return []
        return [
            self._resolve_incident(incident, bucket, "ended")
            for incident in self.incidents.list_incidents(*_SIGNS)
            if incident.scope.level == ScopeLevel.PAGE and self._query.find_row(incident.scope.name) is None
        ]

    def _advance_silence(self, bucket: int) -> list[Alert]:
        """Move an open silence to the phase that the closed `bucket` shows, and resolve it if it is over.

        Resolving also releases the drop alarms that were assigned to the silence.
        """
        silence = self.silence
        if silence is None or bucket < silence.phase_bucket:
            return []
        has_views = self._query.get_last_active_bucket(SITE_ROW) == bucket
        phase = Phase.RECOVERING if has_views or silence.phase != Phase.STALLED else Phase.STALLED
        phase = Phase.SILENT if self._query.is_silent else phase
        if phase != silence.phase:
            silence = silence.enter_phase(phase, bucket)
            self.incidents.update_incident(silence)
        if phase != Phase.RECOVERING:
            return []
        grouper = self._create_grouper(IncidentKind.DROP)
        if not grouper.close_group_if_over(SITE_SCOPE, 0):
            # The first bucket with views may be a partial one, so two are needed.
            if not has_views or bucket + 1 - silence.phase_bucket < self._count_buckets(MAX_RECOVERY_S):
                return []
            grouper.dissolve_site_group()
        views, expected, _ = grouper.get_totals(SITE_SCOPE)
        return [self._resolve_incident(silence, bucket, "ended", views, expected)]

    def _review_incident(
        self, incident: Incident, row: int, grouper: AlarmGrouper, bucket: int, now_s: int | None
    ) -> list[Alert]:
        """Resolve a surge or drop that has ended, and replace a mild drop that has become an outage.

        `row` is the page's row, and is ignored for a group. Within the grouping window, the incident's `depth` is
        updated instead of the incident being replaced.
        """
        if incident.scope.level == ScopeLevel.PAGE:
            ending = grouper.get_page_ending(row)
            views, expected, _ = grouper.get_page_totals(row)
        else:
            ending = grouper.close_group_if_over(incident.scope, incident.peak_member_count)
            views, expected, _ = grouper.get_totals(incident.scope)
        if ending:
            return [self._resolve_incident(incident, bucket, ending, views, expected)]
        if self._is_recent(incident, bucket):  # Its first minutes are part of its firing alert.
            depth = max(incident.depth, _compute_depth(views, expected))
            self.incidents.update_incident(replace(incident, depth=depth))
        elif views < OUTAGE_SHARE / 2 * expected - 3 and not self._represents_outage(incident, bucket):
            return [
                self._resolve_incident(incident, bucket, "worsened"),
                self._fire_deviation(incident.kind, incident.scope, grouper, bucket, now_s),
            ]
        return []

    def _fire_new_incidents(
        self, kind: IncidentKind, grouper: AlarmGrouper, bucket: int, now_s: int | None
    ) -> list[Alert]:
        """Assign new alarms to the open groups that cover them, and fire incidents for the rest.

        This also updates the `peak_member_count` of each open group incident of `kind`.
        """
        kinds = (kind, IncidentKind.SILENCE) if kind == IncidentKind.DROP else (kind,)  # Silence is a site-wide drop.
        incidents = self.incidents.list_incidents(*kinds)
        for incident in sorted(incidents, key=lambda incident: -len(incident.scope.name)):
            if incident.scope.level != ScopeLevel.PAGE:
                absorbs_all = self._is_recent(incident, bucket) or incident.kind == IncidentKind.SILENCE
                grouper.absorb_alarms(incident.scope, absorbs_all, incident.depth)
        recent_count = sum(self._is_recent(incident, bucket) for incident in incidents)
        scopes = grouper.choose_new_scopes({incident.scope for incident in incidents}, recent_count)
        alerts = [self._fire_deviation(kind, scope, grouper, bucket, now_s) for scope in scopes]
        for incident in self.incidents.list_incidents(kind):
            if incident.scope.level != ScopeLevel.PAGE:
                member_count = max(incident.peak_member_count, grouper.count_members(incident.scope))
                self.incidents.update_incident(replace(incident, peak_member_count=member_count))
        return alerts

    def _fire_deviation(
        self, kind: IncidentKind, scope: Scope, grouper: AlarmGrouper, bucket: int, now_s: int | None
    ) -> Alert:
        """Fire a surge or a drop, with the figures that `grouper` has for `scope`."""
        views, expected, top_pages = grouper.get_totals(scope)
        incident = replace(
            self._create_incident(kind, scope, bucket, now_s, bucket),
            summary=self._formatter.format_deviation(kind, scope, bucket, views, expected, top_pages),
            top_pages=tuple(top_pages),
            depth=_compute_depth(views, expected),
        )
        return self.incidents.fire_incident(incident, views, expected)

    def _create_incident(
        self, kind: IncidentKind, scope: Scope, fired_bucket: int, now_s: int | None, first_bucket: int
    ) -> Incident:
        """Return an ACTIVE incident with a new id and no summary."""
        buckets = self._query.buckets
        return Incident(
            id=self.incidents.create_id(kind, scope, first_bucket),
            kind=kind,
            scope=scope,
            phase=Phase.ACTIVE,
            first_bucket=first_bucket,
            fired_bucket=fired_bucket,
            phase_bucket=first_bucket,
            live=now_s is not None
            and now_s - buckets.get_start_time(fired_bucket + 1) <= max(HOUR_S, 2 * buckets.step_s),
            summary="",
        )

    def _resolve_incident(
        self, incident: Incident, bucket: int, ending: str, views: float = math.nan, expected: float = math.nan
    ) -> Alert:
        """Resolve `incident`. `ending` is "ended", "shifted" or "worsened"."""
        summary = self._formatter.format_resolution(
            incident.kind, incident.scope, incident.first_bucket, ending, views, expected
        )
        return self.incidents.resolve_incident(incident, bucket, views, expected, summary)

    def _create_grouper(self, kind: IncidentKind) -> AlarmGrouper:
        """Return the surge or drop alarms of the last closed bucket."""
        last = self._query.get_last_bucket(np.arange(self._query.row_count))
        return AlarmGrouper(self._get_detectors(), _SIGNS[kind], last.views, last.expected, last.score)

    def _count_buckets(self, duration_s: int) -> int:
        """Return the buckets in `duration_s`, and at least two."""
        return max(2, duration_s // self._query.buckets.step_s)

    def _is_recent(self, incident: Incident, bucket: int) -> bool:
        """Return whether `bucket` is within the grouping window of `incident`."""
        return bucket - incident.first_bucket <= self._count_buckets(GROUPING_WINDOW_S)

    def _represents_outage(self, incident: Incident, bucket: int) -> bool:
        """Return whether `incident` would already report an outage in `bucket`.

        It is False only for a mild drop that is past its grouping window: if traffic stops, that drop must fire again.
        """
        return (
            incident.kind != IncidentKind.DROP
            or self._is_recent(incident, bucket)
            or incident.depth > -math.log(OUTAGE_SHARE)
        )


def _compute_depth(views: float, expected: float) -> float:
    """Return the absolute log ratio of 1 + `views` to 1 + `expected`. NaN counts as 0."""
    return abs(math.log((1 + np.nan_to_num(views)) / (1 + np.nan_to_num(expected))))
