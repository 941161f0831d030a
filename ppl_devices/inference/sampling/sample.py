"""`sample`: from a model to chains that are ready to run."""

import secrets
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from ppl_devices.checkpoint.restart import Restart
from ppl_devices.core.checks import checked_seed, whole_number
from ppl_devices.core.errors import InvalidValueError, UnsupportedTypeError
from ppl_devices.core.options import RunOptions
from ppl_devices.core.placement import CPU
from ppl_devices.inference.sampling._buffer import Segment
from ppl_devices.inference.sampling._checkpoint import Beginning, Checkpoint, Request, read_saved
from ppl_devices.inference.sampling._warnings import warn_of_trouble
from ppl_devices.inference.sampling.driver import (
    run_segment,
)
from ppl_devices.inference.sampling.launch import Sharding, launch
from ppl_devices.inference.sampling.runner import Runner, planned_iterations
from ppl_devices.models.chain_starts import first_point, starting_points
from ppl_devices.models.inits import ChainInits
from ppl_devices.models.sites import checked_patterns, matches, select
from ppl_devices.nuts.random import chain_keys
from ppl_devices.nuts.schedule import GREATEST_DEPTH, Settings
from ppl_devices.nuts.state import on_host, start_chains, start_groups
from ppl_devices.ranks.collectives import ALONE
from ppl_devices.results.sample import SampleResult, SampleState


def sample(
    options: RunOptions,
    model: object,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    *,
    draws: int,
    warmup: int,
    chains: int,
    seed: int | None,
    init: object,
    sites: object,
    thin: int,
    target_accept: float,
    max_depth: int,
    checkpoint: object,
    checkpoint_every: float,
    sharding: Sharding,
) -> SampleResult:
    """See `DevicePolicy.sample`."""
    request = Request(
        draws=whole_number("draws", draws, 1),
        chains=whole_number("chains", chains, 1),
        seed=checked_seed(seed),
        settings=Settings(
            warmup=whole_number("warmup", warmup, 0),
            target_accept=_checked_target(target_accept),
            max_depth=whole_number("max_depth", max_depth, 1, GREATEST_DEPTH),
        ),
        sites=None if sites is None else checked_patterns("sites", sites),
        thin=whole_number("thin", thin, 1),
    )
    seed = secrets.randbits(63) if request.seed is None else request.seed
    inits = ChainInits(init, request.chains)

    def task(runner: Runner) -> SampleResult:
        with Restart(checkpoint, checkpoint_every, ALONE) as restart:
            return _run(runner, request, seed, inits, _groups_of(init, request.chains), restart)

    return launch(
        "sample",
        task,
        (model, args, kwargs),
        options,
        sharding,
        read_density=lambda model: model.density(jacobian=True, init=inits.first),
        agreed=request.by_name(),
        chains=request.chains,
        sites=request.sites,
        seed=seed,
    )


def _run(
    runner: Runner,
    request: Request,
    seed: int,
    inits: ChainInits,
    groups: Tensor | None,
    restart: Restart,
) -> SampleResult:
    model, settings = runner.model, request.settings
    saved = read_saved(restart, request, runner)
    keys = chain_keys(seed if saved is None else saved.beginning.seed, request.chains, CPU)
    first = first_point(model, inits.first, keys)
    if saved is None:
        _check_sites(request.sites, runner, first)
        iterations = planned_iterations(settings.warmup, request.draws * request.thin)
        runner.prepare(first, iterations)
        beginning = Beginning(seed, first, starting_points(model, inits, keys, first), iterations)
    else:
        beginning = saved.beginning
        beginning.warn_unless_from(first)
        if not saved.rest.draws:
            warn_of_trouble(saved.run)
            return saved.run
        runner.prepare(beginning.first, beginning.iterations, saved.is_trusted)

    checkpoint = Checkpoint(restart, beginning, runner.is_trusted) if restart.saves else None
    run = None if saved is None else run_segment(runner, saved.rest, checkpoint)
    while run is None:  # A run whose graph proves unfaithful begins again, eagerly.
        points = beginning.points.to(first.dtype)
        groups = start_groups(points) if groups is None else groups
        state = SampleState(
            chains=start_chains(on_host(model, runner.device), points, keys),
            settings=settings,
            shapes=model.density.layout.shapes,
            sites=request.sites,
            thin=request.thin,
            groups=groups if 1 < len(groups.unique()) <= request.chains // 2 else None,
        )
        run = run_segment(runner, Segment(state, request.draws), checkpoint)
    return run


def _groups_of(init: object, chains: int) -> Tensor | None:
    """Chains that go on from an earlier run's stay in the groups in which those began."""
    if isinstance(init, SampleResult) and isinstance(init.state, SampleState):
        groups = init.state.groups
        if groups is not None and len(groups) >= chains:
            return groups.to(CPU)[torch.arange(chains, device=CPU) * len(groups) // chains]
    return None


def _check_sites(sites: Sequence[str] | None, runner: Runner, point: Tensor) -> None:
    if sites is None:
        return
    if not sites:
        raise InvalidValueError("sites is empty. Name the sites to keep, or pass None for all.")
    density, kept = runner.model.density, runner.site_values(point[None, None], 0)
    # A deterministic site is not on offer if it varies with an enumerated one, or between ranks.
    others = (name for name in density.deterministic_names if not matches(name, sites))
    select("sites", sites, list(dict.fromkeys([*density.layout.shapes, *kept, *others])))


def _checked_target(target: object) -> float:
    if not isinstance(target, Real):
        raise UnsupportedTypeError(f"target_accept must be a number; found {target!r}.")
    if not 0 < float(target) < 1:
        raise InvalidValueError(
            f"target_accept must be strictly between 0 and 1, such as 0.8 or 0.95; found {target}."
        )
    return float(target)
