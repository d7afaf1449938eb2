"""Records from JSON documents, which hold a table at some depth and are read whole."""

from dataclasses import replace
from typing import Any

import msgspec
import polars as pl

from pagecast.stream.core.errors import InputError
from pagecast.stream.core.settings import Settings
from pagecast.stream.formats.cells import get_second_of_minute, is_date, is_date_only
from pagecast.stream.formats.column_roles import FALLBACK_COUNT_RANK, PAGE_VIEWS_RANK, get_rank, rank_columns
from pagecast.stream.formats.documents import MAX_CELLS, read_table
from pagecast.stream.formats.inference import NoViewsColumnError, infer_layout
from pagecast.stream.formats.layout import Layout

_MAX_TABLE_DEPTH = 6

type JsonObject = dict[str, Any]


def read_json_document(data: bytes, settings: Settings, source_name: str) -> pl.DataFrame:
    """Return the records of one or more concatenated JSON documents, in `RECORD_SCHEMA`.

    A document's table is its longest list of objects.

    Raises:
        InputError: `data` is not JSON, is too large or too deeply nested, or `read_table` refuses its table.
    """
    try:
        documents = msgspec.json.Decoder().decode_lines(data)
        rows = [row for document in documents for row in _extract_rows(document, _MAX_TABLE_DEPTH)]
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{source_name} is neither one JSON document nor JSON Lines: {error}.") from None
    except RecursionError:
        raise InputError(f"{source_name} is nested too deeply.") from None
    return read_table(_create_text_table(rows, source_name), settings, source_name)


def infer_counts_layout(objects: list[JsonObject], settings: Settings, source_name: str) -> Layout | None:
    """Return the layout of a JSON Lines file if its first `objects` are counts at regular times, and otherwise None.

    Raises:
        NoViewsColumnError: The objects have dates and numbers, but no key denotes views.
    """
    records = [record for record in objects if "complete_through" not in record]
    try:
        table = _create_text_table(_extract_rows(records, max_depth=3), source_name)
        views_keys = [key for key in table.columns if get_rank("views", key.rpartition(".")[2]) == PAGE_VIEWS_RANK]
        if len(views_keys) == 1 and not settings.views_field:
            settings = replace(settings, views_field=views_keys[0])
        layout = infer_layout(table, settings, source_name)
    except NoViewsColumnError:
        time_columns = [table.to_series(index) for _, index in rank_columns("time", table.columns)]
        if all(is_date_only(str(cell)) for column in time_columns for cell in column):
            raise
        return None
    except InputError:
        return None
    if "time" not in layout.role_indexes:
        return layout
    timestamps = table.to_series(layout.role_indexes["time"]).drop_nulls().unique()
    is_conclusive = len(timestamps) > 1 or all(map(is_date_only, timestamps))
    has_regular_times = len(set(map(get_second_of_minute, timestamps))) == 1
    return layout if layout.has_counts and is_conclusive and has_regular_times else None


def is_document(json_object: JsonObject) -> bool:
    """Return whether `json_object` contains a table, and is not a single record.

    An object whose values are all lists always counts as a table.
    """
    if _has_only_lists(json_object):
        return True
    keys = list(json_object)
    if rank_columns("time", keys) and rank_columns("page", keys):
        return False
    return len(_extract_rows(json_object, _MAX_TABLE_DEPTH)) > 1


def _create_text_table(rows: list[JsonObject], source_name: str) -> pl.DataFrame:
    """Return `rows` as a table with a string column for each key, or raise `InputError` if it exceeds `MAX_CELLS`."""
    keys = list(dict.fromkeys(key for row in rows for key in row))
    if len(keys) * len(rows) > MAX_CELLS:
        raise InputError(f"{source_name} has over {MAX_CELLS:,} cells. Save it as CSV or JSON Lines.")
    columns = {}
    for key in keys:
        values = [row.get(key) for row in rows]
        columns[key] = [None if value is None else str(value) for value in values]
    return pl.DataFrame(columns, schema=dict.fromkeys(keys, pl.String))


def _is_columnar(json_object: JsonObject) -> bool:
    """Return whether `json_object` maps column names, one of them a time, to lists of scalars of equal length."""
    return (
        _has_only_lists(json_object)
        and len(set(map(len, json_object.values()))) == 1
        and _has_time_key(json_object)
        and not any(isinstance(cell, list | dict) for column in json_object.values() for cell in column)
    )


def _has_only_lists(json_object: JsonObject) -> bool:
    """Return whether `json_object` is not empty and all of its values are lists."""
    return bool(json_object) and all(isinstance(value, list) for value in json_object.values())


def _has_time_key(json_object: JsonObject) -> bool:
    """Return whether any key of `json_object` is a known name for a time."""
    return any(get_rank("time", key) is not None for key in json_object)


def _extract_rows(value: Any, max_depth: int, has_outer_time: bool = False) -> list[JsonObject]:
    """Flatten a JSON value to rows: those of its longest list of objects, each with the scalars of the outer objects.

    An object of columns is transposed, and one whose keys are all dates gives rows with a "date".

    Args:
        value: A decoded JSON value. A scalar has no rows.
        max_depth: How many levels of nesting to descend.
        has_outer_time: Whether an outer object has a time. A list with neither times nor views is then ignored, as
            a detail such as an event's products.
    """
    if not max_depth or not isinstance(value, list | dict):
        return []
    if isinstance(value, list):
        rows = [row for item in value if isinstance(item, dict) for row in _extract_rows(item, max_depth - 1)]
        is_detail = has_outer_time and rows and not any(_is_traffic_field(*field) for field in rows[0].items())
        return [] if is_detail else rows
    if not has_outer_time and _is_columnar(value):
        return [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)]
    if value and all(map(is_date, value)):
        rows = []
        for date, child in value.items():
            child_rows = _extract_rows(child, max_depth - 1) if isinstance(child, list | dict) else [{"value": child}]
            rows += [row | {"date": date} for row in child_rows]
        return rows
    scalars: JsonObject = {}
    longest_rows: list[JsonObject] = []
    has_time = has_outer_time or _has_time_key(value)
    for key, child in value.items():
        child_rows = _extract_rows(child, max_depth - 1, has_time)
        if isinstance(child, list) and len(child) == 1 and not isinstance(child[0], list | dict):
            scalars[key] = child[0]
        elif isinstance(child, dict) and len(child_rows) == 1:
            scalars |= {f"{key}.{name}": cell for name, cell in child_rows[0].items()}
        elif isinstance(child, list | dict):
            longest_rows = max(longest_rows, child_rows, key=len)
        else:
            scalars[key] = child
    return [scalars | row for row in longest_rows] or [scalars]


def _is_traffic_field(key: str, value: Any) -> bool:
    """Return whether a JSON field is a count or a time, judging by its key, or has a date as its key or value."""
    rank = get_rank("views", key)
    is_count = rank is not None and rank < FALLBACK_COUNT_RANK and key != "value"
    return is_count or get_rank("time", key) is not None or is_date(key) or is_date(str(value))
