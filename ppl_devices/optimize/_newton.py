"""Maximising a log density by preconditioned, truncated Newton steps in a trust region."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ppl_devices.optimize._conjugate import ConjugateGradients, Stop
from ppl_devices.optimize._orthant import (
    OrthantSearch,
    bounded_newton_step,
    kinks_at_zero,
    starts_on_kink,
)
from ppl_devices.optimize._search import LARGEST_LOG_STEP, Move, Search
from ppl_devices.optimize.derivatives import Operator
from ppl_devices.optimize.objective import Objective, Point
from ppl_devices.optimize.scaling import Probes, equilibrate
from ppl_devices.optimize.verdict import (
    Inspection,
    Status,
    Verdict,
    explain_stall,
    unbounded_names,
)

_PATIENCE = 6
_MOST_ROUNDS = 12  # Of quasi-Newton steps, each followed by a test of the result.


class Newton:
    """One climb. `point` is the best so far, and `steps` includes those of earlier climbs."""

    def __init__(self, objective: Objective, point: Point, tol: float, steps: int = 0) -> None:
        start = point.position
        self._objective = objective
        self._search = Search(objective, start, tol)
        self._probes = Probes(start)
        self.point, self.steps, self.negligible = point, steps, self._search.negligible
        self._scale = torch.ones_like(start)
        self._is_dead = torch.zeros_like(start, dtype=torch.bool)
        self._last_step = torch.zeros_like(start)
        self._radius, self._forcing = math.nan, 0.1
        self._longest_solve = self._saddle_retries = 0
        self._setbacks = 0  # Steps that were refused or cut to less than half, as kinks cause.
        self._kinks: OrthantSearch | None = None
        self._has_sought_kinks = False
        self._patience_for_setbacks = 10
        self._progress = _Progress(self._search)

    def climb(self, max_steps: int, report: Callable[[float], None]) -> Verdict:
        while self.steps < max_steps:
            verdict = self.step()
            report(-self.point.loss)
            if verdict is None and self._setbacks >= self._patience_for_setbacks:
                self._patience_for_setbacks *= 2
                stall = explain_stall(self._search, self.point, self._scale, self._probes, None)
                verdict = stall if stall.status is Status.KINK else None
            if verdict is not None:
                return (
                    self._cross_kinks(verdict, report) if verdict.status is Status.KINK else verdict
                )
        return self.give_up(Status.OUT_OF_STEPS)

    def fit_unconstrained(self) -> None:
        """Roughly, with the constrained coordinates held."""
        is_held = self._search.is_constrained
        for _ in range(_PATIENCE):
            self._rescale()
            point, no_sides = self.point, torch.zeros_like(self._scale)
            step = bounded_newton_step(
                point.curvature, point.position, point.gradient, self._scale, is_held, no_sides
            )
            move = self._search.backtrack(point, step) if step.any() else None
            if move is None:
                return
            self.point = move.point
            if move.gain < 0.1:
                return

    def shaken(self) -> Tensor | None:
        """A second start, if whole variables have sat where they began, with no slope at all.

        That is usually symmetry, and derivatives need not show the way out: take a product of
        three factors, or a ReLU network, at zero.
        """
        position = self.point.position
        has_stirred = (position != self._search.start) | (self.point.gradient != 0)
        stirred = self._objective.names_where(has_stirred)
        idle = [part for name, part in self._objective.blocks.items() if name not in stirred]
        if all(part.start == part.stop for part in idle):
            return None
        shake = 0.1 * self._probes.draw() * torch.minimum(self._scale.rsqrt(), 1 + position.abs())
        position = position.clone()
        for part in idle:
            position[part] += shake[part]
        return position

    def step(self) -> Verdict | None:
        """Move to a better point, or say why the search is over."""
        self.steps += 1
        is_on_kink = self.point.position is self._search.start and not self._has_sought_kinks
        is_on_kink = is_on_kink and starts_on_kink(self._search, self.point)
        self._rescale()
        if self._kinks is not None or (is_on_kink and self._finds_kinks()):
            return self._step_among_kinks()
        verdict = self._step_smoothly()
        is_stuck = verdict is not None and verdict.status is Status.KINK
        if (is_stuck or (verdict is None and self._setbacks >= 3)) and self._finds_kinks():
            return None
        return verdict

    def _finds_kinks(self) -> bool:
        """Look for kinks at zero, once."""
        if not self._has_sought_kinks:
            self._has_sought_kinks = True
            kinks = kinks_at_zero(self._search, self.point, self._scale)
            self._kinks = OrthantSearch(self._search, kinks, self._scale) if kinks.any() else None
        return self._kinks is not None

    def _step_among_kinks(self) -> Verdict | None:
        before, kinks = self.point.position, self._kinks
        assert kinks is not None
        self.point, verdict = kinks.step(self.point, self._scale)
        self._last_step = self.point.position - before
        if self._has_run_away():
            return self.give_up(Status.DIVERGING)
        if verdict is None:
            return None
        if not verdict.on_kink:  # The point is off every kink, so it can be judged as any other.
            self._kinks, self._progress = None, _Progress(self._search)
            return None
        if verdict.status is Status.CONVERGED:
            return self._judge_smooth_part(verdict, kinks.is_kinked)
        return Verdict(verdict.status, verdict.on_kink)

    def _judge_smooth_part(self, converged: Verdict, is_kinked: Tensor) -> Verdict | None:
        """Zero is also a subgradient on a saddle or a plateau. `None` after a move off one."""
        found: Verdict | Point = converged
        if not is_kinked.all():
            search, point = self._search, self.point
            # With separable data, steps go on until the derivatives are about to underflow.
            has_faded = self._scale * (1 + point.position**2) < search.eps**3
            is_dead = self._is_dead | (has_faded & ~search.is_constrained)
            inspection = Inspection(search, point, self._scale, is_dead, self._probes, is_kinked)
            found = inspection.judge(self._longest_solve)
        if isinstance(found, Point):
            self.point = found
            return None
        if found.status is Status.KINK:
            found = converged
        if found.status is not Status.CONVERGED:
            return found
        edges = self._objective.names_where(self._is_at_edge())
        edges = tuple(dict.fromkeys(edges + found.at_boundary))
        names = dict.fromkeys(name for name in converged.names + found.names if name not in edges)
        return converged._replace(names=tuple(names), at_boundary=edges)

    def _cross_kinks(self, stall: Verdict, report: Callable[[float], None]) -> Verdict:
        """Go on by quasi-Newton steps. The first start may lead those to a higher hill."""
        # Imported here, since SciPy's optimisers are slow to import and seldom needed.
        from ppl_devices.optimize._kinks import MOST_DENSE_COORDINATES, KinkSearch

        search, stalled = self._search, self.point
        kinks = KinkSearch(search, stalled, report)
        try:
            kinks.run_lbfgs(search.start)
            if unbounded_names(search, kinks.point, self._scale):
                kinks.point = stalled
            kinks.run_lbfgs(kinks.point.position)
            idle_rounds = 0
            for _ in range(_MOST_ROUNDS if search.start.numel() <= MOST_DENSE_COORDINATES else 0):
                before = kinks.point.loss
                kinks.run_bfgs()
                self.point = kinks.point
                self._rescale()
                if (jumps := kinks.kinks_if_highest(self._scale)) is None:
                    idle_rounds += before - kinks.point.loss < search.negligible
                    if idle_rounds == 3:
                        break
                    continue
                on_kink = self._objective.names_of_largest(jumps) if jumps.any() else ()
                converged = Verdict(Status.CONVERGED, on_kink=on_kink)
                if verdict := self._judge_smooth_part(converged, jumps > 0):
                    return verdict
                kinks.point = self.point
        finally:
            self.point = kinks.point
        names = unbounded_names(search, self.point, self._scale)
        return Verdict(Status.UNBOUNDED, names) if names else stall

    def _is_at_edge(self) -> Tensor:
        # Towards a constraint's edge, the curvature vanishes with the slope.
        is_far = self._search.is_constrained & (self.point.position.abs() > 7)
        return is_far & ((self._scale < 1e-3) | self._is_dead)

    def _step_smoothly(self) -> Verdict | None:
        search, point = self._search, self.point
        solver = ConjugateGradients(self._damped_hessian(), -point.gradient, self._scale)
        if not self._radius > 0:
            self._radius = max(10 * solver.target_norm, 1.0)
        is_exact, loose = self._exactness(), self._forcing * solver.target_norm
        solver.advance(lambda s: s.residual_norm <= loose or is_exact(s), self._radius)
        if solver.target_norm**2 <= search.negligible and self._is_small(solver.best):
            # A loose solve misses the directions of least curvature, where the error is largest.
            solver.advance(is_exact)
            found = self._inspect(solver)
            if isinstance(found, Verdict):
                return found
            if found is not None:
                self.point, self._radius, self._forcing = found, math.nan, 0.1
                self._progress = _Progress(search)
                return None
        self._longest_solve = max(self._longest_solve, solver.iterations)

        move, is_newton = self._move(solver)
        if move is None:
            return self._explain_stall(solver, None)
        self._setbacks += move.fraction < 0.5
        self._forcing = _next_forcing(solver, move, self._scale) if is_newton else 0.1
        self._last_step = move.point.position - point.position
        self.point = move.point
        self._progress.record(point, move, is_newton)
        if self._has_run_away():
            return self.give_up(Status.DIVERGING)
        if self._progress.is_stalled:
            drift = self._last_step if self._progress.is_drifting(self.point) else None
            return self._explain_stall(solver, drift)
        return None

    def _damped_hessian(self) -> Operator:
        """Keeps scales that hardly matter from swinging about while the rest has more to gain.

        Their curvature is tiny and of either sign, and would end every solve early. This also
        adds the damping to the preconditioner.
        """
        point, search = self.point, self._search
        if not self._objective.constrained:
            return point.curvature
        gain = torch.dot(point.gradient, point.gradient / self._scale).item()
        floor = min(0.3 * gain, 0.01) if gain > search.negligible else 0.0
        damping = (floor - self._scale).clamp(min=0) * search.is_constrained
        self._scale = self._scale + damping
        return lambda vector: torch.addcmul(point.curvature(vector), damping, vector)

    def _explain_stall(self, solver: ConjugateGradients, drift: Tensor | None) -> Verdict:
        search, point = self._search, self.point
        verdict = explain_stall(search, point, self._scale, self._probes, drift)
        # Many scales near zero, as in a horseshoe, leave the Hessian too singular for an exact
        # solve. Their logarithms keep moving, although the density and the values have settled.
        # With no curvature there, their part of the Newton step is rounding error.
        is_at_edge = self._is_at_edge()
        is_settled = solver.target_norm**2 < search.negligible / 100 and all(
            search.size(point, step) <= max(search.tol, 1e-3)
            for step in (solver.best.masked_fill(is_at_edge, 0.0), self._last_step)
        )
        is_smooth = verdict.status in (Status.ROUNDING, Status.DIVERGING)
        if is_settled and is_smooth and (edges := self._objective.names_where(is_at_edge)):
            return Verdict(Status.CONVERGED, at_boundary=edges)
        return verdict

    def give_up(self, status: Status) -> Verdict:
        if status is Status.INTERRUPTED:
            return Verdict(status)
        if names := unbounded_names(self._search, self.point, self._scale):
            return Verdict(Status.UNBOUNDED, names)
        moving = self._last_step if self._last_step.any() else self.point.gradient
        return Verdict(status, self._objective.names_of_largest(moving))

    def _rescale(self) -> None:
        scale = equilibrate(self.point.sketch, self._scale, self._probes)
        slope = self.point.gradient.abs()
        if self._objective.constrained:
            floor = slope * self._search.is_constrained / LARGEST_LOG_STEP
            scale = torch.maximum(scale, floor)
        scale = torch.where(scale > 0, scale, slope)
        self._is_dead = scale == 0
        self._scale = scale.masked_fill(self._is_dead, 1.0)

    def _exactness(self) -> Callable[[ConjugateGradients], bool]:
        """The test of a solve that is good to `tol` up to a condition number of 1 / sqrt(eps)."""
        margin = 10 * math.sqrt(self._search.eps)
        largest = margin * self._search.tol
        in_units = largest * math.sqrt(self._scale.sum().item())
        in_deviations = margin * math.sqrt(self._search.negligible * self._scale.numel())
        norm = min(in_units, in_deviations)
        return lambda s: s.residual_norm <= norm and bool(s.scaled_residual.abs().max() <= largest)

    def _is_small(self, step: Tensor) -> bool:
        if -torch.dot(self.point.gradient, step) > self._search.negligible:
            return False
        return self._search.size(self.point, step) <= self._search.tol

    def _inspect(self, solver: ConjugateGradients) -> Verdict | Point | None:
        """Judge a point after an exact solve. `None` means that it needs another step."""
        search, point = self._search, self.point
        step = solver.solution if solver.stop is Stop.SOLVED else solver.best
        if solver.stop is Stop.LIMIT or not self._is_small(step):
            return None
        edges = self._edges(step)
        if edges is None:
            return None
        inspection = Inspection(search, point, self._scale, self._is_dead, self._probes)
        if solver.stop is Stop.NO_CURVATURE:
            # Along a ridge of equal maxima, the gradient is rounding error that no step removes.
            is_level = abs(solver.curvature) < inspection.weak_curvature
            if not (is_level and solver.best_norm <= 10 * inspection.gradient_noise):
                return None
        # Steps that only halve may be closing in on a point of inflection, so look beyond it.
        size = step.abs().masked_fill(step.abs() > math.sqrt(search.negligible), 0.0)
        is_slow = (step / self._last_step > 0.2) & (size > size.max() / 3 + search.tol / 100)
        is_slow &= step.abs() < self._last_step.abs()
        if is_slow.any() and (beyond := inspection.escape(step * is_slow)):
            return beyond
        verdict = inspection.judge(max(self._longest_solve, solver.iterations))
        if isinstance(verdict, Point):
            return verdict
        if verdict.status is Status.SADDLE and self._saddle_retries < 3 and step.any():
            self._saddle_retries += 1
            return None
        if verdict.status is not Status.CONVERGED:
            return verdict
        if verdict.names and self._progress.has_crept and not (edges or verdict.at_boundary):
            return Verdict(Status.DIVERGING, verdict.names)
        if step.any() and (move := search.attempt(point, step)):
            self.point = move.point
        found = {*edges, *verdict.at_boundary}
        return Verdict(
            Status.CONVERGED,
            tuple(name for name in verdict.names if name not in found),
            tuple(name for name in self._objective.blocks if name in found),
        )

    def _edges(self, step: Tensor) -> tuple[str, ...] | None:
        """The variables at a constraint's edge, or `None` if another step is needed to tell.

        Towards an edge, Newton steps keep their length while the values stop changing.
        """
        is_moving = self._search.is_constrained & (step.abs() > math.sqrt(self._search.negligible))
        is_steady = step / self._last_step > 0.2
        is_out = self.point.position.abs() > self._search.edge
        names = self._objective.names_where(is_moving)
        sure = self._objective.names_where(is_moving & (is_steady | is_out))
        return names if names == sure else None

    def _move(self, solver: ConjugateGradients) -> tuple[Move | None, bool]:
        """The move, and whether it was a whole Newton step."""
        search, point = self._search, self.point
        is_solved = solver.stop is Stop.SOLVED
        if not is_solved and solver.stop is not Stop.LIMIT:
            # Once the residual has fallen this far, what is left of it may be rounding error.
            is_solved = solver.best_norm < 1e-4 * solver.target_norm
            if not is_solved:
                radius = max(self._radius, 1.5 * solver.solution_norm)
                is_curved = abs(solver.curvature) > math.sqrt(search.eps)
                move = search.attempt(point, solver.extended_to(radius), trust_slopes=is_curved)
                self._radius = radius * (4 if move else 0.25)
                if move:
                    return move, False
                self._setbacks += 1
        step = solver.solution if solver.stop in (Stop.SOLVED, Stop.LIMIT) else solver.best
        if not step.any() and solver.iterations:
            step = solver.solution
        if not step.any():
            if solver.target_norm == 0:
                return None, False
            step = solver.extended_to(self._radius)
        move = search.backtrack(point, step)
        if move is None:
            return search.backtrack(point, -point.gradient / self._scale), False
        length = move.fraction * (step * self._scale.sqrt()).norm().item()
        if move.fraction < 1:
            self._radius = max(2 * length, min(self._radius, length / move.fraction) / 10)
        elif is_solved:
            self._radius = max(self._radius, 4 * length)
        return move, is_solved and move.fraction == 1

    def _has_run_away(self) -> bool:
        largest = torch.finfo(self._scale.dtype).max
        size = self.point.position.abs()
        is_far_out = self._search.is_constrained & (size > max(math.log(largest) / 5, 30))
        return bool((is_far_out | (size > max(largest ** (1 / 6), 1e15))).any())


class _Progress:
    """Counts steps that neither raise the density nor bring the Newton step down."""

    def __init__(self, search: Search) -> None:
        self._search = search
        self._anchor = search.start
        self._idle = self._idle_newton = self._creeping = 0
        self._reference_size, self._last_size, self._gain = math.inf, math.inf, math.inf
        # Whether whole steps have kept their length while the density levelled off.
        self.has_crept = False

    @property
    def is_stalled(self) -> bool:
        return self._idle >= _PATIENCE

    def is_drifting(self, point: Point) -> bool:
        travelled = self._search.size(point, self._anchor - point.position)
        return self._idle_newton >= _PATIENCE // 2 and travelled > 2.5 * self._last_size

    def record(self, before: Point, move: Move, is_newton: bool) -> None:
        search = self._search
        size = math.inf
        if is_newton and move.gain < 1e3 * search.negligible:
            size = search.size(before, move.point.position - before.position)
            is_steady = size > max(0.85 * self._last_size, 100 * search.tol)
            self._creeping = self._creeping + 1 if is_steady else 0
            self.has_crept |= self._creeping >= 4
            self._last_size = size
        enough = search.negligible * (1e-4 if move.fraction == 1 else 1.0)
        is_shrinking = size < 0.75 * self._reference_size
        is_growing = move.gain > 2 * self._gain and move.fraction == 1 and not is_newton
        if move.gain > enough or is_shrinking or is_growing or self._gain == math.inf:
            self._idle = self._idle_newton = 0
            self._anchor, self._gain = move.point.position, move.gain
            if is_shrinking or move.gain > enough:
                self._reference_size = size
        else:
            self._idle += 1
            self._idle_newton += is_newton


def _next_forcing(solver: ConjugateGradients, move: Move, scale: Tensor) -> float:
    """Solve as accurately as the quadratic model predicted (Eisenstat and Walker, 1996)."""
    mismatch = ((move.point.gradient + solver.residual) / scale.sqrt()).norm().item()
    return min(0.1, mismatch / solver.target_norm) if solver.target_norm else 0.1
