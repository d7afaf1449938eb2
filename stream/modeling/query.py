"""The read-only interface to the models. No code outside this package reads the state arrays.

An impulse is a surge or drop of one series. A silence is a run of buckets that close as missing for the whole site. The
pool holds the seasonal factors that pages share.
"""

from typing import Literal, NamedTuple

import numpy as np
import polars as pl

from pagecast.models.calendar import DAYS_PER_YEAR
from pagecast.models.detection.impulses import STATUS_NAMES
from pagecast.models.forecasting.quantiles import (
    Forecast,
    PredictiveDistribution,
    build_forecast,
    decompose_forecast,
    predict_distribution,
)
from pagecast.models.forecasting.totals import BUCKET_LEVEL, sum_forecast
from pagecast.models.state import OTHER_ROW, SITE_ROW
from pagecast.models.types import Floats, Ints, Records
from pagecast.models.update.outputs import DROP, SILENCE, SURGE
from pagecast.models.update.site import is_implausibly_empty
from pagecast.stream.core.outputs import SITE_NAME
from pagecast.stream.core.ranking import find_top_indices
from pagecast.stream.core.settings import DEFAULT_LEVEL
from pagecast.stream.modeling.scorecard import Scorecard
from pagecast.stream.modeling.series_table import FIRST_PAGE_ROW
from pagecast.stream.modeling.step import ModelStep

type SortOrder = Literal["views", "surprise", "name"]

MIN_BORROWED_EFFECT = 0.02  # on log(1 + views)
_EVENT_KINDS = {SURGE: "surge", DROP: "drop", SILENCE: "silence"}


class LastBucket(NamedTuple):
    """The last closed bucket of some series. Each array has one element per series, and is a copy."""

    views: Floats  # NaN if not measured
    expected: Floats  # the median forecast, in views
    variance: Floats  # of that forecast, in log(1 + views)
    score: Floats  # the error in standard deviations
    impulse_sign: Ints  # 1 in a surge, -1 in a drop, else 0


class ImpulseEvent(NamedTuple):
    """The start or end of an impulse, or of the site's silence."""

    page: str
    bucket: int
    kind: str  # "surge", "drop" or "silence"
    status: str  # "started", "ended" or "shifted"
    views: float
    expected: float
    score: float


class Components(NamedTuple):
    """A median forecast as a product: 1 + median = (1 + level) x the factors."""

    values: dict[str, Floats]  # by bucket: `level` in views, and the factors `daily`, `weekly`, `yearly`, `events`
    is_borrowed: bool  # The series is under two years old, and part of its yearly factor comes from the pool.


class PastImpulses(NamedTuple):
    """The last impulses of one series, oldest first."""

    first_buckets: Ints
    kinds: list[str]  # "surge" or "drop"
    bucket_counts: Ints
    views: Floats  # summed over the impulse
    expected: Floats


