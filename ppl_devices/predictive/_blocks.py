"""Applying a function of one draw to many draws: in blocks under `vmap`, or else one by one."""

import warnings
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ppl_devices.core._errors import InvalidValueError
from ppl_devices.core._memory import is_out_of_memory
from ppl_devices.predictive._isolation import next_seed, torch_seeded

Key = TypeVar("Key", bound=Hashable)
Draws = Mapping[str, Tensor]

# The size of a block's largest intermediate. A model keeps several such alive at once.
_BLOCK_BYTES = 16 * 2**20
_LARGEST_BLOCK = 1024


def draw_at(draws: Draws, index: int | slice) -> dict[str, Tensor]:
    return {name: value[index] for name, value in draws.items()}


def spread(count: int) -> list[int]:
    """The draws at which checks are made."""
    return sorted({0, count // 2, count - 1})


def agree(first: Tensor, second: Tensor) -> bool:
    """Whether two results differ by no more than the order of a sum can explain."""
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    first, second = first.cpu(), second.cpu()
    if not first.is_floating_point() or first.numel() == 0:
        return torch.equal(first, second)
    tolerance = torch.finfo(first.dtype).eps ** 0.55
    typical = float(first.abs().nan_to_num(0.0, 0.0).median())
    return torch.allclose(first, second, tolerance, tolerance * typical, equal_nan=True)


def map_draws(
    fn: Callable[[Draws], Mapping[Key, Tensor]],
    draws: Draws,
    count: int,
    device: torch.device,
    *,
    random: bool = False,
    batch: bool = True,
) -> dict[Key, Tensor]:
    """`fn` at each of `count` draws, which lie along the first axis; gathered on the CPU.

    A batched result is kept only if it equals the one-draw run at several draws. That cannot be
    asked of a `random` function, which is batched if all its randomness is torch's.
    """
    seed = next_seed()
    with torch_seeded(seed), _LargestTensor() as largest:
        first = fn(draw_at(draws, 0))
    results = {
        key: torch.empty((count, *value.shape), dtype=value.dtype, device="cpu")
        for key, value in first.items()
    }
    if not results:
        return results
    if random and batch:
        with torch_seeded(seed):
            again = fn(draw_at(draws, 0))
        batch = all(agree(again[key], value) for key, value in first.items())

    block = min(_BLOCK_BYTES // largest.nbytes, _LARGEST_BLOCK, count)
    if batch and block > 1 and _fill_in_blocks(results, fn, draws, count, device, block):
        # Coming last, these runs also replace any batched tensor that the model has kept.
        singles = {index: fn(draw_at(draws, index)) for index in spread(count)}
        if random or all(
            agree(value, results[key][index])
            for index, single in singles.items()
            for key, value in single.items()
        ):
            return results
    for index in range(count):
        _store(results, index, fn(draw_at(draws, index)))
    return results


def _fill_in_blocks(
    results: dict[Key, Tensor],
    fn: Callable[[Draws], Mapping[Key, Tensor]],
    draws: Draws,
    count: int,
    device: torch.device,
    block: int,
) -> bool:
    batched = torch.vmap(lambda _, draw: dict(fn(draw)), randomness="different")
    start = 0
    while start < count:
        rows = slice(start, min(start + block, count))
        try:
            with warnings.catch_warnings():
                # Remarks on torch's own batching rules; the second comes from `binomial`'s.
                warnings.filterwarnings("ignore", message=".*(performance drop|was resized)")
                values = {name: value.to(device) for name, value in draw_at(draws, rows).items()}
                # The first argument tells vmap the block's size when there are no draws to read.
                _store(results, rows, batched(torch.empty(rows.stop - start), values))
        except Exception as error:
            # Branches on values, `.item()`, NumPy and some sparse products all end up here. An
            # error of the model's own comes again in the loop.
            if not is_out_of_memory(error) or block < 4:
                return False
            block //= 2
        else:
            start = rows.stop
    return True


def _store(results: dict[Key, Tensor], rows: int | slice, values: Mapping[Key, Tensor]) -> None:
    for key, result in results.items():
        if values[key].shape != result[rows].shape:
            name = key[-1] if isinstance(key, tuple) else key
            raise InvalidValueError(
                f'"{name}" has shape {tuple(result.shape[1:])} at the first draw and '
                f"{tuple(values[key].shape)} at draw {rows}; it must have one shape. Pad it."
            )
        result[rows] = values[key].cpu()


class _LargestTensor(TorchFunctionMode):
    """Notes the size of the largest dense tensor that is computed."""

    nbytes = 1

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result.layout is torch.strided:
            self.nbytes = max(self.nbytes, result.numel() * result.element_size())
        return result
