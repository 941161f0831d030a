"""Noticing Python state that changes, such as a counter that anneals a term after 500 steps.

Two recordings of such a model agree, and the counter would stand still while their graph ran. So
this looks at what the model can reach: closures, globals that its code names, and attributes.
"""

import functools
import io
import itertools
import logging
import operator
import pickle
import random
import sys
import types
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from numbers import Number
from typing import Any

import numpy as np
import torch
from pyro.params.param_store import ParamStoreDict
from pyro.poutine.trace_struct import Trace
from torch import Tensor, nn

from ppl_devices.core.torch_private import version_of
from ppl_devices.transfer.adapters import attributes_of
from ppl_devices.transfer.wrap import unwrap

_LIBRARIES = sys.stdlib_module_names | {
    *("torch", "pyro", "ppl_devices", "numpy", "scipy", "pandas", "sklearn", "opt_einsum", "tqdm")
}
_PLAIN = (type(None), str, bytes, Number, np.generic)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_IGNORED = (Trace, ParamStoreDict, logging.Logger, io.IOBase, types.ModuleType)
_MOST_OBJECTS = 50_000
_MOST_ITEMS = 1000
_LARGEST_ARRAY = 2**14  # bytes
_LARGEST_TENSOR = 64

Parts = Iterable[tuple[str, Any]]


