"""Changing a graph in place: what the passes have in common."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, fx
from torch.fx.node import Argument, Target

from ppl_devices.compiler.trace.record import Trace
from ppl_devices.core.torch_private import add_node

aten = torch.ops.aten


def insert(
    graph: fx.Graph, op: Target, *args: Argument, like: fx.Node | None = None, **meta: object
) -> fx.Node:
    """Add an operation. Its metadata is that of `like`, except as `meta` says."""
    node = add_node(graph, op, args, {})
    if like is not None:
        node.meta.update(like.meta, shape_only=False, **meta)
    return node


def add_constants(trace: Trace, tensors: Collection[Tensor]) -> list[fx.Node]:
    graph, nodes = trace.graph, []
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        for tensor in tensors:
            node = graph.placeholder("constant")
            node.target = node.name  # It becomes the name of an argument, so it must be unique.
            node.meta.update(shape=tuple(tensor.shape), dtype=tensor.dtype, device=tensor.device)
            nodes.append(node)
    trace.constants.extend(tensors)
    return nodes


def sums_of_terms(trace: Trace) -> Iterator[tuple[fx.Node, list[tuple[Argument, bool]]]]:
    """The last node of each chain of additions and subtractions, and the terms of the chain.

    Each term comes with whether it is added. It is a number, or has the shape of the result.
    """
    absorbed: set[fx.Node] = set()
    for root in reversed(trace.operations):
        if root in absorbed or not _is_plain_sum(root):
            continue
        terms: list[tuple[Argument, bool]] = []
        pending: list[tuple[Argument, bool]] = [(root, True)]
        while pending:
            term, is_added = pending.pop()
            if (
                isinstance(term, fx.Node)
                and (term is root or len(term.users) == 1)
                and _is_plain_sum(term)
            ):
                absorbed.add(term)
                first, second = term.args
                pending += (second, is_added == (term.target is aten.add.Tensor)), (first, is_added)
            else:
                terms.append((term, is_added))
        yield root, terms


def _is_plain_sum(node: fx.Node) -> bool:
    if node.target not in (aten.add.Tensor, aten.sub.Tensor) or node.kwargs:
        return False
    shape, dtype = node.meta.get("shape"), node.meta.get("dtype")
    sources = node.all_input_nodes
    # In x + x the one user counts twice, and a chain of those would double at every step.
    is_doubling = node.args[0] is node.args[1]
    return not is_doubling and all(
        x.meta.get("shape") == shape and x.meta.get("dtype") is dtype for x in sources
    )


def shape_of(operand: Argument) -> tuple[int, ...]:
    return operand.meta["shape"] if isinstance(operand, fx.Node) else ()


def elementwise(like: fx.Node, op: Target, *args: Argument, **meta: object) -> fx.Node:
    """Add an operation whose operands broadcast. It has the dtype, device and line of `like`."""
    shape = np.broadcast_shapes(*map(shape_of, args))
    return insert(like.graph, op, *args, like=like, shape=shape, **meta)


def reshaped(node: fx.Node, shape: Sequence[int], op: Target = aten.reshape.default) -> fx.Node:
    if shape_of(node) == tuple(shape):
        return node
    return insert(node.graph, op, node, list(shape), like=node, shape=tuple(shape))


def expanded(node: fx.Node, shape: Sequence[int]) -> fx.Node:
    return reshaped(node, shape, aten.expand.default)


def is_real(node: fx.Node) -> bool:
    """Whether `node` and its operands are not empty, and share a device and float32 or float64."""
    dtype, device = node.meta.get("dtype"), node.meta.get("device")
    return dtype in (torch.float32, torch.float64) and all(
        x.meta.get("dtype") is dtype and x.meta["device"] == device and 0 not in x.meta["shape"]
        for x in node.all_input_nodes
    )
