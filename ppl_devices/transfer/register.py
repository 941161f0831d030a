"""`register_type`: lets users say how a type of their own moves."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from ppl_devices.core.errors import InvalidValueError, UnsupportedTypeError
from ppl_devices.transfer.adapters import Adapter, Parts, adapt_users_type

T = TypeVar("T")


def register_type(
    cls: type[T],
    parts: Callable[[T], Mapping[str, Any]],
    *,
    rebuild: Callable[[T, dict[str, Any]], T] | None = None,
    update: Callable[[T, dict[str, Any]], object] | None = None,
) -> None:
    """Say how instances of `cls` and its subclasses move, and what `audit` sees of them.

    Most classes need no registration: their attributes move in place. Register one that hides its
    tensors, that keeps some on the host, or that should come back new.

    Args:
        cls: the type.
        parts: gives what should move, by name: tensors, or anything that holds them.
        rebuild: for a value. Takes the old object and all its parts, moved; returns a new object.
        update: for a stateful object. Takes the object and all its parts, moved; stores them.
    """
    if not isinstance(cls, type):
        raise UnsupportedTypeError(f"register_type takes a class, and found {cls!r}.")
    if (rebuild is None) == (update is None):
        raise InvalidValueError(
            f"Give {cls.__name__} exactly one of rebuild= (it comes back new) and update= (it "
            "changes in place)."
        )
    store = rebuild or update
    if not callable(parts) or not callable(store):
        raise UnsupportedTypeError(
            f"parts, rebuild and update must be functions; found {parts!r} and {store!r}."
        )
    adapt_users_type(cls, _Registered(parts, store, stateful=update is not None))


class _Registered(Adapter):
    def __init__(self, read: Callable[..., Any], store: Callable[..., Any], stateful: bool) -> None:
        self._read, self._store = read, store
        self.stateful = self.owns_parameters = stateful

    def parts(self, obj: Any) -> Parts:
        parts = self._read(obj)
        if not isinstance(parts, Mapping):
            raise UnsupportedTypeError(
                f"The `parts` registered for {type(obj).__name__} returned a "
                f"{type(parts).__name__}. Return a dict from names to parts."
            )
        return list(parts), list(parts.values())

    def blank(self, obj: Any) -> Any:
        return copy.copy(obj) if self.stateful else None

    def build(self, obj: Any, blank: Any, keys: Sequence[Any], parts: Sequence[Any]) -> Any:
        named = dict(zip(keys, parts, strict=True))
        if self.stateful:
            self._store(blank, named)
            return blank
        if (new := self._store(obj, named)) is None:
            raise UnsupportedTypeError(
                f"The `rebuild` registered for {type(obj).__name__} returned None. Return the new "
                "object, or register the function as `update`."
            )
        return new

    def update(self, obj: Any, changes: dict[Any, Any]) -> None:
        self._store(obj, {**self._read(obj), **changes})

    def copy_obstacle(self, obj: Any) -> str | None:
        if self.stateful and not hasattr(obj, "__copy__"):
            return (
                "its type is registered with update= and has no __copy__, so updating a shallow "
                "copy might change the original"
            )
        return None