class PythonState:
    """A snapshot of what `roots` can reach, nearest first.

    Attributes:
        tensors: by path.
        modules: every `nn.Module` among it.
        hidden: the path of something whose state cannot be seen, such as an iterator, if any.
    """

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.modules: list[nn.Module] = []
        self.hidden: str | None = None
        self._values: dict[str, Any] = {}
        self._readers: list[tuple[str, Callable[[], Collection[Any]]]] = []
        self._encoders: list[tuple[str, Callable[[], bytes]]] = []
        self._small: dict[str, bytes] = {}
        self._versions: dict[str, int] = {}
        self._uses: Counter[str] = Counter()
        seen: dict[int, Any] = {}
        waiting = deque(roots.items())
        while waiting and len(seen) < _MOST_OBJECTS:
            path, value = waiting.popleft()
            value = unwrap(value)
            if issubclass(type(value), _PLAIN):
                self._values[self._unique(path)] = repr(value)
            elif id(value) not in seen:
                seen[id(value)] = value
                try:
                    waiting += self._parts(path, value)
                except Exception:  # It may be any object at all.
                    self.hidden = self.hidden or path

    def difference(self, later: "PythonState", but: Iterable[Tensor]) -> str | None:
        """The path of a number, string, array, length or small tensor that has changed.

        The tensors in `but` may have been written, and any tensor may have been replaced.
        """
        mine, theirs = self._values, later._values
        changed = [path for path in mine | theirs if mine.get(path) != theirs.get(path)]
        allowed = {id(tensor.untyped_storage()) for tensor in but}
        for path, old in self._small.items():
            tensor = self.tensors[path]
            if _text(tensor) != old and id(tensor.untyped_storage()) not in allowed:
                changed.append(path)
        return next(iter(changed), None)

    def written(self, later: "PythonState") -> list[str]:
        """The paths of the tensors changed in place, and of the modules' buffers replaced."""
        buffers = later._buffers()
        return [
            path
            for path, new in later.tensors.items()
            if path in self._versions
            and (
                self._mark(path) != later._mark(path)
                if new is self.tensors[path]
                else id(new) in buffers
            )
        ]

    def reassigned(self, later: "PythonState") -> list[str]:
        """The paths of the other things that may have changed, but for caches and indices."""
        mine, theirs, buffers = self._values, later._values, later._buffers()
        changed = [path for path in mine | theirs if mine.get(path) != theirs.get(path)]
        return [*filter(None, [later.hidden]), *changed] + [
            path
            for path, new in later.tensors.items()
            if new is not self.tensors.get(path, new)
            and not (new.requires_grad or id(new) in buffers or "._cached_x_y" in path)
            and (new.is_floating_point() or not new.dim())
        ]

    def text(self, path: str) -> str:
        """Equal in two processes if the value at `path` is. No large tensor is taken as equal."""
        if path in self.tensors:
            return repr(self._small.get(path, id(self.tensors[path])))
        return repr(self._values.get(path))

    def _unique(self, path: str) -> str:
        """Closures of one factory have the same names."""
        self._uses[path] += 1
        return path if self._uses[path] == 1 else f"{path} #{self._uses[path]}"

    def _mark(self, path: str) -> tuple[Any, ...]:
        return self._versions.get(path), self._small.get(path)

    def _buffers(self) -> set[int]:
        return {id(buffer) for module in self.modules for buffer in module.buffers(recurse=False)}

    def also_watch(self, path: str, table: Mapping[str, Any], tensor: Tensor) -> None:
        self._readers.append((path, table.values))
        self.tensors[f"{path}.params[{len(self.tensors)}]"] = tensor

    def watch(self) -> Callable[[], str | None]:
        """A quick test for whether anything is assigned or written from now on. It gives a path."""
        held = [(path, read, tuple(read())) for path, read in self._readers]
        encoded = [(path, encode, encode()) for path, encode in self._encoders]
        tensors = [
            (path, x, version_of(x)) for path, x in self.tensors.items() if not x.is_inference()
        ]

        def changed() -> str | None:
            for path, read, old in held:
                if len(new := read()) != len(old) or any(map(operator.is_not, new, old)):
                    return path
            for path, tensor, version in tensors:
                if version_of(tensor) != version:
                    return path
            return next((path for path, encode, old in encoded if encode() != old), None)

        return changed

    def _parts(self, path: str, value: Any) -> Parts:
        kind = type(value)
        if issubclass(kind, (Tensor, np.ndarray, torch.Generator, *_GENERATORS)):
            path = self._unique(path)
        if issubclass(kind, Tensor):
            self.tensors[path] = value
            if not value.is_inference():
                self._versions[path] = version_of(value)
            if _is_small_data(value):  # A write through NumPy or `.data` leaves no other sign.
                self._small[path] = _text(value)
                self._encoders.append((path, functools.partial(_text, value)))
        elif issubclass(kind, _GENERATORS):
            self._encode(path, functools.partial(pickle.dumps, value))
        elif issubclass(kind, torch.Generator):
            self._values[path] = value.get_state().numpy().tobytes()
        elif issubclass(kind, np.ndarray):
            if value.nbytes <= _LARGEST_ARRAY:
                self._encode(path, value.tobytes)
        elif issubclass(kind, dict | list | tuple | set | deque):
            return self._items(path, value)
        elif kind is types.FunctionType:
            return self._of_function(path, value)
        elif issubclass(kind, type):
            own = (cls for cls in value.__mro__ if not is_library(cls.__module__))
            return [part for cls in own for part in self._named(cls.__name__, vars(cls))]
        elif issubclass(kind, Iterator) and not issubclass(kind, _IGNORED):
            self.hidden = self.hidden or path
        elif not issubclass(kind, _IGNORED):
            return self._of_instance(path, value)
        return ()

    def _encode(self, path: str, encode: Callable[[], bytes]) -> None:
        self._values[path] = encode()
        self._encoders.append((path, encode))

    def _items(self, path: str, items: Any) -> Parts:
        self._values[path] = len(items)
        pairs = items.items() if isinstance(items, dict) else enumerate(items)
        if len(items) <= _MOST_ITEMS and not isinstance(items, tuple):
            self._readers.append((path, items.values if isinstance(items, dict) else lambda: items))
        return [
            (f"{path}[{key if isinstance(key, str | int) else index!r}]", item)
            for index, (key, item) in enumerate(itertools.islice(pairs, _MOST_ITEMS))
        ]

    def _named(
        self, path: str, table: Mapping[str, Any], names: Iterable[str] | None = None
    ) -> Parts:
        if names is None:
            self._readers.append((path, table.values))
        prefix = path and f"{path}."
        found = [name for name in (table if names is None else names) if name in table]
        for name in found if names is not None else ():
            self._readers.append((prefix + name, functools.partial(_entry, table, name)))
        # A module has a dozen empty tables of hooks.
        return [(prefix + name, table[name]) for name in found if not _is_unused(name, table[name])]

    def _of_instance(self, path: str, value: Any) -> Parts:
        kind = type(value)
        if kind in (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType):
            return [(f"{path}.__self__", value.__self__), (path, getattr(value, "__func__", None))]
        if kind in (staticmethod, classmethod, property):
            return [(path, value.fget if kind is property else value.__func__)]
        if issubclass(kind, nn.Module):
            self.modules.append(value)
        elif kind.__module__.partition(".")[0] in ("ppl_devices", "tqdm", "pandas"):
            return ()
        parts = [(f"type({path})", kind), *self._named(path, attributes_of(value))]
        if kind.__dictoffset__:
            self._readers[-1] = (path, object.__getattribute__(value, "__dict__").values)
        if issubclass(kind, functools.partial):
            parts += [
                (f"{path}.{name}", getattr(value, name)) for name in ("func", "args", "keywords")
            ]
        return parts

    def _of_function(self, path: str, function: types.FunctionType) -> Parts:
        code, parts = function.__code__, list(self._named(path, vars(function)))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._readers.append((f"{code.co_name}.{name}", functools.partial(_contents, cell)))
            parts += [(f"{code.co_name}.{name}", value) for value in _contents(cell)]
        if is_library(str(function.__globals__.get("__name__"))):
            return parts
        names = list(dict.fromkeys(_names_in(code)))
        parts += [
            (f"{path}.{key}", getattr(function, key)) for key in ("__defaults__", "__kwdefaults__")
        ]
        parts += self._named("", function.__globals__, names)
        for name, value in list(parts):
            if type(value) is types.ModuleType and not is_library(value.__name__):
                parts += self._named(name, vars(value), names)
        return parts


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _entry(table: Mapping[str, Any], name: str) -> tuple[Any, ...]:
    return (table.get(name),)


def _contents(cell: types.CellType) -> tuple[Any, ...]:
    try:
        return (cell.cell_contents,)
    except ValueError:
        return ()


def _is_small_data(tensor: Tensor) -> bool:
    is_plain = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
    is_data = tensor.is_cpu and not tensor.requires_grad
    return is_plain and is_data and tensor.numel() <= _LARGEST_TENSOR


def _text(tensor: Tensor) -> bytes:
    return repr(tensor.tolist()).encode()


def _is_unused(name: str, value: Any) -> bool:
    return "_hooks" in name and isinstance(value, dict) and not value


def is_library(module: str) -> bool:
    return module != "__main__" and module.partition(".")[0] in _LIBRARIES
