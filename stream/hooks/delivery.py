"""Delivery to one hook: at least once, and in order. An engine supplies the alerts from its log, on its own thread."""

import logging
import math
import random
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import msgspec
import tenacity

from pagecast.stream.hooks.errors import FailureKind, PermanentError, RetryableError
from pagecast.stream.hooks.routes import Hook, parse_alert_time
from pagecast.stream.hooks.services import Alert, Alertmanager
from pagecast.stream.state.schema import StoredStruct, decode_struct

INITIAL_BACKOFF_S = 1.0
MAX_BACKOFF_S = 60
MAX_RETRY_AFTER_S = 3600
# Time spent on each kind of failure, in seconds, after which an alert is dropped.
RETRY_LIMITS_S = {
    FailureKind.UNAVAILABLE: math.inf,
    FailureKind.INDETERMINATE: 7200,  # An outage behind a proxy also gives 502, 504 or a read timeout.
    FailureKind.MISROUTED: 600,
    FailureKind.INVALID_PAYLOAD: 15,
}

log = logging.getLogger(__name__)


class RetryBudget(StoredStruct):
    """The time that a hook has spent on each kind of failure since it last succeeded or had no backlog.

    It is saved with the hook's state, so that short runs, such as those of cron, also reach the limit. Queued alerts
    share it, so that a backlog of N alerts does not take N times the limit.

    Attributes:
        elapsed_s: Seconds spent, by kind of failure.
        last_kind: Kind of the latest failure, or None if there has been none.
        last_failure_s: Unix time of that failure.
    """

    elapsed_s: dict[FailureKind, float] = msgspec.field(default_factory=dict)
    last_kind: FailureKind | None = None
    last_failure_s: float = 0.0

    def record_failure(self, kind: FailureKind, now_s: float) -> None:
        """Record a failure at Unix time `now_s`, and add the time since the previous failure to `last_kind`'s total."""
        if self.last_kind:
            interval_s = max(now_s - self.last_failure_s, 0)
            self.elapsed_s[self.last_kind] = self.elapsed_s.get(self.last_kind, 0) + interval_s
        self.last_kind = kind
        self.last_failure_s = now_s

    def is_exhausted(self, kind: FailureKind, alert_age_s: float) -> bool:
        """Return whether to drop an alert after a failure of `kind`.

        Args:
            kind: Kind of the latest failure.
            alert_age_s: Seconds since the alert's `time`. An alert that is younger than the limit is always retried.
        """
        limit_s = RETRY_LIMITS_S[kind]
        return self.elapsed_s.get(kind, 0) >= limit_s and not 0 <= alert_age_s < limit_s


class DeliveryStats(msgspec.Struct):
    """A dispatcher's counters. Unknown keys are ignored, since an engine stores its position in the same object.

    Attributes:
        dropped_count: Alerts that were dropped, after a permanent error or at the retry limit.
        failure_count: Failed attempts.
        is_failing: Whether an alert is being retried.
    """

    dropped_count: int = msgspec.field(default=0, name="refused")
    failure_count: int = msgspec.field(default=0, name="failures")
    is_failing: bool = msgspec.field(default=False, name="failing")


class DispatcherState(DeliveryStats):
    """A dispatcher's stored fields.

    Attributes:
        fired_incidents: IDs of the incidents that were sent as firing, so that each is resolved despite a later mute.
        retry_budget: Time spent on the current run of failures.
    """

    fired_incidents: set[str] = msgspec.field(default_factory=set, name="fired")
    retry_budget: RetryBudget = msgspec.field(default_factory=RetryBudget)


class _ScheduledAlert(NamedTuple):
    """A firing alert to send later, because it is muted or because the service needs it repeated."""

    due_s: float  # Unix time
    alert: Alert


class _StopRequested(Exception):
    """The stop event was set during a wait between attempts."""


