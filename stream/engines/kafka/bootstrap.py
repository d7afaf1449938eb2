"""A deployment's first start, in which one transaction stores the history and the immutable settings."""

import logging
import random
import threading
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import polars as pl
from confluent_kafka import KafkaError, KafkaException

from pagecast.stream.core.batches import NO_TIME
from pagecast.stream.core.buckets import Buckets
from pagecast.stream.core.clock import get_wall_time_ms
from pagecast.stream.core.outputs import Outputs
from pagecast.stream.core.records import RECORD_SCHEMA, select_records
from pagecast.stream.core.settings import Settings, parse_duration, require_same_settings
from pagecast.stream.counting import time_inference
from pagecast.stream.engines.kafka import wire
from pagecast.stream.engines.kafka.cluster import Cluster, is_same_topic
from pagecast.stream.engines.kafka.decoding import Decoder
from pagecast.stream.engines.kafka.errors import get_error_code
from pagecast.stream.engines.kafka.recovery import check_counts_log, check_name_is_unused
from pagecast.stream.engines.kafka.state_topic import SETTINGS_KEY, STATE_FORMAT_VERSION, SettingsRecord, read_state
from pagecast.stream.engines.kafka.transactions import Transactions
from pagecast.stream.sources.finite import FiniteInput

TRANSACTIONAL_ID_SUFFIX = "founder"  # Every release must use this id, so that concurrent first starts fence each other.
TRANSACTION_TIMEOUT_S = 600
INPUT_POLL_INTERVAL_S = 0.5
FENCED_BACKOFF_RANGE_S = (2, 20)  # The backoff is random, so that two workers do not fence each other indefinitely.
SAMPLE_RECORD_COUNT = 5000
SAMPLE_PARTITION_COUNT = 4
MIN_DISTINCT_TIMES = 3
_TOPIC_ID_SETTING = "topic id"
_FENCED_ERROR_CODES = (KafkaError._FENCED, KafkaError.PRODUCER_FENCED, KafkaError.INVALID_PRODUCER_EPOCH)

log = logging.getLogger(__name__)


class ResolvedSettings(NamedTuple):
    """What a worker runs under.

    Attributes:
        settings: The worker's settings, with the deployment's step.
        cutoff_s: The history covers all time before this Unix time. `NO_TIME` if there was no history.
    """

    settings: Settings
    cutoff_s: int


def resolve_settings(
    cluster: Cluster, settings: Settings, infer_step: bool, history: Sequence[str], engine: str, stop: threading.Event
) -> ResolvedSettings | None:
    """Initialize the deployment if it is new, and check `settings` against those that it has stored.

    Args:
        cluster: The deployment's cluster, whose topics must exist.
        settings: The worker's settings.
        infer_step: Use the stored step or, at the first start, infer it from the history or the input topic.
        history: The paths of a warm start's files, which only the first start reads.
        engine: "kafka" or "faust".
        stop: Ends a wait for input or for another worker's first start.

    Returns:
        The settings to run under, or None if `stop` was set.

    Raises:
        IncompatibleStateError: An immutable setting or the format version differs from the stored one.
        CorruptStateError: The deployment has lost state.
        InputError: The history cannot be read.
        KafkaException: A request to the broker failed.
    """
    source_settings = {"topic": cluster.topic, "engine": engine}
    if engine == "faust":  # The kafka engine can continue with a recreated topic.
        source_settings[_TOPIC_ID_SETTING] = cluster.get_topic_id()
    if not read_state(cluster, use_barrier=False).settings:
        check_name_is_unused(cluster)
    elif history:
        log.info("%s has state already, so --history is not read again.", cluster.name)
    history_input: FiniteInput | None = None
    has_logged_wait = False
    while True:
        state = read_state(cluster, use_barrier=False)
        if state.settings:
            break
        if history and not history_input:
            history_input = FiniteInput.from_paths(history, settings)
        if history_input:
            step_s: int | None = history_input.choose_step(settings, infer_step)
        else:
            step_s = _infer_step_from_topic(cluster, settings) if infer_step else settings.step_s
        if step_s and _initialize_state(cluster, replace(settings, step_s=step_s), source_settings, history_input):
            continue
        if not step_s and not has_logged_wait:
            has_logged_wait = True
            log.info("Waiting for records on %s, to infer the step from.", cluster.topic)
        if stop.wait(random.uniform(*FENCED_BACKOFF_RANGE_S) if step_s else INPUT_POLL_INTERVAL_S):
            return None
    stored_settings = state.settings.immutable_settings
    if infer_step:
        settings = replace(settings, step_s=parse_duration(stored_settings["step"], "step"))
    stored_id = stored_settings.get(_TOPIC_ID_SETTING)
    if engine == "faust" and stored_id:
        topic_id = cluster.confirm_topic_id([stored_id])
        source_settings[_TOPIC_ID_SETTING] = stored_id if is_same_topic(topic_id, stored_id) else topic_id
    require_same_settings(
        stored_settings, settings.immutable_settings | source_settings, f"The state of {cluster.name}", "a new --name"
    )
    check_counts_log(cluster, state)
    return ResolvedSettings(settings, state.settings.cutoff_s)


