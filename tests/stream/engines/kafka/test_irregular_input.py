"""Both engines on input topics with skew, idle or added partitions, deleted records and aborted transactions."""

import json
import os
import time

import pytest
from confluent_kafka import Producer, TopicPartition
from kafka import KafkaProducer

from tests.processes import wait_until
from tests.traffic import DAY, HOUR, MINUTE, MONDAY, format_time, make_count_records, make_event_records, write_lines

HOURLY = ("--step", "1h")


def read_medians(deployment, page="/"):
    """Return the one-step median of each forecast of `page`. A partial bucket would change it."""
    return [forecast["median"][0] for forecast in deployment.read_output("forecasts") if forecast["page"] == page]


def test_time_outlier_and_partition_skew_cause_no_late_records(deployment):
    records = make_event_records({"/": [120] * 12})
    deployment.create_topic(3).send_records([{"page": "/outlier", "time": MONDAY + 2 * DAY}], [0])
    deployment.send_records(records[0::2], [0])
    deployment.send_records(records[1::2], [1])
    deployment.start_worker(*HOURLY, env=os.environ | {"PAGECAST_KAFKA_MAX_PARTITION_FETCH_BYTES": "2000"})
    deployment.wait_until_closed(MONDAY + 11 * HOUR)
    assert read_medians(deployment) == [120] * 11
    assert deployment.read_output("rejected") == []


def test_late_views_are_rejected_counted_and_logged(deployment, pagecast):
    records = make_event_records({"/": [100] * 3})
    late = records[70:100] + records[170:200]
    deployment.create_topic(1).send_records([record for record in records if record not in late])
    worker = deployment.start_worker(*HOURLY)
    deployment.wait_until_closed(MONDAY + 2 * HOUR)
    deployment.send_records(late)
    wait_until(lambda: deployment.read_status()["late_views"] == 60)
    assert sum(record["views"] for record in deployment.read_output("rejected")) == 60
    assert "late views              60" in pagecast("status", deployment.url, "--name", deployment.name).stdout
    assert "--lateness " in worker.log()


def test_page_is_summed_across_partitions(deployment):
    deployment.create_topic(4)
    murmur2_producer = KafkaProducer(bootstrap_servers=deployment.address)
    crc32_producer = Producer({"bootstrap.servers": deployment.address})
    for record in make_event_records({"/pricing": [30] * 4}):
        murmur2_producer.send(deployment.topic, json.dumps(record).encode(), b"/pricing")
        crc32_producer.produce(deployment.topic, json.dumps(record), b"/pricing")
    murmur2_producer.close()
    crc32_producer.flush()
    assert sorted(deployment.cluster.get_end_offsets(deployment.topic, [0, 1, 2, 3]).values()) == [0, 0, 120, 120]
    deployment.send_complete_through(MONDAY + 4 * HOUR)
    deployment.start_worker(*HOURLY)
    deployment.wait_until_closed(MONDAY + 4 * HOUR)
    assert read_medians(deployment, "/pricing") == [60] * 4


def test_overlapping_history_causes_no_gap_or_live_alert(deployment, endpoint):
    start_s = int(time.time()) // MINUTE * MINUTE - 100 * MINUTE
    views = [60] * 100
    views[70] = 3000
    records = make_event_records({"/": views}, MINUTE, start_s)
    deployment.create_topic(2).send_records(records[-20 * 60 :])
    deployment.send_complete_through(start_s + 100 * MINUTE)
    history = write_lines("history.jsonl", records[: -10 * 60 - 25])
    deployment.start_worker("--step", "1m", "--history", history, "--webhook", endpoint.url)
    deployment.wait_until_closed(start_s + 100 * MINUTE)
    expected = deployment.run_embedded([*records, {"complete_through": start_s + 100 * MINUTE}], "--step", "1m")
    assert deployment.read_output("impulses") == expected["impulses"]
    assert [alert["live"] for alert in deployment.read_output("alerts")] == [False, False]
    assert deployment.read_output("forecasts")[0]["start"] == format_time(start_s + 89 * MINUTE)
    assert (deployment.read_status()["filtered_records"], deployment.read_output("rejected"), endpoint.accepted) == (
        9 * 60,
        [],
        [],
    )


def test_gap_after_history_is_missing_data(deployment):
    records = make_event_records({"/": [4] * 60})  # So few that an empty hour could be real.
    deployment.create_topic(1).send_records(records[4 * 50 + 2 :])
    deployment.send_complete_through(MONDAY + 60 * HOUR)
    deployment.start_worker(*HOURLY, "--history", write_lines("history.jsonl", records[: 4 * 48 + 1]))
    deployment.wait_until_closed(MONDAY + 60 * HOUR)
    assert set(read_medians(deployment)) == {4}
    assert [(record["time"], record["views"]) for record in deployment.read_output("rejected")] == [
        (format_time(MONDAY + 50 * HOUR), 2)
    ]


