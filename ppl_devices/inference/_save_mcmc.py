"""A stock Pyro `MCMC` as a `SampleResult`, which needs no kernel to be continued."""

import warnings
from typing import Any

import torch

from ppl_devices.compiler.engine import Engine
from ppl_devices.core.errors import InvalidValueError, PplDevicesError, PplDevicesWarning, warn
from ppl_devices.core.options import RunOptions
from ppl_devices.core.placement import CPU, Placement
from ppl_devices.core.random import seeded
from ppl_devices.inference.sampling.identity import density_for_draws
from ppl_devices.inference.sampling.launch import sampling_context
from ppl_devices.inference.sampling.resume_mcmc import call_of, draws_of, prepared_segment
from ppl_devices.inference.sampling.runner import Runner
from ppl_devices.models.batched import BatchedModel
from ppl_devices.models.model import as_model
from ppl_devices.posterior.mcmc import named_draws, recorded_stats
from ppl_devices.results.sample import NoState, Origin, SampleResult
from ppl_devices.transfer.pyro_private import mcmc_samples

# On the host, so that saving takes none of the device's memory.
_PLACEMENT = Placement(CPU, torch.float64)


def as_run(mcmc: Any) -> SampleResult:
    if not mcmc_samples(mcmc) or not mcmc.num_samples:
        raise InvalidValueError("The MCMC has no draws. Call its run(...) before saving it.")
    device = next(iter(mcmc_samples(mcmc).values())).device
    known: dict[str, Any] = {
        "engine": Engine(kind="eager", device=device, reason="stock Pyro made these draws"),
        "_origin": Origin(type(mcmc.kernel).__name__, int(mcmc.warmup_steps)),
    }
    try:
        samples = draws_of(mcmc)
    except PplDevicesError as error:
        return _draws_only(mcmc, str(error), known)
    try:
        with seeded(0), sampling_context(_PLACEMENT, 0), warnings.catch_warnings():
            warnings.simplefilter("ignore", PplDevicesWarning)  # They are about speed.
            model = BatchedModel(density_for_draws(as_model(*call_of(mcmc), _PLACEMENT), samples))
            runner = Runner(model, RunOptions(_PLACEMENT, compile=False), mcmc.num_chains, None)
            state, _, earlier = prepared_segment(runner, mcmc, samples, None, 0)
    except Exception as error:  # Whatever the model does, the draws must not be lost.
        reason = f"Its model could not be run when it was saved: {error}"
        warn(f"Only the draws of the MCMC are saved, so it cannot be resumed. {reason}")
        return _draws_only(mcmc, reason, known)
    assert earlier is not None
    return SampleResult(samples=earlier.samples, stats=earlier.stats, state=state, **known)


def _draws_only(mcmc: Any, reason: str, known: dict[str, Any]) -> SampleResult:
    none = torch.zeros(mcmc.num_chains, mcmc.num_samples, dtype=torch.bool, device=CPU)
    stats = {"diverging": recorded_stats(mcmc).get("diverging", none)}
    state: Any = NoState(reason)
    return SampleResult(samples=named_draws(mcmc), stats=stats, state=state, **known)
