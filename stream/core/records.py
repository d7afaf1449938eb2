"""Input records as a table, and the validation that every reader applies to them."""

from collections import Counter

import polars as pl

from pagecast.stream.core.buckets import MAX_TIME_S
from pagecast.stream.core.outputs import SITE_NAME
from pagecast.stream.core.reasons import FILTER_REASONS, Reason

# The values of `Reason` quote these limits.
MAX_VIEWS = 1e15
MAX_PAGE_BYTES = 4096
MAX_RECORD_BYTES = 1_000_000
DEFAULT_PAGE = "(all)"  # the page of counts that have no page field
# The column names are stored, so they must never change.
RECORD_SCHEMA = pl.Schema(
    {
        "page": pl.String,
        "written": pl.String,  # the page before any rule renamed it; it may hold identifiers, so only hash it
        "time": pl.Int64,  # Unix seconds
        "day": pl.Date,  # the date of a count whose timestamp is a midnight with a UTC offset
        "views": pl.Float64,  # null: not measured
        "is_count": pl.Boolean,  # the record has a views field, so it is not a raw event
        "is_mark": pl.Boolean,  # the record is the marker {"complete_through": time}
        "records": pl.UInt32,  # the number of input records that the row represents
        "position": pl.Int64,  # the line number, row number or Kafka offset
        "reason": pl.String,  # the value of the `Reason` that filters or rejects the record, or null
    }
)

IS_VIEW = pl.col("reason").is_null() & ~pl.col("is_mark")
IS_FILTERED = pl.col("reason").is_in([reason.value for reason in FILTER_REASONS]).fill_null(False)
IS_REJECTED = pl.col("reason").is_not_null() & ~IS_FILTERED
# The records that advance event time: views, and filtered records with a valid time.
IS_TIMED = IS_VIEW | (IS_FILTERED & pl.col("time").is_between(0, MAX_TIME_S, closed="left").fill_null(False))
# The records with a valid time and page. The filter settings do not affect which these are.
IS_VALID = IS_TIMED & pl.col("written").str.len_bytes().is_between(1, MAX_PAGE_BYTES).fill_null(False)


def select_records(records: pl.DataFrame, condition: pl.Expr = IS_VIEW) -> pl.DataFrame:
    """Return the records that meet `condition`, without a copy if all are views.

    Args:
        records: A table with at least the columns `reason` and `is_mark`.
        condition: Must hold for every view, since it is not evaluated if all records are views.
    """
    if records["reason"].null_count() == len(records) and not records["is_mark"].any():
        return records
    return records.filter(condition)


def assign_reason(records: pl.DataFrame, condition: pl.Expr, reason: Reason) -> pl.DataFrame:
    """Return `records` with `reason` set on each that meets `condition` and has no reason yet. No row is removed."""
    return records.with_columns(reason=pl.coalesce("reason", pl.when(condition).then(pl.lit(reason.value))))


def assign_reasons(records: pl.DataFrame, conditions: dict[Reason, pl.Expr]) -> pl.DataFrame:
    """Return `records`, in which each that had no reason has the first of `conditions` that it meets, if any."""
    masks = records.select(condition.alias(reason.value) for reason, condition in conditions.items())
    reasons = [pl.when(pl.lit(mask)).then(pl.lit(mask.name)) for mask in masks.iter_columns() if mask.any()]
    return records.with_columns(reason=pl.coalesce("reason", *reasons)) if reasons else records


def _check_required_fields[Column: (pl.Expr, pl.Series)](
    page: Column, time_s: Column, views: Column
) -> dict[Reason, Column]:
    """Return, by rejection reason, which rows have a null page, a null time, or views outside 0 to `MAX_VIEWS`."""
    return {
        Reason.MISSING_PAGE: page.is_null(),
        Reason.INVALID_TIME: time_s.is_null(),
        Reason.VIEWS_OUT_OF_RANGE: (views < 0) | (views > MAX_VIEWS),
    }


def find_invalid_count(pages: pl.Series, times_s: pl.Series, views: pl.Series) -> tuple[int, Reason] | None:
    """Find a row of counts with a null page, a null time, or views outside 0 to `MAX_VIEWS`, in that order.

    Args:
        pages: Page names.
        times_s: Unix seconds.
        views: Floats, in which null is not measured and there is no NaN. Fractions are valid.

    Returns:
        The row's index and `MISSING_PAGE`, `INVALID_TIME` or `VIEWS_OUT_OF_RANGE`; or None if all rows are valid.
    """
    values = views.to_numpy()  # On small frames, numpy compares several times faster than polars.
    if not (pages.has_nulls() or times_s.has_nulls() or (values < 0).any() or (values > MAX_VIEWS).any()):
        return None
    masks = _check_required_fields(pages, times_s, views)
    return next((mask.arg_true()[0], reason) for reason, mask in masks.items() if mask.any())


def validate_records(records: pl.DataFrame, require_integer_views: bool = True) -> pl.DataFrame:
    """Set a rejection reason on each record whose page, time or views is invalid, unless it has a reason.

    A rejected record's views become null if they are below -`MAX_VIEWS`.

    Args:
        records: A table with at least the columns of `RECORD_SCHEMA`.
        require_integer_views: Whether fractional views are invalid.

    Returns:
        All rows, with exactly the columns of `RECORD_SCHEMA`.
    """
    page = pl.col("page")
    time_s = pl.col("time")
    views = pl.col("views")
    required = _check_required_fields(page, time_s, views)
    is_fractional = views != views.floor()
    conditions = {
        Reason.MISSING_PAGE: (required[Reason.MISSING_PAGE] | (page == "")) & ~pl.col("is_mark"),
        Reason.PAGE_TOO_LONG: pl.max_horizontal(pl.col("page", "written").str.len_bytes()) > MAX_PAGE_BYTES,
        Reason.RESERVED_PAGE: page == SITE_NAME,
        Reason.INVALID_TIME: required[Reason.INVALID_TIME],
        Reason.TIME_OUT_OF_RANGE: (time_s < 0) | (time_s >= MAX_TIME_S),
        Reason.VIEWS_OUT_OF_RANGE: required[Reason.VIEWS_OUT_OF_RANGE] | (is_fractional & require_integer_views),
    }
    records = assign_reasons(records, conditions).select(RECORD_SCHEMA.names())
    if (records["views"] < -MAX_VIEWS).any():  # The `rejected` output encodes whole views as 64-bit integers.
        records = records.with_columns(views=pl.when(~IS_REJECTED | (views >= -MAX_VIEWS)).then(views))
    return records


def count_records_by_reason(records: pl.DataFrame) -> Counter[str]:
    """Return the number of input records under the key "read", and the number with each reason under its value."""
    record_counts = Counter({"read": int(records["records"].cast(pl.Int64).sum())})
    if records["reason"].null_count() < len(records):
        by_reason = records.drop_nulls("reason").group_by("reason").agg(pl.col("records").cast(pl.Int64).sum())
        record_counts.update(dict(by_reason.sort("reason").rows()))
    return record_counts


def strip_query(page: pl.Expr) -> pl.Expr:
    """Return `page` without its query string, fragment, `;jsessionid=` and URL credentials, which may be personal."""
    return page.str.replace(r"(?s)([?#]|;(?i:jsessionid)=).*", "").str.replace(r"^(\w+://)[^/]*@", "$1")
