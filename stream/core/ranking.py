"""Partial sorting."""

import numpy as np

from pagecast.models.types import Floats, Ints


def find_top_indices(values: Floats, count: int) -> Ints:
    """Return the indices of the `count` highest `values`, highest first. Ties go to the lower index."""
    threshold = np.partition(values, -count)[-count] if count < len(values) else -np.inf
    indices = np.flatnonzero(values >= threshold)
    return indices[np.argsort(-values[indices], kind="stable")[:count]]
