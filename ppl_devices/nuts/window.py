"""Fitting the metric to a window of draws and their gradients (arXiv 2603.18845).

The fit solves S cov(gradients) S = cov(draws). That is exact for a Gaussian from any points that
span it, even before the chain has converged, so windows can be short. Each chain has its own fit.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ppl_devices.nuts.metric import Metric, strongest_directions

_MOST_KEPT_DRAWS = 300
_MOST_KEPT_NUMBERS = 2**24
_FEWEST_KEPT_DRAWS = 10
_SMALLEST_STRETCH = 1.3  # less than this is mostly noise, and gains little
_FITTING_SHARE = 0.65
_RIDGE = 1e-5


class Window(NamedTuple):
    """What has been seen since the last fit. The second axis holds draws, then gradients."""

    seen: Tensor  # (chain,)
    mean: Tensor  # (chain, 2, dimension)
    squares: Tensor  # summed squared deviations
    recent: Tensor  # (chain, 2, draw, dimension), and then any draws set aside


def empty_window(position: Tensor) -> Window:
    chains, dimension = position.shape
    zeros = position.new_zeros
    return Window(
        zeros(chains),
        zeros(chains, 2, dimension),
        zeros(chains, 2, dimension),
        zeros(chains, 2, 0, dimension),
    )


def extend_window(window: Window, draws: Tensor, gradients: Tensor) -> Window:
    """Take in a block of shape (chain, draw, dimension), by Chan's pairwise update."""
    block = torch.stack([draws, gradients], dim=1)
    chains, added, dimension = draws.shape
    mean = block.mean(2)
    squares = (block - mean[:, :, None]).square_().sum(2)
    before, shift = window.seen[:, None, None], mean - window.mean
    share = added / (before + added)
    kept = min(
        _MOST_KEPT_DRAWS, max(_FEWEST_KEPT_DRAWS, _MOST_KEPT_NUMBERS // (chains * dimension))
    )
    return Window(
        window.seen + added,
        window.mean + share * shift,
        window.squares + squares + before * share * shift.square(),
        torch.cat([window.recent, block], dim=2)[:, :, -kept:],
    )


def set_aside(window: Window, draws: Tensor, gradients: Tensor) -> Window:
    """Keep part of a block, as it is, without counting it as seen."""
    return window._replace(recent=torch.cat([window.recent, torch.stack([draws, gradients], 1)], 2))


def take_back(window: Window, count: int) -> tuple[Window, Tensor, Tensor]:
    """Undo `set_aside` of `count` draws."""
    recent, aside = window.recent.split([window.recent.shape[2] - count, count], dim=2)
    return window._replace(recent=recent), aside[:, 0], aside[:, 1]


def fit_metric(window: Window, previous_scale: Tensor) -> Metric:
    """Scales from the whole window, and directions from its recent draws."""
    deviation = (window.squares / window.seen[:, None, None]).sqrt()
    # A chain that has not moved tells nothing, and nor does a gradient that never changed: what
    # spread they have is rounding. Where only the gradient is constant, the draws give the scale.
    rounding = 4 * torch.finfo(deviation.dtype).eps * window.mean.abs()
    moved, curved = (deviation > rounding).unbind(1)
    spread, slope = deviation.unbind(1)
    scale = torch.where(curved, (spread / slope).sqrt(), spread)
    scale = torch.where(moved & scale.isfinite() & (scale > 0), scale, previous_scale)

    points = window.recent[:, 0].double() / scale[:, None]
    slopes = window.recent[:, 1].double() * scale[:, None]
    cut = math.ceil(_FITTING_SHARE * points.shape[1])
    directions, stretch = _fit_directions(_centred(points[:, :cut]), _centred(slopes[:, :cut]))
    stretch = _confirmed(stretch, directions, _centred(points[:, cut:]), _centred(slopes[:, cut:]))
    return strongest_directions(scale, directions, stretch)


def _centred(values: Tensor) -> Tensor:
    values = values - values[:, :1]  # Equal values then give zero, and not rounding.
    return values - values.mean(1, keepdim=True)


def _confirmed(stretch: Tensor, directions: Tensor, points: Tensor, slopes: Tensor) -> Tensor:
    """As much of each stretch as draws that the fit has not seen agree to.

    Unless the posterior is Gaussian, a fit to few draws finds many directions that are only noise.
    """
    spread, slope = ((values @ directions.mT).square().sum(1) for values in (points, slopes))
    held_out = (spread / slope).pow(0.25).nan_to_num(1, 1)
    stretch = held_out.clamp(stretch.clamp(max=1), stretch.clamp(min=1))
    return torch.where(torch.maximum(stretch, 1 / stretch) > _SMALLEST_STRETCH, stretch, 1)


def _fit_directions(points: Tensor, slopes: Tensor) -> tuple[Tensor, Tensor]:
    _, count, dimension = points.shape
    size = torch.maximum(points.square().mean((1, 2)), slopes.square().mean((1, 2)))
    usable = (size.isfinite() & (size > 0))[:, None, None]
    unit = (count * size).rsqrt()[:, None, None]
    points, slopes = torch.where(usable, points * unit, 0), torch.where(usable, slopes * unit, 0)

    basis = None
    if dimension > 2 * count:
        basis = torch.linalg.qr(torch.cat([points, slopes], dim=1).mT).Q
        points, slopes = points @ basis, slopes @ basis
    ridge = _RIDGE * torch.eye(points.shape[2], dtype=points.dtype, device=points.device)
    values, vectors = torch.linalg.eigh(slopes.mT @ slopes + ridge)
    root, inverse_root = vectors * values.sqrt()[:, None], vectors * values.rsqrt()[:, None]
    values, vectors = torch.linalg.eigh(root.mT @ (points.mT @ points + ridge) @ root)
    factor = inverse_root @ vectors * values.clamp(min=_RIDGE**2).pow(0.25)[:, None]
    values, vectors = torch.linalg.eigh(factor @ factor.mT)

    stretch = values.clamp(min=_RIDGE**2).sqrt()
    return (vectors if basis is None else basis @ vectors).mT, stretch
