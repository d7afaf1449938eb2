"""Forecast error on real pages, from eight rolling origins. No method receives data from after an origin.

    python -m benchmarks.accuracy DATA SUITE [METHOD ...] [--studies DIR]

DATA is a directory with daily.parquet and hourly.parquet. The suites:
    daily      the full history, with origins from day 735 on; 90 days ahead
    young      every page has only 56 days of history; 28 days ahead
    newcomer   every third page has only 56 days of history, and only those are scored; 90 days ahead
    year       pages whose first two years correlate above 0.6 by week; 365 days ahead, from three origins
    hourly     12 weeks of history; 168 hours ahead
A method is a pagecast model; seasonal_median, prophet or chronos; or, with the weights from `training --studies`:
    unseen             `auto`, with each site held out of its training
    unseen-unpooled    the same, with pooling disabled
    simulated...       `auto` with the weights file of that name
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import pandas as pd

from benchmarks import datasets
from benchmarks.arguments import create_parser
from benchmarks.peers.forecasters import PEER_FORECASTERS
from pagecast import Forecaster
from pagecast.models import MODEL_NAMES
from pagecast.models.forecasting import ensemble
from pagecast.stream.modeling.step import ModelStep

QUANTILE_LEVELS = np.array([0.1, 0.5, 0.9])
MIN_HISTORY_VALUES = 28
SHORT_HISTORY_DAYS = 56
MIN_YEARLY_CORRELATION = 0.6


class Suite(NamedTuple):
    """A rolling-origin evaluation. Its origin and lengths are in buckets."""

    file_stem: str
    step: str
    first_origin: int
    horizon: int
    history_length: int | None = None  # None for the full history
    origin_count: int = 8


SUITES = {
    "daily": Suite("daily", "1d", 735, 90),
    "young": Suite("daily", "1d", 735, 28, history_length=SHORT_HISTORY_DAYS),
    "newcomer": Suite("daily", "1d", 735, 90),
    "year": Suite("daily", "1d", 735, 365, origin_count=3),
    "hourly": Suite("hourly", "1h", 3000, 168, history_length=2016),
}


class Split(NamedTuple):
    """The views around one origin, with a row per time and a column per page."""

    history: pd.DataFrame  # of every page with enough data
    actual: pd.DataFrame  # over the horizon, of the scored pages only


def select_origins(suite: Suite, bucket_count: int) -> range:
    """Return the suite's evenly spaced forecast origins in a series of `bucket_count`, or none if it is too short."""
    stride = (bucket_count - suite.horizon - suite.first_origin) // (suite.origin_count - 1)
    if stride <= 0:
        return range(0)
    while math.gcd(stride, 42) > 1:  # A stride coprime to 7 and 24 varies the weekday and the hour.
        stride -= 1
    return range(suite.first_origin, suite.first_origin + stride * suite.origin_count, stride)


