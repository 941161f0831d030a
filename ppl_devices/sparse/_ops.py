"""The two Ops that all sparse arithmetic is made of. Their derivatives are made of them too.

Both see a CSR matrix as plain dense variables, so there is nothing that PyTensor could densify.
An optional last input, `rows`, selects rows of the matrix without copying them.
"""

import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import pytensor.tensor as pt
from pytensor.gradient import disconnected_type
from pytensor.graph.basic import Apply, Constant
from pytensor.graph.replace import _vectorize_node
from pytensor.link.c.op import COp
from pytensor.scalar import upcast
from pytensor.tensor import TensorVariable
from pytensor.tensor.blockwise import Blockwise

from ppl_devices.core.errors import InvalidValueError, UnsupportedTypeError
from ppl_devices.sparse.backends import _c, _scipy

_FLOATS = ("float32", "float64")
_UNREGISTERED = {
    f"pytensor.link.{name}.dispatch": f"ppl_devices.sparse.backends._{name}"
    for name in ("jax", "numba", "pytorch")
}


class _SparseOp(COp):
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # PyTensor has no hook for a back end being loaded, and loading all three is slow. Each
        # finds its kernels by `singledispatch`, which reads this attribute first.
        for back_end in tuple(_UNREGISTERED):
            if back_end in sys.modules and (kernels := _UNREGISTERED.pop(back_end, None)):
                import_module(kernels)
        return type(self)

    def L_op(self, inputs: Any, outputs: Any, cotangents: Any) -> Any:
        """PyTensor 2's name for `pullback`."""
        return self.pullback(inputs, outputs, cotangents)

    def c_support_code(self, **kwargs: Any) -> str:
        return _c.KERNELS

    def c_code_cache_version(self) -> tuple[int]:
        return (_c.VERSION,)


class Product(_SparseOp):
    """`A @ dense`, or `A.T @ dense`, for a dense vector or matrix."""

    __props__ = ("transposed",)

    def __init__(self, transposed: bool = False) -> None:
        self.transposed = transposed
        super().__init__()

    def make_node(
        self, values: Any, indices: Any, indptr: Any, columns: Any, dense: Any, *rows: Any
    ) -> Apply:
        values, dense = as_float(values), pt.as_tensor_variable(dense)
        dense = as_float(dense, at_least=values.dtype)
        columns = pt.as_tensor_variable(columns, dtype="int64").astype("int64")
        indices, indptr, *selection = _index_inputs(indices, indptr, rows)
        if values.ndim != 1 or dense.ndim not in (1, 2):
            raise InvalidValueError(
                f"{self} takes a vector of values and a dense vector or matrix; found "
                f"{values.ndim} and {dense.ndim} dimensions."
            )
        if self.transposed:
            length = int(columns.data) if isinstance(columns, Constant) else None
        else:
            length = selection[0].type.shape[0] if selection else None
        output = pt.tensor(dtype=dense.dtype, shape=(length, *dense.type.shape[1:]))
        return Apply(self, [values, indices, indptr, columns, dense, *selection], [output])

    def perform(self, node: Apply, inputs: Sequence[Any], outputs: Any) -> None:
        outputs[0][0] = _scipy.product(self.transposed, *inputs)

    def c_code(self, node: Apply, name: str, inputs: Any, outputs: Any, sub: Any) -> str:
        return _c.product(self.transposed, inputs, outputs[0], sub["fail"])

    def infer_shape(self, *args: Any) -> list[tuple[Any, ...]]:
        node, shapes = args[-2:]  # PyTensor 2 passes the graph first.
        if self.transposed:
            length = node.inputs[3]
        else:
            length = shapes[5][0] if len(shapes) > 5 else shapes[2][0] - 1
        return [(length, *shapes[4][1:])]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[position in (0, 4)] for position in range(len(node.inputs))]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Any]:
        values, indices, indptr, columns, dense, *rows = inputs
        (cotangent,) = cotangents
        left, right = (dense, cotangent) if self.transposed else (cotangent, dense)
        gradients = [disconnected_type() for _ in inputs]
        gradients[0] = SampledProduct()(indices, indptr, left, right, *rows)
        gradients[4] = Product(not self.transposed)(
            values, indices, indptr, columns, cotangent, *rows
        )
        return gradients


