"""--follow on a directory whose files are created, changed and deleted."""

import gc
import gzip
import json
import resource
from collections import Counter
from pathlib import Path

import pytest

from pagecast.stream.core.batches import NO_TIME
from pagecast.stream.core.settings import Settings
from pagecast.stream.counting.watermark import Watermark
from pagecast.stream.engines.embedded.engine import read_state_status
from pagecast.stream.sources import deduplication, file_partitions, live, renamed_files, scanning
from pagecast.stream.sources.deduplication import IngestedFiles
from pagecast.stream.sources.fingerprints import Fingerprint
from pagecast.stream.sources.readers import FileSource, open_sources
from pagecast.stream.sources.tailing import FileTailer
from tests.processes import read_output, wait_until
from tests.stream.sources.rotation import SCHEMES, RotatingLog, append_lines, compress_file, format_line
from tests.traffic import DAY, MONDAY, format_time


class FollowedDirectory:
    """Runs `LiveInput` on `logs` and a `Watermark`, with a simulated wall clock. Every poll is a scan.

    Attributes:
        now_ms: The simulated wall time.
        ingested_files: The fingerprints.
        live_input: The object under test.
        watermark: The watermark of its batches.
        views: The counted views, by page.
        late_count: How many counts arrived for a bucket that the watermark had passed.
    """

    def __init__(self, monkeypatch):
        """Create the empty directory `logs`, and install the simulated clock."""
        self.now_ms = 1000 * (MONDAY + 30 * DAY)
        for module in live, file_partitions:
            monkeypatch.setattr(module, "get_wall_time_ms", lambda: self.now_ms)
        monkeypatch.setattr(scanning, "SCAN_INTERVAL_S", 0)
        self._monkeypatch = monkeypatch
        Path("logs").mkdir()

    def start_following(self):
        """Open the files that are in `logs` now, and poll them once."""
        settings = Settings()
        files = open_sources(["logs"], settings, follow=True)
        sources = [(file, live.read_available_records(file, follow=True)) for file in files]
        self.ingested_files = IngestedFiles([])
        self.live_input = live.LiveInput(["logs"], sources, {}, settings, self.ingested_files)
        self.watermark = Watermark()
        self.views = Counter()
        self.late_count = 0
        self.poll_files()

    def poll_files(self, elapsed_s=1):
        """Advance the wall clock by `elapsed_s`, scan the directory, and accumulate the resulting batches."""
        self.now_ms += 1000 * elapsed_s
        if self.live_input._next_scan_s is not None:
            self._monkeypatch.setattr(self.live_input, "_next_scan_s", 0)
        for batch, rejected in self.live_input.poll_sources():
            assert rejected == []
            for page, bucket, views in batch.counts.select("page", "bucket", "views").iter_rows():
                self.views[page] += views
                self.late_count += (bucket + 1) * 300 <= self.watermark.time_s
            self.watermark.observe_batch(batch)
        self.ingested_files.prune_fingerprints(self.watermark.time_s)


@pytest.fixture
def directory(tmp_path, monkeypatch):
    """Yield a `FollowedDirectory` in a temporary working directory, and close its files afterwards."""
    monkeypatch.chdir(tmp_path)
    followed = FollowedDirectory(monkeypatch)
    yield followed
    followed.live_input.close()


@pytest.fixture(params=["open", "suspended"])
def descriptor_state(request, monkeypatch):
    """Run the test twice: with files kept open, and with each file suspended after every read."""
    if request.param == "suspended":
        monkeypatch.setattr(live, "MAX_OPEN_TAILERS", 0)


def count_instances(instance_type):
    """Return the number of live objects of exactly `instance_type`, after a garbage collection."""
    gc.collect()
    return sum(type(instance) is instance_type for instance in gc.get_objects())


def test_resources_are_bounded_under_file_churn(directory, monkeypatch):
    """Partitions, fingerprints and objects do not accumulate as files are created and deleted."""
    monkeypatch.setattr(deduplication, "MAX_DELETED_FILES", 20)
    types = (FileTailer, FileSource, Fingerprint)
    instances_before = sum(map(count_instances, types))
    append_lines("logs/0.log", range(0, 60, 10))
    directory.start_following()
    for minute in range(1, 150):
        append_lines(f"logs/{minute}.log", range(60 * minute, 60 * minute + 60, 10))
        Path(f"logs/{minute - 5}.log").unlink(missing_ok=True)
        directory.poll_files(60)
    assert directory.views == {"/": 900}
    assert len(directory.watermark.partition_times_s) == 3
    assert len(directory.ingested_files.export_state()) <= 5 + 22
    assert sum(map(count_instances, types)) - instances_before <= 5 * len(types)


