"""Hook configuration: each hook's destination, the alerts that it accepts, and the periods in which they are muted."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from typing import Any, Literal, NamedTuple, Self
from urllib.parse import urlencode
from zoneinfo import ZoneInfo

import polars as pl

from pagecast.stream.alerting.incidents import IncidentKind
from pagecast.stream.core.errors import ConfigurationError
from pagecast.stream.core.outputs import SITE_NAME
from pagecast.stream.core.patterns import match_patterns
from pagecast.stream.core.secret import Secret, quote_identifier
from pagecast.stream.hooks import services
from pagecast.stream.hooks.services import Alert, Service

# One entry of `[[hooks]]` or `[[mutes]]` in `pagecast.toml`, or the same as a Python dict.
type Table = Mapping[str, Any]

ALERT_KINDS = tuple(kind.value for kind in IncidentKind)
MAX_QUERY_LENGTH = 300  # characters in the query string of a chart's URL
_DEFAULT_MUTE_START = date(1970, 1, 2)  # after the Unix epoch in every time zone


class _ServiceType(NamedTuple):
    """How a hook's table is turned into a `Service`."""

    create: Callable[..., Service]  # takes the destination, then the optional keys as keywords
    optional_keys: tuple[str, ...] = ()


# By the key that selects the service and holds its destination.
_SERVICES = {
    "webhook": _ServiceType(services.Webhook, ("secret",)),
    "slack": _ServiceType(services.Slack),
    "pagerduty": _ServiceType(services.PagerDuty, ("url",)),
    "alertmanager": _ServiceType(services.Alertmanager),
    "command": _ServiceType(services.Command),
    "callback": _ServiceType(services.Callback),
}
_SECRET_KEYS = {key for kind, service in _SERVICES.items() for key in (kind, *service.optional_keys)} - {"callback"}


@dataclass(frozen=True)
class AlertFilter:
    """Selects alerts by page and kind.

    Attributes:
        pages: Page patterns, in which `*` matches any text.
        kinds: Members of `ALERT_KINDS`.
    """

    pages: Sequence[str] = ("*",)
    kinds: Sequence[str] = ALERT_KINDS

    @classmethod
    def from_table(cls, table: Table) -> Self:
        """Parse the optional keys `pages` and `kinds`, each of which is one string or a list.

        Raises:
            ConfigurationError: A kind is unknown.
        """
        kinds = _to_strings(table.get("kinds", cls.kinds))
        if unknown_kinds := [kind for kind in kinds if kind not in ALERT_KINDS]:
            raise ConfigurationError(
                f"`kinds` has the unknown alert kind {quote_identifier(unknown_kinds[0])}. "
                f"Use: {', '.join(ALERT_KINDS)}."
            )
        return cls(_to_strings(table.get("pages", cls.pages)), kinds)

    def matches_alert(self, alert: Alert) -> bool:
        """Return whether the alert's `kind` is selected and its own `page` matches a pattern."""
        return alert["kind"] in self.kinds and pl.select(match_patterns(pl.lit(alert["page"]), self.pages)).item()

    def overlaps_alert(self, alert: Alert) -> bool:
        """Return whether `alert` matches, or is for a section or site that could contain a matching page.

        A section's or site's incident replaces its pages' incidents, so a hook for any of those pages must receive it.
        A capacity alert must match by its own `page`.
        """
        if "pages" not in alert or alert["kind"] not in self.kinds or alert["kind"] == IncidentKind.CAPACITY:
            return self.matches_alert(alert)
        group_prefix = "" if alert["page"] == SITE_NAME else alert["page"].removesuffix("*")
        for pattern in self.pages:
            literal_prefix, wildcard, _ = pattern.partition("*")
            if literal_prefix.startswith(group_prefix) or (wildcard and group_prefix.startswith(literal_prefix)):
                return True
        return False


@dataclass(frozen=True)
class Mute:
    """A period in which new incidents are withheld from every hook.

    Attributes:
        start_s: Unix time of its start.
        end_s: Unix time of its end, exclusive.
        filter: The alerts that it applies to.
    """

    start_s: float
    end_s: float
    filter: AlertFilter

    @classmethod
    def from_table(cls, table: Table, zone: ZoneInfo) -> Self:
        """Parse one entry of `[[mutes]]`. Times without an offset are in `zone`.

        Raises:
            ConfigurationError: A key or kind is unknown, a time is malformed, or `until` is missing or not after
                `from`.
        """
        _reject_unknown_keys(table, {"from", "until", "pages", "kinds"}, "mute")
        if "until" not in table:
            raise ConfigurationError("A mute needs `until`, the time at which it expires.")
        start_s = _parse_mute_time(table.get("from", _DEFAULT_MUTE_START), "from", zone)
        end_s = _parse_mute_time(table["until"], "until", zone)
        if end_s <= start_s:
            raise ConfigurationError(f"The mute with until={table['until']} ends before it starts.")
        return cls(start_s, end_s, AlertFilter.from_table(table))


