"""The sources: a file, standard input and a Wikipedia article."""

import logging
import os
import queue
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import polars as pl

from pagecast.stream.core.errors import InputError, NotTrafficError
from pagecast.stream.core.records import RECORD_SCHEMA
from pagecast.stream.core.settings import Settings
from pagecast.stream.formats.parser import Parser
from pagecast.stream.sources.base import Source
from pagecast.stream.sources.compression import GZIP_ERRORS, MAX_LINE_BYTES, decompress_if_gzip
from pagecast.stream.sources.discovery import STANDARD_INPUT, WIKIPEDIA_PREFIX, expand_sources, is_rotated_part

CHUNK_BYTES = 8 << 20
_SAMPLE_BYTES = 256  # of the first and of the last bytes read, which identify a file's content
_PIPE_CHUNK_BYTES = 1 << 16
_MAX_QUEUED_CHUNKS = 256

log = logging.getLogger(__name__)


class UnreadableFileError(InputError):
    """A file cannot be opened or decompressed. It may be readable later, if it is still being written."""


class MissingFileError(UnreadableFileError):
    """A file does not exist."""


class FileSource(Source):
    """A plain or gzip file. It is opened at the first read, and can be suspended to free its file descriptor.

    Attributes:
        is_following: Whether it stays open at its end, for appended lines. It is cleared if the format allows none.
        is_explicit: Whether the user named it, as opposed to a directory or pattern that has it.
        is_skipped: Whether it was skipped with a warning, as deleted or not traffic. An explicit file raises instead.
        has_failed: Whether it could not be opened or decompressed.
        path: Where it is. This differs from `name` after `resume_reading` on a rotated part.
        modified_ns: Its modification time at the last read.
        opened_status: Its file status when it was first opened, or None before that.
    """

    _parser: Parser
    _raw_file: BinaryIO  # `_file` without decompression

    def __init__(self, path: str, settings: Settings, follow: bool = False, is_explicit: bool = True) -> None:
        """Check that `path` is accessible, or raise `UnreadableFileError`. Only an explicit file must exist."""
        super().__init__(path)
        self.is_following = follow
        self.is_explicit = is_explicit
        self.is_skipped = False
        self.has_failed = False
        self.path = Path(path)
        self.modified_ns = 0
        self.opened_status: os.stat_result | None = None
        self._parser = Parser(path, settings, defer_inference=not follow)
        self._file: BinaryIO | None = None
        self._is_compressed = False
        self._first_bytes = b""
        self._last_bytes = b""
        try:
            self.size_bytes = self.path.stat().st_size
        except OSError as error:
            if is_explicit or not isinstance(error, FileNotFoundError):
                raise _convert_os_error(path, error) from None

    @property
    def is_open(self) -> bool:
        """Whether it holds a file descriptor."""
        return self._file is not None

    @property
    def is_appendable(self) -> bool:
        """Whether it is in a format to which lines can be appended."""
        return self._parser.is_appendable and not self._is_compressed

    @property
    def has_more(self) -> bool:
        """Whether it has not ended and, if it is followed, has unread bytes now.

        For a followed file, it may open the file as `stat_descriptor` does.
        """
        return not self.has_ended and (not self.is_following or self.stat_descriptor().st_size > self.offset)

    def stat_descriptor(self) -> os.stat_result:
        """Return the current status of the open file, even if it has been renamed or deleted.

        An unopened file is opened first, which may raise `UnreadableFileError`. The file must not be suspended.
        """
        return os.fstat(self._ensure_open().fileno())

    def read_batch(self, timeout_s: float | None = None) -> pl.DataFrame:
        """Parse about `CHUNK_BYTES` more, and close the file at its end unless it is followed. It never waits.

        A file that is not explicit, and is missing or not traffic, sets `is_skipped` and ends with a warning instead.

        Raises:
            UnreadableFileError: The file cannot be opened or decompressed.
            InputError: The content cannot be parsed.
        """
        if self.has_ended:
            return RECORD_SCHEMA.to_frame()
        try:
            data = self._read_chunk()
            is_last = len(data) < CHUNK_BYTES and not self.is_following
            records = self._parser.parse_chunk(data, is_last)
        except GZIP_ERRORS as error:
            self.has_failed = True
            self.close()
            raise UnreadableFileError(f"{self.name} is a damaged gzip file: {error}.") from None
        except (NotTrafficError, MissingFileError) as error:
            if self.is_explicit:
                raise
            log.warning("Skipped: %s", error)
            self.is_skipped = True
            records = RECORD_SCHEMA.to_frame()
            is_last = True
        self.is_following &= self._parser.is_appendable
        if is_last:
            self.close()
        return records

    def finish_reading(self) -> pl.DataFrame:
        """Close the file, and return its remaining records, including an unterminated last line.

        An `InputError` is only logged. A suspended file is not reopened, so only its buffered bytes are parsed.
        """
        if self.has_ended:
            return RECORD_SCHEMA.to_frame()
        self.is_following = False
        try:
            return self.read_all() if self.is_open else self._parser.parse_chunk(b"", True)
        except InputError as error:
            log.warning("Skipped: %s", error)
            return RECORD_SCHEMA.to_frame()
        finally:
            self.close()

    def suspend_reading(self) -> None:
        """Close the file descriptor, and keep the offset and the parser for `resume_reading`."""
        if self._file:
            self._raw_file.close()
            self._file = None

    def resume_reading(self, path: Path | None = None) -> bool:
        """Reopen the file at its offset, if it is suspended.

        Args:
            path: Where the file is now, if it was renamed. On success, it becomes the attribute `path`.

        Returns:
            Whether the file is open: False if the path cannot be opened or names another inode.
        """
        path = path or self.path
        if not self._file:
            try:
                raw_file = path.open("rb")
            except OSError:
                return False
            if not self.has_inode(os.fstat(raw_file.fileno())):
                raw_file.close()
                return False
            raw_file.seek(self.offset)
            self._raw_file = raw_file
            self._file = raw_file
        self.path = path
        return True

    def continue_in_copy(self, copy_path: Path) -> None:
        """Stop following, and read the rest from the same offset in a plain or gzip copy, if that still exists."""
        self.suspend_reading()
        self.is_following = False
        with suppress(FileNotFoundError):
            self._raw_file = copy_path.open("rb")
            self._file = decompress_if_gzip(self._raw_file)
            self._file.seek(self.offset)

    def has_inode(self, status: os.stat_result) -> bool:
        """Return whether `status` has the device and inode number that this file had when it was opened."""
        return self.opened_status is not None and os.path.samestat(status, self.opened_status)

    def has_copy_at(self, path: Path) -> bool:
        """Return whether the plain or gzip file at `path` has the first and last bytes read, at the same offsets.

        It is False if nothing has been read.
        """
        with suppress(OSError, *GZIP_ERRORS), path.open("rb") as raw_file:
            file = decompress_if_gzip(raw_file)
            if self.offset and file.read(len(self._first_bytes)) == self._first_bytes:
                file.seek(self.offset - len(self._last_bytes))
                return file.read(len(self._last_bytes)) == self._last_bytes
        return False

    def has_prefix(self, prefix: bytes) -> bool:
        """Return whether the open file's current content starts with `prefix`.

        It needs `os.pread`, which Windows lacks.
        """
        return os.pread(self._ensure_open().fileno(), len(prefix), 0) == prefix

    def was_truncated(self) -> bool:
        """Return whether the first or last bytes read are gone from the open file, even if it has since regrown.

        It needs `os.pread`, which Windows lacks.
        """
        length = len(self._last_bytes)
        current_bytes = os.pread(self._ensure_open().fileno(), length, self.offset - length)
        return current_bytes != self._last_bytes or not self.has_prefix(self._first_bytes)

    def close(self) -> None:
        """Close the file descriptor, and mark the source as ended."""
        self.has_ended = True
        self.suspend_reading()

    def _read_chunk(self) -> bytes:
        """Return up to `CHUNK_BYTES` plus the rest of the last line, and update the offset and the content samples.

        It also sets `modified_ns`. Corrupt gzip raises one of `GZIP_ERRORS`.
        """
        self.modified_ns = self.stat_descriptor().st_mtime_ns
        file = self._ensure_open()
        data = file.read(CHUNK_BYTES)
        if len(data) == CHUNK_BYTES:
            data += file.readline(MAX_LINE_BYTES)
        self.offset = self._raw_file.tell() if self._raw_file.seekable() else 0
        self._last_bytes = (self._last_bytes + data[-_SAMPLE_BYTES:])[-_SAMPLE_BYTES:]
        self._first_bytes += data[: _SAMPLE_BYTES - len(self._first_bytes)]
        return data

    def _ensure_open(self) -> BinaryIO:
        """Return the decompressed stream. The first call opens the file, or raises `UnreadableFileError`.

        Opening sets `opened_status`, and clears `is_following` for gzip or an unseekable file. A failure sets
        `has_failed`. The file must not be suspended.
        """
        if not self._file:
            assert self.opened_status is None, f"{self.name} is suspended, and must be resumed before it is read."
            try:
                self._raw_file = self.path.open("rb")
            except OSError as error:
                self.has_failed = True
                raise _convert_os_error(self.name, error) from None
            self.opened_status = os.fstat(self._raw_file.fileno())
            self._file = decompress_if_gzip(self._raw_file)
            self._is_compressed = self._file is not self._raw_file
            self.is_following &= not self._is_compressed and self._raw_file.seekable()
        return self._file


