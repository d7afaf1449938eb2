"""pagecast inside a Faust app: two agents, a table, and a service that prepares them.

Faust drops an event whose agent fails. So these agents consume raw bytes and propagate no exception: a transient Kafka
error is retried, and any other error crashes the app.
"""

import asyncio
import logging
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import aiokafka.errors
import faust
import msgspec
import tenacity
from confluent_kafka import KafkaException
from mode import Service

from pagecast.stream.core.clock import get_wall_time_ms
from pagecast.stream.core.errors import ConfigurationError
from pagecast.stream.engines.faust import patches
from pagecast.stream.engines.faust.tasks import FaustMessage, GaplessProducer, ModelRunner, RecordForwarder
from pagecast.stream.engines.kafka.cluster import INTERNAL_PARTITION
from pagecast.stream.engines.kafka.errors import create_transient_error
from pagecast.stream.engines.kafka.recovery import restore_model
from pagecast.stream.engines.kafka.session import RESTART_BACKOFF_S, TaskFactory, run_task
from pagecast.stream.engines.kafka.state_topic import BARRIER_KEY, BARRIER_VALUE
from pagecast.stream.engines.kafka.worker import KafkaJob, create_hook_task_factories, prepare_worker

MAX_BATCH_EVENTS = 5000
TIMER_INTERVAL_S = 0.2
STORE_TIMEOUT_S = 30
RECOVERY_CHECK_INTERVAL_S = 3

log = logging.getLogger(__name__)


