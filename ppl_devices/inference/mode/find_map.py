"""`find_map`: the mode of a Pyro or PyMC model."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppl_devices.compiler.engine import Engine, with_reason
from ppl_devices.core.autograd import differentiating, without_autocast
from ppl_devices.core.available import room_on
from ppl_devices.core.checks import is_number
from ppl_devices.core.errors import InvalidValueError, quoted, warn
from ppl_devices.core.options import RunOptions
from ppl_devices.core.placement import CPU, Placement
from ppl_devices.core.progress import progress_bar
from ppl_devices.inference.mode._compiled import Compiling
from ppl_devices.inference.mode._integrate import (
    check_integrable,
    checked_names,
    in_float64,
    integrate_out,
)
from ppl_devices.inference.mode._marginal import Marginal
from ppl_devices.inference.mode._mode import Mode
from ppl_devices.inference.mode._objective import has_wrong_curvature, values_at, with_objective
from ppl_devices.inference.mode._scales import warn_of_free_scales
from ppl_devices.models.density import Density
from ppl_devices.models.model import as_model
from ppl_devices.models.precision import working_placement
from ppl_devices.models.shards import checked_sites, confirm_shares, share_density
from ppl_devices.optimize.maximize import Optimum, maximize
from ppl_devices.optimize.objective import Objective
from ppl_devices.optimize.verdict import Status
from ppl_devices.ranks.collectives import Ranks, join_ranks
from ppl_devices.results.map import Held, MapResult
from ppl_devices.results.sample import SampleResult

_DEFAULT_TOL = {torch.float64: 1e-6, torch.float32: 1e-3}
_FAILURES = {
    Status.UNBOUNDED: (
        "The density is unbounded: it grows without limit towards the edge of the support of "
        "{names}, so it has no maximum. For a hierarchy, name its effects in integrate=. Or use a "
        "prior that vanishes at the edge, or draw from the posterior instead."
    ),
    Status.DIVERGING: (
        "The density has no maximum at a finite value of {names}: it keeps rising, or levels off, "
        "as with separable data under a flat prior. Use a proper prior."
    ),
    Status.KINK: (
        "The search ended on a kink of the density in {names}, and could not show that it is the "
        "maximum. Go on with init=result, or use a smooth stand-in, such as sqrt(x**2 + small)."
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
_AT_POLE = (
    "This is a singular fit: {names} is held at an edge where its prior density is infinite. The "
    "other values are the best ones there, but logp cannot be compared with that of another fit. "
    "To keep a scale off zero, use a prior that vanishes there: Gamma(2, rate), or for "
    "pm.LKJCholeskyCov of size n, sd_dist=pm.Gamma.dist(n + 1, rate)."
)


class _Limits(NamedTuple):
    tol: float
    max_steps: int
    max_evaluations: int


def find_map(
    options: RunOptions,
    model: object,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    init: object = None,
    integrate: str | Sequence[str] | None = None,
    tol: float | None = None,
    max_steps: int = 500,
    max_evaluations: int = 100_000,
    shard_sites: str | Sequence[str] | None = None,
) -> MapResult:
    """See `DevicePolicy.find_map`."""
    sites, placement = checked_sites(shard_sites), options.placement
    if (names := checked_names(integrate)) and sites:
        raise InvalidValueError("integrate cannot be combined with shard_sites. Give one of them.")
    if isinstance(init, SampleResult):
        init = {name: draws[0, -1] for name, draws in init.samples.items() if draws.shape[1]}
    joined = join_ranks(placement.device, "find_map", alone=not sites)
    with joined as ranks, differentiating(), without_autocast():
        placement, moved_because = working_placement(placement, "find_map")
        if names and not moved_because:
            placement, moved_because = in_float64(placement)
        limits = _checked_limits(placement, tol, max_steps, max_evaluations)
        ranks.require_same("the arguments of find_map", limits._asdict())

        density = as_model(model, args, kwargs, placement).density(
            jacobian=frozenset(names) or False, params=True, init=init, hessian=True
        )
        if sites:
            share_density(density, sites, ranks)
        with ranks.together():
            density.check(density.start)
            use_differences = any(ranks.gather(has_wrong_curvature(density)))

        if names:
            check_integrable(density, names, use_differences)
            found, mode = _marginal_mode(density, names, limits, options)
            engine = density.engine
        else:
            found, mode, engine = _joint_mode(density, ranks, limits, options, use_differences)
        position = mode.position

        confirm_shares(density, ranks, position)
        complaints = ranks.gather(_complaint(density, position) if found["converged"] else None)
        if complaint := next(filter(None, complaints), None):
            message = f"The model is not valid at the point found. {complaint}"
            found |= {"converged": False, "at_boundary": (), "message": message}
        if not found["converged"]:
            warn(f"find_map did not converge. {found['message']}")
        if not names:
            warn_of_free_scales(density)
    return MapResult(
        **found,
        engine=with_reason(engine, moved_because),
        _params=density.param_names,
        _labels=density.labels,
        _fit=Held(mode),
    )


def _joint_mode(
    density: Density, ranks: Ranks, limits: _Limits, options: RunOptions, use_differences: bool
) -> tuple[dict[str, Any], Mode, Engine]:
    for compile in (options.compile, False):
        own = Compiling(density, compile, with_curvature=not use_differences)
        found = with_objective(
            density,
            ranks,
            lambda objective: _search(density, objective, limits, options.progress),
            use_differences=use_differences,
            own=own,
        )
        position = found.pop("position").to(density.placement.device)
        if not any(ranks.gather(own.is_wrong_at(position))):
            break
    on_kink, limit = found.pop("on_kink"), options.memory_limit
    return (
        found,
        Mode(density, position, found["logp"], use_differences, on_kink, limit),
        own.engine,
    )


def _marginal_mode(
    density: Density, names: tuple[str, ...], limits: _Limits, options: RunOptions
) -> tuple[dict[str, Any], Mode]:
    marginal = Marginal(density, names, room_on(density.start.device, options.memory_limit).nbytes)
    with _reporting(options.progress, marginal, limits) as report:
        optimum, end = integrate_out(
            marginal, tol=limits.tol, max_steps=limits.max_steps, report=report
        )
    found = _fields(density, optimum, limits.tol, marginal.evaluations, end.point.loss_error)
    if found["converged"] and end.poles:
        found["message"] += " " + (message := _AT_POLE.format(names=quoted(end.poles)))
        warn(message)
    log_prob = density.log_prob(optimum.position).item()
    mode = Mode(density, optimum.position, log_prob, False, (), options.memory_limit, end)
    return found | {
        "integrated": names,
        "logp_error": end.point.loss_error,
        "monte_carlo_errors": end.errors or None,
        "_joint_logp": mode.joint_log_prob(optimum.position),
    }, mode


def _complaint(density: Density, position: Tensor) -> str | None:
    """Why the model is not valid at `position`, although its density is finite there."""
    try:
        density.check(position, "the point found")
    except ValueError as error:
        return str(error)
    return None


def _search(
    density: Density, objective: Objective, limits: _Limits, progress: bool
) -> dict[str, Any]:
    """The optimum's position and kinks, and the fields of its result, as plain data."""
    with _reporting(progress, objective, limits) as report:
        optimum = maximize(
            objective, density.start, tol=limits.tol, max_steps=limits.max_steps, report=report
        )
    fields = _fields(density, optimum, limits.tol, objective.evaluations)
    return fields | {"position": optimum.position, "on_kink": optimum.verdict.on_kink}


