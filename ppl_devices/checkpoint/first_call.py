"""Finishing a load at the first call, when the code at last shows what it needs.

A dry run comes first, out of sight of handlers and without using up random numbers. That makes
what is made lazily, which is then checked and filled, so the call itself is like any later one.
If the check fails, the dry run is undone, and the next call fails in the same way.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import pyro
import torch
from pyro import poutine
from pyro.infer import SVI
from pyro.infer.autoguide import AutoGuide, AutoMessenger
from pyro.nn import PyroModule
from torch import nn

from ppl_devices.checkpoint._autoguides import check_model
from ppl_devices.checkpoint._content import require_all
from ppl_devices.checkpoint._declarations import unsaved, watch_first_call
from ppl_devices.checkpoint.loader import LoadedRole, Loader
from ppl_devices.checkpoint.modules import ModuleIndex
from ppl_devices.core.errors import InvalidValueError, quoted, warn
from ppl_devices.core.torch_private import PRE_HOOKS, PRE_HOOKS_WITH_KWARGS, DisableTorchFunction
from ppl_devices.core.undo import remember_attributes
from ppl_devices.models.pyro.sandbox import sandbox
from ppl_devices.results.held import Held
from ppl_devices.transfer.pyro_private import module_context, stored_tensors
from ppl_devices.transfer.wrap import unwrap

_HOOK = "ppl_devices.load"
_LOSSES = ("loss", "loss_and_grads")
_SUMMARIES = ("median", "quantiles")


class Pending(NamedTuple):
    """What a load has left to do."""

    roles: dict[str, LoadedRole]
    names: list[str]  # of the saved parameters
    trained: list[str]  # those that the optimiser has state for
    stale: set[str]  # what else the store had

    def of_guide(self) -> "Pending":
        return self._replace(roles={"guide": self.roles["guide"]}, trained=[])


class _Hook:
    """Stands in for a method until the first call. A move follows only `original`."""

    def __init__(self, call: Callable[..., Any], pending: Pending | None, original: Any = None):
        self._call, self.pending, self.original = Held(call), Held(pending), original
        roles = pending.roles.values() if pending else ()
        self._has_late = any(role.late_tensors or role.late_guides for role in roles)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = self._call.get()  # A pickle has none.
        if call is None and self._has_late:
            raise InvalidValueError(
                "This object was pickled between policy.load and its first call, and lacks what "
                "that call would have filled in. Build it again, and load the checkpoint into it."
            )
        call = call or self.original
        return None if call is None else call(*args, **kwargs)


def pending_of(obj: object) -> Pending | None:
    attributes = getattr(unwrap(obj), "__dict__", {})
    hooks = (*attributes.values(), *attributes.get(PRE_HOOKS, {}).values())
    found = (each.pending.get() for each in hooks if type(each) is _Hook)
    return next((each for each in found if each is not None), None)


def remove_hooks(obj: object) -> None:
    attributes = getattr(unwrap(obj), "__dict__", {})
    for name, hook in list(attributes.items()):
        if type(hook) is _Hook and hook.original is None:
            del attributes[name]
        elif type(hook) is _Hook:
            attributes[name] = hook.original
    for name in (PRE_HOOKS, PRE_HOOKS_WITH_KWARGS):
        attributes.get(name, {}).pop(_HOOK, None)


def hook_svi(svi: SVI, pending: Pending) -> None:
    def before(name: str) -> Callable[..., Any]:
        def call(model: object, guide: object, /, *args: object, **kwargs: object) -> Any:
            if (left := pending_of(svi)) is not None:
                # The loss has first-call work too: guessing the plates, or compiling.
                _dry_run(
                    svi, left, lambda: svi.loss_and_grads(svi.model, svi.guide, *args, **kwargs)
                )
            return getattr(svi, name)(model, guide, *args, **kwargs)

        return call

    remove_hooks(svi)
    for name in _LOSSES:
        setattr(svi, name, _Hook(before(name), pending, getattr(svi, name)))


def hook_guide(pending: Pending) -> None:
    filled = pending.roles["guide"]
    guide = filled.index.modules.get("")
    if (filled.late_tensors or filled.late_guides) and isinstance(guide, nn.Module):
        (_hook_messenger if isinstance(guide, AutoMessenger) else _hook_module)(guide, pending)
    for each in filled.rebuilt:
        if _HOOK not in vars(each)[PRE_HOOKS]:
            _before_forward(each, _Hook(_compare_with_model, None))


def _compare_with_model(
    guide: AutoGuide, args: Sequence[object], kwargs: Mapping[str, object]
) -> None:
    if check_model(guide, args, kwargs):
        remove_hooks(guide)


def _before_forward(module: object, hook: _Hook) -> None:
    # Under a key of our own, since a handle would not survive a move.
    vars(module)[PRE_HOOKS][_HOOK] = hook
    vars(module)[PRE_HOOKS_WITH_KWARGS][_HOOK] = True


def _hook_module(guide: nn.Module, pending: Pending) -> None:
    def finish(_: object, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        _dry_run(guide, pending, lambda: guide(*args, **kwargs))
        if isinstance(guide, PyroModule):
            module_context(guide).cache.clear()  # It has the dry run's draws.

    def summary(name: str, own_arguments: int) -> Callable[..., Any]:
        def call(*args: object, **kwargs: object) -> Any:
            try:
                finish(guide, args[own_arguments:], kwargs)
            except TypeError as error:
                raise InvalidValueError(
                    f"A loaded {type(guide).__name__} must see its model run before {name}() "
                    "works. Call it once with the arguments that it was fitted to."
                ) from error
            return getattr(guide, name)(*args, **kwargs)

        return call

    _before_forward(guide, _Hook(finish, pending))
    if isinstance(guide, AutoGuide):
        for own_arguments, name in enumerate(_SUMMARIES):
            if hasattr(guide, name):
                original = vars(guide).get(name)
                vars(guide)[name] = _Hook(summary(name, own_arguments), pending, original)


def _hook_messenger(guide: AutoMessenger, pending: Pending) -> None:
    """It has no hook before its call, and takes its parameters from the store as it runs."""

    def get_traces() -> Any:
        own, loaded = dict(guide.named_parameters(remove_duplicate=False)), pending.roles["guide"]
        extra = [path for path in own if path not in loaded.paths]
        for path in extra:
            module, _, name = path.removesuffix("_unconstrained").rpartition(".")
            with contextlib.suppress(AttributeError):
                delattr(guide.get_submodule(module), name)
        if extra:
            raise unsaved([path.removesuffix("_unconstrained") for path in extra])
        late = loaded.late_tensors
        if lost := [path for path in own if path in late and own[path] is not late[path]]:
            if not all(isinstance(late[path], nn.Parameter) for path in lost):
                raise InvalidValueError(
                    f"The tensors {quoted(lost)} are not in the parameter store, so a messenger "
                    "guide cannot take them by itself. Load it as part of an SVI, and call "
                    "svi.evaluate_loss once, or call the guide once before loading."
                )
            raise _lost([path.removesuffix("_unconstrained") for path in lost])
        if torch.is_grad_enabled():  # A prediction need not visit every site.
            require_all("tensors", loaded.required, ModuleIndex(guide).tensors(), "the guide")
            remove_hooks(guide)
        return type(guide).get_traces(guide)

    vars(guide)["get_traces"] = _Hook(get_traces, pending)


def _dry_run(hooked: object, pending: Pending, call: Callable[[], Any]) -> None:
    store = pyro.get_param_store()
    own = {id(x) for filled in pending.roles.values() for x in filled.index.tensors().values()}
    lost = [name for name in pending.names if name not in store]
    known = {*pending.names, *(store.keys() - pending.stale)}
    modules = [
        each
        for filled in pending.roles.values()
        for each in ModuleIndex(filled.root).modules.values()
    ]
    with contextlib.ExitStack() as undo:
        remember_attributes(undo, hooked, store, *modules)
        remove_hooks(hooked)
        if isinstance(guide := pending.roles["guide"].index.modules.get(""), AutoMessenger):
            remove_hooks(guide)  # It is checked and filled below.
        before = set(store)
        with (
            sandbox(*modules, grad=True, validate=None, keeps_setup=True),
            poutine.trace(param_only=True) as seen,
        ):
            call()
        used = seen.trace.nodes.keys() & store.keys()
        if new := sorted((used | (store.keys() - before) if pending.trained else used) - known):
            raise unsaved(new)
        if lost := [
            name for name in lost if name in store and id(stored_tensors(store)[name]) not in own
        ]:
            raise _lost(lost)
        loader = Loader({}, undo)
        with DisableTorchFunction():
            for role, filled in pending.roles.items():
                loader.fill_late(role, filled)
        undo.pop_all()
    for filled in pending.roles.values():
        watch_first_call(filled.index.code, None)
    if unused := [name for name in pending.trained if name in before and name not in used]:
        warn(
            f"The checkpoint has the parameters {quoted(unused)}, which the first step left unused."
        )


def _lost(names: list[str]) -> Exception:
    return InvalidValueError(
        f"The loaded parameters {quoted(names)} are no longer in the parameter store, and would "
        "start untrained. Clear the store before loading, not after."
    )
