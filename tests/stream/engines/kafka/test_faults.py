"""Both engines under injected faults in workers, in one broker and in Faust."""

import os
import signal

import pytest

from tests.processes import wait_until
from tests.stream.engines.kafka.deployment import Deployment, create_prelude
from tests.stream.engines.kafka.faults import Schedule
from tests.traffic import DAY, MONDAY, make_count_records, simulate_pages


@pytest.mark.parametrize(
    ("engine", "faults"),
    [
        (
            "kafka",
            ["kill before the count commit", "freeze before the model offsets", "kill in a snapshot", "join", "leave"],
        ),
        ("kafka", ["kill in a year-boundary refit", "restart the broker", "freeze before the count offsets", "kill"]),
        ("kafka", ["hang in the model offsets"]),
        ("faust", ["kill after sending", "kill in a snapshot", "join", "kill"]),
    ],
)
def test_fault_schedule_preserves_outputs(local_broker, pagecast, engine, faults):
    Schedule(local_broker, pagecast, engine, seed=len(faults)).run_faults(faults)


def test_shutdown_is_bounded_while_broker_is_down(local_broker, pagecast):
    deployments = [Deployment(local_broker.address, pagecast, engine).create_topic(1) for engine in ("kafka", "faust")]
    workers = [deployment.start_worker("--step", "1h") for deployment in deployments]
    wait_until(lambda: all("runs the model" in worker.log() for worker in workers))
    local_broker.kill()
    try:
        for worker in workers:
            worker.terminate()
        wait_until(lambda: [worker.poll() for worker in workers] == [0, 0], timeout_s=15)
    finally:
        local_broker.start()


def test_faust_engine_recovers_from_faust_failures(local_broker, pagecast):
    """Its recovery of the table waits for a record that never comes, and later it fails an assertion."""
    deployment = Deployment(local_broker.address, pagecast, "faust").create_topic(1)
    records = make_count_records(simulate_pages(3, 60, 1), DAY)
    flags = ("--step", "1d", "--publish-every", "5d")
    worker = deployment.start_worker(*flags, prelude=create_prelude("fault_injection", "install_faust_faults()"))
    deployment.send_records([*records[:90], {"complete_through": MONDAY + 30 * DAY}])
    deployment.wait_until_closed(MONDAY + 30 * DAY)
    (pagecast.directory / "fail the commit").touch()
    deployment.send_records(records[90:120])
    wait_until(lambda: "Faust failed" in worker.log() or worker.poll() is not None)
    assert (pagecast.directory / "stopped").exists()
    deployment.send_records([*records[120:], {"complete_through": MONDAY + 60 * DAY}])
    deployment.wait_until_closed(MONDAY + 60 * DAY)
    deployment.assert_published(deployment.run_embedded(records, *flags))


def test_zombie_worker_preserves_outputs_after_successor_exits(local_broker, pagecast, engine):
    deployment = Deployment(local_broker.address, pagecast, engine).create_topic(1)
    records = make_count_records(simulate_pages(3, 100, 1), DAY)
    flags = ("--step", "1d", "--publish-every", "5d")
    environment = os.environ | {"PAGECAST_KAFKA_SESSION_TIMEOUT_MS": "3000"}
    frequent_snapshots = {"pagecast.stream.engines.kafka.log_replay.MAX_REPLAY_S": 0.001}

    def send_days(first_day, last_day):
        """Send the days from `first_day` up to `last_day`, five at a time, and wait until each batch is closed."""
        for day in range(first_day, last_day, 5):
            deployment.send_records([*records[3 * day : 3 * day + 15], {"complete_through": MONDAY + (day + 5) * DAY}])
            deployment.wait_until_closed(MONDAY + (day + 5) * DAY)

    frozen_worker = deployment.start_worker(*flags, env=environment, overrides=frequent_snapshots)
    send_days(0, 10)
    frozen_worker.send_signal(signal.SIGSTOP)
    successor = deployment.start_worker(*flags, env=environment, overrides=frequent_snapshots)
    send_days(10, 80)
    successor.terminate()
    successor.wait(10)
    frozen_worker.send_signal(signal.SIGCONT)
    send_days(80, 100)
    deployment.assert_published(deployment.run_embedded(records, *flags))
