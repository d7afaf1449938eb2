"""Buckets of local time, numbered without gaps. All times are Unix seconds.

A bucket starts whenever the wall clock shows a multiple of the step. When the clocks go back, a bucket that fits in
the repeated hour happens twice, and a longer one grows: a day may last 23 or 25 hours.
"""

import bisect
from datetime import datetime
from functools import cache
from zoneinfo import ZoneInfo

import numpy as np

from pagecast.models.types import Ints
from pagecast.stream.core.settings import DAY_S

MAX_TIME_S = 4_133_980_800  # the start of 2101
_MINUS_INFINITY = -(2**62)


class Buckets:
    """Converts between Unix times and the numbers of the buckets of `step_s` seconds in `timezone`."""

    def __init__(self, step_s: int, timezone: str) -> None:
        self.step_s = step_s
        self.zone = ZoneInfo(timezone)
        # A span is a period with one UTC offset. In it, bucket = (time + offset) // step + shift.
        starts_s, offsets_s = _list_offset_spans(timezone)
        shifts = [0]
        first_buckets = [_MINUS_INFINITY]
        for start_s, old_offset_s, new_offset_s in zip(starts_s[1:], offsets_s, offsets_s[1:], strict=False):
            last_local_bucket = (start_s - 1 + old_offset_s) // step_s
            first_local_bucket = (start_s + new_offset_s) // step_s
            starts_bucket = first_local_bucket != last_local_bucket or step_s <= old_offset_s - new_offset_s
            first_buckets.append(last_local_bucket + shifts[-1] + 1)
            shifts.append(shifts[-1] + last_local_bucket + starts_bucket - first_local_bucket)
        self._span_starts_s = np.array(starts_s)
        self._offsets_s = np.array(offsets_s)
        self._shifts = np.array(shifts)
        self._first_buckets = np.array(first_buckets)

    def get_buckets(self, times_s: Ints) -> Ints:
        """Return the bucket that contains each of `times_s`."""
        span = _find_spans(self._span_starts_s, times_s)
        buckets: Ints = (times_s + self._offsets_s[span]) // self.step_s + self._shifts[span]
        return buckets

    def get_start_times(self, buckets: Ints) -> Ints:
        """Return the Unix time at which each of `buckets` starts."""
        span = _find_spans(self._first_buckets, buckets)
        nominal_starts_s = (buckets - self._shifts[span]) * self.step_s - self._offsets_s[span]
        starts_s: Ints = np.maximum(nominal_starts_s, self._span_starts_s[span])
        return starts_s

    def to_local_times(self, times_s: Ints) -> Ints:
        """Return `times_s` plus the UTC offset in force: local wall-clock times, in seconds since 1970."""
        local_times_s: Ints = times_s + self._offsets_s[_find_spans(self._span_starts_s, times_s)]
        return local_times_s

    def get_bucket(self, time_s: int) -> int:
        """Return the bucket that contains the Unix time `time_s`."""
        return int(self.get_buckets(np.array(time_s)))

    def get_start_time(self, bucket: int) -> int:
        """Return the Unix time at which `bucket` starts."""
        return int(self.get_start_times(np.array(bucket)))

    def format_time(self, time_s: int) -> str:
        """Return the Unix time `time_s` in RFC 3339, with the local offset."""
        return datetime.fromtimestamp(time_s, self.zone).isoformat()

    def format_bucket(self, bucket: int) -> str:
        """Return the start of `bucket` in RFC 3339, with the local offset."""
        return self.format_time(self.get_start_time(bucket))


def _find_spans(span_starts: Ints, values: Ints) -> Ints | int:
    """Return the index of the last of the sorted `span_starts` that is at or before each of `values`."""
    return 0 if len(span_starts) == 1 else np.searchsorted(span_starts, values, side="right") - 1


@cache
def _list_offset_spans(timezone: str) -> tuple[list[int], list[int]]:
    """Return the Unix time at which each period with one UTC offset starts, and those offsets in seconds."""
    zone = ZoneInfo(timezone)

    def get_offset_s(time_s: int) -> int:
        """Return the zone's UTC offset at the Unix time `time_s`."""
        offset = datetime.fromtimestamp(time_s, zone).utcoffset()
        return int(offset.total_seconds()) if offset else 0

    starts_s = [_MINUS_INFINITY]
    offsets_s = [get_offset_s(0)]
    if zone.utcoffset(None) is not None:  # The zone has a fixed offset.
        return starts_s, offsets_s
    stride_s = 6 * DAY_S  # No zone has changed its offset twice in less.
    for time_s in range(stride_s, MAX_TIME_S, stride_s):
        if get_offset_s(time_s) != offsets_s[-1]:
            seconds = range(time_s - stride_s, time_s + 1)
            index = bisect.bisect(seconds, False, key=lambda second: get_offset_s(second) != offsets_s[-1])
            starts_s.append(seconds[index])
            offsets_s.append(get_offset_s(time_s))
    return starts_s, offsets_s
