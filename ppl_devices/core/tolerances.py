"""Every meaning of "the same up to rounding", from the strictest to the loosest."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from ppl_devices.core.placement import CPU, HALF_DTYPES

_Real = TypeVar("_Real", float, Tensor)


def same_evaluation(first: float, second: float, dtype: torch.dtype) -> bool:
    """Whether one piece of code, run twice on one device, can have given both numbers."""
    slack = torch.finfo(dtype).eps ** (2 / 3)
    return math.isclose(first, second, rel_tol=slack, abs_tol=slack)


def same_when_batched(first: Tensor, second: Tensor) -> bool:
    """Whether two results differ by no more than the order of a sum can explain."""
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    first, second = first.cpu(), second.cpu()
    if not first.is_floating_point() or first.numel() == 0:
        return torch.equal(first, second)
    tolerance = torch.finfo(first.dtype).eps ** 0.55
    typical = float(first.abs().nan_to_num(0.0, 0.0).median())
    return torch.allclose(first, second, tolerance, tolerance * typical, equal_nan=True)


def same_update(old: Tensor, found: Tensor, expected: Tensor) -> bool:
    """Whether two optimisers moved `old` alike, measured against the longest move."""
    rounding = 8 * torch.finfo(expected.dtype).eps * expected.abs()
    return not ((found - expected).abs() > 1e-3 * (expected - old).abs().max() + rounding).any()


def rank_tolerance(dtype: torch.dtype) -> float:
    """By what share of its size a value may differ between ranks."""
    return 2e-5 if dtype in (torch.float32, torch.complex64, *HALF_DTYPES) else 1e-8


def same_on_two_ranks(first: float, second: float, dtype: torch.dtype) -> bool:
    """Whether two ranks' log densities, or their lack of one, can be those of one model."""
    slack = rank_tolerance(dtype)
    are_missing = math.isnan(first) and math.isnan(second)
    return are_missing or math.isclose(first, second, rel_tol=slack, abs_tol=100 * slack)


def data_tolerance(is_floating: bool) -> float:
    """By what share of its norm a saved fit's data may differ, as after a cast to float32."""
    return 3e-6 if is_floating else 1e-12


def restart_tolerance(in_float64: bool) -> float:
    """By what share of its size a site's term may differ when a saved fit is evaluated again."""
    return 1e-7 if in_float64 else 3e-4


MOVED_RESTART_SLACK = 30.0
"""It multiplies `restart_tolerance` if the fit has moved to another device or dtype."""


def same_as_stored(stored: Tensor, found: Tensor) -> bool:
    """Whether a site's stored values can be these, even if they were found in float32."""
    slack = 1e-3 * float(found.nan_to_num(0, 0, 0).to(torch.complex128).abs().max()) + 1e-6
    return torch.allclose(stored.to(found.dtype), found, 0, slack, equal_nan=True)


def same_start(stored: Tensor, found: Tensor) -> bool:
    """Whether one `init` can have given both unconstrained points."""
    return torch.allclose(stored.to(found.dtype), found, rtol=1e-3, atol=1e-3)


def stored_allowance(log_density: _Real, in_float64: bool) -> _Real:
    """How far a stored log density may be from the same model's on another device."""
    return (1e-6 if in_float64 else 1e-3) * (10 + abs(log_density))


def term_allowance(term: float, stored: torch.dtype, now: torch.dtype) -> float:
    """How far a site's stored term may be from the same model's, unless it magnifies rounding."""
    if stored is now is torch.float64:
        return min(stored_allowance(term, True), 1e-2 + 1e-9 * abs(term))
    return 4e-6 * (10 + abs(term)) if stored is now else stored_allowance(term, False)


def posterior_allowance(log_density: Tensor) -> Tensor:
    """How far two engines' log densities may differ and still give the same posterior.

    It is generous, as a Cholesky factor can lose digits.
    """
    if log_density.dtype is torch.float64:
        return 1e-2 + 1e-9 * log_density.abs()
    return 0.1 + 1e-3 * log_density.abs()


def is_negligible_in_log_density(size: float, dtype: torch.dtype) -> bool:
    """Whether the rounding error of a sum of this size is too small to matter in a log density."""
    return size < (1e7 if dtype is torch.float64 else 1e3)


_NUDGES = (-8, -4, -2, 2, 4, 8)  # in units of the last bit
_ROUNDING_MARGIN = 20


def magnified_rounding(
    results: Sequence[Tensor], nudged: Callable[[float], Sequence[Tensor]], eps: float
) -> list[Tensor]:
    """How far rounding may move each entry, in a model that has an ill-conditioned solve, say.

    Moving the inputs by their last bits shows that: `nudged(factor)` gives the results for the
    inputs times `factor`. It is infinite where rounding decides whether an entry is finite.
    """
    noise = [torch.zeros_like(result) for result in results]
    for nudge in _NUDGES:
        for most, result, near in zip(noise, results, nudged(1 + nudge * eps), strict=True):
            gap = (near - result).abs().nan_to_num(0, 0)
            most.clamp_(min=gap.masked_fill(near.isfinite() != result.isfinite(), math.inf))
    return [_ROUNDING_MARGIN * most for most in noise]


class _Shares(NamedTuple):
    """An entry may be off by the sum of these shares of its own size, of the median entry's size,
    and of the largest entry's size plus 10.

    The first two are loose, since an ill-conditioned solve magnifies rounding. The last allows for
    an entry that is what remains when large terms cancel.
    """

    own: float
    median: float
    largest: float


_SHARES = {torch.float64: _Shares(1e-5, 1e-6, 1e-10), torch.float32: _Shares(1e-2, 1e-3, 4e-6)}
_SHARES_IN_HALF_PRECISION = _Shares(1e-2, 1e-2, 1e-3)


def agree(found: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    """The check on traced and compiled code: whether each entry is the model's own."""
    return all(_agrees(a.to(CPU), b.to(CPU)) for a, b in zip(found, expected, strict=True))


def _agrees(actual: Tensor, truth: Tensor) -> bool:
    if actual.shape != truth.shape or actual.dtype != truth.dtype:
        return False
    if not (truth.is_floating_point() or truth.is_complex()) or not truth.numel():
        return torch.equal(actual, truth)
    finite = truth.isfinite()
    size = torch.where(finite, truth.abs(), 0)
    shares = _SHARES.get(size.dtype, _SHARES_IN_HALF_PRECISION)
    allowed = shares.own * size + shares.median * size.median() + shares.largest * (size.max() + 10)
    return bool(torch.where(finite, (actual - truth).abs() <= allowed, ~actual.isfinite()).all())
