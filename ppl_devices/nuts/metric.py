"""The metric: a scale for each coordinate, then a stretch along a few directions.

The inverse mass matrix is A A', where A = diag(scale) (I + U' diag(stretch - 1) U) and the rows of
U are orthonormal. The sampler keeps momenta and gradients multiplied by A', so that momenta are
standard normal.
"""

from typing import NamedTuple

from torch import Tensor

_MOST_DIRECTIONS = 32
_DIRECTION_BUDGET = 2**16  # numbers a chain; beyond it, large models get the fewest directions
_FEWEST_DIRECTIONS = 4


class Metric(NamedTuple):
    scale: Tensor  # (chain, dimension)
    directions: Tensor  # (chain, rank, dimension)
    stretch: Tensor  # (chain, rank)


def rank_for(dimension: int) -> int:
    affordable = max(_FEWEST_DIRECTIONS, _DIRECTION_BUDGET // dimension)
    return min(dimension, _MOST_DIRECTIONS, affordable)


def diagonal_metric(scale: Tensor) -> Metric:
    chains, dimension = scale.shape
    rank = rank_for(dimension)
    return Metric(scale, scale.new_zeros(chains, rank, dimension), scale.new_ones(chains, rank))


def first_metric(gradient: Tensor) -> Metric:
    """A guess from one gradient: a Gaussian's is about 1 / variance, a unit from its mean.

    A small gradient says little, as the point may just be near the mean.
    """
    return diagonal_metric(gradient.abs().rsqrt().clamp(1e-10, 1))


def strongest_directions(scale: Tensor, directions: Tensor, stretch: Tensor) -> Metric:
    """The metric with as many of these orthonormal directions as its rank allows."""
    metric = diagonal_metric(scale)
    order = stretch.log().abs().argsort(dim=1, descending=True, stable=True)
    order = order[:, : metric.stretch.shape[1]]
    metric.stretch[:, : order.shape[1]] = stretch.gather(1, order)
    metric.directions[:, : order.shape[1]] = directions.take_along_dim(order[..., None], dim=1)
    return metric


def velocity(metric: Metric, momentum: Tensor) -> Tensor:
    return metric.scale * _stretched(momentum, metric.directions, metric.stretch)


def whiten_gradient(metric: Metric, gradient: Tensor) -> Tensor:
    return _stretched(metric.scale * gradient, metric.directions, metric.stretch)


def restore_gradients(metric: Metric, whitened: Tensor) -> Tensor:
    """Undo `whiten_gradient`, for gradients of shape (chain, draw, dimension)."""
    along = whitened @ metric.directions.mT * (1 / metric.stretch - 1)[:, None]
    return (whitened + along @ metric.directions) / metric.scale[:, None]


def _stretched(vector: Tensor, directions: Tensor, stretch: Tensor) -> Tensor:
    along = (directions * vector[:, None]).sum(-1) * (stretch - 1)
    return vector + (directions * along[..., None]).sum(1)
