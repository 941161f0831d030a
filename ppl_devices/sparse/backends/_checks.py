"""What every back end verifies before it reads memory, and how it reports a failure."""

from typing import Any

from ppl_devices.core.errors import InvalidValueError


class SparseIndexError(InvalidValueError, IndexError):
    """A selection names a row or a column that the matrix does not have."""


CORRUPT = (
    "The index arrays of a sparse matrix do not fit its shape or its values. Change a "
    "SparseMatrix only through X.set_value(matrix), and give stock PyTensor sparse variables "
    "valid int32 indices."
)
BAD_ROW = (
    "A row selected from a sparse matrix is out of range. If X.set_value changed the number of "
    "rows, change the selection too."
)
BAD_OPERAND = (
    "Shape mismatch in a sparse product: the dense operand's length differs from the sparse "
    "matrix's. If X.set_value changed the number of rows, change the data that goes with them."
)
BAD_VALUES = (
    "Shape mismatch in a sparse matrix: it needs exactly one value for each stored entry. If "
    "X.set_value changed the entries, change what was passed to with_values too."
)


def check_length(found: int, expected: int, message: str) -> None:
    if found != expected:
        raise InvalidValueError(f"{message} Found length {found}, expected {expected}.")


def row_count(indptr: Any, rows: Any) -> int:
    if indptr.shape[0] == 0:
        raise InvalidValueError(CORRUPT)
    return int(indptr.shape[0] - 1 if rows is None else rows.shape[0])


def check_product(
    transposed: bool, values: Any, indices: Any, indptr: Any, columns: int, dense: Any, rows: Any
) -> None:
    check_length(values.shape[0], indices.shape[0], BAD_VALUES)
    count = row_count(indptr, rows)
    check_length(dense.shape[0], count if transposed else columns, BAD_OPERAND)


def check_sampled_product(indptr: Any, left: Any, right: Any, rows: Any) -> None:
    check_length(left.shape[0], row_count(indptr, rows), BAD_OPERAND)
    if left.ndim == 2:
        check_length(left.shape[1], right.shape[1], BAD_OPERAND)


def check_indices(indices: Any, indptr: Any, columns: int, rows: Any) -> None:
    """For NumPy arrays and torch tensors alike."""
    if (
        indptr[0] != 0
        or indptr[-1] != len(indices)
        or (indptr[1:] < indptr[:-1]).any()
        or (len(indices) and not 0 <= int(indices.min()) <= int(indices.max()) < columns)
    ):
        raise InvalidValueError(CORRUPT)
    height = len(indptr) - 1
    if rows is not None and len(rows) and not -height <= rows.min() <= rows.max() < height:
        raise SparseIndexError(
            f"{BAD_ROW} Found {int(rows.min())} to {int(rows.max())} for {height} rows."
        )
