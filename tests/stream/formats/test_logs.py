"""Access logs and analytics events: which records count as page views."""

import json
from datetime import UTC, datetime
from pathlib import Path

import pytest

from tests.processes import read_output
from tests.traffic import MONDAY

BROWSER_AGENT = "Mozilla/5.0 (X11; Linux x86_64; rv:140.0) Gecko/20100101 Firefox/140.0"
CRAWLER_AGENT = "Mozilla/5.0 (compatible; Googlebot/2.1; +http://www.google.com/bot.html)"
CLIENT_ADDRESS = "192.0.2.77"


def format_apache_line(page, status=200, agent=BROWSER_AGENT, method="GET", second=0):
    """Return a line in Apache's combined log format, for a request `second` seconds after `MONDAY`."""
    timestamp = f"{datetime.fromtimestamp(MONDAY + second, UTC):%d/%b/%Y:%H:%M:%S %z}"
    request = f"{method} {page} HTTP/1.1"
    return f'{CLIENT_ADDRESS} - - [{timestamp}] "{request}" {status} 512 "https://example.org/?q=x" "{agent}"\n'


def format_caddy_line(page, status=200, agent=BROWSER_AGENT, method="GET"):
    """Return a line of Caddy's JSON access log, for a request of `page`."""
    request = {"remote_ip": CLIENT_ADDRESS, "method": method, "uri": page, "headers": {"User-Agent": [agent]}}
    return json.dumps({"level": "info", "ts": MONDAY + 0.5, "request": request, "status": status}) + "\n"


def format_cloudflare_line(page, status=200, agent=BROWSER_AGENT, method="GET"):
    """Return a line of Cloudflare's Logpush JSON, for a request of `page`."""
    record = {"ClientIP": CLIENT_ADDRESS, "ClientRequestMethod": method, "ClientRequestURI": page}
    record |= {"ClientRequestUserAgent": agent, "EdgeResponseStatus": status, "EdgeStartTimestamp": MONDAY * 10**9}
    return json.dumps(record) + "\n"


def format_nginx_json_line(page, status=200, agent=BROWSER_AGENT, method="GET"):
    """Return a line of an nginx access log in JSON, for a request of `page`."""
    record = {"time_local": "01/Jan/2024:00:00:00 +0000", "request": f"{method} {page} HTTP/2.0"}
    return json.dumps(record | {"status": str(status), "request_time": 0.1, "http_user_agent": agent}) + "\n"


def format_segment_line(page, viewed=True, agent=BROWSER_AGENT):
    """Return a Segment event on `page` as a JSON line: a page view if `viewed`, or else a track event."""
    record = {"type": "page"} if viewed else {"type": "track", "event": "Signed Up"}
    record |= {"timestamp": "2024-01-01T00:00:00.000Z", "properties": {"path": page, "referrer": "https://a.example/"}}
    return (
        json.dumps(
            record | {"context": {"ip": CLIENT_ADDRESS} | ({} if agent == BROWSER_AGENT else {"userAgent": agent})}
        )
        + "\n"
    )


def format_snowplow_json_line(page, viewed=True, agent=BROWSER_AGENT):
    """Return a Snowplow event on `page` as a JSON line: a page view if `viewed`, or else a page ping."""
    record = {"event": "page_view" if viewed else "page_ping", "collector_tstamp": "2024-01-01 00:00:00.000"}
    return json.dumps(record | {"page_urlpath": page, "refr_urlpath": "/else", "useragent": agent}) + "\n"


def format_snowplow_line(page, viewed=True, agent=BROWSER_AGENT):
    """Return a Snowplow enriched event on `page` as a TSV line: a page view if `viewed`, or else a page ping."""
    cells = {
        3: "2024-01-01 00:00:00.000",
        5: "page_view" if viewed else "page_ping",
        13: CLIENT_ADDRESS,
        35: page,
        77: agent,
    }
    return "\t".join(cells.get(index, "") for index in range(131)) + "\n"


def create_request_lines(format_line):
    """Return log lines from `format_line`: four views, then a bot, an asset, a 404, a redirect and a HEAD."""
    views = [format_line("/a?user=ann"), format_line("/a#top", 304), format_line("/"), format_line("/guide.pdf")]
    return [
        *views,
        format_line("/a", agent=CRAWLER_AGENT),
        format_line("/a.css?v=2"),
        format_line("/b", 404),
        format_line("/c", 301),
        format_line("/a", method="HEAD"),
    ]


def create_event_lines(format_line):
    """Return event lines from `format_line`: an event that is not a view, two views, and a bot's view."""
    return [
        format_line("/a", viewed=False),
        format_line("/a"),
        format_line("/wiki/Node.js"),
        format_line("/a", agent=CRAWLER_AGENT),
    ]


