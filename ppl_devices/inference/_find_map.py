"""`find_map`: the mode of a Pyro or PyMC model."""

import math
from numbers import Integral, Real
from typing import Any

import torch
from tqdm.auto import tqdm

from ppl_devices.core._autograd import differentiating
from ppl_devices.core._errors import InvalidValueError, quoted, warn
from ppl_devices.core._placement import CPU, Placement
from ppl_devices.inference._map_problem import make_problem
from ppl_devices.models._precision import working_placement
from ppl_devices.optimize._newton import Optimum, maximize
from ppl_devices.optimize._verdict import Status
from ppl_devices.results._engine import Engine
from ppl_devices.results._map import Held, MapResult

_DEFAULT_TOL = {torch.float64: 1e-6, torch.float32: 1e-3}
_FAILURES = {
    Status.UNBOUNDED: (
        "The density is unbounded: it grows without limit towards the edge of the support of "
        "{names}, so it has no maximum. Write a hierarchy in non-centred form, use a prior that "
        "vanishes at the edge, or draw from the posterior instead."
    ),
    Status.DIVERGING: (
        "The density has no maximum at a finite value of {names}: it keeps rising, or levels off, "
        "as with separable data under a flat prior. Use a proper prior."
    ),
    Status.KINK: (
        "The search ended on a kink of the density in {names}, such as a Laplace prior has at its "
        "centre. Use a smooth stand-in, such as a Student-t prior or sqrt(x**2 + small)."
    ),
    Status.WALL: (
        "The search ended where a small change of {names} makes the density or its derivatives "
        "not finite. If that is a bound, make it the support of the prior."
    ),
    Status.SADDLE: (
        "The search ended on a saddle point in {names} and could not leave it. Pass another init."
    ),
    Status.ROUNDING: (
        "Rounding error in the gradient of {names} keeps the Newton step above tol={tol:g}. "
        "Compute in float64, centre and scale the data, or raise tol."
    ),
    Status.OUT_OF_STEPS: (
        "The budget of max_steps={steps} ran out with {names} still moving. Raise it, or go on "
        "with init=result."
    ),
    Status.OUT_OF_EVALUATIONS: (
        "The budget of max_evaluations={evaluations} ran out with {names} still moving. Raise it, "
        "or go on with init=result."
    ),
    Status.INTERRUPTED: (
        "Interrupted after {steps} steps; this is the best point so far. Go on with init=result."
    ),
}


def find_map(
    placement: Placement,
    model: Any,
    args: Any = (),
    kwargs: Any = None,
    *,
    init: Any = None,
    progress: bool = True,
    tol: float | None = None,
    max_steps: int = 500,
    max_evaluations: int = 100_000,
    shard_sites: Any = None,
) -> MapResult:
    """See `DevicePolicy.find_map`."""
    _check_options(tol, max_steps=max_steps, max_evaluations=max_evaluations)
    placement, moved_because = working_placement(placement, "find_map")
    assert placement.dtype is not None
    tol = _DEFAULT_TOL[placement.dtype] if tol is None else float(tol)
    with differentiating():
        problem = make_problem(placement, model, args, kwargs, init)
        objective = problem.objective(max_evaluations)
        bar = tqdm(desc="find_map", unit=" steps", disable=not progress)

        def report(log_prob: float) -> None:
            status = f"logp={log_prob:.10g}, evaluations={objective.evaluations}"
            bar.set_postfix_str(status, refresh=False)
            bar.update()

        with bar, problem.sharing_cores():
            optimum = maximize(
                objective, problem.start, tol=tol, max_steps=max_steps, report=report
            )
            values = problem.constrain(optimum.position, deterministic=True)
        converged = optimum.verdict.status is Status.CONVERGED
        message = _message(optimum, tol, objective.evaluations)
        if converged and (complaint := problem.complaint(optimum.position)):
            converged, message = False, f"The model is not valid at the point found. {complaint}"
    if not converged:
        warn(f"find_map did not converge. {message}")
    problem.settle(optimum.position, optimum.log_prob)
    reasons = [reason for reason in (moved_because, problem.reason) if reason]
    return MapResult(
        values={name: value.detach().to(CPU, copy=True) for name, value in values.items()},
        converged=converged,
        at_boundary=optimum.verdict.at_boundary if converged else (),
        message=message,
        logp=optimum.log_prob,
        evaluations=objective.evaluations,
        engine=Engine(
            kind=problem.kind, device=problem.placement.device, reason="; ".join(reasons) or None
        ),
        _params=problem.param_names,
        _fit=Held(problem),
    )


def _message(optimum: Optimum, tol: float, evaluations: int) -> str:
    status, names, at_boundary = optimum.verdict
    if status is not Status.CONVERGED:
        return _FAILURES[status].format(
            names=quoted(names), tol=tol, steps=optimum.steps, evaluations=evaluations
        )
    message = f"Converged in {optimum.steps} steps: the Newton step is below tol={tol:g}."
    if at_boundary:
        message += f" The maximum is on the boundary of {quoted(at_boundary)}."
    if names:
        message += f" It is not unique: other values of {quoted(names)} are as good."
    return message


def _check_options(tol: Any, **budgets: Any) -> None:
    is_number = isinstance(tol, Real) and not isinstance(tol, bool)
    if tol is not None and not (is_number and 0 < float(tol) < math.inf):
        raise InvalidValueError(f"tol must be a positive number, or None; found {tol!r}.")
    for name, budget in budgets.items():
        if isinstance(budget, bool) or not isinstance(budget, Integral) or budget < 1:
            raise InvalidValueError(f"{name} must be a positive integer; found {budget!r}.")
