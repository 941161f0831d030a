"""Turning what users hold into checked, canonical CSR arrays that share no memory with it."""

from typing import Any, NamedTuple

import numpy as np
import pytensor
import scipy.sparse as sp

from ppl_devices.core.errors import InvalidValueError, UnsupportedTypeError
from ppl_devices.sparse._formats import as_scipy, is_sparse_data
from ppl_devices.sparse._selection import HUGE


class Arrays(NamedTuple):
    """A CSR matrix, sorted and without duplicates. With `places`, it has those rows only."""

    values: np.ndarray
    indices: np.ndarray
    indptr: np.ndarray
    shape: tuple[int, int]
    places: np.ndarray | None


def read(matrix: Any, dtype: str | None, skip_empty_rows: bool | None = None) -> Arrays:
    if not is_sparse_data(matrix):
        raise UnsupportedTypeError(
            f"Expected a SciPy sparse matrix or array, a pandas frame with sparse columns or a "
            f"torch sparse tensor; found {type(matrix).__name__}. Convert a dense array with "
            f"scipy.sparse.csr_array(array)."
        )
    if len(matrix.shape) != 2:
        raise InvalidValueError(
            f"A sparse matrix has two dimensions; found shape {tuple(matrix.shape)}. Reshape it."
        )
    matrix = as_scipy(matrix)
    height, width = map(int, matrix.shape)
    if skip_empty_rows is None:
        skip_empty_rows = matrix.format != "csr" and height > max(HUGE, 8 * matrix.nnz)
    elif not skip_empty_rows and matrix.format != "csr" and height >= 2**31:
        raise InvalidValueError(
            f"This sparse matrix was not made for as many as {height} rows. Make a new one with "
            f"policy.sparse(matrix)."
        )
    with np.errstate(over="ignore", invalid="ignore"):
        csr, places = _compress(matrix, _float_dtype(matrix.dtype, dtype), skip_empty_rows)
    index_dtype = np.int32 if max(*csr.shape, csr.nnz) < 2**31 else np.int64
    indices, indptr = (a.astype(index_dtype, copy=False) for a in (csr.indices, csr.indptr))
    arrays = Arrays(csr.data, indices, indptr, (height, width), places)
    _check_finite(arrays)
    return arrays


def _float_dtype(found: np.dtype, asked: str | None) -> str:
    if asked is not None:
        if np.dtype(asked).name not in ("float32", "float64"):
            raise UnsupportedTypeError(f"A SparseMatrix is float32 or float64; asked for {asked}.")
        return np.dtype(asked).name
    if found.kind == "f":
        return "float32" if found.itemsize <= 4 else "float64"
    return "float64" if pytensor.config.floatX == "float64" else "float32"


def _compress(matrix: Any, dtype: str, skip_empty_rows: bool) -> tuple[Any, np.ndarray | None]:
    # Values become floats before duplicates are added, so that small integers cannot overflow.
    places = None
    if matrix.format == "csr" and not skip_empty_rows:
        index_dtype = np.int32 if max(*matrix.shape, matrix.nnz) < 2**31 else np.int64
        indices, indptr = matrix.indices.astype(index_dtype), matrix.indptr.astype(index_dtype)
        csr = sp.csr_array((matrix.data.astype(dtype), indices, indptr), shape=matrix.shape)
    else:
        coo = matrix.tocoo(copy=False)
        rows, shape = coo.row, coo.shape
        if skip_empty_rows:
            places, rows = np.unique(rows.astype(np.int64), return_inverse=True)
            shape = (len(places), shape[1])
        csr = sp.coo_array((coo.data.astype(dtype, copy=False), (rows, coo.col)), shape).tocsr()
    csr.sum_duplicates()
    if matrix.dtype == bool:
        np.minimum(csr.data, 1, out=csr.data)  # as in SciPy, True + True is True
    return csr, places


def _check_finite(arrays: Arrays) -> None:
    values = arrays.values
    if values.size == 0 or (np.isfinite(values.min()) and np.isfinite(values.max())):
        return
    bad = np.flatnonzero(~np.isfinite(values))
    row = np.searchsorted(arrays.indptr, bad[0], side="right") - 1
    row = row if arrays.places is None else arrays.places[row]
    raise InvalidValueError(
        f"A sparse matrix must hold finite values; found {len(bad)} non-finite in {values.dtype}, "
        f"the first being {values[bad[0]]} at row {row}, column {arrays.indices[bad[0]]}. Impute "
        f"or drop them, or rescale values too large for {values.dtype}."
    )
