"""Synthetic files in the layouts of real exports."""

import gzip
import io
import json
from datetime import UTC, date, datetime

import polars as pl
import pytest
import xlsxwriter

import pagecast
from pagecast import PagecastError
from tests.processes import LocalServer

SINGLE_SERIES_TOTALS = {"(all)": 1210}
TWO_PAGE_TOTALS = {"Tea": 1210, "Milk": 7}
GA4_SNAPSHOT = """# Reports snapshot
# Start date: 20270113
Nth day,Users
0000,90
0001,3

# Start date: 20270113
Nth day,Views
0000,1200
0001,10

# Start date: 20270113
Nth day,New users
0000,50
0001,1
"""
UNIVERSAL = 'Page,Pageviews\n/a,"1,210"\n\nDay Index,Pageviews\n1/13/27,"1,200"\n1/14/27,10\n,"1,210"\n'
MATOMO = (
    "Date\tLabel\tUnique Pageviews\tPageviews\tBounce Rate\n2027-01-13\t/a\t900\t1200\t4%\n2027-01-14\t/a\t9\t10\t0%"
)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (GA4_SNAPSHOT, SINGLE_SERIES_TOTALS),
        (UNIVERSAL, SINGLE_SERIES_TOTALS),
        (MATOMO.encode("utf-16"), {"/a": 1210}),
        ("date,label,nb_visits,nb_hits\n2027-01-13,a,9,1200\n2027-01-14,a,9,10", {"a": 1210}),
        ("Date,Impressions,Clicks,CTR\n2027-01-13,9000,1200,2%\n2027-01-14,900,10,2%", SINGLE_SERIES_TOTALS),
        (
            "date,visitors,pageviews,visits,views_per_visit\n2027-01-13,4,1200,6,2.0\n2027-01-14,4,10,6,2.0",
            SINGLE_SERIES_TOTALS,
        ),
        (
            'Row,Day,Date,Page.Loads,Unique.Visits\n1,Wednesday,1/13/2027,"1,200",5\n2,Thursday,1/14/2027,10,5',
            SINGLE_SERIES_TOTALS,
        ),
        ("ds,y\n2027-01-13,1200\n2027-01-14,10", SINGLE_SERIES_TOTALS),
        ("ds,y\n2027-01-13,9.5\n2027-01-14,8.25", {"(all)": 17.75}),
        (",ds,y\n0,2027-01-13,1200\n1,2027-01-14,10", SINGLE_SERIES_TOTALS),
        ("unique_id,ds,y\n7,2027-01-13,1200.0\n7,2027-01-14,10.0", {"7": 1210}),
        ("Date,Tea,Milk,Total\n2027-01-13,1200,7,1207\n2027-01-14,10,0,10\nTotal,1210,7,1217", TWO_PAGE_TOTALS),
        ("Title,2027-01-13,2027-01-14,Total\nTea,1200,10,1210\nMilk,7,,7\nTotal,1207,10,1217", TWO_PAGE_TOTALS),
        ("Date,Political views,Time\n2027-01-13,3,4", {"Political views": 3, "Time": 4}),
        ("page,date,views\nTotal,2027-01-13,5\nC#,2027-01-13,6\nWho?,2027-01-13,1", {"Total": 5, "C#": 6, "Who?": 1}),
        ("page,date,views\n/a.js?mail=ann,2027-01-13,5\n/b/,2027-01-13,6", {"/a.js": 5, "/b/": 6}),
        ('{"2027-01-13": 1200, "2027-01-14": 10}', SINGLE_SERIES_TOTALS),
        ('{"2027-01-13": [{"label": "/a", "nb_visits": 4, "nb_hits": 1210}], "2027-01-14": []}', {"/a": 1210}),
        (
            json.dumps({"results": [{"date": f"2027-01-1{day}", "pageviews": 605} for day in (3, 4)]}, indent=1),
            SINGLE_SERIES_TOTALS,
        ),
        ('[{"page": "Tea", "data": [{"date": "2027-01-13", "views": 1210}]}]', {"Tea": 1210}),
        ('{"ds": "2027-01-13", "y": 1200}\n{"ds": "2027-01-14", "y": 10}', SINGLE_SERIES_TOTALS),
        ("Date,Event name,Event count\n20270113,page_view,1210\n20270113,scroll,9", SINGLE_SERIES_TOTALS),
        ("ds,y,event\n2027-01-13,1200,sale\n2027-01-14,10,", SINGLE_SERIES_TOTALS),
        ("ds,y,note\n2027-01-13,1200,checked\n2027-01-14,10,checked", SINGLE_SERIES_TOTALS),
        ("timestamp,value\n2027-01-13 21:42:53,1200\n2027-01-13 21:47:53,10", SINGLE_SERIES_TOTALS),
        ('Date,1984,"May 5, 2001"\n2027-01-13,3,4', {"1984": 3, "May 5, 2001": 4}),
        ("date,page_id,views\n2027-01-13,1,5\n2027-01-13,2,6", {"1": 5, "2": 6}),
        ("date,hour,site,views\n2027-01-13,9,Tea,1210\n2027-01-13,9,Milk,7", TWO_PAGE_TOTALS),
        ("page,date,views\n/a?ann,2027-01-13,5\nx.org/b?mail=ann,2027-01-13,6", {"/a": 5, "x.org/b": 6}),
        ('date,views\n2027-01-13,"1,20,400"', {"(all)": 120_400}),
        ('{"date": ["2027-01-13", "2027-01-14"], "views": [1200, 10]}', SINGLE_SERIES_TOTALS),
        (
            '{"rows": [{"keys": ["2027-01-13"], "clicks": 1200}, {"keys": ["2027-01-14"], "clicks": 10}]}',
            SINGLE_SERIES_TOTALS,
        ),
        ('{"items": [{"date": "2027-01-13", "views": 605}]}\n' * 2, SINGLE_SERIES_TOTALS),
        ('{"date": "2027-01-13", "Tea": 1210, "Milk": 7}\n', TWO_PAGE_TOTALS),
        (
            '{"date": "2027-01-13", "site": "Tea", "views": 1210}\n{"date": "2027-01-13", "site": "Milk", "views": 7}',
            TWO_PAGE_TOTALS,
        ),
        *(
            (
                "".join(f'{{"page": "/a", "time": "2027-01-13T{hour}:00:00Z", {count}}}\n' for hour in (10, 11)),
                {"/a": 8},
            )
            for count in ('"visits": 4', '"metrics": {"views": 4}')
        ),
    ],
)
def test_layout_is_inferred(totals, content, expected):
    """Each export gives its expected totals without any flag."""
    assert totals(content) == expected


