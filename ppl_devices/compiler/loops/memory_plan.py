"""Giving each buffer of a program its place, so that later buffers reuse those of dead ones."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple

from ppl_devices.compiler.loops.builder import TorchCall
from ppl_devices.compiler.loops.kernel import Kernel
from ppl_devices.compiler.loops.values import buffer_id

# Kernels that a row passes through without a pause, or a step that torch runs for all rows.
Stage = list[Kernel] | TorchCall
# Each row has its own "row" memory. "scratch" holds what no other stage needs: a thread's on the
# CPU, which stays in its cache, and a block's shared memory on a GPU.
Region = Literal["row", "scratch"]

_CACHE_LINE = 64
_WIDEST_ELEMENT = 16


class MemoryPlan(NamedTuple):
    places: dict[int, tuple[Region, int]]  # by buffer, with an offset in bytes
    sizes: dict[Region, int]


def plan_memory(
    stages: Sequence[Stage],
    nbytes: dict[int, int],
    lasting: Sequence[int],
    scratch_limit: float = math.inf,
) -> MemoryPlan:
    """Places for the buffers in `nbytes` that are used. Those in `lasting` are never reused."""
    used: list[list[int]] = []  # by step
    in_rows, first_stage = set(lasting), dict[int, int]()
    for number, stage in enumerate(stages):
        if isinstance(stage, TorchCall):
            steps = [[buffer_id(tensor) for tensor in (*stage.inputs, *stage.outputs)]]
        else:
            steps = [[buffer.id for buffer in (*kernel.reads, *kernel.writes)] for kernel in stage]
        if len(steps) == 1:  # Neither torch nor a grid of blocks has scratch memory.
            in_rows.update(steps[0])
        for keys in steps:
            used.append([key for key in dict.fromkeys(keys) if key in nbytes])
            in_rows.update(key for key in keys if first_stage.setdefault(key, number) != number)
    last_step = {key: index for index, keys in enumerate(used) for key in keys}
    last_step.update(dict.fromkeys(lasting, len(used)))

    plan = MemoryPlan({}, {"row": 0, "scratch": 0})
    free: dict[tuple[Region, int], list[int]] = defaultdict(list)
    for index, keys in enumerate([list(lasting), *used], -1):
        for key in keys:
            if key not in plan.places:
                size = nbytes[key]
                fits = free["scratch", size] or plan.sizes["scratch"] + size <= scratch_limit
                region: Region = "scratch" if fits and key not in in_rows else "row"
                spare = free[region, size]
                plan.places[key] = (region, spare.pop() if spare else _extend(plan, region, size))
        for key in keys:
            if last_step[key] == index:
                region, offset = plan.places[key]
                free[region, nbytes[key]].append(offset)
    for region, size in plan.sizes.items():
        plan.sizes[region] = aligned(size, _CACHE_LINE)
    return plan


def aligned(offset: int, size: int) -> int:
    """The first offset from `offset` on at which `size` bytes are quick to read."""
    alignment = _CACHE_LINE if size >= _CACHE_LINE else _WIDEST_ELEMENT
    return -(-offset // alignment) * alignment


def _extend(plan: MemoryPlan, region: Region, size: int) -> int:
    offset = aligned(plan.sizes[region], size)
    plan.sizes[region] = offset + size
    return offset
