"""The four kinds of record that pagecast publishes. Times are bucket starts in RFC 3339."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import orjson

from pagecast.models.types import Floats

OUTPUT_NAMES = ("forecasts", "impulses", "alerts", "rejected")
SITE_NAME = "(site)"  # the total of all pages
OTHER_NAME = "(other)"  # the sum of the pages that have no model


def compute_id(*parts: object) -> str:
    """Return 24 hexadecimal digits that depend only on `parts`, which must be JSON values."""
    return hashlib.blake2b(orjson.dumps(parts), digest_size=12).hexdigest()


def to_json_count(views: float | None) -> float | None:
    """Return `views` for JSON: an int if whole and under 2**63, else with three decimals; None for NaN or None."""
    if views is None or views != views:
        return None
    return int(views) if views.is_integer() and views < 2**63 else round(views, 3)


@dataclass(frozen=True)
class PageForecast:
    """One series' forecast from the bucket `start`: views by bucket, with a `level` percent interval."""

    id: str
    page: str
    start: str
    step: str
    model: str
    level: float
    median: Floats
    mean: Floats
    lower: Floats
    upper: Floats


@dataclass(frozen=True)
class Impulse:
    """The start or end of one series' surge or drop. `score` is the bucket's error in standard deviations."""

    id: str
    page: str
    time: str
    kind: str
    status: str
    views: float | None
    expected: float | None
    score: float


@dataclass(frozen=True)
class Alert:
    """The firing or resolution, in the bucket `time`, of the `incident` whose first bucket is `since`."""

    id: str
    incident: str
    status: str
    kind: str
    page: str
    time: str
    views: float | None
    expected: float | None
    summary: str
    live: bool
    since: str


@dataclass(frozen=True)
class GroupAlert(Alert):
    """An alert for the site or a section, with the `pages` that deviated most."""

    pages: list[str]


@dataclass(frozen=True)
class Rejected:
    """Input that was not counted: where it is in its `source`, and those of its fields that could be read."""

    id: str
    reason: str
    source: dict[str, Any]
    page: str | None
    time: str | None
    views: float | None


@dataclass(frozen=True)
class Outputs:
    """The records that one call of a step produced."""

    forecasts: list[PageForecast] = field(default_factory=list)
    impulses: list[Impulse] = field(default_factory=list)
    alerts: list[Alert] = field(default_factory=list)
    rejected: list[Rejected] = field(default_factory=list)

    def encode_records(self) -> Iterator[tuple[str, str | None, bytes]]:
        """Yield each record's output name, its page, and its JSON."""
        for name in OUTPUT_NAMES:
            for record in getattr(self, name):
                yield name, record.page, orjson.dumps(record, option=orjson.OPT_SERIALIZE_NUMPY)