@pytest.mark.parametrize(
    "content",
    [
        "Date + hour (YYYYMMDDHH),Views\n2027011309,1\n2027011310,2",
        "# 20270113-20270114\n\nHour Index,Pageviews\n9,1\n10,2",
        "year,month,day,hour,views\n2027,1,13,9,1\n2027,1,13,10,2",
        '{"date": "2027-01-13", "hour": 9, "views": 1}\n{"date": "2027-01-13", "hour": 10, "views": 2}',
        "time;views\nJan 13th, 2027, 9:00 AM;1\nWed, 13 Jan 2027 10:00:00 GMT;2",
        "Date,Hour,Views\n20270113,09,1\n20270113,10,2",
        "Date,Time,Views\n13.01.2027,09:00:00,1\n13.01.2027,10:00:00,2",
    ],
)
def test_date_and_hour_formats(tmp_path, content):
    """Hours are read whether they are in the date column or in their own."""
    (tmp_path / "hours.csv").write_text(content)
    assert pagecast.read(tmp_path / "hours.csv")["time"].to_list() == [
        datetime(2027, 1, 13, hour, tzinfo=UTC) for hour in (9, 10)
    ]


def test_flags_resolve_ambiguity(totals, tmp_path):
    """The field flags and `date_order` override inference."""
    assert totals("date,visits,users\n2027-01-01,5,4", views_field="Users") == {"(all)": 4}
    assert totals(
        '{"a": {"b": "/x"}, "at": 1798761600, "n": 3}', page_field="a.b", time_field="at", views_field="n"
    ) == {"/x": 3}
    (tmp_path / "days.csv").write_text("date,views\n01/02/2027,1")
    days = [pagecast.read(tmp_path / "days.csv", date_order=order)["time"].dt.date().item() for order in ("dmy", "mdy")]
    assert days == [date(2027, 2, 1), date(2027, 1, 2)]


