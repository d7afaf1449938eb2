"""Updating the models and scoring each count in one call, as `Forecaster.update` does."""

import numpy as np
import polars as pl

from pagecast.models.state import SITE_ROW, SectionState
from pagecast.models.types import Floats, Records
from pagecast.models.update.bucket import close_buckets
from pagecast.models.update.outputs import BUCKET_SCORE, IMPULSE_EVENT, NO_PANEL
from pagecast.stream.modeling.step import ModelStep


def score_counts(model: ModelStep, counts: pl.DataFrame, stop_bucket: int) -> Records:
    """Add `counts`, close the buckets before `stop_bucket`, and return a `BUCKET_SCORE` record for each count.

    `counts` has no bucket past `stop_bucket`. That bucket stays open, so its scores are provisional.
    """
    buffered = model.buffer.get_counts()
    counts = pl.concat([buffered, counts]) if len(buffered) else counts
    stays_open = counts["bucket"].to_numpy() >= stop_bucket
    if stays_open.any():
        closing_counts = counts.filter(~stays_open)
        open_counts = counts.filter(stays_open)
    else:
        closing_counts = counts
        open_counts = counts.clear()
    model.buffer.replace_counts(open_counts)
    closed_scores = np.empty(0, BUCKET_SCORE)
    if len(closing_counts) or (model.has_started and stop_bucket > model.target_bucket):
        closed_scores = model.close_and_score(closing_counts, stop_bucket)
    if open_counts.is_empty():
        return closed_scores[len(buffered) :]
    scores = np.empty(len(counts), BUCKET_SCORE)
    scores[~stays_open] = closed_scores
    given_pages = counts.slice(len(buffered)).filter(stays_open[len(buffered) :])["page"]
    is_given = open_counts["page"].is_in(given_pages.implode()).to_numpy()  # Earlier calls scored the other pages.
    scores[np.flatnonzero(stays_open)[is_given]] = _score_open_bucket(model, open_counts.filter(is_given), stop_bucket)
    return scores[len(buffered) :]


def _score_open_bucket(model: ModelStep, counts: pl.DataFrame, bucket: int) -> Records:
    """Return the `BUCKET_SCORE` of each of `counts` by closing `bucket` on a copy of their pages. New pages get NaN."""
    source_rows = np.append(SITE_ROW, model.series.find_rows(counts["page"]).clip(SITE_ROW))
    copied_rows, inverse = np.unique(source_rows, return_inverse=True)
    rows = inverse[1:]
    state = model.series.state.select_rows(copied_rows)
    views: Floats = counts["views"].to_numpy(writable=True)
    scores = np.empty(len(counts), BUCKET_SCORE)
    close_buckets(
        state,
        SectionState.create_empty(1),
        model.site_status.copy(),
        model.config,
        model.create_bucket_times(np.array([bucket])),
        np.array([0, len(counts)]),
        (rows, views),
        scores,
        np.empty(2 * len(copied_rows) + 1, IMPULSE_EVENT),
        NO_PANEL,
    )
    is_new = (rows == SITE_ROW) | ~state.series_summary["in_use"][rows]
    scores[is_new] = (np.nan, np.nan, np.nan, False)
    return scores
