"""Write the fixtures in `version_1/`. This runs against commit 290c3e7, the release that defines format version 1.

Check that commit out elsewhere, and install it in its own `.venv` with its own constraints and the `faust` extra:

    python -m tests.compatibility.generate CHECKOUT [FIXTURE...]

Every pagecast process is started with that checkout's interpreter, so the preludes below name the modules of that
commit and must not follow renames. The fixtures record a release: do not regenerate them to make a test pass.
All traffic is simulated.
"""

import argparse
import json
import lzma
import os
import subprocess
import tarfile
import tempfile
import time
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl

from tests.broker import LocalBroker
from tests.compatibility import deployments
from tests.compatibility.topics import TopicClient
from tests.processes import Endpoint, Processes, wait_until

RELEASED_COMMIT = "290c3e7"
FIXTURE_DIRECTORY = Path(__file__).with_name("version_1")
FIXTURE_NAMES = ("forecaster-daily", "forecaster-15m", "state-files", "state-silence", "topics-kafka", "topics-faust")
PAGE_RATES = {"/": 400, "/pricing": 120, "/blog/launch": 60, "/docs/install": 90, "/docs/api": 80, "/docs/faq": 70}

START = datetime(2024, 3, 4, tzinfo=UTC)
STEP = timedelta(minutes=5)
SNAPSHOT_BUCKET = 598  # The last Kafka snapshot is near here. Later buckets are only in `NAME.counts`.
SAVE_BUCKET = 606  # The first input ends in the middle of this bucket. Lateness keeps the one before it open too.
END_BUCKET = 660
# Pages whose path has the prefix, first bucket, end bucket, and the factor on their views.
RESOLVED_SURGE = ("/pricing", 595, 597, 9)
OPEN_DROP = ("/docs/", 603, 610, 0.05)
LATER_SURGE = ("/blog/", 640, 643, 9)

# Only incidents near the wall clock reach a hook, so the first run's clock is moved to the time of its traffic.
CLOCK_PRELUDE = """
import pathlib, time, types
from pagecast.stream import count
count.time = types.SimpleNamespace(time_ns=lambda: time.time_ns() + int(pathlib.Path("clock-offset").read_text()))
"""
SNAPSHOT_PRELUDE = """
from pagecast.stream.kafka import logged
logged.SNAPSHOT_EVERY_S = {interval_s}
logged.LONGEST_REPLAY_S = 3600
"""


def format_bucket(bucket):
    """Return the start of `bucket`, which may be fractional, in RFC 3339."""
    return (START + bucket * STEP).isoformat()


def simulate_lines(first_bucket, end_bucket, anomalies):
    """Return JSON lines for a range of half buckets. A record does not depend on the range that it is in."""
    records = []
    for half in range(round(2 * first_bucket), round(2 * end_bucket)):
        generator = np.random.default_rng(half)
        timestamp = format_bucket(half / 2)
        for page, rate in PAGE_RATES.items():
            factor = np.exp(0.4 * np.sin(2 * np.pi * half / 576))
            for prefix, first, end, anomaly_factor in anomalies:
                if page.startswith(prefix) and first <= half // 2 < end:
                    factor *= anomaly_factor
            records.append({"page": page, "time": timestamp, "views": int(generator.poisson(factor * rate / 2))})
        if half % 50 == 7:
            records.append({"page": "/internal/health", "time": timestamp, "views": 3})  # Filtered.
        if half % 100 == 61:
            records.append({"page": "/", "time": timestamp, "views": -1})  # Rejected.
    return [json.dumps(record).encode() + b"\n" for record in records]


def encode_completion(bucket):
    """Return the line that closes every bucket before `bucket`."""
    return json.dumps({"complete_through": format_bucket(bucket)}).encode() + b"\n"


def set_clock(directory, bucket):
    """Move the wall clock of processes that run `CLOCK_PRELUDE` to the start of `bucket`."""
    offset_ns = int((START + bucket * STEP).timestamp()) * 10**9 - time.time_ns()
    (directory / "clock-offset.partial").write_text(str(offset_ns))
    (directory / "clock-offset.partial").replace(directory / "clock-offset")


def write_scenario(directory, first_lines, second_lines, open_incident):
    """Write the input, the id of the open incident, and how far the resumed run must get."""
    (directory / "first.jsonl").write_bytes(b"".join(first_lines))
    (directory / "second.jsonl").write_bytes(b"".join(second_lines))
    scenario = {"open_incident": open_incident, "closed_before": format_bucket(END_BUCKET)}
    (directory / "scenario.json").write_text(json.dumps(scenario))


def write_archive(name, directory, members):
    """Compress `members` of `directory` into the fixture `name`, without owners or modification times."""

    def clear_metadata(member):
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    with tarfile.open(FIXTURE_DIRECTORY / f"{name}.tar.xz", "w:xz", preset=9) as archive:
        for member in members:
            archive.add(directory / member, member, filter=clear_metadata)


