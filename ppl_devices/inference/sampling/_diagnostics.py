"""R-hat, ESS and E-BFMI as ArviZ defines them, for many quantities at once.

ArviZ itself takes seconds to import, and goes one quantity at a time. An array here has the axes
(quantity, chain, draw). The methods are those of Vehtari and others (arXiv 1903.08008).
"""

from collections.abc import Iterator, Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[np.float64]

_MOST_RANKED = 2**19  # numbers
_NUMBERS_AT_ONCE = 2**18
_TAIL = 0.05


class Ranked:
    """Half-chains of some quantities, as normal scores of their ranks.

    Attributes:
        bulk: the scores of the values.
        folded: those of their distances from the median, which differ if the spreads do.
    """

    def __init__(self, draws: Array) -> None:
        self._draws, self._halves = draws, halves(draws)
        distances = abs(self._halves - np.median(self._halves, axis=(1, 2), keepdims=True))
        self.bulk, self.folded = _normal_scores(self._halves), _normal_scores(distances)

    def r_hat(self) -> Array:
        return np.fmax(plain_r_hat(self.bulk), plain_r_hat(self.folded))

    def nested_r_hat(self, groups: NDArray[np.int64]) -> tuple[Array, Array]:
        """Also the F statistic of the groups' means, which says if chance explains the figure."""
        bulk, folded = _nested(self.bulk, groups), _nested(self.folded, groups)
        return np.fmax(bulk[0], folded[0]), np.fmax(bulk[1], folded[1])

    def ess(self) -> Array:
        """The smaller of the bulk and the tail ESS."""
        edges = np.quantile(self._draws, [_TAIL, 1 - _TAIL], axis=(1, 2), keepdims=True)
        tails = [_ess((self._halves <= edge).astype(float)) for edge in edges]
        return np.fmin.reduce([_ess(self.bulk), *tails])


def halves(draws: Array) -> Array:
    """Each chain as two, so that a trend shows. The shortest chains stay whole."""
    half = draws.shape[2] // 2
    return draws if half < 2 else np.concatenate([draws[..., :half], draws[..., -half:]], axis=1)


def plain_r_hat(draws: Array) -> Array:
    length = draws.shape[2]
    between, within = draws.mean(2).var(1, ddof=1), draws.var(2, ddof=1).mean(1)
    return np.sqrt((length - 1) / length + between / within)


def bfmi(energy: Array) -> Array:
    """For each row of (chain, draw)."""
    return np.square(np.diff(energy)).mean(1) / energy.var(1, ddof=1)


def f_tail(statistic: Array, between: int, within: int) -> Array:
    """The F distribution's upper tail, by Paulson's approximation. SciPy is slow to import."""
    root, a, b = np.cbrt(np.minimum(statistic, 1e30)), 2 / (9 * between), 2 / (9 * within)
    score = ((1 - b) * root - (1 - a)) / np.sqrt(b * root**2 + a)
    return torch.special.ndtr(torch.from_numpy(-score)).numpy()


