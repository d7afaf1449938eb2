"""Print, as JSON, the mean CPU-seconds that AutoETS and Prophet take to fit and forecast one page."""

import argparse
import json
import logging
import os

import pandas as pd
from prophet import Prophet
from statsforecast.models import AutoETS

HORIZON_DAYS = 28


def run_auto_ets(page: pd.DataFrame) -> None:
    """Fit AutoETS to one page's daily `views` column and forecast `HORIZON_DAYS`, discarding the result."""
    AutoETS(season_length=7).forecast(page["views"].to_numpy(float), HORIZON_DAYS, level=[80])


def run_prophet(page: pd.DataFrame) -> None:
    """Fit Prophet to one page's `time` and `views` columns and forecast `HORIZON_DAYS`, discarding the result."""
    model = Prophet().fit(pd.DataFrame({"ds": page["time"], "y": page["views"]}))
    model.predict(model.make_future_dataframe(HORIZON_DAYS, include_history=False))


def get_cpu_time_s() -> float:
    """Return the CPU-seconds used so far by this process and its finished children, such as Prophet's Stan."""
    return sum(os.times()[:4])


def main() -> None:
    """Time each peer on every page of the input, after one untimed fit."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a Parquet file of daily page, time, views")
    arguments = parser.parse_args()
    logging.getLogger("cmdstanpy").disabled = True
    pages = [page for _, page in pd.read_parquet(arguments.data).groupby("page")]
    cpu_s_per_page = {}
    for peer, run_peer in ("AutoETS", run_auto_ets), ("Prophet", run_prophet):
        run_peer(pages[0])
        start_s = get_cpu_time_s()
        for page in pages:
            run_peer(page)
        cpu_s_per_page[peer] = (get_cpu_time_s() - start_s) / len(pages)
    print(json.dumps(cpu_s_per_page))


if __name__ == "__main__":
    main()
