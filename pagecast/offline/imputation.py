"""Imputation of the gaps in past traffic, for `pagecast fill`."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from pagecast.models.pooling.imputation import impute_views
from pagecast.offline.input import OfflineInput
from pagecast.stream.core.errors import InputError
from pagecast.stream.core.name_index import find_positions
from pagecast.stream.core.settings import DAY_S, format_duration
from pagecast.stream.formats.timestamps import to_datetimes
from pagecast.tables.style import MAX_VALUES_PER_CHUNK


def fill_gaps(offline_input: OfflineInput) -> Iterator[pl.DataFrame]:
    """Impute the unmeasured views of an input, and yield the result in chunks of pages.

    Yields:
        Tables of `page, time, views, filled`, with a row for each complete bucket from a page's first record on.
        `filled` marks the imputed values, which are rounded if all measured views are whole numbers.

    Raises:
        InputError: The input has no complete bucket, or is too large for `OfflineInput.build_matrix`.
    """
    step_s = offline_input.settings.step_s
    counts = offline_input.compute_counts().filter(pl.col("bucket") < offline_input.get_stop_bucket())
    if counts.is_empty():
        raise InputError(f"The input does not fill one {format_duration(step_s)} bucket, so it has no gaps.")
    pages = counts["page"].unique().sort()
    first_bucket = int(counts["bucket"].to_numpy().min())
    measured = offline_input.build_matrix(pages)
    bucket_count = measured.shape[1]
    has_record = np.zeros(measured.shape, np.bool_)
    has_record[find_positions(counts["page"], pages), counts["bucket"].to_numpy() - first_bucket] = True
    has_started = np.logical_or.accumulate(has_record, axis=1)
    imputed = impute_views(measured, DAY_S // step_s)
    times = to_datetimes(
        offline_input.buckets.get_start_times(first_bucket + np.arange(bucket_count)), offline_input.settings.timezone
    )
    are_whole_numbers = (counts["views"] % 1 == 0).all()
    pages_per_chunk = MAX_VALUES_PER_CHUNK // bucket_count + 1
    for first_row in range(0, len(pages), pages_per_chunk):
        rows, columns = np.nonzero(has_started[first_row : first_row + pages_per_chunk])
        rows = first_row + rows
        views = imputed[rows, columns]
        table = pl.DataFrame(
            {
                "page": pages.gather(rows),
                "time": times.gather(columns),
                "views": views.round() if are_whole_numbers else views,
                "filled": np.isnan(measured[rows, columns]) & ~np.isnan(views),
            },
            nan_to_null=True,
        )
        yield table.with_columns(pl.col("views").cast(pl.Int64, strict=False)) if are_whole_numbers else table
