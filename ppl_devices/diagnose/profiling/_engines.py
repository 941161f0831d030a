"""A model's gradient for all chains, built as `sample` builds it but without the sampler."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ppl_devices.compiler.backends.capture import capture
from ppl_devices.compiler.backends.native import NativeExecutable
from ppl_devices.compiler.backends.protocol import Executable, Job
from ppl_devices.compiler.build import build
from ppl_devices.compiler.errors import UntraceableError
from ppl_devices.diagnose.profiling._measure import peak_bytes
from ppl_devices.diagnose.profiling.report import Kind
from ppl_devices.models.batched import BatchedModel
from ppl_devices.transfer.walk import Walk

_SECONDS_ALWAYS_ALLOWED = 2.0  # for compiling, even when the profile has run out of time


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
    device, held = points.device, list(model.graph.constants)
    try:
        density, engine = build(
            Job(model.graph, [points], has_rows=True),
            compile,
            calls=0,
            check=lambda found: model.matches(found, len(points)),
            seconds=max(seconds_left, _SECONDS_ALWAYS_ALLOWED),
        )
    except UntraceableError as error:
        model.distrust_graph(error)
        return None
    if compile and engine.kind != "compiled":
        note(f"Not compiled on {device}: {str(engine.reason).rstrip('.')}.")

    step, own = partial(_without_autograd, density, points), 0
    if isinstance(density, NativeExecutable):
        density.inputs[0].copy_(points)
        held += [node.value for node in Walk(density).tensors]
        step, own = partial(density.run), density.memory.nbytes
    weigh, shared = partial(peak_bytes, step, device, held), peak_bytes(lambda: None, device, held)
    if isinstance(density, NativeExecutable) and density.is_one_stage:
        return Gradients(engine.kind, density.iterate, weigh, shared - own)
    launch = capture(step, device)
    if launch is None and device.type == "cuda":
        note(f"On {device}, the gradient could not be kept as a CUDA graph.")
    return Gradients(engine.kind, partial(_repeat, launch or step), weigh, shared - own)


def _without_autograd(density: Executable, points: Tensor) -> None:
    with torch.inference_mode():
        density(points)


def _repeat(step: Callable[[], object], count: int) -> None:
    for _ in range(count):
        step()
