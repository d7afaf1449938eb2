"""A file's fingerprint: hashes of its records. They are stored, so what is hashed must never change."""

import hashlib

import msgspec
import polars as pl

from pagecast.stream.core.buckets import MAX_TIME_S
from pagecast.stream.core.name_index import compact_strings
from pagecast.stream.core.outputs import compute_id
from pagecast.stream.core.records import IS_VALID, RECORD_SCHEMA, select_records
from pagecast.stream.state.schema import StoredStruct

TAIL_TIME_COUNT = 6  # A file's tail is its records at this many of its latest distinct times.
_TAIL_COLUMNS = ("time", "page", "views", "is_count")


class StoredTail(StoredStruct):
    """A file's time range and latest records, by which a later export is recognized. Times are Unix seconds.

    Attributes:
        first_s: The earliest time in the file.
        from_s: The earliest time in the tail.
        last_s: The latest time in the file. A later export may have more records at this time.
        record_count: The number of records from `from_s` up to, but not including, `last_s`.
        digest: The result of `compute_unordered_digest` for those records.
        last_event_counts: The number of raw events at `last_s`, by the hash of their page.
    """

    first_s: int
    from_s: int
    last_s: int
    record_count: int = msgspec.field(name="records")
    digest: str
    last_event_counts: dict[str, int] = msgspec.field(name="last_events")


class StoredFingerprint(StoredStruct):
    """What a snapshot stores about one ingested file.

    Attributes:
        record_count: The number of valid records, which is at least 1.
        last_position: The line or row number of the last record, valid or not.
        digest: The hash of the valid records, in file order.
        tail: The summary of the latest records.
        first_record_hash: The hash of the first valid record. Empty in state from release 0.1.0.
        log_path: The file's absolute path without a rotation suffix. Empty in state from release 0.1.0.
    """

    record_count: int = msgspec.field(name="records")
    last_position: int = msgspec.field(name="position")
    digest: str
    tail: StoredTail = msgspec.field(name="ending")
    first_record_hash: str = msgspec.field(name="first_record", default="")
    log_path: str = ""


class Fingerprint:
    """A running hash of a file's records. It depends neither on how they were batched nor on the filter settings.

    Attributes:
        log_path: The file's absolute path without a rotation suffix. Set it before `export_state`.
    """

    def __init__(self) -> None:
        """Create the fingerprint of a file without records."""
        self.log_path = ""
        self._record_count = 0
        self._last_position = 0
        self._column_hashes = [hashlib.sha256() for _ in ("page", "time", "views")]
        self._first_s = MAX_TIME_S
        self._tail = RECORD_SCHEMA.to_frame().select(_TAIL_COLUMNS)
        self._first_record_hash = ""
        self._cached_state: StoredFingerprint | None = None

    @property
    def first_s(self) -> int | None:
        """The earliest time of the file's records, in Unix seconds, or None if it has none."""
        return self._first_s if self._record_count else None

    @property
    def digest(self) -> str:
        """The hash of the valid records so far, in file order, as 32 hexadecimal digits."""
        return hashlib.sha256(b"".join(column_hash.digest() for column_hash in self._column_hashes)).hexdigest()[:32]

    def add_records(self, records: pl.DataFrame) -> None:
        """Extend the fingerprint with the file's next `records`. Invalid ones only advance its position."""
        if records.is_empty():
            return
        self._cached_state = None
        self._last_position = records["position"][-1]
        valid_records = select_valid_records(records)
        if valid_records.is_empty():
            return
        self._record_count += len(valid_records)
        self._first_record_hash = self._first_record_hash or hash_first_record(valid_records)
        pages = valid_records["page"].str.join("\n").item() + "\n"
        times_s = valid_records["time"].to_numpy()
        views = valid_records["views"].fill_null(-1).to_numpy()
        for column_hash, data in zip(self._column_hashes, (pages.encode(), times_s.data, views.data), strict=True):
            column_hash.update(data)
        self._first_s = min(self._first_s, int(times_s.min()))
        tail = pl.concat([self._tail, valid_records.select(_TAIL_COLUMNS)])
        self._tail = tail.filter(pl.col("time") >= tail["time"].unique().top_k(TAIL_TIME_COUNT).min())

    def compact_tail(self) -> None:
        """Copy the tail's page names, which are otherwise slices that keep their whole batch in memory."""
        self._tail = self._tail.with_columns(compact_strings(self._tail["page"]))

    def export_state(self) -> StoredFingerprint | None:
        """Return the form that a snapshot stores, or None if the file has no valid record.

        The result is cached until the next `add_records`, even if `log_path` changes.
        """
        if self._cached_state is None and self._record_count:
            self._cached_state = StoredFingerprint(
                record_count=self._record_count,
                last_position=self._last_position,
                digest=self.digest,
                tail=self._summarize_tail(),
                first_record_hash=self._first_record_hash,
                log_path=self.log_path,
            )
        return self._cached_state

    def _summarize_tail(self) -> StoredTail:
        """Return the stored form of the file's latest records. There must be at least one."""
        times_s = self._tail["time"].to_numpy()
        last_s = int(times_s.max())
        is_at_last_time = pl.col("time") == last_s
        earlier_records = self._tail.filter(~is_at_last_time)
        event_counts = self._tail.filter(is_at_last_time, ~pl.col("is_count")).group_by("page").len()
        return StoredTail(
            first_s=self._first_s,
            from_s=int(times_s.min()),
            last_s=last_s,
            record_count=len(earlier_records),
            digest=compute_unordered_digest(earlier_records),
            last_event_counts={compute_id(page): count for page, count in event_counts.iter_rows()},
        )


def select_valid_records(records: pl.DataFrame) -> pl.DataFrame:
    """Return the records that fingerprints cover: views and filtered records, with `page` as the file wrote it."""
    return select_records(records, IS_VALID).with_columns(page=pl.col("written").fill_null(""))


def hash_first_record(valid_records: pl.DataFrame) -> str:
    """Return a hash of the time, page and views of the first of `valid_records`."""
    return compute_id(*valid_records.select("time", "page", "views").row(0))


def compute_unordered_digest(valid_records: pl.DataFrame) -> str:
    """Return a hash of the times, pages and views of `valid_records` that does not depend on their order."""
    text = valid_records.select("time", "page", "views").sort(pl.all()).write_csv()
    return hashlib.sha256(text.encode()).hexdigest()[:32]
