"""The topics and ACLs that a worker needs."""

import logging
import shlex
from dataclasses import dataclass, field

from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.admin import (  # type: ignore[attr-defined]
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    NewTopic,
    ResourceType,
)

from pagecast.stream.core.errors import ConfigurationError
from pagecast.stream.engines.kafka.cluster import AdminFutures, Cluster
from pagecast.stream.engines.kafka.errors import get_error_code

_UNLIMITED_RETENTION = {"cleanup.policy": "delete", "retention.ms": "-1", "retention.bytes": "-1"}
_SMALL_SEGMENTS = {"segment.ms": "600000", "segment.bytes": str(128 << 20)}  # Kafka frees only whole segments.
_NO_UNCLEAN_ELECTION = {"unclean.leader.election.enable": "false"}
_INTERNAL_OPTIONAL_CONFIG = _SMALL_SEGMENTS | _NO_UNCLEAN_ELECTION
_REFUSED_CONFIG_ERRORS = {KafkaError.POLICY_VIOLATION, KafkaError.INVALID_CONFIG}
# The broker's refusals of an admin request. Any other error is transient.
_REFUSAL_ERRORS = _REFUSED_CONFIG_ERRORS | {
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
    KafkaError.CLUSTER_AUTHORIZATION_FAILED,
    KafkaError.INVALID_REPLICATION_FACTOR,
    KafkaError.INVALID_PARTITIONS,
    KafkaError.INVALID_REQUEST,
    KafkaError.TOPIC_EXCEPTION,
    KafkaError.UNSUPPORTED_VERSION,
    KafkaError._UNSUPPORTED_FEATURE,
}
_CREATION_RECHECK_TIMEOUT_S = 2

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TopicSpec:
    """The configuration of a topic that pagecast creates.

    Attributes:
        required_config: Topic properties that are also corrected on an existing topic.
        optional_config: Topic properties that are omitted if the broker refuses them.
        is_internal: Whether it holds state. It then has one partition, and loses state without `required_config`.
    """

    required_config: dict[str, str] = field(default_factory=dict)
    optional_config: dict[str, str] = field(default_factory=dict)
    is_internal: bool = False


TOPIC_SPECS = {
    "forecasts": TopicSpec({"cleanup.policy": "compact"}),
    "impulses": TopicSpec(),
    "alerts": TopicSpec(),
    "rejected": TopicSpec(),
    "counts": TopicSpec(_UNLIMITED_RETENTION, _INTERNAL_OPTIONAL_CONFIG, is_internal=True),
    "snapshots": TopicSpec(_UNLIMITED_RETENTION, _INTERNAL_OPTIONAL_CONFIG, is_internal=True),
    "state": TopicSpec({"cleanup.policy": "compact"}, _INTERNAL_OPTIONAL_CONFIG, is_internal=True),
}


def prepare_topics(cluster: Cluster) -> None:
    """Create the deployment's missing topics, and check and correct the configuration of the existing ones.

    Raises:
        ConfigurationError: A topic cannot be created, or an internal one is misconfigured and cannot be corrected.
        KafkaException: A transient error.
    """
    replication_factor = cluster.replication_factor or cluster.get_replication_factor(cluster.topic)
    specs = {cluster.get_prefixed_name(suffix): spec for suffix, spec in TOPIC_SPECS.items()}
    missing = {name: spec for name, spec in specs.items() if not cluster.find_partition_count(name)}
    created = create_topics(cluster, missing, replication_factor)
    for name, spec in specs.items():
        if name in created:
            continue
        if spec.is_internal:
            _check_internal_topic(cluster, name, replication_factor)
        if spec.required_config:
            _correct_config(cluster, name, spec)


