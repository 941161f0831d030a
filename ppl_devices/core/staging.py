"""Copies between the host and a device, at the speed of the link.

A device reads and writes only pinned host memory, so its driver copies all other memory once more,
on one thread, and it charges microseconds for each copy however small. Here a large tensor goes
through two pinned buffers of our own, and many small ones are packed into one copy.
"""

import contextlib
import ctypes
import mmap
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from ppl_devices.core.autograd import outside_inference_mode
from ppl_devices.core.placement import CPU, Placement
from ppl_devices.core.torch_private import foreach_mul
from ppl_devices.core.tracers import is_being_placed, is_being_transformed

BUFFER_BYTES = 16 * 2**20
STAGED_FROM_BYTES = 2 * 2**20
PACKED_UP_TO_BYTES = 32 * 2**10
PACKED_FROM_COUNT = 16
_PACK_COUNT = 1024  # It bounds the memory that packing needs.
_HUGE_PAGE = 2 * 2**20

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_Pieces = Iterator[tuple[Tensor, Tensor]]
_Pack = list[list[Tensor]]  # Tensors of one device and dtype, in lists of one shape.

# A copy takes a pair of buffers out while it works, so threads never share one.
_idle_buffers: deque[Tensor] = deque(maxlen=4)


def has_link(device: torch.device) -> bool:
    """Whether `device` has memory of its own, and copies that run while the host goes on."""
    return device.type not in ("cpu", "meta", "mps")


def copy_to(
    tensor: Tensor,
    device: torch.device,
    dtype: torch.dtype | None = None,
    *,
    non_blocking: bool = False,
) -> Tensor:
    """What `tensor.to(device, dtype, non_blocking, copy=True)` gives."""
    if not _is_worth_staging(tensor, device):
        return tensor.to(device, dtype, non_blocking, True)
    result = torch.empty_like(tensor, device=device, dtype=dtype)
    if result.is_cpu:
        ask_for_huge_pages(result)
    copy_into(result.data, tensor)  # Through `.data`, so that the result counts as never written.
    return result


def placed_on(tensor: Tensor, device: torch.device) -> Tensor:
    """What `tensor.to(device)` gives."""
    return tensor if tensor.device == device else copy_to(tensor, device)


