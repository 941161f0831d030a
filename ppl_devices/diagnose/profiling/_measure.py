"""The time and the memory that a piece of work takes, on any device."""

from collections.abc import Callable, Iterable
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from ppl_devices.core.operations import Operation, OperatorMode, tensors_in
from ppl_devices.core.placement import CPU
from ppl_devices.models.pyro.forward.meter import Meter
from ppl_devices.transfer.captured import dense_parts

_BATCHES = 5


def seconds_for(repeat: Callable[[int], object], device: torch.device, budget: float) -> float:
    """The time of one repetition, in the fastest of a few batches that take about `budget`."""
    count, best, end = 1, float("inf"), perf_counter() + budget
    while True:
        _wait_for(device)
        start = perf_counter()
        repeat(count)
        _wait_for(device)
        now = perf_counter()
        best = min(best, max(now - start, 1e-9) / count)
        if now + best > end:
            return best
        # A first call is mostly overhead, so the batches grow as the estimate falls.
        count = max(1, int(budget / _BATCHES / best))


def peak_bytes(work: Callable[[], object], device: torch.device, held: Iterable[Tensor]) -> int:
    """The most that `held` and the tensors that `work` reads and makes take on `device`.

    The CPU keeps no count, and reading an accelerator's peak would mean resetting the user's.
    """
    watcher = _OperatorMeter(device)
    watcher.weigh(held)
    with watcher:
        work()
    return watcher.meter.peak


def _wait_for(device: torch.device) -> None:
    if device != CPU:
        torch.accelerator.synchronize(device)


class _OperatorMeter(OperatorMode):
    """Weighs what each operator reads and makes on one device."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device, self.meter = device, Meter()

    def weigh(self, values: Iterable[Any]) -> None:
        for tensor in tensors_in(values):
            if tensor.device == self._device:
                for part in dense_parts(tensor):
                    self.meter.weigh(part)

    def run(self, op: Operation) -> object:
        result = op.run()
        self.weigh((op.args, result))
        return result
