"""Rules for linear algebra. Small cases are loops; torch gives large ones to BLAS and LAPACK."""

from typing import Any

import torch
from torch import Tensor

from ppl_devices.compiler.loops._rules import Result, Rule
from ppl_devices.compiler.loops.builder import Builder, TorchCall
from ppl_devices.compiler.loops.kernel import SUM, Routine
from ppl_devices.compiler.loops.pointwise import formula
from ppl_devices.compiler.loops.values import NoRule, Value

aten = torch.ops.aten

# In multiplications. A matrix that fits the cache is read as fast once a row as once for all rows.
_LARGEST_VECTOR_PRODUCT = 2**18
_LARGEST_MATRIX_PRODUCT = 2**15
_NARROWEST_MATRIX = 4
_LARGEST_FACTORISATION = 2**17


def _product(build: Builder, result: Result, first: Value, second: Value) -> Value:
    left, right = build.stored(first), build.stored(second)
    left = left[None] if left.dim() == 1 else left
    right = right[:, None] if right.dim() == 1 else right
    (rows, inner), columns = left.shape[-2:], right.shape[-1]
    is_wide = min(rows, inner, columns) >= _NARROWEST_MATRIX
    limit = _LARGEST_MATRIX_PRODUCT if is_wide else _LARGEST_VECTOR_PRODUCT
    if rows * inner * columns > limit and sorted([rows, inner, columns])[1] > 1:
        return _blas_product(build, left, right).view(result.shape)
    factors = [
        _long_axis_last(build, left)[..., None],
        _long_axis_last(build, right)[..., None, :, :],
    ]
    terms = formula(build, "{0} * {1}", factors, result.dtype)
    return build.reduce(terms, [len(terms.shape) - 2], SUM).view(result.shape)


def _long_axis_last(build: Builder, matrix: Tensor) -> Tensor:
    """A constant laid out for vector instructions. It shares one copy with its transpose."""
    if matrix.dim() != 2 or not build.is_constant(matrix):
        return matrix
    if matrix.shape[0] > matrix.shape[1]:
        return _long_axis_last(build, matrix.T).T
    key = (matrix.data_ptr(), matrix.shape, matrix.stride(), matrix.dtype)
    if key not in build.copies:
        build.copies[key, "source"] = matrix  # so that its address is not used again
        build.copies[key] = matrix.contiguous()
    return build.copies[key]


def _blas_product(build: Builder, left: Tensor, right: Tensor) -> Tensor:
    target = build.buffer((*left.shape[:-1], right.shape[-1]), left.dtype)
    if build.rows == 1:
        call = TorchCall(_multiply_one_row, [left, right], [target], writes_rows=True)
    elif left.dim() == 2 and len(left) == 1 and build.is_constant(right):
        call = TorchCall(_multiply_vectors, [left[0], right], [target.view(-1)], writes_rows=True)
    elif right.dim() == 2 and right.shape[1] == 1 and build.is_constant(left):
        operands = [right[:, 0], left.T]
        call = TorchCall(_multiply_vectors, operands, [target.view(-1)], writes_rows=True)
    else:
        call = TorchCall(lambda a, b: [a @ b], [left, right], [target])
    build.statements.append(call)
    return target


def _multiply_one_row(left: Tensor, right: Tensor, product: Tensor) -> None:
    torch.matmul(left[0], right[0], out=product[0])


def _multiply_vectors(vectors: Tensor, matrix: Tensor, products: Tensor) -> None:
    torch.mm(vectors, matrix[0], out=products)


def _added_product(
    build: Builder, result: Result, offset: Value, left: Value, right: Value, beta: Any, alpha: Any
) -> Value:
    template = "{0} * {1} + {2} * {3}" if beta else "{0} * {1}"
    if alpha == beta == 1:
        template = "{0} + {2}"
    product = _product(build, result, left, right)
    return formula(build, template, [product, alpha, offset, beta], result.dtype)


def _cholesky(build: Builder, _: Any, matrix: Value, upper: bool, check: bool) -> list[Value]:
    size = matrix.shape[-1]
    if check or not 0 < size**3 <= _LARGEST_FACTORISATION:
        raise NoRule
    factor = build.copy(build.stored(matrix).mT if upper else matrix)
    info = build.buffer(matrix.shape[:-2], torch.int32)
    routine = Routine("cholesky", (size,), 2, size, size**3 // 3 + 1)
    build.call("routine", routine, [info, factor[..., 0, 0]])
    return [factor.mT if upper else factor, info]


def _solve_triangular(
    build: Builder, result: Result, matrix: Value, known: Value, upper: bool, left: bool, unit: bool
) -> Value:
    size = matrix.shape[-1]
    count = result.shape[-1 if left else -2]
    if not 0 < size * size * count <= _LARGEST_FACTORISATION:
        raise NoRule
    triangle = build.stored(matrix).expand(*result.shape[:-2], size, size)
    known = build.stored(known).expand(result.shape)
    if not left:
        triangle, known, upper = triangle.mT, known.mT, not upper
    solution = build.copy(known)
    parameters = (*triangle.stride()[-2:], size, count, upper, unit)
    routine = Routine("solve_triangular", parameters, 1, size * count, size * size * count)
    build.call("routine", routine, [solution[..., 0, 0], triangle[..., 0, 0]])
    return solution if left else solution.mT


def _cholesky_solve(
    build: Builder, result: Result, known: Value, factor: Value, upper: bool
) -> Value:
    lower = build.stored(factor).mT if upper else build.stored(factor)
    half = _solve_triangular(build, result, lower, known, upper=False, left=True, unit=False)
    return _solve_triangular(build, result, lower.mT, half, upper=True, left=True, unit=False)


RULES: dict[Any, Rule] = {
    **dict.fromkeys(
        (aten.dot.default, aten.mv.default, aten.mm.default, aten.bmm.default), _product
    ),
    **dict.fromkeys((aten.addmv.default, aten.addmm.default, aten.baddbmm.default), _added_product),
    aten.linalg_cholesky_ex.default: _cholesky,
    aten.linalg_solve_triangular.default: _solve_triangular,
    aten.cholesky_solve.default: _cholesky_solve,
}
