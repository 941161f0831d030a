"""Our sparse Ops, and PyTensor's own, on the shared sparse product."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from ppl_devices.models.products.kernels import Csr, scattered_product
from ppl_devices.models.pymc.lowering._scalar import cast, op_name
from ppl_devices.models.pymc.lowering.builder import (
    TAPE,
    Builder,
    Known,
    NotLowered,
    Traced,
    Value,
    static,
)


@dataclass(eq=False, frozen=True)
class Matrix:
    """A sparse matrix with a fixed pattern: CSR arrays, of its transpose if `transposed`."""

    values: Value
    indices: np.ndarray
    indptr: np.ndarray
    columns: int
    transposed: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        shape = (len(self.indptr) - 1, self.columns)
        return shape[::-1] if self.transposed else shape

    def coordinates(self) -> tuple[np.ndarray, np.ndarray]:
        """The row and the column of each stored value."""
        Csr(self.indices, self.indices, self.indptr, self.columns).checked()
        major = np.repeat(np.arange(len(self.indptr) - 1), np.diff(self.indptr))
        return (self.indices, major) if self.transposed else (major, self.indices)


def is_sparse(value: Any) -> bool:
    return isinstance(value, Matrix) or (
        isinstance(value, Known) and scipy.sparse.issparse(value.value)
    )


def lower_product(builder: Builder, node: Any, *inputs: Value) -> Value:
    """Our `Product`, whose optional last input selects rows."""
    values, indices, indptr, columns, dense, *rows = inputs
    transposed = node.op.transposed
    matrix = Matrix(values, static(indices), static(indptr), int(static(columns)), transposed)
    if not rows:
        return _multiply(builder, matrix, dense)
    count = len(matrix.indptr) - 1
    if isinstance(rows[0], Known):
        selection = Known(np.arange(count)[rows[0].value])
    else:
        selection = builder.emit(torch.remainder, rows[0], count)
    if isinstance(values, Traced) or not np.isfinite(values.array).all():
        matrix = _only_rows(builder, matrix, selection)
    if not transposed:
        return builder.emit(torch.index_select, _multiply(builder, matrix, dense), 0, selection)
    spread = builder.emit(
        lambda x, i: x.new_zeros((count, *x.shape[1:])).index_add(0, i, x), dense, selection
    )
    return _multiply(builder, matrix, spread)


def lower_stock(builder: Builder, node: Any, *inputs: Any) -> Any:
    """An Op of `pytensor.sparse`, or a dense product with a densified sparse matrix."""
    name = op_name(node.op)
    if name in ("StructuredDot", "Dot"):
        left, right = inputs
        if is_sparse(left) == is_sparse(right):
            raise NotLowered
        if is_sparse(left):
            return _multiply(builder, _as_matrix(left), right)
        flipped = _multiply(builder, _transpose(_as_matrix(right)), builder.emit(torch.t, left))
        return builder.emit(torch.t, flipped)
    if name == "CSM":
        values, indices, indptr, shape = inputs
        transposed = node.op.format == "csc"
        columns = int(static(shape)[0 if transposed else 1])
        return Matrix(values, static(indices), static(indptr), columns, transposed)
    if name.startswith(("SparseDenseMultiply", "SparseDenseVectorMultiply", "MultiplySparseDense")):
        return _scale(builder, _as_matrix(inputs[0]), inputs[1], by_rows=False)
    if name in ("ColScaleCSC", "RowScaleCSC"):
        return _scale(builder, _as_matrix(inputs[0]), inputs[1], by_rows=name == "RowScaleCSC")
    matrix = inputs[0]
    if not isinstance(matrix, Matrix):
        raise NotLowered
    if name == "Transpose":
        return _transpose(matrix)
    if name == "Cast" and node.outputs[0].dtype.startswith("float"):
        return matrix
    if name == "CSMProperties":
        constants = matrix.indices, matrix.indptr, np.array(matrix.shape)
        return [matrix.values, *map(Known, constants)]
    if name == "SpSum":
        matrix = _transpose(matrix) if node.op.axis == 0 else matrix
        sums = _multiply(builder, matrix, Known(np.ones(matrix.shape[1])))
        return builder.emit(torch.sum, sums) if node.op.axis is None else sums
    raise NotLowered


def _as_matrix(value: Any) -> Matrix:
    if isinstance(value, Matrix):
        return value
    if not is_sparse(value):
        raise NotLowered
    held = value.value
    transposed = held.format == "csc"
    columns = held.shape[0 if transposed else 1]
    return Matrix(Known(held.data), held.indices, held.indptr, columns, transposed)


def _only_rows(builder: Builder, matrix: Matrix, selection: Value) -> Matrix:
    """With zeros in the other stored rows, whose values may lie outside a map's domain."""
    rows = Known(matrix.coordinates()[matrix.transposed])
    count = len(matrix.indptr) - 1
    is_kept = builder.emit(
        lambda chosen, rows: chosen.new_zeros(count).index_fill(0, chosen, 1)[rows] > 0,
        selection,
        rows,
    )
    values = builder.emit(torch.where, is_kept, matrix.values, 0.0, role="switch")
    return replace(matrix, values=values)


def _transpose(matrix: Matrix) -> Matrix:
    return replace(matrix, transposed=not matrix.transposed)


def _scale(builder: Builder, matrix: Matrix, factor: Value, *, by_rows: bool) -> Matrix:
    rows, columns = matrix.coordinates()
    index = [(), (rows if by_rows else columns,), (rows, columns)][len(factor.shape)]
    factors = builder.emit(lambda x, *i: x[i], cast(builder, factor, "f"), *map(Known, index))
    values = builder.emit(torch.mul, cast(builder, matrix.values, "f"), factors)
    return replace(matrix, values=values)


def _multiply(builder: Builder, matrix: Matrix, dense: Value) -> Value:
    dense = cast(builder, dense, "f")
    if isinstance(matrix.values, Traced):
        if dense.shape[0] != matrix.shape[1]:
            raise NotLowered
        rows, columns = map(Known, matrix.coordinates())
        return builder.emit(scattered_product, matrix.values, rows, columns, matrix.shape[0], dense)
    kernel = builder.kernel(Csr(matrix.values.value, matrix.indices, matrix.indptr, matrix.columns))

    def multiply(tape: Any, dense: Tensor) -> Tensor:
        return tape.multiply(kernel, dense, transposed=matrix.transposed)

    return builder.emit(multiply, TAPE, dense)
