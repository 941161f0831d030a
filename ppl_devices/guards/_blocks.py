"""Cutting a batch of tall matrices into blocks that fit in memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor

from ppl_devices.core.available import room_on
from ppl_devices.core.memory import OutOfMemoryError, format_bytes, is_out_of_memory
from ppl_devices.core.placement import has_float64
from ppl_devices.core.staging import placed_on

T = TypeVar("T")

# How many arrays the size of a block, and the size of the triangular factor, are alive at once.
_BLOCK_COPIES, _FACTOR_COPIES = 6, 12
# On the CPU, a block that stays in the cache is factorised fastest. A GPU wants few launches.
_BEST_BYTES_ON_HOST, _BEST_BYTES_ON_DEVICE = 2**23, 2**30
_REMEDY = "Free some memory, raise memory_limit, use another device, or use fewer columns."


@dataclass(frozen=True)
class BlockPlan:
    """`together` matrices at a time, `rows` rows at a time, on `device`."""

    device: torch.device
    together: int
    rows: int
    fewest_rows: int
    least_bytes: int

    def groups(self, batch: Tensor) -> Iterator[slice]:
        return _slices(len(batch), self.together)

    def read(self, dtype: torch.dtype, *batches: Tensor) -> Iterator[tuple[slice, list[Tensor]]]:
        """The same rows of each batch, on the device. They cross in their own, narrower dtype."""
        for rows in _slices(batches[0].shape[1], self.rows):
            yield rows, [placed_on(batch[:, rows], self.device).to(dtype) for batch in batches]

    def run(self, work: Callable[[BlockPlan], T], name: str) -> T:
        """Do `work`, and repeat it with smaller blocks if the device runs out of memory."""
        blocks = self
        while True:
            try:
                return work(blocks)
            except (RuntimeError, MemoryError) as error:
                if isinstance(error, OutOfMemoryError) or not is_out_of_memory(error):
                    raise
                if blocks.together == 1 and blocks.rows == blocks.fewest_rows:
                    raise OutOfMemoryError(
                        f"{name} needs about {self.least_bytes:,} bytes "
                        f"({format_bytes(self.least_bytes)}), and {self.device} ran out of "
                        f"memory. {_REMEDY} torch said: {error}"
                    ) from error.with_traceback(None)
            if blocks.together > 1:
                blocks = replace(blocks, together=blocks.together // 2)
            else:
                blocks = replace(blocks, rows=max(blocks.rows // 2, blocks.fewest_rows))


def plan_blocks(
    name: str, a: Tensor, extra: int, result_bytes: int, device: torch.device, limit: int | None
) -> BlockPlan:
    """Blocks for a batch `a` with `extra` more columns, or a refusal if none fit."""
    count, rows, columns = a.shape
    itemsize = 8 if has_float64(device) else 4
    fewest_rows = min(rows, columns)
    factor_bytes = _FACTOR_COPIES * itemsize * (fewest_rows + 1) * columns
    factor_bytes += _BLOCK_COPIES * itemsize * columns * extra
    row_bytes = _BLOCK_COPIES * itemsize * (columns + extra)
    least_bytes = result_bytes + factor_bytes + fewest_rows * row_bytes
    room = room_on(device, limit)
    room.require(least_bytes, name, _REMEDY)

    # Several times as many rows as columns, or most of the work would go into the factor.
    best = _BEST_BYTES_ON_HOST if device.type == "cpu" else _BEST_BYTES_ON_DEVICE
    budget = int(min(room.nbytes - result_bytes, max(best, factor_bytes + 8 * columns * row_bytes)))
    block_rows = min(rows, (budget - factor_bytes) // row_bytes)
    together = min(count, budget // (factor_bytes + block_rows * row_bytes))
    return BlockPlan(device, together, block_rows, fewest_rows, least_bytes)


def _slices(length: int, step: int) -> Iterator[slice]:
    return (slice(start, start + step) for start in range(0, length, step))