@contextmanager
def _reporting(
    progress: bool, counter: Objective | Marginal, limits: _Limits
) -> Iterator[Callable[[float], None]]:
    """Sets the budget of evaluations, and gives the function to call after each step."""
    counter.max_evaluations = limits.max_evaluations

    def report(log_prob: float) -> None:
        status = f"logp={log_prob:.10g}, evaluations={counter.evaluations}"
        bar.set_postfix_str(status, refresh=False)
        bar.update()

    with progress_bar(shown=progress, desc="find_map", unit=" steps") as bar:
        yield report


def _fields(
    density: Density, optimum: Optimum, tol: float, evaluations: int, logp_error: float = 0.0
) -> dict[str, Any]:
    values = values_at(density, optimum.position, deterministic=True)
    converged = optimum.verdict.status is Status.CONVERGED
    message = _message(optimum, tol, evaluations, logp_error)
    return {
        "values": {name: value.detach().to(CPU, copy=True) for name, value in values.items()},
        "converged": converged,
        "at_boundary": optimum.verdict.at_boundary if converged else (),
        "message": message,
        "logp": optimum.log_prob,
        "evaluations": evaluations,
    }


def _message(optimum: Optimum, tol: float, evaluations: int, logp_error: float) -> str:
    status, names, at_boundary, on_kink = optimum.verdict
    if status is not Status.CONVERGED:
        return _FAILURES[status].format(
            names=quoted(names), tol=tol, steps=optimum.steps, evaluations=evaluations
        )
    message = f"Converged in {optimum.steps} steps"
    message += "." if at_boundary else f": the Newton step is below tol={tol:g}."
    if logp_error:
        message = (
            f"Converged in {optimum.steps} steps. The log determinant is an estimate, which gives "
            f"logp a Monte Carlo error of {logp_error:.2g}."
        )
    if on_kink:
        message = f"Converged on a kink of the density in {quoted(on_kink)}: zero is a subgradient."
    if at_boundary:
        message += f" The maximum is on the boundary of {quoted(at_boundary)}."
    if names:
        message += f" It is not unique: other values of {quoted(names)} are as good."
    if optimum.unbounded:
        message += (
            f" It is only a local maximum: the density grows without limit towards the edge of "
            f"the support of {quoted(optimum.unbounded)}."
        )
    return message


def _checked_limits(placement: Placement, tol: Any, max_steps: Any, evaluations: Any) -> _Limits:
    if tol is not None and not (is_number(tol) and 0 < tol < math.inf):
        raise InvalidValueError(f"tol must be a positive number, or None; found {tol!r}.")
    for name, budget in {"max_steps": max_steps, "max_evaluations": evaluations}.items():
        if isinstance(budget, bool) or not isinstance(budget, Integral) or budget < 1:
            raise InvalidValueError(f"{name} must be a positive integer; found {budget!r}.")
    assert placement.dtype is not None
    tol = _DEFAULT_TOL[placement.dtype] if tol is None else float(tol)
    return _Limits(tol, int(max_steps), int(evaluations))
