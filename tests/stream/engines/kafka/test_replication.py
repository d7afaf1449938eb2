"""Both engines on three brokers, whose default replication factor is 1."""

import pytest
from confluent_kafka.admin import ConfigResource, ResourceType

from pagecast.stream.core.errors import ConfigurationError
from pagecast.stream.engines.kafka import topics
from pagecast.stream.engines.kafka.cluster import Cluster
from tests.processes import wait_until
from tests.stream.engines.kafka.deployment import Deployment
from tests.stream.engines.kafka.faults import TAKEOVER_FAULT, Schedule
from tests.stream.engines.kafka.test_access import run_admin_script
from tests.traffic import DAY, make_count_records, write_lines

SCHEDULES = {
    "kafka": [
        TAKEOVER_FAULT,
        "kill the leader of counts",
        "kill the leader of snapshots",
        "kill the model transaction coordinator",
        "kill the count group coordinator",
        "replace a disk",
        "restart the brokers in turn",
    ],
    "faust": [
        "kill the leader of state",
        "kill the leader of counts",
        "kill the leader of snapshots",
        "kill the faust group coordinator",
        "replace a disk",
        "restart the brokers in turn",
    ],
}


def get_replication(deployment):
    """Return the distinct (replication factor, min.insync.replicas) of the name's topics."""
    names = list(map(deployment.cluster.get_prefixed_name, topics.TOPIC_SPECS))
    factors = {name: deployment.cluster.get_replication_factor(name) for name in names}
    replies = deployment.cluster.call_admin(
        "describe_configs", [ConfigResource(ResourceType.TOPIC, name) for name in names]
    )
    return {(factors[topic.name], reply.result()["min.insync.replicas"].value) for topic, reply in replies.items()}


def test_topics_inherit_the_replication_factor_of_an_input_that_is_created_later(three_brokers, pagecast):
    with Deployment(three_brokers.address, pagecast) as deployment:
        worker = deployment.start_worker("--step", "1d")
        wait_until(lambda: "There is no topic" in worker.log())
        pagecast(
            "send",
            write_lines("views.jsonl", make_count_records({"/": [5] * 3}, DAY)),
            deployment.url,
            "--replication-factor",
            3,
        )
        wait_until(lambda: "Reading" in worker.log())
        assert deployment.cluster.get_replication_factor(deployment.topic) == 3
        assert get_replication(deployment) == {(3, "2")}


def test_explicit_replication_factor_overrides_the_input_and_a_lower_one_is_reported(three_brokers, pagecast, caplog):
    deployment = Deployment(three_brokers.address, pagecast).create_topic(1, replication_factor=3)
    with pytest.raises(ConfigurationError, match="Lower --replication-factor"):
        topics.prepare_topics(Cluster(deployment.url, deployment.name, replication_factor=4))
    topics.prepare_topics(Cluster(deployment.url, deployment.name, replication_factor=1))
    assert get_replication(deployment) == {(1, "1")}
    assert "has replication factor" not in caplog.text
    topics.prepare_topics(deployment.cluster)
    for suffix in "state", "counts", "snapshots":
        assert f"{deployment.name}.{suffix} has replication factor 1, not 3" in caplog.text


def test_printed_script_uses_the_replication_factor_of_the_input(three_brokers, pagecast):
    deployment = Deployment(three_brokers.address, pagecast).create_topic(2, replication_factor=3)
    run_admin_script(deployment, with_acls=False)
    assert get_replication(deployment) == {(3, "2")}


def test_broker_faults_leave_all_outputs_equal_to_the_embedded_run(three_brokers, pagecast, engine):
    Schedule(three_brokers, pagecast, engine, seed=41).run_faults(SCHEDULES[engine])
