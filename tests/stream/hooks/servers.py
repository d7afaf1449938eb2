"""A real Alertmanager, and local servers that enforce the limits that Slack and PagerDuty document."""

import shutil
import subprocess
import time
from contextlib import suppress

import httpx

from tests.broker import find_free_ports
from tests.processes import LocalServer, wait_until

ALERTMANAGER_PROGRAM = shutil.which("prometheus-alertmanager") or shutil.which("alertmanager")


class AlertmanagerProcess:
    """An Alertmanager on loopback, with no receivers.

    Attributes:
        url: Its base URL, which is the same after a restart.
    """

    def __init__(self, directory):
        """Choose a port and write the configuration in `directory`, without starting the process."""
        (port,) = find_free_ports(1)
        self.url = f"http://127.0.0.1:{port}"
        config_path = directory / "alertmanager.yml"
        config_path.write_text("{route: {receiver: none}, receivers: [{name: none}]}")
        self._command = [
            ALERTMANAGER_PROGRAM,
            f"--config.file={config_path}",
            f"--storage.path={directory}/data",
            f"--web.listen-address=127.0.0.1:{port}",
            "--cluster.listen-address=",
            "--log.level=error",
        ]

    def start(self):
        """Start the process, and wait until its API responds."""
        self._process = subprocess.Popen(self._command)
        wait_until(lambda: self.fetch_firing_alerts() is not None, timeout_s=30)

    def stop(self):
        """Kill the process, which discards its alerts."""
        self._process.kill()
        self._process.wait()

    def fetch_firing_alerts(self):
        """Return the active alerts from its API, or None if it cannot be reached."""
        with suppress(httpx.TransportError):
            return httpx.get(f"{self.url}/api/v2/alerts").json()


class FakeSlack(LocalServer):
    """An incoming webhook with Slack's rate and length limits.

    Attributes:
        texts: The accepted messages.
        rejection_count: Requests that exceeded a limit.
    """

    def __init__(self):
        """Start the server."""
        super().__init__()
        self.texts = []
        self.rejection_count = 0
        self._last_request_s = 0.0

    def create_response(self, path, body, request):
        """Return 429 within 0.9 s of the last request, 400 for over 4,000 characters, and otherwise 200."""
        now_s = time.monotonic()
        is_rate_limited = now_s - self._last_request_s < 0.9
        self._last_request_s = now_s
        if is_rate_limited or len(body["text"]) > 4000:
            self.rejection_count += 1
            return 429 if is_rate_limited else 400, "no"
        self.texts.append(body["text"])
        return 200, "ok"


class FakePagerDuty(LocalServer):
    """An Events v2 endpoint that validates each event.

    Attributes:
        url: The value for a hook's `url`.
        events: The accepted events.
        open_keys: Deduplication keys that are triggered and not resolved.
    """

    ROUTING_KEY = "0123456789abcdef0123456789abcdef"

    def __init__(self):
        """Start the server."""
        super().__init__()
        self.url = f"{self.address}/v2/enqueue"
        self.events = []
        self.open_keys = set()

    def create_response(self, path, body, request):
        """Apply a valid event and return 202, or return 400."""
        payload = body.get("payload", {})
        key = body["dedup_key"]
        is_valid = path == "/v2/enqueue" and body["routing_key"] == self.ROUTING_KEY and len(key) <= 255
        if body["event_action"] == "trigger":
            is_valid &= 0 < len(payload["summary"]) <= 1024 and bool(payload["source"])
            is_valid &= payload["severity"] in ("critical", "error", "warning", "info")
        if not is_valid or body["event_action"] not in ("trigger", "resolve"):
            return 400, {}
        self.events.append(body)
        if body["event_action"] == "trigger":
            self.open_keys.add(key)
        else:
            self.open_keys.discard(key)
        return 202, {}
