"""The matrix of a linear function, read from a few calls of it.

Nearly every operation in a backward pass scales entries, copies them, adds them up, or mixes them
along one short axis. Then each result depends on at most one entry of each colour, for a colouring
with few colours, and two calls a colour tell which entry and with what weight (Curtis, Powell and
Reid, 1974). If that holds for the transpose instead, autograd gives its calls.
"""

import functools
import math
from collections.abc import Callable, Iterator

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

_LONGEST_MIXED_AXIS = 16
_MOST_DENSE_ENTRIES = 20_000_000
_MOST_DENSE_CALLS = 2_000

Function = Callable[[Tensor], Tensor]


class Unreadable(Exception):
    """The function has no sparse matrix that can be found cheaply."""


def read_matrix(function: Function, probe: Tensor, image: Tensor) -> scipy.sparse.csr_array:
    """The matrix of `function` on flattened tensors. `image` is its value at a random `probe`."""
    expected, vector = on_host(image), on_host(probe)

    @functools.cache
    def graph() -> tuple[Tensor, Tensor]:
        leaf = probe.detach().requires_grad_()
        with torch.enable_grad():
            return function(leaf), leaf

    def transposed(weights: Tensor) -> Tensor:
        output, leaf = graph()
        with torch.enable_grad():
            return torch.autograd.grad((output * weights).sum(), leaf, retain_graph=True)[0]

    sides = [(function, probe, False), (transposed, image, True)]
    trials = [
        (shape[axis], -other.numel(), call, like, shape, axis, flip)
        for (call, like, flip), other in zip(sides, (image, probe), strict=True)
        for shape, axis in _colourings(like.shape, other.numel())
    ]
    for *_, call, like, shape, axis, flip in sorted(trials, key=lambda trial: trial[:2]):
        matrix = _by_colours(call, like, shape, axis)
        matrix = matrix.T if flip else matrix
        if is_same_product(matrix @ vector, expected):
            return matrix.tocsr()
    raise Unreadable


def on_host(tensor: Tensor) -> np.ndarray:
    """Flat. What is not finite lies in a branch that a later `where` discards, so it is zero."""
    array = tensor.detach().reshape(-1).cpu().numpy()
    return array if np.isfinite(array.sum()) else np.nan_to_num(array, posinf=0.0, neginf=0.0)


def is_same_product(found: np.ndarray, expected: np.ndarray) -> bool:
    return bool(np.abs(found - expected).max() <= product_rounding(expected))


def product_rounding(expected: np.ndarray) -> float:
    return np.finfo(expected.dtype).eps ** (2 / 3) * np.abs(expected).max()


def _colourings(shape: torch.Size, results: int) -> Iterator[tuple[tuple[int, ...], int]]:
    """Each is a shape, and the axis whose index is the colour."""
    size = math.prod(shape)
    yield (1, size), 0
    for axis, length in enumerate(shape):
        if 1 < length <= _LONGEST_MIXED_AXIS and length < size:
            yield tuple(shape), axis
    if 1 < size <= _MOST_DENSE_CALLS and size * results <= _MOST_DENSE_ENTRIES:
        yield (size,), 0


def _by_colours(
    function: Function, like: Tensor, shape: tuple[int, ...], axis: int
) -> scipy.sparse.csr_array:
    size = like.numel()
    numbers = torch.arange(size, dtype=like.dtype, device=like.device).reshape(like.shape)
    weights, sources = [], []
    for colour in range(shape[axis]):
        chosen = like.new_zeros(shape)
        chosen.select(axis, colour).fill_(1)
        chosen = chosen.reshape(like.shape)
        weight = on_host(function(chosen))
        if shape[axis] == size:
            source = np.full(len(weight), colour)
        else:
            source = on_host(function(chosen * numbers)) / np.where(weight == 0, 1, weight)
        weights.append(weight)
        sources.append(np.rint(source).clip(0, size - 1).astype(np.int32))
    values, columns = np.stack(weights, 1), np.stack(sources, 1)
    index = np.int32 if values.size < 2**31 else np.int64
    pointers = np.arange(0, values.size + 1, shape[axis], dtype=index)
    matrix = scipy.sparse.csr_array(
        (values.ravel(), columns.ravel(), pointers), (len(values), size)
    )
    matrix.eliminate_zeros()
    return matrix
