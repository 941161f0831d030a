"""`DevicePolicy`, the front door. Its methods only delegate."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import torch

from ppl_devices.core._errors import InvalidValueError
from ppl_devices.core._memory import checked_memory_limit
from ppl_devices.core._placement import Placement, resolve_placement


@dataclass(frozen=True, init=False)
class DevicePolicy:
    """Where Pyro and PyMC work runs, and in which precision.

    Args:
        device: `"auto"` (the accelerator if there is one, else the CPU), or anything that
            `torch.device` takes. A named device that is missing is an error.
        dtype: the dtype of floating-point tensors. `None` keeps each tensor's own.
        memory_limit: the most bytes that one call may allocate on the device.
        compile: whether models are compiled: `True`, `False`, or `"auto"` for when it pays.
    """

    device: torch.device
    dtype: torch.dtype | None
    memory_limit: int | None
    compile: bool | Literal["auto"]

    def __init__(
        self,
        device: str | int | torch.device = "auto",
        dtype: torch.dtype | None = None,
        *,
        memory_limit: int | None = None,
        compile: bool | Literal["auto"] = "auto",
    ) -> None:
        placement = resolve_placement(device, dtype)
        if not (isinstance(compile, bool) or compile == "auto"):
            raise InvalidValueError(f'compile must be True, False or "auto"; found {compile!r}.')
        object.__setattr__(self, "device", placement.device)
        object.__setattr__(self, "dtype", placement.dtype)
        object.__setattr__(self, "memory_limit", checked_memory_limit(memory_limit))
        object.__setattr__(self, "compile", compile)

    @property
    def _placement(self) -> Placement:
        return Placement(self.device, self.dtype)
