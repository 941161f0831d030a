"""Checking that a function gives the same graph each time it is recorded."""

from collections.abc import Sequence

import torch
from torch import Tensor, fx

from ppl_devices.compiler.errors import UntraceableError
from ppl_devices.compiler.trace.record import Function, Trace, at_line, record
from ppl_devices.core.random import host_states


def record_repeatable(
    function: Function, inputs: Sequence[Tensor], other: Sequence[Tensor]
) -> Trace:
    """Record `function`, unless something that torch cannot see changes from run to run."""
    generators = host_states()
    trace = record(function, inputs)
    drew = generators != host_states()
    if not drew and first_difference(trace, record(function, other)) is None:
        return trace
    # Finding lines is slow, so it waits until one is needed. A coin may fall alike a few times.
    first = record(function, inputs, lines=True)
    differences = (first_difference(first, record(function, other, lines=True)) for _ in range(8))
    line = next((node.meta.get("line") for node in differences if node is not None), None)
    what = "it draws from Python's or NumPy's generator" if drew else "it differs between runs"
    raise UntraceableError(what + at_line(line))


def first_difference(first: Trace, second: Trace) -> fx.Node | None:
    constants, other_constants = first.constants_by_node, second.constants_by_node
    partners = dict(zip(first.graph.nodes, second.graph.nodes, strict=False))
    partners.update(zip(first.operations, second.operations, strict=False))
    steps = ([*trace.operations, trace.graph.output_node()] for trace in (first, second))
    for one, other in zip(*steps, strict=False):
        if one.target != other.target or _literals(one) != _literals(other):
            return one
        for a, b in zip(one.all_input_nodes, other.all_input_nodes, strict=False):
            if a in constants and b in other_constants:
                if not _identical(constants[a], other_constants[b]):
                    return a
            elif partners.get(a) is not b:
                return one
    return None


def _literals(node: fx.Node) -> str:
    return repr(fx.node.map_arg((node.args, node.kwargs), lambda _: None))


def _identical(a: Tensor, b: Tensor) -> bool:
    if a is b or a.layout is not torch.strided:
        return True
    return a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all())
