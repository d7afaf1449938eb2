"""Effects of holidays, events, and peaks that recur on the same date each month or year.

An effect is computed on demand from the stored daily values. It needs no state of its own, and an event that is
declared after it happened is still learned.

An included day is one that updated the estimators: it was neither missing, an impulse, nor a calendar effect.
"""

import math

from pagecast.models import calendar
from pagecast.models.components import daily
from pagecast.models.jit import inline
from pagecast.models.types import Floats, Record, Records

MAX_OCCURRENCES = 4  # earlier occurrences of an event that are averaged
BASELINE_DAYS = 10  # included days that form the baseline of a past day
BASELINE_RADIUS_DAYS = 45  # they lie within this distance of it


@inline
def compute_past_excess(history: Record, season: Floats, today: int, day: int) -> float:
    """Return how far a past day lay above the mean of the nearest included days, with weekday effects removed.

    Args:
        history: `daily.HISTORY` record of the series.
        season: Season vector of the series, shape (season_length,).
        today: The open day, in days since 1970.
        day: The past day, likewise.

    Returns:
        The difference in log(1 + views); NaN if the day is not stored or has no baseline.
    """
    if not today - daily.HISTORY_DAYS <= day < today:
        return math.nan
    total = 0.0
    count = 0
    for step in range(2, 2 * BASELINE_RADIUS_DAYS):
        neighbor = day + (step // 2 if step % 2 else -(step // 2))  # offsets -1, +1, -2, +2, ...
        if today - daily.HISTORY_DAYS <= neighbor < today and daily.is_included(history, neighbor):
            total += daily.get_value(history, neighbor) - season[calendar.get_weekday(neighbor)]
            count += 1
            if count == BASELINE_DAYS:
                break
    if count == 0:
        return math.nan
    return float(daily.get_value(history, day) - season[calendar.get_weekday(day)] - total / count)


@inline
def estimate_effect(daily_state: Record, history: Record, season: Floats, calendar_table: Records, day: int) -> float:
    """Return the effect expected on `day` from earlier occurrences of its event, or from a monthly or yearly peak.

    Args:
        daily_state: `daily.STATE` record of the series.
        history: `daily.HISTORY` record of the series.
        season: Season vector of the series, shape (season_length,).
        calendar_table: From `calendar.build_table`.
        day: The target day, in days since 1970.

    Returns:
        The effect in log(1 + views); 0 on an ordinary day.
    """
    if not calendar.get_day(calendar_table, day).is_event:
        monthly_peak = _estimate_recurring_peak(daily_state, history, season, calendar_table, day, True)
        if monthly_peak != 0:
            return monthly_peak
        return _estimate_recurring_peak(daily_state, history, season, calendar_table, day, False)
    total = 0.0
    count = 0
    past_day = day
    while count < MAX_OCCURRENCES:
        lag_days = int(calendar.get_day(calendar_table, past_day).event_lag_days)
        past_day -= lag_days
        if lag_days == 0 or past_day < daily_state.current_day - daily.HISTORY_DAYS:
            break
        excess = compute_past_excess(history, season, daily_state.current_day, past_day)
        if not math.isnan(excess):
            total += excess
            count += 1
    if count == 0:
        return 0.0
    mean = total / count  # Most events do not affect most pages, so an effect within the noise is shrunk to 0.
    return float(mean**3 / (mean * mean + 2 * daily_state.mean_squared_error / count + 1e-9))


@inline
def get_event_correction(daily_state: Record, calendar_table: Records, day: int) -> float:
    """Return the correction in log(1 + views) learned during the event in progress; 0 if it ends before `day`.

    Args:
        daily_state: `daily.STATE` record of the series.
        calendar_table: From `calendar.build_table`.
        day: The target day, in days since 1970.
    """
    if daily_state.event_correction != 0:
        for event_day in range(daily_state.current_day, day + 1):
            if not calendar.get_day(calendar_table, event_day).continues_event:
                return 0.0
    return float(daily_state.event_correction)


@inline
def _estimate_recurring_peak(
    daily_state: Record, history: Record, season: Floats, calendar_table: Records, day: int, monthly: bool
) -> float:
    """Return the smallest of the impulses on the same date as `day` in the last three months, or two years.

    Args:
        daily_state: `daily.STATE` record of the series.
        history: `daily.HISTORY` record of the series.
        season: Season vector of the series, shape (season_length,).
        calendar_table: From `calendar.build_table`.
        day: The target day, in days since 1970.
        monthly: Whether to look back by months instead of years.

    Returns:
        The effect in log(1 + views); 0 unless each of those dates had a significant impulse of similar size.
    """
    today = daily_state.current_day
    smallest = 0.0
    for _ in range(3 if monthly else 2):
        if monthly:
            day = calendar.find_previous_day_of_month(calendar_table, day, today)
        else:
            day = calendar.find_previous_date(calendar_table, day, today)
        if not daily.is_excluded(history, day) or calendar.get_day(calendar_table, day).is_event:
            return 0.0
        excess = compute_past_excess(history, season, today, day)
        is_significant = excess * excess > 4 * daily_state.mean_squared_error
        if not (is_significant and (smallest == 0 or 0.4 < excess / smallest < 2.5)):
            return 0.0
        if smallest == 0 or abs(excess) < abs(smallest):
            smallest = excess
    return smallest
