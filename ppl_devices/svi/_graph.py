"""Joining a recorded gradient and the optimiser's update into the graph of a whole step."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ppl_devices.core._placement import CPU
from ppl_devices.core.tracing._errors import UntraceableError
from ppl_devices.core.tracing._live import Recording
from ppl_devices.core.tracing._pure import tidy, trace_pure
from ppl_devices.core.tracing._record import Trace
from ppl_devices.core.tracing._replay import replay
from ppl_devices.core.tracing._verify import agree
from ppl_devices.svi._noise import NoiseLayout
from ppl_devices.svi._state import State

_LARGEST_COPIED = 2**14


class Example(NamedTuple):
    """A step that stock SVI took.

    The recording takes the state's parameters, its buffers and the batch. It gives the loss, the
    parameters' gradients, and the buffers.
    """

    recording: Recording
    before: list[Tensor]
    rates: list[Tensor]  # one row each
    batch: list[Tensor]
    loss: Tensor
    gradients: list[Tensor]
    after: list[Tensor]

    def feeds(self, layout: NoiseLayout) -> list[Tensor]:
        """The rates and the noise, as a block of one step."""
        return [*self.rates, *(row[None] for row in layout.pack(self.recording.noise))]


def step_graph(example: Example, state: State, layout: NoiseLayout) -> Trace:
    """From the flat state, rates, noise and batch, to the loss and the new flat state.

    The loss is NaN if the step must not be kept: if a gradient is not finite, or a check fails.
    """
    _check_update(example, state)
    before, recording = example.before, example.recording
    given = [*state.values(before), *state.buffer_values(before), *example.batch, *recording.noise]
    gradient = replay(tidy(recording.trace, given))
    counts = (len(before), len(example.rates), len(layout.columns))

    def step(*inputs: Tensor) -> list[Tensor]:
        flats, rates, noise, batch = _parts(inputs, counts)
        arguments = *state.values(flats), *state.buffer_values(flats), *batch, *layout.unpack(noise)
        (loss,), gradients, buffers, checks = _parts(
            gradient(*arguments), (1, len(state.parameters), len(state.buffers))
        )
        new, finite = state.updated(flats, gradients, buffers, rates)
        is_good = torch.stack([flag.reshape(()) for flag in (*checks, *finite)]).all()
        return [torch.where(is_good, loss, torch.nan), *new]

    inputs = [*before, *(feed[0] for feed in example.feeds(layout)), *example.batch]
    with torch.no_grad():
        graph, constants = trace_pure(step, inputs, inputs)
    # Minibatches are read ahead, and their source may set a factor in place for a later step.
    return Trace(graph, [x.clone() if x.numel() <= _LARGEST_COPIED else x for x in constants])


def repeats(example: Example, state: State, loss: float, after: Sequence[Tensor]) -> bool:
    """Whether a step's results are those of the example."""
    # A normalised update turns rounding in a gradient of zero into a full step, so moments are the
    # better witnesses where there are any.
    has_moments = len(after) > state.group_count + len(state.buffers)
    first = state.group_count if has_moments else 0
    found = [torch.tensor(loss, dtype=torch.float64, device=CPU), *after[first:]]
    expected = [example.loss, *example.after[first:]]
    dtypes = {node.meta.get("dtype") for node in example.recording.trace.graph.nodes}
    narrow = any(dtype and dtype.is_floating_point and dtype.itemsize < 8 for dtype in dtypes)
    dtype = torch.float32 if narrow else torch.float64
    return agree([x.cpu().to(dtype) for x in found], [x.cpu().to(dtype) for x in expected])


def _check_update(example: Example, state: State) -> None:
    """Given stock's gradients, our update must move everything as far as stock's did."""
    rates, buffers = [table[0] for table in example.rates], state.buffer_values(example.after)
    new, _ = state.updated(example.before, example.gradients, buffers, rates)
    for old, found, expected in zip(example.before, new, example.after, strict=True):
        if expected.is_floating_point() and expected.numel():
            rounding = 8 * torch.finfo(expected.dtype).eps * expected.abs()
            allowed = 1e-3 * (expected - old).abs().max() + rounding
            if ((found - expected).abs() > allowed).any():
                raise UntraceableError("something besides the optimiser changes its parameters")


def _parts(items: Sequence[Tensor], counts: Sequence[int]) -> list[Sequence[Tensor]]:
    """Consecutive parts of these lengths, and the rest."""
    parts = []
    for count in counts:
        parts.append(items[:count])
        items = items[count:]
    return [*parts, items]
