"""A model's gradient for all chains, built as `sample` builds it but without the sampler."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ppl_devices.compiler.backends.capture import capture
from ppl_devices.compiler.backends.cpp.program import Program
from ppl_devices.compiler.backends.inductor import compile_with_inductor, require_inductor
from ppl_devices.compiler.errors import CompileError, NoCompilerError
from ppl_devices.compiler.fallback import reason_to_replay
from ppl_devices.compiler.payoff import inductor_seconds
from ppl_devices.compiler.trace.record import Function, Trace, record
from ppl_devices.core.placement import CPU
from ppl_devices.core.tolerances import agree
from ppl_devices.diagnose.profiling._measure import peak_bytes
from ppl_devices.diagnose.profiling.report import Kind
from ppl_devices.models.batched import BatchedModel
from ppl_devices.transfer.walk import Walk

_UNFAITHFUL = "the compiled code does not give the model's values"


class Gradients(NamedTuple):
    """`repeat(count)` takes `count` gradients for each chain."""

    kind: Kind
    repeat: Callable[[int], object]
    weigh: Callable[[], int]  # the peak memory
    shared_bytes: int  # the part of it that does not grow with the chains


def eager(model: BatchedModel, points: Tensor) -> Callable[[int], object]:
    return partial(_repeat, partial(model, points))


def fastest(
    model: BatchedModel,
    points: Tensor,
    *,
    compile: bool,
    seconds_left: float,
    note: Callable[[str], None],
) -> Gradients | None:
    """`None` if the traced model turns out not to batch. `note` is told of each fallback."""
    assert model.graph is not None
    graph, device = model.graph, points.device
    if compile and device == CPU:
        with _falling_back(device, note):
            return _native(model, graph, points)
    if (traced := model.as_one_graph(points)) is None:
        return None
    kind: Kind = "traced"
    step = replayed = partial(_without_autograd, traced, points)
    if compile and device != CPU:
        with _falling_back(device, note):
            step = partial(_without_autograd, _inductor(traced, points, seconds_left), points)
            kind = "compiled"
    launch = capture(step, device)
    if launch is None and device.type == "cuda":
        note(f"On {device}, the gradient could not be kept as a CUDA graph.")
    # Inductor's allocations cannot be seen, but `sample` runs the plain graph too, to check it.
    weigh = partial(peak_bytes, replayed, device, graph.constants)
    shared = peak_bytes(lambda: None, device, graph.constants)
    return Gradients(kind, partial(_repeat, launch or step), weigh, shared)


@contextlib.contextmanager
def _falling_back(device: torch.device, note: Callable[[str], None]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        note(f"Not compiled on {device}: {reason_to_replay(error, 'The model').rstrip('.')}.")


def _native(model: BatchedModel, graph: Trace, points: Tensor) -> Gradients:
    program = Program(graph, len(points))
    if not model.evaluate_with(program):
        raise CompileError(_UNFAITHFUL)
    program.inputs[0].copy_(points)
    held = [*graph.constants, *(node.value for node in Walk(program).tensors)]
    shared = peak_bytes(lambda: None, CPU, held) - program.memory.nbytes
    weigh = partial(peak_bytes, program.run, CPU, held)
    return Gradients("compiled", partial(_repeat_natively, program), weigh, shared)


def _repeat_natively(program: Program, count: int) -> None:
    """The sampler stays in C++ for many gradients of a chain, and shares chains among threads."""
    if (stage := program.only_stage) is None:
        return _repeat(program.run, count)

    def task(scratch: int, first: int, chains: int) -> None:
        for row in program.memory[first : first + chains]:
            program.run_stage(stage.table.data_ptr(), scratch, row.data_ptr(), 0, count)

    program.share_rows(task, count * stage.work)()


def _inductor(traced: Function, points: Tensor, seconds_left: float) -> Function:
    require_inductor(points.device)
    with torch.no_grad():
        trace = record(traced, [points])
    if (needed := inductor_seconds(len(trace.operations))) > seconds_left:
        raise NoCompilerError(
            f"that takes about {needed:.0f} s, which a larger seconds= would allow. sample does "
            f"compile, and is likely to be faster there than the table says"
        )
    compiled = compile_with_inductor(trace, [points])
    with torch.inference_mode():
        if not agree(compiled(points), traced(points)):
            raise CompileError(_UNFAITHFUL)
    return compiled


def _without_autograd(function: Function, points: Tensor) -> None:
    with torch.inference_mode():
        function(points)


def _repeat(step: Callable[[], object], count: int) -> None:
    for _ in range(count):
        step()