class StdinSource(Source):
    """Standard input, plain or gzip. A thread reads it into a bounded queue, so that a read can time out."""

    is_pipe = True
    _parser: Parser

    def __init__(self, settings: Settings, follow: bool) -> None:
        """Start the reader thread. With `follow`, the format is inferred from the first lines without waiting."""
        super().__init__("standard input")
        self._parser = Parser(self.name, settings, defer_inference=not follow)
        self._chunks: queue.Queue[bytes] = queue.Queue(_MAX_QUEUED_CHUNKS)
        self._read_error: Exception | None = None
        threading.Thread(target=self._enqueue_chunks, daemon=True).start()

    def read_batch(self, timeout_s: float | None = None) -> pl.DataFrame:
        """Parse the queued input, after waiting for some for up to `timeout_s`, or without limit for None.

        Raises:
            InputError: The input is corrupt gzip, or cannot be parsed.
        """
        if self.has_ended:
            return RECORD_SCHEMA.to_frame()
        chunks: list[bytes] = []
        with suppress(queue.Empty):
            chunks.append(self._chunks.get(timeout=timeout_s))
            # A fast writer fills a large batch, and a slow one's records are not delayed.
            while chunks[-1] and len(chunks) < _MAX_QUEUED_CHUNKS:
                chunks.append(self._chunks.get(timeout=0.005 if len(chunks[-1]) >= 4096 else 0))
        return self._parse_chunks(chunks)

    def read_batches(self) -> Iterator[pl.DataFrame]:
        """Yield a batch per `CHUNK_BYTES` until the pipe closes, so that its speed cannot affect format inference."""
        while not self.has_ended:
            chunks = [self._chunks.get()]
            size_bytes = len(chunks[0])
            while chunks[-1] and size_bytes < CHUNK_BYTES:
                chunks.append(self._chunks.get())
                size_bytes += len(chunks[-1])
            yield self._parse_chunks(chunks)

    def _parse_chunks(self, chunks: list[bytes]) -> pl.DataFrame:
        """Return the records in `chunks`. An empty last chunk ends the source, with `InputError` if reading failed."""
        self.has_ended = chunks[-1:] == [b""]
        if self.has_ended and self._read_error:
            raise InputError(f"Standard input cannot be read to its end: {self._read_error}.")
        return self._parser.parse_chunk(b"".join(chunks), self.has_ended)

    def _enqueue_chunks(self) -> None:
        """Copy standard input to the queue, decompressed, and end with an empty chunk. It runs on the reader thread.

        An I/O or gzip error is stored in `_read_error`, for `_parse_chunks` to raise.
        """
        try:
            # A separate file object, since Python cannot exit while a thread holds the lock of sys.stdin.
            raw_file = open(sys.stdin.fileno(), "rb", _PIPE_CHUNK_BYTES, closefd=False)  # noqa: SIM115
            file = decompress_if_gzip(raw_file)
            while chunk := file.read1(_PIPE_CHUNK_BYTES):  # type: ignore[attr-defined]
                self._chunks.put(chunk)
        except (OSError, *GZIP_ERRORS) as error:
            self._read_error = error
        finally:
            self._chunks.put(b"")


