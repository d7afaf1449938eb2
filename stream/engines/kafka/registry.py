"""Conversion of values in a Schema Registry's wire format to JSON, which is then read like any other record."""

import io
import logging
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import fastavro
import orjson
from confluent_kafka.schema_registry import Schema, SchemaRegistryClient
from confluent_kafka.schema_registry.error import SchemaRegistryError

from pagecast.stream.core.errors import ConfigurationError
from pagecast.stream.engines.kafka.errors import create_transient_error
from pagecast.stream.engines.kafka.protobuf import create_protobuf_reader

_HEADER_BYTES = 5  # A zero byte, then the schema id.
_MAX_SCHEMA_ID = 2**31 - 1
_NOT_A_REGISTRY_ERROR = -1  # The client's `error_code` for a reply that is not JSON, such as a proxy's error page.

type _Reader = Callable[[bytes], Any]

log = logging.getLogger(__name__)


class _UnknownSchemaError(Exception):
    """The registry does not have a schema, or one of its references."""


class RegistryDecoder:
    """Decodes Avro, Protobuf and JSON Schema values, with schemas that it downloads once from a Schema Registry."""

    def __init__(self, settings: dict[str, str]) -> None:
        """Create the registry's client from its `settings`, or raise `ConfigurationError` if one is invalid."""
        typed_settings = {
            key: int(value) if value.isdecimal() and "ssl" not in key else value for key, value in settings.items()
        }
        try:
            self._client = SchemaRegistryClient(typed_settings)
        except (ValueError, TypeError, OSError) as error:
            cause = str(error) if str(error).startswith("Unrecognized") else "check its URL, credentials and files"
            raise ConfigurationError(f"A schema.registry setting is invalid: {cause}.") from None
        self._get_cached_reader = cache(self._load_reader)

    def convert_to_json(self, values: Sequence[bytes | None]) -> list[bytes | None]:
        """Return `values` with those in the wire format as JSON. One that cannot be decoded is left unchanged.

        Raises:
            KafkaException: The registry is unavailable. The caller retries the batch, so no record is lost.
            ConfigurationError: The registry refused the credentials.
        """

        @cache  # An unknown schema is requested once in each batch, since it may be registered later.
        def find_reader(header: bytes) -> _Reader:
            """Return the reader for the schema id in `header`. An unknown schema's reader rejects every value."""
            try:
                return self._get_cached_reader(int.from_bytes(header))
            except _UnknownSchemaError:
                return _reject_value

        return [
            _convert_value(find_reader(value[:_HEADER_BYTES]), value)
            if value and value[0] == 0 and len(value) > _HEADER_BYTES
            else value
            for value in values
        ]

    def _load_reader(self, schema_id: int) -> _Reader:
        """Download and compile a schema, and return its reader. An invalid schema's reader rejects every value.

        Raises:
            _UnknownSchemaError: The registry does not have the schema.
            KafkaException: The registry is unavailable, or the compilation hit an I/O error.
            ConfigurationError: The registry refused the credentials.
        """
        downloaded = self._download_schemas(schema_id) if schema_id <= _MAX_SCHEMA_ID else None
        if not downloaded:
            raise _UnknownSchemaError
        try:
            return _create_reader(*downloaded)
        except OSError as error:  # The cause is local, such as a full temporary directory.
            raise create_transient_error(f"Schema {schema_id} cannot be compiled: {error.strerror}.") from None
        except Exception as error:  # Each schema parser has its own exceptions.
            log.warning("Schema %d is invalid, so its records are rejected: %s", schema_id, error)
            return _reject_value

    def _download_schemas(self, schema_id: int) -> tuple[Schema, dict[str, Schema]] | None:
        """Return a schema and its references by name, each after its own references, or None if one is unknown.

        The references of a JSON Schema are not downloaded.

        Raises:
            KafkaException: The registry is unavailable.
            ConfigurationError: It refused the credentials.
        """
        imports: dict[str, Schema] = {}

        def download_imports(schema: Schema, ancestors: set[str]) -> None:
            """Add the references of `schema` to `imports`, depth first. `ancestors` are skipped, which ends a cycle."""
            for reference in schema.references or ():
                name = reference.name or ""
                if name not in imports and name not in ancestors:
                    version = self._client.get_version(reference.subject or "", reference.version or "latest", True)
                    download_imports(version.schema, ancestors | {name})
                    imports[name] = version.schema

        try:
            schema = self._client.get_schema(schema_id)
            if schema.schema_type != "JSON":
                download_imports(schema, set())
        except SchemaRegistryError as error:
            if error.http_status_code in (400, 404, 422) and error.error_code != _NOT_A_REGISTRY_ERROR:
                return None
            if error.http_status_code in (401, 403):
                raise ConfigurationError("The schema registry refused the credentials.") from None
            cause = f"status {error.http_status_code}"
        except Exception as error:  # The client propagates its HTTP, OAuth and JSON libraries' exceptions.
            cause = type(error).__name__
        else:
            return schema, imports
        raise create_transient_error(f"The schema registry does not answer ({cause}).")


def _convert_value(read_value: _Reader, value: bytes) -> bytes:
    """Return `read_value(value)` as JSON, or `value` itself if it does not match the schema."""
    try:  # A reader does no I/O, so an error is the record's, and never the registry's.
        return orjson.dumps(read_value(value), default=lambda _: None)
    except Exception:  # Decoders raise arbitrary exceptions on bytes that do not match the schema.
        return value


def _create_reader(schema: Schema, imports: dict[str, Schema]) -> _Reader:
    """Return a function that decodes a value in the wire format with `schema`, whose references are `imports`.

    An invalid schema raises its parser's exception. A JSON Schema is neither parsed nor enforced.
    """
    if schema.schema_type == "JSON":
        return lambda value: orjson.loads(value[_HEADER_BYTES:])
    if schema.schema_type == "PROTOBUF":
        return create_protobuf_reader(schema, imports)
    named_schemas: dict[str, Any] = {}
    for imported in imports.values():
        fastavro.parse_schema(orjson.loads(imported.schema_str or ""), named_schemas)
    return partial(_read_avro, fastavro.parse_schema(orjson.loads(schema.schema_str or ""), named_schemas))


def _read_avro(schema: Any, value: bytes) -> Any:
    """Decode an Avro `value` in the wire format with the parsed `schema`."""
    return fastavro.schemaless_reader(io.BytesIO(value[_HEADER_BYTES:]), schema, None)


def _reject_value(value: bytes) -> Any:
    """Raise `ValueError`. This is the reader of an invalid or unknown schema."""
    raise ValueError("The schema is invalid or unknown.")
