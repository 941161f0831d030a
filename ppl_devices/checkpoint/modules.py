"""The modules that a model or a guide can reach, under paths that hold in another process.

A move must not look into closures and globals. A checkpoint must: `pyro.module("net", net)` tells
the store of a net's weights, but not of its running statistics or its masks.
"""

import dis
import functools
import re
import types
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from pyro.distributions import constraints
from pyro.distributions.transforms import Permute
from pyro.infer.autoguide import AutoCallable, AutoGuide
from pyro.nn import PyroModule
from pyro.params.param_store import ParamStoreDict, param_with_module_name
from pyro.poutine.messenger import Messenger
from torch import Tensor, nn
from torch.distributions import Distribution, Transform
from torch.distributions.constraints import Constraint

from ppl_devices.core.torch_private import (
    CACHED_INVERSE,
    CACHED_VALUES,
    UNSAVED_BUFFERS,
    own_buffers,
    own_modules,
    own_parameters,
)
from ppl_devices.transfer.adapters import adapter_for, attributes_of
from ppl_devices.transfer.pyro_private import (
    BOOKKEEPING,
    GUIDE_MODEL,
    declared_params,
    has_local_parameters,
    module_name,
    stored_constraints,
    stored_tensors,
)
from ppl_devices.transfer.search import (
    codes_in,
    is_users,
    joined,
    search,
    users_classes,
    variables_of,
)
from ppl_devices.transfer.store import entries_of

Declared = dict[str, tuple[Tensor, Constraint]]  # by name, with the unconstrained value
_Parts = Iterable[tuple[str, Any]]
_CONTAINERS = (dict, list, tuple)
_LOOKED_INTO = (nn.Module, Messenger, Distribution, Transform, types.SimpleNamespace)
_DATA = (int, float, Tensor)
_MOST_ITEMS = 10_000  # A longer container holds data.
# What torch and Pyro keep in a module, and what a call leaves there.
_PASSED_OVER = frozenset(vars(nn.Module())) | {*BOOKKEEPING, CACHED_VALUES, CACHED_INVERSE}


class _Route(NamedTuple):
    path: str
    is_in_module: bool


