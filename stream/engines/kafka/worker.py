"""A worker: the count, model and hook tasks, each on its own thread and in its own consumer group."""

import logging
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from confluent_kafka import KafkaException

from pagecast.stream.core.clock import get_wall_time_ms
from pagecast.stream.core.errors import ConfigurationError
from pagecast.stream.core.settings import Settings, format_duration
from pagecast.stream.engines.kafka import topics
from pagecast.stream.engines.kafka.bootstrap import INPUT_POLL_INTERVAL_S, ResolvedSettings, resolve_settings
from pagecast.stream.engines.kafka.cluster import Cluster
from pagecast.stream.engines.kafka.count_task import CountTask
from pagecast.stream.engines.kafka.hook_task import HookTask
from pagecast.stream.engines.kafka.model_task import ModelTask
from pagecast.stream.engines.kafka.monitor import start_monitor
from pagecast.stream.engines.kafka.session import RESTART_BACKOFF_S, TaskFactory, run_task
from pagecast.stream.engines.shutdown import wait_for_stop
from pagecast.stream.hooks.routes import Hook
from pagecast.stream.pipeline.handle import EngineHandle

SHUTDOWN_TIMEOUT_S = 8
MAX_HORIZON = 10_000  # A forecast must fit in a 1 MB record.

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class KafkaJob:
    """The configuration of a worker of either Kafka engine.

    Attributes:
        cluster: The brokers, the input topic and the deployment's name.
        settings: The settings of the steps.
        infer_step: Replace `settings.step_s` by the stored step or, at the first start, by one inferred from the data.
        history: The paths of a warm start's files.
        hooks: The destinations of live alerts.
        engine: "kafka" or "faust".
        handle: What the worker shares with its web server, if it has one.
    """

    cluster: Cluster
    settings: Settings
    infer_step: bool = False
    history: Sequence[str] = ()
    hooks: Sequence[Hook] = ()
    engine: str = "kafka"
    handle: EngineHandle | None = None


def run_worker(job: KafkaJob, stop: threading.Event) -> None:
    """Run the `kafka` engine until `stop` is set. A task's permanent error sets `stop`, and is raised here.

    It also raises as `prepare_worker` does. A task that takes over `SHUTDOWN_TIMEOUT_S` to stop is abandoned.
    """
    started_ms = get_wall_time_ms()
    resolved = prepare_worker(job, stop)
    if not resolved:
        return
    task_factories: dict[str, TaskFactory] = {
        "count": partial(CountTask, job.cluster, resolved.settings, resolved.cutoff_s),
        "model": partial(ModelTask, job.cluster, resolved.settings, job.handle),
        **create_hook_task_factories(job, resolved.settings, started_ms, stop),
    }
    errors: list[BaseException] = []

    def run_task_thread(task_name: str) -> None:
        """Run one task. If it raises, keep the exception for the main thread and stop the other tasks."""
        try:
            run_task(job.cluster, task_name, task_factories[task_name], stop)
        except BaseException as error:
            errors.append(error)
            stop.set()

    threads = [threading.Thread(target=run_task_thread, args=[name], name=name, daemon=True) for name in task_factories]
    for thread in threads:
        thread.start()
    try:
        wait_for_stop(stop)
    finally:
        stop.set()
    deadline_s = time.monotonic() + SHUTDOWN_TIMEOUT_S
    for thread in threads:
        thread.join(max(deadline_s - time.monotonic(), 0))
        if thread.is_alive():
            log.warning("The %s task did not stop in time. Its next owner continues from its last commit.", thread.name)
    if errors:
        raise errors[0]


def prepare_worker(job: KafkaJob, stop: threading.Event) -> ResolvedSettings | None:
    """Connect, create the topics, initialize a new deployment and start the monitor, retrying transient errors.

    Returns:
        The settings to run under, or None if `stop` was set first.

    Raises:
        PagecastError: A setting is invalid or differs from the stored one, the state is lost, or the broker is
            unreachable or reports a permanent error.
    """
    cluster = job.cluster
    horizon = job.settings.effective_horizon
    if horizon > MAX_HORIZON:
        raise ConfigurationError(
            f"On Kafka, --horizon is at most {MAX_HORIZON:,}, not {horizon:,}: a forecast must fit in one record."
        )
    if not cluster.has_connected:  # After the first connection, an unreachable broker is an outage and is retried.
        cluster.connect()
    while True:
        try:
            resolved = _prepare_deployment(job, stop)
            break
        except KafkaException as error:
            cluster.raise_if_permanent(error)
            log.warning("Kafka failed during start-up, and will be tried again: %s", cluster.describe_error(error))
        if stop.wait(RESTART_BACKOFF_S):
            return None
    if resolved:
        if job.handle:
            start_monitor(cluster, job.handle, [hook.name for hook in job.hooks], stop)
        step = format_duration(resolved.settings.step_s)
        log.info("Reading %s at a %s step, and publishing to %s.*", cluster.topic, step, cluster.name)
    return resolved


def create_hook_task_factories(
    job: KafkaJob, settings: Settings, started_ms: int, stop: threading.Event
) -> dict[str, TaskFactory]:
    """Return, by task name, a `HookTask` factory for each hook of `job`. A new hook begins at the time `started_ms`."""
    return {
        f"hook {hook.name}": partial(HookTask, job.cluster, hook, settings.step_s, started_ms, stop)
        for hook in job.hooks
    }


def _prepare_deployment(job: KafkaJob, stop: threading.Event) -> ResolvedSettings | None:
    """Wait for the input topic, create the other topics and resolve the settings. Return None if `stop` was set.

    It also raises as `prepare_topics` and `resolve_settings` do.

    Raises:
        ConfigurationError: The input topic is one of the deployment's own topics.
    """
    cluster = job.cluster
    if cluster.topic in map(cluster.get_prefixed_name, topics.TOPIC_SPECS):
        raise ConfigurationError(
            f"{cluster.topic} is one of pagecast's own topics. Use another topic, or another --name."
        )
    if not cluster.find_partition_count(cluster.topic):  # It sets the default replication factor of the others.
        log.warning("There is no topic %s yet. Waiting for it.", cluster.topic)
        while not cluster.find_partition_count(cluster.topic):
            if stop.wait(INPUT_POLL_INTERVAL_S):
                return None
    topics.prepare_topics(cluster)
    return resolve_settings(cluster, job.settings, job.infer_step, job.history, job.engine, stop)
