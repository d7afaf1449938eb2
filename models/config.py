"""The constants that follow from the step and the model, and the calendar position of each bucket."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from pagecast.models import MODEL_NAMES, calendar
from pagecast.models.calendar import DAYS_PER_WEEK, CalendarEvent
from pagecast.models.types import Floats, Ints, Records, create_record_dtype

AUTO, HOLT_WINTERS, KALMAN, ESSF = range(4)  # values of `ModelConfig.model`: indexes into `MODEL_NAMES`
DAY_S = 86_400  # seconds per day

BUCKET_TIME = create_record_dtype(
    bucket="i8",  # bucket number
    exposure="f8",  # length of the bucket in steps; not 1 when the UTC offset changes inside it
    day="i8",  # local days since 1970
    weekday="i2",  # Monday is 0
    cycle_slot="i2",  # season index in the shortest cycle: the weekday at a daily step, else the time of day
    hour_slot="i2",  # hour of the day, or bucket of the day if the step exceeds an hour
    week_slot="i2",  # season index of the hour of the week
    ends_day="?",  # the last bucket of its day
    missing="?",  # its records are known to be incomplete
)


class ModelConfig(NamedTuple):
    """Constants shared by all series.

    The season of a series is one vector: 7 weekdays, `day_slot_count` times of day, then 7 x `hour_slot_count` hours of
    the week. A gain is the weight of the newest value in an exponentially weighted moving average (EWMA).
    """

    model: int  # AUTO, HOLT_WINTERS, KALMAN or ESSF
    buckets_per_day: int  # 1 at a daily step
    cycle_length: int  # buckets in the shortest seasonal cycle: a week at a daily step, else a day
    day_slot_count: int  # time-of-day slots; 0 at a daily step
    hour_slot_count: int  # hour slots per day; 0 at a daily step
    variance_gain: float  # gain per bucket of the error variance
    residual_gain: float  # gain per bucket of the residual EWMA
    residual_decay: float  # factor on the residual EWMA per bucket that does not update it
    level_gain_ratio: float  # ratio between the gains of consecutive `profiles` levels
    onset_threshold: float  # absolute score at which an impulse starts
    min_shift_buckets: int  # length from which an impulse may become a level shift
    calendar: Records  # from `calendar.build_table`
    false_alarm_rate: float = 0.0  # allowed false alarms per bucket for the whole site; 0 disables alarms

    @classmethod
    def from_step(cls, step_s: int, model: str, events: Iterable[CalendarEvent] = ()) -> ModelConfig:
        """Derive the configuration, with alarms disabled.

        Args:
            step_s: Bucket length in seconds; a divisor of one day.
            model: One of `MODEL_NAMES`.
            events: Holidays and events to mark in the calendar.
        """
        buckets_per_day = DAY_S // step_s
        is_intraday = buckets_per_day > 1
        return cls(
            model=MODEL_NAMES.index(model),
            buckets_per_day=buckets_per_day,
            cycle_length=buckets_per_day if is_intraday else DAYS_PER_WEEK,
            day_slot_count=min(buckets_per_day, 288) if is_intraday else 0,
            hour_slot_count=min(buckets_per_day, 24) if is_intraday else 0,
            variance_gain=0.03 / buckets_per_day ** (1 / 3),
            residual_gain=min(0.5, 1.5 / buckets_per_day**0.28) if is_intraday else 0.0,
            residual_decay=math.exp(-6 / buckets_per_day),
            level_gain_ratio=buckets_per_day**-0.25,
            onset_threshold=4 + 0.15 * math.log(buckets_per_day),  # corrects for more tests per day
            min_shift_buckets=max(buckets_per_day, DAYS_PER_WEEK),
            calendar=calendar.build_table(events),
        )

    @property
    def season_length(self) -> int:
        """The number of slots in the season vector of one series."""
        return DAYS_PER_WEEK + self.day_slot_count + DAYS_PER_WEEK * self.hour_slot_count

    def create_bucket_times(self, buckets: Ints, local_starts_s: Ints, local_ends_s: Ints, exposure: Floats) -> Records:
        """Return a `BUCKET_TIME` record for each bucket. All arguments have shape (buckets,).

        Args:
            buckets: Bucket numbers.
            local_starts_s: Start of each bucket in local wall-clock time, in seconds since 1970.
            local_ends_s: End of each bucket, likewise.
            exposure: Elapsed length of each bucket, in steps. Ignored at a daily step.
        """
        days, seconds = np.divmod(local_starts_s, DAY_S)
        weekdays = (days + 3) % DAYS_PER_WEEK
        bucket_times = np.zeros(len(buckets), BUCKET_TIME)
        bucket_times["bucket"] = buckets
        bucket_times["day"] = days
        bucket_times["weekday"] = weekdays
        bucket_times["ends_day"] = local_ends_s // DAY_S != days
        if self.buckets_per_day == 1:
            bucket_times["cycle_slot"] = weekdays
            bucket_times["exposure"] = 1.0  # The hour that a day gains or loses is at night and has little traffic.
        else:
            hour_slots = seconds * self.hour_slot_count // DAY_S
            bucket_times["cycle_slot"] = DAYS_PER_WEEK + seconds * self.day_slot_count // DAY_S
            bucket_times["exposure"] = exposure
            bucket_times["hour_slot"] = hour_slots
            bucket_times["week_slot"] = (
                DAYS_PER_WEEK + self.day_slot_count + weekdays * self.hour_slot_count + hour_slots
            )
        return bucket_times
