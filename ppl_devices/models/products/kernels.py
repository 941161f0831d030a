"""`X @ v`, `X.T @ u` and `(X * X).T @ u`, on all cores or on a device."""

import copy
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from typing import Any, NamedTuple, Protocol

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from ppl_devices.compiler.trace.sparse import sparse_product
from ppl_devices.core.memory import is_out_of_memory
from ppl_devices.core.placement import Placement, dtype_name
from ppl_devices.core.staging import shared_tensor
from ppl_devices.models.errors import ModelError

# With fewer entries than this each, threads cost more than they save.
ENTRIES_PER_THREAD = 400_000
_ENTRIES_PER_PIECE = 2_000_000
# Gathering is up to three times as fast as scattering, but needs a transposed copy. A long search
# over a matrix of moderate size earns one.
_PASSES_BEFORE_TRANSPOSING = 200
_MOST_ENTRIES_TRANSPOSED = 10_000_000


class Kernel(Protocol):
    shape: tuple[int, int]
    threads: int
    passes: int  # How many products have been taken.

    def multiply(self, dense: Tensor, *, transposed: bool, squared: bool = False) -> Tensor:
        """The product with a vector or matrix. `squared` squares each stored value first."""

    def on_host(self, *, transposed: bool) -> scipy.sparse.csr_array:
        """The matrix, which must not be changed."""


class Csr(NamedTuple):
    """A matrix on the host. Indices may be unsorted or repeated."""

    values: np.ndarray
    indices: np.ndarray
    indptr: np.ndarray
    columns: int

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.indptr) - 1, self.columns

    def checked(self) -> "Csr":
        """The kernels do not check bounds."""
        values, indices, indptr, columns = self
        is_whole = len(indptr) > 0 and indptr[0] == 0 and indptr[-1] <= len(indices) == len(values)
        if not is_whole or (indptr[1:] < indptr[:-1]).any():
            raise ModelError(
                f"A sparse matrix has corrupt row pointers for its {len(indices)} indices and "
                f"{len(values)} values. Build it again with SciPy."
            )
        values, indices = values[: indptr[-1]], indices[: indptr[-1]]
        if len(indices) and not 0 <= indices.min() <= indices.max() < columns:
            raise ModelError(
                f"A sparse matrix has column indices from {indices.min()} to {indices.max()}; "
                f"expected 0 to {columns - 1}. Build it again with SciPy."
            )
        return Csr(values, indices, indptr, columns)


def make_kernel(matrix: Csr, placement: Placement, *, recordable: bool = False) -> Kernel:
    """`recordable` rules out SciPy's kernels, whose calls the compiler cannot see."""
    matrix = matrix.checked()
    assert placement.dtype is not None
    uses_scipy = placement.device.type == "cpu" and not recordable
    values = np.ascontiguousarray(matrix.values, dtype_name(placement.dtype))
    index_dtype = np.dtype(np.int32 if max(len(values), *matrix.shape) < 2**31 else np.int64)
    if uses_scipy:  # It reads the indices where they are, so narrower ones would be a second copy.
        index_dtype = np.result_type(matrix.indices, matrix.indptr, index_dtype)
    indices, indptr = (np.ascontiguousarray(a, index_dtype) for a in matrix[1:3])
    if uses_scipy:
        return HostKernel(Csr(values, indices, indptr, matrix.columns))
    parts = [shared_tensor(array).to(placement.device) for array in (values, indices, indptr)]
    return DeviceKernel(parts[0], parts[1], parts[2], matrix.columns)


class _Piece(NamedTuple):
    rows: slice
    matrix: Any
    transpose: Any


