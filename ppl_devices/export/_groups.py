"""From a source to ArviZ's groups, running the model for what the source does not hold."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ppl_devices.core.errors import InvalidValueError, quoted, warn
from ppl_devices.models.sites import Site
from ppl_devices.posterior.energy import imputed_energy
from ppl_devices.posterior.notices import warn_left_out, warn_of_likelihood, warn_of_new_parameters
from ppl_devices.posterior.samples import (
    as_dense_tensor,
    as_tensors,
    check_sizes,
    with_chain_axis,
)
from ppl_devices.posterior.source import Group, Request, Source

if TYPE_CHECKING:
    from ppl_devices.models.pyro.forward.runner import Runner

_PRIOR_DRAWS = 500


def sites_of(source: Source) -> Mapping[str, Site]:
    return source.program.sites if source.program else source.sites


def collect(
    source: Source,
    request: Request,
    *,
    prior: bool | int | Mapping[str, Any] | None,
    posterior_predictive: bool | Mapping[str, Any] | None,
    constant_data: bool,
) -> dict[str, Group]:
    program, sites = source.program, sites_of(source)
    if program is not None:
        check_sizes(source.draws, sites)
    predict = source.predicts if posterior_predictive is None else posterior_predictive is True
    if predict and not source.draws:
        raise InvalidValueError(
            "posterior_predictive=True needs posterior draws, and the source has none. Export an "
            "MCMC, a fitted SVI or a dict of samples."
        )
    prior = source.prior_draws if prior is None else _PRIOR_DRAWS if prior is True else prior
    if program is None and (predict or (prior and not isinstance(prior, Mapping))):
        raise InvalidValueError(
            "Prior and posterior predictive draws need the model, which the source does not hold. "
            "Pass model= and args=, or pass the draws themselves as a dict. For a PyMC model, "
            "pass the export to pm.sample_posterior_predictive."
        )

    groups = {"posterior": dict(source.draws), "sample_stats": dict(source.stats), **source.groups}
    if program is not None:
        groups["observed_data"] = dict(program.data)
        if source.draws:
            groups.update(_from_model(source, program, request.log_likelihood, predict))
        if not program.all_rows:
            for name, (used, size) in program.subsampled.items():
                warn(
                    f'The model cannot be run on all {size} rows of the plate "{name}", so {used} '
                    "rows are exported. Pass all the data, and index it with the plate."
                )
    data, stats = groups.get("observed_data", {}), groups["sample_stats"]
    if source.momenta and "lp" in stats:
        stats.update(imputed_energy(stats["lp"], source.momenta))

    if isinstance(posterior_predictive, Mapping):
        given = _given(posterior_predictive, "posterior_predictive", sites, data, request, source)
        groups["posterior_predictive"] = {k: v for k, v in given.items() if k not in source.draws}
    drawn = {}
    if isinstance(prior, Mapping):
        drawn = _given(prior, "prior", sites, data, request, None)
    elif prior and program is not None:
        from ppl_devices.models.pyro.forward._predict import draw_prior

        drawn = {name: value[None] for name, value in draw_prior(program, prior).items()}
    observed = {name for name, site in sites.items() if site.kind == "observed"}
    groups["prior"] = {name: value for name, value in drawn.items() if name not in observed}
    groups["prior_predictive"] = {name: value for name, value in drawn.items() if name in observed}

    if constant_data:
        arguments = program.named_arguments() if program else source.arguments
        groups["constant_data"] = _constants(arguments, data)
    return {name: group for name, group in groups.items() if group}


def _from_model(
    source: Source, program: Runner, likelihood: bool, predict: bool
) -> dict[str, Group]:
    from ppl_devices.models.pyro.forward._evaluate import constant_observations, evaluate, undrawn
    from ppl_devices.models.pyro.forward._predict import draw_posterior_predictive

    warn_of_new_parameters(program.new_parameters)
    shape = next(iter(source.draws.values())).shape[:2]
    count = shape.numel()

    def by_chain(group: Group) -> Group:
        return {name: value.unflatten(0, shape) for name, value in group.items()}

    # The output of a `Predictive` holds observed sites too: drawn afresh, or just their data.
    posterior = {name: value for name, value in source.draws.items() if name not in program.data}
    predicted = {
        name: value
        for name, value in source.draws.items()
        if name in program.data and not _repeats(value, program.data[name])
    }
    flat = {k: v.flatten(0, 1) for k, v in posterior.items() if k in program.sites}
    missing = undrawn(program, flat)
    offset = None if "lp" in source.stats else source.lp_offset
    result = evaluate(
        program,
        flat,
        count,
        # The likelihood also tells whether the data has informed a site that has no draws.
        likelihood=likelihood or (predict and bool(missing)),
        joint=offset is not None,
    )
    groups = {
        "posterior": {**posterior, **by_chain(result.deterministic)},
        "sample_stats": dict(source.stats),
        "observed_data": constant_observations(program, flat, count),
        "posterior_predictive": predicted,
    }
    if result.log_joint is not None and offset is not None:
        groups["sample_stats"]["lp"] = result.log_joint.reshape(shape) + offset
    computed = [name for name in program.data if name not in groups["observed_data"]]
    warn_left_out(
        "The observed value of",
        dict.fromkeys(computed, "it changes from draw to draw"),
        "Observe the data itself, or the log likelihood may lack a Jacobian.",
    )
    if likelihood:
        groups["log_likelihood"] = by_chain(result.log_likelihood)
        warn_of_likelihood(result.log_likelihood, result.likelihood_left_out, program.sites)
    if not predict:
        remedy = "posterior_predictive=True draws it."
        warn_left_out("The deterministic site", result.deterministic_left_out, remedy)
        return groups

    if result.undetermined:
        warn(
            f"{quoted(result.undetermined)} depends on a site that has no draws "
            f"({quoted(missing)}), which its predictions take from the prior, not the posterior."
        )
    fresh = draw_posterior_predictive(program, flat, count, result.deterministic_left_out)
    wanted = source.predicted_sites or fresh
    groups["posterior_predictive"] = by_chain({k: v for k, v in fresh.items() if k in wanted})
    return groups


def _given(
    samples: Mapping[str, Any],
    what: str,
    sites: Mapping[str, Site],
    data: Group,
    request: Request,
    posterior: Source | None,
) -> Group:
    """Draws that the caller made; if they were made from `posterior`, split into its chains."""
    tensors = as_tensors(samples, f"The dict given as {what}")
    chains = (
        next(iter(posterior.draws.values())).shape[:2] if posterior and posterior.draws else None
    )
    grouped = None
    if chains is not None and not sites:
        grouped = all(value.shape[:2] == chains for value in tensors.values())
    draws = with_chain_axis(tensors, sites, grouped, request.dims)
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
