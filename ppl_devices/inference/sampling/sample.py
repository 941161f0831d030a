"""`sample`: joins a Pyro model to the No-U-Turn sampler."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

from ppl_devices.checkpoint.restart import Restart
from ppl_devices.core.calls import checked_arguments, is_pymc_model
from ppl_devices.core.checks import checked_seed, whole_number
from ppl_devices.core.errors import InvalidValueError, UnsupportedTypeError
from ppl_devices.core.placement import CPU
from ppl_devices.inference.sampling._restart import Beginning, Request, Saver
from ppl_devices.inference.sampling._run import Leg
from ppl_devices.inference.sampling._team import Team
from ppl_devices.inference.sampling.draw import draw, finished, sampling_context
from ppl_devices.inference.sampling.engine import Options
from ppl_devices.inference.sampling.shards import Shards
from ppl_devices.models.chain_starts import first_point, starting_points
from ppl_devices.models.model import as_model
from ppl_devices.models.precision import working_placement
from ppl_devices.nuts.random import chain_keys
from ppl_devices.nuts.schedule import Settings
from ppl_devices.nuts.state import on_host, start_chains
from ppl_devices.results.sample import ModelCall, SampleResult

_GREATEST_DEPTH = 20


def sample(
    options: Options,
    model: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    *,
    draws: int,
    warmup: int,
    chains: int,
    seed: int | None,
    init: Any,
    target_accept: float,
    max_depth: int,
    checkpoint: object,
    checkpoint_every: float,
    shards: Shards,
) -> SampleResult:
    """See `DevicePolicy.sample`."""
    request = Request(
        draws=whole_number("draws", draws, 1),
        chains=whole_number("chains", chains, 1),
        seed=checked_seed(seed),
        settings=Settings(
            warmup=whole_number("warmup", warmup, 0),
            target_accept=_checked_target(target_accept),
            max_depth=whole_number("max_depth", max_depth, 1, _GREATEST_DEPTH),
        ),
    )
    if is_pymc_model(model):
        raise UnsupportedTypeError(
            "policy.sample takes a Pyro model, and found a PyMC model. Use pm.sample for it."
        )
    with shards.joined(options.placement, "sample", request.by_name()) as ranks:
        placement, moved = working_placement(options.placement, "sample")
        options = options._replace(why_moved=moved)
        seed = ranks.from_first(secrets.randbits(63) if seed is None else request.seed)

        def run(team: Team) -> SampleResult:
            with Restart(checkpoint, checkpoint_every, team.ranks) as restart:
                return _run(team, request, seed, init, restart)

        with sampling_context(placement, seed):
            density = as_model(model, args, kwargs, placement).density(jacobian=True, init=init)
            call = ModelCall(density.model, *checked_arguments(args, kwargs))
            return shards.run(run, density, call, options, request.chains, ranks)


def _run(team: Team, request: Request, seed: int, init: Any, restart: Restart) -> SampleResult:
    model, settings = team.model, request.settings
    saver = Saver(restart, team)
    stored = saver.read(request)
    keys = chain_keys(seed if stored is None else stored.beginning.seed, request.chains, CPU)
    first = team.ranks.from_first(first_point(model, init, keys))
    if stored is None:
        iterations = team.iterations(settings.warmup, request.draws)
        team.prepare(first, iterations)
        points = team.ranks.from_first(starting_points(model, init, keys, first))
        beginning = Beginning(seed, first, points, iterations)
    else:
        beginning = stored.beginning
        beginning.warn_unless_from(first)
        if not stored.leg.draws:
            return finished(team, stored.run, stored.leg)
        team.prepare(beginning.first, beginning.iterations, is_trusted=stored.is_trusted)

    def afresh() -> Leg:
        evaluate = on_host(model, model.density.placement.device)
        points = team.own(beginning.points).to(first.dtype)
        return Leg(start_chains(evaluate, points, team.own(keys)), settings, request.draws)

    saver.beginning = beginning
    return draw(team, afresh() if stored is None else stored.leg, afresh, saver)


def _checked_target(target: object) -> float:
    if not isinstance(target, Real):
        raise UnsupportedTypeError(f"target_accept must be a number; found {target!r}.")
    if not 0 < float(target) < 1:
        raise InvalidValueError(
            f"target_accept must be strictly between 0 and 1, such as 0.8 or 0.95; found {target}."
        )
    return float(target)
