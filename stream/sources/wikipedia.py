"""`wikipedia:en/Article`: an article's daily views by people, from Wikimedia's API."""

import re
import time
from datetime import UTC, datetime
from importlib import metadata
from urllib.parse import quote

import httpx
import polars as pl
import tenacity

from pagecast.stream.core.errors import InputError
from pagecast.stream.core.settings import Settings
from pagecast.stream.formats.documents import read_table

FIRST_DAY = "20150701"  # The API has no earlier data.
MIN_REQUEST_INTERVAL_S = 0.35  # The API allows 200 requests a minute.
REQUEST_TIMEOUT_S = 30
MAX_ATTEMPTS = 4
MAX_RETRY_DELAY_S = 30
_PATH_TEMPLATE = "/api/rest_v1/metrics/pageviews/per-article/{}.wikipedia/all-access/user/{}/daily/{}/{:%Y%m%d}"

_last_request_s = -MIN_REQUEST_INTERVAL_S  # on the monotonic clock


def fetch_article_views(source: str, settings: Settings) -> pl.DataFrame:
    """Download an article's daily views, as count records of a page that is named like `en/Coffee`.

    The API omits days without views. Those between its first and last day are filled with 0.

    Args:
        source: The language and the article, as in `wikipedia:en/Coffee`.
        settings: Supplies the API's address and the time zone.

    Raises:
        InputError: `source` is malformed, the API is unreachable, or it returns an error or an invalid body.
    """
    match = re.fullmatch(r"wikipedia:([a-z][a-z-]*)/(.*[^.].*)", source)
    if not match:
        raise InputError(f"{source} needs a language and an article, as in wikipedia:en/Coffee.")
    language = match[1]
    article = match[2].strip().replace(" ", "_")
    path = _PATH_TEMPLATE.format(language, quote(article, safe=""), FIRST_DAY, datetime.now(UTC))
    response = _request_with_retry(settings.wikipedia_url.rstrip("/") + path, source)
    if response.status_code == 404:
        raise InputError(f"Wikimedia has no views of {source}. Check the title, and its letter case.")
    if response.status_code != 200:
        raise InputError(f"Wikimedia returned status {response.status_code} for {source}. Try again later.")
    try:
        items = pl.DataFrame(response.json()["items"])
        days = items.select(time=pl.col("timestamp").str.head(8).str.to_date("%Y%m%d"), views="views").sort("time")
        days = days.upsample("time", every="1d").fill_null(0)
    except ValueError, KeyError, TypeError, pl.exceptions.PolarsError:
        raise InputError(f"Wikimedia's response for {source} is not a list of page views.") from None
    table = days.select(pl.lit(f"{language}/{article}").alias("page"), "time", "views")
    return read_table(table, settings.clear_named_fields(), source)


def _request_with_retry(url: str, source: str) -> httpx.Response:
    """Call `_send_request` up to `MAX_ATTEMPTS` times while the status is 429 or 5xx, and return the last response.

    A request without a response is not retried: it raises `InputError`, whose message names `source`.
    """
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_result(lambda response: response.status_code == 429 or response.status_code >= 500),
        wait=_compute_retry_delay,
        stop=tenacity.stop_after_attempt(MAX_ATTEMPTS),
        retry_error_callback=_get_last_response,
    )
    return retrying(_send_request, url, source)


def _send_request(url: str, source: str) -> httpx.Response:
    """GET `url` once, no sooner than `MIN_REQUEST_INTERVAL_S` after this process's previous request.

    Raises:
        InputError: The request got no response. The message names `source`.
    """
    global _last_request_s
    user_agent = f"pagecast/{metadata.version('pagecast')} (a forecaster of page views; httpx)"
    time.sleep(max(_last_request_s + MIN_REQUEST_INTERVAL_S - time.monotonic(), 0))
    _last_request_s = time.monotonic()
    try:
        return httpx.get(url, headers={"User-Agent": user_agent}, timeout=REQUEST_TIMEOUT_S)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise InputError(f"Cannot reach Wikimedia for {source} ({type(error).__name__}).") from None


def _get_last_response(state: tenacity.RetryCallState) -> httpx.Response:
    """Return the HTTP response of the most recent attempt."""
    assert state.outcome
    response: httpx.Response = state.outcome.result()
    return response


def _compute_retry_delay(state: tenacity.RetryCallState) -> float:
    """Return the seconds until the next attempt: `Retry-After`, or else 1, 2, 4..., up to `MAX_RETRY_DELAY_S`."""
    retry_after = _get_last_response(state).headers.get("retry-after", "")
    if retry_after.isdecimal():
        return min(int(retry_after), MAX_RETRY_DELAY_S)
    return tenacity.wait_exponential(max=MAX_RETRY_DELAY_S)(state)
