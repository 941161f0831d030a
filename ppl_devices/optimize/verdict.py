"""Deciding whether a point is a maximum, and if the search ends elsewhere, why."""

import math
from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor

from ppl_devices.optimize._conjugate import ConjugateGradients, Stop
from ppl_devices.optimize._search import LARGEST_LOG_STEP, Search
from ppl_devices.optimize.objective import Point
from ppl_devices.optimize.scaling import Probes


class Status(Enum):
    CONVERGED = auto()
    UNBOUNDED = auto()  # The density grows without limit towards a constraint's edge.
    DIVERGING = auto()  # The density keeps rising, or is level, as values go to infinity.
    KINK = auto()
    WALL = auto()  # The density or its gradient is not finite a little further on.
    SADDLE = auto()
    ROUNDING = auto()
    OUT_OF_STEPS = auto()
    OUT_OF_EVALUATIONS = auto()
    INTERRUPTED = auto()


class Verdict(NamedTuple):
    """`names` are the variables to blame or, after convergence, those that are not identified."""

    status: Status
    names: tuple[str, ...] = ()
    at_boundary: tuple[str, ...] = ()
    on_kink: tuple[str, ...] = ()


class Inspection:
    """Tests of a point at which the gradient has vanished.

    A small Newton step is also what one finds at a saddle, on a kink whose one-sided slopes
    cancel, and on a plateau where the derivatives have underflowed.

    Args:
        is_dead: the coordinates with neither slope nor curvature.
        is_held: the coordinates to leave where they are, and not to judge.
    """

    def __init__(
        self,
        search: Search,
        point: Point,
        scale: Tensor,
        is_dead: Tensor,
        probes: Probes,
        is_held: Tensor | None = None,
    ) -> None:
        self._is_held = is_held = torch.zeros_like(is_dead) if is_held is None else is_held
        self._search, self._objective, self._point = search, search.objective, point
        self._scale, self._is_dead, self._probes = scale, is_dead & ~is_held, probes
        self._root = scale.sqrt()
        # Below this, relative to the diagonal, negative curvature may be an artefact.
        self.weak_curvature = 50 * math.sqrt(search.eps)
        self._nudge = _nudge(search, point, scale, probes, math.sqrt(search.eps)) * ~is_held
        expected = point.gradient + point.curvature(self._nudge)
        point.release()
        self._nudged = self._objective.at(point.position + self._nudge)
        self._surprise = (self._nudged.gradient - expected).masked_fill(is_held, 0.0) / self._root
        self._nudged.release()

    @property
    def gradient_noise(self) -> float:
        """The rounding error of the gradient, in the norm of conjugate gradients' residuals."""
        return self._surprise.norm().item()

    def judge(self, effort: int) -> Verdict | Point:
        """A verdict, or a better point to go on from. `effort` is the longest solve so far."""
        if not self._nudged.is_finite:
            return Verdict(Status.WALL, self._objective.names_of_largest(self._surprise))
        jumps = self._surprise.abs() > math.sqrt(self._search.negligible)
        if jumps.any():
            downhill = jumps & (self._nudged.gradient * self._nudge < 0)
            better = self.escape(self._nudge * downhill) if downhill.any() else None
            return better or Verdict(Status.KINK, self._objective.names_where(jumps))

        findings = [
            self._judge_level(self._is_dead & _only(self._is_dead, self._objective.blocks[name]))
            for name in self._objective.names_where(self._is_dead)
        ]
        findings.append(self._judge_curvature(effort))
        level: list[str] = []
        at_boundary: list[str] = []
        for finding in findings:
            if isinstance(finding, Point) or finding.status is not Status.CONVERGED:
                return finding
            level += finding.names
            at_boundary += finding.at_boundary
        return Verdict(Status.CONVERGED, tuple(dict.fromkeys(level)), tuple(at_boundary))

    def _judge_curvature(self, effort: int) -> Verdict | Point:
        # While all curvature met is positive, conjugate gradients cannot shrink the residual along
        # an eigenvector of negative curvature. Solving for a random target is therefore a proof.
        target = (self._probes.draw() * self._root).masked_fill(self._is_dead | self._is_held, 0.0)
        solver = ConjugateGradients(
            lambda vector: self._point.curvature(vector).masked_fill(self._is_held, 0.0),
            target,
            self._scale,
        )
        bound = 1e-4 if target.numel() < 1000 else 0.02
        stop = solver.advance(lambda s: s.residual_norm < bound, limit=max(4 * effort, 500))
        if stop is Stop.NO_CURVATURE:
            direction = solver.direction
            if math.isnan(solver.curvature):
                blamed = self._point.curvature(direction)
                return Verdict(Status.WALL, self._objective.names_of_largest(blamed))
        elif solver.solution_norm * self.weak_curvature / 1000 > 1:
            direction = solver.solution  # Dominated by the direction of least curvature.
        else:
            return Verdict(Status.CONVERGED)
        if better := self.escape(direction):
            return better
        names = self._objective.names_of_largest(direction * self._root)
        if solver.curvature < -self.weak_curvature:
            return Verdict(Status.SADDLE, names)
        verdict = self._judge_direction(direction, names)
        if isinstance(verdict, Verdict) and verdict.status is Status.CONVERGED:
            return verdict if stop is Stop.NO_CURVATURE else verdict._replace(names=())
        return verdict

    def _judge_level(self, mask: Tensor) -> Verdict | Point:
        """Coordinates with neither slope nor curvature: unused, or far out on a plateau."""
        names = self._objective.names_where(mask)
        position = self._point.position * mask
        if better := self.escape(self._probes.draw() * mask):
            return better
        return self._judge_direction(position if position.any() else mask.to(position), names)

    def _judge_direction(self, direction: Tensor, names: tuple[str, ...]) -> Verdict | Point:
        """Walk far both ways. A ridge of equal maxima looks alike on both; a plateau does not."""
        search, point = self._search, self._point
        direction = direction / direction.abs().max()
        towards_zero = -torch.dot(point.position, direction) / torch.dot(direction, direction)
        reach = towards_zero.item()
        inward = direction * (reach if abs(reach) > 1 else 1.0)
        outward = torch.where(search.is_constrained, -inward.sign() * inward.abs() / 8, -inward)
        rises = []
        for step in (0.3 * inward, 0.7 * inward, inward, outward):
            trial = self._objective.at(point.position + step)
            rises.append(trial.loss - point.loss)
            if rises[-1] < -search.rounding(point) and trial.is_finite:
                return trial
        near, _, far, away = rises
        level = max(10 * search.negligible, search.rounding(point))
        if far < level or (math.isfinite(away) and away > far / 1000):
            # Spare coordinates, as above a Cholesky factor's diagonal, change no value.
            changes = search.changes(point, inward)
            return Verdict(Status.CONVERGED, tuple(n for n in names if changes[n] > 0))
        if search.size(point, outward) > 1e-3 * search.size(point, inward):
            return Verdict(Status.DIVERGING, names)
        # The values have stopped moving, so this is a constraint's edge.
        if near > 1e4 * level:
            return Verdict(Status.UNBOUNDED, names)
        edges = tuple(name for name in names if name in self._objective.constrained)
        return Verdict(Status.CONVERGED, at_boundary=edges)

    def escape(self, direction: Tensor) -> Point | None:
        """Look for a clearly lower loss along `direction`, either way."""
        direction = direction / (direction * self._root).norm()
        largest = (direction.abs() * self._search.is_constrained).max().item()
        direction = direction / max(1.0, largest / LARGEST_LOG_STEP)
        for length in (1.0, 0.2, 0.03, 0.003):
            for step in (length * direction, -length * direction):
                if move := self._search.attempt(self._point, step, trust_slopes=False):
                    return move.point
        return None


