"""`resume`: more draws from a run, on any device."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from ppl_devices.core.checks import whole_number
from ppl_devices.core.errors import InvalidValueError, UnsupportedTypeError
from ppl_devices.core.options import RunOptions
from ppl_devices.inference.sampling._buffer import Segment
from ppl_devices.inference.sampling.driver import (
    run_segment,
)
from ppl_devices.inference.sampling.identity import density_for_draws, segment_after
from ppl_devices.inference.sampling.launch import Sharding, launch
from ppl_devices.inference.sampling.runner import Runner, planned_iterations
from ppl_devices.nuts.state import on_host, reevaluated
from ppl_devices.results.sample import SampleResult


def resume(
    options: RunOptions,
    run: object,
    *,
    extra_draws: int,
    model: object,
    args: Sequence[Any] | None,
    kwargs: Mapping[str, Any] | None,
    sharding: Sharding,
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
    replaced = None if model is None and args is None and kwargs is None else held
    if held is not None:
        model = held.model if model is None else model
        args = held.args if args is None else args
        kwargs = held.kwargs if kwargs is None else kwargs
    if model is None:
        raise InvalidValueError(
            f"The {type(run).__name__} holds no model. Pass model=, with its args= and kwargs=."
        )

    def task(runner: Runner) -> SampleResult:
        if isinstance(run, SampleResult):
            segment = _prepared_segment(runner, run, draws)
        else:
            segment = resume_mcmc.prepared_segment(runner, run, samples, replaced, draws)
        while (longer := run_segment(runner, segment)) is None:
            chains = reevaluated(segment.state.chains, on_host(runner.model, runner.device))
            segment = segment._replace(state=segment.state._replace(chains=chains))
        return longer

    return launch(
        "resume",
        task,
        (model, args, kwargs),
        options,
        sharding,
        read_density=lambda model: density_for_draws(model, samples),
        agreed={"extra_draws": draws, **agreed},
        chains=count,
        sites=sites,
        seed=seed,
    )


def _prepared_segment(runner: Runner, run: SampleResult, draws: int) -> Segment:
    segment = segment_after(run, runner, draws)
    state = segment.state.chains
    warmup = max(0, run.state.settings.warmup - int(state.iteration[0]))
    began_here = run._origin is None and run.engine.device == runner.device
    began_as = run.engine.kind if began_here else None
    iterations = planned_iterations(warmup, draws * run.state.thin)
    runner.prepare(state.position[0], iterations, began_as=began_as)
    return segment
