"""What an autoguide learns of its model at its first call, saved so that it need not be called.

That includes each site's support, which is random where it depends on another site.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

import torch
from pyro import poutine, sample
from pyro.distributions import ImproperUniform
from pyro.infer import autoguide
from pyro.infer.autoguide import AutoGuide, AutoGuideList, AutoNormalizingFlow
from pyro.poutine.indep_messenger import CondIndepStackFrame
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from ppl_devices.checkpoint._constraints import (
    UsersConstraint,
    decode_constraint,
    encode_constraint,
    has_tensors,
    outline,
)
from ppl_devices.checkpoint._content import (
    field,
    require_all,
    require_same,
    require_same_shape,
    sequence,
    table,
)
from ppl_devices.checkpoint.modules import ModuleIndex
from ppl_devices.core.placement import Placement
from ppl_devices.core.torch_private import own_modules
from ppl_devices.core.undo import remember
from ppl_devices.models.pyro.sandbox import sandbox
from ppl_devices.transfer.move import move
from ppl_devices.transfer.pyro_private import (
    GUIDE_MODEL,
    GUIDE_SETUP_METHODS,
    create_plates,
    guide_sites,
    is_deterministic,
    set_up_prototype,
)
from ppl_devices.transfer.search import joined

Site = dict[str, Any]
# Those that need nothing but a model's sites.
_STANDARD = {
    cls.__name__: cls
    for cls in (
        *(autoguide.AutoNormal, autoguide.AutoDelta, autoguide.AutoDiagonalNormal),
        *(autoguide.AutoMultivariateNormal, autoguide.AutoLowRankMultivariateNormal),
        *(autoguide.AutoLaplaceApproximation, AutoGuideList),
    )
}
_FRAME = {"name": str, "dim": int | None, "size": int, "full_size": int | None}


def encode_autoguide(guide: AutoGuide) -> dict[str, Any]:
    is_standard = _STANDARD.get(type(guide).__name__) is type(guide)
    return {
        "standard": is_standard and guide.create_plates is None,
        "sites": {name: _encode_site(site) for name, site in guide_sites(guide).items()},
    }


def _encode_site(site: Site) -> dict[str, Any]:
    frames = site.get("cond_indep_stack", ())
    return {
        "support": encode_constraint(site["fn"].support),
        "value": site.get("value"),
        "event_dim": site["fn"].event_dim,
        "plates": [{key: _number(getattr(each, key)) for key in _FRAME} for each in frames],
    }


def can_set_up(guide: AutoGuide, path: str, saved: Mapping[str, object]) -> bool:
    """Whether `guide`, with all its parts, can be set up from the saved sites alone."""
    if guide.prototype_trace is not None or path not in saved:
        return False
    known = (*_STANDARD.values(), AutoNormalizingFlow)
    methods = [getattr(type(guide), name, None) for name in GUIDE_SETUP_METHODS]
    sites = table(saved[path], "sites", dict).values()
    supports = [decode_constraint(field(site, "support", dict)) for site in sites]
    return (
        isinstance(guide, known)
        and all(each is None or each.__module__.startswith("pyro.") for each in methods)
        and not any(isinstance(each, UsersConstraint) for each in supports)
        and all(can_set_up(part, inner, saved) for inner, part in _parts(guide, path))
    )


def set_up(guide: AutoGuide, path: str, saved: Mapping[str, Any]) -> None:
    """Give `guide` its parameters, with arbitrary values. The store is not touched."""
    own = {GUIDE_MODEL: getattr(guide, GUIDE_MODEL), "create_plates": guide.create_plates}
    vars(guide).update({GUIDE_MODEL: (_model_of(saved[path]["sites"]),), "create_plates": None})
    try:
        with sandbox(grad=True, validate=None, keeps_setup=True):
            set_up_prototype(guide)
            if isinstance(guide, AutoNormalizingFlow):
                guide.get_posterior()
            if isinstance(guide, AutoGuideList):  # Its parts' medians use the plates of a call.
                create_plates(guide)
    finally:
        vars(guide).update(own)
    for inner, part in _parts(guide, path):
        set_up(part, inner, saved)


def standard_guide(role: Mapping[str, Any], path: str = "") -> Any:
    """A guide like the saved one, without a model, if that was one of Pyro's plain autoguides."""
    cls = _STANDARD.get(role["classes"].get(path))
    if cls is None or not role["autoguides"].get(path, {}).get("standard"):
        return None
    guide = cls(None) if cls is AutoGuideList else cls(_no_model)
    if cls is autoguide.AutoLowRankMultivariateNormal:
        guide.rank = role["tensors"][joined(path, "cov_factor")].shape[-1]
    while cls is AutoGuideList and (inner := joined(path, str(len(guide)))) in role["classes"]:
        if (part := standard_guide(role, inner)) is None:
            return None
        guide.append(part)
    return guide