@dataclass(frozen=True)
class Hook:
    """One configured destination of alerts.

    Attributes:
        name: Unique name, under which the hook's position and delivery state are stored.
        service: Sends an alert.
        filter: The alerts that are routed to this hook.
        mutes: Periods in which new incidents are withheld.
        page_url: Base URL of the web page, or None if it is not served.
    """

    name: str
    service: Service
    filter: AlertFilter = AlertFilter()
    mutes: Sequence[Mute] = ()
    page_url: str | None = None

    def add_chart_url(self, alert: Alert) -> Alert:
        """Return `alert` with the `url` of its chart, if the web page is served. A section links to a search.

        The whole site, or a query longer than `MAX_QUERY_LENGTH`, links to the start page.
        """
        if not self.page_url:
            return alert
        page = alert["page"]
        query = urlencode({"search": page.removesuffix("*")} if "pages" in alert else {"page": page})
        if page == SITE_NAME or len(query) > MAX_QUERY_LENGTH:
            return alert | {"url": f"{self.page_url}/"}
        return alert | {"url": f"{self.page_url}/?{query}"}

    def accepts_alert(self, alert: Alert) -> bool:
        """Return whether `alert` is live and passes the hook's filter. Mutes are not considered."""
        return bool(alert["live"]) and self.filter.overlaps_alert(alert)

    def find_mute_end(self, alert: Alert, step_s: int) -> float:
        """Return the Unix time until which the incident of `alert` is muted, or 0 if it is not.

        That is the end of the consecutive mutes that overlap the incident's first bucket, which is `step_s` seconds
        long.
        """
        since_s = parse_alert_time(alert, "since")
        end_s = 0.0
        for mute in sorted(self.mutes, key=lambda mute: mute.start_s):
            is_in_period = since_s < mute.end_s and mute.start_s - step_s < max(since_s, end_s)
            if is_in_period and mute.filter.matches_alert(alert):
                end_s = max(end_s, mute.end_s)
        return end_s


def parse_alert_time(alert: Alert, field: Literal["time", "since"]) -> float:
    """Return the RFC 3339 timestamp in `field` of `alert` as Unix time, in seconds."""
    return datetime.fromisoformat(alert[field]).timestamp()


def wrap_secrets(table: Table) -> Table:
    """Return a copy of a hook's table in which each credential is a `Secret`, or for a command a list of them.

    Raises:
        ConfigurationError: `table` is not a mapping.
    """

    def wrap_value(value: object) -> Secret:
        """Return `value` as a `Secret`, unless it is one already."""
        return value if isinstance(value, Secret) else Secret(str(value))

    if not isinstance(table, Mapping):
        raise ConfigurationError('Each item of `hooks` must be a dict, such as {"slack": URL}.')
    wrapped = dict(table)
    for key in _SECRET_KEYS & table.keys():
        if key == "command" and isinstance(table[key], list | tuple):
            wrapped[key] = [wrap_value(argument) for argument in table[key]]
        elif table[key] is not None or key in _SERVICES:
            wrapped[key] = wrap_value(table[key])
    return wrapped


def create_hooks(hook_tables: Iterable[Table], mute_tables: Iterable[Table], timezone: str) -> list[Hook]:
    """Validate the configuration of hooks and return them, without sending anything.

    Each comma-separated `alertmanager` URL becomes a hook. Expanded variables are hidden from command hooks.

    Args:
        hook_tables: Entries of `[[hooks]]`. In a URL, key, secret or command line, `${NAME}` is that environment
            variable.
        mute_tables: Entries of `[[mutes]]`. They apply to every hook.
        timezone: Zone of the mutes' times that have no offset.

    Raises:
        ConfigurationError: A table is invalid, a variable is not set, or two hooks have the same name.
    """
    mutes = [Mute.from_table(table, ZoneInfo(timezone)) for table in mute_tables]
    hooks: list[Hook] = []
    kind_counts = Counter[str]()
    for table in _split_alertmanager_clusters(map(wrap_secrets, hook_tables)):
        kind = _get_service_kind(table)
        _reject_unknown_keys(table, {kind, *_SERVICES[kind].optional_keys, "name", "pages", "kinds"}, f"{kind} hook")
        kind_counts[kind] += 1
        default_name = kind if kind_counts[kind] == 1 else f"{kind}-{kind_counts[kind]}"
        name = str(table.get("name", default_name))
        if not re.fullmatch(r"[a-z0-9_-]{1,40}", name) or name in (hook.name for hook in hooks):
            raise ConfigurationError(
                f"The name of hook {len(hooks) + 1}, {quote_identifier(name)}, must be unique "
                "and have at most 40 lowercase letters, digits, underscores and dashes."
            )
        hooks.append(Hook(name, _create_service(kind, table), AlertFilter.from_table(table), mutes))
    return hooks


