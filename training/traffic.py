"""Segments of traffic to train on: real pages, augmented real pages, and simulated ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from pagecast.models.calendar import DAYS_PER_WEEK
from pagecast.models.config import DAY_S, ModelConfig
from pagecast.models.types import Floats
from training import simulation
from training.simulation import Generator, sample_log_uniform

# Steps below a day that are sampled, in seconds. A repeated step is more likely.
INTRADAY_STEPS_S = [60, 300, 300, 900, 1800, 3600, 3600, 3600, 3600, 7200, 14_400, 21_600, 43_200]
MAX_SEGMENT_VALUES = 150_000  # buckets x pages
REGULAR_FRACTION = 0.25  # of the simulated segments, which have only `simulate_regular_page` pages


@dataclass(frozen=True)
class Traffic:
    """The views of some pages over consecutive buckets."""

    views: Floats  # shape (buckets, pages); NaN where missing
    first_bucket: int  # in steps since 1970
    config: ModelConfig
    site_name: str = ""  # empty for a sampled segment

    @property
    def step_s(self) -> int:
        """The length of a bucket, in seconds."""
        return DAY_S // self.config.buckets_per_day

    def slice_buckets(self, start: int, stop: int) -> Traffic:
        """Return the buckets from index `start` to before `stop`, as a view."""
        return Traffic(self.views[start:stop], self.first_bucket + start, self.config, self.site_name)

    def downsample_counts(self, step_s: int) -> Traffic:
        """Return the views summed into buckets of `step_s`, a multiple of the step. Partial buckets are dropped."""
        ratio = step_s // self.step_s
        views = self.views[-self.first_bucket % ratio :]
        views = views[: len(views) // ratio * ratio].reshape(-1, ratio, views.shape[1]).sum(axis=1)
        return Traffic(views, -(-self.first_bucket // ratio), ModelConfig.from_step(step_s, "auto"), self.site_name)


def read_sites(directory: Path) -> list[Traffic]:
    """Read each site in the Parquet files of `directory`, which have the columns page, time and views.

    A page's name up to its first slash is its site. A site's step is the median difference between its times.
    """
    sites = []
    for path in sorted(directory.glob("*.parquet")):
        table = pl.read_parquet(path).with_columns(pl.col("time").dt.epoch("s"), pl.col("views").cast(pl.Float64))
        site_key = pl.col("page").str.split("/").list.first()
        for (name,), rows in table.sort("page").group_by(site_key, maintain_order=True):
            step_s = int(np.median(np.diff(rows["time"].unique().sort())))
            buckets = rows["time"].to_numpy() // step_s
            pages = rows["page"].rank("dense").to_numpy() - 1
            views = np.full((np.ptp(buckets) + 1, pages.max() + 1), np.nan)
            views[buckets - buckets.min(), pages] = rows["views"].to_numpy()
            sites.append(Traffic(views, int(buckets.min()), ModelConfig.from_step(step_s, "auto"), str(name)))
    return sites


def compute_site_weights(sites: Sequence[Traffic]) -> Floats:
    """Return each site's sampling probability, which grows sublinearly with its pages times its duration."""
    sizes = np.array([site.views.size * site.step_s for site in sites]) ** 0.6
    return sizes / sizes.sum()


def sample_real_segment(rng: Generator, site: Traffic) -> Traffic:
    """Return a random period and subset of pages of a real `site`, at a random step and with random augmentation."""
    steps_s = [step_s for step_s in INTRADAY_STEPS_S if step_s % site.step_s == 0] or [site.step_s]
    site = site.downsample_counts(int(rng.choice(steps_s)))
    length, page_count = _sample_segment_shape(rng, site.config.buckets_per_day)
    start = int(rng.integers(max(len(site.views) - length, 0) + 1))
    segment = site.slice_buckets(start, start + length)
    pages = rng.permutation(site.views.shape[1])[:page_count]
    views = [_augment_page(rng, segment, site, page) for page in np.resize(pages, max(len(pages), 3))]
    return Traffic(_stack_with_late_starts(rng, views), segment.first_bucket, site.config)


