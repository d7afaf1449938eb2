"""Models fitted to finite input in one pass."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from pagecast.models.detection import impulses
from pagecast.models.update.outputs import IMPULSE_EVENT, SILENCE
from pagecast.stream.core.errors import InputError
from pagecast.stream.core.settings import DEFAULT_LEVEL, Settings, format_duration
from pagecast.stream.modeling.query import ModelQuery
from pagecast.stream.modeling.step import ModelStep
from pagecast.stream.sources.finite import ProgressCallback, ignore_progress
from pagecast.tables.periods import parse_period
from pagecast.tables.style import MAX_VALUES_PER_CHUNK, FrameStyle

_ROUNDED_FLOATS = pl.col(pl.Float64).round(3)


class Replay:
    """The models after the last complete bucket of some counts.

    Attributes:
        counts: The input, as `page, bucket, views`.
        settings: The settings of the models.
        style: The library and column types of results. The methods of this class need the library to be polars.
        query: Read access to the models.
    """

    def __init__(
        self,
        counts: pl.DataFrame,
        stop_bucket: int,
        settings: Settings,
        style: FrameStyle,
        on_progress: ProgressCallback = ignore_progress,
    ) -> None:
        """Fit new models to the `counts` before `stop_bucket`. `on_progress` receives the progress.

        Raises:
            InputError: There is no count before `stop_bucket`.
        """
        model = ModelStep(settings)
        self.counts = counts
        self.settings = settings
        self.style = style
        self.query = ModelQuery(model)
        model.add_counts(counts)
        model.schedule_close(stop_bucket)
        if not self.query.has_started:
            step = format_duration(settings.step_s)
            raise InputError(f"The input does not fill one {step} bucket, so there is nothing to forecast from.")
        first_bucket = self.query.next_bucket
        self._event_chunks = [np.empty(0, IMPULSE_EVENT)]
        while model.is_busy:
            on_progress("Modelling", self.query.next_bucket - first_bucket, stop_bucket - first_bucket)
            self._event_chunks.append(model.run_slice())

    def list_impulse_onsets(self) -> pl.DataFrame:
        """Return a table of the `page` and `bucket` at which each surge or drop started."""
        events = np.concatenate(self._event_chunks)
        events = events[(events["status"] == impulses.STARTED) & (events["kind"] != SILENCE)]
        events = events[events["bucket"] >= self.query.get_first_buckets(events["row"])]  # Rows may have been reused.
        pages = pl.Series(self.query.get_names(events["row"]), dtype=pl.String)
        return pl.DataFrame({"page": pages, "bucket": events["bucket"].copy()})

    def generate_forecasts(self, on_progress: ProgressCallback = ignore_progress) -> Iterator[pl.DataFrame]:
        """Yield `page, time, median, mean, lower, upper` for the site and every page, in chunks of bounded size.

        `on_progress` receives the progress.
        """
        rows = self.query.list_rows_by_name()
        horizon = self.settings.effective_horizon
        chunk_size = MAX_VALUES_PER_CHUNK // horizon + 1
        for start in range(0, len(rows), chunk_size):
            on_progress("Forecasting", start, len(rows))
            chunk = rows[start : start + chunk_size]
            table = self.style.build_forecast_frame(self.query, chunk, horizon, DEFAULT_LEVEL)
            yield table.with_columns(_ROUNDED_FLOATS)

    def forecast_total(self, period: str) -> pl.DataFrame:
        """Return `page, first, last, median, mean, lower, upper` for the total views of each series over `period`.

        Raises:
            ConfigurationError: `parse_period` rejects `period`.
        """
        rows = self.query.list_rows_by_name()
        steps_ahead = parse_period(period, self.query)
        table: pl.DataFrame = self.style.build_total_frame(self.query, rows, steps_ahead, DEFAULT_LEVEL)
        return table.with_columns(_ROUNDED_FLOATS)
