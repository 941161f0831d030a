"""Measuring the memory that a draw takes."""

import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ppl_devices.core.torch_private import get_unwrapped, is_batchedtensor


class Meter(TorchFunctionMode):
    """Under `vmap`, weighs the tensors that grow with the block; what all draws share is free.

    Attributes:
        peak: the most bytes that were alive at once.
        largest: the bytes of the largest tensor.
    """

    def __init__(self) -> None:
        super().__init__()
        self.peak = self.largest = 1
        self._alive: dict[int, int] = {}
        self._total = 0
        self._watches: list[weakref.ref[Any]] = []  # Unlike finalizers, they end with the meter.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for each in result if isinstance(result, tuple | list) else (result,):
            if isinstance(each, Tensor) and is_batchedtensor(each):
                self.weigh(each)
        return result

    def weigh(self, tensor: Tensor) -> None:
        while is_batchedtensor(tensor):
            tensor = get_unwrapped(tensor)
        if tensor.layout is not torch.strided:
            return
        storage = tensor.untyped_storage()
        if id(storage) not in self._alive:
            # A slice of the posterior has the storage of all its draws.
            nbytes = self._alive[id(storage)] = min(storage.nbytes(), tensor.nbytes)
            release = partial(_release, weakref.ref(self), id(storage))
            self._watches.append(weakref.ref(storage, release))
            self._total += nbytes
            self.peak, self.largest = max(self.peak, self._total), max(self.largest, nbytes)


def _release(owner: "weakref.ref[Meter]", key: int, _: Any) -> None:
    if (meter := owner()) is not None:
        meter._total -= meter._alive.pop(key)
