"""`pagecast.Forecaster`."""

from datetime import date

import pandas as pd
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from pagecast import Forecaster, PagecastError
from tests.traffic import make_frame, simulate_pages


@pytest.mark.parametrize("zone", [None, "UTC", "Asia/Tokyo"])
def test_pandas_results_preserve_index_and_time_zone(zone):
    days = pd.date_range("2026-01-01", periods=30, tz=zone)
    views = pd.DataFrame({"page": "/a?b=1", "time": days, "views": 50}, index=range(130, 100, -1))
    forecaster = Forecaster("1d", timezone=zone or "UTC")
    scored = forecaster.update(views)
    assert list(scored) == ["page", "time", "views", "expected", "lower", "upper", "score", "impulse"]
    pd.testing.assert_frame_equal(scored[list(views)], views)
    forecast = forecaster.forecast()
    assert list(forecast) == ["page", "time", "median", "mean", "lower", "upper"]
    assert set(forecast["page"]) == {"/a?b=1"}
    assert list(forecast["time"]) == list(pd.date_range("2026-01-31", periods=28, tz=zone))


def test_update_is_independent_of_row_order():
    views = make_frame(simulate_pages(4, 80, 1))
    ordered = Forecaster()
    shuffled = Forecaster()
    expected = ordered.update(views)
    assert_frame_equal(shuffled.update(views.sample(fraction=1, shuffle=True, seed=1)), expected, check_row_order=False)
    assert_frame_equal(shuffled.forecast(), ordered.forecast(), check_row_order=False)


def test_row_by_row_updates_equal_single_batch():
    views = make_frame(simulate_pages(3, 40, 1))
    single_batch = Forecaster()
    incremental = Forecaster()
    expected = single_batch.update(views)
    scored = pl.concat(incremental.update(views[row], close=row == len(views) - 1) for row in range(len(views)))
    assert_frame_equal(scored, expected)
    assert_frame_equal(incremental.forecast(), single_batch.forecast())


def test_higher_level_raises_upper_bound():
    forecaster = Forecaster()
    forecaster.update(make_frame(simulate_pages(1, 40, 1)))
    assert (forecaster.forecast(level=95)["upper"] > forecaster.forecast(level=50)["upper"]).all()


def test_reserved_and_empty_page_names_are_accepted():
    forecaster = Forecaster()
    forecaster.update(make_frame({"(site)": [10] * 9, "(other)": [20] * 9, "": [30] * 9}))
    medians = dict(forecaster.forecast(1).select("page", pl.col("median").round()).rows())
    assert medians == {"(site)": 10, "(other)": 20, "": 30}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ({"page": ["/a"], "time": [date(2024, 1, 2)], "views": [1]}, "already closed"),
        ({"page": ["/a"], "time": [date(2025, 1, 2)]}, "has no views"),
        ({"page": ["/new", "/a"], "time": [date(2025, 1, 2)] * 2, "views": [1, -1]}, "Row 1 .* views=-1,"),
        ({"page": ["/a", None], "time": [date(2025, 1, 2)] * 2, "views": [1, 1]}, "Row 1 .* no page"),
        ({"page": ["/a"], "time": ["soon"], "views": [1]}, "no readable time"),
        ({"page": ["/a"], "time": [date(2025, 1, 2)], "views": ["many"]}, "views numbers"),
    ],
)
def test_rejected_frame_leaves_state_unchanged(rows, message):
    forecaster = Forecaster()
    forecaster.update(make_frame({"/a": [5] * 10}))
    before = forecaster.forecast()
    with pytest.raises(PagecastError, match=message):
        forecaster.update(pl.DataFrame(rows))
    assert_frame_equal(forecaster.forecast(), before)


@pytest.mark.parametrize("settings", [{"step": "7m"}, {"step": "2d"}, {"model": "arima"}, {"timezone": "Mars"}])
def test_invalid_setting_error_quotes_value(settings):
    with pytest.raises(PagecastError, match=next(iter(settings.values()))):
        Forecaster(**settings)


def test_load_detects_flipped_bit(tmp_path):
    forecaster = Forecaster()
    path = tmp_path / "saved"
    forecaster.update(make_frame({"/a": [5] * 10}))
    forecaster.save(path)
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    with pytest.raises(PagecastError, match="is corrupt: its checksum"):
        Forecaster.load(path)


@pytest.mark.parametrize("zone", ["Europe/Berlin", "Europe/London", "America/New_York"])
def test_daily_midnights_in_other_zone_keep_their_dates(zone):
    days = pd.date_range("2026-03-01", periods=43, tz=zone)
    forecaster = Forecaster("1d")
    assert not forecaster.update(pd.DataFrame({"page": "/", "time": days[:40], "views": 500}))["impulse"].any()
    assert list(forecaster.forecast(3)["time"]) == list(days[40:])


def test_fixed_offsets_and_mixed_pages_are_read_and_periods_rejected():
    hours = pd.date_range("2026-03-01T00:30+05:30", periods=11, freq="h")
    forecaster = Forecaster("1h")
    forecaster.update(pd.DataFrame({"page": "/", "time": hours[:9], "views": 5}))
    forecaster.update(pd.DataFrame({"page": 7, "time": hours[9:10], "views": 5}))
    assert forecaster.forecast(1)[["page", "time"]].to_numpy().tolist() == [["/", hours[10]], ["7", hours[10]]]
    with pytest.raises(PagecastError, match=r"[Tt]ime"):
        Forecaster().update(pd.DataFrame({"page": "/", "time": pd.period_range("2026-01-01", periods=3), "views": 5}))


@pytest.mark.parametrize("gap", [range(0), range(300, 1395), range(300, 1300)])
def test_chunked_history_gives_same_intervals_and_scorecard(gap):
    views = make_frame(simulate_pages(3, 1400, 1)).sort("time")
    views = views.filter(~(pl.col("time").rank("dense") - 1).is_in(list(gap)))
    single_batch = Forecaster()
    incremental = Forecaster()
    single_batch.update(views)
    for chunk in views.iter_slices(150):
        incremental.update(chunk)
    assert single_batch.forecast(90).equals(incremental.forecast(90))
    assert single_batch.scorecard().equals(incremental.scorecard())


@pytest.mark.parametrize(("keep", "expected"), [(None, "/u/(email)"), ("identifiers", "/u/ann@example.org")])
def test_identifiers_are_replaced_unless_kept(keep, expected):
    forecaster = Forecaster(keep=keep)
    forecaster.update(make_frame({"/u/ann@example.org": [10] * 20}))
    assert forecaster.forecast(1)["page"].to_list() == [expected]
