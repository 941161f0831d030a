"""Dual averaging of the step size (Hoffman and Gelman 2014, section 3.2), and its refinement.

Dual averaging finds the order of magnitude in a few draws, but its steps then swing widely. The
long ones are nearly all rejected, so the average that it returns is too short: asked for an
acceptance rate of 0.8 it gives about 0.9, which costs up to half of the effective draws. A last
stage therefore goes on with a small gain.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

SHRINKAGE = 0.05
STABILISER = 10.0
FORGETTING = 0.75

_REFINING_GAIN = 0.08  # the rise of the log step size after a draw that accepted every step

# Where the curvature varies, a step size that meets the target still fails now and then, and a few
# of those failures are divergences. Their rate grows about as the tenth power of the step size.
FAILED_ACCEPTANCE = 0.01
_HARMLESS_FAILURE_RATE = 0.003
_FAILURE_EXPONENT = 10
_LARGEST_RETREAT = 1.3


class StepSizeState(NamedTuple):
    """Dual averaging of the log step size, one entry a chain."""

    log_step: Tensor
    log_step_average: Tensor
    error_sum: Tensor
    updates: Tensor


def start_step_size(log_step: Tensor) -> StepSizeState:
    zeros = torch.zeros_like(log_step)
    return StepSizeState(log_step.clone(), log_step.clone(), zeros, zeros.clone())


def update_step_size(
    state: StepSizeState, acceptance: Tensor, target: Tensor | float, centre: Tensor
) -> StepSizeState:
    """Take in one draw's acceptance rate. Steps shrink towards the log step size `centre`."""
    count = state.updates + 1
    error_sum = state.error_sum + (target - acceptance)
    log_step = centre - error_sum * count.sqrt() / (SHRINKAGE * (count + STABILISER))
    average = state.log_step_average + count**-FORGETTING * (log_step - state.log_step_average)
    return StepSizeState(log_step, average, error_sum, count)


def start_refining(state: StepSizeState, target: float) -> StepSizeState:
    """Go on as if after so many updates that the gain, 1 / (SHRINKAGE sqrt(updates)), is small."""
    updates = round(((1 - target) / (_REFINING_GAIN * SHRINKAGE)) ** 2)
    return state._replace(updates=torch.full_like(state.updates, updates))


def refined_log_step(state: StepSizeState, centre: Tensor, draws: int) -> Tensor:
    """The average over the last `draws` updates, without the weight that `centre` still has."""
    last = int(state.updates[0])
    kept = math.prod(1 - count**-FORGETTING for count in range(max(1, last - draws + 1), last + 1))
    return centre + (state.log_step_average - centre) / (1 - kept)


def log_retreat(failure_rate: float) -> float:
    """How much to shorten a log step size at which this share of the draws failed."""
    excess = max(1, failure_rate / _HARMLESS_FAILURE_RATE)
    return min(math.log(excess) / _FAILURE_EXPONENT, math.log(_LARGEST_RETREAT))
