"""Pyro's global parameter store, one entry at a time."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

from ppl_devices.core._adapters import Adapter, Attributes, Parts, adapt, qualified_name

BOUND_TO_STORE = "it is bound to Pyro's global parameter store, which a copy would share"


class StoreEntry(NamedTuple):
    """Stands in a walk for one parameter and its constraint, so that the others stay put."""

    name: str


def global_store() -> Any:
    """The store, or None in a process that has not imported Pyro."""
    runtime = sys.modules.get("pyro.poutine.runtime")
    return None if runtime is None else runtime._PYRO_PARAM_STORE


def entries_of(parameters: Iterable[Any]) -> list[StoreEntry]:
    store = global_store()
    if not store:
        return []
    names = ((store.param_name(each), each) for each in parameters if each is not None)
    return [StoreEntry(name) for name, each in names if store._params.get(name) is each]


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


class _Entry(Adapter):
    stateful = owns_parameters = True

    def parts(self, obj: StoreEntry) -> Parts:
        store = global_store()
        return ("unconstrained", "constraint"), (
            store._params[obj.name],
            store._constraints[obj.name],
        )

    def build(self, obj: StoreEntry, blank: None, keys: Any, parts: Any) -> StoreEntry:
        return obj  # The copy of a plain module is not in the store.

    def put(self, obj: StoreEntry, key: str, part: Any) -> None:
        store = global_store()
        if key == "constraint":
            store._constraints[obj.name] = part
        else:  # A frozen parameter, which was replaced like any other tensor.
            store._param_to_name.pop(store._params[obj.name], None)
            store._params[obj.name] = part
            store._param_to_name[part] = obj.name


class _Store(Attributes):
    stateful = owns_parameters = True

    def copy_obstacle(self, obj: Any) -> str | None:
        return "it is Pyro's global parameter store" if obj is global_store() else None


adapt(_Entry(), qualified_name(StoreEntry))
adapt(_Store(), "pyro.params.param_store.ParamStoreDict")
