"""Rolling-origin evaluation on past traffic. A model receives a bucket only after it has forecast it.

An origin is a bucket at which forecasts start.
"""

import math
from dataclasses import replace
from itertools import pairwise

import numpy as np
import polars as pl

from pagecast.models import MODEL_NAMES
from pagecast.models.calendar import DAYS_PER_WEEK
from pagecast.models.config import ModelConfig
from pagecast.models.evaluation import metrics
from pagecast.models.types import Floats, Ints
from pagecast.offline.input import OfflineInput
from pagecast.stream.core.errors import InputError
from pagecast.stream.core.settings import DEFAULT_LEVEL, HOUR_S, format_duration
from pagecast.stream.modeling.query import ModelQuery
from pagecast.stream.modeling.scorecard import Scorecard
from pagecast.stream.modeling.step import ModelStep
from pagecast.stream.pipeline.task import Pipeline
from pagecast.stream.sources.finite import ProgressCallback, ignore_progress

# The forecasts from one origin, by method: the median and, for a model, the lower and upper bound. Each array has shape
# (pages, horizon).
type OriginForecasts = dict[str, list[Floats]]

MAX_ORIGINS = 12
MIN_TRAINING_CYCLES = 2
MAX_SCORED_VALUES = 2_000_000  # pages x origins x horizon
MAX_HISTORY_VALUES = 20_000_000  # scored pages x buckets
_INCIDENT_SCHEMA = pl.Schema(
    {
        "time": pl.String,
        "until": pl.String,
        "kind": pl.String,
        "page": pl.String,
        "views": pl.Float64,
        "expected": pl.Float64,
        "summary": pl.String,
    }
)


