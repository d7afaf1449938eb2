"""Recognizes input that has already been ingested. A file is identified by its records, so it may be renamed or grow.

A later export of the same views, in another order or over a later window, is recognized by the earlier one's tail.
A file's tail is its records at its latest few times. A fingerprint is released once its file is no longer being read.
"""

import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, NamedTuple

import polars as pl

from pagecast.stream.core.outputs import compute_id
from pagecast.stream.core.records import IS_VALID, count_records_by_reason
from pagecast.stream.sources.discovery import derive_log_names, list_directory
from pagecast.stream.sources.fingerprints import (
    Fingerprint,
    StoredFingerprint,
    StoredTail,
    compute_unordered_digest,
    hash_first_record,
    select_valid_records,
)

MAX_DELETED_FILES = 1000  # whose fingerprints are kept
MAX_DELETED_FILES_IN_OPEN_BUCKETS = 10_000

type _TimeField = Literal["first_s", "from_s"]


class _PrefixMatch(NamedTuple):
    """The result of comparing the start of a file with the released fingerprints.

    Attributes:
        stored: The fingerprint of the longest file that is a prefix of this one, or None.
        fingerprint: The fingerprint of this file's first `hashed_count` valid records.
        hashed_count: How many records the comparison hashed.
    """

    stored: StoredFingerprint | None
    fingerprint: Fingerprint
    hashed_count: int


class _FingerprintIndex:
    """Stored fingerprints, indexed by two times of their tails so that a lookup does not visit all of them.

    Attributes:
        entries: The fingerprints by object id, in insertion order.
    """

    def __init__(self, entries: Iterable[StoredFingerprint]) -> None:
        """Index `entries`, which are ordered oldest first."""
        self.entries: dict[int, StoredFingerprint] = {}
        self._by_time: dict[_TimeField, dict[int, list[StoredFingerprint]]] = {"first_s": {}, "from_s": {}}
        for entry in entries:
            self.add_entry(entry)

    def add_entry(self, entry: StoredFingerprint) -> None:
        """Insert `entry` as the newest fingerprint."""
        self.entries[id(entry)] = entry
        for field, index in self._by_time.items():
            index.setdefault(getattr(entry.tail, field), []).append(entry)

    def remove_entry(self, entry: StoredFingerprint) -> None:
        """Remove `entry`, by identity: an equal fingerprint of another file stays. Raise `KeyError` if absent."""
        del self.entries[id(entry)]
        for field, index in self._by_time.items():
            time_s = getattr(entry.tail, field)
            index[time_s] = [other for other in index[time_s] if other is not entry]
            if not index[time_s]:
                del index[time_s]

    def find_entries(self, field: _TimeField, times_s: pl.Series) -> list[StoredFingerprint]:
        """Return the entries whose `StoredTail` has one of the Unix times `times_s` as its `field`."""
        index = self._by_time[field]
        return [entry for time_s in times_s.unique().sort().to_list() for entry in index.get(time_s, ())]


