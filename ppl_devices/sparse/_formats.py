"""The sparse formats of SciPy, torch and pandas, read without trusting their indices."""

import sys
from typing import Any

import numpy as np
import scipy.sparse as sp

from ppl_devices.core.errors import InvalidValueError, UnsupportedTypeError


def is_sparse_data(matrix: Any) -> bool:
    if sp.issparse(matrix):
        return True
    if _is_instance(matrix, "torch", "Tensor"):
        return str(matrix.layout).startswith("torch.sparse")
    return _is_instance(matrix, "pandas", "DataFrame") and any(
        _is_instance(dtype, "pandas", "SparseDtype") for dtype in matrix.dtypes
    )


def as_scipy(matrix: Any) -> Any:
    """Sparse data of two dimensions, with its index arrays checked. It may share their memory."""
    if sp.issparse(matrix):
        return _from_scipy(matrix)
    return _from_torch(matrix) if _is_instance(matrix, "torch", "Tensor") else _from_pandas(matrix)


def _is_instance(value: Any, module: str, name: str) -> bool:
    """Without importing the module: if it is not loaded, nothing of its types exists."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def _corrupt(problem: str) -> InvalidValueError:
    return InvalidValueError(
        f"The sparse matrix's index arrays are corrupt: {problem}. Rebuild it from its rows, "
        f"columns and values with scipy.sparse.coo_array."
    )


def _real(values: Any) -> np.ndarray:
    values = np.asarray(values)
    if values.dtype.kind not in "biuf":
        raise UnsupportedTypeError(
            f"A sparse matrix must hold booleans, integers or real numbers; found {values.dtype}. "
            f"Convert it, or keep real and imaginary parts in two matrices."
        )
    # SciPy's kernels take neither half precision nor the other byte order.
    dtype = np.dtype("float32") if values.dtype == np.float16 else values.dtype.newbyteorder("=")
    return values.astype(dtype, copy=False)


def _integers(name: str, array: Any) -> np.ndarray:
    array = np.asarray(array)
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise _corrupt(f"{name} must be a vector of integers, not {array.dtype} {array.shape}")
    return array


def _check_range(name: str, indices: np.ndarray, limit: int, count: int) -> None:
    if len(indices) != count:
        raise _corrupt(f"found {len(indices)} {name} for {count} values")
    if count and not 0 <= (low := int(indices.min())) <= int(indices.max()) < limit:
        found = low if low < 0 else int(indices.max())
        raise _corrupt(f"{name} must lie between 0 and {limit - 1}, but include {found}")


def _coo(values: Any, rows: Any, columns: Any, shape: tuple[int, int]) -> Any:
    values, rows, columns = _real(values), _integers("rows", rows), _integers("columns", columns)
    if values.ndim != 1:
        raise _corrupt(f"values must be a vector, but have shape {values.shape}")
    _check_range("row indices", rows, shape[0], len(values))
    _check_range("column indices", columns, shape[1], len(values))
    return sp.coo_array((values, (rows, columns)), shape=shape)


def _compressed(form: str, values: Any, indices: Any, indptr: Any, shape: tuple[int, int]) -> Any:
    values = _real(values)
    indices, indptr = _integers("indices", indices), _integers("indptr", indptr)
    block = values.shape[1:] if form == "bsr" else (1, 1)
    if values.ndim != (3 if form == "bsr" else 1) or 0 in block or any(np.mod(shape, block)):
        raise _corrupt(f"values of shape {values.shape} do not fit a {form} matrix of {shape}")
    major, minor = shape[::-1] if form == "csc" else (shape[0] // block[0], shape[1] // block[1])
    if len(indptr) != major + 1:
        raise _corrupt(f"indptr has length {len(indptr)}, expected {major + 1}")
    if indptr[0] != 0 or (indptr[1:] < indptr[:-1]).any():
        raise _corrupt("indptr must start at 0 and never decrease")
    if len(indices) != len(values) or indptr[-1] > len(indices):
        raise _corrupt(
            f"indptr ends at {indptr[-1]}, with {len(indices)} indices and {len(values)} values"
        )
    count = int(indptr[-1])  # SciPy allows spare room after the last entry
    _check_range("indices", indices[:count], minor, count)
    return getattr(sp, f"{form}_array")((values[:count], indices[:count], indptr), shape=shape)


def _from_scipy(matrix: Any) -> Any:
    """A checked view. SciPy's own `check_format` is partial, and changes the matrix."""
    if matrix.format == "lil":
        if list(map(len, matrix.rows)) != list(map(len, matrix.data)):
            raise _corrupt("the lists of columns and of values differ in length")
        if len(matrix.rows) != matrix.shape[0]:
            raise _corrupt(f"found {len(matrix.rows)} lists for {matrix.shape[0]} rows")
    if matrix.format not in ("csr", "csc", "bsr", "coo"):
        try:
            if matrix.format == "dia":
                matrix = sp.dia_array((_real(matrix.data), matrix.offsets), shape=matrix.shape)
            matrix = matrix.tocsr() if matrix.format == "lil" else matrix.tocoo()
        except (ValueError, OverflowError) as error:
            raise _corrupt(str(error)) from error
    if matrix.format == "coo":
        return _coo(matrix.data, matrix.row, matrix.col, matrix.shape)
    return _compressed(matrix.format, matrix.data, matrix.indices, matrix.indptr, matrix.shape)


