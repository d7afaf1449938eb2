"""When a partition without records counts as idle."""

from dataclasses import dataclass

from pagecast.stream.core.batches import NO_TIME

IDLE_AFTER_MS = 10_000
HEARTBEAT_INTERVAL_MS = 2_000


@dataclass
class IdleTimer:
    """Schedules the heartbeats of one partition. Times are wall times in Unix milliseconds."""

    at_end_since_ms: int | None = None
    last_heartbeat_ms: int = NO_TIME

    def reset_timer(self) -> None:
        """Restart the wait, because a record has arrived or the partition's end is uncertain."""
        self.at_end_since_ms = None

    def is_heartbeat_due(self, at_end: bool, now_ms: int) -> bool:
        """Record whether the partition is `at_end` now, and return True if the caller is to send a heartbeat.

        True also sets `last_heartbeat_ms` to `now_ms`.
        """
        self.at_end_since_ms = (self.at_end_since_ms or now_ms) if at_end else None
        is_idle = self.at_end_since_ms is not None and now_ms - self.at_end_since_ms >= IDLE_AFTER_MS
        if not is_idle or now_ms - self.last_heartbeat_ms < HEARTBEAT_INTERVAL_MS:
            return False
        self.last_heartbeat_ms = now_ms
        return True
