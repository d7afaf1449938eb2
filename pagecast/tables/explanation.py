"""The decomposition of one series' forecast, as `Forecaster.explain` returns it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from pagecast.stream.modeling.query import ModelQuery
from pagecast.tables.style import FrameStyle


@dataclass(frozen=True)
class Explanation:
    """The components of one page's forecast, and its recent impulses.

    Attributes:
        page: The page's name.
        parts: A frame with a row for each future bucket: `time`, `level` in views, the factors `daily`, `weekly`,
            `yearly` and `events`, and `median`. Up to rounding, (1 + level) x the factors = 1 + median.
        impulses: A frame of the last impulses, which the model excluded: `time`, `kind`, the number of `buckets`,
            and the total `views` and `expected` views.
        borrowed: Whether the page is under two years old, and part of its yearly factor comes from other pages.
    """

    page: str
    parts: Any
    impulses: Any
    borrowed: bool

    def __str__(self) -> str:
        """Return the page's name and both frames as text."""
        borrowed_note = "Its season is borrowed from the pages that it moves with.\n" if self.borrowed else ""
        return f"{self.page}\n{borrowed_note}{self.parts}\nImpulses set aside:\n{self.impulses}"


def explain_series(query: ModelQuery, row: int, horizon: int, style: FrameStyle) -> Explanation:
    """Decompose the forecast of the series in `row` over `horizon` buckets, into frames of the user's `style`."""
    rows = np.array([row])
    buckets = query.next_bucket + np.arange(horizon)
    components = query.compute_components(row, buckets)
    parts = {
        "time": style.build_time_column(query.buckets, buckets),
        **components.values,
        "median": query.forecast_views(rows, horizon).median[0],
    }
    past_impulses = query.list_past_impulses(row)
    impulses = {
        "time": style.build_time_column(query.buckets, past_impulses.first_buckets),
        "kind": pl.Series(past_impulses.kinds, dtype=pl.String),
        "buckets": past_impulses.bucket_counts,
        "views": past_impulses.views,
        "expected": past_impulses.expected,
    }
    return Explanation(
        page=query.get_names(rows)[0],
        parts=style.to_native(pl.DataFrame(parts).cast({pl.Float32: pl.Float64})),
        impulses=style.to_native(pl.DataFrame(impulses).cast({pl.Float32: pl.Float64})),
        borrowed=components.is_borrowed,
    )
