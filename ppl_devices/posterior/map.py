"""A `MapResult`, of a Pyro or a PyMC model, as one chain of one draw."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ppl_devices.core.errors import InvalidValueError, warn
from ppl_devices.core.placement import CPU, Placement
from ppl_devices.core.tolerances import stored_allowance
from ppl_devices.models.model import as_model
from ppl_devices.posterior.samples import as_dense_tensor
from ppl_devices.posterior.source import NO_CALL, Call, Group, Posterior, Request
from ppl_devices.results.map import MapResult


def read(result: MapResult, request: Request) -> Posterior:
    source = Posterior(
        draws=_as_draws(result.values),
        stats=_as_draws({"lp": torch.tensor(result.logp, dtype=torch.float64, device="cpu")}),
        attrs={
            "inference_method": "find_map",
            "converged": int(result.converged),  # NetCDF has no booleans.
            "message": result.message,
        },
    )
    fit = result._fit.get()
    held = None if fit is None else fit.model
    model = held.source if request.model is None and held is not None else request.model
    if fit is not None and held is not None and held.library == "pymc":
        if model is not held.source:
            raise InvalidValueError(
                "This is the result of a PyMC model, which it holds. Omit model=."
            )
        is_current = fit.density.has_same_data(fit.position)  # type: ignore[attr-defined]
        return _with_pymc_model(source, fit.density, fit.position if is_current else None, request)
    if model is not None and as_model(model).library == "pymc":
        return _with_pymc_model(source, *_at_saved_mode(model, result), request)
    if model is None:
        return source

    from ppl_devices.models.pyro.fitted import with_parameters
    from ppl_devices.models.pyro.sandbox import sandbox

    params = {name: result.values[name] for name in result._params}
    dtype = next(value.dtype for value in result.values.values() if value.is_floating_point())
    placement = Placement(torch.device("cpu") if fit is None else fit.position.device, dtype)
    request.scope.enter_context(sandbox(model))  # The wrapper below hides that it is a module.
    call = NO_CALL
    if held is not None:
        call = Call(with_parameters(held.source, params, placement), held.args, held.kwargs)
    if request.prediction is not None:  # The model has its parameters, and needs no draws of them.
        draws = {name: value for name, value in source.draws.items() if name not in params}
        source = replace(source, draws=draws, prior_draws=1)
    request = replace(request, model=with_parameters(model, params, placement))
    return request.with_model(source, call)


def _at_saved_mode(model: Any, result: MapResult) -> tuple[Any, Tensor]:
    from ppl_devices.models.pymc.density import PyMCDensity

    density = PyMCDensity(model, Placement(CPU, torch.float64), result)
    found = float(density.log_prob(density.start))
    in_float64 = all(each.dtype is not torch.float32 for each in result.values.values())
    if not abs(found - result.logp) <= stored_allowance(result.logp, in_float64):
        raise InvalidValueError(
            f"The model's log density at the result's values is {found:.10g}, but the result has "
            f"{result.logp:.10g}. Pass the model with the data that it was fitted to, or none."
        )
    return density, density.start


def _with_pymc_model(
    source: Posterior, density: Any, position: Tensor | None, request: Request
) -> Posterior:
    """`position` is None if the model no longer has the data that it was fitted to."""
    import pymc
    from pymc.backends.arviz import find_observations

    from ppl_devices.sparse._store import Part

    model = density.model
    library = {"inference_library": "pymc", "inference_library_version": pymc.__version__}
    source = replace(source, attrs=source.attrs | library)
    groups: dict[str, Group] = {}
    constants = {}
    if position is None:
        warn(
            "The model's data has changed since the fit, so only the posterior is exported, "
            "without labels. Export before calling set_data or set_value."
        )
        return source
    if request.log_likelihood:
        with torch.no_grad():
            groups["log_likelihood"] = _as_draws(density.log_likelihood(position))
    observations = {name: as_dense_tensor(v) for name, v in find_observations(model).items()}
    groups["observed_data"] = {name: v for name, v in observations.items() if v is not None}
    for variable in model.data_vars:
        if not isinstance(variable, Part):
            constants[variable.name] = variable.get_value(borrow=True)
    return replace(
        source,
        groups=groups,
        arguments=constants,
        dims={name: _named(name, dims) for name, dims in model.named_vars_to_dims.items()},
        coords={dim: labels for dim, labels in model.coords.items() if labels is not None},
    )


def _named(name: str, dims: Any) -> list[str]:
    return [f"{name}_dim_{axis}" if dim is None else dim for axis, dim in enumerate(dims)]


def _as_draws(values: Group) -> Group:
    return {name: value[None, None] for name, value in values.items()}
