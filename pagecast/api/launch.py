"""The one start-up path of the `run` command, `pagecast.run` and `pagecast.mount`.

`RunConfig.parse` validates user-level settings, and `execute_run` runs them. Engines are imported on demand, so that
each run loads only its own.
"""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pagecast.api.client_settings import read_settings_file
from pagecast.api.serving import ServerConfig, serve_until_stopped, start_server
from pagecast.stream.core.errors import ConfigurationError
from pagecast.stream.core.secret import Secret
from pagecast.stream.core.settings import Settings
from pagecast.stream.formats.user_settings import parse_settings

if TYPE_CHECKING:
    import faust

    from pagecast.stream.engines.embedded.engine import EmbeddedJob
    from pagecast.stream.engines.kafka.cluster import Cluster
    from pagecast.stream.engines.kafka.worker import KafkaJob
    from pagecast.stream.hooks.routes import Hook, Table
    from pagecast.stream.hooks.services import Alert
    from pagecast.stream.pipeline.handle import EngineHandle

type StrPath = str | PathLike[str]
type KafkaConfig = Mapping[str, str | Secret] | StrPath

KAFKA_SCHEME = "kafka://"
MAX_REPLICATION_FACTOR = 32_767  # It is an INT16 in the Kafka protocol.
_SERVICE_FLAGS = ("webhook", "slack", "pagerduty", "alertmanager", "command")
_HOOK_FLAGS = (*_SERVICE_FLAGS, "webhook_secret")
_SERVER_FLAGS = ("serve", "token", "public_url", "metric_page")
_NOT_MOUNTABLE_FLAGS = ("out", "state", "follow", "engine")

_mounted_servers = ExitStack()  # They run until the process exits.


@dataclass(frozen=True)
class RunConfig:
    """The validated settings of a run.

    Attributes:
        sources: Files, directories and patterns; or one Kafka URL.
        settings: How records are read, modelled and published.
        infer_step: Whether no step was given, so that it comes from the state or the input.
        hooks: Destinations of live alerts.
        server: The web server's settings, or None for no server.
        output_directory: With files: where the outputs are written.
        state_directory: With files: where snapshots are kept, or None for no state.
        follow: With files: whether to keep reading as they grow.
        cluster: The Kafka cluster and input topic, or None if the sources are files.
        engine: On Kafka: `kafka` or `faust`.
        history: On Kafka: files of past traffic, to learn at the first start.
    """

    sources: Sequence[str]
    settings: Settings
    infer_step: bool
    hooks: Sequence[Hook]
    server: ServerConfig | None
    output_directory: Path
    state_directory: Path | None
    follow: bool
    cluster: Cluster | None
    engine: str
    history: Sequence[str]

    @classmethod
    def parse(
        cls,
        sources: Sequence[StrPath],
        *,
        hooks: Sequence[Table] = (),
        mutes: Sequence[Table] = (),
        out: StrPath = "pagecast-out",
        state: StrPath | None = None,
        follow: bool = False,
        name: str = "pagecast",
        engine: str = "kafka",
        history: Sequence[StrPath] | StrPath = (),
        kafka_config: KafkaConfig | None = None,
        replication_factor: int | None = None,
        **flags: Any,
    ) -> RunConfig:
        """Validate the arguments of `run`, without opening a socket or writing a file.

        Raises:
            ConfigurationError: A setting is unknown, invalid, or does not apply to `sources`.
            OSError: The file `kafka_config` cannot be read.
        """
        hook_flags = {key: flags.pop(key, None) for key in _HOOK_FLAGS}
        server_flags = {key: flags.pop(key, None) for key in _SERVER_FLAGS}
        settings = parse_settings(**flags)
        source_names = [fspath(source) for source in sources]
        history_paths = [history] if isinstance(history, str | PathLike) else history or ()
        if not source_names:
            raise ConfigurationError("A run needs at least one source: a file, or kafka://HOST:PORT/TOPIC.")
        if engine not in ("kafka", "faust"):
            raise ConfigurationError(f"--engine must be kafka or faust, not {engine!r}.")
        cluster = None
        if any(source.startswith(KAFKA_SCHEME) for source in source_names):
            if len(source_names) > 1:
                raise ConfigurationError("A Kafka topic must be the only source.")
            cluster = create_cluster(source_names[0], name, kafka_config, replication_factor)
        elif history_paths:
            raise ConfigurationError("--history is for a Kafka source. With files, list the history among the sources.")
        return cls(
            sources=source_names,
            settings=settings,
            infer_step=flags.get("step") is None,
            hooks=create_all_hooks(hook_flags, hooks, mutes, settings.timezone),
            server=None if server_flags["serve"] is None else ServerConfig.parse(**server_flags),
            output_directory=Path(out),
            state_directory=Path(state) if state else None,
            follow=follow,
            cluster=cluster,
            engine=engine,
            history=[fspath(path) for path in history_paths],
        )


