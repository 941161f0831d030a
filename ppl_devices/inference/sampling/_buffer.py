"""The draws of a run, gathered on the host block by block."""

import contextlib
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppl_devices.core.available import room_on
from ppl_devices.core.placement import CPU
from ppl_devices.core.staging import ask_for_huge_pages, copy_later, copy_to, has_link
from ppl_devices.core.torch_private import tree_map
from ppl_devices.inference.sampling.runner import Runner
from ppl_devices.nuts.chains import Advance
from ppl_devices.nuts.tick import Summary
from ppl_devices.results.sample import SampleState

Group = dict[str, Tensor]

_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


class Draws(NamedTuple):
    """Tensors (chain, draw, ...) by name."""

    samples: Group
    stats: Group


class Segment(NamedTuple):
    """What one call adds to a run: the rest of the warm-up, and then `draws` draws a chain."""

    state: SampleState
    draws: int
    earlier: Draws | None = None


def statistics(summary: Summary) -> Group:
    """Under ArviZ's names."""
    return {
        "diverging": summary.diverging > 0,
        "lp": summary.log_density,
        "energy": summary.energy,
        "step_size": summary.step,
        "n_steps": summary.steps.long(),
        "tree_depth": torch.frexp(summary.steps).exponent.long(),
        "acceptance_rate": summary.acceptance,
        "reached_max_treedepth": summary.at_depth_limit > 0,
    }


class _Progress(NamedTuple):
    """How full the buffer is. It is replaced whole, so Ctrl-C cannot leave a block half counted."""

    iteration: int
    kept: int  # draws a chain, the earlier ones included
    thinned_divergences: int
    positions: tuple[Tensor, ...] = ()  # unconstrained draws, set aside for the fingerprint


class DrawBuffer:
    """Room for a segment's draws, after a copy of the earlier ones.

    Args:
        most_positions: how many unconstrained draws to set aside, from across the whole run.

    Attributes:
        until: the iteration at which it is full.
    """

    def __init__(self, runner: Runner, segment: Segment, most_positions: int) -> None:
        state, chains = segment.state, segment.state.chains
        self._runner, self._warmup, self._thin = runner, state.settings.warmup, state.thin
        blank = Summary(*[chains.log_density[:, None]] * len(Summary._fields))
        examples = Draws(runner.site_values(chains.position[:1, None], 0), statistics(blank))
        before = 0 if segment.earlier is None else segment.earlier.stats["diverging"].shape[1]
        self._shape = len(chains.position), before + segment.draws
        self._share_set_aside = most_positions / math.prod(self._shape)
        start = max(int(chains.iteration[0]), self._warmup)
        self.until = start - (start - self._warmup) % self._thin + segment.draws * self._thin
        self.progress = _Progress(start, before, state.thinned_divergences)

        # A block's values wait on the device, and are copied while the next block runs.
        is_spacious = has_link(runner.device) and runner.options.memory_limit is None
        self._device_bytes = min(2**29, room_on(runner.device).nbytes / 8) if is_spacious else 0
        self._wait_for_copy: Callable[[], object] = lambda: None

        self._room = Draws({}, {})
        for rooms, new, old in zip(self._room, examples, segment.earlier or examples, strict=True):
            # A site is kept only if both the earlier draws and the new ones have it.
            for name in filter(old.__contains__, new):
                rooms[name] = new[name].new_empty(*self._shape, *new[name].shape[2:])
                ask_for_huge_pages(rooms[name])
                if before:
                    rooms[name][:, :before] = old[name]

    @property
    def missing(self) -> int:
        """How many draws a chain there is still room for."""
        return self._shape[1] - self.progress.kept

    def add(self, step: Advance) -> None:
        """Adding a block twice does no harm, so it can be done again after Ctrl-C."""
        before, iteration = self.progress, int(step.state.iteration[0])
        if step.draws is None or iteration == before.iteration:
            return
        number, skipped = divmod(before.iteration - self._warmup, self._thin)
        kept = slice(self._thin - 1 - skipped, None, self._thin)
        positions, stats = step.draws.positions[:, kept], statistics(step.draws.summary)
        end, set_aside = before.kept + positions.shape[1], before.positions
        thinned_out = int(stats["diverging"].sum() - stats["diverging"][:, kept].sum())
        if end > before.kept:
            self._wait_for_copy()
            for name, room in self._room.stats.items():
                room[:, before.kept : end] = stats[name][:, kept]
            values = self._site_values(positions, number)
            targets = [room[:, before.kept : end] for room in self._room.samples.values()]
            self._wait_for_copy = copy_later(targets, [values[name] for name in self._room.samples])
            set_aside += self._spread_over_the_run(positions, before.kept)
        self.progress = _Progress(
            iteration, end, before.thinned_divergences + thinned_out, set_aside
        )

    def divergences(self) -> int:
        return int(self._room.stats["diverging"][:, : self.progress.kept].count_nonzero())

    def filled(self) -> Draws:
        """Views of the draws so far."""
        self._wait_for_copy()
        return tree_map(lambda room: room[:, : self.progress.kept], self._room)

    def _site_values(self, positions: Tensor, first: int) -> Group:
        with contextlib.suppress(torch.OutOfMemoryError):
            return self._runner.site_values(positions, first, self._device_bytes)
        self._device_bytes = 0
        return self._runner.site_values(positions, first)

    def _spread_over_the_run(self, positions: Tensor, first: int) -> tuple[Tensor, ...]:
        """Multiples of the golden ratio fall evenly on chains and draws, wherever blocks end."""
        chains, count, _ = positions.shape
        numbers = np.arange(first * chains, (first + count) * chains)
        picked = np.flatnonzero(numbers * _GOLDEN_RATIO % 1 < self._share_set_aside).tolist()
        return tuple(copy_to(positions[n % chains, n // chains], CPU) for n in picked)
