"""CSV variants, locale formats, and the errors for unreadable tables."""

import gzip
import os
import sys
import threading

import polars as pl
import pytest

from pagecast import PagecastError
from pagecast.offline.input import OfflineInput
from pagecast.stream.core.records import IS_VIEW
from pagecast.stream.core.settings import Settings
from pagecast.stream.formats.events import read_event_file
from pagecast.stream.sources import readers
from pagecast.stream.sources.finite import FiniteInput

CANONICAL_CSV = "page,time,views\n/a,2026-01-12,1204\n/a,2026-01-13,0\n/é,2026-01-13,\n"


@pytest.fixture
def read_counts(tmp_path):
    """Return a function that reads a file's content as rows of counts."""

    def write_and_read(content, name="views.csv", timezone="UTC"):
        """Write `content` (text or bytes) to the file `name`, and return its (page, time, views) rows."""
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        offline_input = OfflineInput.from_sources([str(tmp_path / name)], Settings(timezone=timezone), infer_step=True)
        return offline_input.build_count_table().rows()

    return write_and_read


@pytest.mark.parametrize(
    "content",
    [
        CANONICAL_CSV.replace(",", ";"),
        CANONICAL_CSV.replace(",", "\t"),
        CANONICAL_CSV.replace(",", ", "),
        CANONICAL_CSV.replace("\n", "\r\n"),
        CANONICAL_CSV.replace("\n", "\n,,\n\n"),
        CANONICAL_CSV.removesuffix("\n"),
        "\ufeff" + CANONICAL_CSV,
        CANONICAL_CSV.encode("utf-16"),
        gzip.compress(CANONICAL_CSV.encode()),
        CANONICAL_CSV.replace("\n", "\r"),
        CANONICAL_CSV + "Total,,1204\n",
        CANONICAL_CSV + "Total,2026-01-12,1204\n",
        CANONICAL_CSV.replace("views\n", "views\n,,1204,Grand total\n"),
        CANONICAL_CSV.replace("1204\n", "1204\n# the next export\nPage,Time,Views\n"),
        CANONICAL_CSV + "\npage,date,users\n/a,2026-01-12,9\n",
        "Exported,2026-02-01\nReport,Pages\n" + CANONICAL_CSV,
        CANONICAL_CSV.replace("page,time,views", "Seite,Datum,Aufrufe"),
        CANONICAL_CSV.replace("page,time,views", "wo,wann,views"),
        "Views by page, January\n\n" + CANONICAL_CSV,
        CANONICAL_CSV.replace("page,time,views", "Page,DATE,Page Views"),
        CANONICAL_CSV.replace("1204", '"1,204"'),
        CANONICAL_CSV.replace("1204", "1204.0"),
        CANONICAL_CSV.replace(",", ";").replace("1204", "1.204"),
        CANONICAL_CSV.replace("2026-01-12", "12.01.2026").replace("2026-01-13", "13.01.2026"),
        CANONICAL_CSV.replace("2026-01-12", "1/12/26").replace("2026-01-13", "1/13/26"),
        CANONICAL_CSV.replace("2026-01-12", "12/01/2026").replace("2026-01-13", "13/01/2026"),
        CANONICAL_CSV.replace("2026-01-12", "01.12.2026").replace("2026-01-13", "01.13.2026"),
        CANONICAL_CSV.replace("2026-01-", "202601"),
        CANONICAL_CSV.replace("2026-01-12", '"Jan 12, 2026"').replace("2026-01-13", "1768262400000"),
        CANONICAL_CSV.replace("1204", "1200\n/a,2026-01-12T00:00:00Z,4"),
    ],
)
def test_csv_variants_equal_canonical_counts(read_counts, content):
    """Separators, encodings, titles, totals and locale formats do not affect the counts."""
    assert [views for _, _, views in read_counts(CANONICAL_CSV)] == [1204, 0, None]
    assert read_counts(content) == read_counts(CANONICAL_CSV)


def test_formats_and_chunk_sizes_agree(read_counts, tmp_path, monkeypatch):
    """Parquet, JSON Lines and 20-byte chunks give the same counts as CSV."""
    expected = read_counts(CANONICAL_CSV)
    table = pl.read_csv(CANONICAL_CSV.encode(), try_parse_dates=True)
    table.write_parquet(tmp_path / "saved")
    assert read_counts((tmp_path / "saved").read_bytes(), "views.parquet") == expected
    monkeypatch.setattr(readers, "CHUNK_BYTES", 20)
    assert read_counts(table.write_ndjson(), "views.jsonl") == read_counts(CANONICAL_CSV) == expected


