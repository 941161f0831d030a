"""Going on from a kink that is not at zero, as in quantile regression or at a change point.

Newton steps stall there, since the Hessian knows nothing of kinks. BFGS with a weak Wolfe line
search learns them as very high curvature, and converges (Lewis and Overton, 2013). The test of the
result is theirs too: zero must lie in the convex hull of the gradients close by.
"""

import math
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.optimize
import torch
from torch import Tensor

from ppl_devices.core.placement import CPU
from ppl_devices.optimize._search import Search
from ppl_devices.optimize.objective import Point

MOST_DENSE_COORDINATES = 1000
_MOST_TRIALS = 50
# A gradient counts as close if its tangent plane passes within this of the loss.
_GAP = 1e-4


class _Sample(NamedTuple):
    position: np.ndarray
    loss: float
    gradient: np.ndarray


class KinkSearch:
    """Quasi-Newton steps on the host. `point` is the best that they have evaluated."""

    def __init__(self, search: Search, point: Point, report: Callable[[float], None]) -> None:
        self._search, self.point, self._report = search, point, report
        self._random = np.random.default_rng(0)
        size = point.position.numel()
        self._recent: deque[_Sample] = deque(
            maxlen=0 if size > MOST_DENSE_COORDINATES else 99 + 6 * size
        )

    def run_lbfgs(self, start: Tensor) -> None:
        def loss_and_gradient(position: np.ndarray) -> tuple[float, np.ndarray]:
            return self._evaluate(position)[1:]

        options = {"ftol": 1e-10, "maxls": _MOST_TRIALS}
        scipy.optimize.minimize(
            loss_and_gradient, _on_host(start), jac=True, method="L-BFGS-B", options=options
        )

    def run_bfgs(self) -> None:
        """Until steps gain nothing."""
        best = _on_host(self.point.position)
        unit = 1 + abs(best)
        # Exactly on a kink, the gradient need not lead downhill, and the first step would fail.
        offset = self._search.relative_tol * unit * self._random.normal(size=len(best))
        here = self._evaluate(best + offset)
        inverse = np.diag(unit**2 / (1 + unit * abs(here.gradient)))
        losses = deque([math.inf], maxlen=20 + len(inverse) // 2)
        while losses[0] - here.loss > self._search.negligible:
            there = self._wolfe_step(here, -inverse @ here.gradient)
            if there is None:
                return
            step, change = there.position - here.position, there.gradient - here.gradient
            image, bend = inverse @ change, step @ change
            half = step * (1 + change @ image / bend) / 2 - image
            inverse += (np.outer(step, half) + np.outer(half, step)) / bend
            losses.append(here.loss)
            here = there

    def kinks_if_highest(self, scale: Tensor) -> Tensor | None:
        """How much each slope jumps at `point`, or `None` if it may not be a maximum.

        `scale` is the diagonal of the Hessian, which means something in the other coordinates only.
        """
        search, point = self._search, self.point
        position, reach = _on_host(point.position), math.sqrt(search.tol)
        unit, gap = 1 + abs(position), max(search.negligible, _GAP)

        def is_close(sample: _Sample) -> bool:
            offset = position - sample.position
            error = abs(point.loss - sample.loss - sample.gradient @ offset)
            return error <= gap and all(abs(offset) <= reach * unit)

        close = [self._evaluate(position), *filter(is_close, self._recent)]
        for _ in range(_MOST_TRIALS + 2 * len(position)):
            slopes = unit * np.array([each.gradient for each in close])
            weights = _shortest_combination(slopes)
            shortest = weights @ slopes
            if shortest @ shortest <= search.negligible:
                jumps = np.ptp(slopes[weights > 0], axis=0)
                is_smooth = jumps < 10 * math.sqrt(search.negligible)
                # On the way to infinity the slope vanishes too, but the Newton step does not.
                if (
                    search.size(point, self._on_device(-shortest / unit * is_smooth) / scale)
                    > reach
                ):
                    return None
                return self._on_device(jumps * (~is_smooth | (jumps > jumps.max() / 10)))
            # Look for a kink that way, whose far side shortens the vector.
            length, step = gap / (4 * abs(slopes * shortest).sum(1).max()), -unit * shortest
            short, long = 0.0, math.inf
            for _ in range(_MOST_TRIALS // 2):
                sample = self._evaluate(position + length * step)
                if sample.gradient @ step <= -(shortest @ shortest) / 2:
                    if not is_close(sample):
                        return None
                    short = length
                elif is_close(sample):
                    close.append(sample)
                    break
                else:
                    long = length
                length = (short + long) / 2 if long < math.inf else 3 * length
            else:
                return None
        return None

    def _wolfe_step(self, here: _Sample, direction: np.ndarray) -> _Sample | None:
        """A point that is lower, and at which the slope has risen. It may have jumped to do so."""
        slope = here.gradient @ direction
        short, length, long = 0.0, 1.0, math.inf
        for _ in range(_MOST_TRIALS if slope < 0 else 0):
            there = self._evaluate(here.position + length * direction)
            if not there.loss < here.loss + 1e-4 * length * slope:
                long = length
            elif there.gradient @ direction < 0.5 * slope:
                short = length
            else:
                return there
            length = (short + long) / 2 if long < math.inf else 2 * length
            if -slope * (long - short) < self._search.eps * abs(here.loss):
                break
        return None

    def _evaluate(self, position: np.ndarray) -> _Sample:
        point = self._search.objective.at(self._on_device(position))
        if not point.is_finite:
            return _Sample(position, math.inf, np.zeros_like(position))
        sample = _Sample(_on_host(point.position), point.loss, _on_host(point.gradient))
        point.release()
        self._recent.append(sample)
        if point.loss < self.point.loss:
            self.point = point
            self._report(-point.loss)
        return sample

    def _on_device(self, array: np.ndarray) -> Tensor:
        like = self.point.position
        return torch.tensor(array, dtype=like.dtype, device=CPU).to(like.device)


def _shortest_combination(rows: np.ndarray) -> np.ndarray:
    """The weights of the shortest vector in the convex hull of `rows`."""
    system = np.vstack([rows.T / max(abs(rows).max(), 1), np.ones(len(rows))])
    target = np.r_[np.zeros(rows.shape[1]), 1.0]
    weights, _ = scipy.optimize.nnls(system, target, maxiter=100 * len(rows))
    return weights / weights.sum()


def _on_host(tensor: Tensor) -> np.ndarray:
    return tensor.detach().to(CPU).double().numpy()
