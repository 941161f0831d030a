"""`find_map(integrate=...)`: the search, and the curvature of the marginal density at its end."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ppl_devices.core.errors import InvalidValueError, UnsupportedTypeError, quoted
from ppl_devices.core.placement import CPU, Placement, has_float64
from ppl_devices.core.tolerances import same_when_batched
from ppl_devices.inference.mode._marginal import EXACT_ACCURACY, Marginal
from ppl_devices.inference.mode._objective import values_at
from ppl_devices.models.density import Density
from ppl_devices.models.errors import ModelError
from ppl_devices.optimize.determinant import Effort
from ppl_devices.optimize.gaussian import Gaussian
from ppl_devices.optimize.krylov import NotPositive
from ppl_devices.optimize.maximize import Optimum
from ppl_devices.optimize.objective import OutOfEvaluations
from ppl_devices.optimize.outer import (
    Estimate,
    OuterSearch,
    Undefined,
    determinant_column,
    difference_lengths,
)
from ppl_devices.optimize.verdict import Status, Verdict

# The outer coordinates have a dense Hessian, and a column of sensitivities each.
_MOST_OUTER, _MOST_SENSITIVITIES = 2000, 200_000_000
# With this standard error of a log scale, its draws reach ten times the estimate.
WIDEST_NORMAL = 1.2


def checked_names(integrate: object) -> tuple[str, ...]:
    if integrate is None:
        return ()
    names = [integrate] if isinstance(integrate, str) else integrate
    if isinstance(names, list | tuple | set | frozenset) and all(isinstance(n, str) for n in names):
        return tuple(dict.fromkeys(names))
    raise UnsupportedTypeError(
        f'integrate must be the names of variables, as in ["user", "item"]; found {integrate!r}.'
    )


def in_float64(placement: Placement) -> tuple[Placement, str | None]:
    """Float32 cannot carry a log determinant's derivatives. The second value says what changed."""
    if placement.dtype is torch.float64:
        return placement, None
    device = placement.device if has_float64(placement.device) else CPU
    return Placement(device, torch.float64), "integrate= computes in float64"


def check_integrable(density: Density, names: Sequence[str], has_wrong_curvature: bool) -> None:
    latent = [name for name in density.layout.slices if name not in density.param_names]
    if unknown := [name for name in names if name not in latent]:
        is_derived = set(unknown) & set(density.deterministic_names)
        raise InvalidValueError(
            f"integrate names {quoted(unknown)}, but the model's continuous latent variables are "
            f"{quoted(latent, limit=20)}."
            + (
                " For a deterministic one, name the effects that it is made from."
                * bool(is_derived)
            )
        )
    sizes = {b.name: b.size for b in density.layout.blocks if b.name not in names}
    outer = sum(sizes.values())
    if outer == density.layout.size:
        raise InvalidValueError(f"integrate names {quoted(names)}, which have no entries.")
    if outer > _MOST_OUTER or outer * density.layout.size > _MOST_SENSITIVITIES:
        largest = max(sizes, key=sizes.__getitem__)
        raise InvalidValueError(
            f"integrate leaves {outer} coordinates to maximise over, which is too many for their "
            f'dense Hessian. Integrate "{largest}" out too.'
        )
    if has_wrong_curvature:
        raise ModelError(
            "integrate needs three derivatives, and the model has a hand-written gradient that "
            "cannot be differentiated. Write that step with the library's own operations."
        )


