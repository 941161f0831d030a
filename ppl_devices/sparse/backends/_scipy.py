"""Kernels for the Python back end, and for constant folding."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import scipy.sparse as sp

from ppl_devices.sparse.backends import _checks

# Temporary arrays hold about this many numbers, however large the matrix.
BLOCK = 2**20


def product(
    transposed: bool,
    values: np.ndarray,
    indices: np.ndarray,
    indptr: np.ndarray,
    columns: Any,
    dense: np.ndarray,
    rows: np.ndarray | None = None,
) -> np.ndarray:
    columns = int(columns)
    _checks.check_product(transposed, values, indices, indptr, columns, dense, rows)
    _checks.check_indices(indices, indptr, columns, rows)
    matrix = sp.csr_array((values, indices, indptr), shape=(len(indptr) - 1, columns), copy=False)
    if rows is None and values.dtype == dense.dtype:
        return (matrix.T if transposed else matrix) @ dense

    # SciPy copies a matrix to select from it or to widen it, so it gets a block at a time.
    length = columns if transposed else _checks.row_count(indptr, rows)
    result = np.zeros((length, *dense.shape[1:]), dense.dtype)
    pointers = indptr if rows is None else _selected_pointers(indptr, rows)
    for start, stop in _blocks(pointers, max(BLOCK, result.size if transposed else 0)):
        block = matrix[start:stop] if rows is None else matrix[rows[start:stop]]
        if transposed:
            result += block.T @ dense[start:stop]
        else:
            result[start:stop] = block @ dense
    return result


def sampled_product(
    indices: np.ndarray,
    indptr: np.ndarray,
    left: np.ndarray,
    right: np.ndarray,
    rows: np.ndarray | None = None,
) -> np.ndarray:
    _checks.check_sampled_product(indptr, left, right, rows)
    _checks.check_indices(indices, indptr, len(right), rows)
    if left.ndim == 1:
        left, right = left[:, None], right[:, None]
    result = np.zeros(len(indices), left.dtype)
    pointers = indptr if rows is None else _selected_pointers(indptr, rows)
    for start, stop in _blocks(pointers, max(BLOCK // max(left.shape[1], 1), 1)):
        counts = np.diff(pointers[start : stop + 1])
        repeated = np.repeat(left[start:stop], counts, axis=0)
        if rows is None:
            span = slice(pointers[start], pointers[stop])
            result[span] = np.einsum("ij,ij->i", repeated, right[indices[span]])
        else:
            shifts = indptr[:-1][rows[start:stop]] - pointers[start:stop]
            places = np.arange(pointers[start], pointers[stop]) + np.repeat(shifts, counts)
            np.add.at(result, places, np.einsum("ij,ij->i", repeated, right[indices[places]]))
    return result


def _selected_pointers(indptr: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(indptr[1:][rows] - indptr[:-1][rows], dtype=np.int64)])


def _blocks(pointers: np.ndarray, size: int) -> Iterator[tuple[int, int]]:
    """Ranges of rows that hold about `size` entries each."""
    cuts = np.searchsorted(pointers, np.arange(size, pointers[-1], size))
    return pairwise(np.unique([0, *cuts, len(pointers) - 1]).tolist())
