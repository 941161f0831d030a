"""Multinomial NUTS as a state machine: one tick is one leapfrog step of every chain.

Each chain is at its own place in its own tree, and starts its next draw in the tick that ends its
last (Dance, Glaser, Orbanz and Adams, arXiv 2503.17405). There is no branch and no read by the
host, so a tick can be traced, compiled and captured.
"""

import math
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from ppl_devices.nuts._step_size import StepSizeState, update_step_size
from ppl_devices.nuts._turning import Checkpoints, find_turns
from ppl_devices.nuts.metric import Metric, velocity, whiten_gradient

LARGEST_ENERGY_ERROR = 1000.0
UNIFORMS_PER_TICK = 3


class Point(NamedTuple):
    """A candidate for the next draw. Gradients and momenta here are all whitened."""

    position: Tensor
    gradient: Tensor
    log_density: Tensor
    energy: Tensor


class End(NamedTuple):
    """One end of a trajectory."""

    position: Tensor
    gradient: Tensor
    momentum: Tensor


class Tree(NamedTuple):
    """Trajectories in progress, each halfway through a leapfrog step."""

    position: Tensor  # of the new leaf, where the density is wanted
    half_momentum: Tensor
    last_momentum: Tensor  # of the leaf that the step left
    step: Tensor  # negative when going back in time
    far: End
    momentum_sum: Tensor
    leaf: Tensor  # the number of the new leaf, and so the count of steps
    first_energy: Tensor
    chosen: Point  # among the finished subtrees
    log_weight: Tensor
    candidate: Point  # within the growing subtree
    subtree_log_weight: Tensor
    turned: Tensor
    acceptance_sum: Tensor
    step_size: StepSizeState
    slot: Tensor  # of the draw being made


class Summary(NamedTuple):
    """The numbers kept for each draw."""

    log_density: Tensor
    energy: Tensor
    step: Tensor
    steps: Tensor
    acceptance: Tensor
    diverging: Tensor
    at_depth_limit: Tensor


NUMBERS_PER_DRAW = len(Summary._fields) + len(StepSizeState._fields)


class Noise(NamedTuple):
    uniforms: Tensor  # (chain, UNIFORMS_PER_TICK)
    momenta: Tensor  # (chain, slot, dimension): what each draw starts with


class Workspace(NamedTuple):
    """What a tick reads, or changes in place. A chain that has filled its slots runs on into the
    last one, which nobody reads."""

    steps: Tensor  # the counter of the next tick's random numbers
    key: Tensor
    first_iteration: Tensor  # that of slot 0, which with `key` gives each draw's momentum
    metric: Metric
    plan: Tensor
    last_leaf: Tensor
    target_accept: Tensor
    step_centre: Tensor
    adapting: Tensor  # (slot,)
    stack: Checkpoints
    positions: Tensor  # (chain, slot, dimension)
    gradients: Tensor
    numbers: Tensor  # (chain, slot, field of Summary and then of StepSizeState)
    # Where a draw ended because a guard of the density's graph failed, and NaN for other draws.
    rejected: Tensor  # (chain, slot, dimension), with no slots if there are no guards


