"""Preconditioned conjugate gradients, safe on indefinite and singular systems (Steihaug, 1983)."""

import math
from collections.abc import Callable
from enum import Enum, auto

import torch
from torch import Tensor

from ppl_devices.optimize.derivatives import Operator


class Stop(Enum):
    SOLVED = auto()
    RADIUS = auto()  # The next iterate would leave the trust region.
    NO_CURVATURE = auto()  # `direction` has negative curvature, or none to within rounding.
    LIMIT = auto()


class ConjugateGradients:
    """Solves `operator(x) = target` in stages, each a call of `advance`.

    `scale` is the diagonal preconditioner. Steps are measured in its norm, and residuals in that
    of its inverse, so that both are about a number of posterior standard deviations.
    """

    def __init__(self, operator: Operator, target: Tensor, scale: Tensor) -> None:
        self._operator, self._scale = operator, scale
        self._rounding = 200 * torch.finfo(target.dtype).eps
        self._limit = min(20 * target.numel() + 50, 10_000)
        self.solution = self.best = torch.zeros_like(target)
        self.residual, self.scaled_residual = target.clone(), target / scale
        self.direction = self.scaled_residual.clone()
        self._residual_square = torch.dot(target, self.scaled_residual).item()
        self.target_norm = self.best_norm = self.residual_norm
        # Of `direction`, relative to `scale`.
        self.curvature = 1.0
        self.iterations = 0
        self.stop = Stop.SOLVED
        self._solution_square, self._overlap = 0.0, 0.0
        self._direction_square = self._residual_square

    @property
    def residual_norm(self) -> float:
        return math.sqrt(self._residual_square)

    @property
    def solution_norm(self) -> float:
        return math.sqrt(self._solution_square)

    def advance(
        self,
        is_solved: Callable[["ConjugateGradients"], bool],
        radius: float = math.inf,
        limit: int | None = None,
    ) -> Stop:
        """Iterate until solved or stopped. `best` is the iterate with the least residual."""
        self.stop = Stop.SOLVED
        while self._residual_square > 0 and not is_solved(self):
            if self.iterations >= (limit or self._limit):
                self.stop = Stop.LIMIT
            else:
                self.stop = self._iterate(radius)
            if self.stop is not Stop.SOLVED:
                break
        return self.stop

    def extended_to(self, radius: float) -> Tensor:
        """The solution so far, continued along `direction` until its norm is `radius`."""
        room = radius * radius - self._solution_square
        root = math.sqrt(self._overlap * self._overlap + self._direction_square * max(room, 0.0))
        return self.solution + self.direction * ((root - self._overlap) / self._direction_square)

    def _iterate(self, radius: float) -> Stop:
        product = self._operator(self.direction)
        bend = torch.dot(self.direction, product).item()
        self.curvature = bend / self._direction_square
        if not self._rounding < self.curvature < math.inf:
            return Stop.NO_CURVATURE
        length = self._residual_square / bend
        square = self._solution_square + length * (
            2 * self._overlap + length * self._direction_square
        )
        if square > radius * radius:
            return Stop.RADIUS

        self.iterations += 1
        self.solution = torch.add(self.solution, self.direction, alpha=length)
        self.residual.add_(product, alpha=-length)
        torch.div(self.residual, self._scale, out=self.scaled_residual)
        previous = self._residual_square
        self._residual_square = torch.dot(self.residual, self.scaled_residual).item()
        carry = self._residual_square / previous
        torch.add(self.scaled_residual, self.direction, alpha=carry, out=self.direction)
        # Norms by recurrence: Conn, Gould and Toint, Trust-Region Methods, section 7.5.1.
        self._solution_square = square
        self._overlap = carry * (self._overlap + length * self._direction_square)
        self._direction_square = self._residual_square + carry * carry * self._direction_square
        if self.residual_norm < self.best_norm:
            self.best, self.best_norm = self.solution, self.residual_norm
        return Stop.SOLVED
