"""Dual averaging of the step size (Hoffman and Gelman 2014, section 3.2)."""

from typing import NamedTuple

import torch
from torch import Tensor

SHRINKAGE = 0.05
STABILISER = 10.0
FORGETTING = 0.75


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
