"""Files that a rotation has renamed. A server may append to its old log for some time after it opens the new one."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

import polars as pl

from pagecast.stream.sources.deduplication import IngestedFiles
from pagecast.stream.sources.fingerprints import Fingerprint
from pagecast.stream.sources.readers import FileSource

IDLE_TIMEOUT_S = 60


@dataclass
class _RenamedFile:
    """One file that is still read after its rotation.

    Attributes:
        file: The file, open or suspended.
        fingerprint: Covers the records that have been read from it.
        active_at_s: When it was renamed or last grew, on the monotonic clock.
    """

    file: FileSource
    fingerprint: Fingerprint
    active_at_s: float


class RenamedFiles:
    """The former files of one log, each of which is read until it has been idle for `IDLE_TIMEOUT_S`."""

    def __init__(self, ingested_files: IngestedFiles) -> None:
        """Start with no files. The fingerprint of each finished file is released to `ingested_files`."""
        self._ingested_files = ingested_files
        self._entries: list[_RenamedFile] = []

    def list_files(self) -> list[FileSource]:
        """Return the renamed files that are still being read, oldest first."""
        return [entry.file for entry in self._entries]

    def add_file(self, file: FileSource, fingerprint: Fingerprint) -> None:
        """Keep reading the just renamed `file`, and extending its `fingerprint`."""
        self._entries.append(_RenamedFile(file, fingerprint, time.monotonic()))

    def read_new_records(self) -> Iterator[pl.DataFrame]:
        """Yield the records appended to each file, and finish the files that are idle, missing or truncated.

        The records extend each file's fingerprint, which is released when the file is finished.
        """
        for entry in list(self._entries):
            file = entry.file
            was_open = file.is_open
            if file.has_ended or not file.resume_reading() or file.was_truncated():
                file.suspend_reading()
            elif file.has_more:
                entry.active_at_s = time.monotonic()
                records = file.read_all()
                entry.fingerprint.add_records(records)
                yield records
            if not file.is_open or time.monotonic() - entry.active_at_s >= IDLE_TIMEOUT_S:
                self._entries.remove(entry)
                yield finish_file(file, entry.fingerprint, self._ingested_files)
            elif not was_open:
                file.suspend_reading()

    def finish_files(self, keep_count: int = 0) -> Iterator[pl.DataFrame]:
        """Close all but the newest `keep_count` files, and yield their remaining records.

        Their fingerprints are released.
        """
        while len(self._entries) > keep_count:
            entry = self._entries.pop(0)
            file = entry.file
            if not file.has_ended and file.resume_reading() and file.was_truncated():
                file.suspend_reading()  # What it holds now does not continue what was read.
            yield finish_file(file, entry.fingerprint, self._ingested_files)


def finish_file(file: FileSource, fingerprint: Fingerprint, ingested_files: IngestedFiles) -> pl.DataFrame:
    """Close `file` and return its remaining records. Its `fingerprint` is completed and released."""
    records = file.finish_reading()
    fingerprint.add_records(records)
    ingested_files.release_fingerprint(fingerprint)
    return records
