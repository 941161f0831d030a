"""`fit`: joins a Pyro model and guide to stochastic variational inference."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

import pyro
import torch
from pyro.infer import ELBO, SVI, Trace_ELBO
from pyro.optim import PyroOptim
from torch import Tensor
from torch.distributions import transform_to
from torch.utils.data import DataLoader

from ppl_devices.core._autograd import differentiating
from ppl_devices.core._errors import InvalidValueError, UnsupportedTypeError, warn
from ppl_devices.core._memory import OutOfMemoryError, is_out_of_memory
from ppl_devices.core._placement import CPU, Placement
from ppl_devices.core._random import private_randomness
from ppl_devices.inference._fit_batches import Batches, Call
from ppl_devices.inference._fit_loop import Loop, Patience
from ppl_devices.inference._fit_stock import BadStep, StockSteps
from ppl_devices.inference._fit_tracing import Options, Tracer
from ppl_devices.inference._sample import whole_number
from ppl_devices.results._fit import FitResult, HeldParameters, NonFiniteLossError, Stop
from ppl_devices.results._sample import HeldCall, ModelCall
from ppl_devices.svi._losses import without_jit
from ppl_devices.transfer._activate import default_dtype
from ppl_devices.transfer._move import move, to_cpu
from ppl_devices.transfer._wrap import unwrap

_DEFAULT_RATE = 0.01


def fit(
    options: Options,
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
    if batches is None and isinstance(args, DataLoader | Iterator):
        args, batches = (), args
    steps, stopping = whole_number("steps", steps, 1), _patience(patience, min_delta)
    seed = None if seed is None else whole_number("seed", seed, 0, 2**64 - 1)
    optim = pyro.optim.Adam({"lr": _DEFAULT_RATE}) if optim is None else optim
    loss = Trace_ELBO() if loss is None else loss
    placement = options.placement
    _check(placement, model, guide, args, kwargs, optim, loss, batches)
    given = Call(tuple(args), dict(kwargs or {}))
    stream = Batches(batches, placement, options.memory_limit)

    with _fitting_context(placement, seed):
        # One move, so that a lack of memory leaves all as it was.
        svi, rest = move((SVI(model, guide, optim, without_jit(loss)), given), placement)
        stock = StockSteps(svi, placement.device)
        loop = Loop(stock, Tracer(stock, rest, options, steps), stream)

        def result(stopped_by: Stop) -> FitResult:
            call = given if stream.first is None else stream.first.call(stream.first.tensors, given)
            values = _snapshot(stock)
            return FitResult(
                losses=torch.tensor(loop.losses, dtype=torch.float64, device=CPU),
                params={name: transform_to(kind)(x).clone() for name, (x, kind) in values.items()},
                guide=guide,
                optim=optim,
                engine=loop.engine(placement.device),
                stopped_by=stopped_by,
                _call=HeldCall(ModelCall(unwrap(model), *call)),
                _parameters=HeldParameters(values, stock.parameters),
                _streamed=stream.streams,
            )

        try:
            fitted = result(loop.run(steps, stopping, progress))
        except BadStep as bad:
            raise _non_finite(bad, result("non-finite")) from bad.__cause__
    _warn_if_unfinished(fitted, steps)
    return fitted


def _check(
    placement: Placement,
    model: Any,
    guide: Any,
    args: Any,
    kwargs: Any,
    optim: Any,
    loss: Any,
    batches: Any,
) -> None:
    if placement.device.type == "meta":
        raise InvalidValueError('fit needs values, and "meta" holds none. Use a real device.')
    if type(model).__module__.partition(".")[0] == "pymc":
        raise UnsupportedTypeError(
            "policy.fit takes a Pyro model, and found a PyMC model. Use pm.fit for it."
        )
    expected: dict[str, tuple[Any, Any, str]] = {
        "model": (model, Callable, "a Pyro model"),
        "guide": (guide, Callable, "a guide, such as AutoNormal(model)"),
        "args": (args, tuple | list, "a tuple, such as args=(x,)"),
        "kwargs": (kwargs, Mapping | None, "a dict"),
        "optim": (optim, PyroOptim, 'a Pyro optimiser, such as pyro.optim.Adam({"lr": 0.01})'),
        "loss": (loss, ELBO | Callable, "an ELBO, such as Trace_ELBO(), or a function"),
        "batches": (batches, Iterable | None, "a DataLoader or another iterable of minibatches"),
    }
    for name, (value, kind, description) in expected.items():
        if isinstance(value, type):
            raise UnsupportedTypeError(
                f"{name} must be {description}; found the class {value.__name__} itself."
            )
        if not isinstance(value, kind) or isinstance(value, Tensor | str):
            raise UnsupportedTypeError(
                f"{name} must be {description}; found a {type(value).__name__}."
            )


def _patience(patience: object, min_delta: object) -> Patience | None:
    if not isinstance(min_delta, Real) or not 0 <= float(min_delta) < math.inf:
        raise InvalidValueError(f"min_delta must be a number, 0 or more; found {min_delta!r}.")
    if patience is not None:
        return Patience(whole_number("patience", patience, 1), float(min_delta))
    if min_delta:
        raise InvalidValueError("min_delta is for early stopping. Give patience= as well.")
    return None


@contextlib.contextmanager
def _fitting_context(placement: Placement, seed: int | None) -> Iterator[None]:
    """Shields the steps from the caller's modes, and with a seed the caller's random state."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(differentiating())
        for kind in {CPU.type, placement.device.type}:
            # Autocast keeps its casts of the weights until it ends, so no step would see an update.
            if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        stack.enter_context(default_dtype(placement.dtype))
        if seed is not None:
            stack.enter_context(private_randomness([placement.device], seed))
        try:
            yield
        except RuntimeError as error:
            if isinstance(error, OutOfMemoryError) or not is_out_of_memory(error):
                raise
            raise OutOfMemoryError(
                f"Fitting ran out of memory on {placement.device}; the steps taken are kept. "
                "Stream the data as batches=, make those smaller, or use a policy with float32."
            ) from error


def _snapshot(stock: StockSteps) -> dict[str, tuple[Tensor, Any]]:
    """Each parameter's unconstrained value and its constraint, on the host."""
    kinds = {**stock.constraints, **pyro.get_param_store()._constraints}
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


def _warn_if_unfinished(result: FitResult, steps: int) -> None:
    done = len(result.losses)
    if result.stopped_by == "interrupt":
        warn(
            f"Fitting was interrupted after {done} of {steps} steps. To carry on, call fit again "
            "with the same guide and optim=result.optim."
        )
    elif result.stopped_by == "batches":
        warn(
            f"The batches ran out after {done} of {steps} steps. A generator is read once; a "
            "DataLoader or a list is read again for as long as there are steps."
        )
