"""Which failures are retried, and for how long."""

import json
import socket
import threading
import time

import pytest

from pagecast.stream.engines.embedded.directories import OutputDirectory
from pagecast.stream.engines.embedded.hook_task import FileHookTask, read_delivery_stats
from pagecast.stream.hooks import services
from pagecast.stream.hooks.delivery import HookDispatcher
from tests.processes import Endpoint, LocalServer, read_output
from tests.stream.hooks.scenarios import RUN_ARGUMENTS, create_alert, create_hook, write_recent_surges
from tests.traffic import HOUR, MINUTE

DISCONNECT = None  # In place of a status: read the request, then close the connection.


class FakeClock(threading.Event):
    """A stop event whose waits return at once and advance a clock.

    Attributes:
        start_s: Unix time at which the clock started.
        elapsed_s: Simulated seconds since then.
        stop_after_s: The `elapsed_s` after which the event counts as set.
    """

    def __init__(self):
        """Start at the current wall time."""
        super().__init__()
        self.start_s = int(time.time())
        self.elapsed_s = 0.0
        self.stop_after_s = 12 * HOUR

    def wait(self, timeout):
        """Advance by `timeout` seconds, and return whether the dispatcher should stop."""
        self.elapsed_s += timeout
        return self.elapsed_s > self.stop_after_s

    def get_time(self):
        """Return the simulated Unix time."""
        return self.start_s + self.elapsed_s


class ScriptedServer(LocalServer):
    """An endpoint whose responses a test controls.

    Attributes:
        clock: The `FakeClock` that timestamps requests.
        get_status: Maps a request's body to an HTTP status or `DISCONNECT`.
        requests: The elapsed seconds, body and status of each request.
    """

    def __init__(self, clock, get_status):
        """Start the server."""
        super().__init__()
        self.clock = clock
        self.get_status = get_status
        self.requests = []

    def create_response(self, path, body, request):
        """Record the request, then return the scripted status or close the connection."""
        status = self.get_status(body)
        self.requests.append((self.clock.elapsed_s, body, status))
        if status is DISCONNECT:
            raise ConnectionAbortedError
        return status, {}

    def handle_error(self, *_):
        """Suppress the traceback of a scripted disconnection."""

    def get_accepted_ids(self):
        """Return the IDs of the webhook alerts that got status 200, in order."""
        return [body["data"]["id"] for _, body, status in self.requests if status == 200]


@pytest.fixture
def clock():
    """A new `FakeClock`."""
    return FakeClock()


def create_dispatcher(kind, url, clock, saved=None):
    """Return a dispatcher on the fake `clock` for a hook of `kind` at `url`, restored from any `saved` state."""
    table = {"pagerduty": "key", "url": url} if kind == "pagerduty" else {kind: url}
    return HookDispatcher(create_hook(table), MINUTE, clock, saved, clock=clock.get_time)


def test_response_after_12_s_is_delivered_once(pagecast):
    class SlowEndpoint(Endpoint):
        """A webhook whose first response is slow."""

        def create_response(self, path, body, request):
            """Accept the request, and delay the response by 12 seconds if it is the first."""
            response = super().create_response(path, body, request)
            if len(self.requests) == 1:
                time.sleep(12)
            return response

    write_recent_surges({"/a": 20})
    with SlowEndpoint() as endpoint:
        result = pagecast(*RUN_ARGUMENTS, "--webhook", endpoint.url)
    assert [body["data"] for body in endpoint.accepted] == read_output("out", "alerts") != []
    assert "failed" not in result.stderr


def test_404_during_deployment_is_retried(pagecast, endpoint):
    write_recent_surges({"/a": 20})
    endpoint.statuses += [404, 404]
    pagecast(*RUN_ARGUMENTS, "--webhook", endpoint.url)
    assert [body["data"] for body in endpoint.accepted] == read_output("out", "alerts") != []


@pytest.mark.parametrize(
    ("kind", "status", "limit_s"),
    [
        *[("webhook", status, 10 * MINUTE) for status in (301, 401, 403, 404)],
        *[("webhook", status, 15) for status in (400, 413, 422)],
        *[("webhook", status, 2 * HOUR) for status in (500, 504, DISCONNECT)],
        ("webhook", 410, 0),
        *[("slack", status, 0) for status in (400, 403, 404, 410)],
        ("pagerduty", 400, 0),
        ("pagerduty", 404, 10 * MINUTE),
        ("pagerduty", 500, 2 * HOUR),
        ("alertmanager", 400, 0),
        ("alertmanager", 404, 10 * MINUTE),
    ],
)
def test_alert_is_dropped_at_retry_limit(clock, kind, status, limit_s):
    with ScriptedServer(clock, lambda _: status) as server:
        dispatcher = create_dispatcher(kind, server.address, clock)
        assert dispatcher.deliver_alert(create_alert("a", clock.get_time()))
    assert limit_s <= server.requests[-1][0] <= limit_s + min(2 * limit_s, MINUTE)
    assert dispatcher.stats == {"refused": 1, "failures": len(server.requests), "failing": False}


@pytest.mark.parametrize(
    ("status", "outage_s"),
    [(404, 9 * MINUTE), (500, HOUR), (502, HOUR), (504, HOUR), (DISCONNECT, HOUR), (429, 5 * HOUR), (503, 5 * HOUR)],
)
def test_outage_loses_no_alert(clock, status, outage_s):
    with ScriptedServer(clock, lambda _: status if clock.elapsed_s < outage_s else 200) as server:
        dispatcher = create_dispatcher("webhook", server.address, clock)
        for alert_id in "abc":
            assert dispatcher.deliver_alert(create_alert(alert_id, clock.start_s))
    assert server.get_accepted_ids() == list("abc")


