"""The model step: it closes buckets, updating the models of every series, and schedules their refits.

An impulse is a surge or drop of one series. A silence is a run of buckets that close as missing for the whole site. A
slice is the bounded work of one `run_slice`. The pool holds the seasonal factors that pages share.
"""

import numpy as np
import polars as pl

from pagecast.models.calendar import DAYS_PER_WEEK
from pagecast.models.config import AUTO, DAY_S, ESSF, ModelConfig
from pagecast.models.evaluation.calibration import Calibrator
from pagecast.models.features.extraction import ForecastContext
from pagecast.models.pooling.factors import REFIT_INTERVAL_DAYS, YEARLY_REFIT_MAX_AGE_DAYS, Pool
from pagecast.models.state import SITE_ROW
from pagecast.models.types import Ints, Records
from pagecast.models.update.bucket import close_buckets
from pagecast.models.update.outputs import BUCKET_SCORE, IMPULSE_EVENT
from pagecast.models.update.refit import apply_calendar_change, refit_series
from pagecast.models.update.site import SITE_STATUS
from pagecast.stream.core.buckets import Buckets
from pagecast.stream.core.holidays import list_holidays
from pagecast.stream.core.settings import Settings
from pagecast.stream.modeling.admission import RowAssignment
from pagecast.stream.modeling.blas import limit_blas_threads
from pagecast.stream.modeling.buffer import BucketBuffer
from pagecast.stream.modeling.series_table import SeriesTable

# The bounds of one slice of work.
MAX_UPDATES_PER_SLICE = 2_000_000
MAX_BUCKETS_PER_SLICE = 20_000
MAX_REFITS_PER_SLICE = 2_000
_BEFORE_ALL_BUCKETS = -(2**62)
_NO_SCORES = np.empty(0, BUCKET_SCORE)


