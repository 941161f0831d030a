"""Letting `vmap` through common code that it would refuse. The values computed are the same."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ppl_devices.core.threads import replaced_in_this_thread
from ppl_devices.core.torch_private import (
    DirichletFunction,
    is_batchedtensor,
    sample_dirichlet,
)

_UNINITIALISED = frozenset({torch.empty, torch.empty_like, Tensor.new_empty})
_FILLED = frozenset(
    {torch.zeros, torch.ones, torch.full, torch.eye, torch.tensor}
    | {torch.zeros_like, torch.ones_like, torch.full_like}
    | {Tensor.new_zeros, Tensor.new_ones, Tensor.new_full, Tensor.new_tensor}
)


class OwnBuffers(TorchFunctionMode):
    """Gives each draw its own new tensors, since `vmap` refuses writes to one that all share.

    Many distributions draw into one, as in `torch.empty(shape).normal_()`.

    Args:
        anchor: any batched tensor.
        filled: whether to do so for `torch.zeros` and the like too, for a model that fills one
            in. That makes every constant as large as the block, so it is the second choice.
    """

    def __init__(self, anchor: Tensor, *, filled: bool) -> None:
        super().__init__()
        self._anchor, self._filled = anchor, filled

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.new and len(args) == 2 and type(args[1]) is torch.Size:
            func = Tensor.new_empty
        result = func(*args, **(kwargs or {}))
        is_filled = self._filled and func in _FILLED and result.is_floating_point()
        if not (is_filled or func in _UNINITIALISED) or is_batchedtensor(result):
            return result
        own = self._anchor.new_empty(result.shape, dtype=result.dtype, device=result.device)
        return own.copy_(result) if is_filled else own


def batchable_dirichlet() -> AbstractContextManager[None]:
    """torch draws `Beta` and `Dirichlet` through an autograd function that has no `vmap` rule."""
    return replaced_in_this_thread(DirichletFunction, "apply", sample_dirichlet)