def test_repeated_dst_hour_is_resolved(read_counts):
    """Counts and raw events without an offset are assigned to the right occurrence of the hour."""
    rows = "".join(f"/,2026-10-25 {hour:02}:00,{views}\n" for views, hour in enumerate([0, 1, 2, 2, 3, 4]))
    assert [views for _, _, views in read_counts("page,time,views\n" + rows, timezone="Europe/Berlin")] == [
        0,
        1,
        2,
        3,
        4,
        5,
    ]
    rows = "".join(
        f"/,2026-10-25 {time_of_day}:07\n" for time_of_day in ("01:50", "02:10", "02:50", "02:05", "02:40", "02:55")
    )
    by_hour = (
        pl.DataFrame(read_counts("page,time\n" + rows, timezone="Europe/Berlin"), orient="row")
        .to_series(1)
        .dt.truncate("1h")
    )
    assert by_hour.rle().struct["len"].to_list() == [1, 2, 3]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no records"),
        ("page,time,views\n", "no records"),
        ("page,views\n/a,1\n", "no time column"),
        ("page,time,views\n/a,01/02/2027,1\n/a,01/03/2027,1\n", "day or month first. Specify --date-order"),
        ("page,time,views\n/a,soon,1\n", "the time is missing or unreadable"),
        ("page,time,n\n/a,2027-01-01,5\n/a,2027-01-02,5\n/a,2027-01-03,5\n", "no views column"),
        ("page,time,views\n" + "".join(f"/a,2027-0{month}-01,5\n" for month in range(1, 8)), "30 days apart"),
        (b"PAR1 and no more", "not readable Parquet"),
        (bytes(range(256)), "not traffic that pagecast can read"),
        (gzip.compress(CANONICAL_CSV.encode())[:-9], "damaged gzip"),
        ("date,visits,users\n2027-01-01,5,4\n", "could be 'visits' or 'users'. Specify one with --views-field"),
        ("date,views,page views\n2027-01-01,5,4\n", "--views-field"),
        ("start,end,views\n2027-01-01,2027-01-02,4\n", "--time-field"),
        ("date,land,device,views\n2027-01-01,de,pc,4\n2027-01-01,fr,tv,4\n", "--page-field"),
        ("day,views\n1,5\n2,6\n", "numbers such as 1, and not dates"),
        ("time,value\n2014.083,5\n2014.167,6\n", "numbers such as 2014.083, and not dates"),
        ("ds,y\n2027-01-01,9.591\n2027-01-02,8.520\n", "decimals or thousands"),
        ("page,date,n\n/a,2027-01-01,5\n", "no views column"),
        ('{"page": "/a", "date": "2027-01-01", "n": 5}\n', "no views column"),
        ("time,user,wait_ms\n1798761601,7,300\n1798761602,8,200\n", "no page column"),
        ('[{"date": "2027-01-01", "views": 1}', "neither one JSON document nor JSON Lines"),
        ('{"where": "/a", "time": 1798761600}\n', "--page-field"),
    ],
)
def test_unreadable_file_error_message(read_counts, content, message):
    """Each unreadable file raises an error that names its cause."""
    with pytest.raises(PagecastError, match=message):
        read_counts(content)


@pytest.mark.parametrize(
    ("name", "valid_line", "invalid_lines"),
    [
        (
            "a.csv",
            "/a,2027-01-01,1",
            ['"/a,2027-01-01,1', "/a,2027-01-01,-1", "/a,2027-01-01,x", ",2027-01-01,1", "/a"],
        ),
        (
            "a.jsonl",
            '{"page": "/a", "time": "2027-01-01", "views": 1}',
            ['{"page": "/a', "7", '{"page": "(site)", "time": 1798761600}', '{"page": "/a", "time": 1, "views": [1]}'],
        ),
    ],
)
def test_invalid_record_does_not_affect_valid_records(tmp_path, name, valid_line, invalid_lines):
    """Each invalid line is rejected at its own position, and the lines around it are counted."""
    header = "page,time,views" if name == "a.csv" else ""
    (tmp_path / name).write_text(
        "\n".join(
            [header, valid_line, *(line for invalid_line in invalid_lines for line in (invalid_line, valid_line))]
        )
    )
    records = FiniteInput.from_paths([str(tmp_path / name)], Settings()).records
    assert records.drop_nulls("reason")["position"].to_list() == [3 + 2 * index for index in range(len(invalid_lines))]
    assert records.filter(pl.col("reason").is_null(), pl.col("records") > 0)["views"].to_list() == [1] * (
        len(invalid_lines) + 1
    )


