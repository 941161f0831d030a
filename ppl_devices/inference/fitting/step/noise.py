"""The noise of many steps, drawn at once."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppl_devices.compiler.trace.draws import PERMUTATION, Draw, Drawing
from ppl_devices.core.random import next_seed

_MOST_STEPS = 1024
_FEWEST_STEPS = 8
_USUAL_BYTES = 2**20
_LONGEST_SORTED_PERMUTATION = 128


class NoiseLayout:
    """A step's draws as a few flat columns: one for each law, and one for each permutation."""

    def __init__(self, draws: Sequence[Draw]) -> None:
        self.draws = draws
        members: dict[object, list[int]] = {}
        for index, draw in enumerate(draws):
            law = index if draw.method == PERMUTATION else draw._replace(shape=())
            members.setdefault(law, []).append(index)
        self._members = list(members.values())
        self._sizes = [[math.prod(draws[i].shape) for i in group] for group in self._members]
        self.columns = [
            draws[group[0]]._replace(shape=(sum(sizes),))
            for group, sizes in zip(self._members, self._sizes, strict=True)
        ]

    def pack(self, noise: Sequence[Tensor]) -> list[Tensor]:
        return [torch.cat([noise[i].reshape(-1) for i in group]) for group in self._members]

    def unpack(self, columns: Sequence[Tensor]) -> list[Tensor]:
        pieces = {
            index: piece.reshape(self.draws[index].shape)
            for column, group, sizes in zip(columns, self._members, self._sizes, strict=True)
            for index, piece in zip(group, column.split(sizes), strict=True)
        }
        return [pieces[index] for index in range(len(self.draws))]


class StepNoise(NamedTuple):
    """What one step draws."""

    draws: Sequence[Draw]
    values: list[Tensor]

    def replaying(self) -> Drawing:
        """A mode in which the model draws this noise, for as long as it asks for the same laws."""
        waiting = list(zip(self.draws, self.values, strict=True))[::-1]

        def source(draw: Draw, device: torch.device) -> Tensor:
            if waiting:
                planned, noise = waiting.pop()
                if planned == draw:
                    return noise.clone()
                if planned.method == PERMUTATION and planned[:2] == draw[:2]:
                    whole = draw.make(device)
                    return torch.cat([noise, whole[~torch.isin(whole, noise)]])
            waiting.clear()
            return draw.make(device)

        return Drawing(source)


class NoiseStream:
    """Rows of noise, one a step. They do not depend on how many are taken at a time."""

    def __init__(self, layout: NoiseLayout, device: torch.device, memory_limit: int | None) -> None:
        self._columns, self._device = layout.columns, device
        seed = next_seed() if layout.columns else 0
        self._generator = torch.Generator(device).manual_seed(seed)
        size = max(1, sum(column.shape[0] * column.dtype.itemsize for column in layout.columns))
        room = max(_USUAL_BYTES, _FEWEST_STEPS * size)
        self._length = max(1, min(_MOST_STEPS, min(room, (memory_limit or room * 8) // 8) // size))
        self._unused = [
            torch.empty(0, *column.shape, dtype=column.dtype, device=device)
            for column in layout.columns
        ]
        self._rows: list[Tensor] = []
        self._taken = self._length
        self._origin = self._generator.get_state(), list(self._unused)

    def position(self) -> dict[str, Any]:
        """Plain data: what the rows in hand were drawn from, and how many of them are used."""
        generator, unused = self._origin
        return {"generator": generator, "unused": unused, "taken": self._taken if self._rows else 0}

    def go_to(self, position: Mapping[str, Any]) -> None:
        unused = position["unused"]
        if [x.shape[1:] for x in unused] != [x.shape[1:] for x in self._unused]:
            return  # The graph is another, so new noise will do.
        self._generator.set_state(position["generator"])
        self._unused = [old.to(like) for old, like in zip(unused, self._unused, strict=True)]
        self._taken = self._length
        self.ready()
        self._taken = min(position["taken"], self._length)

    def ready(self) -> int:
        """How many rows `peek` can give, which is at least one."""
        if self._taken == self._length:
            self._origin = self._generator.get_state(), list(self._unused)
            self._rows = [self._draw(index) for index in range(len(self._columns))]
            self._taken = 0
        return self._length - self._taken

    def peek(self, count: int) -> list[Tensor]:
        return [rows[self._taken : self._taken + count] for rows in self._rows]

    def advance(self, count: int) -> None:
        self._taken += count

    def _draw(self, index: int) -> Tensor:
        column, length = self._columns[index], self._length
        if column.method != PERMUTATION:
            whole = column._replace(shape=(length, *column.shape))
            return whole.make(self._device, self._generator)
        # A permutation of a million rows takes longer than a thousand steps, so each is cut into
        # as many subsamples as it holds. Every one of them is still uniform.
        (size,), (width,) = column.options, column.shape
        each = size // width if width else length
        rows = self._unused[index]
        if (count := -((len(rows) - length) // each)) > 0:
            fresh = self._permutations(column, count)[:, : each * width]
            rows = torch.cat([rows, fresh.reshape(count * each, width)])
        self._unused[index] = rows[length:]
        return rows[:length]

    def _permutations(self, column: Draw, count: int) -> Tensor:
        (size,) = column.options
        if size > _LONGEST_SORTED_PERMUTATION:
            return torch.stack([column.make(self._device, self._generator) for _ in range(count)])
        keys = Draw("random_", (), (count, size), torch.int64).make(self._device, self._generator)
        return keys.argsort(1).to(column.dtype)
