"""`--engine faust`: a Faust app that runs only pagecast."""

import asyncio
import logging
import ssl
import tempfile
import threading
import time
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import aiokafka.errors
import faust

from pagecast.stream.core.errors import BrokerError, ConfigurationError, PagecastError
from pagecast.stream.core.secret import Secret
from pagecast.stream.engines.faust import patches
from pagecast.stream.engines.faust.agents import PagecastService
from pagecast.stream.engines.kafka.cluster import Cluster
from pagecast.stream.engines.kafka.session import RESTART_BACKOFF_S
from pagecast.stream.engines.kafka.worker import SHUTDOWN_TIMEOUT_S, KafkaJob

LOG_INTERVAL_S = 30
_CLIENT_LOGGERS = (
    "aiokafka",
    "aiokafka.consumer.fetcher",
    "aiokafka.consumer.group_coordinator",
    "aiokafka.producer.sender",
)

log = logging.getLogger(__name__)


class ClientLogFilter(logging.Filter):
    """Redacts aiokafka's warnings, and passes each kind once in `LOG_INTERVAL_S`.

    While a broker is down, aiokafka logs every attempt to reach it.
    """

    def __init__(self, cluster: Cluster) -> None:
        """Redact the credentials of `cluster`."""
        super().__init__()
        self._cluster = cluster
        self._next_log_times_s: dict[tuple[str, int], float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        """Redact `record` in place, and return False if its call site has logged a warning in `LOG_INTERVAL_S`."""
        if record.levelno >= logging.WARNING:
            call_site = (record.name, record.lineno)
            if time.monotonic() < self._next_log_times_s.get(call_site, 0):
                return False
            self._next_log_times_s[call_site] = time.monotonic() + LOG_INTERVAL_S
        record.msg = self._cluster.redact_credentials(record.getMessage())
        record.args = None
        return True


def run_faust_worker(job: KafkaJob, stop: threading.Event) -> None:
    """Run the `faust` engine until `stop` is set. After a recoverable failure of Faust, a new app continues.

    Raises:
        PagecastError: A setting is invalid, the state is lost, or Faust failed in another way.
    """
    job.cluster.connect()  # This validates the client settings before Faust can quote one in an error.
    log_filter = ClientLogFilter(job.cluster)
    with ExitStack() as cleanup:
        for logger in map(logging.getLogger, _CLIENT_LOGGERS):
            logger.addFilter(log_filter)
            cleanup.callback(logger.removeFilter, log_filter)
        while not stop.is_set():
            with tempfile.TemporaryDirectory() as data_directory:
                asyncio.new_event_loop().run_until_complete(_run_app(job, stop, data_directory))
            stop.wait(RESTART_BACKOFF_S)


async def _run_app(job: KafkaJob, stop: threading.Event, data_directory: str) -> None:
    """Run one Faust app with pagecast until `stop` is set or the app fails.

    It returns normally after a failure from which a new app can recover: an assertion in Faust, or a broker outage.

    Raises:
        PagecastError: Any other failure.
    """
    cluster = job.cluster
    app = _create_app(cluster, data_directory)
    service = PagecastService(app, job)
    start_task = asyncio.ensure_future(app.start())
    while not stop.is_set() and not app.crash_reason and not (start_task.done() and start_task.exception()):
        await asyncio.sleep(0.1)
    error = app.crash_reason or (start_task.exception() if start_task.done() else None)
    if app.crash_reason:
        patches.disable_final_commit(app)
    has_stopped, _ = await asyncio.wait([asyncio.ensure_future(app.stop())], timeout=SHUTDOWN_TIMEOUT_S - 1)
    if not error:
        return
    if isinstance(error, PagecastError):
        raise error
    reason = cluster.redact_credentials(repr(error))
    if has_stopped and not service.has_crashed_app and isinstance(error, AssertionError):
        log.warning("Faust failed one of its own checks, and starts again from the last commit.")
    elif has_stopped and not service.has_crashed_app and _is_broker_outage(error):
        log.warning("Faust lost a broker, and starts again from the last commit: %s", reason)
    else:
        raise BrokerError(f"Faust stopped: {reason}")


def _create_app(cluster: Cluster, data_directory: str) -> faust.App:
    """Return a Faust app for `cluster` with the consumer group `NAME.faust`, which creates no topic or web server.

    Faust keeps its local files in `data_directory`. Invalid TLS or SASL settings raise `ConfigurationError`.
    """
    session_timeout_ms = int(cluster.client_settings.get("session.timeout.ms", Secret("10000")).reveal_value())
    return faust.App(
        cluster.get_prefixed_name("faust"),
        broker=[f"kafka://{server}" for server in cluster.servers.split(",")],
        broker_credentials=_create_credentials(cluster.client_settings),
        broker_session_timeout=session_timeout_ms / 1000,
        broker_heartbeat_interval=1,
        broker_commit_interval=1,
        consumer_metadata_max_age_ms=5000,
        datadir=data_directory,
        topic_allow_declare=False,
        topic_disable_leader=True,
        stream_recovery_delay=0,
        web_enabled=False,
    )


def _is_broker_outage(error: BaseException | None) -> bool:
    """Return whether `error`, or an exception that it wraps, comes from a broker that is down or has moved."""
    while error:
        if isinstance(error, TimeoutError | ConnectionError) or (
            isinstance(error, aiokafka.errors.KafkaError) and error.retriable
        ):
            return True
        error = error.__cause__
    return False


def _create_credentials(secrets: Mapping[str, Secret]) -> Any:
    """Return the TLS and SASL properties among the librdkafka settings `secrets` as Faust's credentials, or None.

    Raises:
        ConfigurationError: A TLS file cannot be loaded, or Faust does not support the SASL mechanism.
    """
    settings = {key: value.reveal_value() for key, value in secrets.items()}
    protocol = settings.get("security.protocol", "").upper()
    context = None
    if protocol.endswith("SSL"):
        try:
            context = ssl.create_default_context(cafile=settings.get("ssl.ca.location"))
            if certificate := settings.get("ssl.certificate.location"):
                context.load_cert_chain(certificate, settings.get("ssl.key.location"), settings.get("ssl.key.password"))
        except OSError as error:
            raise ConfigurationError(f"A TLS file cannot be used: {error.strerror}.") from None
    if protocol.startswith("SASL"):
        mechanism = settings.get("sasl.mechanism") or settings.get("sasl.mechanisms")
        username = settings.get("sasl.username")
        password = settings.get("sasl.password")
        try:
            return faust.SASLCredentials(username=username, password=password, ssl_context=context, mechanism=mechanism)
        except ValueError:
            raise ConfigurationError("The faust engine does not support this sasl.mechanism.") from None
    return faust.SSLCredentials(context) if context else None