def compute_yearly_correlation(views: pd.DataFrame) -> pd.Series:
    """Return, by page, the correlation between the first and second year of weekly medians of log daily `views`."""
    weekly_medians = np.log1p(views.iloc[:728]).groupby(np.arange(728) // 7).median()
    return weekly_medians[:52].corrwith(weekly_medians[52:].reset_index(drop=True))


def generate_splits(suite_name: str, views: pd.DataFrame) -> Iterator[Split]:
    """Split one site's `views`, of shape (times, pages), at each origin of the suite that has a page to score."""
    suite = SUITES[suite_name]
    for origin in select_origins(suite, len(views)):
        history = views.iloc[origin - (suite.history_length or origin) : origin]
        actual = views.iloc[origin : origin + suite.horizon]
        has_enough_data = (history.count() >= MIN_HISTORY_VALUES) & (actual.count() > suite.horizon / 2)
        history = history.loc[:, has_enough_data].copy()
        scored_pages = list(history.columns)
        if suite_name == "newcomer":
            history.iloc[:-SHORT_HISTORY_DAYS, 2::3] = np.nan
            scored_pages = [page for page in scored_pages[2::3] if history[page].count() >= MIN_HISTORY_VALUES]
        elif suite_name == "year":
            correlations = compute_yearly_correlation(views)
            scored_pages = [page for page in scored_pages if correlations[page] > MIN_YEARLY_CORRELATION]
        if scored_pages:
            yield Split(history, actual[scored_pages])


@contextmanager
def patch_model(method: str, site: str, studies_directory: Path) -> Iterator[None]:
    """Within the context, make pagecast use the network weights and pooling setting of `method` for `site`."""
    if method in MODEL_NAMES:
        weights_path = ensemble.WEIGHTS_PATH
    elif method.startswith("unseen"):
        weights_path = studies_directory / f"without-{site}.npz"
    else:
        weights_path = studies_directory / f"{method}.npz"
    with (
        patch.object(ensemble, "WEIGHTS_PATH", weights_path),
        patch.object(ModelStep, "use_pool", not method.endswith("unpooled")),
    ):
        ensemble.load_weights.cache_clear()
        try:
            yield
        finally:
            ensemble.load_weights.cache_clear()


def forecast_with_pagecast(model_name: str, suite: Suite, splits: list[Split]) -> list[np.ndarray]:
    """Forecast the scored pages of each split, updating incrementally when its history extends the previous one.

    Returns:
        For each split, views at `QUANTILE_LEVELS`, of shape (pages, horizon, 3).
    """
    quantiles = []
    forecaster = None
    consumed = pd.DataFrame()
    for history, actual in splits:
        if forecaster is None or not history.iloc[: len(consumed)].equals(consumed):
            forecaster = Forecaster(suite.step, model_name)
            consumed = pd.DataFrame()
        rows = datasets.to_long_table(history)
        forecaster.update(rows[rows["time"] >= history.index[len(consumed)]])
        consumed = history
        forecast = forecaster.forecast(suite.horizon).set_index("page")
        scored = forecast.loc[actual.columns, ["lower", "median", "upper"]]
        quantiles.append(scored.to_numpy().reshape(-1, suite.horizon, 3))
    return quantiles


def forecast_site(
    method: str, site: str, suite: Suite, splits: list[Split], studies_directory: Path
) -> list[np.ndarray]:
    """Forecast the scored pages of each split of `site` with `method`: a peer, a model, or a study's weights.

    Returns:
        For each split, views at `QUANTILE_LEVELS`, of shape (pages, horizon, 3).
    """
    if method in PEER_FORECASTERS:
        return [PEER_FORECASTERS[method](history[actual.columns], suite.horizon) for history, actual in splits]
    with patch_model(method, site, studies_directory):
        return forecast_with_pagecast(method if method in MODEL_NAMES else "auto", suite, splits)


def format_metrics(quantiles: np.ndarray, actual: np.ndarray) -> str:
    """Return one line with the sMAPE, the pinball loss on logs and the coverage of the 80% interval.

    Args:
        quantiles: Forecast views at `QUANTILE_LEVELS`, of shape (forecasts, horizon, 3).
        actual: Observed views, of shape (forecasts, horizon). NaNs are ignored.
    """
    lower, median, upper = np.moveaxis(quantiles, -1, 0)
    log_errors = np.log1p(actual)[..., None] - np.log1p(quantiles)
    pinball_loss = np.nanmean(np.maximum(QUANTILE_LEVELS * log_errors, (QUANTILE_LEVELS - 1) * log_errors))
    is_covered = (lower.round() <= actual) & (actual <= upper.round())
    coverage = is_covered[~np.isnan(actual)].mean()
    smape = datasets.compute_smape(median, actual)
    return f"sMAPE {smape:.2f}  pinball {pinball_loss:.4f}  coverage {coverage:.1%}  of {len(actual):,} forecasts"


def main() -> None:
    """Print each method's forecast error on one suite, over all sites."""
    parser = create_parser(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("methods", nargs="*", default=[*MODEL_NAMES, "seasonal_median"])
    parser.add_argument("--studies", type=Path, default=Path("studies"))
    arguments = parser.parse_args()
    suite = SUITES[arguments.suite]
    sites = datasets.read_sites(arguments.data / f"{suite.file_stem}.parquet")
    splits_by_site = {site: list(generate_splits(arguments.suite, views)) for site, views in sites}
    actual = np.concatenate([split.actual.to_numpy().T for splits in splits_by_site.values() for split in splits])
    for method in arguments.methods:
        quantiles = []
        for site, splits in splits_by_site.items():
            quantiles += forecast_site(method, site, suite, splits, arguments.studies)
        print(f"{arguments.suite} {method:32} {format_metrics(np.concatenate(quantiles), actual)}", flush=True)


if __name__ == "__main__":
    main()
