"""The result of `policy.fit`."""

from dataclasses import replace

import pyro

from ppl_devices.core.errors import InvalidValueError, quoted, warn
from ppl_devices.models.pyro.sandbox import sandbox
from ppl_devices.models.sites import names_of
from ppl_devices.posterior.guide import GUIDE_DRAWS, fitted_guide, from_guide
from ppl_devices.posterior.source import Call, Posterior, Request
from ppl_devices.results.fit import FitResult


def read(result: FitResult, request: Request) -> Posterior:
    if (unfilled := result._unfilled.get()) is not None and unfilled.obstacle:
        raise InvalidValueError(unfilled.obstacle)
    held = Call(*(result._call.get() or ()))
    if held.model is None and request.model is None:
        raise InvalidValueError(
            "This FitResult holds no model. Pass model=, with its args= and kwargs=."
        )
    if (
        result._streamed
        and (held.args or held.kwargs)
        and request.args is None
        and request.kwargs is None
    ):
        warn(
            "The fit streamed its data, so the export covers the first minibatch alone. To choose "
            "the data, pass args= and kwargs=."
        )
    _restore_parameters(result, request)
    guide = fitted_guide(result.guide, request, held, result.params)
    source = from_guide(guide, held, request.draws or GUIDE_DRAWS, request)
    if result._streamed and guide.is_on_fitted_data:
        _check_no_rows_of_first_batch(source)
    attrs = {"steps": len(result.losses), "engine": str(result.engine)}
    return replace(source, attrs=source.attrs | attrs)


def _restore_parameters(result: FitResult, request: Request) -> None:
    """Until the request ends, whatever has been trained or cleared since the fit."""
    request.scope.enter_context(sandbox())  # It puts the store's own entries back.
    values, live = result._parameters.values(), result._parameters.live()
    for name, (value, _) in values.items():
        held = live[name].data
        request.scope.callback(held.copy_, held.clone())
        held.copy_(value)
    kinds = {name: kind for name, (_, kind) in values.items()}
    pyro.get_param_store().set_state({"params": live, "constraints": kinds})


def _check_no_rows_of_first_batch(posterior: Posterior) -> None:
    """A guide that ran on a fit's first minibatch has drawn for those rows, not the caller's."""
    sites, drawn = posterior.sites, posterior.draws
    predicted = [name for name in names_of(sites, "latent", "observed") if name not in drawn]
    rows = {sites[name].plates for name in predicted if sites[name].plates}
    if local := [name for name in drawn if sites[name].plates in rows]:
        raise InvalidValueError(
            f"The guide fails on these arguments, and the fit holds only its first minibatch, so "
            f"the draws of {quoted(local)} would belong to other rows. Pass all that the guide "
            "reads, such as the observations, or name the site in redraw= to draw from the model."
        )
