"""Alerts reach each kind of service, in order, and subject to routes and mutes."""

import json
import os
import sys
import threading
import time
from datetime import UTC, datetime
from pathlib import Path

import pytest
import standardwebhooks

import pagecast as api
from pagecast.stream.engines.embedded.directories import OutputDirectory
from pagecast.stream.engines.embedded.hook_task import FileHookTask
from pagecast.stream.hooks import routes, services
from pagecast.stream.hooks.delivery import MAX_BACKOFF_S, HookDispatcher
from pagecast.stream.hooks.sample import send_sample_incident
from tests.broker import find_free_ports
from tests.processes import Endpoint, read_output, wait_until
from tests.stream.hooks.scenarios import RUN_ARGUMENTS, create_alert, create_hook, write_recent_surges
from tests.stream.hooks.servers import ALERTMANAGER_PROGRAM, AlertmanagerProcess, FakePagerDuty, FakeSlack
from tests.traffic import HOUR, MINUTE, format_time

MARKUP_PAGE = '/<!channel>$(id)"'
SECRET = "whsec_dGVzdC1vbmx5LXNpZ25pbmcta2V5"
APPEND_COMMAND = [sys.executable, "-c", "import sys; open('received.jsonl', 'a').write(sys.stdin.read())"]


@pytest.fixture
def alertmanager(tmp_path):
    """A running Alertmanager. If it is not installed, the test is skipped, or fails under `REQUIRE_SERVERS`."""
    if not ALERTMANAGER_PROGRAM:
        (pytest.fail if os.environ.get("REQUIRE_SERVERS") else pytest.skip)("Alertmanager is not installed.")
    server = AlertmanagerProcess(tmp_path)
    server.start()
    yield server
    server.stop()


def write_hook_config(*tables):
    """Write a `pagecast.toml` with one `[[hooks]]` entry for each of `tables`."""
    lines = []
    for table in tables:
        lines.append("[[hooks]]")
        lines.extend(f"{key} = {json.dumps(value)}" for key, value in table.items())
    Path("pagecast.toml").write_text("\n".join(lines))


def test_page_names_are_escaped_for_each_service(pagecast, endpoint, alertmanager):
    long_page = "/" + "&" * 4000
    write_recent_surges({long_page: 20, MARKUP_PAGE: 3}, ongoing_pages=[MARKUP_PAGE])
    with FakeSlack() as slack, FakePagerDuty() as pagerduty:
        write_hook_config(
            {"slack": "${SLACK}"},
            {"pagerduty": pagerduty.ROUTING_KEY, "url": pagerduty.url},
            {"command": APPEND_COMMAND},
            {"alertmanager": alertmanager.url},
            {"webhook": endpoint.url, "secret": SECRET},
        )
        log = pagecast(*RUN_ARGUMENTS, env=os.environ | {"SLACK": slack.address}).stderr
    alerts = read_output("out", "alerts")
    assert [(alert["page"], alert["status"]) for alert in alerts] == [
        (long_page, "firing"),
        (long_page, "resolved"),
        (MARKUP_PAGE, "firing"),
    ]
    assert read_output(".", "received") == alerts
    assert [
        standardwebhooks.Webhook(SECRET).verify(body, headers)["data"] for _, headers, body in endpoint.requests
    ] == alerts
    assert (len(slack.texts), slack.rejection_count) == (3, 0)
    assert '/&lt;!channel&gt;$(id)"' in slack.texts[2]
    assert (len(pagerduty.events), pagerduty.open_keys) == (3, {alerts[2]["incident"]})
    assert pagerduty.events[2]["payload"]["source"] == MARKUP_PAGE
    assert [alert["labels"]["page"] for alert in alertmanager.fetch_firing_alerts()] == [MARKUP_PAGE]
    assert not any(secret in log for secret in (SECRET, pagerduty.ROUTING_KEY, "secret-token"))


def test_alertmanager_alert_is_repeated_after_restart(alertmanager, monkeypatch):
    monkeypatch.setattr(services.Alertmanager, "repeat_interval_s", 0.0001)
    hook = create_hook({"alertmanager": alertmanager.url})
    alert = create_alert("a", time.time() - HOUR)
    HookDispatcher(hook, HOUR, threading.Event()).deliver_alert(alert)
    (original,) = alertmanager.fetch_firing_alerts()
    assert datetime.fromisoformat(original["endsAt"]).timestamp() > time.time() + 2 * HOUR
    alertmanager.stop()
    alertmanager.start()  # Its alerts are lost, and pagecast restarts too.
    restarted = HookDispatcher(hook, HOUR, threading.Event())
    restarted.replay_alert(alert)
    restarted.send_due_alerts()
    assert [repeated["fingerprint"] for repeated in alertmanager.fetch_firing_alerts()] == [original["fingerprint"]]
    restarted.deliver_alert(alert | {"status": "resolved"})
    restarted.send_due_alerts()
    assert alertmanager.fetch_firing_alerts() == []


