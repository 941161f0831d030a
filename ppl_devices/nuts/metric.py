"""The metric: a scale for each coordinate, then a stretch along a few directions.

The inverse mass matrix is A A', where A = diag(scale) (I + U' diag(stretch - 1) U) and the rows of
U are orthonormal. The sampler keeps momenta and gradients multiplied by A' ("whitened"), so that
momenta are standard normal.
"""

from typing import NamedTuple

import torch
from torch import Tensor

MANY_CHAINS = 32  # From this many chains up, they share one metric and start in groups.

_MOST_DIRECTIONS = 32  # in a metric that one chain has to learn alone
_FEWEST_DIRECTIONS = 4
_DIRECTION_BUDGET = 2**16  # numbers in the directions of one metric
_LARGEST_WITH_DIRECTIONS = 2**18  # Beyond this dimension, the draws to fit them take too much room.


class Metric(NamedTuple):
    """One row for each chain, or a single row that all chains share.

    The directions in use come first. The others have a stretch of 1.
    """

    scale: Tensor  # (row, dimension)
    directions: Tensor  # (row, rank, dimension)
    stretch: Tensor  # (row, rank)


def rank_for(dimension: int, *, shared: bool = False) -> int:
    """How many directions a metric has room for."""
    if dimension > _LARGEST_WITH_DIRECTIONS:
        return 0
    affordable = min(dimension, max(_FEWEST_DIRECTIONS, _DIRECTION_BUDGET // dimension))
    return affordable if shared else min(affordable, _MOST_DIRECTIONS)


def diagonal_metric(scale: Tensor, rank: int | None = None) -> Metric:
    rows, dimension = scale.shape
    rank = rank_for(dimension) if rank is None else rank
    return Metric(scale, scale.new_zeros(rows, rank, dimension), scale.new_ones(rows, rank))


def first_metric(gradient: Tensor) -> Metric:
    """A guess from one gradient a chain. A unit away from its mean, a Gaussian's is 1 / variance.

    A small gradient says little, as the point may just be near the mean, so no scale exceeds 1.
    """
    chains, dimension = gradient.shape
    scale = gradient.abs().rsqrt().clamp(1e-10, 1)
    if chains < MANY_CHAINS:
        return diagonal_metric(scale)
    return diagonal_metric(scale.median(0, keepdim=True).values, rank_for(dimension, shared=True))


def strongest_directions(
    scale: Tensor, directions: Tensor, stretch: Tensor, rank: int | None = None
) -> Metric:
    """The metric with as many of these orthonormal directions as its rank allows."""
    metric = diagonal_metric(scale, rank)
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
    rows = whitened.reshape(len(metric.scale), -1, whitened.shape[2])
    in_use = (metric.stretch != 1).any(0)
    directions, stretch = metric.directions[:, in_use], metric.stretch[:, None, in_use]
    along = rows @ directions.mT * (1 / stretch - 1)
    return torch.baddbmm(rows, along, directions).div_(metric.scale[:, None]).view_as(whitened)


def _stretched(vector: Tensor, directions: Tensor, stretch: Tensor) -> Tensor:
    if len(directions) < len(vector):  # For a shared metric, two matrix products serve all chains.
        return vector + (vector @ directions[0].T * (stretch - 1)) @ directions[0]
    along = (directions * vector[:, None]).sum(-1) * (stretch - 1)
    return vector + (directions * along[..., None]).sum(1)
