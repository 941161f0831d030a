"""Where each variable of a model lies in the flat tensor."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

# A flat tensor, or its pieces by name, so that autograd can follow only some of them.
Point = Tensor | Mapping[str, Tensor]


class Block(NamedTuple):
    """One variable's unconstrained coordinates."""

    name: str
    shape: tuple[int, ...]
    constrained: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Layout:
    """Blocks, end to end."""

    def __init__(self, blocks: Iterable[Block]) -> None:
        self.blocks = tuple(blocks)
        self.shapes = {block.name: block.shape for block in self.blocks}
        self.slices: dict[str, slice] = {}
        self.size = 0
        for block in self.blocks:
            self.slices[block.name] = slice(self.size, self.size + block.size)
            self.size += block.size

    def split(self, flat: Point) -> dict[str, Tensor]:
        """Views of `flat` by name. Leading dimensions are kept."""
        if not isinstance(flat, Tensor):
            return {block.name: flat[block.name] for block in self.blocks}
        # The gradient of one split is one concatenation; that of each slice is a full vector.
        pieces = flat.split([b.size for b in self.blocks], -1) if len(self.blocks) != 1 else [flat]
        return {
            block.name: piece.reshape((*flat.shape[:-1], *block.shape))
            for block, piece in zip(self.blocks, pieces, strict=True)
        }

    def join(self, pieces: Mapping[str, Tensor]) -> Tensor:
        return torch.cat([pieces[block.name].reshape(-1) for block in self.blocks])

    def names_where(self, mask: Tensor) -> tuple[str, ...]:
        """The variables that have a true coordinate in the flat `mask`."""
        return tuple(name for name, part in self.slices.items() if mask[part].any())
