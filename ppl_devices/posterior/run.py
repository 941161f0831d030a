"""The result of `policy.sample`."""

from dataclasses import replace
from typing import Any

import torch

from ppl_devices.core.errors import InvalidValueError
from ppl_devices.core.placement import CPU, Placement
from ppl_devices.posterior._pymc import Witness, is_of_pymc, with_pymc_model
from ppl_devices.posterior.source import Call, Posterior, Request
from ppl_devices.results.sample import NoState, SampleResult, dropped_latents, with_depth_limit


def read(run: SampleResult, request: Request) -> Posterior:
    if not run.stats["diverging"].numel():
        raise InvalidValueError(
            "The run was interrupted before its first draw. Continue it with policy.resume."
        )
    sampler, warmup = run._origin[:2] if run._origin else ("NUTS", run.state.settings.warmup)
    # What a stock MCMC did not record is NaN, or zero for a count.
    recorded = ("diverging", "lp") if run._origin else run.stats
    stats = {name: run.stats[name] for name in recorded if name in run.stats}
    if "n_steps" in stats:
        stats = with_depth_limit(stats, run.state.settings)
    has_selection = not isinstance(run.state, NoState) and run.state.sites is not None
    # Deterministic sites are among the draws, so they survive a run that has lost its model.
    posterior = Posterior(
        draws=dict(run.samples),
        stats=stats,
        dropped=dropped_latents(run) if has_selection else None,
        attrs={"sampler": sampler, "tuning_steps": warmup, "engine": str(run.engine)},
    )
    held = Call(*(run._call.get() or ()))
    if run._origin and run._origin.params:
        return _with_drawn_parameters(posterior, run._origin.params, request, held)
    if (
        run._origin
        and run._origin.log_density is not None
        and is_of_pymc(run._labels, request, held)
    ):
        first = {name: draws[0, 0] for name, draws in run.samples.items()}
        is_float64 = all(each.dtype is not torch.float32 for each in first.values())
        witness = Witness(run._origin.log_density, is_float64, False, init=first)
        return with_pymc_model(posterior, run._labels, request, held, witness)
    if isinstance(run.state, NoState) or not is_of_pymc(run._labels, request, held):
        return request.with_model(posterior, held)
    position, log_density = run.state.chains.position[0], run.state.chains.log_density[0]
    witness = Witness(float(log_density), position.dtype is torch.float64, True, position)
    return with_pymc_model(posterior, run._labels, request, held, witness)


def _with_drawn_parameters(
    posterior: Posterior, names: list[str], request: Request, held: Call
) -> Posterior:
    """The model reads its `pyro.param`s from the draws, and not from the store."""
    model: Any = request.call(held).model
    if model is None:
        return posterior

    from ppl_devices.models.pyro.fitted import with_parameters
    from ppl_devices.models.pyro.sandbox import sandbox

    request.scope.enter_context(sandbox(model))  # The wrapper below hides that it is a module.
    first = {name: posterior.draws[name][0, 0] for name in names}
    device = (request.placement or Placement(CPU)).device
    placement = Placement(device, first[names[0]].dtype)
    if callable(held.model):
        held = held._replace(model=with_parameters(held.model, first, placement, as_sites=True))
    request = replace(request, model=with_parameters(model, first, placement, as_sites=True))
    return request.with_model(posterior, held)
