"""Detection of bots by their user agent, with the patterns of the `crawler-user-agents` package."""

import re
from functools import cache
from threading import Lock

import polars as pl
from cachetools import FIFOCache

_MAX_CACHED_LENGTH = 500  # characters
_is_bot_cache = FIFOCache[str, bool](20_000)
_cache_lock = Lock()


def select_bots(agents: pl.Series) -> pl.Series:
    """Return those of `agents` that are bots. `agents` must be distinct user agent strings, without nulls."""
    with _cache_lock:
        is_bot = {agent: _is_bot_cache.get(agent) for agent in agents.to_list()}
    if uncached := [agent for agent, result in is_bot.items() if result is None]:
        literals, pattern = _load_bot_patterns()
        text = pl.Series(uncached)
        results = dict(zip(uncached, text.str.contains_any(literals) | text.str.contains(pattern), strict=True))
        is_bot |= results
        with _cache_lock:
            _is_bot_cache.update(item for item in results.items() if len(item[0]) < _MAX_CACHED_LENGTH)
    return agents.filter(pl.Series(list(is_bot.values()), dtype=pl.Boolean))


@cache
def _load_bot_patterns() -> tuple[list[str], str]:
    """Return the bot patterns that are literal substrings, which match much faster, and one regex for all others."""
    from crawleruseragents import CRAWLER_USER_AGENTS_DATA

    patterns = [crawler["pattern"] for crawler in CRAWLER_USER_AGENTS_DATA]
    literal_patterns = {pattern for pattern in patterns if re.fullmatch(r"(\\\W|[^\\.^$*+?()\[\]{}|])+", pattern)}
    literals = [re.sub(r"\\(.)", r"\1", pattern) for pattern in literal_patterns]
    return literals, "|".join(f"(?:{pattern})" for pattern in patterns if pattern not in literal_patterns)
