"""Schema formats and outages, through the `Decoder` and a stub of a Schema Registry. No broker is needed."""

import base64
import io
import json
import random
import socket
from types import SimpleNamespace

import fastavro
import numpy as np
import pytest
from confluent_kafka import KafkaException
from google.protobuf import descriptor_pb2, text_format
from google.type import date_pb2, datetime_pb2

from pagecast.stream.core.errors import ConfigurationError
from pagecast.stream.core.settings import Settings
from pagecast.stream.engines.kafka.decoding import Decoder
from pagecast.stream.engines.kafka.errors import is_transient_error
from tests.processes import LocalServer

NOW_S = 1_798_761_600  # 2027-01-01T00:00:00Z
SCHEMA_MISMATCH = "the record's schema is unknown, or the record does not fit it"
EVENT_TEXT = """
syntax = "proto3";
import "google/type/date.proto";
message Event {
  enum Kind { CLICK = 0; PAGE_VIEW = 1; }
  string page = 1;
  Kind event = 2;
  google.type.Date date = 3;
}
"""
EVENT_DESCRIPTOR = """
name: "event.proto" syntax: "proto3" dependency: "google/type/date.proto"
message_type {
  name: "Event"
  enum_type { name: "Kind" value { name: "CLICK" number: 0 } value { name: "PAGE_VIEW" number: 1 } }
  field { name: "page" number: 1 type: TYPE_STRING label: LABEL_OPTIONAL }
  field { name: "event" number: 2 type: TYPE_ENUM type_name: ".Event.Kind" label: LABEL_OPTIONAL }
  field { name: "date" number: 3 type: TYPE_MESSAGE type_name: ".google.type.Date" label: LABEL_OPTIONAL }
}
"""
EVENT_BASE64 = base64.b64encode(
    text_format.Parse(EVENT_DESCRIPTOR, descriptor_pb2.FileDescriptorProto()).SerializeToString()
).decode()
AVRO_PAGE = {"type": "record", "name": "Page", "namespace": "web", "fields": [{"name": "path", "type": "string"}]}
AVRO_EVENT = {"type": "record", "name": "Event", "fields": [{"name": "properties", "type": "web.Page"}]}


class StubRegistry(LocalServer):
    """Serves `schemas` by id from 1, and by the subject `sID`. It ignores `format=serialized`."""

    def __init__(self, *schemas):
        """Start the server with `schemas`, and without a `failure`."""
        self.schemas = schemas
        self.failure = None
        super().__init__()

    def create_response(self, path, body, request):
        """Return `failure` if it is set, and otherwise the HTTP status and body for the schema that `path` names."""
        if self.failure:
            return self.failure
        segments = path.partition("?")[0].split("/")
        schema_id = int(segments[2][1:] if segments[1] == "subjects" else segments[3])
        if 1 <= schema_id <= len(self.schemas):
            return 200, {"id": schema_id, "version": 1, "subject": f"s{schema_id}", **self.schemas[schema_id - 1]}
        return 404, {"error_code": 40403, "message": "Schema not found"}


def create_schema(schema_type, source, references=None):
    """Return a schema as the registry's API does. `references` maps import names to subjects."""
    listed = [{"name": name, "subject": subject, "version": 1} for name, subject in (references or {}).items()]
    return {"schemaType": schema_type, "schema": source, "references": listed}


def create_decoder(url):
    """Return a `Decoder` that uses the registry at `url`, without retries."""
    return Decoder(SimpleNamespace(registry_settings={"url": url, "max.retries": "0"}), Settings())


def decode_values(decoder, *values):
    """Decode `values`, and return the page, time and reason of each."""
    return (
        decoder.decode_values(values, np.arange(len(values)), lambda _: NOW_S).select("page", "time", "reason").rows()
    )


def encode_protobuf(schema_id, fields):
    """Return a framed message of the schema's first type. `fields` maps numbers to small ints or short bytes."""
    payload = b"".join(
        bytes([number << 3, value]) if isinstance(value, int) else bytes([number << 3 | 2, len(value)]) + value
        for number, value in fields.items()
    )
    return schema_id.to_bytes(5) + b"\0" + payload


def encode_avro(schema_id, schema, record):
    """Return `record` as Avro in the registry's wire format."""
    buffer = io.BytesIO()
    fastavro.schemaless_writer(buffer, schema, record)
    return schema_id.to_bytes(5) + buffer.getvalue()


def assert_retried(decoder):
    """Assert that `decoder` raises a transient error, so that the task retries the batch."""
    with pytest.raises(KafkaException, match="schema registry does not answer") as caught:
        decode_values(decoder, encode_protobuf(1, {1: b"/a", 2: 1}))
    assert is_transient_error(caught.value)


def test_refused_connection_is_retried():
    with socket.socket() as bound_socket:  # It does not listen, so connections are refused.
        bound_socket.bind(("127.0.0.1", 0))
        assert_retried(create_decoder(f"http://127.0.0.1:{bound_socket.getsockname()[1]}"))


