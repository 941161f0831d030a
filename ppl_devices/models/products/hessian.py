"""The Hessian of a log density as sparse matrices, read from the graph of its gradient.

A Hessian-vector product by autograd makes a dozen passes over vectors as long as the data, for one
column at a time. Every node of that backward pass is a linear map, so the whole is a product of
sparse matrices. They are multiplied out wherever the result stays sparse: crossed effects leave one
matrix, while a wide design matrix stays as the two factors `X.T` and `D @ X`.
"""

from __future__ import annotations

import functools
import operator
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import torch
from scipy.sparse import csr_array as Matrix
from torch import Tensor

from ppl_devices.core.memory import is_out_of_memory
from ppl_devices.core.placement import Placement
from ppl_devices.core.torch_private import call_node, node_inputs
from ppl_devices.models.products._linear_maps import (
    Unreadable,
    is_same_product,
    on_host,
    read_matrix,
)
from ppl_devices.models.products.kernels import Csr, make_kernel
from ppl_devices.models.products.product import backward_matrix
from ppl_devices.optimize.determinant import Complement

# A stage is a vector: the sum of these matrices times the earlier stages that are their keys.
# Stage 0 is the vector that the Hessian multiplies, and the last stage is the product.
Stage = dict[int, Matrix]
Places = Tensor | slice
_ALL = slice(None)

# Two factors are multiplied out if that takes at most this many operations for each entry.
_MOST_FILL = 6
_BYTES_FOR_AN_ENTRY = 100  # With the fill, and the copies on the way.


class SparseHessian:
    """Products with the Hessian, many columns at a time, on the device.

    Attributes:
        direct: on the host, the part that has been multiplied out.
        diagonal: exact, or `None` if the factors are too deeply nested to give it.
        entries: how many the matrices store.
    """

    def __init__(self, stages: list[Stage], like: Tensor) -> None:
        self._matrices = stages
        self._stages = [
            {source: _multiplier(matrix, like) for source, matrix in stage.items()}
            for stage in stages
        ]
        self.direct = stages[-1].get(0)
        self.diagonal: Tensor | None = None
        if all(stage.keys() == {0} for stage in stages[:-1]):
            diagonal = sum(
                left.multiply(stages[source - 1][0].T).sum(1) if source else left.diagonal()
                for source, left in stages[-1].items()
            )
            self.diagonal = torch.from_numpy(np.asarray(diagonal)).to(like.dtype).to(like.device)
        self.entries = sum(x.nnz for stage in stages for x in stage.values())

    def __call__(self, block: Tensor) -> Tensor:
        values = [block]
        for stage in self._stages:
            parts = (multiply(values[source]) for source, multiply in stage.items())
            values.append(functools.reduce(operator.iadd, parts))
        return values[-1]

    def complement(self, group: Tensor) -> Complement | None:
        """The Schur complement of the coordinates in `group`, if their block is diagonal."""
        direct, diagonal, places = self.direct, self.diagonal, group.cpu().numpy()
        if direct is None or diagonal is None or not (diagonal[group] > 0).all():
            return None
        *factors, last = self._matrices
        rest = np.delete(np.arange(len(diagonal)), places)
        rows = direct[places]
        if rows[:, places].count_nonzero() > len(places) or any(
            stage[0][:, places].count_nonzero() for stage in factors
        ):
            return None
        lift = scipy.sparse.vstack(
            [
                scipy.sparse.diags_array(-1 / on_host(diagonal[group])) @ rows[:, rest],
                scipy.sparse.eye_array(len(rest), dtype=direct.dtype, format="csr"),
            ],
            "csr",
        )[np.argsort(np.concatenate([places, rest]))]
        stages = [*({0: stage[0][:, rest]} for stage in factors), {0: lift}]
        stages.append({source or len(stages): left[rest] for source, left in last.items()})
        product = SparseHessian(stages, diagonal)
        assert product.diagonal is not None
        lower = _multiplier(lift.T.tocsr(), diagonal)
        return Complement(product, product.diagonal, product._stages[-2][0], lower)

    def matches(self, gradient: Tensor, leaf: Tensor, among: Places = _ALL) -> bool:
        """Whether autograd gives the same product with a random vector."""
        probe = _random(leaf[among].shape, leaf)
        if self.diagonal is not None:  # So that rows of every scale count alike.
            weights = self.diagonal.abs().rsqrt().nan_to_num(posinf=1.0)
        else:
            weights = torch.ones_like(probe)
        with torch.enable_grad():
            along = gradient[among] @ (probe * weights)
            expected = torch.autograd.grad(along, leaf, retain_graph=True)[0][among]
        error = (self(probe * weights) - expected) * weights
        rounding = torch.finfo(leaf.dtype).eps ** 0.6
        return bool(error.abs().max() <= rounding * (expected * weights).abs().max())


