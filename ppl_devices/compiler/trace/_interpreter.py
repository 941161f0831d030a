"""Running a graph node by node, so that an error or a new recording knows the user's line.

It calls exactly the recorded operators, and costs nothing to set up, which suits a graph that is
run once. `backends/replay.py` is for a graph that is run many times.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ppl_devices.compiler.errors import UntraceableError
from ppl_devices.compiler.trace.record import Function, Trace, record_guarded
from ppl_devices.core.errors import first_line
from ppl_devices.core.memory import is_out_of_memory


class Interpreter:
    """Takes a tensor for every placeholder. `verb` says what torch cannot do if it fails."""

    def __init__(self, graph: fx.Graph, verb: str = "replay") -> None:
        self._verb, trace = verb, Trace(graph, [])
        self._placeholders, self._output = trace.placeholders, graph.output_node()
        self._last_reads = trace.last_reads()
        self._line: str | None = None

    def __call__(self, *tensors: Tensor) -> Sequence[Tensor]:
        values: dict[fx.Node, Any] = dict(zip(self._placeholders, tensors, strict=True))
        try:
            for node, spent in self._last_reads.items():
                op: Any = node.target
                self._line = node.meta.get("line")
                args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = op(*args, **kwargs)
                for source in spent:
                    del values[source]
        except UntraceableError as error:
            raise UntraceableError(str(error), self._line) from None
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            what = f"torch cannot {self._verb} it ({first_line(error)})"
            raise UntraceableError(what, self._line) from error
        results: Any = self._output.args[0]
        return [values[node] for node in results]

    def record(self, function: Function, inputs: Sequence[Tensor]) -> Trace:
        """Record a function that calls this interpreter. The new nodes keep the old ones' lines."""
        with torch.no_grad():
            return record_guarded(function, inputs, lambda: self._line)[0]


def record_again(trace: Trace, inputs: Sequence[Tensor]) -> Trace:
    """Finds the shapes of operations that were added, and opens up calls of Python functions."""
    interpreter = Interpreter(trace.graph)
    return interpreter.record(lambda *given: interpreter(*given, *trace.constants), inputs)
