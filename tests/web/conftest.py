"""A running server, which the web tests share."""

import httpx
import pytest

from tests.processes import Processes, wait_for_address, wait_until
from tests.traffic import HOUR, make_count_records, simulate_pages, write_lines

# Page names that a browser and a spreadsheet must treat as text.
MARKUP_PAGE = "<img src=x onerror=alert(1)>"
FORMULA_PAGE = "=1+1"


def create_client(process, **options):
    """Wait until `process` logs its server's address, and return an `httpx.Client` for it with `options`."""
    return httpx.Client(base_url=wait_for_address(process), timeout=30, trust_env=False, **options)


@pytest.fixture(scope="session")
def shared_api(tmp_path_factory):
    """Yield a client of a run whose input has ended during a surge on `MARKUP_PAGE`. Its `directory` is the run's."""
    directory = tmp_path_factory.mktemp("served")
    views = simulate_pages(3, 240, 24) | {MARKUP_PAGE: [200] * 238 + [9000, 9000], FORMULA_PAGE: [5] * 240}
    write_lines(directory / "views.jsonl", [*make_count_records(views, HOUR), {"page": "/no-time"}])
    with Processes(directory) as pagecast:
        process = pagecast.start("run", "views.jsonl", "--serve", "0", "--timezone", "Asia/Tokyo")
        with create_client(process) as api_client:
            wait_until(lambda: api_client.get("/api/status").json()["state"] == "ended")
            api_client.directory = directory
            yield api_client
