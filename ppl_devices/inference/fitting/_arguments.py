"""Checking what `fit` is given."""

import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from numbers import Real
from typing import Any

import numpy as np
from pyro.infer import ELBO
from pyro.optim import PyroOptim
from torch import Tensor

from ppl_devices.core.calls import require_values
from ppl_devices.core.checks import whole_number
from ppl_devices.core.errors import InvalidValueError, UnsupportedTypeError
from ppl_devices.core.placement import Placement
from ppl_devices.inference.fitting._batches import Arguments
from ppl_devices.inference.fitting._loop import Patience
from ppl_devices.inference.fitting.step.losses import without_value
from ppl_devices.models.model import as_model


def checked_call(
    placement: Placement,
    model: Any,
    guide: object,
    args: Any,
    kwargs: Any,
    optim: object,
    loss: object,
    batches: Any,
) -> Arguments:
    require_values(placement.device, "fit")
    if as_model(model).library == "pymc":
        raise UnsupportedTypeError(
            "policy.fit takes a Pyro model, and found a PyMC model. Use pm.fit for it."
        )
    checked = as_model(model, args, kwargs, placement)
    expected: dict[str, tuple[Any, Any, str]] = {
        "model": (model, Callable, "a Pyro model"),
        "guide": (guide, Callable, "a guide, such as AutoNormal(model)"),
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
    call = Arguments(checked.args, checked.kwargs)
    if _is_one_data_set(batches, model, call):
        raise UnsupportedTypeError(
            f"batches holds {len(batches)} arrays that look like the model's arguments, and each "
            "step would get one of them. Pass them as args=, or pass "
            "batches=DataLoader(TensorDataset(...), batch_size)."
        )
    return call


def checked_patience(patience: object, min_delta: object, steps: int, loss: object) -> Patience:
    if not isinstance(min_delta, Real) or not 0 <= float(min_delta) < math.inf:
        raise InvalidValueError(f"min_delta must be a number, 0 or more; found {min_delta!r}.")
    if patience is None and min_delta:
        raise InvalidValueError("min_delta is for early stopping. Give patience= as well.")
    if patience is not None and without_value(loss) is not None:
        raise InvalidValueError(
            "patience compares losses, and TraceTailAdaptive_ELBO gives only a gradient. Leave "
            "patience out, or use another loss."
        )
    window = steps if patience is None else whole_number("patience", patience, 1)
    return Patience(window, float(min_delta))


def _is_one_data_set(batches: object, model: object, call: Arguments) -> bool:
    """As in `batches=(X, Y)`."""
    if not isinstance(batches, tuple | list) or len(batches) < 2:
        return False
    if not all(isinstance(each, Tensor | np.ndarray) and each.ndim for each in batches):
        return False
    if len({len(each) for each in batches}) > 1 or not _takes(model, batches, call):
        return False
    return len({each.ndim for each in batches}) > 1 or not _takes(model, batches[:1], call)


def _takes(model: Any, first: Sequence[Any], call: Arguments) -> bool:
    try:
        inspect.signature(getattr(model, "forward", model)).bind(*first, *call.args, **call.kwargs)
    except (TypeError, ValueError):
        return False
    return True
