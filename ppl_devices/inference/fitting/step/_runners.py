"""Running a block of steps. A block ends at the first step whose loss is not finite."""

import contextlib
import ctypes
import math
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from ppl_devices.compiler.backends.capture import capture
from ppl_devices.compiler.backends.protocol import Executable
from ppl_devices.core.placement import CPU
from ppl_devices.core.staging import copy_into

BatchTensors = Sequence[Sequence[Tensor]]


class StepRunner(Protocol):
    """Holds the flat state while it takes steps.

    Attributes:
        state: the caller fills it, and `run` leaves it at the last step kept.
        previous: the groups' values one step before that.
    """

    state: list[Tensor]
    previous: list[Tensor]

    def run(self, feeds: Sequence[Tensor], batches: BatchTensors) -> list[float]:
        """The losses of the steps kept. Step i takes row i of each feed, and batch i if any.

        A step that raises an error is not kept: stock SVI will say more clearly what is wrong.
        """


class NativeRunner:
    """For the CPU. Between two runs of the compiled step, Python only copies memory."""

    def __init__(self, step: Executable, group_count: int) -> None:
        self._step = step
        self._loss, *new = step.outputs
        self.state, self._fed = list(step.inputs[: len(new)]), step.inputs[len(new) :]
        self.previous = [torch.empty_like(value) for value in self.state[:group_count]]
        pairs = [*zip(self.previous, self.state, strict=False), *zip(self.state, new, strict=True)]
        self._commits = [(_memory(target), _memory(source)) for target, source in pairs]

    def run(self, feeds: Sequence[Tensor], batches: BatchTensors) -> list[float]:
        pairs = zip(self._fed, feeds, strict=False)
        rows = [(_memory(held), _memory(feed), held.nbytes) for held, feed in pairs]
        batch_inputs = self._fed[len(feeds) :]
        run, loss, commits = self._step.run, self._loss.numpy().item, self._commits
        losses: list[float] = []
        with contextlib.suppress(RuntimeError, IndexError):
            for step in range(len(feeds[0])):
                for target, source, size in rows:
                    target[:] = source[step * size : (step + 1) * size]
                if batch_inputs:
                    for held, tensor in zip(batch_inputs, batches[step], strict=True):
                        held.copy_(tensor)
                run()
                if not math.isfinite(value := loss()):
                    break
                for target, source in commits:
                    target[:] = source
                losses.append(value)
        return losses


def _memory(tensor: Tensor) -> memoryview:
    """The bytes of a contiguous tensor, which the caller keeps alive."""
    assert tensor.is_contiguous()
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


class GraphRunner:
    """For any device. The host reads nothing until the block ends.

    After a bad step the later ones still run, but change nothing.
    """

    def __init__(self, step: Executable, loss: Tensor, group_count: int, state_count: int) -> None:
        self.state = state = list(step.inputs[:state_count])
        self._fed = step.inputs[state_count:]
        self.previous = previous = [value.clone() for value in state[:group_count]]
        self._loss = last_loss = loss.clone()

        def advance() -> None:
            step.run()
            loss, *new = step.outputs
            last_loss.mul_(0).add_(loss)  # Once NaN, always NaN.
            is_kept = last_loss * 0 == 0
            for old, value in (*zip(previous, state, strict=False), *zip(state, new, strict=True)):
                torch.where(is_kept, value, old, out=old)

        self._advance = advance

    def capture(self, is_right: Callable[[StepRunner], bool]) -> bool:
        """Launch each step as one CUDA graph from now on, if that passes the test."""
        plain = self._advance
        with torch.no_grad():
            self._advance = capture(plain, self._loss.device) or plain
        if self._advance is not plain and not is_right(self):
            self._advance = plain
        return self._advance is not plain

    def run(self, feeds: Sequence[Tensor], batches: BatchTensors) -> list[float]:
        losses = self._loss.zero_().new_full((len(feeds[0]),), torch.nan)
        with contextlib.suppress(RuntimeError, IndexError):
            for step, (loss, *rows) in enumerate(zip(losses, *feeds, strict=True)):
                given = [*rows, *(batches[step] if batches else ())]
                for held, tensor in zip(self._fed, given, strict=True):
                    copy_into(held, tensor, non_blocking=held.is_cuda)
                self._advance()
                loss.copy_(self._loss)
        return [loss for loss in losses.to(CPU).tolist() if math.isfinite(loss)]
