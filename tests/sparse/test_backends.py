"""Every back end gives the same numbers, and none reads out of bounds."""

import pickle
import subprocess
import sys
from functools import cache

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
import scipy.sparse as sp
import torch
from pytensor.compile.mode import Mode
from pytensor.graph.replace import vectorize_graph
from pytensor.tensor.blockwise import Blockwise

from ppl_devices import PplDevicesError
from ppl_devices.sparse import SparseMatrix
from ppl_devices.sparse._ops import Product, SampledProduct
from tests.sparse.twins import (
    COLUMNS,
    PYTHON,
    ROWS,
    assert_all_close,
    example,
    memory_below,
    run,
    too_large,
    twins,
)

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:Numba will use object mode")]

MATRIX = example()
RNG = np.random.default_rng(2)
MODES = {"python": PYTHON, "c": Mode("c", None), "numba": "NUMBA", "jax": "JAX", "torch": "PYTORCH"}
GOOD = {
    "values": MATRIX.data.astype("float32"),
    "indices": MATRIX.indices.astype("int32"),
    "indptr": MATRIX.indptr.astype("int32"),
    "vector": RNG.normal(size=2 * COLUMNS)[::2],
    "matrix": np.asfortranarray(RNG.normal(size=(4, 2))),
    "rows": np.array([4, -1, 4, 2]),
}


@pytest.fixture(autouse=True)
def without_torch_code_generation():
    """It takes minutes, and our kernels are outside it."""
    with torch.compiler.set_stance("force_eager"):
        yield


@cache
def kernels(mode):
    """One function with each Op and direction, taking raw arrays that a test can spoil."""
    if mode == "jax":
        pytest.importorskip("jax")
    inputs = [pt.tensor(name, dtype=a.dtype, shape=(None,) * a.ndim) for name, a in GOOD.items()]
    values, indices, indptr, vector, matrix, rows = inputs
    forward = Product()(values, indices, indptr, COLUMNS, vector)
    backward = Product(transposed=True)(values, indices, indptr, COLUMNS, matrix, rows)
    sampled = SampledProduct()(indices, indptr, matrix, backward, rows)
    return pytensor.function(inputs, [forward, backward, sampled], mode=MODES[mode])


@pytest.mark.parametrize("mode", MODES)
def test_kernels_equal_dense_arithmetic(mode):
    dense, coo = MATRIX.toarray().astype("float32"), MATRIX.tocoo()
    backward = dense[GOOD["rows"]].T @ GOOD["matrix"]
    outer = np.eye(ROWS)[GOOD["rows"]].T @ GOOD["matrix"] @ backward.T
    expected = [dense @ GOOD["vector"], backward, outer[coo.row, coo.col]]
    assert_all_close(kernels(mode)(**GOOD), expected)


@pytest.mark.parametrize("mode", MODES)
def test_kernels_take_a_matrix_without_entries(mode):
    empty = {name: GOOD[name][:0] for name in ("values", "indices")}
    results = kernels(mode)(**GOOD | empty | {"indptr": GOOD["indptr"] * 0})
    assert_all_close(results, [np.zeros(ROWS), np.zeros((COLUMNS, 2)), np.zeros(0)])


SPOILED = {
    "short values": {"values": GOOD["values"][1:]},
    "short operand": {"vector": GOOD["vector"][1:]},
    "long operand": {"matrix": np.ones((5, 2))},
    "row too high": {"rows": np.array([0, ROWS, 0, 0])},
    "row too low": {"rows": np.array([0, -ROWS - 1, 0, 0])},
    "column too high": {"indices": GOOD["indices"] + 10**9},
    "column too low": {"indices": GOOD["indices"] - 10**9},
    "pointer outside": {"indptr": np.where(np.arange(8) == 4, 10**9, GOOD["indptr"])},
    "no pointers": {"indptr": GOOD["indptr"][:0]},
}


@pytest.mark.parametrize("spoiled", SPOILED)
@pytest.mark.parametrize("mode", MODES)
def test_bad_run_time_input_is_refused(mode, spoiled):
    arguments = GOOD | SPOILED[spoiled]
    if mode == "jax" and spoiled.startswith(("row", "column", "pointer")):
        assert np.isnan(kernels(mode)(**arguments)[1]).all()
    else:
        with pytest.raises(PplDevicesError):
            kernels(mode)(**arguments)


