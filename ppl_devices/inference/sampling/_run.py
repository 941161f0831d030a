"""Running the chains, and gathering their draws on the host."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ppl_devices.checkpoint.restart import Restart
from ppl_devices.core.progress import progress_bar
from ppl_devices.core.torch_private import tree_map
from ppl_devices.inference.sampling._team import Team
from ppl_devices.nuts.chains import Advance, advance
from ppl_devices.nuts.schedule import Settings
from ppl_devices.nuts.state import ChainState
from ppl_devices.nuts.stepper import Stepper
from ppl_devices.nuts.tick import Summary, Workspace

Group = dict[str, Tensor]

_BLOCKS_A_SAVE = 3
_MOST_LATENESS = 1.5  # times the interval between saves


class Earlier(NamedTuple):
    """The draws that all chains have made already.

    Attributes:
        saturations: how many of them stopped at the depth limit, if that is known.
    """

    samples: Group
    stats: Group
    saturations: int | None = None


class Leg(NamedTuple):
    """`draws` more draws from this process's chains."""

    state: ChainState
    settings: Settings
    draws: int
    earlier: Earlier | None = None


class Pause(NamedTuple):
    """When to stop between two blocks, and what to do then."""

    restart: Restart
    save: Callable[[ChainState], object]


class Counts(NamedTuple):
    draws: int
    divergences: int
    saturations: int  # draws that stopped at the depth limit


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
    }


class Gathering:
    """Room on the host for the draws of every chain, filled block by block."""

    def __init__(self, team: Team, leg: Leg) -> None:
        self._team, self._warmup = team, leg.settings.warmup
        blank = Summary(*[leg.state.log_density[:, None]] * len(Summary._fields))
        samples, stats = self._values(leg.state.position[:, None], blank, 0)
        del stats["saturated"]
        earlier = leg.earlier or Earlier(*tree_map(lambda x: x[:, :0], (samples, stats)))
        self.before = before = earlier.stats["diverging"].shape[1]

        def room(examples: Group, kept: Group) -> Group:
            group = {}
            for name, value in examples.items():
                if name in kept:  # A run with shard_sites has no sites that are a rank's own.
                    group[name] = value.new_empty(len(value), before + leg.draws, *value.shape[2:])
                    group[name][:, :before] = kept[name]
            return group

        self._samples, self._stats = room(samples, earlier.samples), room(stats, earlier.stats)
        self.until = max(int(leg.state.iteration[0]), self._warmup) + leg.draws
        self._offset = self.until - leg.draws - before  # from a place here to an iteration
        self.counts = Counts(
            before, int(earlier.stats["diverging"].sum()), earlier.saturations or 0
        )

    def keep(self, step: Advance) -> None:
        """Doing this twice does no harm, so it can be done again after Ctrl-C."""
        counts, end = self.counts, int(step.state.iteration[0]) - self._offset
        if step.draws is None or end == counts.draws:
            return
        number = self._offset + counts.draws - self._warmup
        samples, stats = self._values(step.draws.positions, step.draws.summary, number)
        for kept, new in ((self._samples, samples), (self._stats, stats)):
            for name, room in kept.items():
                room[:, counts.draws : end] = new[name]
        self.counts = Counts(
            end,
            counts.divergences + int(stats["diverging"].sum()),
            counts.saturations + int(stats["saturated"].sum()),
        )

    @property
    def samples(self) -> Group:
        return {name: kept[:, : self.counts.draws] for name, kept in self._samples.items()}

    @property
    def stats(self) -> Group:
        return {name: kept[:, : self.counts.draws] for name, kept in self._stats.items()}

    def _values(self, positions: Tensor, summary: Summary, number: int) -> tuple[Group, Group]:
        team = self._team
        samples = team.model.site_values(positions, number, team.options.memory_limit)
        samples, summary = team.whole((samples, summary))
        return samples, statistics(summary) | {"saturated": summary.at_depth_limit > 0}


def run_chains(
    team: Team,
    leg: Leg,
    stepper: Stepper,
    work: Workspace,
    gathering: Gathering,
    pause: Pause | None,
) -> ChainState:
    """Run to the end of `gathering`, or until Ctrl-C."""
    begun, until, settings = int(leg.state.iteration[0]), gathering.until, leg.settings
    latest, pace = Advance(leg.state, None), math.inf  # in seconds a draw
    with progress_bar(shown=team.options.progress, total=until, initial=begun, unit="draw") as bar:

        def watch(iteration: int) -> None:
            team.ranks.check()
            bar.update(iteration - bar.n)

        try:
            while (done := int(latest.state.iteration[0])) < until and not latest.interrupted:
                _describe(bar, latest.state, done < settings.warmup, gathering.counts.divergences)
                most, seconds = until - done, math.inf
                if pause is not None:
                    if done > begun and pause.restart.is_due():
                        pause.save(latest.state)
                    most, seconds = _next_block(pause.restart, pace, most)
                began = time.perf_counter()
                latest = advance(
                    latest.state,
                    settings,
                    stepper,
                    work,
                    done + most,
                    watch,
                    seconds=seconds,
                    agree=team.least,
                    keeps_interrupted=not team.has_company,
                )
                pace = (time.perf_counter() - began) / (int(latest.state.iteration[0]) - done)
                gathering.keep(latest)
        except KeyboardInterrupt:
            if team.has_company:
                raise
            gathering.keep(latest)
        _describe(bar, latest.state, False, gathering.counts.divergences)
    return latest.state


def _next_block(restart: Restart, pace: float, most: int) -> tuple[int, float]:
    """Its draws and its deadline. A block that is cut short loses what its faster chains made."""
    if restart.every < math.inf:
        most = max(1, min(most, int(restart.every / _BLOCKS_A_SAVE / pace)))
    return most, _MOST_LATENESS * restart.every - restart.seconds_since_save()


def _describe(bar: tqdm, state: ChainState, warming_up: bool, divergences: int) -> None:
    step = float(state.step_size.log_step_average.median().exp())
    bar.set_description("Warm-up" if warming_up else "Sampling", refresh=False)
    bar.set_postfix_str(f"{divergences} divergences, step size {step:.2g}", refresh=False)
