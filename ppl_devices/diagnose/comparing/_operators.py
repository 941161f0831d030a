"""What the parts of `compare` ask about an operator and its dtypes."""

from collections.abc import Iterable

import torch

from ppl_devices.core.operations import Operation
from ppl_devices.core.placement import CPU
from ppl_devices.core.torch_private import schema_of


def operation_name(op: Operation) -> str:
    return str(op.function.overloadpacket.__name__).removesuffix("_")


def is_random(op: Operation) -> bool:
    name = operation_name(op)
    takes_generator = any(each.name == "generator" for each in schema_of(op.function).arguments)
    return takes_generator or name.startswith("rand") or name == "native_dropout"


def run_on_host(op: Operation) -> object:
    """For an operation whose tensors are already there."""
    return op.run(device=CPU) if "device" in op.kwargs else op.run()


def coarsest_dtype(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    real = [each.to_real() for each in dtypes if each.is_floating_point or each.is_complex]
    return max(real, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float64)