def create_topics(cluster: Cluster, specs: dict[str, TopicSpec], replication_factor: int | None) -> set[str]:
    """Create topics, and wait until each has a leader.

    Args:
        cluster: Where to create them.
        specs: By full name. One that turns out to exist is left as it is.
        replication_factor: None means the broker's default.

    Returns:
        The names of the topics that this call created.

    Raises:
        ConfigurationError: The broker refused to create a topic.
        KafkaException: A transient error.
    """
    replication_config = _get_replication_config(replication_factor)

    def request_creation(configs: dict[str, dict[str, str]]) -> dict[str, BaseException]:
        """Send one request to create the topics with these `configs`, by name, and return the errors by name."""
        requests = [
            NewTopic(name, 1 if specs[name].is_internal else -1, replication_factor or -1, config=config)
            for name, config in configs.items()
        ]
        replies = cluster.call_admin("create_topics", requests) if requests else {}
        return _collect_errors(replies)

    errors = request_creation(
        {name: spec.required_config | spec.optional_config | replication_config for name, spec in specs.items()}
    )
    # A managed service may refuse the optional settings.
    refused = [name for name, error in errors.items() if get_error_code(error) in _REFUSED_CONFIG_ERRORS]
    errors = {name: error for name, error in errors.items() if name not in refused}
    errors |= request_creation({name: specs[name].required_config for name in refused})
    for name, error in errors.items():
        if get_error_code(error) != KafkaError.TOPIC_ALREADY_EXISTS:
            _raise_if_transient(error)
            _require_topic(cluster, name, error)
    for name in specs:  # The controller replies before the brokers have the metadata.
        cluster.get_end_offsets(name, list(range(cluster.get_partition_count(name))))
    return specs.keys() - errors.keys()


def _collect_errors(replies: AdminFutures) -> dict[str, BaseException]:
    """Return the exception of each failed one of `replies`, by topic."""
    errors = {name: reply.exception() for name, reply in replies.items()}
    return {name: error for name, error in errors.items() if error}


def _check_internal_topic(cluster: Cluster, name: str, replication_factor: int) -> None:
    """Raise `ConfigurationError` if the topic has several partitions. Warn if it is below `replication_factor`."""
    partition_count = cluster.get_partition_count(name)
    if partition_count > 1:
        raise ConfigurationError(f"{name} must have 1 partition, and has {partition_count}.")
    actual_factor = cluster.get_replication_factor(name)
    if actual_factor < replication_factor:
        log.warning(
            "The topic %s has replication factor %d, not %d, so the loss of a broker can lose the state. "
            "Add replicas with kafka-reassign-partitions.sh.",
            name,
            actual_factor,
            replication_factor,
        )