class IngestedFiles:
    """The fingerprints of the files that are being read, and the released ones, which a new file may match.

    Attributes:
        skipped_record_count: How many records `register_file` has dropped in this run as already ingested.
    """

    def __init__(self, stored_fingerprints: Iterable[StoredFingerprint]) -> None:
        """Continue from the result of an earlier `export_state`. All of its fingerprints count as released."""
        self.skipped_record_count = 0
        self._released = _FingerprintIndex(stored_fingerprints)
        self._active: dict[Fingerprint, None] = {}  # an ordered set
        self._prune_threshold = MAX_DELETED_FILES

    @property
    def has_released_files(self) -> bool:
        """Whether there is any fingerprint that a new file could match."""
        return bool(self._released.entries)

    def has_ingested_prefix(self, records: pl.DataFrame) -> bool:
        """Return whether a file's `records` begin with all those of a file that is no longer being read."""
        return self._match_prefix(select_valid_records(records)).stored is not None

    def count_new_records(self, records: pl.DataFrame, path: str) -> int | None:
        """Return how many `records` of the rotated part at `path` are not ingested, or None if the part is unknown."""
        valid_records = select_valid_records(records)
        if stored := self._match_prefix(valid_records).stored:
            return len(_drop_prefix(records, stored))
        if len(valid_records):
            # With copytruncate, the log may have been read past the end of its copy.
            key = (hash_first_record(valid_records), _derive_log_path(path))
            for entry in self._released.entries.values():
                if (entry.first_record_hash, entry.log_path) == key and entry.record_count > len(valid_records):
                    return 0
        return None

    def register_file(self, records: pl.DataFrame, path: str) -> tuple[pl.DataFrame, Fingerprint]:
        """Mark a file as ingested, and drop those of its records that an earlier file supplied.

        The dropped records are added to `skipped_record_count`. A released fingerprint that this file continues is
        removed.

        Args:
            records: The file's records from its start.
            path: Where the file is.

        Returns:
            The new records, and the file's fingerprint, to which the caller adds any records that it reads later.
        """
        valid_records = select_valid_records(records)
        stored, fingerprint, hashed_count = self._match_prefix(valid_records)
        fingerprint.add_records(valid_records[hashed_count:])
        # As a mark, the last record sets the fingerprint's position without being hashed.
        fingerprint.add_records(records.tail(1).with_columns(is_mark=True, reason=pl.lit(None, pl.String)))
        fingerprint.log_path = _derive_log_path(path)
        self._active[fingerprint] = None
        if stored is None:
            new_records = self._drop_overlap(records, valid_records)
        else:
            self._released.remove_entry(stored)
            new_records = _drop_prefix(records, stored)
        read_count = count_records_by_reason(records)["read"]
        self.skipped_record_count += read_count - count_records_by_reason(new_records)["read"]
        return new_records, fingerprint

    def release_fingerprint(self, fingerprint: Fingerprint) -> None:
        """Declare `fingerprint` final, so that its file is recognized if it appears again under any name.

        It does nothing if `fingerprint` is not active, and discards one without valid records.
        """
        if fingerprint in self._active:
            del self._active[fingerprint]
            if stored := fingerprint.export_state():
                self._released.add_entry(stored)

    def prune_fingerprints(self, open_from_s: int) -> None:
        """Bound the number of fingerprints of deleted files. Call it only after `register_file` on every source.

        A log keeps a fingerprint for each of its parts that is on disk. Of the others, the newest `MAX_DELETED_FILES`
        are kept, and up to `MAX_DELETED_FILES_IN_OPEN_BUCKETS` if their records could still be counted again. It does
        nothing until the released fingerprints exceed `_prune_threshold`, which it then resets.

        Args:
            open_from_s: Start of the first open bucket, in Unix seconds. Earlier records are rejected as late.
        """
        if len(self._released.entries) <= self._prune_threshold:
            return
        entries = list(self._released.entries.values())
        directories = {Path(entry.log_path).parent for entry in entries if entry.log_path}
        part_counts = Counter(
            _derive_log_path(f"{directory}/{name}") for directory in directories for name in list_directory(directory)
        )
        deleted_count = 0
        for entry in reversed(entries):
            if part_counts[entry.log_path]:
                part_counts[entry.log_path] -= 1
                continue
            deleted_count += 1
            is_in_open_bucket = entry.tail.last_s >= open_from_s
            if deleted_count > (MAX_DELETED_FILES_IN_OPEN_BUCKETS if is_in_open_bucket else MAX_DELETED_FILES):
                self._released.remove_entry(entry)
        self._prune_threshold = max(len(self._released.entries), MAX_DELETED_FILES) * 11 // 10

    def export_state(self) -> list[StoredFingerprint]:
        """Return the fingerprint of every file that has records, for a snapshot: the released, then the active."""
        active = (fingerprint.export_state() for fingerprint in self._active)
        return [*self._released.entries.values(), *filter(None, active)]

    def _match_prefix(self, valid_records: pl.DataFrame) -> _PrefixMatch:
        """Find the longest released file whose records are a prefix of `valid_records`."""
        fingerprint = Fingerprint()
        longest = None
        hashed_count = 0
        candidates = self._released.find_entries("first_s", valid_records["time"].cum_min())
        for candidate in sorted(candidates, key=lambda entry: entry.record_count):
            if candidate.record_count <= len(valid_records):
                fingerprint.add_records(valid_records[hashed_count : candidate.record_count])
                hashed_count = candidate.record_count
                if fingerprint.digest == candidate.digest:
                    longest = candidate
        return _PrefixMatch(longest, fingerprint, hashed_count)

    def _find_repeated_tails(self, valid_records: pl.DataFrame) -> list[StoredTail]:
        """Return the tails of released files that `valid_records` contain in any order, by ascending last time."""
        time = pl.col("time")
        candidates = self._released.find_entries("from_s", valid_records["time"])
        repeated_tails = []
        for tail in sorted((entry.tail for entry in candidates), key=lambda tail: tail.last_s):
            window = valid_records.filter(time >= tail.from_s, time < tail.last_s)
            if len(window) == tail.record_count > 1 and compute_unordered_digest(window) == tail.digest:
                repeated_tails.append(tail)
        return repeated_tails

    def _drop_overlap(self, records: pl.DataFrame, valid_records: pl.DataFrame) -> pl.DataFrame:
        """Return a file's `records` without the time range of the earlier exports whose tails it repeats.

        At the last time of that range, counts are dropped, and so are as many events of each page as were ingested.

        Args:
            records: All records of the file.
            valid_records: The result of `select_valid_records` for them.
        """
        tails = self._find_repeated_tails(valid_records)
        if not tails:
            return records
        first_s = min(tail.first_s for tail in tails)
        last_s = tails[-1].last_s
        last_pages = valid_records.filter(time=last_s)["page"].unique()
        event_counts = {name: tails[-1].last_event_counts.get(compute_id(name), 0) for name in last_pages}
        time = pl.col("time")
        page = pl.col("written").fill_null("")
        is_at_last_time = IS_VALID & (time == last_s)
        ingested_count = page.replace_strict(event_counts, default=0, return_dtype=pl.Int64)
        is_repeated_event = is_at_last_time.cum_sum().over(page) <= ingested_count
        is_in_range = IS_VALID & (time >= first_s) & (time < last_s)
        return records.filter(~is_in_range, ~(is_at_last_time & (pl.col("is_count") | is_repeated_event)))


def share_prefix(first: pl.DataFrame, second: pl.DataFrame) -> bool:
    """Return whether two files both have valid records, and one begins with all those of the other."""
    tables = [select_valid_records(records).select("time", "page", "views") for records in (first, second)]
    length = min(map(len, tables))
    return length > 0 and tables[0].head(length).equals(tables[1].head(length))


def _derive_log_path(path: str) -> str:
    """Return the absolute `path` without its rotation suffix. All parts of one log give the same result."""
    path = os.path.abspath(path)  # noqa: PTH100 (Path.absolute keeps "..")
    path = os.fsencode(path).decode(errors="replace")  # A snapshot's header is UTF-8.
    return next(iter(derive_log_names(path)), path)


def _drop_prefix(records: pl.DataFrame, prefix: StoredFingerprint) -> pl.DataFrame:
    """Return a file's `records` without the leading ones that the fingerprint `prefix` covers."""
    # Valid records are matched by count, since a partly written last line was rejected then and is a new record now.
    is_new = pl.when(IS_VALID).then(IS_VALID.cum_sum() > prefix.record_count)
    return records.filter(is_new.otherwise(pl.col("position") > prefix.last_position))
