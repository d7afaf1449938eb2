"""Peer forecasters. Each imports its own library on first use, so the others need not be installed."""

import logging
from functools import cache

import numpy as np
import pandas as pd

QUANTILE_LEVELS = [0.1, 0.5, 0.9]
MEDIAN_CYCLE_COUNT = 7
CHRONOS_CONTEXT_LENGTH = 2048


def forecast_seasonal_median(history: pd.DataFrame, horizon: int) -> np.ndarray:
    """Forecast the median of the last 7 weeks (daily data) or 7 days (hourly data), plus residual quantiles, on logs.

    Args:
        history: Views, of shape (times, pages).
        horizon: The number of buckets to forecast.

    Returns:
        Views at `QUANTILE_LEVELS`, of shape (pages, horizon, 3).
    """
    is_daily = history.index[1] - history.index[0] == pd.Timedelta(days=1)
    cycle_length = 7 if is_daily else 24
    recent_views = history.interpolate(limit_direction="both").to_numpy()[-MEDIAN_CYCLE_COUNT * cycle_length :]
    log_views = np.log1p(recent_views).reshape(MEDIAN_CYCLE_COUNT, cycle_length, -1)
    profile = np.median(log_views, axis=0)
    residual_quantiles = np.quantile(log_views - profile, QUANTILE_LEVELS, axis=(0, 1)).T
    log_medians = profile[np.arange(horizon) % cycle_length].T
    return np.expm1(log_medians[..., None] + residual_quantiles[:, None]).clip(0)


def forecast_prophet(history: pd.DataFrame, horizon: int) -> np.ndarray:
    """Forecast each page with Prophet, fitted to log(1 + views), which lowers its error.

    Args:
        history: Views, of shape (times, pages).
        horizon: The number of buckets to forecast.

    Returns:
        Views at `QUANTILE_LEVELS`, of shape (pages, horizon, 3).
    """
    from prophet import Prophet

    for logger_name in "cmdstanpy", "prophet":
        logging.getLogger(logger_name).disabled = True
    times = history.index.tz_localize(None)
    quantiles = []
    for page in history:
        training_frame = pd.DataFrame({"ds": times, "y": np.log1p(history[page].to_numpy())})
        model = Prophet(uncertainty_samples=100).fit(training_frame)
        forecast = model.predict(model.make_future_dataframe(horizon, times[1] - times[0], include_history=False))
        quantiles.append(np.expm1(forecast[["yhat_lower", "yhat", "yhat_upper"]].to_numpy().clip(0, 25)))
    return np.array(quantiles)


@cache
def _load_chronos_pipeline():
    """Load and cache the pretrained Chronos-2 pipeline on the CPU, downloading it if necessary."""
    from chronos import BaseChronosPipeline

    return BaseChronosPipeline.from_pretrained("amazon/chronos-2", device_map="cpu")


def forecast_chronos(history: pd.DataFrame, horizon: int) -> np.ndarray:
    """Forecast each page with Amazon's Chronos-2, from up to `CHRONOS_CONTEXT_LENGTH` of its latest values.

    Args:
        history: Views, of shape (times, pages).
        horizon: The number of buckets to forecast.

    Returns:
        Views at `QUANTILE_LEVELS`, of shape (pages, horizon, 3).
    """
    import torch

    contexts = []
    for page in history:
        views = history[page].loc[history[page].first_valid_index() :]
        contexts.append(torch.tensor(views.to_numpy(np.float32)[-CHRONOS_CONTEXT_LENGTH:]))
    quantiles, _ = _load_chronos_pipeline().predict_quantiles(contexts, horizon, QUANTILE_LEVELS, batch_size=32)
    return np.stack([page_quantiles[0].numpy() for page_quantiles in quantiles]).clip(0)


PEER_FORECASTERS = {
    "seasonal_median": forecast_seasonal_median,
    "prophet": forecast_prophet,
    "chronos": forecast_chronos,
}
