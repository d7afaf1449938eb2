"""`Forecaster`, the incremental part of the Python API."""

import sys
from collections.abc import Sequence
from dataclasses import asdict, replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, cast

import numpy as np

from pagecast.models.forecasting.quantiles import compute_interval
from pagecast.stream.core.errors import BucketClosedError, InputError
from pagecast.stream.core.settings import DEFAULT_LEVEL, Settings, validate_horizon, validate_level
from pagecast.stream.formats.events import parse_event_table, read_event_file
from pagecast.stream.formats.user_settings import parse_settings
from pagecast.stream.modeling.persistence import restore_model, snapshot_model
from pagecast.stream.modeling.query import ModelQuery
from pagecast.stream.modeling.scorecard import to_score_table
from pagecast.stream.modeling.scoring import score_counts
from pagecast.stream.modeling.step import ModelStep
from pagecast.stream.state.snapshot import Snapshot
from pagecast.tables.explanation import Explanation, explain_series
from pagecast.tables.frames import read_counts, require_row, wrap_frame
from pagecast.tables.periods import parse_period
from pagecast.tables.style import FrameStyle

if TYPE_CHECKING:
    from matplotlib.figure import Figure

UNLIMITED_PAGES = sys.maxsize // 2  # a value of `max_pages` that is never reached


