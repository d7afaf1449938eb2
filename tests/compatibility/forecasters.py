"""Save and resume a `Forecaster` through the public API only, so that this file also runs under a released version.

As a script, it writes `forecaster.bin` and `expected.json` to the working directory, from the files there.
"""

import json
from pathlib import Path

import polars as pl

from pagecast import Forecaster


def save_forecaster(directory):
    """Train on `first.parquet` with the keywords in `settings.json`, and save with the last bucket still open."""
    settings = json.loads((directory / "settings.json").read_text())
    events_path = directory / "events.csv"
    forecaster = Forecaster(**settings, events=events_path if events_path.exists() else None)
    forecaster.update(pl.read_parquet(directory / "first.parquet"), close=False)
    forecaster.save(directory / "forecaster.bin")


def resume_forecaster(directory):
    """Load `forecaster.bin`, update it with `second.parquet`, and return the results as JSON-compatible rows."""
    forecaster = Forecaster.load(directory / "forecaster.bin")
    frames = {
        "forecast_before_update": forecaster.forecast(horizon=60),
        "scorecard_before_update": forecaster.scorecard(),
        "scores": forecaster.update(pl.read_parquet(directory / "second.parquet")),
        "forecast": forecaster.forecast(horizon=120, level=95),
        "total": forecaster.total("7d"),
        "scorecard": forecaster.scorecard(),
    }
    return {name: json.loads(frame.write_json()) for name, frame in frames.items()}


if __name__ == "__main__":
    save_forecaster(Path())
    Path("expected.json").write_text(json.dumps(resume_forecaster(Path())))