def create_all_hooks(
    flags: Mapping[str, Any], tables: Sequence[Table], mutes: Sequence[Table], timezone: str
) -> list[Hook]:
    """Return the hooks that `flags` name, followed by those in `tables`.

    `${NAME}` in a URL, key, secret or command line is read from the environment.

    Args:
        flags: Values of `--webhook`, `--slack` and the other hook flags, by keyword.
        tables: Hooks, with the keys of `[[hooks]]`.
        mutes: Mutes, with the keys of `[[mutes]]`. They apply to every hook.
        timezone: Zone of the mutes' times that have no offset.

    Raises:
        ConfigurationError: A hook or a mute is invalid.
    """
    from pagecast.stream.hooks.routes import create_hooks

    extra_keys = {"webhook": {"secret": flags.get("webhook_secret")}}
    flag_tables = [{kind: flags[kind], **extra_keys.get(kind, {})} for kind in _SERVICE_FLAGS if flags.get(kind)]
    return create_hooks([*flag_tables, *tables], mutes, timezone)


def create_cluster(url: str, name: str, kafka_config: KafkaConfig | None, replication_factor: int | None) -> Cluster:
    """Return the cluster for `kafka://HOST:PORT/TOPIC`, without connecting. The arguments are those of `run`.

    Raises:
        ConfigurationError: An argument, or a line of the file `kafka_config`, is invalid.
        OSError: The file `kafka_config` cannot be read.
    """
    from pagecast.stream.engines.kafka.cluster import Cluster

    if replication_factor is not None and (
        type(replication_factor) is not int or not 1 <= replication_factor <= MAX_REPLICATION_FACTOR
    ):
        raise ConfigurationError(
            f"--replication-factor must be an integer from 1 to {MAX_REPLICATION_FACTOR:,}, not {replication_factor!r}."
        )
    if isinstance(kafka_config, str | PathLike):
        kafka_config = read_settings_file(Path(kafka_config))
    settings = {key: Secret(value) for key, value in (kafka_config or {}).items()}
    return Cluster(url, name, settings, replication_factor)


def run_files(job: EmbeddedJob, stop: threading.Event) -> None:
    """Run the embedded engine until its input ends or `stop` is set."""
    from pagecast.stream.engines.embedded.engine import run_embedded

    run_embedded(job, stop)


def run_worker(job: KafkaJob, stop: threading.Event) -> None:
    """Run the Kafka engine that `job` names until `stop` is set.

    Raises:
        ConfigurationError: The engine is `faust`, and faust-streaming is not installed.
    """
    from pagecast.stream.engines.kafka import worker

    if job.engine == "kafka":
        return worker.run_worker(job, stop)
    try:
        from pagecast.stream.engines.faust.standalone import run_faust_worker
    except ModuleNotFoundError:
        raise ConfigurationError(
            "--engine faust needs faust-streaming. Install pagecast with its [faust] extra."
        ) from None
    run_faust_worker(job, stop)


def execute_run(
    config: RunConfig,
    stop: threading.Event,
    file_runner: Callable[[EmbeddedJob, threading.Event], None] = run_files,
    worker_runner: Callable[[KafkaJob, threading.Event], None] = run_worker,
) -> None:
    """Start the web server, if any, and block while the engine runs. A server outlives the input, until `stop` is set.

    Args:
        config: What to run.
        stop: Set it to end the run.
        file_runner: Runs a job on files. The command line's adds signal handlers and a progress bar.
        worker_runner: Runs a job on Kafka. The command line's exits the process.

    Raises:
        PagecastError: The server cannot start, or the engine fails on its settings, input, state or broker.
    """
    with ExitStack() as cleanup:
        handle = cleanup.enter_context(start_server(config.server)) if config.server else None
        if config.cluster:
            worker_runner(_create_worker_job(config, handle), stop)
        else:
            file_runner(_create_file_job(config, handle), stop)
            serve_until_stopped(handle, stop)


