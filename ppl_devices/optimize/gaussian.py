"""Variances and draws of a normal distribution, from products with its precision."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ppl_devices.optimize.determinant import ScaledHessian
from ppl_devices.optimize.krylov import BlockSolve, inverse_root


@dataclass(frozen=True, eq=False)
class Gaussian:
    """A deviation is `factor @ noise`, plus in the `inner` coordinates a draw with `precision`.

    Blocks have a row for each coordinate. Methods raise `NotPositive` if a variance is infinite.
    """

    precision: ScaledHessian
    inner: Tensor
    factor: Tensor
    has_exact_diagonal: bool

    def variances(self, gradients: Tensor) -> Tensor:
        """The variances of the linear functions that are the columns of `gradients`."""
        targets = gradients[self.inner] * self.precision.weights
        # The error of the quadratic form is the square of the residual, times the condition number.
        accuracy = math.sqrt(torch.finfo(targets.dtype).eps)
        solutions = BlockSolve(self.precision, targets, accuracy).solution
        return (targets * solutions).sum(0) + (self.factor.T @ gradients).square().sum(0)

    def deviations(
        self, count: int, generator: torch.Generator, room: int
    ) -> tuple[Tensor, Tensor]:
        """Draws of the conditional part, and of the part that comes from `factor`.

        The noise is made on the host, draw by draw, so that no device or block width changes it.
        """
        like, sizes = self.factor, [self.precision.size, self.factor.shape[1]]
        rows = [
            torch.randn(sum(sizes), generator=generator, dtype=torch.float32, device="cpu")
            for _ in range(count)
        ]
        own, shared = torch.stack(rows, 1).to(like.device).to(like.dtype).split(sizes)
        conditional = like.new_zeros(len(like), count)
        conditional[self.inner] = inverse_root(self.precision, own, room) * self.precision.weights
        return conditional, self.factor @ shared

    def coordinate_variances(self, conditional: Tensor) -> Tensor:
        """An estimate for each coordinate, from draws of the conditional part.

        A coordinate's variance given all others is known, so only that of its conditional mean
        is estimated (Siden and others, 2018). Most of the noise goes with the known part.
        """
        variances = self.factor.square().sum(1)
        scaled = conditional[self.inner] / self.precision.weights
        if not self.has_exact_diagonal:
            own = scaled.square().mean(1)
        else:
            own = 1 + (scaled - self.precision(scaled)).square().mean(1)
        variances[self.inner] += own * self.precision.weights[:, 0].square()
        return variances