@pytest.mark.parametrize("failure", [(503, {"error_code": 50001}), (429, {}), (404, "no route"), (200, "starting")])
def test_failed_reply_is_retried_and_not_cached(failure):
    with StubRegistry(create_schema("PROTOBUF", EVENT_BASE64)) as registry:
        decoder = create_decoder(registry.address)
        registry.failure = failure
        assert_retried(decoder)
        registry.failure = None
        assert decode_values(decoder, encode_protobuf(1, {1: b"/a", 2: 1})) == [("/a", NOW_S, None)]


def test_refused_credentials_are_fatal():
    with StubRegistry() as registry, pytest.raises(ConfigurationError, match="credentials"):
        registry.failure = 401, {"error_code": 401}
        decode_values(create_decoder(registry.address), encode_protobuf(1, {}))


@pytest.mark.parametrize("source", [EVENT_TEXT, EVENT_BASE64], ids=["text", "serialized"])
def test_protobuf_with_an_enum_and_a_google_type_import(source):
    day = date_pb2.Date(year=2026, month=12, day=31).SerializeToString()
    values = [encode_protobuf(1, fields) for fields in ({1: b"/a", 2: 1, 3: day}, {1: b"/b"}, {1: b"/c", 2: 9})]
    with StubRegistry(create_schema("PROTOBUF", source)) as registry:
        assert decode_values(create_decoder(registry.address), *values) == [
            ("/a", NOW_S - 86_400, None),
            ("/b", NOW_S, "not a page view"),
            ("/c", NOW_S, "not a page view"),
        ]


def test_protobuf_text_with_references_and_prefixed_enums():
    common = """syntax = "proto3"; package web;
        enum EventType { EVENT_TYPE_UNSPECIFIED = 0; EVENT_TYPE_VIEW = 1; EVENT_TYPE_CLICK = 2; }"""
    event = """syntax = "proto3";
        import "web/common.proto"; import "google/type/datetime.proto"; import "confluent/meta.proto";
        message Event {
          string page = 1 [(confluent.field_meta).doc = "The path."];
          web.EventType event_type = 2;
          google.type.DateTime time = 3;
        }"""
    time = datetime_pb2.DateTime(year=2027, month=1, day=1, hours=2, time_zone={"id": "Europe/Berlin"})
    fields = [{1: b"/a"}, {1: b"/b", 2: 1, 3: time.SerializeToString()}, {1: b"/c", 2: 2}]
    schemas = create_schema("PROTOBUF", event, {"web/common.proto": "s2"}), create_schema("PROTOBUF", common)
    with StubRegistry(*schemas) as registry:
        assert decode_values(create_decoder(registry.address), *(encode_protobuf(1, entry) for entry in fields)) == [
            ("/a", NOW_S, None),
            ("/b", NOW_S + 3600, None),
            ("/c", NOW_S, "not a page view"),
        ]


@pytest.mark.parametrize(
    "schema",
    [
        create_schema("PROTOBUF", "message {"),
        create_schema("PROTOBUF", 'syntax = "proto3"; import "google/type/missing.proto";'),
        create_schema("PROTOBUF", "AAAA"),
        create_schema("AVRO", '{"type": "missing"}'),
    ],
)
def test_invalid_schema_rejects_only_its_records(schema, caplog):
    with StubRegistry(schema, create_schema("PROTOBUF", EVENT_BASE64)) as registry:
        decoder = create_decoder(registry.address)
        for _ in range(2):
            values = [encode_protobuf(schema_id, {1: b"/a", 2: 1}) for schema_id in (1, 2)]
            assert [reason for _, _, reason in decode_values(decoder, *values)] == [SCHEMA_MISMATCH, None]
    assert caplog.text.count("Schema 1 is invalid") == 1


def test_mutated_values_affect_no_other_record():
    schemas = [
        create_schema("PROTOBUF", EVENT_BASE64),
        create_schema("AVRO", json.dumps(AVRO_EVENT), {"web.Page": "s4"}),
        create_schema("JSON", "{}"),
        create_schema("AVRO", json.dumps(AVRO_PAGE)),
    ]
    valid_values = [
        encode_protobuf(1, {1: b"/a", 2: 1}),
        encode_avro(2, AVRO_PAGE, {"path": "/a"}),  # A record of one record has the encoding of the inner one.
        (3).to_bytes(5) + b'{"page": "/a"}',
    ]
    generator = random.Random(0)
    with StubRegistry(*schemas) as registry:
        decoder = create_decoder(registry.address)
        for _ in range(10):
            mutated_values = [b"\0" + generator.randbytes(9)]
            for value in valid_values * 30:
                index = generator.randrange(5, len(value))
                suffix = value[index + generator.choice([0, 1, 99]) :]
                mutated_values.append(value[:index] + generator.randbytes(generator.choice([1, 9])) + suffix)
            results = decode_values(decoder, *mutated_values, *valid_values)
            assert results[0][2] == SCHEMA_MISMATCH
            assert results[len(mutated_values) :] == [("/a", NOW_S, None)] * 3
