"""A deployment with committed state never restarts empty: an invalid reply is retried, and lost state is refused."""

import json
from contextlib import closing
from types import SimpleNamespace

import pytest
from confluent_kafka import OFFSET_INVALID, KafkaError, KafkaException, TopicPartition

from pagecast.stream.core.errors import CorruptStateError, IncompatibleStateError
from pagecast.stream.engines.kafka import clients, topics
from pagecast.stream.engines.kafka import cluster as cluster_module
from pagecast.stream.engines.kafka.cluster import UNKNOWN_TOPIC_ID, Cluster, is_same_topic
from pagecast.stream.engines.kafka.offsets import extract_offsets
from pagecast.stream.engines.kafka.recovery import check_name_is_unused, load_count_state, restore_model
from pagecast.stream.engines.kafka.state_topic import DeploymentState, PartitionRecord
from pagecast.stream.engines.kafka.status import read_status
from pagecast.stream.engines.kafka.transactions import Transactions
from tests.processes import wait_until
from tests.stream.engines.kafka.deployment import Deployment, create_prelude
from tests.stream.engines.kafka.unreliable_clients import create_future
from tests.traffic import DAY, MONDAY, make_count_records, simulate_pages

FLAGS = ("--step", "1d", "--publish-every", "5d")
RECORDS = make_count_records(simulate_pages(3, 60, 1), DAY)
UNRELIABLE_CLIENTS = create_prelude("unreliable_clients", "install_clients()")
SETTINGS_VALUE = b'{"version": 1, "meaning": {}, "cutoff_s": -1}'


def encode_model_record(counts_offset):
    """Return a minimal stored `ModelRecord` at `counts_offset`."""
    return json.dumps({"position": [counts_offset, 0, 0], "snapshots": [], "status": {}, "refused": {}}).encode()


def run_first_half(deployment):
    """Run a worker on the first 30 days of `RECORDS`, and stop it gracefully."""
    deployment.create_topic(1).send_records([*RECORDS[:90], {"complete_through": MONDAY + 30 * DAY}])
    worker = deployment.start_worker(*FLAGS)
    deployment.wait_until_closed(MONDAY + 30 * DAY)
    worker.terminate()
    assert worker.wait(15) == 0


def write_record(deployment, suffix, key, value):
    """Write one record to the topic `NAME.suffix`, and wait for its acknowledgement."""
    producer = deployment.cluster.create_producer()
    producer.produce(deployment.cluster.get_prefixed_name(suffix), value, key)
    assert producer.flush(30) == 0


def delete_topics(deployment, *suffixes):
    """Delete the topics `NAME.suffix`, and wait until the broker no longer lists them."""
    names = list(map(deployment.cluster.get_prefixed_name, suffixes))
    for reply in deployment.cluster.call_admin("delete_topics", names).values():
        reply.result()
    wait_until(lambda: not any(map(deployment.cluster.find_partition_count, names)))


def commit_group_offset(deployment, group, topic, offset):
    """Commit `offset` in partition 0 of `topic` for the group `NAME.group`."""
    with closing(deployment.cluster.create_consumer(group)) as consumer:
        consumer.commit(offsets=[TopicPartition(topic, 0, offset)], asynchronous=False)


def assert_worker_refuses(deployment, message):
    """Assert that a new worker exits with status 2, and logs `message` without a traceback."""
    worker = deployment.start_worker(*FLAGS)
    assert worker.wait(120) == 2
    assert message in worker.log()
    assert "Traceback" not in worker.log()


@pytest.fixture
def empty_deployment(address, pagecast):
    """A name that has its topics, and no records."""
    deployment = Deployment(address, pagecast).create_topic(1)
    topics.prepare_topics(deployment.cluster)
    return deployment


def create_scripted_cluster(monkeypatch, offsets):
    """Return a `Cluster` whose offset queries get `offsets` in turn, and then the last one."""

    def list_offsets(partitions, **_):
        """Return the next scripted offset for each of `partitions`."""
        offset = offsets.pop(0) if len(offsets) > 1 else offsets[0]
        return {partition: create_future(SimpleNamespace(offset=offset)) for partition in partitions}

    monkeypatch.setattr(clients, "AdminClient", lambda _: SimpleNamespace(list_offsets=list_offsets))
    monkeypatch.setattr(cluster_module, "RETRY_BACKOFF_S", 0.001)
    return Cluster("kafka://127.0.0.1:1/views")


@pytest.mark.parametrize("sentinel", [OFFSET_INVALID, -1])
def test_sentinel_offset_is_retried_and_never_returned(monkeypatch, sentinel):
    assert create_scripted_cluster(monkeypatch, [sentinel, sentinel, 7]).get_end_offsets("views", [0]) == {0: 7}
    with pytest.raises(KafkaException, match="returned no offset"):
        create_scripted_cluster(monkeypatch, [sentinel]).get_end_offsets("views", [0], timeout_s=0.05)


def test_low_end_offset_is_returned_only_if_it_persists(monkeypatch):
    assert create_scripted_cluster(monkeypatch, [3, 3, 9]).confirm_end_offsets("views", {0: 8}) == {0: 9}
    monkeypatch.setattr(cluster_module, "CONFIRMATION_S", 0.05)
    assert create_scripted_cluster(monkeypatch, [3]).confirm_end_offsets("views", {0: 8}) == {0: 3}


