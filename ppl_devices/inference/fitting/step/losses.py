"""Letting Pyro's own losses be recorded, so that no second copy of their arithmetic is needed."""

import copy
import sys
from typing import Any

import torch
from pyro import infer
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ppl_devices.core.placement import has_float64
from ppl_devices.core.source import module_of

_WITHOUT_JIT = {
    infer.JitTrace_ELBO: infer.Trace_ELBO,
    infer.JitTraceEnum_ELBO: infer.TraceEnum_ELBO,
    infer.JitTraceGraph_ELBO: infer.TraceGraph_ELBO,
    infer.JitTraceMeanField_ELBO: infer.TraceMeanField_ELBO,
}
_WATCHED = frozenset({Tensor.item, Tensor.all, Tensor.masked_select})


def without_jit(loss: object) -> Any:
    """The same loss without TorchScript, whose graph would hide the model from the recorder."""
    if type(loss) not in _WITHOUT_JIT:
        return loss
    twin = copy.copy(loss)
    twin.__class__ = _WITHOUT_JIT[type(loss)]
    return twin


def without_value(loss: object) -> infer.ELBO | None:
    """The ELBO that is `loss` or has it as a method, if that gives a gradient and infinity."""
    elbo = getattr(loss, "__self__", loss)
    return elbo if type(elbo) is infer.TraceTailAdaptive_ELBO else None


class LossAsTensor(TorchFunctionMode):
    """Keeps on the device what Pyro's losses would read back. Other code is not affected."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _WATCHED:
            caller = sys._getframe(1)
            module = module_of(caller)
            if func is Tensor.item:
                is_loss = module == "pyro.infer.util" or module.endswith("_elbo")
                if is_loss and module.startswith("pyro.infer.") and args[0].is_floating_point():
                    return widened(args[0].detach().reshape(()))
            elif (module, caller.f_code.co_name) == ("pyro.infer.util", "compute_expectation"):
                # It drops the terms of probability zero, if there are any. Zeroing them is the
                # same, and keeps every shape.
                return func is Tensor.masked_select and torch.where(args[1], args[0], 0)
        return func(*args, **(kwargs or {}))


def widened(loss: Tensor) -> Tensor:
    """As precise as a Python float, where the device allows."""
    return loss.to(torch.float64 if has_float64(loss.device) else torch.float32)
