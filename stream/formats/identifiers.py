"""Replacement of the e-mail addresses, session ids and tokens in page names by placeholders.

A name is split into parts at URL delimiters, and a part is replaced whole. `docs/reading.md` states the rules. They
are idempotent, since `pagecast send` and the worker both apply them.
"""

import re
from functools import lru_cache
from urllib.parse import unquote

import polars as pl

EMAIL = "(email)"
SESSION = "(session)"
TOKEN = "(token)"
MIN_RANDOM_LENGTH = 32  # characters; a shorter random string, such as a video's id, needs a context to be a token
_MAX_CACHED_LENGTH = 300  # characters
_MAX_CACHED_BATCH = 5000  # distinct names
# A set, since every row of a `Forecaster.update` is looked up, and cachetools takes about 1.5 times as long.
_clean_pages: set[str] = set()

_DELIMITER = re.compile(r'([/;?&#=,:"\s]|%(?:25)?(?i:2F|3B|3F|26|23|3D|2C|3A|20))')
_EQUALS_SIGNS = {"=", "%3d", "%253d"}
# Not a domain: a pixel density (logo@2x.png), a version (vue@3.4.js), or a tag and a file type (app@latest.js).
_EMAIL = re.compile(
    r"(?i)[^@]@(?!\d+(?:\.\d+)?x\.|v?\d+\.\d+[.-]|[\w-]+(?:\.min)?\.(?:m?js|css|json|html?|png|jpe?g|gif|svg|webp)$)"
    r"(?:[\w-]++\.)+[^\W\d_]{2}"
)
_FEDIVERSE_HANDLE = re.compile(r"@[\w.-]+@[\w.-]+")
_JWT = re.compile(r"eyJ[\w-]{8,1000}+\.[\w-]*+\.")
_ASP_NET_SESSION = re.compile(r"(?<=/)(?:\(|%28)(?:(?:[A-Z](?:\(|%28)[\w-]+(?:\)|%29))+|[a-z0-5]{24})(?:\)|%29)")
_SESSION_PARAMETER = re.compile(r"(?i)(?:.*(?:sess(?:ion)?[_-]?(?:id|key)|session)|aspsessionid\w*|oscsid|zenid|cfid)")
_TOKEN_PARAMETER = re.compile(r"(?i).*(?:token|secret|passw(?:or)?d|signature|api[_-]?key)")

# A context is a part made only of these words, with at least one of the first kind: `password-reset`, `magicLink`.
_SECRET_WORDS = (
    "resets?|passwords?|recover|recovery|invites?|invitations?|magic|verify|verifications?|confirm|confirmations?"
    "|activate|activations?|unsubscribe|unlocks?|tokens?|sessions?|sid|auth|oauth|login|signin|sign[-_]in|otp|sso"
)
_QUALIFIER_WORDS = "accept|account|change|code|e-?mail|forgot|forgotten|id|key|links?|my|new|set|team|user|your"
_CONTEXT = re.compile(
    rf"(?i)(?:(?:{_QUALIFIER_WORDS})[-_]?)*(?:{_SECRET_WORDS})(?:[-_]?(?:{_SECRET_WORDS}|{_QUALIFIER_WORDS}))*"
    r"(?:\.(?:php|aspx?|html?))?"
)
_HASH_CONTEXTS = {"commit", "commits", "compare", "tree", "blob", "blobs", "raw", "sha256", "sha512", "tx", "block"}
_HEX_ID = re.compile(r"(?i)(?<![a-z\d])(?:[a-f\d]{8}(?:-[a-f\d]{4}){3}-[a-f\d]{12}|(?:0x)?[a-f\d]{8,})(?![a-z\d])")
_MAX_PUBLIC_HEX_LENGTH = 42  # a UUID, an MD5 or SHA-1 hash, or such a hash after 0x
_TOKEN_CHARACTERS = re.compile(r"[A-Za-z0-9_.~+!*$|'-]+")
_SEPARATOR = re.compile(r"[^A-Za-z0-9]")
_SLUG_WORD = re.compile(
    r"(?:[A-Z]?[a-z]{1,19}(?:[A-Z][a-z]{2,19})*|[A-Z]{1,7})\d{0,2}|(?:[a-z]{3,19})?\d{0,4}|v\d(?:alpha|beta)\d"
)
_RECORD_NUMBER = re.compile(r"\d{1,10}")  # too short for a session id, as in `/conference/sessions/104233`
_CHARACTER_RUN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+|\d+")
_WORD = re.compile(r"[A-Z][a-z]{3,}")

# polars applies this to every distinct name, and the Python rules apply only to the few that match.
_CLASS_CHANGE = "(?:[a-z][A-Z]|[g-zG-Z][0-9]|[0-9][g-zG-Z])"  # A hexadecimal id in lower case has none.
_CANDIDATE_PATTERN = "|".join(
    [
        r"[^/](?:@|%(?:25)?40)[^/]*(?:\.|%2[Ee])[^0-9]",
        r"(?i-u:(?:sess|sid|zenid|cfid|token|secret|passw|signature|key)[\w-]*(?:=|%(?:25)?3D))",
        rf"(?i-u:(?:{_SECRET_WORDS})(?:[-_]?(?:{_QUALIFIER_WORDS}))*(?:\.[a-z]+)?[/;?&#=,:%])",
        r"/(?:\(|%28)|eyJ",
        f"[0-9a-fA-F]{{{_MAX_PUBLIC_HEX_LENGTH - 1}}}",
        "[0-9A-Za-z_+-]*".join([_CLASS_CHANGE] * 3),
    ]
)


