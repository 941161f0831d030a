"""`fit`: joins a Pyro model and guide to stochastic variational inference."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from numbers import Real
from typing import Any

import pyro
from pyro.infer import SVI, Trace_ELBO
from torch import Tensor
from torch.distributions import transform_to
from torch.utils.data import DataLoader

from ppl_devices.checkpoint.restart import Restart
from ppl_devices.core.autograd import differentiating, without_autocast
from ppl_devices.core.checks import checked_seed, whole_number
from ppl_devices.core.errors import InvalidValueError, warn
from ppl_devices.core.memory import explaining_out_of_memory
from ppl_devices.core.options import RunOptions
from ppl_devices.core.placement import CPU, Placement
from ppl_devices.core.random import next_seed, private_randomness, random_states, set_random_states
from ppl_devices.inference.fitting._arguments import checked_call, explaining_arrays
from ppl_devices.inference.fitting._batches import Batches
from ppl_devices.inference.fitting._checkpoint import Checkpoint
from ppl_devices.inference.fitting._identity import settings_of
from ppl_devices.inference.fitting._loop import Loop, Patience
from ppl_devices.inference.fitting._random import states_from, stored_states
from ppl_devices.inference.fitting._shards import SharedLoop
from ppl_devices.inference.fitting._source import Source
from ppl_devices.inference.fitting._state import BadStep, StockSteps
from ppl_devices.inference.fitting._tracer import Tracer
from ppl_devices.inference.fitting.step.losses import without_jit
from ppl_devices.models.pyro.step_shards import ShardChecks, Weighted, check_loss
from ppl_devices.models.shards import checked_sites
from ppl_devices.ranks.collectives import ALONE, Ranks, join_ranks
from ppl_devices.results.fit import FitResult, HeldParameters, NonFiniteLossError, Stop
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
    optim: Any,
    loss: Any,
    batches: Iterable[Any] | None,
    patience: int | None,
    min_delta: float,
    seed: int | None,
    checkpoint: Any,
    checkpoint_every: float,
    shard_sites: Any,
    progress: bool,
) -> FitResult:
    """See `DevicePolicy.fit`."""
    placement = options.placement
    joined = nullcontext(ALONE) if shard_sites is None else join_ranks(placement.device, "fit")
    with joined as ranks, ExitStack() as stack:
        if batches is None and isinstance(args, DataLoader | Iterator):
            args, batches = (), args
        steps, stopping = whole_number("steps", steps, 1), _patience(patience, min_delta)
        seed = checked_seed(seed)
        optim = pyro.optim.Adam({"lr": _DEFAULT_RATE}) if optim is None else optim
        loss = without_jit(Trace_ELBO() if loss is None else loss)
        given = checked_call(placement, model, guide, args, kwargs, optim, loss, batches)
        sites = checked_sites(shard_sites)
        if shard_sites is not None:
            check_loss(loss)
            ending = {"steps": steps, "patience": str(patience), "min_delta": float(min_delta)}
            ranks.require_same("the call", ending | settings_of(optim, loss, seed, sites))
        restart = stack.enter_context(Restart(checkpoint, checkpoint_every, ranks))

        stream = _enter_randomness(stack, options, seed, batches, restart.saves, ranks)
        stack.enter_context(_fitting_context(placement))
        # One move, so that a lack of memory leaves all as it was.
        svi, rest = move((SVI(model, guide, optim, loss), given), placement)
        stock = StockSteps(svi, placement.device)
        loop = _loop(stock, Tracer(stock, rest, options, steps, ranks), stream, sites, ranks)

        def result(stopped_by: Stop) -> FitResult:
            call = given if stream.first is None else stream.first.call(stream.first.tensors, given)
            values = _snapshot(stock)
            return FitResult(
                losses=loop.loss_tensor(),
                params={name: transform_to(kind)(x).clone() for name, (x, kind) in values.items()},
                guide=guide,
                optim=optim,
                engine=loop.engine(),
                stopped_by=stopped_by,
                _call=HeldCall(None if sites else ModelCall(unwrap(model), *call)),
                _parameters=HeldParameters(values, stock.parameters),
                _streamed=stream.streams,
            )

        saving = None
        try:
            with explaining_arrays(given, loop.losses):
                if restart.saves:
                    settings = settings_of(optim, loss, seed, sites if ranks.size > 1 else ())
                    saving = Checkpoint(restart, ranks, loop, placement, settings, given, result)
                    saving.resume(steps, stopping.is_over if stopping else lambda _: False)
                pause = saving.save_if_due if saving else lambda: False
                stop = loop.run(steps, stopping, progress and ranks.is_first, pause)
        except BadStep as bad:
            raise _non_finite(bad, result("non-finite")) from bad.__cause__
        if loop.is_between_steps:
            loop.finish()
            if saving is not None:
                saving.save(stop, is_last=True)
        elif ranks.size > 1:
            raise KeyboardInterrupt  # The other ranks are somewhere else, and learn of it thus.
        fitted = result(stop)
        fitted = replace(fitted, losses=fitted.losses.clone())  # The loop's have room to grow.
        _warn_if_unfinished(fitted, steps, restart.saves)
        return fitted


class _Checked:
    """The parts of a fit that the checks of shards read."""

    def __init__(self, stock: StockSteps, memory: Any) -> None:
        self._stock, self.changing_tensors = stock, memory.buffers
        self.unmarked, self.frozen_parameters = memory.unmarked, memory.frozen_parameters

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)


def _loop(
    stock: StockSteps, tracer: Tracer, stream: Batches, sites: Sequence[str], ranks: Ranks
) -> Loop:
    if not sites:
        return Loop(stock, tracer, stream)
    if ranks.size > 1:
        stock.handler = lambda: Weighted(sites, ranks.size)
    batches = None if stream.source is None else stream.source.iterable
    checks = ShardChecks(sites, _Checked(stock, tracer.memory), batches, ranks)
    return SharedLoop(stock, tracer, stream, checks, ranks)


def _patience(patience: object, min_delta: object) -> Patience | None:
    if not isinstance(min_delta, Real) or not 0 <= float(min_delta) < math.inf:
        raise InvalidValueError(f"min_delta must be a number, 0 or more; found {min_delta!r}.")
    if patience is not None:
        return Patience(whole_number("patience", patience, 1), float(min_delta))
    if min_delta:
        raise InvalidValueError("min_delta is for early stopping. Give patience= as well.")
    return None


def _enter_randomness(
    stack: ExitStack,
    options: RunOptions,
    seed: int | None,
    batches: Iterable[Any] | None,
    is_saved: bool,
    ranks: Ranks,
) -> Batches:
    """Gives the batches their own random stream, and the steps that of rank 0."""
    device = options.placement.device
    if seed is not None:
        stack.enter_context(private_randomness([device], seed))
    source = None if batches is None else Source(batches, device, is_saved)
    if source is not None:
        stack.callback(lambda: source.has_drawn() and next_seed())  # The next fit shuffles anew.
    first = ranks.from_first(stored_states(random_states([device])))
    if not ranks.is_first:
        stack.callback(set_random_states, random_states([device]))
        set_random_states(states_from(first, device))
    return Batches(source, options.placement, options.memory_limit)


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


def _snapshot(stock: StockSteps) -> dict[str, tuple[Tensor, Any]]:
    """Each parameter's unconstrained value and its constraint, on the host."""
    kinds = {**stock.constraints, **stored_constraints(pyro.get_param_store())}
    return {
        name: (parameter.detach().to(CPU, copy=True), to_cpu(kinds[name]))
        for name, parameter in stock.parameters.items()
    }


def _non_finite(bad: BadStep, result: FitResult) -> NonFiniteLossError:
    step = len(result.losses)
    where = "though no one site is to blame" if bad.site is None else f'at the site "{bad.site}"'
    if bad.stepped_back:
        kept = f"The update of step {step - 1} led there, and has been undone."
        remedy = "Lower the learning rate, use ClippedAdam, or constrain the parameter"
    else:
        kept = "The parameters are as they were before this step."
        remedy = "Check that site's data, and that its distribution suits every value it may get"
    error = NonFiniteLossError(
        f"{bad.what} in step {step} (counting from 0), {where}. {kept} {remedy}. The fit so far "
        "is in the parameter store, and is this error's .result."
    )
    error.step, error.site, error.result = step, bad.site, result
    return error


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