def copy_into(target: Tensor, source: Tensor, *, non_blocking: bool = False) -> Tensor:
    """What `target.copy_(source, non_blocking)` does."""
    is_staged = (
        _is_worth_staging(source, target.device)
        and _is_plain(target)
        and target.shape == source.shape
        and not target.is_pinned()
    )
    if not is_staged or (buffers := _take_buffers()) is None:
        return target.copy_(source, non_blocking)
    on_device = source if target.is_cpu else target
    # A tensor that would fit in one buffer is cut too, or nothing would overlap.
    nbytes = min(BUFFER_BYTES, max(on_device.nbytes // 4, STAGED_FROM_BYTES // 2))
    order = sorted(range(target.dim()), key=target.stride, reverse=True)
    pieces = _pieces(target.permute(order), source.permute(order), nbytes // on_device.itemsize)
    stream = torch.accelerator.current_stream(on_device.device)
    (_download if target.is_cpu else _upload)(pieces, buffers.view(on_device.dtype), stream)
    _idle_buffers.append(buffers)  # Not after an error, when the device may still be using them.
    return target


def copy_all(tensors: Sequence[Tensor], placement: Placement) -> list[Tensor]:
    """A copy of each at `placement`, without history."""
    packed = packed_copies(tensors, placement)
    return [
        packed.pop(id(each))
        if id(each) in packed
        else copy_to(each.detach(), placement.device, placement.dtype_for(each.dtype))
        for each in tensors
    ]


def copy_later(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> Callable[[], object]:
    """Start copying to the host, and give a function that waits for the end or raises its error.

    The copies follow the work queued so far, and overlap with what the caller does next. Until it
    has waited, it must not write to the sources, which are on one device, or read the targets.
    """

    def copy() -> None:
        for target, source in zip(targets, sources, strict=True):
            copy_into(target, source)

    if not sources or not has_link(device := sources[0].device):
        copy()
        return lambda: None
    ready = torch.accelerator.current_stream(device).record_event()

    def copy_on_side_stream() -> None:
        # Inference mode lets this thread write to any target, and records no history.
        with torch.Stream(device) as stream, torch.inference_mode():
            stream.wait_event(ready)
            copy()

    worker = ThreadPoolExecutor(1)
    copied = worker.submit(copy_on_side_stream)
    worker.shutdown(wait=False)
    return copied.result


def packed_copies(tensors: Sequence[Tensor], placement: Placement) -> dict[int, Tensor]:
    """Copies of the tensors that gain by packing, without history, by the id of the original.

    Each copy owns its memory. On a device, the last step is only queued on the current stream.
    """
    copies: dict[int, Tensor] = {}
    if len(tensors) < PACKED_FROM_COUNT or _is_intercepted(tensors[0]):
        return copies
    # A pack needs memory of its own. The caller's single copies may still fit, and if the fault
    # lies in one tensor they will name it.
    with contextlib.suppress(RuntimeError, MemoryError), torch.no_grad():
        for pack in _packs(tensors, placement.device):
            copies.update(
                zip(map(id, chain.from_iterable(pack)), _send(pack, placement), strict=True)
            )
    return copies


def shared_tensor(array: np.ndarray) -> Tensor:
    """A tensor in the array's memory, for reading only, so the array need not be writable."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array)


def ask_for_huge_pages(fresh: Tensor) -> None:
    """For a dense host tensor not yet written: faulting in small pages costs more than a copy."""
    start = -(-fresh.data_ptr() // _HUGE_PAGE) * _HUGE_PAGE
    length = (fresh.data_ptr() + fresh.nbytes - start) // _HUGE_PAGE * _HUGE_PAGE
    if length > 0 and (advice := getattr(mmap, "MADV_HUGEPAGE", None)) is not None:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), advice)


def _is_worth_staging(source: Tensor, device: torch.device) -> bool:
    return (
        _is_plain(source)
        and source.nbytes >= STAGED_FROM_BYTES
        and _crosses_link(source.device, device)
        and not _is_intercepted(source)
        and not source.is_pinned()
    )


def _is_plain(tensor: Tensor) -> bool:
    """Whether copying it piece by piece loses nothing."""
    return (
        type(tensor) in _PLAIN_TYPES
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
        and not (tensor.requires_grad and torch.is_grad_enabled())
    )


def _crosses_link(source: torch.device, target: torch.device) -> bool:
    return has_link(target) if source.type == "cpu" else has_link(source) and target.type == "cpu"


def _is_intercepted(tensor: Tensor) -> bool:
    """A tracer would record our buffers, and a wrap would put them on its device."""
    return is_being_transformed() or is_being_placed(tensor)


def _take_buffers() -> Tensor | None:
    """`None` if the system will pin no more memory."""
    with contextlib.suppress(IndexError):
        return _idle_buffers.pop()
    with contextlib.suppress(RuntimeError, MemoryError), outside_inference_mode():
        return torch.empty(2, BUFFER_BYTES, dtype=torch.uint8, device=CPU, pin_memory=True)
    return None


def _pieces(target: Tensor, source: Tensor, length: int) -> _Pieces:
    """Matching views that cover both tensors, each of at most `length` elements."""
    row = target.numel() // len(target)
    if row <= length:
        yield from zip(target.split(length // row), source.split(length // row), strict=True)
        return
    for rows in zip(target, source, strict=True):
        yield from _pieces(*rows, length)


def _upload(pieces: _Pieces, buffers: Tensor, stream: torch.Stream) -> None:
    """The host fills one buffer while the device reads the other."""
    reads: deque[torch.Event] = deque()
    for index, (target, source) in enumerate(pieces):
        if len(reads) == len(buffers):
            reads.popleft().synchronize()
        target.copy_(_shaped(buffers[index % 2], source).copy_(source), non_blocking=True)
        reads.append(stream.record_event())
    reads[-1].synchronize()


def _download(pieces: _Pieces, buffers: Tensor, stream: torch.Stream) -> None:
    """The device fills one buffer while the host empties the other."""
    writes: deque[tuple[torch.Event, Tensor, Tensor]] = deque()

    def empty_oldest() -> None:
        written, buffer, target = writes.popleft()
        written.synchronize()
        target.copy_(buffer)

    for index, (target, source) in enumerate(pieces):
        if len(writes) == len(buffers):
            empty_oldest()
        buffer = _shaped(buffers[index % 2], source).copy_(source, non_blocking=True)
        writes.append((stream.record_event(), buffer, target))
    while writes:
        empty_oldest()


def _shaped(buffer: Tensor, like: Tensor) -> Tensor:
    return buffer[: like.numel()].view(like.shape)


def _packs(tensors: Iterable[Tensor], device: torch.device) -> Iterator[_Pack]:
    """The small contiguous tensors that cross the link, in packs that are each worth a copy."""
    by_form = defaultdict(list)
    strided = torch.strided
    for each in tensors:
        if type(each) in _PLAIN_TYPES and each.layout is strided and each.is_contiguous():
            by_form[each.device, each.dtype, each.shape].append(each)
    by_dtype: dict[object, _Pack] = defaultdict(list)
    for (source, dtype, shape), alike in by_form.items():
        is_small = 0 < alike[0].nbytes <= PACKED_UP_TO_BYTES and not alike[0].is_quantized
        if is_small and _crosses_link(source, device):
            if 1 in shape:  # Such an axis may have any stride, which a copy should keep.
                strides = tuple(shape[dim + 1 :].numel() for dim in range(len(shape)))
                alike = [each for each in alike if each.stride() == strides]
            starts = range(0, len(alike), _PACK_COUNT)
            by_dtype[source, dtype] += (alike[start : start + _PACK_COUNT] for start in starts)
    for groups in by_dtype.values():
        if sum(map(len, groups)) < PACKED_FROM_COUNT:
            continue
        pack: _Pack = []
        count = 0
        for alike in groups:
            if count + len(alike) > _PACK_COUNT:
                yield pack
                pack, count = [], 0
            pack.append(alike)
            count += len(alike)
        yield pack


def _send(pack: _Pack, placement: Placement) -> Sequence[Tensor]:
    """Copies of the pack's tensors, in order, made from one copy over the link."""
    flat = torch.cat([*chain.from_iterable(map(_flattened, pack))])
    sent = copy_to(flat, placement.device, placement.dtype_for(flat.dtype))
    copies = _split(sent, [*chain.from_iterable([alike[0].numel()] * len(alike) for alike in pack)])
    start = 0
    for alike in pack:
        if len(shape := alike[0].shape) != 1:
            for each in copies[start : start + len(alike)]:
                each.resize_(shape)  # In place, since a reshape would make a view.
        start += len(alike)
    return copies


def _flattened(alike: list[Tensor]) -> list[Tensor]:
    if alike[0].dim() == 1:
        return alike
    return [(torch.cat(alike) if alike[0].dim() else torch.stack(alike)).reshape(-1)]


def _split(flat: Tensor, sizes: list[int]) -> Sequence[Tensor]:
    """The parts of `flat`, each in memory of its own, so that one does not keep all alive."""
    if flat.is_cpu:  # Torch's annotation knows only the form with `out`.
        return torch.split_with_sizes_copy(flat, sizes)  # type: ignore[func-returns-value,return-value]
    # Torch has no call that only allocates many tensors, and a Python loop would cost more than
    # all the rest. Multiplying by `True` allocates them in any dtype; one kernel then fills them.
    templates = {size: flat[:size] for size in set(sizes)}
    parts = foreach_mul([*map(templates.__getitem__, sizes)], True)
    torch.split_with_sizes_copy(flat, sizes, out=parts)
    return parts
