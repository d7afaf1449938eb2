"""Follows one live source by name: a file that grows and is rotated, or an open pipe.

A part is a rotated file of a log, such as `access.log.1`. "The name" is the path that a tailer follows.
"""

import logging
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import polars as pl

from pagecast.stream.core.records import RECORD_SCHEMA
from pagecast.stream.core.settings import Settings
from pagecast.stream.sources.base import Source
from pagecast.stream.sources.compression import read_first_line
from pagecast.stream.sources.deduplication import IngestedFiles
from pagecast.stream.sources.discovery import list_rotated_parts, stat_path, stat_rotated_parts
from pagecast.stream.sources.fingerprints import Fingerprint
from pagecast.stream.sources.readers import FileSource, MissingFileError, UnreadableFileError
from pagecast.stream.sources.renamed_files import RenamedFiles, finish_file
from pagecast.stream.sources.rotated_parts import (
    MAX_SEARCH_DEPTH,
    NamedRecords,
    compute_median_time,
    find_missed_parts,
    read_part,
)

MAX_RENAMED_FILES = 2  # that one tailer keeps reading
_MTIME_RESOLUTION_S = 2

log = logging.getLogger(__name__)


class _EmptyLogState(NamedTuple):
    """What was observed while a log was empty.

    Attributes:
        modified_ns: The log's modification time.
        part_first_lines: The first line of each rotated part that has been seen.
    """

    modified_ns: int
    part_first_lines: set[bytes]


