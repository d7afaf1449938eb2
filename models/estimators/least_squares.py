"""Batched least squares: each row of a matrix with missing entries, regressed on the same few factors."""

import math
from typing import NamedTuple

import numpy as np

from pagecast.models.jit import inline, kernel
from pagecast.models.numerics import dot
from pagecast.models.types import Floats, Ints


class SparseRows(NamedTuple):
    """The observed entries of a matrix, in compressed sparse row form.

    A row that is mostly observed also lists its missing columns, since those are fewer to sum over.
    """

    offsets: Ints  # row i has the entries from offsets[i] to offsets[i + 1]
    columns: Ints  # column of each observed entry
    values: Floats  # value of each observed entry
    missing_offsets: Ints  # like `offsets`, into `missing_columns`
    missing_columns: Ints  # column of each missing entry of the mostly observed rows

    @classmethod
    def from_dense(cls, matrix: Floats) -> SparseRows:
        """Compress a 2-D `matrix` in which NaN is a missing entry."""
        observed = ~np.isnan(matrix)
        observed_counts = observed.sum(axis=1)
        column_count = matrix.shape[1]
        missing = ~observed & (2 * observed_counts > column_count)[:, None]
        columns = np.broadcast_to(np.arange(column_count, dtype=np.uint32), matrix.shape)
        offsets = np.append(0, np.cumsum(observed_counts))
        missing_offsets = np.append(0, np.cumsum(missing.sum(axis=1)))
        return cls(offsets, columns[observed], matrix[observed].astype(np.float64), missing_offsets, columns[missing])

    def build_normal_equations(self, factors: Floats) -> tuple[Floats, Floats]:
        """Build the normal equations that regress each row's observed entries y on `factors`.

        Args:
            factors: One regressor vector f per column, shape (columns, rank).

        Returns:
            The sums of f f', shape (rows, rank, rank), and the sums of y f, shape (rows, rank).
        """
        row_count = len(self.offsets) - 1
        rank = factors.shape[1]
        grams = np.zeros((row_count, rank, rank))
        right_sides = np.zeros((row_count, rank))
        transposed = np.ascontiguousarray(factors.T, np.float64)
        scratch = np.empty((rank + 1, len(factors)))
        _accumulate_normal_equations(self, transposed, transposed @ transposed.T, scratch, grams, right_sides)
        return grams, right_sides


def solve_systems(grams: Floats, right_sides: Floats) -> Floats:
    """Solve a batch of positive definite linear systems, overwriting both arguments.

    Args:
        grams: Matrices, shape (systems, size, size).
        right_sides: Right-hand sides, shape (systems, size).

    Returns:
        `right_sides`, which now holds the solutions.
    """
    _solve_systems_in_place(grams, right_sides)
    return right_sides


@kernel
def _accumulate_normal_equations(
    rows: SparseRows, factors: Floats, full_gram: Floats, scratch: Floats, grams: Floats, right_sides: Floats
) -> None:
    """Write the normal equations that regress each row's observed entries on `factors`.

    Args:
        rows: The observed entries.
        factors: Regressors, shape (rank, columns).
        full_gram: Gram matrix over all columns, from which a mostly observed row subtracts its missing ones.
        scratch: Work buffer, shape (rank + 1, columns).
        grams: Output, shape (rows, rank, rank).
        right_sides: Output, shape (rows, rank).
    """
    rank, column_count = factors.shape
    for row in range(len(grams)):
        start = rows.offsets[row]
        stop = rows.offsets[row + 1]
        gram = grams[row]
        right_side = right_sides[row]
        is_dense = 2 * (stop - start) > column_count
        if is_dense:
            selected = rows.missing_columns[rows.missing_offsets[row] : rows.missing_offsets[row + 1]]
        else:
            selected = rows.columns[start:stop]
        for i in range(rank):
            for index in range(len(selected)):
                scratch[i, index] = factors[i, selected[index]]
        if is_dense:
            for column in selected:
                scratch[rank, column] = 0
            for index in range(start, stop):
                scratch[rank, rows.columns[index]] = rows.values[index]
        for i in range(rank):
            right_side[i] = dot(scratch[rank], factors[i]) if is_dense else dot(rows.values[start:stop], scratch[i])
            for j in range(i + 1):
                total = dot(scratch[i][: len(selected)], scratch[j])
                gram[i, j] = full_gram[i, j] - total if is_dense else total
                gram[j, i] = gram[i, j]


@kernel
def _solve_systems_in_place(grams: Floats, right_sides: Floats) -> None:
    """Overwrite each row of `right_sides` with the solution for its positive definite matrix; destroys `grams`."""
    for row in range(len(grams)):
        solve_cholesky(grams[row], right_sides[row])


@inline
def solve_cholesky(gram: Floats, right_side: Floats) -> None:
    """Solve one positive definite system in place.

    Args:
        gram: Matrix, shape (size, size). Only its lower triangle is read; that is overwritten with the Cholesky factor,
            whose diagonal is stored inverted.
        right_side: Right-hand side, shape (size,). Overwritten with the solution.
    """
    for i in range(len(right_side)):
        for j in range(i + 1):
            entry = gram[i, j]
            for k in range(j):
                entry -= gram[i, k] * gram[j, k]
            gram[i, j] = 1 / math.sqrt(max(entry, 1e-12)) if i == j else entry * gram[j, j]
        for k in range(i):
            right_side[i] -= gram[i, k] * right_side[k]
        right_side[i] *= gram[i, i]
    for i in range(len(right_side) - 1, -1, -1):
        for k in range(i + 1, len(right_side)):
            right_side[i] -= gram[k, i] * right_side[k]
        right_side[i] *= gram[i, i]
