"""Minimising a marginal loss over a few coordinates, from evaluations that are slow and noisy.

The loss has two parts. The profile is the joint loss at the conditional mode, and its Hessian is
known. Of the other part, half a log determinant, only the gradient is known. Fixed-point steps
first bring the scales near their optimum. Newton steps follow, with the determinant's Hessian
measured by differences after a long step, and updated by BFGS after a short one.
"""

import contextlib
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ppl_devices.optimize.verdict import Status

# No quadratic model of a log scale holds further than this, and below its optimum lies a plateau.
_LONGEST_STEP = 1.2
# On the way to an edge the loss is `c * exp(x)` or `c * exp(2 * x)`, so Newton's steps do not
# shrink below this length, as they do near an optimum.
_DRIFTING_STEP = 0.2
_EDGE_STEP, _LEVEL_SLOPE = 4.0, 1e-7
# A coordinate stops on its way to a pole of its prior once the data pull on it less than this.
_LEVEL_SLOPE_AT_POLE = 1e-5
_MOST_UNCONSTRAINED_MEASURED = 8
_MOST_FIXED_POINT_STEPS = 15
_FEWEST_FOR_AVERAGE_INFORMATION = 1000  # With fewer effects, differences cost little.
# How far a coordinate may move before its curvature is measured again.
_STALE_DISTANCE = 0.3


class Undefined(Exception):
    """The marginal loss has no value at a point. The message says why."""


class Estimate(NamedTuple):
    """The marginal loss at `position`. Only `inner` and `sensitivity` are on the device.

    Attributes:
        inner: the conditional mode of the integrated coordinates.
        sensitivity: its derivative by `position`.
        losses: one for each replicate of the probes, as are `determinant_gradients`.
        prior_gradient: for a constrained coordinate, the part of the gradient due to its own prior.
        conditional_curvature: the Hessian's diagonal while `inner` is held.
    """

    position: Tensor
    inner: Tensor
    sensitivity: Tensor
    losses: Tensor
    profile_gradient: Tensor
    determinant_gradients: Tensor
    prior_gradient: Tensor
    profile_hessian: Tensor
    conditional_curvature: Tensor

    @property
    def loss(self) -> float:
        return self.losses.mean().item()

    @property
    def determinant_gradient(self) -> Tensor:
        return self.determinant_gradients.mean(0)

    @property
    def gradient(self) -> Tensor:
        return self.profile_gradient + self.determinant_gradient

    @property
    def loss_error(self) -> float:
        """The Monte Carlo error, or zero if there is none beyond rounding."""
        error = (self.losses.var() / len(self.losses)).sqrt().item() if len(self.losses) > 1 else 0
        return error if error > 1e-7 else 0.0

    @property
    def sums_of_squares(self) -> Tensor:
        """If a coordinate is a log scale, the sum of the squares of its standardised effects."""
        is_non_centred = (self.determinant_gradient > 0.5) & (self.profile_gradient < 0)
        centred = self.conditional_curvature.abs() / 2
        return torch.where(is_non_centred, -self.profile_gradient, centred)

    def inner_near(self, position: Tensor) -> Tensor:
        return self.inner + self.sensitivity @ (position - self.position).to(self.inner.device)


# The estimate at a position, with a guess at the conditional mode.
Evaluate = Callable[[Tensor, Tensor], Estimate]


def determinant_column(
    evaluate: Evaluate, point: Estimate, index: int, length: float, *, is_central: bool = False
) -> Tensor:
    """A column of the determinant's Hessian, by a difference of its gradients."""

    def slope(offset: float) -> Tensor:
        position = point.position.clone()
        position[index] += offset
        return evaluate(position, point.inner_near(position)).determinant_gradient

    if is_central:
        return (slope(length) - slope(-length)) / (2 * length)
    return (slope(length) - point.determinant_gradient) / length


def difference_lengths(point: Estimate, is_constrained: Tensor) -> Tensor:
    """Steps for finite differences that suit a log scale, and a coefficient in any units."""
    own = 0.1 * point.conditional_curvature.abs().rsqrt()
    return torch.where(is_constrained, 0.01, torch.minimum(own, 0.01 * (1 + point.position.abs())))


