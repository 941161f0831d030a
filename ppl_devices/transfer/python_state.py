"""Noticing Python state that changes, such as a counter that anneals a term after 500 steps.

Two recordings of such a model agree, and the counter would stand still while their graph ran. So
this looks at what the model can reach: closures, globals that its code names, and attributes.
"""

import contextlib
import dis
import functools
import io
import itertools
import logging
import operator
import pickle
import random
import re
import types
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from pyro.params.param_store import ParamStoreDict
from pyro.poutine.trace_struct import Trace
from torch import Tensor, nn

from ppl_devices.compiler.errors import UntraceableError
from ppl_devices.core.errors import warn
from ppl_devices.core.torch_private import CACHED_VALUES, version_of
from ppl_devices.transfer.adapters import attributes_of
from ppl_devices.transfer.search import (
    SCALARS,
    codes_in,
    is_users,
    joined,
    search,
    users_classes,
    variables_of,
)

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_IGNORED = (Trace, ParamStoreDict, logging.Logger, io.IOBase, types.ModuleType)
_MOST_OBJECTS = 50_000
_MOST_ITEMS = 1000
_LARGEST_ARRAY = 2**14  # bytes
_LARGEST_TENSOR = 64

Parts = Iterable[tuple[str, Any]]


@contextlib.contextmanager
def requiring_fixed_state(roots: Mapping[str, object]) -> Iterator[None]:
    """Goes around the recording of code that has run before, and so has filled its caches.

    Raises `UntraceableError` if that changes what `roots` can reach, and warns if not all of it
    could be searched.
    """
    before = PythonState(roots)
    before.require_visible()
    yield
    after = PythonState(roots)
    if path := before.difference(after):
        raise UntraceableError(f"`{path}` changes from run to run{after.at_line(path)}")
    after.warn_if_cut_short()


