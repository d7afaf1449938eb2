"""Simulated traffic as records, files and frames. `pages` maps each page to its views by bucket."""

import json
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import polars as pl

MINUTE = 60
HOUR = 3600
DAY = 86_400
MONDAY = int(datetime(2024, 1, 1, tzinfo=UTC).timestamp())


def format_time(time_s):
    """Return a Unix time in RFC 3339, in UTC."""
    return datetime.fromtimestamp(time_s, UTC).isoformat()


def make_count_records(pages, step_s=HOUR, start_s=MONDAY):
    """Return a record for each page and bucket, in time order. None gives null views, and NaN omits the record."""
    return [
        {
            "page": page,
            "time": format_time(start_s + index * step_s),
            "views": None if views[index] is None else int(views[index]),
        }
        for index in range(max(map(len, pages.values())))
        for page, views in pages.items()
        if index < len(views) and views[index] == views[index]
    ]


def make_event_records(pages, step_s=HOUR, start_s=MONDAY):
    """Return a record for each view, in time order, spread evenly over its bucket."""
    events = [
        (start_s + index * step_s + number * step_s // views, page)
        for page, series in pages.items()
        for index, views in enumerate(map(int, series))
        for number in range(views)
    ]
    return [{"page": page, "time": format_time(time_s)} for time_s, page in sorted(events)]


def simulate_pages(pages, buckets, per_day, usual=100, seed=0, surprises=3):
    """Return `buckets` seasonal Poisson counts around `usual` for `pages` pages, each with `surprises` impulses."""
    random = np.random.default_rng(seed)
    indices = np.arange(buckets)
    season = 0.5 * np.sin(2 * np.pi * indices / per_day) - 0.3 * (indices // per_day % 7 >= 5)
    series = {}
    for number in range(pages):
        rate = usual * np.exp(season + 0.3 * np.sin(2 * np.pi * indices / per_day / 365 + number))
        for start in random.integers(min(buckets // 4, 300), buckets, surprises):
            rate[start : start + random.integers(1, 5)] *= random.choice([0, 8])
        series[f"/page/{number}"] = random.poisson(rate)
    return series


def write_lines(path, records):
    """Append `records` to `path` as JSON Lines, and return the path."""
    with Path(path).open("a") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)
    return Path(path)


def make_frame(pages, step_s=DAY, start_s=MONDAY):
    """Return the records of `make_count_records` as a polars frame with UTC datetimes."""
    table = pl.DataFrame(make_count_records(pages, step_s, start_s), schema_overrides={"views": pl.Float64})
    return table.with_columns(pl.col("time").str.to_datetime(time_zone="UTC"))


def make_table(views, step_s=DAY, start_s=MONDAY):
    """Return a frame in time order from an array of shape (pages, buckets). NaN gives null views."""
    buckets, pages = np.divmod(np.arange(views.size), len(views))
    names = pl.Series([f"/{number:04}" for number in range(len(views))]).gather(pages)
    time = pl.from_epoch(pl.Series(start_s + buckets * step_s)).dt.replace_time_zone("UTC")
    return pl.DataFrame({"page": names, "time": time, "views": views.T.ravel().astype(float)}, nan_to_null=True)
