"""What warm-up does between blocks: fit the metric, settle the step size, restart stuck chains."""

import math

from torch import Tensor

from ppl_devices.core.placement import CPU
from ppl_devices.nuts._step_size import (
    FAILED_ACCEPTANCE,
    log_retreat,
    refined_log_step,
    start_refining,
)
from ppl_devices.nuts.block import Block
from ppl_devices.nuts.metric import restore_gradients, whiten_gradient
from ppl_devices.nuts.schedule import Settings, Stage
from ppl_devices.nuts.state import ChainState, with_step
from ppl_devices.nuts.stuck import find_stuck, restart
from ppl_devices.nuts.window import (
    chain_scales,
    empty_window,
    extend_window,
    fit_metric,
    pooled_draws,
    set_aside,
    take_back,
)

_ORDINARY_STEP_RATIO = 3.0  # of a chain's step size to the median chain's, or the reverse


def block_end(state: ChainState, stage: Stage, length: int) -> int:
    """The iteration at which the next block of warm-up ends, unless it is cut short."""
    start = int(state.iteration[0])
    if stage.fits_metric and not _shares_metric(state):
        length = max(1, length - _draws_aside(state, stage, start))
    return min(start + length, stage.end)


def before_block(state: ChainState, stage: Stage, settings: Settings) -> ChainState:
    if stage.refines_step and int(state.iteration[0]) == stage.start:
        return state._replace(step_size=start_refining(state.step_size, settings.target_accept))
    return state


def after_block(state: ChainState, block: Block, stage: Stage, planned_end: int) -> ChainState:
    """Take in a block of warm-up, after which the chains have `state`.

    A window's sums would round differently if a block were cut in two, so the draws of a block that
    was cut short are set aside until `planned_end`.
    """
    iteration = int(state.iteration[0])
    if stage.fits_metric:
        start = iteration - block.positions.shape[1]
        unused = max(0, _first_used(state, stage) - start)
        positions, gradients = (draws[:, unused:].to(CPU) for draws in block[:2])
        window, count = state.window, _draws_aside(state, stage, iteration)
        if iteration < (stage.end if _shares_metric(state) else planned_end):
            window = set_aside(window, positions, gradients)
        else:
            if count > positions.shape[1]:
                window = set_aside(window, positions, gradients)
                window, positions, gradients = take_back(window, count)
            gradients = restore_gradients(state.metric, gradients.contiguous())
            window = extend_window(window, positions, gradients)
        state = state._replace(window=window)
        del window, positions, gradients  # For a large model, the fit needs their room.
    elif stage.refines_step:
        failed = (block.summary.acceptance < FAILED_ACCEPTANCE) | (block.summary.diverging > 0)
        state = state._replace(failures=state.failures + failed.sum())
    return _finish_stage(state, stage) if iteration == stage.end else state


def _finish_stage(state: ChainState, stage: Stage) -> ChainState:
    if stage.fits_metric:
        if stage.restarts_until is not None and len(state.stage_log_density):
            stages_left = (stage.restarts_until - stage.end) / (stage.end - stage.start)
            if (stuck := find_stuck(state, chain_scales(state.window), stages_left)).any():
                state = restart(state, stuck)
        metric = fit_metric(state.window, state.metric)
        gradient = restore_gradients(state.metric, state.gradient[:, None])[:, 0]
        state = state._replace(
            metric=metric,
            gradient=whiten_gradient(metric, gradient),
            window=empty_window(state.position),
            stage_log_density=state.log_density,
        )
    log_step = state.step_size.log_step_average
    if stage.refines_step:
        draws = stage.end - stage.start
        if _shares_metric(state):  # The median over the chains removes the noise, without lag.
            log_step = state.step_size.log_step
        else:
            log_step = refined_log_step(state.step_size, state.step_centre, draws)
        log_step = log_step - log_retreat(int(state.failures) / (draws * len(log_step)))
    return with_step(state, _pooled_step(log_step) if _shares_metric(state) else log_step)


def _pooled_step(log_step: Tensor) -> Tensor:
    """The median, as chains with one metric differ mostly by noise.

    A chain far from the median keeps its own step size: it may be in a narrower or a wider mode.
    """
    median = log_step.median()
    return log_step.where((log_step - median).abs() > math.log(_ORDINARY_STEP_RATIO), median)


def _shares_metric(state: ChainState) -> bool:
    return len(state.metric.scale) < len(state.position)


def _first_used(state: ChainState, stage: Stage) -> int:
    """The first iteration whose draw goes into the stage's window."""
    if not _shares_metric(state):
        return stage.start
    return max(stage.start, stage.end - pooled_draws(*state.position.shape))


def _draws_aside(state: ChainState, stage: Stage, iteration: int) -> int:
    return iteration - _first_used(state, stage) - int(state.window.seen[0])
