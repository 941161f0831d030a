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
from ppl_devices.optimize.verdict import Status

_MOST_SOLVES = 10


def starts_on_kink(search: Search, point: Point) -> bool:
    """Whether a slope jumps beside the coordinates that are zero, as a lasso's do at its start."""
    at_zero = (point.position == 0) & ~search.is_constrained
    if not at_zero.any():
        return False
    slope = point.gradient
    beside = search.objective.at(point.position.masked_fill(at_zero, _hair(slope))).gradient
    return bool((at_zero & (beside - slope > search.relative_tol * (1 + slope.abs()))).any())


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
) -> tuple[Point, Tensor, Status | None]:
    """The next point, the coordinates held at zero, and a status if the search is over.

    Zero is a subgradient where the held coordinates' one-sided slopes enclose it, and the others'
    slopes have vanished.
    """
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

    newton = bounded_newton_step(point, scale, is_held, is_kinked)
    descent = -point.gradient.masked_fill(is_held, 0.0) / scale
    is_level = -torch.dot(point.gradient, descent) < search.negligible
    if is_level and search.size(point, newton) <= search.tol:
        return point, is_held, Status.CONVERGED
    for step in (newton, _stopped_at_zero(point.position, descent, is_kinked)):
        if move := search.backtrack(point, step):
            return move.point, is_held, None
    return point, is_held, Status.KINK


def bounded_newton_step(point: Point, scale: Tensor, is_held: Tensor, is_kinked: Tensor) -> Tensor:
    """A truncated Newton step that moves nothing held, and takes nothing kinked across zero.

    A coordinate that reaches zero is held there, and the others are solved for again, all within
    the quadratic model (Lin and Moré, 1999). Merely cutting a step at zero spoils it when the
    coordinates are correlated.
    """
    step, slope = torch.zeros_like(scale), point.gradient
    norm = (slope.masked_fill(is_held, 0.0) / scale.sqrt()).norm().item()
    accuracy, radius = norm * min(0.1, math.sqrt(norm)), 10 * norm + 1

    # Collinear columns leave the Hessian singular.
    damping = 1e-3 * min(1.0, norm) * scale

    def curvature(vector: Tensor) -> Tensor:
        return (point.curvature(vector) + damping * vector).masked_fill(is_held, 0.0)

    for _ in range(_MOST_SOLVES):
        solver = ConjugateGradients(curvature, -slope.masked_fill(is_held, 0.0), scale)
        stop = solver.advance(lambda s: s.residual_norm <= accuracy, radius, limit=200)
        more = solver.solution if stop in (Stop.SOLVED, Stop.LIMIT) else solver.extended_to(radius)
        position = point.position + step
        crosses = is_kinked & ((position + more) * position.sign() < 0)
        if not crosses.any():
            return step + more
        first = (-position / more)[crosses].min().item()
        for fraction in (*(x for x in (1, 0.5, 0.2, 0.05, 0.01) if x > first), first * (1 + 1e-6)):
            trial = _stopped_at_zero(position, fraction * more, is_kinked)
            bend = curvature(trial)
            if torch.dot(trial, slope + bend / 2) <= 0.01 * torch.dot(trial, slope).clamp(max=0):
                break
        is_held = is_held | (is_kinked & (trial == -position))
        step, slope = torch.where(trial == -position, -point.position, step + trial), slope + bend
    return step


def _stopped_at_zero(position: Tensor, step: Tensor, is_kinked: Tensor) -> Tensor:
    return torch.where(is_kinked & ((position + step) * position.sign() < 0), -position, step)


def _hair(like: Tensor) -> float:
    return torch.finfo(like.dtype).eps ** 2