def test_utc_midnights_keep_dates(tmp_path):
    """Daily counts at midnight UTC keep their dates in a zone west of UTC."""
    (tmp_path / "days.csv").write_text("time,views\n2027-01-13T00:00:00Z,1\n2027-01-14T00:00:00Z,2")
    assert pagecast.read(tmp_path / "days.csv", timezone="America/Denver")["time"].dt.day().to_list() == [13, 14]


@pytest.mark.parametrize("timezone", ["Europe/Berlin", "Pacific/Auckland", "Asia/Kolkata", "America/Denver"])
@pytest.mark.parametrize("file_format", ["csv", "ndjson", "parquet"])
def test_offset_midnights_keep_dates(tmp_path, timezone, file_format):
    """Daily counts at local midnight keep their dates in any zone, across a DST change."""
    days = pl.date_range(date(2027, 3, 27), date(2027, 4, 5), eager=True)  # Two of these zones change their clocks.
    time = days.cast(pl.Datetime).dt.replace_time_zone(timezone)
    table = pl.DataFrame({"time": time if file_format == "parquet" else time.dt.to_string("%+"), "views": 5})
    getattr(table, f"write_{file_format}")(tmp_path / "days")
    for flags in {}, {"timezone": "America/Denver"}:
        times = pagecast.read(tmp_path / "days", **flags)["time"]
        assert times.dt.replace_time_zone(None).to_list() == days.cast(pl.Datetime).to_list()


def test_hourly_offset_timestamps_are_instants(tmp_path):
    """An hourly count at local midnight is an instant, and not a date."""
    (tmp_path / "hours.csv").write_text("time,views\n2027-01-13T00:00:00+01:00,1\n2027-01-13T01:00:00+01:00,2")
    assert pagecast.read(tmp_path / "hours.csv", step="1d")["time"].dt.day().to_list() == [12, 13]


def test_segments_are_filtered(totals):
    """Only the "All Users" rows count, unless the segment column is the page."""
    rows = "1/13/27,All Users,50\n1/13/27,Organic Traffic,20\n1/14/27,All Users,60\n1/14/27,Organic Traffic,30\n"
    assert totals("Day Index,Segment,Pageviews\n" + rows) == {"(all)": 110}
    assert totals("Page,Date,Segment,Pageviews\n" + rows.replace("1/1", "/a,1/1")) == {"/a": 110}
    by_segment = totals("Date,Segment,Pageviews\n" + rows, page_field="Segment")
    assert by_segment == {"All Users": 110, "Organic Traffic": 50}


@pytest.mark.parametrize("separator", "-/.")
def test_year_first_dates_require_date_order(tmp_path, separator):
    """Consecutive two-digit-year dates are refused without `date_order`."""
    path = tmp_path / "days.csv"
    path.write_text("date,views\n27-01-13,1\n27-01-14,2".replace("-", separator))
    with pytest.raises(pagecast.PagecastError, match="could be year first"):
        pagecast.read(path)
    assert pagecast.read(path, date_order="ymd")["time"].dt.date().to_list() == [date(2027, 1, 13), date(2027, 1, 14)]


def test_single_dashed_short_date_is_ambiguous(totals):
    """One date like 27-01-13 is refused, but one with slashes is not."""
    with pytest.raises(pagecast.PagecastError, match="could be year first"):
        totals("date,views\n27-01-13,1")
    assert totals("date,views\n13-01-27,1\n14-01-27,2") == totals("date,views\n13/01/27,3") == {"(all)": 3}


