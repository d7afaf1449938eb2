"""Mapping names to indices, at a cost that depends on how many are looked up and not on how many are known."""

import secrets

import numpy as np
import polars as pl

from pagecast.models.jit import kernel
from pagecast.models.types import Ints

_SEED = secrets.randbits(64)  # Visitors choose names, and must not be able to choose their hashes.
_NOT_FOUND = -1
_CHUNK_SIZE = 100_000  # names; it bounds the temporary copies of a long lookup


class NameIndex:
    """A hash table with open addressing over the distinct strings in `names`."""

    _slots: Ints  # each holds an index into `names`, or `_NOT_FOUND`
    _cached_names: pl.Series  # a lookup that is likely to be repeated, and its result
    _cached_indices: Ints

    def __init__(self, names: pl.Series) -> None:
        self.names = names
        self._hashes = _hash_names(names)
        self._replaced_count = 0
        self._rebuild_slots()

    def find_indices(self, names: pl.Series) -> Ints:
        """Return the index of each of `names`, or -1 where it is unknown. A lookup of most known names is cached."""
        cached = self._cached_names
        if len(names) == len(cached) and names[:9].equals(cached[:9]) and names.equals(cached):
            return self._cached_indices.copy()
        indices = np.empty(len(names), np.int64)
        for start in range(0, len(names), _CHUNK_SIZE):
            chunk = names.slice(start, _CHUNK_SIZE)
            matches = indices[start : start + _CHUNK_SIZE]
            _probe_slots(self._slots, self._hashes, _hash_names(chunk), matches)
            is_known = matches >= 0
            if not is_known.all():
                chunk = chunk.filter(is_known)
                matches = matches[is_known]
            if not self.names.gather(matches).equals(chunk):  # Two names have the same hash.
                return find_positions(names, self.names)
        if len(self.names) // 2 < len(names) < len(self.names) and indices.min() >= 0:  # Frames often list all pages.
            self._cached_names = self.names.gather(indices)
            self._cached_indices = indices.copy()
        return indices

    def add_names(self, names: pl.Series) -> None:
        """Append `names`, which must be distinct and unknown."""
        old_count = len(self.names)
        self.names = pl.concat([self.names, compact_strings(names)], rechunk=True)
        self._hashes = np.concatenate([self._hashes, _hash_names(names)])
        if 2 * len(self.names) > len(self._slots):
            self._rebuild_slots()
        else:
            _insert_hashes(self._slots, self._hashes, old_count)

    def replace_names(self, indices: Ints, names: pl.Series) -> None:
        """Overwrite the names at `indices` with `names`, which must be distinct and unknown."""
        self._hashes[indices] = _hash_names(names)
        self._replaced_count += len(indices)
        self.names = self.names.clone().scatter(indices, compact_strings(names))
        if 2 * self._replaced_count > len(self.names):  # The buffer still holds the text of the replaced names.
            self.names = compact_strings(self.names)
            self._replaced_count = 0
        self._rebuild_slots()

    def _rebuild_slots(self) -> None:
        """Reinsert every name into a table that is at most a quarter full, and drop the cached lookup."""
        self._cached_names = self.names.clear()
        self._cached_indices = np.empty(0, np.int64)
        self._slots = np.full(4 << len(self.names).bit_length(), _NOT_FOUND, np.int32)
        _insert_hashes(self._slots, self._hashes, 0)


def compact_strings(names: pl.Series) -> pl.Series:
    """Return `names` in a buffer of their own. As slices, they would keep their whole input batch in memory."""
    return pl.Series(names.name, names.to_list(), pl.String)


def find_positions(names: pl.Series, known_names: pl.Series) -> Ints:
    """Return the index of each of `names` in `known_names`, or -1. For repeated lookups, use a `NameIndex`."""
    table = known_names.to_frame("page").with_row_index("position")
    joined = names.to_frame("page").join(table, on="page", how="left", maintain_order="left")
    return joined["position"].cast(pl.Int64).fill_null(_NOT_FOUND).to_numpy(writable=True)


def _hash_names(names: pl.Series) -> Ints:
    """Return a 64-bit hash of each name, which is stable only within this process."""
    return names.hash(_SEED).to_numpy(writable=True).view(np.int64)


@kernel
def _insert_hashes(slots: Ints, hashes: Ints, first_index: int) -> None:
    """Insert the indices of `hashes` from `first_index` on into `slots`, whose length is a power of two."""
    mask = len(slots) - 1
    for index in range(first_index, len(hashes)):
        slot = (hashes[index] >> 20) & mask
        while slots[slot] != _NOT_FOUND and hashes[slots[slot]] != hashes[index]:
            slot = (slot + 1) & mask
        slots[slot] = index  # Equal hashes, such as those of nulls, share a slot. `find_indices` verifies each match.


@kernel
def _probe_slots(slots: Ints, hashes: Ints, query_hashes: Ints, indices: Ints) -> None:
    """Write to `indices` the index in `hashes` of each of `query_hashes`, or -1."""
    mask = len(slots) - 1
    for query in range(len(query_hashes)):
        slot = (query_hashes[query] >> 20) & mask
        while slots[slot] != _NOT_FOUND and hashes[slots[slot]] != query_hashes[query]:
            slot = (slot + 1) & mask
        indices[query] = slots[slot]
