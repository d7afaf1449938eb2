"""Real traffic: a Parquet file of page, time and views. A page's name up to its first slash is its site."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd


def read_sites(path: Path) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield the name and views of each site in a Parquet file. The views have a row per time and a column per page."""
    rows = pd.read_parquet(path)
    for site, site_rows in rows.groupby(rows["page"].str.partition("/")[0]):
        yield str(site), site_rows.pivot(index="time", columns="page", values="views").astype(float)


def to_long_table(views: pd.DataFrame) -> pd.DataFrame:
    """Unpivot `views`, of shape (times, pages), to page, time and views, omitting each page's leading nulls."""
    time_indices, page_indices = np.nonzero(views.notna().cummax().to_numpy())
    return pd.DataFrame(
        {
            "page": views.columns[page_indices],
            "time": views.index[time_indices],
            "views": views.to_numpy()[time_indices, page_indices],
        }
    )


def compute_smape(forecast: np.ndarray, actual: np.ndarray) -> float:
    """Return the symmetric mean absolute percentage error (0 to 200) of the rounded `forecast`, ignoring NaNs."""
    rounded = forecast.round()
    return float(np.nanmean(200 * np.abs(rounded - actual) / np.maximum(rounded + actual, 1)))
