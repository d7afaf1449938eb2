"""Records from data frames, and from Parquet files, which are read whole."""

import logging

import polars as pl

from pagecast.stream.core.errors import InputError
from pagecast.stream.core.records import RECORD_SCHEMA
from pagecast.stream.core.settings import Settings
from pagecast.stream.formats.identifiers import describe_error
from pagecast.stream.formats.inference import infer_layout
from pagecast.stream.formats.layout import Layout
from pagecast.stream.formats.locale_format import LocaleFormat

PARQUET_MAGIC = b"PAR1"
MAX_CELLS = 20_000_000  # of a sheet, or of a JSON document's table

log = logging.getLogger(__name__)


def log_views_source(layout: Layout, settings: Settings, source_name: str) -> None:
    """Log which columns are read as views, unless that is obvious or the user has specified it."""
    views_source = layout.describe_views_source()
    if views_source and not settings.views_field:
        log.info("In %s, the views are taken from %s.", source_name, views_source)


def name_columns_by_index(table: pl.DataFrame, layout: Layout) -> pl.DataFrame:
    """Return the input of `Layout.to_long_table`: the used columns, named by index, and `position`, from 1."""
    cells = pl.DataFrame({str(index): table.to_series(index) for index in layout.used_indexes})
    return cells.with_columns(position=pl.int_range(1, pl.len() + 1))


def read_table(table: pl.DataFrame, settings: Settings, source_name: str) -> pl.DataFrame:
    """Infer the layout of `table`, and return its records in `RECORD_SCHEMA`.

    An empty table gives no records, whatever its columns.

    Raises:
        InputError: The layout or date order cannot be inferred, or a column has an unusable type.
    """
    if table.is_empty():
        return RECORD_SCHEMA.to_frame()
    table = flatten_structs(table)
    layout = infer_layout(table, settings, source_name)
    log_views_source(layout, settings, source_name)
    try:
        long_table = layout.to_long_table(name_columns_by_index(table, layout))
        return layout.parse_records(long_table, settings, LocaleFormat(source_name, settings.date_order))
    except pl.exceptions.PolarsError as error:
        raise InputError(f"In {source_name}, pages must be text and views numbers: {describe_error(error)}") from None


def flatten_structs(table: pl.DataFrame) -> pl.DataFrame:
    """Return `table` with each struct column replaced by its fields, recursively, named by their dotted paths."""
    while struct_names := [name for name, dtype in table.schema.items() if isinstance(dtype, pl.Struct)]:
        table = table.unnest(struct_names, separator=".")
    return table


def read_parquet(data: bytes, settings: Settings, source_name: str) -> pl.DataFrame:
    """Return the records of a whole Parquet file, in `RECORD_SCHEMA`.

    Raises:
        InputError: `data` is not valid Parquet, or `read_table` refuses its table.
    """
    try:
        return read_table(pl.read_parquet(data), settings, source_name)
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise InputError(f"{source_name} is not readable Parquet: {describe_error(error)}") from None
