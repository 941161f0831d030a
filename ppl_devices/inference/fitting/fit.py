"""`fit`: joins a Pyro model and guide to stochastic variational inference."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
import pyro
import torch
from pyro.infer import ELBO, SVI, Trace_ELBO
from pyro.optim import PyroOptim
from torch import Tensor
from torch.distributions import transform_to
from torch.distributions.constraints import Constraint
from torch.utils.data import DataLoader

from ppl_devices.checkpoint.generators import decode_states, encode_states
from ppl_devices.checkpoint.restart import Restart
from ppl_devices.core.autograd import differentiating, without_autocast
from ppl_devices.core.checks import checked_seed, whole_number
from ppl_devices.core.errors import warn
from ppl_devices.core.memory import explaining_out_of_memory
from ppl_devices.core.options import RunOptions
from ppl_devices.core.placement import CPU, Placement
from ppl_devices.core.random import next_seed, private_randomness, random_states, set_random_states
from ppl_devices.core.staging import copy_all
from ppl_devices.inference.fitting._arguments import (
    checked_call,
    checked_patience,
)
from ppl_devices.inference.fitting._bad_step import BadStep
from ppl_devices.inference.fitting._batches import Batches
from ppl_devices.inference.fitting._checkpoint import FitCheckpoint
from ppl_devices.inference.fitting._identity import settings_of
from ppl_devices.inference.fitting._loop import take_steps
from ppl_devices.inference.fitting._shards import FitShards
from ppl_devices.inference.fitting._source import Source
from ppl_devices.inference.fitting._state import FitState
from ppl_devices.inference.fitting._tracer import Tracer
from ppl_devices.inference.fitting.step.losses import without_jit
from ppl_devices.models.pyro.step_shards import ShardChecks, Weighted, check_loss
from ppl_devices.models.shards import checked_sites
from ppl_devices.ranks.collectives import Ranks, join_ranks
from ppl_devices.results.fit import FitResult, HeldParameters, Stop
from ppl_devices.results.sample import HeldCall, ModelCall
from ppl_devices.transfer.activate import default_dtype
from ppl_devices.transfer.move import move, to_cpu
from ppl_devices.transfer.pyro_private import stored_constraints
from ppl_devices.transfer.wrap import unwrap

_DEFAULT_RATE = 0.01


def fit(
    options: RunOptions,
    model: Callable[..., Any],
    guide: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    *,
    steps: int,
    optim: PyroOptim | None,
    loss: ELBO | Callable[..., object] | None,
    batches: Iterable[Any] | None,
    patience: int | None,
    min_delta: float,
    seed: int | None,
    checkpoint: object,
    checkpoint_every: float,
    shard_sites: object,
) -> FitResult:
    """See `DevicePolicy.fit`."""
    placement = options.placement
    with (
        join_ranks(placement.device, "fit", alone=shard_sites is None) as ranks,
        ExitStack() as stack,
    ):
        if batches is None and isinstance(args, DataLoader | Iterator):
            args, batches = (), args
        steps, seed = whole_number("steps", steps, 1), checked_seed(seed)
        stopping = checked_patience(patience, min_delta, steps, loss)
        optim = pyro.optim.Adam({"lr": _DEFAULT_RATE}) if optim is None else optim
        loss = without_jit(Trace_ELBO() if loss is None else loss)
        given = checked_call(placement, model, guide, args, kwargs, optim, loss, batches)
        sites = checked_sites(shard_sites)
        if shard_sites is not None:
            check_loss(loss)
            ending = {"steps": steps, "patience": str(patience), "min_delta": float(min_delta)}
            ranks.require_same("the call", ending | settings_of(optim, loss, seed, sites))
        restart = stack.enter_context(Restart(checkpoint, checkpoint_every, ranks))

        source = _enter_randomness(stack, placement.device, seed, batches, restart.saves, ranks)
        stack.enter_context(_fitting_context(placement))
        # One move, so that a lack of memory leaves all as it was.
        svi, arguments = move((SVI(model, guide, optim, loss), given), placement)
        weights = functools.partial(Weighted, sites, ranks.size) if ranks.size > 1 else nullcontext
        state = FitState(svi, arguments, placement, weights)
        tracer = Tracer(state, options, steps, ranks)
        stream = Batches(source, options, tracer.watch)
        saving: FitCheckpoint | None = None
        shards: FitShards | None = None

        def result(stopped_by: Stop) -> FitResult:
            call = given if stream.first is None else stream.first.call(stream.first.tensors, given)
            values = _snapshot(state)
            return FitResult(
                losses=torch.from_numpy(np.array(state.losses)),
                params={name: transform_to(kind)(x).clone() for name, (x, kind) in values.items()},
                guide=guide,
                optim=optim,
                engine=(shards or tracer).engine(),
                stopped_by=stopped_by,
                _call=HeldCall(None if sites else ModelCall(unwrap(model), *call)),
                _parameters=HeldParameters(values, state.parameters),
                _streamed=stream.streams,
            )

        def save_if_due() -> None:
            if saving and restart.is_due():
                saving.save(result("interrupt"))

        try:
            if restart.saves:
                settings = settings_of(optim, loss, seed, sites if ranks.size > 1 else ())
                saving = FitCheckpoint(restart, ranks, state, tracer, stream, settings, given)
                saving.resume(steps, stopping.is_over)
            if sites:
                shards = FitShards(state, tracer, ShardChecks(sites, state, batches, ranks), ranks)
            stop = take_steps(
                state,
                tracer,
                stream,
                shards,
                steps=steps,
                patience=stopping,
                progress=options.progress and ranks.is_first,
                save_if_due=save_if_due,
            )
        except BadStep as bad:
            raise bad.for_caller(result("non-finite")) from bad.__cause__
        if stop is None and ranks.size > 1:
            raise KeyboardInterrupt  # The other ranks are elsewhere, and must hear of a failure.
        if stop and shards:
            shards.finish(stream.first)
        fitted = result(stop or "interrupt")
        if stop and saving:
            saving.save(fitted, is_last=True)
        _warn_if_unfinished(fitted, steps, restart.saves)
        return fitted


def _enter_randomness(
    stack: ExitStack,
    device: torch.device,
    seed: int | None,
    batches: Iterable[object] | None,
    is_saved: bool,
    ranks: Ranks,
) -> Source | None:
    """Gives the batches their own random stream, and the steps that of rank 0."""
    if seed is not None:
        stack.enter_context(private_randomness([device], seed))
    source = None if batches is None else Source(batches, device, is_saved)
    if source is not None:
        # Its stream derives from the global one. Advancing that gives the next fit another shuffle.
        stack.callback(lambda: source.has_drawn() and next_seed())
    first = ranks.from_first(encode_states(random_states([device])))
    if not ranks.is_first:
        stack.callback(set_random_states, random_states([device]))
        set_random_states(decode_states(first, device))
    return source


@contextmanager
def _fitting_context(placement: Placement) -> Iterator[None]:
    """Shields the steps from the caller's modes."""
    lack = (
        f"Fitting ran out of memory on {placement.device}; the steps taken are kept. Stream the "
        "data as batches=, make those smaller, or use a policy with float32."
    )
    # Autocast keeps its casts of the weights until it ends, so no step would see an update.
    with (
        differentiating(),
        without_autocast(),
        default_dtype(placement.dtype),
        explaining_out_of_memory(lack),
    ):
        yield


def _snapshot(state: FitState) -> dict[str, tuple[Tensor, Constraint]]:
    """Each parameter's unconstrained value and its constraint, on the host."""
    kinds = {**state.constraints, **stored_constraints(pyro.get_param_store())}
    values = copy_all(list(state.parameters.values()), Placement(CPU))
    return {
        name: (value, to_cpu(kinds[name]))
        for name, value in zip(state.parameters, values, strict=True)
    }


def _warn_if_unfinished(result: FitResult, steps: int, is_saved: bool) -> None:
    done = len(result.losses)
    if result.stopped_by == "interrupt":
        how = "as it was called" if is_saved else "with the same guide and optim=result.optim"
        warn(
            f"Fitting was interrupted after {done} of {steps} steps. To carry on, call fit again "
            f"{how}."
        )
    elif result.stopped_by == "batches":
        warn(
            f"The batches ran out after {done} of {steps} steps. A generator is read once; a "
            "DataLoader or a list is read again for as long as there are steps."
        )
