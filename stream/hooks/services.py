"""One attempt to send an alert to each kind of service, and which failures may be retried.

URLs, keys and command lines are `Secret`s, revealed only to the client that uses them.
"""

import asyncio
import logging
import os
import shlex
import shutil
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime
from typing import Any

import httpx
import orjson
import standardwebhooks
from standardwebhooks.webhooks import EmptyWebhookSecretError

from pagecast.stream.core.errors import ConfigurationError
from pagecast.stream.core.secret import Secret
from pagecast.stream.core.text import truncate_text
from pagecast.stream.hooks.errors import FailureKind, PermanentError, RetryableError

type Alert = dict[str, Any]  # a decoded record of the `alerts` output

PAGERDUTY_URL = Secret("https://events.pagerduty.com/v2/enqueue")
CONNECT_TIMEOUT_S = 10
RESPONSE_TIMEOUT_S = 30  # Standard Webhooks recommends 15 to 30 seconds.
MAX_RESPONSE_TIMEOUT_S = 240
COMMAND_TIMEOUT_S = 60
MAX_LOCAL_ATTEMPTS = 5  # for a command or a callback
ALERTMANAGER_TTL_S = 300

_UNAVAILABLE_STATUSES = frozenset({408, 425, 429, 503})
_INVALID_PAYLOAD_STATUSES = frozenset({400, 413, 422})
_CONNECTION_ERRORS = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout, httpx.ProxyError)
_HTTP_LOGGER_NAMES = ("httpx", "httpcore.connection", "httpcore.http11", "httpcore.proxy", "httpcore.socks")

secret_variable_names: set[str] = set()  # environment variables that any hook's configuration refers to
_in_hook_request = ContextVar("in_hook_request", default=False)


class Service(ABC):
    """A client for one kind of alert destination.

    Attributes:
        min_interval_s: Minimum time between two alerts, in seconds.
        repeat_interval_s: Seconds after which a firing alert is sent again, or None to send it once.
        max_attempts: Attempts after which an alert is dropped, or None to apply only the time limits.
    """

    min_interval_s = 0.0
    repeat_interval_s: float | None = None
    max_attempts: int | None = None

    @abstractmethod
    def send_alert(self, alert: Alert) -> None:
        """Make one blocking attempt to deliver `alert`.

        Raises:
            RetryableError: A later attempt may succeed.
            PermanentError: No later attempt can succeed.
        """


class _HttpService(Service):
    """A service that posts JSON to one URL.

    Attributes:
        permanent_statuses: HTTP statuses that are not retried.
    """

    permanent_statuses: frozenset[int] = frozenset({410})

    def __init__(self, url: Secret) -> None:
        """Create a client for `url` without connecting. Raise `ConfigurationError` unless it is an HTTP(S) URL.

        It adds a process-wide filter to the httpx and httpcore loggers, which drops the records of hook requests. The
        client reads proxy and certificate settings from the environment.
        """
        if not _is_http_url(url):
            raise ConfigurationError(
                f"--{type(self).__name__.lower()} needs a URL that starts with http:// or https://."
            )
        for name in _HTTP_LOGGER_NAMES:
            logging.getLogger(name).addFilter(_is_outside_hook_request)
        self._url = url
        self._client = httpx.Client(headers={"content-type": "application/json"})
        self._response_timeout_s = RESPONSE_TIMEOUT_S
        self._is_gone = False  # The endpoint has returned 410.

    def _post_json(self, body: bytes, headers: dict[str, str] | None = None) -> None:
        """Post the encoded JSON `body` once, with any extra `headers`, and require a 2xx status.

        A status of 410 disables this client until a restart.

        Raises:
            RetryableError: The request may succeed later.
            PermanentError: The status is in `permanent_statuses`, or an earlier status was 410.
        """
        if self._is_gone:
            raise PermanentError("an earlier status was 410, so the hook is disabled until a restart")
        status, retry_after = self._send_request(body, headers)
        self._is_gone = status == 410
        if status in self.permanent_statuses:
            raise PermanentError(f"status {status}")
        if not 200 <= status < 300:
            raise RetryableError(f"status {status}", _parse_retry_after(retry_after), _classify_status(status))

    def _send_request(self, body: bytes, headers: dict[str, str] | None) -> tuple[int, str]:
        """Send a POST request, and return the status and the `Retry-After` header. The response body is not read.

        Raises:
            RetryableError: There was no response. After a read timeout, later requests get twice the timeout.
        """
        timeout = httpx.Timeout(self._response_timeout_s, connect=CONNECT_TIMEOUT_S)
        try:
            with (
                _in_hook_request.set(True),
                self._client.stream(
                    "POST", self._url.reveal_value(), content=body, headers=headers, timeout=timeout
                ) as response,
            ):
                return response.status_code, response.headers.get("retry-after", "")
        except httpx.HTTPError as error:
            if isinstance(error, httpx.ReadTimeout):  # Otherwise a slow endpoint gets duplicates of every alert.
                self._response_timeout_s = min(2 * self._response_timeout_s, MAX_RESPONSE_TIMEOUT_S)
            kind = FailureKind.UNAVAILABLE if isinstance(error, _CONNECTION_ERRORS) else FailureKind.INDETERMINATE
            retryable_error = RetryableError(type(error).__name__, kind=kind)
        raise retryable_error  # Outside the handler, so that its context is not the httpx error, which holds the URL.


