"""Finite input as one table of records, in any order."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from pagecast.models.types import Ints
from pagecast.stream.core.batches import NO_TIME, CountBatch
from pagecast.stream.core.buckets import MAX_TIME_S, Buckets
from pagecast.stream.core.errors import InputError
from pagecast.stream.core.outputs import Rejected
from pagecast.stream.core.reasons import Reason
from pagecast.stream.core.record_stats import RecordStats
from pagecast.stream.core.records import (
    IS_REJECTED,
    IS_TIMED,
    IS_VIEW,
    RECORD_SCHEMA,
    assign_reason,
    count_records_by_reason,
    select_records,
)
from pagecast.stream.core.settings import DAY_S, Settings, format_duration
from pagecast.stream.counting.step import MAX_CLOCK_SKEW_S, count_views, list_rejections
from pagecast.stream.counting.time_inference import (
    YEAR_S,
    find_complete_time,
    find_inlier_range,
    find_last_plausible_time,
    infer_step,
)
from pagecast.stream.formats.timestamps import parse_timestamps, to_datetimes
from pagecast.stream.sources.base import Source
from pagecast.stream.sources.preaggregation import preaggregate_events
from pagecast.stream.sources.readers import CHUNK_BYTES, open_sources

MIN_TIMES_FOR_STEP_CHECK = 5  # The spacing of fewer distinct times causes no warning or error.

# Receives the label of the current phase, the amount of work done, and the total amount.
type ProgressCallback = Callable[[str, int, int], None]

log = logging.getLogger(__name__)


def ignore_progress(work: str, done: int, total: int) -> None:
    """Do nothing. This is the default `ProgressCallback`."""


@dataclass(frozen=True)
class FiniteInput:
    """The records of sources that have been read to their end.

    Attributes:
        files: The name of each source, and its rows of `RECORD_SCHEMA`.
    """

    files: list[tuple[str, pl.DataFrame]]

    @classmethod
    def from_paths(
        cls,
        paths: Sequence[str],
        settings: Settings,
        preaggregate: bool = True,
        on_progress: ProgressCallback = ignore_progress,
    ) -> FiniteInput:
        """Read and validate all of `paths`, and reject the records whose times are outliers.

        Args:
            paths: Files, directories, glob patterns, `-` or `wikipedia:` articles.
            settings: How to parse and filter the records.
            preaggregate: Whether to preaggregate raw events, which saves memory but loses the individual records.
            on_progress: Receives the number of bytes read.

        Raises:
            InputError: A source is missing or unreadable, or there are no records.
        """
        finite_input = cls.from_sources(open_sources(paths, settings), settings, preaggregate, on_progress)
        return finite_input.require_readable().reject_time_outliers()

    @classmethod
    def from_sources(
        cls, sources: Sequence[Source], settings: Settings, preaggregate: bool, report_progress: ProgressCallback
    ) -> FiniteInput:
        """Read each of `sources` to its end, without validating the result.

        Args:
            sources: Unread sources.
            settings: Supplies the buckets for preaggregation.
            preaggregate: Whether to sum raw events, as `preaggregate_events` does.
            report_progress: Receives the number of bytes read.

        Raises:
            InputError: A source cannot be read or parsed.
        """
        # Once it has freed a block this large, glibc keeps each chunk's buffers for the next, which saves a sixth of
        # the time on a log.
        bytes(3 * CHUNK_BYTES)
        files = []
        record_count = 0
        read_bytes = 0
        total_bytes = sum(source.size_bytes for source in sources)
        for source in sources:
            batches = _read_with_progress(source, report_progress, read_bytes, total_bytes)
            records = preaggregate_events(batches, settings, record_count) if preaggregate else pl.concat(batches)
            records = source.finalize_records(records)
            files.append((source.name, records))
            record_count += count_records_by_reason(records)["read"]
            read_bytes += source.size_bytes
        return cls(files)

    @cached_property
    def records(self) -> pl.DataFrame:
        """The records of all files, concatenated in order."""
        return pl.concat([RECORD_SCHEMA.to_frame(), *(records for _, records in self.files)])

    @cached_property
    def time_summary(self) -> pl.DataFrame:
        """The number of `records` by `time`, `is_count` and `is_mark`, without filtered and rejected ones.

        A mark is a `complete_through` record. The summary replaces the full table for inferring the step, the time
        outliers and the complete time.
        """
        accepted = pl.DataFrame([self.records[name] for name in ("time", "is_count", "is_mark", "records", "reason")])
        if accepted["reason"].null_count() < len(accepted):
            accepted = accepted.filter(pl.col("reason").is_null())
        if accepted["is_count"].all() and not accepted["is_mark"].any():
            chunk_sums = pl.concat(times_s.value_counts(name="records") for times_s in accepted["time"].get_chunks())
            sums = chunk_sums.group_by("time").sum().with_columns(is_count=True, is_mark=False)
        else:
            sums = accepted.group_by("time", "is_count", "is_mark").agg(pl.sum("records"))
        return sums.with_columns(reason=pl.lit(None, pl.String))

    def require_readable(self) -> FiniteInput:
        """Return this input, or raise `InputError` if it has no records or a file has only rejected ones."""
        if self.records.is_empty():
            raise InputError(f"There are no records in {', '.join(name for name, _ in self.files[:9])}.")
        for name, records in self.files:
            if records["reason"].has_nulls() or len(select_records(records, IS_TIMED)):
                continue
            for line, reason in records.filter(IS_REJECTED).select("position", "reason").head(1).iter_rows():
                hint = "".join(f" Try --{role}-field." for role in ("page", "time") if f"{role} is missing" in reason)
                raise InputError(f"No record in {name} can be read. On line {line}, {reason}.{hint}")
        return self

    def align_to_local_days(self, settings: Settings) -> FiniteInput:
        """Return the input with daily counts moved to midnight of their date in `settings.timezone`.

        This applies only at a daily step, and if all counts are stamped at midnight, in UTC or with an offset.
        """
        summary = select_records(self.time_summary)
        if settings.step_s < DAY_S or not summary["is_count"].all():
            return self
        if settings.timezone == "UTC" and (summary["time"] % DAY_S == 0).all():
            return self
        is_midnight = pl.col("day").is_not_null() | (pl.col("time") % DAY_S == 0)
        if not select_records(self.records).select(is_midnight.all()).item():
            return self
        aligned_files = []
        for name, records in self.files:
            dates = records["day"].fill_null(to_datetimes(records["time"].clip(0, MAX_TIME_S), "UTC").dt.date())
            local_s = pl.lit(parse_timestamps(dates, settings.timezone, None))
            if records.select(local_s.filter(IS_VIEW).n_unique() < pl.col("time").filter(IS_VIEW).n_unique()).item():
                return self  # 00:00+01:00 and 01:00+01:00 are hourly counts, though each is midnight in some zone.
            aligned_files.append((name, records.with_columns(time=pl.when(IS_VIEW).then(local_s).otherwise("time"))))
        return FiniteInput(aligned_files)

    def reject_time_outliers(self, known_s: Ints | None = None) -> FiniteInput:
        """Return the input with the records whose times are far from the rest marked as rejected.

        Args:
            known_s: The start times of the last buckets that earlier input closed, ascending, in Unix seconds.
        """
        record_count = pl.sum("records").clip(1).cast(pl.Int64)
        histogram = select_records(self.time_summary).group_by("time").agg(count=record_count).sort("time")
        if histogram.is_empty():
            return self
        times_s = histogram["time"].to_numpy()
        weights = histogram["count"].to_numpy()
        first_s, last_s = find_inlier_range(times_s, weights)
        max_time_s = int(time.time()) + MAX_CLOCK_SKEW_S
        if known_s is None:
            last_s = min(last_s, find_last_plausible_time(times_s, weights, max_time_s))
        elif times_s[-1] > known_s[-1]:
            # New records are tested together with the closed buckets. If all of them are outliers, they follow a gap
            # and are accepted, unless they are over a year ahead.
            is_new = times_s > known_s[-1]
            joint_times_s = np.append(known_s, times_s[is_new])
            joint_weights = np.append(np.ones(len(known_s)), weights[is_new])
            _, joint_last_s = find_inlier_range(joint_times_s, joint_weights)
            if joint_last_s > known_s[-1] or times_s[0] > max(known_s[-1], time.time()) + YEAR_S:
                last_s = min(last_s, joint_last_s)
            last_s = min(last_s, find_last_plausible_time(joint_times_s, joint_weights, max_time_s))
        if first_s == times_s[0] and last_s == times_s[-1]:
            return self
        is_outlier = ~pl.col("time").is_between(first_s, last_s) & ~pl.col("is_mark")
        return FiniteInput(
            [(name, assign_reason(records, is_outlier, Reason.TIME_OUTLIER)) for name, records in self.files]
        )

    def choose_step(self, settings: Settings, infer: bool) -> int:
        """Return the step for this input in seconds: that of its counts if `infer` is set, or `settings.step_s`.

        See `choose_step_for_records` for the warning and the error.
        """
        has_local_dates = infer and self.records["day"].count()  # A local day may have 23 hours.
        aligned_input = self.align_to_local_days(replace(settings, step_s=DAY_S)) if has_local_dates else self
        return self.choose_step_for_records(select_records(aligned_input.time_summary), settings, infer)

    @staticmethod
    def choose_step_for_records(records: pl.DataFrame, settings: Settings, infer: bool) -> int:
        """Return the step in seconds: the spacing of regular counts if `infer` is set, or else `settings.step_s`.

        Without `infer`, a warning is logged if the counts are further apart than `settings.step_s`.

        Raises:
            InputError: `infer` is set, and the counts are evenly spaced a week or more apart.
        """
        inferred_s = infer_step(records, settings.timezone)
        if not inferred_s:
            return settings.step_s
        if not infer:
            if inferred_s > settings.step_s and records["time"].n_unique() >= MIN_TIMES_FOR_STEP_CHECK:
                spacing = format_duration(inferred_s)
                step = format_duration(settings.step_s)
                log.warning(
                    "The counts are %s apart, so most %s buckets are empty. --step %s fits them.",
                    spacing,
                    step,
                    spacing,
                )
            return settings.step_s
        if inferred_s == DAY_S and records["time"].n_unique() >= MIN_TIMES_FOR_STEP_CHECK:
            intervals_s = np.diff(records["time"].unique().sort().to_numpy())
            if intervals_s.min() > 6 * DAY_S and intervals_s.max() < 1.2 * intervals_s.min():
                raise InputError(
                    f"The counts are {round(intervals_s.mean() / DAY_S)} days apart, and the longest step is a day. "
                    "If each is one day's count, pass --step 1d."
                )
        return inferred_s

    def format_report(self) -> str:
        """Return text with the numbers of counted, filtered and rejected records, and each rejection's first line."""
        first_locations: dict[str, str] = {}
        for name, records in reversed(self.files):
            first_lines = records.filter(IS_REJECTED).group_by("reason").agg(pl.min("position"))
            first_locations |= {reason: f"line {line} of {name}" for reason, line in first_lines.iter_rows()}
        return RecordStats.from_counts(count_records_by_reason(self.records)).format_report(first_locations)

    def list_rejections(self, buckets: Buckets) -> list[Rejected]:
        """Return an output record for each rejected input record. `buckets` formats their times."""
        return [record for name, records in self.files for record in list_rejections(records, {"file": name}, buckets)]

    def create_batches(self, buckets: Buckets, now_ms: int) -> list[CountBatch]:
        """Return a batch of counts for each file, then one that says up to which time the input is complete.

        All belong to a single partition, and have the wall time `now_ms`.
        """
        batches = [
            CountBatch(0, 1, now_ms, {"file": name}, count_views(records, buckets)) for name, records in self.files
        ]
        complete_s = find_complete_time(self.time_summary, buckets)
        return [*batches, CountBatch(0, 1, now_ms, complete_s=NO_TIME if complete_s is None else complete_s)]


def _read_with_progress(
    source: Source, report_progress: ProgressCallback, prior_bytes: int, total_bytes: int
) -> Iterator[pl.DataFrame]:
    """Yield the batches of `source`, reporting for each its offset plus the `prior_bytes` of earlier sources."""
    for batch in source.read_batches():
        report_progress("Reading", prior_bytes + source.offset, total_bytes)
        yield batch
