"""Avro and Protobuf from confluent-kafka's serializers. The registry is a small stand-in for its REST API."""

import json
import os
import re
from datetime import datetime

import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format, timestamp_pb2

from tests.processes import LocalServer, wait_until
from tests.traffic import DAY, MONDAY, make_count_records

AVRO = {
    "type": "record",
    "name": "Views",
    "fields": [
        {"name": "page", "type": "string"},
        {"name": "time", "type": {"type": "long", "logicalType": "timestamp-millis"}},
        {"name": "views", "type": ["null", "long"]},
        {"name": "visitor", "type": "bytes", "default": ""},
    ],
}
PROTO = """
name: "views.proto" syntax: "proto3" dependency: "google/protobuf/timestamp.proto"
message_type { name: "Unrelated" }
message_type {
  name: "Views"
  field { name: "page" number: 1 type: TYPE_STRING label: LABEL_OPTIONAL }
  field { name: "time" number: 2 type: TYPE_MESSAGE type_name: ".google.protobuf.Timestamp" label: LABEL_OPTIONAL }
  field { name: "views" number: 3 type: TYPE_INT64 label: LABEL_OPTIONAL }
}
"""


class Registry(LocalServer):
    """A stand-in for a Schema Registry that accepts new schemas, and fails while `is_available` is False."""

    def __init__(self):
        """Start the server without schemas."""
        self.schemas = []
        self.is_available = True
        super().__init__()

    def create_response(self, path, body, request):
        """Register the schema in `body`, or look up the id in `path`. Return the HTTP status and JSON body."""
        if not self.is_available:
            return 503, {"error_code": 50001, "message": "down"}
        if body:
            self.schemas.append(body)
            return 200, {"id": len(self.schemas), "version": 1, "subject": "views", **body}
        id_match = re.match(r"/schemas/ids/(\d+)", path)
        if id_match and int(id_match[1]) <= len(self.schemas):
            return 200, self.schemas[int(id_match[1]) - 1]
        return 404, {"error_code": 40403, "message": "not found"}


def create_encoders(registry):
    """Return functions that encode a record as Avro, as Protobuf and as plain JSON, using `registry`."""
    client = SchemaRegistryClient({"url": registry.address})
    context = SerializationContext("views", MessageField.VALUE)
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(timestamp_pb2.DESCRIPTOR.serialized_pb)
    pool.Add(text_format.Parse(PROTO, descriptor_pb2.FileDescriptorProto()))
    message = message_factory.GetMessageClass(pool.FindMessageTypeByName("Views"))
    avro = AvroSerializer(client, json.dumps(AVRO))
    protobuf = ProtobufSerializer(message, client)
    return [
        lambda record: avro(record | {"time": datetime.fromisoformat(record["time"]), "visitor": b"\xff"}, context),
        lambda record: protobuf(message(**record | {"time": datetime.fromisoformat(record["time"])}), context),
        lambda record: json.dumps(record).encode(),
    ]


@pytest.mark.parametrize("engine", ["kafka"])
def test_mixed_formats_are_counted_after_registry_outage(deployment):
    records = make_count_records({"/a": [50] * 20, "/b": [0, 0, 3, 0] * 5}, DAY)
    with Registry() as registry:
        encoders = create_encoders(registry)
        values = [encoders[index % 3](record) for index, record in enumerate(records)]
        deployment.create_topic(1).send_records([*values, b"\0\0\0\0\x63unknown schema", values[0][:8]])
        deployment.send_complete_through(MONDAY + 20 * DAY)
        registry.is_available = False
        settings = {
            "PAGECAST_KAFKA_SCHEMA_REGISTRY_URL": registry.address,
            "PAGECAST_KAFKA_SCHEMA_REGISTRY_MAX_RETRIES": "0",
        }
        worker = deployment.start_worker("--step", "1d", "--publish-every", "1d", env=os.environ | settings)
        wait_until(lambda: "schema registry does not answer" in worker.log())
        registry.is_available = True
        deployment.wait_until_closed(MONDAY + 20 * DAY)
    assert deployment.read_output("forecasts") == deployment.run_embedded(records, "--publish-every", "1d")["forecasts"]
    assert [record["source"]["offsets"][0] for record in deployment.read_output("rejected")] == [40, 41]
