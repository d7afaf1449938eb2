"""The current code resumes from state that release 0.1.0 wrote, and produces what that release produced from it."""

import json
import lzma
import tarfile
from collections import Counter
from pathlib import Path

import pytest

from tests.compatibility import deployments, forecasters
from tests.compatibility.topics import TopicClient

FIXTURE_DIRECTORY = Path(__file__).with_name("version_1")
# Processors differ in the last bits of float32 arithmetic, which can change the last digit of a rounded value.
FORECAST_TOLERANCE = {"rel": 1e-5, "abs": 0.0011}
SCORECARD_TOLERANCE = {"abs": 0.011}
HISTORY_TOLERANCE = {"rel": 0.005}  # Chart history stores quantized expectations and variances.


def extract_fixture(name, directory):
    """Extract the fixture `name` into `directory`, and return what the released version produced from it."""
    with tarfile.open(FIXTURE_DIRECTORY / f"{name}.tar.xz") as archive:
        archive.extractall(directory)
    return json.loads(lzma.decompress((FIXTURE_DIRECTORY / f"{name}.expected.json.xz").read_bytes()))


def assert_records_match(actual, expected, tolerance=None, ignored=()):
    """Assert that two lists have the same records in the same order. A field added since the release is allowed.

    Args:
        actual: Records from the current code.
        expected: Records from the released version.
        tolerance: Keywords for `pytest.approx`. Without them, numbers must be equal.
        ignored: Names of fields that are not compared.
    """
    assert expected, "The fixture has no such records."
    assert len(actual) == len(expected)
    for actual_record, expected_record in zip(actual, expected, strict=True):
        for field in expected_record.keys() - ignored:
            value = expected_record[field]
            if tolerance and isinstance(value, float | list):
                value = pytest.approx(value, **tolerance)
            assert actual_record[field] == value, f"{field} differs in {expected_record}"


def assert_deployment_matches(actual, expected, directory):
    """Assert that a resumed deployment has the released version's outputs, deliveries and account of records."""
    open_incident = json.loads((directory / "scenario.json").read_text())["open_incident"]
    statuses = [alert["status"] for alert in actual["alerts"] if alert["incident"] == open_incident]
    assert statuses == ["firing", "resolved"]
    for name in deployments.OUTPUT_NAMES:
        assert max(Counter(record["id"] for record in actual[name]).values()) == 1, f"A record in {name} is repeated."

    assert_records_match(actual["forecasts"], expected["forecasts"], FORECAST_TOLERANCE)
    assert_records_match(actual["impulses"], expected["impulses"])
    for name in "alerts", "deliveries":
        assert_records_match(
            *(mask_silence_resolution(result[name]) for result in (actual, expected)), None, {"summary"}
        )
    # The order of rejections from different Kafka partitions is not defined.
    rejected = (sorted(result["rejected"], key=lambda record: record["time"]) for result in (actual, expected))
    assert_records_match(*rejected, ignored={"reason"})

    assert_records_match([actual["account"]], [expected["account"]], ignored={"filtered_by_reason"})
    # A reason may be reworded, but its saved count must then move to the new wording.
    actual_counts = actual["account"]["filtered_by_reason"].values()
    assert sorted(actual_counts) == sorted(expected["account"]["filtered_by_reason"].values())
    lines = [line for name in ("first.jsonl", "second.jsonl") for line in (directory / name).read_text().splitlines()]
    assert actual["account"]["read_records"] == sum("page" in json.loads(line) for line in lines)


def mask_silence_resolution(records):
    """Return alerts or incidents without the time and the views at which a silence resolved.

    Release 0.1.0 gave the wall time of the run and null views. The current code gives the bucket that ended it.
    """
    return [
        record | dict.fromkeys(("time", "until", "views", "expected"))
        if (record["kind"], record["status"]) == ("silence", "resolved")
        else record
        for record in records
    ]


@pytest.mark.parametrize("name", ["forecaster-daily", "forecaster-15m"])
def test_resume_forecaster(name, tmp_path):
    expected = extract_fixture(name, tmp_path)

    actual = forecasters.resume_forecaster(tmp_path)

    for table, rows in expected.items():
        assert_records_match(actual[table], rows, SCORECARD_TOLERANCE if "scorecard" in table else FORECAST_TOLERANCE)


@pytest.mark.parametrize(("name", "follow"), [("state-files", False), ("state-silence", True)])
def test_resume_state_directory(name, follow, pagecast, endpoint, tmp_path):
    expected = extract_fixture(name, tmp_path)

    actual = deployments.resume_embedded(deployments.Deployment(pagecast, endpoint, tmp_path), follow)

    assert_deployment_matches(actual, expected, tmp_path)
    incidents = (mask_silence_resolution(result["incidents"]) for result in (actual, expected))
    assert_records_match(*incidents, ignored={"summary"})
    for page, history in expected["history"].items():
        assert actual["history"][page]["age"] == history["age"]
        assert_records_match(actual["history"][page]["items"], history["items"], HISTORY_TOLERANCE)


@pytest.mark.parametrize("engine", ["kafka", "faust"])
def test_resume_kafka_topics(engine, address, pagecast, endpoint, tmp_path):
    expected = extract_fixture(f"topics-{engine}", tmp_path)
    client = TopicClient(address)
    client.restore_deployment(json.loads((tmp_path / "topics.json").read_text()))

    actual = deployments.resume_kafka(deployments.Deployment(pagecast, endpoint, tmp_path), client, engine)

    assert_deployment_matches(actual, expected, tmp_path)
