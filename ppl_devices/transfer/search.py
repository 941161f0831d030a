"""The search of what a function or an object can reach, closures and globals included.

A move never looks there. `PythonState` does, for values that change, and so does a checkpoint, for
modules. Each chooses what to follow, and spells paths in its own way. Checkpoints store paths of
both kinds, and an object goes by the first path that leads to it, so the order must not change.
"""

import functools
import sys
import types
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from numbers import Number
from typing import NamedTuple, TypeVar

import numpy as np

from ppl_devices.core.source import is_library
from ppl_devices.transfer.wrap import unwrap

SCALARS = (type(None), str, bytes, Number, np.generic)

Path = TypeVar("Path")


def search(
    roots: Iterable[tuple[Path, object]],
    visit: Callable[[Path, object], Iterable[tuple[Path, object]]],
    limit: int = sys.maxsize,
) -> Path | None:
    """Visit each object once, nearest first, and a scalar wherever it occurs.

    `visit` gives the parts to follow. Returns the path at which `limit` objects were used up, or
    `None` if the search is complete.
    """
    seen: dict[int, object] = {}  # It holds the objects, so that no id is used again.
    waiting = deque(roots)
    while waiting:
        path, value = waiting.popleft()
        if len(seen) == limit:
            return path
        value = unwrap(value)
        if id(value) not in seen:
            if not issubclass(type(value), SCALARS):
                seen[id(value)] = value
            waiting += visit(path, value)
    return None


class OuterVariable(NamedTuple):
    """A variable outside a function that the function can read.

    Attributes:
        scope: the function's name for a closure's variable, the module's path for its attribute,
            and empty for a global.
        read: gives the present value in a tuple, which is empty if none is assigned.
    """

    scope: str
    name: str
    read: Callable[[], tuple[object, ...]]

    @property
    def state_path(self) -> str:
        """As `PythonState` spells it."""
        return joined(self.scope, self.name)

    @property
    def module_path(self) -> str:
        """As a checkpoint spells the way to a module."""
        return f"<{self.name}>"


def variables_of(
    function: types.FunctionType, global_names: Iterable[str], attribute_names: Collection[str]
) -> list[OuterVariable]:
    """The closure's and, in the user's code, these globals and these attributes of modules."""
    code = function.__code__
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    found = [
        OuterVariable(code.co_name, name, functools.partial(_contents, x)) for name, x in cells
    ]
    if not is_users(function):
        return found
    found += _entries("", function.__globals__, global_names)
    for variable in list(found):
        for value in variable.read():
            if type(value) is types.ModuleType and not is_library(value.__name__):
                found += _entries(variable.state_path, vars(value), attribute_names)
    return found


def codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    """`code`, and that of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from codes_in(constant)


def users_classes(cls: type) -> list[type]:
    return [each for each in cls.__mro__ if not is_library(each.__module__)]


def is_users(function: types.FunctionType) -> bool:
    return not is_library(str(function.__globals__.get("__name__")))


def joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _entries(scope: str, table: Mapping[str, object], names: Iterable[str]) -> list[OuterVariable]:
    found = (name for name in dict.fromkeys(names) if name in table)
    return [OuterVariable(scope, name, functools.partial(_entry, table, name)) for name in found]


def _entry(table: Mapping[str, object], name: str) -> tuple[object, ...]:
    return (table[name],) if name in table else ()


def _contents(cell: types.CellType) -> tuple[object, ...]:
    try:
        return (cell.cell_contents,)
    except ValueError:
        return ()
