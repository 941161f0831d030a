"""Putting saved tensors into modules and the store, on the host, in a way that can be undone."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyro
import torch
from pyro.distributions.transforms import Permute
from pyro.infer.autoguide import AutoGuide
from pyro.nn import PyroModule
from pyro.params.param_store import ParamStoreDict
from torch import Tensor, nn
from torch.distributions.constraints import Constraint
from torch.jit import ScriptModule
from torch.nn.parameter import is_lazy

from ppl_devices.checkpoint._autoguides import can_set_up, check_form, restore_sites, set_up
from ppl_devices.checkpoint._constraints import UsersConstraint, decode_constraint, reconciled
from ppl_devices.checkpoint._content import (
    field,
    misfit,
    require,
    require_all,
    require_same,
    require_same_shape,
    table,
)
from ppl_devices.checkpoint.modules import ModuleIndex, is_direct
from ppl_devices.core.placement import CPU
from ppl_devices.core.staging import copy_into
from ppl_devices.core.torch_private import own_parameters
from ppl_devices.core.undo import remember, remember_attributes, remember_values
from ppl_devices.transfer.adapters import as_leaf_like
from ppl_devices.transfer.pyro_private import (
    declared_params,
    module_context,
    stored_constraints,
    stored_names,
    stored_tensors,
)
from ppl_devices.transfer.store import put_parameter
from ppl_devices.transfer.torch_adapters import swap_contents


class SavedParameter(NamedTuple):
    """A saved parameter of the store."""

    value: Tensor
    constraint: Constraint
    in_module: bool
    gradient: Tensor | str | None


@dataclass
class LoadedRole:
    """A guide or a model that has been filled as far as it can be before it is called."""

    root: object
    index: ModuleIndex
    rebuilt: list[AutoGuide]  # from the saved sites, which have yet to be compared with the model's
    paths: set[str]  # of all its saved tensors
    late_tensors: dict[str, Tensor]  # those that have no place yet
    required: list[str]  # the paths of the late ones that must appear
    late_guides: dict[str, Any]  # the saved sites of the autoguides that are not set up yet


def decode_entries(content: object) -> dict[str, SavedParameter]:
    entries = {}
    for name, saved in table(content, "parameters", dict).items():
        entry = entries[name] = SavedParameter(
            field(saved, "value", Tensor),
            decode_constraint(field(saved, "constraint", dict)),
            field(saved, "in_module", bool),
            field(saved, "gradient", Tensor | str | None),
        )
        is_real = entry.value.is_floating_point() or entry.value.is_complex()
        require(is_real, f'"{name}" has an integer dtype, and a parameter must be floating-point')
    return entries


class Loader:
    """One load. Whatever it changes, `undo` changes back.

    Attributes:
        modules: the modules that were filled.
        unowned: the tensors in the store that no module was found for.
    """

    def __init__(self, entries: Mapping[str, SavedParameter], undo: ExitStack) -> None:
        self.entries, self.undo = dict(entries), undo
        self.modules: list[Any] = []
        self.unowned: list[Tensor] = []
        self._names = {id(entry.value): name for name, entry in entries.items()}
        self._scripted: set[int] = set()
        self._live: dict[int, Tensor] = {}  # by the saved tensor
        self._saved: dict[int, Tensor] = {}  # by the live one

    def live(self, saved: Tensor) -> Tensor | None:
        return self._live.get(id(saved))

    def fill_role(self, role: str, root: object, content: object) -> LoadedRole:
        tensors, guides = table(content, "tensors"), table(content, "autoguides", dict)
        index, classes = ModuleIndex(root), table(content, "classes", str)
        for path, name in index.classes().items():
            require_same(f"{role}{path and '.'}{path}", classes.get(path, name), name)
        for saved in guides.values():
            check_form(saved)
        rebuilt = []
        for path, module in index.modules.items():
            is_top = isinstance(module, AutoGuide) and module.master is None
            if is_top and can_set_up(module, path, guides):
                remember_attributes(self.undo, *module.modules())
                set_up(module, path, guides)
                rebuilt.append(module)
        index = ModuleIndex(root) if rebuilt else index
        own = index.tensors()
        late = {path: each for path, each in tensors.items() if path not in own}
        # A function's variable may have been renamed, and the store knows its weights by name.
        required = [k for k, each in late.items() if is_direct(k) or id(each) not in self._names]
        loaded = LoadedRole(root, index, rebuilt, set(tensors), late, required, dict(guides))
        growing = tuple(path for path, each in index.modules.items() if _may_grow(each, rebuilt))
        _check_paths(role, loaded, own, [path for path in required if not path.startswith(growing)])
        scripts = [each for each in index.modules.values() if isinstance(each, ScriptModule)]
        self._scripted |= {id(x) for m in scripts for x in (*m.parameters(), *m.buffers())}
        for path in own.keys() & tensors.keys():
            self.assign(path, own[path], tensors[path])
        for path, module in index.modules.items():
            if path in guides and getattr(module, "prototype_trace", None) is not None:
                restore_sites(module, loaded.late_guides.pop(path), self.undo)
            self._settle(module)
        self.modules += index.modules.values()
        return loaded

    def fill_late(self, role: str, loaded: LoadedRole) -> None:
        """After the first call, which has made what is made lazily."""
        index, names = ModuleIndex(loaded.root), stored_names(pyro.get_param_store())
        _check_paths(role, loaded, own := index.tensors(), loaded.required)
        for path, saved in loaded.late_tensors.items():
            # Those in the store have by now been given to their modules.
            if path in own and own[path] not in names:
                self.assign(path, own[path], saved, own[path].device)
        for path, saved in loaded.late_guides.items():
            if getattr(index.modules.get(path), "prototype_trace", None) is not None:
                restore_sites(index.modules[path], saved, self.undo)

    def fill_store(self, store: ParamStoreDict, reused: set[str]) -> dict[str, Tensor]:
        """A module's tensor that the store has is filled only if its name is to be `reused`."""
        remember(self.undo, stored_tensors(store), stored_constraints(store), stored_names(store))
        for name, entry in self.entries.items():
            present, constraint = stored_tensors(store).get(name), entry.constraint
            if (tensor := self.live(entry.value)) is None:
                is_own = name in reused or not (
                    entry.in_module or isinstance(present, nn.Parameter)
                )
                if present is not None and is_own:
                    tensor = present
                    constraint = self._fit_present(name, store)
                else:
                    tensor = torch.empty_like(entry.value, device=CPU)
                    tensor = nn.Parameter(tensor) if entry.in_module else tensor.requires_grad_()
                self.assign(name, tensor, entry.value)
                self.unowned.append(tensor)
            put_parameter(store, name, tensor, constraint)
        return {name: stored_tensors(store)[name] for name in self.entries}

    def assign(self, name: str, tensor: Tensor, saved: Tensor, device: torch.device = CPU) -> None:
        """`tensor` keeps its identity and its layout, and takes the saved dtype."""
        if self._saved.get(id(tensor)) is saved:
            return
        is_taken = id(saved) in self._live and isinstance(tensor, nn.Parameter)
        if is_taken or id(tensor) in self._saved:
            raise misfit(f'"{name}" is tied to another tensor in only one of them')
        if is_lazy(tensor):
            self.undo.callback(setattr, tensor, "__class__", type(tensor))
            lazy: Any = tensor
            lazy.__class__ = lazy.cls_to_become
            like = saved
        else:
            require_same_shape(name, saved.shape, tensor.shape)
            like = tensor
        self._live[id(saved)], self._saved[id(tensor)] = tensor, saved
        if id(tensor) in self._scripted:  # TorchScript would not see a swap.
            remember_values(self.undo, tensor)
            tensor.detach().copy_(saved)
            return
        data = copy_into(torch.empty_like(like, device=device, dtype=saved.dtype), saved.detach())
        twin = as_leaf_like(data, tensor)
        name_in_store = self._names.get(id(saved))
        gradient = None if name_in_store is None else self.entries[name_in_store].gradient
        if gradient is not None:
            twin.grad = gradient if isinstance(gradient, Tensor) else torch.zeros_like(twin)
        swap_contents(tensor, twin)
        self.undo.callback(swap_contents, tensor, twin)

    def _fit_present(self, name: str, store: ParamStoreDict) -> Constraint:
        entry, found = self.entries[name], stored_tensors(store)[name]
        if found.shape != entry.value.shape:
            raise misfit(
                f'the shape of "{name}" is {tuple(entry.value.shape)} in the checkpoint, and '
                f"{tuple(found.shape)} in the parameter store",
                "If that is left from another fit, call pyro.clear_param_store() first.",
            )
        declared = stored_constraints(store)[name]
        if isinstance(declared, UsersConstraint):
            return entry.constraint
        return reconciled(name, entry.constraint, declared)

    def _settle(self, module: object) -> None:
        """Bring up to date what a module keeps beside its tensors."""
        if isinstance(module, Permute):
            vars(module).pop("inv_permutation", None)
        declared = declared_params(module) if isinstance(module, PyroModule) else {}
        remember(self.undo, declared)
        for key, (constraint, event_dim) in list(declared.items()):
            saved = self._saved.get(id(own_parameters(module).get(f"{key}_unconstrained")))
            if (name := self._names.get(id(saved))) is not None:
                constraint = reconciled(name, self.entries[name].constraint, constraint)
                self.entries[name] = self.entries[name]._replace(constraint=constraint)
                declared[key] = constraint, event_dim


def _check_paths(role: str, loaded: LoadedRole, own: Mapping[str, Tensor], due: list[str]) -> None:
    direct = [path for path, each in own.items() if is_direct(path) and not is_lazy(each)]
    require_all(f"{role}'s tensors", direct, loaded.paths, "the checkpoint")
    require_all("tensors", due, own, f"the {role}")


def _may_grow(module: object, rebuilt: list[AutoGuide]) -> bool:
    """Whether a first call is still to come, at which `module` may make tensors."""
    if not isinstance(module, PyroModule) or module_context(module).used:
        return False
    return all(module_context(module) is not module_context(guide) for guide in rebuilt)