class OuterSearch:
    """Newton steps.

    Attributes:
        point: the best so far.
        at_pole: the coordinates that are held near an edge where their prior is infinite.
    """

    def __init__(self, point: Estimate, is_constrained: Tensor, max_steps: int) -> None:
        self.point, self.steps, self._max_steps = point, 0, max_steps
        self._start, self._is_constrained = point.position, is_constrained
        self._is_log_scale = torch.zeros_like(is_constrained)
        self.at_pole = torch.zeros_like(is_constrained)
        self._has_levelled = torch.zeros_like(is_constrained)
        self.last_step = torch.zeros_like(point.position)
        self._determinant_hessian = torch.zeros_like(point.profile_hessian)
        self._measured_at = torch.full_like(point.position, math.inf)

    @property
    def at_edge(self) -> Tensor:
        """The coordinates that are held, having come as near to an edge as matters."""
        return self._has_levelled | self.at_pole

    def approach(self, evaluate: Evaluate, report: Callable[[float], None]) -> None:
        """MacKay's (1992) update: a variance is a sum of squares over its degrees of freedom.

        It needs no second derivative of the determinant, and does not overshoot onto the plateau.
        For a constrained coordinate that is not a log scale, it is still a step downhill.
        """
        while self.steps < min(self._max_steps, _MOST_FIXED_POINT_STEPS):
            point = self.point
            ratio = (1 + point.gradient / point.sums_of_squares).nan_to_num(1.0).clamp(0.01, 100)
            scales = -ratio.log() / 2 * (self._is_constrained & ~self.at_edge)
            if not (scales.abs() > 0.15).any():
                return
            self.steps += 1
            if not self._move(evaluate, scales + self._step(is_held=self._is_constrained)):
                return
            report(-self.point.loss)

    def run(
        self,
        evaluate: Evaluate,
        is_small: Callable[[Tensor], bool] | None,
        report: Callable[[float], None],
    ) -> Status:
        """Go on until a step `is_small`. Without that test, stop near the optimum, off any edge."""
        origin = self.point.position
        while True:
            self._measure_curvature(evaluate, ~(self._is_fresh(self.point) | self.at_edge))
            step, gradient = self._step(), self.point.gradient
            is_drifting = (
                self._is_constrained & (step.abs() > _DRIFTING_STEP) & (gradient.abs() < 0.02)
            )
            curvatures = self._hessian().diagonal()
            is_drifting &= (step * gradient < 0) & (curvatures > 0) & (curvatures < 0.1)
            if is_drifting.any():
                step = self._step(is_held=is_drifting)
            distance = math.sqrt(abs(gradient @ step))  # In standard errors.
            is_near = distance < 0.3 and not (step.abs() > self._limits() / 10).any()
            # Towards infinity, as with separable data, steps keep their length as the slope fades.
            is_steady = (step / self.last_step).nan_to_num(posinf=0.0) > 0.7
            is_steady &= ~self._is_constrained & (
                step.abs() > 0.01 * (1 + self.point.position.abs())
            )
            if (is_steady & (curvatures * step**2).abs().lt(1e-9) & is_near).any():
                return Status.DIVERGING
            is_near = is_near and not is_steady.any()
            if is_small is None:
                if is_near:
                    return Status.CONVERGED
            elif is_drifting.any() and is_near:
                step = step - _EDGE_STEP * gradient.sign() * is_drifting
                self._has_levelled |= is_drifting & (
                    gradient.abs() < _LEVEL_SLOPE * math.e**_EDGE_STEP
                )
            elif is_near and (distance < self._resolution() or is_small(step)):
                return Status.CONVERGED
            if self.steps >= self._max_steps:
                return Status.OUT_OF_STEPS
            self.steps += 1
            if not self._move(evaluate, step):
                if distance < 0.01 and is_small is not None:  # What is left is lost in rounding.
                    self._has_levelled |= is_drifting
                    return Status.CONVERGED
                self._measure_curvature(evaluate, ~self.at_edge)
                if not self._move(evaluate, self._step()):
                    return (
                        Status.UNBOUNDED if self._has_run_away(self._start, 9) else Status.ROUNDING
                    )
            report(-self.point.loss)
            if self._has_run_away(origin, 15):
                return Status.UNBOUNDED

    def shifts(self) -> Tensor:
        """For each replicate of the probes, how far it alone would move the optimum."""
        deviations = self.point.determinant_gradients - self.point.determinant_gradient
        free, shifts = ~self.at_edge, torch.zeros_like(deviations)
        shifts[:, free] = -deviations[:, free] @ _inverse(self._hessian()[free][:, free])[0]
        return shifts

    def level_direction(self) -> Tensor | None:
        """A direction in which the loss has no curvature, so that the optimum is not unique."""
        free, direction = ~self.at_edge, torch.zeros_like(self.last_step)
        hessian = self._hessian()[free][:, free]
        weights = hessian.diagonal().abs().rsqrt().nan_to_num(posinf=1.0)
        values, vectors = torch.linalg.eigh(hessian * weights * weights[:, None])
        if not len(values) or values[0] > 1e-10:
            return None
        direction[free] = vectors[:, 0]
        return direction

    def _has_run_away(self, origin: Tensor, distance: float) -> bool:
        """Whether a coordinate has gone this far towards an edge, where the loss still falls."""
        moved = (self.point.position - origin) * (self._is_constrained & ~self.at_edge)
        return bool(((moved.abs() > distance) & (self.point.gradient * moved.sign() < -0.02)).any())

    def _resolution(self) -> float:
        """In standard errors, the step that is not worth taking, given the Monte Carlo error."""
        if not self.point.loss_error:
            return 1e-7
        deviations = self.point.determinant_gradients - self.point.determinant_gradient
        error = (deviations * self.shifts()).sum().abs().sqrt().item() / len(deviations)
        return min(max(error / 3, 0.003), 0.05)

    def _hessian(self) -> Tensor:
        return self.point.profile_hessian + self._determinant_hessian

    def _influence(self) -> Tensor:
        """How much the determinant changes over one conditional standard deviation."""
        point = self.point
        return (point.determinant_gradient * point.conditional_curvature.abs().rsqrt()).abs()

    def _limits(self) -> Tensor:
        """The longest step for each coordinate.

        An unconstrained one has a limit if it changes the determinant, since it may be a log scale.
        """
        point = self.point
        own = (3 * point.conditional_curvature.abs().rsqrt()).nan_to_num(posinf=0.0)
        loose = torch.maximum(own, point.position.abs() / 2).clamp(min=_LONGEST_STEP)
        loose = torch.where(self._influence() > 1e-4, loose, math.inf)
        loose = loose.masked_fill(point.profile_hessian.diagonal() <= 0, _LONGEST_STEP)
        return loose.masked_fill(self._is_constrained, _LONGEST_STEP)

    def _is_fresh(self, point: Estimate) -> Tensor:
        return (point.position - self._measured_at).abs() <= _STALE_DISTANCE

    def _measure_curvature(self, evaluate: Evaluate, wanted: Tensor) -> None:
        point = self.point
        influence = self._influence().nan_to_num().masked_fill(self._is_constrained, 0.0)
        matters = influence > 0.1
        matters[influence.argsort(descending=True)[_MOST_UNCONSTRAINED_MEASURED:]] = False
        matters |= self._is_constrained | (point.profile_hessian.diagonal() <= 0)
        if len(point.inner) >= _FEWEST_FOR_AVERAGE_INFORMATION:
            wanted = wanted & ~self._use_average_information(evaluate, wanted)
        lengths = difference_lengths(point, self._is_constrained)
        for index in (wanted & matters).nonzero()[:, 0].tolist():
            try:
                column = determinant_column(evaluate, point, index, lengths[index].item())
            except Undefined:
                continue
            self._determinant_hessian[index], self._determinant_hessian[:, index] = column, column
            self._measured_at[index] = point.position[index]

    def _use_average_information(self, evaluate: Evaluate, wanted: Tensor) -> Tensor:
        """Take the curvature of log scales from the profile alone (Gilmour and others, 1995).

        One difference along all candidates shows which are log scales. Returns those it has served.
        """
        point, squares = self.point, self.point.sums_of_squares
        guess = squares.diag() - point.profile_hessian / 2
        curvatures = (point.profile_hessian + guess).diagonal()
        served = wanted & self._is_constrained & (squares > 4) & (curvatures > 1)
        if (untried := served & ~self._is_log_scale).sum() > 2:
            # Alternating signs, since moving all scales together only changes the units.
            step = torch.where(untried, (-1) ** untried.cumsum(0) * curvatures.rsqrt(), 0.0)
            step *= 0.01 / step.abs().max()
            with contextlib.suppress(Undefined):
                moved = evaluate(point.position + step, point.inner_near(point.position + step))
                error = moved.determinant_gradient - point.determinant_gradient - guess @ step
                # Away from the optimum the two curvatures differ, and the guess is the better one.
                allowed = (0.3 * curvatures + 4 * point.gradient.abs()) * step.abs()
                self._is_log_scale |= untried & (error.abs() < allowed)
        served &= self._is_log_scale
        self._determinant_hessian = guess.where(served.outer(served), self._determinant_hessian)
        self._measured_at[served] = point.position[served]
        return served

    def _step(self, is_held: Tensor | None = None) -> Tensor:
        """Newton's step, with the curvatures made positive and each coordinate within its limit."""
        gradient, limits = self.point.gradient, self._limits()
        free = ~self.at_edge if is_held is None else ~(self.at_edge | is_held)
        inverse, escape = _inverse(self._hessian()[free][:, free])
        step, slope, limit = torch.zeros_like(gradient), gradient[free], limits[free]
        newton = -inverse @ slope
        if escape is not None and slope @ newton > -1e-8:  # A saddle, as at a symmetric start.
            newton = newton + escape * (-1 if slope @ escape > 0 else 1)
        bounded, is_bound = newton, torch.zeros_like(newton, dtype=torch.bool)
        while (excess := (bounded.abs() / limit).masked_fill(is_bound, 0.0)).gt(1).any():
            is_bound[excess.argmax()] = True
            change = (bounded.clamp(-limit, limit) - newton)[is_bound]
            pull = torch.linalg.solve(inverse[is_bound][:, is_bound], change)
            bounded = newton + inverse[:, is_bound] @ pull
            bounded[is_bound] = bounded[is_bound].sign() * limit[is_bound]
        if is_bound.any() and slope @ bounded >= 0:
            bounded = newton / (newton.abs() / limit).max()
        step[free] = bounded
        return step

    def _move(self, evaluate: Evaluate, step: Tensor) -> bool:
        point = self.point
        for fraction in (1, 0.4, 0.1, 0.02, 2e-3, 1e-4):
            position = point.position + fraction * step
            # Far from here, a straight line misses the conditional mode by more than it gains.
            is_short = (fraction * step)[self._is_constrained].abs().lt(0.5).all()
            try:
                trial = evaluate(position, point.inner_near(position) if is_short else point.inner)
            except Undefined:
                continue
            # Differences of the loss are lost in noise long before slopes are, so integrate those.
            noise = 1 + 5 * point.loss_error if point.loss_error else 1e-10 * (10 + abs(point.loss))
            gain = point.loss - trial.loss
            if abs(gain) <= noise:
                gain = -((point.gradient + trial.gradient) @ step).item()
            if gain > 0:
                self._update_hessian(trial)
                self._update_poles(trial)
                if fraction < 1:
                    self._measured_at[(fraction * step).abs() > _STALE_DISTANCE / 10] = math.inf
                self.point, self.last_step = trial, fraction * step
                return True
        return False

    def _update_poles(self, trial: Estimate) -> None:
        """At a pole, the prior's slope lasts over a long step outwards, and no other is left."""
        step, prior = trial.position - self.point.position, trial.prior_gradient
        is_outwards = (step * trial.position.sign() > 0.4) & (prior * step.sign() < -0.02)
        self.at_pole |= is_outwards & (prior / self.point.prior_gradient > 0.8)
        self.at_pole &= (trial.gradient - prior).abs() < _LEVEL_SLOPE_AT_POLE

    def _update_hessian(self, trial: Estimate) -> None:
        """BFGS on the sum of the two Hessians, which changes far more slowly than either one."""
        point, is_fresh = self.point, self._is_fresh(trial)
        self._determinant_hessian += (
            point.profile_hessian - trial.profile_hessian
        ) * is_fresh.outer(is_fresh)
        step, change = trial.position - point.position, trial.gradient - point.gradient
        expected = (trial.profile_hessian + self._determinant_hessian) @ step
        is_short = (is_fresh | ~self._is_constrained | (step == 0)).all()
        if is_short and 0 < expected @ step / 10 < change @ step < 10 * expected @ step:
            self._determinant_hessian += change.outer(change) / (change @ step)
            self._determinant_hessian -= expected.outer(expected) / (expected @ step)


def _inverse(hessian: Tensor) -> tuple[Tensor, Tensor | None]:
    """The inverse with eigenvalues made positive, and a direction of negative curvature if any."""
    weights = hessian.diagonal().abs().rsqrt().nan_to_num(posinf=1.0)
    values, vectors = torch.linalg.eigh(hessian * weights * weights[:, None])
    vectors = vectors * weights[:, None]
    escape = vectors[:, 0] if len(values) and values[0] < -0.05 else None
    positive = torch.where(values > 0, values, -values / 2).clamp(min=1e-11)
    return (vectors / positive) @ vectors.T, escape
