"""The result of `policy.sample`."""

import torch

from ppl_devices.core.errors import InvalidValueError
from ppl_devices.posterior._pymc import Witness, is_of_pymc, with_pymc_model
from ppl_devices.posterior.source import Call, Posterior, Request
from ppl_devices.results.sample import NoState, SampleResult, with_depth_limit


def read(run: SampleResult, request: Request) -> Posterior:
    if not run.stats["diverging"].numel():
        raise InvalidValueError(
            "The run was interrupted before its first draw. Continue it with policy.resume."
        )
    sampler, warmup = run._origin or ("NUTS", run.state.settings.warmup)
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
        dropped=run.dropped_latents() if has_selection else None,
        attrs={"sampler": sampler, "tuning_steps": warmup, "engine": str(run.engine)},
    )
    held = Call(*(run._call.get() or ()))
    if isinstance(run.state, NoState) or not is_of_pymc(run._labels, request, held):
        return request.with_model(posterior, held)
    position, log_density = run.state.chains.position[0], run.state.chains.log_density[0]
    witness = Witness(float(log_density), position.dtype is torch.float64, True, position)
    return with_pymc_model(posterior, run._labels, request, held, witness)
