"""The features of one series and one forecast bucket. `schema` defines each; an unknown value is NaN."""

import math

from pagecast.models import calendar, prediction
from pagecast.models.calendar import DAYS_PER_WEEK, DAYS_PER_YEAR
from pagecast.models.components import daily
from pagecast.models.config import ModelConfig
from pagecast.models.estimators import kalman
from pagecast.models.features import series
from pagecast.models.features.daily_window import CLIP_SIGMAS, DailyWindow, get_mean, get_residual, get_value
from pagecast.models.jit import inline
from pagecast.models.numerics import clip_magnitude, minmod
from pagecast.models.state import SITE_ROW, State
from pagecast.models.types import Floats, Record, Records, create_record_dtype

MAX_HORIZON_DAYS = 450  # the longest horizon in training; the network treats any longer one as this
MONTH_COUNT = 6  # past months in the monthly features

# Lags, in days before the last closed day, of the past days that are analogous to a target day.
ANALOG_LAGS = create_record_dtype(
    same_date="(2,)i8",  # in the last two years
    same_weekday="(2,)i8",  # the nearest day to each of those with the target's weekday
    same_day_of_month=f"({MONTH_COUNT},)i8",  # in the last months
)


@inline
def find_analog_lags(lags: Record, calendar_table: Records, today: int, day: int) -> None:
    """Find the past days with the same date, weekday or day of the month as a target day.

    Args:
        lags: Output: an `ANALOG_LAGS` record.
        calendar_table: From `calendar.build_table`.
        today: The open day, in days since 1970.
        day: The target day, likewise.
    """
    past_day = day
    for year_index in range(2):
        past_day = calendar.find_previous_date(calendar_table, past_day, today)
        lags.same_date[year_index] = today - 1 - past_day
        lags.same_weekday[year_index] = lags.same_date[year_index] - ((day - past_day + 3) % DAYS_PER_WEEK - 3)
    past_day = day
    for month in range(MONTH_COUNT):
        past_day = calendar.find_previous_day_of_month(calendar_table, past_day, today)
        lags.same_day_of_month[month] = today - 1 - past_day


@inline
def write_weekday_features(
    out: Record, state: State, row: int, window: DailyWindow, days_ahead: int, weekday_effect: float, noise_std: float
) -> None:
    """Write the features that depend only on the target's weekday: its effects, recent residuals and noise.

    Args:
        out: `HORIZON_FEATURES` record to write.
        state: State of all series.
        row: Row of the series.
        window: The series' stored days.
        days_ahead: Days from the open day to the next day with that weekday, 0 to 6.
        weekday_effect: Holt-Winters effect of that weekday.
        noise_std: Standard deviation of the series' daily noise.
    """
    daily_state = state.daily[row]
    estimate = state.kalman[row].estimate
    kalman_effect = kalman.predict_ahead(estimate, days_ahead) - estimate[kalman.LEVEL_INDEX]
    out.weekday = weekday_effect
    out.kalman_weekday = kalman_effect - weekday_effect if daily_state.observed_days >= DAYS_PER_WEEK else 0.0
    lag = DAYS_PER_WEEK - 1 - days_ahead
    first = window.residuals[lag]
    second = window.residuals[lag + DAYS_PER_WEEK]
    third = window.residuals[lag + 2 * DAYS_PER_WEEK]
    out.weekday_last = clip_magnitude(first, 2 * CLIP_SIGMAS * noise_std)
    out.weekday_median_3 = max(min(first, second), min(max(first, second), third))
    out.weekday_mean_8 = _compute_weekday_residual(window, lag, 8, noise_std)
    weekday = calendar.get_weekday(daily_state.current_day + days_ahead)
    out.weekday_noise = 2 * math.log1p(state.profiles[row].weekday_variance_excess[weekday])


@inline
def write_calendar_features(out: Record, state: State, row: int, config: ModelConfig, day: int) -> None:
    """Write the target day's event flag, calendar effect, year-end effect and yearly season.

    The fields are `is_event` (2 on a holiday or event, else 0), `calendar_effect`, `year_end`, and `essf` for the
    yearly season.

    Args:
        out: `HORIZON_FEATURES` record to write.
        state: State of all series.
        row: Row of the series.
        config: Constants of the step and the model.
        day: The target day, in days since 1970.
    """
    calendar_day = calendar.get_day(config.calendar, day)
    out.is_event = 2 * calendar_day.is_event
    out.calendar_effect = prediction.predict_calendar_effect(state, row, config, day)
    out.year_end = series.compute_year_end_effect(state, row, config, day)
    out.essf = daily.get_yearly_effect(state.daily_history[row], calendar_day.day_of_year)


