"""Every flag, defined once. A flag overrides its `PAGECAST_*` variable, which overrides its key in `pagecast.toml`.

The aliases are plain assignments, since Typer reads `Annotated` at run time.
"""

import difflib
import inspect
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pagecast.models import MODEL_NAMES
from pagecast.stream.core.errors import ConfigurationError
from pagecast.stream.core.secret import Secret, quote_identifier
from pagecast.stream.core.settings import KEEP_OPTIONS, Settings

if TYPE_CHECKING:
    from pagecast.stream.hooks.routes import Table

# The annotation and the default of each flag, by parameter name.
type FlagGroup = dict[str, tuple[Any, Any]]

CONFIG_PATH = Path("pagecast.toml")
_TABLE_KEYS = ("hooks", "mutes")
_LIST_KEYS = ("history", "keep", "include", "exclude", "group", "metric_page")
_config_keys: list[str] = []
_secret_config_keys: set[str] = set()


def _define_flag(name: str, metavar: str | None, help_text: str, is_secret: bool = False) -> Any:
    """Return the Typer option `--name` with its `PAGECAST_*` variable, and register its key in `pagecast.toml`.

    Args:
        name: The flag, without its leading dashes.
        metavar: The value's placeholder in `--help`, or None for a Boolean flag.
        help_text: The description in `--help`.
        is_secret: Whether to parse the value as a `Secret`.
    """
    key = name.replace("-", "_")
    _config_keys.append(key)
    if is_secret:
        _secret_config_keys.add(key)
    return typer.Option(
        f"--{name}",
        envvar=f"PAGECAST_{key.upper()}",
        show_envvar=False,
        metavar=metavar,
        help=help_text,
        parser=Secret if is_secret else None,
    )


