"""Adapters for Python's own containers and callables."""

import copy
import functools
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ppl_devices.transfer.adapters import (
    INSTANCE,
    RECORD,
    Adapter,
    Attributes,
    Exemption,
    Parts,
    adapt,
    adapter_for,
    attributes_of,
    put_attribute,
)

_PLAIN_KEYS = frozenset({str, int, float, bool, bytes, type(None)})


class _Attribute(NamedTuple):
    """The key of an attribute on an instance of a container's subclass."""

    name: str


class _KeyAt(NamedTuple):
    """The key of a part that is itself a dict's key, as parameters are in an optimiser."""

    position: int


class _Container(Adapter):
    """Items first; then, for a subclass, its attributes."""

    mutable = transparent = True

    def items(self, obj: Any) -> Parts:
        return range(len(obj)), list(obj)

    def fill(self, obj: Any, blank: Any, keys: Sequence[Any], items: Sequence[Any]) -> Any:
        raise NotImplementedError

    def parts(self, obj: Any) -> Parts:
        keys, items = self.items(obj)
        if type(obj).__module__ == "builtins" or _is_its_own_namespace(obj):
            return keys, items
        attributes = attributes_of(obj)
        return [*keys, *map(_Attribute, attributes)], [*items, *attributes.values()]

    def build(self, obj: Any, blank: Any, keys: Sequence[Any], parts: Sequence[Any]) -> Any:
        count = len(keys)
        while count and type(keys[count - 1]) is _Attribute:
            count -= 1
        new = self.fill(obj, blank, keys[:count], parts[:count])
        for key, part in zip(keys[count:], parts[count:], strict=True):
            put_attribute(new, key.name, part)
        return new

    def label(self, key: Any) -> str:
        if type(key) is _Attribute:
            return f".{key.name}"
        if type(key) is _KeyAt:
            return f".keys()[{key.position}]"
        return f"[{_key_text(key)}]"


def _is_its_own_namespace(obj: Any) -> bool:
    """The `self.__dict__ = self` idiom for a dict with attribute access."""
    return bool(type(obj).__dictoffset__) and object.__getattribute__(obj, "__dict__") is obj


def _key_text(key: Any) -> str:
    if isinstance(key, str):
        return f'"{key}"'
    plain = all(type(each) in _PLAIN_KEYS for each in (key if type(key) is tuple else (key,)))
    return repr(key) if plain else f"<{type(key).__name__}>"


class _Collection(_Container):
    """A list, set or deque, made and filled by its built-in base, whatever a subclass overrides."""

    def __init__(self, base: Any) -> None:
        self._base = base

    def blank(self, obj: object) -> object:
        return self._base.__new__(type(obj))

    def fill(self, obj: Any, blank: Any, keys: Sequence[Any], items: Sequence[Any]) -> Any:
        self._base.__init__(blank, items, *([obj.maxlen] if self._base is deque else []))
        return blank


class _FrozenSet(_Container):
    mutable = False

    def fill(self, obj: Any, blank: Any, keys: Sequence[Any], items: Sequence[Any]) -> Any:
        return frozenset.__new__(type(obj), items)


class Tuple(_Container):
    mutable = False

    def items(self, obj: Any) -> Parts:
        return getattr(type(obj), "_fields", None) or range(len(obj)), list(obj)

    def label(self, key: Any) -> str:
        return f".{key}" if isinstance(key, str) else super().label(key)

    def fill(self, obj: Any, blank: Any, keys: Sequence[Any], items: Sequence[Any]) -> Any:
        if hasattr(type(obj), "n_fields"):  # A C struct, such as the result of `torch.max`.
            return type(obj)(items)
        return tuple.__new__(type(obj), items)


class Dict(_Container):
    def items(self, obj: Any) -> Parts:
        source = _dict_base(obj)
        keys, items = list(source.keys(obj)), list(source.values(obj))
        if _PLAIN_KEYS.issuperset(map(type, keys)):
            return keys, items
        for position in range(len(keys)):
            if type(keys[position]) not in _PLAIN_KEYS:
                items.append(keys[position])
                keys.append(_KeyAt(position))
        return keys, items

    def blank(self, obj: Any) -> Any:
        new = _dict_base(obj).__new__(type(obj))
        if isinstance(obj, defaultdict):
            new.default_factory = obj.default_factory
        if _is_its_own_namespace(obj):
            object.__setattr__(new, "__dict__", new)
        return new

    def fill(self, obj: Any, blank: Any, keys: Sequence[Any], items: Sequence[Any]) -> Any:
        keys = list(keys)
        while keys and type(keys[-1]) is _KeyAt:
            keys[keys[-1].position] = items[len(keys) - 1]
            keys.pop()
        # `OrderedDict.update` would go through a subclass's `__setitem__`.
        if (base := _dict_base(blank)) is dict:
            dict.update(blank, zip(keys, items, strict=False))
        else:
            for key, item in zip(keys, items, strict=False):
                base.__setitem__(blank, key, item)
        return blank


