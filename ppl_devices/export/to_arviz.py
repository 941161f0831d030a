"""`to_arviz`: read the source, complete the groups, name the axes, write."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import torch

from ppl_devices.core.checks import check_type, whole_number
from ppl_devices.core.errors import (
    InvalidValueError,
    UnsupportedTypeError,
    quoted,
    warn,
    warnings_silenced,
)
from ppl_devices.core.memory import checked_memory_limit
from ppl_devices.core.placement import resolve_placement
from ppl_devices.core.random import next_seed
from ppl_devices.core.threads import one_at_a_time
from ppl_devices.export._axes import SAMPLE_DIMS, name_axes
from ppl_devices.export._groups import collect, with_integers
from ppl_devices.models.sites import checked_patterns, names_of
from ppl_devices.posterior.energy import IMPUTED
from ppl_devices.posterior.exported import INFERRED
from ppl_devices.posterior.read import read
from ppl_devices.posterior.source import Posterior


@one_at_a_time
def to_arviz(
    obj: Any,
    *,
    model: Any = None,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    coords: Mapping[str, Any] | None = None,
    dims: Mapping[str, Sequence[str]] | None = None,
    log_likelihood: bool = True,
    log_prior: bool = False,
    given: str | Sequence[str] = (),
    posterior_predictive: bool | Mapping[str, Any] | None = None,
    prior: bool | int | Mapping[str, Any] | None = None,
    constant_data: bool = True,
    draws: int | None = None,
    group_by_chain: bool | None = None,
    seed: int | None = None,
    device: str | int | torch.device | None = None,
    memory_limit: int | None = None,
) -> Any:
    """Convert a Pyro or PyMC result, on any device, for ArviZ.

    Plates become named dimensions, and deterministic sites join the posterior. The source, the
    parameter store and the global random state are left as they were.

    Args:
        obj: an `MCMC` or `StreamingMCMC` that has run, a fitted `SVI`, a `Predictive`, a
            result of `sample`, `fit` or `find_map`, a dict of samples, a trace, a list of traces,
            or a list of such lists, one for each chain.
        model: the model, for a source that holds none, or in place of the one it holds. Without
            one, a dict of samples gives a posterior only.
        args: the model's positional arguments. An `SVI` and a `Predictive` hold none.
        kwargs: the model's keyword arguments.
        coords: labels for each dimension, such as `{"school": names}` for a plate "school".
        dims: names for the axes of a variable, after chain and draw. They replace plate names.
        log_likelihood: whether to compute the pointwise log likelihood. It ignores
            `poutine.scale`, omits masked observations, and sums out discrete sites local to the
            observation's plate. Where it is not pointwise it is left out with a warning.
        log_prior: whether to compute the log prior of each latent site, as `az.psense` needs.
        given: observed sites that keep their data in the posterior predictive, as in
            `policy.predict`. With any, summed-out discrete sites join the posterior.
        posterior_predictive: `True` to draw the observed sites afresh at every draw, or a dict of
            such draws. By default only a `Predictive` gives them.
        prior: a number of draws (`True` for 500) from the prior and the prior predictive, or a
            dict of such draws.
        constant_data: whether to copy the model's other dense array arguments.
        draws: how many draws to take from a guide: by default 1,000 for an `SVI`, and
            `num_samples` for a `Predictive`.
        group_by_chain: whether the tensors of a dict start with (chain, draw) or with (draw). By
            default the model or the shapes decide, with a warning if they cannot.
        seed: the seed of any fresh draws. By default it follows from torch's random state.
        device: where the model runs. By default where it is wrapped, or where its tensors are.
        memory_limit: the bytes of working memory for a block of draws. The result does not count.

    Returns:
        An `arviz.InferenceData` under ArviZ 0.x, or an `xarray.DataTree` under ArviZ 1.x.
    """
    check_type("coords", coords, Mapping, "a dict of labels")
    check_type("posterior_predictive", posterior_predictive, bool | Mapping, "True or a dict")
    check_type("prior", prior, Integral | Mapping, "True, a number of draws or a dict of draws")
    if not isinstance(prior, bool | Mapping | None):
        prior = whole_number("prior", prior, 0)
    given = checked_patterns("given", given)
    checked_dims = _checked_dims(dims)
    if seed is None:
        with torch.random.fork_rng(devices=[]):
            seed = next_seed()
    with read(
        obj,
        model,
        args,
        kwargs,
        draws=draws,
        seed=seed,
        group_by_chain=group_by_chain,
        placement=None if device is None else resolve_placement(device, None),
        memory_limit=checked_memory_limit(memory_limit),
        dims=checked_dims,
        log_likelihood=bool(log_likelihood),
    ) as source:
        _check_options_apply(type(obj).__name__, source, bool(args or kwargs), draws)
        groups = collect(
            source,
            checked_dims,
            int(seed),
            log_likelihood=bool(log_likelihood),
            log_prior=bool(log_prior),
            given=given,
            prior=prior,
            posterior_predictive=posterior_predictive,
            constant_data=constant_data,
        )
    groups = with_integers(groups, source.sites)
    variables, renamed = name_axes(groups, source.sites, {**source.dims, **checked_dims})
    labels = {
        renamed.get(dim, dim) if dim not in SAMPLE_DIMS else dim: value
        for dim, value in {**source.coords, **(coords or {})}.items()
    }
    if unknown := checked_dims.keys() - {name for group in variables.values() for name in group}:
        warn(f"dims has an entry for {quoted(sorted(unknown))}, but no variable has that name.")

    from ppl_devices.export._writer import write

    result = write(variables, labels, source.attrs)
    added = groups.get("posterior", {}).keys() - source.draws.keys()
    if inferred := [name for name in names_of(source.sites, "latent") if name in added]:
        result.posterior.attrs[INFERRED] = inferred
    if source.momenta and "energy" in groups.get("sample_stats", ()):
        result.sample_stats["energy"].attrs["origin"] = IMPUTED
    return result


def summary(run: object, options: Mapping[str, Any]) -> Any:
    """See `SampleResult.summary`."""
    from ppl_devices.export._writer import arviz_summary

    with warnings_silenced(True):  # They are about groups that a summary does not read.
        export = to_arviz(run, log_likelihood=False, constant_data=False)
    for name, values in list(export["posterior"].data_vars.items()):
        if values.dtype == bool:  # ArviZ 1 cannot take their quantiles.
            export["posterior"][name] = values.astype("int8")
    return arviz_summary(export, **options)


def _check_options_apply(
    kind: str, source: Posterior, has_arguments: bool, draws: int | None
) -> None:
    if source.model is None and has_arguments:
        raise InvalidValueError(
            f"Arguments were given, but this {kind} holds no model to call with them. Pass model= "
            "as well."
        )
    count = next((value.shape[1] for value in source.draws.values()), source.prior_draws)
    if draws not in (None, count):
        raise InvalidValueError(
            f"draws= is for a guide, and this {kind} holds its own draws ({count} a chain). Leave "
            "it out, and thin the result with .sel(draw=...)."
        )


def _checked_dims(dims: Mapping[str, Any] | None) -> dict[str, list[str]]:
    check_type("dims", dims, Mapping, "a dict of lists of names")
    checked = {}
    for name, given in (dims or {}).items():
        names = [given] if isinstance(given, str) else given
        if not isinstance(names, list | tuple) or not all(isinstance(n, str) for n in names):
            raise UnsupportedTypeError(f'dims["{name}"] must be a list of names; found {given!r}.')
        checked[name] = list(names[2:] if tuple(names[:2]) == SAMPLE_DIMS else names)
    return checked
