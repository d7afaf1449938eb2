"""Finds the records that a log's rotation moved to its older parts while nothing was reading it."""

import logging
import os
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from pagecast.stream.core.errors import InputError
from pagecast.stream.core.records import IS_TIMED, RECORD_SCHEMA, select_records
from pagecast.stream.core.settings import HOUR_S, Settings
from pagecast.stream.sources.base import Source
from pagecast.stream.sources.deduplication import IngestedFiles, share_prefix
from pagecast.stream.sources.discovery import derive_log_names, is_rotated_part, list_rotated_parts
from pagecast.stream.sources.readers import FileSource

MAX_SEARCH_DEPTH = 30  # in parts, counted from the newest
_MTIME_MARGIN_S = HOUR_S  # A snapshot is written some time after its input was read.

log = logging.getLogger(__name__)

type NamedRecords = tuple[str, pl.DataFrame]  # a file's path and its records


class _Part(NamedTuple):
    """A rotated part that has been read.

    Attributes:
        path: Where it is.
        records: All of its records.
        median_s: Their median event time, in Unix seconds.
        modified_s: Its modification time, in Unix seconds.
        new_record_count: How many of the records have not been ingested, or None if no fingerprint matches.
    """

    path: str
    records: pl.DataFrame
    median_s: float
    modified_s: float
    new_record_count: int | None


def find_missed_parts_by_log(
    sources: Sequence[Source],
    files: Sequence[NamedRecords],
    settings: Settings,
    ingested_files: IngestedFiles,
    last_read_s: float,
) -> dict[str, list[NamedRecords]]:
    """Return the result of `find_missed_parts` by log name, for each log among `sources` that has missed parts.

    Args:
        sources: The sources of this run.
        files: The name and records of each, in the same order.
        settings: How to parse the parts.
        ingested_files: Fingerprints of the input so far. It is not changed.
        last_read_s: Wall time at which the logs were last read, in Unix seconds.
    """
    names = {source.name for source in sources}
    named_parts = {os.path.realpath(name): records for name, records in files if derive_log_names(name)}
    missed_parts = {}
    for source, (name, records) in zip(sources, files, strict=True):
        if not isinstance(source, FileSource) or source.is_skipped or is_rotated_part(name, names):
            continue
        if parts := find_missed_parts(name, records, settings, ingested_files, last_read_s, named_parts):
            missed_parts[name] = parts
            named_parts |= {os.path.realpath(path): part_records for path, part_records in parts}
    return missed_parts


def find_missed_parts(
    name: str,
    records: pl.DataFrame,
    settings: Settings,
    ingested_files: IngestedFiles,
    last_read_s: float,
    named_parts: Mapping[str, pl.DataFrame] | None = None,
) -> list[NamedRecords]:
    """Read the rotated parts of a log that have records which the state lacks.

    These are a part that has grown since it was ingested, and the parts that came after it. If the last ingested
    part has been deleted, they are the parts that were modified after `last_read_s`.

    Args:
        name: Path of the log.
        records: All records of the file that is at `name` now.
        settings: How to parse the parts.
        ingested_files: Fingerprints of the input so far. It is not changed.
        last_read_s: Wall time at which the log was last read, in Unix seconds.
        named_parts: Records of the files that the caller reads anyway, by real path. They are not returned.

    Returns:
        The path and all the records of each part, oldest first, for `IngestedFiles.register_file`.
    """
    paths = list_rotated_parts(name)
    if not paths:
        return []
    named_parts = named_parts or {}
    was_replaced = not ingested_files.has_ingested_prefix(records)
    parts: list[_Part] = []
    for depth, path in enumerate(paths):
        with suppress(FileNotFoundError):
            modified_s = path.stat().st_mtime
            has_known_part = any(part.new_record_count is not None for part in parts)
            is_searching = was_replaced and ingested_files.has_released_files and not has_known_part
            if modified_s < last_read_s - _MTIME_MARGIN_S and not (is_searching and depth < MAX_SEARCH_DEPTH):
                break
            part_records = named_parts.get(os.path.realpath(path))
            if part_records is None:
                part_records = read_part(path, settings)
            # A copy of the current file exists between the two steps of copytruncate.
            if len(select_records(part_records, IS_TIMED)) and not share_prefix(part_records, records):
                new_record_count = ingested_files.count_new_records(part_records, str(path))
                median_s = compute_median_time(part_records)
                parts.append(_Part(str(path), part_records, median_s, modified_s, new_record_count))
    return _select_missed_parts(parts, was_replaced, last_read_s, named_parts)


def compute_median_time(records: pl.DataFrame) -> float:
    """Return the median time of a file's records in Unix seconds, or infinity if none has a time."""
    times_s = select_records(records, IS_TIMED)["time"].to_numpy()
    return float(np.median(times_s)) if len(times_s) else np.inf


def read_part(path: Path, settings: Settings) -> pl.DataFrame:
    """Return all the records of a rotated part, or none, with a warning, if it cannot be read."""
    try:
        return FileSource(str(path), settings, is_explicit=False).read_all()
    except InputError as error:
        log.warning("Skipped: %s", error)
        return RECORD_SCHEMA.to_frame()


def _select_missed_parts(
    parts: list[_Part], was_replaced: bool, last_read_s: float, named_paths: Container[str]
) -> list[NamedRecords]:
    """Return the parts that have records to ingest, oldest first, without those that duplicate another.

    Args:
        parts: The candidates, newest first.
        was_replaced: Whether the log's current file does not continue an ingested one.
        last_read_s: Wall time at which the log was last read, in Unix seconds.
        named_paths: Real paths of the parts that the caller reads anyway.
    """
    # Parts are ordered by event time, because compressing or copying one may change its modification time.
    known_from_s = min((part.median_s for part in parts if part.new_record_count is not None), default=None)

    def is_missed(part: _Part) -> bool:
        """Return whether `part` has grown since it was ingested, or was written after the ingested parts."""
        if part.new_record_count is not None:
            return part.new_record_count > 0
        if known_from_s is not None:
            return was_replaced and part.median_s >= known_from_s
        # A second download of an export, export.csv.1, has the name of a part.
        return was_replaced and part.modified_s > last_read_s and not part.records["is_count"].any()

    named_parts = [part for part in parts if os.path.realpath(part.path) in named_paths]
    missed_parts: list[_Part] = []
    for part in sorted(filter(is_missed, reversed(parts)), key=lambda part: -len(part.records)):
        if not any(share_prefix(part.records, other.records) for other in named_parts + missed_parts):
            missed_parts.append(part)
    return [(part.path, part.records) for part in sorted(missed_parts, key=lambda part: part.median_s)]
