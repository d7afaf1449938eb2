"""Decoding of Kafka messages into rows of `RECORD_SCHEMA`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import polars as pl
from confluent_kafka import Message

from pagecast.models.types import Ints
from pagecast.stream.core.errors import ConfigurationError
from pagecast.stream.core.reasons import Reason
from pagecast.stream.core.records import RECORD_SCHEMA
from pagecast.stream.core.settings import Settings
from pagecast.stream.engines.kafka.cluster import Cluster, is_partition_eof
from pagecast.stream.formats.json_lines import JsonRecordReader
from pagecast.stream.formats.logs import is_access_log_line, is_snowplow_line, read_access_log, read_snowplow_log

if TYPE_CHECKING:
    from pagecast.stream.engines.kafka.registry import RegistryDecoder

_NO_RECORDS = RECORD_SCHEMA.to_frame()
_LOG_FORMATS = ((is_access_log_line, read_access_log), (is_snowplow_line, read_snowplow_log))


@dataclass(frozen=True)
class DecodedBatch:
    """The content of one poll.

    Attributes:
        records: Rows of `RECORD_SCHEMA` by partition, with offsets as positions.
        end_offsets: By partition, the offset of an end-of-partition event.
    """

    records: dict[int, pl.DataFrame]
    end_offsets: dict[int, int]

    def get_records(self, partition: int) -> pl.DataFrame:
        """Return the records of `partition`, or an empty table."""
        return self.records.get(partition, _NO_RECORDS)


class Decoder:
    """Decodes values that are JSON, access log lines, Snowplow lines or in a Schema Registry's wire format."""

    def __init__(self, cluster: Cluster, settings: Settings) -> None:
        """Use the field names and filters of `settings`, and the Schema Registry of `cluster` if it has one.

        Raises:
            ConfigurationError: A registry setting is invalid, or the `registry` extra is not installed.
        """
        self._settings = settings
        self._json_reader = JsonRecordReader(settings, None)
        self._registry = _create_registry_decoder(cluster.registry_settings) if cluster.registry_settings else None

    def decode_values(
        self, values: Sequence[bytes | None], offsets: Ints, get_timestamp_s: Callable[[int], int]
    ) -> pl.DataFrame:
        """Decode message values into one row of `RECORD_SCHEMA` each, in order. An invalid one has a reason.

        Args:
            values: The messages' values.
            offsets: Their offsets, which become the rows' positions.
            get_timestamp_s: Returns the Kafka timestamp of the message at an index, in Unix seconds. It is the time
                of a record that has none.

        Raises:
            KafkaException: The Schema Registry is unavailable.
            ConfigurationError: The Schema Registry refused the credentials.
        """
        if self._registry:
            values = self._registry.convert_to_json(values)
        records = self._json_reader.read_records(values, offsets, get_timestamp_s)
        unparsed = {index: values[index] or b"" for index in (records["reason"] == Reason.NOT_JSON.value).arg_true()}
        if not unparsed:
            return records
        framed_indexes = [index for index, value in unparsed.items() if value.startswith(b"\0")]
        reason = Reason.SCHEMA_MISMATCH if self._registry else Reason.NO_SCHEMA_REGISTRY
        records = records.with_columns(records["reason"].scatter(framed_indexes, reason.value)).with_row_index()
        for matches_format, read_log in _LOG_FORMATS:
            if indexes := [index for index, value in unparsed.items() if matches_format(value)]:
                lines = b"".join(unparsed.pop(index).translate(None, b"\r\n") + b"\n" for index in indexes)
                parsed = read_log(self._settings, lines, 0).with_columns(position=offsets[indexes])
                parsed = parsed.insert_column(0, pl.Series("index", indexes, pl.UInt32))
                records = pl.concat([records.filter(~pl.col("index").is_in(indexes)), parsed])
        return records.sort("index").drop("index")

    def decode_messages(self, messages: Sequence[Message]) -> DecodedBatch:
        """Decode a consumer's `messages`, and group the records and end-of-partition events by partition.

        Raises:
            KafkaException: A message is an error other than an end of partition, or the Schema Registry is unavailable.
            ConfigurationError: The Schema Registry refused the credentials.
        """
        end_offsets = {
            message.partition() or 0: message.offset() or 0
            for message in filter(Message.error, messages)
            if is_partition_eof(message)
        }
        if end_offsets:
            messages = [message for message in messages if not message.error()]
        if not messages:
            return DecodedBatch({}, end_offsets)
        partitions = np.fromiter(map(Message.partition, messages), np.int32, len(messages))
        offsets = np.fromiter(map(Message.offset, messages), np.int64, len(messages))
        values = list(map(Message.value, messages))
        records = self.decode_values(values, offsets, lambda index: messages[index].timestamp()[1] // 1000)
        groups = records.with_columns(partition=partitions).partition_by("partition", include_key=False, as_dict=True)
        return DecodedBatch({partition: group for (partition,), group in groups.items()}, end_offsets)


def _create_registry_decoder(settings: dict[str, str]) -> RegistryDecoder:
    """Return a decoder with the registry client's `settings`. Raise `ConfigurationError` if its extra is missing."""
    try:
        from pagecast.stream.engines.kafka.registry import RegistryDecoder
    except ImportError:
        raise ConfigurationError(
            "schema.registry.url needs more packages. Install pagecast with its [registry] extra."
        ) from None
    return RegistryDecoder(settings)
