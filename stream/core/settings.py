"""The settings of a run, and their validation."""

import re
from dataclasses import dataclass, replace
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pagecast.models import MODEL_NAMES
from pagecast.stream.core.errors import ConfigurationError, IncompatibleStateError

MINUTE_S = 60
HOUR_S = 3600
DAY_S = 86_400
DEFAULT_STEP_S = 5 * MINUTE_S
MAX_HORIZON = 100_000
DEFAULT_LEVEL = 80  # the percentage of outcomes that an interval is to contain
MAX_LEVEL = 99.999
KEEP_OPTIONS = ("all", "bots", "assets", "failed", "redirects", "methods", "events", "slashes", "identifiers")
_INVALID_ZONE_PREFIXES = ("Factory", "localtime", "posix", "right/")  # Files that ZoneInfo opens, but are no zones.
_UNITS_S = {"d": DAY_S, "h": HOUR_S, "m": MINUTE_S, "min": MINUTE_S, "s": 1}


def parse_duration(text: str, name: str) -> int:
    """Return the seconds in a duration such as `30s`, `5m`, `1h` or `1d`.

    Raises:
        ConfigurationError: `text` is not a duration. The message calls the setting `name`.
    """
    match = re.fullmatch(r"(\d{1,9}) ?(d|D|h|H|min|m|s)|0", str(text).strip())
    if not match:
        raise ConfigurationError(f"The {name} {text!r} is not a duration. Write it like 30s, 5m, 1h or 1d.")
    return int(match[1]) * _UNITS_S[match[2].lower()] if match[1] else 0


def format_duration(seconds: int) -> str:
    """Return `seconds` in the largest unit that divides it, as in `5m`. 0 gives `0d`."""
    return next(f"{seconds // size}{unit}" for unit, size in _UNITS_S.items() if seconds % size == 0)


def validate_horizon(horizon: int) -> int:
    """Return `horizon` as an int, or raise `ConfigurationError` unless it is whole and from 1 to `MAX_HORIZON`."""
    if not 1 <= horizon <= MAX_HORIZON or horizon != int(horizon):
        raise ConfigurationError(
            f"The horizon must be a whole number of buckets from 1 to {MAX_HORIZON:,}, not {horizon}."
        )
    return int(horizon)


def validate_level(level: float) -> float:
    """Return the interval percentage `level`, or raise `ConfigurationError` unless it is from 1 to `MAX_LEVEL`."""
    if not 1 <= level <= MAX_LEVEL:
        raise ConfigurationError(f"The level is a percentage from 1 to {MAX_LEVEL}, such as 80, not {level}.")
    return level