def tick(
    tree: Tree,
    work: Workspace,
    noise: Noise,
    log_density: Tensor,
    gradient: Tensor,
    guard_failed: Tensor | None = None,
) -> Tree:
    """Finish the leapfrog step with the density at `tree.position`, and begin the next."""
    chain = torch.arange(len(log_density), device=log_density.device)
    leaf_noise, subtree_noise, direction_noise = noise.uniforms.unbind(1)

    gradient = whiten_gradient(work.metric, gradient)
    momentum = tree.half_momentum + (0.5 * tree.step)[:, None] * gradient
    energy = _kinetic_energy(momentum) - log_density
    gain = tree.first_energy - energy
    sound = (gain > -LARGEST_ENERGY_ERROR) & (gain < math.inf)  # false for NaN
    gain = torch.where(sound, gain, -math.inf)
    acceptance_sum = tree.acceptance_sum + gain.clamp(max=0).exp()

    subtree_log_weight = _log_add(tree.subtree_log_weight, gain)
    candidate = _choose(
        leaf_noise < (gain - subtree_log_weight).exp(),
        Point(tree.position, gradient, log_density, energy),
        tree.candidate,
    )
    momentum_sum = tree.momentum_sum + momentum
    row, lowest = work.plan[tree.leaf].unbind(1)
    subtree_turned, turned = find_turns(work.stack, row, lowest, momentum, momentum_sum)
    turned = turned | tree.turned
    valid = sound & ~subtree_turned
    doubled = valid & ((tree.leaf & (tree.leaf + 1)) == 0)
    # The new subtree is favoured over the old tree, which moves draws further.
    chosen = _choose(
        doubled & (subtree_noise < (subtree_log_weight - tree.log_weight).exp()),
        candidate,
        tree.chosen,
    )
    at_limit = doubled & (tree.leaf >= work.last_leaf)
    done = ~valid | (doubled & turned) | at_limit

    steps = tree.leaf.to(energy.dtype)
    acceptance = acceptance_sum / steps
    step_size = _choose(
        done & work.adapting[tree.slot],
        update_step_size(tree.step_size, acceptance, work.target_accept, work.step_centre),
        tree.step_size,
    )
    summary = Summary(
        chosen.log_density,
        chosen.energy,
        tree.step.abs(),
        steps,
        acceptance,
        (~sound).to(energy.dtype),
        (at_limit & ~turned).to(energy.dtype),
    )
    # Written at every tick, which needs no branch: the tick that ends the draw writes last.
    work.positions[chain, tree.slot] = chosen.position
    work.gradients[chain, tree.slot] = chosen.gradient
    work.numbers[chain, tree.slot] = torch.stack([*summary, *step_size], dim=1)
    if guard_failed is not None and work.rejected.shape[1]:
        work.rejected[chain, tree.slot] = tree.position.where(guard_failed[:, None], math.nan)
    slot = (tree.slot + done).clamp(max=work.positions.shape[1] - 1)

    start = End(chosen.position, chosen.gradient, noise.momenta[chain, slot])
    start_energy = _kinetic_energy(start.momentum) - chosen.log_density
    heads = direction_noise < 0.5
    reverse = doubled & heads
    new = End(tree.position, gradient, momentum)
    near = _choose(done, start, _choose(reverse, tree.far, new))
    far = _choose(done, start, _choose(reverse, new, tree.far))
    step = torch.where(done, step_size.log_step.exp(), tree.step)
    step = torch.where((done | doubled) & heads, -step, step)
    half_momentum = near.momentum + (0.5 * step)[:, None] * near.gradient

    for kept, value in zip(
        work.stack, (momentum, tree.momentum_sum, tree.last_momentum), strict=True
    ):
        kept[chain, row] = value
    work.stack.momentum[chain, torch.zeros_like(row)] = far.momentum

    log_weight = torch.where(
        doubled, _log_add(tree.log_weight, subtree_log_weight), tree.log_weight
    )
    return Tree(
        position=near.position + step[:, None] * velocity(work.metric, half_momentum),
        half_momentum=half_momentum,
        last_momentum=near.momentum,
        step=step,
        far=far,
        momentum_sum=torch.where(done[:, None], start.momentum, momentum_sum),
        leaf=torch.where(done, 1, tree.leaf + 1),
        first_energy=torch.where(done, start_energy, tree.first_energy),
        chosen=chosen._replace(energy=torch.where(done, start_energy, chosen.energy)),
        log_weight=torch.where(done, 0, log_weight),
        candidate=candidate,
        subtree_log_weight=torch.where(done | doubled, -math.inf, subtree_log_weight),
        turned=turned & ~done,
        acceptance_sum=torch.where(done, 0, acceptance_sum),
        step_size=step_size,
        slot=slot,
    )


def resting_tree(point: Point, step_size: StepSizeState, slot: int) -> Tree:
    """A tree whose next tick discards its leaf, and begins the draw of `slot + 1` from `point`.

    Every draw then starts in the same code, so a run does not depend on where its blocks end.
    """
    vector, number = torch.zeros_like(point.position), torch.zeros_like(point.log_density)
    return Tree(
        position=point.position,
        half_momentum=vector,
        last_momentum=vector,
        step=number,
        far=End(vector, vector, vector),
        momentum_sum=vector,
        leaf=torch.ones_like(number, dtype=torch.int64),
        first_energy=torch.full_like(number, math.nan),
        chosen=point,
        log_weight=number,
        candidate=point,
        subtree_log_weight=number,
        turned=torch.zeros_like(number, dtype=torch.bool),
        acceptance_sum=number,
        step_size=step_size,
        slot=torch.full_like(number, slot, dtype=torch.int64),
    )


_Fields = TypeVar("_Fields", Point, End, StepSizeState)


def _choose(mask: Tensor, yes: _Fields, no: _Fields) -> _Fields:
    masks = {1: mask, 2: mask[:, None]}
    return type(yes)(*(torch.where(masks[a.dim()], a, b) for a, b in zip(yes, no, strict=True)))


def _kinetic_energy(momentum: Tensor) -> Tensor:
    return 0.5 * (momentum * momentum).sum(-1)


def _log_add(a: Tensor, b: Tensor) -> Tensor:
    """`logaddexp` without its care for two infinities, which only a discarded subtree has."""
    return torch.maximum(a, b) + (-(a - b).abs()).exp().log1p()