def test_refused_connection_has_no_retry_limit(clock):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        dispatcher = create_dispatcher("webhook", f"http://127.0.0.1:{reserved.getsockname()[1]}", clock)
        assert not dispatcher.deliver_alert(create_alert("a", clock.start_s))
    assert dispatcher.stats["refused"] == 0


def test_unavailable_time_does_not_count_towards_limit(clock):
    def get_status(_):
        """Return 404, then 503 for three hours, then 404 for five minutes, then 200."""
        if 10 < clock.elapsed_s < 3 * HOUR:
            return 503
        return 404 if clock.elapsed_s < 3 * HOUR + 5 * MINUTE else 200

    with ScriptedServer(clock, get_status) as server:
        assert create_dispatcher("webhook", server.address, clock).deliver_alert(create_alert("a", clock.start_s))
    assert server.get_accepted_ids() == ["a"]


def test_backlog_shares_retry_limit(clock):
    with ScriptedServer(clock, lambda _: 500) as server:
        dispatcher = create_dispatcher("webhook", server.address, clock)
        for alert_id in "abcde":
            assert dispatcher.deliver_alert(create_alert(alert_id, clock.start_s))
        assert [body["data"]["id"] for _, body, _ in server.requests[-5:]] == list("abcde")
        assert clock.elapsed_s <= 2 * HOUR + MINUTE
        server.get_status = lambda _: 500 if clock.elapsed_s < 3 * HOUR else 200
        assert dispatcher.deliver_alert(create_alert("recent", clock.get_time()))
    assert server.get_accepted_ids() == ["recent"]


def test_empty_backlog_resets_retry_limit(clock):
    with ScriptedServer(clock, lambda _: 404 if clock.elapsed_s < 15 * MINUTE else 200) as server:
        dispatcher = create_dispatcher("webhook", server.address, clock)
        assert dispatcher.deliver_alert(create_alert("a", clock.start_s - HOUR))
        dispatcher.send_due_alerts()
        assert dispatcher.deliver_alert(create_alert("b", clock.start_s - HOUR))
    assert server.get_accepted_ids() == ["b"]


def test_retry_limit_spans_restarts(clock):
    saved = {}
    results = []
    with ScriptedServer(clock, lambda _: 404) as server:
        for run_start_s in 0, 6 * MINUTE, 12 * MINUTE:
            clock.elapsed_s = run_start_s
            clock.stop_after_s = run_start_s + 30
            dispatcher = create_dispatcher("webhook", server.address, clock, saved)
            results.append(dispatcher.deliver_alert(create_alert("a", clock.start_s)))
            saved = json.loads(json.dumps(dispatcher.export_state()))
    assert results == [False, False, True]


def test_alertmanager_repeats_alert_after_retry_limit(clock):
    with ScriptedServer(clock, lambda _: 404) as server:
        dispatcher = create_dispatcher("alertmanager", server.address, clock)
        assert dispatcher.deliver_alert(create_alert("a", clock.start_s))
        server.get_status = lambda _: 200
        clock.wait(MINUTE + 1)
        dispatcher.send_due_alerts()
    assert server.requests[-1][2] == 200


def test_response_timeout_grows_for_slow_endpoint(clock, monkeypatch):
    def get_status(_):
        """Return 200 after 0.3 seconds."""
        time.sleep(0.3)
        return 200

    monkeypatch.setattr(services, "RESPONSE_TIMEOUT_S", 0.1)
    with ScriptedServer(clock, get_status) as server:
        dispatcher = create_dispatcher("webhook", server.address, clock)
        assert dispatcher.deliver_alert(create_alert("a", clock.start_s))
    assert dispatcher.stats["failures"] >= 2
    assert dispatcher.stats["refused"] == 0


def test_state_round_trips_under_stored_keys(clock):
    stored = {
        "refused": 1,
        "failures": 4,
        "failing": False,
        "fired": ["a", "b", "c"],
        "retry_budget": {"elapsed_s": {"misrouted": 30.5}, "last_kind": "misrouted", "last_failure_s": 1000.0},
    }
    saved = stored | {"sent": 10, "failing": True, "fired": ["c", "a", "b"]}
    dispatcher = HookDispatcher(create_hook({"callback": print}), MINUTE, clock, saved)
    assert dispatcher.export_state() == stored
    assert json.dumps(dispatcher.export_state(), sort_keys=True) == json.dumps(stored, sort_keys=True)


def test_version_1_hook_state_is_restored(endpoint, tmp_path):
    lines = [json.dumps(create_alert(alert_id, time.time())) + "\n" for alert_id in ("sent", "pending")]
    output = OutputDirectory(tmp_path, None)
    (tmp_path / "alerts.jsonl").write_text("".join(lines))
    output.checkpointed_alert_bytes = len("".join(lines))
    (tmp_path / "hook-webhook.json").write_text(
        f'{{"first":0,"sent":{len(lines[0])},"refused":1,"failures":4,"failing":true,"fired":["sent"]}}'
    )
    hook = create_hook({"webhook": endpoint.url})
    FileHookTask(hook, MINUTE, output, tmp_path).finish_delivery(30)
    output.close()
    assert [body["data"]["id"] for body in endpoint.accepted] == ["pending"]
    assert read_delivery_stats(tmp_path) == {"hook_failures": {"webhook": 4}, "failing_hooks": [], "refused_alerts": 1}
