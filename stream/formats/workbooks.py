"""Records from Excel workbooks, whose sheets are converted to CSV."""

import io
import logging
import string
import zipfile
from collections.abc import Iterator

import polars as pl

from pagecast.stream.core.errors import InputError, NotTrafficError
from pagecast.stream.core.settings import Settings
from pagecast.stream.formats.csv_header import NoRowsError
from pagecast.stream.formats.delimited import CsvReader
from pagecast.stream.formats.documents import MAX_CELLS, log_views_source
from pagecast.stream.formats.identifiers import describe_error
from pagecast.stream.formats.locale_format import LocaleFormat

ZIP_MAGIC = b"PK\x03\x04"
MAX_WORKBOOK_BYTES = 500 << 20  # decompressed
_HEAD_LENGTH = 1 << 20  # the characters of a sheet that are searched for its header

log = logging.getLogger(__name__)


def read_workbook(data: bytes, settings: Settings, source_name: str) -> pl.DataFrame:
    """Return the records of an .xlsx file's best table, from every sheet with that table's header, in `RECORD_SCHEMA`.

    Raises:
        NotTrafficError: No sheet holds traffic.
        InputError: The workbook is corrupt or too large, or a sheet's layout is ambiguous.
    """
    sheets: list[tuple[str, CsvReader, bytes]] = []
    errors: list[InputError] = []
    for name, text in _iterate_sheets(data, source_name):
        locale_format = LocaleFormat(f"the sheet {name!r} of {source_name}", settings.date_order)
        try:
            sheets.append((name, CsvReader(text[:_HEAD_LENGTH], settings, locale_format), text.encode()))
        except (NotTrafficError, NoRowsError) as error:
            errors.append(error)
    if not sheets:
        raise errors[0] if errors else NotTrafficError(f"There are no records in {source_name}.")
    best_layout = min((reader.layout for _, reader, _ in sheets), key=lambda layout: layout.rank)
    log_views_source(best_layout, settings, source_name)
    selected_names = [name for name, reader, _ in sheets if reader.layout.columns == best_layout.columns]
    if len(sheets) > 1:
        quoted_names = ", ".join(map(repr, selected_names))
        log.warning("Of %d sheets of traffic in %s, these are read: %s.", len(sheets), source_name, quoted_names)
    return pl.concat(reader.read_lines(lines, 1) for name, reader, lines in sheets if name in selected_names)


def _iterate_sheets(data: bytes, source_name: str) -> Iterator[tuple[str, str]]:
    """Yield the name and CSV text of each non-empty sheet, or raise `InputError` if the workbook is unreadable."""
    import fastexcel

    try:
        _validate_archive(zipfile.ZipFile(io.BytesIO(data)), source_name)
        workbook = fastexcel.read_excel(data)
        for name in workbook.sheet_names:
            sheet = workbook.load_sheet(name, header_row=None, skip_rows=0, dtypes="string").to_polars()
            if not sheet.is_empty():  # A cell with only a time of day has the date of Excel's epoch.
                sheet = sheet.select(pl.all().cast(pl.String).str.replace(r"^1899-12-3\d ", ""))
                yield name, sheet.write_csv(include_header=False)
    except (zipfile.BadZipFile, fastexcel.FastExcelError, EOFError, NotImplementedError, RuntimeError) as error:
        raise InputError(f"{source_name} is not a readable workbook: {describe_error(error)}") from None


def _validate_archive(archive: zipfile.ZipFile, source_name: str) -> None:
    """Check that `archive` is a workbook within the size limits. A sheet is loaded as a dense grid, however sparse.

    Raises:
        NotTrafficError: It is another kind of zip archive.
        InputError: It exceeds `MAX_WORKBOOK_BYTES`, or a sheet exceeds `MAX_CELLS`.
    """
    if "xl/workbook.xml" not in archive.namelist():
        raise NotTrafficError(
            f"{source_name} is a zip archive, and not an .xlsx workbook. Extract it, and pass the directory."
        )
    if sum(member.file_size for member in archive.infolist()) > MAX_WORKBOOK_BYTES:
        raise InputError(f"{source_name} decompresses to over {MAX_WORKBOOK_BYTES >> 20} MB. Save it as CSV.")
    for name in archive.namelist():
        if name.startswith("xl/worksheets/"):
            last_column, last_row = _find_sheet_extent(archive.read(name).decode(errors="replace"))
            column_count = sum((ord(letter) - 64) * 26**power for power, letter in enumerate(reversed(last_column)))
            if last_row * column_count > MAX_CELLS:
                raise InputError(
                    f"A sheet of {source_name} extends to {last_column}{last_row}, which is over {MAX_CELLS:,} cells."
                )


def _find_sheet_extent(sheet_xml: str) -> tuple[str, int]:
    """Return the highest column letters and row number that a sheet's XML references, such as ("AB", 120)."""
    attributes = pl.Series([sheet_xml]).str.extract_all(r"""\br=["'][A-Z]{1,3}\d{1,9}""").explode().drop_nulls()
    references = attributes.str.slice(len('r="'))
    row_numbers = references.str.strip_chars(string.ascii_uppercase).cast(pl.Int64)
    columns = references.str.strip_chars(string.digits).unique()
    last_column = max(columns, key=lambda letters: (len(letters), letters), default="")
    return last_column, int(row_numbers.to_numpy().max(initial=0))
