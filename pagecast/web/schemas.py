"""The schemas of the API's responses. Docstrings and field descriptions appear in the OpenAPI document.

Times are RFC 3339 in the site's zone. A bucket is identified by its start time.
"""

from typing import Literal

from pydantic import BaseModel, Field


class Paged[Item](BaseModel):
    """A slice of a list."""

    items: list[Item]
    total: int = Field(description="The length of the whole list.")
    next_offset: int | None = Field(description="The `offset` of the next slice, or null after the last.")


class Problem(BaseModel):
    """An error response."""

    detail: str = Field(description="The error message.")


class Forecast(BaseModel):
    """The forecast record of one page. Each array has an element for each bucket, in views."""

    id: str
    page: str
    start: str = Field(description="The first forecast bucket.")
    step: str = Field(description="The bucket length, such as `5m`.")
    model: str
    level: int | float = Field(description="The percentage of outcomes expected between `lower` and `upper`.")
    median: list[float]
    mean: list[float]
    lower: list[float]
    upper: list[float]


class Page(BaseModel):
    """A page in the last closed bucket."""

    page: str
    views: float | None = Field(description="Null if not measured.")
    expected: float | None = Field(description="The median forecast.")
    score: float | None = Field(description="The error in standard deviations.")
    impulse: Literal["surge", "drop"] | None


class Bucket(BaseModel):
    """A closed bucket of one page, with the median and 80% interval that were forecast for it."""

    time: str
    views: float | None = Field(description="Null if not measured.")
    expected: float | None
    lower: float | None
    upper: float | None
    impulse: Literal["surge", "drop"] | None


class History(Paged[Bucket]):
    """A slice of a page's recent buckets, newest first."""

    age: int = Field(description="The number of buckets in which the page was measured, including those not retained.")


class Incident(BaseModel):
    """An open or resolved incident."""

    incident: str = Field(description="The incident's id.")
    status: Literal["firing", "resolved"]
    kind: str = Field(description="`surge`, `drop`, `silence` or `capacity`.")
    page: str
    group: bool = Field(description="Whether `page` names the site or a section.")
    since: str
    until: str | None = Field(description="Null while it is firing.")
    summary: str


class Curve(BaseModel):
    """One component of a forecast, with a value for each time."""

    time: list[str]
    values: list[float]


class Impulse(BaseModel):
    """A past surge or drop. `views` and `expected` are totals over its buckets."""

    time: str = Field(description="Its first bucket.")
    kind: str
    buckets: int = Field(description="Its length in buckets.")
    views: float | None
    expected: float | None


class Explanation(BaseModel):
    """The components of a page's forecast, and its last impulses, newest first."""

    page: str
    level: Curve = Field(description="Views per bucket without seasonality, over the next year.")
    day: Curve | None = Field(description="The factor of each time of day. Null at a daily step.")
    week: Curve = Field(description="The factor of each weekday.")
    year: Curve = Field(description="The factor of each week of the next year.")
    borrowed: bool = Field(description="Whether part of the yearly factor comes from other pages.")
    impulses: list[Impulse]


class Score(BaseModel):
    """The errors of one model or baseline in one band of horizons, in percent."""

    horizon: str = Field(description="Buckets ahead, such as `1` or `2-7`.")
    method: str
    values: int = Field(description="The number of scored values.")
    smape: float | None
    re: float | None = Field(description="The relative error, averaged over pages.")
    adjusted_re: float | None = Field(description="The same without each page's worst 5% of values.")
    coverage: float | None = Field(description="The share of values in the 80% interval. Null for a baseline.")


class Status(BaseModel):
    """The settings, progress and health of a run, and its record counts."""

    state: Literal["starting", "warming up", "live", "stale", "reading", "ended", "simulated"]
    step: str | None = None
    step_s: int | None = None
    timezone: str | None = None
    model: str | None = None
    horizon: int | None = None
    closed_before: str | None = Field(None, description="The end of the last closed bucket.")
    age_s: int | None = Field(None, description="Seconds since `closed_before`.")
    watermark: str | None = Field(None, description="The event time that every partition has passed.")
    pages: int = 0
    open_incidents: int = 0
    lag: int | None = Field(None, description="On Kafka: input records that are not counted yet.")
    model_lag: int | None = Field(None, description="On Kafka: batches of counts that the model has not consumed.")
    broker_answers: bool | None = Field(None, description="On Kafka: whether the broker responded to the last check.")
    snapshot_age_s: int | None = None
    read_records: int = 0
    counted_records: int = 0
    filtered_records: int = 0
    rejected_records: int = 0
    lost_records: int = Field(0, description="Records that the broker deleted before they were read.")
    late_views: int = Field(0, description="Views that arrived after their bucket had closed.")
    filtered_by_reason: dict[str, int] = {}
    rejected_by_reason: dict[str, int] = {}
    hook_failures: dict[str, int] = Field({}, description="Failed delivery attempts, by hook.")
    failing_hooks: list[str] = Field([], description="The hooks that are retrying an alert.")
    refused_alerts: int = Field(0, description="Alerts that a hook refused permanently.")
