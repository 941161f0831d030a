"""Walking a PyTensor graph, and the Ops that hold graphs of their own."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import scipy.sparse
import torch
from pytensor.compile import SharedVariable
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply, Constant
from pytensor.graph.traversal import toposort
from pytensor.scalar import ScalarOp, ScalarType
from pytensor.tensor import TensorType
from pytensor.tensor.elemwise import Elemwise
from torch import Tensor

from ppl_devices.models.errors import ModelError
from ppl_devices.models.pymc.lowering._linalg import is_linalg, lower_linalg
from ppl_devices.models.pymc.lowering._scalar import lower_scalar, op_name
from ppl_devices.models.pymc.lowering._sparse import is_sparse, lower_product, lower_stock
from ppl_devices.models.pymc.lowering._tensor import RULES
from ppl_devices.models.pymc.lowering.builder import (
    Builder,
    Known,
    NotLowered,
    Traced,
    Value,
    fixed_shape,
    static,
)
from ppl_devices.models.pymc.lowering.host import HostFunction

_LARGEST_UNROLLED_BATCH = 500
_SIZED_BY_VALUES = ("Nonzero", "Unique", "ARange", "Alloc", "Eye", "Repeat", "Reshape", "Split")
_NEED_NO_VALUES = ("Shape", "Shape_i", "CheckParameterValue", "InitialPoint", "IfElse")


def lower_graph(builder: Builder, outputs: Sequence[Any], given: Mapping[Any, Any]) -> list[Any]:
    """Record the steps from the variables in `given` to `outputs`.

    Raises `NotLowered`, with an Op's name, if that Op cannot even be run by itself on the host.
    """
    values = dict(given)

    def value_of(variable: Any) -> Any:
        if variable not in values:
            if isinstance(variable, SharedVariable):
                values[variable] = Known(variable.get_value(borrow=True))
            elif isinstance(variable, Constant):
                values[variable] = Known(variable.data)
            else:
                raise NotLowered(f"the free input {variable}")
        return values[variable]

    for node in toposort(outputs, blockers=list(given)):
        results = _lower_node(builder, node, [value_of(variable) for variable in node.inputs])
        values.update(zip(node.outputs, results, strict=True))
    return [value_of(output) for output in outputs]


def _lower_node(builder: Builder, node: Any, inputs: list[Any]) -> list[Any]:
    op = node.op
    is_known = all(isinstance(value, Known) for value in inputs)
    # On data, PyTensor's Python code is fast, except for elementwise Ops and inner graphs.
    if is_known and not (isinstance(op, Elemwise | OpFromGraph) or op_name(op) in _NEED_NO_VALUES):
        return _perform(node, inputs)
    try:
        results = _apply_rule(builder, node, inputs)
    except NotLowered:
        return _perform(node, inputs) if is_known else _on_host(builder, node, inputs)
    return results if isinstance(results, list) else [results]


def _apply_rule(builder: Builder, node: Any, inputs: list[Any]) -> Any:
    op, name = node.op, op_name(node.op)
    if type(op).__module__.startswith("pytensor.sparse"):
        return lower_stock(builder, node, *inputs)
    if name == "Product":
        return lower_product(builder, node, *inputs)
    if name in ("Shape", "Shape_i"):
        return RULES[name](builder, node, *inputs)
    if name == "Dot" and any(map(is_sparse, inputs)):
        return lower_stock(builder, node, *inputs)
    if not all(isinstance(value, Known | Traced) for value in inputs):
        raise NotLowered
    if isinstance(op, Elemwise | ScalarOp) and len(node.outputs) == 1:
        return lower_scalar(builder, getattr(op, "scalar_op", op), node.outputs[0].dtype, inputs)
    if name in RULES:
        return RULES[name](builder, node, *inputs)
    if is_linalg(op):
        return lower_linalg(builder, op, node, inputs, 0)
    if name == "Blockwise":
        return _blockwise(builder, node, inputs)
    if name == "Scan":
        return _scan(builder, node, inputs)
    if isinstance(op, OpFromGraph):
        return _inline(builder, op, inputs)
    raise NotLowered


def _inline(builder: Builder, op: Any, inputs: Sequence[Any]) -> list[Any]:
    return lower_graph(builder, op.inner_outputs, dict(zip(op.inner_inputs, inputs, strict=True)))


def _blockwise(builder: Builder, node: Any, inputs: list[Value]) -> Any:
    op, batch_dims = node.op.core_op, node.op.batch_ndim(node)
    if is_linalg(op):
        return lower_linalg(builder, op, node, inputs, batch_dims)
    batch = np.broadcast_shapes(*(fixed_shape(value)[:batch_dims] for value in inputs))
    if not 0 < math.prod(batch) <= _LARGEST_UNROLLED_BATCH:
        raise NotLowered
    core_node = node.op._create_dummy_core_node(node.inputs)
    rows = []
    for place in itertools.product(*map(range, batch)):
        entries = [
            _entry(builder, v, tuple(min(i, n - 1) for i, n in zip(place, v.shape, strict=False)))
            for v in inputs
        ]
        rows.append(_lower_node(builder, core_node, entries))
    return [
        builder.emit(lambda *xs: torch.stack(xs).reshape(batch + xs[0].shape), *column)
        for column in zip(*rows, strict=True)
    ]


def _scan(builder: Builder, node: Any, inputs: list[Value]) -> list[Value]:
    """Unroll a loop of fixed length."""
    info, steps = node.op.info, int(static(inputs[0]))
    if info.as_while or info.mit_mot_in_slices or info.n_untraced_sit_sot or steps == 0:
        raise NotLowered
    taps = [*info.mit_sot_in_slices, *info.sit_sot_in_slices]
    rest = iter(inputs[1:])
    sequences, buffers, lengths = (
        list(itertools.islice(rest, count)) for count in (info.n_seqs, len(taps), info.n_nit_sot)
    )
    constants = list(rest)
    histories = [
        [_entry(builder, buffer, step) for step in range(-min(lags))]
        for buffer, lags in zip(buffers, taps, strict=True)
    ] + [[] for _ in lengths]
    for step in range(steps):
        current = [_entry(builder, sequence, step) for sequence in sequences]
        earlier = [past[lag] for past, lags in zip(histories, taps, strict=False) for lag in lags]
        results = _inline(builder, node.op, [*current, *earlier, *constants])
        for history, result in zip(histories, results, strict=True):
            history.append(result)
    kept = [buffer.shape[0] for buffer in buffers] + [int(static(length)) for length in lengths]
    if any(length > len(history) for length, history in zip(kept, histories, strict=True)):
        raise NotLowered
    return [
        builder.emit(lambda *xs: torch.stack(xs), *history[-length:])
        for length, history in zip(kept, histories, strict=True)
    ]


def _entry(builder: Builder, value: Value, place: Any) -> Value:
    if isinstance(value, Known):
        return Known(value.array[place])
    return builder.emit(torch.Tensor.__getitem__, value, place)


def _perform(node: Any, inputs: list[Known]) -> list[Known]:
    first: Any = inputs[0].value if inputs else None
    if op_name(node.op) == "DenseFromSparse":
        return inputs  # Left sparse until something other than a product or its shape needs it.
    if scipy.sparse.issparse(first) and tuple(getattr(node.op, "new_order", ())) == (1, 0):
        return [Known(first.T)]
    storage = {variable: [None] for variable in node.outputs}
    for variable, known in zip(node.inputs, inputs, strict=True):
        storage[variable] = [_host_value(variable, known)]
    computed = {variable: [variable not in node.outputs] for variable in storage}
    with np.errstate(all="ignore"):
        try:
            node.op.make_thunk(node, storage, computed, [], impl="py")()
        except NotImplementedError:  # Some Ops have only C code.
            node.op.make_thunk(node, storage, computed, [])()
    return [Known(storage[variable][0]) for variable in node.outputs]


def _host_value(variable: Any, known: Known) -> Any:
    if isinstance(variable.type, ScalarType):
        return known.array.astype(variable.dtype)[()]
    if type(variable.type) is not TensorType:
        return known.value
    return known.array.astype(variable.dtype, copy=False)


def _on_host(builder: Builder, node: Any, inputs: list[Any]) -> list[Value]:
    op = node.op
    inner = getattr(op, "core_op", op.scalar_op if isinstance(op, Elemwise) else op)
    name = type(inner).__name__
    pairs = list(zip(node.inputs, inputs, strict=True))
    crossing = [variable for variable, value in pairs if not isinstance(value, Known)]
    if not all(_is_real_array(variable) for variable in (*crossing, *node.outputs)):
        raise NotLowered(name)
    twins = [
        variable.type.make_constant(_host_value(variable, value))
        if isinstance(value, Known)
        else variable.type()
        for variable, value in pairs
    ]
    free = [twin for twin in twins if not isinstance(twin, Constant)]
    like = torch.empty(0, dtype=builder.dtype, device=builder.placement.device)
    # Not by cloning, which the frozen nodes of PyTensor 3's inner graphs do not allow.
    twin = Apply(op, twins, [variable.type() for variable in node.outputs])
    function = HostFunction(free, twin.outputs, name, like)
    traced = [value for value in inputs if isinstance(value, Traced)]
    results = builder.emit_many(len(node.outputs), function, *traced, role=f"host:{name}")
    for index, (result, variable) in enumerate(zip(results, node.outputs, strict=True)):
        if isinstance(result, Traced) and op_name(op) in _SIZED_BY_VALUES:
            result.has_fixed_shape = None not in variable.type.shape
        elif isinstance(result, Traced) and result.has_fixed_shape:
            results[index] = builder.emit(_still_of_shape, result, result.shape, name)
    return results


def _still_of_shape(result: Tensor, shape: tuple[int, ...], name: str) -> Tensor:
    if result.shape != shape:
        raise ModelError(
            f"The Op {name} gave the shape {shape} at the start, and now {tuple(result.shape)}. "
            f"Its shape must not depend on the model's variables: pad its result."
        )
    return result


def _is_real_array(variable: Any) -> bool:
    return type(variable.type) is TensorType and "complex" not in variable.dtype
