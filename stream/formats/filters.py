"""The filters that decide which records are views, and the normalization of their page names."""

import re
from collections.abc import Sequence

import polars as pl

from pagecast.stream.core.patterns import match_patterns
from pagecast.stream.core.reasons import Reason
from pagecast.stream.core.records import assign_reasons, strip_query, validate_records
from pagecast.stream.core.settings import Settings
from pagecast.stream.formats.identifiers import replace_identifiers
from pagecast.stream.formats.user_agents import select_bots

TRAITS = ("agent", "status", "method", "event", "type")  # a raw event's optional string fields, which filters test
_ASSET_PATTERN = (
    r"(?i-u:\.(?:css|m?js|map|json|webmanifest|wasm|png|jpe?g|gif|svg|ico|webp|avif|bmp|xbm|woff2?|[ot]tf|eot|swf"
    r"|mp[34]|webm|og[gv]|wav|m3u8)|/(?:robots|ads)\.txt|/sitemap[\w-]*\.xml(?:\.gz)?)$"
)
# A count's page may be a title, such as "Who?" or "C#", so its query is stripped only if it matches this.
URL_WITH_PARAMETERS_PATTERN = r"^(/|\w+://).*(\?.|[#;].*=)|^\w+://[^/]*@|^[\w.-]+\.\w+(/\S*)?\?\S*="
_VIEW_EVENT_PATTERN = r"(?i)page.?(view|load)|^\W?(page|view(ed)?|visit|hit)$"
_NON_VIEW_TYPES = ["track", "identify", "group", "alias", "screen"]  # Segment's; any other `type` may be the page's own


def apply_filters(table: pl.DataFrame, settings: Settings, require_integer_views: bool = True) -> pl.DataFrame:
    """Convert parsed rows to records: normalize page names, and set the reason of each filtered or invalid row.

    Args:
        table: Has the columns `page`, `time`, `views`, `is_count`, `position` and `reason`. It may have `day`,
            the `TRAITS`, `is_mark` (whether the row is a `complete_through` record), and `is_event_count` (whether a
            count may be of events other than page views).
        settings: Supplies `keep`, `include`, `exclude` and `group`.
        require_integer_views: Whether fractional views are rejected.

    Returns:
        All rows, in `RECORD_SCHEMA`.
    """
    page = pl.col("page")
    is_raw_event = ~pl.col("is_count")
    is_mark = pl.col("is_mark") if "is_mark" in table else pl.lit(False)
    day = pl.col("day") if "day" in table else pl.lit(None, pl.Date)
    table = table.with_columns(
        written=_strip_queries(table), day=day, is_mark=is_mark, records=(~is_mark).cast(pl.UInt32)
    )
    table = table.with_columns(query=_extract_kept_query(settings), page="written")
    if not settings.is_kept("events") and ("event" in table or "type" in table):
        event = _select_trait(table, "event")
        has_other_name = (event != "") & ~event.str.contains(_VIEW_EVENT_PATTERN)
        has_other_type = _select_trait(table, "type").is_in(_NON_VIEW_TYPES)
        is_event = is_raw_event | pl.col("is_event_count") if "is_event_count" in table else is_raw_event
        table = assign_reasons(table, {Reason.OTHER_EVENT: (has_other_name | has_other_type) & is_event & ~is_mark})
    if not table["is_count"].all():
        if filters := _build_request_filters(table, settings):
            conditions = {reason: condition & is_raw_event & ~is_mark for reason, condition in filters.items()}
            table = assign_reasons(table, conditions)
        if not settings.is_kept("slashes") and table["page"].str.ends_with("/").any():
            stripped = page.str.strip_chars_end("/")
            table = table.with_columns(page=pl.when(is_raw_event & (stripped != "")).then(stripped).otherwise(page))
    if table["query"].null_count() < len(table):
        table = table.with_columns(page=page + pl.col("query").fill_null(""))
    if not settings.is_kept("identifiers"):  # `written` keeps them, for fingerprints, and reaches no state or output.
        table = table.with_columns(replace_identifiers(table["page"]))
    if settings.include or settings.exclude:
        is_included = _match_page(settings.include) if settings.include else pl.lit(True)
        table = assign_reasons(table, {Reason.EXCLUDED: ~is_included | _match_page(settings.exclude)})
    if settings.group:
        groups = (pl.when(_match_page([pattern])).then(pl.lit(pattern)) for pattern in settings.group)
        table = table.with_columns(page=pl.coalesce(*groups, page))
    return validate_records(table, require_integer_views)


