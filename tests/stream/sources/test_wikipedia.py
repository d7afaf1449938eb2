"""Retries of requests to Wikimedia's API, against a mock."""

import time

import httpx
import pytest

from pagecast.stream.core.errors import InputError
from pagecast.stream.core.settings import Settings
from pagecast.stream.sources import wikipedia


@pytest.mark.parametrize(
    ("status", "headers", "expected_delays_s"),
    [(503, {}, [1, 2, 4]), (429, {"retry-after": "7"}, [7] * 3), (429, {"retry-after": "99"}, [30] * 3), (403, {}, [])],
)
def test_retry_delays(monkeypatch, status, headers, expected_delays_s):
    """Only 429 and 5xx are retried, after `Retry-After` or a backoff, and the last status is reported."""
    delays_s = []
    monkeypatch.setattr(wikipedia, "MIN_REQUEST_INTERVAL_S", 0)
    monkeypatch.setattr(time, "sleep", delays_s.append)
    monkeypatch.setattr(httpx, "get", lambda *_, **__: httpx.Response(status, headers=headers))
    with pytest.raises(InputError, match=f"status {status} for wikipedia:en/Coffee"):
        wikipedia.fetch_article_views("wikipedia:en/Coffee", Settings(wikipedia_url="http://wikimedia.invalid"))
    assert [delay_s for delay_s in delays_s if delay_s] == expected_delays_s