def simulate_segment(rng: Generator, sites: Sequence[Traffic], is_daily: bool) -> Traffic:
    """Return the traffic of a simulated site of random size.

    Args:
        rng: Source of randomness.
        sites: Real sites, whose daily levels may be used under simulated intraday patterns.
        is_daily: Whether the step is one day, or a random finer one.
    """
    step_s = DAY_S if is_daily else int(rng.choice(INTRADAY_STEPS_S))
    buckets_per_day = DAY_S // step_s
    length, page_count = _sample_segment_shape(rng, buckets_per_day)
    first_day = int(rng.integers(16_000, 21_000))
    days = first_day + np.arange(length // buckets_per_day + 2)
    events = simulation.simulate_events(rng, first_day, int(days[-1])) if rng.random() < 0.25 else []
    config = ModelConfig.from_step(step_s, "auto", events)
    buckets = np.arange(length)
    skipped_count = int(rng.integers(buckets_per_day))  # so that the segment starts at any time of day
    first_bucket = first_day * buckets_per_day + skipped_count
    if rng.random() < REGULAR_FRACTION:
        pages = [
            simulation.simulate_regular_page(rng, days, config, events, length)[skipped_count:]
            for _ in range(min(page_count, 20))
        ]
        return Traffic(_stack_with_late_starts(rng, pages), first_bucket, config)
    site_weight = rng.choice([0, 0.6, 0.85, 0.95])
    site_profile = simulation.simulate_intraday_profile(rng, length, buckets_per_day, first_day)
    site_log_rate = simulation.simulate_intraday_log_rate(rng, site_profile, buckets_per_day)
    pages = []
    for log_rate in simulation.simulate_site_log_rates(rng, days, config, events, page_count):
        if not is_daily:
            if not events:
                log_rate = _sample_real_log_rate(rng, sites, first_day, len(days), log_rate)
            if rng.random() < 0.6:
                log_rate = np.interp(buckets / buckets_per_day - 0.5, days - first_day, log_rate)
            else:
                log_rate = log_rate[buckets // buckets_per_day]
            profile = simulation.simulate_intraday_profile(rng, length, buckets_per_day, first_day) * (1 - site_weight)
            page_log_rate = simulation.simulate_intraday_log_rate(rng, profile, buckets_per_day)
            log_rate += page_log_rate + site_weight * rng.normal(1, 0.2) * site_log_rate
        max_noise_std = 0.9 if rng.random() < 0.2 else 0.35
        views = simulation.sample_views(rng, log_rate[:length], buckets / config.cycle_length, max_noise_std)
        pages.append(simulation.inject_faults(rng, views, buckets_per_day)[skipped_count:])
    return Traffic(_stack_with_late_starts(rng, pages), first_bucket, config)


def _stack_with_late_starts(rng: Generator, pages: list[Floats]) -> Floats:
    """Stack the pages' views as (buckets, pages), and set a random prefix of some to NaN, as for new pages."""
    views = np.stack(pages, axis=1)
    probability = rng.choice([0, 0.3, 0.5])
    for page in np.flatnonzero(rng.random(len(pages)) < probability):
        views[: int(len(views) * rng.random() ** 0.6), page] = np.nan
    return views


def _sample_segment_shape(rng: Generator, buckets_per_day: int) -> tuple[int, int]:
    """Draw a segment's numbers of buckets and pages. Short segments are common, so that new pages are represented."""
    if buckets_per_day == 1:
        day_ranges = [(100, 260), (260, 900), (900, 2600), (900, 2600)]
    else:
        day_ranges = [(4, 25), (25, 130), (60, 130), (130, 1200)]
    length = min(int(sample_log_uniform(rng, *day_ranges[rng.integers(4)]) * buckets_per_day), MAX_SEGMENT_VALUES // 3)
    max_pages = sample_log_uniform(rng, 4, 120 if buckets_per_day == 1 else 30)
    return length, int(np.clip(MAX_SEGMENT_VALUES // length, 3, max_pages))


def _augment_page(rng: Generator, segment: Traffic, site: Traffic, page: int) -> Floats:
    """Return a real page's views: as is, summed with others, mixed with another, or given a season; perhaps thinned.

    Args:
        rng: Source of randomness.
        segment: The period to return.
        site: The whole site that `segment` was cut from.
        page: Column of the page.
    """
    length, page_count = segment.views.shape
    buckets_per_day = segment.config.buckets_per_day
    views = segment.views[:, page]
    choice = rng.random()
    if choice < 0.12:
        views = segment.views[:, rng.integers(0, page_count, int(sample_log_uniform(rng, 2, 40)))].sum(axis=1)
    elif choice < 0.35 and np.isfinite(views).any():
        week_buckets = DAYS_PER_WEEK * buckets_per_day
        start = (segment.first_bucket - site.first_bucket) % week_buckets
        start += week_buckets * int(rng.integers(max(len(site.views) - length - start, 0) // week_buckets + 1))
        own_values = np.log1p(views)
        other_values = np.log1p(np.resize(site.views[start:, rng.integers(page_count)], length))
        angle = rng.uniform(0, np.pi / 2)
        mixed = sum(
            weight * (values - np.nanmean(np.append(values, 0)))
            for weight, values in ((np.cos(angle), own_values), (np.sin(angle), other_values))
        )
        views = np.round(np.expm1(np.maximum(mixed * sample_log_uniform(rng, 0.4, 1.3) + np.nanmean(own_values), 0)))
    elif choice < 0.45:
        days = (segment.first_bucket + np.arange(length)) // buckets_per_day
        season = simulation.simulate_seasons(rng, np.unique(days), segment.config, [])[days - days[0]]
        views = np.round(views * np.exp(season - season.mean()))
    if rng.random() < 0.15 and (mean_views := np.nanmean(np.append(views, 1))) > 1:
        thinned = rng.binomial(np.nan_to_num(views).astype(np.int64), sample_log_uniform(rng, 0.05 / mean_views, 1))
        views = np.where(np.isnan(views), np.nan, thinned)
    return simulation.inject_faults(rng, views, buckets_per_day) if rng.random() < 0.4 else views


def _sample_real_log_rate(
    rng: Generator, sites: Sequence[Traffic], first_day: int, day_count: int, default: Floats
) -> Floats:
    """Half the time, return the daily log(1 + views) of a random real page with no gaps; otherwise `default`.

    Args:
        rng: Source of randomness.
        sites: Real sites; only those at a daily step are used.
        first_day: The result starts on the weekday of this day.
        day_count: Length of the result.
        default: Also returned if the page drawn has gaps or few views.
    """
    eligible = [site for site in sites if site.step_s == DAY_S and len(site.views) > day_count + DAYS_PER_WEEK]
    if not eligible or rng.random() < 0.5:
        return default
    site = eligible[rng.choice(len(eligible), p=compute_site_weights(eligible))]
    start = int(rng.integers(len(site.views) - day_count - DAYS_PER_WEEK))
    start += (first_day - site.first_bucket - start) % DAYS_PER_WEEK
    views = site.views[start : start + day_count, rng.integers(site.views.shape[1])]
    return np.log1p(views) if np.isfinite(views).all() and np.median(views) > 20 else default
