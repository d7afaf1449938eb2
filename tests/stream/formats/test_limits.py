"""Input that exceeds the size limits, and randomly corrupted input."""

import gzip
import json
import resource
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pagecast import PagecastError
from pagecast.stream.core.records import IS_VIEW, RECORD_SCHEMA, count_records_by_reason
from pagecast.stream.core.settings import Settings
from pagecast.stream.formats.parser import Parser
from tests.stream.formats import test_logs as logs
from tests.stream.formats.test_exports import GA4_SNAPSHOT, MATOMO, UNIVERSAL

VALID_LINE = json.dumps({"page": "/", "time": 1798761600}) + "\n"
SAMPLES = [
    *(
        "".join(logs.create_request_lines(line))
        for line in (logs.format_apache_line, logs.format_caddy_line, logs.format_nginx_json_line)
    ),
    *("".join(logs.create_event_lines(line)) for line in (logs.format_segment_line, logs.format_snowplow_line)),
    GA4_SNAPSHOT,
    UNIVERSAL,
    MATOMO,
    'page,date,hour,views\n"/a,b",13.01.2027,9,1.200\n/c,14.01.2027,10,\n',
    'Title,2027-01-13,2027-01-14\n"Tea",1200,10\nTotal,1200,10\n',
    '{"items": [{"article": "a", "timestamp": "2027011300", "views": 1}, {"article": "a", "timestamp": "2027011400"}]}',
    '{"page": "/", "time": "2027-01-13", "views": 1}\n{"complete_through": 1799884800}\n',
]
FRAGMENTS = [
    *(bytes([code]) for code in b'"\\,;\t\n\r[]{}:?#/ -9e.\0\xff'),
    b"",
    b"null",
    b"1e999",
    b"9" * 30,
    b"Total",
]


def limit_memory():
    """Limit the data segment of the calling process to 2 GiB."""
    resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux counts all of a process's memory as data.")
def test_size_limits_hold_within_memory_limit(pagecast):
    """Oversized lines, nesting, pages and horizons are refused or rejected within 2 GiB."""
    Path("bomb.gz").write_bytes(gzip.compress(b"x" * (32 << 20), 1) * 128)
    assert "a line of over 64 MB" in pagecast.expect_error("count", "bomb.gz", preexec_fn=limit_memory)
    Path("deep.json").write_text("[" * 1_000_000)
    assert "nested too deeply" in pagecast.expect_error("count", "deep.json", preexec_fn=limit_memory)
    oversized = [VALID_LINE.replace("/", "/" + "x" * size) for size in (5000, 30_000_000)]
    oversized += [VALID_LINE.replace("}", ', "a": ' + "[" * depth + "]" * depth + "}") for depth in (150, 300, 400_000)]
    Path("views.jsonl").write_text("".join([VALID_LINE, *oversized, VALID_LINE]))
    stderr = pagecast("count", "views.jsonl", preexec_fn=limit_memory).stderr
    assert "3 counted, 0 filtered, 4 rejected" in stderr
    assert all(
        reason in stderr for reason in ("page is longer than 4096", "record is longer than", "more than 200 deep")
    )
    assert "horizon" in pagecast.expect_error(
        "forecast", "views.jsonl", "--horizon", "1000000000", preexec_fn=limit_memory
    )


@settings(max_examples=400, suppress_health_check=list(HealthCheck))
@given(
    st.sampled_from(SAMPLES),
    st.lists(st.tuples(st.integers(0, 999), st.integers(0, 9), st.sampled_from(FRAGMENTS)), max_size=5),
)
def test_corrupted_input_is_parsed_or_refused(sample, mutations):
    """Mutated input gives valid records or a `PagecastError`, and no other exception."""
    data = sample.encode()
    for offset_permille, length, fragment in mutations:
        start = offset_permille * len(data) // 1000
        data = data[:start] + fragment + data[start + length :]
    try:
        records = Parser("file", Settings(), defer_inference=True).parse_chunk(data, is_last=True)
    except PagecastError:
        return
    assert records.schema == RECORD_SCHEMA
    views = records.filter(IS_VIEW)
    assert not views["page"].has_nulls() and not views["time"].has_nulls() and not (views["views"] < 0).any()
    assert not views.filter(~views["is_count"])["page"].str.contains("[?#]").any()
    if sample in SAMPLES[:5] and not records["is_count"].any() and data.startswith(sample[:9].encode()):
        assert count_records_by_reason(records)["read"] == sum(1 for line in data.splitlines() if line.strip())
