"""Peaks that follow the week, the month, the year, holidays and events: forecast on time, and not flagged."""

from datetime import UTC, date, datetime, timedelta

import numpy as np
import polars as pl
import pytest

from pagecast import Forecaster, PagecastError
from pagecast.models import MODEL_NAMES
from tests.traffic import HOUR, make_frame

EASTERS = [date(2022, 4, 17), date(2023, 4, 9), date(2024, 3, 31), date(2025, 4, 20), date(2026, 4, 5)]
with_and_without_noise = pytest.mark.parametrize("noisy", [False, True])


def create_daily_frame(first, last, views, noisy=True):
    """Return one page's days from `first` to `last`, with the rate `views(day)`; Poisson counts if `noisy`."""
    time = pl.date_range(first, last, eager=True)
    rates = np.array([views(day) for day in time], float)
    return pl.DataFrame(
        {"page": "/", "time": time, "views": np.random.default_rng(1).poisson(rates) if noisy else rates}
    )


def forecast_medians(forecaster, horizon):
    """Return the median forecast of a single page, by time."""
    return dict(forecaster.forecast(horizon).select("time", "median").iter_rows())


@with_and_without_noise
@pytest.mark.parametrize("first_year", [2020, 2021, 2022])
def test_yearly_peaks_keep_their_dates_across_a_leap_year(first_year, noisy):
    forecaster = Forecaster("1d")
    peaks = [(1, 1), (3, 1)]
    last = date(first_year + 3, 12, 15)
    forecaster.update(
        create_daily_frame(date(first_year, 1, 1), last, lambda d: 1000 if (d.month, d.day) in peaks else 100, noisy)
    )
    forecast = forecast_medians(forecaster, 120)
    assert [(day.month, day.day) for day, views in forecast.items() if views > 140] == peaks
    assert min(views for views in forecast.values() if views > 140) > 700


