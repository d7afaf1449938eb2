"""Page patterns such as `/docs/*`, in which `*` matches any text and no other character is special."""

from collections.abc import Sequence

import polars as pl


def match_patterns(names: pl.Expr, patterns: Sequence[str]) -> pl.Expr:
    """Return whether each of `names` matches any of `patterns` in full, in time linear in the name's length."""
    if not patterns:
        return pl.lit(False)
    alternatives = "|".join(".*".join(map(pl.escape_regex, pattern.split("*"))) for pattern in patterns)
    return names.str.contains(f"(?s)^(?:{alternatives})$")