def _dict_base(obj: Any) -> Any:
    """The built-in whose methods reach the stored items, whatever a subclass overrides."""
    if isinstance(obj, OrderedDict):
        return OrderedDict
    return dict if isinstance(obj, dict) else type(obj)


class _MappingProxy(Dict):
    mutable = False

    def blank(self, obj: Any) -> None:
        return None

    def fill(self, obj: Any, blank: Any, keys: Sequence[Any], items: Sequence[Any]) -> Any:
        return types.MappingProxyType(super().fill(obj, {}, keys, items))


class _ObjectArray(Adapter):
    def parts(self, obj: Any) -> Parts:
        return (range(obj.size), list(obj.flat)) if obj.dtype == object else ((), ())

    def label(self, key: int) -> str:
        return f".flat[{key}]"

    def blank(self, obj: Any) -> Any:
        return obj.copy(order="C")

    def put(self, obj: Any, key: int, part: Any) -> None:
        obj.reshape(-1)[key] = part


class _Method(Adapter):
    def parts(self, obj: types.MethodType) -> Parts:
        # Each parameter site of a trace holds a method of the store, which must not move with it.
        owner_type: type = type(obj.__self__)
        if (adapter := adapter_for(owner_type)) and adapter.is_global(obj.__self__):
            return (), ()
        return ("__self__",), (obj.__self__,)

    def build(self, obj: Any, blank: None, keys: Sequence[Any], parts: Sequence[Any]) -> Any:
        return types.MethodType(obj.__func__, parts[0])


class _Partial(Adapter):
    def parts(self, obj: functools.partial[Any]) -> Parts:
        parts = {"func": obj.func, "args": obj.args, "keywords": obj.keywords} | attributes_of(obj)
        return list(parts), list(parts.values())

    def build(self, obj: Any, blank: None, keys: Sequence[Any], parts: Sequence[Any]) -> Any:
        named = dict(zip(keys, parts, strict=True))
        new = functools.partial.__new__(
            type(obj), named["func"], *named["args"], **named["keywords"]
        )
        # Pyro's handlers subclass partial, and keep the function in a slot of their own.
        for name in attributes_of(obj):
            put_attribute(new, name, named[name])
        return new


class WeakReference(Adapter):
    """Not followed, but pointed at the twin of an object that the walk reaches some other way."""

    def parts(self, obj: weakref.ref[Any]) -> Parts:
        return (), ()

    def build(self, obj: Any, blank: None, keys: Sequence[Any], parts: Sequence[Any]) -> Any:
        return weakref.ref(parts[0])


class _Namespace(Attributes):
    def blank(self, obj: Any) -> Any:
        return copy.copy(obj)


class _StateDict(Dict):
    """Any dict. It recognises an optimiser's `state_dict()` and the store's `get_state()`."""

    def exemptions(self, obj: Any) -> Iterable[tuple[Any, Exemption]]:
        state, groups = dict.get(obj, "state"), dict.get(obj, "param_groups")
        if isinstance(state, dict) and isinstance(groups, list):
            return optimizer_exemptions(state, groups)
        # `set_state` stores the tensors as they are, and SVI would silently skip a detached one.
        parameters = dict.get(obj, "params")
        if isinstance(parameters, dict) and dict.__contains__(obj, "constraints"):
            return [(each, Exemption.TRAINABLE) for each in parameters.values()]
        return ()


def optimizer_exemptions(
    state: dict[Any, Any], groups: list[Any]
) -> Iterable[tuple[Any, Exemption]]:
    """An optimiser's counters and rates. Cast to float16, a step count would stop at 2,048."""
    for group in groups:
        if not isinstance(group, dict):
            continue
        is_on_device = group.get("capturable") or group.get("fused")
        exemption = Exemption.DTYPE if is_on_device else Exemption.HOST
        for setting in (group.get("lr"), group.get("initial_lr"), *group.get("betas", ())):
            yield setting, exemption
        for parameter in group.get("params", ()):
            entry = state.get(parameter, {})
            yield from ((entry.get(name), exemption) for name in ("step", "mu_product"))
            yield from (
                (entry.get(name), Exemption.DTYPE) for name in ("eta", "mu") if "ax" in entry
            )


adapt(_Collection(list), "builtins.list")
adapt(Tuple(), "builtins.tuple")
adapt(_StateDict(), "builtins.dict")
adapt(_Collection(set), "builtins.set")
adapt(_FrozenSet(), "builtins.frozenset")
adapt(_Collection(deque), "collections.deque")
adapt(_MappingProxy(), "builtins.mappingproxy")
adapt(RECORD, "collections.UserDict", "collections.UserList", "collections.ChainMap")
adapt(_Namespace(stateful=True, owns_parameters=True), "types.SimpleNamespace")
adapt(INSTANCE, "argparse.Namespace")
adapt(_ObjectArray(), "numpy.ndarray")
adapt(_Method(), "builtins.method")
adapt(_Partial(), "functools.partial")
adapt(WeakReference(), "weakref.ReferenceType")
adapt(None, "torch.Size", "weakref.WeakMethod", "weakref.KeyedRef")
