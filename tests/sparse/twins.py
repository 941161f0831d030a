"""Comparing an expression on a `SparseMatrix` with the same one on a dense tensor."""

import contextlib
import tracemalloc
from functools import cache

import numpy as np
import pytensor
import pytensor.tensor as pt
import scipy.sparse as sp
from pytensor.compile.mode import Mode

from ppl_devices.sparse import SparseMatrix

# No rewrites and no compiler: quick, and the mode in which stock sparse graphs densify.
PYTHON = Mode("py", None)
ROWS, COLUMNS = 7, 5
LARGE = 80_000


def example(rows=ROWS, columns=COLUMNS, seed=0):
    """A CSR matrix in which row 2 and column 3, if it has them, are empty."""
    rng = np.random.default_rng(seed)
    dense = rng.normal(size=(rows, columns)) * (rng.random((rows, columns)) < 0.6)
    dense[2:3] = dense[:, 3:4] = 0
    return sp.csr_array(dense)


@cache
def too_large():
    """A square matrix that would take 48 GiB if it were dense."""
    rng = np.random.default_rng(0)
    places = tuple(rng.integers(LARGE, size=(2, 8_000)))
    return sp.csr_array((rng.normal(size=8_000), places), shape=(LARGE, LARGE))


@contextlib.contextmanager
def memory_below(limit):
    tracemalloc.start()
    try:
        yield
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < limit


def run(outputs, point=None, mode=PYTHON):
    point = point or {}
    function = pytensor.function(list(point), outputs, mode=mode, on_unused_input="ignore")
    return function(*point.values())


def eager_test_values():
    """Compute every variable as it is made (in Python), on the PyTensor that still can."""
    if not hasattr(pytensor.config, "compute_test_value"):
        return contextlib.nullcontext()
    return pytensor.config.change_flags(compute_test_value="raise", cxx="")


def twins(matrix, values):
    """`matrix` with the variable `values` stored in it: sparse, and dense."""
    coo = matrix.tocoo()
    dense = pt.zeros(matrix.shape, values.dtype)[coo.row, coo.col].set(values)
    return SparseMatrix(matrix).with_values(values), dense


def with_gradients(result, variables):
    cost = pt.sin(result + 0.3).sum()
    return [result, *pytensor.grad(cost, list(variables), disconnected_inputs="ignore")]


def assert_all_close(found, expected, tolerance=1e-10):
    for one, other in zip(found, expected, strict=True):
        assert np.shape(one) == np.shape(other)
        np.testing.assert_allclose(one, other, rtol=tolerance, atol=tolerance, equal_nan=False)


def hstack(blocks):
    is_sparse = any(isinstance(block, SparseMatrix) for block in blocks)
    return SparseMatrix.hstack(blocks) if is_sparse else pt.concatenate(blocks, axis=1)


def vstack(blocks):
    is_sparse = any(isinstance(block, SparseMatrix) for block in blocks)
    return SparseMatrix.vstack(blocks) if is_sparse else pt.concatenate(blocks, axis=0)


def mapped(matrix, function):
    return matrix.map(function) if isinstance(matrix, SparseMatrix) else function(matrix)
