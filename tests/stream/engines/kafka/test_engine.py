"""Both engines on a real broker."""

import json
import signal
import time

import pytest
from kafka import KafkaProducer

from tests.broker import find_free_ports
from tests.processes import Endpoint, wait_until
from tests.stream.engines.kafka.deployment import index_by_id
from tests.traffic import (
    DAY,
    HOUR,
    MINUTE,
    MONDAY,
    format_time,
    make_count_records,
    make_event_records,
    simulate_pages,
    write_lines,
)

EVERY_6H = ("--step", "1h", "--publish-every", "6h")


def test_outputs_equal_embedded_engine(deployment):
    records = make_event_records(simulate_pages(4, 5 * 24, 24, usual=30))
    deployment.create_topic(3).send_records(records)
    deployment.send_complete_through(MONDAY + 5 * DAY)
    deployment.start_worker(*EVERY_6H)
    expected = deployment.run_embedded([*records, {"complete_through": MONDAY + 5 * DAY}], *EVERY_6H)
    assert len(expected["impulses"]) > 10
    deployment.wait_until_closed(MONDAY + 5 * DAY)
    deployment.assert_published(expected)
    assert all(
        message.key.decode() == json.loads(message.value)["page"] for message in deployment.read_messages("forecasts")
    )
    assert deployment.read_messages("forecasts")[0].timestamp > 1000 * (
        time.time() - HOUR
    )  # or retention would take it at once


def test_step_is_inferred_from_sent_records(deployment, pagecast):
    records = make_count_records(simulate_pages(3, 60, 1), DAY)
    worker = deployment.start_worker()
    wait_until(lambda: "There is no topic" in worker.log())
    pagecast("send", write_lines("views.jsonl", records[::-1]), deployment.url)
    deployment.wait_until_closed(MONDAY + 60 * DAY)
    newest = {forecast["page"]: forecast for forecast in deployment.read_output("forecasts")}
    assert index_by_id(newest.values()) == index_by_id(deployment.run_embedded(records)["forecasts"])
    assert "step                    1d" in pagecast("status", deployment.url, "--name", deployment.name).stdout


def test_worker_resumes_after_restart(deployment):
    records = make_count_records(simulate_pages(5, 10 * 24, 24))
    deployment.create_topic(2).send_records(records[:700])
    worker = deployment.start_worker(*EVERY_6H)
    deployment.wait_until_closed(MONDAY + 5 * DAY)
    worker.send_signal(signal.SIGTERM)
    assert worker.wait(10) == 0
    assert "in time" not in worker.log()
    deployment.send_records(records[700:])
    deployment.send_complete_through(MONDAY + 10 * DAY)
    deployment.start_worker(*EVERY_6H)
    deployment.wait_until_closed(MONDAY + 10 * DAY)
    deployment.assert_published(deployment.run_embedded(records, *EVERY_6H))
    assert "built with step 1h, not 5m" in deployment.pagecast.expect_error(
        "run", deployment.url, "--name", deployment.name, "--step", "5m"
    )


def test_invalid_records_are_rejected_individually(deployment):
    invalid = [b"\xff not json", b"", b'{"page": 3}', b'{"page": "/a?user=ann", "time": "01/02/2024"}', b"[1]"]
    valid = make_event_records({"/a": [40] * 6})
    deployment.create_topic(1).send_records(valid[:100] + invalid + valid[100:])
    deployment.send_complete_through(MONDAY + 6 * HOUR)
    deployment.start_worker("--step", "1h")
    deployment.wait_until_closed(MONDAY + 6 * HOUR)
    rejected = deployment.read_output("rejected")
    assert [record["source"]["offsets"][0] for record in rejected] == [100, 101, 102, 103, 104]
    assert "ann" not in json.dumps(rejected)
    assert deployment.read_output("forecasts")[-1]["median"][0] == 40
    assert deployment.read_status().items() >= {"read_records": 245, "rejected_records": 5, "lag": 0}.items()


def test_missing_time_defaults_to_kafka_timestamp(deployment):
    deployment.create_topic(1)
    producer = KafkaProducer(bootstrap_servers=deployment.address)
    start_s = int(time.time()) // HOUR * HOUR - HOUR
    for second in range(0, 10 * MINUTE, 5):
        producer.send(deployment.topic, b'{"page": "/"}', timestamp_ms=1000 * (start_s + second))
    producer.close()
    deployment.send_complete_through(start_s + 10 * MINUTE)
    deployment.start_worker()
    deployment.wait_until_closed(start_s + 10 * MINUTE)
    forecast = deployment.read_output("forecasts")[-1]
    assert (forecast["start"], forecast["median"][0]) == (format_time(start_s + 10 * MINUTE), 60)


@pytest.mark.parametrize("engine", ["kafka"])
def test_existing_topic_config_is_corrected(deployment):
    with deployment.open_admin_client() as admin:
        admin.create_topics(
            {
                f"{deployment.name}.{suffix}": {"num_partitions": 1, "replication_factor": 1}
                for suffix in ("forecasts", "counts")
            }
        )
    worker = deployment.create_topic(1).start_worker("--step", "1h")
    wait_until(lambda: "runs the model" in worker.log())
    assert "forecasts needs cleanup.policy=compact. It is set now." in worker.log()
    assert "counts needs retention.ms=-1. It is set now." in worker.log()


def test_live_alerts_reach_the_webhook_in_order(deployment, endpoint):
    start_s = int(time.time()) // MINUTE * MINUTE - 200 * MINUTE
    views = [100] * 200
    views[50] = 5000  # This one is too old to be live.
    views[190] = 5000
    deployment.create_topic(1).send_records(make_count_records({"/a": views}, MINUTE, start_s))
    deployment.send_complete_through(start_s + 200 * MINUTE)
    endpoint.statuses += [503, 429]
    with Endpoint() as rejecting_endpoint:
        rejecting_endpoint.statuses += [404, 404]
        unreachable_url = f"http://127.0.0.1:{find_free_ports(1)[0]}"
        worker = deployment.start_worker(
            "--webhook", endpoint.url, "--slack", rejecting_endpoint.url, "--alertmanager", unreachable_url
        )
        wait_until(lambda: len(endpoint.accepted) == len(rejecting_endpoint.requests) == 2)
    alerts = deployment.read_output("alerts")
    assert [alert["live"] for alert in alerts] == [False, False, True, True]
    assert [body["data"] for body in endpoint.accepted] == alerts[2:]
    assert "secret-token" not in worker.log()
    wait_until(lambda: deployment.read_status()["refused_alerts"] == 2)


def test_unreachable_broker_reports_one_error(pagecast):
    (port,) = find_free_ports(1)
    message = pagecast.expect_error("run", f"kafka://127.0.0.1:{port}/views")
    assert f"Cannot connect to Kafka at 127.0.0.1:{port}" in message
    assert "refused" in message
