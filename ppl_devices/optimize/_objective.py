"""What the optimiser sees of a model: a loss, its gradient, and products with its Hessian."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

Operator = Callable[[Tensor], Tensor]


class Evaluation(NamedTuple):
    """A differentiable log density at one point."""

    log_prob: Tensor
    # A context in which Hessian products are cheap stand-ins with nearly the same diagonal.
    sketch: Callable[[], AbstractContextManager[object]] | None = None


class OutOfEvaluations(Exception):
    """The budget is spent. Never leaves the optimiser."""


@dataclass(kw_only=True)
class Objective:
    """A log density of one flat tensor; the loss is its negative.

    Attributes:
        blocks: where each named variable lies in the flat tensor.
        constrained: the blocks whose values are a transform of their coordinates.
        constrain: the values of the variables at a flat point.
        use_differences: take Hessian products from differences of gradients.
    """

    evaluate: Callable[[Tensor], Evaluation]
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
        self._leaf = position.detach().requires_grad_()
        self._evaluation: Evaluation | None = None
        self._slope: Tensor | None = None
        loss = -self._forward().log_prob.item()
        # An infinite density is no more use than a zero one: neither has a gradient.
        self.loss = loss if math.isfinite(loss) else math.inf

    @cached_property
    def gradient(self) -> Tensor:
        return self._differentiable_slope().detach()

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
            try:
                return self._second_backward(vector)
            except RuntimeError as error:
                if not _lacks_second_derivative(error):
                    raise
                self._objective.use_differences = True
        return self.curvature_by_differences(vector)

    def sketch(self, vector: Tensor) -> Tensor:
        """Like `curvature`, but only good for its diagonal."""
        self._differentiable_slope()
        context = self._forward().sketch
        if context is None or self._objective.use_differences:
            return self.curvature(vector)
        try:
            with context():
                return self._second_backward(vector)
        except RuntimeError as error:
            if not _lacks_second_derivative(error):
                raise
            return self.curvature(vector)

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
        self._evaluation = self._slope = None

    def _forward(self) -> Evaluation:
        if self._evaluation is None:
            with torch.enable_grad():
                self._evaluation = self._objective.evaluate(self._leaf)
        return self._evaluation

    def _differentiable_slope(self) -> Tensor:
        if self._slope is None:
            self._slope = self._backward(-self._forward().log_prob, create_graph=True)
        return self._slope

    def _second_backward(self, vector: Tensor) -> Tensor:
        # Given a vector of weights instead, autograd would first spend half a second on SymPy.
        return self._backward(torch.dot(self._differentiable_slope(), vector), create_graph=False)

    def _backward(self, output: Tensor, *, create_graph: bool) -> Tensor:
        result = None
        if output.requires_grad:
            (result,) = torch.autograd.grad(
                output,
                self._leaf,
                retain_graph=True,
                create_graph=create_graph,
                allow_unused=True,
            )
        return torch.zeros_like(self.position) if result is None else result


def _lacks_second_derivative(error: RuntimeError) -> bool:
    """Torch says so in several ways. The last is that of arithmetic on sparse tensors."""
    signs = ("not implemented", "expected layout")
    return isinstance(error, NotImplementedError) or any(sign in str(error) for sign in signs)
