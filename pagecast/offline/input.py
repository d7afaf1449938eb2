"""The input of a stateless command, held in memory, as counts or as a matrix."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl

from pagecast.models.types import Flags, Floats, Ints
from pagecast.offline.replay import Replay
from pagecast.stream.core.batches import COUNT_SCHEMA, aggregate_counts
from pagecast.stream.core.buckets import Buckets
from pagecast.stream.core.errors import InputError
from pagecast.stream.core.name_index import find_positions
from pagecast.stream.core.settings import Settings
from pagecast.stream.counting.step import count_views
from pagecast.stream.counting.time_inference import find_complete_time
from pagecast.stream.formats.timestamps import to_datetimes
from pagecast.stream.sources.finite import FiniteInput, ProgressCallback, ignore_progress
from pagecast.tables.style import FrameStyle

# A series is busy if less than `MAX_LOW_FRACTION` of its measured buckets have fewer than `MIN_BUSY_VIEWS` views.
MIN_BUSY_VIEWS = 4
MAX_LOW_FRACTION = 0.05
MAX_MATRIX_CELLS = 200_000_000


@dataclass(frozen=True)
class OfflineInput:
    """Finite input whose step has been determined.

    Attributes:
        finite_input: The parsed records.
        settings: The user's settings, with that step.
        buckets: Maps times to buckets at that step.
    """

    finite_input: FiniteInput
    settings: Settings
    buckets: Buckets

    @classmethod
    def from_sources(
        cls,
        paths: Sequence[str],
        settings: Settings,
        infer_step: bool,
        preaggregate: bool = True,
        on_progress: ProgressCallback = ignore_progress,
    ) -> Self:
        """Read sources to their end.

        Args:
            paths: Files, directories, patterns or other source names.
            settings: How to parse and filter the records.
            infer_step: As for `from_finite_input`.
            preaggregate: Whether to sum the events of a long log, which bounds memory but loses their exact times.
            on_progress: Receives the progress.

        Raises:
            InputError: A source is unreadable, or has no valid record.
        """
        return cls.from_finite_input(
            FiniteInput.from_paths(paths, settings, preaggregate, on_progress), settings, infer_step
        )

    @classmethod
    def from_finite_input(cls, finite_input: FiniteInput, settings: Settings, infer_step: bool) -> Self:
        """Wrap parsed records. If `infer_step` is true, a table of counts determines the step, not `settings`."""
        settings = replace(settings, step_s=finite_input.choose_step(settings, infer_step))
        return cls(finite_input.align_to_local_days(settings), settings, Buckets(settings.step_s, settings.timezone))

    def replay_counts(self, on_progress: ProgressCallback = ignore_progress) -> Replay:
        """Fit new models to all complete buckets, and return them. `on_progress` receives the progress.

        Raises:
            InputError: Every record was filtered or rejected, or no bucket is complete.
        """
        counts = self.compute_counts()
        if counts.is_empty():
            raise InputError(
                f"Nothing is left to forecast. --keep all turns the filters off.\n{self.finite_input.format_report()}"
            )
        style = FrameStyle(time_zone=self.settings.timezone)
        return Replay(counts, self.get_stop_bucket(), self.settings, style, on_progress)

    def compute_counts(self) -> pl.DataFrame:
        """Return the views as a table of `page, bucket, views`, including any incomplete last bucket."""
        return count_views(self.finite_input.records, self.buckets).select(COUNT_SCHEMA.names())

    def get_stop_bucket(self) -> int:
        """Return the bucket after the last one that the input covers completely.

        If the input has no usable time, return the bucket of Unix time 0.
        """
        return self.buckets.get_bucket(find_complete_time(self.finite_input.time_summary, self.buckets) or 0)

    def build_count_table(self) -> pl.DataFrame:
        """Return `page, time, views` for users, sorted by page and time. Views are integers if all of them can be."""
        counts = aggregate_counts(self.compute_counts()).sort("page", "bucket")
        times = to_datetimes(self.buckets.get_start_times(counts["bucket"].to_numpy()), self.settings.timezone)
        fits_int64 = (counts["views"] % 1 == 0).all() and not (counts["views"] >= 2**63).any()
        return counts.select("page", time=times, views=pl.col("views").cast(pl.Int64 if fits_int64 else pl.Float64))

    def build_matrix(self, pages: pl.Series) -> Floats:
        """Return the views of `pages` in every complete bucket, with shape (pages, buckets).

        A cell without a record is 0, unless it counts as not measured. NaN marks a null, the buckets before a page's
        first record, a bucket that is unmeasured for the whole site, and a gap between the records of a busy page.
        The input must have a count in a complete bucket.

        Raises:
            InputError: The matrix would have more than `MAX_MATRIX_CELLS` cells.
        """
        stop_bucket = self.get_stop_bucket()
        counts = aggregate_counts(self.compute_counts()).filter(pl.col("bucket") < stop_bucket)
        bucket_numbers = counts["bucket"].to_numpy()
        first_bucket = int(bucket_numbers.min())
        bucket_count = stop_bucket - first_bucket
        if len(pages) * bucket_count > MAX_MATRIX_CELLS:
            raise InputError(
                f"{len(pages):,} pages x {bucket_count:,} buckets is over {MAX_MATRIX_CELLS:,}. Use a longer --step."
            )
        rows = find_positions(counts["page"], pages)
        columns = bucket_numbers - first_bucket
        views = counts["views"].to_numpy()
        is_silent = _find_silent_buckets(columns, views, bucket_count)

        is_selected = rows >= 0
        rows = rows[is_selected]
        columns = columns[is_selected]
        first_columns = np.full(len(pages), bucket_count)
        np.minimum.at(first_columns, rows, columns)
        matrix = np.where(np.arange(bucket_count) < first_columns[:, None], np.nan, 0.0)
        matrix[:, is_silent] = np.nan
        matrix[rows, columns] = views[is_selected]
        has_record = np.zeros(matrix.shape, np.bool_)
        has_record[rows, columns] = True
        matrix[_find_page_gaps(matrix, has_record)] = np.nan
        return matrix


def _find_silent_buckets(columns: Ints, views: Floats, bucket_count: int) -> Flags:
    """Return whether each bucket is unmeasured for the whole site: it has only nulls, or no record on a busy site.

    Args:
        columns: The bucket of each count, from 0 to `bucket_count` - 1.
        views: The views of each count, with NaN for a null.
    """
    is_unmeasured = np.bincount(columns, ~np.isnan(views), bucket_count) == 0
    has_record = np.bincount(columns, minlength=bucket_count) > 0
    site_views = np.where(is_unmeasured, np.nan, np.bincount(columns, np.nan_to_num(views), bucket_count))
    is_silent: Flags = is_unmeasured & (_find_busy_rows(site_views[None])[0] | has_record)
    return is_silent


def _find_page_gaps(matrix: Floats, has_record: Flags) -> Flags:
    """Return a mask of the zeros in `matrix`, of shape (pages, buckets), that are gaps rather than real zeros.

    A gap is a cell without a record before the last record of a busy page that has more records than such cells.
    """
    has_later_record = np.logical_or.accumulate(has_record[:, ::-1], axis=1)[:, ::-1]
    is_absent = has_later_record & ~has_record & (matrix == 0)
    is_busy = _find_busy_rows(np.where(has_record, matrix, np.nan))
    is_mostly_recorded = is_absent.sum(axis=1) < has_record.sum(axis=1)
    is_gap: Flags = is_absent & (is_busy & is_mostly_recorded)[:, None]
    return is_gap


def _find_busy_rows(views: Floats) -> Flags:
    """Return whether each row of `views` is so busy that a bucket with no views is implausible. NaN is ignored."""
    low_counts = (views < MIN_BUSY_VIEWS).sum(axis=1)
    is_busy: Flags = low_counts < MAX_LOW_FRACTION * (~np.isnan(views)).sum(axis=1)
    return is_busy
