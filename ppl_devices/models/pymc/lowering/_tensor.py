"""PyTensor's tensor Ops in torch: shapes, reductions and indexing."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppl_devices.models.pymc.lowering._scalar import cast, op_name
from ppl_devices.models.pymc.lowering.builder import (
    Builder,
    Known,
    NotLowered,
    Traced,
    Value,
    fixed_shape,
    static,
)

# Takes the builder, the node and the node's inputs; gives a value or a list of them.
Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}
IDENTITIES = (
    *("TensorFromScalar", "ScalarFromTensor", "SpecifyShape", "SpecifyAssumptions", "InitialPoint"),
    *("CpuContiguous", "ViewOp", "DeepCopyOp", "OutputGuard"),
    *("TensorFromXTensor", "XTensorFromTensor", "Rename"),
)
CHECKS = ("CheckParameterValue", "CheckAndRaise", "Assert", "TruncationCheck")


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def as_output(builder: Builder, node: Any, *values: Value) -> list[Value]:
    """`values` as booleans, integers or floats, whichever the node's output is."""
    return [cast(builder, value, np.dtype(node.outputs[0].dtype).kind) for value in values]


def entry(builder: Builder, value: Value, place: Any) -> Value:
    """`value[place]`, for integers and slices."""
    if isinstance(value, Known):
        return Known(value.array[place])
    return builder.emit(Tensor.__getitem__, value, place)


def _ints(value: Value) -> list[int]:
    return [int(length) for length in np.ravel(static(value))]


def _axes(axis: Any, ndim: int) -> tuple[int, ...]:
    return tuple(range(ndim)) if axis is None else tuple(int(a) % ndim for a in np.ravel(axis))


@rule(*IDENTITIES)
def _identity(builder: Builder, node: Any, x: Value, *rest: Value) -> Value:
    return x


@rule("ZeroGrad", "DisconnectedGrad")
def _detach(builder: Builder, node: Any, x: Value) -> Value:
    return builder.emit(torch.detach, x)


@rule(*CHECKS)
def _check(builder: Builder, node: Any, x: Value, *conditions: Value) -> Value:
    """A failed check on the variables is a point of zero density."""
    is_soft = getattr(node.op, "can_be_replaced_by_ninf", False)
    for condition in conditions:
        holds = builder.emit(torch.all, cast(builder, condition, "b"))
        if isinstance(holds, Known) and holds.value:
            continue
        if isinstance(holds, Known) and not is_soft:
            raise node.op.exc_type(node.op.msg)
        if node.outputs[0].dtype.startswith("float"):
            x = builder.emit(torch.where, holds, x, -math.inf if is_soft else math.nan)
    return x


@rule("Shape", "Shape_i")
def _shape(builder: Builder, node: Any, x: Value) -> Value:
    part = getattr(node.op, "i", slice(None))
    if isinstance(x, Traced) and not x.has_fixed_shape:
        return builder.emit(lambda x: torch.tensor(x.shape[part], device=x.device), x)
    return Known(np.array(x.shape, dtype=np.int64)[part])


@rule("DimShuffle")
def _dim_shuffle(builder: Builder, node: Any, x: Value) -> Value:
    order = node.op.new_order
    kept = [axis for axis in order if axis != "x"]
    permutation = kept + [axis for axis in range(len(x.shape)) if axis not in kept]
    if permutation != sorted(permutation):
        x = builder.emit(torch.permute, x, permutation)

    def reshape(x: Tensor) -> Tensor:
        lengths = iter(x.shape)
        return x.reshape([1 if axis == "x" else next(lengths) for axis in order])

    return builder.emit(reshape, x)


@rule("Reshape")
def _reshape(builder: Builder, node: Any, x: Value, shape: Value) -> Value:
    return builder.emit(torch.reshape, x, _ints(shape))


@rule("JoinDims")
def _join_dims(builder: Builder, node: Any, x: Value) -> Value:
    start, stop = node.op.start_axis, node.op.start_axis + node.op.n_axes
    return builder.emit(lambda x: x.reshape(*x.shape[:start], -1, *x.shape[stop:]), x)


@rule("SplitDims")
def _split_dims(builder: Builder, node: Any, x: Value, shape: Value) -> Value:
    axis, lengths = node.op.axis, _ints(shape)
    return builder.emit(lambda x: x.reshape((*x.shape[:axis], *lengths, *x.shape[axis + 1 :])), x)


@rule("Alloc")
def _alloc(builder: Builder, node: Any, x: Value, *shape: Value) -> Value:
    return builder.emit(Tensor.expand, x, [int(static(length)) for length in shape])


@rule("MakeVector")
def _make_vector(builder: Builder, node: Any, *values: Value) -> Value:
    return builder.emit(lambda *xs: torch.stack(xs), *as_output(builder, node, *values))


