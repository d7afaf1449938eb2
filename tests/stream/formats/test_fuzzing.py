"""Long-lived decoders, driven through sequences of batches of malformed records.

`FUZZ_EXAMPLES=2000 pytest tests/stream/formats/test_fuzzing.py` runs a longer search, with a random seed.
"""

import json
import os
from itertools import count
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from pagecast import PagecastError
from pagecast.stream.core.buckets import Buckets
from pagecast.stream.core.outputs import Outputs
from pagecast.stream.core.reasons import FILTER_REASONS
from pagecast.stream.core.records import IS_REJECTED, IS_VIEW, RECORD_SCHEMA
from pagecast.stream.core.settings import Settings
from pagecast.stream.counting.step import CountStep
from pagecast.stream.engines.faust import relay
from pagecast.stream.engines.kafka import wire
from pagecast.stream.engines.kafka.decoding import Decoder
from pagecast.stream.formats import parser as parser_module
from pagecast.stream.formats.json_fields import ABSENT, DECODE_ERRORS, FieldExtractor
from pagecast.stream.formats.parser import Parser
from pagecast.stream.sources.deduplication import Fingerprint

NOW_S = 1_798_761_600  # 2027-01-01T00:00:00Z
RESULT_COLUMNS = ["page", "time", "views", "is_count", "is_mark", "reason"]
BERLIN = Settings(timezone="Europe/Berlin")
fuzz_settings = settings(
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", 15)),
    derandomize="FUZZ_EXAMPLES" not in os.environ,
    database=None,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)


def encode_json(**fields):
    """Return `fields` as the bytes of a JSON object."""
    return json.dumps(fields).encode()


def encode_object(pairs):
    """Return a JSON object from (key, value) pairs of bytes, without escaping or validation."""
    return b"{" + b",".join(b'"%s":%s' % pair for pair in pairs) + b"}"


def create_wide_record(key_count, prefix="key"):
    """Return a valid JSON event with `key_count` extra keys, whose names begin with `prefix`."""
    return encode_json(**{f"{prefix}{index}": index for index in range(key_count)}, page="/wide", time=NOW_S)


ACCESS_LINE = b'192.0.2.1 - - [01/Jan/2027:00:00:00 +0000] "GET /log HTTP/1.1" 200 5 "-" "Mozilla/5.0"'
SNOWPLOW_CELLS = {3: b"2027-01-01 00:00:00.000", 5: b"page_view", 35: b"/snowplow", 77: b"Mozilla/5.0"}
SNOWPLOW_LINE = b"\t".join(SNOWPLOW_CELLS.get(index, b"") for index in range(131))
# Each valid record, and its page, time, views and reason in Europe/Berlin.
VALID_JSON = {
    encode_json(page="/a", time=NOW_S): ("/a", NOW_S, 1, None),
    encode_json(page="/b", time="2027-01-01 01:00:00", views=7): ("/b", NOW_S, 7, None),
    encode_json(page_urlpath="/c", derived_tstamp="2027-01-01 00:00:00"): ("/c", NOW_S, 1, None),
    encode_json(properties={"path": "/d"}, type="page", timestamp=NOW_S * 1000): ("/d", NOW_S, 1, None),
    encode_json(page="/e", time=NOW_S, context={"ua": "Googlebot/2.1"}): ("/e", NOW_S, 1, "a bot"),
    encode_json(request="POST /f HTTP/1.1", status=200, ts=NOW_S): ("/f", NOW_S, 1, "not a GET request"),
    b'{"page": "/g", "time": "2027-01-01T00:00:00Z", "referrer": "caf\xe9"}': ("/g", NOW_S, 1, None),
}
VALID_LINES = {ACCESS_LINE: ("/log", NOW_S, 1, None), SNOWPLOW_LINE: ("/snowplow", NOW_S, 1, None)}
VALID_VALUES = VALID_JSON | VALID_LINES

KEYS = b"""page Page p_a_g_e path url label request properties context ua user_agent time timestamp ts date ds
    derived_tstamp views pageviews count visits value y event type status method http complete_through referrer other
    p\\u0061ge \\u0000 \\ud800 \\" caf\xe9 field_0""".split()
