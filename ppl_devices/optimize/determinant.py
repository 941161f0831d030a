"""The log determinant of a Hessian, and the quadratic forms that give its derivative.

The coordinates fall into groups, such as the levels of one factor. The largest group with a
diagonal block, and the small groups, are eliminated exactly by Schur complements, which also leaves
the rest well conditioned. The rest is probed with fixed random signs, one group at a time, so that
terms between groups add no noise. If the rest is one group with a diagonal block, a single probe
is exact.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from ppl_devices.optimize.krylov import BlockSolve, NotPositive, descent_step
from ppl_devices.optimize.objective import Operator

_MOST_PARTS = 12
_ROW_NORM_PROBES = 8
_ENTRIES_IN_A_BLOCK = 600_000
_FEWEST_WORTH_A_COMPLEMENT = 300


class Effort(NamedTuple):
    """At most `exact` coordinates are eliminated, and each other group gets `probes` probes."""

    exact: int
    probes: int
    accuracy: float  # of the solves


class ScaledHessian:
    """A Hessian with its rows and columns multiplied by `weights`, to a diagonal of about one.

    Args:
        diagonal: if it is not known, the norms of the rows within their groups stand in for it.
        like: a vector of its size, dtype and device.
    """

    def __init__(
        self, product: Operator, diagonal: Tensor | None, groups: Sequence[Tensor], like: Tensor
    ) -> None:
        self.unscaled, self.groups, self.size = product, groups, len(like)
        # Wider blocks would leave the cache, and gain nothing.
        self.width = min(max(_ENTRIES_IN_A_BLOCK // self.size, 16), 256)
        self.diagonal = self._row_norms(like) if diagonal is None else diagonal.abs()
        self.weights = self.diagonal.rsqrt().nan_to_num(posinf=1.0)[:, None]

    def __call__(self, block: Tensor) -> Tensor:
        return self.unscaled(block * self.weights).mul_(self.weights)

    def _row_norms(self, like: Tensor) -> Tensor:
        """Estimated with fixed probes, so that they change smoothly. Exact for a diagonal block."""
        # Their sizes vary, since signs alone can cancel on one-hot data.
        sizes = 1 + torch.arange(self.size, dtype=like.dtype, device=like.device).sin() / 4
        probes, norms = signs(self.size, _ROW_NORM_PROBES, like) * sizes[:, None], like.clone()
        for group in self.groups:
            block = torch.zeros_like(probes)
            block[group] = probes[group]
            norms[group] = self.unscaled(block)[group].square().mean(1).sqrt() / sizes[group]
        return norms


class Complement(NamedTuple):
    """The Schur complement `lift.T @ H @ lift` of a group of coordinates.

    `lift` extends a vector of the other coordinates by the values of the group that minimise its
    quadratic form, and `lower` is the transpose.
    """

    product: Operator
    diagonal: Tensor
    lift: Operator
    lower: Operator


class ReducedHessian:
    """A Hessian without its largest diagonal group, if `complement` can eliminate a large one.

    The inverse of the whole is `lift @ inverse(rest) @ lower + diag(deviations**2)`.

    Attributes:
        deviations: a column of the eliminated group's conditional standard deviations, else zeros.
        log_determinant: of the eliminated group's block.
    """

    def __init__(
        self, whole: ScaledHessian, complement: Callable[[Tensor], Complement | None] | None
    ) -> None:
        self.whole, self.rest, self.log_determinant = whole, whole, 0.0
        self.deviations = torch.zeros_like(whole.weights)
        self.lift: Operator = lambda block: block
        self.lower: Operator = lambda block: block
        large = [g for g in whole.groups if _FEWEST_WORTH_A_COMPLEMENT <= len(g) < whole.size]
        for group in sorted(large, key=len, reverse=True):
            if complement is None or (found := complement(group)) is None:
                continue
            is_kept = torch.ones_like(whole.diagonal, dtype=torch.bool)
            is_kept[group] = False
            if not (found.diagonal > 1e-10 * whole.diagonal[is_kept]).all():  # Lost in rounding.
                return
            places = is_kept.cumsum(0) - 1
            groups = [places[other] for other in whole.groups if other is not group]
            self.rest = ScaledHessian(found.product, found.diagonal, groups, found.diagonal)
            self.lift, self.lower = found.lift, found.lower
            self.deviations[group] = whole.weights[group]
            self.log_determinant = whole.diagonal[group].log().sum().item()
            return

    def descent_step(self, gradient: Tensor) -> Tensor:
        """An inexact Newton step for the whole."""
        column, weights = gradient[:, None], self.rest.weights
        step = descent_step(self.rest, (self.lower(column) * weights)[:, 0])
        return (self.lift(step[:, None] * weights) - self.deviations.square() * column)[:, 0]


def split_groups(
    shapes: Sequence[tuple[int, ...]], pattern: scipy.sparse.csr_array | None, device: torch.device
) -> list[Tensor]:
    """Each variable's coordinates, cut where that leaves parts with diagonal blocks."""
    groups: list[np.ndarray] = []
    start = 0
    for shape in shapes:
        places = np.arange(start, start + int(np.prod(shape)))
        start += len(places)
        if len(places):
            width = shape[-1] if len(shape) > 1 and shape[-1] <= _MOST_PARTS else 1
            groups += [places] if pattern is None else _uncoupled_parts(places, width, pattern)
    return [torch.from_numpy(np.ascontiguousarray(group)).to(device) for group in groups]


