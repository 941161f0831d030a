"""Where tensors belong: a device and, optionally, a floating-point dtype."""

import os
from dataclasses import dataclass

import torch

from ppl_devices.core.errors import DeviceError, InvalidValueError, UnsupportedTypeError

CPU = torch.device("cpu")
HALF_DTYPES = (torch.float16, torch.bfloat16)
_FLOAT_DTYPES = (*HALF_DTYPES, torch.float32, torch.float64)
_DEVICE_TYPES_WITHOUT_FLOAT64 = frozenset({"mps"})


@dataclass(frozen=True)
class Placement:
    """A resolved device, and the dtype for floating-point tensors (`None` keeps their own)."""

    device: torch.device
    dtype: torch.dtype | None = None

    def dtype_for(self, dtype: torch.dtype) -> torch.dtype:
        """The dtype that a tensor of `dtype` has once placed."""
        return self.dtype if self.dtype is not None and dtype.is_floating_point else dtype

    def holds(self, tensor: torch.Tensor) -> bool:
        """Whether `tensor` is already placed."""
        return tensor.device == self.device and (
            self.dtype is None or tensor.dtype is self.dtype or not tensor.is_floating_point()
        )

    def __str__(self) -> str:
        return str(self.device) + ("" if self.dtype is None else f" as {dtype_name(self.dtype)}")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def has_float64(device: torch.device) -> bool:
    if device.type == "xpu":
        return bool(torch.xpu.get_device_properties(device).has_fp64)
    return device.type not in _DEVICE_TYPES_WITHOUT_FLOAT64


def check_dtype_fits(dtype: torch.dtype, device: torch.device, what: str) -> None:
    if dtype in (torch.float64, torch.complex128) and not has_float64(device):
        raise DeviceError(
            f"{what} is {dtype_name(dtype)}, which {device} does not have. "
            f'Use DevicePolicy("{device.type}", dtype=torch.float32), or run on "cpu".'
        )


def resolve_placement(device: object, dtype: object) -> Placement:
    """Check a user's device and dtype, without initialising the device."""
    resolved = _resolve_device(device)
    if dtype is None:
        return Placement(resolved)
    if not isinstance(dtype, torch.dtype):
        raise UnsupportedTypeError(
            f"dtype must be a torch dtype such as torch.float32, or None; found {dtype!r}."
        )
    if dtype not in _FLOAT_DTYPES:
        raise InvalidValueError(
            f"dtype applies to floating-point tensors only, and found {dtype}. Pass one of "
            f"{', '.join(map(str, _FLOAT_DTYPES))}, or None to keep each tensor's own."
        )
    check_dtype_fits(dtype, resolved, "The policy's dtype")
    return Placement(resolved, dtype)


def _resolve_device(requested: object) -> torch.device:
    if isinstance(requested, str) and requested == "auto":
        return _own_device(devices) if (devices := accelerator_devices()) else CPU
    if isinstance(requested, bool) or not isinstance(requested, str | int | torch.device):
        raise UnsupportedTypeError(
            f'device must be "auto", a string, an index or a torch.device; found {requested!r}.'
        )
    try:
        device = torch.device(requested)
    except RuntimeError as error:
        raise DeviceError(
            f"{requested!r} is not a device that torch knows. {_choices()}"
        ) from error
    if device.type not in ("cpu", "meta") and with_index(device) not in accelerator_devices():
        raise DeviceError(f"The device {device} is not available on this machine. {_choices()}")
    return with_index(device)


def _own_device(devices: list[torch.device]) -> torch.device:
    """Under torchrun, each rank of a machine takes the device of its own number."""
    local_rank, local_size = (os.environ.get(f"LOCAL_{key}", "") for key in ("RANK", "WORLD_SIZE"))
    if not local_rank.isdecimal() or local_size == "1":
        return with_index(torch.device(devices[0].type))
    ranks = max(int(local_rank) + 1, int(local_size) if local_size.isdecimal() else 0)
    # `torchrun --virtual-local-rank` shows each rank its own GPU only, and numbers them all 0.
    is_virtual = local_rank == "0" and len(devices) == 1 and "CUDA_VISIBLE_DEVICES" in os.environ
    if ranks > len(devices) and not is_virtual:
        raise DeviceError(
            f'"auto" gives each rank its own device, and this machine runs {ranks} ranks but has '
            f"{len(devices)} ({', '.join(map(str, devices))}). Start torchrun with "
            f'--nproc-per-node={len(devices)}, or name a device to share: "{devices[0]}" or "cpu".'
        )
    return devices[int(local_rank)]


def accelerator_devices() -> list[torch.device]:
    # Counting devices does not start the CUDA driver, as `is_available` would; a process that has
    # started it can no longer fork workers.
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None:
        return []
    count = torch.get_device_module(accelerator).device_count()
    return [torch.device(accelerator.type, index) for index in range(count)]


def with_index(device: torch.device) -> torch.device:
    """The device as its tensors report it: an accelerator has an index, and the CPU has none."""
    if device.type in ("cpu", "meta"):
        return torch.device(device.type)
    if device.index is not None:
        return device
    module = getattr(torch, device.type, None)
    started = getattr(module, "is_initialized", lambda: False)()
    return torch.device(device.type, torch.accelerator.current_device_index() if started else 0)


def _choices() -> str:
    names = ", ".join(f'"{device}"' for device in [CPU, *accelerator_devices()])
    return f'Available: {names}. Use "auto" to take the best one present.'
