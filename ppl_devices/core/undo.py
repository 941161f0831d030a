"""Putting tables, attributes and tensors back as they were."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from ppl_devices.core.placement import CPU
from ppl_devices.core.torch_private import DisableTorchFunction


def remember(undo: ExitStack, *tables: dict[Any, Any]) -> None:
    """When `undo` unwinds, each table gets back the entries that it has now."""
    for table in tables:
        undo.callback(table.update, dict(table))
        undo.callback(table.clear)


def remember_attributes(undo: ExitStack, *objects: object) -> None:
    """Likewise for the attributes of objects, and for the entries of those that are dicts."""
    for attributes in map(vars, objects):
        remember(undo, attributes, *(x for x in attributes.values() if isinstance(x, dict)))


def remember_values(undo: ExitStack, *tensors: Tensor) -> None:
    """Likewise for the values of tensors, which are put back in place if they have changed."""
    for tensor in tensors:
        undo.callback(_put_back, tensor, tensor.detach().to(CPU, copy=True))


def _put_back(tensor: Tensor, saved: Tensor) -> None:
    with DisableTorchFunction(), torch.no_grad():
        if tensor.layout is not torch.strided or not torch.equal(tensor.to(CPU), saved):
            tensor.copy_(saved)
