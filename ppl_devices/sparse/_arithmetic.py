"""Products, scaling and elementwise maps: checking operands, and choosing what to build."""

from collections.abc import Callable
from numbers import Integral
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable, equal_computations
from pytensor.graph.traversal import graph_inputs
from pytensor.scalar import upcast
from pytensor.tensor import TensorVariable
from pytensor.tensor.type import DenseTensorType

from ppl_devices.core.errors import InvalidValueError, UnsupportedTypeError
from ppl_devices.sparse._expression import BAD_SCALE, Compressed, Expression, Map, Scaled
from ppl_devices.sparse._formats import is_sparse_data
from ppl_devices.sparse._graph import evaluate, is_constant, is_known, require, sized
from ppl_devices.sparse._operand import DensifyError, Operand, would_densify
from ppl_devices.sparse._ops import as_float, over_columns
from ppl_devices.sparse._selection import is_huge
from ppl_devices.sparse._store import Part

_KEEP_ZEROS = (
    "Only maps that take 0 to 0 keep it sparse. Apply the rest to the product instead: "
    "(X + c) @ b is X @ b + c * b.sum(), and exp(X) @ b is X.map(pt.expm1) @ b + b.sum()."
)


def is_sparse(value: Any) -> bool:
    if isinstance(value, Operand) or is_sparse_data(value):
        return True
    return isinstance(value, Variable) and hasattr(value.type, "format")


def dense_operand(value: Any, dtype: str) -> TensorVariable:
    """A floating-point variable. As in NumPy, a Python number takes the matrix's precision."""
    if type(value) in (bool, int, float):
        return pt.constant(np.asarray(value, dtype))
    if not isinstance(value, Variable):
        array = np.asanyarray(value)
        if array.dtype.kind not in "biuf" or np.ma.is_masked(array):
            raise UnsupportedTypeError(
                f"A SparseMatrix combines with real numbers, arrays of them and PyTensor tensors; "
                f"found {type(value).__name__} of {array.dtype}. Convert it, and fill any gaps."
            )
        value = pt.constant(np.array(array, upcast(array.dtype.name, dtype)))
    variable = pt.as_tensor_variable(value)
    if not isinstance(variable.type, DenseTensorType):
        raise UnsupportedTypeError(f"Expected a dense tensor; found {variable.type}.")
    return as_float(variable, at_least=dtype)


def product(matrix: Expression, other: Any, on_left: bool) -> TensorVariable:
    """`matrix @ other`, or `other @ matrix`, by NumPy's rules for vectors and batches."""
    if is_sparse(other):
        raise would_densify(
            "A product of two sparse matrices", "Multiply from the right: X @ (Y @ b)."
        )
    dense = dense_operand(other, matrix.dtype)
    if dense.ndim == 0:
        raise InvalidValueError("`@` takes a vector or a matrix; to scale by a number, use `*`.")
    axis = dense.ndim - 1 if on_left else max(dense.ndim - 2, 0)
    found, expected = dense.type.shape[axis], matrix.shape[0 if on_left else 1]
    if found is not None and isinstance(expected, int) and found != expected:
        raise InvalidValueError(
            f"Shape mismatch in a sparse product: the sparse matrix has shape {matrix.shape}, so "
            f"axis {axis} of the dense operand on its {'left' if on_left else 'right'} must have "
            f"length {expected}; found shape {dense.type.shape}. Is a transpose missing?"
        )
    return over_columns(lambda columns: matrix.dot(columns, on_left), dense, axis)


def scale(matrix: Expression, other: Any, divide: bool) -> Expression:
    """`matrix * other` or `matrix / other`, for a dense `other` that broadcasts to `matrix`."""
    if is_sparse(other):
        raise UnsupportedTypeError(
            "A SparseMatrix is scaled by numbers and dense tensors; found a sparse matrix. "
            "Combine the two in SciPy first."
        )
    factor = dense_operand(other, matrix.dtype)
    static = (1,) * (2 - factor.ndim) + factor.type.shape
    if factor.ndim > 2 or any(
        found not in (None, 1, expected) and isinstance(expected, int)
        for found, expected in zip(static, matrix.shape, strict=True)
    ):
        raise InvalidValueError(
            f"Shape mismatch: cannot scale a sparse matrix of shape {matrix.shape} by shape "
            f"{factor.type.shape}. Write X * s for columns and X * s[:, None] for rows."
        )
    fixed = evaluate(factor)[0] if is_constant(factor) else None
    if fixed is not None and np.isnan(fixed).any():
        raise would_densify("Scaling by NaN", "Impute the missing scales first.")
    axes = [axis for axis in (0, 1) if static[axis] != 1]
    if len(axes) == 2:
        return _scale_entries(matrix, factor, divide)
    is_singular = fixed is not None and bool((fixed == 0 if divide else np.isinf(fixed)).any())
    if not axes:
        if is_singular:
            raise would_densify("Division by 0" if divide else "Scaling by inf", "Check the scale.")
        factor = factor.squeeze()
        return Scaled(matrix, 1 / factor if divide else factor, None)
    (axis,) = axes
    factor = factor if factor.ndim == 1 else factor.squeeze(1 - axis)
    if isinstance(length := matrix.lengths[axis], int) and length == 1:
        factor = sized(factor, 1, BAD_SCALE)  # or the matrix would broadcast against it
    if is_singular or (fixed is None and _comes_from_data(factor)):
        # Normalising divides an empty row by zero. It must stay empty, and not turn into NaN.
        factor = pt.switch(matrix.occupied(axis), factor, 1)
    return Scaled(matrix, 1 / factor if divide else factor, axis)


