"""What fires, what stays quiet, and what is one incident."""

import json
import time

import numpy as np
import polars as pl
import pytest

from pagecast.stream.core.batches import CountBatch
from pagecast.stream.core.settings import Settings
from pagecast.stream.pipeline.task import Pipeline
from tests.live import LiveSite
from tests.processes import read_output
from tests.traffic import DAY, HOUR, MINUTE, MONDAY, format_time, make_count_records, make_event_records, make_table

WEEK = 7 * 24
LIFECYCLE = ["firing", "resolved"]


def add_noise(rates, seed=0, spread=0.0):
    """Return Poisson counts around `rates`, which are first multiplied by log-normal noise of `spread`."""
    random = np.random.default_rng(seed)
    return random.poisson(rates * random.lognormal(0, spread, np.shape(rates))).astype(float)


def replay_alerts(views, names=None, step_s=HOUR, **settings):
    """Return the alerts of a finite run on `views`, of shape (pages, buckets). NaN omits a row."""
    views = np.atleast_2d(views)
    pipeline = Pipeline(Settings(step_s, **settings), live=False)
    pipeline.muted = True
    rows = make_table(views, step_s).drop_nulls()
    buckets = pl.Series(pipeline.query.buckets.get_buckets(rows["time"].dt.epoch("s").to_numpy()))
    pages = rows["page"].replace({f"/{number:04}": name for number, name in enumerate(names or [])})
    counts = rows.select(page=pages, bucket=buckets, views="views")
    batch = CountBatch(0, 1, 0, counts=counts, complete_s=MONDAY + views.shape[1] * step_s)
    return [alert for outputs in pipeline.process_batch(batch) for alert in outputs.alerts]


def summarize_alerts(alerts):
    """Return the page, kind and status of each alert."""
    return [(alert.page, alert.kind, alert.status) for alert in alerts]


def list_lifecycle(page, kind):
    """Return what `summarize_alerts` gives for one incident that fires and resolves."""
    return [(page, kind, status) for status in LIFECYCLE]


@pytest.mark.parametrize("mean_views", [3, 100])
def test_a_thousand_pages_that_stop_together_are_one_incident(mean_views):
    views = add_noise(np.full((1000, 400), mean_views))
    views[:, 380:384] = 0
    alerts = [alert for alert in replay_alerts(views) if alert.since >= format_time(MONDAY + 380 * HOUR)]
    assert summarize_alerts(alerts) == list_lifecycle("(site)", "drop")
    assert [alert.time for alert in alerts] == [format_time(MONDAY + hour * HOUR) for hour in (380, 384)]
    assert len(alerts[0].pages) == 5
    views[:, 380:384] = np.nan
    assert summarize_alerts(replay_alerts(views)[-2:]) == list_lifecycle("(site)", "silence")


@pytest.mark.parametrize("mean_views", [2, 100])
def test_a_section_that_fails_is_one_incident(mean_views):
    names = [f"/checkout/{number}" for number in range(30)] + [
        f"/{part}/{number}" for part in "abc" for number in range(20)
    ]
    views = add_noise(np.array([mean_views] * 30 + [100] * 60)[:, None] * np.ones(400))
    views[:30, 380:384] = np.nan
    assert summarize_alerts(replay_alerts(views, names)) == list_lifecycle("/checkout/*", "drop")


def test_a_subdirectory_incident_has_its_own_scope():
    names = [f"/docs/{part}/{number}" for part in ("api", "guide", "faq") for number in range(4)] + ["/"]
    views = add_noise(np.array([100] * 12 + [1000])[:, None] * np.ones(400))
    views[:4, 380:384] = 0
    assert summarize_alerts(replay_alerts(views, names)) == list_lifecycle("/docs/api/*", "drop")


def test_unrelated_pages_have_their_own_incidents_and_hide_no_later_one():
    views = add_noise(np.full((50, 400), 200))
    views[0, 370:390] = 0
    views[1, 370:373] = 0
    views[2, 380:383] = 0
    views[:, 385:387] *= 4
    alerts = summarize_alerts(replay_alerts(views))
    assert sorted(alerts) == sorted(
        list_lifecycle("/0000", "drop")
        + list_lifecycle("/0001", "drop")
        + list_lifecycle("/0002", "drop")
        + list_lifecycle("(site)", "surge")
    )


def test_a_tiny_page_that_gets_three_views_is_no_alert():
    views = add_noise(np.full(3 * WEEK, 0.2))
    views[-5] = 3
    assert replay_alerts(views) == []