def suspects(sites: Mapping[str, Tensor]) -> tuple[list[str], Array]:
    """The elements to diagnose, and each one's site. In a small run, that is all of them.

    Ranking a large run could take longer than sampling it. So its moments pick the elements whose
    half-chains differ most in mean or in spread, or are most autocorrelated.
    """
    columns = [value.reshape(*value.shape[:2], -1).numpy() for value in sites.values()]
    chains, draws = columns[0].shape[:2]
    starts = np.cumsum([0, *(each.shape[2] for each in columns)])
    picked, most = np.arange(starts[-1]), max(3, _MOST_RANKED // (chains * draws))
    if len(picked) > most:
        signs = np.concatenate([part for each in columns for part in _warning_signs(each)], axis=1)
        picked = np.unique(np.argpartition(-np.nan_to_num(signs), most // 3)[:, : most // 3])
    owners = np.searchsorted(starts, picked, side="right") - 1
    parts = [columns[n][:, :, picked[owners == n] - starts[n]] for n in np.unique(owners)]
    chosen = np.concatenate(parts, axis=2, dtype=np.float64).transpose(2, 0, 1)
    names = list(sites)
    return [names[owner] for owner in owners], np.ascontiguousarray(chosen)


def _warning_signs(site: Array) -> Iterator[Array]:
    """For each element of (chain, draw, element), a few elements at a time: how its half-chains
    differ in mean, how they differ in spread, and its autocorrelation."""
    chains, draws, size = site.shape
    half = max(1, draws // 2)
    width = max(16, min(_NUMBERS_AT_ONCE // half, _NUMBERS_AT_ONCE // chains))
    for first in range(0, size, width):
        part, moments = site[:, :, first : first + width], []
        rows = max(1, _NUMBERS_AT_ONCE // (half * part.shape[2]))
        for chain in range(0, chains, rows):
            for piece in (part[chain : chain + rows, :half], part[chain : chain + rows, -half:]):
                mean = piece.mean(1, keepdims=True)
                centred = piece - mean
                square = np.einsum("cde,cde->ce", centred, centred)
                lagged = np.einsum("cde,cde->ce", centred[:, 1:], centred[:, :-1])
                moments.append(np.stack([mean[:, 0], square, lagged]))
        mean, square, lagged = np.concatenate(moments, axis=1)
        within = square.mean(0)
        yield np.stack([mean.var(0) / within, np.log(square).var(0), lagged.mean(0) / within])


def _normal_scores(draws: Array) -> Array:
    values = draws.reshape(len(draws), -1)
    count, order = values.shape[1], values.argsort(1)
    ordered = np.take_along_axis(values, order, 1)
    # Ties share their mean rank: a rejected draw repeats the one before.
    is_new = np.ones(values.shape, dtype=bool)
    is_new[:, 1:] = ordered[:, 1:] != ordered[:, :-1]
    firsts = np.flatnonzero(is_new)
    lengths = np.diff(firsts, append=values.size)
    ranks = firsts % count + (lengths + 1) / 2
    distinct = torch.special.ndtri(torch.from_numpy((ranks - 0.375) / (count + 0.25))).numpy()
    scores = np.empty_like(values)
    np.put_along_axis(scores, order, distinct.repeat(lengths).reshape(values.shape), 1)
    return scores.reshape(draws.shape)


def _nested(draws: Array, groups: NDArray[np.int64]) -> tuple[Array, Array]:
    """Margossian and others (arXiv 2110.13017), equations 4 to 8. `draws` may be half-chains."""
    ids, sizes = np.unique(groups, return_counts=True)
    means = draws.mean(2).reshape(len(draws), -1, len(groups))  # (quantity, half, chain)
    members = [means[:, :, groups == each] for each in ids]
    centres = np.stack([each.mean((1, 2)) for each in members], axis=1)
    within = np.mean([each.var((1, 2), ddof=1) for each in members], axis=0)
    within += draws.var(2, ddof=1).mean(1) if draws.shape[2] > 1 else 0
    # The halves of one chain are not independent, so the analysis of variance joins them again.
    between = (sizes * np.square(centres - means.mean((1, 2))[:, None])).sum(1) / (len(ids) - 1)
    residual = sum(each.mean(1).var(1) * each.shape[2] for each in members)
    f_statistic = between / residual * (len(groups) - len(ids))
    return np.sqrt(1 + centres.var(1, ddof=1) / within), f_statistic


def _ess(draws: Array) -> Array:
    """By Geyer's initial monotone sequence. It is NaN for a constant."""
    _, chains, length = draws.shape
    mean = draws.mean(2, keepdims=True)
    padded = 2 ** (2 * length - 1).bit_length()
    spectrum = np.fft.rfft(draws - mean, padded)
    power = (np.square(spectrum.real) + np.square(spectrum.imag)).mean(1)
    covariance = np.fft.irfft(power, padded)[:, :length] / length
    within = covariance[:, :1] * length / (length - 1)
    correlation = 1 - (within - covariance) / (covariance[:, :1] + mean.var(1, ddof=1))
    correlation[:, 0] = 1

    end = 2 * max(1, (length - 1) // 2)
    even = correlation[:, 0:end:2]
    pairs = even + correlation[:, 1:end:2]
    is_summed = np.logical_and.accumulate(pairs > 0, axis=1)
    is_summed[:, -1] = False
    stop = np.arange(len(draws)), is_summed.sum(1)
    last = np.where(pairs[stop] >= 0, even[stop], np.maximum(even[stop], 0))
    time = 2 * (np.minimum.accumulate(pairs, axis=1) * is_summed).sum(1) + last - 1
    return chains * length / np.maximum(time, 1 / np.log10(chains * length))