class ModelQuery:
    """Lookups and forecasts on a model step, as of its last closed bucket.

    A `row` identifies one series until the next bucket closes. `SITE_ROW` is always the site's total.
    """

    def __init__(self, model: ModelStep) -> None:
        self.buckets = model.buckets
        self._model = model

    @property
    def has_started(self) -> bool:
        """Whether any bucket with counts has been scheduled to close."""
        return self._model.has_started

    @property
    def next_bucket(self) -> int:
        """The first bucket that has not closed, at which forecasts start."""
        return self._model.next_bucket

    @property
    def is_silent(self) -> bool:
        """Whether the last closed bucket was missing for the whole site."""
        return self._model.is_silent

    @property
    def has_alarm_change(self) -> bool:
        """Whether an alarm or the site's silence opened, closed or escalated in the last closed bucket."""
        return bool(self._model.site_status["alarm_changed"][0])

    @property
    def row_count(self) -> int:
        """The number of rows, including those of `(site)` and `(other)`."""
        return len(self._model.series.names)

    @property
    def page_count(self) -> int:
        """The number of pages that have a model."""
        names = self._model.series.names
        return len(names) - names.null_count() - 1  # The site's name is null, and `(other)` is not a page.

    @property
    def has_removed_pages(self) -> bool:
        """Whether any row is empty because its page was removed."""
        return self._model.series.names.null_count() > 1

    @property
    def _summary(self) -> Records:
        """The current `SERIES_SUMMARY` record of each row."""
        return self._model.series.state.series_summary

    def find_row(self, page: str) -> int | None:
        """Return the row of a page, `(site)` or `(other)`, or None unless one of its buckets has closed."""
        row = SITE_ROW if page == SITE_NAME else self._model.series.names.index_of(page)
        if row is None or not self._summary["in_use"][row] or self._summary["first_bucket"][row] >= self.next_bucket:
            return None
        return row

    def find_rows(self, pages: pl.Series) -> Ints:
        """Return the row of each of `pages`, or -1. `(site)` gives -1, and a page needs no closed bucket."""
        return self._model.series.find_rows(pages)

    def get_names(self, rows: Ints) -> list[str]:
        """Return the name of each of `rows`."""
        return self._model.series.get_names(rows)

    def list_rows(self) -> Ints:
        """Return the rows that have had a bucket closed, in ascending order, so with the site first."""
        return np.flatnonzero(self._summary["in_use"] & (self._summary["first_bucket"] < self.next_bucket))

    def list_rows_by_name(self) -> Ints:
        """Return the rows of `list_rows` with `(site)` and `(other)` first, then the pages by name."""
        rows = self.list_rows()
        page_rows = rows[rows >= FIRST_PAGE_ROW]
        name_order = self._model.series.names.gather(page_rows).arg_sort().to_numpy()
        return np.append(rows[rows < FIRST_PAGE_ROW], page_rows[name_order])

    def find_busiest_pages(self, count: int) -> Ints:
        """Return the rows of the `count` pages with the most views so far, busiest first. `(other)` is left out."""
        rows = self.list_rows()
        page_rows = rows[rows >= FIRST_PAGE_ROW]
        return page_rows[find_top_indices(self._summary["total_views"][page_rows], count)]

    def search_pages(self, text: str, order: SortOrder, limit: int) -> tuple[Ints, int]:
        """Return the first `limit` rows whose name contains `text` in any letter case, and the number of all matches.

        `order` is by total views, by the last bucket's absolute score, or by name. Another thread may call it without
        a lock.
        """
        names = self._model.series.names
        summary = self._summary
        matches = names.str.contains(f"(?i){pl.escape_regex(text)}") if text else names.is_not_null()
        rows = matches.arg_true().to_numpy().astype(np.int64)
        if not summary["in_use"][OTHER_ROW]:
            rows = rows[rows != OTHER_ROW]
        if summary["first_bucket"][len(names) - 1] >= self.next_bucket:  # Rows are assigned ahead of a first bucket.
            rows = rows[summary["first_bucket"][rows] < self.next_bucket]
        if order == "name":
            return rows[names.gather(rows).arg_sort().head(limit).to_numpy()], len(rows)
        keys = summary["total_views"][rows] if order == "views" else np.abs(np.nan_to_num(summary["score"][rows]))
        return rows[find_top_indices(keys, limit)], len(rows)

    def get_first_buckets(self, rows: Ints) -> Ints:
        """Return the first bucket of each of `rows`."""
        first_buckets: Ints = self._summary["first_bucket"][rows]
        return first_buckets

    def get_first_bucket(self, row: int) -> int:
        """Return the first bucket of `row`."""
        return int(self._summary["first_bucket"][row])

    def get_last_active_bucket(self, row: int) -> int:
        """Return the last bucket in which `row` had views, or its first bucket if it has had none."""
        return int(self._summary["last_active_bucket"][row])

    def get_observation_count(self, row: int) -> int:
        """Return the number of buckets in which `row` was measured."""
        return int(self._summary["observed_buckets"][row])

    def get_levels(self, rows: Ints) -> Floats:
        """Return a copy of the Holt-Winters level of `rows`, in log(1 + views)."""
        levels: Floats = self._model.series.state.holt_winters["level"][rows]
        return levels

    def get_name_hashes(self, rows: Ints) -> Ints:
        """Return a stable hash of the name of each of `rows`. It is 0 in a model step without alarms."""
        hashes: Ints = self._summary["name_hash"][rows]
        return hashes

    def get_last_bucket(self, rows: Ints) -> LastBucket:
        """Return what `rows` had and were expected to have in the last closed bucket."""
        summary = self._summary
        return LastBucket(
            views=summary["views"][rows],
            expected=summary["expected"][rows],
            variance=summary["variance"][rows],
            score=summary["score"][rows],
            impulse_sign=self._model.series.state.impulses["sign"][rows],
        )

    def list_open_buckets(self) -> Ints:
        """Return the distinct open buckets that have counts, in no particular order."""
        return self._model.buffer.get_counts()["bucket"].unique().to_numpy()

    def list_past_impulses(self, row: int) -> PastImpulses:
        """Return the last few impulses of `row`."""
        entries = self._model.series.state.impulse_log[row]
        entries = np.sort(entries[entries["length"] > 0], order="bucket")
        return PastImpulses(
            first_buckets=entries["bucket"].astype(np.int64),
            kinds=np.where(entries["views"] > entries["expected"], "surge", "drop").tolist(),
            bucket_counts=entries["length"].copy(),
            views=entries["views"].copy(),
            expected=entries["expected"].copy(),
        )

    def describe_events(self, events: Records) -> list[ImpulseEvent]:
        """Convert the `IMPULSE_EVENT` records of the last `run_slice`. The next may reassign their rows."""
        names = self.get_names(events["row"]) if len(events) else []
        return [
            ImpulseEvent(name, bucket, _EVENT_KINDS[kind], STATUS_NAMES[status], views, expected, score)
            for name, (bucket, _, kind, status, views, expected, score) in zip(names, events.tolist(), strict=True)
        ]

    def is_implausibly_empty(self, expected_views: float) -> bool:
        """Return whether chance cannot explain no views on the site, over a span with `expected_views`."""
        return is_implausibly_empty(self._model.series.state, self._model.config, expected_views)

    def forecast_views(self, rows: Ints, horizon: int, level: float = DEFAULT_LEVEL) -> Forecast:
        """Forecast `horizon` buckets, with a `level` percent interval. Each array has shape (rows, horizon)."""
        return self._compute_forecast(rows, np.arange(horizon), level)[1]

    def forecast_site(self, horizon: int) -> Floats:
        """Return the site's median views in each of the next `horizon` buckets."""
        medians: Floats = self.forecast_views(np.array([SITE_ROW]), horizon).median[0]
        return medians

    def forecast_total(self, rows: Ints, steps_ahead: Ints, level: float = DEFAULT_LEVEL) -> Forecast:
        """Forecast the sum over the buckets `next_bucket + steps_ahead`. Each array has shape (rows, 1)."""
        distribution, forecast = self._compute_forecast(rows, steps_ahead, BUCKET_LEVEL)
        return sum_forecast(distribution, forecast, level)

    def compute_components(self, row: int, buckets: Ints) -> Components:
        """Decompose the median forecast of `row` for the future `buckets`."""
        model = self._model
        logs = decompose_forecast(model.create_context(), row, model.create_bucket_times(buckets))
        borrowed = logs.pop("borrowed")
        logs["yearly"] = logs["yearly"] + borrowed
        level = np.expm1(np.maximum(logs.pop("level"), 0))
        is_young = model.series.state.daily["observed_days"][row] < 2 * DAYS_PER_YEAR
        return Components(
            values={"level": level} | {name: np.exp(effect) for name, effect in logs.items()},
            is_borrowed=bool(is_young and np.abs(borrowed).max() > MIN_BORROWED_EFFECT),
        )

    def get_next_calibration_bucket(self) -> int:
        """Return the bucket at which the next calibration round starts. The scorecard is constant until then."""
        return self._model.calibrator.get_next_round_bucket(self.next_bucket)

    def compute_scorecard(self, model_name: str) -> Scorecard:
        """Return the errors of the calibration trials that are due, under `model_name`, beside the baselines'."""
        return self._model.calibrator.compute_scorecard(model_name)

    def _compute_forecast(self, rows: Ints, steps_ahead: Ints, level: float) -> tuple[PredictiveDistribution, Forecast]:
        """Return the distribution of the buckets `next_bucket + steps_ahead`, and its calibrated summary in views."""
        model = self._model
        context = model.create_context()
        bucket_times = model.create_bucket_times(model.next_bucket + steps_ahead)
        distribution = predict_distribution(context, rows, bucket_times)
        z_scores = model.calibrator.calibrate_z_scores(steps_ahead, level, model.config)
        return distribution, build_forecast(distribution, context, rows, bucket_times, z_scores)