def run(
    *sources: StrPath,
    on_alert: Callable[[Alert], object] | None = None,
    hooks: Sequence[Table] = (),
    mutes: Sequence[Table] = (),
    out: StrPath = "pagecast-out",
    state: StrPath | None = None,
    follow: bool = False,
    name: str = "pagecast",
    engine: str = "kafka",
    history: Sequence[StrPath] | StrPath = (),
    kafka_config: KafkaConfig | None = None,
    replication_factor: int | None = None,
    stop: threading.Event | None = None,
    **settings: Any,
) -> None:
    """Do what `pagecast run` does, and block until the files end or `stop` is set.

    With `serve` or `follow`, or on Kafka, it blocks until `stop` is set.
    It reads neither `pagecast.toml` nor the `PAGECAST_*` variables.

    Args:
        sources: Files, directories or patterns; or one `kafka://HOST:PORT/TOPIC`.
        on_alert: Called with each live alert as a dict, on its own thread.
        hooks: Dicts with the keys of `[[hooks]]` in `pagecast.toml`.
        mutes: Dicts with the keys of `[[mutes]]`.
        out: With files: the output directory.
        state: With files: the snapshot directory.
        follow: With files: keep reading as they grow.
        name: On Kafka: the prefix of the topics and consumer groups.
        engine: On Kafka: `kafka` or `faust`.
        history: On Kafka: files of past traffic, to learn at the first start.
        kafka_config: On Kafka: client settings, as a dict or the path of a file of `key=value` lines.
        replication_factor: On Kafka: replicas of each topic that pagecast creates. The default is the input topic's.
        stop: Set it from another thread to end the run.
        settings: The other flags of `pagecast run`, such as `step`, `slack` and `serve`.

    Raises:
        PagecastError: A setting or the input is invalid, or no broker can be reached.
    """
    config = RunConfig.parse(
        sources,
        hooks=[*hooks, {"callback": on_alert}] if on_alert else hooks,
        mutes=mutes,
        out=out,
        state=state,
        follow=follow,
        name=name,
        engine=engine,
        history=history,
        kafka_config=kafka_config,
        replication_factor=replication_factor,
        **settings,
    )
    execute_run(config, stop or threading.Event())


def mount(
    app: faust.App,
    topic: str,
    *,
    name: str = "pagecast",
    history: Sequence[StrPath] | StrPath = (),
    hooks: Sequence[Table] = (),
    mutes: Sequence[Table] = (),
    kafka_config: KafkaConfig | None = None,
    replication_factor: int | None = None,
    **settings: Any,
) -> None:
    """Add pagecast's agents and table to a Faust app.

    The keywords are those of `run` that apply on Kafka, except `engine`, `on_alert` and `stop`. pagecast has Kafka
    clients of its own, so a cluster with TLS or SASL needs `kafka_config`. With `serve`, the web server starts at
    once, and runs until the process exits.

    Args:
        app: An app that has not started. Its brokers are used.
        topic: Name of the input topic.

    Raises:
        PagecastError: A setting is invalid.
    """
    from pagecast.stream.engines.faust.agents import PagecastService

    if unsupported := [key for key in _NOT_MOUNTABLE_FLAGS if key in settings]:
        raise ConfigurationError(f"pagecast.mount has no setting {unsupported[0]!r}.")
    servers = ",".join(f"{url.host}:{url.port or 9092}" for url in app.conf.broker)
    config = RunConfig.parse(
        [f"{KAFKA_SCHEME}{servers}/{topic}"],
        hooks=hooks,
        mutes=mutes,
        name=name,
        engine="faust",
        history=history,
        kafka_config=kafka_config,
        replication_factor=replication_factor,
        **settings,
    )
    handle = _mounted_servers.enter_context(start_server(config.server)) if config.server else None
    PagecastService(app, _create_worker_job(config, handle))


def _create_file_job(config: RunConfig, handle: EngineHandle | None) -> EmbeddedJob:
    """Return the embedded engine's job for `config`. `handle` connects it to the web server, if there is one."""
    from pagecast.stream.engines.embedded.engine import EmbeddedJob

    return EmbeddedJob(
        paths=config.sources,
        settings=config.settings,
        output_directory=config.output_directory,
        state_directory=config.state_directory,
        infer_step=config.infer_step,
        follow=config.follow,
        hooks=_add_page_url_to_hooks(config, handle),
        handle=handle,
    )


def _create_worker_job(config: RunConfig, handle: EngineHandle | None) -> KafkaJob:
    """Return a Kafka worker's job for `config`. `handle` connects it to the web server, if there is one."""
    from pagecast.stream.engines.kafka.worker import KafkaJob

    assert config.cluster
    return KafkaJob(
        cluster=config.cluster,
        settings=config.settings,
        infer_step=config.infer_step,
        history=config.history,
        hooks=_add_page_url_to_hooks(config, handle),
        engine=config.engine,
        handle=handle,
    )


def _add_page_url_to_hooks(config: RunConfig, handle: EngineHandle | None) -> Sequence[Hook]:
    """Return the hooks of `config`, with `page_url` set if the web page is served."""
    if not config.server or not handle:
        return config.hooks
    page_url = config.server.access.public_url or handle.address
    return [replace(hook, page_url=page_url) for hook in config.hooks]
