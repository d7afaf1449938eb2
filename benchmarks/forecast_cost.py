"""CPU time to consume one value and refresh a page's 90-day forecast, against Chronos-2's for that forecast.

    python -m benchmarks.forecast_cost daily.parquet        after: pip install chronos-forecasting

The largest site receives its last 64 days, one day per call, and returns every page's forecast as a frame after each.
That includes two pool fits and eight calibration rounds. Chronos-2 forecasts 32 of the same pages in one batch.
"""

import time
from pathlib import Path

import pandas as pd

from benchmarks import datasets
from benchmarks.arguments import create_parser
from benchmarks.peers.forecasters import forecast_chronos
from pagecast import Forecaster

TIMED_DAYS = 64
HORIZON_DAYS = 90
CHRONOS_BATCH_SIZE = 32


def measure_pagecast(views: pd.DataFrame) -> float:
    """Return the CPU-seconds per page of one update and forecast, over the last `TIMED_DAYS` rows of `views`."""
    daily_frames = [datasets.to_long_table(views.iloc[[day]]) for day in range(-TIMED_DAYS, 0)]
    forecaster = Forecaster("1d")
    forecaster.update(datasets.to_long_table(views.iloc[:-TIMED_DAYS]))
    forecaster.forecast(HORIZON_DAYS)
    start_s = time.process_time()
    for frame in daily_frames:
        forecaster.update(frame)
        forecaster.forecast(HORIZON_DAYS)
    return (time.process_time() - start_s) / TIMED_DAYS / len(views.columns)


def measure_chronos(views: pd.DataFrame) -> float:
    """Return Chronos-2's CPU-seconds per page to forecast one batch of the columns of `views`, excluding loading."""
    forecast_chronos(views.iloc[:, :1], HORIZON_DAYS)
    start_s = time.process_time()
    forecast_chronos(views.iloc[:, :CHRONOS_BATCH_SIZE], HORIZON_DAYS)
    return (time.process_time() - start_s) / CHRONOS_BATCH_SIZE


def main() -> None:
    """Print the CPU time per page of `auto` and of Chronos-2 on the largest site, and their ratio."""
    parser = create_parser(__doc__)
    parser.add_argument("data", type=Path)
    arguments = parser.parse_args()
    views_by_site = dict(datasets.read_sites(arguments.data))
    views = max(views_by_site.values(), key=lambda site_views: len(site_views.columns))
    pagecast_s = measure_pagecast(views)
    chronos_s = measure_chronos(views)
    print(
        f"{len(views.columns)} pages: auto {pagecast_s * 1e6:.0f} us, Chronos-2 {chronos_s * 1e3:.0f} ms: "
        f"{chronos_s / pagecast_s:.0f} x"
    )


if __name__ == "__main__":
    main()
