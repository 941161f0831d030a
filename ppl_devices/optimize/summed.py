"""Derivatives of a log density that is a sum over ranks.

Rank 0 alone runs the search, and the others answer its orders. If all ran it, ranks that round
differently would sooner or later take different branches.
"""

import itertools
import weakref
from collections.abc import Callable
from enum import IntEnum, auto
from typing import Any

import torch
from torch import Tensor

from ppl_devices.core.interrupts import on_ctrl_c
from ppl_devices.core.placement import CPU
from ppl_devices.optimize.derivatives import Derivatives
from ppl_devices.ranks.collectives import Ranks

Differentiate = Callable[[Tensor], Derivatives]

_MOST_DROPPED_AT_ONCE = 6


class _Order(IntEnum):
    EVALUATE = auto()
    GRADIENT = auto()
    CURVATURE = auto()
    SKETCH = auto()
    STOP = auto()


def lead(
    ranks: Ranks, own: Differentiate, like: Tensor, task: Callable[[Differentiate], Any]
) -> Any:
    """Run `task` on rank 0, with the sum of all ranks' `own`. All get the plain data it returns."""
    if ranks.size == 1:
        return task(own)
    team, result = _Team(ranks, own, like), None
    with on_ctrl_c(team.defer_interrupt):
        if ranks.is_first:
            result = task(lambda position: _Summed(team, position))
            team.give(_Order.STOP, 0)
        else:
            team.serve()
    return ranks.from_first(result)


class _Team:
    """Every rank keeps the graphs of the points that the search holds, by number.

    An order is a header (what to do, at which point, and which points to forget) and perhaps a
    vector. The answer is a vector or a number, a count of the ranks that have a sketch or lack a
    derivative, and a count of those at which Ctrl-C was pressed.
    """

    def __init__(self, ranks: Ranks, own: Differentiate, like: Tensor) -> None:
        self._ranks, self._own, self._like = ranks, own, like.detach()
        self._points: dict[int, Derivatives] = {}
        self._dropped: list[int] = []
        self.numbers = itertools.count(1)
        self._is_interrupted = self._must_stop = self._has_stopped = False

    def give(self, order: _Order, point: int, vector: Tensor | None = None) -> tuple[Tensor, bool]:
        if self._must_stop and not self._has_stopped and order is not _Order.STOP:
            self._has_stopped = True
            raise KeyboardInterrupt
        count = min(len(self._dropped), _MOST_DROPPED_AT_ONCE)
        dropped = [self._dropped.pop() for _ in range(count)]
        header = [order, point, *dropped] + [0] * (_MOST_DROPPED_AT_ONCE - count)
        self._ranks.broadcast(torch.tensor(header, dtype=torch.int64, device=CPU))
        if order is _Order.STOP:
            return self._like, False
        if vector is not None:
            self._ranks.broadcast(vector)
        answer = self._answer(order, point, vector)
        flags, interrupts = answer[-2:].tolist()
        self._must_stop = interrupts > 0
        return answer[:-2], flags > 0

    def drop(self, point: int) -> None:
        self._points.pop(point, None)
        self._dropped.append(point)

    def serve(self) -> None:
        header = torch.empty(2 + _MOST_DROPPED_AT_ONCE, dtype=torch.int64, device=CPU)
        while True:
            order, point, *dropped = self._ranks.broadcast(header).tolist()
            if order == _Order.STOP:
                return
            for number in dropped:
                self._points.pop(number, None)
            has_vector = order != _Order.GRADIENT
            vector = self._ranks.broadcast(torch.empty_like(self._like)) if has_vector else None
            self._answer(_Order(order), point, vector)

    def defer_interrupt(self, *_: object) -> None:
        """A first Ctrl-C, on any rank, stops the search between two orders."""
        if self._is_interrupted:
            raise KeyboardInterrupt
        self._is_interrupted = True

    def _answer(self, order: _Order, point: int, vector: Any) -> Tensor:
        part: Tensor | None
        if order is _Order.EVALUATE:
            own = self._points[point] = self._own(vector)
            part, flag = (
                torch.tensor([own.log_prob], dtype=torch.float64, device=CPU),
                own.has_sketch,
            )
        elif order is _Order.GRADIENT:
            part, flag = self._points[point].gradient(), False
        else:
            own = self._points[point]
            part = own.sketch(vector) if order is _Order.SKETCH else own.curvature(vector)
            flag = part is None
        part = torch.zeros_like(self._like) if part is None else part
        counts = part.new_tensor([flag, self._is_interrupted])
        return self._ranks.sum_to_first(torch.cat([part, counts]))


class _Summed:
    def __init__(self, team: _Team, position: Tensor) -> None:
        self._team, self._number = team, next(team.numbers)
        total, self.has_sketch = team.give(_Order.EVALUATE, self._number, position)
        self.log_prob = total.item()
        weakref.finalize(self, team.drop, self._number)

    def gradient(self) -> Tensor:
        return self._team.give(_Order.GRADIENT, self._number)[0]

    def curvature(self, vector: Tensor) -> Tensor | None:
        return self._product(_Order.CURVATURE, vector)

    def sketch(self, vector: Tensor) -> Tensor | None:
        return self._product(_Order.SKETCH, vector)

    def _product(self, order: _Order, vector: Tensor) -> Tensor | None:
        product, is_lacking = self._team.give(order, self._number, vector)
        return None if is_lacking else product
