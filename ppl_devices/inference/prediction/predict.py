"""`predict`: joins any source of draws, through its export reader, to a model run forward."""

from __future__ import annotations

import re
import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor

from ppl_devices.core.calls import is_pymc_model
from ppl_devices.core.errors import InvalidValueError, UnsupportedTypeError, quoted, warn
from ppl_devices.core.placement import CPU, Placement, has_float64
from ppl_devices.export.to_arviz import check_options, reader_of
from ppl_devices.inference.prediction._reduce import checked_statistics, reduce_draws
from ppl_devices.models.pyro.forward import _undrawn
from ppl_devices.models.pyro.forward._predict import check_drawable, forward, warn_of_factors
from ppl_devices.models.pyro.forward.handlers import Missing
from ppl_devices.models.pyro.forward.runner import ModelRunError, Runner, bind, name_of
from ppl_devices.models.sites import Site
from ppl_devices.posterior._messenger import (
    follows_the_model,
    keep_to_trained_sites,
    trained_names,
)
from ppl_devices.posterior.notices import warn_of_new_parameters
from ppl_devices.posterior.samples import check_sizes
from ppl_devices.posterior.source import Group, Request, Source

_PRIOR_DRAWS = 1000
_RETURN = "_RETURN"
_TOO_LARGE = 'Ask for fewer sites= or draws=, or for a summary such as reduce=["mean", 0.05, 0.95].'