def sparse_hessian(
    gradient: Tensor, leaf: Tensor, room: float, among: Places = _ALL
) -> SparseHessian | None:
    """The derivative of `gradient` by the vector `leaf`, if it can be read within `room` bytes.

    Args:
        among: the rows and columns that are wanted.
    """
    if gradient.grad_fn is None:
        return None
    try:
        with torch.no_grad(), np.errstate(all="ignore"):
            hessian = SparseHessian(_Assembly(leaf, room).run(gradient, among), leaf)
        return hessian if hessian.matches(gradient, leaf, among) else None
    except Unreadable:
        return None
    except RuntimeError as error:  # Torch has no one class for a missing derivative.
        if is_out_of_memory(error):
            raise
        return None


def longest_vector(output: Tensor) -> int:
    """The size of the largest tensor on the way to `output`, which sets the cost of a pass."""
    nodes = _consumers(output.grad_fn) if output.grad_fn is not None else ()
    return max((shape.numel() for node in nodes for shape, _ in node_inputs(node)), default=1)


class _Term(NamedTuple):
    """`scale[:, None] * matrix @ stage`. A run of elementwise operations changes only `scale`."""

    stage: int
    matrix: Matrix
    scale: np.ndarray | None = None


class _Cotangent:
    """A tensor of the backward pass, as a linear function of stages."""

    def __init__(self, terms: list[_Term]) -> None:
        self.terms = terms
        self.own_stage: int | None = None

    @functools.cached_property
    def matrices(self) -> Stage:
        found: Stage = {}
        for stage, matrix, scale in self.terms:
            if scale is not None:
                values = matrix.data * np.repeat(scale, np.diff(matrix.indptr))
                matrix = Matrix((values, matrix.indices, matrix.indptr), matrix.shape)
            found[stage] = found[stage] + matrix if stage in found else matrix
        return found

    def scaled(self, weights: np.ndarray) -> _Cotangent:
        if weights.min() == weights.max() == 1:
            return self
        terms = self.terms
        if len({term.stage for term in terms}) < len(terms):
            terms = [_Term(*pair) for pair in self.matrices.items()]
        return _Cotangent(
            [t._replace(scale=weights if t.scale is None else t.scale * weights) for t in terms]
        )

    def __add__(self, other: _Cotangent) -> _Cotangent:
        terms = {id(term.matrix): term for term in self.terms}
        for term in other.terms:
            if (same := terms.get(id(term.matrix))) is not None:
                ones = np.ones(term.matrix.shape[0], term.matrix.dtype)
                first, second = (ones if t.scale is None else t.scale for t in (same, term))
                term = term._replace(scale=first + second)
            terms[id(term.matrix)] = term
        return _Cotangent(list(terms.values()))