@with_and_without_noise
def test_weekday_and_weekend_profiles_are_separate(noisy):
    hours = np.arange(8 * 7 * 24)
    rates = np.where(hours % 24 == np.where(hours // 24 % 7 < 5, 10, 20), 500, 100)
    forecaster = Forecaster("1h")
    scored = forecaster.update(make_frame({"/": np.random.default_rng(2).poisson(rates) if noisy else rates}, HOUR))
    assert not scored["impulse"].tail(3 * 7 * 24).any()
    np.testing.assert_allclose(forecaster.forecast(7 * 24)["median"], rates[: 7 * 24], rtol=0.2)


@with_and_without_noise
def test_monthly_peak_is_forecast_and_not_flagged(noisy):
    forecaster = Forecaster("1d")
    scored = forecaster.update(
        create_daily_frame(date(2024, 1, 1), date(2025, 6, 20), lambda d: 1000 if d.day == 1 else 200, noisy)
    )
    assert not scored["impulse"].tail(365).any()
    forecast = forecast_medians(forecaster, 45)
    assert [day.day for day, views in forecast.items() if views > 240] == [1, 1]
    assert forecast[date(2025, 7, 1)] > 800


@with_and_without_noise
@pytest.mark.parametrize("model", MODEL_NAMES)
def test_movable_holiday_is_forecast_on_its_next_date(model, noisy):
    forecaster = Forecaster("1d", model, holidays="US")
    scored = forecaster.update(
        create_daily_frame(date(2022, 3, 1), date(2026, 2, 28), lambda d: 1500 if d in EASTERS else 300, noisy)
    )
    assert not scored["impulse"].any()
    forecast = forecast_medians(forecaster, 70)
    assert [day for day, views in forecast.items() if views > 345] == EASTERS[-1:]
    assert forecast[EASTERS[-1]] == pytest.approx(1500, rel=0.25)


def test_hourly_holiday_effect_is_learned_and_an_outage_is_still_a_drop():
    time = pl.datetime_range(datetime(2024, 9, 1, tzinfo=UTC), datetime(2025, 11, 28, 23, tzinfo=UTC), "1h", eager=True)
    sale = time.dt.date().is_in([date(2024, 11, 29), date(2025, 11, 28)]).to_numpy()
    views = np.random.default_rng(3).poisson(
        np.where(sale, 2000, 400) * (1.5 + np.sin(np.arange(len(time)) * np.pi / 12))
    )
    table = pl.DataFrame({"page": "/", "time": time, "views": views})
    forecaster = Forecaster("1h", holidays="us")
    assert not forecaster.update(table.head(-48))["impulse"].any()
    np.testing.assert_allclose(forecaster.forecast(48)["median"], views[-48:], rtol=0.3)
    with_outage = table.tail(48).with_columns(views=pl.Series(views[-48:]).scatter([36, 37], 0))
    assert forecaster.update(with_outage)["impulse"].arg_true().to_list() == [36, 37]


def test_event_declared_retroactively_is_learned(tmp_path):
    sales = [date(2025, 2, 11), date(2025, 6, 5), date(2025, 9, 22)]
    factors = {sale + timedelta(day): factor for sale in sales for day, factor in enumerate((6, 3))}
    forecaster = Forecaster("1d")
    forecaster.update(create_daily_frame(date(2025, 1, 1), date(2025, 9, 10), lambda day: 200 * factors.get(day, 1)))
    lines = [
        f"{name};{sale:%d.%m.%Y};{sale + timedelta(1):%d.%m.%Y}"
        for name, sale in zip(("Sale", "sale", "SALE"), sales, strict=True)
    ]
    (tmp_path / "events.csv").write_text("\n".join(["Our sales", "", "Event;Start date;End date", *lines, ";;"]))
    forecaster.set_events(tmp_path / "events.csv")
    forecaster.save(tmp_path / "state")
    for day, views in forecast_medians(Forecaster.load(tmp_path / "state"), 28).items():
        assert views == pytest.approx(200 * factors.get(day, 1), rel=0.25)


def test_first_long_event_is_tracked_until_it_ends():
    first = date(2025, 5, 1)
    last = date(2025, 5, 30)
    forecaster = Forecaster("1d", events=pl.DataFrame({"name": ["campaign"], "start": [first], "end": [last]}))
    scored = forecaster.update(
        create_daily_frame(date(2025, 1, 1), date(2025, 5, 20), lambda day: 900 if day >= first else 200)
    )
    assert not scored["impulse"].any()
    for day, views in forecast_medians(forecaster, 20).items():
        assert views == pytest.approx(900 if day <= last else 200, rel=0.25)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"holidays": "Narnia"}, "no holidays for 'NARNIA'"),
        ({"holidays": "US-XX"}, "no holidays for 'US-XX'"),
        ({"events": pl.DataFrame({"name": ["a"], "when": ["2025-01-01"]})}, "columns name and start"),
        ({"events": pl.DataFrame({"name": ["a"], "start": ["soon"]})}, "Event 1"),
        ({"events": pl.DataFrame({"name": ["a"], "start": ["2025-02-01"], "end": ["2025-01-01"]})}, "Event 1"),
    ],
)
def test_invalid_calendar_is_rejected(settings, message):
    with pytest.raises(PagecastError, match=message):
        Forecaster("1d", **settings)


def test_overlapping_holiday_does_not_bias_the_next_event():
    starts = [date(2023, 9, 1), date(2024, 7, 1), date(2024, 9, 10)]
    sales = pl.DataFrame({"name": "sale", "start": starts}).with_columns(
        end=pl.col("start").cast(pl.Datetime).dt.replace_time_zone("UTC") + timedelta(6)
    )
    forecaster = Forecaster("1d", timezone="America/New_York", holidays="US", events=sales)
    forecaster.update(
        create_daily_frame(
            date(2023, 6, 1), date(2024, 9, 9), lambda d: 1000 + 2000 * any(0 <= (d - s).days < 7 for s in starts)
        )
    )
    np.testing.assert_allclose(forecaster.forecast(8)["median"], [3000] * 7 + [1000], rtol=0.15)
