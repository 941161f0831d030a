"""The generalised U-turn criterion, for a tree that grows one leaf at a time.

Leaves are numbered in the order they were made, from 0 for the starting point. A span of leaves has
turned if its summed momentum points against the momentum at either end. As in Stan, each subtree
is tested whole, and each of its halves is tested with the nearest leaf of the other half. Without
those two, a well-scaled Gaussian can complete an orbit unnoticed.

The tests need only the first leaf of each unfinished subtree. Leaf n is kept in row popcount(n) of
a stack, where it stays for as long as it is needed. Row 0 is the far end of the trajectory.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Checkpoints(NamedTuple):
    """The stack, each field (chain, row, dimension)."""

    momentum: Tensor
    sum_before: Tensor  # of the momenta of all earlier leaves
    momentum_before: Tensor  # of the adjacent earlier leaf


def leaf_plan(max_depth: int, device: torch.device) -> Tensor:
    """For each leaf, its own row and the lowest row that it is tested against: (leaf, 2)."""
    leaf = torch.arange(2**max_depth, device=device)
    row, trailing_ones = torch.zeros_like(leaf), torch.zeros_like(leaf)
    for bit in range(max_depth):
        row += (leaf >> bit) & 1
        trailing_ones += (leaf + 1) % (2 << bit) == 0
    # An odd leaf ends one subtree for each trailing one. An even leaf begins a second half.
    return torch.stack([row, row - trailing_ones.clamp(min=1)], dim=1)


def find_turns(
    stack: Checkpoints, row: Tensor, lowest: Tensor, momentum: Tensor, momentum_sum: Tensor
) -> tuple[Tensor, Tensor]:
    """Test the spans that end at a new leaf, whose momentum `momentum_sum` includes.

    Returns whether the new subtree has turned within itself, which discards it, and whether the
    whole trajectory has, which ends it once the subtree is complete.
    """
    rows = torch.arange(stack.momentum.shape[1], device=row.device)
    row, lowest, momentum = row[:, None], lowest[:, None], momentum[:, None]
    span = momentum_sum[:, None] - stack.sum_before
    turned = _has_turned(span, stack.momentum, momentum) & (rows >= lowest)
    widened = _has_turned(span + stack.momentum_before, stack.momentum_before, momentum)
    widened = widened & (rows > lowest)
    live = rows < row
    inside = ((turned & (rows > 0)) | (widened & (rows > 1))) & live
    return inside.any(dim=1), ((turned | widened) & live).any(dim=1)


def _has_turned(span: Tensor, first: Tensor, last: Tensor) -> Tensor:
    return torch.minimum((span * first).sum(-1), (span * last).sum(-1)) <= 0
