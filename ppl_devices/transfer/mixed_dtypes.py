"""Making a call work although its floating-point tensors differ in dtype."""

import functools

import torch
from torch import Tensor

from ppl_devices.core.memory import is_out_of_memory
from ppl_devices.core.operations import UNCOUNTED_WRITES, Operation, writes_first_argument


def common_dtype(op: Operation) -> torch.dtype | None:
    """The dtype that would reconcile a call's floating-point tensors, if they differ."""
    tensors = op.tensors()
    dtypes = {tensor.dtype for tensor in tensors if tensor.is_floating_point()}
    if len(dtypes) < 2 or op.kwargs.get("out") is not None:
        return None
    if writes_first_argument(op.function) and tensors[0].is_floating_point():
        return tensors[0].dtype
    return functools.reduce(torch.promote_types, dtypes)


def run_in_dtype(op: Operation, dtype: torch.dtype) -> object:
    casts = []

    def cast(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point() or tensor.dtype is dtype:
            return tensor
        casts.append((tensor, tensor.to(dtype)))
        return casts[-1][1]

    result = op.converted(cast).run()
    if op.function in UNCOUNTED_WRITES:
        statistics = (*op.args[1:3], op.kwargs.get("running_mean"), op.kwargs.get("running_var"))
        for original, twin in casts:
            if any(original is each for each in statistics) and not original.requires_grad:
                original.data.copy_(twin)
    return result


def run_with_any_dtypes(op: Operation) -> object:
    try:
        return op.run()
    except RuntimeError as error:
        return retry_in_one_dtype(op, error)


def retry_in_one_dtype(op: Operation, error: RuntimeError) -> object:
    if is_out_of_memory(error) or (dtype := common_dtype(op)) is None:
        raise error
    return run_in_dtype(op, dtype)
