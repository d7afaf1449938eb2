"""`read`, `forecast` and `plot`: the stateless part of the Python API."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal

import narwhals as nw
import polars as pl

from pagecast.api.forecaster import UNLIMITED_PAGES
from pagecast.offline.input import OfflineInput
from pagecast.offline.replay import Replay
from pagecast.stream.core.buckets import Buckets
from pagecast.stream.core.errors import ConfigurationError, InputError
from pagecast.stream.core.records import IS_REJECTED
from pagecast.stream.core.settings import DAY_S, DEFAULT_LEVEL, Settings, validate_level
from pagecast.stream.counting.time_inference import are_whole_bucket_counts
from pagecast.stream.formats.column_roles import TOTAL_LABEL_PATTERN
from pagecast.stream.formats.documents import flatten_structs, name_columns_by_index, read_table
from pagecast.stream.formats.filters import URL_WITH_PARAMETERS_PATTERN
from pagecast.stream.formats.identifiers import describe_error
from pagecast.stream.formats.inference import infer_layout
from pagecast.stream.formats.locale_format import LocaleFormat
from pagecast.stream.formats.timestamps import parse_timestamps
from pagecast.stream.formats.user_settings import parse_settings
from pagecast.stream.sources.finite import FiniteInput
from pagecast.tables.frames import (
    CONVERSION_ERRORS,
    FRAME_SOURCE_NAME,
    convert_time_column,
    parse_text_midnights,
    read_counts,
    wrap_frame,
)
from pagecast.tables.style import FrameStyle

if TYPE_CHECKING:
    from matplotlib.figure import Figure

log = logging.getLogger(__name__)


def read(source: Any, library: Literal["polars", "pandas", "pyarrow"] | None = None, **flags: Any) -> Any:
    """Read traffic and count the views of each page in each bucket, as `pagecast count` does.

    Args:
        source: A path or other source of `pagecast count`, a list of them, or a frame.
        library: The library of the result. By default, that of a frame given as `source`, else polars.
        flags: Command-line flags as keywords, such as `step` and `timezone`.

    Returns:
        A frame of `page, time, views`, sorted by page and time.

    Raises:
        PagecastError: An argument is invalid, or the input is unreadable.
    """
    if library not in (None, "polars", "pandas", "pyarrow"):
        raise ConfigurationError(f"library must be polars, pandas or pyarrow, not {library!r}.")
    source_library = "polars"
    if not _names_sources(source):
        wrapped = _normalize_frame(source)
        source_library = str(wrapped.implementation)
        source = _convert_to_polars(wrapped)
        flags = _infer_timezone_flag(source) | flags
    step = flags.get("step")
    settings = parse_settings(**flags | {"step": step or "1h"})
    table = _read_input(source, settings, infer_step=not step).build_count_table()
    return FrameStyle(library or source_library).to_native(table)


def forecast(data: Any, horizon: int | None = None, level: float = DEFAULT_LEVEL, **flags: Any) -> Any:
    """Fit the models to `data` and forecast every page.

    >>> import polars as pl
    >>> from datetime import date
    >>> days = pl.date_range(date(2026, 1, 1), date(2026, 2, 28), eager=True)
    >>> forecast(pl.DataFrame({"ds": days, "y": 100}), horizon=1).select("page", "time", "median").row(0)[:2]
    ('(all)', datetime.date(2026, 3, 1))

    Args:
        data: Anything that `read` accepts as `source`.
        horizon: The number of buckets. By default, 28 days at a daily step, else 24 hours.
        level: The percentage of outcomes that should fall between `lower` and `upper`.
        flags: Command-line flags as keywords, such as `step`, `model` and `holidays`.

    Returns:
        A frame of `page, time, median, mean, lower, upper`: of the library of `data` if it is a frame, else polars.

    Raises:
        PagecastError: An argument is invalid, or the input is unreadable or has no complete bucket.
    """
    replay = _replay_data(data, horizon, flags)
    page_rows = replay.query.list_rows_by_name()[1:]  # The first row is the site's.
    horizon = replay.settings.effective_horizon
    return replay.style.build_forecast_frame(replay.query, page_rows, horizon, validate_level(level))


def plot(data: Any, pages: Sequence[str] | None = None, horizon: int | None = None, **flags: Any) -> Figure:
    """Fit the models to `data`, and return a matplotlib figure of past views, impulses and the forecast.

    Args:
        data: As for `forecast`, as are `horizon` and `flags`.
        pages: The pages to draw, each in its own panel. By default, the site and its five busiest pages.

    Raises:
        PagecastError: As for `forecast`; or matplotlib is not installed, or one of `pages` is unknown.
    """
    from pagecast.tables.plotting import plot_forecasts

    replay = _replay_data(data, horizon, flags)
    onsets = replay.list_impulse_onsets()
    return plot_forecasts(replay.query, replay.counts, onsets, replay.settings.effective_horizon, pages)


def _names_sources(data: Any) -> bool:
    """Return whether `data` is a source name or path, or a list or tuple of them, rather than a frame.

    An empty list or tuple gives True.
    """
    items = data if isinstance(data, list | tuple) else [data]
    return all(isinstance(item, str | PathLike) for item in items)


def _normalize_frame(frame: Any) -> nw.DataFrame[Any]:
    """Wrap `frame` for narwhals. A pandas series becomes a frame, and a named or non-integer index becomes columns.

    Raises:
        InputError: `frame` is not a data frame, or has duplicate column names.
    """
    index = getattr(frame, "index", None)
    if index is not None and hasattr(frame, "reset_index"):
        if frame.ndim == 1:
            frame = frame.to_frame(frame.name or "views")
        if hasattr(index, "to_timestamp"):  # a PeriodIndex
            frame = frame.set_axis(index.to_timestamp())
        frame = frame.set_axis([str(name[-1] if isinstance(name, tuple) else name) for name in frame.columns], axis=1)
        index_holds_data = any(index.names) or index.dtype.kind not in "iu"
        if index_holds_data and not set(index.names) <= set(frame.columns):
            frame = frame.reset_index(allow_duplicates=True)
    try:
        return wrap_frame(frame)
    except nw.exceptions.DuplicateError:
        raise InputError("Two of the frame's columns have the same name. Keep one.") from None


def _convert_to_polars(wrapped: nw.DataFrame[Any]) -> pl.DataFrame:
    """Return the frame as a polars table, with its struct columns flattened.

    Raises:
        InputError: It has no rows, or a column has mixed types.
    """
    time_columns = {
        name: convert_time_column(wrapped[name], is_daily=wrapped[name].n_unique() > 1)
        for name, dtype in wrapped.schema.items()
        if isinstance(dtype, nw.Datetime)
    }
    try:
        table = pl.DataFrame(
            {
                name: time_columns[name] if name in time_columns else wrapped[name].to_polars()
                for name in wrapped.columns
            }
        )
    except CONVERSION_ERRORS as error:
        raise InputError(f"A column of the frame has values of several types: {describe_error(error)}") from None
    if table.is_empty():
        raise InputError("The frame has no rows.")
    return flatten_structs(table)


def _infer_timezone_flag(table: pl.DataFrame) -> dict[str, Any]:
    """Return `{"timezone": zone}` if the datetime columns of `table` have exactly one zone, else an empty dict.

    In any other zone, the table's midnights could fall on other dates.
    """
    zones = {dtype.time_zone for dtype in table.dtypes if isinstance(dtype, pl.Datetime) and dtype.time_zone}
    return {"timezone": zones.pop()} if len(zones) == 1 else {}


def _read_input(data: Any, settings: Settings, infer_step: bool) -> OfflineInput:
    """Parse and filter the sources or frame in `data`, and log the record statistics: as a warning if any is rejected.

    If `infer_step` is true, a table of counts determines the step, in place of `settings`.

    Raises:
        InputError: The input is unreadable, or has no valid record.
    """
    if _names_sources(data):
        paths = list(map(str, data)) if isinstance(data, list | tuple) else [str(data)]
        finite_input = FiniteInput.from_paths(paths, settings)
    else:
        records = read_table(_convert_to_polars(_normalize_frame(data)), settings, FRAME_SOURCE_NAME)
        finite_input = FiniteInput([(FRAME_SOURCE_NAME, records)]).require_readable().reject_time_outliers()
    has_rejected = finite_input.records.select(IS_REJECTED.any()).item()
    log.log(logging.WARNING if has_rejected else logging.INFO, "%s", finite_input.format_report())
    return OfflineInput.from_finite_input(finite_input, settings, infer_step)


def _replay_data(data: Any, horizon: int | None, flags: dict[str, Any]) -> Replay:
    """Fit new models to all of `data`, which is sources or a frame, under the settings in `horizon` and `flags`.

    Raises:
        PagecastError: As for `forecast`.
    """
    flags = {"max_pages": UNLIMITED_PAGES, "horizon": horizon} | flags
    settings = parse_settings(**flags)
    infer_step = not flags.get("step")
    if _names_sources(data):
        return _read_input(data, settings, infer_step).replay_counts()
    wrapped = _normalize_frame(data)
    table = _convert_to_polars(wrapped)
    layout = infer_layout(table, settings, FRAME_SOURCE_NAME)
    long_table = layout.to_long_table(name_columns_by_index(table, layout))
    if _needs_record_parsing(long_table, settings):
        settings = parse_settings(**_infer_timezone_flag(table) | flags)
        replay = _read_input(table, settings, infer_step).replay_counts()
    else:
        replay = _replay_count_table(long_table, settings, infer_step, infer_timezone="timezone" not in flags)
    replay.style = replace(replay.style, library=str(wrapped.implementation))
    return replay


def _needs_record_parsing(long_table: pl.DataFrame, settings: Settings) -> bool:
    """Return whether `long_table` must be parsed and filtered like a file, because it is not just clean counts."""
    has_page_rules = settings.include or settings.exclude or settings.group
    if has_page_rules or "event" in long_table or _has_query_strings_or_totals(long_table["page"]):
        return True
    return "views" not in long_table or long_table["views"].dtype == pl.String or bool(settings.date_order)


def _has_query_strings_or_totals(pages: pl.Series) -> bool:
    """Return whether `read` would strip a query string from any of `pages`, or filter one out as a row of totals."""
    if pages.dtype not in (pl.String, pl.Categorical, pl.Enum):
        return False
    names = pages.unique().cast(pl.String)
    has_total = len(names) > 1 and names.str.contains(TOTAL_LABEL_PATTERN).any()
    return has_total or names.str.contains(URL_WITH_PARAMETERS_PATTERN).any()


def _replay_count_table(table: pl.DataFrame, settings: Settings, infer_step: bool, infer_timezone: bool) -> Replay:
    """Fit new models to clean counts, read as a `Forecaster` reads them. Results keep their page and time types.

    Args:
        table: Counts, as `page, time, views`.
        settings: The settings of the models.
        infer_step: Whether the spacing of the times determines the step.
        infer_timezone: Whether the zone is that of the times, or UTC if they have none.

    Raises:
        InputError: A row is invalid, or no bucket is complete.
    """
    times = table["time"].unique()
    dates = parse_text_midnights(times) if len(times) > 1 else None
    if dates is not None:
        times = dates
    if infer_timezone:
        table_zone = times.dtype.time_zone if isinstance(times.dtype, pl.Datetime) else None
        settings = replace(settings, timezone=table_zone or "UTC")
    times_s = parse_timestamps(times, settings.timezone, LocaleFormat(FRAME_SOURCE_NAME)).drop_nulls()
    time_records = pl.DataFrame({"page": "", "time": times_s}).with_columns(
        is_count=True, is_mark=False, reason=pl.lit(None, pl.String)
    )
    if infer_step:
        settings = replace(settings, step_s=FiniteInput.choose_step_for_records(time_records, settings, True))
    buckets = Buckets(settings.step_s, settings.timezone)
    counts, style = read_counts(table, buckets, settings.is_kept("identifiers"))
    has_whole_days = style.own_days or (settings.step_s == DAY_S and style.dates)
    is_last_bucket_complete = has_whole_days or are_whole_bucket_counts(time_records, buckets)
    last_bucket = int(counts["bucket"].to_numpy().max())
    return Replay(counts, last_bucket + 1 if is_last_bucket_complete else last_bucket, settings, style)
