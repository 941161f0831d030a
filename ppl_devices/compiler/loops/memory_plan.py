"""Giving each buffer of a program its place, so that later buffers reuse those of dead ones."""

import enum
from collections import defaultdict
from typing import NamedTuple

from ppl_devices.compiler.loops.builder import TorchCall
from ppl_devices.compiler.loops.lower import Lowered
from ppl_devices.compiler.loops.values import storage_of

CACHE_LINE = 64
_WIDEST_ELEMENT = 16


class Region(enum.IntEnum):
    """In the order of `regions` in runtime.hpp."""

    CONSTANT = 0  # The offset is an address.
    SCRATCH = 1  # Shared by the rows, which pass through a stage one after another.
    ROW = 2  # What is seen from outside a stage.


class MemoryPlan(NamedTuple):
    places: dict[int, tuple[Region, int]]  # by storage
    sizes: dict[Region, int]


def plan_memory(lowered: Lowered) -> MemoryPlan:
    build = lowered.build
    lasting = [storage_of(tensor) for tensor in lowered.inputs + lowered.outputs]
    used = [
        [key for key in dict.fromkeys(map(storage_of, step.tensors)) if key in build.buffers]
        for step in build.steps
    ]
    in_rows, stage = set(lasting), 0
    first_stage: dict[int, int] = {}
    last_step: dict[int, int] = {}
    for index, (step, keys) in enumerate(zip(build.steps, used, strict=True)):
        is_call = isinstance(step, TorchCall)
        stage += is_call
        for key in keys:
            last_step[key] = index
            if first_stage.setdefault(key, stage) != stage or is_call:
                in_rows.add(key)
    last_step.update(dict.fromkeys(lasting, len(used)))

    plan = MemoryPlan({}, {Region.SCRATCH: 0, Region.ROW: 0})
    free: dict[tuple[Region, int], list[int]] = defaultdict(list)
    for index, keys in enumerate([lasting, *used], -1):
        for key in keys:
            if key not in plan.places:
                region = Region.ROW if key in in_rows else Region.SCRATCH
                size = build.buffers[key].nbytes
                spare = free[region, size]
                plan.places[key] = (region, spare.pop() if spare else _extend(plan, region, size))
        for key in keys:
            if last_step[key] == index:
                region, offset = plan.places[key]
                free[region, build.buffers[key].nbytes].append(offset)
    for region in plan.sizes:
        _extend(plan, region, CACHE_LINE)
    return plan


def _extend(plan: MemoryPlan, region: Region, size: int) -> int:
    alignment = CACHE_LINE if size >= CACHE_LINE else _WIDEST_ELEMENT
    offset = -(-plan.sizes[region] // alignment) * alignment
    plan.sizes[region] = offset + size
    return offset
