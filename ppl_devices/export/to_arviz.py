"""`to_arviz`: choose a reader, complete the groups, name the axes, write."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from importlib import import_module
from numbers import Integral
from typing import Any

import torch

from ppl_devices.core.calls import is_pymc_model
from ppl_devices.core.errors import InvalidValueError, UnsupportedTypeError, quoted, warn
from ppl_devices.core.memory import checked_memory_limit
from ppl_devices.core.placement import resolve_placement
from ppl_devices.export._axes import SAMPLE_DIMS, name_axes
from ppl_devices.export._groups import collect, sites_of
from ppl_devices.posterior.energy import IMPUTED
from ppl_devices.posterior.source import Request, Source
from ppl_devices.results.map import MapResult
from ppl_devices.transfer.adapters import qualified_name

# A class, and the module and name of its reader. Neither is imported until it is needed.
_READERS = {
    "pyro.infer.mcmc.api.MCMC": ("mcmc", "read"),
    "pyro.infer.mcmc.api.StreamingMCMC": ("mcmc", "read_streaming"),
    "pyro.infer.svi.SVI": ("guide", "read_svi"),
    "pyro.infer.predictive.Predictive": ("guide", "read_predictive"),
    "pyro.poutine.trace_struct.Trace": ("traces", "read"),
    "ppl_devices.results.fit.FitResult": ("fit", "read"),
    "ppl_devices.results.map.MapResult": ("map", "read"),
    "ppl_devices.results.sample.SampleResult": ("run", "read"),
    "builtins.list": ("traces", "read"),
    "builtins.tuple": ("traces", "read"),
    "builtins.dict": ("samples", "read"),
}


def to_arviz(
    obj: Any,
    *,
    model: Callable[..., Any] | None = None,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    coords: Mapping[str, Any] | None = None,
    dims: Mapping[str, Sequence[str]] | None = None,
    log_likelihood: bool = True,
    posterior_predictive: bool | Mapping[str, Any] | None = None,
    prior: bool | int | Mapping[str, Any] | None = None,
    constant_data: bool = True,
    draws: int | None = None,
    group_by_chain: bool | None = None,
    seed: int | None = None,
    device: str | int | torch.device | None = None,
    memory_limit: int | None = None,
) -> Any:
    """Convert a Pyro result, on any device, for ArviZ.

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
    read = reader_of(obj)
    is_mode_of_pymc = isinstance(obj, MapResult) and is_pymc_model(model)
    check_options(locals() | {"model": None if is_mode_of_pymc else model})
    checked_dims = _checked_dims(dims or {})
    with ExitStack() as cleanup:
        request = Request(
            model=model,
            args=None if args is None else tuple(args),
            kwargs=kwargs,
            dims=checked_dims,
            log_likelihood=bool(log_likelihood),
            draws=None if draws is None else int(draws),
            group_by_chain=group_by_chain,
            seed=None if seed is None else int(seed),
            cleanup=cleanup,
            placement=None if device is None else resolve_placement(device, None),
            memory_limit=checked_memory_limit(memory_limit),
        )
        source = read(obj, request)
        _check_options_apply(type(obj).__name__, source, request)
        groups = collect(
            source,
            request,
            prior=prior,
            posterior_predictive=posterior_predictive,
            constant_data=constant_data,
        )
    variables, renamed = name_axes(groups, sites_of(source), {**source.dims, **checked_dims})
    labels = {
        renamed.get(dim, dim) if dim not in SAMPLE_DIMS else dim: value
        for dim, value in {**source.coords, **(coords or {})}.items()
    }
    if unknown := checked_dims.keys() - {name for group in variables.values() for name in group}:
        warn(f"dims has an entry for {quoted(sorted(unknown))}, but no variable has that name.")

    from ppl_devices.export._writer import write

    result = write(variables, labels, source.attrs)
    if source.momenta and "energy" in groups.get("sample_stats", ()):
        result.sample_stats["energy"].attrs["origin"] = IMPUTED
    return result


def reader_of(obj: Any) -> Callable[[Any, Request], Source]:
    for cls in (dict,) if isinstance(obj, Mapping) else type(obj).__mro__:
        if entry := _READERS.get(qualified_name(cls)):
            return getattr(import_module(f"ppl_devices.posterior.{entry[0]}"), entry[1])
    raise UnsupportedTypeError(
        f"to_arviz cannot read a {type(obj).__name__}; expected an MCMC, a StreamingMCMC, an SVI, "
        "a Predictive, a SampleResult, a FitResult, a MapResult, a dict of samples, a trace or a "
        "list of traces. For a guide alone, pass Predictive(model, guide=guide, num_samples=1000)."
    )


def check_options(options: Mapping[str, Any]) -> None:
    """Check those of the options that `options` has."""
    expected: dict[str, tuple[Any, str]] = {
        "model": (Callable, "a callable"),
        "args": (tuple | list, "a tuple, such as args=(x,)"),
        "kwargs": (Mapping, "a dict"),
        "coords": (Mapping, "a dict of labels"),
        "dims": (Mapping, "a dict of lists of names"),
        "posterior_predictive": (bool | Mapping, "True, False or a dict of draws"),
        "prior": (Integral | Mapping, "True, a number of draws or a dict of draws"),
        "draws": (Integral, "a whole number"),
        "group_by_chain": (bool, "True or False"),
        "seed": (Integral, "a whole number"),
    }
    for name, (kind, description) in expected.items():
        if options.get(name) is not None and not isinstance(options[name], kind):
            raise UnsupportedTypeError(
                f"{name} must be {description}; found a {type(options[name]).__name__}."
            )
    for name, least in (("draws", 1), ("prior", 0), ("seed", 0)):
        if isinstance(options.get(name), Integral) and not least <= int(options[name]) < 2**63:
            raise InvalidValueError(
                f"{name} must be at least {least} and less than 2**63; found {options[name]}."
            )


def _check_options_apply(kind: str, source: Source, request: Request) -> None:
    if source.program is None and (request.args or request.kwargs):
        raise InvalidValueError(
            f"Arguments were given, but this {kind} holds no model to call with them. Pass model= "
            "as well."
        )
    count = next((value.shape[1] for value in source.draws.values()), source.prior_draws)
    if request.draws not in (None, count):
        raise InvalidValueError(
            f"draws= is for a guide, and this {kind} holds its own draws ({count} a chain). Leave "
            "it out, and thin the result with .sel(draw=...)."
        )


def _checked_dims(dims: Mapping[str, Any]) -> dict[str, list[str]]:
    checked = {}
    for name, given in dims.items():
        names = [given] if isinstance(given, str) else given
        if not isinstance(names, list | tuple) or not all(isinstance(n, str) for n in names):
            raise UnsupportedTypeError(f'dims["{name}"] must be a list of names; found {given!r}.')
        checked[name] = list(names[2:] if tuple(names[:2]) == SAMPLE_DIMS else names)
    return checked