TEXTS = [
    *b"""/a /a/ /a?b=c (site) (other) caf\xe9 \\ud800 \\u0000 \\n page_view click track GET Googlebot 404 nan inf 1e999
    1.000 1,204 12.5 -1 01/02/2027 13/01/2027 01/13/2027 27-01-13 01.13.2027 99/99/99 2027013109 20270230 2027-01-01
    0000-00-00 9999-12-31T23:59:59Z +262143-01-01 2027-01-01T00:00:60Z 2027-01-01T00:00:00+99:99 /u/ann@example.org
    2027-01-01T00:00:00+01:00 -9223372036854775808
    \\u0661/\\u0662/\\u0662\\u0660 \\u0661.\\u0662.\\u0662\\u0660""".split(),
    *(b"", b"GET /a HTTP/1.1", b"2027-03-28 02:30:00", b"01/Jan/2027:00:00:00 +0000", b"/" + b"x" * 5000),
]
LITERALS = [
    *b"null true false 0 -1 1.5 200 1e308 -1e308 1e999 1798761600 2027013109 20270101 NaN [] {}".split(),
    *(b"9" * length for length in (19, 20, 40, 400, 5000)),
    *(b"[" * depth + b"]" * depth for depth in (150, 250, 20_000)),
    b'{"page":' * 150 + b"1" + b"}" * 150,
]
SCALARS = [*LITERALS, *(b'"%s"' % text for text in TEXTS)]
FRAGMENTS = [*(bytes([code]) for code in b'"\\,\t\n\r[]{}:?# 9\0\xff'), b"", b"\xed\xa0\x80", b"\xef\xbb\xbf", *TEXTS]

keys = st.sampled_from([b"", *KEYS])
scalars = st.sampled_from(LITERALS) | st.sampled_from(TEXTS).map(lambda text: b'"%s"' % text)
json_values = st.recursive(
    scalars,
    lambda inner: (
        st.lists(st.tuples(keys, inner), max_size=3).map(encode_object) | inner.map(lambda item: b"[%s]" % item)
    ),
    max_leaves=4,
)
json_objects = st.builds(
    lambda base, pairs: encode_object(base + pairs),
    st.sampled_from([[], [(b"page", b'"/z"'), (b"time", b"%d" % NOW_S)]]),
    st.lists(st.tuples(keys, scalars | json_values), max_size=4),
)
wide_records = st.builds(create_wide_record, st.sampled_from([299, 300, 490, 600]), st.sampled_from(["a", "b"]))
registry_frames = st.binary(max_size=12).map(lambda payload: b"\0" + payload)


@st.composite
def draw_mutation(draw, samples):
    """Draw one of `samples` with up to three ranges of bytes replaced."""
    value = draw(st.sampled_from(samples))
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(value)))
        value = value[:start] + draw(st.sampled_from(FRAGMENTS)) + value[start + draw(st.sampled_from([0, 1, 9, 26])) :]
    return value


def create_batches(valid_values):
    """Return a strategy for sequences of batches, which mix `valid_values` with malformed values."""
    malformed = json_objects | wide_records | registry_frames | scalars | draw_mutation(list(VALID_VALUES))
    value = st.one_of(st.sampled_from(valid_values), draw_mutation(valid_values), json_objects, malformed)
    return st.lists(st.lists(value, min_size=1, max_size=8), min_size=2, max_size=4)


def create_decoder():
    """Return a Kafka decoder for Europe/Berlin, without a schema registry."""
    return Decoder(SimpleNamespace(registry_settings=None), BERLIN)


def decode_values(decoder, values):
    """Return the records of Kafka `values`, with offsets from 0 and the broker timestamp `NOW_S`."""
    return decoder.decode_values(values, np.arange(len(values)), lambda _: NOW_S)


def check_downstream(step, records):
    """Count and encode `records` as the engines do, and check that each is counted, filtered or rejected."""
    assert records.schema == RECORD_SCHEMA
    counts_before = step.record_counts.copy()
    count_batch, rejected = step.count_records(records, 0, 1, NOW_S * 1000)
    record_counts = step.record_counts - counts_before
    filtered_count = sum(record_counts[reason] for reason in FILTER_REASONS)
    mark_positions = set(records.filter("is_mark")["position"])  # A mark is not counted as a record.
    rejected_count = sum(record.source["offsets"][0] not in mark_positions for record in rejected)
    read_count = len(records.filter(pl.col("records") > 0))
    assert read_count == record_counts["read"] == count_batch.counts["records"].sum() + filtered_count + rejected_count
    assert list(wire.encode_count_batch(count_batch)) and list(
        relay.encode_relay_records(records, 0, 1, 0, NOW_S * 1000)
    )
    assert len([json.loads(value) for _, _, value in Outputs(rejected=rejected).encode_records()]) == len(rejected)
    json.dumps(step.export_state())
    Fingerprint().add_records(records)


def create_count_step():
    """Return a count step with 5-minute buckets in Europe/Berlin."""
    return CountStep(Buckets(300, "Europe/Berlin"), 30, {"topic": "views", "partition": 0})