Sources = Annotated[
    list[str],
    typer.Argument(
        metavar="SOURCE...",
        help="Exports or logs: files, directories or patterns; - for standard input; wikipedia:en/Article.",
    ),
]
Topic = Annotated[str, typer.Argument(metavar="kafka://HOST:PORT/TOPIC")]
Step = Annotated[
    str | None,
    _define_flag(
        "step", "DURATION", "Bucket length, 1m to 1d. Inferred for a table of counts; else 5m (count, fill: 1h)."
    ),
]
Timezone = Annotated[str, _define_flag("timezone", "ZONE", "Time zone of the buckets, and of times without an offset.")]
Horizon = Annotated[
    int | None, _define_flag("horizon", "N", "Buckets to forecast. Default: 28 days at a daily step, else 24 hours.")
]
Model = Annotated[str, _define_flag("model", "MODEL", f"One of {', '.join(MODEL_NAMES)}.")]
Holidays = Annotated[
    str | None, _define_flag("holidays", "REGION", "Learn the holidays of a region: US, DE-BY, US,GB and so on.")
]
Events = Annotated[
    Path | None, _define_flag("events", "FILE", "Learn custom events, such as sales: CSV of name,start,end.")
]
Total = Annotated[
    str | None,
    _define_flag("total", "PERIOD", "One total per page, for next-month, next-week, 30d, 2027-02 or DAY..DAY."),
]
PublishEvery = Annotated[
    str | None, _define_flag("publish-every", "DURATION", "Publish all forecasts at this interval.")
]
Lateness = Annotated[str, _define_flag("lateness", "DURATION", "How long a live bucket waits for late records.")]
MaxPages = Annotated[
    int, _define_flag("max-pages", "N", "Maximum number of pages to model. The rest are summed in (other).")
]
FalseAlerts = Annotated[
    float, _define_flag("false-alerts", "N", "Target maximum of false alerts per week, for the whole site.")
]
Capacity = Annotated[
    str | None,
    _define_flag("capacity", "VIEWS", "Alert when the site's forecast exceeds this many per bucket, or 800/1m."),
]
Webhook = Annotated[Secret | None, _define_flag("webhook", "URL", "Post live alerts to this URL.", is_secret=True)]
WebhookSecret = Annotated[
    Secret | None,
    _define_flag("webhook-secret", "SECRET", "Sign webhook requests with this Standard Webhooks key.", is_secret=True),
]
Slack = Annotated[
    Secret | None, _define_flag("slack", "URL", "Send live alerts to this incoming webhook.", is_secret=True)
]
PagerDuty = Annotated[
    Secret | None, _define_flag("pagerduty", "KEY", "Send live alerts to this routing key.", is_secret=True)
]
Alertmanager = Annotated[
    Secret | None,
    _define_flag("alertmanager", "URL", "Send live alerts to these comma-separated instances.", is_secret=True),
]
Command = Annotated[
    Secret | None,
    _define_flag("command", "COMMAND", "Run this for each live alert, with JSON on standard input.", is_secret=True),
]
Alerts = Annotated[bool, _define_flag("alerts", None, "List the incidents that would have fired, and send nothing.")]
State = Annotated[Path | None, _define_flag("state", "DIR", "Save snapshots in this directory, and resume from them.")]
Out = Annotated[Path, _define_flag("out", "DIR", "Write the four output files in this directory.")]
Follow = Annotated[bool, _define_flag("follow", None, "Keep reading as the files grow.")]
Name = Annotated[str, _define_flag("name", "NAME", "On Kafka: the prefix of the topics and consumer groups.")]
Engine = Annotated[str, _define_flag("engine", "ENGINE", "On Kafka: kafka or faust.")]
History = Annotated[
    list[str] | None,
    _define_flag("history", "FILE", "On Kafka: past traffic to learn at the first start. May be repeated."),
]
KafkaConfig = Annotated[
    Path | None,
    _define_flag("kafka-config", "FILE", "Client settings, as key=value lines. PAGECAST_KAFKA_* adds to them."),
]
ReplicationFactor = Annotated[
    int | None,
    _define_flag(
        "replication-factor", "N", "On Kafka: replicas of each topic that pagecast creates. Default: the input's."
    ),
]
Principal = Annotated[str, _define_flag("principal", "NAME", "The worker's Kafka principal, for the ACLs.")]
Json = Annotated[bool, _define_flag("json", None, "Print JSON; for a table, JSON Lines.")]
Output = Annotated[Path | None, _define_flag("output", "FILE", "Write a .csv, .parquet or .jsonl file.")]
Plot = Annotated[Path | None, _define_flag("plot", "FILE", "Save a plot as a .png, .svg or .pdf file.")]
PageField = Annotated[
    str | None, _define_flag("page-field", "NAME", "The column of pages, or a path such as request.uri.")
]
TimeField = Annotated[str | None, _define_flag("time-field", "NAME", "The column of times.")]
ViewsField = Annotated[str | None, _define_flag("views-field", "NAME", "The column of views.")]
DateOrder = Annotated[str | None, _define_flag("date-order", "ORDER", "dmy, mdy or ymd, for dates like 01/02/27.")]
Keep = Annotated[
    list[str] | None,
    _define_flag(
        "keep", "WHAT", f"Disable a filter: {', '.join(KEEP_OPTIONS)}. '?id' keeps that parameter in a page's name."
    ),
]
Include = Annotated[list[str] | None, _define_flag("include", "PATTERN", "Count only matching pages, as in '/docs/*'.")]
Exclude = Annotated[list[str] | None, _define_flag("exclude", "PATTERN", "Exclude matching pages.")]
Group = Annotated[
    list[str] | None, _define_flag("group", "PATTERN", "Count matching pages as one, as in '/product/*'.")
]
WikipediaUrl = Annotated[str, _define_flag("wikipedia-url", "URL", "Base URL of the API for wikipedia: sources.")]
Serve = Annotated[str | None, _define_flag("serve", "HOST:PORT", "Serve the web page, the API and /metrics.")]
Token = Annotated[
    Secret | None,
    _define_flag("token", "SECRET", "Access token for --serve. Required except on loopback.", is_secret=True),
]
PublicUrl = Annotated[
    str | None, _define_flag("public-url", "URL", "External URL of the web page, for links in alerts.")
]
MetricPage = Annotated[
    list[str] | None, _define_flag("metric-page", "PAGE", "Export metrics for this page instead of the 20 busiest.")
]

