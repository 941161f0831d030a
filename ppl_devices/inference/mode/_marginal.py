"""The Laplace approximation to a density with some variables integrated out.

With `f` the negative log density, `u` the integrated coordinates and `H` the Hessian in them, the
loss is `f + log det(H / 2 pi) / 2` at the mode in `u` (Kristensen and others, 2016). The other
coordinates are called outer.
"""

import functools
import math
import operator
from collections.abc import Collection, Iterable, Sequence

import torch
from torch import Tensor

from ppl_devices.core.autograd import gradients
from ppl_devices.models.density import Density
from ppl_devices.models.layout import Layout
from ppl_devices.models.products.hessian import SparseHessian, longest_vector, sparse_hessian
from ppl_devices.optimize.determinant import (
    Determinant,
    Effort,
    ReducedHessian,
    ScaledHessian,
    split_groups,
)
from ppl_devices.optimize.krylov import NotPositive
from ppl_devices.optimize.objective import OutOfEvaluations
from ppl_devices.optimize.outer import Estimate, Undefined

EXACT_ACCURACY = 1e-7  # Of the solves, where there are no probes to hide their error.
_INNER_STEPS = 200
# A squared distance from the conditional mode, in standard deviations, that will do if rounding
# stops the steps before they reach their aim.
_NEAR_MODE = 1e-6
_ENTRIES_IN_MEMORY = 1_000_000  # Of the vectors of third-derivative passes that are held at once.

_gradient = functools.partial(gradients, retain_graph=True)


