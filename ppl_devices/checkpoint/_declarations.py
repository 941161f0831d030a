"""Loaded parameters that wait in Pyro's store for the code that declares them.

Left alone, the store would hand out its tensor whatever shape the code asks for, and a module
would go on computing with its own untrained weights. So `setdefault` of the global store, through
which each declaration passes, is intercepted for as long as anything waits.

The checks apply to the thread that loaded. Other threads get Pyro's own behaviour, except that the
load is completed for them too: a module gets its weights, and a user's constraint takes its place.
"""

import functools
import threading
import types
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import pyro
import torch
from pyro.distributions import constraints
from pyro.params.param_store import ParamStoreDict
from torch import Tensor, nn
from torch.distributions import transform_to
from torch.distributions.constraints import Constraint
from torch.nn.parameter import is_lazy
from torch.utils.weak import WeakIdKeyDictionary

from ppl_devices.checkpoint._constraints import UsersConstraint, outline, reconciled
from ppl_devices.checkpoint._content import misfit, require_same_shape
from ppl_devices.core.autograd import outside_inference_mode
from ppl_devices.core.errors import quoted
from ppl_devices.core.random import seeded
from ppl_devices.core.source import calling_frames
from ppl_devices.core.torch_private import DisableTorchFunction
from ppl_devices.transfer.adapters import as_leaf_like
from ppl_devices.transfer.pyro_private import stored_constraints, stored_tensors
from ppl_devices.transfer.store import put_parameter
from ppl_devices.transfer.torch_adapters import swap_contents


@dataclass
class _Watch:
    """A loaded function, which must declare no unsaved parameter in its first call."""

    table: dict[str, Tensor]  # Clearing the store replaces it, which ends the watch.
    stale: Collection[str]  # what the store had before the load, and the checkpoint lacks
    call: types.FrameType | None = None


class _Interceptor:
    """The global store's `setdefault`. A deep copy or a pickle of the store gets Pyro's own."""

    def __init__(self, store: ParamStoreDict) -> None:
        self._store = store
        self._loaded_by = WeakIdKeyDictionary()  # the thread of each tensor that waits
        self._watches: dict[tuple[int, types.CodeType], _Watch] = {}  # by thread and function

    def __call__(
        self, name: str, init_constrained_value: object, constraint: Constraint = constraints.real
    ) -> Tensor:
        store, thread = self._store, threading.get_ident()
        for key, watch in list(self._watches.items()):
            if key[0] == thread and not _goes_on(watch, key[1], store, name):
                del self._watches[key]
        if name in store and (loaded := stored_tensors(store)[name]) in self._loaded_by:
            is_stand_in = isinstance(stored_constraints(store)[name], UsersConstraint)
            is_incomplete = is_stand_in or isinstance(init_constrained_value, nn.Parameter)
            if is_incomplete or self._loaded_by[loaded] == thread:
                with DisableTorchFunction(), outside_inference_mode():
                    is_replaced = _declare(store, name, init_constrained_value, constraint)
                # A replaced tensor, or one with a stand-in constraint, goes on waiting, since an
                # export will put it back into the store as it was loaded.
                if not (is_replaced or is_stand_in):
                    del self._loaded_by[loaded]
        self.update()
        return type(store).setdefault(store, name, init_constrained_value, constraint)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (type(self._store).setdefault, self._store)

    def update(
        self, tensors: Iterable[Tensor] = (), watches: Mapping[types.CodeType, _Watch | None] = {}
    ) -> None:
        """Add what waits, and give the store its own method back once nothing does."""
        thread, table = threading.get_ident(), stored_tensors(self._store)
        self._loaded_by.update((each, thread) for each in tensors)
        kept = {key: each for key, each in self._watches.items() if key[1] not in watches}
        kept |= {(thread, code): each for code, each in watches.items() if each}
        self._watches = {key: each for key, each in kept.items() if each.table is table}
        if self._loaded_by or self._watches:
            vars(self._store)["setdefault"] = self
        else:
            vars(self._store).pop("setdefault", None)


def await_declarations(tensors: Iterable[Tensor]) -> None:
    _interceptor().update(tensors)


def watch_first_call(code: types.CodeType | None, stale: Collection[str] | None) -> None:
    """With `stale=None`, end any such watch."""
    if code is not None:
        table = stored_tensors(pyro.get_param_store())
        _interceptor().update(watches={code: None if stale is None else _Watch(table, stale)})


def unsaved(names: list[str]) -> Exception:
    return misfit(
        f"the checkpoint lacks the parameters {quoted(names)}, which would start untrained",
        "Build it as it was saved, and make its first call with the arguments it was fitted to. "
        "To add a parameter, load into an empty store, and declare it with pyro.param before that "
        "call.",
    )


def _interceptor() -> _Interceptor:
    store = pyro.get_param_store()
    found = vars(store).get("setdefault")
    return found if isinstance(found, _Interceptor) else _Interceptor(store)


def _goes_on(watch: _Watch, code: types.CodeType, store: ParamStoreDict, name: str) -> bool:
    if watch.table is not stored_tensors(store):
        return False
    frame = next((each for each in calling_frames() if each.f_code is code), None)
    if frame is None:
        return True
    if watch.call not in (None, frame):
        return False
    if name not in store or name in watch.stale:
        watch.call = None  # The next call is a first one again.
        raise unsaved([name])
    watch.call = frame
    return True


def _declare(store: ParamStoreDict, name: str, initial: object, declared: Constraint) -> bool:
    """Check a declaration. Says whether a module's parameter has taken the loaded one's place."""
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
        return False
    if is_lazy(initial):
        initial.__class__ = nn.Parameter
    twin = as_leaf_like(loaded.detach(), initial)
    twin.grad = loaded.grad
    swap_contents(initial, twin)
    for alias in [key for key, each in stored_tensors(store).items() if each is loaded]:
        put_parameter(store, alias, initial, constraint)
    return True
