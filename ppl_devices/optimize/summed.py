"""Derivatives of a log density that is a sum over ranks. Rank 0 alone runs the search."""

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from ppl_devices.core.interrupts import on_ctrl_c
from ppl_devices.core.placement import CPU
from ppl_devices.optimize.derivatives import Derivatives
from ppl_devices.ranks.collectives import Ranks
from ppl_devices.ranks.serve import MOST_INTEGERS, Leader, serve

T = TypeVar("T")
Differentiate = Callable[[Tensor], Derivatives]


def with_summed_derivatives(
    ranks: Ranks, own: Differentiate, like: Tensor, task: Callable[[Differentiate], T]
) -> T:
    """Run `task` on rank 0, with the sum of all ranks' `own`. All get the plain data it returns."""
    if ranks.size == 1:
        return task(own)
    share = _Share(own, like)
    names = ("evaluate", "gradient", "curvature", "sketch")
    handlers = {name: functools.partial(share.answer, name) for name in names}
    with on_ctrl_c(share.defer_interrupt):
        return serve(ranks, handlers, lambda leader: task(_Sum(leader, share)), like=like)


class _Share:
    """One rank's derivatives at the points that the search holds, which go by number."""

    def __init__(self, differentiate: Differentiate, like: Tensor) -> None:
        self._differentiate, self._like = differentiate, like.detach()
        self.points: dict[int, Derivatives] = {}
        self._is_interrupted = False

    def answer(self, name: str, vector: Tensor, point: int, *dropped: int) -> Tensor:
        """This rank's part, then two flags: it has a sketch or lacks the derivative; Ctrl-C."""
        for number in dropped:
            self.points.pop(number, None)
        if name == "evaluate":
            own = self.points[point] = self._differentiate(vector)
            flags = [own.has_sketch, self._is_interrupted]
            return torch.tensor([own.log_prob, *flags], dtype=torch.float64, device=CPU)
        own = self.points[point]
        part = own.gradient() if name == "gradient" else getattr(own, name)(vector)
        flags = [part is None, self._is_interrupted]
        part = torch.zeros_like(self._like) if part is None else part
        return torch.cat([part, part.new_tensor(flags)])

    def defer_interrupt(self, *_: object) -> None:
        """A first Ctrl-C, on any rank, stops the search between two requests."""
        if self._is_interrupted:
            raise KeyboardInterrupt
        self._is_interrupted = True


class _Sum:
    """The whole density, on rank 0."""

    def __init__(self, leader: Leader, share: _Share) -> None:
        self._leader, self._share = leader, share
        self._numbers = itertools.count()
        self._dropped: list[int] = []
        self._must_stop = self._has_stopped = False

    def __call__(self, position: Tensor) -> Derivatives:
        number = next(self._numbers)
        point = _SummedPoint(functools.partial(self._ask, number), position)
        weakref.finalize(point, self._drop, number)
        return point

    def _ask(self, point: int, name: str, vector: Tensor) -> tuple[Tensor, bool]:
        if self._must_stop and not self._has_stopped:
            self._has_stopped = True
            raise KeyboardInterrupt
        dropped = [self._dropped.pop() for _ in self._dropped[: MOST_INTEGERS - 1]]
        answer = self._leader.sum(name, vector, point, *dropped)
        flags, interrupts = answer[-2:].tolist()
        self._must_stop = interrupts > 0
        return answer[:-2], flags > 0

    def _drop(self, point: int) -> None:
        """Free the point's graph: here at once, and on the other ranks with the next request."""
        self._share.points.pop(point, None)
        self._dropped.append(point)


class _SummedPoint:
    def __init__(self, ask: Callable[[str, Tensor], tuple[Tensor, bool]], position: Tensor) -> None:
        self._ask, self._no_vector = ask, position[:0]
        total, self.has_sketch = ask("evaluate", position)
        self.log_prob = total.item()

    def gradient(self) -> Tensor:
        return self._ask("gradient", self._no_vector)[0]

    def curvature(self, vector: Tensor) -> Tensor | None:
        return self._product("curvature", vector)

    def sketch(self, vector: Tensor) -> Tensor | None:
        return self._product("sketch", vector)

    def submatrix(self, indices: Tensor) -> None:
        return None

    def _product(self, name: str, vector: Tensor) -> Tensor | None:
        product, is_lacking = self._ask(name, vector)
        return None if is_lacking else product
