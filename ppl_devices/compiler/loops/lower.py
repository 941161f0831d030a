"""From a graph to the steps of a program. An operator without a rule is left to torch."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ppl_devices.compiler.loops import _algebra, _indexing, _rules
from ppl_devices.compiler.loops._emit import emit
from ppl_devices.compiler.loops._fusion import fuse
from ppl_devices.compiler.loops.builder import Builder, TorchCall
from ppl_devices.compiler.loops.kernel import Kernel
from ppl_devices.compiler.loops.pointwise import pointwise, quick_quotient
from ppl_devices.compiler.loops.values import C_TYPES, Formula, NoRule, Value, buffer_id, viewed
from ppl_devices.compiler.trace.record import Trace
from ppl_devices.core.torch_private import schema_of

aten = torch.ops.aten

_RULES = _rules.RULES | _indexing.RULES | _algebra.RULES
_VIEWS = frozenset(
    {aten.select, aten.slice, aten.permute, aten.transpose, aten.t, aten.diagonal, aten.unfold}
)
_SPLITS = frozenset({aten.split, aten.split_with_sizes, aten.unbind})
_ROUNDINGS = frozenset({aten.floor, aten.ceil, aten.trunc, aten.round, aten.fmod, aten.remainder})


class Lowered(NamedTuple):
    """The steps for one row, and what their buffers are, by id."""

    steps: list[Kernel | TorchCall]
    inputs: list[Tensor]
    outputs: list[Tensor]
    buffers: dict[int, Tensor]
    constants: dict[int, Tensor]


def lower(trace: Trace, rows: int = 1) -> Lowered:
    """`trace` must be pure and simplified, with dense constants."""
    build, placeholders = Builder(rows), trace.placeholders
    count = len(placeholders) - len(trace.constants)
    inputs = [build.buffer(node.meta["shape"], node.meta["dtype"]) for node in placeholders[:count]]
    constants = [constant.resolve_conj().resolve_neg() for constant in trace.constants]
    values: dict[fx.Node, Any] = dict(zip(placeholders, inputs + constants, strict=True))
    exact = _rounded_later(trace)
    for node in trace.operations:
        args = _arguments(node, values)
        try:
            value = _by_rule(build, node, args, is_exact=node in exact)
        except NoRule:
            value = _by_torch(build, node, values)
        # A formula is computed inside the loop of its reader, unless it has several.
        values[node] = (
            build.stored(value) if isinstance(value, Formula) and _is_shared(node) else value
        )
    results: Any = trace.graph.output_node().args[0]
    outputs = [build.copy(values[node]) for node in results]
    read = (tensor for statement in build.statements for tensor in statement.inputs)
    known = {buffer_id(tensor): tensor for tensor in read if build.is_constant(tensor)}
    return Lowered(emit(fuse(build.statements), outputs), inputs, outputs, build.buffers, known)


def _rounded_later(trace: Trace) -> set[fx.Node]:
    """The nodes whose last bit can matter: 49 * (1 / 49) is below 1, and its floor is 0."""
    sources: set[fx.Node] = set()  # of a rounding or an integer, however far back
    compared: set[fx.Node] = set()
    for node in reversed(trace.operations):
        dtype, packet = node.meta.get("dtype"), getattr(node.target, "overloadpacket", None)
        is_integer = dtype in (torch.int32, torch.int64)
        if node in sources or is_integer or packet in _ROUNDINGS or "rounding_mode" in node.kwargs:
            sources.update(node.all_input_nodes)
        elif dtype is torch.bool:
            compared.update(node.all_input_nodes)
    return sources | compared


def _is_shared(node: fx.Node) -> bool:
    return len(node.users) > 1 or any(user.args.count(node) > 1 for user in node.users)


def _arguments(node: fx.Node, values: dict[fx.Node, Any]) -> list[Any]:
    """In the order of the operator's schema, with its defaults."""
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    rest = _parameters(node.target)[len(args) :]
    return [*args, *(kwargs.get(name, default) for name, default in rest)]


@functools.cache
def _parameters(op: Any) -> list[tuple[str, Any]]:
    arguments = schema.arguments if (schema := schema_of(op)) else ()
    return [(argument.name, argument.default_value) for argument in arguments]


def _by_rule(build: Builder, node: fx.Node, args: Sequence[Any], *, is_exact: bool) -> Any:
    op: Any = node.target
    if op is operator.getitem:
        return args[0][args[1]]
    packet, meta = op.overloadpacket, node.meta
    if packet in _VIEWS:
        return viewed(args[0], lambda x: op(x, *args[1:]))
    if packet in _SPLITS:
        return op(build.stored(args[0]), *args[1:])
    if packet is aten.expand:
        return build.expand(args[0], meta["shape"])
    if packet is aten.reshape:
        return build.reshape(args[0], meta["shape"])

    if any(
        x.meta["dtype"] not in C_TYPES for x in [node, *node.all_input_nodes] if "dtype" in x.meta
    ):
        raise NoRule
    if op is aten.log_sigmoid_forward.default:
        return [pointwise(build, packet.__name__, args, args[0].dtype)]  # Its buffer is unused.
    result = _rules.Result(op, meta.get("shape", ()), meta.get("dtype", torch.float64))
    if op in _RULES:
        return _RULES[op](build, result, *args)
    if op in (aten.div.Tensor, aten.div.Scalar) and not is_exact:
        return quick_quotient(build, result.dtype, *args)
    if op.name() == "ppl_devices::csr_product":
        return _indexing.sparse_product(build, result, *args)
    if op.namespace != "aten" or "shape" not in meta:
        raise NoRule
    return build.expand(pointwise(build, packet.__name__, args, result.dtype), result.shape)


def _by_torch(build: Builder, node: fx.Node, values: dict[fx.Node, Any]) -> Any:
    op: Any = node.target
    sources, template = node.all_input_nodes, (node.args, node.kwargs)
    is_single = "shape" in node.meta
    wanted: dict[Any, fx.Node] = {0: node} if is_single else {u.args[1]: u for u in node.users}

    def call(*tensors: Tensor) -> list[Tensor]:
        args, kwargs = fx.node.map_arg(
            template, dict(zip(sources, tensors, strict=True)).__getitem__
        )
        results = op(*args, **kwargs)
        return [results] if is_single else [results[index] for index in wanted]

    inputs: list[Value] = [values[source] for source in sources]
    outputs = [build.buffer(part.meta["shape"], part.meta["dtype"]) for part in wanted.values()]
    build.statements.append(TorchCall(call, [build.stored(value) for value in inputs], outputs))
    return outputs[0] if is_single else dict(zip(wanted, outputs, strict=True))