@dataclass(frozen=True, kw_only=True)
class _Request(Request):
    """Asks a reader for latent draws only, and notes the call that the source was fitted with."""

    ignores_data: ClassVar[bool] = True
    redraw: tuple[str, ...]
    trained: Collection[str]
    unguided: set[str] = field(default_factory=set)
    fitted: dict[str, Any] = field(default_factory=dict)
    guides_on_fitted_data: list[Callable[..., Any]] = field(default_factory=list)

    def bind(
        self,
        draws: Mapping[str, Tensor],
        model: Callable[..., Any] | None = None,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Runner | None:
        program = super().bind(draws, model, args, kwargs)
        self.fitted["fn"] = model
        return program

    def bind_function(
        self,
        fn: Callable[..., Any],
        draws: Mapping[str, Tensor],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        missing: Missing = "fill",
    ) -> Runner:
        held: dict[str, Any] = {"fn": fn, "args": tuple(args), "kwargs": kwargs or {}}
        is_guide = missing == "draw"
        if not is_guide:
            self.fitted.update(held)
        else:
            self.isolation.protect(fn)  # which undoes the next line
            keep_to_trained_sites(fn, self.trained, self.unguided)
        kept = self._kept(draws)
        has_fitted_call = is_guide and bool(args or kwargs)
        try:
            if not (has_fitted_call and follows_the_model(fn)):
                return super().bind_function(fn, kept, missing=missing)
        except (ModelRunError, InvalidValueError):
            if not has_fitted_call:
                raise
        # A guide may need what a prediction lacks, such as the observations.
        self.guides_on_fitted_data.append(fn)
        at, limit = self.placement, self.memory_limit
        return bind(**held, draws=kept, missing=missing, at=at, memory_limit=limit)

    def needed(self, draws: Group, sites: Mapping[str, Site]) -> Group:
        kept = self._kept(draws)
        needed = {
            name: value
            for name, value in kept.items()
            if name not in sites or sites[name].kind == "latent"
        }
        if not needed.keys() & sites.keys():
            raise _unrelated(draws, sites)
        return needed

    def _kept(self, draws: Mapping[str, Tensor]) -> Group:
        dropped = (*self.redraw, *self.unguided)
        return {name: value for name, value in draws.items() if not _matches(name, dropped)}

    def needs_only_parameters(self, drawn: Sequence[str], sites: Mapping[str, Site]) -> bool:
        kept = [
            name
            for name, site in sites.items()
            if site.kind == "latent" and not _matches(name, self.redraw)
        ]
        # A summed-out site may have to be inferred, which takes draws.
        return not any(name in drawn or sites[name].marked_for_enumeration for name in kept)

    def fitted_program(self, draws: Group) -> Runner | None:
        """The model with the data that it was fitted to, if the source holds them."""
        if self.fitted.get("fn") is None:
            return None
        self.isolation.protect(self.fitted["fn"])
        try:
            # On the host, as the fitted data may be more than the device has room for.
            program = bind(**self.fitted, draws=draws, at=Placement(CPU))
        except (ModelRunError, InvalidValueError):
            return None
        return program if program.data or program.names("factor") else None


def predict(
    placement: Placement,
    memory_limit: int | None,
    model: Callable[..., Any],
    posterior: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    *,
    sites: str | Sequence[str] | None,
    seed: int | None,
    draws: int | None,
    redraw: str | Sequence[str],
    reduce: Any,
    group_by_chain: bool | None,
) -> dict[str, Any]:
    """See `DevicePolicy.predict`."""
    if not callable(model) or is_pymc_model(model):
        raise UnsupportedTypeError(
            f"predict takes a Pyro model first, and found a {type(model).__name__}. For a PyMC "
            "model, pass to_arviz(result) to pm.sample_posterior_predictive."
        )
    check_options(locals())
    statistics = None if reduce is None else checked_statistics(reduce)
    wanted = None if sites is None else _names("sites", sites)
    if placement.dtype is None and not has_float64(placement.device):
        placement = Placement(placement.device, torch.float32)
    with ExitStack() as cleanup:
        request = _Request(
            model=model,
            args=tuple(args or ()),
            kwargs=kwargs or {},
            dims={},
            log_likelihood=False,
            draws=None if draws is None else int(draws),
            group_by_chain=group_by_chain,
            # Not from torch's state, or calls on two halves of the data would share their noise.
            seed=secrets.randbits(63) if seed is None else int(seed),
            cleanup=cleanup,
            placement=placement,
            memory_limit=memory_limit,
            redraw=_names("redraw", redraw),
            trained=trained_names(posterior),
        )
        source = _read(posterior, request)
        program = source.program
        assert program is not None  # The request has a model.
        _chosen("redraw", request.redraw, program.names("latent"), program)
        shape, flat = _flattened(source, request.draws)
        fixed = _latent_draws(flat, program, request)
        names = _returned_sites(program, fixed, wanted)
        _check_predictable(program, names)
        check_drawable(program, fixed)
        if request.guides_on_fitted_data and getattr(posterior, "_streamed", False):
            _check_no_rows_of_first_batch(program, fixed)
        if source.draws:
            warn_of_new_parameters(program.new_parameters)
            # A MAP result's values include the model's parameters.
            used = {*program.sites, *getattr(posterior, "_params", ())}
            unused = [name for name in flat if name not in used]
            if unused and not fixed:
                raise _unrelated(flat, program.sites)
            fixed |= _summed_out_draws(program, flat, fixed, unused, request)
        else:
            warn_of_factors(program)

        blocks = forward(program, fixed, shape.numel(), names)
        if statistics is None:
            return {k: value.unflatten(0, shape) for k, value in blocks.gather(_TOO_LARGE).items()}
        reduced = reduce_draws(blocks, statistics)
    if isinstance(reduce, list | tuple):
        return reduced
    return {name: found[statistics[0]] for name, found in reduced.items()}


def _read(posterior: Any, request: _Request) -> Source:
    if posterior is None:
        return Source(draws={}, program=request.bind({}), prior_draws=_PRIOR_DRAWS)
    try:
        read = reader_of(posterior)
    except UnsupportedTypeError:
        raise UnsupportedTypeError(
            f"predict cannot take draws from a {type(posterior).__name__}; expected a result of "
            "sample, fit or find_map, an MCMC, an SVI, a dict of samples, or None for the prior. "
            "For a guide alone, pass Predictive(model, guide=guide, num_samples=1000)."
        ) from None
    source = read(posterior, request)
    if not source.draws and not source.prior_draws:
        raise InvalidValueError(
            f"The {type(posterior).__name__} has kept no draws to predict from. Run it again so "
            "that it keeps them."
        )
    return source


def _flattened(source: Source, wanted: int | None) -> tuple[torch.Size, Group]:
    """(chain, draw), and the draws along one axis, thinned or repeated to `wanted` a chain."""
    if not source.draws:
        return torch.Size([1, wanted or source.prior_draws]), {}
    chains, length = next(iter(source.draws.values())).shape[:2]
    count = wanted or length
    if count > length and chains * length > 1:
        raise InvalidValueError(
            f"draws={count} is more than the {length} that the posterior has in each chain. Ask "
            "for fewer, or call predict again with another seed."
        )
    flat = {}
    for name, value in source.draws.items():
        if count > length:
            value = value.expand(1, count, *value.shape[2:])
        elif count < length:
            value = value[:, torch.arange(count, device=value.device) * length // count]
        flat[name] = value.detach().flatten(0, 1)
    return torch.Size([chains, count]), flat


def _latent_draws(flat: Group, program: Runner, request: _Request) -> Group:
    """Those that the model is run at, in its shapes. Deterministic sites are computed anew."""
    latent = [name for name in program.names("latent") if not _matches(name, request.redraw)]
    draws = {name: flat[name] for name in latent if name in flat}
    check_sizes({name: value[None] for name, value in draws.items()}, program.sites)
    return {
        name: value.reshape(len(value), *program.sites[name].shape).to(
            program.placement.dtype_for(value.dtype)
        )
        for name, value in draws.items()
    }


def _summed_out_draws(
    program: Runner, flat: Group, fixed: Group, unused: list[str], request: _Request
) -> Group:
    """Draws for the sites that have none because the fit summed them out."""
    if ignored := [name for name in unused if name in program.parameters]:
        warn(
            f"The draws of {quoted(ignored)} are not used: it is a pyro.param, which is read from "
            "the parameter store. Put its value there, or pass the result that it came from."
        )
    names = [k for k in _undrawn.upstream(program, fixed) if not _matches(k, request.redraw)]
    if not names:
        return {}
    _undrawn.warn_of_unused(program, fixed, names, unused)
    fitted = request.fitted_program(flat)
    if fitted is None:
        _undrawn.warn_of_shared(program, fixed, names)
        return {}
    known = {name: flat[name] for name in fitted.names("latent") if name in flat}
    count = len(next(iter(flat.values())))
    return _latent_draws(_undrawn.recover(fitted, known, count, names), program, request)


def _unrelated(draws: Group, sites: Mapping[str, Site]) -> InvalidValueError:
    latent = [name for name, site in sites.items() if site.kind == "latent"]
    return InvalidValueError(
        f"The posterior has {quoted(draws)}, which fixes none of the model's latent sites "
        f"({quoted(latent)}). Pass the model that was fitted, or None for the prior."
    )


def _returned_sites(
    program: Runner, fixed: Collection[str], wanted: Sequence[str] | None
) -> list[str]:
    known = [name for name, site in program.sites.items() if site.kind != "factor"]
    if wanted is None:
        return [name for name in known if name not in fixed]
    return _chosen("sites", wanted, [*known, _RETURN] if _RETURN in wanted else known, program)


def _check_predictable(program: Runner, names: Sequence[str]) -> None:
    if not names:
        raise InvalidValueError(
            f"There is nothing to predict: {name_of(program.fn)} has no observed or deterministic "
            "site, or sites= is empty. A likelihood written as a factor cannot be drawn from."
        )
    shapes = [getattr(each, "shape", ()) for each in program.named_arguments().values()]
    for name, (used, size) in () if program.all_rows else program.subsampled.items():
        if not any(used in shape for shape in shapes):
            warn(
                f'The model cannot be run on all {size} rows of the plate "{name}", so the first '
                f"{used} are predicted. Take the plate's size from the data."
            )


def _check_no_rows_of_first_batch(program: Runner, fixed: Collection[str]) -> None:
    """A guide that ran on a fit's first minibatch has drawn for those rows, not the caller's."""
    plates = {name: site.plates for name, site in program.sites.items() if site.plates}
    predicted = [
        k for k in (*program.names("latent"), *program.names("observed")) if k not in fixed
    ]
    rows = {plates[name] for name in predicted if name in plates}
    if local := [name for name in fixed if plates.get(name) in rows]:
        raise InvalidValueError(
            f"The guide fails on these arguments, and the fit holds only its first minibatch, so "
            f"the draws of {quoted(local)} would belong to other rows. Pass all that the guide "
            "reads, such as the observations, or name the site in redraw= to draw from the model."
        )


def _names(option: str, given: object) -> tuple[str, ...]:
    names = [given] if isinstance(given, str) else given
    if not isinstance(names, Collection) or not all(isinstance(name, str) for name in names):
        raise UnsupportedTypeError(f"{option} must be a list of site names; found {given!r}.")
    return tuple(dict.fromkeys(names))


def _matches(name: str, patterns: Sequence[str]) -> bool:
    """Only `*` is special, as site names often have brackets."""
    return any(
        re.fullmatch(".*".join(map(re.escape, pattern.split("*"))), name)
        if "*" in pattern
        else pattern == name
        for pattern in patterns
    )


def _chosen(option: str, patterns: Sequence[str], known: list[str], program: Runner) -> list[str]:
    found = {each: [name for name in known if _matches(name, [each])] for each in patterns}
    if unknown := [pattern for pattern, names in found.items() if not names]:
        raise InvalidValueError(
            f"{option}= names {quoted(unknown)}; with these arguments, {name_of(program.fn)} "
            f"offers {quoted(known, limit=20)}. Choose among those."
        )
    return list(dict.fromkeys(name for names in found.values() for name in names))
