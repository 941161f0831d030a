"""PyTensor's linear algebra in torch. Every rule here takes leading batch dimensions too."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, linalg

from ppl_devices.models.pymc.lowering._scalar import cast, op_name
from ppl_devices.models.pymc.lowering.builder import Builder, NotLowered, Value


def _nan_where(failed: Tensor, matrix: Tensor) -> Tensor:
    return torch.where(failed[..., None, None], math.nan, matrix)


def _cholesky(op: Any, matrix: Tensor) -> Tensor:
    factor, info = linalg.cholesky_ex(matrix, upper=not op.lower)
    return _nan_where(info != 0, factor)


def _inverse(op: Any, matrix: Tensor) -> Tensor:
    inverse, info = linalg.inv_ex(matrix)
    return _nan_where(info != 0, inverse)


def _triangle(matrix: Tensor, lower: bool) -> Tensor:
    return matrix.tril() if lower else matrix.triu()


def _mirrored(matrix: Tensor, lower: bool) -> Tensor:
    return _triangle(matrix, lower) + (matrix.tril(-1) if lower else matrix.triu(1)).mT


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
    return tuple(linalg.eigh(matrix, getattr(op, "UPLO", None) or ("L" if op.lower else "U")))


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
    "Expm": lambda op, a: linalg.matrix_exp(a),
    "BatchedDiag": lambda op, a: a.diag_embed() if a.dim() == 2 else a.diagonal(0, 1, 2),
    "PosDefMatrix": lambda op, a: linalg.cholesky_ex(a.detach())[1] == 0,
}


def is_linalg(op: Any) -> bool:
    return op_name(op) in _FUNCTIONS or op_name(op) == "ExtractDiag"


def lower_linalg(builder: Builder, op: Any, node: Any, values: list[Value], batch_dims: int) -> Any:
    if op_name(op) == "ExtractDiag":
        return builder.emit(_diagonal, op, values[0], batch_dims)
    operands = [cast(builder, value, "f") for value in values]
    if len(node.outputs) > 1:
        return builder.emit_many(len(node.outputs), _FUNCTIONS[op_name(op)], op, *operands)
    result = builder.emit(_FUNCTIONS[op_name(op)], op, *operands)
    return cast(builder, result, np.dtype(node.outputs[0].dtype).kind)
