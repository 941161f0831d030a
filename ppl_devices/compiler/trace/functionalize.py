"""From a function to a graph that has no side effects, raises no errors and ignores strides."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ppl_devices.compiler.backends.replay import replay
from ppl_devices.compiler.errors import UntraceableError
from ppl_devices.compiler.trace._accelerator import suit_accelerator
from ppl_devices.compiler.trace._edit import insert
from ppl_devices.compiler.trace._simplify import simplify
from ppl_devices.compiler.trace._sparse import replace_sparse_constants
from ppl_devices.compiler.trace.record import CHECKS, Function, Trace, mutated_arguments, record
from ppl_devices.compiler.trace.repeat import record_repeatable
from ppl_devices.core.errors import first_line
from ppl_devices.core.memory import is_out_of_memory
from ppl_devices.core.torch_private import overload_name, without_dispatch_modes

aten = torch.ops.aten

# These raise an error on a matrix that is not finite.
_DECOMPOSITIONS = frozenset(
    {aten._linalg_eigh, aten._linalg_svd, aten.linalg_eig, aten.linalg_pinv}
)


def trace_pure(function: Function, inputs: Sequence[Tensor], other: Sequence[Tensor]) -> Trace:
    """A simplified graph of `function`, if it does the same on `other` inputs of the same shapes.

    The outputs are NaN where a factorisation or a validation fails, since an error would stop every
    other point of a batch too. Raises `UntraceableError` if no graph would be faithful.
    """
    trace = record_repeatable(function, inputs, other)
    try:
        trace = functionalize(trace, inputs)
        if replace_sparse_constants(trace) | _assign_through_where(trace) | _fail_with_nan(trace):
            trace = simplify(_record_again(trace, inputs))
    except RuntimeError as error:
        if isinstance(error, UntraceableError) or is_out_of_memory(error):
            raise
        raise UntraceableError(f"torch cannot replay it ({first_line(error)})") from error
    return trace


def functionalize(trace: Trace, inputs: Sequence[Tensor]) -> Trace:
    """The same graph, simplified, without writes in place or reads that depend on strides."""
    trace = _without_mutation(trace, inputs)
    strided = [node for node in trace.operations if "source_layout" in node.meta]
    for node in strided:
        node.args = (node.meta["source_layout"], *node.args)
        node.target = _read_strided if node.target is aten.as_strided.default else _write_strided
    return simplify(suit_accelerator(_record_again(trace, inputs) if strided else trace))


def _record_again(trace: Trace, inputs: Sequence[Tensor]) -> Trace:
    """Finds the shapes of operations that were added, and opens up calls of Python functions."""
    with torch.no_grad():
        return record(replay(trace), inputs)


def _without_mutation(trace: Trace, inputs: Sequence[Tensor]) -> Trace:
    """Turn writes in place, through views too, into operations that give new tensors."""
    writes = [n for n in trace.operations if list(mutated_arguments(n.target, n.args, n.kwargs))]
    if all(map(_make_out_of_place, writes)):
        return trace
    run = replay(Trace(trace.graph, []))
    written = [node.meta.get("written", False) for node in trace.placeholders]
    written[: len(inputs)] = [True] * len(inputs)

    def functional(*given: Tensor) -> Sequence[Tensor]:
        tensors = [*given, *(constant.detach() for constant in trace.constants)]

        def on_copies(*dense: Tensor) -> Sequence[Tensor]:
            rest = iter(dense)
            merged = [next(rest) if t.layout is torch.strided else t for t in tensors]
            return run(*(t.clone() if copy else t for t, copy in zip(merged, written, strict=True)))

        return torch.func.functionalize(on_copies)(
            *(t for t in tensors if t.layout is torch.strided)
        )

    with torch.no_grad():
        return record(functional, inputs)


def _make_out_of_place(node: fx.Node) -> bool:
    """The common case, an elementwise write to a temporary, needs no second recording."""
    op: Any = node.target
    target: Any = node.args[0]
    packet = getattr(aten, op.overloadpacket.__name__.removesuffix("_"), None)
    plain = getattr(packet, overload_name(op), op)
    if plain is op or torch.Tag.pointwise not in plain.tags or not isinstance(target, fx.Node):
        return False
    is_temporary = torch.Tag.pointwise in getattr(target.target, "tags", ()) and not list(
        mutated_arguments(target.target, target.args, target.kwargs)
    )
    # An operation in place keeps its target's dtype, and the plain one may not.
    kinds = {x.meta["dtype"] for x in node.all_input_nodes} - {target.meta["dtype"], torch.bool}
    if not is_temporary or len(target.users) > 1 or kinds or target.meta["dtype"] is torch.uint8:
        return False
    node.target = plain
    return True


def _strided_positions(
    layout: Any, source: Tensor, size: Any, stride: Any, storage_offset: int | None = None
) -> Tensor:
    """Which elements of `source`, laid out as when it was recorded, `as_strided` reaches."""
    length, source_stride, offset = layout
    storage = torch.full((length,), -1, device=source.device)
    numbered = torch.arange(source.numel(), device=source.device).view(source.shape)
    addresses = torch.arange(length, device=source.device)
    storage = storage.index_put(
        (addresses.as_strided(source.shape, source_stride, offset),), numbered
    )
    return storage.as_strided(size, stride, offset if storage_offset is None else storage_offset)


def _read_strided(layout: Any, source: Tensor, *place: Any) -> Tensor:
    """Autograd uses `as_strided` for the gradient of a write to a view."""
    with without_dispatch_modes():
        positions = _checked(_strided_positions(layout, source, *place))
    return source.reshape(-1)[positions.reshape(-1)].reshape(positions.shape)


def _write_strided(layout: Any, source: Tensor, values: Tensor, *place: Any) -> Tensor:
    with without_dispatch_modes():
        positions = _checked(_strided_positions(layout, source, *place))
    flat = source.reshape(-1).index_put((positions.reshape(-1),), values.reshape(-1))
    return flat.reshape(source.shape)


def _checked(positions: Tensor) -> Tensor:
    if (positions < 0).any():
        raise UntraceableError("it uses as_strided to reach memory outside a tensor")
    return positions.contiguous()


def _assign_through_where(trace: Trace) -> bool:
    """`x[mask] = number` has no batching rule when the mask varies."""
    graph, changed = trace.graph, False
    for node in trace.operations:
        args: Any = node.args
        if node.target is not aten.index_put.default or any(args[3:]):
            continue
        target, (mask, *others), value = args[:3]
        if others or mask.meta["dtype"] is not torch.bool or value.meta["shape"]:
            continue
        shape = mask.meta["shape"]
        with graph.inserting_before(node):
            padding = [1] * (len(node.meta["shape"]) - len(shape))
            aligned = insert(graph, aten.reshape.default, mask, [*shape, *padding])
            chosen = insert(graph, aten.where.self, aligned, value, target, like=node)
        node.replace_all_uses_with(chosen)
        graph.erase_node(node)
        changed = True
    return changed


def _fail_with_nan(trace: Trace) -> bool:
    graph = trace.graph
    failures: list[fx.Node] = []
    for node in trace.operations:
        with graph.inserting_before(node):
            if node.target in CHECKS:
                failures.append(insert(graph, CHECKS[node.target], node.args[0], 0))
                graph.erase_node(node)
            elif getattr(node.target, "overloadpacket", None) in _DECOMPOSITIONS:
                finite = insert(graph, aten.nan_to_num.default, node.args[0], 0.0, 0.0, 0.0)
                failures.append(insert(graph, aten.ne.Tensor, node.args[0], finite))
                node.update_arg(0, finite)
    output: Any = graph.output_node()
    results = output.args[0]
    is_real = [result.meta["dtype"].is_floating_point for result in results]
    with graph.inserting_before(output):
        for failure in failures:
            failed = insert(graph, aten.any.default, failure)
            results = [
                insert(graph, aten.masked_fill.Scalar, result, failed, torch.nan)
                if real
                else result
                for result, real in zip(results, is_real, strict=True)
            ]
    output.args = (results,)
    return bool(failures)
