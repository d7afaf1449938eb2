"""Impulses, incidents, the bound on pages, and when forecasts are published."""

import json
from collections import Counter
from dataclasses import replace

import numpy as np

from pagecast.stream.core.outputs import Outputs
from pagecast.stream.pipeline import schedule
from tests.live import LiveSite
from tests.traffic import DAY, HOUR, MONDAY, format_time, make_count_records


def run_site(pages, **settings):
    site = LiveSite(**settings)
    site.send_records(make_count_records(pages))
    site.mark_complete(MONDAY + HOUR * max(map(len, pages.values())))
    return site


def test_a_page_that_stops_is_a_drop_at_its_first_empty_bucket():
    site = run_site({"/a": [100] * 338, "/b": [100] * 336})
    assert [impulse for impulse in site.list_impulses() if impulse[0] != "(site)"] == [
        ("/b", "drop", "started", format_time(MONDAY + 14 * DAY))
    ]
    assert [(alert.page, alert.kind, alert.time) for alert in site.outputs.alerts] == [
        ("/b", "drop", format_time(MONDAY + 14 * DAY))
    ]


def test_an_incident_fires_once_and_resolves_once():
    site = run_site({"/": [10] * 100 + [1000, 500, 250, 300, 60, 10, 10]})
    firing, resolved = site.outputs.alerts
    assert (firing.status, firing.time, firing.views) == ("firing", format_time(MONDAY + 100 * HOUR), 1000)
    assert (resolved.status, resolved.time) == ("resolved", format_time(MONDAY + 105 * HOUR))
    assert firing.incident == resolved.incident
    assert firing.id != resolved.id


def test_a_lasting_change_becomes_the_new_normal():
    site = run_site({"/": [100] * 200 + [200] * 100})
    assert [status for page, _, status, _ in site.list_impulses() if page == "/"] == ["started", "shifted"]
    np.testing.assert_allclose(site.get_forecast("/").median, 200, rtol=0.05)


def test_a_missing_page_adds_its_expected_views_to_the_site():
    site = run_site({"/a": [100] * 50, "/b": [900] * 48 + [None] * 2})
    assert site.list_impulses() == []


def test_a_flood_of_one_hit_pages_evicts_no_active_page():
    site = LiveSite(max_pages=1000, publish_every_s=15 * HOUR)
    sizes = []
    for hour in range(15):
        flood = {f"/junk/{hour}/{number}": [1] for number in range(10_000 if hour < 10 else 0)}
        site.send_records(
            make_count_records(
                {"/old": [50]} | flood | ({"/new": [200]} if hour >= 9 else {}), start_s=MONDAY + hour * HOUR
            )
        )
        site.mark_complete(MONDAY + (hour + 1) * HOUR)
        sizes.append(sum(map(len, site.pipeline.create_snapshot().encode_parts())))
    assert max(sizes) < 1.02 * sizes[0]
    pages = site.pipeline.model.series
    assert {"/old", "/new", "(other)"} <= set(pages.get_names(site.pipeline.query.list_rows()))
    totals = pages.state.series_summary["total_views"]
    assert totals[0] == 100_000 + 15 * 50 + 6 * 200
    assert totals[pages.names.index_of("/new")] == 6 * 200


def test_pages_past_the_limit_are_summed_with_the_inputs_own_other():
    site = run_site({"/a": [90] * 9, "/b": [80] * 9, "/c": [7] * 9, "/d": [5] * 9, "(other)": [3] * 9}, max_pages=2)
    newest = {forecast.page: round(forecast.median[0]) for forecast in site.outputs.forecasts}
    assert newest == {"(site)": 185, "(other)": 15, "/a": 90, "/b": 80}


def test_a_live_run_refreshes_busy_pages_hourly_and_the_rest_daily(monkeypatch):
    monkeypatch.setattr(schedule, "BUSIEST_PAGE_COUNT", 3)
    site = LiveSite()
    site.send_records(make_count_records({f"/{views}": [views] * 52 for views in range(10, 200, 10)}))
    day = [
        forecast
        for forecast in site.outputs.forecasts
        if format_time(MONDAY + DAY) <= forecast.start < format_time(MONDAY + 2 * DAY)
    ]
    refreshed = Counter(forecast.page for forecast in day)
    assert refreshed == {f"/{views}": 1 for views in range(10, 180, 10)} | {"(site)": 24, "/190": 24, "/180": 24}
    assert len({forecast.start for forecast in day if refreshed[forecast.page] == 1}) > 6


def test_an_incident_that_newer_models_do_not_find_still_resolves():
    fired = run_site({"/": [10] * 100 + [1000]})
    (resolved,) = run_site({"/": [10] * 101}).pipeline.adopt_incidents(fired.pipeline.export_incidents()).alerts
    assert (resolved.status, resolved.incident) == ("resolved", fired.outputs.alerts[0].incident)


def test_identifiers_leave_the_state_once_they_are_no_longer_kept():
    ann = "/u/ann@example.org"
    pages = {ann: [100] * 99 + [9000] * 2, "/u/bob@example.org": [50] * 101, "/bob@example.org/posts": [50] * 101}
    site = LiveSite(keep="identifiers")
    site.send_records(make_count_records(pages | {"/": [9000] * 101}))
    site.mark_complete(MONDAY + 100 * HOUR)
    (firing,) = site.outputs.alerts
    assert firing.page == ann
    site.settings = replace(site.settings, keep=())
    site.pipeline.change_settings(site.settings)
    site.restart_pipeline()
    snapshot = site.pipeline.create_snapshot()
    stored_names = [name for table in snapshot.tables.values() for name in table["page"]]
    assert "example.org" not in json.dumps([snapshot.values, stored_names])
    assert {"/(email)/posts", "/(email)/"} <= set(stored_names)
    site.outputs = Outputs()
    site.send_records(make_count_records({ann: [100] * 9, "/": [9000] * 9}, start_s=MONDAY + 101 * HOUR))
    assert (firing.incident, "resolved") in [(alert.incident, alert.status) for alert in site.outputs.alerts]
    assert b"example.org" not in b"".join(site.encode_outputs())


def test_pages_that_share_a_redacted_name_continue_as_one_without_alerts():
    rates = {"/u/ann@example.org": 100, "/u/bob@example.org": 300, "/u/list": 50, "/": 90}
    records = make_count_records({page: [views] * 200 for page, views in rates.items()})
    site = LiveSite(keep="identifiers")
    site.send_records(records[:402])
    site.settings = replace(site.settings, keep=())
    site.pipeline.change_settings(site.settings)
    site.restart_pipeline()
    site.outputs = Outputs()
    site.send_records(records[402:])
    assert site.list_alerts() == []
    assert site.pipeline.get_progress()["pages"] == 3
    assert {forecast.page for forecast in site.outputs.forecasts} == {"(site)", "/", "/u/list", "/u/(email)"}
    assert [site.get_forecast(page).median[0] for page in ("/u/(email)", "(site)")] == [400, 540]
