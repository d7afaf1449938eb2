"""Removal of client setting values from the error messages of Kafka clients, which quote what they were given."""

import re
from collections.abc import Iterable

from pagecast.stream.core.secret import REDACTED, Secret

_CREDENTIAL_KEY = re.compile(r"pass(word|phrase)|secret|token|jaas|pem|user\.info|oauthbearer\.config|\.key$")
_SEPARATORS = re.compile(r"""[\s,;:="']+""")
_MIN_FRAGMENT_LENGTH = 4
_MIN_UNBOUNDED_LENGTH = 8


def is_credential(key: str, value: Secret) -> bool:
    """Return whether a setting is a credential, or could hold one because two settings were written on one line."""
    return bool(_CREDENTIAL_KEY.search(key)) or "=" in value.reveal_value()


def is_printable_key(key: str, value: Secret) -> bool:
    """Return whether an unknown `key` looks like a mistyped property name rather than a misplaced credential."""
    has_trailing_text = re.search(r"(password|passphrase|secret).", key)
    return bool(value) and not has_trailing_text and bool(re.fullmatch(r"[a-z]+(\.[a-z]+)+", key))


def redact_secrets(text: str, secrets: Iterable[Secret]) -> str:
    """Replace each secret in `text` by a placeholder.

    A client may quote one field of a value, or truncate the message inside a value, so those fragments are replaced
    too. A short fragment is replaced only where it is a whole word.
    """
    fragments: set[str] = set()
    last_word = _SEPARATORS.split(text)[-1]
    for secret in filter(None, secrets):
        value = secret.reveal_value()
        fields = [field for field in _SEPARATORS.split(value) if len(field) >= _MIN_FRAGMENT_LENGTH]
        fragments.update([value, repr(value)[1:-1], *fields])
        if len(last_word) >= _MIN_FRAGMENT_LENGTH and any(field.startswith(last_word) for field in fields):
            fragments.add(last_word)
    patterns = [
        re.escape(fragment) if len(fragment) >= _MIN_UNBOUNDED_LENGTH else rf"(?<!\w){re.escape(fragment)}(?!\w)"
        for fragment in sorted(fragments, key=len, reverse=True)
    ]
    return re.sub("|".join(patterns), REDACTED, text) if patterns else text