def replace_identifiers(pages: pl.Series) -> pl.Series:
    """Return the page names with placeholders for their identifiers. Nulls stay null."""
    distinct = pages.unique().drop_nulls()
    if len(distinct) > _MAX_CACHED_BATCH:
        replacements = _find_replacements(distinct)
    else:
        replacements = _find_replacements_cached(distinct)
    if not replacements:
        return pages
    indexes = pages.is_in(list(replacements)).arg_true()
    return pages.clone().scatter(indexes, pages.gather(indexes).replace(replacements))


def _find_replacements(pages: pl.Series) -> dict[str, str]:
    """Return the new name of each of the distinct `pages` that has an identifier."""
    replacements = {}
    for page in pages.filter(pages.str.contains(_CANDIDATE_PATTERN)).to_list():
        replaced = _redact_cached(page) if len(page) <= _MAX_CACHED_LENGTH else redact_text(page)
        if replaced != page:
            replacements[page] = replaced
    return replacements


def _find_replacements_cached(pages: pl.Series) -> dict[str, str]:
    """Return the new name of each of the distinct `pages` that has an identifier, skipping those cached as clean.

    The cache saves the pattern search, for which polars builds the DFA anew in each call. Clean names are added
    to the process-wide `_clean_pages`.
    """
    uncached = set(pages.to_list()) - _clean_pages
    if not uncached:
        return {}
    replacements = _find_replacements(pl.Series(list(uncached), dtype=pl.String))
    if len(_clean_pages) > 4 * _MAX_CACHED_BATCH:
        _clean_pages.clear()
    _clean_pages.update([page for page in uncached if page not in replacements and len(page) <= _MAX_CACHED_LENGTH])
    return replacements


def redact_text(text: str) -> str:
    """Return a page name, or a message that may quote one, with placeholders for its identifiers.

    In text without a `/`, a random string is replaced only if it is a JWT or the value of a secret parameter.

    >>> redact_text("/users/ann%40example.org/reset/Zk3v9QpL")
    '/users/(email)/reset/(token)'
    """
    parts = _DELIMITER.split(_ASP_NET_SESSION.sub(SESSION, text))
    is_path = "/" in text  # Any other name is a title or the id of a series, and has no tokens.
    context_placeholder = None
    previous = ""
    for index in range(0, len(parts), 2):
        part = unquote(unquote(parts[index]))
        is_value = index > 0 and parts[index - 1].lower() in _EQUALS_SIGNS
        if not part or part in (EMAIL, SESSION, TOKEN):
            pass
        elif "@" in part and _EMAIL.search(part) and not _FEDIVERSE_HANDLE.fullmatch(part):
            parts[index] = EMAIL
        elif is_value and _SESSION_PARAMETER.fullmatch(previous):
            parts[index] = SESSION
        elif (is_value and _TOKEN_PARAMETER.fullmatch(previous)) or _JWT.search(part):
            parts[index] = TOKEN
        elif context_placeholder == SESSION and _RECORD_NUMBER.fullmatch(part):
            pass
        elif is_path and context_placeholder and _is_opaque(part):
            parts[index] = context_placeholder
        elif is_path and _is_long_random(part, allow_hash=previous.lower() in _HASH_CONTEXTS):
            parts[index] = TOKEN
        elif len(part) < 40 and _CONTEXT.fullmatch(part) and _is_whole_segment(parts, index):
            context_placeholder = SESSION if re.search("(?i)session|^sid", part) else TOKEN
        previous = part
    return "".join(parts)


def describe_error(error: Exception) -> str:
    """Return the first line of a library's error message, without identifiers or a list of cell values."""
    return redact_text(str(error).partition("\n")[0].partition(": [")[0])


_redact_cached = lru_cache(20_000)(redact_text)


def _is_whole_segment(parts: list[str], index: int) -> bool:
    """Return whether `parts[index]` has no whitespace beside it, unlike `Reset` in `/Factory Reset Guide`."""
    return not any(unquote(delimiter).isspace() for delimiter in parts[max(index - 1, 0) : index + 2])


def _is_opaque(part: str) -> bool:
    """Return whether `part` looks like a generated id, and not like words and small numbers."""
    if len(part) < 6 or not _TOKEN_CHARACTERS.fullmatch(part):
        return False
    words = _SEPARATOR.split(part)
    plain_length = sum(len(word) for word in words if _SLUG_WORD.fullmatch(word))
    return bool(_HEX_ID.fullmatch(part)) or 2 * plain_length <= sum(map(len, words)) or _has_random_case(part)


def _is_long_random(part: str, allow_hash: bool) -> bool:
    """Return whether `part` has a random string too long for a public id. `allow_hash` exempts hexadecimal ones."""
    if len(part) < MIN_RANDOM_LENGTH:
        return False
    if not allow_hash and any(len(hex_id) > _MAX_PUBLIC_HEX_LENGTH for hex_id in _HEX_ID.findall(part)):
        return True
    runs = _TOKEN_CHARACTERS.findall(_HEX_ID.sub(" ", part))
    return any(len(run) >= MIN_RANDOM_LENGTH and _has_random_case(run) for run in runs)


def _has_random_case(text: str) -> bool:
    """Return whether `text` alternates between upper case, lower case and digits as random text does.

    About half of the characters of random base64 begin a new run of one class, and 40% of base36. In a slug, the runs
    are words, and begin at a separator or a capital.
    """
    words = _SEPARATOR.split(text)
    if max(map(len, words)) < 12:
        return False
    change_count = len(_CHARACTER_RUN.findall(text)) - sum(map(bool, words))
    return 5 * change_count >= len(text) and 2 * sum(map(len, _WORD.findall(text))) < len(text)
