"""The calendar table: for each day, its day of the year, its events, and the lags to comparable earlier days.

The Gregorian calendar repeats after 400 years, so the table has that length and is indexed by day modulo `CYCLE_DAYS`.
"""

from collections import defaultdict
from collections.abc import Iterable
from functools import cache

import numpy as np

from pagecast.models.jit import inline
from pagecast.models.types import Record, Records, create_record_dtype

DAYS_PER_WEEK = 7
DAYS_PER_YEAR = 365  # without the leap day
CYCLE_DAYS = 146_097  # days in 400 years
MAX_EVENT_LAG_DAYS = 30_000  # keeps `event_lag_days` within 16 bits

CALENDAR_DAY = create_record_dtype(
    day_of_year="i2",  # 0 to 364; 29 February shares the index of the 28th, so that later dates keep theirs
    month_lag_days="i2",  # lag to the same day of an earlier month; the last day of a month maps to a last day
    year_lag_days="i2",  # lag to the same date of the previous year
    event_lag_days="i2",  # lag to the same day of this event's previous occurrence, or 0
    is_event="?",  # a holiday, or one of the user's events
    continues_event="?",  # part of the same occurrence as the previous day
)
type CalendarEvent = tuple[str, int, int]  # name, first day and last day of one occurrence, in days since 1970


@inline
def get_day(calendar_table: Records, day: int) -> Record:
    """Return the `CALENDAR_DAY` record of `day`, in days since 1970."""
    return calendar_table[day % CYCLE_DAYS]


@inline
def get_weekday(day: int) -> int:
    """Return the weekday of `day`, in days since 1970. Monday is 0."""
    return (day + 3) % DAYS_PER_WEEK


@inline
def find_previous_date(calendar_table: Records, day: int, today: int) -> int:
    """Return the latest day before both `day` and `today` with the month and day of `day`, all in days since 1970."""
    day -= int(get_day(calendar_table, day).year_lag_days)
    while day >= today:
        day -= int(get_day(calendar_table, day).year_lag_days)
    return int(day)


@inline
def find_previous_day_of_month(calendar_table: Records, day: int, today: int) -> int:
    """Return the latest day before both `day` and `today` with `day`'s day of the month, all in days since 1970."""
    if day >= today + 2 * DAYS_PER_YEAR:
        day = find_previous_date(calendar_table, day, today + 2 * DAYS_PER_YEAR)
    day -= int(get_day(calendar_table, day).month_lag_days)
    while day >= today:
        day -= int(get_day(calendar_table, day).month_lag_days)
    return int(day)


def build_table(events: Iterable[CalendarEvent] = ()) -> Records:
    """Build the calendar table with the days of `events` marked.

    Args:
        events: Occurrences of holidays and events. Where two overlap, the day belongs to the shorter one.

    Returns:
        `CALENDAR_DAY` records, shape (CYCLE_DAYS,). Do not modify them: the table without events is shared.
    """
    occurrences = sorted(set(events), key=lambda event: (event[1], event))
    if not occurrences:
        return _build_base_table()
    longest_first = sorted(occurrences, key=lambda event: event[1] - event[2])
    event_by_day = {day: event for event in longest_first for day in range(event[1], event[2] + 1)}
    table = _build_base_table().copy()
    latest_days = defaultdict[str, dict[int, int]](dict)  # by event name, then by offset within an occurrence
    for event in occurrences:
        name, first_day, last_day = event
        event_days = [day for day in range(first_day, last_day + 1) if event_by_day[day] == event]
        day_by_offset = latest_days[name]
        for day in event_days:
            previous_day = day_by_offset.get(day - first_day) or day_by_offset.get(max(day_by_offset, default=0), day)
            lag_days = day - previous_day
            table["is_event"][day] = True
            table["continues_event"][day] = event_by_day.get(day - 1) == event
            table["event_lag_days"][day] = lag_days if 0 < lag_days < MAX_EVENT_LAG_DAYS else 0
        day_by_offset.update({day - first_day: day for day in event_days})
    return table


@cache
def _build_base_table() -> Records:
    """Build the 400-year table of `CALENDAR_DAY` records with no events. The result is cached."""
    month_starts = np.arange(400 * 12 + 1).astype("datetime64[M]").astype("datetime64[D]").astype(np.int32)
    month_lengths = np.diff(month_starts)
    month_of_year = np.arange(400 * 12) % 12
    day_of_month = np.arange(CYCLE_DAYS, dtype=np.int32) - np.repeat(month_starts[:-1], month_lengths)
    # For each day: the length of its month, and of the months 1, 2 and 12 before it.
    length, length_1, length_2, length_12 = (
        np.repeat(np.roll(month_lengths, lag), month_lengths) for lag in (0, 1, 2, 12)
    )
    year_lengths = sum(np.roll(month_lengths, lag) for lag in range(1, 13))
    common_year_day = np.minimum(day_of_month, np.repeat(month_lengths[month_of_year], month_lengths) - 1)
    mid_month_lag = np.where(day_of_month < length_1 - 1, length_1, length_1 + length_2)
    table = np.zeros(CYCLE_DAYS, CALENDAR_DAY)
    table["day_of_year"] = np.repeat(month_starts[month_of_year], month_lengths) + common_year_day
    table["month_lag_days"] = np.where(day_of_month == length - 1, length, mid_month_lag)
    table["year_lag_days"] = np.repeat(year_lengths, month_lengths) + (day_of_month >= length_12)
    return table
