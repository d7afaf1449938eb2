"""Closing buckets for a whole site, in two stages.

1. `update_series` updates the pages. Each is independent of the others, and none reads an aggregate.
2. `update_aggregates` updates the site's total and the sections. It reads no page's state.

The hand-over between them is a `SeriesTotals` and the sections' `sums`, both of which are additive over pages.

A silence is a run of buckets that are missing for the whole site; `site.update_silence` decides it.
"""

import math
from typing import NamedTuple

import numpy as np

from pagecast.models import calendar, prediction
from pagecast.models.components import residuals
from pagecast.models.config import ModelConfig
from pagecast.models.detection import aggregates, alarms, detector, impulses
from pagecast.models.estimators import kalman
from pagecast.models.jit import inline, kernel
from pagecast.models.state import SITE_ROW, SectionState, State
from pagecast.models.types import Floats, Ints, Record, Records
from pagecast.models.update import outputs, series, site

PREFETCH_MIN_ROWS = 500  # a state with no more rows than this stays in the CPU cache
PREFETCH_DISTANCE = 6  # in rows


class SeriesTotals(NamedTuple):
    """What the update of the pages hands over to that of the aggregates, for one bucket."""

    views: float  # sum over the pages, with the mean forecast in place of a missing value
    page_count: int  # pages updated
    refit_due: bool  # some page must be refitted before the next bucket
    alarm_changed: bool  # some page's alarm opened, closed or escalated


@kernel
def close_buckets(
    state: State,
    sections: SectionState,
    site_status: Records,
    config: ModelConfig,
    bucket_times: Records,
    offsets: Ints,
    counts: tuple[Ints, Floats],
    scores: Records,
    events: Records,
    panel: tuple[Ints, Floats],
) -> tuple[int, int]:
    """Close consecutive buckets: update every series and section with its views.

    It returns early after a bucket in which a refit falls due or an alarm changes, so that the caller sees the state of
    that bucket, and before `events` could overflow.

    Args:
        state: State of all series; modified.
        sections: State of all sections; modified.
        site_status: `site.SITE_STATUS` records, shape (1,); modified.
        config: Constants of the step and the model.
        bucket_times: `BUCKET_TIME` records of the buckets, in ascending order.
        offsets: Bucket i has the `counts` from offsets[i] to offsets[i + 1].
        counts: Parallel arrays of rows and views. A row with no entry had 0 views; one with only NaN is missing.
        scores: Output: a `BUCKET_SCORE` record for each entry of `counts`. Pass an empty array to skip them.
        events: Output: `IMPULSE_EVENT` records. Closing a bucket needs room for 2 x rows + 1.
        panel: Rows whose views to record, and a ring buffer for them, shape (buckets, len(rows)); or `NO_PANEL`.

    Returns:
        The number of buckets closed, and the number of events written.
    """
    rows, views = counts
    status = site_status[0]
    row_count = len(state.series_summary)
    views_by_row = np.empty(row_count)
    kalman_gain = np.empty(kalman.STATE_SIZE)
    event_count = 0
    for index in range(len(bucket_times)):
        if len(events) - event_count < 2 * row_count + 1:
            return index, event_count
        bucket_time = bucket_times[index]
        start = offsets[index]
        stop = offsets[index + 1]
        was_silent = status.silent
        status.alarm_changed = False
        continues_gap = was_silent or (bucket_time.missing and index > 0 and bucket_times[index - 1].missing)
        if continues_gap and start == stop and not bucket_time.ends_day:
            outputs.record_panel(panel, state, bucket_time.bucket, False)
            continue  # A long gap costs one pass over the rows per day.
        has_observations = _sum_views_by_row(rows[start:stop], views[start:stop], views_by_row)
        if not bucket_time.missing:
            site.update_silence(state, status, bucket_time, config, has_observations, stop > start)
        is_missing = status.silent or bucket_time.missing

        false_alarm_rate = site.get_page_false_alarm_rate(config, status)
        totals, event_count = update_series(
            state,
            sections.sums,
            bucket_time,
            config,
            views_by_row,
            is_missing,
            false_alarm_rate,
            events,
            event_count,
            kalman_gain,
        )
        event_count = update_aggregates(
            state,
            sections,
            status,
            bucket_time,
            config,
            totals,
            is_missing,
            was_silent,
            events,
            event_count,
            kalman_gain,
        )

        outputs.record_panel(panel, state, bucket_time.bucket, True)
        if len(scores):
            for entry in range(start, stop):
                outputs.write_score(scores[entry], state, rows[entry])
        if status.refit_due or status.alarm_changed:
            return index + 1, event_count
    return len(bucket_times), event_count