class Webhook(_HttpService):
    """A generic endpoint, in the format of the Standard Webhooks specification."""

    def __init__(self, url: Secret, secret: Secret | None = None) -> None:
        """Create a client for `url`. It signs its requests if there is a `secret`, which is a base64 key.

        Raises:
            ConfigurationError: `url` is not an HTTP(S) URL, or `secret` is not base64.
        """
        super().__init__(url)
        try:
            self._signer = standardwebhooks.Webhook(secret.reveal_value()) if secret else None
        except ValueError, RuntimeError, EmptyWebhookSecretError:
            raise ConfigurationError("A webhook's secret must be base64, with or without the prefix whsec_.") from None

    def send_alert(self, alert: Alert) -> None:
        """Post `alert` as an `alert.firing` or `alert.resolved` event, with its `id` as `webhook-id`."""
        now = datetime.now(UTC)
        body = orjson.dumps({"type": f"alert.{alert['status']}", "timestamp": alert["time"], "data": alert})
        headers = {"webhook-id": alert["id"], "webhook-timestamp": str(int(now.timestamp()))}
        if self._signer:
            headers["webhook-signature"] = self._signer.sign(alert["id"], now, body.decode())
        self._post_json(body, headers)


class Slack(_HttpService):
    """A Slack incoming webhook."""

    min_interval_s = 1.0
    permanent_statuses = frozenset({400, 403, 404, 410})

    def send_alert(self, alert: Alert) -> None:
        """Post the status, summary and any chart URL of `alert` as a plain-text message.

        The status and summary are truncated to 700 characters.
        """
        # Slack's limit is 4,000 characters, and escaping may make the text five times as long.
        text = truncate_text(f"{alert['status'].upper()}: {alert['summary']}", 700)
        text += f" {alert.get('url', '')}".rstrip()
        text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
        self._post_json(orjson.dumps({"text": text, "mrkdwn": False, "unfurl_links": False, "unfurl_media": False}))


class PagerDuty(_HttpService):
    """The PagerDuty Events API, version 2."""

    min_interval_s = 0.5
    permanent_statuses = frozenset({400, 410})

    def __init__(self, routing_key: Secret, url: Secret = PAGERDUTY_URL) -> None:
        """Create a client that sends events for `routing_key` to the API at `url`.

        Raises:
            ConfigurationError: `url` is not an HTTP(S) URL.
        """
        super().__init__(url)
        self._routing_key = routing_key

    def send_alert(self, alert: Alert) -> None:
        """Post a `trigger` or `resolve` event, with the incident's ID as its deduplication key."""
        event: dict[str, Any] = {"event_action": "resolve", "dedup_key": alert["incident"]}
        if alert["status"] == "firing":
            event["event_action"] = "trigger"
            event["payload"] = {
                "summary": truncate_text(alert["summary"], 1000),
                "source": truncate_text(alert["page"], 250),
                "severity": _get_severity(alert),
                "timestamp": alert["time"],
                "class": alert["kind"],
                "custom_details": alert,
            }
            if "url" in alert:
                event["links"] = [{"href": alert["url"], "text": "The chart"}]
        self._post_json(orjson.dumps({"routing_key": self._routing_key.reveal_value()} | event))


class Alertmanager(_HttpService):
    """One Prometheus Alertmanager instance. It expires an alert that is not repeated.

    Attributes:
        extra_ttl_s: Seconds added to `ALERTMANAGER_TTL_S`, so that an alert stays firing between two scheduled runs.
    """

    repeat_interval_s = 60.0
    permanent_statuses = frozenset({400, 410})

    def __init__(self, url: Secret) -> None:
        """Create a client for the instance at `url`, which may include the path `/api/v2/alerts`.

        Raises:
            ConfigurationError: `url` is not an HTTP(S) URL.
        """
        super().__init__(url)
        base_url = httpx.URL(url.reveal_value())
        path = base_url.path.removesuffix("/").removesuffix("/api/v2/alerts") + "/api/v2/alerts"
        self._url = Secret(str(base_url.copy_with(path=path)))
        self.extra_ttl_s = 0.0

    def send_alert(self, alert: Alert) -> None:
        """Post `alert` with an `endsAt` that is one TTL ahead if it is firing, and in the past if it is resolved."""
        now = datetime.now(UTC)
        ttl_s = ALERTMANAGER_TTL_S + self.extra_ttl_s if alert["status"] == "firing" else -1
        body = {
            "labels": {
                "alertname": f"Pagecast{alert['kind'].capitalize()}",
                "page": truncate_text(alert["page"], 250),
                "kind": alert["kind"],
                "severity": _get_severity(alert),
                "incident": alert["incident"],
            },
            "annotations": {"summary": alert["summary"]},
            "startsAt": min(datetime.fromisoformat(alert["since"]), now - timedelta(seconds=2)),
            "endsAt": now + timedelta(seconds=ttl_s),
        }
        if "url" in alert:
            body["generatorURL"] = alert["url"]
        self._post_json(orjson.dumps([body]))