# Flags that several commands share. All but the last two groups are fields of `Settings`.
INPUT_FLAGS: FlagGroup = {
    "step": (Step, None),
    "timezone": (Timezone, Settings.timezone),
    "page_field": (PageField, None),
    "time_field": (TimeField, None),
    "views_field": (ViewsField, None),
    "date_order": (DateOrder, None),
    "keep": (Keep, None),
    "include": (Include, None),
    "exclude": (Exclude, None),
    "group": (Group, None),
    "wikipedia_url": (WikipediaUrl, Settings.wikipedia_url),
}
MODEL_FLAGS: FlagGroup = {
    "horizon": (Horizon, None),
    "model": (Model, Settings.model),
    "holidays": (Holidays, None),
    "events": (Events, None),
    "max_pages": (MaxPages, Settings.max_pages),
}
ALERT_FLAGS: FlagGroup = {"false_alerts": (FalseAlerts, Settings.false_alerts), "capacity": (Capacity, None)}
PUBLISH_FLAGS: FlagGroup = {"publish_every": (PublishEvery, None), "lateness": (Lateness, f"{Settings.lateness_s}s")}
HOOK_FLAGS: FlagGroup = {
    "webhook": (Webhook, None),
    "webhook_secret": (WebhookSecret, None),
    "slack": (Slack, None),
    "pagerduty": (PagerDuty, None),
    "alertmanager": (Alertmanager, None),
    "command": (Command, None),
}
SERVER_FLAGS: FlagGroup = {
    "serve": (Serve, None),
    "token": (Token, None),
    "public_url": (PublicUrl, None),
    "metric_page": (MetricPage, None),
}


def add_flags[Function: Callable[..., None]](*groups: FlagGroup) -> Callable[[Function], Function]:
    """Return a decorator that adds the flags of `groups` to a command, which receives their values as `**flags`."""
    flags = {name: flag for group in groups for name, flag in group.items()}

    def extend_signature(command: Function) -> Function:
        """Replace `**flags` by one keyword parameter per flag in the signature that Typer reads from `command`."""
        parameters = [
            parameter
            for parameter in inspect.signature(command).parameters.values()
            if parameter.kind != inspect.Parameter.VAR_KEYWORD
        ]
        parameters += [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=annotation, default=default)
            for name, (annotation, default) in flags.items()
        ]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ |= {name: annotation for name, (annotation, _) in flags.items()}
        return command

    return extend_signature


def read_flag_defaults() -> dict[str, str | Secret | list[str]]:
    """Return the flag values in `pagecast.toml` by parameter name, as the text that would follow each flag.

    Raises:
        ConfigurationError: The file is invalid, a key is unknown, or a single-valued key has a list or table.
    """
    defaults: dict[str, str | Secret | list[str]] = {}
    for raw_key, value in _read_config_file().items():
        if raw_key in _TABLE_KEYS:
            continue
        key = raw_key.replace("-", "_")
        if key not in _config_keys:
            close_keys = difflib.get_close_matches(key, _config_keys, 1)
            hint = f" Did you mean {close_keys[0]}?" if close_keys else ""
            raise ConfigurationError(f"{CONFIG_PATH} has the unknown key {quote_identifier(raw_key)}.{hint}")
        if key in _LIST_KEYS:
            defaults[key] = list(map(str, value if isinstance(value, list) else [value]))
        elif isinstance(value, list | dict):
            raise ConfigurationError(f"In {CONFIG_PATH}, {raw_key} takes a single value.")
        else:
            defaults[key] = Secret(str(value)) if key in _secret_config_keys else str(value)
    return defaults


def read_hook_tables() -> tuple[list[Table], list[Table]]:
    """Return the `[[hooks]]` and the `[[mutes]]` of `pagecast.toml`, with each credential as a `Secret`.

    Raises:
        ConfigurationError: The file is invalid, either key is not an array of tables, or a hook has `callback`.
    """
    from pagecast.stream.hooks.routes import wrap_secrets

    config = _read_config_file()
    for key in _TABLE_KEYS:
        tables = config.setdefault(key, [])
        if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
            raise ConfigurationError(f"In {CONFIG_PATH}, start each of the {key} with [[{key}]].")
    if any("callback" in table for table in config["hooks"]):
        raise ConfigurationError(f"A `callback` hook can be configured only from Python, not in {CONFIG_PATH}.")
    return [wrap_secrets(table) for table in config["hooks"]], config["mutes"]


def _read_config_file() -> dict[str, Any]:
    """Return the parsed `./pagecast.toml`, or {} if there is none. Raise `ConfigurationError` if it is not TOML."""
    try:
        return tomllib.loads(CONFIG_PATH.read_text("utf-8-sig")) if CONFIG_PATH.exists() else {}
    except UnicodeDecodeError:
        raise ConfigurationError(f"{CONFIG_PATH} is not valid TOML: it is not UTF-8.") from None
    except tomllib.TOMLDecodeError as error:  # Its message may quote the file.
        raise ConfigurationError(
            f"{CONFIG_PATH} is not valid TOML at line {error.lineno}, column {error.colno}."
        ) from None