def test_retry_after_delays_retry_and_preserves_order(pagecast, endpoint):
    write_recent_surges({"/a": 20, "/b": 10})
    endpoint.statuses = [200, 429]
    endpoint.retry_after = "2"
    pagecast(*RUN_ARGUMENTS, "--webhook", endpoint.url)
    assert [body["data"] for body in endpoint.accepted] == read_output("out", "alerts")
    rejected_at_s, rejected_headers, _ = endpoint.requests[1]
    retried_at_s, retried_headers, _ = endpoint.requests[2]
    assert retried_at_s - rejected_at_s >= 2
    assert retried_headers["webhook-id"] == rejected_headers["webhook-id"]


def test_one_hour_outage_drops_no_alert(endpoint):
    class OutageClock(threading.Event):
        """A stop event that simulates an hour's outage of the endpoint.

        Attributes:
            elapsed_s: The sum of all timeouts so far.
        """

        elapsed_s = 0

        def wait(self, timeout):
            """Advance by `timeout` without sleeping, and within the first hour make the next status 503."""
            self.elapsed_s += timeout
            endpoint.statuses[:] = [503] if self.elapsed_s < HOUR else []

    clock = OutageClock()
    dispatcher = HookDispatcher(create_hook({"webhook": endpoint.url}), MINUTE, clock)
    alert = create_alert("a", time.time())
    for status in "firing", "resolved":
        assert dispatcher.deliver_alert(alert | {"id": status, "status": status})
    assert [body["data"]["id"] for body in endpoint.accepted] == ["firing", "resolved"]
    assert HOUR <= clock.elapsed_s <= HOUR + MAX_BACKOFF_S


def test_unreachable_hook_is_isolated_and_resumes_after_sigkill(pagecast, endpoint):
    write_recent_surges({"/a": 20, "/b": 10})
    write_hook_config(
        {"webhook": f"http://127.0.0.1:{find_free_ports(1)[0]}", "name": "unreachable"},
        {"webhook": endpoint.url, "name": "healthy"},
    )
    process = pagecast.start(*RUN_ARGUMENTS, "--follow")
    wait_until(
        lambda: (
            len(endpoint.accepted) == 4 and read_output("out", "forecasts") and "unreachable failed" in process.log()
        )
    )
    process.kill()
    process.wait()
    with Endpoint() as recovered:
        write_hook_config({"webhook": recovered.url, "name": "unreachable"})
        pagecast(*RUN_ARGUMENTS)
    assert (
        [body["data"] for body in recovered.accepted]
        == read_output("out", "alerts")
        == [body["data"] for body in endpoint.accepted]
    )


def test_alert_is_not_sent_before_snapshot(endpoint, tmp_path):
    output = OutputDirectory(tmp_path, None)
    task = FileHookTask(create_hook({"webhook": endpoint.url}), MINUTE, output, tmp_path)
    lines = [json.dumps(create_alert(alert_id, time.time())) + "\n" for alert_id in ("saved", "unsaved")]
    (tmp_path / "alerts.jsonl").write_text("".join(lines))
    output.checkpointed_alert_bytes = len(lines[0])
    task.finish_delivery(30)
    output.close()
    assert [body["data"]["id"] for body in endpoint.accepted] == ["saved"]


def test_dropped_alert_is_logged_and_counted(pagecast, endpoint):
    write_recent_surges({"/a": 20, "/b": 10})
    endpoint.statuses += [400, 200, 410]
    assert pagecast(*RUN_ARGUMENTS, "--slack", endpoint.url).stderr.count("which is dropped") == 3
    assert len(endpoint.requests) == 3
    assert json.loads(pagecast("status", "--state", "state", "--json").stdout)["refused_alerts"] == 3


def test_routes_and_mutes_filter_alerts(pagecast):
    write_recent_surges({"/shop/a": 50, "/blog/a": 40, "/shop/b": 30, "/shop/c": 29}, ongoing_pages=["/shop/c"])
    period = {
        "from": datetime.fromtimestamp(time.time() - 33 * MINUTE, UTC),
        "until": format_time(int(time.time()) - 20 * MINUTE),
    }
    received = {"all": [], "shop": [], "drops": []}
    hooks = [
        {"callback": received["shop"].append, "pages": "/shop/*"},
        {"callback": received["drops"].append, "kinds": ["drop"]},
    ]
    api.run("views.jsonl", on_alert=received["all"].append, hooks=hooks, mutes=[period | {"pages": ["/shop/*"]}])
    pages = {name: [alert["page"] for alert in alerts] for name, alerts in received.items()}
    assert pages == {
        "all": ["/shop/a", "/shop/a", "/blog/a", "/blog/a", "/shop/c"],  # The last is still open after the mute.
        "shop": ["/shop/a", "/shop/a", "/shop/c"],
        "drops": [],
    }


