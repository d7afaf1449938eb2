"""The embedded engine: its state, its crashes and its live sources."""

import json
import random
import signal
import subprocess
import time
from pathlib import Path

import pytest

from tests.processes import OUTPUTS, read_output, wait_until
from tests.traffic import (
    DAY,
    HOUR,
    MINUTE,
    MONDAY,
    format_time,
    make_count_records,
    make_event_records,
    make_frame,
    simulate_pages,
    write_lines,
)

RUN_ARGUMENTS = ("run", "views.jsonl", "--state", "state", "--out", "out")


def read_files(directory):
    """Return the bytes of each file in `directory` by name, except the lock file."""
    return {path.name: path.read_bytes() for path in Path(directory).iterdir() if path.name != "lock"}


def truncate_to_half(path):
    """Corrupt the file at `path` by removing its second half."""
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def wait_for_forecast(hour):
    """Wait until `out` has a forecast that starts `hour` hours after `MONDAY`."""
    start = format_time(MONDAY + hour * HOUR)
    wait_until(lambda: any(forecast["start"] == start for forecast in read_output("out", "forecasts")))


def test_outputs_after_sigkill_equal_uninterrupted_run(pagecast):
    """Killing and restarting a run at random points leaves byte-identical output files."""
    views = make_frame(simulate_pages(30, 1100, 1))
    Path("views.csv").write_text(views.write_csv() + "/bad,never,1\n")
    arguments = ("run", "views.csv", "--publish-every", "1d")
    pagecast(*arguments, "--out", "reference")
    expected = read_files("reference")
    assert all(expected.values())
    forecasts_path = Path("out/forecasts.jsonl")
    final_size = len(expected["forecasts.jsonl"])
    overrides = {"pagecast.stream.engines.embedded.checkpoints.MIN_CHECKPOINT_INTERVAL_S": 0.01}
    rng = random.Random(1)
    kill_count = 0
    for kill_size in sorted(rng.randrange(final_size) for _ in range(8)):
        process = pagecast.start(*arguments, "--state", "state", "--out", "out", overrides=overrides)
        while process.poll() is None and not (forecasts_path.exists() and forecasts_path.stat().st_size >= kill_size):
            time.sleep(rng.uniform(0, 0.01))
        process.kill()
        kill_count += process.wait() == -signal.SIGKILL
    pagecast(*arguments, "--state", "state", "--out", "out")
    assert kill_count >= 6
    assert read_files("out") == expected


def test_ingested_input_is_skipped(pagecast):
    """Records that the state has are skipped, after an append and under another file name."""
    records = make_event_records(simulate_pages(2, 72, 24, usual=20))
    arguments = ("--step", "1h", "--publish-every", "6h")
    pagecast("run", write_lines("whole.jsonl", records), "--out", "reference", *arguments)
    write_lines("views.jsonl", records[:1000])
    pagecast(*RUN_ARGUMENTS, *arguments)
    write_lines("views.jsonl", records[1000:])
    assert "skipped 1,000" in pagecast(*RUN_ARGUMENTS, *arguments).stderr
    assert "Read 0 records" in pagecast("run", "whole.jsonl", *RUN_ARGUMENTS[2:], *arguments).stderr
    assert read_files("out") == read_files("reference")
    status = json.loads(pagecast("status", "--state", "state", "--json").stdout)
    assert (status["read_records"], status["pages"]) == (len(records), 2)


def test_invalid_run_changes_no_file(pagecast):
    """A different step or a missing source is an error that leaves the state and outputs unchanged."""
    write_lines("views.jsonl", make_event_records({"/": [20] * 5}))
    pagecast(*RUN_ARGUMENTS, "--step", "5m")
    before = (read_files("state"), read_files("out"))
    assert "built with step 5m, not 1h" in pagecast.expect_error(*RUN_ARGUMENTS, "--step", "1h")
    assert "missing.csv" in pagecast.expect_error(*RUN_ARGUMENTS, "missing.csv")
    assert (read_files("state"), read_files("out")) == before


def test_corrupt_snapshot_falls_back_to_older(pagecast):
    """The older snapshot reproduces the outputs. If both are corrupt, the run fails and changes nothing."""
    write_lines("views.jsonl", make_count_records(simulate_pages(3, 100, 1), DAY))
    pagecast(*RUN_ARGUMENTS)
    expected = read_files("out")
    truncate_to_half(max(Path("state").glob("*.snapshot")))
    assert "Continuing from the older snapshot" in pagecast(*RUN_ARGUMENTS).stderr
    assert read_files("out") == expected
    snapshots = list(Path("state").glob("*.snapshot"))
    assert len(snapshots) == 2
    for path in snapshots:
        truncate_to_half(path)
    before = read_files("state")
    assert "is corrupt" in pagecast.expect_error(*RUN_ARGUMENTS)
    assert (read_files("state"), read_files("out")) == (before, expected)


