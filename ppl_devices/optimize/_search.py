"""Moving along a step, and measuring a step against the tolerance."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ppl_devices.optimize.objective import Objective, Point

# A constrained coordinate is a logarithm or a logit: no quadratic model of it holds further.
LARGEST_LOG_STEP = 4.0


class Move(NamedTuple):
    point: Point
    gain: float
    fraction: float


class Search:
    """Steps from a point, with the thresholds that depend on the precision."""

    def __init__(self, objective: Objective, start: Tensor, tol: float) -> None:
        self.objective, self.start, self.tol = objective, start, tol
        self.eps = torch.finfo(start.dtype).eps
        self.is_constrained = objective.constrained_mask(start)
        # A change in log density that is too small to matter, whatever the units of the model.
        self.negligible = max(1e-6, 3 * math.sqrt(self.eps))
        self.relative_tol = self.eps ** (2 / 3)
        # A little further and a logit's value rounds to its bound, where derivatives are lost.
        self.edge = -math.log(self.eps) - LARGEST_LOG_STEP - 2

    def rounding(self, point: Point) -> float:
        """A generous bound on the rounding error of the loss."""
        return self.relative_tol * (1 + abs(point.loss))

    def limited(self, point: Point, step: Tensor) -> Tensor:
        """`step`, bounded in constrained coordinates, and holding those that are at their edge."""
        if not self.objective.constrained:
            return step
        position = point.position
        is_settled = (position.abs() > self.edge) & (point.gradient.abs() < self.negligible / 100)
        bounded = step.clamp(-LARGEST_LOG_STEP, LARGEST_LOG_STEP)
        bounded = bounded.masked_fill(is_settled & (step * position > 0), 0.0)
        return torch.where(self.is_constrained, bounded, step)

    def changes(self, point: Point, step: Tensor) -> dict[str, float]:
        """The most that `step` changes a value of each variable, beyond its rounding error."""
        moved = self.objective.constrain(point.position + step)
        changes = {}
        for name, value in point.values.items():
            if value.numel():
                change = (moved[name] - value).abs() - self.relative_tol * value.abs()
                changes[name] = max(change.max().nan_to_num(nan=math.inf).item(), 0.0)
        return changes

    def size(self, point: Point, step: Tensor) -> float:
        return max(self.changes(point, step).values())

    def attempt(self, point: Point, step: Tensor, *, trust_slopes: bool = True) -> Move | None:
        """Take `step` if it lowers the loss enough (Armijo's rule)."""
        step = self.limited(point, step)
        slope = torch.dot(point.gradient, step).item()
        point.release()
        trial = self.objective.at(point.position + step)
        gain = point.loss - trial.loss
        if gain < -self.rounding(point) or not trial.is_finite:
            return None
        if gain < self.rounding(point):
            if not trust_slopes:
                return None
            # Differences of the loss are lost in rounding long before slopes are, so integrate
            # those (Hager and Zhang, 2005).
            gain = -(slope + torch.dot(trial.gradient, step).item()) / 2
        return Move(trial, gain, 1.0) if gain > max(-1e-4 * slope, 0.0) else None

    def backtrack(self, point: Point, step: Tensor, *, trust_slopes: bool = True) -> Move | None:
        """Take the largest fraction of `step` that helps."""
        fraction = 1.0
        for trial in range(25):
            if move := self.attempt(point, step * fraction, trust_slopes=trust_slopes):
                return move._replace(fraction=fraction)
            fraction *= 0.5 if trial < 2 else 0.25 if trial < 12 else 0.01
            if (point.position + step * fraction == point.position).all():
                break
        return None
