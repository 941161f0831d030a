"""What a back end is given, and what it gives."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ppl_devices.compiler.trace.record import Trace


class Epilogue(NamedTuple):
    """Code to run after the graph, for each row, which writes the graph's next inputs.

    With it, a back end that renders kernels takes many steps without a return to Python.

    Attributes:
        source: defines `struct Epilogue`, with the methods of `NoEpilogue` in routines.hpp.
        width: how many lanes it can keep busy.
        work: elementary operations a step.
    """

    source: str
    width: int
    work: int


class Job(NamedTuple):
    """A pure graph to compile.

    Attributes:
        examples: inputs at which it can be evaluated.
        has_rows: whether they have a leading axis that the graph's own inputs lack. The graph is
            then applied to each row.
    """

    trace: Trace
    examples: Sequence[Tensor]
    has_rows: bool = False
    epilogue: Epilogue | None = None

    @property
    def device(self) -> torch.device:
        return self.examples[0].device

    @property
    def rows(self) -> int:
        return len(self.examples[0]) if self.has_rows else 1


class Executable(Protocol):
    """Write to `inputs`, call `run` and read `outputs`; or call it. One caller at a time.

    Attributes:
        inputs: at fixed addresses, so that `run` can be captured. They keep their values.
        outputs: good until the next run.
    """

    @property
    def inputs(self) -> Sequence[Tensor]: ...

    @property
    def outputs(self) -> Sequence[Tensor]: ...

    def run(self) -> None: ...

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]: ...


class Backend(Protocol):
    """A way to make machine code. `describe` and `compile` raise `CompileError` if it cannot."""

    def serves(self, device: torch.device) -> bool:
        """Whether it is meant for this kind of device."""

    def describe(self, device: torch.device) -> str:
        """The compiler and its version."""

    def seconds(self, trace: Trace) -> float:
        """Roughly how long it takes over a graph that it has not seen."""

    def compile(self, job: Job) -> Executable: ...