def reject_after_first_incident(webhook):
    """Make `webhook` accept the two alerts of the resolved incident, and answer 503 from then on."""
    webhook.retry_after = "1"
    webhook.statuses = [200, 200] + [503] * 10_000


def wait_for_rejected_alert(webhook):
    """Wait until the open incident's alert has been attempted twice, so its failure is saved, and return its id."""
    wait_until(lambda: len(webhook.requests) >= 4)
    assert [body["data"]["status"] for body in webhook.accepted] == ["firing", "resolved"], webhook.accepted
    alert = json.loads(webhook.requests[-1][2])["data"]
    assert (alert["page"], alert["status"]) == ("/docs/*", "firing"), alert
    return alert["incident"]


def reset_webhook(webhook):
    """Make `webhook` equal to the new one that a test starts."""
    webhook.statuses.clear()
    webhook.accepted.clear()


def generate_forecaster(name, directory, python):
    """Write a `Forecaster.save` fixture, and return the released version's results after more input."""
    if name == "forecaster-daily":
        # Two year boundaries before the save, and one after it.
        settings = {"step": "1d", "holidays": "US"}
        times = pl.date_range(datetime(2021, 10, 1), datetime(2025, 1, 20), eager=True)
        buckets_per_day = 1
        save_index = len(times) - 150
        sale_days = [f"{year}-{month:02}-12" for year in range(2022, 2026) for month in (3, 6, 10)]
        (directory / "events.csv").write_text("name,start\n" + "".join(f"sale,{day}\n" for day in sale_days))
        days = times.dt.to_string().to_numpy()
        calendar_factor = np.where(np.isin(days, sale_days), 2.5, 1.0)
        calendar_factor[times.dt.to_string("%m-%d").is_in(["01-01", "07-04", "12-25"]).to_numpy()] = 0.4
    else:
        # Daylight saving time starts after the save.
        settings = {"step": "15m", "timezone": "Europe/Berlin"}
        limits = (datetime(2024, 3, 10), datetime(2024, 4, 1))
        times = pl.datetime_range(*limits, "15m", time_zone="Europe/Berlin", eager=True)
        buckets_per_day = 96
        save_index = len(times) - 150
        calendar_factor = 1.0
    generator = np.random.default_rng(1)
    day = np.arange(len(times)) / buckets_per_day
    frames = []
    for page_index, (page, rate) in enumerate(PAGE_RATES.items()):
        season = 0.5 * np.sin(2 * np.pi * day) - 0.3 * (day % 7 >= 5) + 0.4 * np.sin(2 * np.pi * day / 365 + page_index)
        rates = rate * calendar_factor * np.exp(season + generator.normal(0, 0.05, len(times)))
        # The last of these impulses is in progress at the save for the first page.
        for start in (*generator.integers(100, len(times), 4), save_index - 1 + 20 * page_index):
            rates[start : start + 3] *= 8
        frames.append(pl.DataFrame({"page": page, "time": times, "views": generator.poisson(rates)}))
    table = pl.concat(frames).sort("time", "page")
    first_row_count = save_index * len(PAGE_RATES) + len(PAGE_RATES) // 2  # Half of the open bucket's pages.
    table[:first_row_count].write_parquet(directory / "first.parquet")
    table[first_row_count:].write_parquet(directory / "second.parquet")
    (directory / "settings.json").write_text(json.dumps(settings))
    subprocess.run([python, "-E", Path(__file__).with_name("forecasters.py")], cwd=directory, check=True)
    write_archive(name, directory, ["forecaster.bin", "second.parquet"])
    return json.loads((directory / "expected.json").read_text())


def generate_state(name, deployment):
    """Write a `--state` fixture, and return the released version's results after more input."""
    directory = deployment.directory
    webhook = deployment.webhook
    follow = name == "state-silence"
    anomalies = [RESOLVED_SURGE, LATER_SURGE] + ([] if follow else [OPEN_DROP])
    first_lines = simulate_lines(0, SAVE_BUCKET + 0.5, anomalies)
    second_lines = simulate_lines(SAVE_BUCKET + 0.5, END_BUCKET + 0.5, anomalies)
    if follow:
        second_lines.append(encode_completion(END_BUCKET))
    set_clock(directory, SAVE_BUCKET + 0.6)
    deployment.append_input(first_lines)
    if follow:
        process = deployment.start_embedded("--follow", prelude=CLOCK_PRELUDE)
        wait_until(lambda: len(webhook.accepted) == 2)
        deployments.wait_for_status(process, closed_before=format_bucket(SAVE_BUCKET - 1))
        set_clock(directory, SAVE_BUCKET + 5)
        wait_until(lambda: len(webhook.accepted) == 3)
        assert webhook.accepted[-1]["data"]["kind"] == "silence", webhook.accepted
        open_incident = webhook.accepted[-1]["data"]["incident"]
    else:
        reject_after_first_incident(webhook)
        process = deployment.start_embedded(prelude=CLOCK_PRELUDE)
        open_incident = wait_for_rejected_alert(webhook)
    deployments.stop_process(process)
    write_scenario(directory, first_lines, second_lines, open_incident)
    write_archive(name, directory, ["scenario.json", "first.jsonl", "second.jsonl", "views.jsonl", "state", "output"])
    reset_webhook(webhook)
    return deployments.resume_embedded(deployment, follow)