class PythonState:
    """A snapshot of what `roots` can reach, nearest first.

    Attributes:
        tensors: by path.
        modules: every `nn.Module` among it.
        hidden: the path of something whose state cannot be seen, such as an iterator, if any.
        cut_short_at: the path of something that the search was too short for, if any.
    """

    def __init__(self, roots: Mapping[str, object]) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.modules: list[nn.Module] = []
        self.hidden: str | None = None
        self.cut_short_at: str | None = None
        self._values: dict[str, object] = {}
        self._readers: list[tuple[str, Callable[[], Collection[Any]]]] = []
        self._encoders: list[tuple[str, Callable[[], bytes]]] = []
        self._small: dict[str, bytes] = {}
        self._versions: dict[str, int] = {}
        self._uses: Counter[str] = Counter()
        self._codes: list[types.CodeType] = []
        stopped_at = search(roots.items(), self._visit, _MOST_OBJECTS)
        self.cut_short_at = self.cut_short_at or stopped_at

    def require_visible(self) -> None:
        if (path := self.hidden) is not None:
            raise UntraceableError(
                f"it may read `{path}`, an iterator or the like{self.at_line(path)}"
            )

    def at_line(self, path: str) -> str:
        """Ends a message with the user's line that spells most of `path`, and best of all its end.

        An assignment is preferred. If no line spells any of it, the first function's is given.
        """
        names = re.findall(r"\w+", path)
        scores: defaultdict[str, set[float]] = defaultdict(set)
        for code in self._codes:
            scores.setdefault(f"{code.co_filename}:{code.co_firstlineno}", set())
            for each in dis.get_instructions(code):
                if each.argval in names and each.positions and each.positions.lineno:
                    scores[f"{code.co_filename}:{each.positions.lineno}"] |= {
                        2 ** names.index(each.argval),
                        0.5 * (code.co_name in names),
                        0.25 * each.opname.startswith("STORE"),
                    }
        return f", at {max(scores, key=lambda line: sum(scores[line]))}" if scores else ""

    def path_of(self, tensor: Tensor | None) -> str:
        return next((path for path, each in self.tensors.items() if each is tensor), "")

    def warn_if_cut_short(self) -> None:
        """Call this once a graph has taken the place of the code."""
        if self.cut_short_at is not None:
            warn(
                "The search for Python state that changes was cut short at "
                f"`{self.cut_short_at}`, as the model can reach so many objects. A recorded graph "
                "runs in its place, so if it changes something unseen, such as a counter, the "
                "result is wrong. Keep data in tensors or arrays, and not in many Python objects."
            )

    def difference(self, later: "PythonState", but: Iterable[Tensor] = ()) -> str | None:
        """The path of a number, string, array, length or small tensor that has changed.

        The tensors in `but` may have been written, and any tensor may have been replaced.
        """
        changed = self._changed_values(later)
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
                self._signature(path) != later._signature(path)
                if new is self.tensors[path]
                else id(new) in buffers
            )
        ]

    def reassigned(self, later: "PythonState") -> list[str]:
        """The paths of the other things that may have changed, but for caches and indices."""
        buffers = later._buffers()
        return [*filter(None, [later.hidden]), *self._changed_values(later)] + [
            path
            for path, new in later.tensors.items()
            if new is not self.tensors.get(path, new)
            and not (new.requires_grad or id(new) in buffers or f".{CACHED_VALUES}" in path)
            and (new.is_floating_point() or not new.dim())
        ]

    def text(self, path: str) -> str:
        """Equal in two processes if the value at `path` is. No large tensor is taken as equal."""
        if path in self.tensors:
            return repr(self._small.get(path, id(self.tensors[path])))
        return repr(self._values.get(path))

    def _changed_values(self, later: "PythonState") -> list[str]:
        mine, theirs = self._values, later._values
        return [path for path in mine | theirs if mine.get(path) != theirs.get(path)]

    def _unique(self, path: str) -> str:
        """Closures of one factory have the same names."""
        self._uses[path] += 1
        return path if self._uses[path] == 1 else f"{path} #{self._uses[path]}"

    def _signature(self, path: str) -> tuple[Any, ...]:
        return self._versions.get(path), self._small.get(path)

    def _buffers(self) -> set[int]:
        return {id(buffer) for module in self.modules for buffer in module.buffers(recurse=False)}

    def also_watch(self, path: str, table: Mapping[str, object], tensor: Tensor) -> None:
        self._readers.append((path, table.values))
        self.tensors[f"{path}.params[{len(self.tensors)}]"] = tensor

    def watch(self) -> Callable[[], str | None]:
        """A quick test for whether anything is assigned or written from now on. It gives a path."""
        held = [(path, read, tuple(read())) for path, read in self._readers]
        encoded = [(path, encode, encode()) for path, encode in self._encoders]
        tensors = [
            (path, x, version_of(x), x.requires_grad)
            for path, x in self.tensors.items()
            if not x.is_inference()
        ]

        def changed() -> str | None:
            for path, read, old in held:
                if len(new := read()) != len(old) or any(map(operator.is_not, new, old)):
                    return path
            for path, tensor, version, is_trained in tensors:
                if version_of(tensor) != version or tensor.requires_grad != is_trained:
                    return path
            return next((path for path, encode, old in encoded if encode() != old), None)

        return changed

    def _visit(self, path: str, value: object) -> Parts:
        if issubclass(type(value), SCALARS):
            self._values[self._unique(path)] = repr(value)
            return ()
        try:
            return self._parts(path, value)
        except Exception:  # It may be any object at all.
            self.hidden = self.hidden or path
            return ()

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
            own = users_classes(value)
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
        read = items.values if isinstance(items, dict) else lambda: items
        is_covered = len(items) <= _MOST_ITEMS or self._note_scalars(path, read())
        if not is_covered:
            self.cut_short_at = self.cut_short_at or path
        elif not isinstance(items, tuple):
            self._readers.append((path, read))
        return [
            (f"{path}[{key if isinstance(key, str | int) else index!r}]", item)
            for index, (key, item) in enumerate(itertools.islice(pairs, _MOST_ITEMS))
        ]

    def _note_scalars(self, path: str, items: Collection[object]) -> bool:
        """The end of a long container is compared as a whole, if it holds only scalars."""
        if len(items) > _MOST_OBJECTS:
            return False
        rest = tuple(items)[_MOST_ITEMS:]
        if not all(issubclass(kind, SCALARS) for kind in set(map(type, rest))):
            return False
        self._values[self._unique(f"{path}[{_MOST_ITEMS}:]")] = rest
        return True

    def _named(self, path: str, table: Mapping[str, object]) -> Parts:
        self._readers.append((path, table.values))
        # A module has a dozen empty tables of hooks.
        return [(joined(path, name), x) for name, x in table.items() if not _is_unused(name, x)]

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
        parts, code = list(self._named(path, vars(function))), function.__code__
        names = [name for inner in codes_in(code) for name in inner.co_names]
        variables = variables_of(function, names, names)
        self._readers += [(each.state_path, each.read) for each in variables]
        found = [[(each.state_path, value) for value in each.read()] for each in variables]
        if is_users(function):  # Stored paths depend on the order: closure, defaults, globals.
            keys = ("__defaults__", "__kwdefaults__")
            defaults = [(f"{path}.{key}", getattr(function, key)) for key in keys]
            found.insert(len(code.co_freevars), defaults)
            self._codes += codes_in(code) if code.co_name != "__init__" else ()
        return parts + [part for each in found for part in each]


def _is_small_data(tensor: Tensor) -> bool:
    is_plain = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
    is_data = tensor.is_cpu and not tensor.requires_grad
    return is_plain and is_data and tensor.numel() <= _LARGEST_TENSOR


def _text(tensor: Tensor) -> bytes:
    return repr(tensor.tolist()).encode()


def _is_unused(name: str, value: object) -> bool:
    return "_hooks" in name and isinstance(value, dict) and not value
