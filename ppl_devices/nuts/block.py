"""Making a block of draws on the device, in buffers whose size does not depend on the run's."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ppl_devices.core.memory import OutOfMemoryError, format_bytes
from ppl_devices.core.placement import CPU
from ppl_devices.core.staging import copy_to, placed_on
from ppl_devices.core.torch_private import tree_map
from ppl_devices.nuts._step_size import StepSizeState
from ppl_devices.nuts._turning import Checkpoints, leaf_plan
from ppl_devices.nuts.metric import Metric, rank_for
from ppl_devices.nuts.schedule import Settings
from ppl_devices.nuts.state import ChainState
from ppl_devices.nuts.stepper import TICKS_AT_ONCE, Stepper
from ppl_devices.nuts.tick import (
    NUMBERS_PER_DRAW,
    Point,
    Summary,
    Workspace,
    resting_tree,
)

_LONGEST_BLOCK = 250
# A block ends when its slowest chain is through, and long blocks even that out.
_SHORTEST_BLOCK = 8
_BLOCK_NUMBERS = 2**22
_LARGEST_SMALL_DIMENSION = 2**15  # Beyond it, memory matters more.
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


def block_length(position: Tensor, settings: Settings, memory_limit: int | None) -> int:
    """How many draws a chain makes between two copies to the host."""
    chains, dimension = position.shape
    length = min(_LONGEST_BLOCK, max(_SHORTEST_BLOCK, _BLOCK_NUMBERS // position.numel()))
    if dimension > _LARGEST_SMALL_DIMENSION:
        length = max(1, _BLOCK_NUMBERS // 2 // position.numel())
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
    state: ChainState,
    settings: Settings,
    length: int,
    device: torch.device,
    *,
    has_guards: bool = False,
) -> Workspace:
    position = state.position
    chains, dimension = position.shape
    slots = length + 2  # one before the block and one after

    def zeros(*shape: int) -> Tensor:
        return torch.zeros(shape, dtype=position.dtype, device=device)

    def vectors(count: int) -> Tensor:
        """Few trees reach the top of the stack, and memory that is never touched costs nothing."""
        room = torch.empty(chains, count, dimension, dtype=position.dtype, device=device)
        room[:, :1] = 0
        return room

    return Workspace(
        steps=zeros(chains).long(),
        key=zeros(chains).long(),
        first_iteration=zeros(chains).long(),
        metric=Metric(*(zeros(*field.shape) for field in state.metric)),
        plan=leaf_plan(settings.max_depth, CPU).to(device),
        last_leaf=zeros().long(),
        target_accept=zeros().fill_(settings.target_accept),
        step_centre=zeros(chains),
        adapting=zeros(slots).bool(),
        stack=Checkpoints(*(vectors(settings.max_depth + 1) for _ in range(3))),
        positions=vectors(slots),
        gradients=vectors(slots),
        numbers=zeros(chains, slots, NUMBERS_PER_DRAW),
        rejected=vectors(slots * has_guards).fill_(math.nan),
    )


class BlockRun:
    """`draws` more draws of every chain. They fill the last slots, so one graph serves all."""

    def __init__(
        self, stepper: Stepper, state: ChainState, draws: int, *, max_depth: int, adapting: bool
    ) -> None:
        self._stepper, self._state, self._draws = stepper, state, draws
        work = stepper.work
        self._first = first = work.positions.shape[1] - 1 - draws
        self.ticks = 0
        self.finished = 0  # draws that every chain has made

        # The first tick repeats the random numbers of the last step, for its direction.
        held = (work.steps, work.key, work.first_iteration, work.step_centre, *work.metric)
        given = (state.steps, state.key, state.iteration - first, state.step_centre, *state.metric)
        for target, value in zip(held, given, strict=True):
            target.copy_(value)
        work.last_leaf.fill_(2**max_depth - 1)
        work.adapting.fill_(adapting)[:first].fill_(False)

        point = Point(state.position, state.gradient, state.log_density, state.log_density)
        point, step_size = tree_map(
            lambda x: placed_on(x, work.key.device).contiguous(), (point, state.step_size)
        )
        stepper.begin(resting_tree(point, step_size, first - 1), first)

    def run(self, watch: Callable[[int], None], seconds: float = math.inf) -> None:
        """Tick until all chains are through, or all have one draw and `seconds` have passed.

        The host looks only between batches of ticks.
        """
        began = time.perf_counter()
        while self.finished < self._draws:
            ticks, spent = self._next_batch(), time.perf_counter() - began
            if self.finished > 0 and spent > seconds:
                return
            if seconds < math.inf:
                affordable = int(self.ticks * _MOST_SECONDS_UNWATCHED / max(spent, 1e-9))
                ticks = min(ticks, TICKS_AT_ONCE * max(1, affordable // TICKS_AT_ONCE))
            self.advance(ticks)
            watch(self.finished)

    def advance(self, ticks: int) -> None:
        self._stepper.advance(ticks)
        self.ticks += ticks
        self.finished = int(self._stepper.tree.slot.min()) - self._first

    def _next_batch(self) -> int:
        if self._stepper.batch is not None:
            return self._stepper.batch
        left, per_draw = self._draws - self.finished, self.ticks / (self.finished + 1)
        # Half the ticks that seem to remain, so that few are wasted at the end.
        most = min(_MOST_TICKS_UNWATCHED, _MOST_NUMBERS_UNWATCHED // self._state.position.numel())
        ticks = min(most, int(max(1.0, per_draw / 2) * left), 2 * self.ticks)
        return TICKS_AT_ONCE * max(1, ticks // TICKS_AT_ONCE)

    def rejected(self) -> Tensor:
        """The points at which a guard of the density's graph ended one of the finished draws."""
        points = self._stepper.work.rejected[:, self._first : self._first + self.finished]
        return points[points.isfinite().all(2)]

    def collect(self) -> tuple[ChainState, Block]:
        """The finished draws, of which there must be one, and the state after the last of them."""
        state, work = self._state, self._stepper.work
        filled = slice(self._first, self._first + self.finished)
        positions, gradients = work.positions[:, filled], work.gradients[:, filled]
        numbers = copy_to(work.numbers[:, filled], CPU)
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
