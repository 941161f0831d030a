"""Means, standard deviations and quantiles of draws that are too large to keep."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppl_devices.core.available import room_on
from ppl_devices.core.checks import is_number
from ppl_devices.core.errors import InvalidValueError
from ppl_devices.core.placement import CPU
from ppl_devices.models.forward import DrawStream

Statistic = str | float
_MOMENTS = ("mean", "sd", "std")
# Quantiles hold this much, or more if that would take too many passes and the host has room.
_HELD_BYTES, _MOST_PASSES = 2**28, 16
_SORTED_AT_ONCE = 2**18  # numbers


def checked_statistics(reduce: Any) -> list[Statistic]:
    given: list[Any] = list(reduce) if isinstance(reduce, list | tuple) else [reduce]
    for each in given or [reduce]:
        if not (0 <= each <= 1 if is_number(each) else isinstance(each, str) and each in _MOMENTS):
            raise InvalidValueError(
                'reduce takes "mean", "sd", a quantile from 0 to 1, or a list of these, such as '
                f'["mean", 0.05, 0.95]; found {each!r}.'
            )
    return [each if isinstance(each, str) else float(each) for each in given]


def reduce_draws(
    blocks: DrawStream[str], statistics: Sequence[Statistic]
) -> dict[str, dict[Statistic, Tensor]]:
    """Each statistic of each site, over all the draws.

    Moments take one pass. Quantiles need every draw of an element, so the same draws are made
    again for each share of the elements that fits in memory.
    """
    for name, value in blocks.first.items():
        if value.is_complex():
            raise InvalidValueError(f'"{name}" is complex, so it cannot be reduced. Leave it out.')
    levels = [each for each in statistics if not isinstance(each, str)]
    found = {
        name: {
            level: torch.empty(value.numel(), dtype=torch.float64, device=CPU) for level in levels
        }
        for name, value in blocks.first.items()
    }
    moments = {name: _Moments() for name in blocks.first} if len(levels) < len(statistics) else {}
    for index, share in enumerate(_shares(blocks) if levels else [{}]):
        for name, held in _one_pass(blocks, share, {} if index else moments).items():
            _write_quantiles(held, {level: found[name][level][share[name]] for level in levels})
        held = None  # type: ignore[assignment]  # Frees this share before the next is made.

    def finished(name: str, statistic: Statistic) -> Tensor:
        first = blocks.first[name]
        value = (
            moments[name].get(statistic) if isinstance(statistic, str) else found[name][statistic]
        )
        wide = first.dtype is torch.float64 or not first.is_floating_point()
        return value.reshape(first.shape).to(torch.float64 if wide else torch.float32)

    return {name: {each: finished(name, each) for each in statistics} for name in blocks.first}


class _Moments:
    """Blocks merged in float64 by Chan's rule, which loses nothing to a large mean."""

    def __init__(self) -> None:
        self._count = 0
        self._sum = self._squares = torch.zeros((), dtype=torch.float64, device=CPU)

    def add(self, block: Tensor) -> None:
        size, centred = len(block), block.to(torch.float64, copy=True)
        total = centred.sum(0)
        self._squares = self._squares + centred.sub_(total / size).square_().sum(0)
        if self._count:
            shift = total / size - self._sum / self._count
            self._squares += shift.square_() * (size * self._count / (size + self._count))
        self._sum, self._count = self._sum + total, self._count + size

    def get(self, statistic: str) -> Tensor:
        if statistic == "mean":
            return self._sum / self._count
        return (self._squares / (self._count - 1)).sqrt()


def _shares(blocks: DrawStream[str]) -> Iterator[dict[str, slice]]:
    """The flat elements of each site that a pass holds."""
    total = blocks.count * sum(value.nbytes for value in blocks.first.values())
    room = room_on(CPU, blocks.memory_limit if blocks.device == CPU else None)
    budget = left = int(min(max(_HELD_BYTES, total / _MOST_PASSES), room.nbytes / 2))
    share: dict[str, slice] = {}
    for name, value in blocks.first.items():
        start, column = 0, blocks.count * value.element_size()
        while start < value.numel():
            if share and left < column:
                yield share
                share, left = {}, budget
            stop = min(value.numel(), start + max(1, left // column))
            share[name], left, start = slice(start, stop), left - (stop - start) * column, stop
    yield share


def _one_pass(
    blocks: DrawStream[str], share: dict[str, slice], moments: dict[str, _Moments]
) -> dict[str, Tensor]:
    held = {
        name: blocks.first[name].new_empty(blocks.count, part.stop - part.start)
        for name, part in share.items()
    }

    def consume(rows: slice, values: dict[str, Tensor]) -> None:
        for name, running in moments.items():
            running.add(values[name])
        for name, part in share.items():
            held[name][rows] = values[name].reshape(len(values[name]), -1)[:, part]

    blocks.run(consume)
    return held


def _write_quantiles(draws: Tensor, results: dict[float, Tensor]) -> None:
    """Between the two nearest order statistics, as `numpy.quantile`; NaN if any draw is."""
    count, columns = draws.shape
    step = max(1, min(_SORTED_AT_ONCE // count, columns // 8))
    for start in range(0, columns, step):
        part = slice(start, start + step)
        rows = draws[:, part].T.to(torch.float64, copy=True, memory_format=torch.contiguous_format)
        np.ndarray.sort(rows.numpy())  # In place, and several times as fast as torch's.
        for level, result in results.items():
            place = level * (count - 1)
            low, high, weight = rows[:, math.floor(place)], rows[:, math.ceil(place)], place % 1
            between = low.where(low == high, (1 - weight) * low + weight * high)
            result[part] = between.masked_fill(rows[:, -1].isnan(), math.nan)
