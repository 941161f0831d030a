"""Pyro's global parameter store, one entry at a time."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from ppl_devices.core.placement import Placement
from ppl_devices.transfer.adapters import Adapter, Attributes, Parts, adapt, qualified_name
from ppl_devices.transfer.pyro_private import (
    STORE_NAMES,
    STORE_TABLES,
    global_store,
    stored_constraints,
    stored_names,
    stored_tensors,
)

if TYPE_CHECKING:
    from pyro.params.param_store import ParamStoreDict
    from torch import Tensor
    from torch.distributions.constraints import Constraint

BOUND_TO_STORE = "it is bound to Pyro's global parameter store, which a copy would share"


class StoreEntry(NamedTuple):
    """Stands in a walk for one parameter and its constraint, so that the others stay put."""

    name: str


def put_parameter(store: ParamStoreDict, name: str, tensor: Tensor, constraint: Constraint) -> None:
    """Store this very tensor as the unconstrained value. Pyro's own setter would make another."""
    stored_names(store).pop(stored_tensors(store).get(name, tensor), None)
    stored_tensors(store)[name], stored_constraints(store)[name] = tensor, constraint
    stored_names(store)[tensor] = name


def entries_of(parameters: Iterable[Any]) -> list[StoreEntry]:
    store = global_store()
    if not store:
        return []
    names = ((store.param_name(each), each) for each in parameters if each is not None)
    return [StoreEntry(name) for name, each in names if stored_tensors(store).get(name) is each]


def entries_named(names: Iterable[str]) -> list[StoreEntry]:
    store = global_store()
    return [StoreEntry(name) for name in names if name in store]


class UsesStore(Attributes):
    """A stateful object whose parts include the store's entries that it uses."""

    stateful = owns_parameters = True

    def entries(self, obj: Any) -> list[StoreEntry]:
        return []

    def parts(self, obj: Any) -> Parts:
        keys, parts = super().parts(obj)
        entries = list(dict.fromkeys(self.entries(obj)))
        return [*keys, *entries], [*parts, *entries]

    def label(self, key: Any) -> str:
        return f'.param_store["{key.name}"]' if type(key) is StoreEntry else super().label(key)

    def put(self, obj: Any, key: Any, part: Any) -> None:
        if type(key) is not StoreEntry:
            super().put(obj, key, part)


class _EntryAdapter(Adapter):
    stateful = owns_parameters = True

    def parts(self, obj: StoreEntry) -> Parts:
        store = global_store()
        parts = stored_tensors(store)[obj.name], stored_constraints(store)[obj.name], _NAMES
        return ("unconstrained", "constraint", "names"), parts

    def build(self, obj: StoreEntry, blank: None, keys: Any, parts: Any) -> StoreEntry:
        return obj  # The copy of a plain module is not in the store.

    def put(self, obj: StoreEntry, key: str, part: Any) -> None:
        store = global_store()
        (stored_constraints(store) if key == "constraint" else stored_tensors(store))[obj.name] = (
            part
        )


class _Names:
    """Stands in a walk for the global store's map from tensors to names, to renew it only once."""


class _NamesAdapter(Adapter):
    stateful = True

    def parts(self, obj: _Names) -> Parts:
        return (), ()

    def build(self, obj: _Names, blank: None, keys: Any, parts: Any) -> _Names:
        return obj

    def finish(self, obj: _Names, placement: Placement) -> None:
        _renew_names(global_store())


class _StoreAdapter(Attributes):
    stateful = owns_parameters = True

    def parts(self, obj: Any) -> Parts:
        return STORE_TABLES, (stored_tensors(obj), stored_constraints(obj))

    def finish(self, obj: Any, placement: Placement) -> None:
        _renew_names(obj)

    def is_global(self, obj: Any) -> bool:
        return obj is global_store()

    def copy_obstacle(self, obj: Any) -> str | None:
        return "it is Pyro's global parameter store" if self.is_global(obj) else None


def _renew_names(store: Any) -> None:
    """Pyro never forgets a tensor that a name once had, which would hold the old device's memory.

    Every parameter of an autoguide has such a predecessor.
    """
    current = stored_tensors(store)
    still_beside = {
        tensor: name
        for tensor, name in getattr(store, STORE_NAMES, {}).items()
        if name in current and Placement(tensor.device, tensor.dtype).holds(current[name])
    }
    setattr(store, STORE_NAMES, {tensor: name for name, tensor in current.items()} | still_beside)


_NAMES = _Names()
adapt(_EntryAdapter(), qualified_name(StoreEntry))
adapt(_NamesAdapter(), qualified_name(_Names))
adapt(_StoreAdapter(), "pyro.params.param_store.ParamStoreDict")
