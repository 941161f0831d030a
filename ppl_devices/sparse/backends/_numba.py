"""Kernels for the Numba back end. Every index is checked as it is read."""

from hashlib import sha256
from inspect import getsource
from sys import modules
from typing import Any

import numpy as np
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_and_cache_key

from ppl_devices.core.errors import InvalidValueError
from ppl_devices.sparse._ops import Product, SampledProduct
from ppl_devices.sparse.backends import _checks
from ppl_devices.sparse.backends._checks import (
    BAD_OPERAND,
    BAD_ROW,
    BAD_VALUES,
    CORRUPT,
    SparseIndexError,
)

# Loop indices are unsigned throughout: Numba tests every signed one for wrapping around.


@numba_njit
def _row_count(indices: Any, indptr: Any, rows: Any) -> int:
    if len(indptr) == 0 or indptr[0] != 0 or indptr[-1] != len(indices):
        raise InvalidValueError(CORRUPT)
    if rows is None:
        return len(indptr) - 1
    for row in rows:
        if not 1 - len(indptr) <= row < len(indptr) - 1:
            raise SparseIndexError(BAD_ROW)
    return len(rows)


@numba_njit(inline="always")
def _span(indptr: Any, row: int, stored: int) -> tuple[Any, Any]:
    place = np.uint64(row + len(indptr) - 1 if row < 0 else row)
    start, stop = np.uint64(indptr[place]), np.uint64(indptr[place + np.uint64(1)])
    if start > stop or stop > np.uint64(stored):
        raise InvalidValueError(CORRUPT)
    return start, stop


def _cache_key(op: Any, node: Any) -> str:
    types = [str(variable.type) for variable in node.inputs]
    sources = getsource(modules[__name__]), getsource(_checks)
    return sha256(repr((str(op), types, sources)).encode()).hexdigest()


@register_funcify_and_cache_key(Product)
def _product(op: Product, node: Any, **kwargs: Any) -> tuple[Any, str]:
    transposed, is_vector = op.transposed, node.outputs[0].ndim == 1

    @numba_njit
    def product(
        values: Any, indices: Any, indptr: Any, columns: Any, dense: Any, rows: Any = None
    ) -> Any:
        count, limit = _row_count(indices, indptr, rows), columns.item()
        if len(values) != len(indices):
            raise InvalidValueError(BAD_VALUES)
        if len(dense) != (count if transposed else limit):
            raise InvalidValueError(BAD_OPERAND)
        dense = np.ascontiguousarray(dense)
        result = np.zeros((limit if transposed else count, *dense.shape[1:]), dense.dtype)
        for i in range(count):
            start, stop = _span(indptr, i if rows is None else rows[i], len(indices))
            if is_vector:
                scalar = dense[i] if transposed else result[i]
            for k in range(start, stop):
                column, value = np.uint64(indices[k]), values[k]
                if column >= np.uint64(limit):
                    raise InvalidValueError(CORRUPT)
                if is_vector:
                    if transposed:
                        result[column] += value * scalar
                    else:
                        scalar += value * dense[column]
                elif transposed:
                    for j in range(dense.shape[1]):
                        result[column, j] += value * dense[i, j]
                else:
                    for j in range(dense.shape[1]):
                        result[i, j] += value * dense[column, j]
            if is_vector:  # noqa: SIM102 (Numba prunes only plain conditions)
                if not transposed:
                    result[i] = scalar
        return result

    return product, _cache_key(op, node)


@register_funcify_and_cache_key(SampledProduct)
def _sampled_product(op: SampledProduct, node: Any, **kwargs: Any) -> tuple[Any, str]:
    is_vector = node.inputs[2].ndim == 1

    @numba_njit
    def sampled_product(indices: Any, indptr: Any, left: Any, right: Any, rows: Any = None) -> Any:
        count = _row_count(indices, indptr, rows)
        if len(left) != count or left.shape[1:] != right.shape[1:]:
            raise InvalidValueError(BAD_OPERAND)
        result = np.zeros(len(indices), left.dtype)
        for i in range(count):
            start, stop = _span(indptr, i if rows is None else rows[i], len(indices))
            for k in range(start, stop):
                column = np.uint64(indices[k])
                if column >= np.uint64(len(right)):
                    raise InvalidValueError(CORRUPT)
                if is_vector:
                    result[k] += left[i] * right[column]
                else:
                    for j in range(left.shape[1]):
                        result[k] += left[i, j] * right[column, j]
        return result

    return sampled_product, _cache_key(op, node)
