"""`shape` and `structured_dot`, for every kind of sparse matrix that a PyMC user meets."""

from __future__ import annotations

from typing import Any

import pytensor
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.tensor import TensorVariable

from ppl_devices.core.errors import UnsupportedTypeError
from ppl_devices.sparse._arithmetic import is_sparse
from ppl_devices.sparse._expression import Compressed, Expression, Shape
from ppl_devices.sparse._graph import evaluate, is_constant
from ppl_devices.sparse._matrix import SparseMatrix, sparse_matrix
from ppl_devices.sparse._ops import as_float
from ppl_devices.sparse._read import read


def shape(x: Any) -> Shape:
    """The shape of a `SparseMatrix`, a SciPy matrix or a PyTensor sparse variable.

    Each length is the integer that it is now, or a scalar variable if only a run can tell.
    """
    if not is_sparse(x):
        raise UnsupportedTypeError(
            f"shape takes a sparse matrix; found {type(x).__name__}. For a dense one, use x.shape."
        )
    if not _is_stock(x):
        return tuple(x.shape)
    return _stock_expression(x).shape if _held(x) is None else _held_shape(x)


def structured_dot(a: Any, b: Any) -> TensorVariable:
    """`a @ b`, where one is sparse and the other a dense vector, matrix or batch of matrices.

    The sparse one is a `SparseMatrix`, a SciPy matrix or a PyTensor sparse variable. Its gradient
    is with respect to its stored values only.
    """
    if is_sparse(a):
        return _as_matrix(a) @ b
    if is_sparse(b):
        return _as_matrix(b).__rmatmul__(a)
    raise UnsupportedTypeError(
        f"structured_dot needs one sparse operand; found {type(a).__name__} and "
        f"{type(b).__name__}. For two dense ones, write a @ b."
    )


def _is_stock(x: Any) -> bool:
    return isinstance(x, Variable) and not isinstance(x, SparseMatrix)


def _held(variable: Any) -> Any:
    """The SciPy matrix that a constant or a shared variable holds, else None."""
    if isinstance(variable, SharedVariable):
        return variable.get_value(borrow=True)
    return variable.data if isinstance(variable, Constant) else None


def _held_shape(variable: Any) -> Shape:
    height, width = _held(variable).shape
    return int(height), int(width)


def _as_matrix(x: Any) -> SparseMatrix:
    if not _is_stock(x):
        return sparse_matrix(x, None)
    if (held := _held(x)) is not None:
        read(held, None)  # raises if it is corrupt or not finite
        if max(*held.shape, held.nnz) >= 2**31:
            raise UnsupportedTypeError(
                f"PyTensor's sparse variables have 32-bit indices, too small for shape "
                f"{held.shape}. Pass the SciPy matrix itself, or policy.sparse(matrix)."
            )
    return SparseMatrix._of(_stock_expression(x))


class _Stock(Compressed):
    """The arrays of a stock variable, read as CSR. They may be unsorted and hold duplicates."""

    def __init__(self, values: Any, indices: Any, indptr: Any, lengths: Shape, now: Shape) -> None:
        self.arrays, self.fits = (as_float(values, _least_float(values)), indices, indptr), True
        self.dtype, self.lengths, self.now = self.arrays[0].dtype, lengths, now

    @property
    def shape(self) -> Shape:
        return self.now


def _least_float(values: TensorVariable) -> str:
    return "float32" if "float" in values.dtype else pytensor.config.floatX


def _stock_expression(variable: Any) -> Expression:
    from pytensor.sparse.basic import CSM, Transpose, csm_properties

    maker = variable.owner and variable.owner.op
    if isinstance(maker, Transpose):
        return _stock_expression(variable.owner.inputs[0]).transpose()
    # Going straight to the values keeps clear of CSM's gradient, which is wrong for duplicate
    # entries and has no gradient of its own.
    parts = variable.owner.inputs if isinstance(maker, CSM) else csm_properties(variable)
    values, indices, indptr, sizes = parts
    if isinstance(variable, Constant):
        static = variable.data.shape
    else:
        static = evaluate(sizes)[0] if is_constant(sizes) else variable.type.shape
    height, width = (
        pt.cast(sizes[axis], "int64") if length is None else int(length)
        for axis, length in enumerate(static)
    )
    lengths = height, width
    now = lengths if _held(variable) is None else _held_shape(variable)
    if variable.type.format == "csr":
        return _Stock(values, indices, indptr, lengths, now)
    return _Stock(values, indices, indptr, lengths[::-1], now[::-1]).transpose()