@inline
def write_analog_features(out: Record, window: DailyWindow, lags: Record, noise_std: float) -> None:
    """Write the features on the series' values around the target's date in the last two years and six months.

    Args:
        out: `HORIZON_FEATURES` record to write.
        window: The series' stored days.
        lags: `ANALOG_LAGS` record of the target day.
        noise_std: Standard deviation of the series' daily noise.
    """
    out.month_1, out.week_1, out.date_1, out.same_weekday_1 = _decompose_past_year(window, lags, 0)
    out.month_2, out.week_2, out.date_2, out.same_weekday_2 = _decompose_past_year(window, lags, 1)
    out.low_month_1, out.three_days_1, out.weekday_residual_1, out.past_noise_1 = _summarize_past_date(
        window, lags, 0, noise_std
    )
    out.low_month_2, out.three_days_2, out.weekday_residual_2, out.past_noise_2 = _summarize_past_date(
        window, lags, 1, noise_std
    )
    out.low_month_1 -= out.month_1
    out.low_month_2 -= out.month_2
    out.has_year_1 = not math.isnan(out.month_1)
    out.has_year_2 = not math.isnan(out.month_2)
    out.month_minmod = minmod(out.month_1, out.month_2)
    out.week_minmod = minmod(out.week_1, out.week_2)
    out.three_days_minmod = minmod(out.three_days_1, out.three_days_2)
    out.date_minmod = minmod(out.date_1, out.date_2)
    out.same_weekday_minmod = minmod(out.same_weekday_1, out.same_weekday_2)
    total = 0.0
    smallest = get_residual(window, lags.same_day_of_month[0])
    for month in range(MONTH_COUNT):
        residual = get_residual(window, lags.same_day_of_month[month])
        total += clip_magnitude(residual, 2 * CLIP_SIGMAS * noise_std)
        if month < 3:
            smallest = minmod(smallest, residual)
    out.monthly_mean = total / MONTH_COUNT
    out.monthly_minmod = smallest


@inline
def write_pool_analog_features(out: Record, pool_window: DailyWindow, lags: Record) -> None:
    """Write the features on the pool's fitted values around the target's date in the last two years.

    Args:
        out: `HORIZON_FEATURES` record to write.
        pool_window: The series' days as fitted by the pool.
        lags: `ANALOG_LAGS` record of the target day.
    """
    out.pool_month_1, out.pool_week_1, out.pool_date_1, out.pool_same_weekday_1 = _decompose_past_year(
        pool_window, lags, 0
    )
    out.pool_month_2, out.pool_week_2, out.pool_date_2, out.pool_same_weekday_2 = _decompose_past_year(
        pool_window, lags, 1
    )


@inline
def write_distance_features(out: Record, config: ModelConfig, steps_ahead: int) -> None:
    """Write four transforms of the horizon to the `HORIZON_FEATURES` record `out`; the next bucket is 1 step ahead."""
    steps = min(steps_ahead, MAX_HORIZON_DAYS * config.buckets_per_day)
    out.log_horizon = math.log(steps) / 2
    out.inverse_horizon = 2 / steps
    out.sqrt_horizon_days = math.sqrt(steps / config.buckets_per_day) / 4
    out.linear_horizon_days = steps / config.buckets_per_day / 150


@inline
def write_hour_features(
    out: Record, season: Floats, hours: Records, bucket_time: Record, config: ModelConfig, has_hourly_profile: bool
) -> None:
    """Below a daily step, write the series' time-of-day, hour-of-week and hourly profile features for a bucket.

    Args:
        out: `HORIZON_FEATURES` record to write.
        season: Season vector of the series, shape (season_length,).
        hours: `profiles.HOUR` records of the series, shape (hour_slot_count,).
        bucket_time: `BUCKET_TIME` record of the bucket.
        config: Constants of the step and the model.
        has_hourly_profile: Whether `hours` has been updated for a whole day, so that it can be used.
    """
    out.time_of_day = season[bucket_time.cycle_slot]
    out.hour_of_week = season[bucket_time.week_slot]
    first_weekday = 0 if bucket_time.weekday < 5 else 5
    similar_day_count = 5 if bucket_time.weekday < 5 else 2
    out.similar_days = -out.hour_of_week
    for weekday in range(first_weekday, first_weekday + similar_day_count):
        out.similar_days += (
            season[bucket_time.week_slot + (weekday - bucket_time.weekday) * len(hours)] / similar_day_count
        )
    if has_hourly_profile:
        hour = hours[bucket_time.hour_slot]
        start = bucket_time.hour_slot * config.day_slot_count // len(hours)
        stop = (bucket_time.hour_slot + 1) * config.day_slot_count // len(hours)
        mean_effect = 0.0
        for slot in range(start, stop):
            mean_effect += season[DAYS_PER_WEEK + slot] / (stop - start)
        out.fast_hour = hour.fast_effect - mean_effect
        out.slow_hour = hour.slow_effect - mean_effect
        previous_hour = hours[bucket_time.hour_slot - 1]
        next_hour = hours[(bucket_time.hour_slot + 1) % len(hours)]
        out.adjacent_hours = (previous_hour.slow_effect + next_hour.slow_effect) / 2 - hour.slow_effect
        out.hour_noise = 2 * math.log1p(hour.variance_excess)
        out.zero_fraction = 4 * hour.zero_fraction


