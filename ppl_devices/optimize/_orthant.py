"""Newton steps for a density with kinks at zero, such as Laplace priors give.

Within one orthant such a density is smooth. A step stops each coordinate at zero rather than
cross it, and a coordinate leaves zero only if a one-sided slope says so (Andrew and Gao, 2007).
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ppl_devices.optimize._conjugate import ConjugateGradients, Stop
from ppl_devices.optimize._search import Search
from ppl_devices.optimize.derivatives import Operator
from ppl_devices.optimize.objective import Point
from ppl_devices.optimize.scaling import Probes
from ppl_devices.optimize.verdict import Status, Verdict

_MOST_SOLVES = 10
_PRODUCTS_WORTH_A_SUBMATRIX = 15
_MOST_IDLE_STEPS = 6
_MOST_SETBACKS = 20  # Steps that keep being cut short are meeting kinks that are not at zero.
_LONGEST_STEP = 10  # In multiples of a coordinate's size.
_MOST_DRIFT = 0.1  # How many units a coordinate may move before the Hessian is read again.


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


class _Submatrix(NamedTuple):
    """The Hessian among `indices`, where those coordinates were at `position`."""

    indices: Tensor
    product: Operator
    position: Tensor


class OrthantSearch:
    """Steps among the kinks at zero of the coordinates `is_kinked`.

    Args:
        scale: the diagonal of the Hessian, which sets each coordinate's unit of length.
    """

    def __init__(self, search: Search, is_kinked: Tensor, scale: Tensor) -> None:
        self._search, self.is_kinked, self._unit = search, is_kinked, scale.rsqrt()
        self._submatrix: _Submatrix | None = None
        self._has_submatrix = True
        self._products = _PRODUCTS_WORTH_A_SUBMATRIX  # How many the last step took.
        self._idle_steps = self._setbacks = 0

    def step(self, point: Point, scale: Tensor) -> tuple[Point, Verdict | None]:
        """The next point, and a verdict if the search is over.

        Zero is a subgradient where the one-sided slopes of the coordinates held at zero enclose
        it, and the others' slopes have vanished.
        """
        search, position = self._search, point.position
        slope, side = self._downhill_slope(point)
        is_held = self.is_kinked & (side == 0)
        indices, hessian = self._hessian_among(point, ~is_held)
        start, slope_within, side_within = position[indices], slope[indices], side[indices]

        # Where the likelihood has saturated, the loss is a straight line and Newton's step has no
        # end. This much curvature bounds it, and vanishes with the slope (Coleman and Li, 1996).
        damping = slope_within.abs() / (_LONGEST_STEP * (start.abs() + self._unit[indices]))
        damping *= side_within.abs()
        scale_within = scale[indices] + damping
        newton, descent = torch.zeros_like(scale), torch.zeros_like(scale)
        spent = search.objective.evaluations
        newton[indices] = bounded_newton_step(
            lambda vector: torch.addcmul(hessian(vector), damping, vector),
            start,
            slope_within,
            scale_within,
            is_held[indices],
            side_within,
        )
        self._products = search.objective.evaluations - spent
        descent[indices] = -slope_within / scale_within
        is_level = -torch.dot(slope, descent) < search.negligible
        stall = Verdict(Status.KINK, on_kink=search.objective.names_where(is_held))
        if is_level and (names := self._unidentified_if_final(point, newton)) is not None:
            if not self._is_separable(point, is_held):
                return point, stall
            return point, stall._replace(status=Status.CONVERGED, names=names)
        point.gradient = slope
        for step in (newton, _stopped_at_zero(position, descent, side)):
            if move := search.backtrack(point, step):
                self._idle_steps = self._idle_steps + 1 if move.gain < search.negligible else 0
                self._setbacks += move.fraction < 0.5
                return move.point, stall if self._setbacks > _MOST_SETBACKS else None
        return point, stall

    def _unidentified_if_final(self, point: Point, step: Tensor) -> tuple[str, ...] | None:
        """The variables that the maximum leaves open, or `None` if `step` is worth taking."""
        search, is_kinked = self._search, self.is_kinked
        if search.size(point, step) <= search.tol:
            return ()
        # Nearly collinear columns leave a ridge, along which steps go on without any gain. Their
        # priors bound the kinked coordinates, but the others could be on their way to infinity.
        is_on_ridge = self._idle_steps >= _MOST_IDLE_STEPS
        if is_on_ridge and search.size(point, step * ~is_kinked) <= math.sqrt(search.tol):
            return search.objective.names_where(is_kinked & (step.abs() > search.tol))
        return None

    def _is_separable(self, point: Point, is_held: Tensor) -> bool:
        """Whether each slope is the same wherever the other held coordinates are beside zero.

        It is not if a kink is shared, as in a fused lasso. Then one-sided slopes prove nothing.
        """
        search, probes = self._search, Probes(point.position)
        offsets = [_hair(point.position) * probes.kept(index) * is_held for index in range(3)]
        first, *others = (search.objective.at(point.position + x).gradient for x in offsets)
        noise = search.negligible * (first.abs() + 1 / self._unit)
        return not any(
            (((slope - first).abs() > noise) & (offset.sign() == offsets[0].sign())).any()
            for slope, offset in zip(others, offsets[1:], strict=True)
        )

    def _downhill_slope(self, point: Point) -> tuple[Tensor, Tensor]:
        """The slope, and each kinked coordinate's side of zero: at zero, that which leads down."""
        position = point.position
        at_zero, side = self.is_kinked & (position == 0), position.sign() * self.is_kinked
        if not at_zero.any():
            return point.gradient, side
        # On a kink, autograd gives a slope between the one-sided ones, so one side is uphill.
        side = torch.where(at_zero, -point.gradient.sign(), side)
        slope = self._search.objective.at(position + _hair(position) * side * at_zero).gradient
        is_held = at_zero & (slope * side >= 0)
        return slope.masked_fill(is_held, 0.0), side.masked_fill(is_held, 0.0)

    def _hessian_among(self, point: Point, is_free: Tensor) -> tuple[Tensor, Operator]:
        """Indices that include the free coordinates, which are few in a lasso, and the products."""
        indices = is_free.nonzero()[:, 0]
        if not self._submatrix_serves(point, is_free):
            self._submatrix = None
            if self._has_submatrix and self._products >= _PRODUCTS_WORTH_A_SUBMATRIX:
                product = point.submatrix(indices)
                self._has_submatrix = product is not None
                self._submatrix = product and _Submatrix(indices, product, point.position[indices])
        if (known := self._submatrix) is not None:
            return known.indices, known.product
        zeros = torch.zeros_like(point.position)
        return indices, lambda vector: point.curvature(zeros.index_put((indices,), vector))[indices]

    def _submatrix_serves(self, point: Point, is_free: Tensor) -> bool:
        known = self._submatrix
        if known is None or is_free[known.indices].sum() < is_free.sum():
            return False
        moved = (point.position[known.indices] - known.position).abs()
        return bool((moved <= _MOST_DRIFT * self._unit[known.indices]).all())


