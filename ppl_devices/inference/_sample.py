"""`sample`: joins a Pyro model to the No-U-Turn sampler."""

import contextlib
import dataclasses
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppl_devices.core._autograd import outside_inference_mode
from ppl_devices.core._checks import whole_number
from ppl_devices.core._errors import InvalidValueError, UnsupportedTypeError, warn
from ppl_devices.core._memory import OutOfMemoryError, is_out_of_memory
from ppl_devices.core._placement import CPU, Placement
from ppl_devices.core._random import private_randomness
from ppl_devices.inference._sample_engine import Compile, TickEngine
from ppl_devices.inference._sample_run import Gathering, Group, run_chains
from ppl_devices.inference._sample_warnings import warn_of_trouble
from ppl_devices.models._batched import BatchedModel
from ppl_devices.models._chain_starts import first_point, starting_points
from ppl_devices.models._precision import working_placement
from ppl_devices.models._pyro import PyroDensity
from ppl_devices.nuts._block import block_length, new_workspace
from ppl_devices.nuts._random import chain_keys
from ppl_devices.nuts._schedule import Settings
from ppl_devices.nuts._state import ChainState, on_host, reevaluated, start_chains
from ppl_devices.results._sample import HeldCall, ModelCall, SampleResult, SampleState
from ppl_devices.transfer._activate import default_dtype

_GREATEST_DEPTH = 20


class Options(NamedTuple):
    """What the policy and the caller say about how to run."""

    placement: Placement
    memory_limit: int | None
    compile: Compile
    progress: bool
    why_not_compiled: str = "the policy has compile=False"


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
) -> SampleResult:
    draws, chains = whole_number("draws", draws, 1), whole_number("chains", chains, 1)
    settings = Settings(
        warmup=whole_number("warmup", warmup, 0),
        target_accept=_checked_target(target_accept),
        max_depth=whole_number("max_depth", max_depth, 1, _GREATEST_DEPTH),
    )
    seed = secrets.randbits(63) if seed is None else whole_number("seed", seed, 0, 2**64 - 1)
    if type(model).__module__.partition(".")[0] == "pymc":
        raise UnsupportedTypeError(
            "policy.sample takes a Pyro model, and found a PyMC model. Use pm.sample for it."
        )
    placement, moved = working_placement(options.placement, "sample")
    with sampling_context(placement, seed):
        density = PyroDensity(model, args, kwargs, placement, jacobian=True, init=init)
        batched, keys = BatchedModel(density), chain_keys(seed, chains, CPU)
        first = first_point(batched, init, keys)
        ticker = prepare(options, batched, first, chains, settings.warmup, draws)
        points = starting_points(batched, init, keys, first)
        state = start_chains(on_host(batched, placement.device), points, keys)
        call = ModelCall(density.model, tuple(args or ()), dict(kwargs or {}))
        return draw(options, ticker, call, state, settings, draws, moved=moved)


def prepare(
    options: Options, model: BatchedModel, point: Tensor, chains: int, warmup: int, draws: int
) -> TickEngine:
    """Trace `model` at `point`, and choose the engine."""
    model.trace(point.to(model.density.placement.device))
    # Runs that differ only in how soon they stop choose the same engine, so one continues another.
    iterations = warmup + max(draws, warmup)
    return TickEngine(model, chains, options.compile, iterations, options.why_not_compiled)


def draw(
    options: Options,
    ticker: TickEngine,
    call: ModelCall,
    state: ChainState,
    settings: Settings,
    draws: int,
    *,
    moved: str | None,
    earlier: tuple[Group, Group] | None = None,
) -> SampleResult:
    """Finish any warm-up, then add `draws` draws to the `earlier` samples and statistics."""
    model, start = ticker.model, state
    device = model.density.placement.device
    length = block_length(start.position, settings, options.memory_limit)
    work = new_workspace(start.position, settings, length, device)
    while True:
        stepper, engine = ticker.stepper(start, work)
        gathering = Gathering(model, start, settings, draws, options.memory_limit)
        state = run_chains(start, settings, stepper, work, gathering, progress=options.progress)
        if model.confirms(state.position, state.log_density):
            break
        start = reevaluated(start, on_host(model, device))

    samples, stats = gathering.samples, gathering.stats
    if earlier is not None:
        samples, stats = _joined(earlier[0], samples), _joined(earlier[1], stats)
    reason = "; ".join(filter(None, [moved, engine.reason])) or None
    shapes = {block.name: block.shape for block in model.density.layout.blocks}
    run = SampleResult(
        samples=samples,
        stats=stats,
        state=SampleState(state, settings, shapes),
        engine=dataclasses.replace(engine, reason=reason),
        _call=HeldCall(call),
    )
    if gathering.count < draws:
        warn(
            f"Sampling was interrupted after {gathering.count} of {draws} draws a chain. Continue "
            f"it with policy.resume(run, extra_draws={draws - gathering.count})."
        )
    else:
        warn_of_trouble(run, shapes, gathering.saturations, draws)
    return run


@contextlib.contextmanager
def sampling_context(placement: Placement, seed: int) -> Iterator[None]:
    """Shields the caller's random state from the model, and the sampler from the caller's modes."""
    try:
        with (
            outside_inference_mode(),
            torch.autocast(CPU.type, enabled=False),
            default_dtype(placement.dtype),  # as when the graph was recorded
            private_randomness([placement.device], seed),
        ):
            yield
    except RuntimeError as error:
        if isinstance(error, OutOfMemoryError) or not is_out_of_memory(error):
            raise
        raise OutOfMemoryError(
            f"Sampling ran out of memory on {placement.device}, where all chains evaluate the "
            f"model at once. Run fewer chains, or give the policy a memory_limit or float32."
        ) from error


def _checked_target(target: object) -> float:
    if not isinstance(target, Real):
        raise UnsupportedTypeError(f"target_accept must be a number; found {target!r}.")
    if not 0 < float(target) < 1:
        raise InvalidValueError(
            f"target_accept must be strictly between 0 and 1, such as 0.8 or 0.95; found {target}."
        )
    return float(target)


def _joined(earlier: Group, later: Group) -> Group:
    return {name: torch.cat([earlier[name].to(new), new], dim=1) for name, new in later.items()}
