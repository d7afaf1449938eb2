"""Repeated runs with --state on a log that is rotated between them."""

import os
import shutil
import threading
from pathlib import Path

import pytest

from pagecast.stream.core.settings import Settings
from pagecast.stream.engines.embedded.checkpoints import EngineState
from pagecast.stream.engines.embedded.directories import StateDirectory
from pagecast.stream.engines.embedded.engine import EmbeddedJob, read_state_status, run_embedded
from pagecast.stream.sources import deduplication
from tests.processes import read_output
from tests.stream.sources.rotation import SCHEMES, RotatingLog, append_lines
from tests.traffic import DAY, MONDAY, make_count_records, write_lines


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    """Run each test in a temporary working directory."""
    monkeypatch.chdir(tmp_path)


def run_job(*paths, name="state"):
    """Run on `paths` or the log, with the state directory `name`, and return the number of records counted."""
    job = EmbeddedJob(paths or ["logs/access.log"], Settings(), Path(f"{name}-out"), Path(name))
    record_stats = run_embedded(job, threading.Event()).record_stats
    assert record_stats.rejected_by_reason == {}
    return record_stats.counted_count


def assert_equal_to_single_run(log):
    """Assert that the runs so far counted and forecast as one run over all lines of `log` does."""
    append_lines("whole.log", range(0, log.line_count * log.interval_s, log.interval_s))
    assert run_job("whole.log", name="whole") == log.line_count
    assert read_state_status(Path("state"))["counted_records"] == log.line_count
    assert read_output("state-out", "alerts") == read_output("state-out", "rejected") == []
    assert read_output("state-out", "forecasts")[-1] == read_output("whole-out", "forecasts")[-1]


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("sources", ["log", "log and newest part", "directory"])
def test_rotations_between_runs_count_each_line_once(scheme, sources):
    """Each run counts exactly the new lines, however the log was rotated and is named."""
    log = RotatingLog("logs/access.log", scheme)
    log.write_lines(1200)
    assert run_job() == 1200
    for rotation_count, new_line_count in (1, 400), (1, 0), (0, 0), (3, 400), (0, 400):
        line_count = log.line_count
        for _ in range(rotation_count):
            log.write_lines(774)
            log.rotate_file()
        log.write_lines(new_line_count)
        newest_part = (max if "dateext" in scheme else min)(Path("logs").glob("access.log?*"))
        paths = {"log": [], "log and newest part": ["logs/access.log", f"./{newest_part}"], "directory": ["logs"]}
        assert run_job(*paths[sources]) == log.line_count - line_count
    assert_equal_to_single_run(log)


def test_command_reads_rest_of_rotated_log(pagecast):
    """Lines written between the last run and a rotation are read from the rotated part."""
    log = RotatingLog("logs/access.log")
    command = ("run", "logs/access.log", "--state", "state", "--out", "state-out")
    log.write_lines(2400)
    pagecast(*command)
    log.write_lines(774)
    log.rotate_file()
    log.write_lines(426)
    assert "1,200 counted" in pagecast(*command).stderr
    assert_equal_to_single_run(log)


def test_parts_older_than_first_run_are_ignored():
    """A part that already existed at the first run is never treated as missed."""
    log = RotatingLog("logs/access.log", "delaycompress")
    log.write_lines(500)
    log.rotate_file()
    log.write_lines(300)
    assert run_job() == 300
    assert run_job() == 0
    log.write_lines(200)
    log.rotate_file()
    assert run_job() == 200


def test_lines_appended_to_part_are_read():
    """A rotated part that grows after a run supplies its new lines to the next."""
    log = RotatingLog("logs/access.log")
    log.write_lines(300)
    run_job()
    log.rotate_file()
    log.write_lines(10)
    assert run_job() == 10
    log.write_lines(7, suffix=".1")
    assert run_job() == 7


def test_later_parts_are_read_after_ingested_part_is_deleted():
    """Without a part that matches a fingerprint, the parts modified since the last run are read."""
    log = RotatingLog("logs/access.log")
    log.write_lines(300)
    run_job()
    log.rotate_file()
    log.write_lines(200)
    log.rotate_file()
    Path("logs/access.log.2").unlink()
    assert run_job() == 200
    for part in Path("logs").glob("access.log.*"):
        part.unlink()
    assert run_job() == 0


def test_parts_with_equal_old_modification_times_are_read():
    """Missed parts are found by content when their modification times are uninformative."""
    log = RotatingLog("logs/access.log", "dateext")
    log.write_lines(300)
    run_job()
    for _ in range(3):
        log.write_lines(100)
        log.rotate_file()
    for path in Path("logs").iterdir():
        os.utime(path, (MONDAY, MONDAY))
    assert run_job() == 300


def test_run_between_copy_and_truncate_counts_lines_once():
    """The copy that copytruncate makes is not counted in addition to the log."""
    log = RotatingLog("logs/access.log", "copytruncate")
    log.write_lines(100)
    run_job()
    log.write_lines(100)
    shutil.copy(log.path, "logs/access.log.1")
    log.write_lines(5)
    assert run_job() == 105
    log.path.write_text("")
    log.write_lines(20)
    assert run_job() == 20


def test_part_being_compressed_is_read_once(caplog):
    """An incomplete gzip file beside its plain part is ignored without a warning."""
    log = RotatingLog("logs/access.log")
    log.write_lines(100)
    run_job()
    log.write_lines(50)
    log.rotate_file()
    Path("logs/access.log.1.gz").write_bytes(b"\x1f\x8b\x08")
    assert run_job() == 50
    assert "damaged" not in caplog.text


def test_second_download_of_export_is_not_rotated_part():
    """A table of counts is not read just because its name ends in `.1`."""
    records = make_count_records({"/": range(100, 140)}, DAY)
    write_lines("export.jsonl", records[:20])
    run_job("export.jsonl")
    Path("export.jsonl").unlink()
    write_lines("export.jsonl", records[20:30])
    write_lines("export.jsonl.1", records[25:])
    assert run_job("export.jsonl") == 10


def test_fingerprints_are_pruned_only_for_deleted_files(monkeypatch):
    """The number of stored fingerprints stays bounded, and files still on disk are still recognized."""
    monkeypatch.setattr(deduplication, "MAX_DELETED_FILES", 5)
    Path("archive").mkdir()
    for index in range(20):
        append_lines(f"archive/{index}.log", range(300 * index, 300 * index + 300, 30))
    assert run_job("archive") == 200
    log = RotatingLog("logs/access.log", interval_s=30)
    log.line_count = 200
    for _ in range(30):
        log.write_lines(10)
        assert run_job() == 10
        log.rotate_file()
        Path("logs/access.log.3").unlink(missing_ok=True)
    # The archive's, the 3 files of the log, 5 deleted parts, and a tenth more before the next pruning.
    state = EngineState.from_snapshot(StateDirectory(Path("state")).load_snapshot())
    assert len(state.ingested_files) <= 32
    assert run_job("archive") == 0
