"""Making a call work although its floating-point tensors differ in dtype."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from ppl_devices.core.memory import is_out_of_memory
from ppl_devices.core.operations import (
    UNCOUNTED_WRITES,
    converted,
    tensors_in,
    writes_first_argument,
)


def common_dtype(function: Any, args: Any, kwargs: dict[str, Any]) -> torch.dtype | None:
    """The dtype that would reconcile a call's floating-point tensors, if they differ."""
    tensors = list(tensors_in((*args, *kwargs.values())))
    dtypes = {tensor.dtype for tensor in tensors if tensor.is_floating_point()}
    if len(dtypes) < 2 or kwargs.get("out") is not None:
        return None
    if writes_first_argument(function) and tensors[0].is_floating_point():
        return tensors[0].dtype
    return functools.reduce(torch.promote_types, dtypes)


def call_in_dtype(function: Any, args: Any, kwargs: dict[str, Any], dtype: torch.dtype) -> Any:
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


def retry_in_one_dtype(
    function: Any, args: Any, kwargs: dict[str, Any], error: RuntimeError
) -> Any:
    dtype = None if is_out_of_memory(error) else common_dtype(function, args, kwargs)
    if dtype is None:
        raise error
    return call_in_dtype(function, args, kwargs, dtype)