def explain_stall(
    search: Search, point: Point, scale: Tensor, probes: Probes, drift: Tensor | None
) -> Verdict:
    """Why steps no longer help. `drift` is the last step, if whole steps kept going one way."""
    objective = search.objective
    if names := unbounded_names(search, point, scale):
        return Verdict(Status.UNBOUNDED, names)
    if drift is not None:
        changes = search.changes(point, drift)
        largest = max(changes.values())
        return Verdict(Status.DIVERGING, tuple(n for n, c in changes.items() if c >= largest / 10))

    root = scale.sqrt()
    nudge = _nudge(search, point, scale, probes, search.eps**0.25).abs() * -point.gradient.sign()
    bend = point.curvature(nudge)
    ahead, behind = (objective.at(point.position + step) for step in (nudge, -nudge))
    if not (ahead.is_finite and behind.is_finite and bend.isfinite().all()):
        return Verdict(Status.WALL, objective.names_of_largest(point.gradient / root))
    jump = (ahead.gradient - behind.gradient - 2 * bend) / root
    is_rough = jump.abs().max() > math.sqrt(search.negligible)
    names = objective.names_of_largest(jump if is_rough else point.gradient / root)
    # On the way to a limit such as infinite degrees of freedom, rounding error looks like a kink.
    is_far = search.is_constrained & (point.position > 12) & (point.position > search.start + 5)
    far = [n for n in objective.names_where(is_far) if point.values[n].abs().max() > 1e5]
    if runaways := tuple(name for name in names if name in far):
        return Verdict(Status.DIVERGING, runaways)
    return Verdict(Status.KINK if is_rough else Status.ROUNDING, names)


def unbounded_names(search: Search, point: Point, scale: Tensor) -> tuple[str, ...]:
    """Variables that have run far towards an edge, where the density is still changing fast."""
    position, gradient = point.position, point.gradient
    is_pushed = (position.abs() > 9) & (gradient * position.sign() < -1e-3)
    is_lost = (position.abs() > search.edge - 5) & (scale > 1e-3)
    has_run = (position - search.start).abs() > 5
    return search.objective.names_where(search.is_constrained & has_run & (is_pushed | is_lost))


def _nudge(search: Search, point: Point, scale: Tensor, probes: Probes, size: float) -> Tensor:
    """A random step of about `size` standard deviations, which still changes every coordinate."""
    magnitude = point.position.abs()
    length = size * torch.minimum(scale.rsqrt(), 1 + magnitude)
    return probes.kept(0) * torch.maximum(length, 8 * search.eps * magnitude)


def _only(like: Tensor, part: slice) -> Tensor:
    mask = torch.zeros_like(like)
    mask[part] = True
    return mask
