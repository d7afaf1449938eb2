"""The binary container of snapshots and of the records of `NAME.counts`. It is checksummed, and never a pickle.

    "pagecast" | version: u32 | header length: u32 | header (JSON) | raw buffers | Arrow tables | CRC-32 of the rest

Numbers are little-endian. The header holds the JSON values, and the byte length of each buffer and table.
"""

import io
import struct
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import orjson
import polars as pl
from numpy.typing import NDArray

from pagecast.stream.core.errors import CorruptStateError, IncompatibleStateError

_MAGIC = b"pagecast"
_PREAMBLE = struct.Struct("<8sII")
_CHECKSUM = struct.Struct("<I")
_CRC_RESIDUE = 0x2144DF1C  # The CRC-32 of any data that ends in its own CRC-32.

type Buffer = NDArray[np.uint8]


@dataclass(frozen=True)
class Container:
    """Named JSON values, byte buffers and tables. `version` is that of their format, which the caller defines."""

    version: int
    values: dict[str, Any]
    buffers: dict[str, Buffer] = field(default_factory=dict)
    tables: dict[str, pl.DataFrame] = field(default_factory=dict)

    def encode_parts(self) -> Iterator[memoryview]:
        """Yield the encoded container in parts, without copying the buffers."""
        buffers = {name: buffer.data for name, buffer in self.buffers.items()}
        tables = {name: _encode_table(table) for name, table in self.tables.items()}
        header = orjson.dumps(
            {
                "values": self.values,
                "arrays": {name: len(data) for name, data in buffers.items()},
                "tables": {name: len(data) for name, data in tables.items()},
            }
        )
        preamble = _PREAMBLE.pack(_MAGIC, self.version, len(header))
        checksum = 0
        for part in memoryview(preamble + header), *buffers.values(), *tables.values():
            checksum = zlib.crc32(part, checksum)
            yield part
        yield memoryview(_CHECKSUM.pack(checksum))

    @classmethod
    def from_chunks(cls, chunks: Iterable[bytes], description: str, max_version: int) -> Self:
        """Decode a container. Each buffer gets its own memory, and no chunk is retained.

        Args:
            chunks: The encoded bytes, split anywhere.
            description: Names the data in error messages, such as a path.
            max_version: The newest version that the caller can read.

        Raises:
            CorruptStateError: The data is truncated, fails its checksum, or is not a container.
            IncompatibleStateError: Its version is newer than `max_version`.
        """
        reader = _ChecksumReader(iter(chunks), description)
        magic, version, header_length = _PREAMBLE.unpack(reader.read_bytes(_PREAMBLE.size).data)
        if magic != _MAGIC:
            raise CorruptStateError(f"{description} is corrupt, or is not a pagecast snapshot.")
        if not 1 <= version <= max_version:
            reader.verify_checksum()
            raise IncompatibleStateError(
                f"{description} has format version {version}, and this pagecast reads up to {max_version}. Upgrade it."
            )
        try:
            header = orjson.loads(reader.read_bytes(header_length).data)
            values = header["values"]
            buffers = {name: reader.read_bytes(length) for name, length in header["arrays"].items()}
            tables = {name: reader.read_bytes(length) for name, length in header["tables"].items()}
        except ValueError, KeyError, TypeError, AttributeError, MemoryError:
            raise reader.create_error() from None
        reader.verify_checksum()
        return cls(
            version, values, buffers, {name: pl.read_ipc_stream(data.tobytes()) for name, data in tables.items()}
        )


class _ChecksumReader:
    """Reads exact byte counts from chunks, and keeps a running CRC-32 of them."""

    def __init__(self, chunks: Iterator[bytes], description: str) -> None:
        self._chunks = chunks
        self._description = description
        self._unread = memoryview(b"")
        self._checksum = 0

    def read_bytes(self, length: int) -> Buffer:
        """Return the next `length` bytes in a new array, or raise `CorruptStateError` if there are fewer."""
        buffer = np.empty(length, np.uint8)
        offset = 0
        while offset < length:
            if not self._unread and not self._load_next_chunk():
                raise self.create_error()
            part = self._unread[: length - offset]
            self._unread = self._unread[len(part) :]
            buffer.data[offset : offset + len(part)] = part
            offset += len(part)
        return buffer

    def verify_checksum(self) -> None:
        """Consume the remaining chunks, and raise `CorruptStateError` unless the data ends in its CRC-32."""
        while self._load_next_chunk():
            pass
        if self._checksum != _CRC_RESIDUE:
            raise self.create_error()

    def create_error(self) -> CorruptStateError:
        """Return the error for data that fails its checksum."""
        return CorruptStateError(f"{self._description} is corrupt: its checksum does not match.")

    def _load_next_chunk(self) -> bool:
        """Replace the unread bytes with the next chunk, and return False at the end of the data."""
        self._unread = memoryview(next(self._chunks, b""))
        self._checksum = zlib.crc32(self._unread, self._checksum)
        return bool(self._unread)


def _encode_table(table: pl.DataFrame) -> memoryview:
    """Return `table` as an LZ4-compressed Arrow IPC stream."""
    buffer = io.BytesIO()
    table.rechunk().write_ipc_stream(buffer, compression="lz4", compat_level=pl.CompatLevel.oldest())
    return buffer.getbuffer()