class _Assembly:
    """One backward pass, with matrices in place of vectors."""

    def __init__(self, leaf: Tensor, room: float) -> None:
        self._leaf, self._room = leaf, room
        self._stages: list[Stage] = []
        self._probes = functools.cache(lambda shape: _random(shape, leaf))

    def run(self, gradient: Tensor, among: Places) -> list[Stage]:
        rows = among.cpu().numpy() if isinstance(among, Tensor) else among
        identity = scipy.sparse.eye_array(
            len(gradient), dtype=on_host(gradient).dtype, format="csr"
        )
        inputs: dict[Any, dict[int, _Cotangent]] = defaultdict(dict)
        inputs[gradient.grad_fn][gradient.output_nr] = _Cotangent([_Term(0, identity[:, rows])])
        waiting, ready, result = _consumers(gradient.grad_fn), [gradient.grad_fn], None
        while ready:
            node = ready.pop()
            for slot, cotangent in inputs.pop(node, {}).items():
                if getattr(node, "variable", None) is self._leaf:
                    result = cotangent
                for (following, place), image in self._through(node, slot, cotangent):
                    earlier = inputs[following].get(place)
                    inputs[following][place] = image if earlier is None else earlier + image
            for following, _ in _edges(node):
                waiting[following] -= 1
                if not waiting[following]:
                    ready.append(following)
        if result is None:
            raise Unreadable
        return [*self._stages, {stage: x[rows] for stage, x in result.matrices.items()}]

    def _through(
        self, node: Any, slot: int, cotangent: _Cotangent
    ) -> Iterator[tuple[tuple[Any, int], _Cotangent]]:
        edges, shape = _edges(node), node_inputs(node)[slot][0]
        if not edges or not shape.numel():
            return
        if (matrix := backward_matrix(node, shape)) is not None:
            yield edges[0], self._multiplied(matrix, cotangent)
            return
        probe, at_ones = self._probes(shape), None
        for index, image in enumerate(call_node(node, slot, probe)):
            if image is None or not image.numel():
                continue
            if image is probe:
                yield edges[index], cotangent
                continue
            if image.numel() == probe.numel():
                at_ones = at_ones or call_node(node, slot, torch.ones_like(probe))
                weights = on_host(at_ones[index])
                if is_same_product(weights * on_host(probe), on_host(image)):
                    if weights.any():
                        yield edges[index], cotangent.scaled(weights)
                    continue
            matrix = read_matrix(lambda x, i=index: call_node(node, slot, x)[i], probe, image)  # type: ignore[misc]
            if matrix.nnz:
                yield edges[index], self._multiplied(matrix, cotangent)

    def _multiplied(self, left: Matrix, cotangent: _Cotangent) -> _Cotangent:
        factors = cotangent.matrices
        counts = np.sum([np.diff(right.indptr) for right in factors.values()], axis=0)
        operations = np.sum(counts.take(left.indices), dtype=np.int64)
        entries = left.nnz + sum(x.nnz for x in factors.values())
        if entries * _BYTES_FOR_AN_ENTRY > self._room:
            raise Unreadable
        if operations <= _MOST_FILL * entries + 100_000:
            return _Cotangent([_product(left, *factor) for factor in factors.items()])
        if cotangent.own_stage is None:
            self._stages.append(factors)
            cotangent.own_stage = len(self._stages)
        # A new object, since terms are merged by the identity of their matrices.
        return _Cotangent([_Term(cotangent.own_stage, Matrix(left))])


def _product(left: Matrix, stage: int, right: Matrix) -> _Term:
    """Where `left` only picks rows, as indexing does, copying them is several times faster."""
    counts = np.diff(left.indptr)
    if counts.max() > 1:
        return _Term(stage, left @ right)
    rows = right[left.indices]
    picked = Matrix(
        (rows.data, rows.indices, rows.indptr[left.indptr]), (len(counts), right.shape[1])
    )
    if (left.data == 1).all():
        return _Term(stage, picked)
    scale = np.zeros(len(counts), left.dtype)
    scale[counts > 0] = left.data
    return _Term(stage, picked, scale)


def _multiplier(matrix: Matrix, like: Tensor) -> Callable[[Tensor], Tensor]:
    if like.device.type != "cpu":
        parts = Csr(matrix.data, matrix.indices, matrix.indptr, matrix.shape[1])
        kernel = make_kernel(parts, Placement(like.device, like.dtype))
        return functools.partial(kernel.multiply, transposed=False)
    # On many columns, torch's kernel is nearly twice as fast as SciPy's.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse (CSR tensor|invariant)|The given NumPy array")
        index = np.int32 if max(matrix.nnz, *matrix.shape) < 2**31 else np.int64  # Faster.
        pointers, columns = (
            torch.from_numpy(np.asarray(x, index)) for x in (matrix.indptr, matrix.indices)
        )
        values = torch.from_numpy(matrix.data).to(like.dtype)
        tensor = torch.sparse_csr_tensor(
            pointers, columns, values, matrix.shape, device=like.device, check_invariants=False
        )

    def multiply(block: Tensor) -> Tensor:
        is_column = block.shape[1:] == (1,)  # The kernel for a vector is faster.
        return (tensor @ block[:, 0])[:, None] if is_column else tensor @ block.contiguous()

    return multiply


def _edges(node: Any) -> list[tuple[Any, int]]:
    return [edge for edge in node.next_functions if edge[0] is not None]


def _consumers(root: Any) -> Counter[Any]:
    """For each node below `root`, how many edges lead to it."""
    counts, pending = Counter({root: 0}), [root]
    while pending:
        for following, _ in _edges(pending.pop()):
            if following not in counts:
                pending.append(following)
            counts[following] += 1
    return counts


def _random(shape: torch.Size, like: Tensor) -> Tensor:
    generator = torch.Generator("cpu").manual_seed(0)
    values = torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu") + 0.5
    return values.to(like.dtype).to(like.device)
