"""The commands. Each imports its dependencies on demand, so that `--help` loads no large package.

A command's docstring is its help text, and its parameter names are its keys in `pagecast.toml`.
"""

import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pagecast.api.client_settings import load_client_settings
from pagecast.api.launch import KAFKA_SCHEME, RunConfig, create_all_hooks, create_cluster, execute_run
from pagecast.cli import options, process
from pagecast.cli.arguments import RedactingCommand, RedactingGroup, reject_secret_sources
from pagecast.stream.core.errors import ConfigurationError
from pagecast.stream.core.settings import Settings
from pagecast.stream.formats.user_settings import parse_settings

if TYPE_CHECKING:
    from pagecast.offline.input import OfflineInput
    from pagecast.stream.engines.embedded.engine import EmbeddedJob
    from pagecast.stream.engines.kafka.cluster import Cluster
    from pagecast.stream.sources.finite import ProgressCallback

log = logging.getLogger("pagecast")
app = typer.Typer(cls=RedactingGroup, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)
hooks_app = typer.Typer(
    cls=RedactingGroup, no_args_is_help=True, rich_markup_mode=None, help="Check the hooks that alerts are sent to."
)
app.add_typer(hooks_app, name="hooks")


def main() -> None:
    """Run the command in `sys.argv`, and exit with its status: 2 for bad usage or unreadable input.

    It first configures logging, garbage collection and BLAS threads for the whole process.
    """
    process.configure_process()
    sys.exit(process.run_command(lambda: app(prog_name="pagecast")))


@app.callback(invoke_without_command=True)
def apply_global_options(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False
) -> None:
    """Forecasts, impulses and alerts from web page views.

    Every flag is also a key in pagecast.toml and a PAGECAST_* variable.

    \b
    Examples:
      pagecast demo
      pagecast forecast export.csv --plot forecast.png
      pagecast forecast wikipedia:en/Coffee
      pagecast run access.log --follow --state state
    \f
    This runs before every command. It handles `--version`, and loads `pagecast.toml` as the command's defaults.
    """
    if version:
        from importlib import metadata

        print("pagecast", metadata.version("pagecast"))
        raise typer.Exit
    defaults = options.read_flag_defaults()
    # The nested key is for the subcommand `hooks test`.
    context.default_map = {str(context.invoked_subcommand): defaults | {"test": defaults}}


@app.command("run", cls=RedactingCommand)
@options.add_flags(
    options.INPUT_FLAGS,
    options.MODEL_FLAGS,
    options.PUBLISH_FLAGS,
    options.ALERT_FLAGS,
    options.HOOK_FLAGS,
    options.SERVER_FLAGS,
)
def run_pipeline(
    sources: options.Sources,
    state: options.State = None,
    out: options.Out = Path("pagecast-out"),
    follow: options.Follow = False,
    name: options.Name = "pagecast",
    engine: options.Engine = "kafka",
    history: options.History = None,
    kafka_config: options.KafkaConfig = None,
    replication_factor: options.ReplicationFactor = None,
    **flags: Any,
) -> None:
    """Publish forecasts, impulses and alerts, from files or from kafka://HOST:PORT/TOPIC.

    \b
    Examples:
      pagecast run views.csv --out results
      pagecast run access.log --follow --state state --serve 8000 --slack "$URL"
      pagecast run kafka://localhost:9092/views --history export.csv
    """
    reject_secret_sources(sources)
    is_worker = any(source.startswith(KAFKA_SCHEME) for source in sources)
    stop = process.configure_worker_process() if is_worker else threading.Event()
    hooks, mutes = options.read_hook_tables()
    config = RunConfig.parse(
        sources,
        hooks=hooks,
        mutes=mutes,
        out=out,
        state=state,
        follow=follow,
        name=name,
        engine=engine,
        history=history or (),
        kafka_config=load_client_settings(kafka_config) if is_worker else None,
        replication_factor=replication_factor,
        **flags,
    )
    execute_run(config, stop, file_runner=_run_files_interactively, worker_runner=process.run_worker_and_exit)


def _run_files_interactively(job: EmbeddedJob, stop: threading.Event) -> None:
    """Run the embedded engine with signal handlers, a progress bar and a final report. Exit 130 if interrupted."""
    from pagecast.cli import terminal
    from pagecast.stream.engines.embedded.engine import run_embedded

    with terminal.show_progress() as on_progress:
        report = run_embedded(job, stop, lambda: process.install_signal_handlers(stop), on_progress)
    log.info("%s", report.format_report(job.output_directory))
    if report.was_interrupted:
        log.error("Stopped before the end of the input.%s", " Run it again to resume." if job.state_directory else "")
        raise typer.Exit(130)