@fuzz_settings
@given(create_batches(list(VALID_VALUES)))
def test_kafka_result_depends_only_on_the_record(batches):
    """A long-lived decoder gives each value the same record as a new decoder does."""
    decoder = create_decoder()
    step = create_count_step()
    for values in [*batches, [None, b"", *VALID_VALUES]]:
        records = decode_values(decoder, values)
        assert records["position"].to_list() == list(range(len(values)))
        check_downstream(step, records)
        for index, value in enumerate(values):
            if value in VALID_VALUES:
                assert records.select("page", "time", "views", "reason").row(index) == VALID_VALUES[value]
            else:
                expected = decode_values(create_decoder(), [value])
                assert records.select(RESULT_COLUMNS).row(index) == expected.select(RESULT_COLUMNS).row(0), value


@fuzz_settings
@given(create_batches(list(VALID_JSON)))
def test_cached_struct_equals_the_generic_decoder(batches):
    """The cached struct extracts the same fields as `_extract_record`."""
    extractor = FieldExtractor({})
    for batch in batches:
        values = [value for value in batch if len(value) < 20_000]
        fields = extractor.extract_fields(values)
        for index, value in enumerate(values):
            try:
                expected = {name: choice[2] for name, choice in extractor._extract_record(value).items()}
            except DECODE_ERRORS:
                assert index in fields.invalid_indexes
            else:
                actual = {name: column[index] for name, column in fields.columns.items() if column[index] is not ABSENT}
                assert actual == expected


# Each format's header, and its valid lines with their results.
FILE_FORMATS = {
    "json": (b"", VALID_JSON),
    "json_series": (b"", {encode_json(date="01.01.2027", views="1.204"): ("(all)", NOW_S - 3600, 1204, None)}),
    "access": (b"", {ACCESS_LINE: VALID_LINES[ACCESS_LINE]}),
    "snowplow": (b"", {SNOWPLOW_LINE: VALID_LINES[SNOWPLOW_LINE]}),
    "w3c": (b"#Fields: date time cs-uri-stem sc-status\n", {b"2027-01-01 00:00:00 /w 200": ("/w", NOW_S, 1, None)}),
    "csv": (b"page,time,views\n", {b"/csv,13/12/2026,5": ("/csv", NOW_S - 19 * 86_400 - 3600, 5, None)}),
}


@pytest.mark.parametrize("format_name", FILE_FORMATS)
@fuzz_settings
@given(data=st.data())
def test_followed_file_survives_malformed_lines(format_name, data):
    """Malformed lines in a followed file affect no valid line, and raise no error."""
    header, valid_lines = FILE_FORMATS[format_name]
    parser = Parser("file", BERLIN, defer_inference=False)
    step = create_count_step()
    content = header + b"".join(line + b"\n" for line in valid_lines) * 3
    assert not len(parser.parse_chunk(content, is_last=False).filter(IS_REJECTED))
    for values in [*data.draw(create_batches(list(valid_lines))), list(valid_lines)]:
        if format_name == "csv":  # A quoted line break, or a header after an empty line, is valid CSV structure.
            values = [value.translate(None, b"\r\n").replace(b'"', b"'") or b"x" for value in values]
            values = [value for value in values if value.strip(b" \t,") and not value.startswith(b"#")] or [b"x"]
        chunk = b"".join(value + b"\n" for value in values)
        lines = dict(zip(count(len(content.splitlines()) + 1), chunk.splitlines()))
        content += chunk
        records = parser.parse_chunk(chunk, is_last=False)
        if len(records):
            check_downstream(step, records)
        results = {row[0]: row[1:] for row in records.select("position", "page", "time", "views", "reason").rows()}
        for number, line in lines.items():
            if line in valid_lines:
                assert results[number] == valid_lines[line]
            elif format_name not in ("csv", "w3c"):  # These have comments.
                assert (number in results) == bool(line.strip()), line
    try:  # After a restart, the malformed lines take part in the detection of the format.
        Parser("file", BERLIN, defer_inference=False).parse_chunk(content, is_last=False)
    except PagecastError:
        assert format_name in ("csv", "json_series")


def test_every_scalar_under_every_key():
    """Every pair of key and scalar gives one record. The random searches reach a given pair only rarely."""
    base = [(b"uri", b'"/z"'), (b"day", b'"2027-01-01"')]
    values = [encode_object([*base, (key, value)]) for key in KEYS for value in SCALARS]
    check_downstream(create_count_step(), decode_values(create_decoder(), values))
    parser = Parser("file", BERLIN, defer_inference=False)
    parser.parse_chunk(b"\n".join([*VALID_JSON, b""]), is_last=False)
    records = parser.parse_chunk(b"\n".join([*values, b""]), is_last=False)
    assert len(records) == len(values)
    check_downstream(create_count_step(), records)


