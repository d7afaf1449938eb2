"""The records of the compacted topic `NAME.state`. Their keys and JSON field names are a stored format.

| key | value |
| --- | --- |
| `settings` | `SettingsRecord` |
| `model` | `ModelRecord` |
| `count/PARTITION` | `PartitionRecord` |
| `incident/KEY` | an open incident (`kafka` engine) |
| `snapshot/KEY` | the last `ModelRecord` that had this snapshot as its newest (`faust` engine) |
| `hook/NAME/PARTITION` | a hook's delivery state |
| `started` | a barrier, which has no meaning |
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import msgspec
import orjson
from confluent_kafka import OFFSET_BEGINNING

from pagecast.stream.core.errors import IncompatibleStateError
from pagecast.stream.counting.step import CountState
from pagecast.stream.engines.kafka.cluster import INTERNAL_PARTITION, Cluster
from pagecast.stream.engines.kafka.store import Manifest
from pagecast.stream.state.schema import StoredStruct, decode_struct

STATE_FORMAT_VERSION = 1
SETTINGS_KEY = "settings"
MODEL_KEY = "model"
BARRIER_KEY = "started"
BARRIER_VALUE = b"true"
PARTITION_PREFIX = "count/"
INCIDENT_PREFIX = "incident/"
SNAPSHOT_PREFIX = "snapshot/"
HOOK_PREFIX = "hook/"


class SettingsRecord(StoredStruct):
    """What a deployment's first start fixes.

    Attributes:
        version: The format version of all records of `NAME.state`.
        immutable_settings: The step, time zone, model, topic and engine, and for the `faust` engine the topic's id.
        cutoff_s: The warm start's history covers all time before this Unix time. `NO_TIME` if there was no history.
    """

    version: int
    immutable_settings: dict[str, str] = msgspec.field(name="meaning")
    cutoff_s: int


class ModelPosition(StoredStruct, array_like=True):
    """The pipeline's progress, at which a replay of `NAME.counts` ends. It is stored as an array.

    Attributes:
        counts_offset: The next offset to consume.
        next_bucket: The first open bucket.
        pending_forecast_count: How many scheduled forecasts have not been published.
    """

    counts_offset: int
    next_bucket: int
    pending_forecast_count: int


class ModelRecord(StoredStruct):
    """One commit of the model task.

    Attributes:
        position: The progress up to which all outputs have been published.
        manifests: The retained snapshots, oldest first.
        status: The pipeline's fields of the status.
        late_record_counts: How many records the pipeline has rejected, by reason.
        server_address: The URL of the committing worker's web server, if it has one.
    """

    position: ModelPosition
    manifests: list[Manifest] = msgspec.field(name="snapshots")
    status: dict[str, Any]
    late_record_counts: dict[str, int] = msgspec.field(name="refused")
    server_address: str | None = msgspec.field(name="serves", default=None)


class PartitionRecord(StoredStruct, omit_defaults=True):
    """The progress of counting one input partition.

    Attributes:
        offset: The next offset to count.
        count_state: The result of `CountStep.export_state`.
        topic_id: The input topic's UUID. The `faust` engine stores it in `SettingsRecord` instead.
    """

    offset: int
    count_state: dict[str, Any] = msgspec.field(name="step")
    topic_id: str | None = None

    def decode_count_state(self) -> CountState:
        """Return `count_state` as a struct, for its record counts, or raise `IncompatibleStateError`."""
        return decode_struct(self.count_state, CountState, "The stored state of a count step")


@dataclass(frozen=True)
class DeploymentState:
    """The newest value of each key of `NAME.state`.

    Attributes:
        settings: None until the first start has committed.
        model: None until the model task has committed.
        partitions: By input partition, including those that a recreated topic no longer has.
        incidents: The published open incidents by key, as JSON values.
        models_by_snapshot: The `snapshot/KEY` records, by full key.
        hooks: The results of `HookDispatcher.export_state`, by full key.
    """

    settings: SettingsRecord | None = None
    model: ModelRecord | None = None
    partitions: dict[int, PartitionRecord] = field(default_factory=dict)
    incidents: dict[str, Any] = field(default_factory=dict)
    models_by_snapshot: dict[str, ModelRecord] = field(default_factory=dict)
    hooks: dict[str, dict[str, Any]] = field(default_factory=dict)

    @classmethod
    def from_records(cls, records: Mapping[bytes | None, bytes | None], name: str) -> Self:
        """Decode the newest JSON value of each key in `records`, of the deployment `name`. Tombstones are skipped.

        Raises:
            IncompatibleStateError: The state has another format version, or a record does not match its type.
            orjson.JSONDecodeError: A value is not JSON.
        """
        decoded = {key.decode(): orjson.loads(value) for key, value in records.items() if key and value}
        values = {key: value for key, value in decoded.items() if value is not None}
        if SETTINGS_KEY in values and values[SETTINGS_KEY].get("version") != STATE_FORMAT_VERSION:
            version = values[SETTINGS_KEY].get("version")
            raise IncompatibleStateError(
                f"{name} has format version {version}, not {STATE_FORMAT_VERSION}. Upgrade pagecast."
            )

        def decode_value[T](key: str, record_type: type[T]) -> T:
            """Return the value of `key` as a `record_type`, or raise `IncompatibleStateError`."""
            return decode_struct(values[key], record_type, f"The record {key!r} of {name}.state")

        def list_keys(prefix: str) -> list[str]:
            """Return the keys that start with `prefix`."""
            return [key for key in values if key.startswith(prefix)]

        return cls(
            settings=decode_value(SETTINGS_KEY, SettingsRecord) if SETTINGS_KEY in values else None,
            model=decode_value(MODEL_KEY, ModelRecord) if MODEL_KEY in values else None,
            partitions={
                int(key.removeprefix(PARTITION_PREFIX)): decode_value(key, PartitionRecord)
                for key in list_keys(PARTITION_PREFIX)
            },
            incidents={key.removeprefix(INCIDENT_PREFIX): values[key] for key in list_keys(INCIDENT_PREFIX)},
            models_by_snapshot={key: decode_value(key, ModelRecord) for key in list_keys(SNAPSHOT_PREFIX)},
            hooks={key: values[key] for key in list_keys(HOOK_PREFIX)},
        )

    def get_input_offset(self, partition: int) -> int:
        """Return the next offset to count in an input partition, or 0 if none is stored."""
        return self.partitions[partition].offset if partition in self.partitions else 0


def format_partition_key(partition: int) -> str:
    """Return the key of an input partition's `PartitionRecord`."""
    return f"{PARTITION_PREFIX}{partition}"