def _get_replication_config(replication_factor: int | None) -> dict[str, str]:
    """Return the topic property that requires a majority of replicas for a write; none for 2 or an unknown factor."""
    if replication_factor in (None, 2):
        return {}
    return {"min.insync.replicas": str(replication_factor // 2 + 1)}


def _require_topic(cluster: Cluster, name: str, refusal: BaseException) -> None:
    """Raise `ConfigurationError` for the `refusal` to create the topic `name`, unless the topic exists after all."""
    try:
        cluster.get_partition_count(name, timeout_s=_CREATION_RECHECK_TIMEOUT_S)
    except KafkaException:
        is_too_high = get_error_code(refusal) == KafkaError.INVALID_REPLICATION_FACTOR
        hint = (
            "Lower --replication-factor" if is_too_high else "`pagecast topics` prints what to ask an administrator for"
        )
        reason = cluster.describe_error(refusal).rstrip(".")
        raise ConfigurationError(f"The topic {name} is missing, and cannot be created: {reason}. {hint}.") from None


def _raise_if_transient(error: BaseException | None) -> None:
    """Raise the `error` of an admin request, unless it is None or the broker's refusal of that request."""
    if error and get_error_code(error) not in _REFUSAL_ERRORS:
        raise error


def format_admin_script(cluster: Cluster, principal: str) -> str:
    """Return a shell script that creates the topics, and grants `principal` the ACLs that a worker needs."""
    server = f'--bootstrap-server {shlex.quote(cluster.servers)} "$@"'
    lines = ["#!/bin/sh -e", "# Arguments, such as --command-config FILE, are passed to each command."]
    if cluster.replication_factor:
        lines.append(f"factor={cluster.replication_factor}")
    else:
        pattern = shlex.quote(cluster.topic.replace(".", "[.]"))
        extract_factor = r"sed -n 's/.*ReplicationFactor: *\([0-9]*\).*/\1/p'"
        lines.append(f"factor=$(kafka-topics.sh {server} --describe --topic {pattern} | {extract_factor})")
        lines.append(f': "${{factor:?create {cluster.topic} first, or give --replication-factor to pagecast topics}}"')
    lines.append('replication="--replication-factor $factor"')
    lines.append('[ "$factor" = 2 ] || replication="$replication --config min.insync.replicas=$((factor / 2 + 1))"')
    for suffix, spec in TOPIC_SPECS.items():
        settings = "".join(
            f" --config {key}={value}" for key, value in (spec.required_config | spec.optional_config).items()
        )
        partition_option = " --partitions 1" if spec.is_internal else ""
        options = f"--topic {cluster.get_prefixed_name(suffix)}{partition_option} $replication{settings}"
        lines.append(f"kafka-topics.sh {server} --create --if-not-exists {options}")
    prefixed = f"{cluster.get_prefixed_name('')} --resource-pattern-type prefixed"
    trimmed_topics = f"--topic {cluster.get_prefixed_name('counts')} --topic {cluster.get_prefixed_name('snapshots')}"
    acls = {
        f"--topic {cluster.topic}": ["Read"],
        f"--topic {prefixed}": ["Read", "Write", "DescribeConfigs"],
        trimmed_topics: ["Delete"],
        f"--group {prefixed}": ["Read"],
        f"--transactional-id {prefixed}": ["Write"],
    }
    for resource, operations in acls.items():
        allowed = " ".join(f"--operation {operation}" for operation in operations)
        lines.append(f"kafka-acls.sh {server} --add --allow-principal {shlex.quote(principal)} {allowed} {resource}")
    return "\n".join(lines)


def _correct_config(cluster: Cluster, name: str, spec: TopicSpec) -> None:
    """Set the required properties of `spec` that the existing topic `name` lacks, and log a warning about them.

    It also warns if an internal topic with 3 or more replicas has `min.insync.replicas=1`, which it does not change.

    If the broker refuses to describe the topic, it only logs a warning.

    Raises:
        ConfigurationError: The topic is internal, and the broker refused the change.
        KafkaException: A transient error.
    """
    try:
        (reply,) = cluster.call_admin("describe_configs", [ConfigResource(ResourceType.TOPIC, name)]).values()
        actual_config = {key: entry.value for key, entry in reply.result().items()}
    except KafkaException as error:
        _raise_if_transient(error)
        log.warning("Cannot check the settings of %s: %s", name, cluster.describe_error(error))
        return
    if (
        spec.is_internal
        and actual_config.get("min.insync.replicas") == "1"
        and cluster.get_replication_factor(name) > 2
    ):
        log.warning("The topic %s has min.insync.replicas=1, so one broker can hold its only copy. Set it to 2.", name)
    # An output topic may add to the required value, as in cleanup.policy=compact,delete.
    corrections = {
        key: value
        for key, value in spec.required_config.items()
        if (value != actual_config[key] if spec.is_internal else value not in actual_config[key])
    }
    if corrections:
        changes = [
            ConfigEntry(key, value, incremental_operation=AlterConfigOpType.SET) for key, value in corrections.items()
        ]
        resource = ConfigResource(ResourceType.TOPIC, name, incremental_configs=changes)
        (reply,) = cluster.call_admin("incremental_alter_configs", [resource]).values()
        _raise_if_transient(reply.exception())
        required = ", ".join(f"{key}={value}" for key, value in corrections.items())
        if reply.exception() and spec.is_internal:
            raise ConfigurationError(
                f"The topic {name} needs {required}, or state would be lost, and pagecast may not set that."
            )
        log.warning(
            "The topic %s needs %s. %s", name, required, "Please set it." if reply.exception() else "It is set now."
        )