@app.command("forecast", cls=RedactingCommand)
@options.add_flags(options.INPUT_FLAGS, options.MODEL_FLAGS)
def forecast_pages(
    sources: options.Sources,
    total: options.Total = None,
    output: options.Output = None,
    plot: options.Plot = None,
    json: options.Json = False,
    **flags: Any,
) -> None:
    """Forecast every page. Piped, it prints CSV: page,time,median,mean,lower,upper.

    \b
    Examples:
      pagecast forecast export.csv --plot forecast.png
      pagecast forecast 'logs/*.gz' --step 1h --group '/product/*'
      pagecast forecast export.xlsx --total next-month --holidays US
    """
    from pagecast.cli import printing
    from pagecast.tables.writers import create_file_writer

    write_file = create_file_writer(output) if output else None
    if plot:
        from pagecast.tables.plotting import plot_forecasts, validate_plot_path

        validate_plot_path(plot)
    with _open_offline_input(sources, flags) as (offline_input, on_progress):
        replay = offline_input.replay_counts(on_progress)
        tables = [replay.forecast_total(total)] if total else replay.generate_forecasts(on_progress)
        if write_file:
            write_file(tables)
        else:
            printing.print_tables(tables, json, replay)
        if plot:
            horizon = offline_input.settings.effective_horizon
            figure = plot_forecasts(replay.query, replay.counts, replay.list_impulse_onsets(), horizon)
            figure.savefig(plot)


@app.command("backtest", cls=RedactingCommand)
@options.add_flags(options.INPUT_FLAGS, options.MODEL_FLAGS, options.ALERT_FLAGS)
def run_backtest(
    sources: options.Sources,
    plot: options.Plot = None,
    json: options.Json = False,
    alerts: options.Alerts = False,
    **flags: Any,
) -> None:
    """Replay past traffic, and score each model and baseline by horizon. Piped, it prints CSV.

    \b
    Examples:
      pagecast backtest export.csv --plot scores.png
      pagecast backtest access.log --alerts
    """
    from pagecast.cli import printing
    from pagecast.offline.backtest import Backtest, replay_incidents

    if plot:
        from pagecast.tables.plotting import plot_scores, validate_plot_path

        validate_plot_path(plot)
    with _open_offline_input(sources, flags) as (offline_input, on_progress):
        if alerts:
            printing.print_incidents(replay_incidents(offline_input), json)
            return
        backtest = Backtest(offline_input)
        scorecard = backtest.compute_scorecard(backtest.compute_forecasts(on_progress))
        step = backtest.settings.immutable_settings["step"]
        fields = {"step": step, "pages": len(backtest.pages), "origins": len(backtest.origins)}
        printing.print_scorecard(fields, scorecard, json)
        if plot:
            plot_scores(scorecard, step, plot)


@app.command("fill", cls=RedactingCommand)
@options.add_flags(options.INPUT_FLAGS)
def fill_input_gaps(
    sources: options.Sources, output: options.Output = None, json: options.Json = False, **flags: Any
) -> None:
    """Fill the gaps in past traffic. Piped, it prints CSV: page,time,views,filled.

    \b
    Example:
      pagecast fill export.csv --output filled.parquet
    """
    from pagecast.cli import printing
    from pagecast.offline.imputation import fill_gaps
    from pagecast.tables.writers import create_file_writer

    write_file = create_file_writer(output) if output else None
    with _open_offline_input(sources, flags, default_step="1h") as (offline_input, _):
        tables = fill_gaps(offline_input)
        if write_file:
            write_file(tables)
        else:
            printing.print_tables(tables, json)


@app.command("count", cls=RedactingCommand)
@options.add_flags(options.INPUT_FLAGS)
def count_views(
    sources: options.Sources, output: options.Output = None, json: options.Json = False, **flags: Any
) -> None:
    """Count views per page and bucket. Piped, it prints CSV: page,time,views.

    \b
    Examples:
      pagecast count access.log --step 1d --exclude '/admin/*'
      pagecast count access.log --keep all
      pagecast count events.jsonl --page-field properties.path
    """
    from pagecast.cli import printing
    from pagecast.tables.writers import create_file_writer

    write_file = create_file_writer(output) if output else None
    with _open_offline_input(sources, flags, default_step="1h") as (offline_input, _):
        tables = [offline_input.build_count_table()]
        if write_file:
            write_file(tables)
        else:
            printing.print_tables(tables, json)


