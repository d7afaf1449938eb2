"""The state of all series and sections, as arrays with one row each.

The field names of `State` and `SectionState` are snapshot keys, and the record layouts are the snapshot format.
"""

from typing import NamedTuple

import numpy as np

from pagecast.models.components import daily, profiles, recurrence, repair, residuals
from pagecast.models.config import ModelConfig
from pagecast.models.detection import aggregates, alarms, impulses
from pagecast.models.estimators import holt_winters, kalman
from pagecast.models.types import Floats, Ints, Records, create_record_dtype

SITE_ROW = 0  # the total of the whole site
OTHER_ROW = 1  # the sum of the pages that have no row of their own

SERIES_SUMMARY = create_record_dtype(
    first_bucket="i8",  # first bucket of the series; also distinguishes successive pages in one row
    last_active_bucket="i8",  # last bucket with views
    observed_buckets="i4",  # count of the buckets that were not missing
    active_buckets="i4",  # count of the buckets with views
    total_views="f8",  # over all buckets
    views="f8",  # in the last closed bucket; NaN if missing
    expected="f8",  # median forecast for that bucket, in views
    variance="f4",  # of that forecast in log(1 + views), scaled so that a normal 80% interval covers 80%
    score="f4",  # that bucket's error in standard deviations
    name_hash="u4",  # hash of the page's name, which staggers the publication of forecasts
    section="i2",  # row in `SectionState`, or `aggregates.NO_SECTION`
    in_use="?",  # the row holds a series
    has_fractional_views="?",  # some bucket had views that were not an integer
)


class State(NamedTuple):
    """The state of all series. Each array has shape (rows,) unless noted."""

    series_summary: Records  # `SERIES_SUMMARY`
    holt_winters: Records  # `holt_winters.STATE`
    season: Floats  # Holt-Winters seasonal effects, shape (rows, season_length)
    recurring_impulses: Records  # `recurrence.STATE`
    repair: Records  # `repair.STATE`
    residuals: Records  # `residuals.STATE`
    profiles: Records  # `profiles.STATE`
    hourly_profiles: Records  # `profiles.HOUR`, shape (rows, hour_slot_count)
    impulses: Records  # `impulses.STATE`
    impulse_log: Records  # `impulses.LOG_ENTRY`, shape (rows, LOG_LENGTH)
    daily: Records  # `daily.STATE`
    daily_history: Records  # `daily.HISTORY`
    kalman: Records  # `kalman.STATE`
    alarms: Records  # `alarms.STATE`

    @classmethod
    def create_empty(cls, row_count: int, config: ModelConfig) -> State:
        """Return the initial, all-zero state of `row_count` series."""
        return cls(
            series_summary=np.zeros(row_count, SERIES_SUMMARY),
            holt_winters=np.zeros(row_count, holt_winters.STATE),
            season=np.zeros((row_count, config.season_length), np.float32),
            recurring_impulses=np.zeros(row_count, recurrence.STATE),
            repair=np.zeros(row_count, repair.STATE),
            residuals=np.zeros(row_count, residuals.STATE),
            profiles=np.zeros(row_count, profiles.STATE),
            hourly_profiles=np.zeros((row_count, config.hour_slot_count), profiles.HOUR),
            impulses=np.zeros(row_count, impulses.STATE),
            impulse_log=np.zeros((row_count, impulses.LOG_LENGTH), impulses.LOG_ENTRY),
            daily=np.zeros(row_count, daily.STATE),
            daily_history=np.zeros(row_count, daily.HISTORY),
            kalman=np.zeros(row_count, kalman.STATE),
            alarms=np.zeros(row_count, alarms.STATE),
        )

    def select_rows(self, rows: Ints | slice) -> State:
        """Return the state of `rows`: a view for a slice, and a copy for an index array."""
        return State._make(array[rows] for array in self)

    def assign_rows(self, rows: Ints | slice, source: State) -> None:
        """Overwrite `rows` of every array with `source`, which has as many rows, or one row to broadcast."""
        for array, values in zip(self, source, strict=True):
            array[rows] = values


class SectionState(NamedTuple):
    """The state of all sections. Each array has shape (sections,), and row `aggregates.NO_SECTION` is unused."""

    sums: Records  # `aggregates.SUMS`
    residuals: Records  # `residuals.STATE`
    alarms: Records  # `alarms.STATE`

    @classmethod
    def create_empty(cls, row_count: int) -> SectionState:
        """Return the initial, all-zero state of `row_count` sections."""
        return cls(
            sums=np.zeros(row_count, aggregates.SUMS),
            residuals=np.zeros(row_count, residuals.STATE),
            alarms=np.zeros(row_count, alarms.STATE),
        )