class FileTailer:
    """Reads each record of a path once, across the files that rotation or replacement puts there.

    Attributes:
        name: The path, or the name of a source that is not a file.
        is_explicit: Whether the user named it, as opposed to a directory or pattern that has it.
    """

    def __init__(
        self,
        source: Source,
        initial_records: pl.DataFrame | None,
        settings: Settings,
        ingested_files: IngestedFiles,
        missed_parts: Sequence[NamedRecords] = (),
    ) -> None:
        """Start to follow `source`.

        Args:
            source: The file that has the name now, or a pipe.
            initial_records: The records that were read from `source` already, or None if it is unread.
            settings: How to parse the files.
            ingested_files: Gains a fingerprint for each file.
            missed_parts: Rotated parts to ingest before `source`, from `find_missed_parts`.
        """
        self.name = source.name
        self.is_explicit = not isinstance(source, FileSource) or source.is_explicit
        self._source: Source | None = source  # None while no readable file has the name
        self._initial_records = initial_records
        self._missed_parts = missed_parts
        self._settings = settings
        self._ingested_files = ingested_files
        self._fingerprint = Fingerprint()
        self._has_started = False
        self._renamed_files = RenamedFiles(ingested_files)
        self._empty_log_state: _EmptyLogState | None = None
        self._version: tuple[int, ...] | None = None  # of the file at the name, when it was last read to its end
        self._last_read_s = time.time()

    @property
    def inodes(self) -> set[int]:
        """The inode numbers of the files still followed. An ended file is left out, as its number may be reused."""
        return {file.opened_status.st_ino for file in self._list_files() if file.opened_status and not file.has_ended}

    @property
    def has_ended(self) -> bool:
        """Whether the current source has been read to its end and cannot grow."""
        return self._source is not None and self._source.has_ended

    @property
    def is_open(self) -> bool:
        """Whether it holds a file descriptor."""
        return any(file.is_open for file in self._list_files())

    @property
    def is_deleted(self) -> bool:
        """Whether the last read found no file with the name, and no renamed file is still followed."""
        return self._source is None and self._version == () and not self._renamed_files.list_files()

    def read_new_records(self) -> Iterator[pl.DataFrame]:
        """Yield the records since the last call, without waiting. An unchanged suspended file costs one `stat`.

        The first call yields the missed parts and the initial records. All records are added to the fingerprints.

        Raises:
            InputError: An explicit file is unreadable, or the content cannot be parsed.
        """
        started_s = time.time()
        if not self._has_started:
            yield from self._read_initial_records()
        elif self._source is None or isinstance(self._source, FileSource):
            yield from self._renamed_files.read_new_records()
            yield from self._read_changes(self._source)
        else:
            yield self._extend_fingerprint(self._source.read_batch(timeout_s=0))
        self._last_read_s = started_s

    def suspend_reading(self) -> None:
        """Close the file descriptors. `read_new_records` opens a file again when it has changed."""
        for file in self._list_files():
            file.suspend_reading()
        self._fingerprint.compact_tail()

    def finish_reading(self) -> Iterator[pl.DataFrame]:
        """Yield the remaining records, close the files, and release their fingerprints."""
        yield from self._renamed_files.finish_files()
        if isinstance(self._source, FileSource):
            yield finish_file(self._source, self._fingerprint, self._ingested_files)

    def _list_files(self) -> list[FileSource]:
        """Return the file that has the name, if any, and the renamed files that are still followed."""
        current_files = [self._source] if isinstance(self._source, FileSource) else []
        return current_files + self._renamed_files.list_files()

    def _extend_fingerprint(self, records: pl.DataFrame) -> pl.DataFrame:
        """Add `records` to the fingerprint of the current source, and return them unchanged."""
        self._fingerprint.add_records(records)
        return records

    def _read_initial_records(self) -> Iterator[pl.DataFrame]:
        """Do the first read: yield the not yet ingested records of the missed parts, then of the source."""
        source = self._source
        records = self._initial_records
        self._initial_records = None
        self._has_started = True
        yield from self._ingest_parts(self._missed_parts)
        self._missed_parts = ()
        if isinstance(source, FileSource) and records is None:
            yield from self._open_next_file(source, search_parts=False)
        elif source:
            yield self._register_source(source, source.read_all() if records is None else records)
        yield from self._read_parts_of_empty_log()

    def _read_changes(self, file: FileSource | None) -> Iterator[pl.DataFrame]:
        """Yield the new records at the name, whether its file grew, was rotated, was replaced or has reappeared.

        A file that has grown yields at most one chunk, and the next call continues.

        It updates `_version`, and may replace the current source. An explicit file that has ended is not read again.

        Args:
            file: The file that had the name at the last read, or None if there was no readable one.
        """
        if file and file.has_ended and self.is_explicit:
            return
        status = stat_path(self.name)
        version = _get_version(status)
        if version == self._version and not (file and file.is_open):
            return
        self._version = version
        if file is None:
            yield from self._open_next_file(None, search_parts=True)
        elif file.has_ended:
            if _was_replaced(file, status):
                self._ingested_files.release_fingerprint(self._fingerprint)
                yield from self._open_next_file(None, search_parts=False)
        elif not file.resume_reading() or file.was_truncated() or self._was_moved(file, status):
            self._empty_log_state = None
            yield from self._follow_rotation(file)
        else:
            yield from self._read_parts_of_empty_log()
            if file.has_more:
                yield self._extend_fingerprint(file.read_batch())
                self._version = None  # There may be more than one chunk.
        yield from self._read_parts_of_empty_log()

    def _read_parts_of_empty_log(self) -> Iterator[pl.DataFrame]:
        """If nothing has been read from the log, yield the records of the parts that appeared since the last call.

        Such a log cannot show that it was filled, copied and truncated between two reads. Only a new part does.
        The parts seen so far are stored in `_empty_log_state`, so the first call yields nothing.
        """
        file = self._source
        previous = self._empty_log_state
        if not isinstance(file, FileSource) or not file.is_following or file.offset:
            self._empty_log_state = None
            return
        if not file.resume_reading():
            return
        modified_ns = file.stat_descriptor().st_mtime_ns
        if previous and modified_ns == previous.modified_ns:
            return
        paths = reversed(list_rotated_parts(self.name)[:MAX_SEARCH_DEPTH])
        paths_by_line = {read_first_line(path): path for path in paths}
        paths_by_line = {line: path for line, path in paths_by_line.items() if line and not file.has_prefix(line)}
        seen_lines = previous.part_first_lines if previous else set()
        self._empty_log_state = _EmptyLogState(modified_ns, seen_lines | set(paths_by_line))
        if previous:
            new_paths = [path for line, path in paths_by_line.items() if line not in seen_lines]
            yield from self._ingest_parts((str(path), read_part(path, self._settings)) for path in new_paths)

    def _register_source(self, source: Source, records: pl.DataFrame) -> pl.DataFrame:
        """Make `source` the current one, and return those of its first `records` that were not ingested before.

        `source` gets a new fingerprint, which is registered in `ingested_files`.
        """
        self._source = source
        new_records, self._fingerprint = self._ingested_files.register_file(records, self.name)
        if source.has_ended:
            self._fingerprint.compact_tail()
        return new_records

    def _ingest_parts(self, parts: Iterable[NamedRecords]) -> Iterator[pl.DataFrame]:
        """Yield the records of each rotated part that were not ingested before, then release their fingerprints."""
        fingerprints = []
        for path, records in parts:
            new_records, fingerprint = self._ingested_files.register_file(records, path)
            fingerprints.append(fingerprint)
            yield new_records
        for fingerprint in fingerprints:
            self._ingested_files.release_fingerprint(fingerprint)

    def _was_moved(self, file: FileSource, status: os.stat_result | None) -> bool:
        """Return whether to leave `file` because the name, whose file status is `status`, no longer refers to it.

        An empty successor does not count, and neither does the absence of an explicit name.
        """
        if status is None:
            return not self.is_explicit
        return not file.has_inode(status) and status.st_size > 0

    def _follow_rotation(self, old_file: FileSource) -> Iterator[pl.DataFrame]:
        """Yield the rest of `old_file` wherever it is now, any parts after it, and the file that has the name.

        `old_file` is finished or joins the renamed files, and the file that has the name becomes the current source.
        """
        parts = stat_rotated_parts(self.name)
        was_truncated = old_file.is_open and old_file.was_truncated()
        # A part that was copied or compressed is recognized only by its content.
        own_path = _resume_renamed_file(old_file, parts) or next(filter(old_file.has_copy_at, parts), None)
        modified_ns = old_file.modified_ns
        if old_file.is_open and not was_truncated and (own_path or old_file.stat_descriptor().st_nlink):
            yield self._extend_fingerprint(old_file.read_all())
            self._renamed_files.add_file(old_file, self._fingerprint)
        else:
            if own_path:
                old_file.continue_in_copy(own_path)
            elif was_truncated:
                old_file.suspend_reading()
            yield finish_file(old_file, self._fingerprint, self._ingested_files)
        if own_path:
            yield from self._ingest_parts(self._read_later_parts(parts, own_path, modified_ns))
        yield from self._renamed_files.finish_files(keep_count=MAX_RENAMED_FILES)
        yield from self._open_next_file(None, search_parts=bool(parts) and not own_path and not was_truncated)

    def _read_later_parts(
        self, parts: dict[Path, os.stat_result], own_path: Path, modified_ns: int
    ) -> Iterator[NamedRecords]:
        """Yield the parts that came after `own_path`, if the log was rotated more than once since it was last read.

        Args:
            parts: All parts of the log, newest first.
            own_path: The part that has the records of the current fingerprint.
            modified_ns: Modification time of the log when it was last read.
        """
        first_s = self._fingerprint.first_s
        paths = list(parts)
        if first_s is None:
            paths = paths[: paths.index(own_path)]
        modified_ns = min(modified_ns, parts[own_path].st_mtime_ns)
        for path in reversed(paths):
            if path == own_path or parts[path].st_mtime_ns < modified_ns:
                continue
            if not any(file.has_copy_at(path) for file in self._renamed_files.list_files()):
                records = read_part(path, self._settings)
                # Compression may have given an older part a new modification time.
                if first_s is None or compute_median_time(records) >= first_s:
                    yield str(path), records

    def _open_next_file(self, file: FileSource | None, search_parts: bool) -> Iterator[pl.DataFrame]:
        """Make the file that has the name, if there is one, the current source, and yield its new records.

        Args:
            file: An unread source for the name, or None to create one.
            search_parts: Whether to yield the records of missed rotated parts first.

        Raises:
            UnreadableFileError: An explicit file is unreadable. Any other is skipped until it changes.
            InputError: The content cannot be parsed.
        """
        self._source = None
        self._fingerprint = Fingerprint()
        self._version = _get_version(stat_path(self.name))
        records = RECORD_SCHEMA.to_frame()
        source = None
        try:
            if self._version:
                if file is None or file.has_failed:
                    file = FileSource(self.name, self._settings, follow=True, is_explicit=self.is_explicit)
                records = file.read_all()
                source = file
        except MissingFileError:
            self._version = None
        except UnreadableFileError as error:
            if self.is_explicit:
                raise
            log.warning("Skipped until it changes: %s", error)
        if search_parts:
            yield from self._read_missed_parts(records)
        if source:
            yield self._register_source(source, records)

    def _read_missed_parts(self, current_records: pl.DataFrame) -> Iterator[pl.DataFrame]:
        """Yield the new records of the rotated parts, if one that is not followed has changed since the last read.

        In that case, the renamed files are finished first, and their remaining records are yielded too.

        Args:
            current_records: All records of the file that has the name now.
        """
        inodes = self.inodes
        since_s = self._last_read_s - _MTIME_RESOLUTION_S
        statuses = stat_rotated_parts(self.name).values()
        if any(status.st_ino not in inodes and status.st_ctime > since_s for status in statuses):
            yield from self._renamed_files.finish_files()  # Only a released fingerprint can match a part.
            parts = find_missed_parts(self.name, current_records, self._settings, self._ingested_files, since_s)
            yield from self._ingest_parts(parts)


def _get_version(status: os.stat_result | None) -> tuple[int, ...]:
    """Return a value that changes whenever the file with `status` does. It is empty for a missing file."""
    return (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns) if status else ()


def _resume_renamed_file(file: FileSource, parts: dict[Path, os.stat_result]) -> Path | None:
    """Find the rotated part that has the inode of `file`, resume `file` there, and return that path.

    Returns:
        None if no part has the inode, or if its number may have been reused for another file.
    """
    if not file.is_open and not file.offset:  # No content has been read that would reveal a reused number.
        return None
    path = next((path for path, status in parts.items() if file.has_inode(status)), None)
    if path and file.resume_reading(path) and file.was_truncated():
        file.suspend_reading()
        return None
    return path


def _was_replaced(file: FileSource, status: os.stat_result | None) -> bool:
    """Return whether an ended or skipped `file` must be read again, given the current file `status` of its name."""
    opened_status = file.opened_status
    if status is None or opened_status is None or not file.has_inode(status):
        return True
    if file.is_skipped and file.is_appendable:  # such as an error log, which would be skipped again
        return not file.has_copy_at(file.path)
    return (status.st_size, status.st_mtime_ns) != (opened_status.st_size, opened_status.st_mtime_ns)
