"""Newton steps for a density with kinks at zero, such as Laplace priors give.

Within one orthant such a density is smooth. A step stops each coordinate at zero rather than
cross it, and a coordinate leaves zero only if a one-sided slope says so (Andrew and Gao, 2007).
"""

import math

import torch
from torch import Tensor

from ppl_devices.optimize._conjugate import ConjugateGradients, Stop
from ppl_devices.optimize._search import Search
from ppl_devices.optimize.objective import Point


def kinks_at_zero(search: Search, point: Point, scale: Tensor) -> Tensor:
    """The coordinates in which the loss's slope jumps upwards at zero."""
    objective, hair = search.objective, _hair(point.position)
    found = torch.zeros_like(search.is_constrained)
    for name, part in objective.blocks.items():
        if name in objective.constrained:
            continue
        slopes = []
        for side in (hair, -hair):
            position = point.position.clone()
            position[part] = side
            slopes.append(objective.at(position).gradient[part])
        jump = slopes[0] - slopes[1]
        noise = search.relative_tol * slopes[0].abs() + search.negligible * scale[part].sqrt()
        found[part] = jump.isfinite() & (jump > noise)
    return found


def orthant_step(
    search: Search, point: Point, scale: Tensor, is_kinked: Tensor
) -> tuple[Point, Tensor, bool]:
    """The next point, the coordinates held at zero, and whether the search has settled."""
    objective, hair = search.objective, _hair(point.position)
    at_zero = is_kinked & (point.position.abs() <= 2 * hair)
    is_held = at_zero
    if at_zero.any():
        point.release()
        right, left = (
            objective.at(point.position.masked_fill(at_zero, side)).gradient
            for side in (hair, -hair)
        )
        is_held = at_zero & (right >= 0) & (left <= 0)
        side = torch.where(right < 0, 1.0, -1.0).to(scale).masked_fill(is_held, 0.0)
        point = objective.at(torch.where(at_zero, hair * side, point.position))

    target = -point.gradient.masked_fill(is_held, 0.0)
    solver = ConjugateGradients(
        lambda vector: point.curvature(vector).masked_fill(is_held, 0.0), target, scale
    )
    radius = 10 * solver.target_norm + 1
    forcing = min(0.1, math.sqrt(solver.target_norm))
    stop = solver.advance(lambda s: s.residual_norm <= forcing * s.target_norm, radius, limit=200)
    newton = solver.solution if stop in (Stop.SOLVED, Stop.LIMIT) else solver.extended_to(radius)
    if solver.target_norm**2 < search.negligible and search.size(point, newton) <= search.tol:
        return point, is_held, True

    for step in (newton, target / scale):
        for halvings in range(12):
            fraction = step / 2**halvings
            crosses = is_kinked & ((point.position + fraction) * point.position.sign() < 0)
            if move := search.attempt(point, torch.where(crosses, -point.position, fraction)):
                return move.point, is_held, False
    return point, is_held, True


def _hair(like: Tensor) -> float:
    return torch.finfo(like.dtype).eps ** 2
