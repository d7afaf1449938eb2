"""The incident state machine, driven through the live pipeline with outages, backlogs and restarts."""

import time
from collections import Counter, defaultdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pagecast.stream.alerting.incidents import (
    SITE_SCOPE,
    IllegalTransitionError,
    Incident,
    IncidentKind,
    IncidentTable,
    Phase,
)
from pagecast.stream.core.buckets import Buckets
from tests.live import LiveSite
from tests.processes import read_output, wait_until
from tests.stream.alerting.test_step import add_noise, list_lifecycle, replay_alerts, summarize_alerts
from tests.traffic import DAY, MINUTE, MONDAY, format_time, make_count_records, make_event_records, write_lines
from tests.web.conftest import create_client

PAGES = ["/", "/docs/a", "/docs/b", "/pricing", "/shop/cart"]
TICK_S = 20


class SimulatedSite(LiveSite):
    """Five pages at a 1-minute step, whose counts arrive every 20 seconds, after two hours of normal traffic."""

    def __init__(self, seed=0, partitions=1):
        super().__init__(partitions, MINUTE)
        self.time_s = MONDAY
        self._random = np.random.default_rng(seed)
        self._backlog = []
        self.advance_clock(2 * 60 * MINUTE, mode="buffer")
        self.advance_clock(MINUTE)

    def advance_clock(self, duration_s, mode="send", factors=1.0):
        """Advance the clock. Records are sent, buffered for later, lost, or sent without a readable time."""
        for _ in range(duration_s // TICK_S):
            views = self._random.poisson(np.full(len(PAGES), 100.0) * factors)
            records = [
                {"page": page, "time": self.time_s + TICK_S - 1, "views": int(count)}
                for page, count in zip(PAGES, views, strict=True)
                if count
            ]
            self.time_s += TICK_S
            self.now_ms = 1000 * self.time_s
            self._backlog += records if mode in ("send", "buffer") else []
            partition_count = len(self.steps)
            if mode == "send":
                for partition in range(partition_count):
                    self.send_records(self._backlog[partition::partition_count], partition)
                self._backlog = []
            elif mode == "corrupt":
                for partition in range(partition_count):
                    self.send_records([{"page": "/", "time": "unreadable"}], partition)
            elif self.pipeline.model.has_started:
                self.send_heartbeats(0)

    def list_open_incidents(self):
        statuses = {alert.incident: alert for alert in self.outputs.alerts}
        return [(alert.page, alert.kind) for alert in statuses.values() if alert.status == "firing"]


def assert_fired_and_resolved_once(alerts):
    assert max(Counter(alert.id for alert in alerts).values()) == 1
    by_incident = defaultdict(list)
    for alert in alerts:
        by_incident[alert.incident].append(alert)
    for firing, resolved in by_incident.values():
        assert (firing.status, resolved.status) == ("firing", "resolved")
        assert firing.since == resolved.since <= firing.time <= resolved.time


EPISODES = st.tuples(
    st.sampled_from(["send", "lose", "buffer", "corrupt", "low", "surge", "page drop", "restart", "new partitions"]),
    st.integers(1, 20),
)


@given(st.lists(EPISODES, min_size=2, max_size=8), st.integers(0, 1000), st.integers(1, 2))
def test_each_incident_fires_once_resolves_once_and_hides_no_other(episodes, seed, partitions):
    site = SimulatedSite(seed, partitions)
    factors = {"low": 0.2, "surge": 5.0, "page drop": np.array([1, 1, 0, 1, 1])}
    stopped_s = 0
    for episode, tick_count in episodes:
        if episode in ("restart", "new partitions"):
            site.restart_pipeline(new_partitions=episode == "new partitions")
            continue
        is_stopped = episode in ("lose", "buffer", "corrupt")
        site.advance_clock(tick_count * TICK_S, episode if is_stopped else "send", factors.get(episode, 1.0))
        stopped_s = stopped_s + tick_count * TICK_S if is_stopped else 0
        if stopped_s >= 3 * MINUTE:
            assert {("(site)", "silence"), ("(site)", "drop")} & set(site.list_open_incidents())
    site.advance_clock(13 * MINUTE)
    assert ("(site)", "silence") not in site.list_open_incidents()
    site.advance_clock(25 * MINUTE)
    site.advance_clock(4 * MINUTE, factors=np.array([1, 1, 1, 0, 1]))
    assert site.list_open_incidents() == [("/pricing", "drop")]
    site.advance_clock(10 * MINUTE)
    assert_fired_and_resolved_once(site.outputs.alerts)
    assert site.pipeline.incidents.open == {}


@pytest.mark.parametrize("offset_s", [0, 20, 40])
def test_an_outage_without_backlog_is_one_silence_and_a_later_drop_fires(offset_s):
    site = SimulatedSite()
    site.advance_clock(offset_s)
    site.advance_clock(3 * MINUTE, "lose")
    site.advance_clock(5 * MINUTE)
    assert site.list_alerts() == list_lifecycle("(site)", "silence")
    site.advance_clock(3 * MINUTE, factors=np.array([1, 1, 1, 0, 1]))
    assert site.list_alerts()[2:] == [("/pricing", "drop", "firing")]


def test_a_page_that_stays_down_after_a_silence_gets_its_own_incident():
    site = SimulatedSite()
    site.advance_clock(5 * MINUTE, "lose")
    site.advance_clock(13 * MINUTE, factors=np.array([1, 1, 1, 0, 1]))
    assert site.list_alerts() == [*list_lifecycle("(site)", "silence"), ("/pricing", "drop", "firing")]


@pytest.mark.parametrize("mode", ["lose", "corrupt"])
def test_silence_fires_after_a_restart_since_the_last_view(mode):
    site = SimulatedSite()
    last_view_s = site.time_s
    site.advance_clock(TICK_S, mode)
    site.restart_pipeline(new_partitions=True)
    site.advance_clock(2 * MINUTE, mode)
    (alert,) = site.outputs.alerts
    assert (alert.kind, alert.since, alert.live) == ("silence", format_time(last_view_s), True)
    assert "since 02:01 UTC" in alert.summary


def test_a_backlog_after_downtime_raises_no_silence():
    site = SimulatedSite(partitions=2)
    site.send_heartbeats = lambda _: None
    site.advance_clock(30 * MINUTE, "buffer")
    site.restart_pipeline(new_partitions=True)
    site.advance_clock(5 * MINUTE)
    assert site.list_alerts() == site.outputs.rejected == []


@pytest.mark.parametrize("share", [0.5, 0.1])
def test_silence_ends_when_views_arrive_and_low_traffic_fires_as_a_drop(share):
    views = add_noise(np.full(3 * 1440, 200) * np.repeat([1, share, 1], [3000, 300, 1020]))
    views[2990:3000] = np.nan
    alerts = [
        alert for alert in replay_alerts(views, step_s=MINUTE) if alert.time >= format_time(MONDAY + 2990 * MINUTE)
    ]
    assert summarize_alerts(alerts)[:2] == list_lifecycle("(site)", "silence")
    assert (alerts[2].kind, alerts[2].status) == ("drop", "firing")
    assert alerts[2].time <= format_time(MONDAY + 3015 * MINUTE)


def test_frequent_unmeasured_minutes_repeat_no_alert_id():
    random = np.random.default_rng(0)
    views = add_noise(np.resize(30 + 25 * np.sin(np.arange(1440) * np.pi / 720), 4 * 1440), spread=0.3)
    for start in random.integers(1440, 3 * 1440, 60):
        views[start : start + random.integers(1, 30)] = np.nan
    assert_fired_and_resolved_once(replay_alerts(views, step_s=MINUTE))


def test_the_table_refuses_a_second_firing_or_resolution_and_never_reuses_an_id():
    table = IncidentTable(Buckets(MINUTE, "UTC"))
    incident = Incident(
        id=table.create_id(IncidentKind.DROP, SITE_SCOPE, 5),
        kind=IncidentKind.DROP,
        scope=SITE_SCOPE,
        phase=Phase.ACTIVE,
        first_bucket=5,
        fired_bucket=5,
        phase_bucket=5,
        live=False,
        summary="",
    )
    table.fire_incident(incident, 0, 10)
    with pytest.raises(IllegalTransitionError):
        table.fire_incident(incident, 0, 10)
    with pytest.raises(IllegalTransitionError):
        incident.enter_phase(Phase.RECOVERING, 6)
    table.resolve_incident(incident, 5, 10, 10, "")
    with pytest.raises(IllegalTransitionError):
        table.resolve_incident(incident, 6, 10, 10, "")
    assert table.create_id(IncidentKind.DROP, SITE_SCOPE, 5) != incident.id


@pytest.mark.parametrize("ahead_s", [10 * MINUTE, 2 * 60 * MINUTE, DAY])
@pytest.mark.parametrize("record_count", [3, 60])
def test_records_from_the_future_make_no_record_late(ahead_s, record_count):
    site = SimulatedSite()
    offsets_s = np.linspace(0, 11 * MINUTE, record_count).astype(int).tolist()
    site.send_records([{"page": "/future", "time": site.time_s + ahead_s + offset_s} for offset_s in offsets_s])
    site.mark_complete(site.time_s + ahead_s)
    site.restart_pipeline()
    site.advance_clock(5 * MINUTE)
    assert {rejected.page for rejected in site.outputs.rejected} == {"/future"}
    assert site.closed_before_s == site.time_s - MINUTE
    assert site.list_alerts() == []


def test_a_followed_file_that_stopped_before_a_restart_raises_silence(pagecast):
    """The second process has its clock set ahead, so that the test need not wait for the silence."""
    end_s = int(time.time()) // MINUTE * MINUTE - MINUTE
    path = write_lines("views.jsonl", make_event_records({"/": [100] * 30}, MINUTE, end_s - 30 * MINUTE))
    arguments = "run", path, "--follow", "--step", "1m", "--state", "state", "--out", "out"
    first = pagecast.start(*arguments)
    wait_until(lambda: (pagecast.directory / "state" / "000000000002.snapshot").exists())
    first.terminate()
    assert first.wait(30) == 0
    pagecast.start(*arguments, prelude="import time; now = time.time_ns; time.time_ns = lambda: now() + 120 * 10**9")
    (alert,) = wait_until(lambda: read_output("out", "alerts"))
    assert (alert["kind"], alert["since"], alert["live"]) == ("silence", format_time(end_s), True)


def test_a_run_without_serve_keeps_and_extends_the_chart_history(pagecast):
    records = make_count_records({"/": [100] * 60})

    def read_history(part):
        process = pagecast.start("run", write_lines("views.jsonl", part), "--state", "state", "--serve", "0")
        with create_client(process) as api:
            wait_until(lambda: api.get("/api/status").json()["state"] == "ended")
            history = api.get("/api/history", params={"page": "/"}).json()["items"]
        process.terminate()
        process.wait(30)
        return [bucket["time"] for bucket in reversed(history)]

    assert read_history(records[:20]) == [record["time"] for record in records[:20]]
    pagecast("run", write_lines("views.jsonl", records[20:40]), "--state", "state")
    assert read_history(records[40:]) == [record["time"] for record in records]