class PagecastService(Service):
    """Adds the count agent, the model agent and the state table to a Faust app, and starts the hook tasks with it.

    Attributes:
        mundane_level: The level at which Faust logs this service's start and stop.
        has_crashed_app: Whether an error in pagecast, not in Faust, has crashed the app.
    """

    mundane_level = "debug"
    has_crashed_app = False

    def __init__(self, app: faust.App, job: KafkaJob) -> None:
        """Register with `app`, which must not have started.

        Raises:
            ConfigurationError: The app's `consumer_auto_offset_reset` is not "earliest".
        """
        super().__init__()
        offset_reset = app.conf.consumer_auto_offset_reset
        if offset_reset != "earliest":
            raise ConfigurationError(
                f"pagecast needs the Faust app's consumer_auto_offset_reset to be 'earliest', not {offset_reset!r}."
            )
        self._app = app
        self._job = job
        self._stop_event = threading.Event()
        cluster = job.cluster
        create_raw_topic = partial(app.topic, key_serializer="raw", value_serializer="raw")
        self._input_topic = create_raw_topic(cluster.topic)
        self._counts_topic = create_raw_topic(cluster.get_prefixed_name("counts"))
        # Snapshots exceed Faust's limit of 1 MB for a value, so the table holds only their manifests.
        table_name = cluster.get_prefixed_name("state")
        changelog = app.topic(table_name, key_type=str, key_serializer="raw", value_serializer="json")
        self._table = app.Table(
            table_name, key_type=str, partitions=1, changelog_topic=changelog, use_partitioner=True, store="memory://"
        )
        self._buffered_messages: list[FaustMessage] = []
        # Each is kept only while its calls succeed. After an error, a new one starts from the state on the broker.
        self._forwarder: RecordForwarder | None = None
        self._runner: ModelRunner | None = None
        self._forwarder_lock = asyncio.Lock()
        self._runner_lock = asyncio.Lock()
        app.agent(self._input_topic, name=cluster.get_prefixed_name("count"))(self._run_count_agent)
        app.agent(self._counts_topic, name=cluster.get_prefixed_name("model"))(self._run_model_agent)
        app.add_dependency(self)  # It starts before the app's consumer.

    async def on_start(self) -> None:
        """Prepare the deployment and the app's consumer, then start the hook tasks and the timers.

        Raises:
            PagecastError: As `prepare_worker` does.
            asyncio.CancelledError: The service was stopped during the preparation.
        """
        started_ms = get_wall_time_ms()
        resolved = await asyncio.to_thread(prepare_worker, self._job, self._stop_event)
        if not resolved:
            raise asyncio.CancelledError
        self._settings = resolved.settings
        patches.enable_read_committed(self._app)
        await self._call_with_retry(self._append_barrier)
        task_factories = create_hook_task_factories(self._job, self._settings, started_ms, self._stop_event)
        for task_name, create_task in task_factories.items():
            threading.Thread(target=self._run_hook_task, args=[task_name, create_task], daemon=True).start()
        self.add_future(self._run_timer())
        self.add_future(self._monitor_recovery())

    async def on_stop(self) -> None:
        """Signal the hook tasks, the monitor and the timers to stop."""
        self._stop_event.set()

    def _run_hook_task(self, task_name: str, create_task: TaskFactory) -> None:
        """Run a hook's task on the calling thread until the service stops, and crash the app if it raises.

        A crash sets `has_crashed_app`.
        """
        try:
            run_task(self._job.cluster, task_name, create_task, self._stop_event)
        except Exception as error:
            self.has_crashed_app = True
            asyncio.run_coroutine_threadsafe(self._app.crash(error), self.loop)

    def _append_barrier(self) -> None:
        """Write a record to `NAME.state`, at which Faust's recovery of the table can end.

        The recovery waits for the last offset, which may be a transaction marker or a record that Faust has dropped.
        """
        producer = GaplessProducer(self._job.cluster)
        producer.send_record("state", BARRIER_KEY, BARRIER_VALUE)
        producer.flush_records()

    async def _monitor_recovery(self) -> None:
        """Until the service stops, append a barrier at intervals while Faust is recovering its tables."""
        while not self._stop_event.is_set():
            await asyncio.sleep(RECOVERY_CHECK_INTERVAL_S)
            if patches.is_recovering_tables(self._app):
                await self._call_with_retry(self._append_barrier)

    async def _run_timer(self) -> None:
        """Until the service stops, forward the buffered messages and run the pipeline every `TIMER_INTERVAL_S`."""
        while not self._stop_event.is_set():
            await asyncio.sleep(TIMER_INTERVAL_S)
            await self._flush_buffered_messages()
            if not self._runner_lock.locked():
                async with self._runner_lock:
                    await self._call_with_retry(self._run_idle_slice)

    def _get_assigned_partitions(self, topic: Any) -> list[int]:
        """Return the partitions of the Faust `topic` that are assigned to this worker."""
        name = topic.get_topic_name()
        return [entry.partition for entry in self._app.assignor.assigned_actives() if entry.topic == name]

    async def _run_count_agent(self, stream: Any) -> None:
        """Buffer the messages of the input topic's `stream`, and forward them whenever the buffer is full."""
        async for event in stream.events():
            self._buffered_messages.append(event.message)
            if len(self._buffered_messages) >= MAX_BATCH_EVENTS:
                await self._flush_buffered_messages()

    async def _flush_buffered_messages(self) -> None:
        """Empty the buffer, and return once its messages and any due heartbeats are in `NAME.counts`."""
        async with self._forwarder_lock:
            messages = self._buffered_messages
            self._buffered_messages = []
            partitions = self._get_assigned_partitions(self._input_topic)
            await self._call_with_retry(self._forward_messages, messages, partitions)

    def _forward_messages(self, messages: list[FaustMessage], assigned_partitions: list[int]) -> None:
        """Make one attempt to relay `messages` to `NAME.counts`, with heartbeats for the idle `assigned_partitions`.

        The forwarder is created if there is none. If it raises, it is discarded and the error propagates.
        """
        forwarder = self._forwarder or RecordForwarder(self._job.cluster, self._settings)
        self._forwarder = None
        forwarder.forward_messages(messages, assigned_partitions)
        self._forwarder = forwarder

    async def _run_model_agent(self, stream: Any) -> None:
        """Pass each record of the `stream` of `NAME.counts` to the pipeline."""
        async for event in stream.events():
            async with self._runner_lock:
                await self._call_with_retry(self._consume_counts_record, event.message.offset, event.message.value)

    def _consume_counts_record(self, offset: int, value: bytes) -> None:
        """Make one attempt to process a record of `NAME.counts`, after restoring the model if there is none.

        After an error, which propagates, the model is discarded.
        """
        create_runner = partial(ModelRunner, self._job.cluster, self._settings, self._store_state, self._job.handle)
        runner = self._runner or restore_model(self._job.cluster, None, create_runner)
        self._runner = None
        self._call_or_discard_runner(runner, partial(runner.consume_record, offset, value))

    def _run_idle_slice(self) -> None:
        """Let the pipeline commit between records, or discard it if `NAME.counts` has moved to another worker."""
        runner = self._runner
        self._runner = None
        if runner and self._get_assigned_partitions(self._counts_topic):
            self._call_or_discard_runner(runner, runner.pipeline.run_slice)
        elif runner:
            runner.pipeline.detach_from_server()

    def _call_or_discard_runner(self, runner: ModelRunner, function: Callable[[], None]) -> None:
        """Call `function`, and keep `runner` for the next call.

        If `function` raises, `runner` is detached from the web server and the error propagates.
        """
        try:
            function()
        except BaseException:
            runner.pipeline.detach_from_server()
            raise
        self._runner = runner

    def _store_state(self, state: dict[str, Any]) -> None:
        """Write `state` to the table by key, and block until it is acknowledged, since the log may be trimmed next.

        Raises:
            KafkaException: A write failed, or they took longer than `STORE_TIMEOUT_S`.
        """
        json_state = msgspec.to_builtins(state)

        async def write_records() -> None:
            """Update the table and its changelog one key at a time, in order. None deletes a key."""
            send = partial(self._table.changelog_topic.send, partition=INTERNAL_PARTITION, force=True)
            for key, value in json_state.items():
                patches.set_local_value(self._table, key, value)
                acknowledgement = await send(key=key, value=value, value_serializer="raw" if value is None else "json")
                await acknowledgement

        try:
            asyncio.run_coroutine_threadsafe(asyncio.wait_for(write_records(), STORE_TIMEOUT_S), self.loop).result()
        except (aiokafka.errors.KafkaError, TimeoutError) as error:
            raise create_transient_error(f"The table was not stored: {error!r}") from None

    async def _call_with_retry(self, function: Callable[..., None], *arguments: object) -> None:
        """Run `function(*arguments)` on a thread, and return only once it has succeeded.

        A transient Kafka error is retried without limit. Any other error sets `has_crashed_app` and crashes the app,
        and the call never returns.
        """
        cluster = self._job.cluster

        async def call_once() -> None:
            """Make one attempt. Log and re-raise a transient Kafka error; raise a permanent one as `BrokerError`."""
            try:
                await asyncio.to_thread(function, *arguments)
            except KafkaException as error:
                cluster.raise_if_permanent(error)
                log.warning("Kafka failed, and will be tried again: %s", cluster.describe_error(error))
                raise

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(KafkaException), wait=tenacity.wait_fixed(RESTART_BACKOFF_S)
        )
        try:
            await retrying(call_once)
        except Exception as error:
            self.has_crashed_app = True
            await self._app.crash(error)
            await asyncio.Future()