@pytest.mark.parametrize("arrival_interval_s", [1, 5, 60])
@pytest.mark.parametrize("line_count", [1, 20])
def test_steady_arrivals_advance_watermark(directory, arrival_interval_s, line_count):
    """A sequence of small files advances the watermark, and none of their records is late."""
    append_lines("logs/first.log", [0])
    directory.start_following()
    for minute in range(40):
        append_lines(f"logs/{minute}.log", range(60 * minute + 1, 60 * minute + 1 + line_count))
        directory.poll_files(arrival_interval_s)
    assert directory.views == {"/": 1 + 40 * line_count}
    assert directory.late_count == 0
    assert directory.watermark.time_s >= MONDAY + 60 * (39 - 12 // arrival_interval_s - 4)


def test_reused_inode_is_read_in_same_scan(directory, descriptor_state):
    """A new file is read at once, even if it gets the inode number of a just deleted one."""
    append_lines("logs/0.log", [0], "/0")
    directory.start_following()
    for index in range(1, 5):
        Path(f"logs/{index - 1}.log").unlink()
        append_lines(f"logs/{index}.log", [index], f"/{index}")
        directory.poll_files()
        assert directory.views[f"/{index}"] == 1


def test_staggered_files_of_one_period_are_not_late(directory):
    """Files that cover the same period may arrive seconds apart."""
    append_lines("logs/first.log", [0])
    directory.start_following()
    for period in range(1, 5):
        for edge in "abc":
            append_lines(f"logs/{edge}{period}.log", range(900 * period, 900 * period + 900, 10), f"/{edge}")
            directory.poll_files(3)
        for _ in range(10):
            directory.poll_files(3)
        assert directory.watermark.time_s >= MONDAY + 900 * period + 800
    assert directory.late_count == 0


def test_slowest_file_holds_watermark_until_idle(directory, descriptor_state):
    """The watermark follows a lagging file while it grows, and passes it once it stops."""
    append_lines("logs/fast.log", range(0, 7200, 10), "/fast")
    append_lines("logs/slow.log", [0], "/slow")
    directory.start_following()
    for minute in range(1, 30):
        append_lines("logs/slow.log", range(60 * minute, 60 * minute + 60, 10), "/slow")
        directory.poll_files(2)
    assert MONDAY + 1500 < directory.watermark.time_s < MONDAY + 1800
    assert directory.late_count == 0
    for _ in range(6):
        directory.poll_files(3)
    assert directory.watermark.time_s > MONDAY + 7000


def test_stall_is_reported_when_arrivals_stop(directory):
    """Heartbeats make the watermark report the whole time without records."""
    append_lines("logs/0.log", range(0, 600, 10))
    directory.start_following()
    for _ in range(20):
        directory.poll_files(5)
    assert directory.watermark.time_s != NO_TIME
    assert directory.watermark.stalled_ms == 100_000


def test_appended_data_is_read_from_offset(directory, descriptor_state):
    """A partly written line is completed by the next append, and nothing is read twice."""
    path = Path("logs/views.csv")
    path.write_text(f"page,time,views\n/a,{format_time(MONDAY)},1\n/b,{format_time(MONDAY)},2")
    directory.start_following()
    directory.poll_files()
    with path.open("a") as file:
        file.write(f"0\n/c,{format_time(MONDAY)},3\n")
    directory.poll_files()
    assert directory.views == {"/a": 1, "/b": 20, "/c": 3}
    assert directory.ingested_files.skipped_record_count == 0


@pytest.mark.parametrize("name", ["views.log", "views.gz"])
@pytest.mark.parametrize("is_absence_seen", [True, False])
def test_recreated_file_is_read(directory, descriptor_state, name, is_absence_seen):
    """A file under a deleted file's name is counted, unless it repeats that file's content."""
    path = Path("logs", name)
    encode = gzip.compress if name.endswith(".gz") else bytes
    path.write_bytes(encode(format_line(0, "/0").encode()))
    directory.start_following()
    for index in 1, 2, 2:  # The last repeats the file before it.
        directory.poll_files()
        path.unlink()
        if is_absence_seen:
            directory.poll_files()
        path.write_bytes(encode(format_line(index, f"/{index}").encode() * (index + 1)))
        directory.poll_files()
    directory.poll_files()
    assert directory.views == {"/0": 1, "/1": 2, "/2": 3}


@pytest.mark.parametrize("change", ["rename", "compress", "replace"])
def test_moved_file_is_counted_once(directory, descriptor_state, monkeypatch, change):
    """A file that grows and is then renamed, compressed or replaced has each line counted once."""
    monkeypatch.setattr(renamed_files, "IDLE_TIMEOUT_S", 0)
    path = Path("logs/a.log")
    append_lines(path, range(10))
    directory.start_following()
    directory.poll_files()
    if change == "replace":  # as rsync does
        append_lines("logs/.a.log", range(15))
        Path("logs/.a.log").replace(path)
    else:
        append_lines(path, range(10, 15))
        if change == "rename":
            path.rename("logs/b.log")
        else:
            compress_file(path)
    for _ in range(4):
        directory.poll_files()
    assert directory.views == {"/": 15}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_rotations_in_directory_count_each_line_once(directory, descriptor_state, scheme):
    """Up to three rotations may happen between polls, under each logrotate scheme."""
    log = RotatingLog("logs/access.log", scheme)
    log.write_lines(10)
    directory.start_following()
    for rotation_count, new_line_count in (1, 5), (1, 0), (1, 0), (3, 5), (2, 0), (2, 5), (1, 30):
        for _ in range(rotation_count):
            log.write_lines(7)
            log.rotate_file()
        log.write_lines(new_line_count)
        directory.poll_files()
        directory.poll_files()
    assert directory.views == {"/": log.line_count}


def test_renamed_log_is_read_while_name_is_missing(directory, descriptor_state):
    """Lines appended to a rotated part are counted before a new log exists."""
    log = RotatingLog("logs/access.log")
    log.write_lines(10)
    directory.start_following()
    log.rotate_file()
    log.path.unlink()
    directory.poll_files()
    log.write_lines(3, suffix=".1")
    directory.poll_files()
    assert directory.views == {"/": 13}
    log.write_lines(4)
    log.rotate_file()
    log.write_lines(5)
    directory.poll_files()
    directory.poll_files()
    assert directory.views == {"/": 22}


def test_truncated_gzip_is_read_once_complete(directory):
    """A partly uploaded gzip file is skipped until it changes."""
    data = gzip.compress("".join(map(format_line, range(50))).encode())
    Path("logs/a.gz").write_bytes(data[:-20])
    directory.start_following()
    directory.poll_files()
    assert directory.views == {}
    Path("logs/a.gz").write_bytes(data)
    directory.poll_files()
    assert directory.views == {"/": 50}


def test_file_deleted_before_first_read_is_skipped(directory):
    """A file that is deleted after the directory was listed gives no records and no error."""
    append_lines("logs/a.log", [0])
    append_lines("logs/b.log", [1])
    deleted_file = open_sources(["logs"], Settings())[0]
    Path("logs/a.log").unlink()
    assert deleted_file.read_all().is_empty()
    directory.start_following()
    assert directory.views == {"/": 1}


def limit_open_files():
    """Limit the calling process to 256 file descriptors."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))


def write_minute_file(minute):
    """Write a file in `logs` with six views in the minute that starts `minute` minutes after `MONDAY`."""
    lines = (
        json.dumps({"page": "/", "time": format_time(MONDAY + 60 * minute + second)}) for second in range(0, 60, 10)
    )
    Path(f"logs/{minute:04}.jsonl").write_text("".join(f"{line}\n" for line in lines))


def wait_until_closed(process, minute):
    """Wait for the forecast that follows the bucket which ends at `minute`."""

    def is_closed():
        """Return whether that forecast has been written. It fails if the process has exited."""
        assert process.poll() is None, process.log()
        return any(
            forecast["start"] >= format_time(MONDAY + 60 * minute) for forecast in read_output("out", "forecasts")
        )

    wait_until(is_closed, 180)


@pytest.mark.parametrize("arguments", [["logs", "--state", "state"], ["logs/*.jsonl"]])
def test_command_follows_more_files_than_descriptor_limit(pagecast, arguments):
    """The command counts every record of 602 files with a limit of 256 file descriptors."""
    Path("logs").mkdir()
    for minute in range(302):
        write_minute_file(minute)
    process = pagecast.start("run", *arguments, "--follow", "--out", "out", preexec_fn=limit_open_files)
    wait_until_closed(process, 300)
    for minute in range(302, 602):
        write_minute_file(minute)
        Path(f"logs/{minute - 302:04}.jsonl").unlink()
    wait_until_closed(process, 600)
    process.terminate()
    assert process.wait(30) == 0
    assert "Read 3,612 records: 3,612 counted" in process.log()
    assert read_output("out", "alerts") == []
    if "--state" in arguments:
        write_minute_file(602)
        assert "Read 6 records" in pagecast("run", *arguments, "--out", "out", preexec_fn=limit_open_files).stderr
        assert read_state_status(Path("state"))["counted_records"] == 3618
