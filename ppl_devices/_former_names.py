"""Keeps pickles opening after the modules that they name have been renamed.

A pickle names the module of each class. Released pickles name modules such as `results._map`,
which have since lost the underscore or moved.
"""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType

_MOVED = {"ppl_devices.results._engine": "ppl_devices.compiler.engine"}


class FormerNames(MetaPathFinder, Loader):
    """An import hook, asked only about modules that do not exist."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        package, _, module = name.rpartition(".")
        if not (package.startswith("ppl_devices.") and module.startswith("_")):
            return None
        current = _MOVED.get(name, f"{package}.{module[1:]}")
        return ModuleSpec(name, self, origin=current) if find_spec(current) else None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ and module.__spec__.origin
        sys.modules[module.__name__] = import_module(module.__spec__.origin)
