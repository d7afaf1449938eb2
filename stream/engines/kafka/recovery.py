"""Loading `NAME.state` for a task that takes over, with the checks that keep a deployment from restarting empty.

A missing key means "never committed" only if nothing else on the cluster contradicts it. The evidence is always read
before the state. Another worker's progress can then only make the state newer than the evidence, never older.
"""

from collections.abc import Callable
from contextlib import closing

from confluent_kafka import Consumer

from pagecast.stream.core.errors import CorruptStateError
from pagecast.stream.engines.kafka.cluster import INTERNAL_PARTITION, Cluster
from pagecast.stream.engines.kafka.errors import create_transient_error
from pagecast.stream.engines.kafka.offsets import get_committed_offsets
from pagecast.stream.engines.kafka.state_topic import (
    MODEL_KEY,
    SETTINGS_KEY,
    DeploymentState,
    format_partition_key,
    read_state,
)

_MODEL_OUTPUTS = ("forecasts", "impulses", "alerts")


def load_state(cluster: Cluster) -> DeploymentState:
    """Return the committed state of an initialized deployment, after any open transaction has ended.

    It writes a barrier record to `NAME.state`.

    Raises:
        CorruptStateError: `NAME.state` has lost its settings.
        KafkaException: The state cannot be read at present.
        IncompatibleStateError: The state has another format version, or a record does not match its type.
    """
    state = read_state(cluster)
    if not state.settings:
        raise _create_lost_state_error(cluster, SETTINGS_KEY, "this worker has read them before")
    return state


def load_count_state(cluster: Cluster, consumer: Consumer, partitions: list[int]) -> DeploymentState:
    """Return `load_state(cluster)`. Raise `CorruptStateError` if one of `partitions` is behind `consumer`'s group."""
    group_offsets = get_committed_offsets(consumer, cluster.topic, partitions)
    state = load_state(cluster)
    for partition, group_offset in group_offsets.items():
        stored_offset = state.partitions[partition].offset if partition in state.partitions else None
        _check_group_offset(cluster, "count", group_offset, format_partition_key(partition), stored_offset)
    return state


def restore_model[T](cluster: Cluster, consumer: Consumer | None, restore: Callable[[DeploymentState], T]) -> T:
    """Load the state, check that the model's record is not lost, and return `restore(state)`.

    Args:
        cluster: The deployment's cluster.
        consumer: A member of the group `NAME.model`, or None if the engine commits no offsets with its state.
        restore: Builds the model from the state.

    Raises:
        CorruptStateError: The model's record, snapshots or log are lost.
        KafkaException: A transient failure, which includes another worker trimming the snapshots during `restore`.
    """
    group_offsets = {}
    if consumer is not None:
        group_offsets = get_committed_offsets(consumer, cluster.get_prefixed_name("counts"), [INTERNAL_PARTITION])
    state = load_state(cluster)
    evidence = None if state.model else _find_model_evidence(cluster)
    if evidence:
        state = load_state(cluster)
        if not state.model:
            raise _create_lost_state_error(cluster, MODEL_KEY, evidence)
    if group_offsets:
        stored_offset = state.model.position.counts_offset if state.model else None
        _check_group_offset(cluster, "model", group_offsets[INTERNAL_PARTITION], MODEL_KEY, stored_offset)
    try:
        return restore(state)
    except CorruptStateError:
        if load_state(cluster).model != state.model:
            raise create_transient_error("Another worker committed the model during the restore.") from None
        raise


def check_name_is_unused(cluster: Cluster, read_only: bool = False) -> None:
    """Check that a deployment whose settings were not found has never committed anything.

    It also returns normally if the settings have been committed in the meantime.

    Args:
        cluster: The deployment's cluster.
        read_only: Do not write a barrier record to `NAME.state`.

    Raises:
        CorruptStateError: The deployment has run before, and `NAME.state` has no settings.
    """
    evidence = _find_record_evidence(cluster, "counts", "snapshots", "rejected", *_MODEL_OUTPUTS)
    evidence = evidence or _find_offset_evidence(cluster)
    state = DeploymentState()
    if not read_only or cluster.find_partition_count(cluster.get_prefixed_name("state")):
        state = read_state(cluster, use_barrier=bool(evidence) and not read_only)
    if not evidence and (state.model or state.partitions):
        evidence = "it has the positions of an earlier run"
    if evidence and not state.settings:
        raise _create_lost_state_error(cluster, SETTINGS_KEY, evidence)


