"""Device copies of the tensors that a wrapped model reads from closures, globals and attributes."""

import ctypes
import functools
import weakref
from typing import Any, ClassVar

import torch

from ppl_devices.core.placement import CPU, Placement
from ppl_devices.core.torch_private import stored_indices, stored_values, version_of
from ppl_devices.transfer.copies import copy_data

# Writes through NumPy or `.data` leave a tensor's version alone, so its content is compared too.
COMPARED_AT_EVERY_USE = 2**14  # bytes
COMPARED_IN_FULL = 2**20  # bytes, once a call
SAMPLED_ELEMENTS = 4096  # of a larger tensor, once a call


class Copy:
    """A captured tensor's copy, and what the original looked like when it was made."""

    def __init__(self, source: torch.Tensor, placement: Placement) -> None:
        self.source = weakref.ref(source)
        self.is_small = source.numel() * source.element_size() <= COMPARED_AT_EVERY_USE
        with torch.inference_mode(False):
            self.data = copy_data(source.detach(), placement)
        self.discarded = False
        self.may_be_written = False  # By an operation that does not count its writes.
        self._record(source)

    def matches(self, source: torch.Tensor, *, thorough: bool) -> bool:
        if self.discarded or self._identity != _identity(source):
            return False
        return not (thorough or self.is_small) or self._content == _content(source)

    def is_untouched(self) -> bool:
        return version_of(self.data) == self._data_version and not self.data.requires_grad

    def write_back(self) -> None:
        """Give the original whatever the model has written into the copy."""
        source = self.source()
        counted = version_of(self.data) != self._data_version
        is_parameter_now = self.data.requires_grad and self.data.is_leaf
        if source is None or is_parameter_now or not (counted or self.may_be_written):
            return
        self.may_be_written = False
        written = self.data.detach().to(source.device)
        if source.shape != written.shape:
            source.data = written.to(source.dtype)
        elif source.layout is not torch.strided:
            source.detach().copy_(written)
        else:
            # Elements that were not written keep the digits that a narrower copy lost.
            changed = written != source.detach().to(written.dtype)
            if changed.any():
                source.data.copy_(torch.where(changed, written.to(source.dtype), source.detach()))
        self._record(source)

    def _record(self, source: torch.Tensor) -> None:
        self._identity = _identity(source)
        self._content = _content(source)
        self._data_version = version_of(self.data)


class CapturedCopies:
    """One wrap's copies. Wraps share a copy, which lasts while its original and one of them do."""

    _shared: ClassVar[weakref.WeakValueDictionary[tuple[int, Placement], Copy]] = (
        weakref.WeakValueDictionary()
    )

    def __init__(self) -> None:
        self._held: dict[int, tuple[Copy, weakref.ref[torch.Tensor]]] = {}

    def current(self, source: torch.Tensor, placement: Placement) -> Copy:
        key = id(source)
        copy = self._shared.get((key, placement))
        if copy is None or copy.source() is not source or not _is_reusable(copy, source):
            copy = None
            self._held.pop(key, None)  # First, so that the old and the new are not both in memory.
            copy = self._shared[key, placement] = Copy(source, placement)
        if key not in self._held or self._held[key][0] is not copy:
            forget = functools.partial(_forget, weakref.ref(self), key)
            self._held[key] = copy, weakref.ref(source, forget)
        return copy

    def discard(self) -> None:
        for copy, _ in list(self._held.values()):
            copy.discarded = True
            shared = [key for key, each in self._shared.items() if each is copy]
            for key in shared:
                del self._shared[key]
        self._held.clear()


def _forget(owner: weakref.ref[CapturedCopies], key: int, _: object) -> None:
    if (copies := owner()) is not None:
        copies._held.pop(key, None)


def _is_reusable(copy: Copy, source: torch.Tensor) -> bool:
    # Pyro's optimisers write through `.data`, and may change a few elements only. So a sample
    # of a trainable tensor's elements proves nothing.
    if source.requires_grad and not _is_compared_in_full(source):
        return False
    return copy.is_untouched() and copy.matches(source, thorough=True)


def _is_compared_in_full(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and all(part.nbytes <= COMPARED_IN_FULL for part in dense_parts(tensor))


def _identity(tensor: torch.Tensor) -> tuple[Any, ...]:
    version = None if tensor.is_inference() else version_of(tensor)
    address = (tensor.data_ptr(), tensor.stride()) if tensor.layout is torch.strided else None
    return version, address, tensor.shape, tensor.dtype


def _content(tensor: torch.Tensor) -> list[bytes]:
    """The bytes of a host tensor, or of a sample of its elements. Reading a device is not cheap."""
    return [_bytes_of(part) for part in dense_parts(tensor)] if tensor.is_cpu else []


def dense_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    if tensor.layout is torch.strided:
        return [tensor]
    tensor = tensor.detach()
    if tensor.layout is torch.sparse_coo:
        return [stored_indices(tensor), stored_values(tensor)]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]


def _bytes_of(tensor: torch.Tensor) -> bytes:
    if tensor.nbytes > COMPARED_IN_FULL:
        tensor = tensor.detach().take(_sample_positions(tensor.numel()))
    elif not tensor.is_contiguous():
        tensor = tensor.detach().contiguous()
    # Not `.numpy()`, which would stop the user's tensor from ever being resized.
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)


@functools.lru_cache(maxsize=64)
def _sample_positions(size: int) -> torch.Tensor:
    """Scattered, since an even stride could miss a whole column; both ends are among them."""
    generator = torch.Generator(CPU).manual_seed(0)
    positions = torch.randint(size, (SAMPLED_ELEMENTS,), generator=generator, device=CPU)
    positions[0], positions[1] = 0, size - 1
    return positions.sort().values


class GradientBridge(torch.autograd.Function):
    """Presents an existing copy as a function of its original, without copying again."""

    @staticmethod
    def forward(ctx: Any, source: torch.Tensor, copy: Copy) -> torch.Tensor:
        ctx.device, ctx.dtype = source.device, source.dtype
        return copy.data.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient.to(ctx.device, ctx.dtype), None