class SampledProduct(_SparseOp):
    """The entries of `left @ right.T` at the places where `A` stores a value."""

    __props__ = ()

    def make_node(self, indices: Any, indptr: Any, left: Any, right: Any, *rows: Any) -> Apply:
        left = as_float(left)
        right = as_float(right, at_least=left.dtype)
        left = left.astype(right.dtype)
        indices, indptr, *selection = _index_inputs(indices, indptr, rows)
        if left.ndim != right.ndim or left.ndim not in (1, 2):
            raise InvalidValueError(
                f"{self} takes two vectors or two matrices; found {left.ndim} and {right.ndim} "
                f"dimensions."
            )
        output = pt.tensor(dtype=left.dtype, shape=indices.type.shape)
        return Apply(self, [indices, indptr, left, right, *selection], [output])

    def perform(self, node: Apply, inputs: Sequence[Any], outputs: Any) -> None:
        outputs[0][0] = _scipy.sampled_product(*inputs)

    def c_code(self, node: Apply, name: str, inputs: Any, outputs: Any, sub: Any) -> str:
        return _c.sampled_product(inputs, outputs[0], sub["fail"])

    def infer_shape(self, *args: Any) -> list[tuple[Any, ...]]:
        return [args[-1][0]]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[position in (2, 3)] for position in range(len(node.inputs))]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Any]:
        indices, indptr, left, right, *rows = inputs
        columns = right.shape[0] if right.type.shape[0] is None else right.type.shape[0]
        matrix = (cotangents[0], indices, indptr, columns)
        gradients = [disconnected_type() for _ in inputs]
        gradients[2] = Product(transposed=False)(*matrix, right, *rows)
        gradients[3] = Product(transposed=True)(*matrix, left, *rows)
        return gradients


def as_float(value: Any, at_least: str = "float32") -> TensorVariable:
    """`value` in the narrowest of float32 and float64 that holds both it and `at_least`."""
    variable = pt.as_tensor_variable(value)
    dtype = upcast(variable.dtype, at_least)
    if dtype not in _FLOATS:
        raise UnsupportedTypeError(
            f"Sparse products take real numbers; found {variable} of dtype {variable.dtype}. "
            f"Multiply the real and imaginary parts separately."
        )
    return variable.astype(dtype)


def _index_inputs(indices: Any, indptr: Any, rows: Sequence[Any]) -> list[TensorVariable]:
    vectors = [pt.as_tensor_variable(vector) for vector in (indices, indptr, *rows)]
    if len(rows) > 1 or any(v.ndim != 1 or "int" not in v.dtype for v in vectors):
        found = ", ".join(str(vector.type) for vector in vectors)
        raise UnsupportedTypeError(f"Sparse indices must be vectors of integers; found {found}.")
    dtype = "int32" if vectors[0].dtype == vectors[1].dtype == "int32" else "int64"
    return [v.astype(dtype) for v in vectors[:2]] + [v.astype("int64") for v in vectors[2:]]


def over_columns(multiply: Any, dense: TensorVariable, axis: int) -> TensorVariable:
    """Apply `multiply`, which takes a vector or a matrix, along one axis of any array."""
    front = pt.moveaxis(dense, axis, 0)
    if front.ndim <= 2:
        return pt.moveaxis(multiply(front), 0, axis)
    rest = [front.shape[i] if n is None else n for i, n in enumerate(front.type.shape) if i]
    width = rest[0]
    for length in rest[1:]:
        width = width * length
    product = multiply(front.reshape((front.shape[0], width)))
    length = product.shape[0] if product.type.shape[0] is None else product.type.shape[0]
    return pt.moveaxis(product.reshape((length, *rest)), 0, axis)


@_vectorize_node.register(_SparseOp)
def _vectorize(op: _SparseOp, node: Apply, *inputs: TensorVariable) -> Any:
    batched = [new.ndim > old.ndim for new, old in zip(inputs, node.inputs, strict=True)]
    if not any(batched):
        return op.make_node(*inputs)
    if isinstance(op, Product) and batched[4] and sum(batched) == 1:
        # One pass over the matrix serves the whole batch.
        axis = inputs[4].ndim - node.inputs[4].ndim
        return over_columns(lambda d: op(*inputs[:4], d, *inputs[5:]), inputs[4], axis).owner

    def core(name: str, variable: TensorVariable) -> str:
        return "(" + ",".join(f"{name}_{axis}" for axis in range(variable.ndim)) + ")"

    arguments = ",".join(core(f"i{n}", variable) for n, variable in enumerate(node.inputs))
    signature = f"{arguments}->{core('o', node.outputs[0])}"
    return Blockwise(op, signature=signature).make_node(*inputs)
