"""`lstsq`, `pinv` and `solve`: their arguments, shapes and dtypes."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from ppl_devices.core.checks import is_number
from ppl_devices.core.errors import InvalidValueError, UnsupportedTypeError
from ppl_devices.core.options import RunOptions
from ppl_devices.core.placement import check_dtype_fits
from ppl_devices.guards._factor import Cutoff
from ppl_devices.guards._solve import solve_batch
from ppl_devices.guards._streamed import LeastSquares, LinalgJob, Pseudoinverse


def lstsq(a: Tensor, b: Tensor, rtol: float | None, options: RunOptions) -> Tensor:
    job = _job("lstsq", rtol, options, a=a, b=b)
    return _per_matrix(LeastSquares.apply, a, b, job)


def pinv(a: Tensor, rtol: float | None, options: RunOptions) -> Tensor:
    job = _job("pinv", rtol, options, a=a)
    if a.numel() == 0 or job.device.type == "meta":
        return a.mT.to(job.device, job.dtype, copy=True)
    return Pseudoinverse.apply(a.reshape(-1, *a.shape[-2:]), job).reshape(a.mT.shape)


def solve(a: Tensor, b: Tensor, rtol: float | None, options: RunOptions) -> Tensor:
    job = _job("solve", rtol, options, a=a, b=b)
    if a.shape[-1] != a.shape[-2]:
        raise InvalidValueError(
            f"solve takes a square matrix, and `a` has shape {tuple(a.shape)}. Use policy.lstsq."
        )
    return _per_matrix(solve_batch, a, b, job)


def _per_matrix(work: Callable[..., Tensor], a: Tensor, b: Tensor, job: LinalgJob) -> Tensor:
    """Broadcast as torch does, and hand `work` one batch axis."""
    is_vector = b.dim() == 1 or b.shape == a.shape[:-1]
    targets = b.unsqueeze(-1) if is_vector else b
    batch = _batch_shape(a, targets, b)
    (rows, columns), extra = a.shape[-2:], targets.shape[-1]
    if a.numel() == 0 or b.numel() == 0 or job.device.type == "meta":
        result = a.mT.to(job.device, job.dtype) @ targets.to(job.device, job.dtype)
    elif math.prod(a.shape[:-2]) == 1:  # One matrix is factorised once, for every `b`.
        side_by_side = targets.movedim(-2, 0).reshape(1, rows, -1)
        result = work(a.reshape(1, rows, columns), side_by_side, job)
        result = result.reshape(columns, *batch, extra).movedim(0, -2)
    else:
        flat = [x.expand(*batch, -1, -1).flatten(end_dim=-3) for x in (a, targets)]
        result = work(*flat, job).reshape(*batch, columns, extra)
    return result.squeeze(-1) if is_vector else result


def _batch_shape(a: Tensor, targets: Tensor, b: Tensor) -> torch.Size:
    try:
        if a.shape[-2] == targets.shape[-2]:
            return torch.broadcast_shapes(a.shape[:-2], targets.shape[:-2])
    except RuntimeError:
        pass
    raise InvalidValueError(
        f"`a` has shape {tuple(a.shape)} and `b` {tuple(b.shape)}. Expected `b` to have "
        f"{a.shape[-2]:,} rows, as (..., rows) or (..., rows, k), and batch sizes that broadcast."
    )


def _job(name: str, rtol: float | None, options: RunOptions, **tensors: Tensor) -> LinalgJob:
    for label, tensor in tensors.items():
        _check_operand(name, label, tensor, least_dims=2 if label == "a" else 1)
    if rtol is not None and not (is_number(rtol) and 0 <= rtol < 1):
        raise InvalidValueError(f"rtol must be at least 0 and below 1, or None; found {rtol!r}.")
    dtype = functools.reduce(torch.promote_types, [tensor.dtype for tensor in tensors.values()])
    dtype = dtype if dtype.is_floating_point else torch.get_default_dtype()
    check_dtype_fits(dtype, device := options.placement.device, f"The input of {name}")
    # Integers are exact, so the finest cut-off that their arithmetic allows applies.
    a_dtype = tensors["a"].dtype if tensors["a"].is_floating_point() else torch.float64
    return LinalgJob(name, device, options.memory_limit, dtype, Cutoff(a_dtype, rtol, dtype))


def _check_operand(name: str, label: str, tensor: Tensor, least_dims: int) -> None:
    if not isinstance(tensor, Tensor):
        raise UnsupportedTypeError(
            f"{name} takes tensors, and `{label}` is a {type(tensor).__name__}. Convert it with "
            "torch.as_tensor, which leaves it on the host."
        )
    if tensor.is_complex() or tensor.layout is not torch.strided:
        found = "complex" if tensor.is_complex() else "sparse"
        remedy = f"torch.linalg.{name}" if tensor.is_complex() else ".to_dense(), if that fits"
        raise UnsupportedTypeError(
            f"{name} takes real, dense tensors, and `{label}` is {found}. Use {remedy}."
        )
    if tensor.dim() < least_dims:
        raise InvalidValueError(
            f"`{label}` has shape {tuple(tensor.shape)}, and {name} expects at least {least_dims} "
            "dimensions. Add one with .unsqueeze(-1)."
        )
