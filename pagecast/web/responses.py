"""The bodies of the API's responses, built from a `PipelineQuery`. `schemas` describes their fields."""

import io
import time
from collections.abc import Iterable
from datetime import datetime
from typing import Any

import numpy as np
import polars as pl

from pagecast.models.calendar import DAYS_PER_WEEK
from pagecast.models.forecasting.quantiles import compute_interval
from pagecast.models.types import Floats, Ints
from pagecast.stream.core.outputs import to_json_count
from pagecast.stream.core.settings import DAY_S, DEFAULT_LEVEL
from pagecast.stream.modeling.query import SortOrder
from pagecast.stream.pipeline.handle import EngineHandle
from pagecast.stream.pipeline.history import SeriesHistory
from pagecast.stream.pipeline.query import PipelineQuery
from pagecast.tables.writers import write_csv

type JsonObject = dict[str, Any]

# Live data is stale once the last closed bucket is older than this many steps, the lateness and the margin.
STALE_AFTER_STEPS = 2
STALE_MARGIN_S = 60
MAX_DAY_CURVE_POINTS = 96
WEEKS_IN_YEAR_CURVE = 53
_IMPULSE_KINDS = {0: None, 1: "surge", -1: "drop"}
_CSV_SCHEMA = pl.Schema(
    {"time": pl.String} | dict.fromkeys(("views", "expected", "lower", "upper"), pl.Float64) | {"impulse": pl.String}
)


def build_status(handle: EngineHandle) -> JsonObject:
    """Return a `schemas.Status`: the engine's health, the pipeline's progress, and whether the data is current.

    `age_s` and the state "stale" depend on the wall clock.
    """
    pipeline = handle.pipeline
    if pipeline is None:
        return handle.health | {"state": "starting"}
    query = PipelineQuery(pipeline)
    settings = query.settings
    status = handle.health | settings.immutable_settings | query.get_progress()
    status |= {"step_s": settings.step_s, "horizon": settings.effective_horizon}
    if not query.has_closed_bucket:
        return status | {"state": "ended" if handle.source == "ended" else "warming up", "closed_before": None}
    age_s = int(time.time() - datetime.fromisoformat(status["closed_before"]).timestamp())
    is_stale = age_s > STALE_AFTER_STEPS * settings.step_s + settings.lateness_s + STALE_MARGIN_S
    state = {"live": "stale" if is_stale else "live", "files": "reading"}.get(handle.source, handle.source)
    return status | {"state": state, "age_s": age_s}


def build_page_list(query: PipelineQuery, search: str, order: SortOrder, offset: int, limit: int) -> JsonObject:
    """Return a `schemas.Paged` of the pages whose name contains `search`, with their last closed bucket."""
    listing = query.search_pages(search, order, offset, limit)
    last_bucket = listing.last_bucket
    items = _zip_columns(
        page=listing.names,
        views=_round_values(last_bucket.views),
        expected=_round_values(last_bucket.expected),
        score=_round_values(last_bucket.score),
        impulse=_name_impulses(last_bucket.impulse_sign),
    )
    return _wrap_items(items, listing.total_count, offset)


def build_history(query: PipelineQuery, page: str, offset: int, limit: int) -> JsonObject:
    """Return a `schemas.History` of up to `limit` buckets of `page`, newest first, skipping `offset` of them.

    Raises:
        UnknownPageError: No bucket of `page` has closed.
    """
    history = query.get_history(page)
    selected = SeriesHistory._make(values[::-1][offset : offset + limit] for values in history)
    lower, upper = compute_interval(selected.expected, selected.variance, DEFAULT_LEVEL)
    items = _zip_columns(
        time=_format_buckets(query, selected.buckets),
        views=_round_values(selected.views),
        expected=_round_values(selected.expected),
        lower=_round_values(lower),
        upper=_round_values(upper),
        impulse=_name_impulses(selected.impulse_sign),
    )
    return _wrap_items(items, len(history.buckets), offset) | {"age": query.get_observation_count(page)}


