"""`resume`: more draws from a run, on any device."""

import contextlib
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from ppl_devices.core.checks import whole_number
from ppl_devices.core.errors import InvalidValueError, UnsupportedTypeError
from ppl_devices.core.options import RunOptions
from ppl_devices.inference.sampling._buffer import Segment
from ppl_devices.inference.sampling.driver import (
    holding_call,
    keeping,
    run_segment,
    sampling_context,
)
from ppl_devices.inference.sampling.identity import density_for_draws, segment_after
from ppl_devices.inference.sampling.launch import Sharding
from ppl_devices.inference.sampling.runner import Runner, planned_iterations
from ppl_devices.models.model import as_model
from ppl_devices.models.precision import working_placement
from ppl_devices.nuts.state import on_host, reevaluated
from ppl_devices.ranks.collectives import ALONE
from ppl_devices.results.sample import ModelCall, SampleResult


def resume(
    options: RunOptions,
    run: object,
    *,
    extra_draws: int,
    model: object,
    args: Sequence[Any] | None,
    kwargs: Mapping[str, Any] | None,
    sharding: Sharding | None,
) -> SampleResult:
    """See `DevicePolicy.resume`."""
    if isinstance(run, SampleResult):
        samples, held, chains = run.samples, run._call.get(), run.state.chains
        agreed = {"the run's last draw": chains.position, "the run's seed": chains.key}
        count, sites = len(chains.key), run.state.sites
        seed = (int(chains.key[0]) + int(chains.iteration[0])) % 2**63  # for a random model
    elif (pyro := sys.modules.get("pyro")) and isinstance(run, pyro.infer.MCMC):
        from ppl_devices.inference.sampling import resume_mcmc

        samples, held, seed = resume_mcmc.draws_of(run), resume_mcmc.call_of(run), 0
        agreed = {f"the draws of {name}": value for name, value in samples.items()}
        count, sites = len(next(iter(samples.values()))), None
    else:
        raise UnsupportedTypeError(
            f"resume takes the result of policy.sample, or a Pyro MCMC that has run; found "
            f"{type(run).__name__}."
        )
    draws = whole_number("extra_draws", extra_draws, 1)
    call = _call(run, held, model, args, kwargs)
    replaced = None if model is None and args is None and kwargs is None else held

    def task(runner: Runner) -> SampleResult:
        if isinstance(run, SampleResult):
            segment = _prepared_segment(runner, run, draws)
        else:
            segment = resume_mcmc.prepared_segment(runner, run, samples, replaced, draws)
        while (longer := run_segment(runner, segment)) is None:
            chains = reevaluated(segment.state.chains, on_host(runner.model, runner.device))
            segment = segment._replace(state=segment.state._replace(chains=chains))
        return longer

    with (
        sharding.joined(options.placement.device, "resume", {"extra_draws": draws, **agreed})
        if sharding
        else contextlib.nullcontext(ALONE)
    ) as ranks:
        placement, why_moved = working_placement(options.placement, "resume")
        with sampling_context(placement, seed):
            density = density_for_draws(call, placement, samples)
            parts = keeping(sites, density), options, count, why_moved
            longer = sharding.run(task, ranks, *parts) if sharding else task(Runner(*parts))
    return holding_call(longer, call, density)


def _call(run: object, held: ModelCall | None, model: object, args: Any, kwargs: Any) -> ModelCall:
    if held is not None:
        model = held.model if model is None else model
        args = held.args if args is None else args
        kwargs = held.kwargs if kwargs is None else kwargs
    if model is None:
        raise InvalidValueError(
            f"The {type(run).__name__} holds no model. Pass model=, with its args= and kwargs=."
        )
    checked = as_model(model, args, kwargs)
    return ModelCall(checked.source, checked.args, checked.kwargs)


def _prepared_segment(runner: Runner, run: SampleResult, draws: int) -> Segment:
    segment = segment_after(run, runner, draws)
    state = segment.state.chains
    warmup = max(0, run.state.settings.warmup - int(state.iteration[0]))
    began_here = run._origin is None and run.engine.device == runner.device
    began_as = run.engine.kind if began_here else None
    iterations = planned_iterations(warmup, draws * run.state.thin)
    runner.prepare(state.position[0], iterations, began_as=began_as)
    return segment