@dataclass(frozen=True, eq=False)
class Integrated:
    """Where a search over the outer coordinates ended.

    Attributes:
        errors: the Monte Carlo errors of the outer variables.
        poles: the variables that are held at an edge where their prior is infinite.
    """

    marginal: Marginal
    point: Estimate
    effort: Effort
    errors: dict[str, Tensor]
    is_constrained: Tensor
    at_edge: Tensor
    poles: tuple[str, ...]

    def gaussian(self) -> Gaussian:
        """The outer coordinates vary by the marginal's curvature, and carry the conditional mode
        of the others along (Kass and Steffey, 1989). Those at an edge are held there."""
        marginal, point = self.marginal, self.point
        try:
            root, failure = torch.linalg.cholesky_ex(self._outer_hessian)
        except Undefined:
            raise NotPositive from None
        if failure or (root.diagonal().square() < 1e-9 * self._outer_hessian.diagonal()).any():
            raise NotPositive
        outer = root.new_zeros(len(self.at_edge), len(root))
        outer[~self.at_edge] = torch.linalg.inv(root).T
        factor = marginal.joined(outer, point.sensitivity @ outer.to(point.inner.device))
        precision, assembled = marginal.hessian_at(point.position, point.inner)
        has_exact_diagonal = assembled is not None and assembled.diagonal is not None
        return Gaussian(precision, marginal.is_inner, factor, has_exact_diagonal)

    def moved_by(self, deviation: Tensor) -> Tensor:
        """The flat point for a deviation that was drawn from `gaussian`.

        The data fix the product of a non-centred scale and its effects, which a straight line in
        the log scale would miss. So the line is followed in the effects divided by their
        conditional standard deviations. To first order that changes nothing.
        """
        marginal, point = self.marginal, self.point
        outer, inner = deviation[~marginal.is_inner], deviation[marginal.is_inner]
        places, slopes = self._shrinkage
        shrinkage = slopes @ outer[places]
        inner = (point.inner * (1 + shrinkage) + inner) * (-shrinkage).exp()
        return marginal.joined(point.position + outer.to(CPU), inner)

    def poorly_determined(self) -> tuple[str, ...]:
        """The constrained variables for which a normal distribution is far too wide."""
        errors = torch.zeros_like(self.point.position)
        errors[~self.at_edge] = torch.linalg.inv(self._outer_hessian).diagonal().sqrt()
        return self.marginal.outer.names_where(self.is_constrained & (errors > WIDEST_NORMAL))

    @functools.cached_property
    def _shrinkage(self) -> tuple[list[int], Tensor]:
        """The non-centred scales, and by each of them the derivative of minus the logarithm of
        every effect's conditional standard deviation."""
        marginal, point = self.marginal, self.point

        def log_deviations(position: Tensor) -> Tensor:
            return marginal.hessian_at(position, point.inner_near(position))[0].weights[:, 0].log()

        is_scale = marginal.multipliers(point.position, point.inner) & ~self.at_edge
        places = is_scale.nonzero()[:, 0].tolist()
        slopes = point.inner.new_zeros(len(point.inner), len(places))
        lengths = difference_lengths(point, self.is_constrained) / 100
        base = log_deviations(point.position) if places else slopes
        for column, place in enumerate(places):
            position = point.position.clone()
            position[place] += lengths[place]
            slopes[:, column] = (base - log_deviations(position)) / lengths[place].item()
        return places, slopes

    @functools.cached_property
    def _outer_hessian(self) -> Tensor:
        """The Hessian of the marginal loss. The determinant's part is by finite differences."""
        marginal, point, effort = self.marginal, self.point, self.effort
        passes = min(effort.exact, marginal.inner.size) + 4 * effort.probes
        cost = len(point.position) * passes * max(marginal.work, 30_000)
        is_cheap, is_central = cost <= 100_000_000, cost <= 30_000_000
        effort = effort if is_cheap else marginal.efforts()[1]._replace(accuracy=1e-5)
        evaluate = functools.partial(marginal.estimate, effort=effort)
        base = point if is_cheap else evaluate(point.position, point.inner)
        lengths = difference_lengths(point, self.is_constrained).tolist()
        determinant = torch.zeros_like(point.profile_hessian)
        free = ~self.at_edge
        for index in free.nonzero()[:, 0].tolist():
            length = lengths[index]
            determinant[index] = determinant_column(
                evaluate, base, index, length, is_central=is_central
            )
        return (point.profile_hessian + (determinant + determinant.T) / 2)[free][:, free]


