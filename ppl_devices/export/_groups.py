"""From a source to ArviZ's groups, running the model for what the source does not hold."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ppl_devices.core.errors import InvalidValueError, quoted
from ppl_devices.core.random import derived_seed
from ppl_devices.models.forward import LOG_JOINT, BoundModel, Prediction
from ppl_devices.models.sites import Sites, check_named, check_sizes, matches, names_of
from ppl_devices.posterior.energy import imputed_energy
from ppl_devices.posterior.notices import warn_left_out, warn_of_likelihood
from ppl_devices.posterior.samples import as_dense_tensor, as_tensors, with_chain_axis
from ppl_devices.posterior.source import Group, Posterior

Dims = Mapping[str, Sequence[str]]
_PRIOR_DRAWS = 500
_OF_VALUES = ("posterior", "observed_data", "posterior_predictive", "prior", "prior_predictive")
_TOO_LARGE = "Export fewer draws, or use policy.predict with reduce=."


def collect(
    source: Posterior,
    dims: Dims,
    seed: int,
    *,
    log_likelihood: bool,
    log_prior: bool,
    given: tuple[str, ...],
    prior: bool | int | Mapping[str, Any] | None,
    posterior_predictive: bool | Mapping[str, Any] | None,
    constant_data: bool,
) -> dict[str, Group]:
    model, sites = source.model, source.sites
    predict = source.predicts if posterior_predictive is None else posterior_predictive is True
    if predict and not source.draws:
        raise InvalidValueError(
            "posterior_predictive=True needs posterior draws, and the source has none. Export an "
            "MCMC, a fitted SVI or a dict of samples."
        )
    prior = source.prior_draws if prior is None else _PRIOR_DRAWS if prior is True else prior
    if model is None and (predict or (prior and not isinstance(prior, Mapping))):
        raise InvalidValueError(
            "Prior and posterior predictive draws need the model, which the source does not hold. "
            "Pass model= and args=, or pass the draws themselves as a dict."
        )
    if (log_prior or given) and (model is None or not source.draws):
        raise InvalidValueError(
            "log_prior= and given= need posterior draws and their model, and the source lacks one "
            "of the two. Pass model= and args= with the draws."
        )
    check_named("given", given, sites, "observed")

    groups = {"posterior": dict(source.draws), "sample_stats": dict(source.stats), **source.groups}
    if model is not None:
        groups["observed_data"] = dict(model.data)
        if source.draws:
            groups |= _from_model(
                source,
                model,
                seed,
                given,
                likelihood=log_likelihood,
                prior=log_prior,
                predict=predict,
            )
    data, stats = groups.get("observed_data", {}), groups["sample_stats"]
    if source.momenta and "lp" in stats:
        stats.update(imputed_energy(stats["lp"], source.momenta))

    if isinstance(posterior_predictive, Mapping):
        own = _supplied_draws(
            posterior_predictive, "posterior_predictive", sites, data, dims, source
        )
        groups["posterior_predictive"] = {k: v for k, v in own.items() if k not in source.draws}
    drawn = {}
    if isinstance(prior, Mapping):
        drawn = _supplied_draws(prior, "prior", sites, data, dims, None)
    elif prior and model is not None:
        names = names_of(sites, "latent", "observed", "deterministic")
        stream = model.rebind({}, Prediction()).forward(
            {}, prior, names, derived_seed(seed, "prior")
        )
        drawn = {name: value[None] for name, value in stream.gather(_TOO_LARGE).items()}
    observed = set(names_of(sites, "observed"))
    groups["prior"] = {name: value for name, value in drawn.items() if name not in observed}
    groups["prior_predictive"] = {name: value for name, value in drawn.items() if name in observed}

    if constant_data:
        # PyMC lists observations here only if a prior reads them, and then needs them to predict.
        repeated = {} if model and model.model.library == "pymc" else data
        arguments = model.arguments if model else source.arguments
        groups["constant_data"] = _constants(arguments, repeated)
    return {name: group for name, group in groups.items() if group}


def _from_model(
    source: Posterior,
    model: BoundModel,
    seed: int,
    given: tuple[str, ...],
    *,
    likelihood: bool,
    prior: bool,
    predict: bool,
) -> dict[str, Group]:
    sites = model.sites
    check_sizes(source.draws, sites, 2)
    shape = next(iter(source.draws.values())).shape[:2]
    count = shape.numel()

    def by_chain(group: Mapping[str, Tensor]) -> Group:
        return {name: value.unflatten(0, shape) for name, value in group.items()}

    # The output of a `Predictive` holds observed sites too: drawn afresh, or just their data.
    posterior = {name: value for name, value in source.draws.items() if name not in model.data}
    predicted = {
        name: value
        for name, value in source.draws.items()
        if name in model.data and not _repeats(value, model.data[name])
    }
    flat = {k: v.flatten(0, 1) for k, v in source.draws.items() if k in model.sites}
    offset = None if "lp" in source.stats else source.lp_offset
    wanted = {
        "deterministic": source.dropped is None,
        "likelihood": likelihood,
        "prior": prior,
        "joint": offset is not None,
    }
    result = model.evaluate(flat, count, [kind for kind in wanted if wanted[kind]])
    groups = {
        "posterior": posterior | by_chain(result.of("deterministic")),
        "sample_stats": dict(source.stats),
        "observed_data": result.data,
        "posterior_predictive": predicted,
        "log_prior": by_chain(result.of("prior")),
    }
    if LOG_JOINT in result.values and offset is not None:
        groups["sample_stats"]["lp"] = result.values[LOG_JOINT].reshape(shape) + offset
    warn_left_out(
        "The observed value of",
        {name: "it changes from draw to draw" for name in model.data if name not in result.data},
        "Observe the data itself, or the log likelihood may lack a Jacobian.",
    )
    if likelihood:
        groups["log_likelihood"] = by_chain(result.of("likelihood"))
        why = f"; the run's sites= did not keep {quoted(source.dropped)}" if source.dropped else ""
        left_out = {name: reason + why for name, reason in result.why_not("likelihood").items()}
        warn_of_likelihood(result.of("likelihood"), left_out, sites)
    warn_left_out("The log prior of", result.why_not("prior"), "az.psense sees the others only.")

    def drawn(names: Collection[str], kept: tuple[str, ...], seed: int) -> Group:
        source.check_latents_were_kept()
        bound = model.rebind(flat, Prediction(given=kept))
        names = [name for name in names if not bound.sites[name].given]
        return by_chain(bound.forward(flat, count, names, seed, model.model).gather(_TOO_LARGE))

    undrawn = [name for name in names_of(sites, "latent") if name not in flat]
    underived = result.why_not("deterministic")
    if given and (labels := [name for name in undrawn if sites[name].enumerable]):
        names = [*labels, *underived] if labels == undrawn else labels
        groups["posterior"] |= drawn(names, ("*",), derived_seed(seed, "labels"))
    if not predict:
        absent = {k: reason for k, reason in underived.items() if k not in groups["posterior"]}
        warn_left_out("The deterministic site", absent, "posterior_predictive=True draws it.")
        return groups

    observed = names_of(sites, "observed")
    fresh = [*observed, *(name for name in undrawn if name not in result.summed), *underived]
    names = [name for name in fresh if name in (source.predicted_sites or fresh)]
    # A caller who gives every observed site wants the discrete sites, so the data is still drawn.
    gives_all = all(any(matches(k, given) for k in (y, *sites[y].aliases)) for y in observed)
    groups["posterior_predictive"] = drawn(names, () if gives_all else given, seed)
    return groups


def with_integers(groups: Mapping[str, Group], sites: Sites) -> dict[str, Group]:
    """torch holds counts as floats, and ArviZ tells discrete values by their dtype."""

    def converted(value: Tensor) -> Tensor:
        value = value.detach().cpu()
        whole = value.long()
        return whole if torch.equal(whole.to(value.dtype), value) else value  # Data may have NaN.

    discrete = {name for name, site in sites.items() if site.discrete}
    return {
        group: {
            k: converted(v) if group in _OF_VALUES and k in discrete else v for k, v in own.items()
        }
        for group, own in groups.items()
    }


def _supplied_draws(
    samples: Mapping[str, Any],
    what: str,
    sites: Sites,
    data: Group,
    dims: Dims,
    posterior: Posterior | None,
) -> Group:
    """Draws that the caller made; if they were made from `posterior`, split into its chains."""
    tensors = as_tensors(samples, f"The dict given as {what}")
    chains = (
        next(iter(posterior.draws.values())).shape[:2] if posterior and posterior.draws else None
    )
    grouped = None
    if chains is not None and not sites:
        grouped = all(value.shape[:2] == chains for value in tensors.values())
    draws = with_chain_axis(tensors, sites, grouped, dims)
    found = next(iter(draws.values())).shape[:2]
    if chains is not None and found == (1, chains.numel()):
        draws = {name: value[0].unflatten(0, chains) for name, value in draws.items()}
    echoed = [name for name in draws if name in data and _repeats(draws[name], data[name])]
    warn_left_out(
        f"In {what},",
        dict.fromkeys(echoed, "every draw is the data, as Predictive gives when obs is passed"),
        f"Pass {what}=True to have it drawn afresh.",
    )
    return {name: value for name, value in draws.items() if name not in echoed}


def _repeats(draws: Tensor, data: Tensor) -> bool:
    """Whether every draw is `data`."""
    if draws.shape[2:] != data.shape:
        return False
    data = data.to(draws.device, draws.dtype)
    return all(
        bool(((part == data) | (part.isnan() & data.isnan())).all())
        for part in (draws[0, 0], draws)
    )


def _constants(arguments: Mapping[str, Any], data: Group) -> Group:
    """The dense array arguments, other than the observations."""
    constants = {}
    for name, argument in arguments.items():
        value = as_dense_tensor(argument) if hasattr(argument, "shape") else None
        if value is not None and name not in data:
            constants[name] = value
    for observed in data.values():
        alike = [name for name, value in constants.items() if value.shape == observed.shape]
        for name in alike:
            same_kind = constants[name].is_floating_point() == observed.is_floating_point()
            if same_kind and _repeats(observed[None, None], constants[name]):
                del constants[name]
                break
    return constants
