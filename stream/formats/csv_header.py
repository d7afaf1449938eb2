"""Detection of a CSV file's separator and header, among titles, comments and other tables."""

import csv
from collections.abc import Iterator
from itertools import takewhile
from typing import NamedTuple

from pagecast.stream.core.errors import InputError, NotTrafficError
from pagecast.stream.core.settings import Settings
from pagecast.stream.formats.cells import is_date, is_number
from pagecast.stream.formats.column_roles import (
    OTHER_COUNT_RANK,
    create_ambiguous_role_error,
    normalize_name,
    rank_columns,
)
from pagecast.stream.formats.inference import SAMPLE_CELL_COUNT, infer_layout_from_rows
from pagecast.stream.formats.layout import Layout
from pagecast.stream.formats.locale_format import AmbiguousFormatError

SEPARATORS = ",;\t|"
_MAX_HEADER_LINE = 50  # A later header must follow a blank line or a comment.
_MAX_HEADER_CANDIDATES = 40  # per separator
_MAX_PREAMBLE_LINES = 20
_BLANK_CHARACTERS = ' \t",;|'


class NoRowsError(AmbiguousFormatError):
    """The input has no data rows so far."""


class Header(NamedTuple):
    """The header of a table in a CSV file.

    Attributes:
        line_number: Its line in the file, from 1.
        separator: The character between cells.
        layout: The roles of its columns.
        has_rows: Whether any data row follows it.
    """

    line_number: int
    separator: str
    layout: Layout
    has_rows: bool


def find_header(head: str, settings: Settings, source_name: str) -> Header:
    """Return the header of the table with the best `Layout.rank` in `head`, the first lines of a CSV file.

    Raises:
        NoRowsError: No data row follows any header.
        NotTrafficError: No table holds traffic.
        InputError: Several columns or tables fit a role equally well.
    """
    lines = list(takewhile(lambda line: "\0" not in line, head.split("\n")))
    no_rows_error = NoRowsError(f"There are no records in {source_name}.")
    headers: list[Header] = []
    errors: list[InputError] = []
    for line_number, separator, columns, rows in _iterate_candidates(lines):
        preamble = "\n".join(lines[max(line_number - _MAX_PREAMBLE_LINES, 0) : line_number])
        try:
            layout = infer_layout_from_rows(columns, rows, settings, source_name, preamble)
        except InputError as error:
            errors.append(error if rows else no_rows_error)
        else:
            headers.append(Header(line_number, separator, layout, bool(rows)))
    ambiguities = [error for error in errors if not isinstance(error, NotTrafficError | NoRowsError)]
    has_page_views = any(header.layout.rank < (False, OTHER_COUNT_RANK) for header in headers)
    if ambiguities and not has_page_views:
        raise ambiguities[0]
    if not headers:
        raise errors[-1] if errors else _create_no_header_error(lines[:1], source_name)
    best = min(headers, key=lambda header: (not header.has_rows, header.layout.rank, header.line_number))
    if not best.has_rows:
        raise no_rows_error
    tied_layouts = [header.layout for header in headers if header.layout.rank == best.layout.rank]
    views_names = {layout.get_column_name("views") for layout in tied_layouts if "views" in layout.role_indexes}
    if len(set(map(normalize_name, views_names))) > 1:
        raise create_ambiguous_role_error("views", sorted(views_names), source_name)
    return best


def split_row(line: str, separator: str) -> list[str]:
    """Return the cells of one CSV row without surrounding whitespace, or an empty list if it cannot be parsed."""
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]
    except csv.Error:
        return []


def _create_no_header_error(lines: list[str], source_name: str) -> NotTrafficError:
    """Return the error for an input without a header: it is headerless CSV if `lines` have a date cell, or not CSV."""
    for cells in (split_row(line, separator) for line in lines for separator in SEPARATORS):
        if len(cells) > 1 and any(is_date(cell.lstrip("[")) and len(cell) < 36 for cell in cells):
            return NotTrafficError(
                f"{source_name} has no header. Add a first line that names its columns, such as page,time,views."
            )
    return NotTrafficError(
        f"{source_name} is not traffic that pagecast can read: UTF-8 CSV under a header, "
        "JSON, Parquet, .xlsx or a common, combined or W3C access log."
    )


def _iterate_candidates(lines: list[str]) -> Iterator[tuple[int, str, list[str], list[list[str]]]]:
    """Yield (line number from 1, separator, column names, sample rows) for each of `lines` that may be a header."""
    is_break = [not line.strip(_BLANK_CHARACTERS) or line.startswith(("#", '"#')) for line in lines]
    indexes = [
        index
        for index in range(len(lines))
        if not is_break[index] and (index < _MAX_HEADER_LINE or is_break[index - 1])
    ]
    for separator in SEPARATORS:
        headers: dict[int, list[str]] = {}
        for index in indexes:
            if separator in lines[index] and len(headers) < _MAX_HEADER_CANDIDATES:
                cells = split_row(lines[index], separator)
                if _may_be_header(cells, list(headers.values()), follows_break=is_break[index - 1]):
                    headers[index] = cells
        end_indexes = [*list(headers)[1:], len(lines)]
        for (index, columns), end in zip(headers.items(), end_indexes, strict=False):
            body = [line for line in lines[index + 1 : end] if line.strip(_BLANK_CHARACTERS) and line[:2] != "# "]
            rows = [split_row(line, separator) for line in body[: SAMPLE_CELL_COUNT // len(columns) + 5]]
            if rows or end == len(lines):
                yield index + 1, separator, columns, rows


def _may_be_header(cells: list[str], earlier_headers: list[list[str]], follows_break: bool) -> bool:
    """Return whether a row may be a header, and not data.

    Args:
        cells: The row's cells.
        earlier_headers: The cells of the rows above it that may be headers.
        follows_break: Whether the line above it is blank or a comment.
    """
    if len(cells) < 2:
        return False
    dates = [cell for cell in cells if is_date(cell)]
    has_numbers = any(map(is_number, cells))
    has_date_columns = bool(dates) and not has_numbers and not is_date(cells[0]) and len(set(dates)) == len(dates)
    # A page's name may be a number or a date, such as 1984.
    has_page_columns = (
        not earlier_headers and len(cells) > 2 and normalize_name(cells[0]) == "date" and len(dates) < len(cells) - 1
    )
    if (dates or has_numbers) and not (has_date_columns or has_page_columns):
        return False
    # A data row without numbers resembles a header, but it follows a header with a time column.
    is_inside_table = not follows_break and any(rank_columns("time", header) for header in earlier_headers)
    has_known_names = not dates and len(rank_columns("time", cells) + rank_columns("views", cells)) > 1
    return has_known_names or not is_inside_table
