"""Detecting by the wall clock that views have stopped. No bucket closes then, so event time cannot show it."""

from typing import NamedTuple

from pagecast.stream.core.settings import DAY_S
from pagecast.stream.counting.watermark import Watermark
from pagecast.stream.modeling.query import ModelQuery


class Stall(NamedTuple):
    """A period without views, up to now."""

    first_bucket: int  # the bucket after that of the last view
    expected_views: float  # since then


def detect_stall(query: ModelQuery, watermark: Watermark, lateness_s: int) -> Stall | None:
    """Return the stall, if no views have arrived for longer than a loader's next batch or chance could explain.

    Args:
        query: The models, which must have started and have no scheduled work.
        watermark: Supplies how long the input has been without views, and the newest event time.
        lateness_s: The allowed lateness, in seconds.
    """
    step_s = query.buckets.step_s
    stalled_s = watermark.stalled_ms // 1000
    if stalled_s < step_s + max(lateness_s, step_s // 2):
        return None
    # Counts beyond the newest confirmed event time come from wrong clocks.
    newest_bucket = query.buckets.get_bucket(watermark.furthest_time_s + lateness_s)
    open_buckets = query.list_open_buckets()
    first_bucket = int(open_buckets[open_buckets <= newest_bucket].max(initial=query.next_bucket - 1)) + 1
    offset = first_bucket - query.next_bucket
    bucket_count = min(stalled_s // step_s, DAY_S // step_s + 1)
    expected_views = float(query.forecast_site(offset + bucket_count)[offset:].sum())
    return Stall(first_bucket, expected_views) if query.is_implausibly_empty(expected_views) else None