class Command(Service):
    """A local program. It runs without a shell, and gets the alert on standard input only."""

    max_attempts = MAX_LOCAL_ATTEMPTS

    def __init__(self, command: Secret | Sequence[Secret]) -> None:
        """Validate `command`: a command line with shell quoting, or a list of the program and its arguments.

        Raises:
            ConfigurationError: The quoting is invalid, or the program cannot be found.
        """
        try:
            arguments = shlex.split(command.reveal_value()) if isinstance(command, Secret) else command
        except ValueError as error:
            raise ConfigurationError(f"The hook's command cannot be parsed: {error}.") from None
        self._arguments = [Secret(argument) for argument in arguments]
        if not self._arguments or not shutil.which(self._arguments[0].reveal_value()):
            raise ConfigurationError("The hook's command does not start with a program that can be found.")

    def send_alert(self, alert: Alert) -> None:
        """Run the program with `alert` as a line of JSON. Raise `RetryableError` unless it exits 0 in time.

        The program inherits the environment without `PAGECAST_*` and `secret_variable_names`. Its standard output is
        discarded, and it is killed after `COMMAND_TIMEOUT_S`.
        """
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("PAGECAST_") and name not in secret_variable_names
        }
        try:
            result = subprocess.run(
                [argument.reveal_value() for argument in self._arguments],
                input=orjson.dumps(alert, option=orjson.OPT_APPEND_NEWLINE),
                stdout=subprocess.DEVNULL,
                env=environment,
                timeout=COMMAND_TIMEOUT_S,
            )
        except (OSError, ValueError, subprocess.TimeoutExpired) as error:
            raise RetryableError(type(error).__name__) from None
        if result.returncode:
            raise RetryableError(f"exit status {result.returncode}")


class Callback(Service):
    """A Python function."""

    max_attempts = MAX_LOCAL_ATTEMPTS

    def __init__(self, function: Callable[[Alert], object]) -> None:
        """Wrap `function`, which takes an alert and may be a coroutine function."""
        self._function = function

    def send_alert(self, alert: Alert) -> None:
        """Run the function to completion on a copy of `alert`. Any exception becomes a `RetryableError`."""
        try:
            result = self._function(dict(alert))
            if asyncio.iscoroutine(result):
                asyncio.run(result)
        except (Exception, SystemExit) as error:
            raise RetryableError(f"it raised {type(error).__name__}") from None


def _is_outside_hook_request(_: logging.LogRecord) -> bool:
    """Filter out a hook's HTTP log records: httpx logs the URL, and httpcore logs headers such as `Location`."""
    return not _in_hook_request.get()


def _is_http_url(url: Secret) -> bool:
    """Return whether `url` is an HTTP or HTTPS URL whose host and port the socket module accepts."""
    try:
        parsed = httpx.URL(url.reveal_value())
        parsed.raw_host.decode().encode("idna")
        return parsed.scheme in ("http", "https") and bool(parsed.host) and 0 <= (parsed.port or 0) <= 65_535
    except httpx.InvalidURL, ValueError:
        return False


def _classify_status(status: int) -> FailureKind:
    """Return the kind of failure for an HTTP status that is neither 2xx nor permanent."""
    if status in _UNAVAILABLE_STATUSES:
        return FailureKind.UNAVAILABLE
    if status >= 500:
        return FailureKind.INDETERMINATE
    return FailureKind.INVALID_PAYLOAD if status in _INVALID_PAYLOAD_STATUSES else FailureKind.MISROUTED


def _get_severity(alert: Alert) -> str:
    """Return `critical` for an alert of kind `drop` or `silence` (no page has a view), and `warning` for any other."""
    return "critical" if alert["kind"] in ("drop", "silence") else "warning"


def _parse_retry_after(header: str) -> float | None:
    """Return the delay in seconds that a `Retry-After` value gives as a number or a date, or None if it is neither."""
    if header.isdecimal():
        return float(header)
    with suppress(ValueError):
        return max(parsedate_to_datetime(header).timestamp() - time.time(), 0)
    return None
