"""The HTTP API and its access control."""

import csv
import signal
import subprocess
import sys
import time
from urllib.parse import quote_plus

import httpx
import pytest

from tests.processes import read_output, wait_until
from tests.traffic import HOUR, MINUTE, make_count_records, write_lines
from tests.web.conftest import FORMULA_PAGE, MARKUP_PAGE, create_client


def test_forecast_equals_published_record(shared_api):
    records = read_output(shared_api.directory / "pagecast-out", "forecasts")
    published = {record["page"]: record for record in records}
    for page in "(site)", "/page/1", MARKUP_PAGE:
        assert shared_api.get("/api/forecast", params={"page": page}).json() == published[page]
    wider = shared_api.get("/api/forecast?page=/page/1&horizon=3&level=99").json()
    assert (wider["level"], len(wider["upper"])) == (99, 3)
    assert wider["upper"][0] > published["/page/1"]["upper"][0]


def test_list_routes_search_sort_and_paginate(shared_api):
    def list_pages(**parameters):
        """Return the page names that `/api/pages` gives for the query `parameters`."""
        return [item["page"] for item in shared_api.get("/api/pages", params=parameters).json()["items"]]

    assert list_pages(search="PAGE/", sort="name") == ["/page/0", "/page/1", "/page/2"]
    assert list_pages(search=".*") == []
    assert list_pages(sort="surprise", limit=1) == [MARKUP_PAGE]
    assert list_pages(limit=2) + list_pages(limit=3, offset=2) == list_pages()
    assert list_pages()[-1] == FORMULA_PAGE
    history = shared_api.get("/api/history", params={"page": MARKUP_PAGE, "limit": 3}).json()
    assert (history["total"], history["next_offset"]) == (240, 3)
    buckets = [(item["views"], item["impulse"]) for item in history["items"]]
    assert buckets == [(9000, "surge"), (9000, "surge"), (200, None)]
    assert history["items"][0]["time"] == "2024-01-11T08:00:00+09:00"
    assert history["items"][2]["expected"] == pytest.approx(200, abs=0.2)
    assert MARKUP_PAGE in [item["page"] for item in shared_api.get("/api/incidents?status=firing").json()["items"]]
    assert {"auto", "seasonal naive"} <= {item["method"] for item in shared_api.get("/api/accuracy").json()["items"]}
    status = shared_api.get("/api/status").json()
    assert (status["pages"], status["counted_records"], status["rejected_records"]) == (5, 1200, 1)


def test_csv_download_escapes_formula(shared_api):
    rows = list(csv.DictReader(shared_api.get("/api/download", params={"page": FORMULA_PAGE}).text.splitlines()))
    assert {row["page"] for row in rows} == {"'=1+1"}
    assert [row["views"] != "" for row in rows] == [True] * 240 + [False] * 24


@pytest.mark.parametrize(
    ("path", "status", "message"),
    [
        ("/api/forecast?page=/none", 404, "no such page"),
        ("/api/history?page=(other)", 404, "no such page"),
        ("/api/forecast?horizon=0", 422, "horizon"),
        ("/api/forecast?horizon=99999999", 422, "horizon"),
        ("/api/forecast?level=nan", 422, "level"),
        ("/api/pages?sort=invalid", 422, "sort"),
        ("/static/%2e%2e/routes.py", 404, "Not Found"),
    ],
)
def test_invalid_request_gives_status_and_message(shared_api, path, status, message):
    response = shared_api.get(path)
    assert (response.status_code, message in response.json()["detail"]) == (status, True)


def test_responses_conform_to_openapi_schema(shared_api, tmp_path):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    command = ["run", f"{shared_api.base_url}/openapi.json", "--checks", checks, "--seed", "1", "--max-examples", "25"]
    result = subprocess.run(
        [sys.executable, "-m", "schemathesis.cli", *command], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "passed" in result.stdout


def test_host_check_method_check_and_security_policy(shared_api):
    assert shared_api.get("/api/status", headers={"host": "rebound.example"}).status_code == 400
    assert shared_api.get("/api/status", headers={"host": "localhost:9"}).status_code == 200
    assert shared_api.post("/api/status").status_code == 405
    assert "default-src 'none'" in shared_api.get("/").headers["content-security-policy"]


def test_token_is_required_off_loopback_and_never_logged(pagecast, shared_api):
    write_lines("views.jsonl", make_count_records({"/": [5] * 9}))
    assert "PAGECAST_TOKEN" in pagecast.expect_error("run", "views.jsonl", "--serve", "0.0.0.0:0")
    assert "Cannot serve" in pagecast.expect_error("run", "views.jsonl", "--serve", shared_api.base_url.port)
    credentials = (
        {},
        {"auth": ("me", "wrong")},
        {"auth": ("me", "s3cret")},
        {"headers": {"authorization": "Bearer s3cret"}},
    )
    process = pagecast.start("run", "views.jsonl", "--serve", "0", "--token", "s3cret")
    with create_client(process) as api:
        wait_until(lambda: api.get("/readyz").status_code == 200)
        for path in "/", "/api/status", "/metrics", "/openapi.json", "/static/app.js":
            assert [api.get(path, **options).status_code for options in credentials] == [401, 401, 200, 200]
    wait_until(lambda: "stays up" in process.log())
    process.send_signal(signal.SIGINT)
    assert process.wait(10) == 0
    assert "s3cret" not in process.log()


def test_live_run_links_alerts_reports_hook_failures_and_restores_history(pagecast, endpoint):
    views = [100] * 198 + [5000] * 2
    start_s = int(time.time()) // MINUTE * MINUTE - 200 * MINUTE
    records = [
        *make_count_records({"/a b&c": views, "/d": [9000] * 200}, MINUTE, start_s),
        {"complete_through": start_s + 200 * MINUTE},
    ]
    flags = ("run", write_lines("views.jsonl", records), "--follow", "--serve", "0", "--state", "state")
    endpoint.statuses += [500]
    process = pagecast.start(*flags, "--webhook", endpoint.url)
    with create_client(process) as api:
        assert wait_until(lambda: endpoint.accepted)[0]["data"]["url"] == f"{api.base_url}/?page={quote_plus('/a b&c')}"
        wait_until(lambda: api.get("/api/status").json()["hook_failures"] == {"webhook": 1})
        assert api.get("/api/status").json()["state"] == "live"
        assert "secret-token" not in api.get("/api/status").text + api.get("/metrics").text
        before = api.get("/api/history").json()
    process.terminate()
    process.wait(10)
    with pytest.raises(httpx.ConnectError):
        httpx.get(api.base_url, trust_env=False)
    with create_client(pagecast.start(*flags)) as api:
        wait_until(lambda: api.get("/readyz").status_code == 200)
        assert api.get("/api/history").json() == before
        assert before["total"] == 200


def test_site_history_has_expected_views_during_outage(pagecast):
    daily_views = [100 + 80 * (hour >= 12) for hour in range(24)]
    records = make_count_records({"/": (20 * daily_views)[:-18] + [None] * 12}, HOUR)
    with create_client(pagecast.start("run", write_lines("views.jsonl", records), "--serve", "0")) as api:
        wait_until(lambda: api.get("/api/status").json()["state"] == "ended")
        missing = api.get("/api/history?limit=12").json()["items"]
        assert [item["views"] for item in missing] == [None] * 12
        assert [item["expected"] for item in missing] == pytest.approx([180] * 6 + [100] * 6, rel=0.05)
        assert 'pagecast_expected_views{page="/"}' not in api.get("/metrics").text
