"""Results as data frames of the user's library and column types."""

from dataclasses import dataclass
from typing import Any, Literal

import narwhals as nw
import numpy as np
import polars as pl

from pagecast.models.forecasting.quantiles import Forecast
from pagecast.models.state import SITE_ROW
from pagecast.models.types import Ints
from pagecast.stream.core.buckets import Buckets
from pagecast.stream.core.settings import DAY_S
from pagecast.stream.formats.timestamps import to_datetimes
from pagecast.stream.modeling.query import ModelQuery

MAX_VALUES_PER_CHUNK = 1_000_000  # pages x buckets computed at once, which bounds memory


@dataclass(frozen=True)
class FrameStyle:
    """The library and column types of the user's frames. Results use them too, so that the two can be joined.

    The field names are keys in the files of `Forecaster.save`, so they must not change.

    Attributes:
        library: "polars", "pandas", "pyarrow", or another library that narwhals supports.
        numbered_pages: Whether `page` holds integers.
        dates: Whether `time` holds dates rather than datetimes.
        time_unit: The resolution of `time`.
        time_zone: The zone of `time`, or None if it has none.
        own_days: Whether daily rows are stamped at midnight in a `time_zone` other than the model's. They then
            denote dates, not instants.
    """

    library: str = "polars"
    numbered_pages: bool = False
    dates: bool = False
    time_unit: Literal["ms", "us", "ns"] = "us"
    time_zone: str | None = "UTC"
    own_days: bool = False

    def build_forecast_frame(self, query: ModelQuery, rows: Ints, horizon: int, level: float) -> Any:
        """Forecast `horizon` buckets of the series in `rows`, with a `level` percent interval.

        Returns:
            A frame of `page, time, median, mean, lower, upper`, with a row for each series and bucket.
        """
        forecast = query.forecast_views(rows, horizon, level)
        columns = {name: views.ravel() for name, views in forecast._asdict().items()}
        times = self.build_time_column(query.buckets, query.next_bucket + np.arange(horizon)).to_frame("time")
        keys = self._build_page_table(query, rows).join(times, how="cross", maintain_order="left_right")
        return self.to_native(keys.with_columns(**columns))

    def build_total_frame(self, query: ModelQuery, rows: Ints, steps_ahead: Ints, level: float) -> Any:
        """Forecast the total views of each series in `rows` over a period, with a `level` percent interval.

        Args:
            steps_ahead: The period's buckets, where 0 is `query.next_bucket`.

        Returns:
            A frame of `page, first, last, median, mean, lower, upper`, with a row for each series. `first` and `last`
            are the start times of the period's first and last bucket.
        """
        chunks = np.array_split(rows, len(rows) * len(steps_ahead) // MAX_VALUES_PER_CHUNK + 1)
        totals = np.concatenate([query.forecast_total(chunk, steps_ahead, level) for chunk in chunks], axis=1)[..., 0]
        times = self.build_time_column(query.buckets, query.next_bucket + steps_ahead[[0, -1]])
        period = pl.DataFrame({"first": times[:1], "last": times[1:]})
        keys = self._build_page_table(query, rows).join(period, how="cross", maintain_order="left")
        return self.to_native(keys.with_columns(**dict(zip(Forecast._fields, totals, strict=True))))

    def build_time_column(self, buckets: Buckets, bucket_numbers: Ints) -> pl.Series:
        """Return the start time of each of `bucket_numbers`, in the type and zone of the user's `time` column."""
        times = to_datetimes(buckets.get_start_times(bucket_numbers), buckets.zone.key)
        times = times.dt.cast_time_unit(self.time_unit)
        if self.own_days:
            midnights = times.dt.replace_time_zone(self.time_zone, ambiguous="earliest", non_existent="null")
            return midnights.fill_null(times.dt.convert_time_zone(self.time_zone or "UTC"))
        if self.time_zone:
            return times.dt.convert_time_zone(self.time_zone)
        return times.dt.date() if self.dates and buckets.step_s == DAY_S else times.dt.replace_time_zone(None)

    def add_columns(self, frame: Any, columns: dict[str, Any]) -> Any:
        """Return a copy of the user's `frame` with `columns`, which are numpy arrays, added or replaced by name.

        NaN becomes the library's own missing value.
        """
        if self.library == "pandas":
            return _add_pandas_columns(frame, columns)
        added = pl.DataFrame(
            [pl.Series(name, values, nan_to_null=bool(np.isnan(values).any())) for name, values in columns.items()]
        )
        if self.library == "polars":
            return frame.with_columns(added) if set(frame.columns) & columns.keys() else frame.hstack(added)
        if self.library == "pyarrow" and not set(frame.column_names) & columns.keys():
            for name, column in zip(columns, added.to_arrow().columns, strict=True):
                frame = frame.append_column(name, column)
            return frame
        wrapped = nw.from_native(frame, eager_only=True)
        return wrapped.with_columns(*nw.from_arrow(added, backend=wrapped.implementation).iter_columns()).to_native()

    def to_native(self, table: pl.DataFrame) -> Any:
        """Convert `table` to pandas or pyarrow if that is the user's library, else return it unchanged."""
        if self.library == "pandas":
            return table.to_pandas()
        return table.to_arrow() if self.library == "pyarrow" else table

    def _build_page_table(self, query: ModelQuery, rows: Ints) -> pl.DataFrame:
        """Return the names of `rows` in a `page` column: as integers if the user's are, unless `(site)` is included."""
        pages = pl.Series("page", query.get_names(rows), dtype=pl.String)
        if self.numbered_pages and SITE_ROW not in rows:
            pages = pages.cast(pl.Int64)
        return pages.to_frame()


def _add_pandas_columns(frame: Any, columns: dict[str, Any]) -> Any:
    """Return a copy of the pandas `frame` with `columns` added or replaced, and with its index and metadata."""
    if set(frame.columns.tolist()) & columns.keys():
        return frame.assign(**columns)
    # One `concat` takes a quarter of the time of `assign`, but cannot replace a column.
    pandas = nw.dependencies.get_pandas()
    joined = pandas.concat([frame, pandas.DataFrame(columns, frame.index, copy=False)], axis=1)
    joined.attrs = frame.attrs
    joined.columns.name = frame.columns.name
    return joined