class HostKernel:
    """SciPy's kernels, which release the GIL, on views of the rows."""

    def __init__(self, matrix: Csr) -> None:
        self.shape, self.passes = matrix.shape, 0
        self._values, self._matrix = matrix.values, matrix
        self._transpose: scipy.sparse.csr_array | None = None
        entries = len(matrix.values)
        # Each piece adds a vector of length `columns` to the transposed product.
        most = max(1, entries // max(ENTRIES_PER_THREAD, 2 * matrix.columns))
        self.threads = min(torch.get_num_threads(), most)
        each = max(1, entries // (self.threads * max(_ENTRIES_PER_PIECE, 20 * matrix.columns)))
        cuts = np.searchsorted(matrix.indptr, np.linspace(0, entries, self.threads * each + 1))
        cuts[-1] = self.shape[0]
        pieces = [_piece(matrix, start, stop) for start, stop in itertools.pairwise(cuts)]
        self._shares = [pieces[start : start + each] for start in range(0, len(pieces), each)]
        self._pool = ThreadPoolExecutor(self.threads - 1) if self.threads > 1 else None

    def multiply(self, dense: Tensor, *, transposed: bool, squared: bool = False) -> Tensor:
        self.passes += 1
        is_moderate = len(self._values) <= _MOST_ENTRIES_TRANSPOSED
        if self.passes == _PASSES_BEFORE_TRANSPOSING and is_moderate:
            self._shares = self._in_parallel(lambda share: list(map(_gathering, share)))
        array = np.ascontiguousarray(dense.detach().numpy())
        squared = squared and not self._is_own_square

        def add_product(piece: _Piece, operand: np.ndarray, total: np.ndarray) -> None:
            matrix = piece.transpose if transposed else piece.matrix
            if squared:
                matrix = copy.copy(matrix)
                matrix.data = np.square(matrix.data)
            _add_product(matrix, operand, total)

        def add_up(share: Sequence[_Piece]) -> np.ndarray:
            total = np.zeros((self.shape[1], *array.shape[1:]), array.dtype)
            for piece in share:
                add_product(piece, array[piece.rows], total)
            return total

        if transposed:
            return torch.from_numpy(functools.reduce(operator.iadd, self._in_parallel(add_up)))
        result = np.empty((self.shape[0], *array.shape[1:]), array.dtype)

        def fill(share: Sequence[_Piece]) -> None:
            for piece in share:
                result[piece.rows] = 0
                add_product(piece, array, result[piece.rows])

        self._in_parallel(fill)
        return torch.from_numpy(result)

    def on_host(self, *, transposed: bool) -> scipy.sparse.csr_array:
        matrix = _assemble(scipy.sparse.csr_array, self.shape, *self._matrix[:3])
        if not transposed:
            return matrix
        transpose = matrix.T.tocsr() if self._transpose is None else self._transpose
        self._transpose = transpose if matrix.nnz <= _MOST_ENTRIES_TRANSPOSED else None
        return transpose

    @functools.cached_property
    def _is_own_square(self) -> bool:
        return not len(self._values) or bool(self._values.min() == self._values.max() == 1)

    def _in_parallel(self, work: Callable[[Sequence[_Piece]], Any]) -> list[Any]:
        first, *rest = self._shares
        futures = [self._pool.submit(work, share) for share in rest] if self._pool else []
        return [work(first), *(future.result() for future in futures)]


def _piece(matrix: Csr, start: int, stop: int) -> _Piece:
    indptr = matrix.indptr[start : stop + 1]
    stored = slice(indptr[0], indptr[-1])
    parts = matrix.values[stored], matrix.indices[stored], indptr - indptr[0]
    shape = (int(stop - start), matrix.columns)
    rows = _assemble(scipy.sparse.csr_array, shape, *parts)
    if rows.nnz < shape[0]:  # Stepping through empty rows would cost more than the entries do.
        entries = rows.tocoo(copy=False)
        return _Piece(slice(start, stop), entries, entries.T)
    return _Piece(slice(start, stop), rows, _assemble(scipy.sparse.csc_array, shape[::-1], *parts))


def _gathering(piece: _Piece) -> _Piece:
    has_long_columns = piece.matrix.format == "csr" and piece.matrix.nnz > 8 * piece.matrix.shape[1]
    return piece._replace(transpose=piece.transpose.tocsr()) if has_long_columns else piece


def _assemble(kind: Any, shape: Any, values: np.ndarray, indices: Any, indptr: Any) -> Any:
    # The constructors copy arrays that are views of much larger ones.
    matrix = kind(shape, dtype=values.dtype)
    matrix.data, matrix.indices, matrix.indptr = values, indices, indptr
    return matrix


def _add_product(matrix: Any, dense: np.ndarray, total: np.ndarray) -> None:
    kernel = None if matrix.format == "coo" else _in_place_kernel(matrix.format)
    if kernel is not None and dense.ndim == 1 and dense.dtype == matrix.dtype:
        kernel(*matrix.shape, matrix.indptr, matrix.indices, matrix.data, dense, total)
    else:  # A coordinate matrix of one row gives a scalar.
        total += np.reshape(matrix @ dense, total.shape)


@functools.cache
def _in_place_kernel(format: str) -> Callable[..., None] | None:
    """What SciPy's `@` calls, which needs no new array. It is private, so it is tried first."""
    total, index = np.ones(1), np.arange(2, dtype=np.int32)
    try:
        kernel = getattr(import_module("scipy.sparse._sparsetools"), f"{format}_matvec")
        kernel(1, 1, index, index[:1], np.array([2.0]), np.array([3.0]), total)
    except (ImportError, AttributeError, TypeError, ValueError):
        return None
    return kernel if total[0] == 7 else None


class DeviceKernel:
    """Products through the compiler's own operator, which it can record, batch and compile.

    The transpose is built on the device, so the matrix crosses once.
    """

    threads = 1

    def __init__(self, values: Tensor, indices: Tensor, indptr: Tensor, columns: int) -> None:
        rows = len(indptr) - 1
        self.shape, self.passes = (rows, columns), 0
        places = torch.arange(len(values), dtype=indptr.dtype, device=values.device)
        narrow = indptr.dtype is torch.int32
        row_of = torch.searchsorted(indptr, places, right=True, out_int32=narrow).sub_(1)
        del places
        by_column, order = torch.sort(indices, stable=True)
        starts = torch.arange(columns + 1, dtype=indptr.dtype, device=values.device)
        column_pointers = torch.searchsorted(by_column, starts, out_int32=narrow)
        del by_column
        self._parts = {
            False: (indptr, indices, values),
            True: (column_pointers, row_of[order], values[order]),
        }
        self._has_csr = len(values) <= rows * columns  # cuSPARSE refuses more, as repeats give.

    def multiply(self, dense: Tensor, *, transposed: bool, squared: bool = False) -> Tensor:
        self.passes += 1
        indptr, indices, values = self._parts[transposed]
        values = values.square() if squared else values
        dense = dense.detach().contiguous()
        if self._has_csr and len(values):
            try:
                return sparse_product()(indptr, indices, values, dense)
            except RuntimeError as error:  # Not every device has CSR tensors.
                if is_out_of_memory(error):
                    raise
                self._has_csr = False
        rows = torch.repeat_interleave(indptr.diff().long(), output_size=len(values))
        return scattered_product(values, rows, indices, len(indptr) - 1, dense)

    def on_host(self, *, transposed: bool) -> scipy.sparse.csr_array:
        arrays = (part.cpu().numpy() for part in self._parts[transposed][::-1])
        shape = self.shape[::-1] if transposed else self.shape
        return _assemble(scipy.sparse.csr_array, shape, *arrays)


def scattered_product(
    values: Tensor, rows: Tensor, columns: Tensor, length: int, dense: Tensor
) -> Tensor:
    """The product of a matrix in coordinate form, differentiable in `values` too."""
    terms = dense.index_select(0, columns) * values.reshape(-1, *[1] * (dense.dim() - 1))
    return terms.new_zeros((length, *dense.shape[1:])).index_add(0, rows, terms)