def test_hooks_test_sends_sample_to_each_hook(pagecast, endpoint):
    write_hook_config({"command": APPEND_COMMAND, "pages": ["/never"]})
    assert pagecast("hooks", "test", "--webhook", endpoint.url).stderr.count("accepted a test alert") == 2
    assert [alert["status"] for alert in read_output(".", "received")] == ["firing", "resolved"]
    endpoint.statuses += [404]
    assert "webhook: failed (status 404)" in pagecast("hooks", "test", "--webhook", endpoint.url, expect=1).stderr


@pytest.mark.parametrize(
    ("hook", "mute", "message"),
    [
        ({"slack": "hooks.example/secret"}, None, "--slack needs a URL"),
        ({"slack": "http://127.0.0.1", "page": "/"}, None, "unknown key 'page'"),
        ({"slack": "${NOT_SET_ANYWHERE}"}, None, "NOT_SET_ANYWHERE"),
        ({"slack": "http://127.0.0.1", "kinds": ["spike"]}, None, "unknown alert kind 'spike'"),
        ({"url": "http://127.0.0.1"}, None, "exactly one of"),
        ({"command": "no-such-program --now"}, None, "program that can be found"),
        ({"webhook": "http://127.0.0.1", "secret": "whsec_a"}, None, "base64"),
        ({"command": APPEND_COMMAND}, {"from": "2027-01-01"}, "needs `until`"),
        ({"command": APPEND_COMMAND}, {"until": "Friday"}, "`until` must be written like"),
    ],
)
def test_invalid_hook_or_mute_raises_error(hook, mute, message):
    with pytest.raises(api.PagecastError, match=message):
        routes.create_hooks([hook], [mute] if mute else [], "UTC")


def test_muted_incident_fires_and_resolves_once_across_restarts():
    received = []
    now_s = int(time.time())
    alert = create_alert("a", now_s - HOUR)

    def restart_dispatcher(saved, *mute_ends_s):
        """Return a dispatcher restored from `saved` that has replayed `alert`, under two-hour mutes with these ends."""
        mutes = [{"from": format_time(end_s - 2 * HOUR), "until": format_time(end_s)} for end_s in mute_ends_s]
        hook = create_hook({"callback": received.append}, mutes)
        dispatcher = HookDispatcher(hook, MINUTE, threading.Event(), saved)
        dispatcher.replay_alert(alert)
        dispatcher.send_due_alerts()
        return dispatcher

    saved = restart_dispatcher({}, now_s - 600, now_s + 2 * HOUR - 600).export_state()
    assert received == []
    saved = restart_dispatcher(saved, now_s - 600).export_state()
    saved = restart_dispatcher(saved, now_s - 600).export_state()
    restart_dispatcher(saved, now_s + 600).deliver_alert(alert | {"status": "resolved"})
    assert [sent["status"] for sent in received] == ["firing", "resolved"]


@pytest.mark.parametrize(
    ("patterns", "page", "expected"),
    [
        (["/a/*/c"], "/a/b\n/c", True),
        (["/a*a"], "/a", False),
        (["/a"], "/a/b", False),
        (["/a.[b]?"], "/a.[b]?", True),
        (["/a.b"], "/axb", False),
        (["/x", "*"], "", True),
        ([], "/a", False),
    ],
)
def test_filter_treats_only_asterisk_as_wildcard(patterns, page, expected):
    assert routes.AlertFilter(patterns).matches_alert({"kind": "drop", "page": page}) is expected


@pytest.mark.parametrize(
    ("pattern", "page", "expected"),
    [
        ("/shop/pay", "/shop/*", True),
        ("/shop/*", "(site)", True),
        ("/s*", "/shop/a/*", True),
        ("/blog/*", "/shop/*", False),
    ],
)
def test_filter_overlaps_enclosing_group(pattern, page, expected):
    assert routes.AlertFilter([pattern]).overlaps_alert({"kind": "drop", "page": page, "pages": []}) == expected


def test_url_is_absent_from_root_logger(endpoint, caplog):
    caplog.set_level("DEBUG")
    assert send_sample_incident(create_hook({"webhook": endpoint.url}))
    assert "accepted a test alert" in caplog.text
    assert "secret-token" not in caplog.text
