"""CPU time of `Forecaster.update`, against River's Holt-Winters.

    python -m benchmarks.update [--pages 20000] [--days 56]

Both receive the same simulated days, one day per call, after four weeks of warm-up. pagecast takes a frame and returns
it scored. River takes floats from a list, and forecasts and learns each one. With the default --days, the run ends
before the pool's first fit.
"""

import time
from datetime import date, timedelta
from statistics import median
from typing import Any

import numpy as np
import polars as pl
from river.time_series import HoltWinters

from benchmarks.arguments import create_parser
from pagecast import Forecaster
from pagecast.models import MODEL_NAMES

WARM_UP_DAYS = 28
ROUND_COUNT = 3


def measure_river(page_names: list[str], views: np.ndarray) -> float:
    """Return River's CPU-seconds to forecast and learn `views`, of shape (days, pages), after `WARM_UP_DAYS`."""
    models = {page: HoltWinters(alpha=0.3, beta=0.01, gamma=0.1, seasonality=7) for page in page_names}
    days = views.astype(float).tolist()
    for day in days[:WARM_UP_DAYS]:
        for page, value in zip(page_names, day, strict=True):
            models[page].learn_one(value)
    start_s = time.process_time()
    for day in days[WARM_UP_DAYS:]:
        for page, value in zip(page_names, day, strict=True):
            model = models[page]
            model.forecast(1)
            model.learn_one(value)
    return time.process_time() - start_s


def measure_pagecast(daily_frames: list[Any], model_name: str) -> float:
    """Return the CPU-seconds of calling `Forecaster.update` on each of `daily_frames` after `WARM_UP_DAYS`."""
    forecaster = Forecaster("1d", model_name)
    for frame in daily_frames[:WARM_UP_DAYS]:
        forecaster.update(frame)
    start_s = time.process_time()
    for frame in daily_frames[WARM_UP_DAYS:]:
        forecaster.update(frame)
    return time.process_time() - start_s


def create_cases(page_names: list[str], views: np.ndarray) -> dict[str, tuple[list[Any], str]]:
    """Return, by label, the arguments of `measure_pagecast` for each model and frame library to measure.

    Args:
        page_names: The name of each column of `views`.
        views: Shape (days, pages).
    """
    frames = [
        pl.DataFrame({"page": page_names, "time": date(2026, 1, 1) + timedelta(day), "views": day_views})
        for day, day_views in enumerate(views)
    ]
    cases: dict[str, tuple[list[Any], str]] = {f"{name}, polars": (frames, name) for name in MODEL_NAMES}
    for model_name in "auto", "holt-winters":
        cases[f"{model_name}, pandas"] = ([frame.to_pandas() for frame in frames], model_name)
        cases[f"{model_name}, pyarrow"] = ([frame.to_arrow() for frame in frames], model_name)
    cases["auto, rows shuffled"] = ([frame.sample(fraction=1, shuffle=True, seed=1) for frame in frames], "auto")
    return cases


def main() -> None:
    """Print the values per CPU-second of River and of each case, as the median of `ROUND_COUNT` rounds."""
    parser = create_parser(__doc__)
    parser.add_argument("--pages", type=int, default=20_000)
    parser.add_argument("--days", type=int, default=56)
    arguments = parser.parse_args()
    rng = np.random.default_rng(0)
    page_names = [f"/articles/{index}-a-title" for index in rng.permutation(arguments.pages)]
    base_rates = rng.lognormal(4, 1.5, arguments.pages)
    noise = rng.lognormal(0, 0.2, (WARM_UP_DAYS + arguments.days, arguments.pages))
    views = rng.poisson(base_rates * noise)
    cases = create_cases(page_names, views)
    cpu_times_s: dict[str, list[float]] = {label: [] for label in ("River", *cases)}
    for _ in range(ROUND_COUNT):
        cpu_times_s["River"].append(measure_river(page_names, views))
        for label, (frames, model_name) in cases.items():
            cpu_times_s[label].append(measure_pagecast(frames, model_name))
    for label, samples_s in cpu_times_s.items():
        values_per_s = arguments.pages * arguments.days / median(samples_s)
        speedup = median(cpu_times_s["River"]) / median(samples_s)
        print(f"{label:22} {values_per_s / 1e6:5.2f}M per CPU-second  {speedup:5.1f} x River")


if __name__ == "__main__":
    main()
