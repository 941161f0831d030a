"""Dividing a program among a card's threads."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ppl_devices.compiler.backends.cuda.driver import Card
from ppl_devices.compiler.backends.cuda.render import WARP, Team, group_size
from ppl_devices.compiler.backends.native import stages_of
from ppl_devices.compiler.backends.protocol import Job
from ppl_devices.compiler.loops.builder import TorchCall
from ppl_devices.compiler.loops.kernel import Buffer, Kernel, Load, Store
from ppl_devices.compiler.loops.lower import Lowered
from ppl_devices.compiler.loops.memory_plan import Stage
from ppl_devices.compiler.loops.values import buffer_id

_GRID_LANES = 256
_LANE_COUNTS = (32, 64, 128, 256, 512)
_THREADS_PER_PROCESSOR = 512  # as many as have 128 registers each
_BLOCKS_PER_PROCESSOR = 8
_MOST_WORK_FOR_A_BLOCK = 2**20
_MOST_ELEMENTS_FOR_A_BLOCK = 4096  # once there are several launches anyway
_FEWEST_TERMS_FOR_A_THREAD = 16
# In elementary operations of one lane.
_COST_OF_A_PASS = 30
_COST_OF_A_BARRIER = 10
_BARRIERS_IN_AN_EPILOGUE = 20


class Schedule(NamedTuple):
    """How a program is launched.

    Attributes:
        blocks: for each stage that has a grid, by its number, how many blocks a row has.
    """

    stages: list[Stage]
    lanes: int
    blocks: dict[int, int]


def schedule(job: Job, lowered: Lowered, card: Card, grid_above: int | None = None) -> Schedule:
    """A block for each row, where its work suits one; else a grid for each large kernel.

    Args:
        grid_above: the most elements that a kernel may have without a grid, to force the choice.
    """
    kernels = [step for step in lowered.steps if isinstance(step, Kernel)]
    if grid_above is None and job.rows < 2 * card.processors:
        is_divided = len(kernels) < len(lowered.steps)
        if is_divided or any(kernel.work > _MOST_WORK_FOR_A_BLOCK for kernel in kernels):
            grid_above = _MOST_ELEMENTS_FOR_A_BLOCK
    most_blocks = max(2, card.processors * _BLOCKS_PER_PROCESSOR // job.rows)
    steps: list[Kernel | Stage] = []
    grids: dict[int, int] = {}  # by the identity of the stage
    for step in lowered.steps:
        if isinstance(step, TorchCall) or grid_above is None or not _is_large(step, grid_above):
            steps.append(step)
        else:
            blocks, (first, *rest) = _spread(step, most_blocks, lowered)
            steps += [stage := [first], *rest]
            grids[id(stage)] = blocks
    stages = stages_of(steps)
    lanes = _GRID_LANES if grids else min(_LANE_COUNTS, key=lambda n: _cost(job, kernels, card, n))
    return Schedule(
        stages, lanes, {n: grids[id(x)] for n, x in enumerate(stages) if id(x) in grids}
    )


def _is_large(kernel: Kernel, limit: int) -> bool:
    count = math.prod(kernel.axes)
    return count > 1 and count * (kernel.routine.width if kernel.routine else 1) > limit


def _cost(job: Job, kernels: Sequence[Kernel], card: Card, lanes: int) -> float:
    """More lanes make fewer passes, but their barriers are dearer and fewer rows fit at once."""
    barrier = _COST_OF_A_BARRIER * math.log2(lanes / WARP)
    sizes = [(math.prod(x.axes) * (x.routine.width if x.routine else 1), x.work) for x in kernels]
    total = 0.0
    if job.epilogue is not None:
        sizes += [
            (job.epilogue.width, job.epilogue.work // _BARRIERS_IN_AN_EPILOGUE)
        ] * _BARRIERS_IN_AN_EPILOGUE
    for count, work in sizes:
        total += math.ceil(count / lanes) * (work / count + _COST_OF_A_PASS) + barrier * (count > 1)
    return total * max(1, job.rows * lanes / (card.processors * _THREADS_PER_PROCESSOR))


def _spread(kernel: Kernel, most_blocks: int, lowered: Lowered) -> tuple[int, list[Kernel]]:
    """How many blocks to give a kernel, the kernel for them, and any that finishes its totals."""
    count = math.prod(kernel.axes)
    if kernel.routine is not None:
        return min(count, most_blocks), [kernel]
    if kernel.kind == "map":
        blocks = parts = min(most_blocks, math.ceil(count / _GRID_LANES))
        kept = []
    else:
        kept, threads = kernel.kept, Team(_GRID_LANES, most_blocks).threads
        results = math.prod(kernel.axes[axis] for axis in kept)
        busy = results * group_size(kernel, results)
        parts = max(1, min(threads, count // _FEWEST_TERMS_FOR_A_THREAD) // busy)
        group = group_size(kernel._replace(parts=parts), threads)
        blocks = min(most_blocks, math.ceil(results * parts * group / _GRID_LANES))
    if parts == 1 or not kernel.totals:
        return blocks, [kernel]

    sizes = (*(kernel.axes[axis] for axis in kept), parts)
    stores = [store for store in kernel.stores if store.reduction is None]
    loads, finished = list[Load](), list[Store]()
    for store in kernel.totals:
        partial = torch.empty(sizes, dtype=store.buffer.dtype, device="meta")
        lowered.buffers[buffer_id(partial)] = partial
        buffer = Buffer(buffer_id(partial), 0, partial.stride(), partial.dtype)
        along = dict(zip(kept, partial.stride(), strict=False))
        spread = tuple(along.get(axis, 0) for axis in range(len(kernel.axes)))
        stores.append(store._replace(buffer=buffer._replace(strides=spread), shift=0))
        strides = (*((store.buffer.strides or ())[axis] for axis in kept), 0)
        target = store.buffer._replace(strides=strides)
        finished.append(Store(target, store.shift, len(loads), store.reduction))
        loads.append(Load(buffer))
    second = Kernel("reduce" if kept else "map", sizes, tuple(loads), tuple(finished))
    return blocks, [kernel._replace(stores=tuple(stores), parts=parts), second]
