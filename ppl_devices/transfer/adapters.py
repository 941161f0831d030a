"""How the walk takes an object apart and puts it together again, and which way suits a type."""

import dataclasses
import functools
import sys
from collections.abc import Iterable, Sequence
from enum import Enum
from types import MemberDescriptorType
from typing import Any

import torch

from ppl_devices.core.placement import Placement
from ppl_devices.core.torch_private import make_subclass

Parts = tuple[Sequence[Any], Sequence[Any]]
"""An object's keys, and what it holds under each."""


class Exemption(Enum):
    """How a tensor departs from the placement, because torch or Pyro requires it."""

    HOST = "stays on the CPU, in its own dtype"
    DTYPE = "goes to the device, in its own dtype"
    TRAINABLE = "is a parameter, though nothing here owns it, and is never detached"


class Adapter:
    """Describes one kind of object to the walk."""

    stateful = False  # Changed in place by `put`, where a value is made anew by `build`.
    mutable = False  # A value that a caller may edit, so a result must not share it.
    transparent = False  # The parameters in it belong to whatever holds it.
    owns_parameters = False  # The trainable leaves in it keep their identity when they move.
    uncopyable: str | None = None  # Why no object of this kind can be duplicated.
    always_finishes = False  # `finish` has work to do even if nothing has moved.
    caches: tuple[str, ...] = ()  # Parts with a device baked in, which a move empties.

    def parts(self, obj: Any) -> Parts:
        raise NotImplementedError

    def label(self, key: Any) -> str:
        """The step from an object to one part, as it reads in a path."""
        return f".{key}"

    def blank(self, obj: Any) -> Any:
        """An empty object for `build` to fill, which a cycle can refer to. None if immutable."""
        return None

    def build(self, obj: Any, blank: Any, keys: Sequence[Any], parts: Sequence[Any]) -> Any:
        """A new object like `obj` that holds `parts`."""
        for key, part in zip(keys, parts, strict=True):
            self.put(blank, key, part)
        return blank

    def put(self, obj: Any, key: Any, part: Any) -> None:
        raise NotImplementedError

    def update(self, obj: Any, changes: dict[Any, Any]) -> None:
        """Change a stateful object in place."""
        for key, part in changes.items():
            self.put(obj, key, part)

    def revise(self, obj: Any, parts: dict[Any, Any], placement: Placement) -> None:
        """Edit `parts`, already moved, so that `obj` works at `placement`. Leaves `obj` alone."""

    def finish(self, obj: Any, placement: Placement) -> None:
        """Finish a stateful object, once everything in it has moved."""

    def exemptions(self, obj: Any) -> Iterable[tuple[Any, Exemption]]:
        return ()

    def is_global(self, obj: Any) -> bool:
        """Whether `obj` belongs to the whole process, and moves only if asked to itself."""
        return False

    def copy_obstacle(self, obj: Any) -> str | None:
        """Why `obj` cannot be duplicated, if it cannot."""
        return self.uncopyable


class Attributes(Adapter):
    """An object whose parts are its instance attributes.

    They are read and written directly, because `__getattr__` and `__setattr__` on a PyroModule
    draw samples and edit the parameter store.
    """

    def __init__(self, **flags: Any) -> None:
        vars(self).update(flags)

    def parts(self, obj: Any) -> Parts:
        found = attributes_of(obj)
        return list(found), list(found.values())

    def blank(self, obj: Any) -> Any:
        return object.__new__(type(obj))

    def put(self, obj: Any, key: Any, part: Any) -> None:
        put_attribute(obj, key, part)


def attributes_of(obj: Any) -> dict[str, Any]:
    cls: type = type(obj)
    found = dict(object.__getattribute__(obj, "__dict__")) if cls.__dictoffset__ else {}
    for name, slot in _slots(cls).items():
        try:
            found[name] = slot.__get__(obj)
        except AttributeError:  # An empty slot.
            continue
    return found


def put_attribute(obj: Any, name: str, value: Any) -> None:
    cls: type = type(obj)
    if slot := _slots(cls).get(name):
        slot.__set__(obj, value)
    else:
        object.__getattribute__(obj, "__dict__")[name] = value


@functools.lru_cache(maxsize=4096)
def _slots(cls: type) -> dict[str, MemberDescriptorType]:
    return {
        name: member
        for base in reversed(cls.__mro__)
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType)
    }


RECORD = Attributes(mutable=True)
IMMUTABLE = Attributes()
INSTANCE = Attributes(stateful=True, owns_parameters=True)

# Keyed by qualified name, so that knowing about a library does not mean importing it.
_BUILT_IN: dict[str, Adapter | None] = {}
_REGISTERED: dict[type, Adapter] = {}
_TENSOR_FREE_PACKAGES = sys.stdlib_module_names | {
    *("arviz", "jax", "jaxlib", "matplotlib", "numpy", "pandas", "pymc", "pytensor", "scipy"),
    *("tqdm", "xarray", "IPython", "ipykernel"),
}


def adapt(adapter: Adapter | None, *qualified_names: str) -> None:
    """Use `adapter` for the named classes and their subclasses; None makes the walk skip them."""
    _BUILT_IN.update(dict.fromkeys(qualified_names, adapter))
    adapter_for.cache_clear()


def adapt_users_type(cls: type, adapter: Adapter) -> None:
    _REGISTERED[cls] = adapter
    adapter_for.cache_clear()


def adapted_names() -> list[str]:
    return list(_BUILT_IN)


def qualified_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


@functools.lru_cache(maxsize=4096)
def adapter_for(cls: type) -> Adapter | None:
    """The adapter for instances of `cls`, or None if the walk does not look inside them."""
    for base in cls.__mro__:
        if base in _REGISTERED:
            return _REGISTERED[base]
    known = [_BUILT_IN[name] for name in map(qualified_name, cls.__mro__) if name in _BUILT_IN]
    if known:
        # A flow is a Transform first and a Module second, and must move as a module.
        return next((each for each in known if each is not None and each.stateful), known[0])
    if dataclasses.is_dataclass(cls):
        return RECORD
    if str(cls.__module__).partition(".")[0] in _TENSOR_FREE_PACKAGES:
        return None
    return INSTANCE if cls.__dictoffset__ or _slots(cls) else None


class _Tensor(Adapter):
    """A tensor's parts are its gradient and the attributes that Pyro hangs on it."""

    def parts(self, obj: torch.Tensor) -> Parts:
        attributes = obj.__dict__
        if obj.is_leaf and (grad := obj.grad) is not None:
            return [*attributes, "grad"], [*attributes.values(), grad]
        return (list(attributes), list(attributes.values())) if attributes else ((), ())

    def blank(self, obj: torch.Tensor) -> torch.Tensor:
        return as_leaf_like(obj.detach(), obj) if obj.is_leaf else obj.view_as(obj)

    def put(self, obj: torch.Tensor, key: str, part: Any) -> None:
        if key != "grad":
            obj.__dict__[key] = part
        elif obj.is_leaf and (part is None or part.device == obj.device):
            obj.grad = part


def as_leaf_like(data: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Give `data`, which has no history, the class and `requires_grad` of `like`."""
    if isinstance(like, torch.nn.Parameter) and type(data) is torch.Tensor:
        return make_subclass(type(like), data, like.requires_grad)
    return data.requires_grad_() if like.requires_grad else data


TENSOR = _Tensor()
adapt(TENSOR, "torch.Tensor")
adapt(None, "builtins.type", "builtins.module", "enum.Enum", qualified_name(Placement))
