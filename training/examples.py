"""Training examples: traffic is run through the models, and at some origins the features and later views are kept."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from pagecast.models.features.extraction import ForecastContext, compute_features
from pagecast.models.features.horizon import MAX_HORIZON_DAYS
from pagecast.models.pooling.factors import Pool, PoolFactors
from pagecast.models.state import OTHER_ROW, SITE_ROW, SectionState, State
from pagecast.models.types import Floats, Ints, Records
from pagecast.models.update.bucket import close_buckets
from pagecast.models.update.outputs import BUCKET_SCORE, IMPULSE_EVENT, NO_PANEL
from pagecast.models.update.refit import refit_series
from pagecast.models.update.site import SITE_STATUS
from training.simulation import Generator, sample_log_uniform
from training.traffic import Traffic

ORIGIN_COUNT = 6  # forecast origins per traffic segment
PAIR_COUNT = 4  # pairs of target buckets per origin


class Examples(NamedTuple):
    """Each example is one page at one origin. Its targets come in nearby pairs, which show the error correlation."""

    series_features: Floats  # shape (examples, features)
    horizon_features: Floats  # shape (examples, targets, features)
    views: Floats  # observed in the target buckets, shape (examples, targets); NaN where missing

    @classmethod
    def concatenate(cls, parts: Iterable[Examples]) -> Examples:
        """Return all examples of `parts` as one set."""
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def sample_batch(self, rng: Generator, size: int) -> Examples:
        """Return `size` examples drawn uniformly with replacement."""
        indexes = rng.integers(0, len(self.views), size)
        return Examples(*(values[indexes] for values in self))


def sample_examples(rng: Generator, traffic: Traffic) -> Iterator[Examples]:
    """Yield the examples of `traffic` at up to `ORIGIN_COUNT` random origins, with random horizons."""
    length = len(traffic.views)
    buckets_per_day = traffic.config.buckets_per_day
    last_origin = length - min(length // 3, 60 if buckets_per_day == 1 else 4 * buckets_per_day)
    late_origins = rng.integers(last_origin // 5 + 1, last_origin + 1, ORIGIN_COUNT - 1)
    origins = np.append(late_origins, int(sample_log_uniform(rng, 1, last_origin)))
    schedule = [(origin, _sample_horizons(rng, buckets_per_day, length - origin)) for origin in np.unique(origins)]
    return compute_examples(traffic, schedule, use_pool=rng.random() < 0.8)


def compute_examples(traffic: Traffic, schedule: Iterable[tuple[int, Ints]], use_pool: bool) -> Iterator[Examples]:
    """Run `traffic` through the models, and yield the examples of all started pages at each origin.

    Args:
        traffic: The segment to run.
        schedule: Ascending origins, as the number of buckets observed, each with its horizons; 0 is the next bucket.
        use_pool: Whether to fit the pool at each origin.
    """
    length, page_count = traffic.views.shape
    config = traffic.config
    rows = OTHER_ROW + 1 + np.arange(page_count)
    state = State.create_empty(OTHER_ROW + 1 + page_count, config)
    state.series_summary["in_use"][[SITE_ROW, *rows]] = True
    state.series_summary["first_bucket"] = traffic.first_bucket
    sections = SectionState.create_empty(1)
    status = np.zeros(1, SITE_STATUS)
    pool = Pool()
    bucket_times = _create_bucket_times(traffic)
    counts = np.tile(rows, length), traffic.views.ravel().copy()
    offsets = page_count * np.arange(length + 1)
    scores = np.empty(0, BUCKET_SCORE)
    events = np.empty(50_000, IMPULSE_EVENT)
    position = 0
    for origin, horizons in schedule:
        while position < origin:
            pending = bucket_times[position:origin]
            closed_count, _ = close_buckets(
                state, sections, status, config, pending, offsets[position:], counts, scores, events, NO_PANEL
            )
            position += closed_count
            if len(due_rows := np.flatnonzero(state.daily["refit_due"])):
                refit_series(state, due_rows, config, PoolFactors.create_empty())
        started_rows = rows[state.holt_winters["observation_count"][rows] > 0]
        today = int(bucket_times["day"][origin])
        if use_pool:
            pool.refit_factors(state, today, config)
        context = ForecastContext(state, config, traffic.first_bucket + origin, pool.get_factors(state, today, config))
        features = compute_features(context, started_rows, bucket_times[origin + horizons])
        yield Examples(*features, traffic.views[origin + horizons].T[started_rows - OTHER_ROW - 1].astype(np.float32))


def _create_bucket_times(traffic: Traffic) -> Records:
    """Return a `BUCKET_TIME` record for each bucket of `traffic`, in UTC."""
    buckets = traffic.first_bucket + np.arange(len(traffic.views))
    step_s = traffic.step_s
    return traffic.config.create_bucket_times(buckets, buckets * step_s, (buckets + 1) * step_s, np.ones(len(buckets)))


def _sample_horizons(rng: Generator, buckets_per_day: int, remaining_buckets: int) -> Ints:
    """Return `PAIR_COUNT` pairs of nearby horizons below `remaining_buckets`, flattened; 0 is the next bucket.

    The first of a pair is drawn from a mixture of short, typical and long horizons.
    """
    typical_limit = min(
        90 if buckets_per_day == 1 else 7 * buckets_per_day if buckets_per_day <= 24 else 2 * buckets_per_day,
        remaining_buckets,
    )
    max_horizon = min(MAX_HORIZON_DAYS * buckets_per_day, remaining_buckets)
    sample_long = rng.uniform if buckets_per_day == 1 else partial(sample_log_uniform, rng)
    draws = [
        sample_log_uniform(rng, 1, typical_limit + 1, PAIR_COUNT),
        rng.uniform(1, typical_limit + 1, PAIR_COUNT),
        sample_long(typical_limit, max_horizon + 1, PAIR_COUNT),
    ]
    choices = rng.choice(3, PAIR_COUNT, p=[0.38, 0.42, 0.2] if buckets_per_day == 1 else [0.42, 0.48, 0.1])
    first = np.choose(choices, draws).astype(np.int64) - 1
    distance = 1 + rng.integers(0, np.minimum(first // 2 + 3, 20 * buckets_per_day))
    second = np.where(first + distance < remaining_buckets, first + distance, np.maximum(first - distance, 0))
    return np.stack([first, second], axis=1).ravel()
