"""A string type for credentials that no log line, traceback, help text or JSON document can show."""

import re
from typing import Never, final

REDACTED = "[redacted]"


@final
class Secret:
    """A password, token, key or URL that grants access.

    It is not a `str`: `str`, `repr` and `format` give a placeholder, and serializers refuse it. Call `reveal_value`
    only where the value is passed to the client that needs it.
    """

    __slots__ = ("_value",)

    def __init__(self, value: str | Secret) -> None:
        self._value: str = value._value if isinstance(value, Secret) else value

    def reveal_value(self) -> str:
        """Return the plain text."""
        return self._value

    def __bool__(self) -> bool:
        return bool(self._value)

    def __repr__(self) -> str:
        return REDACTED

    def __reduce__(self) -> Never:
        raise TypeError("A Secret cannot be pickled or copied.")


def quote_identifier(value: object) -> str:
    """Format a user-supplied key or name for an error message.

    A typing error can put a credential where a key belongs, so only short lowercase words are shown.

    Returns:
        `value` in quotes if it has the form of a key, such as `max-pages`; otherwise `REDACTED`.
    """
    is_identifier = isinstance(value, str) and len(value) <= 24 and re.fullmatch(r"[a-z]+([_-][a-z]+)*", value)
    return repr(value) if is_identifier else REDACTED
