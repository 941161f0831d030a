"""A tensor's layout in memory: kept for the comparison, and changed to see if it is the cause."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ppl_devices.core.placement import CPU, Placement
from ppl_devices.guards.pieces import memory_span


def with_same_layout(tensor: Tensor, placement: Placement) -> Tensor:
    """A copy with the same strides. `.to()` would close the gaps, and might hide the fault."""
    tensor, dtype = tensor.detach(), placement.dtype_for(tensor.dtype)
    if tensor.layout is not torch.strided:
        return tensor.to(placement.device, dtype, copy=True)
    memory = tensor.as_strided((memory_span(tensor),), (1,))
    memory = memory.cpu() if dtype is torch.float64 else memory  # Its device may have no float64.
    return memory.to(placement.device, dtype, copy=True).as_strided(tensor.shape, tensor.stride())


def in_float64(tensor: Tensor) -> Tensor:
    return with_same_layout(tensor, Placement(CPU, torch.float64))


def on_host(tensor: Tensor) -> Tensor:
    """The values, dense and real, in a copy that later runs cannot write to."""
    tensor = tensor.detach().to(CPU, copy=True)
    tensor = tensor if tensor.layout is torch.strided else tensor.to_dense()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def other_layouts(inputs: list[Tensor]) -> Iterator[tuple[str, Callable[[Tensor], Tensor]]]:
    dense = [tensor for tensor in inputs if tensor.layout is torch.strided]
    if not all(tensor.is_contiguous() for tensor in dense):
        yield "contiguous copy", lambda x: x.contiguous() if x.layout is torch.strided else x
    if any(tensor.dim() > 1 for tensor in dense):
        yield "flat view", lambda x: x.reshape(-1) if x.layout is torch.strided and x.dim() else x
