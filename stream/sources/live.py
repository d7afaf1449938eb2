"""The embedded engine's live input: polls the followed files and the pipe, with a bounded number of open files."""

import logging
import time
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence

import polars as pl

from pagecast.stream.core.buckets import Buckets
from pagecast.stream.core.clock import get_wall_time_ms
from pagecast.stream.core.records import RECORD_SCHEMA, select_records
from pagecast.stream.core.settings import MINUTE_S, Settings
from pagecast.stream.counting.step import CountStep
from pagecast.stream.counting.time_inference import are_whole_bucket_counts
from pagecast.stream.sources.base import Source
from pagecast.stream.sources.deduplication import IngestedFiles
from pagecast.stream.sources.discovery import is_rotated_part
from pagecast.stream.sources.file_partitions import CountResult, FilePartitions
from pagecast.stream.sources.readers import FileSource, UnreadableFileError
from pagecast.stream.sources.rotated_parts import NamedRecords, compute_median_time
from pagecast.stream.sources.scanning import SCAN_INTERVAL_S, FileDiscovery
from pagecast.stream.sources.tailing import FileTailer

POLL_INTERVAL_S = 0.1
PIPE_TIMEOUT_S = 2.0  # A pipe that closes within this much waiting is finite input.
MAX_DEDICATED_FILES = 16  # Up to this many explicit files get a partition each, and stay open.
MAX_OPEN_TAILERS = 32  # of all other files

log = logging.getLogger(__name__)


class LiveInput:
    """Reads and counts the new records of the live sources.

    Each poll reads the open files. Every `SCAN_INTERVAL_S` it is a scan, which also checks the suspended files, starts
    to follow new ones, and drops deleted ones.

    Attributes:
        found_records: Whether the last poll read any record.
        has_whole_bucket_counts: Whether the last views read were counts that each cover a whole bucket.
    """

    def __init__(
        self,
        patterns: Sequence[str],
        sources: Sequence[tuple[Source, pl.DataFrame]],
        missed_parts: Mapping[str, Sequence[NamedRecords]],
        settings: Settings,
        ingested_files: IngestedFiles,
    ) -> None:
        """Start to follow `sources`.

        Args:
            patterns: The paths as the user gave them. Directories and patterns among them are scanned for new files.
            sources: Each source, with the records that `read_available_records` returned for it.
            missed_parts: The rotated parts to read before each log, by its name.
            settings: How to parse and count the records.
            ingested_files: Gains a fingerprint for each file.
        """
        self.found_records = False
        self.has_whole_bucket_counts = True
        self._settings = settings
        self._ingested_files = ingested_files
        self._buckets = Buckets(settings.step_s, settings.timezone)
        self._discovery = FileDiscovery(patterns, [source.name for source, _ in sources], settings)
        self._tailers: dict[str, FileTailer] = {}
        for source, records in sorted(sources, key=lambda pair: compute_median_time(pair[1])):
            initial_records = None if isinstance(source, FileSource) and source.has_failed else records
            parts = missed_parts.get(source.name, ())
            self._tailers[source.name] = FileTailer(source, initial_records, settings, ingested_files, parts)
        dedicated_names = [source.name for source, _ in sources if self._tailers[source.name].is_explicit]
        if len(dedicated_names) > MAX_DEDICATED_FILES:
            dedicated_names = [source.name for source, _ in sources if not isinstance(source, FileSource)]
        has_shared = self._discovery.has_patterns or len(dedicated_names) < len(sources)
        self._partitions = FilePartitions(dedicated_names, has_shared, self._buckets, settings.lateness_s)
        self._open_tailers: OrderedDict[str, FileTailer] = OrderedDict()  # not dedicated; least recently active first
        self._next_scan_s: float | None = None  # on the monotonic clock

    @property
    def count_steps(self) -> list[CountStep]:
        """The count step of each partition."""
        return self._partitions.count_steps

    @property
    def has_ended(self) -> bool:
        """Whether no source can have more records."""
        return not self._discovery.has_patterns and all(tailer.has_ended for tailer in self._tailers.values())

    def poll_sources(self) -> Iterator[CountResult]:
        """Yield the new records' counts, then watermark updates and heartbeats. It does not wait for input.

        The fingerprints never cover records that have not been yielded, so the caller may checkpoint or stop after
        any batch. It sets `found_records` and `has_whole_bucket_counts`.

        Raises:
            InputError: An explicit source is unreadable, or a source cannot be parsed.
        """
        started_ms = get_wall_time_ms()
        self.found_records = False
        is_scan = self._next_scan_s is None or time.monotonic() >= self._next_scan_s
        if is_scan:
            yield from self._scan_files()
        else:
            for name in [*self._partitions.dedicated_partitions, *self._open_tailers]:
                if tailer := self._tailers.get(name):
                    yield from self._count_records(tailer, tailer.read_new_records())
        for batch in self._partitions.end_poll(started_ms, is_scan):
            yield CountResult(batch, [])

    def close(self) -> None:
        """Close every file descriptor."""
        for tailer in self._tailers.values():
            if tailer.is_open:
                tailer.suspend_reading()

    def _scan_files(self) -> Iterator[CountResult]:
        """Yield the counts of every followed file and of new ones, drop deleted ones, and schedule the next scan."""
        started_s = time.monotonic()
        # List first and open last: a renamed file then releases its fingerprint before it is read under its new name.
        is_first_scan = self._next_scan_s is None
        paths = set() if is_first_scan else self._discovery.list_paths()
        listing_duration_s = time.monotonic() - started_s
        for tailer in self._tailers.values():
            if is_first_scan or self._discovery.has_patterns or not tailer.has_ended:
                yield from self._count_records(tailer, tailer.read_new_records())
        for file in list(self._discovery.find_new_files(self._tailers.values(), paths)):
            tailer = FileTailer(file, None, self._settings, self._ingested_files)
            self._tailers[file.name] = tailer
            yield from self._count_records(tailer, tailer.read_new_records())
        for name, tailer in list(self._tailers.items()):
            is_deleted = tailer.is_deleted and not tailer.is_explicit and name not in self._discovery.rotated_logs
            # A part's name passes to another file at each rotation, which the tailer of its log reads.
            if is_deleted or is_rotated_part(name, self._tailers):
                del self._tailers[name]
                yield from self._count_records(tailer, tailer.finish_reading())
        self._next_scan_s = started_s + max(SCAN_INTERVAL_S, 20 * listing_duration_s)

    def _count_records(self, tailer: FileTailer, batches: Iterable[pl.DataFrame]) -> Iterator[CountResult]:
        """Consume `batches` from `tailer`, enforce the limit of open files, and yield one result if any has records.

        Records set `found_records`, and views among them set `has_whole_bucket_counts`.
        """
        nonempty_batches = [records for records in batches if len(records)]
        if tailer.name not in self._partitions.dedicated_partitions:
            self._limit_open_files(tailer, is_active=bool(nonempty_batches))
        if nonempty_batches:
            self.found_records = True
            records = pl.concat(nonempty_batches)
            views = select_records(records)
            if len(views):
                self.has_whole_bucket_counts = are_whole_bucket_counts(views, self._buckets)
            yield self._partitions.count_records(tailer.name, records)

    def _limit_open_files(self, tailer: FileTailer, is_active: bool) -> None:
        """Record that `tailer` was just read, and suspend the least recently active one above `MAX_OPEN_TAILERS`.

        Args:
            tailer: A tailer without a dedicated partition.
            is_active: Whether that read returned records.
        """
        if not tailer.is_open:
            self._open_tailers.pop(tailer.name, None)
            return
        if is_active or tailer.name not in self._open_tailers:
            self._open_tailers[tailer.name] = tailer
            self._open_tailers.move_to_end(tailer.name, last=is_active)
        if len(self._open_tailers) > MAX_OPEN_TAILERS:
            _, least_active = self._open_tailers.popitem(last=False)
            least_active.suspend_reading()


