"""Rewriting a recorded graph so that it does less, and does it without side effects."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import fx

from ppl_devices.compiler.trace._edit import add_constants, insert, sums_of_terms
from ppl_devices.compiler.trace.record import CHECKS, Trace

aten = torch.ops.aten

_COPIES = frozenset({aten.detach, aten.alias, aten.clone, aten.lift_fresh_copy})
_EXTREMES: dict[Any, Any] = {aten.max.dim: aten.amax.default, aten.min.dim: aten.amin.default}
_RESHAPES = frozenset({aten.view, aten._unsafe_view, aten.reshape, aten.unsqueeze, aten.squeeze})
_UNINITIALISED = frozenset(
    {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
)


def simplify(trace: Trace) -> Trace:
    """Drop what is repeated or unused, and compute now what depends on constants alone.

    The graph is changed in place. It must not write to tensors, nor depend on strides.
    """
    drop_unused(trace)
    _replace_awkward(trace)
    _drop_repeats(trace)
    _stack_selections(trace)
    return fold_constants(trace)


def _replace_awkward(trace: Trace) -> None:
    """Replace operators that `vmap` handles badly, or that compute more than is used."""
    graph = trace.graph
    for node in trace.operations:
        args: Any = node.args
        if node.target in _EXTREMES and [user.args[1] for user in node.users] == [0]:
            (node,), extreme = node.users, _EXTREMES[node.target]  # Nothing reads the positions.
            node.target, node.args = extreme, (args[0], [args[1]], *args[2:])
        elif node.target is aten.slice_scatter.default:
            # `vmap`'s rules for these two take no bound that is negative or past the end.
            defaults: list[Any] = [0, None, None, 1]
            dim, *bounds = list(args[2:]) + defaults[len(args) - 2 :]
            start, stop, step = slice(*bounds).indices(node.meta["shape"][dim])
            node.args = (*args[:2], dim, start, max(start, stop), step)
        elif node.target is aten.select_scatter.default:
            node.args = (*args[:3], args[3] % node.meta["shape"][args[2]])
        elif node.target is aten.copy.default:
            with graph.inserting_before(node):  # `vmap` would loop over the rows.
                place = {key: node.meta[key] for key in ("dtype", "device")}
                cast = insert(graph, aten._to_copy.default, args[1], like=args[1], **place)
                cast.kwargs = place
            node.target, node.args = aten.expand.default, (cast, list(node.meta["shape"]))
        elif node.target is aten.log_sigmoid_backward.default:
            with graph.inserting_before(node):  # `vmap` resizes this one's result, and warns.
                negated = insert(graph, aten.neg.default, args[1], like=args[1])
                slope = insert(graph, aten.sigmoid.default, negated, like=args[1])
            node.target, node.args = aten.mul.Tensor, (args[0], slope)


def _drop_repeats(trace: Trace) -> None:
    seen: dict[Hashable, fx.Node] = {}
    for node in trace.operations:
        same = _unchanged_argument(node)
        if same is None:
            key = (node.target, _hashable((*node.args, *node.kwargs.items())))
            same = seen.setdefault(key, node)
        if same is not node:
            node.replace_all_uses_with(same)
            trace.graph.erase_node(node)


def _unchanged_argument(node: fx.Node) -> fx.Node | None:
    """The argument that `node` merely passes on, if any. Also merges successive reshapes."""
    packet = getattr(node.target, "overloadpacket", None)
    source = node.args[0] if node.args else None
    if not isinstance(source, fx.Node) or "shape" not in node.meta:
        return None
    if packet in _COPIES:
        return source
    if any(source.meta.get(key) != node.meta[key] for key in ("dtype", "device")):
        return None
    shape, source_shape = node.meta["shape"], source.meta["shape"]
    is_of_flags = packet in (aten.all, aten.any) and node.meta["dtype"] is torch.bool
    keeps_order = packet in _RESHAPES or (
        (is_of_flags or packet in (aten.expand, aten.sum, aten.select, aten.slice))
        and torch.Size(shape).numel() == torch.Size(source_shape).numel()
    )
    if keeps_order:
        # A reshape, since a view could fail now that copies are gone.
        if source.target is aten.reshape.default:
            source = source.all_input_nodes[0]
        node.target, node.args, node.kwargs = aten.reshape.default, (source, list(shape)), {}
        return source if source.meta["shape"] == shape else None
    if packet is aten._to_copy:
        return source
    if packet is aten.permute and node.args[1] == list(range(len(shape))):
        return source
    is_by_one = packet in (aten.mul, aten.div, aten.pow) and node.args[1] == 1 and not node.kwargs
    return source if is_by_one else None


def _hashable(value: Any) -> Hashable:
    if isinstance(value, list | tuple):
        return tuple(map(_hashable, value))
    # By its text, a number differs from an equal one of another type or sign: 1, 1.0, -0.0.
    return value if isinstance(value, fx.Node) else repr(value)


def _stack_selections(trace: Trace) -> None:
    """A loop over `x[t]` has a gradient that adds up one padded copy of x a step. Stack instead."""
    if not trace.graph.find_nodes(op="call_function", target=aten.select_backward.default):
        return
    for root, terms in sums_of_terms(trace):
        padded: list[Any] = [
            term
            for term, is_added in terms
            if is_added and getattr(term, "target", None) is aten.select_backward.default
        ]
        padded = [term for term in padded if term.args[2] == padded[0].args[2]]
        if len(padded) > 1 and 2 * len(padded) >= root.meta["shape"][padded[0].args[2]]:
            with trace.graph.inserting_before(root):
                total, taken = _stacked(trace.graph, padded, root), set(padded)
                for term, is_added in terms:
                    if not (is_added and term in taken):
                        op = aten.add.Tensor if is_added else aten.sub.Tensor
                        total = insert(trace.graph, op, total, term, like=root)
            root.replace_all_uses_with(total)


def _stacked(graph: fx.Graph, padded: list[Any], like: fx.Node) -> fx.Node:
    piece, sizes, dim, _ = padded[0].args
    zeros = insert(graph, aten.zeros_like.default, piece, like=piece)
    zeros.meta["shape_only"] = True
    rows = [zeros] * sizes[dim]
    for term in padded:
        piece, _, _, index = term.args
        if rows[index] is not zeros:
            piece = insert(graph, aten.add.Tensor, rows[index], piece, like=piece)
        rows[index] = piece
    return insert(graph, aten.stack.default, rows, dim, like=like)


def drop_unused(trace: Trace) -> None:
    for node in reversed(trace.operations):
        if not node.users and node.target not in CHECKS:
            trace.graph.erase_node(node)
    constants = trace.constants_by_node
    trace.constants[:] = [tensor for node, tensor in constants.items() if node.users]
    for node in constants:
        if not node.users:
            trace.graph.erase_node(node)


def fold_constants(trace: Trace) -> Trace:
    drop_unused(trace)
    trace.constants[:] = [tensor.detach() for tensor in trace.constants]
    known: dict[fx.Node, Any] = trace.constants_by_node

    def value_of(node: fx.Node) -> Any:
        if node in known:
            return known[node]
        meta = node.meta  # Only its shape is read.
        return torch.empty(meta["shape"], dtype=meta["dtype"], device=meta["device"])

    folded = []
    for node in trace.operations:
        if node.meta.get("shape_only") or all(arg in known for arg in node.all_input_nodes):
            op: Any = node.target
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), value_of)
            known[node] = op(*args, **kwargs)
            if getattr(op, "overloadpacket", None) in _UNINITIALISED:
                known[node].zero_()  # So that two recordings agree.
            folded.append(node)

    needed = [node for node in folded if any(user not in known for user in node.users)]
    constants = add_constants(trace, [known[node] for node in needed])
    for node, constant in zip(needed, constants, strict=True):
        node.replace_all_uses_with(constant)
    for node in reversed(folded):
        trace.graph.erase_node(node)
    drop_unused(trace)
    return trace
