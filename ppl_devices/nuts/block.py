"""Making a block of draws on the device, in buffers whose size does not depend on the run's."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ppl_devices.core.memory import OutOfMemoryError, format_bytes
from ppl_devices.core.placement import CPU
from ppl_devices.core.tolerances import agree
from ppl_devices.core.torch_private import tree_leaves, tree_map
from ppl_devices.nuts._step_size import StepSizeState
from ppl_devices.nuts._turning import Checkpoints, leaf_plan
from ppl_devices.nuts.metric import Metric, rank_for
from ppl_devices.nuts.random import Stream, fold, normal, uniform
from ppl_devices.nuts.schedule import Settings
from ppl_devices.nuts.state import ChainState
from ppl_devices.nuts.stepper import TICKS_AT_ONCE, Stepper
from ppl_devices.nuts.tick import (
    UNIFORMS_PER_TICK,
    Point,
    Summary,
    Tree,
    Workspace,
    resting_tree,
)

_LONGEST_BLOCK = 250
_SHORTEST_BLOCK = 8
_BLOCK_NUMBERS = 2**19
# On a device every chain ticks until the slowest is through, and long blocks even that out.
_BLOCK_NUMBERS_IN_LOCKSTEP = 2**22
_USUAL_TICKS_PER_DRAW = 8
_MOST_TICKS_UNWATCHED = 512
_MOST_NUMBERS_UNWATCHED = 2**22
_MOST_SECONDS_UNWATCHED = 2.0  # if there is a deadline


class Block(NamedTuple):
    """Consecutive draws, each field (chain, draw, ...).

    The summary is on the host. The others are views of the workspace, until the next block.
    """

    positions: Tensor
    gradients: Tensor  # whitened
    summary: Summary


def block_length(
    position: Tensor, settings: Settings, device: torch.device, memory_limit: int | None
) -> int:
    """How many draws a chain makes between two copies to the host."""
    chains, dimension = position.shape
    numbers = _BLOCK_NUMBERS if device == CPU else _BLOCK_NUMBERS_IN_LOCKSTEP
    length = min(_LONGEST_BLOCK, max(_SHORTEST_BLOCK, numbers // position.numel()))
    if memory_limit is None:
        return length
    # In vectors a chain, temporaries included. A half of the limit is left for the model.
    vector = chains * (dimension + len(Summary._fields)) * 8
    fixed, per_draw = 40 + 6 * settings.max_depth + 2 * rank_for(dimension), 7
    affordable = (memory_limit // 2 // vector - fixed) // per_draw
    if affordable < 1:
        needed = 2 * vector * (fixed + per_draw)
        raise OutOfMemoryError(
            f"{chains} chains of {dimension} parameters need {format_bytes(needed)}, and "
            f"memory_limit is {format_bytes(memory_limit)}. Raise it, or run fewer chains."
        )
    return min(length, affordable)


def new_workspace(
    state: ChainState, settings: Settings, length: int, device: torch.device
) -> Workspace:
    position = state.position
    chains, dimension = position.shape
    slots = length + 2  # one before the block and one after

    def zeros(*shape: int) -> Tensor:
        return torch.zeros(shape, dtype=position.dtype, device=device)

    return Workspace(
        metric=Metric(*(zeros(*field.shape) for field in state.metric)),
        plan=leaf_plan(settings.max_depth, CPU).to(device),
        last_leaf=zeros().long(),
        target_accept=zeros().fill_(settings.target_accept),
        step_centre=zeros(chains),
        adapting=zeros(slots).bool(),
        momenta=zeros(chains, slots, dimension),
        stack=Checkpoints(*(zeros(chains, settings.max_depth + 1, dimension) for _ in range(3))),
        positions=zeros(chains, slots, dimension),
        gradients=zeros(chains, slots, dimension),
        numbers=zeros(chains, slots, len(Summary._fields) + len(StepSizeState._fields)),
    )


class BlockRun:
    """`draws` more draws of every chain. They fill the last slots, so one graph serves all."""

    def __init__(
        self, state: ChainState, work: Workspace, draws: int, *, max_depth: int, adapting: bool
    ) -> None:
        self._state, self._work, self._draws = state, work, draws
        self._end = work.momenta.shape[1] - 1
        self._first = self._end - draws
        self._device = device = work.momenta.device
        self.ticks = 0
        self.finished = 0  # draws that every chain has made

        for held, value in zip(work.metric, state.metric, strict=True):
            held.copy_(value)
        work.step_centre.copy_(state.step_centre)
        work.last_leaf.fill_(2**max_depth - 1)
        work.adapting.fill_(adapting)[: self._first].fill_(False)
        iterations = state.iteration[:, None] + torch.arange(draws, device=CPU)
        keys = fold(fold(state.key, Stream.MOMENTUM)[:, None], iterations).to(device)
        momenta = work.momenta[:, self._first : self._end]
        momenta.copy_(normal(keys, momenta.shape[2], momenta.dtype))

        point = Point(state.position, state.gradient, state.log_density, state.log_density)
        point, step_size = tree_map(lambda x: x.to(device).contiguous(), (point, state.step_size))
        self.tree: Tree = resting_tree(point, step_size, self._first - 1)

    def noise(self, ticks: int) -> Tensor:
        """For the coming ticks. The first of a block repeats the last step's, for its direction."""
        steps = (
            self._state.steps + torch.arange(self.ticks, self.ticks + ticks, device=CPU)[:, None]
        )
        keys = fold(fold(self._state.key, Stream.TICK), steps)
        return uniform(keys, UNIFORMS_PER_TICK, self._state.position.dtype).to(self._device)

    def run(
        self, stepper: Stepper, watch: Callable[[int], None], seconds: float = math.inf
    ) -> None:
        """Tick until all chains are through, or all have one draw and `seconds` have passed.

        The host looks only between batches of ticks.
        """
        began = time.perf_counter()
        while self.finished < self._draws:
            ticks, spent = self._next_batch(stepper), time.perf_counter() - began
            if self.finished > 0 and spent > seconds:
                return
            if seconds < math.inf:
                affordable = int(self.ticks * _MOST_SECONDS_UNWATCHED / max(spent, 1e-9))
                ticks = min(ticks, TICKS_AT_ONCE * max(1, affordable // TICKS_AT_ONCE))
            self.tree = stepper.advance(self.tree, self.noise(ticks))
            self.ticks += ticks
            self.finished = int(self.tree.slot.min()) - self._first
            watch(self.finished)

    def _next_batch(self, stepper: Stepper) -> int:
        left, per_draw = self._draws - self.finished, self.ticks / (self.finished + 1)
        if stepper.batch is not None:
            return min(stepper.batch, int(max(per_draw, _USUAL_TICKS_PER_DRAW) * (left + 4)))
        # Half the ticks that seem to remain, so that few are wasted at the end.
        most = min(_MOST_TICKS_UNWATCHED, _MOST_NUMBERS_UNWATCHED // self._state.position.numel())
        ticks = min(most, int(max(1.0, per_draw / 2) * left), 2 * self.ticks)
        return TICKS_AT_ONCE * max(1, ticks // TICKS_AT_ONCE)

    def collect(self) -> tuple[ChainState, Block]:
        """The finished draws, of which there must be one, and the state after the last of them."""
        state, work = self._state, self._work
        filled = slice(self._first, self._first + self.finished)
        positions, gradients = work.positions[:, filled], work.gradients[:, filled]
        numbers = work.numbers[:, filled].to(CPU, copy=True)
        summary = Summary(*numbers[..., : len(Summary._fields)].unbind(2))
        last = numbers[:, -1, len(Summary._fields) :]
        state = state._replace(
            iteration=state.iteration + self.finished,
            steps=state.steps + summary.steps.long().sum(1),
            position=positions[:, -1].to(CPU, copy=True),
            log_density=summary.log_density[:, -1].clone(),
            gradient=gradients[:, -1].to(CPU, copy=True),
            step_size=StepSizeState(*(field.clone() for field in last.unbind(1))),
        )
        return state, Block(positions, gradients, summary)


def trial_run(state: ChainState, work: Workspace) -> BlockRun:
    """A short block to try steppers on. Its first step gains so much that no rounding of the
    energy can change what is chosen."""
    lowered = state.log_density - 0.01 * state.log_density.abs() - 100
    for record in (work.positions, work.gradients, work.numbers):
        record.zero_()
    return BlockRun(state._replace(log_density=lowered), work, 1, max_depth=1, adapting=True)


def behave_alike(
    stepper: Stepper, reference: Stepper, state: ChainState, work: Workspace, ticks: int
) -> bool:
    """Whether two steppers leave the same trees and the same records."""
    outcomes = []
    for candidate in (stepper, reference):
        run = trial_run(state, work)
        tree = candidate.advance(run.tree, run.noise(ticks))
        records = (work.positions[:, -2], work.gradients[:, -2], *work.numbers[:, -2].unbind(1))
        outcomes.append([x.to(CPU, copy=True) for x in tree_leaves((tree, records))])
    return agree(*outcomes)
