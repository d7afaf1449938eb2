"""Protobuf schemas from a Schema Registry, and their messages as JSON objects."""

import base64
import importlib
import io
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from datetime import date, datetime, timedelta, timezone
from functools import cache
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

from confluent_kafka.schema_registry import Schema
from confluent_kafka.schema_registry.serde import SchemaId
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from grpc_tools import protoc  # type: ignore[import-untyped]

# A registry keeps no reference for these imports, since every client has them.
_BUILT_IN_FILE = re.compile(r"(?:google/(?:protobuf|type|api|rpc)|confluent(?:/types?)?)/\w+\.proto")
_BASE64 = re.compile(r"[A-Za-z0-9+/=\s]*")  # The text of a schema has braces or semicolons.
_UNSET_ENUM_VALUE = re.compile(r"(?i)(?:.*_)?(?:unspecified|unknown|undefined|unset|invalid|none|default)")


def create_protobuf_reader(schema: Schema, imports: dict[str, Schema]) -> Callable[[bytes], dict[str, Any]]:
    """Return a function that decodes a value in the registry's wire format.

    Args:
        schema: The writer's schema, as `.proto` text or as a base64 `FileDescriptorProto`.
        imports: Its references by file name, direct or not, each after its own references.

    Raises:
        ValueError: `protoc` cannot compile a schema.
    """
    files: dict[str, Any] = {}
    for name, imported in imports.items():
        if not name.startswith("google/protobuf/"):
            _add_schema(files, name, imported.schema_str or "")
    _add_schema(files, "(root)", schema.schema_str or "")
    pool = descriptor_pool.DescriptorPool()
    for file in files.values():
        pool.AddSerializedFile(file.SerializeToString())
    root = files["(root)"]

    @cache
    def get_message_class(indexes: tuple[int, ...]) -> Any:
        """Return the class of the message type that `indexes` select: a top-level type, then its nested types.

        An index that is negative or out of range raises `IndexError`.
        """
        if min(indexes) < 0:
            raise IndexError(f"The message indexes {indexes} are negative.")
        descriptor = pool.FindFileByName(root.name).message_types_by_name[root.message_type[indexes[0]].name]
        for index in indexes[1:]:
            descriptor = descriptor.nested_types[index]
        return message_factory.GetMessageClass(descriptor)

    def read_value(value: bytes) -> dict[str, Any]:
        """Decode one value in the wire format into a dict by field name.

        An omitted `views` field without presence tracking is 0. Bytes that do not match the schema raise an exception.
        """
        header = SchemaId("PROTOBUF")
        payload = header.from_bytes(io.BytesIO(value)).read()
        message = get_message_class(tuple(header.message_indexes or [0])).FromString(payload)
        record = _convert_message(message)
        views = message.DESCRIPTOR.fields_by_name.get("views")
        return {"views": 0} | record if views and not views.has_presence else record  # A zero is not written.

    return read_value


def _add_schema(files: dict[str, Any], name: str, source: str) -> None:
    """Add the descriptor of `source` to `files` as `name`, after the descriptors of its built-in imports.

    `source` is a base64 `FileDescriptorProto`, or `.proto` text, which raises `ValueError` if `protoc` fails.
    """
    if _BASE64.fullmatch(source):
        file = descriptor_pb2.FileDescriptorProto.FromString(base64.b64decode(source))
        _add_built_in_files(files, list(file.dependency))
    else:
        _add_built_in_files(files, re.findall(r"""\bimport\s+(?:public\s+|weak\s+)?["']([^"']+)""", source))
        file = _compile_text(source, files)
    file.name = name
    files[name] = file


def _add_built_in_files(files: dict[str, Any], names: list[str]) -> None:
    """Add to `files` the descriptors of the Google and Confluent files among `names`, each after its imports."""
    for name in names:
        if name not in files and _BUILT_IN_FILE.fullmatch(name):
            package = "confluent_kafka.schema_registry." if name.startswith("confluent/") else ""
            module = importlib.import_module(f"{package}{name.removesuffix('.proto').replace('/', '.')}_pb2")
            file = descriptor_pb2.FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
            _add_built_in_files(files, list(file.dependency))
            file.name = name
            files[name] = file


