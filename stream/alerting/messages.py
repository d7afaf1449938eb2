"""The `summary` text of alerts, written for someone who has just been paged."""

import math
from datetime import datetime

from pagecast.stream.alerting.incidents import IncidentKind, Scope, ScopeLevel
from pagecast.stream.core.buckets import Buckets
from pagecast.stream.core.settings import DAY_S, HOUR_S
from pagecast.stream.core.text import truncate_text

MAX_NAME_LENGTH = 120
MAX_PAGES_NAMED = 3
_ENDINGS = {
    "ended": "is over",
    "shifted": "has lasted, and is the new normal",
    "worsened": "has become far worse, and goes on as a new incident",
}


class SummaryFormatter:
    """Formats summaries in the time zone and step of `buckets`. `views` and `expected` are those of one bucket."""

    def __init__(self, buckets: Buckets) -> None:
        self._buckets = buckets
        self._step_text = _format_step(buckets.step_s)

    def format_deviation(
        self, kind: IncidentKind, scope: Scope, first_bucket: int, views: float, expected: float, top_pages: list[str]
    ) -> str:
        """Return the summary of a firing surge or drop."""
        ratio = views / max(expected, 0.5)
        change = f"{abs(ratio - 1):.0%} {'more' if ratio > 1 else 'fewer'}"
        if ratio >= 2:
            change = f"{ratio:,.1f} times as many"
        names = ", ".join(truncate_text(page, MAX_NAME_LENGTH) for page in top_pages[:MAX_PAGES_NAMED])
        attribution = f" Most of it is on {names}." if top_pages else ""
        return (
            f"{kind.capitalize()} on {_format_scope(scope)} since {self._format_bucket(first_bucket)}: "
            f"{views:,.0f} views in {self._step_text} against {expected:,.0f} expected, {change}.{attribution}"
        )

    def format_silence(self, first_bucket: int, expected: float) -> str:
        """Return the summary of a firing silence (no views on the whole site), which lacks `expected` views."""
        return (
            f"No views have arrived from any page since {self._format_bucket(first_bucket)}, "
            f"against {expected:,.0f} expected. The site or its tracking may be down."
        )

    def format_capacity(self, limit: float, crossing_bucket: int, peak_bucket: int, peak_views: float) -> str:
        """Return the summary of a forecast that first exceeds `limit` views in `crossing_bucket`."""
        return (
            f"The site is forecast to pass its limit of {limit:,.0f} views in {self._step_text} "
            f"{self._format_adverbial(crossing_bucket)}, "
            f"and to peak at {peak_views:,.0f} {self._format_adverbial(peak_bucket)}."
        )

    def format_resolution(
        self, kind: IncidentKind, scope: Scope, first_bucket: int, ending: str, views: float, expected: float
    ) -> str:
        """Return the summary of a resolved incident. `ending` is "ended", "shifted" or "worsened"."""
        start = self._format_adverbial(first_bucket)
        if kind == IncidentKind.SILENCE:
            return f"Views are arriving again, after the silence that began {start}."
        if kind == IncidentKind.CAPACITY:
            return "The site is no longer forecast to pass its limit."
        figures = "" if math.isnan(views + expected) else f": {views:,.0f} views in {self._step_text}"
        return f"The {kind} on {_format_scope(scope)} that began {start} {_ENDINGS[ending]}{figures}."

    def _format_bucket(self, bucket: int) -> str:
        """Return the bucket's start, as in "14:00 UTC on Mon 4 Jan", or only the date at a daily step."""
        time = datetime.fromtimestamp(self._buckets.get_start_time(bucket), self._buckets.zone)
        date = f"{time:%a} {time.day} {time:%b}"
        return date if self._buckets.step_s == DAY_S else f"{time:%H:%M %Z} on {date}"

    def _format_adverbial(self, bucket: int) -> str:
        """Return `_format_bucket` with "at" or "on" before it."""
        return f"{'on' if self._buckets.step_s == DAY_S else 'at'} {self._format_bucket(bucket)}"


def _format_step(step_s: int) -> str:
    """Return a bucket's length in words, as in "5 minutes"."""
    if step_s == DAY_S:
        return "a day"
    unit = "hour" if step_s % HOUR_S == 0 else "minute"
    count = step_s // HOUR_S if unit == "hour" else round(step_s / 60, 1)
    return f"one {unit}" if count == 1 else f"{count:g} {unit}s"


def _format_scope(scope: Scope) -> str:
    """Return the scope's label, truncated, or "the whole site"."""
    return "the whole site" if scope.level == ScopeLevel.SITE else truncate_text(scope.label, MAX_NAME_LENGTH)
