"""Fitting the metric to a window of draws and their gradients (arXiv 2603.18845).

The fit solves S cov(gradients) S = cov(draws). That is exact for a Gaussian from any points that
span it, even before the chains have converged, so windows can be short.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ppl_devices.nuts.metric import MANY_CHAINS, Metric, rank_for, strongest_directions

_MOST_KEPT_DRAWS = 300
_MOST_KEPT_NUMBERS = 2**24
_FEWEST_KEPT_DRAWS = 10

# A shared metric is fitted to this many draws of all chains together. More would add little.
_POOLED_DRAWS_A_DIMENSION, _FEWEST_POOLED_DRAWS, _MOST_POOLED_DRAWS = 20, 1024, 4096
_MOST_POOLED_NUMBERS = 2**22
_FEWEST_DRAWS_A_CHAIN = 4
_LARGEST_DENSE_FIT = 600  # the order of the eigenproblems
_LARGEST_INFLUENCE = 3.0  # of one chain on a shared metric, in times the median chain's

_SMALLEST_STRETCH = 1.3  # Less than this is mostly noise, and gains little.
_FITTING_SHARE = 0.65  # of the draws; the others test the directions that these give
_RIDGE_FOR_FEW_DRAWS, _RIDGE = 1e-5, 1e-12  # in times the mean variance


class Window(NamedTuple):
    """What each chain has seen since the last fit. The second axis holds draws, then gradients."""

    seen: Tensor  # (chain,)
    mean: Tensor  # (chain, 2, dimension)
    squares: Tensor  # summed squared deviations from the mean
    recent: Tensor  # (chain, 2, draw, dimension): the latest draws seen, then any set aside


def empty_window(position: Tensor) -> Window:
    chains, dimension = position.shape
    nothing = position.new_zeros(()).expand(chains, 2, dimension)  # It takes no memory.
    recent = position.new_zeros(chains, 2, 0, dimension)
    return Window(position.new_zeros(chains), nothing, nothing, recent)


def pooled_draws(chains: int, dimension: int) -> int:
    """How many of each chain's last draws go into the window of a shared metric."""
    return max(_FEWEST_DRAWS_A_CHAIN, _pooled_total(dimension) // chains)


def _pooled_total(dimension: int) -> int:
    wanted = max(_FEWEST_POOLED_DRAWS, _POOLED_DRAWS_A_DIMENSION * dimension)
    return min(wanted, _MOST_POOLED_DRAWS, _MOST_POOLED_NUMBERS // dimension)


def extend_window(window: Window, draws: Tensor, gradients: Tensor) -> Window:
    """Take in a block of shape (chain, draw, dimension), by Chan's pairwise update."""
    block = torch.stack([draws, gradients], dim=1)
    chains, added, dimension = draws.shape
    recent = window.recent
    if rank_for(dimension):
        affordable = max(_FEWEST_KEPT_DRAWS, _MOST_KEPT_NUMBERS // (chains * dimension))
        recent = torch.cat([recent, block], dim=2)[:, :, -min(_MOST_KEPT_DRAWS, affordable) :]
    mean = block.mean(2)
    squares = block.sub_(mean[:, :, None]).square_().sum(2).add_(window.squares)
    before, shift = window.seen[:, None, None], mean.sub_(window.mean)
    share = added / (before + added)
    mean = torch.addcmul(window.mean, share, shift)
    squares.addcmul_(before * share, shift.square_())
    return Window(window.seen + added, mean, squares, recent)


def set_aside(window: Window, draws: Tensor, gradients: Tensor) -> Window:
    """Keep part of a block, as it is, without counting it as seen."""
    return window._replace(recent=torch.cat([window.recent, torch.stack([draws, gradients], 1)], 2))


def take_back(window: Window, count: int) -> tuple[Window, Tensor, Tensor]:
    """Undo `set_aside` of `count` draws."""
    recent, aside = window.recent.split([window.recent.shape[2] - count, count], dim=2)
    return window._replace(recent=recent), aside[:, 0], aside[:, 1]


def chain_scales(window: Window) -> Tensor:
    """Each chain's own estimate of each coordinate's scale, or NaN where it has not moved."""
    return _scales(_variances(window))


def fit_metric(window: Window, previous: Metric) -> Metric:
    """Scales from the whole window, and directions from its recent draws.

    The new metric has the shapes of `previous`, so it is shared if that one is.
    """
    if len(previous.scale) < len(window.seen):
        scale, recent = _pooled(window)
    else:
        scale, recent = chain_scales(window), window.recent.double()
    scale = torch.where(scale.isnan(), previous.scale, scale)
    if recent.shape[2] == 0:
        return previous._replace(scale=scale)

    if scale.shape[1] > _LARGEST_DENSE_FIT:
        recent = recent[:, :, -_MOST_KEPT_DRAWS:]
    points, slopes = recent[:, 0] / scale[:, None], recent[:, 1] * scale[:, None]
    cut = math.ceil(_FITTING_SHARE * points.shape[1])
    directions, stretch = _fit_directions(_centred(points[:, :cut]), _centred(slopes[:, :cut]))
    stretch = _confirmed(stretch, directions, _centred(points[:, cut:]), _centred(slopes[:, cut:]))
    return strongest_directions(scale, directions, stretch, previous.stretch.shape[1])


def _variances(window: Window) -> Tensor:
    """Zero where the spread is only rounding: a chain has not moved, or a gradient is constant."""
    variances = window.squares / window.seen[:, None, None]
    rounding = window.mean.mul(4 * torch.finfo(variances.dtype).eps).square_()
    return variances.masked_fill_(variances <= rounding, 0)


def _scales(variances: Tensor) -> Tensor:
    """Where the gradient is constant, the draws alone give the scale. Overwrites `variances`."""
    spread, slope = variances.sqrt_().unbind(1)
    scale = torch.where(slope > 0, (spread / slope).sqrt(), spread)
    return torch.where(scale.isfinite() & (scale > 0), scale, torch.nan)


def _pooled(window: Window) -> tuple[Tensor, Tensor]:
    """The scales and recent draws of the chains, as those of one.

    Each chain is centred on its own mean, so that separate modes widen nothing.
    A chain that is still far from the others has huge steps or gradients, and is weighted down.
    Draws and gradients get the same weight, which keeps the fit exact for a Gaussian.
    """
    chains, _, dimension = window.mean.shape
    needed = max(MANY_CHAINS, _pooled_total(dimension) // int(window.seen[0]))
    window = Window(*(field[:: max(1, chains // needed)] for field in window))
    variances, recent = _variances(window), _centred(window.recent.double())
    typical = variances.masked_fill(variances == 0, torch.nan).nanmedian(0).values
    size = (variances / typical).nanmean(2).amax(1)
    limit = _LARGEST_INFLUENCE * size.masked_fill(size == 0, torch.nan).nanmedian()
    weight = (limit / size).clamp(max=1).nan_to_num(0)[:, None, None]
    variances = (weight * variances).nan_to_num(0).mean(0, keepdim=True)
    recent = recent.mul_(weight.sqrt()[..., None]).nan_to_num_(0)
    return _scales(variances), recent.permute(1, 2, 0, 3).flatten(1, 2)[None]


def _centred(values: Tensor) -> Tensor:
    values = values - values[..., :1, :]  # Equal values then give exactly zero.
    return values.sub_(values.mean(-2, keepdim=True))


def _confirmed(stretch: Tensor, directions: Tensor, points: Tensor, slopes: Tensor) -> Tensor:
    """Shrinks each stretch towards 1, to what the held-out draws confirm.

    Unless the posterior is Gaussian, a fit to few draws finds many directions that are only noise.
    """
    spread, slope = ((values @ directions.mT).square().sum(1) for values in (points, slopes))
    held_out = (spread / slope).pow(0.25).nan_to_num(1, 1)
    stretch = held_out.clamp(stretch.clamp(max=1), stretch.clamp(min=1))
    return torch.where(torch.maximum(stretch, 1 / stretch) > _SMALLEST_STRETCH, stretch, 1)


def _fit_directions(points: Tensor, slopes: Tensor) -> tuple[Tensor, Tensor]:
    """The eigenvectors of S, and the square roots of its eigenvalues."""
    _, count, dimension = points.shape
    size = torch.maximum(points.square().mean((1, 2)), slopes.square().mean((1, 2)))
    usable = (size.isfinite() & (size > 0))[:, None, None]
    unit = (count * size).rsqrt()[:, None, None]
    points, slopes = torch.where(usable, points * unit, 0), torch.where(usable, slopes * unit, 0)

    basis = None
    if dimension > 2 * count:  # Outside the span of the draws and gradients, S is the identity.
        basis = torch.linalg.qr(torch.cat([points, slopes], dim=1).mT).Q
        points, slopes = points @ basis, slopes @ basis
    least = _RIDGE if count > 2 * dimension else _RIDGE_FOR_FEW_DRAWS
    ridge = least * torch.eye(points.shape[2], dtype=points.dtype, device=points.device)
    values, vectors = torch.linalg.eigh(slopes.mT @ slopes + ridge)
    root, inverse_root = vectors * values.sqrt()[:, None], vectors * values.rsqrt()[:, None]
    values, vectors = torch.linalg.eigh(root.mT @ (points.mT @ points + ridge) @ root)
    factor = inverse_root @ vectors * values.clamp(min=least**2).pow(0.25)[:, None]
    values, vectors = torch.linalg.eigh(factor @ factor.mT)

    stretch = values.clamp(min=least**2).sqrt()
    return (vectors if basis is None else basis @ vectors).mT, stretch
