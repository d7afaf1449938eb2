"""Summing raw events while finite input is read."""

import polars as pl

from pagecast.stream.core.buckets import Buckets
from pagecast.stream.core.records import count_records_by_reason
from pagecast.stream.core.settings import Settings
from pagecast.stream.sources import preaggregation, readers
from pagecast.stream.sources.finite import FiniteInput
from tests.stream.sources.rotation import format_line


def summarize_input(path, settings):
    """Read `path`, and return its number of rows and a tuple of its record counts, view counts and complete time."""
    finite_input = FiniteInput.from_paths([str(path)], settings)
    count_batch, final_batch = finite_input.create_batches(Buckets(settings.step_s, settings.timezone), 0)
    view_counts = count_batch.counts.drop("last").sort(pl.all()).rows()
    results = (count_records_by_reason(finite_input.records), view_counts, final_batch.complete_s)
    return len(finite_input.records), results


def test_preaggregation_preserves_counts(tmp_path, monkeypatch):
    """A log with filtered, outlying and malformed lines gives the same results from under a fifth of the rows."""
    lines = [format_line(index * 37, f"/{index % 7}", 404 if index % 5 == 0 else 200) for index in range(3000)]
    path = tmp_path / "access.log"
    path.write_text("".join([*lines, format_line(10**9, "/0"), "torn\n"]))
    settings = Settings(1800, "Asia/Kolkata")
    raw_row_count, expected = summarize_input(path, settings)
    monkeypatch.setattr(preaggregation, "PREAGGREGATION_THRESHOLD_ROWS", 100)
    monkeypatch.setattr(readers, "CHUNK_BYTES", 30_000)
    row_count, actual = summarize_input(path, settings)
    assert row_count < raw_row_count / 5
    assert actual == expected


def test_threshold_applies_across_files(tmp_path, monkeypatch):
    """Once earlier files have passed the threshold, each short file is summed to one row."""
    for index in range(10):
        (tmp_path / f"{index}.log").write_text(format_line(index) * 50)
    monkeypatch.setattr(preaggregation, "PREAGGREGATION_THRESHOLD_ROWS", 60)
    records = FiniteInput.from_paths([str(tmp_path)], Settings()).records
    assert len(records) == 2 * 50 + 8
    assert records["views"].sum() == 500