def generate_topics(name, deployment, client):
    """Write a Kafka fixture, and return the released version's results after more input on the original broker."""
    directory = deployment.directory
    engine = name.removeprefix("topics-")
    input_topic = deployments.get_input_topic(engine)
    anomalies = [RESOLVED_SURGE, OPEN_DROP, LATER_SURGE]
    snapshot_lines = simulate_lines(0, SNAPSHOT_BUCKET + 0.5, anomalies)
    tail_lines = simulate_lines(SNAPSHOT_BUCKET + 0.5, SAVE_BUCKET + 0.5, anomalies)
    second_lines = [*simulate_lines(SAVE_BUCKET + 0.5, END_BUCKET, anomalies), encode_completion(END_BUCKET)]

    def read_model_state(closed_bucket):
        """Return the last committed model record if it has closed the buckets before `closed_bucket`."""
        values = [json.loads(value) for value in client.read_values(f"{deployments.get_name(engine)}.state") if value]
        models = [value for value in values if isinstance(value, dict) and "position" in value]
        return models[-1] if models and models[-1]["status"]["closed_before"] == format_bucket(closed_bucket) else None

    def has_current_snapshot():
        model = read_model_state(SNAPSHOT_BUCKET - 1)
        return model and len(model["snapshots"]) == 2 and model["snapshots"][0]["counts_offset"] > 0

    client.create_topic(input_topic, deployments.INPUT_PARTITION_COUNT)
    deployments.send_input(client, engine, snapshot_lines)
    reject_after_first_incident(deployment.webhook)
    set_clock(directory, SNAPSHOT_BUCKET + 0.6)
    prelude = CLOCK_PRELUDE + SNAPSHOT_PRELUDE
    process = deployment.start_worker(client.address, engine, prelude=prelude.format(interval_s=1))
    wait_until(lambda: "runs the model" in process.log())
    wait_until(has_current_snapshot)
    deployments.stop_process(process)

    deployments.send_input(client, engine, tail_lines)
    set_clock(directory, SAVE_BUCKET + 0.6)
    process = deployment.start_worker(client.address, engine, prelude=prelude.format(interval_s=3600))
    open_incident = wait_for_rejected_alert(deployment.webhook)
    model = wait_until(lambda: read_model_state(SAVE_BUCKET - 1))
    process.kill()
    process.wait()
    assert model["snapshots"][-1]["counts_offset"] < model["position"][0], "There is no tail of counts to replay."

    dump = client.dump_deployment(deployments.get_name(engine), input_topic)
    (directory / "topics.json").write_text(json.dumps(dump))
    write_scenario(directory, snapshot_lines + tail_lines, second_lines, open_incident)
    write_archive(name, directory, ["scenario.json", "first.jsonl", "second.jsonl", "topics.json"])
    reset_webhook(deployment.webhook)
    return deployments.resume_kafka(deployment, client, engine)


def main():
    """Generate the fixtures named on the command line, or all of them."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("fixtures", nargs="*", choices=FIXTURE_NAMES)
    arguments = parser.parse_args()
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=arguments.checkout, text=True)
    if not commit.startswith(RELEASED_COMMIT):
        parser.error(f"{arguments.checkout} is at commit {commit[:7]}, not {RELEASED_COMMIT}.")
    python = arguments.checkout.absolute() / ".venv" / "bin" / "python"
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    for name in arguments.fixtures or FIXTURE_NAMES:
        with ExitStack() as stack:
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            processes = stack.enter_context(Processes(directory))
            deployment = deployments.Deployment(processes, stack.enter_context(Endpoint()), directory, python)
            if name.startswith("forecaster-"):
                expected = generate_forecaster(name, directory, python)
            elif name.startswith("state-"):
                expected = generate_state(name, deployment)
            else:
                broker = stack.enter_context(LocalBroker(stack.enter_context(tempfile.TemporaryDirectory())))
                expected = generate_topics(name, deployment, TopicClient(broker.address))
        (FIXTURE_DIRECTORY / f"{name}.expected.json.xz").write_bytes(lzma.compress(json.dumps(expected).encode()))
        print(f"Wrote {name}.")


if __name__ == "__main__":
    main()
