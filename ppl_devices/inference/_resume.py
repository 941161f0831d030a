"""`resume`: more draws from a run, on any device."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from pyro.infer import MCMC
from torch.utils._pytree import tree_map

from ppl_devices.core._checks import whole_number
from ppl_devices.core._errors import InvalidValueError, UnsupportedTypeError, quoted
from ppl_devices.core._placement import CPU, Placement
from ppl_devices.inference._resume_mcmc import adopt, call_of, draws_of, unconstrained_draws
from ppl_devices.inference._sample import Options, draw, prepare, sampling_context
from ppl_devices.models._batched import BatchedModel
from ppl_devices.models._precision import working_placement
from ppl_devices.models._pyro import PyroDensity
from ppl_devices.nuts._state import ChainState, on_host, reevaluated
from ppl_devices.results._sample import ModelCall, SampleResult
from ppl_devices.transfer._wrap import unwrap

_CHECKED_CHAINS = 4


def resume(
    options: Options,
    run: Any,
    *,
    extra_draws: int,
    model: Callable[..., Any] | None,
    args: Sequence[Any] | None,
    kwargs: Mapping[str, Any] | None,
) -> SampleResult:
    if not isinstance(run, SampleResult | MCMC):
        raise UnsupportedTypeError(
            f"resume takes the result of policy.sample, or a Pyro MCMC that has run; found "
            f"{type(run).__name__}."
        )
    draws = whole_number("extra_draws", extra_draws, 1)
    if isinstance(run, SampleResult):
        samples, held = run.samples, run._call.get()
    else:
        samples, held = draws_of(run), call_of(run)
    is_replaced = any(given is not None for given in (model, args, kwargs))
    if held is not None:
        model = held.model if model is None else model
        args = held.args if args is None else args
        kwargs = held.kwargs if kwargs is None else kwargs
    if model is None:
        raise InvalidValueError(
            f"The {type(run).__name__} holds no model. Pass model=, with its args= and kwargs=."
        )
    placement, moved = working_placement(options.placement, "resume")
    with sampling_context(placement, _seed_of(run)):
        batched = BatchedModel(_density(model, args, kwargs, placement, samples))
        call = ModelCall(unwrap(model), tuple(args or ()), dict(kwargs or {}))
        if isinstance(run, SampleResult):
            options = _keeping_engine(options, run, placement.device)
            state, settings = _restored(run, batched), run.state.settings
            chains, warmup = len(state.key), max(0, settings.warmup - int(state.iteration[0]))
            ticker = prepare(options, batched, state.position[0], chains, warmup, draws)
            earlier = run.samples, run.stats
        else:
            positions = unconstrained_draws(samples, batched)
            if held is not None and is_replaced:
                theirs = BatchedModel(_density(*held, placement, samples))
                last = positions[:_CHECKED_CHAINS, -1]
                _require_density(batched, last, on_host(theirs, placement.device)(last)[0])
            ticker = prepare(options, batched, positions[0, -1], len(positions), 0, draws)
            state, settings, earlier = adopt(run, samples, positions, batched, options.memory_limit)
        return draw(options, ticker, call, state, settings, draws, moved=moved, earlier=earlier)


def _seed_of(run: Any) -> int:
    """For a model that draws random numbers of its own."""
    if not isinstance(run, SampleResult):
        return 0
    return (int(run.state.chains.key[0]) + int(run.state.chains.iteration[0])) % 2**63


def _density(
    model: Any, args: Any, kwargs: Any, placement: Placement, samples: Mapping[str, torch.Tensor]
) -> PyroDensity:
    def last_draw(site: dict[str, Any]) -> torch.Tensor | None:
        """The model may not run at the centres of its priors."""
        value = samples.get(site["name"])
        fits = value is not None and value.shape[1] > 0 and value.shape[2:] == site["fn"].shape()
        return value[0, -1] if value is not None and fits else None

    return PyroDensity(model, args, kwargs, placement, jacobian=True, init=last_draw)


def _keeping_engine(options: Options, run: SampleResult, device: torch.device) -> Options:
    if options.compile != "auto" or run.engine.device != device:
        return options
    return options._replace(
        compile=run.engine.kind == "compiled",
        why_not_compiled="the run began uncompiled, and keeps its engine unless compile=True",
    )


def _restored(run: SampleResult, model: BatchedModel) -> ChainState:
    """The run's state in the model's dtype, once the model has proved to be the run's."""
    placement = model.density.placement
    shapes = {block.name: block.shape for block in model.density.layout.blocks}
    if list(shapes.items()) != list(run.state.shapes.items()):
        raise InvalidValueError(
            f"The model has the latent sites {shapes}, but the run has {run.state.shapes}. Resume "
            f"with the run's own model and data, or start afresh with policy.sample."
        )
    stored = run.state.chains
    state: ChainState = tree_map(lambda x: x.to(CPU).to(placement.dtype_for(x.dtype)), stored)
    model.check(state.position[0], "the last draw")
    points = state.position[:_CHECKED_CHAINS]
    _require_density(model, points, stored.log_density[:_CHECKED_CHAINS].to(CPU))
    values = model.site_values(points[:1, None], 0, None)
    if differing := values.keys() ^ run.samples.keys():
        raise InvalidValueError(
            f"Only one of the model and the run has {quoted(sorted(differing))}. Resume with the "
            f"run's own model, and leave run.samples as it was."
        )
    if stored.position.dtype is placement.dtype:
        return state
    return reevaluated(state, on_host(model, placement.device))


def _require_density(model: BatchedModel, points: torch.Tensor, recorded: torch.Tensor) -> None:
    evaluate = on_host(model, model.density.placement.device)
    log_density = evaluate(points)[0]
    # A model that draws random numbers does not even agree with itself.
    noise = (log_density - evaluate(points)[0]).abs().max()
    in_float64 = recorded.dtype is log_density.dtype is torch.float64
    allowed = (1e-6 if in_float64 else 1e-3) * (10 + recorded.abs()) + 1e3 * noise
    is_same = (log_density - recorded).abs() <= allowed
    if len(off := (~is_same).nonzero()):
        raise InvalidValueError(
            f"The model's log density at the run's last draw is {float(log_density[off[0]]):.10g}, "
            f"but the run's was {float(recorded[off[0]]):.10g}: the model or its data has "
            f"changed. Resume with the original ones, or start afresh with policy.sample."
        )
