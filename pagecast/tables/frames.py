"""Conversion of a user's data frame to counts, and lookups by page name."""

import re
from typing import Any

import narwhals as nw
import numpy as np
import polars as pl

from pagecast.models.types import Floats
from pagecast.stream.core.buckets import Buckets
from pagecast.stream.core.errors import InputError
from pagecast.stream.core.outputs import SITE_NAME
from pagecast.stream.core.reasons import Reason
from pagecast.stream.core.records import MAX_VIEWS, find_invalid_count
from pagecast.stream.core.settings import DAY_S
from pagecast.stream.formats.identifiers import describe_error, replace_identifiers
from pagecast.stream.formats.locale_format import LocaleFormat
from pagecast.stream.formats.timestamps import parse_midnight_dates, parse_timestamps, resolve_repeated_hours
from pagecast.stream.modeling.query import ModelQuery
from pagecast.tables.style import FrameStyle

FRAME_SOURCE_NAME = "the frame"  # stands for a file name in messages
CONVERSION_ERRORS = (pl.exceptions.PolarsError, TypeError, ValueError)
_REQUIRED_COLUMNS = ("page", "time", "views")
_FIXED_OFFSET_PATTERN = r"[+-]\d\d:\d\d"


def wrap_frame(frame: Any) -> nw.DataFrame[Any]:
    """Return the narwhals wrapper of `frame`, or raise `InputError` if it is not an eager data frame."""
    wrapped = nw.from_native(frame, eager_only=True, pass_through=True)
    if not isinstance(wrapped, nw.DataFrame):
        raise InputError(f"The frame must be a pandas, polars or pyarrow table, not {type(frame).__name__}.")
    return wrapped


def read_counts(frame: Any, buckets: Buckets, keep_identifiers: bool = False) -> tuple[pl.DataFrame, FrameStyle]:
    """Validate a user's frame and convert it to counts.

    Args:
        frame: A pandas, polars or pyarrow table with the columns `page`, `time` and `views`.
        buckets: Maps times to buckets, and supplies the zone of times that have none.
        keep_identifiers: If false, identifiers in page names become placeholders, so several rows may share a page.

    Returns:
        A table of `page, bucket, views` in the frame's row order, and the frame's style.

    Raises:
        InputError: A column is missing or has the wrong type, or a row is invalid.
    """
    wrapped = wrap_frame(frame)
    column_names = wrapped.columns
    if missing_names := [name for name in _REQUIRED_COLUMNS if name not in column_names]:
        raise InputError(f"The frame needs the columns page, time and views, and has no {' or '.join(missing_names)}.")
    try:
        pages = wrapped.get_column("page").to_polars()
        names = pages.cast(pl.String)
        views = wrapped.get_column("views").to_polars()
        views = views.cast(pl.Float64) if views.dtype.is_integer() else views.cast(pl.Float64).fill_nan(None)
    except CONVERSION_ERRORS as error:
        raise InputError(f"The frame's pages must be text and its views numbers: {describe_error(error)}") from None

    zone = buckets.zone.key
    is_daily = buckets.step_s == DAY_S
    times = convert_time_column(wrapped.get_column("time"), is_daily)
    dates = parse_text_midnights(times) if is_daily else None
    if dates is not None:
        times = dates.cast(pl.String)
    style = _infer_style(str(wrapped.implementation), pages, times, buckets)
    times_s = parse_timestamps(times.dt.date() if style.own_days else times, zone, LocaleFormat(FRAME_SOURCE_NAME))
    times_s = resolve_repeated_hours(times_s, times, names, zone)
    # Identifiers are replaced last, since repeated hours are resolved for each distinct page.
    if not keep_identifiers and not pages.dtype.is_numeric():
        names = replace_identifiers(names)
    _validate_rows(names, times_s, views)
    return pl.DataFrame({"page": names, "bucket": buckets.get_buckets(times_s.to_numpy()), "views": views}), style


def parse_text_midnights(times: pl.Series) -> pl.Series | None:
    """Return the dates of `times` if each is text for a midnight with a UTC offset, else None."""
    dates = parse_midnight_dates(times) if times.dtype == pl.String else None
    return None if dates is None or dates.has_nulls() else dates