def restore_sites(guide: AutoGuide, saved: object, undo: ExitStack) -> None:
    """Check the sites of a guide that is set up, and give them their saved bounds."""
    sites, saved_sites = guide_sites(guide), table(saved, "sites", dict)
    _require_same_sites(sites, saved_sites)
    if isinstance(guide, autoguide.AutoContinuous):  # It packs them into one vector.
        require_same("the order of the sites", list(saved_sites), list(sites))
    for name, site in sites.items():
        support, fn = decode_constraint(saved_sites[name]["support"]), site["fn"]
        if has_tensors(saved_sites[name]["support"]) and not isinstance(support, UsersConstraint):
            remember(undo, site)
            support = move(support, Placement(next(guide.parameters(), torch.empty(0)).device))
            if isinstance(fn, SimpleNamespace):
                site["fn"] = SimpleNamespace(**vars(fn) | {"support": support})
            else:
                site["fn"] = ImproperUniform(support, fn.batch_shape, fn.event_shape)


def check_model(guide: AutoGuide, args: Sequence[object], kwargs: Mapping[str, object]) -> bool:
    """Whether the model of a guide that `set_up` has built could be run. It must fit."""
    try:
        with sandbox(guide.model, grad=torch.is_grad_enabled(), validate=None, keeps_setup=True):
            trace = poutine.trace(guide.model).get_trace(*args, **kwargs)
    except Exception:  # A trained autoguide may be called without the model's arguments.
        return False
    samples = {
        name: site
        for name, site in trace.nodes.items()
        if site["type"] == "sample" and not site_is_subsample(site)
    }
    latent = {name: site for name, site in samples.items() if not site["is_observed"]}
    saved = encode_autoguide(guide)["sites"]
    require_all("latent sites", saved, latent, "the model")
    # A prediction may leave out the observations, and have another number of rows.
    observed = [samples[name] for name in samples.keys() - latent.keys()]
    has_data = any(not is_deterministic(site) for site in observed)
    if not (torch.is_grad_enabled() and (has_data or _gives_all(guide.model, args, kwargs))):
        saved = {name: site for name, site in saved.items() if not site["plates"]}
        latent = {name: latent[name] for name in saved}
    _require_same_sites(latent, saved)
    return True


def check_form(saved: object) -> None:
    for site in table(saved, "sites", dict).values():
        decode_constraint(field(site, "support", dict))
        field(site, "value", Tensor | None)
        field(site, "event_dim", int)
        _frames(site)


def _gives_all(model: object, args: Sequence[object], kwargs: Mapping[str, object]) -> bool:
    code, given = ModuleIndex(model).code, [*args, *kwargs.values()]
    names = code.co_varnames[: code.co_argcount] if code else ()
    return all(each is not None for each in given) and len(given) >= len(set(names) - {"self"})


def _require_same_sites(sites: Mapping[str, Site], saved: Mapping[str, Any]) -> None:
    require_all("latent sites", sites, saved, "the checkpoint")
    require_all("latent sites", saved, sites, "the model")
    for name, site in sites.items():
        support = decode_constraint(saved[name]["support"])
        require_same(f'the support of "{name}"', outline(support), outline(site["fn"].support))
        if saved[name]["value"] is not None:
            require_same_shape(name, _full_shape(saved[name]), _full_shape(_encode_site(site)))


def _full_shape(site: Mapping[str, Any]) -> list[int]:
    """As if no plate were subsampled, since minibatches differ."""
    shape = list(site["value"].shape)
    for frame in site["plates"]:
        if frame["dim"] is not None and -len(shape) <= (axis := frame["dim"] - site["event_dim"]):
            shape[axis] = frame["full_size"] or frame["size"]
    return shape


def _parts(guide: AutoGuide, path: str) -> list[tuple[str, Any]]:
    parts = own_modules(guide).items() if isinstance(guide, AutoGuideList) else ()
    return [(joined(path, name), part) for name, part in parts]


class _AsSaved(Messenger):
    def __init__(self, site: Mapping[str, object]) -> None:
        super().__init__()
        self._site = site

    def _pyro_sample(self, msg: Site) -> None:
        msg["value"] = self._site["value"]
        msg["cond_indep_stack"] = _frames(self._site)


def _frames(site: Mapping[str, object]) -> tuple[CondIndepStackFrame, ...]:
    return tuple(
        CondIndepStackFrame(counter=0, **{k: field(each, k, kind) for k, kind in _FRAME.items()})
        for each in sequence(site, "plates", dict)
    )


def _model_of(sites: Mapping[str, Any]) -> Callable[[], None]:
    def model() -> None:
        for name, site in sites.items():
            shape = field(site, "value", Tensor).shape
            edge = len(shape) - field(site, "event_dim", int)
            support = decode_constraint(site["support"])
            with _AsSaved(site):
                sample(name, ImproperUniform(support, shape[:edge], shape[edge:]))

    return model


def _no_model(*args: object, **kwargs: object) -> None:
    """An autoguide that is set up does not run its model again."""


def _number(value: Any) -> Any:
    return value if value is None or isinstance(value, str) else int(value)
