"""The checks that compiled and captured ticks pass before they are used."""

import torch
from torch import Tensor

from ppl_devices.core.placement import CPU
from ppl_devices.core.tolerances import agree
from ppl_devices.core.torch_private import tree_leaves, tree_map
from ppl_devices.nuts.block import BlockRun, new_workspace
from ppl_devices.nuts.schedule import Settings
from ppl_devices.nuts.state import ChainState, Density
from ppl_devices.nuts.stepper import TICKS_AT_ONCE, EagerStepper, Stepper

_MOST_CHECKED_CHAINS = 4
_MOST_CHECKED_NUMBERS = 2**18


def follows_plain_tick(
    stepper: Stepper, density: Density, state: ChainState, settings: Settings
) -> bool:
    """Whether a few chains get the draw that tick.py gives them. `density` is on the host."""
    chains, dimension = state.position.shape
    count = max(1, min(chains, _MOST_CHECKED_CHAINS, _MOST_CHECKED_NUMBERS // dimension))
    picked = torch.linspace(chains - 1, 0, count, device=CPU).long()
    few = tree_map(lambda x: x[picked] if len(x) == chains else x, state)
    # Both take the density at the stepper's own point, as a model may magnify a point's last bits.
    results = [x[picked] for x in density(_trial(stepper, state, 1)[0].to(CPU))]
    work = new_workspace(few, settings._replace(max_depth=1), 1, CPU)
    expected = _trial(EagerStepper(lambda _: results, work), few, 2)
    return agree([x.to(CPU)[picked] for x in _trial(stepper, state, 2)], expected)


def adopt_cuda_graph(stepper: Stepper, state: ChainState) -> bool:
    """Have the stepper launch its ticks as a CUDA graph, if that leaves the same results."""
    expected = [x.to(CPU, copy=True) for x in _trial(stepper, state, TICKS_AT_ONCE)]
    stepper.cuda_graph = stepper.captured()
    if stepper.cuda_graph and not agree(_trial(stepper, state, TICKS_AT_ONCE), expected):
        stepper.cuda_graph = None
    return stepper.cuda_graph is not None


def _trial(stepper: Stepper, state: ChainState, ticks: int) -> list[Tensor]:
    """The trees and the records after a block of one draw.

    The start's log density is lowered so far that the first step is chosen, whatever the rounding.
    """
    work, lowered = stepper.work, state.log_density - 0.01 * state.log_density.abs() - 100
    records = work.positions[:, -2], work.gradients[:, -2], *work.numbers[:, -2].unbind(1)
    for record in records:
        record.zero_()
    BlockRun(stepper, state._replace(log_density=lowered), 1, max_depth=1, adapting=True)
    stepper.advance(ticks)
    tree = stepper.tree._replace(slot=stepper.tree.slot - work.positions.shape[1])
    return tree_leaves((tree, records))