def _compile_text(source: str, files: dict[str, Any]) -> Any:
    """Return the `FileDescriptorProto` of the `.proto` text `source`, or raise `ValueError` if `protoc` fails.

    Its imports are the descriptors in `files`, so no name from a registry becomes a path.
    """
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "pagecast-input.proto").write_text(source, encoding="utf-8")
        Path(directory, "in.pb").write_bytes(descriptor_pb2.FileDescriptorSet(file=files.values()).SerializeToString())
        arguments = ["-I.", "--descriptor_set_in=in.pb", "--descriptor_set_out=out.pb", "pagecast-input.proto"]
        command = [sys.executable, "-m", protoc.__name__, *arguments]
        result = subprocess.run(command, cwd=directory, capture_output=True, encoding="utf-8", errors="replace")
        if result.returncode:
            raise ValueError(f"protoc failed: {result.stderr.strip()[-300:]}")
        return descriptor_pb2.FileDescriptorSet.FromString(Path(directory, "out.pb").read_bytes()).file[0]


def _convert_message(message: Any) -> dict[str, Any]:
    """Return the set fields of a Protobuf `message` as a dict by name, with the implicit values of its enums."""
    record = {}
    for field, value in message.ListFields():
        if not field.is_repeated:
            record[field.name] = _convert_value(field, value)
        elif field.message_type and field.message_type.GetOptions().map_entry:
            value_field = field.message_type.fields_by_name["value"]
            record[field.name] = {str(key): _convert_value(value_field, value[key]) for key in sorted(value)}
        else:
            record[field.name] = [_convert_value(field, item) for item in value]
    for field in message.DESCRIPTOR.fields:
        if field.enum_type and not (field.has_presence or field.is_repeated or field.name in record):
            record[field.name] = _convert_value(field, 0)  # An enum's first value is not written.
    return record


def _convert_value(field: Any, value: Any) -> Any:
    """Return one `value` of `field` for JSON: an enum as its name, a time as seconds or text, a message as a dict."""
    if field.enum_type:
        return _get_enum_name(field.enum_type, value)
    if not field.message_type:
        return value
    match field.message_type.full_name:
        case "google.protobuf.Timestamp":
            return value.seconds
        case "google.type.Date" | "google.type.DateTime":
            return _format_date(value)
    is_wrapper = field.message_type.file.name == "google/protobuf/wrappers.proto"
    return value.value if is_wrapper else _convert_message(value)


def _get_enum_name(enum: Any, number: int) -> str | int | None:
    """Return `VIEW` for `EventType.EVENT_TYPE_VIEW`, and None for a first value that stands for "not set".

    A `number` that `enum` does not define is returned unchanged.
    """
    if number not in enum.values_by_number:
        return number
    name: str = enum.values_by_number[number].name
    if number == 0 and _UNSET_ENUM_VALUE.fullmatch(name):
        return None
    prefix = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", enum.name).upper()
    return name.removeprefix(f"{prefix}_")


def _format_date(value: Any) -> str:
    """Return a `google.type.Date` or `DateTime` in ISO 8601, or "invalid", which rejects a record only as its time."""
    try:
        if value.DESCRIPTOR.name == "Date":
            return date(value.year, value.month, value.day).isoformat()
        timestamp = datetime(value.year, value.month, value.day, value.hours, value.minutes, value.seconds)
        if value.HasField("utc_offset"):
            timestamp = timestamp.replace(tzinfo=timezone(timedelta(seconds=value.utc_offset.seconds)))
        elif value.HasField("time_zone"):
            timestamp = timestamp.replace(tzinfo=ZoneInfo(value.time_zone.id))
    except ValueError, KeyError, OverflowError, OSError:
        return "invalid"
    return timestamp.isoformat()