def is_view_event(event: str) -> bool:
    """Return whether the event name `event` denotes a page view, as "page_view" does."""
    return bool(re.search(_VIEW_EVENT_PATTERN, event))


def split_request_lines(table: pl.DataFrame, condition: pl.Expr | bool = True) -> pl.DataFrame:
    """Split each `page` like "GET /pricing HTTP/1.1" into `page` and `method`, in the rows that meet `condition`.

    A row that already has a `method` keeps it.
    """
    parts = pl.when(condition).then("page").str.extract_groups(r"^([A-Z]+) (\S+) HTTP/[\d.]+$").struct
    method = pl.coalesce("method", parts[0]) if "method" in table else parts[0]
    return table.with_columns(page=pl.coalesce(parts[1], "page"), method=method)


def _strip_queries(table: pl.DataFrame) -> pl.Series:
    """Return the `page` column without query strings, fragments, `;jsessionid=` and URL credentials.

    A count is changed only if its page matches `URL_WITH_PARAMETERS_PATTERN`.
    """
    pages = table["page"]
    rows = pages.str.contains("[?#;@]").arg_true()
    if rows.is_empty():
        return pages
    page = pl.col("page")
    is_url = ~pl.col("is_count") | page.str.contains(URL_WITH_PARAMETERS_PATTERN)
    stripped = table["page", "is_count"][rows].select(pl.when(is_url).then(strip_query(page)).otherwise(page))
    return pages.clone().scatter(rows, stripped.to_series())


def _select_trait(table: pl.DataFrame, trait: str) -> pl.Expr:
    """Return the expression for the column `trait`, or for a null string if `table` has no such column."""
    return pl.col(trait) if trait in table else pl.lit(None, pl.String)


def _build_request_filters(table: pl.DataFrame, settings: Settings) -> dict[Reason, pl.Expr]:
    """Return the conditions of the bot, status, method and asset filters, in order of precedence.

    A filter is omitted if `settings.keep` disables it, or if `table` lacks its column.
    """
    filters = {}
    if not settings.is_kept("bots") and "agent" in table:
        bots = select_bots(table["agent"].unique().drop_nulls())
        filters[Reason.BOT] = pl.col("agent").is_in(bots.implode())
    if "status" in table:
        status = pl.col("status").cast(pl.Float64, strict=False)
        if not settings.is_kept("failed"):
            filters[Reason.FAILED_REQUEST] = status.is_between(400, 999)
        if not settings.is_kept("redirects"):
            filters[Reason.REDIRECT] = status.is_between(300, 399) & (status != 304)
        if not settings.is_kept("methods") and "method" in table:  # Without a status, it may be a beacon's POST.
            filters[Reason.NOT_GET] = (status >= 100) & ~pl.col("method").is_in(["GET", "get", ""])
    if not settings.is_kept("assets"):  # An explicit page view event may be of a page such as /wiki/Node.js.
        has_view_name = _select_trait(table, "event").str.contains(_VIEW_EVENT_PATTERN).fill_null(False)
        is_explicit_view = has_view_name | _select_trait(table, "type").eq_missing("page")
        filters[Reason.ASSET] = pl.col("page").str.contains(_ASSET_PATTERN) & ~is_explicit_view
    return filters


def _extract_kept_query(settings: Settings) -> pl.Expr:
    """Return the expression for the query parameters to append to a stripped page: "?p=7" for `--keep ?p`, or null."""
    names = [re.escape(kept[1:]) for kept in settings.keep if kept.startswith("?")]
    if not names:
        return pl.lit(None, pl.String)
    parameters = (pl.col("page").str.extract(rf"^[^?#]*\?(?:[^#]*?&)??({name}=[^&#]*)") for name in names)
    query = pl.concat_str(*parameters, separator="&", ignore_nulls=True)
    return pl.when((query != "") & (pl.col("page") != pl.col("written"))).then("?" + query)


def _match_page(patterns: Sequence[str]) -> pl.Expr:
    """Return whether a record's page matches any of `patterns`, either after normalization or before it."""
    return pl.any_horizontal(match_patterns(pl.col("page", "written"), patterns))
