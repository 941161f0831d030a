"""The explicit ways out of a sparse expression."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
import scipy.sparse as sp

from ppl_devices.core.errors import InvalidValueError
from ppl_devices.sparse._expression import Expression
from ppl_devices.sparse._graph import evaluate, is_known, require
from ppl_devices.sparse._selection import is_huge


class TooLargeError(InvalidValueError, MemoryError):
    """A dense matrix was asked for that is larger than allowed."""


def _entries(matrix: Expression) -> list[Any]:
    lengths = [pt.as_tensor_variable(length) for length in matrix.lengths]
    return [matrix.values(), *matrix.coordinates(), *lengths]


def to_scipy(matrix: Expression) -> Any:
    entries = _entries(matrix)
    if not is_known(*entries):
        raise InvalidValueError(
            "This SparseMatrix depends on model variables, so it has no value yet. Evaluate "
            "X.values and X.coords at a point instead."
        )
    values, rows, columns, height, width = evaluate(*entries)
    coo = sp.coo_array((np.array(values), (rows, columns)), shape=(int(height), int(width)))
    return coo if is_huge(int(height)) else coo.tocsr()


def to_dense(matrix: Expression, max_bytes: float) -> Any:
    itemsize = np.dtype(matrix.dtype).itemsize
    advice = "Select fewer rows or columns first, or raise max_bytes."
    entries = values, rows, columns, height, width = _entries(matrix)
    shape: tuple[Any, ...] = matrix.shape
    if not all(isinstance(length, int) for length in shape) and is_known(height, width):
        shape = tuple(map(int, evaluate(height, width)))
    if all(isinstance(length, int) for length in shape):
        size = shape[0] * shape[1] * itemsize
        if not size <= max_bytes:
            raise TooLargeError(
                f"A dense copy of this {shape[0]} x {shape[1]} sparse matrix would take "
                f"{size / 2**30:.4g} GiB ({size} bytes), and max_bytes is {max_bytes}. {advice}"
            )
    if is_known(*entries):
        return to_scipy(matrix).toarray()
    # The shape may change before the graph runs, so it is checked again before anything is made.
    fits = height.astype("float64") * width * itemsize <= max_bytes
    message = f"A dense copy of this sparse matrix would take more than max_bytes. {advice}"
    zeros = pt.zeros((require(height, fits, message, TooLargeError), width), matrix.dtype)
    return pt.inc_subtensor(zeros[rows, columns], values)
