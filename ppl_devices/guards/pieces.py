"""Cutting a call's arguments into pieces of their batch."""

import inspect
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ppl_devices.core.errors import InvalidValueError
from ppl_devices.core.operations import Function
from ppl_devices.core.torch_private import version_of
from ppl_devices.transfer.rewrite import map_tensors
from ppl_devices.transfer.walk import tensors_held


class SplitBatch:
    """The tensors of one call that are split: those named, or all that match the first."""

    def __init__(
        self,
        fn: Function,
        args: Sequence[object],
        kwargs: dict[str, object],
        dim: int,
        split: Sequence[int | str] | None,
    ) -> None:
        self._given: dict[Any, Any] = dict(enumerate(args)) | kwargs
        self._dim = dim
        self._keys = self._given if split is None else [self._key(fn, each) for each in split]
        found = [tensor for key in self._keys for tensor in tensors_held(self._given[key])]
        with_dim = [tensor for tensor in found if -tensor.dim() <= dim < tensor.dim()]
        self.length = with_dim[0].shape[dim] if with_dim else -1
        self._tensors = [tensor for tensor in with_dim if tensor.shape[dim] == self.length]
        if not with_dim or (split is not None and len(self._tensors) < len(found)):
            raise InvalidValueError(
                f"chunked splits tensors of one size along dim {dim}, and found shapes "
                f"{[tuple(tensor.shape) for tensor in found]}. Check `dim` and `split`."
            )
        self._versions = self._current_versions()
        self.extent = max([max(each.numel(), memory_span(each)) for each in self._tensors])

    def most_items(self, limit: int) -> int:
        """The largest piece whose elements, and if possible memory offsets, stay below `limit`."""
        most = self.length
        if self.extent < limit:
            return most
        for tensor in self._tensors:
            if tensor.numel() >= limit:
                most = min(most, (limit - 1) // (tensor.numel() // self.length))
            if (span := memory_span(tensor)) >= limit and (stride := tensor.stride(self._dim)):
                item_span = span - (self.length - 1) * stride
                if item_span < limit:  # Otherwise only a packed copy of each piece will do.
                    most = min(most, 1 + (limit - 1 - item_span) // stride)
        if 0 < most < self.length:
            pieces = -(-self.length // most)
            most = -(-self.length // pieces)  # As many pieces, of more even size.
        return most

    def next_length(self, start: int, size: int) -> int:
        length = min(size, self.length - start)
        # If all pieces were as long as another axis, an output of that length would pass for one
        # with an entry per item. A piece of another length exposes it.
        is_last_of_equals = 0 < start == self.length - size and size > 1
        if is_last_of_equals and any(size in self._item_shape(each) for each in self._tensors):
            return length - 1
        return length

    def piece(self, start: int, length: int, limit: int) -> tuple[list[Any], dict[str, Any]]:
        def cut(tensor: Tensor) -> Tensor:
            if not any(tensor is each for each in self._tensors):
                return tensor
            if tensor.layout is not torch.strided:
                return tensor.narrow_copy(self._dim, start, length)
            piece = tensor.narrow(self._dim, start, length)
            return piece.contiguous() if memory_span(piece) >= limit else piece

        self._versions = self._current_versions()
        chosen = {key: self._given[key] for key in self._keys}
        given = self._given | map_tensors(chosen, cut)
        args = [value for key, value in given.items() if isinstance(key, int)]
        return args, {key: value for key, value in given.items() if isinstance(key, str)}

    def was_written(self) -> bool:
        """Whether the latest call changed its input."""
        return self._versions != self._current_versions()

    def nbytes(self) -> int:
        return sum(tensor.numel() * tensor.element_size() for tensor in self._tensors)

    def item_kind(self) -> Hashable:
        kinds = [(self._item_shape(each), each.dtype, each.device) for each in self._tensors]
        return torch.is_grad_enabled(), *kinds

    def describe_item(self) -> str:
        largest = max(self._tensors, key=Tensor.numel)
        return f"One item along dim {self._dim} of a batch of shape {tuple(largest.shape)}"

    def _item_shape(self, tensor: Tensor) -> tuple[int, ...]:
        axis = self._dim % tensor.dim()
        return *tensor.shape[:axis], *tensor.shape[axis + 1 :]

    def _current_versions(self) -> list[int]:
        return [version_of(tensor) for tensor in self._tensors if not tensor.is_inference()]

    def _key(self, fn: Function, wanted: int | str) -> int | str:
        """An argument may be named in one way and passed in the other."""
        if wanted in self._given:
            return wanted
        try:
            names = list(inspect.signature(getattr(fn, "forward", fn)).parameters)
        except ValueError:  # A built-in function.
            names = []
        other: dict[Any, Any] = dict(enumerate(names))
        other |= {name: index for index, name in enumerate(names)}
        if other.get(wanted) not in self._given:
            raise InvalidValueError(
                f"split names the argument {wanted!r}, and the call has only {list(self._given)}."
            )
        return other[wanted]


def has_large_gradient(output: object, limit: int) -> bool:
    """Whether a backward pass from `output` would meet a gradient of `limit` elements."""
    if isinstance(output, Tensor):
        return output.requires_grad and output.numel() >= limit
    return any(has_large_gradient(each, limit) for each in tensors_held(output))


def memory_span(tensor: Tensor) -> int:
    """How many elements of memory lie between the tensor's first and last, both included."""
    if tensor.layout is not torch.strided or tensor.numel() == 0:
        return 0
    if tensor.is_contiguous():
        return tensor.numel()
    return 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
