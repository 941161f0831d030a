"""The whole search for a maximum: one climb, and more if the first ends in a doubtful place."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ppl_devices.optimize._newton import Newton
from ppl_devices.optimize.objective import Objective, OutOfEvaluations, Point
from ppl_devices.optimize.verdict import Status, Verdict

# How far beyond its start, in logarithms or logits, each retry puts what has run to an edge.
_RETREATS = (2.0, 5.0)


class Optimum(NamedTuple):
    """The best point found. `unbounded` names what ran off to an infinite density in any climb."""

    position: Tensor
    log_prob: float
    verdict: Verdict
    steps: int
    unbounded: tuple[str, ...]


class _End(NamedTuple):
    point: Point
    verdict: Verdict


def maximize(
    objective: Objective,
    start: Tensor,
    *,
    tol: float,
    max_steps: int,
    report: Callable[[float], None] = lambda log_prob: None,
) -> Optimum:
    """Climb from `start`, where the density and its gradient must be finite."""
    newton = Newton(objective, objective.at(start), tol)
    best: _End | None = None
    verdicts: list[Verdict] = []

    def is_better(new: _End, old: _End) -> bool:
        if old.verdict.status is Status.UNBOUNDED:
            return _beats_unbounded(objective, new, old)
        if new.verdict.status is Status.UNBOUNDED:
            return not _beats_unbounded(objective, old, new)
        return new.point.loss < old.point.loss - newton.negligible

    def climb() -> _End:
        """The better of the best so far and the end of `newton`'s climb."""
        verdicts.append(newton.climb(max_steps, report))
        end = _End(newton.point, verdicts[-1])
        return end if best is None or is_better(end, best) else best

    def restarts_at(position: Tensor) -> bool:
        nonlocal newton
        newton.point.release()
        if newton.steps >= max_steps or not (point := objective.at(position)).is_finite:
            return False
        newton = Newton(objective, point, tol, newton.steps)
        return True

    try:
        best = climb()
        shaken = newton.shaken() if best.verdict.status is Status.CONVERGED else None
        if shaken is not None and restarts_at(shaken):
            best = climb()

        # A scale collapses if it shrinks before the effects that it governs have been fitted.
        at_edge = _at_edge(objective, best, start)
        for retreat in _RETREATS:
            inside = start.masked_fill(start.abs() > 9, 0.0) - retreat * at_edge
            position = torch.where(at_edge != 0, inside, best.point.position)
            if _edge_names(best.verdict) and at_edge.any() and restarts_at(position):
                newton.fit_unconstrained()
                best = climb()
                latest = _at_edge(objective, _End(newton.point, verdicts[-1]), start)
                at_edge = torch.where(at_edge != 0, at_edge, latest)
    except (OutOfEvaluations, KeyboardInterrupt) as stop:
        is_spent = isinstance(stop, OutOfEvaluations)
        verdict = newton.give_up(Status.OUT_OF_EVALUATIONS if is_spent else Status.INTERRUPTED)
        end = _End(newton.point, verdict)
        if best is None or is_better(end, best):
            best = end
        elif not is_spent:
            best = best._replace(verdict=verdict)
    unbounded = next((each.names for each in verdicts if each.status is Status.UNBOUNDED), ())
    return Optimum(best.point.position, -best.point.loss, best.verdict, newton.steps, unbounded)


def _beats_unbounded(objective: Objective, end: _End, unbounded: _End) -> bool:
    """Whether `end` is worth more than a point on the way to an infinite density.

    A local maximum is, unless it has let another scale collapse instead: a horseshoe that can fit
    every row has one with all coefficients at zero.
    """
    is_newly_far = (end.point.position.abs() > 9) & (unbounded.point.position.abs() < 9)
    collapsed = set(objective.names_where(is_newly_far)) & set(end.verdict.at_boundary)
    return end.verdict.status is Status.CONVERGED and not collapsed


def _edge_names(verdict: Verdict) -> tuple[str, ...]:
    return verdict.names if verdict.status is Status.UNBOUNDED else verdict.at_boundary


def _at_edge(objective: Objective, end: _End, start: Tensor) -> Tensor:
    """For each coordinate that has run to an edge, the sign of that edge; zero for the others."""
    position, signs = end.point.position, torch.zeros_like(start)
    has_run = ((position - start).abs() > 5) | (position.abs() > 9)
    for name in _edge_names(end.verdict):
        part = objective.blocks[name]
        signs[part] = position[part].sign() * has_run[part]
    return signs
