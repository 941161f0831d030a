"""Walking a PyTensor graph, and choosing how each of its Ops is run."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import scipy.sparse
import torch
from pytensor.compile import SharedVariable
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import graph_inputs, toposort
from pytensor.scalar import ScalarOp
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.random.type import RandomType
from torch import Tensor

from ppl_devices.core.placement import CPU, Placement
from ppl_devices.models.errors import ModelError
from ppl_devices.models.pymc.lowering._linalg import is_linalg, lower_linalg
from ppl_devices.models.pymc.lowering._opaque import (
    Deferred,
    has_own_gradient,
    host_value,
    is_real_array,
    lower_on_host,
    lower_with_own_gradient,
)
from ppl_devices.models.pymc.lowering._scalar import lower_scalar, op_name
from ppl_devices.models.pymc.lowering._scan import lower_scan
from ppl_devices.models.pymc.lowering._sparse import is_sparse, lower_product, lower_stock
from ppl_devices.models.pymc.lowering._tensor import RULES, entry, take_in_batches
from ppl_devices.models.pymc.lowering.builder import (
    Builder,
    Known,
    LoweredGraph,
    NotLowered,
    Traced,
    Value,
    fixed_shape,
)
from ppl_devices.models.pymc.lowering.rewrites import rewritten, without_dims

_LARGEST_UNROLLED_BATCH = 500
_NEED_NO_VALUES = ("Shape", "Shape_i", "CheckParameterValue", "InitialPoint", "IfElse")


def lower_function(
    builder: Builder, examples: Mapping[Any, Tensor], outputs: Sequence[Any], *, stable: bool = True
) -> LoweredGraph:
    """`outputs` as a function of the variables in `examples`, with the data that they read now.

    Args:
        stable: first apply the rewrites that a log density relies on. They take some time.
    """
    inputs = {variable: builder.input(example) for variable, example in examples.items()}
    graph, data = rewritten(outputs) if stable and outputs else (without_dims(outputs), {})
    with torch.no_grad():
        return builder.finish(list(inputs.values()), lower_graph(builder, graph, data | inputs))


def evaluate(outputs: Sequence[Any]) -> list[np.ndarray]:
    """The values of graphs that read only data, found without a compiler."""
    builder = Builder(Placement(CPU, torch.float64))
    return [known.array for known in lower_graph(builder, without_dims(outputs), {})]


def is_random(outputs: Sequence[Any]) -> bool:
    return any(isinstance(variable.type, RandomType) for variable in graph_inputs(outputs))


def lower_graph(builder: Builder, outputs: Sequence[Any], given: Mapping[Any, Any]) -> list[Any]:
    """Record the steps from the variables in `given` to `outputs`."""
    values = dict(given)

    def value_of(variable: Any) -> Any:
        if variable not in values:
            if isinstance(variable, SharedVariable):
                values[variable] = Known(variable.get_value(borrow=True))
            elif isinstance(variable, Constant):
                values[variable] = Known(variable.data)
            else:
                raise ModelError(f"The model's graph has an input that has no value: {variable}.")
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
        if is_known:
            return _perform(node, inputs)
        return lower_on_host(builder, node, inputs, lower_graph)
    return results if isinstance(results, list) else [results]


def _apply_rule(builder: Builder, node: Any, inputs: list[Any]) -> Any:
    op, name = node.op, op_name(node.op)
    if any(isinstance(value, Deferred) for value in inputs):
        raise NotLowered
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
    if any("complex" in getattr(v, "dtype", "") for v in (*node.inputs, *node.outputs)):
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
        return lower_scan(builder, node, inputs, lower_graph)
    if has_own_gradient(op) and any(isinstance(value, Traced) for value in inputs):
        return lower_with_own_gradient(builder, node, inputs, lower_graph)
    if isinstance(op, OpFromGraph):
        given = dict(zip(op.inner_inputs, inputs, strict=True))
        return lower_graph(builder, op.inner_outputs, given)
    raise NotLowered


def _blockwise(builder: Builder, node: Any, inputs: list[Value]) -> Any:
    op, batch_dims = node.op.core_op, node.op.batch_ndim(node)
    if is_linalg(op):
        return lower_linalg(builder, op, node, inputs, batch_dims)
    if op_name(op) == "Subtensor" and not any(isinstance(i, slice) for i in op.idx_list):
        return take_in_batches(builder, batch_dims, *inputs)
    batch = np.broadcast_shapes(*(fixed_shape(value)[:batch_dims] for value in inputs))
    if not 0 < math.prod(batch) <= _LARGEST_UNROLLED_BATCH or not all(
        map(is_real_array, node.outputs)
    ):
        raise NotLowered
    core_node = node.op._create_dummy_core_node(node.inputs)
    rows = []
    for place in itertools.product(*map(range, batch)):
        entries = [
            entry(builder, v, tuple(min(i, n - 1) for i, n in zip(place, v.shape, strict=False)))
            for v in inputs
        ]
        rows.append(_lower_node(builder, core_node, entries))
    return [
        builder.emit(lambda *xs: torch.stack(xs).reshape(batch + xs[0].shape), *column)
        for column in zip(*rows, strict=True)
    ]


def _perform(node: Any, inputs: list[Known]) -> list[Known]:
    first: Any = inputs[0].value if inputs else None
    if op_name(node.op) == "DenseFromSparse":
        return inputs  # Left sparse until something other than a product or its shape needs it.
    if scipy.sparse.issparse(first) and tuple(getattr(node.op, "new_order", ())) == (1, 0):
        return [Known(first.T)]
    storage = {variable: [None] for variable in node.outputs}
    for variable, known in zip(node.inputs, inputs, strict=True):
        storage[variable] = [host_value(variable, known)]
    computed = {variable: [variable not in node.outputs] for variable in storage}
    with np.errstate(all="ignore"):
        try:
            node.op.make_thunk(node, storage, computed, [], impl="py")()
        except NotImplementedError:  # Some Ops have only C code.
            node.op.make_thunk(node, storage, computed, [])()
    return [Known(storage[variable][0]) for variable in node.outputs]
