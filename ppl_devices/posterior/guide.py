"""`SVI` and `Predictive`, which make their draws when asked."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, NamedTuple

import pyro
from pyro.infer import SVI, Predictive
from pyro.infer.autoguide import AutoGuide, AutoLaplaceApproximation

from ppl_devices.checkpoint.first_call import pending_of
from ppl_devices.checkpoint.pyro_optim import trained_by
from ppl_devices.core.errors import InvalidValueError, quoted, warn
from ppl_devices.core.random import derived_seed
from ppl_devices.models.pyro.forward.predict import run_forward
from ppl_devices.models.pyro.forward.runner import ModelRunError, Runner, bind, name_of
from ppl_devices.models.pyro.sandbox import sandbox
from ppl_devices.models.sites import check_sizes, fixed_by, names_of
from ppl_devices.posterior._messenger import follows_the_model, keep_to_trained_sites
from ppl_devices.posterior.samples import as_tensors, from_tensors, with_chain_axis
from ppl_devices.posterior.source import Call, Group, Posterior, Request
from ppl_devices.transfer.pyro_private import pending_states
from ppl_devices.transfer.wrap import unwrap

GUIDE_DRAWS = 1000


class Guide(NamedTuple):
    runner: Runner
    names: list[str]  # of the sites that it draws
    is_on_fitted_data: bool  # in place of the arguments of a prediction


def read_svi(svi: SVI, request: Request) -> Posterior:
    stored = dict(pyro.get_param_store().named_parameters())
    held = Call(svi.model)
    names = {*trained_by(svi.optim), *pending_states(svi.optim)}
    guide = fitted_guide(svi.guide, request, held, names or stored)
    trained = {id(parameter) for parameter in getattr(svi.optim, "optim_objs", ())}
    # A module's own parameters have by now taken the place of their namesakes in the store.
    used = dict(pyro.get_param_store().named_parameters())
    foreign = [name for name in dict.fromkeys(guide.runner.parameters) if name in stored]
    if trained and foreign and not any(id(used.get(name)) in trained for name in foreign):
        warn(
            f"The guide reads {quoted(foreign)} from the parameter store, and they are not the "
            "tensors that this SVI trained. Unless you loaded them on purpose, another fit has "
            "replaced them: export each fit before the next one starts."
        )
    source = from_guide(guide, held, request.draws or GUIDE_DRAWS, request)
    unfitted = [name for name in names_of(source.sites, "latent") if name not in source.draws]
    if unfitted and not (request.prediction or names_of(source.sites, "observed", "factor")):
        warn(
            f"The model observes nothing and the guide does not draw {quoted(unfitted)}. If that "
            "is data, pass it: an SVI does not hold its arguments, so give all of them as args=."
        )
    return source


def read_predictive(predictive: Predictive, request: Request) -> Posterior:
    count, held = request.draws or predictive.num_samples, Call(predictive.model)
    if predictive.guide is not None:
        guide = fitted_guide(predictive.guide, request, held, set(pyro.get_param_store()))
        source = from_guide(guide, held, count, request)
    elif predictive.posterior_samples:
        tensors = as_tensors(predictive.posterior_samples, "The Predictive's posterior_samples")
        source = from_tensors(tensors, False, request, held)
    else:
        return request.with_model(Posterior(draws={}, prior_draws=count), held)
    return replace(source, predicts=True, predicted_sites=tuple(predictive.return_sites or ()))


def fitted_guide(
    fn: Callable[..., Any], request: Request, held: Call, trained: Collection[str]
) -> Guide:
    """`trained` names the fit's parameters. A call without observations may have stored more."""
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
    request.scope.enter_context(sandbox(fn, seed=request.seed))
    untrained: set[str] = set()
    if request.prediction:
        keep_to_trained_sites(fn, trained, untrained)  # The sandbox undoes this.

    def bound(call: Call) -> Runner:
        at, limit = request.placement, request.memory_limit
        args, kwargs = tuple(call.args or ()), call.kwargs or {}
        return bind(fn, args, kwargs, {}, missing="draw", at=at, memory_limit=limit)

    has_data = bool(held.args or held.kwargs)
    is_on_fitted_data = bool(request.prediction) and has_data and follows_the_model(fn)
    try:
        runner = bound(held if is_on_fitted_data else request.call(held))
    except (ModelRunError, InvalidValueError) as error:
        if is_on_fitted_data or not request.prediction:
            raise
        # A guide may need the observations, which a prediction lacks, or take no arguments at all.
        try:
            runner, is_on_fitted_data = bound(held), True
        except (ModelRunError, InvalidValueError):
            raise error from error.__cause__
    if runner.new_parameters:
        raise InvalidValueError(
            f"The guide {name_of(fn)} has not been fitted: {quoted(runner.new_parameters)} is not "
            "in the parameter store. Call svi.step first, and export before clearing the store."
        )
    # An autoguide's sites are Deltas, so they count as deterministic here.
    names = [k for k in names_of(runner.sites, "latent", "deterministic") if k not in untrained]
    return Guide(runner, names, is_on_fitted_data)


def from_guide(guide: Guide, held: Call, count: int, request: Request) -> Posterior:
    def draw(count: int, names: Collection[str]) -> Group:
        seed = derived_seed(request.seed, "guide")
        return run_forward(guide.runner, {}, count, names, seed).gather("Ask for fewer draws.")

    first = draw(1, guide.names)
    found = request.with_model(Posterior(draws=first), held)
    sites = found.sites
    fixed = fixed_by(first, sites)
    is_related = not first or any(name in first for name in names_of(sites, "latent"))
    # A summed-out site may have to be inferred, which takes draws.
    sums = any(site.marked_for_enumeration and not site.redrawn for site in sites.values())
    if request.prediction and is_related and not (fixed or sums):
        return replace(found, draws={}, prior_draws=count)  # Only the parameters are needed.
    name = name_of(guide.runner.fn)
    if not fixed:
        raise InvalidValueError(
            f"The guide {name} draws none of the model's latent sites, so there is no posterior "
            "to export. Read point estimates from pyro.get_param_store()."
        )
    check_sizes(first, sites, 1)
    draws = with_chain_axis(draw(count, fixed), sites, False, {})
    return replace(found, draws=draws, attrs={"guide": name.strip("`")})