def _from_torch(tensor: Any) -> Any:
    if tensor.dense_dim():
        raise UnsupportedTypeError(
            "A torch tensor must be sparse in both dimensions; this one has a dense dimension. "
            "Convert it with tensor.to_dense().to_sparse()."
        )

    from ppl_devices.core.torch_private import stored_indices, stored_values

    def host(part: Any) -> np.ndarray:
        part = part.detach().cpu()
        is_narrow = part.is_floating_point() and part.element_size() < 4
        return (part.float() if is_narrow else part).numpy(force=True)

    form, shape = str(tensor.layout).removeprefix("torch.sparse_"), tuple(tensor.shape)
    if form == "coo":
        # The public accessors want a coalesced tensor, and coalescing trusts the indices.
        rows, columns = host(stored_indices(tensor))
        return _coo(host(stored_values(tensor)), rows, columns, shape)
    values = host(tensor.values())
    if form in ("csr", "bsr"):
        indices, indptr = host(tensor.col_indices()), host(tensor.crow_indices())
        return _compressed(form, values, indices, indptr, shape)
    indices, indptr = host(tensor.row_indices()), host(tensor.ccol_indices())
    if form == "csc":
        return _compressed(form, values, indices, indptr, shape)
    return _compressed("bsr", values.transpose(0, 2, 1), indices, indptr, shape[::-1]).T


def _from_pandas(frame: Any) -> Any:
    rows, values = zip(*(_pandas_column(*item) for item in frame.items()), strict=True)
    indptr = np.cumsum([0, *map(len, rows)])
    return _compressed("csc", np.concatenate(values), np.concatenate(rows), indptr, frame.shape)


def _pandas_column(name: Any, column: Any) -> tuple[np.ndarray, np.ndarray]:
    is_sparse = _is_instance(column.dtype, "pandas", "SparseDtype")
    values = column.array.sp_values if is_sparse else column.to_numpy()
    if values.dtype.kind not in "biuf":
        raise UnsupportedTypeError(
            f"Column {name!r} must hold numbers, none of them missing; found {column.dtype}. "
            f"Encode text with pandas.get_dummies(..., sparse=True)."
        )
    if not np.isfinite(values).all():
        raise InvalidValueError(f"Column {name!r} has non-finite values. Impute or drop them.")
    if not is_sparse:
        return np.flatnonzero(values), values[values != 0]
    fill = column.array.fill_value
    if len(values) < len(column) and (sys.modules["pandas"].isna(fill) or fill != 0):
        raise InvalidValueError(
            f"Column {name!r} has the fill value {fill}, but a sparse matrix leaves out only "
            f"zeros. Store the column as pandas.SparseDtype(float, 0), with any gaps filled."
        )
    return column.array.sp_index.to_int_index().indices, values