def convert_time_column(column: nw.Series[Any], is_daily: bool) -> pl.Series:
    """Convert a time column to polars. Polars has no fixed-offset zones, so times in one are converted to UTC.

    Args:
        column: The user's column, of any type.
        is_daily: Whether rows are days. If so, fixed-offset midnights become UTC midnights of the same dates.

    Raises:
        InputError: Polars cannot represent the column's type.
    """
    try:
        if isinstance(column.dtype, nw.Datetime) and re.search(_FIXED_OFFSET_PATTERN, column.dtype.time_zone or ""):
            local_times = column.dt.replace_time_zone(None).to_polars()
            if is_daily and _are_all_midnights(local_times):
                return local_times.dt.replace_time_zone("UTC")
            return column.dt.convert_time_zone("UTC").to_polars()
        return column.to_polars()
    except CONVERSION_ERRORS as error:
        raise InputError(
            f"The frame's times must be dates, datetimes, text or numbers: {describe_error(error)}"
        ) from None


def get_recent_views(counts: pl.DataFrame, page: str, first_bucket: int, stop_bucket: int) -> Floats:
    """Return the views of `page`, or of `(site)`, in each bucket in [`first_bucket`, `stop_bucket`).

    `counts` is a table of `page, bucket, views`. A bucket without rows gives 0, and one with only nulls gives NaN.
    """
    selected = counts.filter(pl.col("bucket").is_between(first_bucket, stop_bucket - 1))
    if page != SITE_NAME:
        selected = selected.filter(page=page)
    indices = selected["bucket"].to_numpy() - first_bucket
    views = selected["views"].to_numpy()
    totals = np.bincount(indices, np.nan_to_num(views), stop_bucket - first_bucket).astype(float)
    totals[np.setdiff1d(indices, indices[~np.isnan(views)])] = np.nan
    return totals


def require_row(query: ModelQuery, page: str | int) -> int:
    """Return the model row of `page`, looked up as written and then with its identifiers replaced.

    Raises:
        InputError: No such page has a model.
    """
    redacted_page = replace_identifiers(pl.Series([page])).item() if isinstance(page, str) else page
    for name in page, redacted_page:
        row = query.find_row(str(name))
        if row is not None:
            return row
    raise InputError(f"There is no page {redacted_page!r}.")


def _infer_style(library: str, pages: pl.Series, times: pl.Series, buckets: Buckets) -> FrameStyle:
    """Return the style of a frame of `library` whose page and time columns are `pages` and `times`."""
    has_integer_pages = pages.dtype.is_integer()
    time_type = times.dtype
    if not isinstance(time_type, pl.Datetime):
        has_dates = time_type == pl.Date
        return FrameStyle(library, has_integer_pages, has_dates, time_zone=None if has_dates else buckets.zone.key)
    has_other_zone = time_type.time_zone not in (None, buckets.zone.key)
    return FrameStyle(
        library,
        has_integer_pages,
        time_unit=time_type.time_unit,
        time_zone=time_type.time_zone,
        own_days=buckets.step_s == DAY_S and has_other_zone and _are_all_midnights(times),
    )


def _are_all_midnights(times: pl.Series) -> bool:
    """Return whether each of the datetimes in `times` is a midnight in its own zone."""
    return (times.dt.truncate("1d") == times).all()


def _validate_rows(names: pl.Series, times_s: pl.Series, views: pl.Series) -> None:
    """Raise `InputError`, with a row's index, if any row has a null page name or time, or views out of range."""
    invalid = find_invalid_count(names, times_s, views)
    if invalid is None:
        return
    index, reason = invalid
    if reason == Reason.MISSING_PAGE:
        problem = "has no page"
    elif reason == Reason.INVALID_TIME:
        problem = "has no readable time"
    else:
        problem = f"has views={views[index]:g}, outside 0 to {MAX_VIEWS:.0e}"
    raise InputError(f"Row {index} of the frame {problem}. The whole frame was rejected.")