@app.command("send", cls=RedactingCommand)
@options.add_flags(options.INPUT_FLAGS)
def send_to_kafka(
    sources: Annotated[list[str], typer.Argument(metavar="SOURCE... kafka://HOST:PORT/TOPIC")],
    kafka_config: options.KafkaConfig = None,
    replication_factor: options.ReplicationFactor = None,
    **flags: Any,
) -> None:
    """Send files to a Kafka topic in time order, then mark the time through which they are complete.

    \b
    Example:
      pagecast send export.csv kafka://localhost:9092/views
    """
    from pagecast.stream.engines.kafka.loader import send_records

    if len(sources) < 2 or not sources[-1].startswith(KAFKA_SCHEME):
        raise ConfigurationError("send takes one or more files, then kafka://HOST:PORT/TOPIC.")
    cluster = _create_cluster_from_flags(sources[-1], kafka_config, replication_factor=replication_factor)
    with _open_offline_input(sources[:-1], flags, preaggregate=False) as (offline_input, _):
        record_count = send_records(offline_input.finite_input.records, offline_input.buckets, cluster)
    log.info("Sent %s records to %s.", f"{record_count:,}", cluster.topic)


@app.command("status", cls=RedactingCommand)
def show_status(
    source: Annotated[str | None, typer.Argument(metavar="[kafka://HOST:PORT/TOPIC]")] = None,
    name: options.Name = "pagecast",
    state: options.State = None,
    kafka_config: options.KafkaConfig = None,
    json: options.Json = False,
) -> None:
    """Show the status of a run on Kafka, or of one with --state."""
    from pagecast.cli import printing

    if source:
        from pagecast.stream.engines.kafka.status import read_status

        printing.print_fields(read_status(_create_cluster_from_flags(source, kafka_config, name)), json)
    elif state:
        from pagecast.stream.engines.embedded.engine import read_state_status

        printing.print_fields(read_state_status(state), json)
    else:
        raise ConfigurationError("status takes kafka://HOST:PORT/TOPIC, or --state DIR.")


@app.command("topics", cls=RedactingCommand)
def print_topic_script(
    source: options.Topic,
    name: options.Name = "pagecast",
    principal: options.Principal = "User:pagecast",
    replication_factor: options.ReplicationFactor = None,
) -> None:
    """Print the topics, settings and ACLs that a worker needs, as a script for an administrator."""
    from pagecast.stream.engines.kafka.topics import format_admin_script

    print(format_admin_script(_create_cluster_from_flags(source, None, name, replication_factor), principal))


@hooks_app.command("test", cls=RedactingCommand)
@options.add_flags(options.HOOK_FLAGS)
def test_hooks(**flags: Any) -> None:
    """Fire and resolve a sample incident at each hook. Exits 1 if any fails."""
    from pagecast.stream.hooks.sample import send_sample_incident

    tables, mutes = options.read_hook_tables()
    hooks = create_all_hooks(flags, tables, mutes, Settings.timezone)
    if not hooks:
        raise ConfigurationError(
            "There are no hooks. Give a flag such as --webhook URL, or [[hooks]] in pagecast.toml."
        )
    results = [send_sample_incident(hook) for hook in hooks]
    if not all(results):
        raise typer.Exit(1)


@app.command("demo", cls=RedactingCommand)
def start_demo(serve: options.Serve = None, token: options.Token = None) -> None:
    """Show the web page on simulated traffic, with a surge, an outage and a new year.

    On a terminal, or with --serve, it runs until Ctrl-C.
    """
    from pagecast.cli.demo import run_demo

    run_demo(serve, token)


@contextmanager
def _open_offline_input(
    sources: list[str], flags: dict[str, Any], default_step: str | None = None, preaggregate: bool = True
) -> Iterator[tuple[OfflineInput, ProgressCallback]]:
    """Read the sources of a stateless command under a progress bar, and on exit log the record counts.

    Such a command has no `rejected` output, so the log also locates the rejected records.

    Args:
        sources: The command's SOURCE arguments.
        flags: Values of the flags that are settings, by parameter name.
        default_step: The step if `--step` is not given and none can be inferred; None for that of `Settings`.
        preaggregate: Whether records may be summed as they are read.

    Yields:
        The input, and the callback that updates the progress bar.

    Raises:
        PagecastError: A flag is invalid, or a source is unreadable or has no valid record.
    """
    from pagecast.cli import terminal
    from pagecast.offline.input import OfflineInput

    reject_secret_sources(sources)
    settings = parse_settings(**flags | {"step": flags["step"] or default_step})
    infer_step = flags["step"] is None
    with terminal.show_progress() as on_progress:
        offline_input = OfflineInput.from_sources(sources, settings, infer_step, preaggregate, on_progress)
        yield offline_input, on_progress
    log.info("%s", offline_input.finite_input.format_report())


def _create_cluster_from_flags(
    url: str, kafka_config: Path | None, name: str = "pagecast", replication_factor: int | None = None
) -> Cluster:
    """Return the cluster for `url`, with client settings from the file `kafka_config` and `PAGECAST_KAFKA_*`.

    The variables are read from the environment. It raises as `create_cluster` does.
    """
    return create_cluster(url, name, load_client_settings(kafka_config), replication_factor)