class WikipediaSource(Source):
    """The daily views of one Wikipedia article, as a single batch."""

    def __init__(self, name: str, settings: Settings) -> None:
        """Store the article `name`, such as `wikipedia:en/Coffee`. Nothing is requested yet."""
        super().__init__(name)
        self._settings = settings

    def read_batch(self, timeout_s: float | None = None) -> pl.DataFrame:
        """Download and return all the article's records on the first call, and none on later calls.

        `timeout_s` is ignored. A failed download raises `InputError`, and also ends the source.
        """
        from pagecast.stream.sources.wikipedia import fetch_article_views  # Importing httpx is slow.

        if self.has_ended:
            return RECORD_SCHEMA.to_frame()
        self.has_ended = True
        return fetch_article_views(self.name, self._settings)


def open_sources(patterns: Sequence[str], settings: Settings, follow: bool = False) -> list[Source]:
    """Return an unread source for each distinct file, pipe or article that `patterns` name.

    For `-`, a thread starts to consume standard input at once.

    Args:
        patterns: Files, directories, glob patterns, `-` or `wikipedia:` articles.
        settings: How to parse the records.
        follow: Whether files stay open for appended lines. The rotated parts of a listed log never do.

    Raises:
        InputError: A pattern is a URL or, without `follow`, matches nothing; or a file is missing or inaccessible.
    """
    is_explicit_by_path = expand_sources(patterns, allow_empty=follow)
    if follow and not is_explicit_by_path:
        log.warning("There are no files in %s yet. Waiting for some.", ", ".join(patterns))
    sources: list[Source] = []
    for path, is_explicit in is_explicit_by_path.items():
        if path == STANDARD_INPUT:
            sources.append(StdinSource(settings, follow))
        elif path.startswith(WIKIPEDIA_PREFIX):
            sources.append(WikipediaSource(path, settings))
        else:
            is_followed = follow and not is_rotated_part(path, is_explicit_by_path)
            sources.append(FileSource(path, settings, is_followed, is_explicit))
    return sources


def _convert_os_error(path: str, error: OSError) -> UnreadableFileError:
    """Return the user-facing error for an OS `error` on `path`: a `MissingFileError` if the file does not exist."""
    error_type = MissingFileError if isinstance(error, FileNotFoundError) else UnreadableFileError
    return error_type(f"Cannot read {path}: {error.strerror}.")
