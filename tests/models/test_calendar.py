"""The calendar table against the standard library."""

from datetime import date, timedelta

from pagecast.models import calendar


def test_calendar_table_matches_datetime():
    table = calendar.build_table()
    epoch = date(1970, 1, 1)
    for day_number in range(800, 50_000, 3):
        day = epoch + timedelta(day_number)
        entry = table[day_number]
        month_ago, year_ago = (day - timedelta(int(entry[name])) for name in ("month_lag_days", "year_lag_days"))
        common_year_day = day.replace(day=28) if (day.month, day.day) == (2, 29) else day
        assert year_ago == common_year_day.replace(year=day.year - 1)
        assert entry["day_of_year"] == common_year_day.replace(year=2001).timetuple().tm_yday - 1
        is_last = [(candidate + timedelta(1)).day == 1 for candidate in (day, month_ago)]
        assert all(is_last) or (not any(is_last) and month_ago.day == day.day)