def test_open_incident_is_restored_after_sigkill(deployment):
    records = make_count_records({"/": [100] * 50 + [5000] * 4 + [100] * 4})
    short_session = {"PAGECAST_KAFKA_SESSION_TIMEOUT_MS": "6000"}
    deployment.create_topic(1).send_records(records[:52])
    deployment.send_complete_through(MONDAY + 52 * HOUR)
    worker = deployment.start_worker(*HOURLY, env=os.environ | short_session)
    deployment.wait_until_closed(MONDAY + 52 * HOUR)
    worker.kill()
    deployment.send_records(records[52:])
    deployment.send_complete_through(MONDAY + 58 * HOUR)
    deployment.start_worker(*HOURLY)
    deployment.wait_until_closed(MONDAY + 58 * HOUR)
    assert deployment.read_output("alerts") == deployment.run_embedded(records)["alerts"]
    assert [alert["status"] for alert in deployment.read_output("alerts")] == ["firing", "resolved"]


def test_aborted_records_are_skipped_without_blocking_watermark(deployment):
    deployment.create_topic(2)
    producer = Producer({"bootstrap.servers": deployment.address, "transactional.id": deployment.topic})
    producer.init_transactions()
    for views, end_transaction in (100, producer.commit_transaction), (50, producer.abort_transaction):
        producer.begin_transaction()
        for record in make_event_records({"/": [views]}):
            producer.produce(deployment.topic, json.dumps(record), partition=0)
        producer.flush()
        end_transaction()
    deployment.send_records(make_event_records({"/": [0, 100, 100, 100]}), [1])
    deployment.start_worker(*HOURLY)
    deployment.wait_until_closed(MONDAY + 3 * HOUR)
    assert read_medians(deployment) == [100] * 3
    wait_until(lambda: deployment.read_status()["lag"] == 0)


def test_deleted_records_are_missing_data_without_drop(deployment):
    records = make_event_records({"/": [60] * 50, "/b": [40] * 50})
    deployment.create_topic(1).send_records(records[:3050])
    worker = deployment.start_worker(*HOURLY)
    deployment.wait_until_closed(MONDAY + 30 * HOUR)
    worker.terminate()
    assert worker.wait(10) == 0
    deployment.send_records(records[3050:])
    deployment.send_complete_through(MONDAY + 50 * HOUR)
    (deleted,) = deployment.cluster.call_admin("delete_records", [TopicPartition(deployment.topic, 0, 3650)]).values()
    deleted.result()
    worker = deployment.start_worker(*HOURLY)
    deployment.wait_until_closed(MONDAY + 50 * HOUR)
    assert "RECORDS LOST" in worker.log()
    assert (
        set(read_medians(deployment)),
        deployment.read_output("impulses"),
        deployment.read_status()["lost_records"],
    ) == ({60}, [], 600)
    assert sum(record["views"] for record in deployment.read_output("rejected")) == 50 + 50


def test_added_partitions_are_consumed(deployment):
    records = make_event_records({"/": [90] * 10})
    deployment.create_topic(1).send_records(records[:300])
    deployment.start_worker(*HOURLY)
    deployment.wait_until_closed(MONDAY + 3 * HOUR)
    deployment.create_topic(3).send_records(records[300:])
    deployment.send_complete_through(MONDAY + 10 * HOUR)
    deployment.wait_until_closed(MONDAY + 10 * HOUR)
    assert (read_medians(deployment), deployment.read_output("rejected")) == ([90] * 10, [])


@pytest.mark.parametrize("engine", ["kafka"])
def test_recreated_topic_is_read_from_start(deployment):
    records = make_event_records({"/": [60] * 12})
    deployment.create_topic(2).send_records(records[:200])  # It comes back with fewer partitions.
    worker = deployment.start_worker(*HOURLY)
    deployment.wait_until_closed(MONDAY + 3 * HOUR)
    worker.terminate()
    worker.wait(10)
    deployment.cluster.call_admin("delete_topics", [deployment.topic])[deployment.topic].result()
    deployment.partition_count = 0
    deployment.create_topic(1).send_records(records[200:])
    deployment.start_worker(*HOURLY)
    deployment.wait_until_closed(MONDAY + 11 * HOUR)
    assert deployment.read_status()["read_records"] == len(records)
