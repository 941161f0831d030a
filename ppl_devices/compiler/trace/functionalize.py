"""From a function to a graph that has no side effects, raises no errors and ignores strides."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ppl_devices.compiler.errors import UntraceableError
from ppl_devices.compiler.trace._accelerator import suit_accelerator
from ppl_devices.compiler.trace._edit import add_constants, insert
from ppl_devices.compiler.trace._interpreter import Interpreter, record_again
from ppl_devices.compiler.trace._simplify import drop_unused, simplify
from ppl_devices.compiler.trace.record import CHECKS, Function, Trace
from ppl_devices.compiler.trace.recorder import Guard, mutated_arguments
from ppl_devices.compiler.trace.repeat import record_repeatable
from ppl_devices.compiler.trace.sparse import replace_sparse_constants
from ppl_devices.core.torch_private import (
    overload_name,
    schema_of,
    without_dispatch_modes,
)

aten = torch.ops.aten
# A recorded tensor's storage length, strides and offset.
Layout = tuple[int, tuple[int, ...], int]

# These raise an error on a matrix that is not finite.
_DECOMPOSITIONS = frozenset(
    {aten._linalg_eigh, aten._linalg_svd, aten.linalg_eig, aten.linalg_pinv}
)
_OVERWRITES = frozenset(
    {aten.copy, aten.fill, aten.zero, aten.index_put, aten.scatter, aten.scatter_add, aten.tril}
)
_PREDICATES = frozenset(
    {aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge}
    | {aten.logical_and, aten.logical_or, aten.logical_xor, aten.logical_not}
)


def trace_guarded(
    function: Function, inputs: Sequence[Tensor], other: Sequence[Tensor] | None = None
) -> tuple[Trace, list[Guard]]:
    """A simplified graph of `function`, and the branches that it takes for granted.

    The graph has one more output, which is true where a guard fails. The others are then NaN. They
    are also NaN where a factorisation or a validation fails, since an error would stop every other
    point of a batch too. Raises `UntraceableError` if no graph would be faithful.

    Args:
        other: inputs of the same shapes, on which the function must do the same.
    """
    trace, guards = record_repeatable(function, inputs, other)
    trace = functionalize(trace, inputs)
    changes = replace_sparse_constants(trace), _assign_through_where(trace)
    if _fail_with_nan(trace, guards) or any(changes):
        trace = simplify(record_again(trace, inputs))
    return trace, [guard for guard in guards if not guard.raises]


def trace_pure(
    function: Function, inputs: Sequence[Tensor], other: Sequence[Tensor] | None = None
) -> Trace:
    """Like `trace_guarded`, for a function that must not branch. It adds no output."""
    trace, guards = trace_guarded(function, inputs, other)
    if guards:
        raise guards[0].error
    output: Any = trace.graph.output_node()
    output.args = (output.args[0][:-1],)
    drop_unused(trace)
    return trace


def functionalize(trace: Trace, inputs: Sequence[Tensor]) -> Trace:
    """The same graph, simplified, without writes in place or reads that depend on strides."""
    trace = _without_mutation(trace, inputs)
    strided = [node for node in trace.operations if "source_layout" in node.meta]
    for node in strided:
        node.args = (node.meta["source_layout"], *node.args)
        node.target = _read_strided if node.target is aten.as_strided.default else _write_strided
    return simplify(suit_accelerator(record_again(trace, inputs) if strided else trace))


def _without_mutation(trace: Trace, inputs: Sequence[Tensor]) -> Trace:
    """Turn writes in place, through views too, into operations that give new tensors."""
    writes = [n for n in trace.operations if mutated_arguments(n.target, n.args, n.kwargs)]
    if all(map(_writes_to_a_temporary, writes)):
        for node in writes:
            node.target = _out_of_place(node.target)
        return trace
    for node in writes:
        if node.target is aten.copy_.default or (plain := _out_of_place(node.target)) is None:
            continue
        # For any write but `copy_`, torch.func.functionalize imports SymPy or even Dynamo.
        with trace.graph.inserting_before(node):
            result = insert(trace.graph, plain, *node.args, like=node)
        result.kwargs = node.kwargs
        node.target, node.args, node.kwargs = aten.copy_.default, (node.args[0], result), {}
    run = Interpreter(trace.graph)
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

    return run.record(functional, inputs)


@functools.cache
def _out_of_place(op: Any) -> Any:
    """For an operator that writes to its first argument, the one that does not, or `None`."""
    packet = getattr(aten, op.overloadpacket.__name__.removesuffix("_"), None)
    plain = getattr(packet, overload_name(op), op)
    # An overload of the same name may take other arguments: `pow.Scalar` raises a number.
    first, second = ([str(x.type) for x in schema_of(each).arguments] for each in (op, plain))
    is_same = plain is not op and first == second and torch.Tag.inplace_view not in op.tags
    return plain if is_same else None


def _writes_to_a_temporary(node: fx.Node) -> bool:
    """Whether nothing else sees the write. This common case needs no second recording."""
    plain = _out_of_place(node.target)
    if plain is None or not isinstance(target := node.args[0], fx.Node):
        return False
    if target.op == "placeholder" or any(map(_may_be_a_view, [target, *target.users])):
        return False
    if torch.Tag.pointwise not in plain.tags:
        return plain.overloadpacket in _OVERWRITES
    # An operation in place keeps its target's dtype, and the plain one may not.
    dtype = target.meta["dtype"]
    if plain.overloadpacket in _PREDICATES and dtype is not torch.bool:
        return False
    return all(x.meta["dtype"] in (dtype, torch.bool) for x in node.all_input_nodes)


def _may_be_a_view(node: fx.Node) -> bool:
    if (schema := schema_of(node.target)) is None:
        return node.op != "output"
    # `_unsafe_view` and its like hide from autograd that they share memory.
    return getattr(node.target, "is_view", False) or "unsafe" in schema.name


def _strided_positions(
    layout: Layout, source: Tensor, size: Any, stride: Any, storage_offset: int | None = None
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


def _read_strided(layout: Layout, source: Tensor, *place: Any) -> Tensor:
    """Autograd uses `as_strided` for the gradient of a write to a view."""
    with without_dispatch_modes():
        positions = _checked(_strided_positions(layout, source, *place))
    return source.reshape(-1)[positions.reshape(-1)].reshape(positions.shape)


def _write_strided(layout: Layout, source: Tensor, values: Tensor, *place: Any) -> Tensor:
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


def _fail_with_nan(trace: Trace, guards: Sequence[Guard]) -> bool:
    """Replace errors and the guards' flags as `trace_guarded` describes, if there are any."""
    graph = trace.graph
    output: Any = graph.output_node()
    count = len(output.args[0]) - len(guards)
    results, flags = output.args[0][:count], output.args[0][count:]
    is_real = [result.meta["dtype"].is_floating_point for result in results]
    nowhere = torch.tensor(False, device=trace.placeholders[0].meta["device"])
    (guard_failed,) = add_constants(trace, [nowhere])
    errors = _remove_errors(trace)
    with graph.inserting_before(output):
        for guard, flag in zip(guards, flags, strict=True):
            failed = insert(graph, aten.logical_not.default, flag)
            if guard.raises:
                errors.append(failed)
            else:
                guard_failed = insert(graph, aten.bitwise_or.Tensor, guard_failed, failed)
        if errors or guards:
            either = functools.partial(insert, graph, aten.bitwise_or.Tensor)
            failed = functools.reduce(either, errors, guard_failed)
            results = [
                insert(graph, aten.masked_fill.Scalar, x, failed, torch.nan) if real else x
                for x, real in zip(results, is_real, strict=True)
            ]
    output.args = ([*results, guard_failed],)
    return bool(errors or guards)


def _remove_errors(trace: Trace) -> list[fx.Node]:
    """For each operation that could have raised an error, a flag that is true where it would."""
    graph, flags = trace.graph, []
    for node in trace.operations:
        is_check = node.target in CHECKS
        if not (is_check or getattr(node.target, "overloadpacket", None) in _DECOMPOSITIONS):
            continue
        with graph.inserting_before(node):
            if is_check:
                wrong = insert(graph, CHECKS[node.target], node.args[0], 0)
            else:
                finite = insert(graph, aten.nan_to_num.default, node.args[0], 0.0, 0.0, 0.0)
                wrong = insert(graph, aten.ne.Tensor, node.args[0], finite)
                node.update_arg(0, finite)
            flags.append(insert(graph, aten.any.default, wrong))
        if is_check:
            graph.erase_node(node)
    return flags
