"""--follow on a log that is rotated while it is read."""

import gzip
import os
import shutil
import signal
from pathlib import Path

import polars as pl
import pytest

from pagecast.stream.core.settings import Settings
from pagecast.stream.engines.embedded.engine import read_state_status
from pagecast.stream.sources.deduplication import IngestedFiles
from pagecast.stream.sources.readers import FileSource
from pagecast.stream.sources.scanning import FileDiscovery
from pagecast.stream.sources.tailing import FileTailer
from tests.processes import wait_until
from tests.stream.sources.rotation import append_lines, format_line
from tests.traffic import MONDAY

LOG_PATH = Path("logs/access.log")


@pytest.fixture(autouse=True)
def create_log_directory(tmp_path, monkeypatch):
    """Run each test in a temporary directory that has an empty `logs`."""
    monkeypatch.chdir(tmp_path)
    LOG_PATH.parent.mkdir()


class FollowedLog:
    """A log with a view every second, and a `pagecast run --follow` process that reads it.

    Attributes:
        line_count: How many lines have been written, to any file.
        process: The most recently started process.
    """

    def __init__(self, pagecast, source):
        """Write the first lines, start to follow the path `source`, and wait until they are counted."""
        self.line_count = 0
        self._pagecast = pagecast
        self._source = source
        self.write_lines()
        self.start_process()
        self.wait_until_counted()

    def write_lines(self, path=LOG_PATH, line_count=5):
        """Append the next `line_count` views to `path`."""
        append_lines(path, range(self.line_count, self.line_count + line_count))
        self.line_count += line_count

    def start_process(self):
        """Start to follow the source, continuing from any state."""
        self.process = self._pagecast.start("run", self._source, "--follow", "--state", "state", "--lateness", "1h")

    def wait_until_counted(self):
        """Wait for a snapshot that has counted as many records as were written."""
        wait_until(lambda: read_counted_records() >= self.line_count, 60)

    def stop_process(self):
        """Interrupt the process, and assert that it exits cleanly with each line counted once."""
        self.process.send_signal(signal.SIGINT)
        assert self.process.wait(20) == 0
        assert "Traceback" not in self.process.log()
        assert read_counted_records() == self.line_count


def read_counted_records():
    """Return the number of counted records in the newest snapshot in `state`, or 0 before the first."""
    return read_state_status(Path("state"))["counted_records"] if any(Path("state").glob("*.snapshot")) else 0


def rotate_log(copytruncate=False):
    """Move or copy the log to `.1` and empty it. An earlier `.1` becomes `.2.gz`, with its modification time."""
    first_part = Path(f"{LOG_PATH}.1")
    second_part = Path(f"{LOG_PATH}.2.gz")
    if first_part.exists():
        second_part.write_bytes(gzip.compress(first_part.read_bytes()))
        shutil.copystat(first_part, second_part)
        first_part.unlink()
    (shutil.copy if copytruncate else shutil.move)(LOG_PATH, first_part)
    LOG_PATH.write_text("")


def create_tailer(path, follow=True):
    """Return a tailer of the unread file at `path`, with default settings and no ingested files."""
    return FileTailer(FileSource(str(path), Settings(), follow), None, Settings(), IngestedFiles([]))


@pytest.mark.parametrize("source", ["logs/access.log", "logs"])
def test_rotation_counts_each_line_once(pagecast, source):
    """Covers a rename, a write to the renamed file, copytruncate, and two rotations between runs."""
    log = FollowedLog(pagecast, source)
    rotate_log()
    log.write_lines()
    log.wait_until_counted()
    log.write_lines("logs/access.log.1")  # One of the server's workers still has the old file open.
    log.wait_until_counted()
    log.process.send_signal(signal.SIGSTOP)
    log.write_lines()
    rotate_log(copytruncate=True)
    log.write_lines(line_count=50)  # The truncated file is already longer than it was.
    log.process.send_signal(signal.SIGCONT)
    log.wait_until_counted()
    log.stop_process()
    for _ in range(2):
        log.write_lines()
        rotate_log()
    log.write_lines()
    log.start_process()
    log.wait_until_counted()
    log.stop_process()


def test_two_rotations_between_reads():
    """The part in between, which the tailer never had open, is read in order."""
    LOG_PATH.write_text(format_line(0, "/0"))
    tailer = create_tailer(LOG_PATH)
    batches = list(tailer.read_new_records())
    for index in 1, 2:
        os.utime(LOG_PATH, (MONDAY + index,) * 2)
        rotate_log()
        LOG_PATH.write_text(format_line(index, f"/{index}"))
    batches += tailer.read_new_records()
    assert pl.concat(batches)["page"].to_list() == ["/0", "/1", "/2"]


def test_copytruncate_between_reads_of_empty_log():
    """Lines that are written and rotated away between reads are read once, and an older part is not read."""
    Path("logs/access.log.1").write_text(format_line(0, "/before"))
    LOG_PATH.write_text("")
    tailer = create_tailer(LOG_PATH)
    batches = []
    for index in range(3):
        os.utime(LOG_PATH, (MONDAY + index,) * 2)
        batches += tailer.read_new_records()
        LOG_PATH.write_text(format_line(index, f"/{index}"))
        if index < 2:
            rotate_log(copytruncate=True)
        else:  # It is copied, and not yet truncated.
            shutil.copy(LOG_PATH, "logs/access.log.0")
    batches += tailer.read_new_records()
    batches += tailer.read_new_records()
    assert pl.concat(batches)["page"].to_list() == ["/0", "/1", "/2"]


def test_discovery_accepts_inode_of_ended_file():
    """A new file is found although it has the inode number of a file that was read to its end."""
    old_path = Path("logs/monday.log")
    new_path = Path("logs/tuesday.log")
    old_path.write_text(format_line(0, "/0"))
    ended_tailer = create_tailer(old_path, follow=False)
    list(ended_tailer.read_new_records())
    old_path.rename(new_path).write_text(format_line(0, "/1"))
    discovery = FileDiscovery(["logs"], [str(old_path)], Settings())
    new_files = discovery.find_new_files([ended_tailer], discovery.list_paths())
    assert [file.name for file in new_files] == [str(new_path)]


def test_new_file_in_followed_directory_is_read(pagecast):
    """The command counts a file that is created after it has started."""
    log = FollowedLog(pagecast, "logs")
    log.write_lines("logs/tuesday.log")
    log.wait_until_counted()
    log.stop_process()