@pytest.mark.parametrize(
    "format_line", [format_apache_line, format_caddy_line, format_cloudflare_line, format_nginx_json_line]
)
def test_access_log_counts_only_views(totals, format_line):
    """Bots, assets, errors, redirects and HEAD requests are filtered, unless `keep` says otherwise."""
    log = "".join(create_request_lines(format_line))
    assert totals(log) == {"/a": 2, "/": 1, "/guide.pdf": 1}
    assert totals(log, keep="all") == {"/a": 4, "/": 1, "/guide.pdf": 1, "/a.css": 1, "/b": 1, "/c": 1}
    assert totals(log, keep="bots,?user") == {"/a": 2, "/a?user=ann": 1, "/": 1, "/guide.pdf": 1}


@pytest.mark.parametrize("format_line", [format_segment_line, format_snowplow_json_line, format_snowplow_line])
def test_tracker_events_count_only_page_views(totals, format_line):
    """Other event types and bots are filtered, and a page view whose path looks like an asset is not."""
    assert totals("".join(create_event_lines(format_line))) == {"/a": 1, "/wiki/Node.js": 1}


def test_snowplow_is_detected_from_one_valid_line(totals):
    """The format is recognized although most lines are malformed."""
    assert totals(format_snowplow_line("/a") + "torn\n" * 9) == {"/a": 1}


def test_access_log_variants(totals):
    """The common format, a virtual host, an empty user, extra fields and escaped quotes are all parsed."""
    common_format = format_apache_line("/a").partition(' "https')[0] + "\n"
    variants = [
        common_format,
        "example.org:443 " + format_apache_line("/a"),
        format_apache_line("/a").replace("- - [", '- "" ['),
        format_apache_line("/a")[:-1] + ' "-" 0.1\n',
    ]
    assert totals("".join([*variants, format_apache_line('/\\"b\\"', agent='x\\" 404'), "half a line\n"])) == {
        "/a": 4,
        "/%22b%22": 1,
    }


@pytest.mark.parametrize(
    "content",
    [
        "time,url,value\n2027-01-13T10:00:01Z,/a?x,300\n2027-01-13T10:00:02Z,/a,300\n",
        "time,path,status,bytes\n"
        + "".join(f"2027-01-13 10:0{minute},/a,{status},9\n" for minute, status in enumerate([200, 200, 400])),
        "time,request\n" + "".join(f"[13/Jan/2027:10:00:01],GET /a{end} HTTP/1.1\n" for end in ("", "?x", ".css")),
        json.dumps([{"time": 1798761601, "url": "/a", "products": [{"sku": 1}, {"sku": 2}]}] * 2),
        (json.dumps({"time": 1798761601, "url": "/a", "basket": [{"count": 3}, {"count": 4}]}) + "\n") * 2,
        format_segment_line("/a") * 2 + format_segment_line("/a", viewed=False).replace("{", '{"count": 3, ', 1),
    ],
)
def test_event_attributes_are_not_view_counts(totals, content):
    """Each raw event is one view, whatever numeric or nested fields it has."""
    assert totals(content) == {"/a": 2}


def test_trailing_slash_is_normalized(totals):
    """Paths that differ only in a trailing slash are one page."""
    assert totals(
        format_apache_line("/docs") * 60 + format_apache_line("/docs/") * 40 + format_apache_line("/") * 5
    ) == {"/docs": 100, "/": 5}


def test_include_exclude_and_group_patterns(totals):
    """Patterns match whole paths, and only `*` is special in them."""
    log = "".join(
        map(format_apache_line, ["/product/1", "/product/2/a", "/product/old", "/products", "/a+b", "/admin/"])
    )
    assert totals(log, group="/product/*", exclude=["*/old", "/admin/"]) == {"/product/*": 2, "/products": 1, "/a+b": 1}
    assert totals(log, include=["/a+*", "/products"]) == {"/a+b": 1, "/products": 1}


def test_bots_are_reported_and_personal_data_is_not_written(pagecast):
    """No address, query or bot path reaches the log, outputs or state, and new filters re-read nothing."""
    crawls = [
        format_apache_line(f"/walk/{number}", agent=CRAWLER_AGENT, second=number // 10) for number in range(10_000)
    ]
    visits = [format_apache_line("/a?mail=ann@example.org", second=second) for second in range(1000)]
    invalid_lines = [f"{CLIENT_ADDRESS} ?mail=ann\n", format_apache_line("/" + "x" * 5000 + "?mail=ann")]
    Path("access.log").write_text("".join(crawls + visits + invalid_lines))
    stderr = pagecast("run", "access.log", "--state", "state", "--out", "out").stderr
    assert "Read 11,002 records: 1,000 counted, 10,000 filtered, 2 rejected." in stderr
    assert "10,000 filtered: a bot" in stderr
    assert {forecast["page"] for forecast in read_output("out", "forecasts")} == {"(site)", "/a"}
    paths = [*Path("out").iterdir(), *Path("state").iterdir()]
    written = stderr.encode() + b"".join(path.read_bytes() for path in paths)
    assert not any(secret in written for secret in (CLIENT_ADDRESS.encode(), b"mail=", b"/walk"))
    rerun = pagecast("run", "access.log", "--state", "state", "--out", "out", "--keep", "bots", "--group", "/*")
    assert "Read 0 records" in rerun.stderr
