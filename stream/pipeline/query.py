"""The web server's interface to a running pipeline. It is safe to call from any thread."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from pagecast.models.forecasting.quantiles import Forecast
from pagecast.models.state import SITE_ROW
from pagecast.models.types import Ints
from pagecast.stream.core.errors import UnknownPageError
from pagecast.stream.core.outputs import SITE_NAME, PageForecast
from pagecast.stream.core.settings import DEFAULT_LEVEL, Settings
from pagecast.stream.modeling.query import Components, LastBucket, PastImpulses, SortOrder
from pagecast.stream.pipeline.history import SeriesHistory
from pagecast.stream.pipeline.schedule import create_forecast_records
from pagecast.stream.pipeline.task import Pipeline


class PageListing(NamedTuple):
    """One range of the results of a search."""

    names: list[str]
    last_bucket: LastBucket
    total_count: int  # of all matches


class PageExplanation(NamedTuple):
    """The components of a forecast, and the impulses that were excluded from learning."""

    first_bucket: int  # the bucket at which the forecast starts
    components: Components
    impulses: PastImpulses


class PageGauges(NamedTuple):
    """What the Prometheus metrics report for some series, of which the first is the site."""

    names: list[str]
    last_bucket: LastBucket
    forecast: Forecast


class PipelineQuery:
    """Queries by page name. Only those that run a kernel wait for the pipeline's lock.

    A method that takes a `page` accepts `(site)`, and raises `UnknownPageError` unless a bucket of it has closed.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self.buckets = pipeline.query.buckets
        self._pipeline = pipeline
        self._models = pipeline.query

    @property
    def settings(self) -> Settings:
        """The settings that the pipeline runs under."""
        return self._pipeline.settings

    @property
    def version(self) -> tuple[int, int, bool]:
        """A value that changes whenever a forecast may have, for use in a cache key."""
        return id(self._pipeline), self._models.next_bucket, self._pipeline.model.is_refitting

    @property
    def has_closed_bucket(self) -> bool:
        """Whether there is anything to forecast from."""
        return self._models.has_started and self._models.find_row(SITE_NAME) is not None

    def get_progress(self) -> dict[str, Any]:
        """Return the pipeline's fields of the status."""
        return self._pipeline.get_progress()

    def get_scores(self) -> list[dict[str, Any]]:
        """Return the live scorecard, as a row for each band of horizons and method."""
        with self._pipeline.lock:
            return self._pipeline.get_scores()

    def list_incidents(self) -> list[dict[str, Any]]:
        """Return the open incidents, then the last resolved ones, each newest first."""
        table = self._pipeline.incidents
        open_incidents = sorted(table.open.copy().values(), key=lambda incident: -incident.first_bucket)
        return [*map(table.describe_incident, open_incidents), *reversed(list(table.resolved))]

    def search_pages(self, text: str, order: SortOrder, offset: int, limit: int) -> PageListing:
        """Return up to `limit` of the pages whose name contains `text` in any letter case, from `offset` on.

        If the last bucket was missing for the whole site, `expected` is NaN wherever `views` is.
        """
        rows, total_count = self._models.search_pages(text, order, offset + limit)
        rows = rows[offset:]
        last_bucket = self._models.get_last_bucket(rows)
        if self._models.is_silent:  # The kernels skip a silence, so the last forecast may be that of an earlier bucket.
            last_bucket.expected[np.isnan(last_bucket.views)] = np.nan
        return PageListing(self._models.get_names(rows), last_bucket, total_count)

    def forecast_page(self, page: str, horizon: int | None, level: float = DEFAULT_LEVEL) -> PageForecast:
        """Return the forecast record of `page` for `horizon` buckets, with a `level` percent interval.

        A `horizon` of None or 0 means the run's horizon.

        Raises:
            UnknownPageError: No bucket of `page` has closed.
            ConfigurationError: `horizon` is out of range.
        """
        settings = replace(self.settings, horizon=horizon) if horizon else self.settings
        with self._pipeline.lock:
            return create_forecast_records(self._models, settings, np.array([self._require_row(page)]), level)[0]

    def get_history(self, page: str) -> SeriesHistory:
        """Return the recent buckets of `page`, or raise `UnknownPageError`. The pipeline must keep chart history."""
        assert self._pipeline.history
        with self._pipeline.lock:
            return self._pipeline.history.get_series(self._require_row(page))

    def get_observation_count(self, page: str) -> int:
        """Return the number of buckets in which `page` was measured, or raise `UnknownPageError`."""
        return self._models.get_observation_count(self._require_row(page))

    def explain_page(self, page: str, steps_ahead: Ints) -> PageExplanation:
        """Decompose the forecast of `page` at `steps_ahead` buckets after the next one, or raise `UnknownPageError`."""
        models = self._models
        with self._pipeline.lock:
            row = self._require_row(page)
            components = models.compute_components(row, models.next_bucket + steps_ahead)
            return PageExplanation(models.next_bucket, components, models.list_past_impulses(row))

    def get_gauges(self, pages: list[str], horizon: int) -> PageGauges:
        """Return the last bucket and a forecast of `horizon` buckets for the site and the known ones of `pages`.

        If the last bucket was missing for the whole site and chart history is kept, only the site has `expected` views.
        """
        models = self._models
        history = self._pipeline.history
        with self._pipeline.lock:
            rows = np.unique([SITE_ROW, *(row for page in pages if (row := models.find_row(page)) is not None)])
            last_bucket = models.get_last_bucket(rows)
            if models.is_silent and history:  # The kernels skip a silence, and the history forecasts only the site.
                last_bucket.expected[:] = np.nan
                last_bucket.expected[0] = np.append(np.nan, history.get_series(SITE_ROW).expected)[-1]
            return PageGauges(models.get_names(rows), last_bucket, models.forecast_views(rows, horizon))

    def _require_row(self, page: str) -> int:
        """Return the row of `page`, or raise `UnknownPageError`."""
        row = self._models.find_row(page)
        if row is None:
            raise UnknownPageError("There is no such page, or none of its buckets has closed yet.")
        return row
