"""`predict`: read the draws, run the model forward at each, and gather or reduce the results."""

import secrets
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from ppl_devices.core.errors import InvalidValueError
from ppl_devices.core.options import RunOptions
from ppl_devices.core.placement import Placement, has_float64
from ppl_devices.inference.prediction._reduce import checked_statistics, reduce_draws
from ppl_devices.models.forward import Prediction
from ppl_devices.models.model import as_model
from ppl_devices.models.sites import (
    Sites,
    check_named,
    checked_patterns,
    fixed_by,
    names_of,
    select,
)
from ppl_devices.posterior.read import read
from ppl_devices.posterior.source import Group, Posterior, unrelated

_RETURN = "_RETURN"
_TOO_LARGE = 'Ask for fewer sites= or draws=, or for a summary such as reduce=["mean", 0.05, 0.95].'


def predict(
    options: RunOptions,
    model: object,
    source: object,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    *,
    sites: str | Sequence[str] | None,
    seed: int | None,
    draws: int | None,
    redraw: str | Sequence[str],
    given: str | Sequence[str],
    reduce: object,
    group_by_chain: bool | None,
) -> dict[str, Any]:
    """See `DevicePolicy.predict`."""
    call = as_model(model, args, kwargs)
    statistics = None if reduce is None else checked_statistics(reduce)
    wanted = None if sites is None else checked_patterns("sites", sites)
    prediction = Prediction(checked_patterns("redraw", redraw), checked_patterns("given", given))
    placement = options.placement
    if placement.dtype is None and not has_float64(placement.device):
        placement = Placement(placement.device, torch.float32)
    # Not from torch's state, or calls on two halves of the data would share their noise.
    seed = secrets.randbits(63) if seed is None else seed

    with read(
        source,
        model,
        call.args,
        call.kwargs,
        draws=draws,
        seed=seed,
        group_by_chain=group_by_chain,
        placement=placement,
        memory_limit=options.memory_limit,
        prediction=prediction,
    ) as posterior:
        assert posterior.model is not None  # We have passed one.
        check_named("redraw", prediction.redraw, posterior.sites, "latent")
        check_named("given", prediction.given, posterior.sites, "observed")
        posterior.check_latents_were_kept()
        shape, flat = _flattened(posterior, draws)
        fixed = fixed_by(flat, posterior.sites)
        if not fixed and flat.keys() - posterior.sites.keys():
            raise unrelated(flat, posterior.sites)
        names = _returned_sites(posterior.sites, set(fixed), wanted)
        stream = posterior.model.forward(flat, shape.numel(), names, int(seed), posterior.fitted)
        if statistics is None:
            return {k: value.unflatten(0, shape) for k, value in stream.gather(_TOO_LARGE).items()}
        reduced = reduce_draws(stream, statistics)
    if isinstance(reduce, list | tuple):
        return reduced
    return {name: found[statistics[0]] for name, found in reduced.items()}


def _flattened(posterior: Posterior, wanted: int | None) -> tuple[torch.Size, Group]:
    """(chain, draw), and the draws along one axis, thinned or repeated to `wanted` a chain."""
    if not posterior.draws:
        if not posterior.prior_draws:
            raise InvalidValueError(
                "The posterior has kept no draws to predict from. Run it again, and keep them."
            )
        return torch.Size([1, int(wanted or posterior.prior_draws)]), {}
    chains, length = next(iter(posterior.draws.values())).shape[:2]
    count = int(wanted or length)
    if count > length and chains * length > 1:
        raise InvalidValueError(
            f"draws={count} is more than the {length} that the posterior has in each chain. Ask "
            "for fewer, or call predict again with another seed."
        )
    flat = {}
    for name, value in posterior.draws.items():
        if count > length:
            value = value.expand(1, count, *value.shape[2:])
        elif count < length:
            value = value[:, torch.arange(count, device=value.device) * length // count]
        flat[name] = value.detach().flatten(0, 1)
    return torch.Size([chains, count]), flat


def _returned_sites(
    sites: Sites, fixed: Collection[str], wanted: Sequence[str] | None
) -> list[str]:
    known = names_of(sites, "latent", "observed", "deterministic")
    if wanted is None:
        names = [name for name in known if name not in fixed and not sites[name].given]
    else:
        names = select("sites", wanted, [*known, _RETURN] if _RETURN in wanted else known)
    if not names:
        raise InvalidValueError(
            "There is nothing to predict: the model has no observed or deterministic site, or "
            "sites= is empty. A likelihood written as a factor cannot be drawn from."
        )
    return names
