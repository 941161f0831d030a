"""The state of the chains between draws, and how it begins."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ppl_devices.core.placement import CPU
from ppl_devices.nuts._step_size import StepSizeState, start_step_size
from ppl_devices.nuts.metric import Metric, first_metric, velocity, whiten_gradient
from ppl_devices.nuts.random import Stream, fold, normal
from ppl_devices.nuts.window import Window, empty_window

# Positions (chain, dimension) to their log densities and gradients, NaN where there are none.
Density = Callable[[Tensor], Sequence[Tensor]]

_MOST_STEP_TRIALS = 60
_TRIAL_STEPS = 16


class ChainState(NamedTuple):
    """All that a run needs in order to continue, on the host.

    Each tensor has a leading chain axis, except that what all chains share has one row.
    """

    key: Tensor
    iteration: Tensor  # draws made, those of warm-up included
    steps: Tensor  # leapfrog steps taken
    position: Tensor
    log_density: Tensor
    gradient: Tensor  # whitened by `metric`
    metric: Metric
    step_size: StepSizeState
    step_centre: Tensor  # the log step size that dual averaging shrinks towards
    window: Window
    # At the start of this stage of warm-up. It is empty in a run that was stored without it.
    stage_log_density: Tensor = torch.empty(0, device=CPU)
    # How many draws of all chains together failed while the step size was refined.
    failures: Tensor = torch.zeros(1, dtype=torch.int64, device=CPU)


def start_chains(
    density: Density,
    position: Tensor,
    key: Tensor,
    metric: Metric | None = None,
    step: float | None = None,
) -> ChainState:
    """Chains at `position`, where `density` must be finite. It takes and gives CPU tensors."""
    log_density, gradient = (result.clone() for result in density(position))
    metric = first_metric(gradient) if metric is None else metric
    gradient = whiten_gradient(metric, gradient)
    log_step = torch.full_like(log_density, 0 if step is None else math.log(step))
    state = ChainState(
        key=key,
        iteration=torch.zeros_like(key),
        steps=torch.zeros_like(key),
        position=position,
        log_density=log_density,
        gradient=gradient,
        metric=metric,
        step_size=start_step_size(log_step),
        step_centre=log_step,
        window=empty_window(position),
        stage_log_density=log_density,
    )
    return state if step is not None else with_step(state, _stable_step(state, density).log())


def start_groups(points: Tensor) -> Tensor:
    """Each chain's group, numbered from 0. Neighbours that start at the same point are a group."""
    is_new = (points != points.roll(1, 0)).any(1)
    is_new[0] = False
    return is_new.cumsum(0)


def with_step(state: ChainState, log_step: Tensor) -> ChainState:
    """Any adaptation of the step size starts afresh from `log_step`."""
    return state._replace(step_size=start_step_size(log_step), step_centre=log_step)


def reevaluated(state: ChainState, density: Density) -> ChainState:
    """`state` for another way of computing the same density."""
    log_density, gradient = density(state.position)
    gradient = whiten_gradient(state.metric, gradient)
    return state._replace(log_density=log_density, gradient=gradient)


def on_host(density: Density, device: torch.device) -> Density:
    """`density`, taking and giving CPU tensors."""
    return lambda position: [result.to(CPU) for result in density(position.to(device))]


def step_acceptance(state: ChainState, density: Density) -> float:
    """How often one leapfrog step from where the chains are would be accepted."""
    step = state.step_size.log_step.exp()
    errors = [_energy_error(state, density, step, _momentum(state, n)) for n in range(_TRIAL_STEPS)]
    return float(torch.stack(errors).neg().clamp(max=0).exp().nan_to_num(0).mean())


def _stable_step(state: ChainState, density: Density) -> Tensor:
    """Shorten the step until one leapfrog step roughly keeps the energy."""
    step, momentum = torch.ones_like(state.log_density), _momentum(state, 0)
    # Far from the mode, the rounding of the log density alone can exceed any fixed bound.
    bound = 0.5 + 16 * torch.finfo(step.dtype).eps * state.log_density.abs()
    for _ in range(_MOST_STEP_TRIALS):
        excess = _energy_error(state, density, step, momentum).abs() / bound
        if (stable := excess < 1).all():
            break
        # The error of one step grows about as its fourth power, which saves most of the trials.
        step = torch.where(stable, step, step / excess.pow(0.25).nan_to_num(4).clamp(2, 8))
    return step


def _momentum(state: ChainState, trial: int) -> Tensor:
    keys = fold(fold(state.key, Stream.STEP_SEARCH), trial)
    return normal(keys, state.position.shape[1], state.position.dtype)


def _energy_error(state: ChainState, density: Density, step: Tensor, momentum: Tensor) -> Tensor:
    half = momentum + 0.5 * step[:, None] * state.gradient
    log_density, gradient = density(state.position + step[:, None] * velocity(state.metric, half))
    last = half + 0.5 * step[:, None] * whiten_gradient(state.metric, gradient)
    return 0.5 * (last.square() - momentum.square()).sum(1) - (log_density - state.log_density)
