"""A `MapResult`, of a Pyro or a PyMC model, as one chain of one draw."""

from dataclasses import replace

import torch

from ppl_devices.core.placement import Placement
from ppl_devices.posterior._pymc import Witness, is_of_pymc, with_pymc_model
from ppl_devices.posterior.source import NO_CALL, Call, Group, Posterior, Request
from ppl_devices.results.map import MapResult


def read(result: MapResult, request: Request) -> Posterior:
    joint = result.logp if result._joint_logp is None else result._joint_logp
    source = Posterior(
        draws=_as_draws(result.values),
        stats=_as_draws({"lp": torch.tensor(joint, dtype=torch.float64, device="cpu")}),
        attrs={
            "inference_method": "find_map",
            "converged": int(result.converged),  # NetCDF has no booleans.
            "message": result.message,
        },
    )
    fit = result._fit.get()
    held = None if fit is None else fit.model
    model = held.source if request.model is None and held is not None else request.model
    call = NO_CALL if held is None else Call(held.source)
    if is_of_pymc(result._labels, request, call):
        is_float64 = all(each.dtype is not torch.float32 for each in result.values.values())
        point = (None, result) if fit is None else (fit.position, None)
        witness = Witness(joint, is_float64, False, *point)
        source = replace(source, prior_draws=1) if request.prediction else source
        return with_pymc_model(source, result._labels, request, call, witness)
    if model is None:
        return source

    from ppl_devices.models.pyro.fitted import with_parameters
    from ppl_devices.models.pyro.sandbox import sandbox

    params = {name: result.values[name] for name in result._params}
    dtype = next(value.dtype for value in result.values.values() if value.is_floating_point())
    placement = Placement(torch.device("cpu") if fit is None else fit.position.device, dtype)
    request.scope.enter_context(sandbox(model))  # The wrapper below hides that it is a module.
    if held is not None:
        call = Call(with_parameters(held.source, params, placement), held.args, held.kwargs)
    if request.prediction is not None:  # The model has its parameters, and needs no draws of them.
        draws = {name: value for name, value in source.draws.items() if name not in params}
        source = replace(source, draws=draws, prior_draws=1)
    request = replace(request, model=with_parameters(model, params, placement))
    return request.with_model(source, call)


def _as_draws(values: Group) -> Group:
    return {name: value[None, None] for name, value in values.items()}
