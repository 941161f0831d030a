"""Replacing what a GPU would compute differently in each run, or could not capture.

A GPU adds to repeated positions atomically, in whatever order its threads arrive, and one changed
bit changes all of a chain's later draws. Only `index_put` sorts the positions first.
"""

from collections.abc import Callable

import torch
from torch import fx
from torch.fx.node import Argument, Target

from ppl_devices.compiler.trace._edit import insert
from ppl_devices.compiler.trace.record import Trace

aten = torch.ops.aten
# The target, indices and values for `index_put`, or `None` to keep the operator.
Operands = tuple[Argument, Argument, Argument] | None

# These would copy a number from the host at every call, as in `x[mask] = 0`.
_FETCHING = frozenset({aten.index_put.default, aten.where.self, aten.fill.Tensor})


def suit_accelerator(trace: Trace) -> Trace:
    """Changes a graph without writes in place, but none of its operations on the CPU."""
    graph = trace.graph
    for node in trace.operations:
        if "device" not in node.meta or node.meta["device"].type == "cpu":
            continue
        with graph.inserting_before(node):
            if node.target in _FETCHING:
                _fetch_numbers(node)
            elif _is_atomic(node) and (parts := _SUMS[node.target](node, *node.args)):
                node.target, node.args, node.kwargs = aten.index_put.default, (*parts, True), {}
    return trace


def _is_atomic(node: fx.Node) -> bool:
    return node.target in _SUMS and node.meta["dtype"].is_floating_point


def _fetch_numbers(node: fx.Node) -> None:
    """The copies are of constants, so `simplify` makes them once."""
    for source in node.all_input_nodes:
        if source.meta.get("shape") == () and source.meta["device"].type == "cpu":
            place = {"device": node.meta["device"]}
            copy = insert(node.graph, aten._to_copy.default, source, like=source, **place)
            copy.kwargs = place
            node.replace_input_with(source, copy)


def _index_add(
    node: fx.Node, target: fx.Node, dim: int, index: fx.Node, values: fx.Node
) -> Operands:
    if not (node.meta["shape"] and index.meta["shape"] and values.meta["shape"]):
        return None
    if "alpha" in node.kwargs:
        values = insert(node.graph, aten.mul.Tensor, values, node.kwargs["alpha"], like=values)
    return target, [*[None] * (dim % len(node.meta["shape"])), index], values


def _scatter_add(
    node: fx.Node, target: fx.Node, dim: int, index: fx.Node, values: fx.Node
) -> Operands:
    shape = index.meta["shape"]
    if not shape or shape[dim] == 1 or shape != values.meta["shape"] or not node.meta["shape"]:
        return None
    return (
        target,
        [
            index if axis == dim % len(shape) else _positions(node, length, len(shape) - axis - 1)
            for axis, length in enumerate(shape)
        ],
        values,
    )


def _embedding_gradient(
    node: fx.Node, values: fx.Node, index: fx.Node, _: int, padding: int, is_scaled: bool
) -> Operands:
    if padding >= 0 or is_scaled:
        return None
    zeros = insert(node.graph, aten.zeros.default, list(node.meta["shape"]), like=node)
    zeros.kwargs = {key: node.meta[key] for key in ("dtype", "device")}
    return zeros, [index], values


def _positions(node: fx.Node, length: int, trailing_axes: int) -> fx.Node:
    graph, shape = node.graph, (length, *[1] * trailing_axes)
    row = insert(graph, aten.arange.default, length, like=node, shape=(length,), dtype=torch.int64)
    row.kwargs = {"device": node.meta["device"]}
    return insert(graph, aten.reshape.default, row, list(shape), like=row, shape=shape)


# The gradients of `index_select`, `gather` and `embedding`.
_SUMS: dict[Target, Callable[..., Operands]] = {
    aten.index_add.default: _index_add,
    aten.scatter_add.default: _scatter_add,
    aten.embedding_dense_backward.default: _embedding_gradient,
}