@pytest.mark.filterwarnings("ignore:Skipping .*(Check|Assert)")
@pytest.mark.parametrize("mode", ["numba", "jax", "torch"])
def test_derived_matrices_and_gradients_compile_whole(mode):
    if mode == "jax":
        pytest.importorskip("jax")
    values, b, rows = pt.vector(), pt.vector(), pt.lvector()
    point = {values: MATRIX.data, b: GOOD["vector"], rows: GOOD["rows"]}

    def outputs(x):
        cost = ((x**2)[rows] @ b).sum() + ((x * b).mean(0) ** 2).sum() + (b @ x.T)[0]
        return [cost, *pytensor.grad(cost, [values, b])]

    sparse, dense = twins(MATRIX, values)
    assert_all_close(run(outputs(sparse), point, MODES[mode]), run(outputs(dense), point))


@pytest.mark.parametrize("mode", ["python", "c", "torch"])
def test_a_product_does_not_copy_the_matrix(mode, monkeypatch):
    monkeypatch.setattr("ppl_devices.sparse.backends._scipy.BLOCK", 5_000)
    matrix = sp.csr_array(RNG.normal(size=(600, COLUMNS * 100)))
    x, b = SparseMatrix(matrix), pt.vector()
    function = pytensor.function([b], (x @ b) @ x, mode=MODES[mode])
    function(start := np.ones(x.shape[1]))
    with memory_below(matrix.indices.nbytes / 4):
        result = function(start)
    assert_all_close([result], [matrix.T @ (matrix @ start)])


@pytest.mark.parametrize("mode", MODES)
def test_every_back_end_takes_a_matrix_too_large_to_be_dense(mode):
    if mode == "jax":
        pytest.importorskip("jax")
    large, b, u = too_large(), pt.vector(), pt.vector()
    x, start = SparseMatrix(large), np.cos(np.arange(large.shape[1]))
    product = x @ b
    outputs = [product, *pytensor.grad(None, [b, x.values], known_grads={product: u})]
    expected = [
        large @ start,
        start**2 @ large,
        start[large.tocoo().row] ** 2 * start[large.indices],
    ]
    assert_all_close(run(outputs, {b: start, u: start**2}, MODES[mode]), expected)


def test_scipy_kernels_give_the_same_in_small_blocks(monkeypatch):
    expected = kernels("python")(**GOOD)
    monkeypatch.setattr("ppl_devices.sparse.backends._scipy.BLOCK", 2)
    assert_all_close(kernels("python")(**GOOD), expected)


def test_torch_kernels_run_on_another_device(device):
    from pytensor.link.pytorch.dispatch import pytorch_funcify

    values, indices, indptr, vector, matrix, rows = (
        torch.tensor(array.copy()).to(device) for array in GOOD.values()
    )
    forward = pytorch_funcify(Product())(values, indices, indptr, COLUMNS, vector)
    backward = pytorch_funcify(Product(True))(values, indices, indptr, COLUMNS, matrix, rows)
    sampled = pytorch_funcify(SampledProduct())(indices, indptr, matrix, backward, rows)
    assert {forward.device, backward.device, sampled.device} == {device}
    assert_all_close([r.cpu() for r in (forward, backward, sampled)], kernels("python")(**GOOD))


@pytest.mark.parametrize("batched", ["operand", "values"])
def test_graphs_vectorise(batched):
    values, b = pt.vector(), pt.vector()
    point = {values: MATRIX.data, b: GOOD["vector"]}
    old, new = (b if batched == "operand" else values), pt.tensor3()
    point[new] = RNG.normal(size=(2, 3, len(point.pop(old))))
    found, expected = (
        vectorize_graph([x @ b, *pytensor.grad(pt.sin(x @ b).sum(), [values, b])], {old: new})
        for x in twins(MATRIX, values)
    )
    assert_all_close(run(found, point), run(expected, point))
    nodes = pytensor.function(list(point), found[0], mode=PYTHON).maker.fgraph.apply_nodes
    assert any(isinstance(node.op, Blockwise) for node in nodes) == (batched == "values")


FRESH_PROCESS = """
import pickle, sys, warnings
import pytensor, ppl_devices.sparse
assert not {"jax", "pyro", "torch", "pymc"} & set(sys.modules)
warnings.filterwarnings("error", "Numba will use object mode")
b, product = pickle.load(sys.stdin.buffer)
for mode in ("JAX", "NUMBA"):
    print(pytensor.function([b], product, mode=mode)([1.0, 10.0]).tolist())
"""


def test_back_ends_load_when_an_unpickled_graph_first_needs_them():
    pytest.importorskip("jax")
    b = pt.vector()
    graph = pickle.dumps((b, SparseMatrix(sp.csr_array([[1, 2], [0, 3]])) @ b))
    done = subprocess.run([sys.executable, "-c", FRESH_PROCESS], input=graph, capture_output=True)
    assert done.stdout.decode().splitlines() == ["[21.0, 30.0]"] * 2, done.stderr.decode()
