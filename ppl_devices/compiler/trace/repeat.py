"""Checking that a function gives the same graph each time it is recorded."""

from collections.abc import Sequence

import torch
from torch import Tensor, fx

from ppl_devices.compiler.errors import UntraceableError
from ppl_devices.compiler.trace.record import Function, Trace, failed_guard, record_guarded
from ppl_devices.compiler.trace.recorder import Guard
from ppl_devices.core.random import host_states

DRAWS_ON_HOST = "it draws from Python's or NumPy's generator"
_MOST_RECORDINGS = 8


def record_repeatable(
    function: Function, inputs: Sequence[Tensor], other: Sequence[Tensor] | None
) -> tuple[Trace, list[Guard]]:
    """Record `function`, unless it does something else at `other` inputs, if they are given."""
    generators = host_states()
    trace, guards = record_guarded(function, inputs)
    if generators != host_states():
        # The draw shows only in what follows from it, and a coin may fall alike a few times.
        repeats = (record_guarded(function, inputs)[0] for _ in range(_MOST_RECORDINGS))
        node = next(filter(None, (first_difference(trace, again) for again in repeats)), None)
        raise UntraceableError(DRAWS_ON_HOST, None if node is None else node.meta.get("line"))
    if other is not None:
        second, other_guards = record_guarded(function, other)
        if guard := failed_guard(guards, other_guards):
            raise guard.error
        if node := first_difference(trace, second):
            raise UntraceableError("it differs between runs", node.meta.get("line"))
    return trace, guards


def first_difference(first: Trace, second: Trace) -> fx.Node | None:
    """The first operation of `first` that `second` does not repeat."""
    constants, other_constants = first.constants_by_node, second.constants_by_node
    steps = [[*trace.operations, trace.graph.output_node()] for trace in (first, second)]
    partners = dict(zip(first.placeholders, second.placeholders, strict=False))
    for one, other in zip(*steps, strict=False):
        partners[one] = other
        if _signature(one) != _signature(other):
            return one
        for a, b in zip(one.all_input_nodes, other.all_input_nodes, strict=False):
            if a in constants and b in other_constants:
                if not _identical(constants[a], other_constants[b]):
                    return one
            elif partners.get(a) is not b:
                return one
    return None


def _signature(node: fx.Node) -> tuple[object, ...]:
    """All but the tensors that it takes. As text, a NaN among the arguments equals itself."""
    literals = repr(fx.node.map_arg((node.args, node.kwargs), lambda _: None))
    return node.target, node.meta.get("shape"), literals


def _identical(a: Tensor, b: Tensor) -> bool:
    if a is b or a.layout is not torch.strided or (a.device == b.device and torch.equal(a, b)):
        return True
    return a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all())
