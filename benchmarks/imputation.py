"""Imputation of missing values: the error on real pages, and CPU time and memory at scale.

    python -m benchmarks.imputation daily.parquet [--pages 100000]

One 21-day block is masked for each 210 days of each page. The baseline interpolates logs linearly between the nearest
values on the same weekday. `complete` and scikit-learn's IterativeImputer receive the logs minus each page's mean.
At scale, the pages are simulated and 730 days long: the pool is fitted, and a forecast fits every page's loadings.
"""

import time
import tracemalloc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
from sklearn.impute import IterativeImputer

import pagecast
from benchmarks import datasets
from benchmarks.arguments import create_parser
from pagecast.models.pooling.imputation import impute_views
from pagecast.stream.core.settings import DAY_S, Settings
from pagecast.stream.modeling.query import ModelQuery
from pagecast.stream.modeling.step import ModelStep

BLOCK_DAYS = 21
DAYS_PER_BLOCK = 210
SIMULATED_DAYS = 730
FIRST_SIMULATED_DAY = 19_000  # days since 1970

type Imputer = Callable[[np.ndarray], np.ndarray]  # replaces the NaNs of an array of shape (pages, days)


def interpolate_by_weekday(views: np.ndarray) -> np.ndarray:
    """Return `views`, of shape (pages, days), with NaNs interpolated linearly on logs within each weekday."""
    log_views = np.log1p(views)
    for weekday in range(7):
        weekday_values = pd.DataFrame(log_views[:, weekday::7].T)
        log_views[:, weekday::7] = weekday_values.interpolate(limit_direction="both").to_numpy().T
    return np.expm1(log_views)


def impute_centered_logs(imputer: Imputer, views: np.ndarray) -> np.ndarray:
    """Apply `imputer` to log(1 + `views`) minus each page's mean, and convert back. The shape is (pages, days)."""
    log_views = np.log1p(views)
    page_means = np.nanmean(log_views, axis=1, keepdims=True)
    return np.expm1(imputer(log_views - page_means) + page_means).clip(0)


IMPUTERS: dict[str, Imputer] = {
    "by weekday": interpolate_by_weekday,
    "fill": partial(impute_views, buckets_per_day=1),
    "complete": partial(impute_centered_logs, lambda values: pagecast.complete(values).values),
    "IterativeImputer": partial(
        impute_centered_logs, lambda values: IterativeImputer(max_iter=3).fit_transform(values.T).T
    ),
}


def create_block_mask(page_count: int, day_count: int) -> np.ndarray:
    """Return a boolean array of shape (pages, days) that is True in seeded random blocks of `BLOCK_DAYS` days."""
    rng = np.random.default_rng(0)
    block_starts = rng.integers(7, day_count - BLOCK_DAYS - 7, (page_count, day_count // DAYS_PER_BLOCK, 1))
    masked_days = (block_starts + np.arange(BLOCK_DAYS)).reshape(page_count, -1)
    mask = np.zeros((page_count, day_count), bool)
    np.put_along_axis(mask, masked_days, True, axis=1)
    return mask


def report_errors(path: Path) -> None:
    """Print each imputer's sMAPE on masked blocks, and its CPU time, for each site in the Parquet file at `path`."""
    impute_views(np.array([[1.0, np.nan, 1.0]] * 4), 1)  # Loads the kernels outside the timed region.
    for site, table in datasets.read_sites(path):
        views = table.to_numpy().T
        mask = create_block_mask(*views.shape)
        for name, imputer in IMPUTERS.items():
            start_s = time.process_time()
            imputed = imputer(np.where(mask, np.nan, views))
            smape = datasets.compute_smape(imputed[mask], views[mask])
            print(f"{site:11} {name:17} sMAPE {smape:5.1f}  {time.process_time() - start_s:5.1f} CPU-s", flush=True)


@contextmanager
def report_resource_usage(label: str) -> Iterator[None]:
    """Print `label` with the CPU time and the peak of newly allocated memory of the `with` block."""
    tracemalloc.start()
    start_s = time.process_time()
    yield
    cpu_s = time.process_time() - start_s
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    print(f"{label}: {cpu_s:.1f} CPU-s, {peak_bytes / 1e6:,.0f} MB peak")


def report_usage_at_scale(page_count: int) -> None:
    """Print the CPU time and memory of the pool and of `complete`, on simulated rank-3 pages with 10% missing."""
    rng = np.random.default_rng(0)
    loadings = rng.normal(0, 0.2, (page_count, 3)).astype(np.float32)
    factors = rng.normal(size=(3, SIMULATED_DAYS)).astype(np.float32)
    log_views = 4 + loadings @ factors
    page_names = pl.Series(np.arange(page_count)).cast(pl.String)
    model = ModelStep(Settings(DAY_S, max_pages=page_count))
    for day in range(SIMULATED_DAYS):
        is_missing = rng.random(page_count) < 0.1
        log_views[:, day] = np.where(is_missing, np.nan, log_views[:, day] + rng.normal(0, 0.2, page_count))
        bucket = FIRST_SIMULATED_DAY + day
        views = np.expm1(log_views[:, day], dtype=float)
        counts = pl.DataFrame({"page": page_names, "bucket": np.full(page_count, bucket), "views": views})
        model.close_and_score(counts, bucket + 1)
    query = ModelQuery(model)
    rows = query.list_rows()
    with report_resource_usage(f"pool fit and forecast of {page_count:,} pages"):
        model.pool.refit_factors(model.series.state, FIRST_SIMULATED_DAY + SIMULATED_DAYS, model.config)
        query.forecast_views(rows, horizon=1, level=80)
    with report_resource_usage(f"complete() on {page_count:,} x {SIMULATED_DAYS}"):
        pagecast.complete(log_views)


def main() -> None:
    """Print the imputation errors on real pages, then the resource usage on simulated ones."""
    parser = create_parser(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--pages", type=int, default=100_000)
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", ".*Early stopping")
    report_errors(arguments.data)
    report_usage_at_scale(arguments.pages)


if __name__ == "__main__":
    main()