class ModuleIndex:
    """What `root` can reach. A path that begins with "<" leads through a function's variable.

    Attributes:
        modules: modules, and permutations (which are random, and are no modules), by path.
        code: that of the first function on the way that is the user's.
    """

    def __init__(self, root: object, *, trained_only: bool = False) -> None:
        self.modules: dict[str, Any] = {}
        self.code: types.CodeType | None = None
        self._strings: set[str] = set()
        self._trained_only = trained_only
        search([(_Route("", False), root)], self._visit)

    def tensors(self) -> dict[str, Tensor]:
        """Parameters, and the buffers that a `state_dict` would have."""
        return {
            joined(path, name): tensor
            for path, module in self.modules.items()
            for name, tensor in _own_tensors(module).items()
            if tensor is not None and tensor.layout is torch.strided
        }

    def classes(self) -> dict[str, str]:
        """By path, the name of the root's class and of each autoguide's."""
        named = {k: x for k, x in self.modules.items() if not k or isinstance(x, AutoGuide)}
        return {"": "function"} | {path: type(each).__name__ for path, each in named.items()}

    def declared(self) -> Declared:
        """What the PyroModules would put into an empty store."""
        found: Declared = {}
        for module in self.modules.values():
            if not isinstance(module, PyroModule) or has_local_parameters(module):
                continue
            for key, tensor in own_parameters(module).items():
                name = key.removesuffix("_unconstrained")
                if name in declared_params(module):
                    constraint, _ = declared_params(module)[name]
                    found[joined(module_name(module), name)] = tensor, constraint
                elif tensor is not None:
                    found[joined(module_name(module), key)] = tensor, constraints.real
            for key, part in own_modules(module).items():
                if part is not None and not isinstance(part, PyroModule):
                    prefix = joined(module_name(module), key)
                    for name, tensor in part.named_parameters():
                        found[param_with_module_name(prefix, name)] = tensor, constraints.real
        return {name: each for name, each in found.items() if each[0].requires_grad}

    def mentioned(self, names: Iterable[str]) -> list[str]:
        """Those that the code spells out, or builds as in `f"w_{i}"`."""
        stems = {re.split("[{%]", each, maxsplit=1)[0] for each in self._strings}

        def is_mentioned(name: str) -> bool:
            cuts = (i for i in range(1, len(name)) if not name[i - 1 : i + 1].isalpha())
            return name in self._strings or any(name[:cut] in stems for cut in cuts)

        return [name for name in names if is_mentioned(name)]

    def _visit(self, place: _Route, value: object) -> list[tuple[_Route, object]]:
        if isinstance(value, str):
            self._strings.add(value)
        if isinstance(value, (str, *_DATA)):
            return []
        path, is_in_module = place
        if isinstance(value, nn.Module):
            if self._trained_only and not (is_in_module or _takes_part(path, value)):
                return []
            is_in_module = True
        if isinstance(value, nn.Module | Permute):
            while path in self.modules:
                path += "'"
            self.modules[path] = value
        return [
            (_Route(inner, is_in_module and inner.startswith(path)), part)
            for inner, part in self._parts(path, value)
        ]

    def _parts(self, path: str, value: Any) -> _Parts:
        kind: Any = type(value)
        if kind is types.FunctionType:
            return self._of_function(path, value)
        # Handlers, partials and methods add nothing to a path, so they may come and go.
        if kind is types.MethodType:
            return [(path, value.__func__), (path, value.__self__)]
        if issubclass(kind, functools.partial):
            return [(path, each) for each in (value.func, *value.args, *value.keywords.values())]
        is_container = issubclass(kind, _CONTAINERS) and not issubclass(kind, nn.Module)
        if is_container and (adapter := adapter_for(kind)) is not None:
            pairs = zip(*adapter.parts(value), strict=True) if len(value) <= _MOST_ITEMS else ()
            return [(path + adapter.label(k), x) for k, x in pairs if not isinstance(x, _DATA)]
        own_classes = users_classes(kind)
        if issubclass(kind, type) or not (own_classes or issubclass(kind, _LOOKED_INTO)):
            return ()
        return _of_instance(path, value, own_classes)

    def _of_function(self, path: str, function: types.FunctionType) -> _Parts:
        code = function.__code__
        # Not `co_names`, which has attributes too: `self.net` does not lead to a global `net`.
        instructions = (each for inner in codes_in(code) for each in dis.get_instructions(inner))
        loaded = (each.argval for each in instructions if each.opname == "LOAD_GLOBAL")
        found = variables_of(function, loaded, code.co_names)
        variables = {each.module_path: value for each in found for value in each.read()}
        if not is_users(function):
            return [(path, each) for each in variables.values() if callable(each)]
        self.code = self.code or code
        last_first = code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1]
        defaults = dict(zip(*last_first, strict=False)) | (function.__kwdefaults__ or {})
        variables |= {f"<{name}>": value for name, value in defaults.items()}
        constants = [("<>", each) for inner in codes_in(code) for each in inner.co_consts]
        return [*constants, *variables.items()]


def declared_in(store: ParamStoreDict, names: Iterable[str] | None = None) -> Declared:
    """In the store's order."""
    wanted = stored_tensors(store).keys() if names is None else set(names)
    return {
        k: (each, stored_constraints(store)[k])
        for k, each in stored_tensors(store).items()
        if k in wanted
    }


def tensors_by_role(**roles: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """As an optimiser's state names them under `module_local_params`, where the store does not."""
    return {f"{role}:{path}": x for role, tensors in roles.items() for path, x in tensors.items()}


def is_direct(path: str) -> bool:
    return not path.startswith("<")


def _of_instance(path: str, value: object, own_classes: list[type]) -> _Parts:
    attributes = attributes_of(value)
    modules = own_modules(value).items() if isinstance(value, nn.Module) else ()
    parts = [(joined(path, name), each) for name, each in modules]
    methods = {k: each for cls in own_classes[::-1] for k, each in vars(cls).items()}
    entry_first = sorted(methods, key=lambda name: name not in ("forward", "__call__"))
    parts += [(path, methods[k]) for k in entry_first if type(methods[k]) is types.FunctionType]
    if isinstance(value, AutoGuide):
        attributes.pop(GUIDE_MODEL, None)  # It is run once, for its structure.
        if not (own_classes or isinstance(value, AutoCallable)):
            return parts
    for name, part in attributes.items():
        if name not in _PASSED_OVER:
            parts.append((joined(path, name), part))
    return parts


def _own_tensors(module: object) -> dict[str, Any]:
    if isinstance(module, Permute):
        return {"permutation": module.permutation}
    transient = getattr(module, UNSAVED_BUFFERS, ())
    buffers = {name: each for name, each in own_buffers(module).items() if name not in transient}
    return dict(own_parameters(module).items()) | buffers


def _takes_part(path: str, module: nn.Module) -> bool:
    """A function may name modules that take no part in a fit."""
    parameters = list(module.parameters())
    return (
        is_direct(path)
        or bool(entries_of(parameters))
        or any(each.grad is not None for each in parameters)
        or any(vars(each).get("track_running_stats") for each in module.modules())
    )
