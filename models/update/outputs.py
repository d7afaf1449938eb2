"""What closing a bucket writes besides the state: impulse events, scores, and the calibration panel's views."""

import math

import numpy as np

from pagecast.models.jit import inline
from pagecast.models.state import State
from pagecast.models.types import Floats, Ints, Record, create_record_dtype

SURGE = 1  # `kind` of an event, and `sign` of an impulse or alarm
DROP = -1  # likewise
SILENCE = 0  # `kind` of the event for a site without records

IMPULSE_EVENT = create_record_dtype(
    bucket="i8",  # in which the impulse or silence started or closed
    row="i8",  # of the series
    kind="i1",  # SURGE, DROP or SILENCE
    status="i1",  # `impulses.STARTED`, `ENDED` or `SHIFTED`
    views="f8",  # observed in that bucket
    expected="f8",  # median forecast for it, in views
    score="f8",  # its error in standard deviations
)
BUCKET_SCORE = create_record_dtype(
    expected="f8",  # median forecast, in views
    variance="f4",  # of the forecast, in log(1 + views)
    score="f4",  # error in standard deviations
    impulse="?",  # the bucket is inside an impulse
)
NO_PANEL = np.empty(0, np.int64), np.empty((1, 0), np.float32)  # the `panel` argument that records nothing


@inline
def record_panel(panel: tuple[Ints, Floats], state: State, bucket: int, was_updated: bool) -> None:
    """Write the last closed views of the panel's rows to its ring buffer at `bucket`; NaN unless `was_updated`."""
    rows, recent_views = panel
    for slot in range(len(rows)):
        views = state.series_summary[rows[slot]].views if was_updated else math.nan
        recent_views[bucket % len(recent_views), slot] = views


@inline
def write_score(out: Record, state: State, row: int) -> None:
    """Fill the `BUCKET_SCORE` record `out` from the last closed bucket of series `row`."""
    summary = state.series_summary[row]
    out.expected = summary.expected
    out.variance = summary.variance
    out.score = summary.score
    out.impulse = state.impulses[row].sign != 0 and not math.isnan(summary.views)


@inline
def write_event(out: Record, bucket: int, row: int, kind: int, status: int, summary: Record) -> None:
    """Fill the `IMPULSE_EVENT` record `out`, taking its views, forecast and score from the series' `summary`."""
    out.bucket = bucket
    out.row = row
    out.kind = kind
    out.status = status
    out.views = summary.views
    out.expected = summary.expected
    out.score = summary.score
