"""Recording the tensor operations of a function as a graph.

`make_fx` records the same graph, but it imports the compiler stack and takes a millisecond an
operation. A model is recorded afresh in every call, so that nothing stale can be served, and that
would cost more than sampling a small model does.
"""

import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.node import Target

from ppl_devices.compiler.trace._reads import ReadWatch
from ppl_devices.compiler.trace.recorder import Guard, Recorder

aten = torch.ops.aten
Function = Callable[..., Sequence[Tensor]]

# Operators that only raise errors, each with the comparison to zero under which it does.
CHECKS: dict[Target, Target] = {
    aten._linalg_check_errors.default: aten.ne.Scalar,
    aten._assert_async.default: aten.eq.Scalar,
}


class Trace(NamedTuple):
    """A graph whose placeholders are the function's inputs, then `constants`.

    Every tensor that the function found elsewhere (arguments, closures, globals, weights) is a
    constant, so the graph holds shapes and Python numbers but no data. Each node that gives a
    tensor has its `shape`, `dtype` and `device` in `meta`, and an operation has the user's `line`.
    """

    graph: fx.Graph
    constants: list[Tensor]

    @property
    def placeholders(self) -> list[fx.Node]:
        return [node for node in self.graph.nodes if node.op == "placeholder"]

    @property
    def operations(self) -> list[fx.Node]:
        return [node for node in self.graph.nodes if node.op == "call_function"]

    @property
    def constants_by_node(self) -> dict[fx.Node, Tensor]:
        nodes = self.placeholders
        return dict(zip(nodes[len(nodes) - len(self.constants) :], self.constants, strict=True))

    def last_reads(self) -> dict[fx.Node, list[fx.Node]]:
        """Each operation in order, with the values that can be freed once it has run."""
        last = {source: node for node in self.graph.nodes for source in node.all_input_nodes}
        return {op: [x for x in op.all_input_nodes if last[x] is op] for op in self.operations}


def record(function: Function, inputs: Sequence[Tensor]) -> Trace:
    """Run `function(*inputs)` once.

    Raises `UntraceableError` if Python sees a value that depends on the inputs, or if random
    numbers are drawn.
    """
    trace, guards = record_guarded(function, inputs)
    if guards:
        raise guards[0].error
    return trace


def record_guarded(
    function: Function, inputs: Sequence[Tensor], line: Callable[[], str | None] | None = None
) -> tuple[Trace, list[Guard]]:
    """Like `record`, but Python may read booleans. The outputs end with a flag for each guard.

    Args:
        line: tells the line of each operator, in place of the call stack.
    """
    inputs = [tensor.detach().clone() for tensor in inputs]
    recorder = Recorder(inputs, sys._getframe(), line)
    watch = ReadWatch(recorder)
    try:
        # A device's backward pass would run in another thread, with another stack.
        with torch.autograd.set_multithreading_enabled(False), recorder, watch:
            outputs = function(*inputs)
            watch.refuse_selections(outputs)
            recorder.finish(outputs)
    except Exception:
        if recorder.refusal is None:
            raise
    if recorder.refusal is not None:
        raise recorder.refusal
    return Trace(recorder.graph, recorder.constants), recorder.guards


def failed_guard(earlier: Sequence[Guard], later: Sequence[Guard]) -> Guard | None:
    """The guard at which two runs of one function parted ways, if they did."""
    return next((one for one, other in zip(earlier, later, strict=False) if one != other), None)
