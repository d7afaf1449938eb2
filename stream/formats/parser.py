"""Incremental parsing of a file's bytes into records. The format is detected from the first bytes and lines."""

import codecs
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import msgspec
import numpy as np
import polars as pl

from pagecast.stream.core.errors import InputError
from pagecast.stream.core.records import (
    IS_TIMED,
    MAX_RECORD_BYTES,
    RECORD_SCHEMA,
    count_records_by_reason,
    select_records,
)
from pagecast.stream.core.settings import Settings
from pagecast.stream.formats.column_roles import PAGE_VIEWS_RANK, get_rank
from pagecast.stream.formats.csv_header import NoRowsError
from pagecast.stream.formats.delimited import CsvReader, count_character
from pagecast.stream.formats.documents import PARQUET_MAGIC, log_views_source, read_parquet
from pagecast.stream.formats.json_documents import JsonObject, infer_counts_layout, is_document, read_json_document
from pagecast.stream.formats.json_lines import JsonRecordReader
from pagecast.stream.formats.layout import filter_matching_totals
from pagecast.stream.formats.locale_format import AmbiguousFormatError, LocaleFormat
from pagecast.stream.formats.logs import (
    W3cLogReader,
    is_access_log_line,
    is_snowplow_line,
    is_w3c_header,
    read_access_log,
    read_snowplow_log,
)
from pagecast.stream.formats.workbooks import ZIP_MAGIC, read_workbook

type _LineReader = Callable[[bytes, int], pl.DataFrame]  # takes whole lines and the number of the first
type _DocumentReader = Callable[[bytes, Settings, str], pl.DataFrame]  # takes a whole file, settings and its name

MAX_LINE_BYTES = 64 << 20  # also the limit of a JSON document
_HEAD_BYTES = 1 << 20
_HEAD_LINE_COUNT = 100
_MAGIC_LENGTH = 4
_READERS_BY_MAGIC: dict[bytes, _DocumentReader] = {PARQUET_MAGIC: read_parquet, ZIP_MAGIC: read_workbook}


