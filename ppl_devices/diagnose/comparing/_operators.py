"""What the parts of `compare` ask about an operator and its dtypes."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from ppl_devices.core.torch_private import Operator, schema_of


def operation_name(operation: Operator) -> str:
    return str(operation.overloadpacket.__name__).removesuffix("_")


def is_random(operation: Operator) -> bool:
    name = operation_name(operation)
    takes_generator = any(each.name == "generator" for each in schema_of(operation).arguments)
    return takes_generator or name.startswith("rand") or name == "native_dropout"


def coarsest_dtype(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    real = [each.to_real() for each in dtypes if each.is_floating_point or each.is_complex]
    return max(real, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float64)