def _uncoupled_parts(
    places: np.ndarray, width: int, pattern: scipy.sparse.csr_array
) -> list[np.ndarray]:
    """`places` in parts that are not coupled within themselves, or whole if there are none.

    The parts are columns, as for intercepts and slopes, or ranges, as for factors side by side.
    """
    within = slice(places[0], places[-1] + 1)
    rows, columns = pattern[within, within].tocoo().coords
    rows, columns = rows[rows > columns], columns[rows > columns]
    if width > 1 and len(rows) and ((rows - columns) % width).all():
        return list(places.reshape(-1, width).T)
    cuts = [0]
    while len(cuts) <= _MOST_PARTS:
        if not len(rows := rows[is_later := columns >= cuts[-1]]):
            return np.split(places, cuts[1:])
        columns = columns[is_later]
        cuts.append(int(rows.min()))
    return [places]


def signs(rows: int, columns: int, like: Tensor) -> Tensor:
    """Random signs that are the same on every device. More columns leave the first unchanged."""
    generator = torch.Generator("cpu").manual_seed(0)
    bits = torch.randint(2, (columns, rows), generator=generator, dtype=torch.int8, device="cpu")
    return bits.to(like.device).T.to(like.dtype).mul(2).sub(1).contiguous()


class Determinant:
    """The derivative of the log determinant is a sum of terms `left @ dH @ right`.

    It is the sum over `exact_pairs`, plus the mean over replicates of the sum over their pairs.
    """

    def __init__(self, reduced: ReducedHessian, effort: Effort) -> None:
        self._reduced, hessian = reduced, reduced.rest
        self._hessian, self._accuracy, like = hessian, effort.accuracy, hessian.diagonal
        self._signs = signs(hessian.size, effort.probes, like)
        groups = sorted(hessian.groups, key=len)
        is_diagonal = [self._is_diagonal(group) for group in groups]
        # The largest diagonal group needs no elimination: if it alone is left, one probe is exact.
        diagonal_group = max((i for i, each in enumerate(is_diagonal) if each), default=None)
        others = [i for i in range(len(groups)) if i != diagonal_group]
        totals = itertools.accumulate(len(groups[i]) for i in others)
        small = [i for i, total in zip(others, totals, strict=True) if total <= effort.exact]
        is_exact = small == others
        if (
            not is_exact and diagonal_group is not None
        ):  # A small diagonal group among coupled ones.
            small += [diagonal_group] * (
                sum(len(groups[i]) for i in [*small, diagonal_group]) <= effort.exact
            )
        self._signs = self._signs[:, :1] if is_exact else self._signs
        self._probed = [(groups[i], is_diagonal[i]) for i in range(len(groups)) if i not in small]
        self._is_probed = like.new_zeros(hessian.size, 1)
        for group, _ in self._probed:
            self._is_probed[group] = 1
        self._exact, exact_part = self._eliminate([groups[i] for i in small])
        self._known = reduced.log_determinant + exact_part + hessian.diagonal.log().sum().item()

    def solve(self, targets: Tensor) -> Tensor:
        """The inverse of the Hessian itself, not scaled, times `targets`."""
        reduced, weights = self._reduced, self._hessian.weights * self._is_probed
        lowered = reduced.lower(targets)
        blocks = (lowered * weights).split(self._hessian.width, 1)
        within = torch.cat([self._solve_within_probed(block) for block in blocks], 1)
        solutions = within * weights
        # The residual stands in for the targets, so that errors of the exact columns cancel.
        solutions += self._exact @ (self._exact.T @ (lowered - self._hessian.unscaled(solutions)))
        return reduced.lift(solutions) + reduced.deviations.square() * targets

    def exact_pairs(self) -> tuple[Tensor, Tensor]:
        """Left and right vectors, as columns."""
        deviations = self._reduced.deviations
        columns = self._reduced.lift(self._exact) if self._exact.numel() else deviations[:, :0]
        if deviations.any():
            columns = torch.cat([columns, deviations * signs(len(deviations), 1, deviations)], 1)
        return columns, columns

    def replicates(self) -> Iterator[tuple[float, Tensor, Tensor]]:
        """Independent estimates: of the log determinant, and its left and right vectors."""
        hessian, count, lift = self._hessian, len(self._probed), self._reduced.lift
        if not count:
            yield self._known, self._exact[:, :0], self._exact[:, :0]
            return
        for chosen in self._signs.split(max(hessian.width // count, 1), 1):
            probes = chosen.new_zeros((*chosen.shape, count))
            for index, (group, _) in enumerate(self._probed):
                probes[group, :, index] = chosen[group]
            solve = BlockSolve(self._within_probed, probes.flatten(1), self._accuracy)
            solutions = solve.solution.view_as(probes)
            images = self._within_probed(probes.flatten(1)).view_as(probes)
            # Rescaling the coordinates, as a non-centred scale does, changes the determinant by a
            # known amount but the estimate by a noisy one. This control variate removes that noise:
            # with it, the probes see only the change of the matrix that has a unit diagonal.
            control = (1 - (solutions * images).sum(2)) / 2
            for group, is_diagonal in self._probed:
                if not is_diagonal:
                    control[group] = control[group].mean(0)
            left = solutions + control[..., None] * probes
            for index, form in enumerate(solve.log_forms().view(-1, count).sum(1).tolist()):
                lefts, rights = (lift(x[:, index] * hessian.weights) for x in (left, probes))
                yield self._known + form, lefts, rights

    def _within_probed(self, block: Tensor) -> Tensor:
        return self._hessian(block).mul_(self._is_probed)

    def _solve_within_probed(self, targets: Tensor) -> Tensor:
        return BlockSolve(self._within_probed, targets.contiguous(), self._accuracy).solution

    def _is_diagonal(self, group: Tensor) -> bool:
        probe = torch.zeros_like(self._hessian.weights)
        probe[group] = self._signs[group, :1] * (1 + group[:, None].to(probe.dtype) / len(probe))
        return bool((self._hessian(probe) - probe)[group].abs().max() < 1e-10)

    def _eliminate(self, groups: Sequence[Tensor]) -> tuple[Tensor, float]:
        """Columns `x` whose sum of `x @ x.T` is the inverse's part that is due to `groups`."""
        hessian = self._hessian
        if not groups:
            return hessian.weights[:, :0], 0.0
        places, columns = torch.cat(list(groups)), []
        for chosen in places.split(hessian.width):
            block = hessian.weights.new_zeros(hessian.size, len(chosen))
            block[chosen, torch.arange(len(chosen), device=chosen.device)] = 1
            targets = self._within_probed(block)
            columns.append(block - self._solve_within_probed(targets))
        basis = torch.cat(columns, 1)
        rows = [hessian(block).T @ basis for block in columns]
        factor, failure = torch.linalg.cholesky_ex(torch.cat(rows).cpu())
        if failure or factor.diagonal().min() < 1e-7:
            raise NotPositive
        inverse = torch.linalg.inv(factor).T.to(basis.device)
        return (basis @ inverse).mul_(hessian.weights), 2 * factor.diagonal().log().sum().item()