def _comes_from_data(factor: TensorVariable) -> bool:
    return is_known(factor) or any(isinstance(source, Part) for source in graph_inputs([factor]))


def _scale_entries(matrix: Expression, factor: TensorVariable, divide: bool) -> Expression:
    factor = sized(sized(factor, matrix.lengths[0], BAD_SCALE).T, matrix.lengths[1], BAD_SCALE).T
    values, factors = matrix.values(), factor[matrix.coordinates()]
    return matrix.with_values(values / factors if divide else values * factors)


def map_values(matrix: Expression, function: Map, what: str) -> Expression:
    def apply(values: TensorVariable) -> TensorVariable:
        result = function(values)
        if not isinstance(result, TensorVariable) or result.ndim != values.ndim:
            raise UnsupportedTypeError(
                f"{what} must work on each value of a sparse matrix alone, and return a PyTensor "
                f"tensor; it returned {result!r}. To scale rows or columns, use `*`."
            )
        return as_float(result, at_least=values.dtype)

    at_zero = apply(pt.constant(np.zeros((), matrix.dtype)))
    if not is_constant(at_zero):
        message = str(would_densify(what, _KEEP_ZEROS))
        return matrix.map(lambda v: require(apply(v), pt.eq(at_zero, 0), message, DensifyError))
    if (found := evaluate(at_zero)[0]) != 0:
        raise would_densify(f"{what} takes 0 to {found}, and so", _KEEP_ZEROS)
    return matrix.map(apply)


def map_with_scalar(
    matrix: Expression, function: Callable[[Any, Any], TensorVariable], other: Any, what: str
) -> Expression:
    if is_sparse(other) or (scalar := dense_operand(other, matrix.dtype)).ndim:
        raise would_densify(f"{what} with anything but a scalar", _KEEP_ZEROS)
    return map_values(matrix, lambda values: function(values, scalar), what)


def combine(
    left: Expression, right: Expression, function: Callable[[Any, Any], TensorVariable], what: str
) -> Expression:
    """An elementwise operation on two matrices that store values in the same places."""
    if not equal_computations(
        left.coordinates() + _sizes(left), right.coordinates() + _sizes(right)
    ):
        raise UnsupportedTypeError(
            f"{what} needs two sparse matrices made from the same one by scaling or mapping. "
            f"Combine others in SciPy first, or combine their products: X @ b + Y @ b."
        )
    return left.with_values(function(left.values(), right.values()))


def _sizes(matrix: Expression) -> tuple[TensorVariable, ...]:
    return tuple(pt.as_tensor_variable(length) for length in matrix.lengths)


def reduce(matrix: Expression, axis: Any, keepdims: bool, average: bool) -> TensorVariable:
    listed = (0, 1) if axis is None else axis if isinstance(axis, tuple | list) else (axis,)
    if not listed or any(not isinstance(a, Integral) or not -2 <= int(a) < 2 for a in listed):
        raise InvalidValueError(f"axis must be 0, 1 or None for a sparse matrix; found {axis!r}.")
    axes = sorted({int(a) % 2 for a in listed})
    if len(axes) == 1:
        total = matrix.sum(axes[0])
    elif isinstance(matrix, Compressed) or any(map(is_huge, matrix.shape)):
        total = matrix.values().astype("float64").sum()
    else:
        total = matrix.sum(1).sum()
    for summed in axes if average else ():
        total = total / pt.as_tensor_variable(matrix.lengths[summed]).astype("float64")
    total = total.astype(matrix.dtype)
    return pt.expand_dims(total, axes) if keepdims else total
