"""Recording one stock step, and telling whether a graph could stand for it."""

import traceback
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ppl_devices.compiler.errors import UntraceableError
from ppl_devices.compiler.trace.live import Recording, record_live
from ppl_devices.core.errors import first_line
from ppl_devices.core.source import is_library, module_of
from ppl_devices.inference.fitting._bad_step import BadStep
from ppl_devices.inference.fitting._batches import Batch
from ppl_devices.inference.fitting._state import FitState, Gradient
from ppl_devices.inference.fitting.step.losses import LossAsTensor, widened
from ppl_devices.inference.fitting.step.state import FlatState, flat_state
from ppl_devices.transfer.python_state import PythonState


class RecordedStep(NamedTuple):
    """A step before its update. The fields are those of `Example`, and the state around it."""

    recording: Recording
    flat: FlatState
    before: list[Tensor]
    rates: list[Tensor]
    batch: list[Tensor]
    gradients: list[Tensor]
    python: PythonState


def record_step(
    state: FitState, parameters: Sequence[Tensor], buffers: Sequence[Tensor], batch: Batch
) -> tuple[Gradient, RecordedStep]:
    """Stock SVI's loss and gradient, and a recording of them."""
    python, flat = state.python_state(), flat_state(state.svi.optim, parameters, buffers)
    before, rates, tensors = flat.read(), flat.rates(1), batch.placed()
    given = [tensor.clone() for tensor in tensors]
    found: list[tuple[float | Tensor, list[Tensor]]] = []
    recordings: list[Recording] = []

    def gradients() -> list[Tensor]:
        for parameter in flat.parameters:
            if parameter.grad is None:  # Unrecorded, it would have kept the last step's zeros.
                parameter.grad = torch.zeros_like(parameter)
        return [each.grad for each in flat.parameters if each.grad is not None]

    def differentiate() -> list[Tensor]:
        with LossAsTensor():
            found.append(state.loss_and_grads(state.call(batch, tensors)))
        # A graph halts at a loss that is not finite, so zero stands for one that has no value.
        loss = torch.as_tensor(found[0][0] if state.has_loss else 0.0, device=state.device)
        return [widened(loss.detach().reshape(())), *gradients(), *flat.buffers]

    def run() -> tuple[float | Tensor, list[Tensor]]:
        try:
            for parameter in flat.parameters:
                parameter.grad = None  # Otherwise the graph would add to the old gradient.
            with torch.autograd.set_multithreading_enabled(False):
                inputs = [*flat.parameters, *flat.buffers, *tensors]
                recordings.append(record_live(differentiate, inputs))
        finally:
            gradients()
        return found[0]

    gradient = state.gradient(batch, run=run)
    unclipped = [each.clone() for each in gradients()]
    return gradient, RecordedStep(recordings[0], flat, before, rates, given, unclipped, python)


def require_faithful(step: RecordedStep) -> None:
    """Raises if the step's tensors did more than its graph's would."""
    recording, flat = step.recording, step.flat
    if (refusal := recording.refusal) is not None:
        # The recorder sees only torch's operations, and so has no line for a draw by Python.
        raise (
            refusal
            if refusal.line
            else UntraceableError(f"{refusal}{step.python.at_line('random')}")
        )
    if written := [
        flat.parameters[i] for i in recording.written_inputs if i < len(flat.parameters)
    ]:
        line = recording.write_lines.get(written[0].untyped_storage())
        raise UntraceableError("it writes to a parameter in place", line)


def as_refusal(error: Exception) -> UntraceableError | None:
    """`None` unless recording may have caused `error`: stock SVI would have raised it too."""
    calls = list(traceback.walk_tb(error.__traceback__))
    own = [(frame, line) for frame, line in calls if not is_library(module_of(frame))]
    if isinstance(error, BadStep | ValueError) or calls[-1] in own:
        return None
    line = f"{own[-1][0].f_code.co_filename}:{own[-1][1]}" if own else None
    return UntraceableError(f"recording it failed ({first_line(error)})", line)
