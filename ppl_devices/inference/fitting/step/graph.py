"""Joining a recorded gradient and the optimiser's update into the graph of a whole step."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ppl_devices.compiler.backends.replay import replay
from ppl_devices.compiler.errors import UntraceableError
from ppl_devices.compiler.trace.algebra import simplify_algebra
from ppl_devices.compiler.trace.functionalize import functionalize, trace_pure
from ppl_devices.compiler.trace.live import Recording
from ppl_devices.compiler.trace.record import Function, Trace
from ppl_devices.core.placement import CPU
from ppl_devices.core.tolerances import agree, same_update
from ppl_devices.inference.fitting.step.noise import NoiseLayout
from ppl_devices.inference.fitting.step.state import FlatState, parts

_LARGEST_COPIED = 2**14


class Example(NamedTuple):
    """A step that stock SVI took.

    The recording takes the state's parameters, its buffers and the batch. It gives the loss, the
    parameters' gradients, and the buffers. `gradient` replays it, as `pure_gradient` gives it.
    """

    recording: Recording
    before: list[Tensor]
    rates: list[Tensor]  # one row each
    batch: list[Tensor]
    loss: Tensor
    gradients: list[Tensor]
    after: list[Tensor]
    gradient: Function

    def feeds(self, layout: NoiseLayout) -> list[Tensor]:
        """The rates and the noise, as a block of one step."""
        return [*self.rates, *(row[None] for row in layout.pack(self.recording.noise))]

    def inputs(self, layout: NoiseLayout) -> list[Tensor]:
        """Those of `step_graph`."""
        return [*self.before, *(feed[0] for feed in self.feeds(layout)), *self.batch]


def step_graph(example: Example, state: FlatState, layout: NoiseLayout) -> Trace:
    """From the flat state, rates, noise and batch, to the loss and the new flat state.

    The loss is NaN if the step must not be kept: if a gradient is not finite, or a check fails.
    """
    _check_update(example, state)
    counts = (len(example.before), len(example.rates), len(layout.columns))

    def step(*inputs: Tensor) -> list[Tensor]:
        flats, rates, noise, batch = parts(inputs, counts)
        given = [*state.arguments(flats), *batch, *layout.unpack(noise)]
        (loss,), gradients, buffers, checks = state.results(example.gradient(*given))
        new, finite = state.updated(flats, gradients, buffers, rates)
        is_good = torch.stack([flag.reshape(()) for flag in (*checks, *finite)]).all()
        return [torch.where(is_good, loss, torch.nan), *new]

    return _traced(step, example.inputs(layout))


def share_graph(example: Example, state: FlatState, layout: NoiseLayout, order: list[int]) -> Trace:
    """The first half of a step: from `share_inputs`, to `packed` and the new flat buffers."""
    _check_update(example, state)

    def share(*inputs: Tensor) -> list[Tensor]:
        flats, noise, batch = parts(
            inputs, (state.group_count + len(state.buffers), len(layout.columns))
        )
        given = [*state.arguments(flats), *batch, *layout.unpack(noise)]
        (loss,), gradients, buffers, checks = state.results(example.gradient(*given))
        for check in checks:
            loss = torch.where(check.reshape(()), loss, torch.nan)
        return [packed([loss, *gradients], order), *(torch.cat([x.reshape(-1)]) for x in buffers)]

    return _traced(share, share_inputs(example, state, layout))


def share_inputs(example: Example, state: FlatState, layout: NoiseLayout) -> list[Tensor]:
    """The flat values and buffers, the noise and the batch."""
    before, noise = example.before, layout.pack(example.recording.noise)
    buffers = before[len(before) - len(state.buffers) :]
    return [*before[: state.group_count], *buffers, *noise, *example.batch]


def update_graph(example: Example, state: FlatState, order: list[int]) -> Trace:
    """The second half: from the flat state, the rates and `packed`, to what `step_graph` gives."""
    sizes = [state.parameters[index].numel() for index in order]

    def update(*inputs: Tensor) -> list[Tensor]:
        flats, rates, (whole,) = parts(inputs, (len(example.before), len(example.rates)))
        loss, *pieces = whole.split([1, *sizes])
        placed = dict(zip(order, pieces, strict=True))
        gradients = [placed[index].to(x.dtype) for index, x in enumerate(state.parameters)]
        new, finite = state.updated(flats, gradients, state.buffer_values(flats), rates)
        return [torch.where(torch.stack(finite).all(), loss[0], torch.nan), *new]

    whole = packed([example.loss, *example.gradients], order)
    return _traced(update, [*example.before, *(table[0] for table in example.rates), whole])


def packed(found: Sequence[Tensor], order: Sequence[int]) -> Tensor:
    """A loss and then gradients in this order, as one tensor of the gradients' widest dtype."""
    loss, *gradients = found
    dtype = functools.reduce(torch.promote_types, (x.dtype for x in gradients), torch.float32)
    return torch.cat([x.reshape(-1).to(dtype) for x in (loss, *(gradients[i] for i in order))])


def pure_gradient(
    recording: Recording, state: FlatState, before: Sequence[Tensor], batch: Sequence[Tensor]
) -> Function:
    """The recording as a function that writes to none of its inputs."""
    given = [*state.arguments(before), *batch, *recording.noise]
    return replay(simplify_algebra(functionalize(recording.trace, given)))


def _traced(function: Function, inputs: Sequence[Tensor]) -> Trace:
    with torch.no_grad():
        graph, constants = trace_pure(function, inputs)
    # Minibatches are read ahead, and their source may set a factor in place for a later step.
    return Trace(graph, [x.clone() if x.numel() <= _LARGEST_COPIED else x for x in constants])


def repeats(example: Example, state: FlatState, loss: float, after: Sequence[Tensor]) -> bool:
    """Whether a step's results are those of the example."""
    # Adam and its like turn the rounding in a gradient of zero into a full step. So if the
    # optimiser keeps moments, those are compared in place of the parameters.
    has_moments = len(after) > state.group_count + len(state.buffers)
    first = state.group_count if has_moments else 0
    found = [torch.tensor(loss, dtype=torch.float64, device=CPU), *after[first:]]
    expected = [example.loss, *example.after[first:]]
    dtypes = {node.meta.get("dtype") for node in example.recording.trace.graph.nodes}
    narrow = any(dtype and dtype.is_floating_point and dtype.itemsize < 8 for dtype in dtypes)
    dtype = torch.float32 if narrow else torch.float64
    return agree([x.cpu().to(dtype) for x in found], [x.cpu().to(dtype) for x in expected])


def _check_update(example: Example, state: FlatState) -> None:
    """Given stock's gradients, our update must move everything as far as stock's did."""
    rates, buffers = [table[0] for table in example.rates], state.buffer_values(example.after)
    new, _ = state.updated(example.before, example.gradients, buffers, rates)
    for old, found, expected in zip(example.before, new, example.after, strict=True):
        if (
            expected.is_floating_point()
            and expected.numel()
            and not same_update(old, found, expected)
        ):
            raise UntraceableError("something besides the optimiser changes its parameters")
