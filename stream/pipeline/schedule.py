"""Which forecasts are published, and when. Forecasts are large, so most pages' are published seldom."""

import numpy as np

from pagecast.models.state import SITE_ROW
from pagecast.models.types import Ints
from pagecast.stream.core.batches import NO_TIME
from pagecast.stream.core.outputs import PageForecast, compute_id
from pagecast.stream.core.ranking import find_top_indices
from pagecast.stream.core.settings import DAY_S, DEFAULT_LEVEL, HOUR_S, Settings, format_duration
from pagecast.stream.modeling.query import ModelQuery
from pagecast.stream.state.schema import StoredStruct

BUSIEST_PAGE_COUNT = 1000  # These are published every period, and the rest daily.
MAX_VALUES_PER_SLICE = 250_000
FORECAST_VALUES_PER_SECOND = 120_000  # about a third of what one core can forecast
PAGE_OVERHEAD_VALUES = 40  # the fixed cost of forecasting a page, in values
_MAX_LOOKAHEAD_BUCKETS = 10_000


class ScheduleState(StoredStruct):
    """What a `PublishScheduler` stores.

    Attributes:
        complete_bucket: The input has been declared complete before this bucket.
        all_published_bucket: The bucket at which every page was last published because the input was complete.
    """

    complete_bucket: int = NO_TIME
    all_published_bucket: int = NO_TIME


class PublishScheduler:
    """Keeps the queue of rows whose forecast from the next bucket is yet to be published.

    Event time is divided into periods of `--publish-every`, or else of an hour or one step, whichever is longer.
    """

    def __init__(self, query: ModelQuery, settings: Settings) -> None:
        self.settings = settings
        self.state = ScheduleState()
        self.pending_rows: Ints = np.empty(0, np.int64)
        self._query = query

    @property
    def _period_s(self) -> int:
        """The interval between periodic publications, in seconds of event time."""
        return max(self.settings.publish_every_s or HOUR_S, self.settings.step_s)

    def observe_complete_time(self, complete_s: int) -> None:
        """Note that the input is complete before the Unix time `complete_s`, unless that is `NO_TIME`."""
        if complete_s != NO_TIME:
            self.state.complete_bucket = max(self.state.complete_bucket, self._query.buckets.get_bucket(complete_s))

    def find_next_period_start(self, after_bucket: int) -> int:
        """Return the first bucket past `after_bucket` that starts a period, or an earlier one if that is far off."""
        lookahead = min(self._period_s // self.settings.step_s, _MAX_LOOKAHEAD_BUCKETS)
        candidates = np.arange(after_bucket, after_bucket + 2 + lookahead)
        boundaries = np.flatnonzero(np.diff(self._get_periods(candidates)))
        return int(candidates[boundaries[0] + 1] if len(boundaries) else candidates[-1])

    def enqueue_periodic_rows(self) -> None:
        """Replace the queue with the rows that are due, now that a bucket has closed."""
        self.pending_rows = self._find_periodic_rows()

    def enqueue_all_if_complete(self, is_live: bool) -> None:
        """Queue every row if the closed buckets are exactly those declared complete, and no more are scheduled.

        It sets `all_published_bucket`, and does nothing under `--publish-every`. On a live source it is rate-limited,
        omits the periodically due rows, and is skipped if it would delay the next bucket.
        """
        query = self._query
        settings = self.settings
        if settings.publish_every_s or not query.has_started or query.next_bucket != self.state.complete_bucket:
            return
        value_count = query.row_count * (settings.effective_horizon + PAGE_OVERHEAD_VALUES)
        if is_live and value_count > FORECAST_VALUES_PER_SECOND * settings.step_s:
            return
        rows = query.list_rows()
        min_interval_s = 1
        if is_live:
            min_interval_s = HOUR_S if len(rows) <= BUSIEST_PAGE_COUNT else DAY_S
        if (query.next_bucket - self.state.all_published_bucket) * settings.step_s >= min_interval_s:
            self.state.all_published_bucket = query.next_bucket
            periodic_rows = self._find_periodic_rows() if is_live else rows[:0]
            self.pending_rows = np.union1d(self.pending_rows, np.setdiff1d(rows, periodic_rows))

    def pop_rows(self) -> Ints:
        """Remove and return as many queued rows as one slice of work may forecast."""
        row_count = MAX_VALUES_PER_SLICE // self.settings.effective_horizon + 1
        rows, self.pending_rows = np.split(self.pending_rows, [row_count])
        return rows

    def _find_periodic_rows(self) -> Ints:
        """Return the rows that are due if the next bucket starts a period: the busiest, and a share of the others.

        All rows are due under `--publish-every`, and none after a bucket that was missing for the whole site.
        """
        query = self._query
        previous_period, period = self._get_periods(np.array([query.next_bucket - 1, query.next_bucket]))
        if previous_period == period or query.is_silent:  # Missing buckets do not change a forecast.
            return np.empty(0, np.int64)
        rows = query.list_rows()
        if self.settings.publish_every_s or len(rows) <= BUSIEST_PAGE_COUNT:
            return rows
        periods_per_day = DAY_S // self._period_s
        is_due = (query.get_name_hashes(rows) % periods_per_day == period % periods_per_day) | (rows == SITE_ROW)
        is_due[find_top_indices(query.get_levels(rows), BUSIEST_PAGE_COUNT)] = True
        due_rows: Ints = rows[is_due]
        return due_rows

    def _get_periods(self, buckets: Ints) -> Ints:
        """Return the number of the period in which each of `buckets` starts."""
        if self._period_s == self.settings.step_s:
            return buckets
        return self._query.buckets.to_local_times(self._query.buckets.get_start_times(buckets)) // self._period_s


def create_forecast_records(
    query: ModelQuery, settings: Settings, rows: Ints, level: float = DEFAULT_LEVEL
) -> list[PageForecast]:
    """Return the output record of each of `rows`, over the horizon of `settings`, with a `level` percent interval."""
    arrays = [views.round(3) for views in query.forecast_views(rows, settings.effective_horizon, level)]
    json_level = int(level) if level == int(level) else level
    start = query.buckets.format_bucket(query.next_bucket)
    step = format_duration(settings.step_s)
    model = settings.model
    return [
        PageForecast(compute_id("forecast", page, start, step, model), page, start, step, model, json_level, *views)
        for page, *views in zip(query.get_names(rows), *arrays, strict=True)
    ]
