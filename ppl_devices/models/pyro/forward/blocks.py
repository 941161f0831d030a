"""Applying a function of one draw to many draws: in blocks under `vmap`, or else one by one."""

import gc
import warnings
from collections.abc import Callable, Mapping
from contextlib import nullcontext

import torch
from torch import Tensor

from ppl_devices.core.available import room_on
from ppl_devices.core.errors import InvalidValueError
from ppl_devices.core.memory import OutOfMemoryError, is_out_of_memory
from ppl_devices.core.placement import CPU
from ppl_devices.core.random import (
    host_states,
    next_seed,
    private_randomness,
    seeded,
    started_devices,
)
from ppl_devices.core.staging import placed_on
from ppl_devices.core.tolerances import same_when_batched
from ppl_devices.models.forward import Draws, DrawStream, Key
from ppl_devices.models.pyro.forward._batchable import OwnBuffers, batchable_dirichlet
from ppl_devices.models.pyro.forward._noise import KeyedNoise
from ppl_devices.models.pyro.forward.meter import Meter

# On the CPU, a block that stays near the cache is fastest. A GPU wants few launches.
_BEST_BYTES_ON_HOST, _BEST_BYTES_ON_DEVICE = 2**24, 2**30
_LARGEST_BLOCK = 4096
_HEADROOM = 2  # for what the meter cannot see: a kernel's temporaries, and the copy to the host
# A grain is a group of draws with a random stream of its own. It is large enough to hide the cost
# of seeding, and small enough to fit in any block.
_GRAIN_BYTES, _LARGEST_GRAIN = 2**15, 128
_REPEATS = 2
_TOO_LARGE = "Pass fewer rows at a time, raise memory_limit, or use another device."


def draw_at(draws: Draws, index: int | slice) -> dict[str, Tensor]:
    return {name: value[index] for name, value in draws.items()}


