"""The parameter store, guides and models as plain data. No tensor is copied."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import pyro
import torch
from pyro.distributions import constraints
from pyro.infer.autoguide import AutoGuide
from pyro.nn import PyroModule
from pyro.params.param_store import param_with_module_name
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ppl_devices.checkpoint._autoguides import encode_autoguide
from ppl_devices.checkpoint._constraints import encode_constraint
from ppl_devices.checkpoint.modules import ModuleIndex
from ppl_devices.transfer.pyro_private import (
    declared_params,
    has_local_parameters,
    module_name,
    stored_constraints,
    stored_tensors,
)
from ppl_devices.transfer.search import joined

Declared = dict[str, tuple[Tensor, Any]]
"""By name, an unconstrained parameter and its constraint."""


class Role(NamedTuple):
    """A guide or a model: its content, and the names in the store that it is seen to use."""

    content: dict[str, Any]
    names: list[str]
    index: ModuleIndex


def describe_role(root: Any, late: Mapping[str, Any] | None = None) -> Role:
    """`late` is what `root` was loaded with and has not yet taken."""
    index, store = ModuleIndex(root, trained_only=True), pyro.get_param_store()
    guides = {path: each for path, each in index.modules.items() if isinstance(each, AutoGuide)}
    content: dict[str, Any] = {
        "classes": classes_in(index),
        "tensors": {path: each for path, each in index.tensors().items() if not is_lazy(each)},
        "autoguides": {
            path: encode_autoguide(each)
            for path, each in guides.items()
            if each.prototype_trace is not None
        },
    }
    for key, more in (late or {}).items():
        content[key] = more | content[key]
    own = {id(each) for each in content["tensors"].values()}
    names = [name for name, each in store.named_parameters() if id(each) in own]
    return Role(content, names + index.mentioned(store), index)


def classes_in(index: ModuleIndex) -> dict[str, str]:
    named = {"": "function"}
    for path, module in index.modules.items():
        if not path or isinstance(module, AutoGuide):
            named[path] = type(module).__name__
    return named


def declared_in(store: Any, names: Iterable[str] | None = None) -> Declared:
    """In the store's order."""
    wanted = stored_tensors(store).keys() if names is None else set(names)
    return {
        k: (each, stored_constraints(store)[k])
        for k, each in stored_tensors(store).items()
        if k in wanted
    }


def declared_by(index: ModuleIndex) -> Declared:
    """What the PyroModules would put into an empty store."""
    found: Declared = {}
    for module in index.modules.values():
        if not isinstance(module, PyroModule) or has_local_parameters(module):
            continue
        for key, tensor in module._parameters.items():
            name = key.removesuffix("_unconstrained")
            if name in declared_params(module):
                found[joined(module_name(module), name)] = tensor, declared_params(module)[name][0]
            elif tensor is not None:
                found[joined(module_name(module), key)] = tensor, constraints.real
        for key, part in module._modules.items():
            if part is not None and not isinstance(part, PyroModule):
                prefix = joined(module_name(module), key)
                for name, tensor in part.named_parameters():
                    found[param_with_module_name(prefix, name)] = tensor, constraints.real
    return {name: each for name, each in found.items() if each[0].requires_grad}


def describe_parameters(declared: Declared, *, gradients: bool = False) -> dict[str, Any]:
    return {
        name: {
            "value": tensor,
            "constraint": encode_constraint(constraint),
            "in_module": isinstance(tensor, nn.Parameter),
            "gradient": _gradient(tensor) if gradients else None,
        }
        for name, (tensor, constraint) in declared.items()
        if not is_lazy(tensor)
    }


def _gradient(tensor: Tensor) -> Tensor | str | None:
    """Zero is not none: an optimiser steps on the one, and passes over the other."""
    gradient = tensor.grad
    if gradient is None or gradient.layout is not torch.strided:
        return None
    return gradient if gradient.any() else "zero"
