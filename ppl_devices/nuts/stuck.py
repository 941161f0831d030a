"""Finding the chains that are stuck far from the posterior's mass, and restarting them."""

import torch
from torch import Tensor

from ppl_devices.core.torch_private import tree_map
from ppl_devices.nuts.state import ChainState

# How far below the best chain a stuck one lies, in log density. A region that holds exp(-20) of the
# mass is no mode that matters. The part that grows with the dimension allows for the spread of the
# log density within a mode, and for errors in the estimated scales.
_LEAST_GAP = 20.0
_GAP_A_DIMENSION = 2.0


def find_stuck(state: ChainState, scales: Tensor, stages_left: float) -> Tensor:
    """Which chains are where there is next to no mass, and will not get out in time.

    A low density is not enough: a wide mode is lower than a narrow one of the same mass, and so is
    the mouth of a funnel. The density times the volume that a chain explores must be low too.

    Args:
        scales: (chain, dimension), each chain's own, or NaN if it has not moved.
        stages_left: how many stages as long as the last one fit before the metric is final.
    """
    log_density = state.log_density.double()
    log_mass = log_density + scales.shape[1] * scales.double().log().nanmean(1)
    best = log_mass.nan_to_num(-torch.inf).argmax()
    gap = log_density[best] - log_density
    # A chain on its way closes about the same share of its gap in each stage.
    shrinkage = (gap / (log_density[best] - state.stage_log_density)).clamp(0, 1)
    shrinkage = shrinkage.where(state.stage_log_density < log_density, 1)
    margin = _LEAST_GAP + _GAP_A_DIMENSION * scales.shape[1]
    has_mass = log_mass[best] - log_mass <= margin  # false for NaN
    return (gap * shrinkage**stages_left > margin) & ~has_mass


def restart(state: ChainState, stuck: Tensor) -> ChainState:
    """Each stuck chain goes on from the state of the nearest other, with its own random numbers.

    The nearest by number is in the same starting group, if any of that group is left.
    """
    chains = torch.arange(len(stuck), device=stuck.device)
    healthy = chains[~stuck]
    after = torch.searchsorted(healthy, chains).clamp(max=len(healthy) - 1)
    before, after = healthy[(after - 1).clamp(min=0)], healthy[after]
    source = torch.where((chains - before).abs() < (after - chains).abs(), before, after)
    copied = tree_map(lambda field: field[source] if len(field) == len(source) else field, state)
    return copied._replace(key=state.key, steps=state.steps)
