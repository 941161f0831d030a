"""Running the chains, and gathering their draws on the host."""

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ppl_devices.core._placement import CPU
from ppl_devices.models._batched import BatchedModel
from ppl_devices.nuts._chains import Advance, advance
from ppl_devices.nuts._schedule import Settings
from ppl_devices.nuts._state import ChainState
from ppl_devices.nuts._stepper import Stepper
from ppl_devices.nuts._tick import Summary, Workspace

Group = dict[str, Tensor]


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
    """Room on the host for the new draws of a run, filled block by block."""

    def __init__(
        self,
        model: BatchedModel,
        state: ChainState,
        settings: Settings,
        draws: int,
        memory_limit: int | None,
    ) -> None:
        self._model, self._settings, self._memory_limit = model, settings, memory_limit
        self._first = max(int(state.iteration[0]), settings.warmup)
        self.until = self._first + draws
        self.count = 0

        def room(examples: Group) -> Group:
            return {
                name: value.new_empty(len(value), draws, *value.shape[2:])
                for name, value in examples.items()
            }

        blank = state.log_density[:, None]
        self._samples = room(model.site_values(state.position[:, None], 0, memory_limit))
        self._stats = room(statistics(Summary(*[blank] * len(Summary._fields))))
        self._at_depth_limit = torch.zeros(len(blank), draws, dtype=torch.bool, device=CPU)

    def keep(self, step: Advance) -> None:
        """Doing this twice does no harm, so it can be done again after Ctrl-C."""
        end = int(step.state.iteration[0]) - self._first
        if step.draws is None or end == self.count:
            return
        place = slice(self.count, end)
        number = self._first + self.count - self._settings.warmup
        values = self._model.site_values(step.draws.positions, number, self._memory_limit)
        for kept, new in ((self._samples, values), (self._stats, statistics(step.draws.summary))):
            for name, value in new.items():
                kept[name][:, place] = value
        self._at_depth_limit[:, place] = step.draws.summary.at_depth_limit > 0
        self.count = end

    @property
    def samples(self) -> Group:
        return {name: kept[:, : self.count].contiguous() for name, kept in self._samples.items()}

    @property
    def stats(self) -> Group:
        return {name: kept[:, : self.count].contiguous() for name, kept in self._stats.items()}

    @property
    def divergences(self) -> int:
        return int(self._stats["diverging"][:, : self.count].sum())

    @property
    def saturations(self) -> int:
        return int(self._at_depth_limit[:, : self.count].sum())


def run_chains(
    start: ChainState,
    settings: Settings,
    stepper: Stepper,
    work: Workspace,
    gathering: Gathering,
    *,
    progress: bool,
) -> ChainState:
    """Run to the end of `gathering`, or until Ctrl-C."""
    begun, until = int(start.iteration[0]), gathering.until
    latest = Advance(start, None)
    with tqdm(total=until - begun, disable=not progress, unit="draw") as bar:

        def watch(iteration: int) -> None:
            bar.update(iteration - begun - bar.n)

        try:
            while (done := int(latest.state.iteration[0])) < until and not latest.interrupted:
                _describe(bar, latest.state, done < settings.warmup, gathering.divergences)
                latest = advance(latest.state, settings, stepper, work, until, watch)
                gathering.keep(latest)
        except KeyboardInterrupt:
            gathering.keep(latest)
        _describe(bar, latest.state, False, gathering.divergences)
    return latest.state


def _describe(bar: tqdm, state: ChainState, warming_up: bool, divergences: int) -> None:
    step = float(state.step_size.log_step_average.median().exp())
    bar.set_description("Warm-up" if warming_up else "Sampling", refresh=False)
    bar.set_postfix_str(f"{divergences} divergences, step size {step:.2g}", refresh=False)
