"""Prometheus metrics. The `page` label is bounded: the site, and a list of pages."""

import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime

from cachetools import LRUCache, cachedmethod
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from pagecast.models.forecasting.quantiles import compute_interval
from pagecast.stream.alerting.incidents import IncidentKind
from pagecast.stream.core.settings import DEFAULT_LEVEL, HOUR_S
from pagecast.stream.pipeline.handle import EngineHandle
from pagecast.stream.pipeline.query import PipelineQuery
from pagecast.web import schemas
from pagecast.web.responses import build_status

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
BUSIEST_PAGE_COUNT = 20
# By field of the status: the name and description of its metric, and any label.
_GAUGES = {
    "step_s": ("step_seconds", "The length of a bucket."),
    "pages": ("pages", "Pages with a model."),
    "lag": ("lag_records", "Records on the input topic that are not counted yet."),
    "model_lag": ("model_lag_batches", "Batches of counts that the model has not consumed yet."),
    "broker_answers": ("broker_up", "Whether the Kafka broker answered when it was last asked."),
}
_TIMESTAMPS = {
    "watermark": ("watermark_timestamp_seconds", "The event time that every partition has passed."),
    "closed_before": ("closed_timestamp_seconds", "The end of the last bucket closed."),
}
_COUNTERS = {
    "read_records": ("records_read", "Input records: counted, filtered or rejected."),
    "lost_records": ("records_lost", "Records that the broker deleted before they were read."),
    "late_views": ("late_views", "Views that came after their bucket had closed."),
    "refused_alerts": ("alerts_refused", "Alerts that a hook refused permanently."),
}
_LABELED_COUNTERS = {
    "filtered_by_reason": ("records_filtered", "Records that are not views.", "reason"),
    "rejected_by_reason": ("records_rejected", "Records that could not be counted.", "reason"),
    "hook_failures": ("hook_failures", "Attempts to deliver an alert that failed.", "hook"),
}
_PAGE_GAUGES = {
    "actual_views": "Views in the last bucket closed.",
    "expected_views": "The median that was forecast for the last bucket closed.",
    "lower_views": f"The lower end of its {DEFAULT_LEVEL}% interval.",
    "upper_views": f"The upper end of its {DEFAULT_LEVEL}% interval.",
    "next_hour_peak_views": "The highest mean forecast for a bucket of the next hour.",
    "next_hour_peak_upper_views": "The highest upper end for a bucket of the next hour.",
}


class MetricsCollector(Collector):
    """The metrics of the engine behind `handle`, with page metrics for `pages` or, if that is empty, the busiest."""

    def __init__(self, handle: EngineHandle, pages: Sequence[str]) -> None:
        self._handle = handle
        self._pages = list(pages)
        self._page_cache = LRUCache[object, list[Metric]](1)
        self._cache_lock = threading.Lock()
        self._registry = CollectorRegistry()
        self._registry.register(self)

    def render_text(self) -> bytes:
        """Return all metrics in Prometheus's text format."""
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        """Yield the current value of each metric. Those of the models are absent until there are models."""
        pipeline = self._handle.pipeline
        status = schemas.Status(**build_status(self._handle))
        yield GaugeMetricFamily("pagecast_ready", "Whether this worker has the models.", pipeline is not None)
        yield from self._collect_status(status)
        if pipeline is None:
            return
        query = PipelineQuery(pipeline)
        open_kinds = [incident["kind"] for incident in query.list_incidents() if incident["status"] == "firing"]
        counts = {kind.value: open_kinds.count(kind) for kind in IncidentKind}
        yield _create_family(GaugeMetricFamily, "open_incidents", "Incidents that are firing.", "kind", counts)
        if status.closed_before:
            yield from self._collect_pages(query)

    def _collect_status(self, status: schemas.Status) -> Iterator[Metric]:
        """Yield the metrics that repeat a field of `status`. `_COUNTERS` are absent until the engine reports health."""
        fields = status.model_dump()
        is_stale = status.state == "stale"
        yield GaugeMetricFamily("pagecast_stale", "Whether buckets have stopped closing on time.", is_stale)
        for key, (name, description) in (_GAUGES | _TIMESTAMPS).items():
            if fields[key] is not None:
                value = datetime.fromisoformat(fields[key]).timestamp() if key in _TIMESTAMPS else fields[key]
                yield GaugeMetricFamily(f"pagecast_{name}", description, value)
        if self._handle.health:  # A zero during start-up would look like a counter reset.
            for key, (name, description) in _COUNTERS.items():
                yield CounterMetricFamily(f"pagecast_{name}", description, fields[key])
        for key, (name, description, label) in _LABELED_COUNTERS.items():
            yield _create_family(CounterMetricFamily, name, description, label, fields[key])
        is_failing = {hook: hook in status.failing_hooks for hook in status.hook_failures}
        yield _create_family(GaugeMetricFamily, "hook_failing", "Whether it is retrying an alert.", "hook", is_failing)

    @cachedmethod(lambda self: self._page_cache, key=lambda _, query: query.version, lock=lambda self: self._cache_lock)
    def _collect_pages(self, query: PipelineQuery) -> list[Metric]:
        """Return the `_PAGE_GAUGES`, computed once for each closed bucket."""
        pages = self._pages or query.search_pages("", "views", 0, BUSIEST_PAGE_COUNT).names
        # The first bucket ahead is in progress, so an hour from any time in it reaches into one more bucket.
        names, last_bucket, forecast = query.get_gauges(pages, math.ceil(HOUR_S / query.settings.step_s) + 1)
        lower, upper = compute_interval(last_bucket.expected, last_bucket.variance, DEFAULT_LEVEL)
        peaks = forecast.mean.max(axis=1), forecast.upper.max(axis=1)
        columns = last_bucket.views, last_bucket.expected, lower, upper, *peaks
        families = []
        for (name, description), values in zip(_PAGE_GAUGES.items(), columns, strict=True):
            pairs = zip(names, values.round(3).tolist(), strict=True)
            measured = {page: views for page, views in pairs if not math.isnan(views)}
            families.append(_create_family(GaugeMetricFamily, name, description, "page", measured))
        return families


def _create_family(
    family_type: type[GaugeMetricFamily | CounterMetricFamily],
    name: str,
    description: str,
    label: str,
    values: Mapping[str, float],
) -> Metric:
    """Return the metric `pagecast_{name}`, with a sample for each key of `values` as the value of `label`."""
    family = family_type(f"pagecast_{name}", description, labels=[label])
    for label_value, value in values.items():
        family.add_metric([label_value], value)
    return family
