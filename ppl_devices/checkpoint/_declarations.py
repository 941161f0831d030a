"""Loaded parameters that wait in Pyro's store for the code that declares them.

Left alone, the store would hand out its tensor whatever shape the code asks for, and a module
would go on computing with its own untrained weights. So `setdefault` of the global store, through
which each declaration passes, is intercepted for as long as anything waits.
"""

import functools
import sys
import types
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import pyro
import torch
from pyro.distributions import constraints
from torch import Tensor, nn
from torch.distributions import transform_to
from torch.nn.parameter import is_lazy
from torch.utils.weak import WeakIdKeyDictionary

from ppl_devices.checkpoint._constraints import UsersConstraint, outline, reconciled
from ppl_devices.checkpoint._content import misfit, require_same_shape
from ppl_devices.core.autograd import outside_inference_mode
from ppl_devices.core.errors import quoted
from ppl_devices.core.random import seeded
from ppl_devices.core.torch_private import DisableTorchFunction
from ppl_devices.transfer.adapters import as_leaf_like
from ppl_devices.transfer.pyro_private import stored_constraints, stored_names, stored_tensors
from ppl_devices.transfer.torch_adapters import swap_contents


@dataclass
class _Watch:
    """A loaded function, which must declare no unsaved parameter in its first call."""

    code: types.CodeType
    table: dict[str, Tensor]  # Clearing the store replaces it, which ends the watch.
    stale: Collection[str]  # what the store had before the load, and the checkpoint lacks
    call: types.FrameType | None = None


class _Interceptor:
    """The global store's `setdefault`. A deep copy or a pickle of the store gets Pyro's own."""

    def __init__(self, store: Any) -> None:
        self._store = store

    def __call__(
        self, name: str, init_constrained_value: Any, constraint: Any = constraints.real
    ) -> Tensor:
        store = self._store
        _watches[:] = [watch for watch in _watches if _goes_on(watch, store, name)]
        if name in store and stored_tensors(store)[name] in _waiting:
            with DisableTorchFunction(), outside_inference_mode():
                _meet(store, name, init_constrained_value, constraint)
        _intercept_if_needed(store)
        return type(store).setdefault(store, name, init_constrained_value, constraint)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (type(self._store).setdefault, self._store)


_waiting = WeakIdKeyDictionary()
_watches: list[_Watch] = []


def await_declarations(tensors: Iterable[Tensor]) -> None:
    _waiting.update((each, True) for each in tensors)
    _intercept_if_needed(pyro.get_param_store())


def start_watch(code: types.CodeType | None, stale: Collection[str]) -> None:
    store = pyro.get_param_store()
    end_watch(code)
    if code is not None:
        _watches.append(_Watch(code, stored_tensors(store), stale))
    _intercept_if_needed(store)


def end_watch(code: types.CodeType | None) -> None:
    store = pyro.get_param_store()
    _watches[:] = [w for w in _watches if w.table is stored_tensors(store) and w.code is not code]
    _intercept_if_needed(store)


def unsaved(names: list[str]) -> Exception:
    return misfit(
        f"the checkpoint lacks the parameters {quoted(names)}, which would start untrained",
        "Build it as it was saved, and make its first call with the arguments it was fitted to. "
        "To add a parameter, load into an empty store, and declare it with pyro.param before that "
        "call.",
    )


def _intercept_if_needed(store: Any) -> None:
    if not (_waiting or _watches):
        vars(store).pop("setdefault", None)
    elif "setdefault" not in vars(store):
        store.setdefault = _Interceptor(store)


def _goes_on(watch: _Watch, store: Any, name: str) -> bool:
    if watch.table is not stored_tensors(store):
        return False
    frame: types.FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not watch.code:
        frame = frame.f_back
    if frame is None:
        return True
    if watch.call not in (None, frame):
        return False
    if name not in store or name in watch.stale:
        watch.call = None  # The next call is a first one again.
        raise unsaved([name])
    watch.call = frame
    return True


def _meet(store: Any, name: str, initial: Any, declared: Any) -> None:
    loaded, saved = stored_tensors(store)[name], stored_constraints(store)[name]
    # As in Pyro, a declaration that gives no constraint accepts the store's.
    is_open = declared is constraints.real and not isinstance(initial, nn.Parameter)
    constraint = saved if is_open else reconciled(name, saved, declared)
    if callable(initial):
        with seeded(0), torch.no_grad():
            initial = initial()
    if isinstance(initial, Tensor) and not is_lazy(initial):
        require_same_shape(
            name, transform_to(constraint).forward_shape(loaded.shape), initial.shape
        )
    stored_constraints(store)[name] = constraint
    if initial is loaded or not isinstance(initial, nn.Parameter) or outline(declared) != "real":
        if not isinstance(saved, UsersConstraint):
            del _waiting[loaded]
        return
    # `loaded` stays whole and goes on waiting, as an export will put it back into the store.
    if is_lazy(initial):
        initial.__class__ = nn.Parameter
    twin = as_leaf_like(loaded.detach(), initial)
    twin.grad = loaded.grad
    swap_contents(initial, twin)
    stored_names(store).pop(loaded, None)
    for alias in [key for key, each in stored_tensors(store).items() if each is loaded]:
        stored_tensors(store)[alias], stored_names(store)[initial] = initial, alias