def test_raw_event_query_is_stripped(read_counts):
    """A raw event's query string and fragment are not part of its page."""
    assert [
        (page, views) for page, _, views in read_counts("page,time\n/a?user=ann,1798761601\n/a#top,1798761602\n")
    ] == [("/a", 2)]


def test_slow_pipe_defers_inference(monkeypatch):
    """The best table of a pipe is chosen even if it arrives after another."""
    read_fd, write_fd = os.pipe()
    monkeypatch.setattr(sys, "stdin", open(read_fd, closefd=False))  # noqa: SIM115
    pipe = readers.StdinSource(Settings(), follow=False)
    os.write(write_fd, b"date,users\n2027-01-13,1\n")

    def write_second_table():
        """Write the table of views to the pipe, and close it."""
        os.write(write_fd, b"\ndate,views\n2027-01-13,9\n")
        os.close(write_fd)

    threading.Timer(0.2, write_second_table).start()
    assert pipe.read_all().filter(IS_VIEW)["views"].to_list() == [9]
    os.close(read_fd)


def test_pipe_read_error_is_not_an_end_of_input(monkeypatch):
    """Reading a pipe's write end fails with EBADF."""
    read_fd, write_fd = os.pipe()
    monkeypatch.setattr(sys, "stdin", open(write_fd, closefd=False))  # noqa: SIM115
    with pytest.raises(PagecastError, match="Standard input cannot be read to its end"):
        readers.StdinSource(Settings(), follow=False).read_all()
    os.close(read_fd)
    os.close(write_fd)


def test_ambiguous_event_dates_are_refused(tmp_path):
    """An events file may have neither serial dates nor an ambiguous date order."""
    for start, message in ("46035", "needs a name, a date"), ("01/02/2027", "several orders. Write them like"):
        (tmp_path / "events.csv").write_text(f"name,start\nSale,{start}\n")
        with pytest.raises(PagecastError, match=message):
            read_event_file(tmp_path / "events.csv", "UTC")


def test_locale_format_persists_across_chunks(read_counts, monkeypatch):
    """Small chunks give the same dates and numbers as the whole file."""
    days = pl.date_range(pl.date(2026, 1, 1), pl.date(2026, 2, 9), eager=True)
    rows = "".join(f'/,{day:%d/%m/%Y},"{1000 if day.day < 9 else 900:,}"\n' for day in days)
    expected = read_counts("page,time,views\n" + rows)
    monkeypatch.setattr(readers, "CHUNK_BYTES", 50)
    assert read_counts("page,time,views\n" + rows) == expected
    assert [time.date() for _, time, _ in expected] == days.to_list()


def test_totals_are_detected_across_chunks(read_counts, monkeypatch):
    """A total is filtered even if the rows that it sums are in other chunks."""
    views = {"/a": 10, "/b": 20, "Total": 30}
    rows = "".join(f"{page},2026-01-{day},{views[page]}\n" for page in views for day in range(10, 30))
    monkeypatch.setattr(readers, "CHUNK_BYTES", 200)
    assert {page for page, _, _ in read_counts("page,time,views\n" + rows)} == {"/a", "/b"}


def test_decimals_and_coordinates_are_not_views(read_counts):
    """13.125 beside 12.5 is not 13125, and a click's `y` is not a count."""
    rows = "".join(f"/,2026-01-0{day},{views}\n" for day, views in enumerate(["12.5", "13.125", "15"], 1))
    assert [views for _, _, views in read_counts("page,time,views\n" + rows)] == [None, None, 15]
    assert read_counts('{"page": "/", "time": 1798761601, "x": 100, "y": 340}\n')[0][2] == 1
