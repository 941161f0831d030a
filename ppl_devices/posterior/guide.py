"""`SVI` and `Predictive`, which make their draws when asked."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import pyro
from pyro.infer.autoguide import AutoGuide, AutoLaplaceApproximation

from ppl_devices.checkpoint.first_call import pending_of
from ppl_devices.core.errors import InvalidValueError, quoted, warn
from ppl_devices.models.pyro.forward._evaluate import undrawn
from ppl_devices.models.pyro.forward._predict import draw_forward
from ppl_devices.models.pyro.forward.runner import Runner, name_of
from ppl_devices.posterior.notices import warn_of_new_parameters
from ppl_devices.posterior.samples import as_tensors, check_sizes, with_chain_axis
from ppl_devices.posterior.source import Request, Source
from ppl_devices.transfer.wrap import unwrap

GUIDE_DRAWS = 1000


def read_svi(svi: Any, request: Request) -> Source:
    stored = dict(pyro.get_param_store().named_parameters())
    guide = fitted_guide(svi.guide, request)
    trained = {id(parameter) for parameter in getattr(svi.optim, "optim_objs", ())}
    # A module's own parameters have by now taken the place of their namesakes in the store.
    used = dict(pyro.get_param_store().named_parameters())
    foreign = [name for name in dict.fromkeys(guide.parameters) if name in stored]
    if trained and foreign and not any(id(used.get(name)) in trained for name in foreign):
        warn(
            f"The guide reads {quoted(foreign)} from the parameter store, and they are not the "
            "tensors that this SVI trained. Unless you loaded them on purpose, another fit has "
            "replaced them: export each fit before the next one starts."
        )
    source = from_guide(guide, svi.model, request.draws or GUIDE_DRAWS, request)
    model = source.program
    unfitted = undrawn(model, source.draws) if model else []
    is_unconditioned = model and not (model.data or model.names("factor") or request.ignores_data)
    if unfitted and is_unconditioned:
        warn(
            f"The model observes nothing and the guide does not draw {quoted(unfitted)}. If that "
            "is data, pass it: an SVI does not hold its arguments, so give all of them as args=."
        )
    return source


def read_predictive(predictive: Any, request: Request) -> Source:
    count = request.draws or predictive.num_samples
    if predictive.guide is not None:
        guide = fitted_guide(predictive.guide, request)
        source = from_guide(guide, predictive.model, count, request)
    elif predictive.posterior_samples:
        tensors = as_tensors(predictive.posterior_samples, "The Predictive's posterior_samples")
        program = request.bind(tensors, predictive.model)
        sites = program.sites if program else {}
        draws = with_chain_axis(request.needed(tensors, sites), sites, False, request.dims)
        source = Source(draws=draws, program=program)
    else:
        return Source(draws={}, program=request.bind({}, predictive.model), prior_draws=count)
    return replace(source, predicts=True, predicted_sites=tuple(predictive.return_sites or ()))


def fitted_guide(
    fn: Callable[..., Any], request: Request, args: Any = (), kwargs: Any = None
) -> Runner:
    """`args` and `kwargs` are the source's own, if it has any."""
    plain = unwrap(fn)
    if isinstance(plain, AutoGuide) and plain.prototype_trace is None and not pending_of(plain):
        raise InvalidValueError(
            f"The guide {name_of(fn)} has never run, so it has not been fitted. Call svi.step "
            "first; to use saved parameters, call policy.load(path, into=guide)."
        )
    if isinstance(plain, AutoLaplaceApproximation):
        warn(
            "An AutoLaplaceApproximation draws its mode every time. For its Gaussian, export "
            "Predictive(model, guide=guide.laplace_approximation(*args), num_samples=1000)."
        )
    guide = request.bind_function(fn, {}, args, kwargs, missing="draw")
    if guide.new_parameters:
        raise InvalidValueError(
            f"The guide {name_of(fn)} has not been fitted: {quoted(guide.new_parameters)} is not "
            "in the parameter store. Call svi.step first, and export before clearing the store."
        )
    return guide


def from_guide(
    guide: Runner, model: Callable[..., Any], count: int, request: Request, *held: Any
) -> Source:
    # An autoguide's sites are Deltas, so they count as deterministic here.
    names = guide.names("latent") + guide.names("deterministic")
    first = draw_forward(guide, {}, 1, names)
    program = request.bind(first, model, *held)
    sites = program.sites if program else {}
    latent = [name for name in names if name in sites and sites[name].kind == "latent"]
    if program and (latent or not names) and request.needs_only_parameters(latent, sites):
        warn_of_new_parameters(program.new_parameters)
        return Source(draws={}, program=program, prior_draws=count)
    if not latent:
        raise InvalidValueError(
            f"The guide {name_of(guide.fn)} draws none of the model's latent sites, so there is "
            "no posterior to export. Read point estimates from pyro.get_param_store()."
        )
    needed = request.needed({name: first[name] for name in latent}, sites)
    check_sizes({name: value[None] for name, value in needed.items()}, sites)
    draws = with_chain_axis(draw_forward(guide, {}, count, needed.keys()), sites, False, {})
    return Source(draws=draws, program=program, attrs={"guide": name_of(guide.fn).strip("`")})
