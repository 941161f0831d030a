"""Random numbers as a function of a key and a counter (SplitMix64).

Chains reach their draws at different ticks, so a shared generator would make the draws depend on
where a run was paused. Here they depend only on the seed, the chain and its own progress.
"""

import enum
import math

import torch
from torch import Tensor


class Stream(enum.IntEnum):
    """The substreams of a chain's key."""

    MOMENTUM = 0
    TICK = 1
    STEP_SEARCH = 2
    START = 3
    JITTER = 4


def _as_int64(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63


_INCREMENT = _as_int64(0x9E3779B97F4A7C15)
_ROUNDS = ((30, _as_int64(0xBF58476D1CE4E5B9)), (27, _as_int64(0x94D049BB133111EB)), (31, 1))


def _shift_right(bits: Tensor, places: int) -> Tensor:
    """A logical shift: torch's own copies the sign bit."""
    return (bits >> places).bitwise_and_((1 << (64 - places)) - 1)


def fold(key: Tensor, counter: Tensor | int) -> Tensor:
    """Entry `counter` of the stream that `key` starts: 64 random bits, or a substream's key."""
    offset = (counter + 1) * _INCREMENT
    bits = key + (_as_int64(offset) if isinstance(offset, int) else offset)
    for places, multiplier in _ROUNDS:
        bits.bitwise_xor_(_shift_right(bits, places)).mul_(multiplier)
    return bits


def chain_keys(seed: int, chains: int, device: torch.device) -> Tensor:
    """One key a chain. A chain's key does not depend on how many chains there are."""
    root = fold(torch.tensor(_as_int64(seed), device=device), 0)
    return fold(root, torch.arange(chains, device=device))


def uniform(keys: Tensor, size: int, dtype: torch.dtype) -> Tensor:
    """`size` numbers strictly between 0 and 1 for each key, on a new last axis."""
    digits = 52 if dtype is torch.float64 else 23
    bits = fold(keys[..., None], torch.arange(size, device=keys.device))
    return _shift_right(bits, 64 - digits).to(dtype).add_(0.5).mul_(2.0**-digits)


def normal(keys: Tensor, size: int, dtype: torch.dtype) -> Tensor:
    """`size` standard normal numbers for each key, on a new last axis, by Box and Muller's method.

    Each takes its radius and its angle from the two halves of one entry of the key's stream.
    """
    bits = fold(keys[..., None], torch.arange(size, device=keys.device))
    radius = _shift_right(bits, 33).to(dtype).add_(0.5).mul_(2.0**-31).log_().mul_(-2).sqrt_()
    return radius.mul_(bits.bitwise_and_(2**31 - 1).to(dtype).mul_(2 * math.pi * 2.0**-31).cos_())
