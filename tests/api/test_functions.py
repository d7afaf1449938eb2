"""`pagecast.read`, `forecast` and `plot`."""

from datetime import date, datetime

import pandas as pd
import polars as pl
import pytest

import pagecast
from tests.traffic import make_event_records, make_frame, simulate_pages

VIEWS = make_frame(simulate_pages(2, 60, 1))
DAYS = pd.date_range("2027-01-01", periods=30, name="time")
LONG_FRAME = pd.DataFrame({"page": "/a", "time": DAYS, "views": 10})


@pytest.mark.parametrize("convert", [pl.DataFrame.clone, pl.DataFrame.to_pandas, pl.DataFrame.to_arrow])
def test_forecast_equals_forecaster_and_preserves_library(convert):
    forecaster = pagecast.Forecaster(step="1d")
    forecaster.update(convert(VIEWS))
    frame = convert(VIEWS.rename({"page": "unique_id", "time": "ds", "views": "y"}))
    forecast = pagecast.forecast(frame, 7)
    assert type(forecast) is type(frame) is type(pagecast.read(frame))
    assert pl.DataFrame(forecast).equals(pl.DataFrame(forecaster.forecast(7)))
    assert "2 pages, forecasting from 2024-03-01" in repr(forecaster)


def test_file_long_frame_and_wide_frame_give_same_forecast(tmp_path):
    path = tmp_path / "views.csv"
    VIEWS.write_csv(path)
    wide = VIEWS.to_pandas().pivot(index="time", columns="page", values="views")
    medians = [list(pagecast.forecast(data)["median"]) for data in (path, pagecast.read(path, "pandas"), wide)]
    assert len(medians[0]) == 2 * 28
    assert medians[0] == medians[1] == medians[2]


def test_series_keeps_time_zone_and_raw_events_are_counted():
    series = pd.Series(50.5, pd.date_range("2027-01-01", periods=30, tz="Asia/Tokyo"))
    assert pagecast.forecast(series, 1)["time"][0] == pd.Timestamp("2027-01-31", tz="Asia/Tokyo")
    forecast = pagecast.forecast(pl.DataFrame(make_event_records({"/a?x=1": [30] * 50})), 1, step="1h")
    assert forecast.select("page", pl.col("time").dt.replace_time_zone(None)).row(0) == ("/a", datetime(2024, 1, 3, 1))
    assert forecast["median"][0] == pytest.approx(30, abs=1)


@pytest.mark.parametrize(
    "frame",
    [
        LONG_FRAME.pivot(index="time", columns="page"),
        LONG_FRAME.set_index("time", drop=False),
        LONG_FRAME.assign(page="/a?mail=ann"),
        LONG_FRAME.assign(time=DAYS.tz_localize("Asia/Tokyo")),
        LONG_FRAME.assign(time=DAYS.tz_localize("+05:30")),
        LONG_FRAME.assign(time=DAYS.strftime("%Y-%m-%dT00:00:00+09:00")),
        pd.DataFrame({"/a": 10}, DAYS.to_period()),
        pd.DataFrame({"/a": 10, "Total": 10}, DAYS),
    ],
)
def test_frame_layouts_give_same_pages_and_dates(frame):
    assert pagecast.read(frame)["time"][0].date() == date(2027, 1, 1)
    forecast = pagecast.forecast(frame, 1)
    assert (list(forecast["page"]), forecast["time"][0].date()) == (["/a"], date(2027, 1, 31))


@pytest.mark.parametrize("has_score_column", [False, True])
def test_update_preserves_pandas_index_attrs_and_extra_columns(has_score_column):
    frame = LONG_FRAME.assign(note="x", **{"score": -1.0} if has_score_column else {}).set_axis(
        [7, 7, *range(28, 0, -1)]
    )
    original = frame.copy()
    frame.attrs["site"] = "example.org"
    scored = pagecast.Forecaster().update(frame)
    pd.testing.assert_frame_equal(frame, original)
    pd.testing.assert_frame_equal(scored[[*LONG_FRAME, "note"]], frame[[*LONG_FRAME, "note"]])
    assert scored.attrs == frame.attrs
    assert scored[["expected", "score"]].iloc[-1].tolist() == pytest.approx([10, 0], abs=1e-3)


def test_plot_marks_impulse():
    days = pl.date_range(date(2027, 1, 1), date(2027, 2, 28), eager=True)
    views = pl.DataFrame({"page": "/", "time": days, "views": [100] * 50 + [900] + [100] * 8})
    forecaster = pagecast.Forecaster()
    scored = forecaster.update(views)
    for figure in pagecast.plot(views), forecaster.plot(scored, ["/"]):
        lines = {line.get_label(): line.get_ydata() for line in figure.axes[0].lines}
        assert (len(lines["views"]), list(lines["impulse"]), len(lines["forecast"])) == (59, [900], 28)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pagecast.forecast(VIEWS, horizn=3), "no setting 'horizn'"),
        (lambda: pagecast.forecast(VIEWS.clear()), "no rows"),
        (lambda: pagecast.forecast({"a": 1}), "pandas, polars or pyarrow"),
        (lambda: pagecast.read(LONG_FRAME.assign(views=[[1]] * 30)), "views numbers"),
        (lambda: pagecast.read(pd.concat([LONG_FRAME, LONG_FRAME], axis=1)), "the same name"),
        (lambda: pagecast.plot(VIEWS, ["/none"]), "no page '/none'"),
    ],
)
def test_invalid_argument_error_names_cause(call, message):
    with pytest.raises(pagecast.PagecastError, match=message):
        call()