@inline
def write_site_hour_features(out: Record, state: State, level: float, bucket_time: Record) -> None:
    """Write how the site's intraday season, which is less noisy than a small page's, differs from the series' own.

    Args:
        out: `HORIZON_FEATURES` record to write, with `time_of_day` and `hour_of_week` already set.
        state: State of all series.
        level: The series' level on that day in log(1 + views), which scales the site's effects down for small counts.
        bucket_time: `BUCKET_TIME` record of the bucket.
    """
    site_season = state.season[SITE_ROW]
    sensitivity = series.compute_rate_sensitivity(level)
    out.site_time_of_day = sensitivity * site_season[bucket_time.cycle_slot] - out.time_of_day
    out.site_hour_of_week = sensitivity * site_season[bucket_time.week_slot] - out.hour_of_week


@inline
def _decompose_past_year(window: DailyWindow, lags: Record, year_index: int) -> tuple[float, float, float, float]:
    """Decompose the value on the target's date in an earlier year into differences from coarse to fine.

    Args:
        window: The series' stored days.
        lags: `ANALOG_LAGS` record of the target day.
        year_index: 0 for the latest year that has the target's date, 1 for the year before.

    Returns:
        The month around that date minus the month before today's date in that year; its week minus its month; the date
        minus its week; and the nearest day with the target's weekday minus that week.
    """
    lag = lags.same_date[year_index]
    today_lag = DAYS_PER_YEAR * (year_index + 1)
    month = get_mean(window, lag - 14, lag + 15)
    week = get_mean(window, lag - 4, lag + 5)
    same_date = get_value(window, lag)
    same_weekday = get_value(window, lags.same_weekday[year_index])
    return month - get_mean(window, today_lag, today_lag + 28), week - month, same_date - week, same_weekday - week


@inline
def _summarize_past_date(
    window: DailyWindow, lags: Record, year_index: int, noise_std: float
) -> tuple[float, float, float, float]:
    """Return four statistics of the days around the target's date in an earlier year.

    Args:
        window: The series' stored days.
        lags: `ANALOG_LAGS` record of the target day.
        year_index: 0 for the latest year that has the target's date, 1 for the year before.
        noise_std: Standard deviation of the series' daily noise.

    Returns:
        The surge-resistant mean of that month minus that of the month before today's date; the three days around the
        date minus their week; the mean residual on the target's weekday; and the size of that week's residuals relative
        to `noise_std`.
    """
    lag = lags.same_date[year_index]
    low_month = _get_low_month_mean(window, lag - 14) - _get_low_month_mean(window, DAYS_PER_YEAR * (year_index + 1))
    three_days = (get_value(window, lag - 1) + get_value(window, lag) + get_value(window, lag + 1)) / 3
    week = get_mean(window, lag - 4, lag + 5)
    weekday_residual = _compute_weekday_residual(
        window, lags.same_weekday[year_index] - 2 * DAYS_PER_WEEK, 5, noise_std
    )
    magnitude_sum = 0.0
    for residual in window.residuals[max(lag - 4, 0) : lag + 5]:
        magnitude_sum += abs(residual)
    return low_month, three_days - week, weekday_residual, magnitude_sum / (6 * noise_std + 0.02)


@inline
def _get_low_month_mean(window: DailyWindow, start_lag: int) -> float:
    """Return the lower of the two 14-day means in the 28 days from `start_lag`, which a surge rarely raises."""
    return min(get_mean(window, start_lag, start_lag + 14), get_mean(window, start_lag + 14, start_lag + 28))


@inline
def _compute_weekday_residual(window: DailyWindow, start_lag: int, week_count: int, noise_std: float) -> float:
    """Return the mean residual of `week_count` days a week apart from `start_lag`, each clipped by `noise_std`."""
    total = 0.0
    for week in range(week_count):
        total += clip_magnitude(get_residual(window, start_lag + DAYS_PER_WEEK * week), CLIP_SIGMAS * noise_std)
    return total / week_count
