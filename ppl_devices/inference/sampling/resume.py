"""`resume`: more draws from a run, on any device."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from pyro.infer import MCMC
from torch import Tensor

from ppl_devices.core.calls import checked_arguments
from ppl_devices.core.checks import whole_number
from ppl_devices.core.errors import InvalidValueError, UnsupportedTypeError
from ppl_devices.inference.sampling._run import Earlier, Leg
from ppl_devices.inference.sampling._team import Team
from ppl_devices.inference.sampling.draw import draw, sampling_context
from ppl_devices.inference.sampling.engine import Options
from ppl_devices.inference.sampling.identity import (
    CHECKED_CHAINS,
    density_for_draws,
    require_density,
    restored,
)
from ppl_devices.inference.sampling.resume_mcmc import (
    adopt,
    call_of,
    draws_of,
    unconstrained_draws,
)
from ppl_devices.inference.sampling.shards import Shards
from ppl_devices.models.batched import BatchedModel
from ppl_devices.models.precision import working_placement
from ppl_devices.nuts.state import on_host, reevaluated
from ppl_devices.results.sample import ModelCall, SampleResult
from ppl_devices.transfer.wrap import unwrap


def resume(
    options: Options,
    run: Any,
    *,
    extra_draws: int,
    model: Callable[..., Any] | None,
    args: Sequence[Any] | None,
    kwargs: Mapping[str, Any] | None,
    shards: Shards,
) -> SampleResult:
    """See `DevicePolicy.resume`."""
    if not isinstance(run, SampleResult | MCMC):
        raise UnsupportedTypeError(
            f"resume takes the result of policy.sample, or a Pyro MCMC that has run; found "
            f"{type(run).__name__}."
        )
    draws = whole_number("extra_draws", extra_draws, 1)
    if isinstance(run, SampleResult):
        samples, held, chains = run.samples, run._call.get(), run.state.chains
        identity = {"the run's last draw": chains.position, "the run's seed": chains.key}
        count = len(chains.key)
        seed = (int(chains.key[0]) + int(chains.iteration[0])) % 2**63  # for a random model
    else:
        samples, held, seed = draws_of(run), call_of(run), 0
        identity = {f"the draws of {name}": value for name, value in samples.items()}
        count = len(next(iter(samples.values())))
    call = _call(run, held, model, args, kwargs)
    is_replaced = any(given is not None for given in (model, args, kwargs))

    def more(team: Team) -> SampleResult:
        if isinstance(run, SampleResult):
            leg = _leg_after_run(team, run, draws)
        else:
            leg = _leg_after_mcmc(team, run, samples, held if is_replaced else None, draws)
        evaluate = on_host(team.model, team.model.density.placement.device)
        return draw(team, leg, lambda: leg._replace(state=reevaluated(leg.state, evaluate)))

    with shards.joined(options.placement, "resume", {"extra_draws": draws, **identity}) as ranks:
        placement, moved = working_placement(options.placement, "resume")
        options = _keeping_engine(options._replace(why_moved=moved), run, placement.device)
        with sampling_context(placement, seed):
            density = density_for_draws(call, placement, samples)
            return shards.run(more, density, call, options, count, ranks)


def _call(run: Any, held: ModelCall | None, model: Any, args: Any, kwargs: Any) -> ModelCall:
    if held is not None:
        model = held.model if model is None else model
        args = held.args if args is None else args
        kwargs = held.kwargs if kwargs is None else kwargs
    if model is None:
        raise InvalidValueError(
            f"The {type(run).__name__} holds no model. Pass model=, with its args= and kwargs=."
        )
    return ModelCall(unwrap(model), *checked_arguments(args, kwargs))


def _leg_after_run(team: Team, run: SampleResult, draws: int) -> Leg:
    state, settings = restored(run, team.model), run.state.settings
    warmup = max(0, settings.warmup - int(state.iteration[0]))
    team.prepare(state.position[0], team.iterations(warmup, draws))
    return Leg(team.own(state), settings, draws, Earlier(run.samples, run.stats))


def _leg_after_mcmc(
    team: Team, mcmc: Any, samples: dict[str, Tensor], replaced: ModelCall | None, draws: int
) -> Leg:
    model, placement = team.model, team.model.density.placement
    positions = unconstrained_draws(samples, model)
    if replaced is not None:
        theirs = BatchedModel(density_for_draws(replaced, placement, samples))
        last = positions[:CHECKED_CHAINS, -1]
        require_density(model, last, on_host(theirs, placement.device)(last)[0])
    team.prepare(positions[0, -1], team.iterations(0, draws))
    state, settings, earlier = adopt(mcmc, samples, positions, model, team.options.memory_limit)
    return Leg(team.own(state), settings, draws, Earlier(*earlier))


def _keeping_engine(options: Options, run: Any, device: torch.device) -> Options:
    is_ours = isinstance(run, SampleResult) and run._origin is None
    if options.compile != "auto" or not is_ours or run.engine.device != device:
        return options
    return options._replace(
        compile=run.engine.kind == "compiled",
        why_not="the run began uncompiled, and keeps its engine unless compile=True",
    )
