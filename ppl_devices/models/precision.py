"""The device and dtype in which a log density is computed."""

import torch

from ppl_devices.core.calls import require_values
from ppl_devices.core.errors import InvalidValueError, warn
from ppl_devices.core.placement import CPU, HALF_DTYPES, Placement, dtype_name, has_float64


def working_placement(placement: Placement, task: str) -> tuple[Placement, str | None]:
    """Give `placement` a dtype. The second value says why, if the device had to change."""
    require_values(placement.device, task)
    if placement.dtype in HALF_DTYPES:
        raise InvalidValueError(
            f"{task} cannot compute a log density in {dtype_name(placement.dtype)}, which keeps "
            f"three digits or fewer. Use a policy with dtype=None (float64) or torch.float32."
        )
    if placement.dtype is not None:
        return placement, None
    if has_float64(placement.device):
        return Placement(placement.device, torch.float64), None
    reason = f"{placement.device} has no float64"
    warn(
        f"{task} runs on the CPU because {reason}. "
        f"Give the policy dtype=torch.float32 to run on {placement.device}."
    )
    return Placement(CPU, torch.float64), reason