def test_partition_error_is_not_read_as_an_absent_offset():
    def create_reply(partition, offset, error=None):
        """Return a stand-in for a `TopicPartition` in a consumer's reply."""
        return SimpleNamespace(partition=partition, offset=offset, error=error)

    assert extract_offsets([create_reply(0, OFFSET_INVALID), create_reply(1, 0)], [0, 1]) == {1: 0}
    for replies in [create_reply(0, OFFSET_INVALID, KafkaError(KafkaError.NOT_COORDINATOR))], []:
        with pytest.raises(KafkaException):
            extract_offsets(replies, [0])


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ({b"settings": b'{"version": 2}', b"model": b"{}"}, "has format version 2, not 1"),
        ({b"count/0": b'{"offset": "5", "step": {}}'}, "The record 'count/0' of shop.state"),
    ],
)
def test_incompatible_state_record_is_refused(records, message):
    with pytest.raises(IncompatibleStateError, match=message):
        DeploymentState.from_records(records, "shop")


def test_unknown_topic_id_does_not_mean_a_recreated_topic():
    assert is_same_topic(UNKNOWN_TOPIC_ID, "first")
    assert not is_same_topic("first", "second")


def test_restart_with_corrupted_replies_equals_the_embedded_run(deployment):
    run_first_half(deployment)
    deployment.send_records([*RECORDS[90:], {"complete_through": MONDAY + 60 * DAY}])
    worker = deployment.start_worker(*FLAGS, prelude=UNRELIABLE_CLIENTS)
    deployment.wait_until_closed(MONDAY + 60 * DAY, timeout_s=180)
    deployment.assert_published(deployment.run_embedded(RECORDS, *FLAGS))
    assert "RECORDS LOST" not in worker.log()
    assert "failed during start-up" in worker.log()
    corrupted = {path.name.split()[1] for path in deployment.pagecast.directory.glob("corrupted *")}
    assert corrupted == {"offset", "metadata", "topic_id", "end"}


def test_worker_refuses_lost_state(deployment):
    run_first_half(deployment)
    forecasts = deployment.read_output("forecasts")
    for key in "model", *deployment.read_state().models_by_snapshot:
        write_record(deployment, "state", key, None)
    deployment.send_records(RECORDS[90:120])
    assert_worker_refuses(deployment, "has lost the key 'model'")
    delete_topics(deployment, "counts")
    assert_worker_refuses(deployment, "counts has lost records")
    delete_topics(deployment, "state")
    assert_worker_refuses(deployment, "has lost the key 'settings'")
    with pytest.raises(CorruptStateError, match="has lost the key 'settings'"):
        read_status(deployment.cluster)
    assert deployment.read_output("forecasts") == forecasts


@pytest.mark.parametrize("evidence", ["counts", "snapshots", "forecasts", "state", "group"])
def test_each_kind_of_evidence_prevents_a_first_start(empty_deployment, evidence):
    check_name_is_unused(empty_deployment.cluster)
    if evidence == "group":
        commit_group_offset(empty_deployment, "count", empty_deployment.topic, 5)
    else:
        write_record(empty_deployment, evidence, "model", encode_model_record(0))
    with pytest.raises(CorruptStateError, match="has lost the key 'settings'"):
        check_name_is_unused(empty_deployment.cluster)


def test_aborted_first_start_is_no_evidence(empty_deployment):
    transactions = Transactions(empty_deployment.cluster, "founder", 60)
    transactions.send_record("counts", None, b"history")
    wait_until(
        lambda: empty_deployment.cluster.get_end_offsets(empty_deployment.cluster.get_prefixed_name("counts"), [0])[0]
    )
    Transactions(empty_deployment.cluster, "founder", 60)  # This aborts the transaction.
    check_name_is_unused(empty_deployment.cluster)


def test_count_position_behind_the_group_offset_is_refused(empty_deployment):
    write_record(empty_deployment, "state", "settings", SETTINGS_VALUE)
    commit_group_offset(empty_deployment, "count", empty_deployment.topic, 5)
    with closing(empty_deployment.cluster.create_consumer("count")) as consumer:
        with pytest.raises(CorruptStateError, match="has lost the key 'count/0'"):
            load_count_state(empty_deployment.cluster, consumer, [0])
        write_record(empty_deployment, "state", "count/0", b'{"offset": 4, "step": {}}')
        with pytest.raises(CorruptStateError, match="has offset 4 for count/0"):
            load_count_state(empty_deployment.cluster, consumer, [0])
        write_record(empty_deployment, "state", "count/0", b'{"offset": 5, "step": {}}')
        assert load_count_state(empty_deployment.cluster, consumer, [0]).partitions == {0: PartitionRecord(5, {})}


def test_snapshot_trimmed_by_another_worker_is_a_transient_error(empty_deployment):
    write_record(empty_deployment, "state", "settings", SETTINGS_VALUE)
    write_record(empty_deployment, "state", "model", encode_model_record(1))

    def restore_after_trim(_):
        """Fail like a restore whose snapshot another worker has trimmed after a newer commit."""
        write_record(empty_deployment, "state", "model", encode_model_record(2))
        raise CorruptStateError("The snapshot is gone.")

    with pytest.raises(KafkaException, match="Another worker"):
        restore_model(empty_deployment.cluster, None, restore_after_trim)
    with pytest.raises(CorruptStateError):  # The state no longer changes, so the loss is real.
        restore_model(empty_deployment.cluster, None, restore_after_trim)
