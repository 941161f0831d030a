"""Kernels for the PyTorch back end."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from pytensor.link.pytorch.dispatch import pytorch_funcify
from torch import Tensor

from ppl_devices.sparse._ops import Product, SampledProduct
from ppl_devices.sparse.backends import _checks, _scipy


def _entry_rows(indices: Tensor, indptr: Tensor) -> Tensor:
    return torch.repeat_interleave(indptr[1:] - indptr[:-1], output_size=len(indices))


def _scatter(terms: Tensor, places: Tensor, length: int) -> Tensor:
    return terms.new_zeros((length, *terms.shape[1:])).index_add(0, places, terms)


def product(
    transposed: bool,
    values: Tensor,
    indices: Tensor,
    indptr: Tensor,
    columns: Any,
    dense: Tensor,
    rows: Tensor | None = None,
) -> Tensor:
    columns, height = int(columns), len(indptr) - 1
    _checks.check_product(transposed, values, indices, indptr, columns, dense, rows)
    _checks.check_indices(indices, indptr, columns, rows)
    entry_rows = _entry_rows(indices, indptr)
    weights = values if dense.ndim == 1 else values[:, None]
    if transposed:
        if rows is not None:
            dense = _scatter(dense, rows % height, height)
        return _scatter(weights * dense.index_select(0, entry_rows), indices, columns)
    result = _scatter(weights * dense.index_select(0, indices), entry_rows, height)
    return result if rows is None else result.index_select(0, rows % height)


def sampled_product(
    indices: Tensor, indptr: Tensor, left: Tensor, right: Tensor, rows: Tensor | None = None
) -> Tensor:
    _checks.check_sampled_product(indptr, left, right, rows)
    _checks.check_indices(indices, indptr, len(right), rows)
    if rows is not None:
        left = _scatter(left, rows % (len(indptr) - 1), len(indptr) - 1)
    terms = left.index_select(0, _entry_rows(indices, indptr)) * right.index_select(0, indices)
    return terms if terms.ndim == 1 else terms.sum(dim=1)


def _kernel(on_host: Callable[..., Any], anywhere: Callable[..., Tensor]) -> Any:
    # The checks depend on data, which `torch.compile` cannot trace.
    @torch.compiler.disable
    def sparse_kernel(*inputs: Any) -> Tensor:
        tensors = [torch.as_tensor(value) for value in inputs]
        if any(tensor.requires_grad or tensor.device.type != "cpu" for tensor in tensors):
            return anywhere(*tensors)
        # SciPy shares the tensors' memory; torch would copy the matrix to transpose it.
        return torch.from_numpy(on_host(*(tensor.numpy() for tensor in tensors)))

    return sparse_kernel


@pytorch_funcify.register(Product)
def _product(op: Product, **kwargs: Any) -> Any:
    return _kernel(partial(_scipy.product, op.transposed), partial(product, op.transposed))


@pytorch_funcify.register(SampledProduct)
def _sampled_product(op: SampledProduct, **kwargs: Any) -> Any:
    return _kernel(_scipy.sampled_product, sampled_product)
