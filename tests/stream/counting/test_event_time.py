"""The rules of time."""

import csv
import time
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pagecast.stream.core.buckets import Buckets
from tests.live import LiveSite
from tests.processes import read_output
from tests.traffic import (
    DAY,
    HOUR,
    MINUTE,
    MONDAY,
    format_time,
    make_count_records,
    make_event_records,
    simulate_pages,
    write_lines,
)

BERLIN = ZoneInfo("Europe/Berlin")


@pytest.mark.parametrize("zone", ["Europe/Berlin", "America/Santiago", "Australia/Lord_Howe", "Asia/Kathmandu"])
@pytest.mark.parametrize("step_s", [5 * MINUTE, HOUR, 6 * HOUR, DAY])
def test_buckets_tile_a_year_and_follow_the_wall_clock(zone, step_s):
    buckets = Buckets(step_s, zone)
    numbers = np.arange(buckets.get_bucket(MONDAY), buckets.get_bucket(MONDAY + 366 * DAY))
    starts_s = buckets.get_start_times(numbers)
    assert (buckets.get_buckets(starts_s) == numbers).all()
    assert (buckets.get_buckets(starts_s - 1) == numbers - 1).all()
    clocks = [datetime.fromtimestamp(start_s, ZoneInfo(zone)) for start_s in starts_s.tolist()]
    off_the_step = [clock for clock in clocks if (HOUR * clock.hour + MINUTE * clock.minute) % step_s]
    assert len(off_the_step) <= 2  # where a change of the clocks skips a bucket's start


def test_a_morning_peak_keeps_its_local_time_across_both_clock_changes(pagecast):
    hours = [datetime.fromtimestamp(MONDAY + HOUR * hour, BERLIN) for hour in range(320 * 24)]
    write_lines(
        "views.jsonl", [{"page": "/", "time": t.isoformat(), "views": 1000 if t.hour == 9 else 100} for t in hours]
    )
    pagecast("run", "views.jsonl", "--timezone", "Europe/Berlin", "--out", "out")
    assert read_output("out", "alerts") == []
    forecast = read_output("out", "forecasts")[-1]
    assert (datetime.fromisoformat(forecast["start"]) + timedelta(hours=int(np.argmax(forecast["median"])))).hour == 9
    days = pagecast("count", "views.jsonl", "--timezone", "Europe/Berlin", "--step", "1d").stdout
    views = {row["time"]: int(row["views"]) for row in csv.DictReader(days.splitlines())}
    assert views["2024-03-31T00:00:00+01:00"] == 900 + 23 * 100
    assert views["2024-10-27T00:00:00+02:00"] == 900 + 25 * 100


def test_a_file_that_ends_in_mid_bucket_is_no_drop(pagecast):
    write_lines("views.jsonl", make_event_records({"/": [99] * 73})[:-66])
    pagecast("run", "views.jsonl", "--step", "1h", "--out", "out")
    assert read_output("out", "impulses") == []
    assert read_output("out", "forecasts")[-1]["start"] == format_time(MONDAY + 72 * HOUR)


@pytest.mark.parametrize("outlier_s", [0, MONDAY + DAY + 6 * HOUR, 4_070_908_800])
@pytest.mark.parametrize("index", [0, 250])
def test_one_outlying_time_makes_no_good_record_late(outlier_s, index):
    site = LiveSite()
    records = make_event_records({"/": [60] * 6})
    for record in [*records[:index], {"page": "/outlier", "time": outlier_s}, *records[index:]][:300]:
        site.send_records([record])
    site.send_records(records[299:])
    site.mark_complete(MONDAY + 6 * HOUR)
    assert {rejected.page for rejected in site.outputs.rejected} <= {"/outlier"}
    assert site.closed_before_s == MONDAY + 6 * HOUR
    assert site.get_forecast("/").median[0] == 60


@pytest.mark.parametrize("outlier_s", [0, MONDAY + DAY + 6 * HOUR, 4_070_908_800])
def test_one_outlying_time_in_a_file_is_rejected(pagecast, outlier_s):
    write_lines("views.jsonl", [{"page": "/", "time": outlier_s}, *make_event_records({"/": [60] * 6})])
    pagecast("run", "views.jsonl", "--step", "1h", "--out", "out")
    assert [rejected["source"] for rejected in read_output("out", "rejected")] == [{"file": "views.jsonl", "line": 1}]
    assert read_output("out", "forecasts")[-1]["start"] == format_time(MONDAY + 5 * HOUR)


def test_an_unused_partition_blocks_only_until_it_is_idle():
    site = LiveSite(partitions=2)
    site.send_records(make_event_records({"/": [60] * 6}))
    assert site.closed_before_s is None
    site.send_heartbeats(11, partitions=[1])
    assert site.closed_before_s == MONDAY + 5 * HOUR


def test_a_backlog_that_is_read_unevenly_after_a_stall_is_not_late():
    site = LiveSite(partitions=2)
    records = make_event_records({"/": [120] * 24})
    site.send_records(records[0:240:2], 0)
    site.send_records(records[1:240:2], 1)
    site.send_heartbeats(60)
    site.send_records(records[240::2], 0)
    site.send_heartbeats(1, partitions=[1])
    assert site.closed_before_s == MONDAY + HOUR
    site.send_records(records[241::2], 1)
    assert site.closed_before_s == MONDAY + 23 * HOUR
    assert site.outputs.rejected == site.outputs.impulses == []