def read_available_records(source: Source, follow: bool) -> pl.DataFrame:
    """Return the records that `source` has at the start of a run, and leave a file suspended.

    A pipe blocks until it has given a record or has closed.

    Raises:
        InputError: The source cannot be read. With `follow`, a damaged file in a directory is left to its tailer.
    """
    if source.is_pipe:
        return _read_pipe(source, follow)
    if not isinstance(source, FileSource):
        return source.read_all()
    try:
        return source.read_all()
    except UnreadableFileError:
        if source.is_explicit or not follow:
            raise
        return RECORD_SCHEMA.to_frame()
    finally:
        source.suspend_reading()


def _read_pipe(source: Source, follow: bool) -> pl.DataFrame:
    """Return a pipe's records until it closes, or until it has given some and `PIPE_TIMEOUT_S` was spent waiting.

    Without `follow`, a pipe whose records are out of time order is read to its end, like a file.
    """
    batches = [source.read_batch()]
    waited_s = 0.0
    while not source.has_ended and (waited_s < PIPE_TIMEOUT_S or not any(map(len, batches))):
        started_s = time.monotonic()
        started_cpu_s = time.thread_time()
        batches.append(source.read_batch(POLL_INTERVAL_S))
        elapsed_s = time.monotonic() - started_s
        waited_s += max(elapsed_s - (time.thread_time() - started_cpu_s), 0)
    records = source.finalize_records(pl.concat(batches))
    if source.has_ended or follow:
        return records
    # A running median, so that one outlier does not count as disorder.
    times_s = select_records(records)["time"].rolling_median(5).drop_nulls()
    if (times_s.cum_max() - times_s <= 5 * MINUTE_S).all():
        return records
    log.warning("Standard input is not in time order, so it is read to its end first. --follow would not wait.")
    return source.finalize_records(pl.concat([records, *source.read_batches()]))
