"""Kafka and Schema Registry client settings. They have no flags, since other users can read a command line."""

import os
import re
from pathlib import Path

from pagecast.stream.core.errors import ConfigurationError
from pagecast.stream.core.secret import Secret

_VARIABLE_PREFIX = "PAGECAST_KAFKA_"
# The clients quote unknown keys and invalid values in their errors, so a line that may have put a credential in either
# position is rejected here. Only these five of librdkafka's text properties have no dot.
_KEY_PATTERN = re.compile(r"[a-z][a-z0-9_]*(\.[a-z0-9_]+)+|acks|debug|log_level|partitioner|retries")
_SECOND_SETTING_PATTERN = re.compile(r"[\s,;](sasl|ssl|schema\.registry)\.[a-z0-9.]+\s*[=:]")


def load_client_settings(path: Path | None) -> dict[str, Secret]:
    """Return the client settings in the file at `path`, if any, overridden by the `PAGECAST_KAFKA_*` variables.

    The variables are read from the environment. It raises as `read_settings_file` does.
    """
    settings = read_settings_file(path) if path else {}
    for variable, value in os.environ.items():
        if variable.startswith(_VARIABLE_PREFIX) and variable != f"{_VARIABLE_PREFIX}CONFIG":
            settings[variable.removeprefix(_VARIABLE_PREFIX).lower().replace("_", ".")] = Secret(value)
    return settings


def read_settings_file(path: Path) -> dict[str, Secret]:
    """Parse a file of `key=value` lines and `#` comments, and return each value as a `Secret`.

    Raises:
        ConfigurationError: A line is malformed, or `path` is itself a setting. The message quotes neither.
        OSError: The file cannot be read.
    """
    if "=" in str(path) and not path.exists():
        raise ConfigurationError(
            "--kafka-config takes the path of a file of key=value lines, and there is no such file."
        )
    settings = {}
    for line_number, line in enumerate(path.read_text("utf-8-sig", "replace").splitlines(), 1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        key, separator, value = (part.strip() for part in line.partition("="))
        if not separator or not _KEY_PATTERN.fullmatch(key):
            raise ConfigurationError(f"Line {line_number} of {path} is not key=value with a key such as sasl.username.")
        if _SECOND_SETTING_PATTERN.search(value):
            raise ConfigurationError(f"Line {line_number} of {path} has more than one setting.")
        settings[key] = Secret(value)
    return settings
