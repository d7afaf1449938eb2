"""Conversion of command-line flags and keyword arguments to `Settings`."""

from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from pagecast.stream.core.errors import ConfigurationError
from pagecast.stream.core.settings import Settings, parse_duration


def parse_settings(
    step: str | None = None,
    publish_every: str | None = None,
    lateness: str | None = None,
    events: str | Path | None = None,
    **other_fields: Any,
) -> Settings:
    """Return validated `Settings` from the values of flags or keyword arguments.

    Args:
        step: A duration such as `5m`, as are `publish_every` and `lateness`. None gives the default.
        events: The path of a CSV file of events.
        other_fields: Other fields of `Settings`, which need no conversion.

    Raises:
        ConfigurationError: A setting is unknown or invalid.
        InputError: The events file is invalid.
        OSError: The events file cannot be opened.
    """
    durations = {"step": step, "publish_every": publish_every, "lateness": lateness}
    for name, text in durations.items():
        if text is not None:
            other_fields[f"{name}_s"] = parse_duration(text, name.replace("_", "-"))
    if unknown := other_fields.keys() - {field.name for field in fields(Settings)}:
        raise ConfigurationError(f"There is no setting {min(unknown)!r}.")
    settings = Settings(**other_fields)
    if not events:
        return settings
    from pagecast.stream.formats.events import read_event_file  # It loads polars, which `--help` must not.

    return replace(settings, events=read_event_file(Path(events), settings.timezone))
