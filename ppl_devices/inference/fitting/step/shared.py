"""A step whose gradient is the mean over ranks: one graph, one sum, and the update."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ppl_devices.compiler.backends.graph import FunctionExecutable
from ppl_devices.compiler.backends.replay import replay
from ppl_devices.compiler.trace.record import Function
from ppl_devices.inference.fitting.step._runners import BatchTensors, GraphRunner
from ppl_devices.inference.fitting.step.graph import Example, packed, update_graph
from ppl_devices.inference.fitting.step.noise import NoiseLayout
from ppl_devices.inference.fitting.step.state import FlatState, parts
from ppl_devices.ranks.collectives import Ranks


class Sharing(NamedTuple):
    """How a step is shared.

    Attributes:
        order: the positions of the state's parameters, in an order on which the ranks agree.
        own: the example's loss and gradients as this rank found them, before the mean.
    """

    ranks: Ranks
    order: list[int]
    own: list[Tensor]


class _Escape(Exception):
    """Carries an error past a runner that would take it for a bad step."""


class SharedRunner(GraphRunner):
    """Every rank takes every step of a block, since a bad one on any rank is NaN on all.

    The update is never compiled, so that ranks with unlike engines or processors round it alike.
    Until `join` is called, it stands in for the other ranks of the example, and can be tested.
    """

    def __init__(
        self,
        gradient: Function,
        example: Example,
        state: FlatState,
        layout: NoiseLayout,
        sharing: Sharing,
    ) -> None:
        whole = packed([example.loss, *example.gradients], sharing.order)
        others = whole * sharing.ranks.size - packed(sharing.own, sharing.order)
        self._sum: Callable[[Tensor], object] = lambda share: share.add_(others)
        self._ranks, rates = sharing.ranks, len(example.rates)
        update = replay(update_graph(example, state, sharing.order))
        failed = torch.full_like(whole, torch.nan)
        counts = state.group_count, len(example.before) - state.group_count - len(state.buffers)

        def step(*inputs: Tensor) -> Sequence[Tensor]:
            values, moments, old, rows, rest = parts(inputs, (*counts, len(state.buffers), rates))
            try:
                share, *buffers = gradient(*values, *old, *rest)
            except (RuntimeError, IndexError):  # Stock SVI will say what is wrong.
                share, buffers = failed.clone(), list(old)
            try:
                self._sum(share)
                return update(*values, *moments, *buffers, *rows, share.div_(self._ranks.size))
            except Exception as error:
                raise _Escape from error

        executable = FunctionExecutable(step, example.inputs(layout))
        super().__init__(executable, example.loss, state.group_count, len(example.before))

    def join(self) -> None:
        self._sum = self._ranks.sum

    def run(self, feeds: Sequence[Tensor], batches: BatchTensors) -> list[float]:
        try:
            return super().run(feeds, batches)
        except _Escape as escape:
            assert escape.__cause__ is not None
            raise escape.__cause__ from None