def test_follow_survives_rotation_and_restart(pagecast):
    """Each record is counted once, and a second run cannot use the state meanwhile."""
    records = make_event_records({"/": [60] * 9})
    arguments = (*RUN_ARGUMENTS, "--step", "1h", "--follow")
    write_lines("views.jsonl", records[:130])
    process = pagecast.start(*arguments)
    wait_for_forecast(2)
    assert "Another pagecast" in pagecast.expect_error(*arguments)
    write_lines("views.jsonl", records[130:200]).rename("views.jsonl.1")
    write_lines("views.jsonl", records[200:310])
    wait_for_forecast(5)
    process.terminate()
    assert process.wait(10) == 0
    write_lines("views.jsonl", records[310:])
    pagecast.start(*arguments)
    wait_for_forecast(8)
    forecasts = [forecast for forecast in read_output("out", "forecasts") if forecast["page"] == "/"]
    assert [forecast["median"][0] for forecast in forecasts] == [60] * 8
    assert read_output("out", "rejected") == []


def test_open_pipe_is_live(pagecast):
    """Alerts are written while standard input is open, and closing it closes the last bucket."""
    process = pagecast.start("run", "-", "--out", "out", stdin=subprocess.PIPE, text=True)
    process.stdin.writelines(
        json.dumps(record) + "\n" for record in make_count_records({"/": [100] * 60 + [900] + [100] * 9})
    )
    process.stdin.flush()
    wait_until(lambda: len(read_output("out", "alerts")) == 2)
    process.stdin.close()
    assert process.wait(30) == 0
    assert read_output("out", "forecasts")[-1]["start"] == format_time(MONDAY + 70 * HOUR)


def test_output_directory_is_locked(pagecast):
    """A second run on the same `--out` fails, and does not truncate the first one's files."""
    write_lines("views.jsonl", make_count_records({"/": [100] * 9}))
    pagecast.start("run", "views.jsonl", "--follow", "--out", "out")
    before = wait_until(lambda: read_output("out", "forecasts"))
    assert "Another pagecast is writing to out" in pagecast.expect_error("run", "views.jsonl", "--out", "out")
    assert read_output("out", "forecasts")[: len(before)] == before


@pytest.mark.parametrize(("statuses", "delivered_count"), [([], 2), ([500, 429], 2), ([400], 2), ([200, 410], 1)])
def test_live_alerts_are_delivered_once_before_exit(pagecast, endpoint, statuses, delivered_count):
    """A 500, 429 or 400 is retried, a 410 drops its alert, and a second run sends nothing again."""
    views = [100] * 200
    views[50] = 5000
    views[190] = 5000
    start_s = int(time.time()) // MINUTE * MINUTE - 200 * MINUTE
    write_lines("views.jsonl", make_count_records({"/": views}, MINUTE, start_s))
    endpoint.statuses += statuses
    logs = [pagecast(*RUN_ARGUMENTS, "--webhook", endpoint.url).stderr for _ in range(2)]
    assert [body["data"] for body in endpoint.accepted] == read_output("out", "alerts")[-2:][:delivered_count]
    assert "secret-token" not in "".join(logs)


def test_outputs_have_documented_fields(pagecast):
    """A default run writes all four outputs, with their fields in order and a 28-day horizon."""
    write_lines(
        "views.jsonl", [*make_count_records({"/a": [100] * 30 + [900], "/b": [5000] * 31}, DAY), {"page": "/a"}]
    )
    pagecast("run", "views.jsonl")
    assert {name: " ".join(read_output("pagecast-out", name)[0]) for name in OUTPUTS} == {
        "forecasts": "id page start step model level median mean lower upper",
        "impulses": "id page time kind status views expected score",
        "alerts": "id incident status kind page time views expected summary live since",
        "rejected": "id reason source page time views",
    }
    assert [len(forecast["median"]) for forecast in read_output("pagecast-out", "forecasts")] == [28] * 3


def test_overlapping_exports_are_counted_once(pagecast):
    """Overlapping exports in reverse time order give the outputs of one run over all records."""
    records = make_event_records({"/a": [120] * 30, "/b": [60] * 30})
    arguments = ("--step", "1h", "--publish-every", "1h")
    pagecast("run", write_lines("whole.jsonl", records), "--out", "reference", *arguments)
    for name, window in ("first", records[:3751]), ("second", records[:4500]), ("rolling", records[2000:]):
        pagecast("run", write_lines(f"{name}.jsonl", window[::-1]), *RUN_ARGUMENTS[2:], *arguments)
    assert read_files("out") == read_files("reference")


def test_corrupt_hook_state_is_named(pagecast, endpoint):
    path = write_lines("views.jsonl", make_count_records({"/": [5] * 9}))
    arguments = "run", path, "--state", "state", "--webhook", endpoint.url
    pagecast(*arguments)
    Path("state/hook-webhook.json").write_bytes(b"")
    assert "hook-webhook.json is corrupt" in pagecast.expect_error(*arguments)
    Path("state/hook-webhook.json").unlink()
    pagecast(*arguments)


def test_follow_waits_on_an_empty_directory(pagecast):
    Path("logs").mkdir()
    process = pagecast.start("run", "logs", "--follow", "--step", "1h", "--state", "state", "--out", "out")
    wait_until(lambda: "no files in logs yet" in process.log())
    write_lines("logs/views.jsonl", make_count_records({"/": [5] * 30}))
    assert wait_until(lambda: read_output("out", "forecasts"))[-1]["median"][0] == 5
