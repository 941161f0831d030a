"""Making a call work although its floating-point tensors differ in dtype."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from ppl_devices.core.memory import is_out_of_memory
from ppl_devices.core.operations import (
    UNCOUNTED_WRITES,
    Args,
    Function,
    Kwargs,
    converted,
    tensor_arguments,
    writes_first_argument,
)


def common_dtype(function: Function, args: Args, kwargs: Kwargs) -> torch.dtype | None:
    """The dtype that would reconcile a call's floating-point tensors, if they differ."""
    tensors = tensor_arguments(args, kwargs)
    dtypes = {tensor.dtype for tensor in tensors if tensor.is_floating_point()}
    if len(dtypes) < 2 or kwargs.get("out") is not None:
        return None
    if writes_first_argument(function) and tensors[0].is_floating_point():
        return tensors[0].dtype
    return functools.reduce(torch.promote_types, dtypes)


def call_in_dtype(function: Function, args: Args, kwargs: Kwargs, dtype: torch.dtype) -> Any:
    casts = []

    def cast(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point() or tensor.dtype is dtype:
            return tensor
        casts.append((tensor, tensor.to(dtype)))
        return casts[-1][1]

    result = function(*converted(args, cast), **converted(kwargs, cast))
    if function in UNCOUNTED_WRITES:
        statistics = (*args[1:3], kwargs.get("running_mean"), kwargs.get("running_var"))
        for original, twin in casts:
            if any(original is each for each in statistics) and not original.requires_grad:
                original.data.copy_(twin)
    return result


def call_with_any_dtypes(function: Function, args: Args, kwargs: Kwargs) -> Any:
    """Call `function`. If it fails on floating-point tensors that differ in dtype, unify them."""
    try:
        return function(*args, **kwargs)
    except RuntimeError as error:
        dtype = None if is_out_of_memory(error) else common_dtype(function, args, kwargs)
        if dtype is None:
            raise
    return call_in_dtype(function, args, kwargs, dtype)
