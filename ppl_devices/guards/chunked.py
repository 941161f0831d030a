"""`chunked`: calls a function on pieces of a batch that is too large for it."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from ppl_devices.core.errors import InvalidValueError, PplDevicesError, warn
from ppl_devices.core.memory import OutOfMemoryError, is_index_overflow, is_out_of_memory
from ppl_devices.core.operations import Function, FunctionMode, Operation
from ppl_devices.core.options import RunOptions
from ppl_devices.guards._joiner import Joiner
from ppl_devices.guards._recompute import recomputed
from ppl_devices.guards.pieces import SplitBatch, has_large_gradient
from ppl_devices.transfer.walk import tensors_held

_REMEMBERED_SHAPES = 256
# A piece's backward pass holds all its activations and their gradients, and cannot be retried.
_ROOM_FOR_BACKWARD = 4


class IndexWidthError(PplDevicesError, RuntimeError):
    """One item of a batch is too large for a kernel's 32-bit indices."""


class _OutputTooLarge(RuntimeError):
    """The forward pass worked, but the backward pass would have to index its output."""


class Chunker:
    """The guard that calls a function on pieces of its batch, as large as will work."""

    def __init__(
        self,
        dim: int,
        split: Sequence[int | str] | None,
        out_dim: int | None,
        max_elements: int,
        options: RunOptions,
    ) -> None:
        out_dim = dim if out_dim is None else out_dim
        for name, value in (("dim", dim), ("out_dim", out_dim), ("max_elements", max_elements)):
            if type(value) is not int or (name == "max_elements" and value < 2):
                wanted = "an integer above 1" if name == "max_elements" else "an integer"
                raise InvalidValueError(f"{name} must be {wanted}; found {value!r}.")
        names = [split] if isinstance(split, int | str) else split
        if names is not None and not (
            isinstance(names, Sequence) and names and all(type(x) in (int, str) for x in names)
        ):
            raise InvalidValueError(
                f'split lists arguments by position or name, such as (0, "mask"); found {split!r}.'
            )
        self._dim, self._split, self._out_dim = dim, names, out_dim
        self._max_elements = max_elements
        self._device, self._memory_limit = options.placement.device, options.memory_limit
        # For each kind of item: the size that worked, and whether memory was what it saved.
        self._worked: dict[Hashable, tuple[int, bool]] = {}

    def __call__(self, fn: Function, /, *args: object, **kwargs: object) -> Any:
        batch = SplitBatch(fn, args, kwargs, self._dim, self._split)
        size, saves_memory = self._first_size(batch)
        joiner, has_failed, ran_out_of_memory = None, False, False
        while joiner is None or joiner.done < batch.length:
            start = 0 if joiner is None else joiner.done
            length = batch.next_length(start, size)
            try:
                if length == batch.length and batch.extent < self._max_elements:
                    return self._checked(fn(*args, **kwargs), length)
                joiner = joiner or Joiner(batch.length, self._out_dim)
                output = self._call_piece(fn, batch, start, length, saves_memory)
            except (RuntimeError, MemoryError) as error:
                ran_out_of_memory = is_out_of_memory(error)
                overflowed = isinstance(error, _OutputTooLarge) or is_index_overflow(error)
                if not (ran_out_of_memory or overflowed):
                    raise
                self._check_retry(batch, length, error)
                size, has_failed = (length + 1) // 2, True
                saves_memory |= ran_out_of_memory
                continue
            if ran_out_of_memory and length > 1 and has_large_gradient(output, 0):
                size = max(1, length // _ROOM_FOR_BACKWARD)
            else:
                joiner.add(output, length)
            ran_out_of_memory, output = False, None
        if has_failed:
            if len(self._worked) >= _REMEMBERED_SHAPES:
                self._worked.clear()
            self._worked[batch.item_kind()] = size, saves_memory
        return joiner.result()

    def _first_size(self, batch: SplitBatch) -> tuple[int, bool]:
        size, saves_memory = batch.most_items(self._max_elements), False
        if size == 0 < batch.length:
            raise IndexWidthError(
                f"{batch.describe_item()} reaches {self._max_elements:,} elements on its own. "
                "Split along another dim, or make the items smaller."
            )
        if self._memory_limit is not None and batch.nbytes() > self._memory_limit:
            fitting = self._memory_limit * batch.length // batch.nbytes()
            size, saves_memory = min(size, max(1, fitting)), True
        if self._worked and (worked := self._worked.get(batch.item_kind())):
            size, saves_memory = min(size, worked[0]), saves_memory or worked[1]
        return size, saves_memory

    def _call_piece(
        self, fn: Function, batch: SplitBatch, start: int, length: int, saves_memory: bool
    ) -> Any:
        args, kwargs = batch.piece(start, length, self._max_elements)
        call = functools.partial(fn, *args, **kwargs)
        with _BatchStatistics() as statistics:
            if saves_memory and torch.is_grad_enabled():
                # Autograd would keep every piece's activations, and no memory would be saved.
                output = recomputed(call, tensors_held([args, kwargs]), self._device)
            else:
                output = call()
        if statistics.were_used and start == 0 and length < batch.length:
            warn(
                "chunked split a batch that batch normalisation sees in training mode. Each piece "
                "is normalised by its own statistics, so the result differs from the unsplit "
                "call's. Call .eval() on the layer, or use GroupNorm or LayerNorm."
            )
        return self._checked(output, length)

    def _checked(self, output: object, length: int) -> Any:
        if length > 1 and has_large_gradient(output, self._max_elements):
            raise _OutputTooLarge
        return output

    def _check_retry(self, batch: SplitBatch, length: int, error: BaseException) -> None:
        kind = OutOfMemoryError if is_out_of_memory(error) else IndexWidthError
        if length <= 1:
            raise kind(
                f"{batch.describe_item()} is too large on its own, and cannot be split further. "
                f"Split along another dim, or make the items smaller. torch said: {error}"
            ) from error
        if batch.was_written():
            raise kind(
                "The function changed its input in place before it failed, so calling it again on "
                "smaller pieces would apply that change twice. Use operations that are not in "
                f"place, or pass a smaller max_elements. torch said: {error}"
            ) from error


_Chunker = Chunker  # Its name in pickles of earlier releases.


class _BatchStatistics(FunctionMode):
    """Notices batch normalisation by the batch's own statistics, wherever the layer is held."""

    were_used = False

    def run(self, op: Operation) -> object:
        if op.function in (F.batch_norm, torch.batch_norm):
            self.were_used |= bool(op.args[5] if len(op.args) > 5 else op.kwargs.get("training"))
        return op.run()