def test_json_string_views_allow_thousands_separators(totals):
    """Views in JSON strings are parsed as in CSV."""
    lines = (f'{{"page": "/", "date": "2027-01-13", "views": "{views}"}}\n' for views in ("1.000", "980", "1.204"))
    assert totals("".join(lines)) == {"/": 3184}


def test_wide_table_in_both_orientations(totals):
    """500 pages are read as columns and as rows."""
    days = [f"2027-01-{day}" for day in range(10, 20)]
    wide = pl.DataFrame({"date": days} | {f"Page, {page}": [page] * 10 for page in range(500)})
    expected = {f"Page, {page}": 10 * page for page in range(500)}
    assert totals(wide.write_csv(quote_style="always")) == expected
    assert totals(wide.transpose(include_header=True, column_names="date").write_csv()) == expected


def create_workbook(*sheets):
    """Return the bytes of an .xlsx file. Each of `sheets` is a list of rows, or a dict of rows by index."""
    file = io.BytesIO()
    with xlsxwriter.Workbook(file, {"default_date_format": "d mmm yyyy"}) as workbook:
        for rows in sheets:
            sheet = workbook.add_worksheet()
            for number, row in rows.items() if isinstance(rows, dict) else enumerate(rows):
                sheet.write_row(number, 0, row)
    return file.getvalue()


def test_workbook_sheet_selection_and_cell_limit(totals):
    """Only the sheets with the best header are read, and an oversized sheet is refused."""
    queries = [["Query", "Clicks"], ["tea", 9]]
    header = ["Date", "Tea", "Milk"]
    january = [["Views in January"], [], header, [date(2027, 1, 13), 1200, 7], ["Total", 1200, 7]]
    assert totals(create_workbook(queries, january, [header, [date(2027, 2, 1), 10, 0]])) == TWO_PAGE_TOTALS
    with pytest.raises(PagecastError, match="over 20,000,000 cells"):
        totals(create_workbook({0: header, 1_000_000: [None] * 16_000 + [1]}))


def test_directory_glob_and_gzip_sources(pagecast, tmp_path):
    """A directory, a glob and gzip on stdin give equal counts, and truncated gzip is an error."""
    directory = tmp_path / "exports" / "old"
    directory.mkdir(parents=True)
    compressed = gzip.compress(b"date,views\n2027-01-13,1200")
    (directory / "a.csv.gz").write_bytes(compressed)
    (directory.parent / "b.csv").write_text("date,views\n2027-01-14,10")
    (directory.parent / "notes.txt").write_text("Exported by hand.")
    expected = pagecast("count", "exports")
    assert [line.split(",")[2] for line in expected.stdout.splitlines()] == ["views", "1200", "10"]
    assert "Skipped: exports/notes.txt" in expected.stderr
    assert pagecast("count", "exports/**/*.csv*", "exports/b.csv").stdout == expected.stdout
    with (directory / "a.csv.gz").open("rb") as stdin:
        assert pagecast("count", "-", "exports/b.csv", stdin=stdin).stdout == expected.stdout
    (directory / "a.csv.gz").write_bytes(compressed[:-5])
    assert "damaged gzip" in pagecast.expect_error("count", "exports/old")


class MockWikimedia(LocalServer):
    """A local mock of the Wikimedia API.

    Attributes:
        requests: The path and user agent of each request received.
    """

    def __init__(self):
        """Create the server, with no requests recorded."""
        super().__init__()
        self.requests = []

    def create_response(self, path, _, request):
        """Return (status, body): 429 for the first request, 404 for the article "Nothing", else three days."""
        self.requests.append((path, request.headers["user-agent"]))
        if len(self.requests) == 1:
            return 429, {}
        days = [{"article": "x", "timestamp": f"202701{day}00", "views": day} for day in (10, 11, 13)]
        return (404, {}) if "Nothing" in path else (200, {"items": days})