def test_late_views_are_one_record_per_page_and_bucket(caplog):
    site = LiveSite()
    site.send_records(make_event_records({"/": [60, 60]})[:70])
    site.send_records([{"page": "/", "time": MONDAY + HOUR - 5}] * 7)
    (late,) = site.outputs.rejected
    assert (late.page, late.time, late.views, late.source["offsets"]) == ("/", format_time(MONDAY), 7, [70, 76])
    assert "--lateness 426s" in caplog.text


@given(st.lists(st.integers(0, 600), max_size=8), st.integers(1, 3))
def test_outputs_do_not_depend_on_batches_partitions_or_restarts(cuts, partitions):
    records = make_count_records(simulate_pages(4, 150, 24))
    whole = LiveSite(publish_every_s=DAY)
    broken = LiveSite(partitions, publish_every_s=DAY)
    whole.send_records(records)
    for start, stop in zip([0, *sorted(cuts)], [*sorted(cuts), 600], strict=True):
        for partition in range(partitions):
            broken.send_records(records[start + partition : stop : partitions], partition)
        broken.restart_pipeline()
    for site in whole, broken:
        site.mark_complete(MONDAY + 150 * HOUR)
    assert whole.outputs.impulses
    assert broken.encode_outputs() == whole.encode_outputs()


def test_a_quiet_sites_empty_bucket_is_zero_and_a_busy_ones_is_missing():
    quiet = LiveSite()
    busy = LiveSite()
    for site, views in (quiet, [1, np.nan, np.nan] * 30 + [1]), (busy, [500] * 60 + [np.nan] * 30 + [500]):
        site.send_records(make_count_records({"/": views}))
        site.mark_complete(MONDAY + 91 * HOUR)
    assert quiet.list_alerts() == []
    assert quiet.get_forecast("/").mean.mean() < 0.5
    assert busy.list_alerts() == [("(site)", "silence", "firing"), ("(site)", "silence", "resolved")]
    assert busy.get_forecast("/").median[0] == 500


def test_the_wall_clock_raises_one_silence_and_closes_nothing():
    site = LiveSite(step_s=MINUTE)
    records = make_event_records({"/": [100] * 60}, MINUTE)
    site.send_records(records[:3000])
    closed_before_s = site.closed_before_s
    for _ in range(20):
        site.send_heartbeats(30)
    assert (site.list_alerts(), site.closed_before_s) == ([("(site)", "silence", "firing")], closed_before_s)
    site.send_records(records[3000:])
    assert site.list_alerts()[1:] == [("(site)", "silence", "resolved")]
    assert site.outputs.rejected == site.outputs.impulses == []


@pytest.mark.parametrize("outlier_indices", [[100, 200, 300], [100, 100, 100]])
def test_wrong_clocks_on_a_quiet_site_do_not_confirm_each_other(outlier_indices):
    site = LiveSite()
    records = make_event_records({"/": [60] * 8})
    for number, index in enumerate(outlier_indices):
        records.insert(index + number, {"page": "/", "time": MONDAY + DAY + index * MINUTE + 20 * number})
    for index in range(0, len(records), 5):
        site.send_records(records[index : index + 5])
    assert (site.outputs.rejected, site.closed_before_s) == ([], MONDAY + 7 * HOUR)


def test_a_single_pages_counts_close_as_soon_as_the_lateness_allows():
    site = LiveSite(step_s=DAY)
    site.send_records(make_count_records({"/": [100] * 30}, DAY))
    assert site.closed_before_s == MONDAY + 28 * DAY


@pytest.mark.parametrize(
    "records",
    [
        make_count_records({"/": [100] * 60 + [np.nan] * 15 + [100] * 3}, DAY),
        make_event_records({"/": [40, *[0] * 9, 2]}),
    ],
)
def test_traffic_after_a_pause_is_not_an_outlier(pagecast, records):
    pagecast("run", write_lines("views.jsonl", records), "--out", "out")
    assert read_output("out", "rejected") == []


def test_an_outlier_in_a_later_file_is_detected_against_the_state(pagecast):
    records = make_count_records({"/": [100] * 130})
    for number, part in enumerate([records[:100], [records[100], records[124]], records[101:120]]):
        pagecast("run", write_lines(f"{number}.jsonl", part), "--state", "state", "--out", "out")
    assert [rejected["time"] for rejected in read_output("out", "rejected")] == [records[124]["time"]]


@pytest.mark.parametrize("ahead_s", [2 * HOUR, DAY, 300 * DAY])
@pytest.mark.parametrize("is_separate_run", [False, True])
def test_future_times_in_a_scheduled_run_make_no_record_late(pagecast, ahead_s, is_separate_run):
    now_s = int(time.time()) // MINUTE * MINUTE
    records = make_event_records({"/": [20] * 60}, MINUTE, now_s - HOUR)
    future = [{"page": "/future", "time": now_s + ahead_s + offset_s} for offset_s in (0, 330, 660)]
    for part in [records[:1100], future] if is_separate_run else [records[:1100] + future]:
        pagecast("run", write_lines("views.jsonl", part), "--step", "1m", "--state", "state", "--out", "out")
    pagecast("run", write_lines("views.jsonl", records[1100:]), "--state", "state", "--out", "out")
    assert [rejected["page"] for rejected in read_output("out", "rejected")] == ["/future"] * 3
    assert read_output("out", "alerts") == []


def test_state_that_is_closed_into_the_future_is_named_as_the_cause(caplog):
    site = LiveSite()
    site.send_records(make_count_records({"/": [50] * 30}))
    site.now_ms = 1000 * (MONDAY + 5 * HOUR)
    site.send_records([{"page": "/", "time": MONDAY + 5 * HOUR}])
    assert "which is in the future" in caplog.text
