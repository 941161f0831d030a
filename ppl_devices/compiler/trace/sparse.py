"""Products with sparse constants, as one operator over plain arrays.

Neither `vmap` nor Inductor takes a sparse tensor. The gradient is in the graph by now, so the
operator needs no rule for autograd.
"""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor, fx

from ppl_devices.compiler.errors import UntraceableError
from ppl_devices.compiler.trace._edit import add_constants, insert
from ppl_devices.compiler.trace.record import Trace

aten = torch.ops.aten

_PRODUCTS = frozenset({aten.mm.default, aten.mv.default})
_SUMMED_PRODUCTS = frozenset({aten.addmm.default, aten.addmv.default, aten._sparse_addmm.default})


def replace_sparse_constants(trace: Trace) -> bool:
    """Give a simplified graph three CSR arrays for each sparse constant, which is left unused."""
    graph = trace.graph
    sparse = {n: c for n, c in trace.constants_by_node.items() if c.layout is not torch.strided}
    if not sparse:
        return False

    @functools.cache
    def arrays(node: fx.Node, transposed: bool) -> list[fx.Node]:
        return add_constants(trace, _csr_arrays(sparse[node], transposed))

    for node in [user for user in trace.operations if sparse.keys() & set(user.all_input_nodes)]:
        factors: Any = node.args[-2:]
        transposed = factors[-1] in sparse
        matrix, dense = factors[::-1] if transposed else (factors[0], factors[-1])
        if node.target not in _PRODUCTS | _SUMMED_PRODUCTS or not _is_plain(sparse.get(matrix)):
            raise UntraceableError(
                f"it applies {node.target} to a sparse tensor and a sampled value, and only "
                f"products with a sparse matrix can be traced",
                node.meta.get("line"),
            )
        operands = arrays(matrix, transposed)
        with graph.inserting_before(node):
            if transposed:
                dense = insert(graph, aten.t.default, dense)
            result = insert(graph, sparse_product(), *operands, dense)
            if transposed:
                result = insert(graph, aten.t.default, result)
            if node.target in _SUMMED_PRODUCTS:
                result = insert(graph, aten.mul.Tensor, result, node.kwargs.get("alpha", 1))
                if beta := node.kwargs.get("beta", 1):
                    offset = insert(graph, aten.mul.Tensor, node.args[0], beta)
                    result = insert(graph, aten.add.Tensor, result, offset)
        result.meta.update(node.meta)
        node.replace_all_uses_with(result)
        graph.erase_node(node)
    return True


def _is_plain(matrix: Tensor | None) -> bool:
    return matrix is not None and matrix.dim() == 2 and matrix.dense_dim() == 0


def _csr_arrays(matrix: Tensor, transposed: bool) -> list[Tensor]:
    with warnings.catch_warnings(action="ignore"):  # torch calls its CSR support beta
        matrix = matrix.t() if transposed else matrix
        if matrix.layout is not torch.sparse_csr:
            matrix = matrix.to_sparse_coo().coalesce().to_sparse_csr()
    values = matrix.values()
    # MKL and cuSPARSE would narrow the indices in every product.
    index = torch.int32 if max(len(values), *matrix.shape) < 2**31 else torch.int64
    return [matrix.crow_indices().to(index), matrix.col_indices().to(index), values]


def _multiply(starts: Tensor, columns: Tensor, values: Tensor, dense: Tensor) -> Tensor:
    shape = (len(starts) - 1, len(dense))
    with warnings.catch_warnings(action="ignore"):
        matrix = torch.sparse_csr_tensor(
            starts, columns, values, shape, device=values.device, check_invariants=False
        )
    return (matrix @ dense.contiguous()).contiguous()


def _empty_product(starts: Tensor, columns: Tensor, values: Tensor, dense: Tensor) -> Tensor:
    return dense.new_empty(starts.shape[0] - 1, *dense.shape[1:])


def _multiply_batch(info: Any, dims: Any, *operands: Tensor) -> tuple[Tensor, int]:
    dense = operands[3].movedim(dims[3], -1)
    product = sparse_product()(*operands[:3], dense.flatten(1))
    return product.unflatten(1, dense.shape[1:]), dense.dim() - 1


@functools.cache
def _library() -> torch.library.Library:
    library = torch.library.Library("ppl_devices", "FRAGMENT")
    library.define("csr_product(Tensor starts, Tensor columns, Tensor values, Tensor x) -> Tensor")
    library.impl("csr_product", _multiply, "CompositeExplicitAutograd")
    library.impl("csr_product", _empty_product, "Meta")
    torch.library.register_vmap("ppl_devices::csr_product", _multiply_batch, lib=library)
    return library


def sparse_product() -> Any:
    _library()
    return torch.ops.ppl_devices.csr_product.default
