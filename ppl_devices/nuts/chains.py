"""Running chains through warm-up and sampling, a block at a time."""

from typing import NamedTuple, Protocol

from ppl_devices.nuts.adapt import after_block, before_block, block_end
from ppl_devices.nuts.block import Block
from ppl_devices.nuts.schedule import Settings, warmup_stages
from ppl_devices.nuts.state import ChainState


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
    if stage is None:
        draws = min(length, until - start)
        return run_block(state, draws, max_depth=settings.max_depth, adapting=False)
    state, end = before_block(state, stage, settings), block_end(state, stage, length)
    step = run_block(state, min(end, until) - start, max_depth=stage.max_depth, adapting=True)
    assert step.draws is not None
    return Advance(after_block(step.state, step.draws, stage, end), None, step.interrupted)
