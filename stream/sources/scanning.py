"""Scans followed directories and glob patterns for new files."""

import time
from collections.abc import Iterable, Iterator, Sequence

from pagecast.stream.core.settings import Settings
from pagecast.stream.sources.discovery import STANDARD_INPUT, derive_log_names, expand_sources, stat_path
from pagecast.stream.sources.readers import FileSource
from pagecast.stream.sources.tailing import FileTailer

SCAN_INTERVAL_S = 1.0


class FileDiscovery:
    """Finds files that appear in a followed directory, or come to match a glob pattern.

    Attributes:
        rotated_logs: The followed logs that had rotated parts in the last `find_new_files`. Their tailers read those.
    """

    def __init__(self, patterns: Sequence[str], source_names: Sequence[str], settings: Settings) -> None:
        """Select the directories and glob patterns to scan.

        Args:
            patterns: The source arguments, as the user gave them.
            source_names: The names of the sources that `patterns` expanded to. A pattern among these names is
                not scanned.
            settings: How to parse new files.
        """
        explicit_names = {*source_names, STANDARD_INPUT}
        self.rotated_logs: set[str] = set()
        self._patterns = [pattern for pattern in patterns if pattern not in explicit_names]
        self._settings = settings

    @property
    def has_patterns(self) -> bool:
        """Whether there is any directory or glob pattern to scan, so that new files may appear."""
        return bool(self._patterns)

    def list_paths(self) -> set[str]:
        """Return the paths of the files that are in the directories, or match the patterns, now."""
        return set(expand_sources(self._patterns, allow_empty=True))

    def find_new_files(self, tailers: Iterable[FileTailer], paths: set[str]) -> Iterator[FileSource]:
        """Yield an unopened source for each of `paths` that none of `tailers` reads, by name, inode or as a part.

        An empty file, and a gzip file that may still be being written, are left for a later scan. Consuming the
        iterator rebuilds `rotated_logs`.
        """
        followed_names = set()
        followed_inodes = set[int]()
        for tailer in tailers:
            followed_names.add(tailer.name)
            followed_inodes |= tailer.inodes
        self.rotated_logs = set()
        for path in sorted(paths - followed_names):
            if log_names := followed_names.intersection(derive_log_names(path)):
                self.rotated_logs |= log_names
                continue
            status = stat_path(path)
            if status is None or not status.st_size or status.st_ino in followed_inodes:
                continue
            is_incomplete = path.endswith(".gz") and (
                path.removesuffix(".gz") in paths or abs(time.time() - status.st_mtime) <= 2 * SCAN_INTERVAL_S
            )
            if not is_incomplete:
                yield FileSource(path, self._settings, follow=True, is_explicit=False)