@pytest.mark.parametrize(("step_s", "length"), [(DAY, 100), (HOUR, 3 * WEEK), (5 * MINUTE, 2300)])
@pytest.mark.parametrize("spread", [0, 0.1])
def test_a_lasting_change_is_one_incident_and_then_the_new_normal(step_s, length, spread):
    alerts = replay_alerts(add_noise(np.repeat([100, 200], length), spread=spread), step_s=step_s)
    assert summarize_alerts(alerts) == list_lifecycle("/0000", "surge")
    assert "new normal" in alerts[1].summary


def test_evidence_adds_up_to_catch_a_lasting_drop_of_thirty_percent():
    for seed in range(5):
        alerts = replay_alerts(add_noise(np.repeat([2000, 1400], [4 * WEEK, WEEK]), seed, spread=0.15))
        alerts = [alert for alert in alerts if alert.time >= format_time(MONDAY + 28 * DAY)]
        assert summarize_alerts(alerts) == list_lifecycle("/0000", "drop")
        assert alerts[0].time <= format_time(MONDAY + 29 * DAY)


def test_an_outage_leaves_no_surge_a_week_later_and_a_spike_hides_no_drop():
    views = add_noise(np.resize(300 + 200 * np.sin(np.arange(24) * np.pi / 12), 7 * WEEK))
    views[3 * WEEK + 30 : 3 * WEEK + 42] = 0
    views[5 * WEEK + 30] *= 50
    views[6 * WEEK + 30 : 6 * WEEK + 33] //= 3
    assert summarize_alerts(replay_alerts(views)) == [
        *list_lifecycle("/0000", "drop"),
        *list_lifecycle("/0000", "surge"),
        *list_lifecycle("/0000", "drop"),
    ]