def format_hook_key(hook_name: str, partition: int) -> str:
    """Return the key of a hook's delivery state for one partition of `NAME.alerts`."""
    return f"{HOOK_PREFIX}{hook_name}/{partition}"


def parse_hook_name(key: str) -> str:
    """Return the hook's name from a result of `format_hook_key`."""
    return key.split("/")[1]


def encode_state_value(value: object) -> bytes | None:
    """Return a struct or JSON value as the value of a record of `NAME.state`. None stays None, a tombstone."""
    return None if value is None else msgspec.json.encode(value)


def read_state(cluster: Cluster, use_barrier: bool = True) -> DeploymentState:
    """Read `NAME.state` from its beginning.

    Args:
        cluster: The deployment's cluster.
        use_barrier: Write a barrier record and read up to it, which waits for open transactions and cannot return
            stale state. A task that takes over needs that. Otherwise the call only reads, up to any open transaction.

    Raises:
        KafkaException: The barrier or the read failed.
        IncompatibleStateError: The state has another format version, or a record does not match its type.
    """
    topic = cluster.get_prefixed_name("state")
    end = cluster.append_barrier(topic, BARRIER_KEY, BARRIER_VALUE) if use_barrier else None
    messages = cluster.read_partition(topic, INTERNAL_PARTITION, OFFSET_BEGINNING, end)
    return DeploymentState.from_records({message.key(): message.value() for message in messages}, cluster.name)