def check_counts_log(cluster: Cluster, state: DeploymentState) -> None:
    """Check that `NAME.counts` reaches the position in `state`, before new records can refill a recreated topic.

    Raises:
        CorruptStateError: The log ends before that position.
    """
    topic = cluster.get_prefixed_name("counts")
    has_counted = any(record.decode_count_state().record_counts for record in state.partitions.values())
    min_end = max(state.model.position.counts_offset if state.model else 0, int(has_counted))
    if cluster.confirm_end_offsets(topic, {INTERNAL_PARTITION: min_end})[INTERNAL_PARTITION] < min_end:
        raise CorruptStateError(f"{topic} has lost records that the state needs. Start under a new --name.")


def _check_group_offset(cluster: Cluster, group: str, group_offset: int, key: str, stored_offset: int | None) -> None:
    """Raise `CorruptStateError` if the offset stored under `key` is missing or behind that of the group `NAME.group`.

    One transaction commits both offsets, so the group's is ahead only if state has been lost.
    """
    evidence = f"the group {cluster.get_prefixed_name(group)} has committed offset {group_offset}"
    if stored_offset is None:
        raise _create_lost_state_error(cluster, key, evidence)
    if stored_offset < group_offset:
        raise CorruptStateError(
            f"{cluster.get_prefixed_name('state')} has offset {stored_offset} for {key}, but {evidence}. If the "
            "group's offsets were reset, delete the group. Otherwise the topic has lost records: start under a new "
            "--name."
        )


def _find_model_evidence(cluster: Cluster) -> str | None:
    """Describe a trimmed topic or an output that proves that the model task has committed, or return None.

    Snapshot chunks are no evidence, since they precede the first commit.
    """
    for topic in cluster.get_prefixed_name("snapshots"), cluster.get_prefixed_name("counts"):
        if cluster.get_start_offsets(topic, [INTERNAL_PARTITION])[INTERNAL_PARTITION] > 0:
            return f"{topic} has been trimmed"
    return _find_record_evidence(cluster, *_MODEL_OUTPUTS)


def _find_record_evidence(cluster: Cluster, *topic_suffixes: str) -> str | None:
    """Describe the first of the topics `NAME.suffix` that has or had a committed record, or return None."""
    for suffix in topic_suffixes:
        topic = cluster.get_prefixed_name(suffix)
        partitions = list(range(cluster.find_partition_count(topic)))
        start_offsets = cluster.get_start_offsets(topic, partitions)
        for partition, end_offset in cluster.get_stable_offsets(topic, partitions).items():
            # An aborted first start leaves uncommitted records in `NAME.rejected`, which retention also deletes.
            if start_offsets[partition] > 0 and suffix != "rejected":
                return f"{topic} has had records"
            with closing(cluster.read_partition(topic, partition, start_offsets[partition], end_offset)) as messages:
                if next(messages, None) is not None:
                    return f"{topic} has records"
    return None


def _find_offset_evidence(cluster: Cluster) -> str | None:
    """Describe the first of the deployment's consumer groups that has committed an offset, or return None."""
    topics_by_group = {"count": cluster.topic, "model": cluster.get_prefixed_name("counts"), "faust": cluster.topic}
    for group, topic in topics_by_group.items():
        if partitions := list(range(cluster.find_partition_count(topic))):
            with closing(cluster.create_consumer(group)) as consumer:
                if get_committed_offsets(consumer, topic, partitions):
                    return f"the group {cluster.get_prefixed_name(group)} has committed offsets"
    return None


def _create_lost_state_error(cluster: Cluster, key: str, evidence: str) -> CorruptStateError:
    """Return the error for a `key` that is missing from `NAME.state`, although `evidence` shows it was committed."""
    return CorruptStateError(
        f"{cluster.get_prefixed_name('state')} has lost the key '{key}': {evidence}. Starting from empty state would "
        "repeat outputs. Restore the topic, use a new --name, or delete all topics and consumer groups of the name "
        f"{cluster.name}."
    )