class Backtest:
    """A comparison of every model and baseline on one input. All pages are modeled, and the busiest are scored.

    Attributes:
        settings: The settings of the input.
        horizon: The number of buckets forecast from each origin.
        origins: The buckets at which forecasts start, ascending, counted from the input's first bucket.
        pages: The names of the scored pages, busiest first.
    """

    def __init__(self, offline_input: OfflineInput) -> None:
        """Choose the horizon, origins and scored pages for an input, or raise `InputError` if it is too short."""
        self.settings = offline_input.settings
        self._config = ModelConfig.from_step(self.settings.step_s, self.settings.model)
        self._counts = offline_input.compute_counts().sort("bucket")
        stop_bucket = offline_input.get_stop_bucket()
        self._first_bucket = self._counts["bucket"][0] if len(self._counts) else stop_bucket
        bucket_count = stop_bucket - self._first_bucket
        min_training_buckets = MIN_TRAINING_CYCLES * self._config.cycle_length
        if bucket_count <= min_training_buckets:
            raise InputError(
                f"A backtest at a {format_duration(self.settings.step_s)} step needs over {min_training_buckets:,} "
                f"buckets, and there are {bucket_count:,}."
            )
        default_horizon = min(self.settings.effective_horizon, max(bucket_count // 4, 1))
        self.horizon = min(self.settings.horizon or default_horizon, bucket_count - min_training_buckets)
        self.origins = self._select_origins(bucket_count, min_training_buckets)
        self.pages = self._select_pages(bucket_count)
        self._views = offline_input.build_matrix(self.pages)

    def compute_forecasts(self, on_progress: ProgressCallback = ignore_progress) -> list[OriginForecasts]:
        """Return every model's and baseline's forecasts from each origin. `on_progress` receives the progress."""
        forecasts_by_origin: list[OriginForecasts] = [{} for _ in self.origins]
        stop_indices = np.searchsorted(self._counts["bucket"].to_numpy(), self._first_bucket + self.origins).tolist()
        done_count = 0
        for name in MODEL_NAMES:
            model = ModelStep(replace(self.settings, model=name))
            start_index = 0
            for origin, stop_index, forecasts in zip(self.origins, stop_indices, forecasts_by_origin, strict=True):
                model.add_counts(self._counts[start_index:stop_index])
                model.schedule_close(self._first_bucket + int(origin))
                model.run_until_idle()
                start_index = stop_index
                forecasts[name] = self._forecast_pages(ModelQuery(model))
                done_count += 1
                on_progress("Replaying", done_count, len(MODEL_NAMES) * len(self.origins))
        for origin, forecasts in zip(self.origins, forecasts_by_origin, strict=True):
            forecasts.update(self._compute_baselines(origin))
        return forecasts_by_origin

    def compute_scorecard(self, forecasts_by_origin: list[OriginForecasts]) -> Scorecard:
        """Score the result of `compute_forecasts` in each band of horizons, and then over all horizons.

        Every method is scored on the same values: those that were measured, and that all methods forecast.

        Raises:
            InputError: There is no such value.
        """
        # `views` has shape (origins, pages, horizon). Each method's array has a first axis for median and bounds too.
        views = np.stack([self._views[:, origin : origin + self.horizon] for origin in self.origins])
        by_method: dict[str, Floats] = {
            method: np.stack([forecasts[method] for forecasts in forecasts_by_origin], axis=1)
            for method in forecasts_by_origin[0]
        }
        is_scorable = ~np.isnan(views + sum(values[0] for values in by_method.values()))
        if not is_scorable.any():
            raise InputError("No page has measured views both before and after an origin, so nothing can be scored.")
        steps_ahead = np.arange(self.horizon)
        scorecard = []
        for first_step, stop_step in self._list_horizon_bands():
            is_selected = is_scorable & (first_step <= steps_ahead) & (steps_ahead < stop_step)
            if not is_selected.any():
                continue
            page_indices: Ints = np.nonzero(is_selected)[1]
            scores = {}
            for method, (median, *bounds) in by_method.items():
                interval = tuple(bound[is_selected] for bound in bounds) or None
                scores[method] = metrics.compute_metrics(
                    page_indices, views[is_selected], median[is_selected], interval
                )
            scorecard.append((first_step + 1, stop_step, scores))
        return scorecard

    def _select_origins(self, bucket_count: int, min_training_buckets: int) -> Ints:
        """Return up to `MAX_ORIGINS` evenly spaced origins, if possible in the last half of `bucket_count` buckets."""
        latest = bucket_count - self.horizon
        earliest = max(min_training_buckets, min(bucket_count // 2, latest - MAX_ORIGINS))
        spacing = max((latest - earliest) // (MAX_ORIGINS - 1), 1)
        # A spacing that is coprime with the week puts the origins on different weekdays and times of day.
        while math.gcd(spacing, DAYS_PER_WEEK * self._config.buckets_per_day) > 1:
            spacing -= 1
        return np.arange(latest, earliest - 1, -spacing)[:MAX_ORIGINS][::-1]

    def _select_pages(self, bucket_count: int) -> pl.Series:
        """Return the pages with the most views before the last origin, as many as the limits on values allow."""
        max_page_count = min(MAX_SCORED_VALUES // (self.horizon * MAX_ORIGINS), MAX_HISTORY_VALUES // bucket_count) + 1
        training_counts = self._counts.filter(pl.col("bucket") < self._first_bucket + bucket_count - self.horizon)
        totals = training_counts.group_by("page").agg(pl.sum("views"))
        return totals.sort("views", "page", descending=[True, False])["page"].head(max_page_count)

    def _list_horizon_bands(self) -> list[tuple[int, int]]:
        """Return the distinct half-open ranges of steps ahead that are scored: each band, then the whole horizon."""
        band_ends = metrics.get_horizon_band_ends(self._config).clip(max=self.horizon)
        edges = [0, *np.union1d(band_ends, [self.horizon]).tolist()]
        return list(dict.fromkeys([*pairwise(edges), (0, self.horizon)]))

    def _forecast_pages(self, query: ModelQuery) -> list[Floats]:
        """Return the median, lower and upper forecast of the scored pages, with NaN for a page without a model."""
        rows = query.find_rows(self.pages)
        forecast = query.forecast_views(rows.clip(0), self.horizon, DEFAULT_LEVEL)
        is_unknown = rows[:, None] < 0
        return [np.where(is_unknown, np.nan, views) for views in (forecast.median, forecast.lower, forecast.upper)]

    def _compute_baselines(self, origin: int) -> OriginForecasts:
        """Return each baseline's forecast of the scored pages, from their views before `origin`."""
        past_views = self._views[:, :origin]
        measured_counts = (~np.isnan(past_views)).sum(axis=1, keepdims=True)
        means = np.nansum(past_views, axis=1, keepdims=True) / np.where(measured_counts, measured_counts, np.nan)
        window_length = metrics.AVERAGED_CYCLES * self._config.cycle_length
        padding = [(0, 0), (max(window_length - origin, 0), 0)]
        window = np.pad(past_views[:, -window_length:], padding, constant_values=np.nan)
        medians: dict[str, Floats] = {metrics.MEAN_OF_PAST: means.repeat(self.horizon, axis=1)}
        medians |= metrics.compute_seasonal_baselines(window.T, np.arange(self.horizon), self._config.cycle_length)
        return {name: [medians[name]] for name in metrics.BASELINES}


def replay_incidents(offline_input: OfflineInput) -> pl.DataFrame:
    """Run the alert pipeline over an input without sending anything, and return a row for each incident that fires.

    A capacity limit is checked against hourly forecasts, or those of each bucket if the step is longer.

    Returns:
        A table of `time, until, kind, page, views, expected, summary`. `until` is null if the incident is still open.
    """
    settings = offline_input.settings
    publish_every_s = max(HOUR_S, settings.step_s) if settings.capacity else None
    pipeline = Pipeline(replace(settings, publish_every_s=publish_every_s), live=False)
    pipeline.muted = True
    alerts = []
    for batch in offline_input.finite_input.create_batches(offline_input.buckets, now_ms=0):
        for outputs in pipeline.process_batch(batch):
            alerts.extend(outputs.alerts)
    end_times = {alert.incident: alert.time for alert in alerts if alert.status == "resolved"}
    rows = [
        (alert.time, end_times.get(alert.incident), alert.kind, alert.page, alert.views, alert.expected, alert.summary)
        for alert in alerts
        if alert.status == "firing"
    ]
    return pl.DataFrame(rows, _INCIDENT_SCHEMA, orient="row")
