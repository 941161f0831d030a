"""Kernels for the JAX back end, in operations that JAX can differentiate and batch.

Compiled JAX code cannot raise, so an index that is out of range gives NaN.
"""

from typing import Any

import jax.numpy as jnp
from pytensor.graph.basic import Constant
from pytensor.link.jax.dispatch import jax_funcify

from ppl_devices.sparse._ops import Product, SampledProduct
from ppl_devices.sparse.backends import _checks


def _entry_rows(indices: Any, indptr: Any) -> Any:
    steps = jnp.zeros(indices.shape, indptr.dtype)
    return jnp.cumsum(steps.at[indptr[1:-1]].add(1, mode="drop"), dtype=indptr.dtype)


def _take(dense: Any, places: Any) -> Any:
    if dense.shape[0] == 0:
        return jnp.zeros((len(places), *dense.shape[1:]), dense.dtype)
    return jnp.asarray(dense).at[places].get(mode="clip")


def _scatter(terms: Any, places: Any, length: int) -> Any:
    return jnp.zeros((length, *terms.shape[1:]), terms.dtype).at[places].add(terms, mode="drop")


def _if_valid(result: Any, indices: Any, indptr: Any, columns: int, rows: Any) -> Any:
    height = indptr.shape[0] - 1
    valid = (indptr[0] == 0) & (indptr[-1] == len(indices)) & jnp.all(indptr[1:] >= indptr[:-1])
    valid &= jnp.all((indices >= 0) & (indices < columns))
    if rows is not None:
        valid &= jnp.all((rows >= -height) & (rows < height))
    return jnp.where(valid, result, jnp.nan)


@jax_funcify.register(Product)
def _product(op: Product, node: Any, **kwargs: Any) -> Any:
    known = int(node.inputs[3].data) if isinstance(node.inputs[3], Constant) else None

    def product(
        values: Any, indices: Any, indptr: Any, columns: Any, dense: Any, rows: Any = None
    ) -> Any:
        if known is not None:
            columns = known
        elif op.transposed:
            columns = int(columns)  # JAX must know the length of a result while it traces
        else:
            columns = dense.shape[0]
        _checks.check_product(op.transposed, values, indices, indptr, columns, dense, rows)
        height, entry_rows = indptr.shape[0] - 1, _entry_rows(indices, indptr)
        weights = values if dense.ndim == 1 else values[:, None]
        # Shapes must not depend on data here, so a selection costs a pass over all rows.
        if op.transposed:
            if rows is not None:
                dense = _scatter(dense, rows, height)
            result = _scatter(weights * _take(dense, entry_rows), indices, columns)
        else:
            result = _scatter(weights * _take(dense, indices), entry_rows, height)
            result = result if rows is None else _take(result, rows)
        return _if_valid(result, indices, indptr, columns, rows)

    return product


@jax_funcify.register(SampledProduct)
def _sampled_product(op: SampledProduct, **kwargs: Any) -> Any:
    def sampled_product(indices: Any, indptr: Any, left: Any, right: Any, rows: Any = None) -> Any:
        _checks.check_sampled_product(indptr, left, right, rows)
        if rows is not None:
            left = _scatter(left, rows, indptr.shape[0] - 1)
        terms = _take(left, _entry_rows(indices, indptr)) * _take(right, indices)
        result = terms if terms.ndim == 1 else terms.sum(axis=1)
        return _if_valid(result, indices, indptr, right.shape[0], rows)

    return sampled_product
