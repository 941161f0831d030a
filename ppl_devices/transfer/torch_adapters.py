"""What torch's own objects need in order to move."""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from ppl_devices.core.placement import Placement
from ppl_devices.core.torch_private import (
    CACHED_INVERSE,
    MODULE_TABLES,
    PATCHED_BY_SCHEDULER,
    TENSOR_HOOKS,
    own_parameters,
    swap_tensor_impl,
)
from ppl_devices.transfer._containers import Tuple, optimizer_exemptions
from ppl_devices.transfer.adapters import (
    IMMUTABLE,
    Adapter,
    Attributes,
    Exemption,
    Parts,
    adapt,
    qualified_name,
)
from ppl_devices.transfer.pyro_private import MODULE_PRIORS
from ppl_devices.transfer.store import StoreEntry, UsesStore, entries_of


def swap_contents(parameter: torch.Tensor, twin: torch.Tensor) -> None:
    """Exchange two tensors' data and gradients, each keeping its identity and its hooks.

    `torch.utils.swap_tensors` refuses a tensor with a weak reference, which every Pyro parameter
    has, and `.data = ` does not work between all devices.
    """
    swap_tensor_impl(parameter, twin)
    for name in TENSOR_HOOKS:
        if (hooks := getattr(parameter, name)) is not None:
            setattr(parameter, name, hooks)  # Assigning attaches them to the new contents.


class Module(UsesStore):
    """Parameters, buffers and submodules are parts under their own names, as users know them."""

    def entries(self, obj: Any) -> list[StoreEntry]:
        return entries_of(own_parameters(obj).values())

    def parts(self, obj: Any) -> Parts:
        parts = dict(zip(*super().parts(obj), strict=True))
        for registry in MODULE_TABLES:
            parts.update(parts.pop(registry).items())
        return list(parts), list(parts.values())

    def blank(self, obj: Any) -> Any:
        new = super().blank(obj)
        vars(new).update({name: vars(obj)[name].copy() for name in MODULE_TABLES})
        return new

    def put(self, obj: Any, key: Any, part: Any) -> None:
        for registry in MODULE_TABLES:
            if isinstance(key, str) and key in vars(obj)[registry]:
                vars(obj)[registry][key] = part
                return
        super().put(obj, key, part)


class _Recurrent(Module):
    def finish(self, obj: Any, placement: Placement) -> None:
        # cuDNN wants the weights in one block. A PyroModule draws its weights afresh at each call.
        if placement.device.type == "cuda" and MODULE_PRIORS not in vars(obj):
            obj.flatten_parameters()


class _ScriptModule(Adapter):
    """Its tensors live in C++, which would not see a swap, so they are replaced."""

    stateful = True
    uncopyable = "it is a TorchScript module"

    def parts(self, obj: Any) -> Parts:
        parts = {key: part for name in MODULE_TABLES for key, part in getattr(obj, name).items()}
        return list(parts), list(parts.values())

    def put(self, obj: Any, key: str, part: Any) -> None:
        setattr(obj, key, part)


class _Optimizer(UsesStore):
    def entries(self, obj: Any) -> list[StoreEntry]:
        return entries_of(each for group in obj.param_groups for each in group["params"])

    def exemptions(self, obj: Any) -> Iterable[tuple[Any, Exemption]]:
        return optimizer_exemptions(obj.state, obj.param_groups)

    def build(self, obj: Any, blank: Any, keys: Sequence[Any], parts: Sequence[Any]) -> Any:
        new = super().build(obj, blank, keys, parts)
        # A scheduler replaces `step` with a closure that would go on stepping the original.
        if hasattr(vars(new).get("step"), PATCHED_BY_SCHEDULER):
            del new.step
        return new


class _Transform(Attributes):
    def put(self, obj: Any, key: Any, part: Any) -> None:
        # A weak reference caches the original's inverse; the twin makes its own when asked.
        is_cache = key == CACHED_INVERSE and isinstance(part, weakref.ref)
        super().put(obj, key, None if is_cache else part)


class _PackedSequence(Tuple):
    def exemptions(self, obj: Any) -> Iterable[tuple[Any, Exemption]]:
        return [(obj.batch_sizes, Exemption.HOST)]


adapt(Module(), "torch.nn.modules.module.Module")
adapt(_Recurrent(), "torch.nn.modules.rnn.RNNBase")
adapt(_ScriptModule(), "torch.jit._script.ScriptModule")
adapt(_Optimizer(), "torch.optim.optimizer.Optimizer")
adapt(_Transform(), "torch.distributions.transforms.Transform")
adapt(_PackedSequence(), "torch.nn.utils.rnn.PackedSequence")
adapt(
    IMMUTABLE,
    "torch.distributions.distribution.Distribution",
    "torch.distributions.constraints.Constraint",
)
adapt(None, *map(qualified_name, (torch.Generator, torch.ScriptFunction, torch.UntypedStorage)))
