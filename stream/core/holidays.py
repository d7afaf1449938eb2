"""Public holidays, as calendar events that the models learn by name."""

import re
from collections.abc import Iterator
from datetime import date, timedelta
from functools import cache

from pagecast.models.calendar import CalendarEvent
from pagecast.stream.core.errors import ConfigurationError

YEARS = range(1970, 2101)
_EPOCH = date(1970, 1, 1)


@cache
def list_holidays(region_codes: str) -> tuple[CalendarEvent, ...]:
    """Return a one-day event for each holiday in `YEARS`, and for Easter, Black Friday and Cyber Monday.

    Args:
        region_codes: Countries or subdivisions, such as `US`, `DE-BY` or `US,GB`.

    Raises:
        ConfigurationError: A code is unknown.
    """
    named_dates = set(_generate_global_holidays())
    for code in region_codes.upper().replace("_", "-").split(","):
        named_dates.update(_generate_regional_holidays(code.strip()))
    return tuple((name, (day - _EPOCH).days, (day - _EPOCH).days) for name, day in named_dates)


def _generate_regional_holidays(code: str) -> Iterator[tuple[str, date]]:
    """Yield the name and date of each holiday of one country or subdivision, or raise `ConfigurationError`."""
    import holidays

    country, _, subdivision = code.partition("-")
    try:
        if not re.fullmatch("[A-Z]{2,3}", country):
            raise NotImplementedError
        calendar = holidays.country_holidays(country, subdivision or None, YEARS, language="en_US")
    except NotImplementedError:
        raise ConfigurationError(f"There are no holidays for {code!r}. Use codes like US, GB or DE-BY.") from None
    for day in calendar:
        for name in calendar.get_list(day):
            # A substitute day occurs only in some years, so all of them share one name.
            yield "day off" if "observed" in name else name, day


def _generate_global_holidays() -> Iterator[tuple[str, date]]:
    """Yield the name and date of the movable days that affect web traffic in any country."""
    from dateutil.easter import easter

    for year in YEARS:
        thanksgiving = date(year, 11, 22) + timedelta((3 - date(year, 11, 22).weekday()) % 7)
        yield "Easter Sunday", easter(year)
        yield "Black Friday", thanksgiving + timedelta(1)
        yield "Cyber Monday", thanksgiving + timedelta(4)
