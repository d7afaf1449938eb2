"""Incidents as a state machine, and the table that makes each one fire once and resolve once.

    surge, drop, capacity:  ACTIVE ──► RESOLVED

    silence:                STALLED ◄──► SILENT
                               ▲           ▲
                               ▼           ▼
                                RECOVERING ──► RESOLVED

A silence is a period in which no page has a measured view, and chance cannot explain that. It is also resolved from
STALLED or SILENT if a replay under newer models does not find it.
"""

from collections import deque
from collections.abc import Iterator, Mapping
from enum import StrEnum
from itertools import count
from typing import Any, NamedTuple, Self

import msgspec

from pagecast.stream.core.buckets import Buckets
from pagecast.stream.core.outputs import SITE_NAME, Alert, GroupAlert, compute_id, to_json_count
from pagecast.stream.state.schema import StoredStruct

MAX_RESOLVED_INCIDENTS = 500


class IncidentKind(StrEnum):
    SURGE = "surge"
    DROP = "drop"
    SILENCE = "silence"
    CAPACITY = "capacity"


class Phase(StrEnum):
    ACTIVE = "active"
    STALLED = "stalled"  # By the wall clock no views are arriving, so no bucket closes.
    SILENT = "silent"  # Buckets are closing without a measured value.
    RECOVERING = "recovering"  # Buckets are measured again, and traffic is not yet normal.
    RESOLVED = "resolved"


_TRANSITIONS: Mapping[Phase, set[Phase]] = {
    Phase.ACTIVE: {Phase.RESOLVED},
    Phase.STALLED: {Phase.SILENT, Phase.RECOVERING, Phase.RESOLVED},
    Phase.SILENT: {Phase.STALLED, Phase.RECOVERING, Phase.RESOLVED},
    Phase.RECOVERING: {Phase.STALLED, Phase.SILENT, Phase.RESOLVED},
    Phase.RESOLVED: set(),
}


class ScopeLevel(StrEnum):
    PAGE = "page"
    SECTION = "section"
    SITE = "site"


class Scope(NamedTuple):
    """The pages that an incident covers."""

    level: ScopeLevel
    name: str  # the page, the prefix of a section's pages, or "" for the site

    @property
    def label(self) -> str:
        """The `page` field of an alert: the page, `/prefix/*` or `(site)`."""
        return f"{self.name}*" if self.level == ScopeLevel.SECTION else self.name or SITE_NAME


SITE_SCOPE = Scope(ScopeLevel.SITE, "")


class IllegalTransitionError(RuntimeError):
    """A programming error: the change would fire or resolve an incident twice."""


class Incident(msgspec.Struct, forbid_unknown_fields=True, frozen=True, kw_only=True):
    """One incident. A change gives a new object, so other threads and commits can compare and hold it.

    Attributes:
        first_bucket: The first bucket that is affected; the `since` of its alerts.
        fired_bucket: The bucket in which it was detected. Only a STALLED silence is detected after `first_bucket`.
        phase_bucket: The first bucket of the current phase.
        live: Whether it was recent by the wall clock when it fired. Hooks are sent only these.
        summary: The text of the firing alert.
        top_pages: For a section or the site, the pages that deviated most.
        depth: The largest |log((1 + views) / (1 + expected))| that the firing alert stands for.
        peak_member_count: For a section or the site, the most page alarms that were assigned to it at one time.
    """

    id: str
    kind: IncidentKind
    scope: Scope
    phase: Phase
    first_bucket: int
    fired_bucket: int
    phase_bucket: int
    live: bool
    summary: str
    top_pages: tuple[str, ...] = ()
    depth: float = 0.0
    peak_member_count: int = 0

    @property
    def key(self) -> str:
        """At most one incident is open under each key."""
        return get_incident_key(self.kind, self.scope)

    def enter_phase(self, phase: Phase, bucket: int) -> Self:
        """Return this incident in `phase` from `bucket` on.

        Raises:
            IllegalTransitionError: The state machine has no such transition.
        """
        if phase not in _TRANSITIONS[self.phase]:
            raise IllegalTransitionError(f"Incident {self.id} cannot go from phase={self.phase} to phase={phase}.")
        return msgspec.structs.replace(self, phase=phase, phase_bucket=bucket)


def get_incident_key(kind: IncidentKind, scope: Scope) -> str:
    """Return the key under which an incident of `kind` and `scope` is held while it is open."""
    return f"{kind} {scope.level} {scope.name}"


class IncidentTableState(StoredStruct):
    """The attributes of the same names of an `IncidentTable`."""

    open: dict[str, Incident]
    resolved: list[dict[str, Any]]
    retired_ids: dict[str, int] = msgspec.field(default_factory=dict)