@inline
def update_series(
    state: State,
    section_sums: Records,
    bucket_time: Record,
    config: ModelConfig,
    views_by_row: Floats,
    is_missing: bool,
    false_alarm_rate: float,
    events: Records,
    event_count: int,
    kalman_gain: Floats,
) -> tuple[SeriesTotals, int]:
    """Close one bucket for every page, including `OTHER_ROW`, and add up what the aggregates need.

    Args:
        state: State of all series; every row but `SITE_ROW` is modified.
        section_sums: `aggregates.SUMS` records by section; each page is added to that of its section.
        bucket_time: `BUCKET_TIME` record of the bucket.
        config: Constants of the step and the model.
        views_by_row: Views in the bucket, shape (rows,); NaN where missing.
        is_missing: Whether the bucket is missing for the whole site.
        false_alarm_rate: Allowed false alarms per bucket for each page.
        events: Output buffer of `IMPULSE_EVENT` records.
        event_count: Number of records already in `events`.
        kalman_gain: Scratch, shape (kalman.STATE_SIZE,).

    Returns:
        The hand-over to `update_aggregates`, and the new number of records in `events`.
    """
    row_count = len(state.series_summary)
    total_views = 0.0
    page_count = 0
    any_refit_due = False
    any_alarm_changed = False
    for row in range(SITE_ROW + 1, row_count):
        if row_count > PREFETCH_MIN_ROWS and row + PREFETCH_DISTANCE < row_count:
            series.prefetch_row(state, row + PREFETCH_DISTANCE, bucket_time, config)
        summary = state.series_summary[row]
        if not _has_started(summary, bucket_time.bucket):
            continue
        views = math.nan if is_missing else views_by_row[row]
        refit_due, alarm_changed, event_count = _update_row(
            state,
            row,
            section_sums,
            bucket_time,
            config,
            views,
            is_missing,
            false_alarm_rate,
            events,
            event_count,
            kalman_gain,
        )
        page_count += 1
        any_refit_due |= refit_due
        any_alarm_changed |= alarm_changed
        if not math.isnan(views):
            total_views += views
        elif not math.isnan(summary.expected):
            total_views += summary.expected + (1 + summary.expected) * residuals.compute_skew(state.residuals[row])
    return SeriesTotals(total_views, page_count, any_refit_due, any_alarm_changed), event_count


@inline
def update_aggregates(
    state: State,
    sections: SectionState,
    site_status: Record,
    bucket_time: Record,
    config: ModelConfig,
    totals: SeriesTotals,
    is_missing: bool,
    was_silent: bool,
    events: Records,
    event_count: int,
    kalman_gain: Floats,
) -> int:
    """Close one bucket for the site's total and the sections, and report the start or end of a silence.

    Args:
        state: State of all series; only `SITE_ROW` is read and modified.
        sections: State of all sections, with the pages added to its `sums`; modified.
        site_status: `site.SITE_STATUS` record; its counts and flags are set for this bucket.
        bucket_time: `BUCKET_TIME` record of the bucket.
        config: Constants of the step and the model.
        totals: The result of `update_series` for this bucket.
        is_missing: Whether the bucket is missing for the whole site.
        was_silent: Whether the site was silent before this bucket.
        events: Output buffer of `IMPULSE_EVENT` records.
        event_count: Number of records already in `events`.
        kalman_gain: Scratch, shape (kalman.STATE_SIZE,).

    Returns:
        The new number of records in `events`.
    """
    site_status.page_count = totals.page_count
    site_status.refit_due = totals.refit_due
    site_status.alarm_changed = totals.alarm_changed
    summary = state.series_summary[SITE_ROW]
    if _has_started(summary, bucket_time.bucket):
        views = math.nan if is_missing else totals.views
        false_alarm_rate = site.get_site_false_alarm_rate(config)
        refit_due, alarm_changed, event_count = _update_row(
            state,
            SITE_ROW,
            sections.sums,
            bucket_time,
            config,
            views,
            is_missing,
            false_alarm_rate,
            events,
            event_count,
            kalman_gain,
        )
        site_status.refit_due |= refit_due
        site_status.alarm_changed |= alarm_changed
    if config.false_alarm_rate:
        _update_sections(sections, site_status, bucket_time, config)
        site_status.alarm_changed |= site_status.silent != was_silent
        if site_status.silent:
            alarms.record_silence(state.alarms[SITE_ROW], not was_silent, state.holt_winters[SITE_ROW].level)
    if site_status.silent != was_silent:
        status = impulses.STARTED if site_status.silent else impulses.ENDED
        outputs.write_event(events[event_count], bucket_time.bucket, SITE_ROW, outputs.SILENCE, status, summary)
        event_count += 1
    return event_count


