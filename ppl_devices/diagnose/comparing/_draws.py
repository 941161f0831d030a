"""Giving every run the same random numbers."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from ppl_devices.compiler.trace.recorder import mutated_arguments
from ppl_devices.core.operations import (
    Args,
    Kwargs,
    OperatorMode,
    converted,
    tensor_arguments,
    tensors_in,
)
from ppl_devices.core.placement import CPU
from ppl_devices.core.torch_private import Operator
from ppl_devices.diagnose.comparing._layouts import in_float64
from ppl_devices.diagnose.comparing._operators import is_random, operation_name


class SharedDraws(OperatorMode):
    """Draws on the CPU in float64, as each device and dtype has a random stream of its own.

    As it sees every operation, it also notes the dtypes in which the run computes.
    """

    def __init__(self, undo: contextlib.ExitStack) -> None:
        super().__init__()
        self._undo = undo
        self.dtypes: set[torch.dtype] = set()

    def call(self, operation: Operator, args: Args, kwargs: Kwargs) -> object:
        if is_random(operation):
            args = [self._on_host(each) for each in args]
            kwargs = {key: self._on_host(each) for key, each in kwargs.items()}
            return _draw_on_host(operation, args, kwargs)
        result = operation(*args, **kwargs)
        if not operation.is_view:
            self.dtypes.update(each.dtype for each in tensors_in((result,)))
        return result

    def _on_host(self, argument: object) -> object:
        """A CPU generator is restored after the run. A device's is replaced by the default one."""
        if not isinstance(argument, torch.Generator):
            return argument
        if argument.device != CPU:
            return None
        self._undo.callback(argument.set_state, argument.get_state())
        return argument


def _draw_on_host(operation: Operator, args: Args, kwargs: Kwargs) -> Any:
    given = tensor_arguments(args, kwargs)
    device = kwargs.get("device") or (given[0].device if given else CPU)
    dtype = kwargs.get("dtype") or (given[0].dtype if given else torch.get_default_dtype())
    wide_args, wide_kwargs = converted((args, kwargs), in_float64)
    if "device" in kwargs:
        wide_kwargs["device"] = CPU
    if not given and dtype.is_floating_point and operation_name(operation) != "randperm":
        wide_kwargs["dtype"] = torch.float64
    result = operation(*wide_args, **wide_kwargs)

    twins = tensors_in((*wide_args, *wide_kwargs.values()))
    originals = {id(twin): tensor for twin, tensor in zip(twins, given, strict=True)}
    for twin in tensors_in(mutated_arguments(operation, wide_args, wide_kwargs)):
        originals[id(twin)].copy_(twin)
    if id(result) in originals:
        return originals[id(result)]
    return converted(result, lambda x: x.to(device, dtype if x.is_floating_point() else None))