@pytest.mark.parametrize("template", [b"%s,13/12/2026,5\n", b"/a,%s,5\n", b"/a,13/12/2026,%s\n"])
def test_every_scalar_in_every_csv_column(template):
    """No value in any CSV column affects a later valid row."""
    parser = Parser("file", BERLIN, defer_inference=False)
    parser.parse_chunk(b"page,time,views\n/a,13/12/2026,5\n", is_last=False)
    records = parser.parse_chunk(
        b"".join(template % value for value in [*SCALARS, b"x"]) + b"/last,14/12/2026,5\n", False
    )
    assert records.select("page", "views", "reason").row(-1) == ("/last", 5, None)
    check_downstream(create_count_step(), records)


INVALID_LABEL = b'{"event":"click","label":"caf\xe9"}'


@pytest.mark.parametrize("key_count", [298, 300, 600])
def test_invalid_utf8_after_a_wide_record_is_one_rejection(key_count):
    """Invalid UTF-8 rejects only its own record, whether or not the cached struct is full."""
    values = [create_wide_record(key_count), INVALID_LABEL, encode_json(page="/a", time=NOW_S)]
    decoder = Decoder(SimpleNamespace(registry_settings=None), Settings())
    parser = Parser("file", Settings(), defer_inference=False)
    for records in (
        pl.concat(decode_values(decoder, [value]) for value in values),
        pl.concat(parser.parse_chunk(value + b"\n", is_last=False) for value in values),
        Parser("file", Settings(), defer_inference=True).parse_chunk(b"\n".join(values), is_last=True),
    ):
        assert records["reason"].to_list() == [None, "the record is not a JSON object", None]


def test_views_beyond_64_bits_are_rejected_and_encodable():
    """Views outside the 64-bit range are rejected, and their rejections can be encoded."""
    values = [encode_json(page="/a", views=views) for views in (-1e308, -(2**64), 2**64, 1e308, -(10**400))]
    records = decode_values(create_decoder(), values)
    assert len(records.filter(IS_REJECTED)) == len(values)
    check_downstream(create_count_step(), records)


def test_full_key_cache_does_not_hide_fields():
    """Valid records are decoded after the key cache has overflowed."""
    decoder = create_decoder()
    for prefix in "abc":
        decode_values(decoder, [create_wide_record(450, prefix)] * 120)
    decode_values(decoder, [encode_json(**{"page" + "_" * length: "/x"}) for length in range(1, 40)])
    records = decode_values(decoder, list(VALID_VALUES))
    assert records.select("page", "time", "views", "reason").rows() == list(VALID_VALUES.values())


@pytest.mark.parametrize(
    "fields",
    [
        {"time": "01/02/2027"},
        {"time": "27-01-13"},
        {"time": NOW_S, "views": "1.000"},
        {"time": NOW_S, "views": -1, "pageviews": -2},
        {"time": NOW_S, "views": 10**400},
    ],
)
def test_ambiguous_line_is_rejected_before_and_after_restart(fields):
    """A followed file rejects the same line whether it is read in chunks or at once."""
    valid_lines = b"".join(encode_json(page="/a", time=NOW_S + second) + b"\n" for second in range(3))
    chunks = [valid_lines, encode_json(page="/b", **fields) + b"\n", valid_lines]
    parser = Parser("file", Settings(), defer_inference=False)
    followed = pl.concat(parser.parse_chunk(chunk, is_last=False) for chunk in chunks)
    restarted = Parser("file", Settings(), defer_inference=False).parse_chunk(b"".join(chunks), is_last=False)
    for records in followed, restarted:
        assert records.filter(IS_VIEW)["page"].to_list() == ["/a"] * 6
        assert records.filter(IS_REJECTED)["page"].to_list() == ["/b"]


def test_followed_file_with_only_ambiguous_dates_is_refused():
    """The error for a followed file without a readable date names `--date-order`."""
    with pytest.raises(PagecastError, match="--date-order"):
        Parser("file", Settings(), defer_inference=False).parse_chunk(
            b"page,time,views\n/a,01/02/2027,5\n", is_last=False
        )


def test_oversized_line_in_followed_file_is_rejected(monkeypatch):
    """A line over `MAX_LINE_BYTES` is one rejection, and parsing continues."""
    monkeypatch.setattr(parser_module, "MAX_LINE_BYTES", 3_000_000)
    parser = Parser("file", Settings(), defer_inference=False)
    chunks = [ACCESS_LINE + b"\n", *[b"\0" * 2_000_000] * 4, b"\n" + ACCESS_LINE + b"\n"]
    records = pl.concat(parser.parse_chunk(chunk, is_last=False) for chunk in chunks)
    assert records["reason"].to_list() == [None, "the record is longer than 1000000 bytes", None]
