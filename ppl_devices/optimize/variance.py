"""Variances under the Laplace approximation, without forming the Hessian."""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from ppl_devices.optimize._conjugate import ConjugateGradients, Stop
from ppl_devices.optimize.objective import Point
from ppl_devices.optimize.scaling import Probes, equilibrate


def variances(point: Point, gradients: Iterable[Tensor]) -> Iterator[float]:
    """`g @ inverse(Hessian) @ g` for each `g`; infinite where the Hessian leaves it open."""
    scale = equilibrate(point.sketch, torch.ones_like(point.position), Probes(point.position))
    scale = scale.masked_fill(scale == 0, 1.0)
    # The error of the quadratic form is the square of the residual, times the condition number.
    accuracy = math.sqrt(torch.finfo(scale.dtype).eps)
    for gradient in gradients:
        solver = ConjugateGradients(point.curvature, gradient, scale)
        stop = solver.advance(lambda s: s.residual_norm <= accuracy * s.target_norm)
        yield torch.dot(gradient, solver.solution).item() if stop is Stop.SOLVED else math.inf
