"""A few numbers that stand for a tensor, to compare it with one in another process."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppl_devices.core.placement import CPU

_PIECE = 2**18


class Sketch(NamedTuple):
    """It is stored and sent as a plain tuple, in this order.

    Attributes:
        form: what must be equal, such as a shape, in words.
        number: made from all the entries.
        rounding: how far rounding can move `number` and `norm`.
    """

    form: str
    number: float = 0.0
    norm: float = 0.0
    rounding: float = 0.0


Sketches = dict[str, Sketch]


def sketches_agree(one: Sketch | None, other: Sketch | None, slack: float = 1) -> bool:
    """`slack` multiplies the allowance for rounding."""
    if one is None or other is None:
        return one is other
    one, other = Sketch(*one), Sketch(*other)
    gap = max(abs(one.number - other.number), abs(one.norm - other.norm))
    return one.form == other.form and not gap > slack * max(one.rounding, other.rounding)


def projected(values: Tensor | np.ndarray) -> tuple[float, float]:
    """A fixed random projection, and the norm. Checkpoints store both, so they must not change."""
    flat, generator = values.reshape(-1), torch.Generator(CPU).manual_seed(0)
    projection = square = 0.0
    for start in range(0, len(flat), _PIECE):
        piece = flat[start : start + _PIECE]
        piece = piece if isinstance(piece, Tensor) else torch.from_numpy(piece.astype(float))
        piece = piece.detach().to(CPU).real.double().nan_to_num(0.7, 1.3, -1.9)
        weights = torch.rand(len(piece), generator=generator, dtype=torch.float64, device=CPU)
        projection += float(piece @ (2 * weights - 1))
        square += float(piece @ piece)
    return projection, math.sqrt(square)