class ModelStep:
    """Call `add_counts` and `schedule_close`, then `run_slice` while it `is_busy`. Read it through `ModelQuery`.

    Args:
        settings: The run's settings.
        detect_alarms: Whether to keep the alarms and sections that the alert step needs.

    Attributes:
        next_bucket: The first bucket that has not been closed.
        target_bucket: The buckets from `next_bucket` up to this one are scheduled to close; their counts are final.
        has_started: Whether any bucket with counts has been scheduled.
        publishes_periodically: Whether forecasts are requested before `target_bucket` is reached. If not, calibration
            trials that would expire by then are skipped.
        use_pool: Whether to fit the cross-series pool. A benchmark turns it off to measure its effect.
    """

    use_pool = True

    def __init__(self, settings: Settings, detect_alarms: bool = False) -> None:
        self.buckets = Buckets(settings.step_s, settings.timezone)
        self.config = _create_config(settings, detect_alarms)
        self.buffer = BucketBuffer()
        self.series = SeriesTable(self.config, settings.max_pages)
        self.calibrator = Calibrator(self.config)
        self.pool = Pool()
        self.site_status = np.zeros(1, SITE_STATUS)
        self.next_bucket = _BEFORE_ALL_BUCKETS
        self.target_bucket = _BEFORE_ALL_BUCKETS
        self.has_started = False
        self.publishes_periodically = False
        self._scheduled: RowAssignment | None = None
        self._scores = _NO_SCORES
        self._rows_to_refit: Ints = np.empty(0, np.int64)

    @property
    def is_silent(self) -> bool:
        """Whether the last closed bucket was missing for the whole site."""
        return bool(self.site_status["silent"][0] or self.buffer.is_missing(np.array([self.next_bucket - 1]))[0])

    @property
    def is_refitting(self) -> bool:
        """Whether a refit must finish before the next bucket closes."""
        return len(self._rows_to_refit) > 0

    @property
    def is_busy(self) -> bool:
        """Whether `run_slice` has work to do."""
        return self.next_bucket < self.target_bucket or self.is_refitting

    def change_settings(self, settings: Settings) -> None:
        """Apply the settings that may change under existing state: the page limit, calendar and false-alert rate.

        A changed calendar also updates the state of every series, and clears the pool's cache.
        """
        old_calendar = self.config.calendar
        self.series.max_pages = settings.max_pages
        self.config = _create_config(settings, self.config.false_alarm_rate > 0)
        if not np.array_equal(old_calendar, self.config.calendar):
            apply_calendar_change(self.series.state, self.config)
            self.pool.clear_cache()

    def add_counts(self, counts: pl.DataFrame) -> pl.DataFrame:
        """Buffer the `counts` of open buckets, and return the rest, which are late."""
        is_open = counts["bucket"] >= self.target_bucket
        self.buffer.add_counts(counts if is_open.all() else counts.filter(is_open))
        return counts.filter(~is_open)

    def mark_missing(self, buckets: range) -> None:
        """Make the open ones of `buckets` close as missing. Their counts must be removed before they are scheduled.

        This also drops the missing ranges that ended before the last closed bucket.
        """
        ranges = [(first, stop) for first, stop in self.buffer.missing_ranges if stop >= self.next_bucket]
        if buckets:
            ranges.append((max(buckets.start, self.target_bucket), buckets.stop))
        self.buffer.missing_ranges = ranges

    def schedule_close(self, stop_bucket: int) -> None:
        """Schedule the buckets before `stop_bucket` to close with their buffered counts. The step must not be busy.

        New pages get rows. The first counts start the model, and until then the buckets are skipped. A `stop_bucket` up
        to `target_bucket` does nothing.
        """
        if stop_bucket <= self.target_bucket:
            return
        counts = self.buffer.pop_before(stop_bucket)
        if self.has_started or len(counts):
            self._schedule_counts(counts, stop_bucket)
        else:
            self.next_bucket = stop_bucket
            self.target_bucket = stop_bucket

    def replace_unclosed_counts(self, counts: pl.DataFrame, target_bucket: int) -> None:
        """Replace the counts of all buckets from `next_bucket` on, and schedule those before `target_bucket`."""
        self.buffer.replace_counts(counts)
        self.target_bucket = self.next_bucket
        self.schedule_close(target_bucket)

    def close_and_score(self, counts: pl.DataFrame, stop_bucket: int) -> Records:
        """Close the buckets before `stop_bucket` now, with only `counts`, and return a `BUCKET_SCORE` for each row.

        The buffer is bypassed, and impulse events are discarded. If the model has not started, `counts` must have a
        row.
        """
        scheduled = self._schedule_counts(counts, stop_bucket)
        scores = np.empty(len(counts), BUCKET_SCORE)
        self._scores = scores
        self.run_until_idle()
        self._scores = _NO_SCORES
        if not isinstance(scheduled.order, slice):
            scores[scheduled.order] = scores.copy()
        return scores

    def run_slice(self, stop_bucket: int | None = None) -> Records:
        """Do a bounded amount of work: refit some series, or close some buckets before `stop_bucket`.

        Call it only while `is_busy`. A `stop_bucket` of None means `target_bucket`.

        Returns:
            An `IMPULSE_EVENT` record for each impulse or silence that started or ended.
        """
        if not self.is_refitting:
            return self._close_next_buckets(self.target_bucket if stop_bucket is None else stop_bucket)
        rows = self._rows_to_refit[:MAX_REFITS_PER_SLICE]
        refit_series(self.series.state, rows, self.config, self.create_context().pool)
        self._rows_to_refit = self._rows_to_refit[MAX_REFITS_PER_SLICE:]
        return np.empty(0, IMPULSE_EVENT)

    def run_until_idle(self) -> None:
        """Finish all scheduled work, discarding its impulse events."""
        while self.is_busy:
            self.run_slice()

    def find_resume_bucket(self) -> int:
        """Return `next_bucket` or, during a silence, the first scheduled bucket that has counts, else the target."""
        if not self.is_silent:
            return self.next_bucket
        buckets = self._scheduled.buckets if self._scheduled else np.empty(0)
        index = np.searchsorted(buckets, self.next_bucket)
        return int(buckets[index]) if index < len(buckets) else self.target_bucket

    def get_unclosed_counts(self) -> pl.DataFrame:
        """Return the counts of all buckets from `next_bucket` on, scheduled or open."""
        counts = self.buffer.get_counts()
        if self._scheduled:
            return pl.concat([self._scheduled.counts.filter(pl.col("bucket") >= self.next_bucket), counts])
        return counts

    def create_bucket_times(self, buckets: Ints) -> Records:
        """Return the `BUCKET_TIME` record, or calendar position, of each of `buckets`."""
        edges_s = self.buckets.get_start_times(buckets + np.array([[0], [1]]))
        local_starts_s, local_ends_s = self.buckets.to_local_times(edges_s)
        exposure = (edges_s[1] - edges_s[0]) / self.buckets.step_s
        return self.config.create_bucket_times(buckets, local_starts_s, local_ends_s, exposure)

    def create_context(self) -> ForecastContext:
        """Return everything that a forecast from `next_bucket` reads."""
        state = self.series.state
        factors = self.pool.get_factors(state, self._get_local_day(), self.config)
        return ForecastContext(state, self.config, self.next_bucket, factors)

    def _schedule_counts(self, counts: pl.DataFrame, stop_bucket: int) -> RowAssignment:
        """Schedule the buckets before `stop_bucket` to close with `counts`, and return the counts' row assignment.

        This allocates rows for new pages. The first call starts the model at the earliest bucket of `counts`.
        """
        if not self.has_started:
            self.has_started = True
            self.next_bucket = int(counts["bucket"].to_numpy().min())
            self.series.start_aggregate(SITE_ROW, self.next_bucket)
        self._scheduled = RowAssignment(counts, self.series)
        self.target_bucket = stop_bucket
        return self._scheduled

    def _close_next_buckets(self, stop_bucket: int) -> Records:
        """Close at least one bucket and none from `stop_bucket` on, and return the `IMPULSE_EVENT` records.

        This also admits new pages, queues due refits, expires calibration trials and, except in a silence, runs the
        periodic fits.
        """
        scheduled = self._scheduled
        assert scheduled is not None
        first_bucket = self.next_bucket
        max_bucket_count = min(MAX_UPDATES_PER_SLICE // len(self.series.names) + 1, MAX_BUCKETS_PER_SLICE)
        round_bucket = self.calibrator.get_next_round_bucket(self.find_resume_bucket())
        stop_bucket = min(stop_bucket, self.target_bucket, first_bucket + max_bucket_count, round_bucket)
        stop_bucket = scheduled.assign_rows(first_bucket, stop_bucket)
        state = self.series.state
        bucket_times = self.create_bucket_times(np.arange(first_bucket, stop_bucket))
        bucket_times["missing"] = self.buffer.is_missing(bucket_times["bucket"])
        events = np.empty(2 * len(state.series_summary) + 4096, IMPULSE_EVENT)
        closed_count, event_count = close_buckets(
            state,
            self.series.sections,
            self.site_status,
            self.config,
            bucket_times,
            np.searchsorted(scheduled.buckets, np.arange(first_bucket, stop_bucket + 1)),
            (scheduled.rows, scheduled.views),
            self._scores,
            events,
            (self.calibrator.slots["row"].copy(), self.calibrator.recent_views),
        )
        self.next_bucket += closed_count
        if self.next_bucket == self.target_bucket:
            self._scheduled = None
        if bucket_times["ends_day"][closed_count - 1] and self.site_status["refit_due"][0]:
            self._rows_to_refit = np.flatnonzero(state.daily["refit_due"])
        self.calibrator.expire_trials(self.next_bucket)
        if not self.is_silent:
            self._run_periodic_fits()
        return events[:event_count].copy()

    def _run_periodic_fits(self) -> None:
        """Start a calibration round if one is due. Before a round or a yearly refit, refit the pool if it is old."""
        is_round_due = self.next_bucket % self.calibrator.round_buckets == 0
        if self.use_pool and self.config.model in (AUTO, ESSF) and (is_round_due or self.is_refitting):
            today = self._get_local_day()
            max_age_days = YEARLY_REFIT_MAX_AGE_DAYS if self.is_refitting else REFIT_INTERVAL_DAYS
            if self.pool.get_age_days(today) >= max_age_days:
                with limit_blas_threads():
                    self.pool.refit_factors(self.series.state, today, self.config)
        if is_round_due:
            self.calibrator.start_round(self.series.state, self.next_bucket)
            if self.publishes_periodically or self.calibrator.is_round_relevant(self.next_bucket, self.target_bucket):
                context = self.create_context()
                trial_buckets = self.calibrator.select_target_buckets(self.next_bucket)
                self.calibrator.add_trials(context, self.create_bucket_times(trial_buckets))

    def _get_local_day(self) -> int:
        """Return the local date of `next_bucket`, in days since 1970."""
        return int(self.buckets.to_local_times(self.buckets.get_start_times(np.array(self.next_bucket)))) // DAY_S


def _create_config(settings: Settings, detect_alarms: bool) -> ModelConfig:
    """Derive the kernels' constants from `settings`. Without `detect_alarms`, the false-alarm rate is 0."""
    holidays = list_holidays(settings.holidays) if settings.holidays else ()
    config = ModelConfig.from_step(settings.step_s, settings.model, [*holidays, *settings.events])
    false_alerts_per_week = settings.false_alerts if detect_alarms else 0.0
    return config._replace(false_alarm_rate=false_alerts_per_week / (DAYS_PER_WEEK * config.buckets_per_day))