def summarize_delivery_stats(records: Iterable[tuple[str, Mapping[str, Any]]]) -> dict[str, Any]:
    """Return the status fields `hook_failures`, `failing_hooks` and `refused_alerts`.

    Args:
        records: For each dispatcher, its hook's name and its `stats` or exported state. A name may be repeated.

    Raises:
        IncompatibleStateError: A counter has the wrong type.
    """
    failure_counts = Counter[str]()
    failing_hooks = set[str]()
    dropped_count = 0
    for name, record in records:
        stats = decode_struct(record, DeliveryStats, f"The stored state of hook {name}")
        failure_counts[name] += stats.failure_count
        dropped_count += stats.dropped_count
        if stats.is_failing:
            failing_hooks.add(name)
    return {
        "hook_failures": dict(failure_counts),
        "failing_hooks": sorted(failing_hooks),
        "refused_alerts": dropped_count,
    }


class HookDispatcher:
    """Applies one hook's filter and mutes to a sequence of alerts, and sends the rest with retries.

    Attributes:
        hook: Destination, filter and mutes.
    """

    def __init__(
        self,
        hook: Hook,
        step_s: int,
        stop: threading.Event,
        saved_state: Mapping[str, Any] | None = None,
        on_failure: Callable[[], None] = lambda: None,
        clock: Callable[[], float] = time.time,
    ) -> None:
        """Restore the delivery state of one hook.

        It clears `is_failing`. For Alertmanager, it sets `hook.service.extra_ttl_s` to two buckets.

        Args:
            hook: Destination, filter and mutes.
            step_s: Bucket length, in seconds.
            stop: Interrupts the waits between attempts.
            saved_state: An earlier result of `export_state`.
            on_failure: Called after each failed attempt, to save state: `deliver_alert` may block for hours.
            clock: Returns Unix time, in seconds.

        Raises:
            IncompatibleStateError: A field of `saved_state` has the wrong type.
        """
        self.hook = hook
        self._step_s = step_s
        self._stop = stop
        self._on_failure = on_failure
        self._clock = clock
        self._state = decode_struct(saved_state or {}, DispatcherState, f"The stored state of hook {hook.name}")
        self._state.is_failing = False
        self._scheduled: dict[str, _ScheduledAlert] = {}  # by incident ID
        self._last_sent_s = -math.inf  # on the monotonic clock
        if isinstance(hook.service, Alertmanager):
            hook.service.extra_ttl_s = 2 * step_s

    def export_state(self) -> dict[str, Any]:
        """Return a copy of the `DispatcherState`, as JSON values under the stored keys."""
        return dict(msgspec.to_builtins(self._state, order="deterministic"))

    @property
    def stats(self) -> dict[str, Any]:
        """The `DeliveryStats`, under the stored keys. Any thread may read it."""
        state = self._state
        return dict(msgspec.to_builtins(DeliveryStats(state.dropped_count, state.failure_count, state.is_failing)))

    def replay_alert(self, alert: Alert) -> None:
        """Update the schedule of muted and repeated incidents from `alert`, without sending anything.

        After a restart, call it with each alert that was processed before.
        """
        incident = alert["incident"]
        self._scheduled.pop(incident, None)
        if alert["status"] != "firing" or not self.hook.accepts_alert(alert):
            return
        mute_end_s = self.hook.find_mute_end(alert, self._step_s)
        if mute_end_s and incident not in self._state.fired_incidents:
            self._scheduled[incident] = _ScheduledAlert(mute_end_s + self._step_s, alert)
        elif self.hook.service.repeat_interval_s:
            self._scheduled[incident] = _ScheduledAlert(0, alert)

    def deliver_alert(self, alert: Alert) -> bool:
        """Send `alert` unless it is filtered or muted, and block until it is delivered or dropped.

        If `alert` resolves a muted incident more than one bucket after the mute ended, the withheld firing alert is
        sent first. An incident that was sent as firing bypasses the filter and the mutes. The schedule, the fired
        incidents and `stats` are updated.

        Returns:
            False if `stop` was set first, so that the alert must be passed again.
        """
        withheld = self._scheduled.get(alert["incident"])
        self.replay_alert(alert)
        if alert["incident"] in self._state.fired_incidents:
            return self._send_with_retries(alert)
        if not self.hook.accepts_alert(alert):
            return True
        if not self.hook.find_mute_end(alert, self._step_s):
            return self._send_with_retries(alert)
        if withheld and alert["status"] == "resolved" and parse_alert_time(alert, "time") > withheld.due_s:
            return self._send_with_retries(withheld.alert) and self._send_with_retries(alert)
        return True

    def send_due_alerts(self) -> None:
        """Send the firing alerts whose mute has ended or whose repeat is due, then reset the retry budget.

        Call it periodically, but only when the log of alerts has been read to its end. It blocks during retries, and
        returns without the reset if `stop` is set meanwhile.
        """
        for due_s, alert in list(self._scheduled.values()):
            if due_s <= self._clock() and not self._send_with_retries(alert):
                return
        self._state.retry_budget = RetryBudget()

    def _send_with_retries(self, alert: Alert) -> bool:
        """Block until `alert` is delivered or dropped. Return False if `stop` was set first.

        It updates the counters, the retry budget and `fired_incidents`, which includes a dropped firing alert, and
        schedules any repeat.
        """
        service = self.hook.service
        state = self._state
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(RetryableError),
            wait=_compute_retry_delay,
            stop=lambda attempt: self._has_reached_retry_limit(attempt, alert),
            sleep=self._sleep_unless_stopped,
            before_sleep=lambda attempt: log.warning(
                "Hook %s failed (%s). Alert %s will be retried.", self.hook.name, _get_error(attempt), alert["id"]
            ),
            reraise=True,
        )
        is_repeatable = alert["status"] == "firing"
        try:
            self._sleep_unless_stopped(max(self._last_sent_s + service.min_interval_s - time.monotonic(), 0))
            retrying(self._attempt_delivery, alert)
        except _StopRequested:
            return False
        except (RetryableError, PermanentError) as error:
            state.dropped_count += 1
            is_repeatable &= isinstance(error, RetryableError)
            log.error("Hook %s refused alert %s, which is dropped (%s).", self.hook.name, alert["id"], error)
        else:
            state.retry_budget = RetryBudget()
        state.is_failing = False
        if is_repeatable and service.repeat_interval_s:
            self._scheduled[alert["incident"]] = _ScheduledAlert(self._clock() + service.repeat_interval_s, alert)
        if alert["status"] == "firing":
            state.fired_incidents.add(alert["incident"])
        else:
            state.fired_incidents.discard(alert["incident"])
        self._last_sent_s = time.monotonic()
        return True

    def _attempt_delivery(self, alert: Alert) -> None:
        """Unschedule the incident of `alert`, and send `alert` once.

        A `RetryableError` or `PermanentError` is recorded in the state, and raised again after a call of `on_failure`.
        """
        self._scheduled.pop(alert["incident"], None)
        try:
            self.hook.service.send_alert(self.hook.add_chart_url(alert))
        except (RetryableError, PermanentError) as error:
            self._state.failure_count += 1
            self._state.is_failing = True
            if isinstance(error, RetryableError):
                self._state.retry_budget.record_failure(error.kind, self._clock())
            self._on_failure()
            raise

    def _has_reached_retry_limit(self, attempt: tenacity.RetryCallState, alert: Alert) -> bool:
        """Return whether the failed `attempt` was the last that the service or the retry budget allows `alert`."""
        if attempt.attempt_number == self.hook.service.max_attempts:
            return True
        alert_age_s = self._clock() - parse_alert_time(alert, "time")
        return self._state.retry_budget.is_exhausted(_get_error(attempt).kind, alert_age_s)

    def _sleep_unless_stopped(self, duration_s: float) -> None:
        """Wait for `duration_s` seconds, or raise `_StopRequested` as soon as the stop event is set."""
        if self._stop.wait(duration_s):
            raise _StopRequested


def _get_error(attempt: tenacity.RetryCallState) -> RetryableError:
    """Return the exception that a failed `attempt` raised."""
    error = attempt.outcome and attempt.outcome.exception()
    assert isinstance(error, RetryableError)
    return error


def _compute_retry_delay(attempt: tenacity.RetryCallState) -> float:
    """Return the seconds to wait after `attempt`: exponential backoff with jitter, or `Retry-After` if longer."""
    backoff_s = tenacity.wait_exponential(multiplier=INITIAL_BACKOFF_S, max=MAX_BACKOFF_S)(attempt)
    retry_after_s = min(_get_error(attempt).retry_after_s or 0, MAX_RETRY_AFTER_S)
    return max(random.uniform(backoff_s / 2, backoff_s), retry_after_s)
