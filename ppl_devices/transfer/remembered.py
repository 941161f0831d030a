"""The device and dtype that an object remembers for its own tensors, such as `self.device`."""

import contextlib
import functools
import re

import torch

from ppl_devices.core.placement import Placement, with_index
from ppl_devices.transfer.walk import Node

Setting = torch.device | torch.dtype | str

_MEANS_THE_HOST = re.compile("cpu|host|offload", re.IGNORECASE)
# A policy or a report states a device, a plate has its own adapter, and autocast wants a type.
_LEFT_ALONE = ("ppl_devices.", "pyro.poutine.", "torch.amp.")


def stale_settings(node: Node, placement: Placement) -> dict[str, Setting]:
    """The parts of an object that name another device or dtype, with what they should be."""
    kind: type = type(node.value)
    if node.adapter.transparent and not hasattr(kind, "_fields"):
        # Of plain containers, only an attribute like `self.options = {"device": ...}` counts.
        is_attribute = node.parent is not None and not node.parent.adapter.transparent
        if not (
            is_attribute and issubclass(kind, dict) and dict.__contains__(node.value, "device")
        ):
            return {}
    if _is_left_alone(kind):
        return {}
    return {
        name: new
        for name, part in zip(node.keys, node.parts, strict=True)
        if type(part) in (torch.device, torch.dtype, str) and type(name) is str
        if (new := _replacement(name, part, placement)) is not None
    }


def _replacement(name: str, part: Setting, placement: Placement) -> Setting | None:
    if isinstance(part, torch.dtype):
        is_stale = name.lstrip("_") == "dtype" and placement.dtype_for(part) != part
        return placement.dtype if is_stale else None
    if isinstance(part, torch.device):
        is_stale = with_index(part) != placement.device and not _MEANS_THE_HOST.search(name)
        return placement.device if is_stale else None
    with contextlib.suppress(RuntimeError):  # A string that names no device.
        if name.lstrip("_") == "device" and with_index(torch.device(part)) != placement.device:
            # Without an index if that means the same, since code compares such a string to "cuda".
            is_current = with_index(torch.device(placement.device.type)) == placement.device
            return placement.device.type if is_current else str(placement.device)
    return None


@functools.lru_cache(maxsize=1024)
def _is_left_alone(kind: type) -> bool:
    return any(str(base.__module__).startswith(_LEFT_ALONE) for base in kind.__mro__)
