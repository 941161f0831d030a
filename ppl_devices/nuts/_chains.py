"""Running chains through warm-up and sampling, a block at a time."""

from collections.abc import Callable
from typing import NamedTuple

from ppl_devices.nuts._block import Block, BlockRun
from ppl_devices.nuts._metric import restore_gradients, whiten_gradient
from ppl_devices.nuts._schedule import Settings, Stage, warmup_stages
from ppl_devices.nuts._state import ChainState, with_step
from ppl_devices.nuts._stepper import Stepper
from ppl_devices.nuts._tick import Workspace
from ppl_devices.nuts._window import empty_window, extend_window, fit_metric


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
) -> Advance:
    """Make one block of draws, going no further than iteration `until`.

    Ctrl-C cuts a block of sampling short. A block of warm-up is dropped instead, since the sums
    of its window would be rounded differently if it were split.
    """
    start = int(state.iteration[0])
    stage = next((stage for stage in warmup_stages(settings) if stage.end > start), None)
    draws = min(work.momenta.shape[1] - 2, (until if stage is None else stage.end) - start)
    max_depth = (stage or settings).max_depth
    run = BlockRun(state, work, draws, max_depth=max_depth, adapting=stage is not None)
    try:
        run.run(stepper, lambda finished: watch(start + finished))
    except KeyboardInterrupt:
        if stage is not None or run.finished == 0:
            raise
        return Advance(*run.collect(), interrupted=True)
    state, block = run.collect()
    if stage is None:
        return Advance(state, block)
    return Advance(_adapt(state, block, stage), None)


def _adapt(state: ChainState, block: Block, stage: Stage) -> ChainState:
    is_last = int(state.iteration[0]) == stage.end
    if stage.fits_metric:
        gradients = restore_gradients(state.metric, block.gradients)
        state = state._replace(window=extend_window(state.window, block.positions, gradients))
        if is_last:
            metric = fit_metric(state.window, state.metric.scale)
            state = state._replace(
                metric=metric,
                gradient=whiten_gradient(metric, gradients[:, -1]),
                window=empty_window(state.position),
            )
    return with_step(state, state.step_size.log_step_average) if is_last else state
