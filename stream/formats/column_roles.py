"""The roles (page, time, views and traits) that column names and JSON keys imply.

Names are compared without case, spaces and punctuation. A rank orders the candidates for a role: lower is better.
"""

import re
from collections.abc import Sequence
from functools import lru_cache

from pagecast.stream.core.errors import InputError
from pagecast.stream.formats.identifiers import redact_text

# Best first. A nested key may be listed by its whole path.
_NAMES_BY_ROLE = {
    "page": """page pagepath path pagepathandscreenclass pagepathquerystring pagepathquerystringandscreenclass
        pageurlpath urlpath pathname propertiespath contextpagepath clientrequestpath requestpath csuristem uri
        requesturi clientrequesturi url pageurl pagelocation propertiesurl contextpageurl requesturl urloriginal
        uniqueid article landingpage toppages pages seite metadataurl pagetitle pagetitleandscreenclass pagename title
        label request pageid articleid""",
    "time": """time timestamp datetime datehourandminute datehourminute datehour derivedtstamp collectortstamp
        edgestarttimestamp eventtime eventtimestamp ts timeiso8601 timelocal startutc date datum fecha day ds dayindex
        hourindex originaltimestamp receivedat createdat hour""",
    "agent": """useragent httpuseragent clientrequestuseragent contextuseragent requestheadersuseragent
        requestuseragent useragentoriginal csuseragent ua agent""",
    "status": """status statuscode edgeresponsestatus downstreamstatus httpstatus responsestatus responsecode scstatus
        response""",
    "method": "method requestmethod clientrequestmethod httpmethod csmethod verb",
    "event": "event eventname eventtype",
    "type": "type",
}
_RANKS_BY_ROLE = {
    role: {name: rank for rank, name in enumerate(names.split())} for role, names in _NAMES_BY_ROLE.items()
}
ROLES = tuple(_NAMES_BY_ROLE)  # all but "views", whose names are matched by patterns
_KNOWN_NAMES = {name for ranks in _RANKS_BY_ROLE.values() for name in ranks}

# The ranks of a views column. A qualifier such as "unique" adds 1.
PAGE_VIEWS_RANK = 0
OTHER_COUNT_RANK = 2
FALLBACK_COUNT_RANK = 4
_IGNORED_WORDS = "(?:ga|nb|num|no|numberof|total|sumof|sum|daily|hourly|site|url|screen|count)*"
_QUALIFIER = "(unique|uniq|new|returning|active|engaged|firsttime|entry|exit)?"
_VIEWS_PATTERNS = {
    PAGE_VIEWS_RANK: "(?:page)?(?:views|viewcount)|pageview|pageloads?|pageimpressions|nbhits|(?:seiten)?aufrufe"
    "|(?:pages)?vues|vistas|visualizaciones|visualizacoes|visualizações|visualizzazioni|weergaven",
    OTHER_COUNT_RANK: "hits|requests|clicks|klicks|clics?|cliques|visits|besuche|sessions|visitors|besucher|users"
    "|actions|eventcount|count|traffic|value|y",
    FALLBACK_COUNT_RANK: "impressions|impressionen|total|sum",
}
_HTTP_KEY = re.compile("http|proxy|(http)?(req|request|res|resp|response)")
TOTAL_LABEL_PATTERN = r"(?i)^\s*((grand|sub) ?)?(totals?|sum|gesamt|summe|gesamtergebnis|all pages):?\s*$"
ALL_USERS_PATTERN = r"(?i)^\s*(all (users|sessions|visits|visitors)|alle (nutzer|sitzungen|besuche))\s*$"


def normalize_name(name: str) -> str:
    """Return a column name in lower case, without spaces, punctuation or a format note such as " (YYYYMMDDHH)".

    A URL or a path gives "", since it names a page and has no role.
    """
    if name.startswith("/") or "://" in name:
        return ""
    return re.sub(r" \([YMDH]+\)|[\W_]", "", name).lower()


@lru_cache(4096)
def get_rank(role: str, name: str) -> int | None:
    """Return how well the column name `name` fits `role` (0 is best), or None if it does not.

    Args:
        role: One of `ROLES`, or "views".
        name: The name as it is in the input.
    """
    if role != "views":
        return _RANKS_BY_ROLE[role].get(normalize_name(name))
    normalized = normalize_name(name[:100])
    for rank, pattern in _VIEWS_PATTERNS.items():
        if match := re.fullmatch(
            f"{_IGNORED_WORDS}{_QUALIFIER}{_IGNORED_WORDS}(?:{pattern})(?:count|total)?", normalized
        ):
            return rank + bool(match[1])
    return None


def may_have_role(path: Sequence[str]) -> bool:
    """Return False if neither `get_rank` nor `get_nested_rank` can give the key path a role. This is much faster."""
    if normalize_name(path[-1]) in _KNOWN_NAMES:
        return True
    if len(path) == 1:
        return get_rank("views", path[0]) is not None
    return normalize_name("".join(path)) in _KNOWN_NAMES


def get_nested_rank(role: str, path: Sequence[str]) -> int | None:
    """Return how well a nested field fits `role` by the last key of its `path` (0 is best), or None if it does not.

    A page, time or agent may be under any key but a referrer. A status or method must be under an HTTP request or
    response, since it could otherwise be an order's. No other role is nested.
    """
    if any("refer" in key.lower() for key in path):
        return None
    is_http_field = role in ("status", "method") and any(_HTTP_KEY.fullmatch(normalize_name(key)) for key in path[:-1])
    return get_rank(role, path[-1]) if is_http_field or role in ("page", "time", "agent") else None


def rank_columns(role: str, names: Sequence[str]) -> list[tuple[int, int]]:
    """Return (rank, index) for each of the column `names` that fits `role`, best first."""
    ranks = (get_rank(role, name) for name in names)
    return sorted((rank, index) for index, rank in enumerate(ranks) if rank is not None)


def quote_name(name: str) -> str:
    """Return a column's name for a message, shortened and without identifiers: it may be a page, or a row of data."""
    return repr(redact_text(name)[:60])


def create_ambiguous_role_error(role: str, names: Sequence[str], source_name: str) -> InputError:
    """Return the error for an input in which the columns `names` fit `role` equally well. It names the flag to set."""
    candidates = " or ".join(quote_name(name) for name in names[:6])
    return InputError(f"In {source_name}, the {role} could be {candidates}. Specify one with --{role}-field.")