def _get_service_kind(table: Table) -> str:
    """Return the key of a hook's `table` that selects its service, or raise `ConfigurationError` if not exactly one."""
    kinds = [kind for kind in _SERVICES if kind in table]
    if len(kinds) != 1:
        toml_kinds = [kind for kind in _SERVICES if kind != "callback"]
        raise ConfigurationError(f"A hook needs exactly one of: {', '.join(toml_kinds)}.")
    return kinds[0]


def _create_service(kind: str, table: Table) -> Service:
    """Return the service of `kind` that a hook's `table` configures, with `${NAME}` expanded in its secrets.

    A command that is a list is not expanded. An unset variable or an invalid value raises `ConfigurationError`.
    """
    service_type = _SERVICES[kind]
    destination = table[kind]
    if isinstance(destination, Secret):  # It may also be a callback, or a command's list of arguments.
        destination = _expand_variables(destination)
    keywords = {key: _expand_variables(table[key]) for key in service_type.optional_keys if table.get(key)}
    return service_type.create(destination, **keywords)


def _split_alertmanager_clusters(tables: Iterable[Table]) -> Iterator[Table]:
    """Yield `tables`, with one table for each of the comma-separated URLs in an `alertmanager` value.

    `${NAME}` is expanded first, and an unset variable raises `ConfigurationError`. From the second URL on, a `name`
    gets the suffix `-2`, `-3` and so on.
    """
    for table in tables:
        if "alertmanager" not in table:
            yield table
            continue
        urls = _expand_variables(table["alertmanager"]).reveal_value().split(",")
        for number, url in enumerate(urls, 1):
            instance_table = {**table, "alertmanager": Secret(url.strip())}
            if number > 1 and "name" in table:
                instance_table["name"] = f"{table['name']}-{number}"
            yield instance_table


def _expand_variables(template: Secret) -> Secret:
    """Return `template` with each `${NAME}` replaced by that environment variable.

    Each name is added to `services.secret_variable_names`, which hides the variable from command hooks.

    Raises:
        ConfigurationError: A variable is not set.
    """

    def read_variable(match: re.Match[str]) -> str:
        """Return the value of the matched variable, and exclude it from the environment of command hooks.

        An unset variable raises `ConfigurationError`.
        """
        name = match[1]
        if name not in os.environ:
            raise ConfigurationError(f"A hook needs the environment variable {name}, which is not set.")
        services.secret_variable_names.add(name)
        return os.environ[name]

    return Secret(re.sub(r"\$\{(\w+)\}", read_variable, template.reveal_value()))


def _reject_unknown_keys(table: Table, allowed_keys: set[str], description: str) -> None:
    """Raise `ConfigurationError` if `table` has a key outside `allowed_keys`. `description` names the table."""
    if unknown_keys := sorted(table.keys() - allowed_keys):
        raise ConfigurationError(
            f"A {description} has the unknown key {quote_identifier(unknown_keys[0])}. "
            f"It takes: {', '.join(sorted(allowed_keys))}."
        )


def _to_strings(value: object) -> list[str]:
    """Return the items of a list or tuple as strings, or any other `value` as a list of one string."""
    return [str(item) for item in value] if isinstance(value, list | tuple) else [str(value)]


def _parse_mute_time(value: object, key: Literal["from", "until"], zone: ZoneInfo) -> float:
    """Return a mute's `from` or `until` as Unix time, in seconds.

    Args:
        value: A date, a datetime, or either in ISO 8601.
        key: Which of the two it is. A date is the start of that day for `from`, and its end for `until`.
        zone: Applies if `value` has no offset.

    Raises:
        ConfigurationError: `value` is not a date or datetime. The message never quotes `value`.
    """
    try:
        if isinstance(value, str):
            value = date.fromisoformat(value) if len(value) == len("YYYY-MM-DD") else datetime.fromisoformat(value)
    except ValueError:
        value = None
    if not isinstance(value, date):
        raise ConfigurationError(f"A mute's `{key}` must be written like 2027-01-31T22:00:00 or 2027-01-31.")
    if not isinstance(value, datetime):
        value = datetime.combine(value + timedelta(days=1 if key == "until" else 0), time())
    return value.replace(tzinfo=value.tzinfo or zone).timestamp()
