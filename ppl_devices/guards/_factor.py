"""The pseudoinverse of a batch of matrices, in factors, from one pass over their rows."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppl_devices.core.errors import InvalidValueError
from ppl_devices.core.placement import dtype_name, has_float64
from ppl_devices.guards._blocks import BlockPlan

# Below this cut-off, float32's own rounding would decide the rank.
_FINEST_RTOL_IN_FLOAT32 = torch.finfo(torch.float16).eps


class Cutoff(NamedTuple):
    """Singular values at or below a share of the largest count as zero."""

    input_dtype: torch.dtype
    rtol: float | None
    result_dtype: torch.dtype

    def share(self, dtype: torch.dtype, rows: int) -> float:
        """The share, for a factorisation of `rows` rows that is computed in `dtype`."""
        if self.rtol is not None:
            return self.rtol
        # Measured on dummy columns, QR leaves about rows / 100 epsilons, up to one block's rows.
        own_rounding = (8 + min(rows, 100_000) / 16) * torch.finfo(dtype).eps
        return max(torch.finfo(self.input_dtype).eps, own_rounding)

    def dtypes(self, device: torch.device) -> list[torch.dtype]:
        """The dtypes that are fine enough to compute in, cheapest first."""
        if not has_float64(device):
            return [torch.float32]
        is_coarse = self.share(torch.float64, 1) >= _FINEST_RTOL_IN_FLOAT32
        is_half = self.result_dtype.itemsize < 4
        tries_float32 = is_half and is_coarse and not _shortens_products(device)
        return [torch.float32, torch.float64] if tries_float32 else [torch.float64]


def _shortens_products(device: torch.device) -> bool:
    """Whether `set_float32_matmul_precision` lets float32 products keep only three digits."""
    backend: Any = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return backend.matmul.fp32_precision in ("tf32", "bf16")


class Factors(NamedTuple):
    """`pinv(a) = expand @ (a @ whiten).mT`, where `a @ whiten` has orthonormal columns.

    Columns beyond the rank are zero, so matrices of different ranks share a batch.
    """

    expand: Tensor
    whiten: Tensor
    row_space: Tensor  # An orthonormal basis.
    kept: Tensor  # Which columns are within the rank.
    coordinates: Tensor  # `(a @ whiten).mT @ b`, as QR gives it.

    @property
    def dtype(self) -> torch.dtype:
        return self.expand.dtype

    def outside_row_space(self, vectors: Tensor) -> Tensor:
        is_whole = self.kept.sum(-1, keepdim=True) == vectors.shape[-2]
        outside = vectors - self.row_space @ (self.row_space.mT @ vectors)
        return outside.masked_fill(is_whole, 0)


def factorise(a: Tensor, b: Tensor, cutoff: Cutoff, blocks: BlockPlan) -> Factors:
    for dtype in cutoff.dtypes(blocks.device):
        triangle, projected = _triangularise(a, b, dtype, blocks)
        # At deficient rank, unequal column norms magnify rounding: take the finest dtype.
        if is_finite := bool(triangle.isfinite().all() and projected.isfinite().all()):
            factors = _invert(triangle, projected, cutoff.share(dtype, a.shape[1]))
            if factors.kept.all():
                break
    if not is_finite:
        raise _not_finite(a, b, dtype, blocks)
    return factors


def unit_columns(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The matrix with unit-norm columns, and their norms. A zero column is given a norm of one."""
    largest = matrix.abs().amax(-2, keepdim=True)  # Dividing by it keeps the squares finite.
    norms = largest * torch.linalg.vector_norm(matrix / largest, dim=-2, keepdim=True)
    norms = torch.where(largest > 0, norms, 1)
    return matrix / norms, norms


def _triangularise(
    a: Tensor, b: Tensor, dtype: torch.dtype, blocks: BlockPlan
) -> tuple[Tensor, Tensor]:
    """`R` and `Q.mT @ b` of `a = QR`. Each block is factorised beneath the `R` so far."""
    columns, extra = a.shape[-1], b.shape[-1]
    top = torch.empty(len(a), 0, columns + extra, dtype=dtype, device=blocks.device)
    for _, block in blocks.read(dtype, a, b):
        stack = torch.cat([top, torch.cat(block, -1)], -2)
        if extra <= columns:
            top = torch.linalg.qr(stack, mode="r").R[:, :columns]
        else:
            basis, triangle = torch.linalg.qr(stack[..., :columns])
            top = torch.cat([triangle, basis.mT @ stack[..., columns:]], -1)
    return top[..., :columns], top[..., columns:]


def _invert(triangle: Tensor, projected: Tensor, share: float) -> Factors:
    unit, norms = unit_columns(triangle)
    left, values, right = torch.linalg.svd(unit, full_matrices=False)
    kept = (values > share * values[:, :1]).unsqueeze(-2)
    inverse_values = torch.where(kept, 1 / values.unsqueeze(-2), 0)
    right, norms = right.mT, norms.mT
    whiten = right / norms * inverse_values
    coordinates = (left * kept).mT @ projected
    if kept.all() and right.shape[-1] == right.shape[-2]:
        return Factors(whiten, whiten, right, kept, coordinates)

    # The least norm is meant in the caller's units, so the solution lies in the span of the kept
    # columns of `norms * right`. QR of such a matrix is accurate with its large rows first.
    order = norms.argsort(-2, descending=True).expand(right.shape)
    basis, upper = torch.linalg.qr((norms * right).gather(-2, order))
    basis = torch.empty_like(basis).scatter(-2, order, basis) * kept
    identity = torch.eye(upper.shape[-1], dtype=upper.dtype, device=upper.device)
    upper = torch.where(kept & kept.mT, upper, identity)
    expand = torch.linalg.solve_triangular(upper, basis.mT, upper=True).mT * inverse_values
    return Factors(expand, whiten, basis, kept, coordinates)


def _not_finite(a: Tensor, b: Tensor, dtype: torch.dtype, blocks: BlockPlan) -> InvalidValueError:
    for name, batch in (("a", a), ("b", b)):
        if not all(block.isfinite().all() for _, (block,) in blocks.read(dtype, batch)):
            return not_finite(name, batch.dtype)
    return InvalidValueError(f"A column's norm overflows {dtype_name(dtype)}. Scale the data down.")


def not_finite(name: str, dtype: torch.dtype) -> InvalidValueError:
    hint = " A cast to float16 turns values above 65,504 into infinity." * (dtype is torch.float16)
    return InvalidValueError(f"`{name}` holds NaN or infinity. Drop or replace those values.{hint}")
