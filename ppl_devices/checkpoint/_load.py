"""`load(path, into=...)`: fill on the host, then move once, and undo it all if anything fails."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import pyro
from pyro.infer import SVI
from pyro.optim import PyroOptim
from pyro.params.param_store import ParamStoreDict
from torch import Tensor, nn

from ppl_devices.checkpoint._content import field, misfit, require_all, table
from ppl_devices.checkpoint._declarations import await_declarations, watch_first_call
from ppl_devices.checkpoint._encode import is_guide
from ppl_devices.checkpoint.file import Stored
from ppl_devices.checkpoint.first_call import (
    Pending,
    hook_guide,
    hook_svi,
    pending_of,
    remove_hooks,
)
from ppl_devices.checkpoint.generators import encode_random, restore_random
from ppl_devices.checkpoint.loader import LoadedRole, Loader, decode_entries
from ppl_devices.checkpoint.modules import tensors_by_role
from ppl_devices.checkpoint.optimizers import fill_optimizer, is_torch_optimizer
from ppl_devices.checkpoint.pyro_optim import fill_pyro_optim, is_scheduler, trained_by
from ppl_devices.core.errors import InvalidValueError
from ppl_devices.core.placement import Placement
from ppl_devices.core.torch_private import DisableTorchFunction
from ppl_devices.transfer.move import move
from ppl_devices.transfer.pyro_private import stored_tensors
from ppl_devices.transfer.store import StoreEntry

_STORE = "pyro.get_param_store()"
# What each kind is called, and what it can go into.
_TARGETS = {
    "ParamStore": ("a parameter store", (_STORE,)),
    "guide": ("a guide", ("guide", _STORE)),
    "PyroOptim": ("a Pyro optimiser", ("pyro_optimiser",)),
    "Optimizer": ("a torch optimiser", ("torch_optimiser",)),
    "SVI": ("an SVI", ("svi", "guide", "pyro_optimiser", _STORE)),
    "FitResult": ("a fit", ("svi", "guide", "pyro_optimiser", _STORE)),
}


def fill(stored: Stored, placement: Placement, into: Any) -> Any:
    """`into`, holding what `stored` does."""
    if into is None and stored.kind == "ParamStore":
        into = ParamStoreDict()
    target, content = checked_target(stored.kind, into), stored.content
    if target in ("svi", "guide"):
        roles = {"guide": into} if target == "guide" else {"guide": into.guide, "model": into.model}
        return fill_roles(content, placement, into, roles)[0]
    with ExitStack() as undo, DisableTorchFunction():
        if target == _STORE:
            loader = Loader(decode_entries(content), undo)
            loader.fill_store(into, reused=set(into))
        elif target == "pyro_optimiser":
            settled = (
                stored_tensors(pyro.get_param_store()) if is_scheduler(into) else trained_by(into)
            )
            saved = field(content, "optim", dict)
            require_all(
                "state of", trained_by(into), field(saved, "states", dict), "the checkpoint"
            )
            fill_pyro_optim(into, saved, settled, undo)
        else:
            fill_optimizer(into, content, undo)
        move(into, placement)
        undo.pop_all()
    if into is pyro.get_param_store():
        await_declarations(loader.unowned)
    return into


def checked_target(kind: str, into: object) -> str:
    what, targets = _TARGETS[kind]
    choices = " or ".join(f"into={each}" for each in targets)
    if into is None:
        raise InvalidValueError(
            f"The checkpoint holds {what}, whose code is not stored. Build it again, and pass "
            f"{choices}."
        )
    found = {
        "svi": isinstance(into, SVI),
        _STORE: isinstance(into, ParamStoreDict),
        "pyro_optimiser": isinstance(into, PyroOptim),
        "torch_optimiser": is_torch_optimizer(into),
        "guide": is_guide(into),
    }
    for target in targets:
        if found[target]:
            return target
    raise misfit(f"it holds {what}, and was given a {type(into).__name__}", f"Pass {choices}.")


def fill_roles(
    content: Any, placement: Placement, into: object, roots: Mapping[str, object]
) -> tuple[Any, dict[str, Tensor]]:
    """Fill an `SVI` or a guide. Gives it, moved, and its parameters by name."""
    store, svi = pyro.get_param_store(), into if isinstance(into, SVI) else None
    stale, autoguides = set(store), table(field(content, "guide", dict), "autoguides", dict)
    with ExitStack() as undo, DisableTorchFunction():
        loader = Loader(decode_entries(content), undo)
        roles = {
            name: loader.fill_role(name, root, content[name])
            for name, root in roots.items()
            if field(content, name, dict | None) is not None
        }
        trained = {} if svi is None else trained_by(svi.optim)
        require_all("parameters", trained, loader.entries, "the checkpoint")
        parameters = loader.fill_store(store, reused=set(trained))
        states = [] if svi is None else _fill_optim(svi, content, loader, roles, trained)
        if svi is not None and "random" in content:
            undo.callback(restore_random, encode_random([placement.device]), placement.device)
            restore_random(content["random"], placement.device)
        move((into, loader.modules, [StoreEntry(name) for name in parameters]), placement)
        moved = move(into, placement)  # It wraps a function, and copies nothing.
        undo.pop_all()

    # Nothing from here on may read `content` or refuse it: the load can no longer be undone.
    for late in (role.late_tensors for role in roles.values()):
        late |= {path: x for path, each in late.items() if (x := loader.live(each)) is not None}
    pending = Pending(roles, list(parameters), states, stale - parameters.keys())
    for each in (svi, roots["guide"]):
        if pending_of(each) is not None:
            remove_hooks(each)
    has_run = bool(parameters or states)
    hook_guide(pending.of_guide())
    if svi is not None and has_run:
        hook_svi(svi, pending)
    await_declarations(loader.unowned)
    # An autoguide runs its model, whose parameters are not the guide's.
    is_watched = has_run and ("model" in roles or not autoguides)
    for role in roles.values():
        watch_first_call(role.index.code, pending.stale if is_watched else None)
    return moved, parameters


def _fill_optim(
    svi: SVI,
    content: object,
    loader: Loader,
    roles: Mapping[str, LoadedRole],
    trained: Mapping[str, Tensor],
) -> list[str]:
    """Gives the names that the optimiser has state for."""
    saved, store = field(content, "optim", dict), pyro.get_param_store()
    names = list(table(saved, "states", dict))
    if trained and pending_of(svi) is None:
        require_all("parameters", [k for k in names if k in store], trained, "the SVI")
    by_path = tensors_by_role(**{name: role.index.tensors() for name, role in roles.items()})
    local = [name for name in names if name.startswith(("guide:", "model:"))]
    require_all("parameters", local, store.keys() | by_path.keys(), "the SVI")
    # A `PyroParam` takes the store's tensor. Any other module puts its own in that one's place.
    taken = {
        id(loader.live(tensor))
        for role in roles.values()
        for path, tensor in role.late_tensors.items()
        if path.endswith("_unconstrained")
    }
    if is_scheduler(svi.optim):
        taken |= {id(each) for each in trained.values()}
    unsettled = {id(each) for each in loader.unowned if isinstance(each, nn.Parameter)} - taken
    settled = {
        k: each
        for k, each in (by_path | stored_tensors(store)).items()
        if id(each) not in unsettled
    }
    fill_pyro_optim(svi.optim, saved, settled, loader.undo)
    return names
