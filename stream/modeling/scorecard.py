"""Error metrics by horizon and method, in the form that a backtest and a live run share."""

from typing import Any

import polars as pl

from pagecast.models.evaluation.metrics import Metrics

# For each band of horizons: its first and last horizon in buckets, and the metrics of each method.
type Scorecard = list[tuple[int, int, dict[str, Metrics]]]

_KEY_SCHEMA = {"horizon": pl.String, "method": pl.String, "values": pl.Int64}
_SCHEMA = _KEY_SCHEMA | dict.fromkeys(Metrics._fields[1:], pl.Float64)


def to_score_rows(scorecard: Scorecard) -> list[dict[str, Any]]:
    """Return a dict for each band and method, with `horizon`, `method` and the metrics rounded to two decimals."""
    return [
        {"horizon": f"{first}-{last}" if last > first else str(last), "method": method}
        | {name: value and round(value, 2) for name, value in metrics._asdict().items()}
        for first, last, methods in scorecard
        for method, metrics in methods.items()
    ]


def to_score_table(scorecard: Scorecard) -> pl.DataFrame:
    """Return the rows of `to_score_rows` as a frame."""
    return pl.DataFrame(to_score_rows(scorecard), schema=_SCHEMA)