@kernel
def detect_early_surges(
    state: State,
    site_status: Records,
    config: ModelConfig,
    bucket_times: Records,
    views: Floats,
    expected_views: Floats,
) -> bool:
    """Open a surge alarm on each series whose views so far in the open bucket already exceed its threshold.

    A series with under two seasonal cycles of observations gets no alarm.

    Args:
        state: State of all series; only its alarms are modified.
        site_status: `site.SITE_STATUS` records, shape (1,).
        config: Constants of the step and the model.
        bucket_times: `BUCKET_TIME` record of the open bucket, shape (1,).
        views: Views so far, shape (rows,).
        expected_views: Output: median forecast for the whole bucket, shape (rows,). Rows with no observation yet are
            left unchanged.

    Returns:
        Whether any alarm opened.
    """
    bucket_time = bucket_times[0]
    page_rate = site.get_page_false_alarm_rate(config, site_status[0])
    any_opened = False
    for row in range(len(views)):
        observation_count = state.holt_winters[row].observation_count
        if observation_count > 0:
            observation = prediction.build_observation(state, row, bucket_time, config, views[row])
            expected_views[row] = observation.expected_views * bucket_time.exposure
            if views[row] > expected_views[row] and observation_count >= 2 * config.cycle_length:
                rate = site.get_site_false_alarm_rate(config) if row == SITE_ROW else page_rate
                any_opened |= detector.detect_early_surge(state.alarms[row], config, observation, rate)
    return any_opened


@inline
def _update_row(
    state: State,
    row: int,
    section_sums: Records,
    bucket_time: Record,
    config: ModelConfig,
    views: float,
    is_missing: bool,
    false_alarm_rate: float,
    events: Records,
    event_count: int,
    kalman_gain: Floats,
) -> tuple[bool, bool, int]:
    """Close one bucket for one series: update its estimators and its detector, and write its impulse events.

    Args:
        state: State of all series; modified.
        row: Row of the series.
        section_sums: `aggregates.SUMS` records by section; the series is added to that of its section, if any.
        bucket_time: `BUCKET_TIME` record of the bucket.
        config: Constants of the step and the model.
        views: Views in the bucket; NaN if missing.
        is_missing: Whether the bucket is missing for the whole site.
        false_alarm_rate: Allowed false alarms per bucket for this detector.
        events: Output buffer of `IMPULSE_EVENT` records.
        event_count: Number of records already in `events`.
        kalman_gain: Scratch, shape (kalman.STATE_SIZE,).

    Returns:
        Whether a refit is due, whether the alarm changed, and the new number of records in `events`.
    """
    summary = state.series_summary[row]
    if is_missing:
        state.residuals[row].residual_ewma = 0
    previous_sign = state.impulses[row].sign
    observation = prediction.build_observation(state, row, bucket_time, config, views)
    status = series.observe_bucket(state, row, bucket_time, config, views, observation)
    sign = state.impulses[row].sign
    alarm_changed = False
    if config.false_alarm_rate and not math.isnan(summary.score) and status != series.MODEL_CORRECTED:
        level_shifted = status == impulses.SHIFTED
        alarm_changed = detector.update_detector(
            state.alarms[row], config, observation, false_alarm_rate, level_shifted
        )
        if summary.section != aggregates.NO_SECTION:
            aggregates.add_page(section_sums[summary.section], views, summary.expected, observation.prior_variance)
    if status == impulses.ENDED or status == impulses.SHIFTED:
        outputs.write_event(events[event_count], bucket_time.bucket, row, previous_sign, status, summary)
        event_count += 1
    if sign != 0 and sign != previous_sign:
        outputs.write_event(events[event_count], bucket_time.bucket, row, sign, impulses.STARTED, summary)
        event_count += 1
    refit_due = bucket_time.ends_day and series.close_day(state, row, bucket_time, config, kalman_gain)
    return refit_due, alarm_changed, event_count


@inline
def _update_sections(sections: SectionState, site_status: Record, bucket_time: Record, config: ModelConfig) -> None:
    """Run every section's detector on its summed bucket, and update `site_status.section_count` and `alarm_changed`."""
    false_alarm_rate = site.get_section_false_alarm_rate(config, site_status)
    surge_allowed = not calendar.get_day(config.calendar, bucket_time.day).is_event
    site_status.section_count = 0
    for row in range(aggregates.NO_SECTION + 1, len(sections.sums)):
        site_status.section_count += sections.sums[row].page_count > 1
        site_status.alarm_changed |= aggregates.update_section(
            sections.sums[row], sections.residuals[row], sections.alarms[row], config, false_alarm_rate, surge_allowed
        )


@inline
def _has_started(summary: Record, bucket: int) -> bool:
    """Return whether the row of a `SERIES_SUMMARY` record holds a series that starts at or before `bucket`."""
    return bool(summary.in_use and summary.first_bucket <= bucket)


@inline
def _sum_views_by_row(rows: Ints, views: Floats, views_by_row: Floats) -> bool:
    """Add up one bucket's counts by row, and return whether any count was not NaN.

    Args:
        rows: Row of each count.
        views: Views of each count; NaN for a null.
        views_by_row: Output, shape (rows,): 0 for a row with no counts, and NaN for one with only nulls.
    """
    for row in range(len(views_by_row)):
        views_by_row[row] = 0
    for index in range(len(rows)):
        if math.isnan(views[index]):
            views_by_row[rows[index]] = math.nan
    has_observations = False
    for index in range(len(rows)):
        if not math.isnan(views[index]):
            subtotal = views_by_row[rows[index]]
            views_by_row[rows[index]] = views[index] + (0.0 if math.isnan(subtotal) else subtotal)
            has_observations = True
    return has_observations
