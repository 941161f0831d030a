"""What the optimiser sees of a model: a loss, its gradient, and products with its Hessian."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ppl_devices.optimize.derivatives import Derivatives, Operator


class OutOfEvaluations(Exception):
    """The budget is spent. Never leaves the optimiser."""


@dataclass(kw_only=True)
class Objective:
    """A log density of one flat tensor; the loss is its negative.

    Attributes:
        differentiate: evaluates the log density at a point, ready for its derivatives.
        blocks: where each named variable lies in the flat tensor.
        constrained: the blocks whose values are a transform of their coordinates.
        constrain: the values of the variables at a flat point.
        use_differences: take Hessian products from differences of gradients.
    """

    differentiate: Callable[[Tensor], Derivatives]
    blocks: Mapping[str, slice]
    constrained: frozenset[str]
    constrain: Callable[[Tensor], Mapping[str, Tensor]]
    use_differences: bool = False
    max_evaluations: float = math.inf
    evaluations: int = 0

    def at(self, position: Tensor) -> Point:
        self.spend()
        return Point(self, position)

    def spend(self) -> None:
        if self.evaluations >= self.max_evaluations:
            raise OutOfEvaluations
        self.evaluations += 1

    def constrained_mask(self, like: Tensor) -> Tensor:
        mask = torch.zeros_like(like, dtype=torch.bool)
        for name in self.constrained:
            mask[self.blocks[name]] = True
        return mask

    def names_where(self, mask: Tensor) -> tuple[str, ...]:
        return tuple(name for name, part in self.blocks.items() if mask[part].any())

    def names_of_largest(self, vector: Tensor) -> tuple[str, ...]:
        """The variables with an entry within a factor of ten of the largest."""
        size = vector.abs().nan_to_num(nan=math.inf)
        return self.names_where(size >= size.max() / 10)


class Point:
    """The loss at one position. Derivatives reuse its forward pass."""

    def __init__(self, objective: Objective, position: Tensor) -> None:
        self._objective = objective
        self.position = position
        self._held: Derivatives | None = None
        loss = -self._derivatives().log_prob
        # An infinite density is no more use than a zero one: neither has a gradient.
        self.loss = loss if math.isfinite(loss) else math.inf

    @cached_property
    def gradient(self) -> Tensor:
        return self._derivatives().gradient()

    @cached_property
    def values(self) -> Mapping[str, Tensor]:
        return self._objective.constrain(self.position)

    @cached_property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss) and bool(self.gradient.isfinite().all())

    def curvature(self, vector: Tensor) -> Tensor:
        """The Hessian of the loss times `vector`."""
        if not self._objective.use_differences:
            self._objective.spend()
            if (product := self._derivatives().curvature(vector)) is not None:
                return product
            self._objective.use_differences = True
        return self.curvature_by_differences(vector)

    def sketch(self, vector: Tensor) -> Tensor:
        """Like `curvature`, but only good for its diagonal."""
        derivatives = self._derivatives()
        is_cheap = derivatives.has_sketch and not self._objective.use_differences
        product = derivatives.sketch(vector) if is_cheap else None
        return self.curvature(vector) if product is None else product

    def submatrix(self, indices: Tensor) -> Operator | None:
        """Products with the Hessian's rows and columns at `indices`, if there is a quick way."""
        objective = self._objective
        if objective.use_differences or not (product := self._derivatives().submatrix(indices)):
            return None

        def counted(vector: Tensor) -> Tensor:
            objective.spend()
            return product(vector)

        return counted

    def curvature_by_differences(self, vector: Tensor) -> Tensor:
        reach = (vector.abs() / (1 + self.position.abs())).max().item()
        if reach == 0:
            return torch.zeros_like(vector)
        length = torch.finfo(vector.dtype).eps ** (1 / 3) / reach
        ahead = self._objective.at(self.position + length * vector).gradient
        behind = self._objective.at(self.position - length * vector).gradient
        return (ahead - behind) / (2 * length)

    def release(self) -> None:
        """Free the autograd graph, which holds several vectors the size of the data."""
        self._held = None

    def _derivatives(self) -> Derivatives:
        if self._held is None:
            self._held = self._objective.differentiate(self.position)
        return self._held