class Parser:
    """Parses one decompressed file or pipe, chunk by chunk.

    Attributes:
        _buffer: The bytes after the last complete line, or all bytes of a format that is read whole.
        _pending_lines: Complete lines that await the resolution of an ambiguity.
        _retry_at_bytes: The size of `_pending_lines` at which they are parsed again.
        _line_number: The number of the first line that has not been parsed, from 1.
        _decoder: Transcodes UTF-16 input. None for any other.
        _line_reader: The reader of a line-based format, once one is detected.
        _document_reader: The reader of a format that is read whole, once one is detected.
    """

    def __init__(self, name: str, settings: Settings, defer_inference: bool) -> None:
        """Create a parser at the start of an input.

        Args:
            name: The input's name, for messages.
            settings: Supplies the named fields, time zone, date order and filters.
            defer_inference: Whether to buffer ambiguous lines until later ones resolve them. False for followed files.
        """
        self._name = name
        self._settings = settings
        self._defer_inference = defer_inference
        self._locale_format = LocaleFormat(name, settings.date_order, is_live=not defer_inference)
        self._buffer = bytearray()
        self._pending_lines: list[bytes] = []
        self._retry_at_bytes = 0
        self._line_number = 1
        self._decoder: codecs.IncrementalDecoder | None = None
        self._line_reader: _LineReader | None = None
        self._document_reader: _DocumentReader | None = None
        self._has_started = False

    def parse_chunk(self, data: bytes, is_last: bool) -> pl.DataFrame:
        """Consume the input's next bytes, and return the records that are now complete, in `RECORD_SCHEMA`.

        Args:
            data: The bytes, which may end inside a line.
            is_last: Whether the input ends here, so that all buffered data must be parsed.

        Raises:
            InputError: The format is unknown or ambiguous, or a size limit is exceeded.
        """
        if not self._has_started:
            self._buffer += data
            if len(self._buffer) < _MAGIC_LENGTH and not is_last:
                return RECORD_SCHEMA.to_frame()
            data = self._detect_signature(self._pop_buffer(len(self._buffer)))
            self._has_started = True
        if self._decoder:
            data = self._decoder.decode(data, is_last).encode()
        if self._document_reader:
            self._buffer += data
        elif (records := self._parse_lines(data, is_last)) is not None:
            return records
        assert self._document_reader
        if self._document_reader is read_json_document and len(self._buffer) > MAX_LINE_BYTES:
            raise InputError(f"{self._name} is a JSON document of over {MAX_LINE_BYTES >> 20} MB. Use JSON Lines.")
        if not is_last:
            return RECORD_SCHEMA.to_frame()
        return self._document_reader(self._pop_buffer(len(self._buffer)), self._settings, self._name)

    def finalize_records(self, records: pl.DataFrame) -> pl.DataFrame:
        """Filter the totals that sum rows of other chunks. `records` is all results of `parse_chunk`, concatenated."""
        return filter_matching_totals(records, self._locale_format.total_labels)

    @property
    def is_appendable(self) -> bool:
        """Whether the format is line-based, as far as is known, so that appended data can be parsed."""
        return self._document_reader is None

    def _detect_signature(self, data: bytes) -> bytes:
        """Detect Parquet, a workbook or UTF-16 from the input's first bytes, and return them without a UTF-8 BOM.

        It sets `_document_reader` or `_decoder` accordingly.
        """
        self._document_reader = _READERS_BY_MAGIC.get(data[:_MAGIC_LENGTH])
        if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # as Matomo exports, and Excel's "Unicode"
            self._decoder = codecs.getincrementaldecoder(json.detect_encoding(data))("replace")
        return data.removeprefix(codecs.BOM_UTF8)

    def _parse_lines(self, data: bytes, last: bool) -> pl.DataFrame | None:
        """Return the records of the lines that `data` completes, or None if the input proves to be a JSON document.

        Lines whose format is ambiguous stay pending, and give no records yet. It sets `_line_reader` or
        `_document_reader` once the format is detected, and advances `_line_number`. `last` is whether the input ends
        here.

        Raises:
            InputError: The format is unknown, a line is too long, or an ambiguity cannot be deferred.
        """
        self._pending_lines.append(self._extract_complete_lines(data, last))
        if not last and sum(map(len, self._pending_lines)) < self._retry_at_bytes:
            return RECORD_SCHEMA.to_frame()
        lines = b"".join(self._pending_lines)
        records = RECORD_SCHEMA.to_frame()
        try:
            if lines and not lines.isspace():
                self._line_reader = self._line_reader or self._detect_line_format(lines, last)
                if not self._line_reader:
                    self._document_reader = read_json_document
                    self._buffer = bytearray(lines) + self._buffer
                    return None
                records = self._read_lines(self._line_reader, lines if lines.endswith(b"\n") else lines + b"\n")
        except AmbiguousFormatError as error:
            has_no_rows = isinstance(error, NoRowsError)
            if last or not (self._defer_inference or has_no_rows):
                raise
            self._pending_lines = [lines]
            self._retry_at_bytes = 0 if has_no_rows else 2 * len(lines)
            return RECORD_SCHEMA.to_frame()
        self._pending_lines = []
        self._retry_at_bytes = 0
        self._line_number += count_character(lines, "\n")
        return records

    def _extract_complete_lines(self, data: bytes, last: bool) -> bytes:
        """Return the lines that `data` completes, with LF line endings, and buffer the rest unless `last` is set.

        Raises:
            InputError: A line exceeds `MAX_LINE_BYTES`. A followed file's later line is truncated instead.
        """
        if not self._buffer and data.endswith(b"\n"):
            lines = data
        else:
            self._buffer += data
            end = self._buffer.rfind(b"\n")
            if end < 0:
                end = self._buffer.rfind(b"\r", 0, -1)  # A final CR may be the first half of CRLF.
            lines = self._pop_buffer(len(self._buffer) if last else end + 1)
        if len(self._buffer) > MAX_LINE_BYTES:
            if not (self._locale_format.is_live and (self._line_reader or lines)):
                raise InputError(f"{self._name} has a line of over {MAX_LINE_BYTES >> 20} MB. Write one record a line.")
            del self._buffer[2 * MAX_RECORD_BYTES :]  # What remains is still rejected as too long.
        if b"\r" in lines:
            lines = lines.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        return lines

    def _read_lines(self, reader: _LineReader, lines: bytes) -> pl.DataFrame:
        """Return the records of whole `lines`. A followed file's locale format is frozen at its first valid record.

        After that, an ambiguous value rejects only its own record.

        Raises:
            AmbiguousFormatError: A date or number is ambiguous, and the file is finite or mostly unreadable.
        """
        locale_format = self._locale_format
        if not locale_format.is_live or locale_format.is_frozen:
            return reader(lines, self._line_number)
        try:
            records = reader(lines, self._line_number)
        except AmbiguousFormatError:
            locale_format.is_lenient = True
            records = reader(lines, self._line_number)
            valid_count = count_records_by_reason(select_records(records, IS_TIMED))["read"]
            if 2 * valid_count < count_records_by_reason(records)["read"]:
                raise
        if len(select_records(records, IS_TIMED)):
            locale_format.freeze_conventions()
        return records

    def _pop_buffer(self, length: int) -> bytes:
        """Remove the first `length` bytes from the buffer, and return them."""
        data = bytes(memoryview(self._buffer)[:length])
        del self._buffer[:length]
        return data

    def _detect_line_format(self, lines: bytes, last: bool) -> _LineReader | None:
        """Return the reader for the format of the input's first `lines`, or None if it is a JSON document.

        `last` is whether the input ends with `lines`.

        Raises:
            NoRowsError: No table has been found, but more lines may bring one.
            InputError: The format is unknown or ambiguous.
        """
        head = lines[: lines.find(b"\n", _HEAD_BYTES) + 1 or None]
        sample = [line for line in head.split(b"\n", _HEAD_LINE_COUNT)[:_HEAD_LINE_COUNT] if line.strip()] or [b""]
        objects = []
        for line in sample:
            with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                objects.append(msgspec.json.decode(line, type=dict))
        if len(objects) == len(sample) and all(map(is_document, objects)):
            return None
        first_line = sample[0].strip()
        opens_document = first_line.startswith(b"[") or first_line == b"{"
        opens_document |= first_line.startswith(b"{") and first_line.endswith((b"[", b","))
        log_line_count = sum(is_access_log_line(line) or is_snowplow_line(line) for line in sample)
        if len(objects) >= max(log_line_count, 1) and not opens_document:
            return self._create_json_reader(objects)
        if any(map(is_w3c_header, sample)):
            return W3cLogReader(self._settings).read_lines
        if 4 * sum(map(is_access_log_line, sample)) >= len(sample):  # A cell of a table may quote such a line.
            return partial(read_access_log, self._settings)
        if any(map(is_snowplow_line, sample)):
            return partial(read_snowplow_log, self._settings)
        if first_line.startswith(b"{") or sample[0].replace(b" ", b"")[:2] in (b"[", b"[{", b"[[", b"[]"):
            return None
        text = "\n" * (self._line_number - 1) + head.decode(errors="replace")
        try:
            reader = CsvReader(text, self._settings, self._locale_format)
        except InputError as error:
            if last or len(head) >= _HEAD_BYTES or (len(sample) == _HEAD_LINE_COUNT and not self._defer_inference):
                raise
            raise NoRowsError(str(error)) from None  # So far there may be only a title.
        log_views_source(reader.layout, self._settings, self._name)
        return reader.read_lines

    def _create_json_reader(self, objects: list[JsonObject]) -> _LineReader | None:
        """Return a reader for JSON Lines that begin with `objects`, or None if they must be read whole, as a table.

        They are read whole if they have a key for each page or time, or split a time over several keys. The reader is
        told of any views or page key that only several records together reveal, such as `visits` or `metrics.views`.

        Raises:
            NoViewsColumnError: The objects have dates and numbers, but no key denotes views.
        """
        settings = self._settings
        if layout := infer_counts_layout(objects, settings, self._name):
            if layout.wide_indexes or layout.role_indexes.keys() & {"time_of_day", "year"}:
                return None
            views_key = layout.get_column_name("views")
            is_standard_key = views_key == "count" or get_rank("views", views_key) == PAGE_VIEWS_RANK
            if not settings.views_field and ("." in views_key or not is_standard_key):
                log_views_source(layout, settings, self._name)
                settings = replace(settings, views_field=views_key)
            page_key = layout.get_column_name("page") if "page" in layout.role_indexes else None
            if page_key and len(objects) > 1 and get_rank("page", page_key.rpartition(".")[2]) is None:
                settings = replace(settings, page_field=page_key)
        return partial(_read_json_lines, JsonRecordReader(settings, self._locale_format))


def _read_json_lines(reader: JsonRecordReader, data: bytes, first_line_number: int) -> pl.DataFrame:
    """Return a record for each non-blank line of `data`, which ends in a line feed."""
    lines = data.split(b"\n")
    has_content = np.fromiter(map(len, map(bytes.strip, lines)), np.int64, len(lines)) > 0
    lines = lines[:-1] if has_content[:-1].all() else [line for line in lines if line.strip()]
    return reader.read_records(lines, first_line_number + np.flatnonzero(has_content))
