"""Running chains through warm-up and sampling, a block at a time."""

from typing import NamedTuple, Protocol

import torch

from ppl_devices.nuts.block import Block
from ppl_devices.nuts.metric import restore_gradients, whiten_gradient
from ppl_devices.nuts.schedule import Settings, Stage, warmup_stages
from ppl_devices.nuts.state import ChainState, with_step
from ppl_devices.nuts.window import empty_window, extend_window, fit_metric, set_aside, take_back


class Advance(NamedTuple):
    """The outcome of one block."""

    state: ChainState
    draws: Block | None  # none in warm-up
    interrupted: bool = False


class RunBlock(Protocol):
    """Makes up to `draws` draws of every chain, and at least one."""

    def __call__(
        self, state: ChainState, draws: int, *, max_depth: int, adapting: bool
    ) -> Advance: ...


def advance(
    state: ChainState, settings: Settings, run_block: RunBlock, length: int, until: int
) -> Advance:
    """Make one block of at most `length` draws, going no further than iteration `until`.

    Where blocks end changes no draw.
    """
    start = int(state.iteration[0])
    stage = next((stage for stage in warmup_stages(settings) if stage.end > start), None)
    aside = start - stage.start - int(state.window.seen[0]) if stage and stage.fits_metric else 0
    end = min(start + max(1, length - aside), until if stage is None else stage.end)
    max_depth = (stage or settings).max_depth
    step = run_block(state, min(end, until) - start, max_depth=max_depth, adapting=bool(stage))
    if stage is None or step.draws is None:
        return step
    return Advance(_adapt(step.state, step.draws, stage, aside, end), None, step.interrupted)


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
