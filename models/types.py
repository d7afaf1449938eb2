"""Array type aliases and record dtypes. This module does not import numba."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.floating[Any]]
type Ints = NDArray[np.integer[Any]]
type Flags = NDArray[np.bool_]
type Records = NDArray[Any]  # structured array with a dtype from `create_record_dtype`
type Record = Any  # one element of `Records`; type checkers cannot see its fields


def create_record_dtype(**fields: str) -> np.dtype[Any]:
    """Return an aligned structured dtype whose fields are readable as attributes, with or without numba.

    Every state record is designed so that all zeros is its initial value.

    Args:
        **fields: numpy format of each field, in storage order.

    Raises:
        ValueError: A field is named like an attribute of `np.record`, which would shadow it in uncompiled code.
    """
    if shadowed := [name for name in fields if hasattr(np.record, name)]:
        raise ValueError(f"fields={shadowed} would be shadowed by attributes of numpy.record.")
    return np.dtype((np.record, np.dtype(list(fields.items()), align=True)))