@rule("Join")
def _join(builder: Builder, node: Any, *values: Value) -> Value:
    # PyTensor 2 passes axes as inputs; PyTensor 3 keeps them on the Op.
    has_axis = hasattr(node.op, "axis")
    axis, values = (node.op.axis, values) if has_axis else (int(static(values[0])), values[1:])
    return builder.emit(lambda *xs: torch.cat(xs, axis), *as_output(builder, node, *values))


@rule("Split")
def _split(builder: Builder, node: Any, x: Value, *rest: Value) -> list[Value]:
    axis = int(static(rest[0])) if len(rest) == 2 else node.op.axis
    return builder.emit_many(len(node.outputs), torch.split, x, _ints(rest[-1]), axis)


@rule("SortOp", "ArgSortOp")
def _sort(builder: Builder, node: Any, x: Value, *rest: Value) -> Value:
    axis, part = int(static(rest[0])) if rest else node.op.axis, op_name(node.op) == "ArgSortOp"
    return builder.emit(lambda x: x.sort(dim=axis, stable=True)[part], x)


@rule("XLogY", "XLog1PY")
def _x_log_y(builder: Builder, node: Any, *values: Value) -> Value:
    is_plain = op_name(node.op) == "XLogY"
    function, pole = (torch.xlogy, 0) if is_plain else (torch.special.xlog1py, -1)

    def x_log_y(x: Tensor, y: Tensor) -> Tensor:
        return function(x, torch.where((x == 0) & (y == pole), 1.0, y))  # Or the slope is 0 / 0.

    return builder.emit(x_log_y, *as_output(builder, node, *values), role="steep")


@rule("Repeat")
def _repeat(builder: Builder, node: Any, x: Value, repeats: Value) -> Value:
    axis = node.op.axis
    if axis is None:
        x, axis = builder.emit(torch.flatten, x), 0
    places = Known(np.repeat(np.arange(fixed_shape(x)[axis]), static(repeats)))
    return builder.emit(torch.index_select, x, axis, places)


@rule("CumOp")
def _cumulate(builder: Builder, node: Any, x: Value) -> Value:
    if node.op.axis is None:
        x = builder.emit(torch.flatten, x)
    function = torch.cumsum if node.op.mode == "add" else torch.cumprod
    return builder.emit(function, *as_output(builder, node, x), node.op.axis or 0)


def _product(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    return functools.reduce(torch.prod, sorted(axes, reverse=True), x)


_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "Sum": torch.sum,
    "Prod": _product,
    "Max": torch.amax,
    "Min": torch.amin,
    "All": torch.all,
    "Any": torch.any,
    "LogSumExp": torch.logsumexp,
}


@rule(*_REDUCTIONS)
def _reduce(builder: Builder, node: Any, x: Value) -> Value:
    (x,) = as_output(builder, node, x)
    axes = _axes(node.op.axis, len(x.shape))
    if any(x.shape[axis] == 0 for axis in axes) and op_name(node.op) in ("Max", "Min"):
        raise NotLowered
    return builder.emit(_REDUCTIONS[op_name(node.op)], x, axes) if axes else x


@rule("Argmax")
def _argmax(builder: Builder, node: Any, x: Value) -> Value:
    axes = _axes(node.op.axis, len(x.shape))
    last = tuple(range(-len(axes), 0))
    if node.inputs[0].dtype == "bool":
        x = cast(builder, x, "i")
    return builder.emit(lambda x: x.movedim(axes, last).flatten(last[0]).argmax(-1), x)


@rule("Softmax", "LogSoftmax")
def _softmax(builder: Builder, node: Any, x: Value) -> Value:
    (x,) = as_output(builder, node, x)
    axes, is_log = _axes(node.op.axis, len(x.shape)), op_name(node.op) == "LogSoftmax"
    if len(axes) == 1:
        return builder.emit(torch.log_softmax if is_log else torch.softmax, x, axes[0])
    logs = builder.emit(lambda x: x - x.logsumexp(axes, keepdim=True), x)
    return logs if is_log else builder.emit(torch.exp, logs)


@rule("IfElse")
def _if_else(builder: Builder, node: Any, condition: Value, *values: Value) -> list[Value]:
    count = len(node.outputs)
    if isinstance(condition, Known):
        return list(values[:count] if condition.value else values[count:])
    pairs = list(zip(values[:count], values[count:], strict=True))
    if any(fixed_shape(chosen) != fixed_shape(other) for chosen, other in pairs):
        raise NotLowered
    condition = cast(builder, condition, "b")
    return [builder.emit(torch.where, condition, *pair, role="switch") for pair in pairs]