class IncidentTable:
    """The open incidents. `fire_incident` and `resolve_incident` are the only source of alerts.

    Attributes:
        open: The open incidents by `Incident.key`.
        resolved: The last resolved incidents as `describe_incident` gives them, for the web page.
        retired_ids: The first bucket of each resolved incident whose id a new incident could still be given.
    """

    def __init__(self, buckets: Buckets) -> None:
        self._buckets = buckets
        self.open: dict[str, Incident] = {}
        self.resolved = deque[dict[str, Any]](maxlen=MAX_RESOLVED_INCIDENTS)
        self.retired_ids: dict[str, int] = {}

    def export_state(self) -> IncidentTableState:
        """Return the table's contents, for a snapshot."""
        return IncidentTableState(self.open, list(self.resolved), self.retired_ids)

    def restore_state(self, state: IncidentTableState) -> None:
        """Fill an empty table with the result of `export_state`."""
        self.open = state.open
        self.resolved.extend(state.resolved)
        self.retired_ids = state.retired_ids

    def find_incident(self, kind: IncidentKind, scope: Scope = SITE_SCOPE) -> Incident | None:
        """Return the open incident of `kind` and `scope`, if any."""
        return self.open.get(get_incident_key(kind, scope))

    def list_incidents(self, *kinds: IncidentKind) -> list[Incident]:
        """Return the open incidents of `kinds` in key order, which is the same after a restore."""
        return [self.open[key] for key in sorted(self.open) if self.open[key].kind in kinds]

    def create_id(self, kind: IncidentKind, scope: Scope, first_bucket: int) -> str:
        """Return an id that no open or retired incident has. It depends only on the arguments, unless they repeat."""
        used_ids = self.retired_ids.keys() | {incident.id for incident in self.open.values()}
        return next(id_ for id_ in self._generate_ids(kind, scope, first_bucket) if id_ not in used_ids)

    def fire_incident(self, incident: Incident, views: float, expected: float) -> Alert:
        """Open `incident`, and return its firing alert.

        Raises:
            IllegalTransitionError: An incident of the same kind and scope is open.
        """
        if incident.key in self.open:
            raise IllegalTransitionError(f"Incident {self.open[incident.key].id} is open under key={incident.key!r}.")
        self.open[incident.key] = incident
        return self._create_alert(incident, "firing", incident.fired_bucket, views, expected, incident.summary)

    def update_incident(self, incident: Incident) -> None:
        """Replace an open incident with a changed copy of it.

        Raises:
            IllegalTransitionError: It is not open.
        """
        current = self.open.get(incident.key)
        if current is None or current.id != incident.id:
            raise IllegalTransitionError(f"Incident {incident.id} is not open.")
        self.open[incident.key] = incident

    def resolve_incident(self, incident: Incident, bucket: int, views: float, expected: float, summary: str) -> Alert:
        """Close `incident` in `bucket`, or in its `fired_bucket` if that is later, and return its resolved alert.

        The incident moves from `open` to `resolved`, and its id is added to `retired_ids`.

        Raises:
            IllegalTransitionError: It is not open.
        """
        resolved = incident.enter_phase(Phase.RESOLVED, max(bucket, incident.fired_bucket))
        self.update_incident(resolved)
        del self.open[resolved.key]
        self.retired_ids[resolved.id] = resolved.first_bucket
        self.resolved.append(self.describe_incident(resolved))
        return self._create_alert(resolved, "resolved", resolved.phase_bucket, views, expected, summary)

    def prune_retired_ids(self, oldest_bucket: int) -> None:
        """Drop the `retired_ids` of incidents that started before `oldest_bucket`, as no new incident will."""
        self.retired_ids = {id_: bucket for id_, bucket in self.retired_ids.items() if bucket >= oldest_bucket}

    def describe_incident(self, incident: Incident) -> dict[str, Any]:
        """Return the incident as the HTTP API lists it."""
        is_resolved = incident.phase == Phase.RESOLVED
        return {
            "incident": incident.id,
            "kind": incident.kind.value,
            "page": incident.scope.label,
            "since": self._buckets.format_bucket(incident.first_bucket),
            "summary": incident.summary,
            "group": incident.scope.level != ScopeLevel.PAGE,
            "status": "resolved" if is_resolved else "firing",
            "until": self._buckets.format_bucket(incident.phase_bucket) if is_resolved else None,
        }

    def _generate_ids(self, kind: IncidentKind, scope: Scope, first_bucket: int) -> Iterator[str]:
        """Yield the id of a first incident with these properties, then those of repetitions."""
        parts = "incident", scope.label, kind, self._buckets.format_bucket(first_bucket)
        yield compute_id(*parts)
        for repetition in count(1):
            yield compute_id(*parts, repetition)

    def _create_alert(
        self, incident: Incident, status: str, bucket: int, views: float, expected: float, summary: str
    ) -> Alert:
        """Return the output record that gives `incident` the `status` "firing" or "resolved" in `bucket`."""
        alert = Alert(
            id=compute_id("alert", incident.id, status),
            incident=incident.id,
            status=status,
            kind=incident.kind.value,
            page=incident.scope.label,
            time=self._buckets.format_bucket(bucket),
            views=to_json_count(float(views)),
            expected=to_json_count(float(expected)),
            summary=summary,
            live=incident.live,
            since=self._buckets.format_bucket(incident.first_bucket),
        )
        if incident.scope.level == ScopeLevel.PAGE:
            return alert
        return GroupAlert(**vars(alert), pages=list(incident.top_pages))
