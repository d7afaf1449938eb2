"""Snapshots: the state of a run or a `Forecaster`, in a container that also holds the schema of each array."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np
import polars as pl

from pagecast.models.types import Records
from pagecast.stream.core.errors import CorruptStateError, IncompatibleStateError
from pagecast.stream.state.container import Container
from pagecast.stream.state.files import write_atomically
from pagecast.stream.state.migrations import version_1
from pagecast.stream.state.schema import ArraySchema, conform_array, decode_array, decode_struct, describe_array

FORMAT_VERSION = 2
_MIGRATIONS = {1: version_1.migrate_snapshot}  # Each converts its version to the next.
_READ_CHUNK_BYTES = 1 << 20

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Snapshot:
    """Named JSON values, arrays and tables. The arrays are shared with their owner, so encode it before they change."""

    values: dict[str, Any]
    arrays: dict[str, Records] = field(default_factory=dict)
    tables: dict[str, pl.DataFrame] = field(default_factory=dict)

    def with_values(self, **values: Any) -> Self:
        """Return a snapshot that also has `values`, converted to JSON types. Structs and dataclasses are accepted."""
        return replace(self, values=self.values | msgspec.to_builtins(values))

    def decode_value[T](self, name: str, struct_type: type[T]) -> T:
        """Return the value `name` as a `struct_type`, or raise `IncompatibleStateError` if it does not fit."""
        return decode_struct(self.values.get(name), struct_type, f"The stored value {name!r}")

    def pop_array(self, name: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Records:
        """Remove and return the array `name`, so that memory holds it once.

        Raises:
            IncompatibleStateError: It is missing, or cannot be given `dtype` and `shape` (see `conform_array`).
        """
        if name not in self.arrays:
            raise IncompatibleStateError(f"The snapshot lacks the array {name!r}.")
        return conform_array(name, self.arrays.pop(name), dtype, shape)

    def pop_into(self, targets: dict[str, Records]) -> None:
        """Overwrite each of `targets` with the stored array of its name, removing that array from the snapshot.

        Raises:
            IncompatibleStateError: As for `pop_array`.
        """
        for name, target in targets.items():
            target[...] = self.pop_array(name, target.dtype, target.shape)

    def encode_parts(self) -> Iterator[memoryview]:
        """Yield the encoded snapshot in parts, without copying the arrays."""
        schemas = msgspec.to_builtins({name: describe_array(array) for name, array in self.arrays.items()})
        buffers = {name: array.reshape(-1).view(np.uint8) for name, array in self.arrays.items()}
        return Container(FORMAT_VERSION, {"schema": schemas, "state": self.values}, buffers, self.tables).encode_parts()

    def write_file(self, path: Path) -> None:
        """Replace `path` atomically, through `PATH.partial`: a crash leaves the old file or the new one.

        Raises:
            OSError: The file cannot be written.
        """
        write_atomically(path, self.encode_parts())

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """Read the snapshot at `path`. Raise `OSError` if it is unreadable, and otherwise as `from_chunks` does."""
        with path.open("rb") as file:
            return cls.from_chunks(iter(partial(file.read, _READ_CHUNK_BYTES), b""), str(path))

    @classmethod
    def from_chunks(cls, chunks: Iterable[bytes], description: str) -> Self:
        """Decode a snapshot of any released format, and migrate it to today's.

        Args:
            chunks: The encoded bytes, split anywhere.
            description: Names the data in error messages.

        Raises:
            CorruptStateError: The data is truncated, fails its checksum, or is not a snapshot.
            IncompatibleStateError: It has a newer format.
        """
        container = Container.from_chunks(chunks, description, FORMAT_VERSION)
        while container.version < FORMAT_VERSION:
            container = _MIGRATIONS[container.version](container)
        schemas = decode_struct(container.values["schema"], dict[str, ArraySchema], description)
        arrays = {name: decode_array(buffer, schemas[name]) for name, buffer in container.buffers.items()}
        return cls(container.values["state"], arrays, container.tables)


def load_newest_snapshot[T](candidates: Sequence[T], load: Callable[[T], Snapshot], remedy: str) -> tuple[Snapshot, T]:
    """Return the newest snapshot that is not corrupt, and its candidate. Skipping a corrupt one logs a warning.

    Args:
        candidates: One or more locations of snapshots, oldest first.
        load: Reads one location, and raises `CorruptStateError` if it is corrupt.
        remedy: A sentence that tells the user what to do if all are corrupt.

    Raises:
        CorruptStateError: All are corrupt.
    """
    errors: list[str] = []
    for candidate in reversed(candidates):
        try:
            snapshot = load(candidate)
        except CorruptStateError as error:
            errors.append(str(error))
            continue
        if errors:
            log.warning("%s Continuing from the older snapshot.", " ".join(errors))
        return snapshot, candidate
    raise CorruptStateError(f"{errors[0]} No valid snapshot is left. {remedy}")