class Forecaster:
    """Incremental forecasts for any number of pages. Results are frames of the kind last passed to `update`.

    >>> import polars as pl
    >>> from datetime import date
    >>> days = pl.date_range(date(2026, 1, 1), date(2026, 2, 28), eager=True)
    >>> forecaster = Forecaster(step="1d")
    >>> scored = forecaster.update(pl.DataFrame({"page": "/", "time": days, "views": [100] * 58 + [900]}))
    >>> scored.filter("impulse")["time"].to_list()
    [datetime.date(2026, 2, 28)]
    >>> 95 < forecaster.forecast(horizon=7)["median"][-1] < 105
    True
    """

    def __init__(
        self,
        step: str = "1d",
        model: str = "auto",
        timezone: str = "UTC",
        holidays: str | None = None,
        events: Any = None,
        keep: Literal["identifiers"] | None = None,
    ) -> None:
        """Create a forecaster that has seen no data.

        Args:
            step: The bucket length, from `1m` to `1d`. It must divide a day.
            model: `auto`, `holt-winters`, `kalman` or `essf`.
            timezone: The IANA zone of bucket boundaries, and of times without an offset.
            holidays: Comma-separated codes of the regions whose holidays are learned, such as `US` or `DE-BY`.
            events: Custom calendar events, as for `set_events`.
            keep: `identifiers` leaves email addresses and tokens in page names, instead of placeholders.

        Raises:
            PagecastError: An argument is invalid.
        """
        self._settings = parse_settings(
            step, timezone=timezone, model=model, holidays=holidays, keep=keep, max_pages=UNLIMITED_PAGES
        )
        self._model = ModelStep(self._settings)
        self._style = FrameStyle()
        if events is not None:
            self.set_events(events)

    def __repr__(self) -> str:
        """Return the step, time zone and model, the number of pages, and the time at which a forecast would start."""
        query = ModelQuery(self._model)
        settings = ", ".join(f"{name}={value!r}" for name, value in self._settings.immutable_settings.items())
        if not query.has_started:
            return f"<Forecaster({settings}) with no buckets closed>"
        pages = "1 page" if query.page_count == 1 else f"{query.page_count:,} pages"
        start_time = query.buckets.format_bucket(query.next_bucket)
        return f"<Forecaster({settings}) with {pages}, forecasting from {start_time}>"

    def update[Frame](self, frame: Frame, close: bool = True) -> Frame:
        """Update the models with the counts in `frame`, close their buckets, and score each row.

        A known page that has no row in a closed bucket had no views in it.

        Args:
            frame: A pandas, polars or pyarrow table of `page, time, views`, in any row order.
            close: If false, the newest bucket stays open for more rows, and its scores are provisional.

        Returns:
            A copy of `frame` with the columns `expected, lower, upper, score, impulse`.

        Raises:
            PagecastError: `frame` is invalid, or has a row in a closed bucket. The forecaster is then unchanged.
        """
        model = self._model
        counts, style = read_counts(frame, model.buckets, self._settings.is_kept("identifiers"))
        new_buckets = counts["bucket"].to_numpy()
        buffered_buckets = model.buffer.get_counts()["bucket"].to_numpy()
        if len(new_buckets) and new_buckets.min() < model.target_bucket:
            raise BucketClosedError(
                f"The bucket at {model.buckets.format_bucket(new_buckets.min())} is already closed; "
                f"the next is {model.buckets.format_bucket(model.target_bucket)}. "
                "To pass a bucket in several calls, use close=False for all but the last."
            )
        last_closed = model.target_bucket - 1
        newest_bucket = int(max(new_buckets.max(initial=last_closed), buffered_buckets.max(initial=last_closed)))
        had_text_pages = not self._style.numbered_pages and (model.has_started or len(buffered_buckets) > 0)
        scores = score_counts(model, counts, newest_bucket + 1 if close else newest_bucket)
        if len(new_buckets):
            self._style = replace(style, numbered_pages=False) if had_text_pages and style.numbered_pages else style
        expected = scores["expected"].copy()
        lower, upper = compute_interval(expected, scores["variance"], DEFAULT_LEVEL)
        columns = {
            "expected": expected,
            "lower": lower,
            "upper": upper,
            "score": scores["score"].astype(np.float64),
            "impulse": scores["impulse"].copy(),
        }
        return cast(Frame, style.add_columns(frame, columns))

    def forecast(self, horizon: int | None = None, level: float = DEFAULT_LEVEL) -> Any:
        """Forecast every page, from the bucket after the last closed one.

        Args:
            horizon: The number of buckets. By default, 28 days at a daily step, else 24 hours.
            level: The percentage of outcomes that should fall between `lower` and `upper`.

        Returns:
            A frame of `page, time, median, mean, lower, upper`.

        Raises:
            PagecastError: No bucket has closed, or `horizon` or `level` is out of range.
        """
        query = self._require_query()
        page_rows = query.list_rows()[1:]  # The first row is the site's.
        return self._style.build_forecast_frame(query, page_rows, self._resolve_horizon(horizon), validate_level(level))

    def total(self, period: str = "next-month", level: float = DEFAULT_LEVEL) -> Any:
        """Forecast the total views over a future period, of `(site)` and of every page.

        Args:
            period: `next-month`, `next-week`, a duration such as `30d`, a month such as `2027-02`, or `DATE..DATE`.
            level: The percentage of outcomes that should fall between `lower` and `upper`.

        Returns:
            A frame of `page, first, last, median, mean, lower, upper`.

        Raises:
            PagecastError: No bucket has closed, `period` is invalid or has begun, or `level` is out of range.
        """
        query = self._require_query()
        steps_ahead = parse_period(period, query)
        return self._style.build_total_frame(query, query.list_rows(), steps_ahead, validate_level(level))

    def explain(self, page: str | int, horizon: int | None = None) -> Explanation:
        """Return the components of the forecast of `page` over `horizon` buckets, and its last impulses.

        Raises:
            PagecastError: No bucket has closed, `page` is unknown, or `horizon` is out of range.
        """
        query = self._require_query()
        return explain_series(query, require_row(query, page), self._resolve_horizon(horizon), self._style)

    def plot(self, past: Any, pages: Sequence[str] | None = None, horizon: int | None = None) -> Figure:
        """Return a matplotlib figure of past views, impulses and the forecast, with a panel for each page.

        Args:
            past: The counts to draw. If it has the `impulse` column that `update` adds, those rows are marked.
            pages: The pages to draw. By default, the site and its five busiest pages.
            horizon: As for `forecast`.

        Raises:
            PagecastError: matplotlib is not installed, no bucket has closed, or an argument is invalid.
        """
        from pagecast.tables.plotting import plot_forecasts

        query = self._require_query()
        counts, _ = read_counts(past, query.buckets, self._settings.is_kept("identifiers"))
        wrapped = wrap_frame(past)
        onsets = counts.filter(wrapped["impulse"].to_polars()) if "impulse" in wrapped.columns else counts.clear()
        return plot_forecasts(query, counts, onsets, self._resolve_horizon(horizon), pages)

    def scorecard(self) -> Any:
        """Return a frame of the errors of past trial forecasts and of the baselines, by horizon and method."""
        scorecard = ModelQuery(self._model).compute_scorecard(self._settings.model)
        return self._style.to_native(to_score_table(scorecard))

    def set_events(self, events: Any) -> None:
        """Replace the custom calendar events. Past events are learned from too.

        Args:
            events: The path of a CSV file, or a frame, with the columns `name`, `start` and optionally `end`.

        Raises:
            PagecastError: A column is missing, or an event is invalid.
            OSError: The file cannot be read.
        """
        timezone = self._settings.timezone
        if isinstance(events, str | PathLike):
            parsed_events = read_event_file(Path(events), timezone)
        else:
            parsed_events = parse_event_table(wrap_frame(events).to_polars(), timezone, "the events")
        self._settings = replace(self._settings, events=parsed_events)
        self._model.change_settings(self._settings)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the settings and the whole state, including any open bucket, to `path`, replacing it atomically.

        Raises:
            OSError: The file cannot be written.
        """
        snapshot = snapshot_model(self._model).with_values(forecaster=asdict(self._settings), style=asdict(self._style))
        snapshot.write_file(Path(path))

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        """Return the forecaster that `save` wrote to `path`.

        Raises:
            PagecastError: The file is corrupt or incompatible, or is the snapshot of a run.
            OSError: The file cannot be read.
        """
        snapshot = Snapshot.from_file(Path(path))
        if "forecaster" not in snapshot.values:
            raise InputError(f"{path} is the state of a run, not a file from Forecaster.save.")
        forecaster = cls.__new__(cls)
        forecaster._settings = Settings(**snapshot.values["forecaster"])
        forecaster._model = ModelStep(forecaster._settings)
        restore_model(forecaster._model, snapshot)
        forecaster._style = FrameStyle(**snapshot.values["style"])
        return forecaster

    def _require_query(self) -> ModelQuery:
        """Return the query interface of the models, or raise `InputError` if no bucket has closed."""
        query = ModelQuery(self._model)
        if not query.has_started:
            raise InputError("No bucket has closed yet, so there is nothing to forecast from. Call update first.")
        return query

    def _resolve_horizon(self, horizon: int | None) -> int:
        """Return `horizon`, or the step's default if it is None. Raise `ConfigurationError` if it is out of range."""
        return self._settings.effective_horizon if horizon is None else validate_horizon(horizon)