def build_explanation(query: PipelineQuery, page: str) -> JsonObject:
    """Return a `schemas.Explanation`: the components of the forecast over a day, a week and a year.

    Raises:
        UnknownPageError: No bucket of `page` has closed.
    """
    buckets_per_day = DAY_S // query.settings.step_s
    day_steps = np.arange(0, buckets_per_day, max(buckets_per_day // MAX_DAY_CURVE_POINTS, 1))
    week_steps = buckets_per_day * np.arange(DAYS_PER_WEEK)
    year_steps = buckets_per_day * DAYS_PER_WEEK * np.arange(WEEKS_IN_YEAR_CURVE)
    all_steps = np.unique(np.concatenate([day_steps, week_steps, year_steps]))
    first_bucket, components, impulses = query.explain_page(page, all_steps)

    def build_curve(component: str, steps: Ints) -> JsonObject:
        """Return a `schemas.Curve` of one `component` at `steps` buckets after the first forecast."""
        values = components.values[component][np.searchsorted(all_steps, steps)]
        return {"time": _format_buckets(query, first_bucket + steps), "values": values.astype(float).round(4).tolist()}

    impulse_items = _zip_columns(
        time=_format_buckets(query, impulses.first_buckets),
        kind=impulses.kinds,
        buckets=impulses.bucket_counts.tolist(),
        views=_round_values(impulses.views),
        expected=_round_values(impulses.expected),
    )
    return {
        "page": page,
        "level": build_curve("level", year_steps),
        "day": build_curve("daily", day_steps) if buckets_per_day > 1 else None,
        "week": build_curve("weekly", week_steps),
        "year": build_curve("yearly", year_steps),
        "borrowed": components.is_borrowed,
        "impulses": impulse_items[::-1],
    }


def build_csv(query: PipelineQuery, page: str, horizon: int | None, max_past_buckets: int) -> bytes:
    """Return up to `max_past_buckets` of `page` and its forecast as CSV. `expected` is the median in both parts.

    A `horizon` of None means the run's horizon.

    Raises:
        UnknownPageError: No bucket of `page` has closed.
    """
    forecast = query.forecast_page(page, horizon)
    past = pl.DataFrame(build_history(query, page, 0, max_past_buckets)["items"][::-1], _CSV_SCHEMA)
    first_bucket = query.buckets.get_bucket(int(datetime.fromisoformat(forecast.start).timestamp()))
    times = _format_buckets(query, first_bucket + np.arange(len(forecast.median)))
    future = pl.DataFrame(
        {"time": times, "expected": forecast.median, "lower": forecast.lower, "upper": forecast.upper}
    )
    table = pl.concat([past, future], how="diagonal_relaxed")
    file = io.BytesIO()
    write_csv([table.select(pl.lit(page).alias("page"), pl.all())], file)
    return file.getvalue()


def paginate_items(items: list[JsonObject], offset: int, limit: int) -> JsonObject:
    """Return a `schemas.Paged` of up to `limit` of all `items`, from `offset` on."""
    return _wrap_items(items[offset : offset + limit], len(items), offset)


def _wrap_items(items: list[JsonObject], total_count: int, offset: int) -> JsonObject:
    """Return a `schemas.Paged` for the `items` that start at `offset` among `total_count`."""
    next_offset = offset + len(items)
    return {"items": items, "total": total_count, "next_offset": next_offset if next_offset < total_count else None}


def _format_buckets(query: PipelineQuery, buckets: Ints) -> list[str]:
    """Return the start of each of `buckets` in RFC 3339."""
    starts_s = query.buckets.get_start_times(np.asarray(buckets, np.int64))
    return list(map(query.buckets.format_time, starts_s.tolist()))


def _round_values(values: Floats) -> list[float | None]:
    """Return `values` for JSON: with two decimals, as integers where whole, and None for NaN."""
    return list(map(to_json_count, values.astype(np.float64).round(2).tolist()))


def _name_impulses(signs: Ints) -> list[str | None]:
    """Return "surge", "drop" or None for each impulse sign."""
    return [_IMPULSE_KINDS[sign] for sign in signs.tolist()]


def _zip_columns(**columns: Iterable[Any]) -> list[JsonObject]:
    """Return a dict for each row of equally long `columns`."""
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
