"""Following `NAME.state` for a worker's web server, which needs the deployment's health and the model's address."""

import threading
import time
from contextlib import closing

import orjson
from confluent_kafka import OFFSET_BEGINNING, KafkaException, TopicPartition

from pagecast.stream.engines.kafka.cluster import INTERNAL_PARTITION, Cluster, is_partition_eof
from pagecast.stream.engines.kafka.state_topic import (
    HOOK_PREFIX,
    MODEL_KEY,
    PARTITION_PREFIX,
    SETTINGS_KEY,
    DeploymentState,
    ModelRecord,
    parse_hook_name,
)
from pagecast.stream.engines.kafka.status import compute_status
from pagecast.stream.pipeline.handle import EngineHandle
from pagecast.stream.state.schema import decode_struct

REFRESH_INTERVAL_S = 2.0
MAX_BATCH_RECORDS = 10_000
POLL_TIMEOUT_S = 0.25


def start_monitor(cluster: Cluster, handle: EngineHandle, hook_names: list[str], stop: threading.Event) -> None:
    """Start a daemon thread that updates `handle.health` and `handle.owner_address` until `stop` is set.

    The health includes only the hooks in `hook_names`, so that a removed hook is not reported as failing.
    """
    threading.Thread(target=_run_monitor, args=[cluster, handle, hook_names, stop], daemon=True).start()


def _run_monitor(cluster: Cluster, handle: EngineHandle, hook_names: list[str], stop: threading.Event) -> None:
    """Follow `NAME.state` until `stop` is set. After a Kafka error, report the broker as down and start again."""
    while not stop.is_set():
        try:
            _follow_state(cluster, handle, hook_names, stop)
        except KafkaException:
            handle.health = handle.health | {"broker_answers": False}
            stop.wait(REFRESH_INTERVAL_S)


def _follow_state(cluster: Cluster, handle: EngineHandle, hook_names: list[str], stop: threading.Event) -> None:
    """Read `NAME.state` from its beginning until `stop` is set, and update `handle` once its end has been reached.

    Raises:
        KafkaException: A query or fetch failed.
        IncompatibleStateError: A record has another format version, or does not match its type.
    """
    topic = cluster.get_prefixed_name("state")
    records: dict[bytes | None, bytes | None] = {}
    is_caught_up = False
    last_refresh_s = 0.0
    applied_model_value = None
    end_offset = cluster.get_stable_offsets(topic, [INTERNAL_PARTITION])[INTERNAL_PARTITION]
    with closing(cluster.create_consumer("reader")) as consumer:
        consumer.assign([TopicPartition(topic, INTERNAL_PARTITION, OFFSET_BEGINNING)])
        while not stop.is_set():
            for message in consumer.consume(MAX_BATCH_RECORDS, POLL_TIMEOUT_S):
                if is_partition_eof(message):
                    is_caught_up |= (message.offset() or 0) >= end_offset  # A new leader can report an earlier end.
                elif _is_status_key((message.key() or b"").decode(), hook_names):
                    records[message.key()] = message.value()
            if not is_caught_up:
                continue
            model_value = records.get(MODEL_KEY.encode())
            if model_value and model_value != applied_model_value:
                model = decode_struct(orjson.loads(model_value), ModelRecord, f"The record {MODEL_KEY!r} of {topic}")
                handle.owner_address = model.server_address
                applied_model_value = model_value
            if records.get(SETTINGS_KEY.encode()) and time.monotonic() - last_refresh_s > REFRESH_INTERVAL_S:
                state = DeploymentState.from_records(records, cluster.name)
                handle.health = compute_status(cluster, state) | {"broker_answers": True}
                last_refresh_s = time.monotonic()


def _is_status_key(key: str, hook_names: list[str]) -> bool:
    """Return whether the status depends on this key of `NAME.state`. Of the hooks, only `hook_names` are included."""
    if key.startswith(HOOK_PREFIX):
        return parse_hook_name(key) in hook_names
    return key in (SETTINGS_KEY, MODEL_KEY) or key.startswith(PARTITION_PREFIX)
