"""Logs as records, and one address for several workers."""

from tests.processes import wait_until
from tests.stream.formats import test_logs as logs
from tests.traffic import MINUTE, MONDAY, format_time
from tests.web.conftest import create_client


def test_every_worker_serves_model_after_failover(deployment):
    lines = [
        *logs.create_request_lines(logs.format_apache_line),
        *logs.create_request_lines(logs.format_caddy_line),
        *logs.create_event_lines(logs.format_segment_line),
        *logs.create_event_lines(logs.format_snowplow_line),
    ]
    deployment.create_topic(1).send_records([line.encode() for line in lines])
    deployment.send_complete_through(MONDAY + MINUTE)
    flags = ("--step", "1m", "--serve", "0", "--token", "s3cret")
    workers = [deployment.start_worker(*flags)]
    deployment.wait_until_closed(MONDAY + MINUTE)
    workers.append(deployment.start_worker(*flags))
    apis = [create_client(worker, auth=("", "s3cret")) for worker in workers]

    def get_views(api):
        """Return the views by page that one worker's `api` lists."""
        return {item["page"]: item["views"] for item in api.get("/api/pages").json().get("items", [])}

    expected = {"/a": 6, "/": 2, "/guide.pdf": 2, "/wiki/Node.js": 2}
    wait_until(
        lambda: all(get_views(api) == expected and "pagecast_actual_views" in api.get("/metrics").text for api in apis)
    )
    wait_until(lambda: apis[1].get("/api/status").json()["filtered_by_reason"].get("a bot") == 4)
    owner = wait_until(lambda: deployment.read_state().model.server_address)
    owner_index = [str(api.base_url) for api in apis].index(owner)
    workers[owner_index].terminate()
    deployment.send_records([logs.format_apache_line("/a", second=61).encode()])
    deployment.send_complete_through(MONDAY + 2 * MINUTE)
    remaining_api = apis[1 - owner_index]
    wait_until(
        lambda: remaining_api.get("/api/forecast?page=/a").json().get("start") == format_time(MONDAY + 2 * MINUTE)
    )
    assert [item["views"] for item in remaining_api.get("/api/history?page=/a").json()["items"]] == [1, 6]
