"""PyTensor's linear algebra in torch, and other Ops whose rules take leading batch dimensions."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, linalg
from torch.nn.functional import pad

from ppl_devices.models.pymc.lowering._scalar import cast, op_name
from ppl_devices.models.pymc.lowering.builder import Builder, NotLowered, Value, static

# Beyond these sizes, the Op is left to PyTensor's better algorithm on the host.
_MOST_SYLVESTER_UNKNOWNS = 256
_MOST_WINDOW_ENTRIES = 2**24
_LONGEST_COMPARED_TABLE = 64


def _nan_where(failed: Tensor, matrix: Tensor) -> Tensor:
    return torch.where(failed[..., None, None], math.nan, matrix)


def _cholesky(op: Any, matrix: Tensor) -> Tensor:
    factor, info = linalg.cholesky_ex(_mirrored(matrix, op.lower), upper=not op.lower)
    return _nan_where(info != 0, factor)


def _inverse(op: Any, matrix: Tensor) -> Tensor:
    inverse, info = linalg.inv_ex(matrix)
    return _nan_where(info != 0, inverse)


def _triangle(matrix: Tensor, lower: bool) -> Tensor:
    return matrix.tril() if lower else matrix.triu()


def _mirrored(matrix: Tensor, lower: bool) -> Tensor:
    """The symmetric matrix with this triangle, to which alone the gradient then goes.

    Torch's factorisations read one triangle too, but share the gradient between both.
    """
    is_read = _triangle(matrix.new_ones(matrix.shape[-2:], dtype=torch.bool), lower)
    return torch.where(is_read, matrix, matrix.mT)


def _solver(solve: Callable[[Any, Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def run(op: Any, a: Tensor, b: Tensor) -> Tensor:
        batch_dims = b.dim() - op.b_ndim
        if op.b_ndim == 1 and batch_dims and a.shape[:-2].numel() == 1:
            # One matrix for all vectors: broadcasting would copy it for each.
            columns = b.reshape(-1, b.shape[-1]).mT
            return solve(op, a.reshape(a.shape[-2:]), columns).mT.reshape(b.shape)
        return solve(op, a, b[..., None])[..., 0] if op.b_ndim == 1 else solve(op, a, b)

    return run


def _solve(op: Any, a: Tensor, b: Tensor) -> Tensor:
    if op.assume_a in ("sym", "pos", "her"):
        a = _mirrored(a, op.lower)
    elif op.assume_a != "gen":
        raise NotLowered
    return _solve_general(a, b)


def _solve_general(a: Tensor, b: Tensor) -> Tensor:
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    solution, info = linalg.solve_ex(a, b.expand(*batch, *b.shape[-2:]))
    return _nan_where(info != 0, solution)


def _solve_triangular(op: Any, a: Tensor, b: Tensor) -> Tensor:
    return linalg.solve_triangular(a, b, upper=not op.lower, unitriangular=op.unit_diagonal)


def _cholesky_solve(op: Any, factor: Tensor, b: Tensor) -> Tensor:
    return torch.cholesky_solve(b, _triangle(factor, op.lower), upper=not op.lower)


def _eigh(op: Any, matrix: Tensor, *generalised: Tensor) -> Any:
    if generalised:
        raise NotLowered
    lower = op.UPLO == "L" if hasattr(op, "UPLO") else op.lower
    return tuple(linalg.eigh(_mirrored(matrix, lower)))


def _sylvester(op: Any, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """`a @ x + x @ b = c`, as one linear system in the entries of `x`."""
    size = a.shape[-1] * b.shape[-1]
    if size > _MOST_SYLVESTER_UNKNOWNS:
        raise NotLowered
    rows, columns = (torch.eye(x.shape[-1], dtype=x.dtype, device=x.device) for x in (a, b))
    system = (
        a[..., :, None, :, None] * columns[:, None]
        + rows[:, None, :, None] * b.mT[..., None, :, None, :]
    )
    solution = _solve_general(
        system.reshape(*system.shape[:-4], size, size), c.flatten(-2)[..., None]
    )
    return solution.reshape(*solution.shape[:-2], *c.shape[-2:])


def _block_diagonal(op: Any, *blocks: Tensor) -> Tensor:
    batch = np.broadcast_shapes(*(block.shape[:-2] for block in blocks))
    edges = [0, *itertools.accumulate(block.shape[-1] for block in blocks)]
    bands = [
        pad(block, (start, edges[-1] - stop)).expand(*batch, -1, -1)
        for block, (start, stop) in zip(blocks, itertools.pairwise(edges), strict=True)
    ]
    return torch.cat(bands, -2)


def _fill_diagonal(op: Any, matrix: Tensor, value: Tensor) -> Tensor:
    if matrix.dim() != value.dim() + 2:
        raise NotLowered
    is_diagonal = torch.eye(*matrix.shape[-2:], dtype=torch.bool, device=matrix.device)
    return torch.where(is_diagonal, value[..., None, None], matrix)


def _convolve(first: Tensor, second: Tensor, is_full: bool) -> Tensor:
    """By windows and a sum, which the compiler has loops for, as it has none for `conv1d`."""
    kernel, signal = sorted((first, second), key=lambda x: x.shape[-1])
    width = kernel.shape[-1]
    if signal.numel() * width > _MOST_WINDOW_ENTRIES:
        raise NotLowered
    signal = pad(signal, (width - 1, width - 1)) if is_full else signal
    ends = torch.arange(width - 1, signal.shape[-1], device=signal.device)
    windows = signal[..., ends - torch.arange(width, device=signal.device)[:, None]]
    return (windows * kernel[..., None]).sum(-2)


def _search_sorted(op: Any, table: Tensor, x: Tensor, *order: Tensor) -> Tensor:
    """A short table is searched by comparing with all of it, which the compiler has loops for."""
    if table.shape[:-1].numel() != 1:
        raise NotLowered
    table = table.reshape(-1)
    table = table[order[0].reshape(-1).long()] if order else table
    if len(table) > _LONGEST_COMPARED_TABLE:
        return torch.searchsorted(table.contiguous(), x.contiguous(), side=op.side)
    return (table < x[..., None] if op.side == "left" else table <= x[..., None]).sum(-1)


def _diagonal(op: Any, x: Tensor, batch_dims: int = 0) -> Tensor:
    return x.diagonal(op.offset, op.axis1 + batch_dims, op.axis2 + batch_dims)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Dot": lambda op, a, b: a @ b,
    "Cholesky": _cholesky,
    "MatrixInverse": _inverse,
    "MatrixPinv": lambda op, a: linalg.pinv(a, hermitian=op.hermitian),
    "Solve": _solver(_solve),
    "SolveTriangular": _solver(_solve_triangular),
    "CholeskySolve": _solver(_cholesky_solve),
    "Det": lambda op, a: linalg.det(a),
    "SLogDet": lambda op, a: tuple(linalg.slogdet(a)),
    "LogDet": lambda op, a: linalg.slogdet(a)[1],
    "Eigh": _eigh,
    "SearchsortedOp": _search_sorted,
    "SolveSylvester": _sylvester,
    "BlockDiagonal": _block_diagonal,
    "FillDiagonal": _fill_diagonal,
    "Expm": lambda op, a: linalg.matrix_exp(a),
    "BatchedDiag": lambda op, a: a.diag_embed() if a.dim() == 2 else a.diagonal(0, 1, 2),
    "PosDefMatrix": lambda op, a: linalg.cholesky_ex(a.detach())[1] == 0,
}


def is_linalg(op: Any) -> bool:
    return op_name(op) in _FUNCTIONS or op_name(op) in ("ExtractDiag", "Convolve1d")


def lower_linalg(builder: Builder, op: Any, node: Any, values: list[Value], batch_dims: int) -> Any:
    if op_name(op) == "ExtractDiag":
        return builder.emit(_diagonal, op, values[0], batch_dims)
    operands = [cast(builder, value, "f") for value in values]
    if len(node.outputs) > 1:
        return builder.emit_many(len(node.outputs), _FUNCTIONS[op_name(op)], op, *operands)
    if op_name(op) == "Convolve1d":
        result = builder.emit(_convolve, *operands[:2], bool(np.all(static(values[2]))))
    else:
        result = builder.emit(_FUNCTIONS[op_name(op)], op, *operands)
    return cast(builder, result, np.dtype(node.outputs[0].dtype).kind)