def spread(count: int) -> list[int]:
    """The draws at which checks are made."""
    return sorted({0, count // 2, count - 1})


class Blocks(DrawStream[Key]):
    """`fn` at each of `count` draws, which lie along the first axis.

    A batched result is gathered only if it equals the one-draw run at several draws. That cannot
    be asked of a random function, which is given a `seed`, and is batched if all its randomness is
    torch's.
    """

    def __init__(
        self,
        fn: Callable[[Draws], Mapping[Key, Tensor]],
        draws: Draws,
        count: int,
        device: torch.device,
        memory_limit: int | None = None,
        *,
        seed: int | None = None,
    ) -> None:
        self.count, self.device, self.memory_limit = count, device, memory_limit
        self._fn, self._draws, self._random = fn, draws, seed is not None
        self._seed = next_seed() if seed is None else seed
        self._size = 0  # draws in a block; 0 is one by one, without vmap
        self._grain, self._fills_in = 1, False
        before = host_states()
        with private_randomness(started_devices(), self._seed):
            self.first = self._single(0)
        is_batchable = host_states() == before and count > 1 and self.first
        if is_batchable and (not self._random or self._repeats_itself()):
            with seeded(self._seed):
                self._plan()

    def run(self, consume: Callable[[slice, dict[Key, Tensor]], None]) -> None:
        with seeded(self._seed):
            start = 0
            while self._size and start < self.count:
                rows = range(start, min(start + self._size, self.count))
                if (values := self._attempt(rows)) is not None:
                    consume(slice(start, rows.stop), self._checked(values, rows))
                    start, values = rows.stop, None
            if start:
                self._single(0)  # Replaces any batched tensor that the model has kept.
        with seeded(self._seed):
            for index in range(start, self.count):
                values = {key: value[None] for key, value in self._single(index).items()}
                consume(slice(index, index + 1), self._checked(values, range(index, index + 1)))

    def gather(self, remedy: str) -> dict[Key, Tensor]:
        was_batched = self._size > 0
        results = super().gather(remedy)
        if was_batched and not self._random and not self._is_confirmed(results):
            self._size = 0
            del results
            return super().gather(remedy)
        return results

    def _is_confirmed(self, results: Mapping[Key, Tensor]) -> bool:
        return all(
            same_when_batched(value, results[key][index])
            for index in spread(self.count)
            for key, value in self._single(index).items()
        )

    def _repeats_itself(self) -> bool:
        """Noise from a generator of the model's own would be shared by a whole block."""
        for _ in range(_REPEATS):
            with private_randomness(started_devices(), self._seed):
                again = self._single(0)
            if not all(same_when_batched(again[key], value) for key, value in self.first.items()):
                return False
        return True

    def _plan(self) -> None:
        meter = self._weighed()
        if meter is None:
            self._fills_in = True
            meter = self._weighed()
        if meter is None:
            return
        room = room_on(self.device, self.memory_limit)
        room.require(meter.peak, "One draw of the model", _TOO_LARGE)
        self._grain = max(1, min(_GRAIN_BYTES // meter.largest, _LARGEST_GRAIN))
        best = _BEST_BYTES_ON_HOST if self.device == CPU else _BEST_BYTES_ON_DEVICE
        wanted = min(max(best // meter.peak, self._grain), _LARGEST_BLOCK)
        self._resize(max(1, int(min(wanted, room.nbytes / (_HEADROOM * meter.peak)))))

    def _weighed(self) -> Meter | None:
        with Meter() as meter:
            return None if self._attempt(range(1)) is None else meter

    def _resize(self, size: int) -> None:
        self._size = size - size % self._grain if size > self._grain else size

    def _attempt(self, rows: range) -> dict[Key, Tensor] | None:
        """One block. If that fails, the size is lowered for the next attempt."""
        try:
            return self._batched(rows)
        except Exception as error:
            # Branches on values, `.item()`, NumPy and some sparse products all end up here. An
            # error of the model's own comes again in the loop.
            is_full = is_out_of_memory(error)
        self._resize(len(rows) // 2 if is_full else 0)
        if is_full:
            gc.collect(1)  # The failed run's tensors may be held by a cycle through its frames.
        return None

    def _batched(self, rows: range) -> dict[Key, Tensor]:
        def one(anchor: Tensor, draw: Draws) -> dict[Key, Tensor]:
            with OwnBuffers(anchor, filled=self._fills_in), batchable_dirichlet():
                return dict(self._fn(draw))

        batched = torch.vmap(one, randomness="different")
        block = draw_at(self._draws, slice(rows.start, rows.stop))
        block = {name: placed_on(value, self.device) for name, value in block.items()}
        noise = KeyedNoise(self._seed, rows, self.count, self._grain) if self._random else None
        with warnings.catch_warnings(), noise or nullcontext():
            # Torch warns of its own slow batching rules, and `binomial`'s rule of a resize.
            warnings.filterwarnings("ignore", message=".*(performance drop|was resized)")
            # The first argument tells vmap the block's size when there are no draws to read.
            values = batched(torch.empty(len(rows), device=CPU), block)
        return {key: placed_on(value, CPU) for key, value in values.items()}

    def _single(self, index: int) -> dict[Key, Tensor]:
        try:
            values = self._fn(draw_at(self._draws, index))
            return {key: placed_on(value, CPU) for key, value in values.items()}
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise does_not_fit(self.device, error) from error.with_traceback(None)

    def _checked(self, values: dict[Key, Tensor], rows: range) -> dict[Key, Tensor]:
        for key, first in self.first.items():
            if values[key].shape[1:] != first.shape:
                name = key[-1] if isinstance(key, tuple) else key
                raise InvalidValueError(
                    f'"{name}" has shape {tuple(first.shape)} at the first draw and '
                    f"{tuple(values[key].shape[1:])} at draw {rows.start}; it must have one "
                    "shape. Pad it."
                )
        return values


def does_not_fit(device: torch.device, error: BaseException) -> OutOfMemoryError:
    return OutOfMemoryError(
        f"{device} ran out of memory for a single draw of the model. {_TOO_LARGE} It said: {error}"
    )


def map_draws(
    fn: Callable[[Draws], Mapping[Key, Tensor]],
    draws: Draws,
    count: int,
    device: torch.device,
    memory_limit: int | None = None,
    *,
    seed: int | None = None,
) -> dict[Key, Tensor]:
    """`Blocks`, gathered."""
    blocks = Blocks(fn, draws, count, device, memory_limit, seed=seed)
    return blocks.gather("Use fewer draws, or export with log_likelihood=False.")
