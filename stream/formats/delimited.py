"""Records from CSV text, which may have titles, comments, totals, malformed rows and other tables."""

import re
from contextlib import suppress

import numpy as np
import polars as pl

from pagecast.stream.core.reasons import Reason
from pagecast.stream.core.records import (
    IS_REJECTED,
    MAX_RECORD_BYTES,
    RECORD_SCHEMA,
    assign_reason,
    select_records,
    validate_records,
)
from pagecast.stream.core.settings import Settings
from pagecast.stream.formats.cells import is_date, is_number
from pagecast.stream.formats.column_roles import TOTAL_LABEL_PATTERN, get_rank
from pagecast.stream.formats.csv_header import find_header, split_row
from pagecast.stream.formats.locale_format import LocaleFormat

FORMULA_START_PATTERN = r"[=+\-@\t\r]"
_MAX_COUNTED_COLUMNS = 99  # With more columns, a regex that counts the cells would be too large.
_COUNT_BLOCK_BYTES = 1 << 16


class CsvReader:
    """Reads the best table of one CSV file, chunk by chunk.

    Attributes:
        layout: The roles of the table's columns.
        _is_in_other_table: Whether the last header seen belongs to another table.
        _follows_break: Whether the last line read was blank or a comment.
    """

    def __init__(self, head: str, settings: Settings, locale_format: LocaleFormat) -> None:
        """Detect the separator, header and layout in `head`, the file's first lines.

        It sets `locale_format.is_comma_separated`.

        Raises:
            InputError: As `find_header` does.
        """
        header = find_header(head, settings, locale_format.source_name)
        self.layout = header.layout
        self._header_line_number = header.line_number
        self._separator = header.separator
        self._settings = settings
        self._locale_format = locale_format
        self._is_in_other_table = False
        self._follows_break = False
        locale_format.is_comma_separated = header.separator == ","

    def read_lines(self, data: bytes, first_line_number: int) -> pl.DataFrame:
        """Return the records of the file's next lines, in `RECORD_SCHEMA`. Lines up to the header are skipped.

        Pass the chunks in order: each updates the locale format, and the record of which table is being read.

        Args:
            data: Whole lines, each ending in a line feed.
            first_line_number: The number of the first of them in the file, from 1.

        Raises:
            AmbiguousFormatError: The format of the dates or numbers is ambiguous so far.
        """
        *skipped_lines, data = data.split(b"\n", max(self._header_line_number + 1 - first_line_number, 0))
        first_line_number += len(skipped_lines)
        if not data:
            return RECORD_SCHEMA.to_frame()
        with suppress(pl.exceptions.PolarsError):
            if (records := self._read_regular_lines(data, first_line_number)) is not None:
                return records
        return self._read_irregular_lines(data.decode(errors="replace"), first_line_number)

    def _read_regular_lines(self, data: bytes, first_line_number: int) -> pl.DataFrame | None:
        """Return the records of `data` by the fast path, or None if it has a quote or a line that would be rejected.

        It also returns None inside another table, or for a wrong cell count. Success clears `_follows_break`.

        Raises:
            PolarsError: A row has too many cells.
        """
        if self._is_in_other_table or b'"' in data:
            return None
        line_count = count_character(data, "\n")
        if count_character(data, self._separator) != line_count * (len(self.layout.columns) - 1):
            return None
        cells = self._parse_cells(data, is_strict=True)
        if len(cells) != line_count:
            return None
        positions = pl.int_range(first_line_number, first_line_number + line_count)
        records = self._parse_records(cells.with_columns(position=positions))
        if records.select(IS_REJECTED.any()).item():
            return None
        self._follows_break = False
        return records

    def _read_irregular_lines(self, text: str, first_line_number: int) -> pl.DataFrame:
        """Return the records of `text`, which may have quotes, blank lines, comments, headers and malformed rows."""
        rows = self._split_rows(text, first_line_number)
        # Malformed rows are emptied before parsing: one stray quote would otherwise consume the rest of the file.
        parsable = rows["row"].set(~rows["is_well_formed"], self._separator)
        if f'{self._separator} "' in text:
            parsable = parsable.str.replace_all(f'("[^"]*")|({pl.escape_regex(self._separator)}) +', "$1$2")
        cells = self._parse_cells(parsable.str.join("\n").item().encode(), is_strict=False).head(len(rows))
        records = self._parse_records(cells.with_columns(position=rows["position"]))
        is_malformed = pl.col("position").is_in(rows["position"].filter(~rows["is_well_formed"]).implode())
        records = records.filter(~is_malformed | pl.col("position").is_first_distinct())
        reason = pl.when(is_malformed).then(pl.lit(Reason.MALFORMED_CSV_ROW.value)).otherwise("reason")
        records = self._reclassify_rejected_rows(records.with_columns(reason=reason), rows)
        return _add_unmeasured_counts(records)

    def _split_rows(self, text: str, first_line_number: int) -> pl.DataFrame:
        """Split `text` into CSV rows, which may span lines, and update `_follows_break`.

        Returns:
            For each row that is not blank: its text `row`, its line number `position`, whether it `follows_break` (a
            blank line or a comment), and whether it `is_well_formed` in quoting, cell count and length.
        """
        separator = pl.escape_regex(self._separator)
        column_count = len(self.layout.columns)
        min_separators = self.layout.used_indexes[-1]
        cell_pattern = f'(?: *"(?:[^"]|"")*"|[^"{separator}\\n]*)'
        repetition = f"{{{min_separators},{column_count - 1}}}" if column_count <= _MAX_COUNTED_COLUMNS else "+"
        row_pattern = f"{cell_pattern}(?:{separator}{cell_pattern}){repetition}{separator}*"
        if '"' in text:
            terminated = pl.Series("row", [text]).str.extract_all(f"{row_pattern}\\n|[^\\n]*\\n").explode()
            rows = terminated.str.strip_suffix("\n")
        else:
            rows = pl.Series("row", [text[:-1]]).str.split("\n").explode()
        row = pl.col("row")
        max_row_bytes = MAX_RECORD_BYTES * (column_count // 1000 + 1)
        is_well_formed = row.str.contains(f"^{row_pattern}$") & (row.str.len_bytes() <= max_row_bytes)
        if column_count > _MAX_COUNTED_COLUMNS:
            unquoted = row.str.replace_all('"[^"]*"', "x")
            is_well_formed &= unquoted.str.count_matches(separator) >= min_separators
            is_well_formed &= unquoted.str.strip_chars_end(self._separator).str.count_matches(separator) < column_count
        line_count = row.str.count_matches("\n", literal=True).cast(pl.Int64) + 1
        is_blank = row.str.contains(f'^[\\s"{separator}]*$')
        is_break = is_blank | row.str.contains('^"?#')
        table = rows.to_frame().with_columns(
            position=first_line_number + line_count.cum_sum() - line_count,
            follows_break=is_break.shift(fill_value=self._follows_break),
            is_well_formed=is_well_formed,
        )
        self._follows_break = table.tail(1).select(is_break).item()
        return table.filter(~is_blank)

    def _parse_cells(self, data: bytes, is_strict: bool) -> pl.DataFrame:
        """Parse headerless CSV into string columns named by index, which include those that the layout uses.

        Raises:
            PolarsError: `is_strict` is set and a row has too many cells.
        """
        header = self._separator.join(map(str, range(len(self.layout.columns)))) + "\n"
        used_indexes = self.layout.used_indexes
        # polars detects an extra cell only if it parses every column.
        parses_all_columns = is_strict or len(used_indexes) == len(self.layout.columns)
        return pl.read_csv(
            header.encode() + data,
            separator=self._separator,
            infer_schema=False,
            truncate_ragged_lines=not is_strict,
            columns=None if parses_all_columns else list(map(str, used_indexes)),
        )

    def _parse_records(self, cells: pl.DataFrame) -> pl.DataFrame:
        """Convert `cells`, with `position`, to records. Pages are trimmed and unescaped, or rejected if not UTF-8."""
        table = self.layout.to_long_table(cells)
        if not table["page"].unique().str.contains("^[ ']| $|\ufffd").any():
            return self.layout.parse_records(table, self._settings, self._locale_format)
        # pagecast's own CSV puts an apostrophe before a name that a spreadsheet would evaluate as a formula.
        page = pl.col("page").str.strip_chars(" ").str.replace(f"^'('*{FORMULA_START_PATTERN})", "$1")
        records = self.layout.parse_records(table.with_columns(page), self._settings, self._locale_format)
        return assign_reason(records, pl.col("page").str.contains("\ufffd", literal=True), Reason.PAGE_NOT_UTF8)

    def _reclassify_rejected_rows(self, records: pl.DataFrame, rows: pl.DataFrame) -> pl.DataFrame:
        """Drop the rejected records that are comments or headers, and filter totals and the rows of other tables.

        It updates `_is_in_other_table`.

        Args:
            records: The records of one chunk.
            rows: The result of `_split_rows` for the same chunk.
        """
        position = pl.col("position")
        own_header = [column.lower() for column in self.layout.columns if column]
        rejected_rows = rows.filter(position.is_in(records.filter(IS_REJECTED)["position"].implode()))
        dropped_lines = []
        total_lines = []
        switch_lines = [0] if self._is_in_other_table else []  # where the file leaves or re-enters this table
        for row, line_number, follows_break in rejected_rows.select("row", "position", "follows_break").iter_rows():
            cells = [cell for cell in split_row(row.removeprefix("\ufeff"), self._separator) if cell]
            text_cells = [cell for cell in cells if not is_number(cell)]
            is_own_header = [cell.lower() for cell in cells] == own_header and not self.layout.start_date
            may_be_header = follows_break and not row.startswith("#") and text_cells == cells
            if is_own_header or (may_be_header and _has_role_name(cells)):
                dropped_lines.append(line_number)
                if is_own_header == self._is_in_other_table:
                    switch_lines.append(line_number)
                self._is_in_other_table = not is_own_header
            elif any(map(is_date, cells)):
                continue
            elif re.match('\ufeff?"?#', row):
                dropped_lines.append(line_number)
            elif self.layout.has_counts and (
                not text_cells or any(re.match(TOTAL_LABEL_PATTERN, cell) for cell in text_cells)
            ):
                total_lines.append(line_number)
        switch_counts = pl.Series(switch_lines, dtype=pl.Int64).search_sorted(records["position"])
        is_in_other_table = pl.lit(switch_counts) % 2 == 1
        reason = (
            pl.when(is_in_other_table)
            .then(pl.lit(Reason.OTHER_TABLE.value))
            .when(position.is_in(total_lines))
            .then(pl.lit(Reason.TOTAL.value))
            .otherwise("reason")
        )
        records = records.with_columns(reason=reason, time=pl.when(~is_in_other_table).then("time"))
        return records.filter(~position.is_in(dropped_lines))


def _add_unmeasured_counts(records: pl.DataFrame) -> pl.DataFrame:
    """Add a count with null views for each record with invalid views, so that its bucket is unmeasured and not zero.

    This applies only to pages that have a valid count in `records`.
    """
    has_invalid_views = pl.col("reason").is_in([Reason.VIEWS_NOT_NUMERIC.value, Reason.VIEWS_OUT_OF_RANGE.value])
    is_known_page = pl.col("page").is_in(select_records(records)["page"].unique().implode())
    unmeasured = records.filter(has_invalid_views, is_known_page).with_columns(
        views=pl.lit(None, pl.Float64), records=pl.lit(0, pl.UInt32), reason=pl.lit(None, pl.String)
    )
    unmeasured = select_records(validate_records(unmeasured))
    return pl.concat([records, unmeasured]).sort("position", maintain_order=True) if len(unmeasured) else records


def _has_role_name(cells: list[str]) -> bool:
    """Return whether there are several `cells`, and one is a known name for a page, time or views column."""
    roles = ("page", "time", "views")
    return len(cells) > 1 and any(get_rank(role, cell) is not None for cell in cells[:50] for role in roles)


def count_character(data: bytes, character: str) -> int:
    """Return how often the ASCII `character` occurs in `data`, several times as fast as `bytes.count`."""
    codes = np.frombuffer(data, np.uint8)
    code = ord(character)
    starts = range(0, len(codes), _COUNT_BLOCK_BYTES)
    return sum(int(np.count_nonzero(codes[start : start + _COUNT_BLOCK_BYTES] == code)) for start in starts)
