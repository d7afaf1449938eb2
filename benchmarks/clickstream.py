"""Simulated raw page-view events."""

from functools import cache

import numpy as np
import polars as pl

# 2026-09-21T14:00Z. A worker rejects times ahead of the wall clock, so accelerated event time starts in the past.
START_TIME_S = 1_789_999_200


@cache
def create_page_names(page_count: int) -> pl.Series:
    """Return the paths `/articles/N-a-title` for N from 0 to `page_count` - 1. The result is cached."""
    return pl.Series([f"/articles/{index}-a-title" for index in range(page_count)])


def encode_events(pages: pl.Series, times_ms: np.ndarray) -> tuple[list[bytes], list[bytes]]:
    """Encode one Kafka record for each pair of a page and a Unix time in milliseconds.

    Returns:
        The keys, which are the pages, and the values, which are JSON objects of `page` and an ISO 8601 `time`.
    """
    times = pl.Series(times_ms).cast(pl.Datetime("ms")).dt.to_string("%Y-%m-%dT%H:%M:%S%.3fZ")
    values = pl.DataFrame({"page": pages, "time": times}).to_struct().struct.json_encode()
    return pages.cast(pl.Binary).to_list(), values.cast(pl.Binary).to_list()


def sample_zipf_pages(rng: np.random.Generator, page_count: int, sample_count: int) -> pl.Series:
    """Draw `sample_count` names from `page_count` pages, with probability inversely proportional to rank."""
    weights = 1 / np.arange(1, page_count + 1)
    return create_page_names(page_count).gather(rng.choice(page_count, sample_count, p=weights / weights.sum()))