@pytest.mark.parametrize("step_s", [HOUR, 5 * MINUTE])
def test_a_daily_job_raises_no_alert_once_learned(step_s):
    at_nine = np.arange(28 * DAY // step_s) * step_s % DAY == 9 * HOUR
    alerts = replay_alerts(add_noise(np.where(at_nine, 1000, 100)), step_s=step_s)
    assert [alert for alert in alerts if alert.time > format_time(MONDAY + 4 * DAY) and "T09:" in alert.since] == []


def test_an_outage_that_is_intermittent_is_one_incident():
    views = add_noise(np.full(3 * 1440, 60))
    views[4000:4040] = [20, 3, np.nan, 1, *[np.nan] * 25, 2, np.nan, np.nan, 40, 5, np.nan, 1, np.nan, np.nan, 9, 30]
    assert [alert.status for alert in replay_alerts(views, step_s=MINUTE)] == LIFECYCLE


@pytest.mark.parametrize(("pages", "step_s", "weeks"), [(10, HOUR, 40), (1000, HOUR, 6), (3000, DAY, 60)])
def test_the_setting_bounds_false_alerts_at_any_size(pages, step_s, weeks):
    random = np.random.default_rng(pages)
    days = np.arange(weeks * 7 * DAY // step_s) * step_s / DAY
    shape = random.random((pages, 1)) * (np.sin(2 * np.pi * days) - 0.5 * (days % 7 >= 5))
    views = random.poisson(random.lognormal(3, 2, (pages, 1)) * np.exp(shape) * random.gamma(10, 0.1, shape.shape))
    quiet, eager = (len(replay_alerts(views, step_s=step_s, false_alerts=rate)) / 2 / weeks for rate in (0.3, 10))
    assert quiet <= 0.4
    assert quiet < eager <= 13


def test_summary_text():
    firing, resolved = replay_alerts([200] * 99 + [10, 200], ["/checkout"], timezone="Europe/Berlin")
    assert firing.summary == (
        "Drop on /checkout since 04:00 CET on Fri 5 Jan: 10 views in one hour against 200 expected, 95% fewer."
    )
    assert (
        resolved.summary == "The drop on /checkout that began at 04:00 CET on Fri 5 Jan is over: 200 views in one hour."
    )


def test_a_live_surge_fires_before_its_bucket_closes_and_only_once():
    site = LiveSite(step_s=5 * MINUTE)
    start_s = MONDAY + 3 * DAY
    site.now_ms = 1000 * (start_s + 60)
    site.send_records(make_count_records({"/a": [50] * 864, "/b": [500] * 864}, 5 * MINUTE))
    site.mark_complete(start_s)
    site.now_ms += 1000
    site.send_records([{"page": "/a", "time": start_s + 20}] * 55)
    assert site.list_alerts() == []
    site.restart_pipeline()
    site.now_ms += 1000
    site.send_records([{"page": "/a", "time": start_s + 50}] * 900)
    assert [(alert.page, alert.time, alert.views, alert.live) for alert in site.outputs.alerts] == [
        ("/a", format_time(start_s), 955, True)
    ]
    site.restart_pipeline()
    site.now_ms = 1000 * (start_s + 10 * MINUTE)
    site.send_records(make_event_records({"/a": [0, 50], "/b": [500, 500]}, 5 * MINUTE, start_s))
    site.mark_complete(start_s + 10 * MINUTE)
    assert site.list_alerts() == list_lifecycle("/a", "surge")


def test_capacity_fires_on_the_forecast_and_resolves(pagecast):
    day = np.round(1000 + 500 * np.sin(np.arange(24) * np.pi / 12))
    views = np.concatenate([np.tile(day, 14), np.tile(2 * day, 6), np.tile(day, 12)])[None]
    make_table(views[:, : 20 * 24], HOUR).write_csv("before.csv")
    make_table(views, HOUR).write_csv("after.csv")
    for file in "before.csv", "after.csv":
        pagecast("run", file, "--capacity", "45/1m", "--state", "state", "--out", "out")
    firing, resolved = (alert for alert in read_output("out", "alerts") if alert["kind"] == "capacity")
    assert (firing["page"], firing["time"], resolved["status"]) == (
        "(site)",
        format_time(MONDAY + 20 * DAY),
        "resolved",
    )
    assert "limit of 2,700 views in one hour at 0" in firing["summary"]
    assert "--capacity" in pagecast.expect_error("run", "after.csv", "--capacity", "lots")


def test_a_backtest_lists_what_would_have_fired_and_sends_nothing(pagecast, endpoint):
    views = np.full((2, 200), 100)
    views[1, 190:193] = 5000
    make_table(views, MINUTE, int(time.time()) // MINUTE * MINUTE - 200 * MINUTE).write_csv("views.csv")
    (pagecast.directory / "pagecast.toml").write_text(f'webhook = "{endpoint.url}"')
    (incident,) = json.loads(pagecast("backtest", "views.csv", "--alerts", "--json").stdout)["incidents"]
    assert pagecast("backtest", "views.csv", "--alerts").stdout.startswith(
        "time,until,kind,page,views,expected,summary\n"
    )
    assert endpoint.accepted == []
    pagecast("run", "views.csv")
    assert [incident["time"], incident["until"]] == [body["data"]["time"] for body in endpoint.accepted]


def test_a_mild_drop_hides_nothing_worse():
    views = add_noise(np.full((50, 400), 200) * np.where(np.arange(400) < 370, 1, 0.7))
    one_dies = views.copy()
    all_die = views.copy()
    silent = views.copy()
    one_dies[0, 378:] = 0
    all_die[:, 378:] = 0
    silent[:, 378:] = np.nan
    for worse, second in (one_dies, ("/0000", "drop")), (all_die, ("(site)", "drop")), (silent, ("(site)", "silence")):
        fired = [(alert.page, alert.kind, alert.time) for alert in replay_alerts(worse) if alert.status == "firing"]
        assert fired[-2:] == [
            ("(site)", "drop", format_time(MONDAY + 370 * HOUR)),
            (*second, format_time(MONDAY + 378 * HOUR)),
        ]


@pytest.mark.parametrize("pages", [1, 20])
def test_a_long_outage_stays_open_until_it_ends(pages):
    views = add_noise(np.full((pages, 500), 200))
    views[:, 370:450] = 0
    firing, resolved = (alert for alert in replay_alerts(views) if alert.since >= format_time(MONDAY + 370 * HOUR))
    assert firing.time == format_time(MONDAY + 370 * HOUR)
    assert format_time(MONDAY + 450 * HOUR) <= resolved.time <= format_time(MONDAY + 453 * HOUR)


def test_a_sections_live_surge_is_one_incident():
    site = LiveSite()
    start_s = MONDAY + 14 * DAY
    names = [f"/{part}/{number}" for part in ("shop", "blog", "docs") for number in range(10)]
    site.now_ms = 1000 * start_s
    site.send_records(make_count_records(dict(zip(names, add_noise(np.full((30, 336), 200)), strict=True))))
    site.mark_complete(start_s)
    before = len(site.list_alerts())
    minutes = add_noise(np.repeat([10, 200 / 60, 200 / 60], 10)[:, None] * np.ones(60), seed=1)
    for minute, views in enumerate(minutes.T):
        site.now_ms = 1000 * (start_s + 60 * minute + 59)
        site.send_records(
            make_count_records(
                {name: [seen] for name, seen in zip(names, views, strict=True)}, HOUR, start_s + 60 * minute + 1
            )
        )
    assert site.list_alerts()[before:] == [("/shop/*", "surge", "firing")]