def integrate_out(
    marginal: Marginal, *, tol: float, max_steps: int, report: Callable[[float], None]
) -> tuple[Optimum, Integrated]:
    """Approach with few probes, and finish with as many as the model's size allows."""
    start, names = marginal.density.start, quoted(marginal.inner.slices)
    outer, budget = start[~marginal.is_inner].to(CPU), marginal.max_evaluations
    marginal.max_evaluations = math.inf  # Without one estimate there would be nothing to return.
    try:
        inner, _ = marginal.conditional_mode(outer, start[marginal.is_inner], aim=1e-4 * len(start))
        effort, near, thorough = marginal.efforts()
        first = marginal.estimate(outer, inner, effort)
    except Undefined as error:
        raise ModelError(
            f"Cannot integrate {names} out at the starting point: {error}. They need a density "
            f"that is smooth and has a peak, given the other variables: no Laplace or quantile "
            f"terms, and proper priors where the data leave them open. Or pass another init."
        ) from None
    marginal.max_evaluations = budget
    is_constrained = _constrained_mask(marginal, outer, inner)
    search = OuterSearch(first, is_constrained, max_steps)

    def is_small(step: Tensor) -> bool:
        changes = _changes(marginal, search.point, step).values()
        return not search.point.loss_error and all(x.abs().le(tol).all() for x in changes)

    def evaluate(position: Tensor, inner: Tensor) -> Estimate:
        return marginal.estimate(position, inner, effort)

    def change_effort(new: Effort) -> None:
        nonlocal effort
        if new != effort:
            search.point = marginal.estimate(search.point.position, search.point.inner, new)
            effort = new

    try:
        search.approach(evaluate, report)
        change_effort(near)
        status = search.run(evaluate, None, report)
        if status is Status.CONVERGED or status is Status.ROUNDING:
            if not _is_exact(marginal, search.point, effort):
                change_effort(thorough)
            if not search.point.loss_error:
                change_effort(effort._replace(accuracy=EXACT_ACCURACY))
            status = search.run(evaluate, is_small, report)
    except OutOfEvaluations:
        status = Status.OUT_OF_EVALUATIONS
    except KeyboardInterrupt:
        status = Status.INTERRUPTED
    except Undefined:
        status = Status.ROUNDING
    marginal.max_evaluations = math.inf
    point = search.point
    optimum = Optimum(
        marginal.joined(point.position, point.inner),
        -point.loss,
        _verdict(marginal, search, status),
        search.steps,
        unbounded=(),
    )
    errors = _monte_carlo_errors(marginal, search)
    poles = marginal.outer.names_where(search.at_pole)
    end = Integrated(marginal, point, effort, errors, is_constrained, search.at_edge, poles)
    return optimum, end


def _is_exact(marginal: Marginal, point: Estimate, effort: Effort) -> bool:
    """Whether any probe gives the exact determinant, as for slopes within one factor."""
    if len(point.losses) > 1 and not point.loss_error:  # In a balanced design, a few may just tie.
        point = marginal.estimate(point.position, point.inner, effort._replace(probes=12))
    return not point.loss_error


def _verdict(marginal: Marginal, search: OuterSearch, status: Status) -> Verdict:
    def largest(vector: Tensor) -> tuple[str, ...]:
        return marginal.outer.names_where(vector.abs() >= vector.abs().max() / 10)

    if status is not Status.CONVERGED:
        moving = search.last_step if search.last_step.any() else search.point.gradient
        return Verdict(status, largest(moving) if len(moving) else ())
    edges = marginal.outer.names_where(search.at_edge)
    # At a true edge the values have stopped moving, unlike degrees of freedom on their way up.
    changes = _changes(marginal, search.point, search.at_edge * search.point.position.sign())
    if runaways := tuple(name for name in edges if changes[name].abs().max() > 100):
        return Verdict(Status.DIVERGING, runaways)
    level = search.level_direction()
    return Verdict(Status.CONVERGED, () if level is None else largest(level), edges)


def _monte_carlo_errors(marginal: Marginal, search: OuterSearch) -> dict[str, Tensor]:
    if not search.point.loss_error or not marginal.outer.size:
        return {}
    shifts = search.shifts()
    changes = [_changes(marginal, search.point, shift / len(shifts) ** 0.5) for shift in shifts]
    return {name: torch.stack([x[name] for x in changes]).std(0).to(CPU) for name in changes[0]}


def _changes(marginal: Marginal, point: Estimate, step: Tensor) -> dict[str, Tensor]:
    """What `step` does to the values of the outer variables."""
    before, after = (
        values_at(marginal.density, marginal.joined(position, point.inner))
        for position in (point.position, point.position + step)
    )
    return {name: (after[name] - before[name]).detach() for name in marginal.outer.slices}


def _constrained_mask(marginal: Marginal, outer: Tensor, inner: Tensor) -> Tensor:
    """Which coordinates are logarithms or logits. Below a Cholesky factor's diagonal, none is."""

    def values(name: str, index: int, offset: float) -> Tensor:
        position = outer.clone()
        position[index] += offset
        with torch.no_grad():
            return values_at(marginal.density, marginal.joined(position, inner))[name]

    mask = torch.zeros_like(outer, dtype=torch.bool)
    for block in marginal.outer.blocks:
        part = marginal.outer.slices[block.name]
        mask[part] = block.constrained
        for index in range(part.start, part.stop) if block.constrained and block.size > 1 else ():
            first, second, third = (values(block.name, index, offset) for offset in (0, 1, 2))
            mask[index] = not same_when_batched(second - first, third - second)
    return mask
