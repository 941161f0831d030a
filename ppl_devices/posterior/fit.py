"""The result of `policy.fit`."""

from dataclasses import replace

import pyro

from ppl_devices.core.errors import InvalidValueError, warn
from ppl_devices.posterior.guide import GUIDE_DRAWS, fitted_guide, from_guide
from ppl_devices.posterior.source import Request, Source
from ppl_devices.results.fit import FitResult


def read(result: FitResult, request: Request) -> Source:
    if (unfilled := result._unfilled.get()) is not None and unfilled.obstacle:
        raise InvalidValueError(unfilled.obstacle)
    call = result._call.get()
    model, args, kwargs = call or (request.model, (), {})
    if model is None:
        raise InvalidValueError(
            "This FitResult holds no model. Pass model=, with its args= and kwargs=."
        )
    if result._streamed and (args or kwargs) and request.args is None and request.kwargs is None:
        warn(
            "The fit streamed its data, so the export covers the first minibatch alone. To choose "
            "the data, pass args= and kwargs=."
        )
    _restore_parameters(result, request)
    guide = fitted_guide(result.guide, request, args, kwargs)
    source = from_guide(guide, model, request.draws or GUIDE_DRAWS, request, args, kwargs)
    attrs = {"steps": len(result.losses), "engine": str(result.engine)}
    return replace(source, attrs=source.attrs | attrs)


def _restore_parameters(result: FitResult, request: Request) -> None:
    """Until the request ends, whatever has been trained or cleared since the fit."""
    isolation = request.isolation  # It puts the store's own entries back.
    values, live = result._parameters.values(), result._parameters.live()
    for name, (value, _) in values.items():
        held = live[name].data
        request.cleanup.callback(held.copy_, held.clone())
        held.copy_(value)
    kinds = {name: kind for name, (_, kind) in values.items()}
    pyro.get_param_store().set_state({"params": live, "constraints": kinds})
    isolation.protect(result.guide)