def _initialize_state(
    cluster: Cluster, settings: Settings, source_settings: dict[str, str], history: FiniteInput | None
) -> bool:
    """Commit `history` and the immutable settings, with `source_settings`, unless settings are stored already.

    Returns:
        False if another worker's first start fenced this one, and otherwise True.

    Raises:
        KafkaException: Any other failure of Kafka.
    """
    try:
        transactions = Transactions(cluster, TRANSACTIONAL_ID_SUFFIX, TRANSACTION_TIMEOUT_S)
        if read_state(cluster).settings:
            return True
        cutoff_s = _send_history(transactions, history, settings) if history else NO_TIME
        record = SettingsRecord(STATE_FORMAT_VERSION, settings.immutable_settings | source_settings, cutoff_s)
        transactions.commit({SETTINGS_KEY: record}, None, [])
    except KafkaException as error:
        if get_error_code(error) not in _FENCED_ERROR_CODES:
            raise
        return False
    return True


def _send_history(transactions: Transactions, history: FiniteInput, settings: Settings) -> int:
    """Add the rejected records and complete buckets of `history` to the transaction, and return their end time."""
    buckets = Buckets(settings.step_s, settings.timezone)
    transactions.send_outputs(Outputs(rejected=history.list_rejections(buckets)))
    *count_batches, final_batch = history.align_to_local_days(settings).create_batches(buckets, get_wall_time_ms())
    cutoff_bucket = buckets.get_bucket(final_batch.complete_s)
    cutoff_s = buckets.get_start_time(cutoff_bucket)
    batches = [replace(batch, counts=batch.counts.filter(pl.col("bucket") < cutoff_bucket)) for batch in count_batches]
    batches.append(replace(final_batch, complete_s=cutoff_s))
    for batch in batches:
        for value in wire.encode_count_batch(replace(batch, history=True)):
            transactions.send_record("counts", None, value)
    log.info("The history covers all time before %s.", buckets.format_time(cutoff_s))
    return cutoff_s


def _infer_step_from_topic(cluster: Cluster, settings: Settings) -> int | None:
    """Return the step, in seconds, from a sample of the input topic, or None while it has too few records.

    If the sample shows no step, as with raw events, the result is `settings.step_s`.
    """
    records = _sample_input_topic(cluster, settings)
    views = select_records(records)
    if views.is_empty():
        return None
    if views["is_count"].all() and views["time"].n_unique() < MIN_DISTINCT_TIMES and not records["is_mark"].any():
        return None
    return time_inference.infer_step(views, settings.timezone) or settings.step_s


def _sample_input_topic(cluster: Cluster, settings: Settings) -> pl.DataFrame:
    """Return the oldest and the newest `SAMPLE_RECORD_COUNT` records of each of the largest input partitions."""
    partitions = list(range(cluster.get_partition_count(cluster.topic)))
    start_offsets = cluster.get_start_offsets(cluster.topic, partitions)
    end_offsets = cluster.get_end_offsets(cluster.topic, partitions)
    decoder = Decoder(cluster, settings)
    samples = [RECORD_SCHEMA.to_frame()]
    largest_first = sorted(partitions, key=lambda partition: start_offsets[partition] - end_offsets[partition])
    for partition in largest_first[:SAMPLE_PARTITION_COUNT]:
        start = start_offsets[partition]
        end = end_offsets[partition]
        for offset in {start, max(start, end - SAMPLE_RECORD_COUNT)} - {end}:
            messages = list(islice(cluster.read_partition(cluster.topic, partition, offset), SAMPLE_RECORD_COUNT))
            samples += decoder.decode_messages(messages).records.values()
    return pl.concat(samples)
