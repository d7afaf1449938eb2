"""Coverage of the 80% interval of 30-day totals on real pages, and the bias of their median and mean.

python -m benchmarks.totals daily.parquet
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks import datasets
from benchmarks.arguments import create_parser
from pagecast import Forecaster

PERIOD_DAYS = 30
ORIGIN_STRIDE_DAYS = 97


def backtest_totals(views: pd.DataFrame) -> Iterator[pd.DataFrame]:
    """Forecast `PERIOD_DAYS` totals from rolling origins in one site's daily `views`, of shape (days, pages).

    Yields:
        For each origin, the columns lower, median, upper, mean and actual, of the pages with no missing day.
    """
    forecaster = Forecaster("1d")
    rows = datasets.to_long_table(views)
    for origin in range(ORIGIN_STRIDE_DAYS, len(views) - PERIOD_DAYS, ORIGIN_STRIDE_DAYS):
        is_new = rows["time"].between(views.index[origin - ORIGIN_STRIDE_DAYS], views.index[origin - 1])
        forecaster.update(rows[is_new])
        totals = forecaster.total(f"{PERIOD_DAYS}d").set_index("page")
        actual = views.iloc[origin : origin + PERIOD_DAYS].sum(skipna=False).dropna()
        yield totals[["lower", "median", "upper", "mean"]].join(actual.rename("actual"), how="inner")


def main() -> None:
    """Print the interval's miss rates and the bias of the median and the mean, over all sites."""
    parser = create_parser(__doc__)
    parser.add_argument("data", type=Path)
    arguments = parser.parse_args()
    results = [result for _, views in datasets.read_sites(arguments.data) for result in backtest_totals(views)]
    lower, median, upper, mean, actual = np.concatenate(results).T
    below_fraction = np.mean(actual < lower)
    above_fraction = np.mean(actual > upper)
    print(f"{len(actual):,} totals: {below_fraction:.1%} below the interval, {above_fraction:.1%} above it")
    print(
        f"{np.mean(actual > median):.1%} above the median, whose sMAPE is {datasets.compute_smape(median, actual):.1f}"
    )
    print(f"actual / mean, capped at 10: {np.minimum(actual / (mean + 1e-9), 10).mean():.3f} on average")


if __name__ == "__main__":
    main()
