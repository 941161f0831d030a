"""Joining the outputs of a call's pieces into the output of the whole batch."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from ppl_devices.core.errors import InvalidValueError
from ppl_devices.core.memory import explaining_out_of_memory
from ppl_devices.transfer.rewrite import replace_tensors
from ppl_devices.transfer.walk import Walk


class Joiner:
    """Gathers the pieces' outputs into the output of the whole batch."""

    def __init__(self, length: int, dim: int) -> None:
        self._length, self._dim = length, dim
        self._first: Walk | None = None
        # For each tensor of the output: the whole, filled as pieces come, or a list of the pieces.
        self._joined: list[Any] = []
        self.done = 0

    def add(self, output: object, length: int) -> None:
        walk = Walk((output,), shallow=True)
        if any(hasattr(type(node.value), "batch_shape") for node in walk.others):
            raise InvalidValueError(
                "The pieces gave distributions, which cannot be joined. Return their parameters."
            )
        if self._first is None:
            self._first = walk
            self._joined = [None] * len(walk.tensors)
        elif _skeleton(walk) != _skeleton(self._first):
            raise InvalidValueError(
                "The pieces gave outputs that differ in more than their tensors, so they cannot be "
                "joined. Return tensors, in containers of a fixed structure."
            )
        for index, (node, first) in enumerate(zip(walk.tensors, self._first.tensors, strict=True)):
            tensor = node.value
            if self._item_shape(tensor, length) != self._item_shape(first.value, None):
                raise InvalidValueError(
                    f"output{node.path()[3:]} has shape {tuple(tensor.shape)} for a piece of "
                    f"{length}, so it has no entry of fixed shape for each item along dim "
                    f"{self._dim}. Reduce over the batch after the call, or set out_dim."
                )
            with self._needing_room():
                self._joined[index] = self._with_piece(self._joined[index], tensor)
        self.done += length

    def result(self) -> Any:
        assert self._first is not None
        with self._needing_room():
            wholes = {
                id(node.value): torch.cat(whole, self._dim) if isinstance(whole, list) else whole
                for node, whole in zip(self._first.tensors, self._joined, strict=True)
            }
        return replace_tensors(self._first, lambda tensor: wholes[id(tensor)])[0]

    def _item_shape(self, tensor: Tensor, length: int | None) -> object:
        if not -tensor.dim() <= self._dim < tensor.dim():
            return object()
        shape = list(tensor.shape)
        return shape if length in (shape.pop(self._dim), None) else object()

    def _with_piece(self, whole: Any, piece: Tensor) -> Any:
        if whole is None:
            shape = list(piece.shape)
            shape[self._dim] = self._length
            # Filling in place halves the memory, but autograd would copy the whole for each piece.
            keeps_pieces = piece.requires_grad or piece.layout is not torch.strided
            whole = [] if keeps_pieces else piece.new_empty(shape)
        if isinstance(whole, list):
            return [*whole, piece]
        whole.narrow(self._dim, self.done, piece.shape[self._dim]).copy_(piece)
        return whole

    def _needing_room(self) -> AbstractContextManager[None]:
        return explaining_out_of_memory(
            f"The pieces fit, but the output for all {self._length:,} items does not. Have the "
            "function return less, or return it on the CPU."
        )


def _skeleton(walk: Walk) -> list[Any]:
    """All of an output but its tensors' values. Opaque objects count by identity."""
    places = {key: index for index, key in enumerate(walk.nodes)}

    def entry(part: object) -> Any:
        node = walk.nodes.get(id(part))
        if node is None:
            return (
                part if isinstance(part, int | float | str | torch.Size | torch.dtype) else id(part)
            )
        is_opaque = not node.parts and not node.adapter.transparent and not torch.is_tensor(part)
        return id(part) if is_opaque else ("part", places[id(part)])

    return [(type(n.value), list(n.keys), [entry(part) for part in n.parts]) for n in walk.others]