@dataclass(frozen=True)
class Settings:
    """The values of the flags of the same names, which `docs/usage.md` describes. `_s` fields are in seconds.

    The field names are stored in snapshots.

    Raises:
        ConfigurationError: A value is invalid.
    """

    step_s: int = DEFAULT_STEP_S
    timezone: str = "UTC"
    model: str = "auto"
    horizon: int | None = None
    publish_every_s: int | None = None
    lateness_s: int = 30
    max_pages: int = 100_000
    false_alerts: float = 0.3  # a week, on the whole site
    capacity: str | None = None
    holidays: str | None = None
    events: tuple[tuple[str, int, int], ...] = ()  # each one's name, and its first and last day in days since 1970
    page_field: str | None = None
    time_field: str | None = None
    views_field: str | None = None
    date_order: str | None = None
    keep: tuple[str, ...] = ()
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    group: tuple[str, ...] = ()
    wikipedia_url: str = "https://wikimedia.org"

    def __post_init__(self) -> None:
        self._normalize_sequences()
        self._validate_values()

    def _normalize_sequences(self) -> None:
        """Convert the sequence fields to tuples. Each may be a list, one string or None; `keep` may have commas."""
        for name in "keep", "include", "exclude", "group":
            value = getattr(self, name) or ()
            items = [value] if isinstance(value, str) else value
            if name == "keep" and items:
                items = ",".join(items).split(",")
            object.__setattr__(self, name, tuple(items))
        object.__setattr__(self, "events", tuple(map(tuple, self.events)))

    def _validate_values(self) -> None:
        """Raise `ConfigurationError` for the first invalid field."""
        if unknown := [item for item in self.keep if item not in KEEP_OPTIONS and not re.fullmatch(r"\?[\w.-]+", item)]:
            raise ConfigurationError(f"--keep takes {', '.join(KEEP_OPTIONS)} or ?PARAMETER, and not {unknown[0]!r}.")
        if self.date_order not in (None, "dmy", "mdy", "ymd"):
            raise ConfigurationError(f"--date-order is dmy, mdy or ymd, not {self.date_order!r}.")
        if self.holidays:
            from pagecast.stream.core.holidays import list_holidays

            list_holidays(self.holidays)
        if self.step_s < MINUTE_S or DAY_S % self.step_s:
            raise ConfigurationError(
                f"The step must be from 1m to 1d and divide a day, and {format_duration(self.step_s)} is not."
            )
        try:
            ZoneInfo("" if self.timezone.startswith(_INVALID_ZONE_PREFIXES) else self.timezone)
        except ZoneInfoNotFoundError, ValueError, OSError:
            raise ConfigurationError(
                f"There is no timezone {self.timezone!r}. Use a name like UTC or Europe/Berlin."
            ) from None
        if self.model not in MODEL_NAMES:
            raise ConfigurationError(f"There is no model {self.model!r}. Use one of: {', '.join(MODEL_NAMES)}.")
        if self.horizon is not None:
            validate_horizon(self.horizon)
        if self.publish_every_s == 0:
            raise ConfigurationError("--publish-every must be longer than 0.")
        if not 0 < self.false_alerts <= 1000:
            raise ConfigurationError(
                f"--false-alerts must be above 0 and at most 1,000 a week, not {self.false_alerts}."
            )
        if self.capacity is not None and not self.capacity_views > 0:
            raise ConfigurationError(
                f"--capacity takes views a bucket, as in 50000, or a rate, as in 800/1m, not {self.capacity}."
            )
        if self.max_pages < 1:
            raise ConfigurationError(f"--max-pages must be at least 1, not {self.max_pages}.")

    @property
    def named_fields(self) -> dict[str, str]:
        """The columns that the user has named, by role."""
        names = {"page": self.page_field, "time": self.time_field, "views": self.views_field}
        return {role: name for role, name in names.items() if name}

    def clear_named_fields(self) -> Settings:
        """Return a copy in which no column is named."""
        return replace(self, page_field=None, time_field=None, views_field=None)

    def is_kept(self, kind: str) -> bool:
        """Return whether `keep` turns off the filter `kind`, which is one of `KEEP_OPTIONS`."""
        return kind in self.keep or "all" in self.keep

    @property
    def effective_horizon(self) -> int:
        """The buckets to forecast: `horizon`, or else 28 days at a daily step and 24 hours at a finer one."""
        return self.horizon or (28 if self.step_s == DAY_S else DAY_S // self.step_s)

    @property
    def capacity_views(self) -> float:
        """The `capacity` in views per bucket, or 0 if it is None or malformed."""
        match = re.fullmatch(r"(\d{1,15}(?:\.\d\d?)?)(?:/([1-9]\d*)?([dhms]))?", str(self.capacity).replace(" ", ""))
        period_s = parse_duration((match[2] or "1") + match[3], "capacity") if match and match[3] else self.step_s
        return float(match[1]) * self.step_s / period_s if match else 0.0

    @property
    def immutable_settings(self) -> dict[str, str]:
        """The settings that cannot change under existing state, as text."""
        return {"step": format_duration(self.step_s), "timezone": self.timezone, "model": self.model}


def require_same_settings(stored: dict[str, str], requested: dict[str, str], state_name: str, remedy: str) -> None:
    """Check that each `stored` immutable setting has the `requested` value.

    Raises:
        IncompatibleStateError: One differs. The message calls the state `state_name`, and offers `remedy` as the way
            to start afresh.
    """
    for name, value in stored.items():
        if requested.get(name) != value:
            raise IncompatibleStateError(
                f"{state_name} was built with {name} {value}, not {requested.get(name)}. "
                f"Use {name} {value}, or {remedy}."
            )
