"""A function of whole tensors as an `Executable`: a replayed graph, or Inductor's code."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ppl_devices.compiler.backends.protocol import Job
from ppl_devices.compiler.backends.replay import replay
from ppl_devices.compiler.trace.batch import batched
from ppl_devices.compiler.trace.record import Function, Trace


def replayed(trace: Trace, examples: Sequence[Tensor]) -> Function:
    return replay(trace)


class FunctionExecutable:
    """Any function of tensors like `examples`."""

    def __init__(self, function: Function, examples: Sequence[Tensor]) -> None:
        self._function, self._examples = function, examples
        self.outputs: Sequence[Tensor] = []

    @functools.cached_property
    def inputs(self) -> Sequence[Tensor]:
        return [tensor.clone(memory_format=torch.contiguous_format) for tensor in self._examples]

    def run(self) -> None:
        self.outputs = self._function(*self.inputs)

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        return self._function(*inputs)


class GraphExecutable(FunctionExecutable):
    """Runs a job's graph, in operations on all of its rows at once.

    Attributes:
        translate: makes a function of a graph and example inputs. The graph may write to them.
    """

    def __init__(
        self, job: Job, translate: Callable[[Trace, Sequence[Tensor]], Function] = replayed
    ) -> None:
        trace = batched(replay(job.trace), job.examples) if job.has_rows else job.trace
        super().__init__(translate(trace, job.examples), job.examples)
        self.translate = translate