class Marginal:
    """Evaluates the loss at outer coordinates, which are float64 tensors on the host."""

    def __init__(self, density: Density, names: Collection[str], room: float) -> None:
        self.density, self._room = density, room
        self.inner = Layout(b for b in density.layout.blocks if b.name in names)
        self.outer = Layout(b for b in density.layout.blocks if b.name not in names)
        self.is_inner = torch.zeros_like(density.start, dtype=torch.bool)
        for name in names:
            self.is_inner[density.layout.slices[name]] = True
        self.evaluations, self.max_evaluations = 0, math.inf
        self.work = 0  # About how many numbers one operation of the model handles.
        self._groups: Sequence[Tensor] = ()
        self._is_readable = True

    def joined(self, outer: Tensor, inner: Tensor) -> Tensor:
        """The flat point of the density. Columns are kept."""
        flat = inner.new_empty((len(self.is_inner), *inner.shape[1:]))
        flat[self.is_inner], flat[~self.is_inner] = inner, outer.to(inner.device)
        return flat

    def efforts(self) -> tuple[Effort, Effort, Effort]:
        """For the first steps, for getting near, and the most that the model's size allows."""
        passes = 30_000_000 // self.work
        exact = min(max(passes, 96), 1000, 50_000_000 // self.inner.size)
        probes = min(max(passes // (4 * len(self._groups)), 8), 64)
        if passes >= 200:
            near = Effort(min(exact, 24), 4, 1e-5)
            return near, near, Effort(exact, probes, EXACT_ACCURACY)
        # In a large model, the noise of the probes is far above the error of these solves.
        near = Effort(min(exact, 24), 2, 1e-4)
        return near._replace(accuracy=1e-3), near, Effort(exact, probes, 1e-5)

    def estimate(self, outer: Tensor, start: Tensor, effort: Effort) -> Estimate:
        """Raises `Undefined` if there is no conditional mode to be found from `start`."""
        # In a large model, the error is spread too thinly over the coordinates to matter as much.
        aim = 100 * effort.accuracy**2 * (len(start) if len(start) > 5000 else 1)
        try:
            inner, hessian = self.conditional_mode(outer, start, aim)
            return self._estimate(outer, inner, hessian, effort)
        except (NotPositive, torch.linalg.LinAlgError):
            raise Undefined("the density is not strictly concave at their mode") from None

    def conditional_mode(
        self, outer: Tensor, start: Tensor, aim: float
    ) -> tuple[Tensor, ReducedHessian]:
        """The mode, to a squared distance of `aim` standard deviations, and the Hessian there.

        Newton's steps reuse one Hessian for as long as they converge quickly.
        """
        outer = outer.to(start.device)
        leaf = start.detach().requires_grad_()
        loss, before = self._loss(outer, leaf), math.inf
        hessian = assembled = None
        for _ in range(_INNER_STEPS):
            slope = _gradient(loss, [leaf], create_graph=True)[0]
            if not (loss.isfinite() and slope.isfinite().all()):
                raise Undefined("the density or its gradient is not finite")
            if is_fresh := hessian is None:
                self.work = max(self.work, longest_vector(loss))
                hessian, assembled = self._reduced_hessian(slope, leaf)
            assert hessian is not None
            step = hessian.descent_step(slope.detach())
            distance = -(step @ slope).item()
            if distance <= aim or _NEAR_MODE >= distance > before / 2:
                if not (is_fresh or (assembled is not None and assembled.matches(slope, leaf))):
                    hessian, _ = self._reduced_hessian(slope, leaf)
                return leaf.detach(), hessian
            if distance > before / 10 and not is_fresh:
                hessian, before = None, math.inf
                continue
            before = distance
            leaf, loss = self._backtrack(outer, leaf.detach(), loss.item(), step, distance)
        raise Undefined("Newton's method does not reach their mode")

    def hessian_at(
        self, outer: Tensor, inner: Tensor
    ) -> tuple[ScaledHessian, SparseHessian | None]:
        leaf = inner.detach().requires_grad_()
        loss = self._loss(outer.to(inner.device), leaf)
        return self._hessian(_gradient(loss, [leaf], create_graph=True)[0], leaf)

    def multipliers(self, outer: Tensor, inner: Tensor) -> Tensor:
        """Which outer coordinates act only by multiplying the effects, as a non-centred scale does.

        Their own priors aside, the density does not depend on them while the effects are zero.
        """
        leaf = outer.to(inner.device).detach().requires_grad_()
        terms = self._terms(leaf, torch.zeros_like(inner))
        rest = [term for name, term in terms.items() if name not in self.outer.slices]
        return _gradient(_total(rest), [leaf])[0].cpu() == 0

    def _backtrack(
        self, outer: Tensor, inner: Tensor, loss: float, step: Tensor, slope: float
    ) -> tuple[Tensor, Tensor]:
        rounding = torch.finfo(inner.dtype).eps ** (2 / 3) * (1 + abs(loss))
        for halvings in range(40):
            leaf = (inner + step / 2**halvings).requires_grad_()
            trial = self._loss(outer, leaf)
            if -math.inf < trial.item() <= loss + rounding - 1e-4 * slope / 2**halvings:
                # A short step that gains nothing has run into a kink.
                if halvings > 2 and loss - trial.item() < 1e-5 * min(slope, 1) and slope > 1e-3:
                    break
                return leaf, trial
        raise Undefined("Newton's method does not reach their mode")

    def _reduced_hessian(
        self, slope: Tensor, leaf: Tensor
    ) -> tuple[ReducedHessian, SparseHessian | None]:
        whole, assembled = self._hessian(slope, leaf)
        return ReducedHessian(whole, assembled.complement if assembled else None), assembled

    def _hessian(self, slope: Tensor, leaf: Tensor) -> tuple[ScaledHessian, SparseHessian | None]:
        assembled = sparse_hessian(slope, leaf, self._room) if self._is_readable else None
        self._is_readable = assembled is not None

        def by_columns(block: Tensor) -> Tensor:
            return torch.stack([_gradient(slope @ column, [leaf])[0] for column in block.T], 1)

        shapes = list(self.inner.shapes.values())
        self._groups = split_groups(shapes, assembled.direct if assembled else None, leaf.device)
        diagonal = assembled.diagonal if assembled else None
        hessian = ScaledHessian(assembled or by_columns, diagonal, self._groups, leaf.detach())
        self.work = max(self.work, assembled.entries // 8 if assembled else 0)
        return hessian, assembled

    def _estimate(
        self, outer: Tensor, inner: Tensor, hessian: ReducedHessian, effort: Effort
    ) -> Estimate:
        determinant = Determinant(hessian, effort)
        leaves = [outer.to(inner.device).detach().requires_grad_(), inner.detach().requires_grad_()]
        terms = self._terms(*leaves)
        loss = -_total(terms.values())
        prior_gradient = torch.zeros_like(outer)
        for name in (b.name for b in self.outer.blocks if b.constrained and b.name in terms):
            part = self.outer.slices[name]
            prior_gradient[part] = -_gradient(terms[name], leaves[:1])[0][part].cpu()
        slopes = _gradient(loss, leaves, create_graph=True)
        rows = [torch.cat(self._counted_gradient(entry, leaves)) for entry in slopes[0]]
        joint = torch.stack(rows, 1) if rows else inner.new_zeros(len(inner), 0)
        own, mixed = joint.split([len(outer), len(inner)])
        sensitivity = -determinant.solve(mixed) if rows else mixed
        # The profile's curvature may be a millionth of `own`. This term leaves it only the square
        # of the solve's error.
        residual = mixed + hessian.whole.unscaled(sensitivity) if rows else mixed

        def total(by_outer: Tensor, by_inner: Tensor) -> Tensor:
            """The derivative along the path of the conditional mode."""
            return (by_outer + by_inner @ sensitivity).detach().cpu()

        def trace(lefts: Tensor, rights: Tensor) -> Tensor:
            found, width = torch.zeros_like(outer), max(_ENTRIES_IN_MEMORY // self.work, 1)
            for start in range(0, lefts.shape[1] if rows else 0, width):
                pairs = zip(*(x.T[start : start + width] for x in (lefts, rights)), strict=True)
                forms = [
                    self._counted_gradient(slopes[1] @ right, leaves[1:], create_graph=True)[0]
                    @ left
                    for left, right in pairs
                ]
                found += total(*_gradient(torch.stack(forms).sum(), leaves))
            return found

        exact = trace(*determinant.exact_pairs())
        logs, traces = zip(
            *((log, exact + trace(*pairs)) for log, *pairs in determinant.replicates()), strict=True
        )
        base = loss.item() - len(inner) * math.log(2 * math.pi) / 2
        estimate = Estimate(
            position=outer,
            inner=inner,
            sensitivity=sensitivity,
            losses=base + outer.new_tensor(logs) / 2,
            profile_gradient=total(*slopes),
            determinant_gradients=torch.stack(traces) / 2,
            prior_gradient=prior_gradient,
            profile_hessian=(own + (mixed + residual).T @ sensitivity).cpu(),
            conditional_curvature=own.diagonal().cpu(),
        )
        if not (estimate.gradient.isfinite().all() and estimate.profile_hessian.isfinite().all()):
            raise Undefined("the derivatives of the density are not finite")
        return estimate

    def _loss(self, outer: Tensor, inner: Tensor) -> Tensor:
        try:
            return -_total(self._terms(outer, inner).values())
        except torch.linalg.LinAlgError:  # A trial step has made a covariance singular.
            return inner.new_full((), math.inf)

    def _terms(self, outer: Tensor, inner: Tensor) -> dict[str, Tensor]:
        self._count_evaluation()
        pieces = (self.outer.split(outer) if self.outer.blocks else {}) | self.inner.split(inner)
        return self.density.terms(pieces)

    def _counted_gradient(
        self, output: Tensor, leaves: Sequence[Tensor], *, create_graph: bool = False
    ) -> list[Tensor]:
        self._count_evaluation()
        return _gradient(output, leaves, create_graph=create_graph)

    def _count_evaluation(self) -> None:
        if self.evaluations >= self.max_evaluations:
            raise OutOfEvaluations
        self.evaluations += 1


def _total(terms: Iterable[Tensor]) -> Tensor:
    return functools.reduce(operator.add, terms)
