"""The status of a deployment on Kafka, from what its workers have committed."""

from collections import Counter
from typing import Any

from confluent_kafka import KafkaError, KafkaException

from pagecast.stream.core.clock import get_wall_time_ms
from pagecast.stream.core.errors import ConfigurationError
from pagecast.stream.core.record_stats import RecordStats
from pagecast.stream.engines.kafka.cluster import INTERNAL_PARTITION, Cluster
from pagecast.stream.engines.kafka.errors import get_error_code
from pagecast.stream.engines.kafka.recovery import check_name_is_unused
from pagecast.stream.engines.kafka.state_topic import (
    DeploymentState,
    ModelPosition,
    ModelRecord,
    parse_hook_name,
    read_state,
)
from pagecast.stream.hooks.delivery import summarize_delivery_stats

_UNKNOWN_TOPIC_TIMEOUT_S = 1
_INITIAL_MODEL = ModelRecord(ModelPosition(0, 0, 0), manifests=[], status={}, late_record_counts={})


def read_status(cluster: Cluster) -> dict[str, Any]:
    """Connect, and return the fields that `pagecast status` prints. It writes nothing to the broker.

    Raises:
        BrokerError: The broker is unreachable, or a request failed.
        ConfigurationError: No worker has run under the cluster's name.
        CorruptStateError: A worker has run, and the stored settings are lost.
        IncompatibleStateError: The state has another format version, or a record does not match its type.
    """
    cluster.connect()
    try:
        state = read_state(cluster, use_barrier=False) if _has_state_topic(cluster) else DeploymentState()
        if not state.settings:
            check_name_is_unused(cluster, read_only=True)
            raise ConfigurationError(
                f"Nothing has run under the name {cluster.name} at {cluster.servers}. Check --name."
            )
        return compute_status(cluster, state)
    except KafkaException as error:
        raise cluster.create_broker_error(error) from None


def compute_status(cluster: Cluster, state: DeploymentState) -> dict[str, Any]:
    """Return the status fields for `state`, which must have settings. The lags take offset queries to the broker.

    Raises:
        KafkaException: A query failed.
    """
    assert state.settings
    topic = state.settings.immutable_settings["topic"]
    partitions = list(range(cluster.get_partition_count(topic)))
    start_offsets = cluster.get_start_offsets(topic, partitions)
    end_offsets = cluster.get_end_offsets(topic, partitions)
    (counts_end,) = cluster.get_end_offsets(cluster.get_prefixed_name("counts"), [INTERNAL_PARTITION]).values()
    model = state.model or _INITIAL_MODEL
    count_states = [record.decode_count_state() for record in state.partitions.values()]
    record_counts = Counter(model.late_record_counts)
    for count_state in count_states:
        record_counts += Counter(count_state.record_counts)
    lags = [
        max(end_offsets[partition] - max(state.get_input_offset(partition), start_offsets[partition]), 0)
        for partition in partitions
    ]
    snapshot_ages_s = [(get_wall_time_ms() - manifest.written_at_ms) // 1000 for manifest in model.manifests]
    return {
        **state.settings.immutable_settings,
        "lag": sum(lags),
        "lag_by_partition": lags,
        "model_lag": max(counts_end - model.position.counts_offset - 1, 0),  # The last offset is a commit marker.
        **model.status,
        **RecordStats.from_counts(record_counts).to_status(),
        "lost_records": sum(count_state.lost_record_count for count_state in count_states),
        **summarize_delivery_stats((parse_hook_name(key), hook_state) for key, hook_state in state.hooks.items()),
        "snapshot_age_s": min(snapshot_ages_s, default=None),
    }


def _has_state_topic(cluster: Cluster) -> bool:
    """Return whether `NAME.state` exists. A broker that has just restarted may not know it, so "no" is retried.

    Any error other than an unknown topic raises `KafkaException`.
    """
    try:
        cluster.get_partition_count(cluster.get_prefixed_name("state"), timeout_s=_UNKNOWN_TOPIC_TIMEOUT_S)
    except KafkaException as error:
        if get_error_code(error) != KafkaError.UNKNOWN_TOPIC_OR_PART:
            raise
        return False
    return True
