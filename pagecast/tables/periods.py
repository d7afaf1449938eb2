"""Parsing of the periods over which a total is forecast."""

import re
from datetime import date, datetime, timedelta

import numpy as np

from pagecast.models.types import Ints
from pagecast.stream.core.buckets import Buckets
from pagecast.stream.core.errors import ConfigurationError
from pagecast.stream.core.settings import MAX_HORIZON, format_duration, parse_duration
from pagecast.stream.modeling.query import ModelQuery

_SYNTAX_HINT = "Write it like next-month, next-week, 30d, 2027-02 or 2027-02-01..2027-02-14."


def parse_period(period: str, query: ModelQuery) -> Ints:
    """Return the buckets of `period` as steps ahead, where 0 is `query.next_bucket`.

    Args:
        period: `next-month` or `next-week`, relative to the last closed bucket; a duration such as `30d`; a month
            such as `2027-02`; a date; or an inclusive range, `DATE..DATE`.
        query: Supplies the step, the time zone and the next bucket.

    Raises:
        ConfigurationError: `period` is malformed or empty, has already begun, or ends beyond `MAX_HORIZON`.
    """
    buckets = query.buckets
    text = str(period).strip().lower().replace(" ", "-")
    if re.fullmatch(r"\d+[dhm]", text):
        first_step = 0
        stop_step, remainder_s = divmod(parse_duration(text, "period"), buckets.step_s)
        if remainder_s:
            raise ConfigurationError(
                f"The period {period} is not a whole number of buckets of {format_duration(buckets.step_s)} "
                f"(m is minutes). {_SYNTAX_HINT}"
            )
    else:
        last_closed_time = datetime.fromtimestamp(buckets.get_start_time(query.next_bucket - 1), buckets.zone)
        first_day, stop_day = _parse_date_range(text, last_closed_time.date())
        first_step = _get_midnight_bucket(first_day, buckets) - query.next_bucket
        stop_step = _get_midnight_bucket(stop_day, buckets) - query.next_bucket
    if first_step < 0:
        raise ConfigurationError(
            f"The period {period} has begun: a forecast starts at {buckets.format_bucket(query.next_bucket)}."
        )
    if not first_step < stop_step <= MAX_HORIZON:
        raise ConfigurationError(
            f"The period {period} must contain at least one bucket, and end within {MAX_HORIZON:,} buckets."
        )
    return np.arange(first_step, stop_step)


def _parse_date_range(text: str, today: date) -> tuple[date, date]:
    """Return the first day of the calendar period `text`, and the day after its last. Weeks start on Monday.

    Raises:
        ConfigurationError: `text` is not `next-week`, `next-month`, a month, a date or `DATE..DATE`.
    """
    try:
        if text == "next-week":
            monday = today + timedelta(days=7 - today.weekday())
            return monday, monday + timedelta(weeks=1)
        if text == "next-month" or re.fullmatch(r"\d{4}-\d\d", text):
            first_day = _get_next_month_start(today) if text == "next-month" else date.fromisoformat(f"{text}-01")
            return first_day, _get_next_month_start(first_day)
        first_text, _, last_text = text.partition("..")
        return date.fromisoformat(first_text), date.fromisoformat(last_text or first_text) + timedelta(days=1)
    except ValueError, OverflowError:
        raise ConfigurationError(f"{text!r} is not a period. {_SYNTAX_HINT}") from None


def _get_next_month_start(day: date) -> date:
    """Return the first day of the month after that of `day`."""
    return (day.replace(day=1) + timedelta(days=31)).replace(day=1)


def _get_midnight_bucket(day: date, buckets: Buckets) -> int:
    """Return the bucket in which `day` starts, in the time zone of `buckets`."""
    midnight = datetime(day.year, day.month, day.day, tzinfo=buckets.zone)
    return buckets.get_bucket(int(midnight.timestamp()))
