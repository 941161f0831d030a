"""Running chains through warm-up and sampling, a block at a time."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from ppl_devices.nuts.block import Block, BlockRun
from ppl_devices.nuts.metric import restore_gradients, whiten_gradient
from ppl_devices.nuts.schedule import Settings, Stage, warmup_stages
from ppl_devices.nuts.state import ChainState, with_step
from ppl_devices.nuts.stepper import Stepper
from ppl_devices.nuts.tick import Workspace
from ppl_devices.nuts.window import empty_window, extend_window, fit_metric, set_aside, take_back


class Advance(NamedTuple):
    """The outcome of one block."""

    state: ChainState
    draws: Block | None  # none in warm-up
    interrupted: bool = False


def advance(
    state: ChainState,
    settings: Settings,
    stepper: Stepper,
    work: Workspace,
    until: int,
    watch: Callable[[int], None] = lambda iteration: None,
    *,
    seconds: float = math.inf,
    agree: Callable[[int], int] = lambda finished: finished,
    keeps_interrupted: bool = True,
) -> Advance:
    """Make one block of draws, going no further than iteration `until`.

    Ctrl-C cuts a block short, and so does the end of `seconds`, once there is one draw. Where
    blocks end changes no draw.

    Args:
        agree: gives how many of the finished draws to keep, if other chains run elsewhere.
        keeps_interrupted: if false, Ctrl-C is raised.
    """
    start, length = int(state.iteration[0]), work.momenta.shape[1] - 2
    stage = next((stage for stage in warmup_stages(settings) if stage.end > start), None)
    aside = start - stage.start - int(state.window.seen[0]) if stage and stage.fits_metric else 0
    end = min(start + max(1, length - aside), until if stage is None else stage.end)
    max_depth = (stage or settings).max_depth
    run = BlockRun(state, work, min(end, until) - start, max_depth=max_depth, adapting=bool(stage))
    interrupted = False
    try:
        run.run(stepper, lambda finished: watch(start + finished), seconds)
    except KeyboardInterrupt:
        if run.finished == 0 or not keeps_interrupted:
            raise
        interrupted = True
    run.finished = agree(run.finished)
    state, block = run.collect()
    if stage is None:
        return Advance(state, block, interrupted)
    return Advance(_adapt(state, block, stage, aside, end), None, interrupted)


def _adapt(state: ChainState, block: Block, stage: Stage, aside: int, end: int) -> ChainState:
    """A window's sums round differently if a block is split, so its parts wait until `end`."""
    iteration = int(state.iteration[0])
    if stage.fits_metric:
        window, *earlier = take_back(state.window, aside)
        positions, gradients = (
            torch.cat(parts, dim=1) for parts in zip(earlier, block[:2], strict=True)
        )
        if iteration < end:
            return state._replace(window=set_aside(window, positions, gradients))
        gradients = restore_gradients(state.metric, gradients)
        state = state._replace(window=extend_window(window, positions, gradients))
        if iteration == stage.end:
            metric = fit_metric(state.window, state.metric.scale)
            state = state._replace(
                metric=metric,
                gradient=whiten_gradient(metric, gradients[:, -1]),
                window=empty_window(state.position),
            )
    return with_step(state, state.step_size.log_step_average) if iteration == stage.end else state
