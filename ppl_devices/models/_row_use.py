"""Finding, from gradients alone, the latents that have an entry for each row of the data."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import Node

from ppl_devices.core.autograd import nodes_behind
from ppl_devices.core.torch_private import SAVED_INDICES, tree_leaves

_ROWS_PROBED = 5

Shapes = Mapping[str, Sequence[int]]
Gradients = Callable[[Tensor], Mapping[str, Tensor]]


def latents_by_row(
    log_probs: Tensor, rows: int, shapes: Shapes, gradients: Gradients
) -> dict[str, bool]:
    """For each such latent, whether rows reach it only through an index, like a group's effect.

    `gradients` differentiates a term by each latent in `shapes`, and keeps the graph.
    """
    if not (names := _used_by_row(log_probs, rows, shapes, gradients)):
        return {}
    _block_lookups(log_probs, rows)
    direct = _used_by_row(log_probs, rows, shapes, gradients)
    return {name: name not in direct for name in names}


def _used_by_row(log_probs: Tensor, rows: int, shapes: Shapes, gradients: Gradients) -> list[str]:
    """The latents of which row i uses entry i and no later one: noise by row, or a walk's steps."""
    if rows < 2 or rows not in log_probs.shape or not log_probs.requires_grad:
        return []
    hits = {
        (k, axis): 0 for k, shape in shapes.items() for axis, n in enumerate(shape) if n == rows
    }
    for row in {step * (rows - 1) // (_ROWS_PROBED - 1) for step in range(_ROWS_PROBED)}:
        found = gradients(log_probs.select(log_probs.shape.index(rows), row).sum()) if hits else {}
        for name, axis in list(hits):
            is_used = found[name].cpu().nan_to_num() != 0
            used = is_used.movedim(axis, 0).reshape(rows, -1).any(1).nonzero()
            if len(used) and int(used[-1]) != row:
                del hits[name, axis]
            else:
                hits[name, axis] += len(used) > 0
    return [name for (name, _), count in hits.items() if count >= 2]


def _block_lookups(output: Tensor, rows: int) -> None:
    """From now on, no gradient of `output` passes an `effect[group]` with groups 0, 1, 2, ..."""
    for node in nodes_behind([output]):
        if _is_lookup(node, rows):
            node.register_prehook(lambda gradients: tuple(map(torch.zeros_like, gradients)))


def _is_lookup(node: Node, rows: int) -> bool:
    """Whether it indexes by 0, 1, 2, ... alone, unlike a mask or a categorical's `log_prob`."""
    if node.name() not in SAVED_INDICES:
        return False
    saved = tree_leaves(getattr(node, SAVED_INDICES[node.name()]))
    indices = [index for index in saved if index is not None]
    return len(indices) == 1 and indices[0].tolist() == list(range(rows))