def bounded_newton_step(
    hessian: Operator, start: Tensor, slope: Tensor, scale: Tensor, is_held: Tensor, side: Tensor
) -> Tensor:
    """A truncated Newton step that moves nothing held, and leaves each coordinate on its `side`.

    A coordinate that reaches zero is held there, and the others are solved for again, all within
    the quadratic model (Lin and Moré, 1999). Merely cutting a step at zero spoils it when the
    coordinates are correlated.
    """
    step = torch.zeros_like(scale)
    norm = (slope.masked_fill(is_held, 0.0) / scale.sqrt()).norm().item()
    accuracy, radius = norm * min(0.1, math.sqrt(norm)), 10 * norm + 1

    # Collinear columns leave the Hessian singular.
    damping = 1e-3 * min(1.0, norm) * scale

    def curvature(vector: Tensor) -> Tensor:
        return torch.addcmul(hessian(vector), damping, vector).masked_fill_(is_held, 0.0)

    for _ in range(_MOST_SOLVES):
        solver = ConjugateGradients(curvature, -slope.masked_fill(is_held, 0.0), scale)
        stop = solver.advance(lambda s: s.residual_norm <= accuracy, radius, limit=200)
        more = solver.solution if stop in (Stop.SOLVED, Stop.LIMIT) else solver.extended_to(radius)
        position = start + step
        crosses = (position + more) * side < 0
        if not crosses.any():
            return step + more
        first = (-position / more)[crosses].min().item() * (1 + 1e-6) + _hair(step)
        for fraction in (*(x for x in (1, 0.5, 0.2, 0.05, 0.01) if x > first), first):
            trial = _stopped_at_zero(position, fraction * more, side)
            bend = curvature(trial)
            if torch.dot(trial, slope + bend / 2) <= 0.01 * torch.dot(trial, slope).clamp(max=0):
                break
        is_stopped = trial != fraction * more
        is_held = is_held | is_stopped
        step, slope = torch.where(is_stopped, -start, step + trial), slope + bend
    return step


def _stopped_at_zero(position: Tensor, step: Tensor, side: Tensor) -> Tensor:
    return torch.where((position + step) * side < 0, -position, step)


def _hair(like: Tensor) -> float:
    """An offset from zero that selects a one-sided slope, and is too small to change any sum."""
    return torch.finfo(like.dtype).eps ** 2