def test_wikipedia_source(pagecast):
    """The article is fetched with an encoded path and a user agent, and a 429 is retried."""
    with MockWikimedia() as server:
        output = pagecast("count", "wikipedia:de/AC/DC? 100%", "--wikipedia-url", server.address).stdout
        assert "no views of" in pagecast.expect_error(
            "count", "wikipedia:en/Nothing", "--wikipedia-url", server.address
        )
    assert pl.read_csv(output.encode()).select("page", "views").rows() == [
        ("de/AC/DC?_100%", views) for views in (10, 11, 0, 13)
    ]
    path, agent = server.requests[1]
    assert path.startswith(
        "/api/rest_v1/metrics/pageviews/per-article/de.wikipedia/all-access/user/AC%2FDC%3F_100%25/daily/20150701/20"
    )
    assert agent.startswith("pagecast/")


@pytest.mark.parametrize("as_list", [False, True])
@pytest.mark.parametrize(
    "template",
    [
        '{"proxy": {"path": "/a", "timestamp": 179876160%d000, "method": "%s", "statusCode": %d, "userAgent": "%s"}}',
        '{"time": 179876160%d, "req": {"url": "/a", "method": "%s"}, "res": {"statusCode": %d}, "ua": "%s"}',
        '{"time": 179876160%d, "RequestPath": "/a", "RequestMethod": "%s", "DownstreamStatus": %d,'
        ' "request_User-Agent": "%s"}',
    ],
)
def test_nested_request_fields_are_filtered(totals, template, as_list):
    """The status, method and user agent are found under each log's own keys."""
    requests = [(1, "GET", 200, "x"), (2, "GET", 404, "x"), (3, "POST", 200, "x"), (4, "GET", 200, "Googlebot/2.1")]
    lines = [template % request for request in requests]
    assert totals(f"[{','.join(lines)}]" if as_list else "\n".join(lines)) == {"/a": 1}


def test_non_http_status_is_ignored(totals):
    """A `status` outside a request or response does not filter its record."""
    assert totals('{"page": "/a", "time": 1798761601, "order": {"status": 500}}') == {"/a": 1}


def test_french_clicks_outrank_impressions(totals):
    """The column "Clics" is chosen over "Impressions"."""
    assert totals("Date,Clics,Impressions\n2027-01-13,1200,9000\n2027-01-14,10,900") == SINGLE_SERIES_TOTALS


@pytest.mark.parametrize("separator", " \t")
def test_w3c_log_uses_latest_fields_directive(totals, tmp_path, separator):
    """Each line is parsed by the `#Fields:` line above it, in UTC."""
    lines = [
        "#Version: 1.0",
        "#Fields: date time cs-method cs-uri-stem cs-uri-query cs(Cookie) cs(User-Agent) sc-status",
        '2027-01-13|09:00:01|GET|/a|p=7|"a=1; b=2"|Mozilla/5.0|200',
        "2027-01-13|09:00:02|GET|/a|-|-|Screaming+Frog+SEO+Spider|200",
        "2027-01-13|09:00:03|GET|/a|-|-|Mozilla/5.0|404",
        "2027-01-13|09:00:04|GET|/cut",
        "#Date: 2027-01-13 09:00:05",
        "#Fields: date time sc-status cs-uri",
        "2027-01-13|09:00:06|200|/b?mail=ann",
    ]
    content = "\r\n".join(lines).replace("|", separator)
    assert totals(content, keep="?p") == {"/a?p=7": 1, "/b": 1}
    assert set(pagecast.read(tmp_path / "export", timezone="Asia/Tokyo")["time"].dt.hour()) == {18}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Date,Tea\n2026-11,4\n2026-12,5", "'Date' holds months"),
        ("Month,Views\n2026-11,4\n2026-12,5", "'Month' holds months"),
        ("1,2027-01-13 09:00:01,/a\n2,2027-01-13 09:00:02,/b", "has no header"),
    ],
)
def test_error_message_names_cause(totals, content, message):
    """Monthly counts and a missing header each give a specific error."""
    with pytest.raises(PagecastError, match=message):
        totals(content)
