"""Ways to run ticks: with an eager density, as one graph with it, or as a CUDA graph."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppl_devices.compiler.backends.capture import capture
from ppl_devices.compiler.trace.record import Function, Trace, record
from ppl_devices.core.torch_private import tree_flatten, tree_leaves, tree_map, tree_unflatten
from ppl_devices.nuts.state import Density
from ppl_devices.nuts.tick import Tree, Workspace, tick

TICKS_AT_ONCE = 8


class Stepper(NamedTuple):
    """`advance(tree, noise)` makes one tick for each row of `noise`.

    Attributes:
        batch: how many ticks to ask for at once, if those of finished chains cost nothing.
            Without it, the count must be a multiple of `TICKS_AT_ONCE`.
    """

    advance: Callable[[Tree, Tensor], Tree]
    batch: int | None = None


def eager_stepper(density: Density, work: Workspace) -> Stepper:
    """For a density that costs so much a chain that finished chains are worth leaving out."""
    spare_slot = work.momenta.shape[1] - 1

    def advance(tree: Tree, noise: Tensor) -> Tree:
        for row in noise:
            busy = tree.slot < spare_slot
            if not busy.any():
                break
            # NaN needs no evaluation. The first tick of a block discards its leaf anyway.
            busy &= ~tree.first_energy.isnan()
            log_density, gradient = density(torch.where(busy[:, None], tree.position, torch.nan))
            tree = tick(tree, work, log_density, gradient, row)
        return tree

    return Stepper(advance, TICKS_AT_ONCE)


def trace_tick(
    density: Density, tree: Tree, noise: Tensor, work: Workspace
) -> tuple[Trace, list[Tensor]]:
    """One graph of the density and the tick, and inputs for it."""
    # A compiler would take fields that share a tensor here to be equal always.
    inputs, structure = tree_flatten((tree_map(torch.clone, tree), noise, work))

    def step(*leaves: Tensor) -> Sequence[Tensor]:
        tree, noise, work = tree_unflatten(leaves, structure)
        log_density, gradient = density(tree.position)
        return tree_leaves(tick(tree, work, log_density, gradient, noise))

    with torch.no_grad():
        return record(step, inputs), inputs


def graph_stepper(step: Function, work: Workspace) -> Stepper:
    """Runs what `trace_tick` recorded, replayed or compiled."""
    fixed = tree_leaves(work)

    def advance(tree: Tree, noise: Tensor) -> Tree:
        leaves: Sequence[Tensor]
        leaves, structure = tree_flatten(tree)
        with torch.inference_mode():  # a third faster for small tensors
            for row in noise.unbind():
                leaves = step(*leaves, row, *fixed)
        return tree_unflatten(leaves, structure)

    return Stepper(advance)


def captured_stepper(stepper: Stepper, tree: Tree, noise: Tensor) -> Stepper | None:
    """`stepper` as a CUDA graph, where there are such. `tree` and `noise` are examples."""
    held, held_noise = tree_map(torch.clone, (tree, noise[:TICKS_AT_ONCE]))

    def step() -> None:
        _copy_into(held, stepper.advance(held, held_noise))

    launch = capture(step, noise.device)
    if launch is None:
        return None

    def advance(tree: Tree, noise: Tensor) -> Tree:
        _copy_into(held, tree)
        for rows in noise.split(TICKS_AT_ONCE):
            held_noise.copy_(rows)
            launch()
        return tree_map(torch.clone, held)

    return Stepper(advance)


def _copy_into(targets: Any, sources: Any) -> None:
    for target, source in zip(tree_leaves(targets), tree_leaves(sources), strict=True):
        target.copy_(source)