@rule("Subtensor", "AdvancedSubtensor", "AdvancedSubtensor1")
def _subtensor(builder: Builder, node: Any, x: Value, *inputs: Value) -> Value:
    index = _index(node.op, inputs)
    if any(isinstance(item, Traced) for item in index):
        result = builder.emit(_take, x, *_for_torch(index))
        result.has_fixed_shape &= not any(_is_traced_mask(item) for item in index)
        return result
    if _is_basic(index):
        return builder.emit(Tensor.__getitem__, x, tuple(index))
    if np.ndim(index[0]) == 1 and all(_is_whole_slice(item) for item in index[1:]):
        rows = np.arange(fixed_shape(x)[0])[index[0]]
        return builder.emit(torch.index_select, x, 0, Known(rows))
    places = _places(x, index)
    taken = builder.emit(lambda x, i: x.reshape(-1).index_select(0, i), x, Known(places.ravel()))
    return builder.emit(torch.reshape, taken, places.shape)


@rule("IncSubtensor", "AdvancedIncSubtensor", "AdvancedIncSubtensor1")
def _inc_subtensor(builder: Builder, node: Any, x: Value, y: Value, *inputs: Value) -> Value:
    index = _index(node.op, inputs)
    x, y = as_output(builder, node, x, y)
    if any(isinstance(item, Traced) for item in index):
        raise NotLowered
    places = _places(x, index)
    y = builder.emit(lambda y: y.expand(places.shape).reshape(-1), y)
    flat, sets = places.ravel(), node.op.set_instead_of_inc
    if sets or getattr(node.op, "ignore_duplicates", False):
        # Of repeated indices the last wins, as in NumPy.
        unique, from_end = np.unique(flat[::-1], return_index=True)
        flat, y = unique, builder.emit(torch.index_select, y, 0, Known(len(flat) - 1 - from_end))
    write = torch.scatter if sets else torch.index_add
    return builder.emit(
        lambda x, i, y: write(x.reshape(-1), 0, i, y).reshape(x.shape), x, Known(flat), y
    )


def _index(op: Any, inputs: tuple[Value, ...]) -> list[Any]:
    """The index as NumPy takes it, but for entries that depend on the variables."""
    remaining: Iterator[Any] = (v if isinstance(v, Traced) else _plain(v.value) for v in inputs)
    if op_name(op).endswith("1") or not hasattr(op, "idx_list"):
        return list(remaining)

    def bound(part: Any) -> Any:
        value = None if part is None else next(remaining)
        if isinstance(value, Traced):
            raise NotLowered
        return value

    return [
        slice(bound(item.start), bound(item.stop), bound(item.step))
        if isinstance(item, slice)
        else next(remaining)
        for item in op.idx_list
    ]


def _plain(item: Any) -> Any:
    if isinstance(item, slice):
        return slice(_plain(item.start), _plain(item.stop), _plain(item.step))
    is_integer = item is not None and np.ndim(item) == 0 and np.asarray(item).dtype.kind in "iu"
    return int(item) if is_integer else item


def _is_basic(index: list[Any]) -> bool:
    return all(
        item is None or type(item) is int or (isinstance(item, slice) and (item.step or 1) > 0)
        for item in index
    )


def _is_whole_slice(item: Any) -> bool:
    return isinstance(item, slice) and item == slice(None)


def _is_traced_mask(item: Any) -> bool:
    return isinstance(item, Traced) and item.example.dtype is torch.bool


def _for_torch(index: list[Any]) -> list[Any]:
    if any(isinstance(item, slice) and (item.step or 1) < 0 for item in index):
        raise NotLowered  # Torch has no negative steps.
    return [Known(item) if isinstance(item, np.ndarray | int) else item for item in index]


def _take(x: Tensor, *index: Any) -> Tensor:
    # Torch would read a scalar index on the host. And to NumPy an integer beside an array is an
    # array too, which decides the order of the axes.
    taken = x[tuple(torch.atleast_1d(i) if isinstance(i, Tensor) else i for i in index)]
    if any(isinstance(i, Tensor) and (i.dim() or i.dtype is torch.bool) for i in index):
        return taken
    scalars = tuple(0 if isinstance(i, Tensor) else i for i in index)
    return taken.reshape(np.broadcast_to(0, x.shape)[scalars].shape)


def take_in_batches(builder: Builder, batch_dims: int, x: Value, *indices: Value) -> Value:
    """`x[i, j, ...]` for each entry of a batch of arrays and of scalar indices."""
    rows = np.indices(fixed_shape(x)[:batch_dims], sparse=True)
    return builder.emit(_take, x, *map(Known, rows), *indices)


def _places(x: Value, index: list[Any]) -> np.ndarray:
    """The flat positions that `index` selects. NumPy works them out, so its rules hold."""
    return np.array(np.arange(math.prod(fixed_shape(x))).reshape(x.shape)[tuple(index)])
