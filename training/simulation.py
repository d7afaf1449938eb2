"""Synthetic pages, as varied as possible, so that the network generalizes beyond a few real sites.

A log rate is the log of a page's expected views, up to a constant. Every function draws from `rng` in a fixed order, on
which the reproducibility of a seed depends.
"""

import numpy as np
from scipy.signal import lfilter

from pagecast.models.calendar import DAYS_PER_WEEK, CalendarEvent
from pagecast.models.config import ModelConfig
from pagecast.models.types import Floats, Ints

type Generator = np.random.Generator

_PHASE_GRID = np.arange(720) / 720  # on which periodic shapes are drawn
# Cosine and sine of the first seven harmonics, shape (14, 720).
_FOURIER_BASIS = np.array(
    [wave(2 * np.pi * harmonic * _PHASE_GRID) for harmonic in range(1, 8) for wave in (np.cos, np.sin)]
)


def sample_log_uniform(rng: Generator, low: float, high: float, size: int | None = None) -> Floats:
    """Draw `size` values, or one, whose logarithms are uniform between those of `low` and `high`."""
    return np.exp(rng.uniform(np.log(low), np.log(high), size))


def sample_optional(rng: Generator, probability: float, low: float, high: float) -> float:
    """Return a log-uniform value between `low` and `high` with `probability`, and otherwise 0."""
    return float(sample_log_uniform(rng, low, high)) if rng.random() < probability else 0.0


def simulate_ar1(rng: Generator, length: int, memory_steps: float, skewed: bool = False) -> Floats:
    """Return a stationary AR(1) process with unit variance.

    Args:
        rng: Source of randomness.
        length: Number of steps.
        memory_steps: Time constant of the autocorrelation.
        skewed: Whether the innovations are log-normal, since news raises traffic far more than it lowers it.
    """
    coefficient = np.exp(-1 / memory_steps)
    innovations = rng.normal(size=length)
    if skewed:
        innovations = (np.exp(innovations) - 1.65) / 2.16
    return lfilter([np.sqrt(1 - coefficient**2)], [1, -coefficient], innovations, zi=[coefficient * rng.normal()])[0]


def simulate_shocks(rng: Generator, day_count: int) -> Floats:
    """Return the daily log rate of rare large shocks, such as a launch or a news story; some leave a level shift."""
    log_rate = np.zeros(day_count)
    for start in rng.integers(-30, day_count, rng.poisson(day_count * sample_optional(rng, 0.6, 0.0003, 0.004))):
        elapsed = np.arange(day_count) - start
        days_after = np.maximum(elapsed, 0)
        magnitude = rng.uniform(0.5, 3) * rng.choice([1, 1, 2.5])
        rise_days = rng.choice([0.01, sample_log_uniform(rng, 0.5, 20)])
        decay = (1 + days_after / sample_log_uniform(rng, 0.5, 15)) ** -rng.uniform(1, 2.2)
        if rng.random() < 0.25:  # a plateau instead of a power law
            magnitude = magnitude / 3
            decay = np.exp(
                -np.maximum(days_after - sample_log_uniform(rng, 5, 100), 0) / sample_log_uniform(rng, 0.3, 20)
            )
        log_rate += np.log1p(np.expm1(magnitude) * decay * np.exp(np.minimum(elapsed, 0) / rise_days))
        log_rate += (elapsed >= 0) * sample_optional(rng, 0.4, 0.02, 0.15) * magnitude
    return log_rate


def simulate_surges(rng: Generator, length: int, rate: float, mean_magnitude: float, duration: float) -> Floats:
    """Return the log rate of random surges with exponential or power-law decay, shape (length,).

    Args:
        rng: Source of randomness.
        length: Number of buckets.
        rate: Expected surges per bucket.
        mean_magnitude: Mean peak of a surge, as a log rate.
        duration: Typical decay time, in buckets.
    """
    excess = np.zeros(length)
    for start in rng.integers(0, length, min(rng.poisson(rate * length), 400)):
        elapsed = np.arange(min(length - start, int(200 * duration)))
        scale = sample_log_uniform(rng, 0.2, 3) * duration
        decay = np.exp(-elapsed / scale) if rng.random() < 0.5 else (1 + elapsed / scale) ** -rng.uniform(1.2, 3)
        excess[start : start + len(elapsed)] += np.expm1(min(rng.exponential(mean_magnitude), 7)) * decay
    return np.log1p(excess)


