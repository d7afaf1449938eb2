"""How stored state describes itself, and how it is matched to today's types.

Fields are matched by name, so their order may change freely, except in a struct with `array_like=True`, which is stored
by position. A stored field that is unknown or has another type is an error, and so is a missing field without a
default. To add a field, give it a default: in its `StoredStruct`, or for an array's record type in
`ARRAY_FIELD_DEFAULTS`. Any other change needs a new format version and a migration.
"""

from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from pagecast.models.types import Records
from pagecast.stream.core.errors import IncompatibleStateError
from pagecast.stream.state.container import Buffer

# By array name and field name: the value that a field takes in state that was stored before the field was added.
ARRAY_FIELD_DEFAULTS: Mapping[str, Mapping[str, float]] = {}


class StoredStruct(msgspec.Struct, forbid_unknown_fields=True):
    """The base of every type that is stored as JSON."""


class ArraySchema(StoredStruct):
    """The layout of one stored array.

    Attributes:
        dtype: The element type, with field names, in the notation of `.npy` headers.
        shape: The array's shape, or [-1] if only its size is known.
    """

    dtype: Any
    shape: list[int]


def describe_array(array: Records) -> ArraySchema:
    """Return the schema that `decode_array` needs to rebuild `array` from its bytes."""
    return ArraySchema(dtype_to_descr(array.dtype), list(array.shape))


def decode_array(buffer: Buffer, schema: ArraySchema) -> Records:
    """Return a view of `buffer` with the stored type and shape."""
    return buffer.view(descr_to_dtype(schema.dtype)).reshape(schema.shape)


def decode_struct[T](stored: object, struct_type: type[T], description: str) -> T:
    """Convert decoded JSON to `struct_type`.

    Raises:
        IncompatibleStateError: A field is unknown, is missing without a default, or has another type. The message
            starts with `description`.
    """
    try:
        return msgspec.convert(stored, struct_type)
    except msgspec.ValidationError as error:
        raise IncompatibleStateError(f"{description} does not match this version of pagecast: {error}.") from None


def conform_array(
    name: str,
    stored: Records,
    dtype: np.dtype[Any],
    shape: tuple[int, ...],
    defaults: Mapping[str, Mapping[str, float]] = ARRAY_FIELD_DEFAULTS,
) -> Records:
    """Return `stored` with today's `dtype` and `shape`. It is copied only if its fields have moved or been added to.

    Args:
        name: The array's name in the snapshot.
        stored: The array as it was stored. A flat one may have any shape of its size.
        dtype: The expected element type.
        shape: The expected shape.
        defaults: The values of fields that `stored` may lack, by array name and field name.

    Raises:
        IncompatibleStateError: The shape or a type differs, a field is unknown, or a missing field has no default.
    """

    def create_error(difference: str) -> IncompatibleStateError:
        """Return the error for one `difference` between the stored array and the expected one."""
        return IncompatibleStateError(f"The stored array {name!r} does not match this pagecast: {difference}.")

    if stored.shape not in (shape, (np.prod(shape),)):
        raise create_error(f"its shape is {stored.shape}, not {shape}")
    stored = stored.reshape(shape)
    if stored.dtype.descr == dtype.descr:
        return stored.view(dtype)
    if stored.dtype.names is None or dtype.names is None:
        raise create_error(f"its type is {stored.dtype}, not {dtype}")
    if unknown_fields := set(stored.dtype.names) - set(dtype.names):
        raise create_error(f"its field {min(unknown_fields)!r} is unknown")
    conformed = np.zeros(shape, dtype)
    for field in dtype.names:
        if field not in stored.dtype.names:
            if field not in defaults.get(name, {}):
                raise create_error(f"it lacks the field {field!r}, which has no default")
            conformed[field] = defaults[name][field]
        elif stored.dtype[field] == dtype[field]:
            conformed[field] = stored[field]
        else:
            raise create_error(f"its field {field!r} has type {stored.dtype[field]}, not {dtype[field]}")
    return conformed
