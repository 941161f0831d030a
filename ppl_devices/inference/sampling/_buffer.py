"""The draws of a run, gathered on the host block by block."""

from typing import NamedTuple

import torch
from torch import Tensor

from ppl_devices.core.torch_private import tree_map
from ppl_devices.inference.sampling.runner import Runner
from ppl_devices.nuts.chains import Advance
from ppl_devices.nuts.schedule import Settings
from ppl_devices.nuts.state import ChainState
from ppl_devices.nuts.tick import Summary
from ppl_devices.results.sample import SampleResult

Group = dict[str, Tensor]


class Draws(NamedTuple):
    """Tensors (chain, draw, ...) by name."""

    samples: Group
    stats: Group


class Segment(NamedTuple):
    """What one call adds to a run: the rest of the warm-up, and then `draws` draws a chain."""

    state: ChainState
    settings: Settings
    draws: int
    earlier: Draws | None = None


def segment_after(run: SampleResult, state: ChainState, draws: int) -> Segment:
    """`state` is the run's own, in the dtype in which it goes on."""
    settings = run.state.settings
    # The first release did not record this statistic. A full tree is the nearest sign of it.
    is_full = run.stats["n_steps"] == 2**settings.max_depth - 1
    stats = {"reached_max_treedepth": is_full} | run.stats
    return Segment(state, settings, draws, Draws(run.samples, stats))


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


class DrawBuffer:
    """Room for a segment's draws, after a copy of the earlier ones.

    Attributes:
        until: the iteration at which it is full.
        missing: how many draws a chain it still has room for.
    """

    def __init__(self, runner: Runner, segment: Segment) -> None:
        state, self._runner, self._warmup = segment.state, runner, segment.settings.warmup
        blank = Summary(*[state.log_density[:, None]] * len(Summary._fields))
        examples = Draws(runner.site_values(state.position[:, None], 0), statistics(blank))
        earlier = segment.earlier or tree_map(lambda x: x[:, :0], examples)
        before = earlier.stats["diverging"].shape[1]
        self._size, self.missing = before + segment.draws, segment.draws
        self.until = max(int(state.iteration[0]), self._warmup) + segment.draws

        def room(example: Tensor, kept: Tensor) -> Tensor:
            whole = example.new_empty(len(example), self._size, *example.shape[2:])
            whole[:, :before] = kept
            return whole

        # A site is kept only if both the earlier draws and the new ones have it.
        self._room = Draws._make(
            {name: room(new[name], old[name]) for name in new if name in old}
            for new, old in zip(examples, earlier, strict=True)
        )

    def add(self, step: Advance) -> None:
        """Adding a block twice does no harm, so it can be done again after Ctrl-C."""
        missing = self.until - int(step.state.iteration[0])
        if step.draws is None or missing == self.missing:
            return
        first = self.until - self.missing - self._warmup
        new = self._runner.site_values(step.draws.positions, first), statistics(step.draws.summary)
        for rooms, values in zip(self._room, new, strict=True):
            for name, room in rooms.items():
                room[:, self._size - self.missing : self._size - missing] = values[name]
        self.missing = missing

    def filled(self) -> Draws:
        """Views of the draws so far."""
        return tree_map(lambda room: room[:, : self._size - self.missing], self._room)
