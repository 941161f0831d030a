"""Running chains through warm-up and sampling, a block at a time."""

from typing import NamedTuple, Protocol

from ppl_devices.nuts.adapt import adapt, block_end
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
    end = start + length if stage is None else block_end(state, stage, length)
    max_depth = (stage or settings).max_depth
    step = run_block(state, min(end, until) - start, max_depth=max_depth, adapting=bool(stage))
    if stage is None or step.draws is None:
        return step
    return Advance(adapt(step.state, step.draws, stage, end), None, step.interrupted)