def simulate_periodic_shape(rng: Generator, phase: Floats, min_width: float) -> Floats:
    """Evaluate a random periodic function of about unit amplitude: harmonics plus peaks, plateaus and ramps.

    Args:
        rng: Source of randomness.
        phase: Points at which to evaluate it; the period is 1.
        min_width: Narrowest peak, as a fraction of the period.
    """
    term_count = 2 * rng.integers(1, 8)
    coefficients = rng.normal(size=term_count) / (1 + np.arange(term_count) // 2) ** rng.uniform(0.5, 2)
    shape = coefficients @ _FOURIER_BASIS[:term_count] * (0.15 if rng.random() < 0.5 else 0.7)
    for _ in range(rng.poisson(1.5)):
        offset = (_PHASE_GRID - rng.random() + 0.5) % 1 - 0.5
        width = sample_log_uniform(rng, min_width, 0.12)
        peak = np.exp(-((offset / width) ** 2))
        plateau = np.abs(offset) < width
        ramp = np.exp(-np.abs(offset) / width) * (offset < 0)
        shape += rng.normal(0.7, 1.2) * (peak, plateau, ramp)[rng.integers(3)]
    normalized = (np.append(shape, shape[0]) - shape.mean()) / (shape.std() + 0.25)
    return np.interp(phase % 1, np.append(_PHASE_GRID, 1), normalized)


def simulate_seasons(
    rng: Generator, days: Ints, config: ModelConfig, events: list[CalendarEvent], stable: bool = False
) -> Floats:
    """Return a daily log rate with weekly, yearly, monthly and event effects, any of which may be absent.

    Args:
        rng: Source of randomness.
        days: Consecutive days since 1970.
        config: Supplies the step and the calendar.
        events: Occurrences of holidays and events.
        stable: Whether the effects repeat exactly, without vacations or drift in amplitude and phase.
    """
    day_of_year = config.calendar[days]["day_of_year"]
    weekday = (days + 3) % DAYS_PER_WEEK
    drift_probability = 0.0 if stable else 0.65

    workday = np.array([1, 1, 1, 1, rng.uniform(0.5, 1), 0, rng.uniform(0, 0.5)])[weekday]
    for center in 360, *rng.integers(0, 365, rng.integers(0, 6)):  # the end of the year, days off and vacations
        if rng.random() < drift_probability:
            offset = (day_of_year - center + 182) % 365 - 182 - (weekday - 2) * (center != 360) * (rng.random() < 0.6)
            width = rng.uniform(4, 9) if center == 360 else sample_log_uniform(rng, 0.7, 45)
            workday = workday * (1 - rng.uniform(0.3, 1) * np.exp(-((offset / width) ** 4)))
    sign = 1 if rng.random() < 0.8 else -1
    weekly = sign * workday + rng.normal(0, sample_log_uniform(rng, 0.04, 0.5), DAYS_PER_WEEK)[weekday]
    log_rate = weekly * sample_optional(rng, 0.8, 0.05, 1.3)
    log_rate *= 1 + sample_optional(rng, drift_probability, 0.1, 0.4) * simulate_ar1(rng, len(days), 150)

    if amplitude := sample_optional(rng, 0.5, 0.04, 1.3):
        year_id = (days - day_of_year) // 300
        phase_shift = rng.normal(0, sample_optional(rng, drift_probability, 0.002, 0.02), 200)[year_id % 200]
        phase = (days % 364 / 364 if rng.random() < 0.25 else day_of_year / 365) + phase_shift
        yearly = amplitude * simulate_periodic_shape(rng, phase, 0.002)
        log_rate += yearly * (
            1 + sample_optional(rng, drift_probability, 0.05, 0.4) * simulate_ar1(rng, len(days), 400)
        )
    for _ in range(rng.poisson(0.3)):
        log_rate += rng.normal(1, 1) * (day_of_year == rng.integers(365))

    dates = days.astype("datetime64[D]")
    day_of_month = (dates - dates.astype("datetime64[M]")).astype(int)
    monthly_peak = sample_optional(rng, 0.2 if stable else 0.05, 0.2, 2.5)
    log_rate += monthly_peak * (day_of_month == rng.choice([0, 0, 14, rng.integers(28)]))

    effects = {name: rng.normal(0.5, 1) * (rng.random() < 0.5) for name, _, _ in events}
    event_scale = sample_optional(rng, 0.6, 0.2, 1.5)
    event_std = sample_optional(rng, drift_probability, 0.03, 0.4)
    for name, first_day, last_day in events:
        log_rate[(first_day <= days) & (days <= last_day)] += event_scale * effects[name] * rng.normal(1, event_std)
    return log_rate


def simulate_daily_log_rate(rng: Generator, days: Ints, config: ModelConfig, events: list[CalendarEvent]) -> Floats:
    """Return a daily log rate with autoregressive noise, a random walk, a trend, level shifts, surges and seasons.

    Args:
        rng: Source of randomness.
        days: Consecutive days since 1970.
        config: Supplies the step and the calendar.
        events: Occurrences of holidays and events.
    """
    length = len(days)
    volatility = rng.choice([0.05, 0.4, 1, 1, 1, 1])
    log_rate = sum(
        sample_optional(rng, 0.7, 0.02, 0.3) * simulate_ar1(rng, length, memory_days, rng.random() < 0.5)
        for memory_days in (1.5, 10, 70)
    )
    log_rate += np.cumsum(rng.normal(0, sample_optional(rng, 0.6, 0.002, 0.03), length))
    log_rate += np.cumsum(sample_optional(rng, 0.4, 0.0002, 0.003) * simulate_ar1(rng, length, 600))
    is_shift = rng.random(length) < sample_optional(rng, 0.5, 0.0005, 0.006)
    log_rate += np.cumsum(is_shift * rng.laplace(0, 0.3, length))
    log_rate += simulate_surges(rng, length, sample_optional(rng, 0.75, 0.002, 0.08), rng.uniform(0.3, 1.5), 1)
    return volatility * log_rate + simulate_seasons(rng, days, config, events)


def simulate_site_log_rates(
    rng: Generator, days: Ints, config: ModelConfig, events: list[CalendarEvent], page_count: int
) -> list[Floats]:
    """Return a daily log rate for each page of a site: a random mix of site, section and page-specific factors.

    Args:
        rng: Source of randomness.
        days: Consecutive days since 1970.
        config: Supplies the step and the calendar.
        events: Occurrences of holidays and events.
        page_count: Number of pages.
    """
    factors = [simulate_daily_log_rate(rng, days, config, events) for _ in range(rng.integers(2, 6))]
    factors = [factor + sample_optional(rng, 0.7, 0.02, 0.12) * rng.normal(size=len(days)) for factor in factors]
    site_weight, section_weight = (rng.uniform(0.3, 1) * (rng.random() < probability) for probability in (0.7, 0.5))
    page_weight = max(1 - 0.6 * site_weight - 0.4 * section_weight, 0.2) * rng.uniform(0.5, 1.1)
    loading_std = rng.uniform(0.2, 0.9)
    return [
        site_weight * rng.normal(1, loading_std) * factors[0]
        + section_weight * rng.normal(1, loading_std) * factors[rng.integers(1, len(factors))]
        + page_weight * rng.lognormal(0, 0.3) * simulate_daily_log_rate(rng, days, config, events)
        + simulate_shocks(rng, len(days))
        for _ in range(page_count)
    ]


def simulate_regular_page(
    rng: Generator, days: Ints, config: ModelConfig, events: list[CalendarEvent], length: int
) -> Floats:
    """Return the views of a page with stable seasons and perhaps a trend, such as a monitor or a scheduled job.

    Args:
        rng: Source of randomness.
        days: Consecutive days since 1970.
        config: Supplies the step and the calendar.
        events: Occurrences of holidays and events.
        length: Number of buckets.
    """
    buckets = np.arange(length)
    buckets_per_day = config.buckets_per_day
    day_of_year = config.calendar[days]["day_of_year"]
    weekday = (days + 3) % DAYS_PER_WEEK
    log_rate = simulate_seasons(rng, days, config, events, stable=True) if rng.random() < 0.5 else np.zeros(len(days))
    log_rate += sample_optional(rng, 0.4, 0.1, 1) * simulate_periodic_shape(rng, weekday / DAYS_PER_WEEK, 0.05)
    log_rate += sample_optional(rng, 0.45, 0.2, 1.5) * np.cos(2 * np.pi * (day_of_year / 365 + rng.random()))
    log_rate += sample_optional(rng, 0.15, 0.5, 3) * np.isin(day_of_year, rng.integers(0, 365, rng.integers(1, 4)))
    trend = sample_optional(rng, 0.35, 0.0002, 0.006) * np.minimum(days - days[0], rng.exponential(400))  # It ends.
    log_rate += rng.choice([-1, 1, 1]) * (np.log1p(trend) if rng.random() < 0.6 else trend / 2)
    log_rate = log_rate[buckets // buckets_per_day]
    if buckets_per_day > 1:
        log_rate += simulate_intraday_profile(rng, length, buckets_per_day, int(days[0])) * (rng.random() < 0.6)
        hour = buckets % buckets_per_day * 24 // buckets_per_day
        bucket_weekday = weekday[buckets // buckets_per_day]
        is_weekend = bucket_weekday >= 5
        for _ in range(rng.poisson(0.8)):  # scheduled jobs
            is_job_day = (True, is_weekend, ~is_weekend, bucket_weekday == rng.integers(DAYS_PER_WEEK))[rng.integers(4)]
            log_rate += rng.uniform(0.5, 2.5) * is_job_day * ((hour - rng.choice(hour)) % 24 < rng.choice([1, 1, 2, 8]))
    rate = sample_median_views(rng) * np.exp((log_rate - np.median(log_rate)).clip(-9, 9))
    if rng.random() < 0.2 and rate.min() > 1:
        return rate.round()
    noise_factor = np.exp(
        sample_optional(rng, 0.3, 0.2, 0.7) * simulate_periodic_shape(rng, buckets / config.cycle_length, 0.04)
    )
    noise_std = (sample_optional(rng, 0.6, 0.03, 1) * noise_factor).clip(max=1.2)
    views = rng.poisson(rate * np.exp(noise_std * rng.normal(size=length)))
    for spike_bucket in rng.integers(0, length, rng.poisson(0.3)):
        views[spike_bucket] *= rng.integers(3, 60)
    return views.astype(float)


def sample_median_views(rng: Generator) -> float:
    """Draw a page's median views per bucket, between 0.03 and a million."""
    return float(sample_log_uniform(rng, *[(0.03, 3), (1, 30), (2, 300), (100, 1e6)][rng.integers(4)]))


def simulate_intraday_profile(rng: Generator, length: int, buckets_per_day: int, first_day: int) -> Floats:
    """Return a log rate by time of day that differs on weekends and repeats weekly, shape (length,).

    Args:
        rng: Source of randomness.
        length: Number of buckets.
        buckets_per_day: Buckets per day.
        first_day: The day at whose start the profile begins, in days since 1970.
    """
    buckets = np.arange(DAYS_PER_WEEK * buckets_per_day)
    phase = buckets % buckets_per_day / buckets_per_day
    weekday = (buckets // buckets_per_day + first_day + 3) % DAYS_PER_WEEK
    wave = np.cos(2 * np.pi * (phase + rng.random()))
    profile = wave - rng.uniform(0, 0.6) * wave**2
    profile += sample_log_uniform(rng, 0.1, 1) * simulate_periodic_shape(rng, phase, 0.003)
    profile += (
        sample_optional(rng, 0.6, 0.1, 1.5)
        * simulate_periodic_shape(rng, phase, 0.005)
        * np.where(weekday >= 5, 0.7, -0.3)
    )
    profile += sample_optional(rng, 0.1, 0.2, 1.5) * simulate_periodic_shape(
        rng, (weekday + phase) / DAYS_PER_WEEK, 0.002
    )
    return np.resize(profile, length) * sample_optional(rng, 0.95, 0.25, 1.5)


def simulate_intraday_log_rate(rng: Generator, profile: Floats, buckets_per_day: int) -> Floats:
    """Return the log rate `profile` with a drifting amplitude, plus autoregressive noise and surges within days."""
    length = len(profile)
    volatility = rng.choice([0.1, 0.3, 0.6, 1, 1])
    amplitude_std = volatility * sample_optional(rng, 0.7, 0.05, 0.3)
    amplitude = 1 + amplitude_std * simulate_ar1(rng, length, sample_log_uniform(rng, 1, 40) * buckets_per_day)
    log_rate = sum(
        sample_optional(rng, 0.6, 0.02, 0.3) * simulate_ar1(rng, length, buckets_per_day / divisor)
        for divisor in (200, 24, 4)
    )
    surge_rate = sample_optional(rng, 0.7, 0.01, 1) / buckets_per_day
    surge_magnitude = rng.uniform(0.3, 1.3)
    surge_duration = max(buckets_per_day / sample_log_uniform(rng, 8, 200), 0.5)
    log_rate += simulate_surges(rng, length, surge_rate, surge_magnitude, surge_duration)
    return volatility * log_rate + profile * amplitude


def sample_views(rng: Generator, log_rate: Floats, phase: Floats, max_noise_std: float) -> Floats:
    """Draw overdispersed counts around `log_rate`, for a page of random size.

    Args:
        rng: Source of randomness.
        log_rate: Shape (buckets,).
        phase: Position of each bucket in the week or day, in cycles; the noise may depend on it.
        max_noise_std: Upper limit on the scale of the noise added to the log rate.
    """
    length = len(log_rate)
    noise = rng.standard_t(rng.choice([3, 6, 100, 100]), length).clip(-6, 6)
    if rng.random() < 0.3:
        noise = 0.5 * noise + rng.exponential(1, length) - 0.7
    noise_std = sample_optional(rng, 0.9, 0.02, max_noise_std)
    noise *= noise_std * np.exp(sample_optional(rng, 0.4, 0.1, 0.6) * simulate_periodic_shape(rng, phase, 0.1))
    median_views = sample_median_views(rng)
    rate = median_views * np.exp((log_rate - np.median(log_rate) + noise).clip(-20, 9))
    if rng.random() < 0.15:  # intermittent bot traffic without a season
        rate += median_views * sample_log_uniform(rng, 0.1, 2) * (simulate_ar1(rng, length, length / 5) > 0.7)
    reloads_per_visit = sample_optional(rng, 0.6, 0.1, 1)
    visits = rng.poisson(rate / (1 + reloads_per_visit))
    return (visits + rng.poisson(rng.gamma(visits, reloads_per_visit))).astype(float)


def inject_faults(rng: Generator, views: Floats, buckets_per_day: int) -> Floats:
    """Return a copy of one page's `views` that may have gaps in tracking (NaN) and outages (0)."""
    views = views.copy()
    for value, probability, max_days in (np.nan, 0.12, 60), (0, 0.04, 4):
        for start in rng.integers(0, len(views), rng.poisson(3) * (rng.random() < probability)):
            duration = int(sample_log_uniform(rng, 1, min(max_days * buckets_per_day, 2 + len(views) / 8)))
            views[start : start + duration] = value
    return views


def simulate_events(rng: Generator, first_day: int, last_day: int) -> list[CalendarEvent]:
    """Return occurrences of yearly holidays with jittered dates and of irregular events, in days since 1970."""
    events = []
    for number in range(rng.integers(3, 14)):
        first_occurrence = first_day + int(rng.integers(365))
        duration_days = int(rng.choice([1, 1, 1, 1, 2, 4, 10]))
        if rng.random() < 0.85:
            period_days = 365
            jitter_days = rng.choice([0, 3, 15])
        else:
            period_days = int(rng.integers(60, 200))
            jitter_days = 20
        for nominal_day in range(first_occurrence, last_day, period_days):
            start = nominal_day + int(rng.integers(-jitter_days, jitter_days + 1))
            events.append((str(number), start, start + duration_days - 1))
    return events
