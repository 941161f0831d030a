"""Nothing densifies: it works on a matrix too large for that, or it raises with advice."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
import scipy.sparse as sp

from ppl_devices import PplDevicesError, sparse
from ppl_devices.sparse import SparseMatrix, shape, structured_dot
from tests.sparse.twins import (
    LARGE,
    PYTHON,
    assert_all_close,
    eager_test_values,
    example,
    memory_below,
    run,
    too_large,
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("mode", [PYTHON, "FAST_COMPILE"], ids=["no rewrites", "rewrites"])
def test_every_operation_and_gradient_runs_on_a_large_matrix(mode):
    large = too_large()
    start, rows = np.cos(np.arange(LARGE)), np.unique(large.tocoo().row)[:50]
    values, b = pytensor.shared(large.data), pytensor.shared(start)
    with eager_test_values():
        x = SparseMatrix(large).with_values(values)
        pairs = [
            (pt.as_tensor(shape(x)), large.shape),
            (x @ b, large @ start),
            (b @ x.T, large @ start),
            (structured_dot(x, b[None, :, None])[0, :, 0], large @ start),
            (x**2 @ b, large.power(2) @ start),
            (x.mean(0), large.mean(0)),
            (x.sum(), large.sum()),
            ((x * b[:, None] / 2).sum(1), start * large.sum(1) / 2),
            (x[rows] @ b, large[rows] @ start),
            ((x * b)[:, rows].map(pt.tanh).sum(), (large * start).tocsc()[:, rows].tanh().sum()),
            (SparseMatrix.hstack([x, x]).sum(1), 2 * large.sum(1)),
            (pytensor.grad(SparseMatrix.vstack([x, x]).sum(), values), np.full(large.nnz, 2)),
            (pytensor.grad((x @ b).sum(), values), start[large.indices]),
        ]
    function = pytensor.function([], [found for found, _ in pairs], mode=mode)
    with memory_below(50 * 2**20):
        results = function()
    assert_all_close(results, [expected for _, expected in pairs])


@pytest.mark.parametrize(
    "operation",
    [
        np.asarray,
        np.exp,
        np.cumsum,
        list,
        pt.as_tensor,
        pt.exp,
        pt.sum,
        lambda x: np.dot(np.ones(7), x),
        lambda x: np.add.reduce(x),
        lambda x: pt.matmul(x, pt.vector()),
        lambda x: pt.concatenate([x, x]),
        lambda x: pt.stack([x, x]),
        lambda x: pt.vector().dot(x),
        lambda x: pytensor.function([], x),
        lambda x: x + 1,
        lambda x: 1 - x,
        lambda x: pt.matrix() + x,
        lambda x: np.ones((7, 5)) - x,
        lambda x: 1 / x,
        lambda x: x / 0,
        lambda x: x * np.nan,
        lambda x: x * np.inf,
        lambda x: x**0,
        lambda x: x**-1,
        lambda x: 2**x,
        lambda x: x // 2,
        lambda x: x < 1,
        lambda x: x == 0,
        lambda x: x.T @ x,
        lambda x: x.map(pt.cos),
        lambda x: x.maximum(1),
        lambda x: x.todense(),
        lambda x: x.std(),
        lambda x: x.eval(),
        lambda x: x.reshape(-1),
    ],
)
def test_what_would_densify_raises_and_says_what_to_write(operation):
    with pytest.raises(PplDevicesError, match=r"(?s)dense.*(X|scale)"):
        operation(SparseMatrix(example()))


def test_a_map_that_stops_keeping_zeros_raises_when_it_runs():
    power = pt.scalar()
    function = pytensor.function(
        [power], (abs(SparseMatrix(example())) ** power).sum(), mode=PYTHON
    )
    assert function(1.5) == pytest.approx((abs(example().toarray()) ** 1.5).sum())
    with pytest.raises(PplDevicesError, match="dense"):
        function(0.0)


def test_toarray_checks_the_size_first():
    large = too_large()
    x, rows = SparseMatrix(large), pt.lvector()
    with memory_below(2**20), pytest.raises(MemoryError, match=r"47\.68 GiB"):
        x.toarray()
    with pytest.raises(PplDevicesError, match="max_bytes"):
        run(x[rows].toarray(), {rows: np.arange(LARGE)})
    with pytest.raises(PplDevicesError, match="280 bytes"):
        SparseMatrix(example()).toarray(max_bytes=279)
    np.testing.assert_array_equal(x[:3].toarray(), large[:3].toarray())


@pytest.mark.parametrize("size", [(3, 2**33), (2**33, 3), (2**33, 2**32)], ids=str)
def test_dimensions_above_32_bits(size):
    rows, columns = [0, size[0] - 1, size[0] - 1], [size[1] - 1, 1, size[1] - 1]
    with memory_below(2**20):
        x = SparseMatrix(sp.coo_array(([1.0, 2.0, 4.0], (rows, columns)), shape=size))
    corner = x[[-1, 1, 0]][:, [1, -1]]
    totals = [x.sum(), (x**2).T.sum(), x.mean() * float(size[0]) * float(size[1])]
    outputs = [*totals, corner @ np.array([1.0, 10.0]), np.ones(3) @ corner, *x.coords]
    function = pytensor.function([], outputs, mode=PYTHON)
    with memory_below(50 * 2**20):
        results = function()
    results += [(x[-2:, :2] ** 2).toarray() ** 0.5]
    if 3 in size:
        assert run(x.sum(1 - size.index(3))).tolist() in ([1, 0, 6], [0, 2, 5])
    assert (x.shape, x.T.shape, x.get_value().shape) == (size, size[::-1], size)
    assert_all_close(results, [7, 21, 7, [42, 0, 10], [2, 5], rows, columns, [[0, 0], [0, 2]]])


def test_a_matrix_held_without_its_empty_rows_behaves_like_any_other(monkeypatch):
    monkeypatch.setattr("ppl_devices.sparse._read.HUGE", 10)
    first = sp.coo_array(([1.0, 2.0, 3.0], ([90, 7, 90], [0, 1, 2])), shape=(100, 3))
    x, b = SparseMatrix(first), np.array([1.0, 10.0, 100.0])
    outputs = [x @ b, (x @ b) @ x, x[[7, 8]] @ b, (x[:, 1:] ** 2).sum(1)]
    for matrix in (first, example(9, 3)):
        x.set_value(matrix)
        dense = matrix.toarray()
        expected = [dense @ b, dense @ b @ dense, dense[[7, 8]] @ b, (dense[:, 1:] ** 2).sum(1)]
        assert_all_close(run(outputs), expected)
        assert x.shape == matrix.shape


def test_tab_completion_offers_only_what_works():
    offered = {name for name in dir(SparseMatrix(sp.eye(2).tocsr())) if name[0] != "_"}
    assert offered == {name for name in vars(SparseMatrix) if name[0] != "_"}
    assert dir(sparse) == ["ICAR", "SparseMatrix", "shape", "structured_dot"]
