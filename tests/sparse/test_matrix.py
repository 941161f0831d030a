"""Values and gradients of every operation equal those of a dense twin."""

import copy
import pickle
from types import SimpleNamespace

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from pytensor.compile.mode import Mode

import ppl_devices.sparse
from ppl_devices import DevicePolicy, PplDevicesError
from ppl_devices.sparse import SparseMatrix
from tests.sparse.twins import (
    COLUMNS,
    PYTHON,
    ROWS,
    assert_all_close,
    example,
    hstack,
    mapped,
    run,
    twins,
    vstack,
    with_gradients,
)

MATRIX = example()
DENSE = MATRIX.toarray()
RNG = np.random.default_rng(1)
MASK = np.arange(ROWS) % 3 != 1

# Model variables: stored values, a scale per row, per column and per entry, a scalar, and rows.
V = SimpleNamespace(
    w=pt.vector("w"), r=pt.vector("r"), c=pt.vector("c"), e=pt.matrix("e"), a=pt.scalar("a")
)
INDEX = pt.lvector("index")
PARAMETERS = {
    V.w: MATRIX.data,
    V.r: RNG.uniform(0.5, 2, ROWS),
    V.c: RNG.uniform(0.5, 2, COLUMNS),
    V.e: RNG.uniform(0.5, 2, (ROWS, COLUMNS)),
    V.a: 1.7,
}
POINT = {**PARAMETERS, INDEX: np.array([4, -1, 0, 4, 2])}

DERIVED = {
    "itself": lambda x: x,
    "transpose": lambda x: x.T,
    "rows by array": lambda x: x[np.array([5, 0, 5, -1, 2])],
    "rows by variable": lambda x: x[INDEX],
    "rows by mask": lambda x: x[MASK],
    "rows by symbolic mask": lambda x: x[V.r > 1],
    "rows by slice": lambda x: x[5:0:-2],
    "rows by symbolic slice": lambda x: x[INDEX[2] : INDEX[0]],
    "no rows": lambda x: x[3:3],
    "columns": lambda x: x[:, [4, 0, 0, -2]],
    "columns by variable": lambda x: x[..., INDEX],
    "block": lambda x: x[1:, :4][INDEX],
    "rows of columns": lambda x: x[:, 1:][INDEX][:, ::2],
    "row scale": lambda x: x * V.r[:, None],
    "column scale": lambda x: V.c * x,
    "entry scale": lambda x: x / V.e,
    "scalar scale": lambda x: -(V.a * x) / 3,
    "division": lambda x: x / V.r[:, None] / V.c[None, :] / V.a,
    "NumPy scale": lambda x: np.arange(ROWS)[:, None] * x * np.float64(2),
    "rows of scaled": lambda x: (x * V.r[:, None] * V.c)[INDEX],
    "scaled repeats": lambda x: (x[INDEX] * V.c[:, None]) ** 2,
    "square": lambda x: x**2,
    "map": lambda x: mapped(x * V.c, pt.tanh),
    "map with a variable": lambda x: mapped(x, lambda v: pt.expm1(V.a * v)),
    "absolute": lambda x: abs(x.T),
    "comparison": lambda x: (x > 0.1) * V.a,
    "same pattern": lambda x: x * x - x * V.c + x,
    "hstack": lambda x: hstack([x * V.a, np.ones((ROWS, 1)), x[::-1] ** 2]),
    "vstack": lambda x: vstack([x, x[INDEX] * V.c]),
    "rows of hstack": lambda x: hstack([x, x * V.r[:, None]])[INDEX],
    "rows of vstack": lambda x: (vstack([x, x * V.a])[INDEX * 3] * V.a) ** 2,
}


def uses(matrix):
    """Every way from a matrix to dense results, flattened into one vector."""
    height, width = matrix.shape
    u, v = pt.cos(pt.arange(height) * V.a), pt.cos(pt.arange(width) * V.a)
    dense = matrix.toarray() if isinstance(matrix, SparseMatrix) else matrix
    results = [matrix @ v, u @ matrix, matrix.sum(), matrix.sum(0), matrix.mean(axis=1), dense]
    return pt.concatenate([result.ravel() for result in results])


def assert_twins_agree(build, parameters=PARAMETERS):
    found, expected = (
        run(with_gradients(build(twin), parameters), POINT) for twin in twins(MATRIX, V.w)
    )
    assert_all_close(found, expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", DERIVED)
def test_derived_matrix_equals_its_dense_twin(name):
    assert_twins_agree(lambda x: uses(DERIVED[name](x)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rows of columns", "scaled repeats", "rows of hstack"])
def test_rewrites_change_nothing(name):
    sparse, dense = (DERIVED[name](x) for x in twins(MATRIX, V.w))
    found, expected = (with_gradients(x @ pt.cos(x.sum(0)), PARAMETERS) for x in (sparse, dense))
    assert_all_close(run(found, POINT, Mode("py", "fast_run")), run(expected, POINT))


@pytest.mark.slow
@settings(max_examples=12)
@given(st.lists(st.sampled_from(["T", "rows", "scale", "map", "stack"]), min_size=2, max_size=4))
def test_any_chain_of_operations_equals_its_dense_twin(steps):
    sparse, dense = SparseMatrix(MATRIX), DENSE
    for step in steps:
        scale, rows = np.arange(len(dense))[:, None] / 4 - 0.6, [-1, 0, 1, 0]
        sparse, dense = {
            "T": (sparse.T, dense.T),
            "rows": (sparse[rows], dense[rows]),
            "scale": (sparse * scale, dense * scale),
            "map": (np.tanh(sparse), np.tanh(dense)),
            "stack": (SparseMatrix.hstack([sparse, -sparse]), np.hstack([dense, -dense])),
        }[step]
    u, v = np.cos(np.arange(dense.shape[0])), np.cos(np.arange(dense.shape[1]))
    assert sparse.shape == dense.shape
    assert_all_close(
        [*run([sparse @ v, u @ sparse]), sparse.toarray()], [dense @ v, u @ dense, dense]
    )


@pytest.mark.parametrize("shape", [(3,), (1,), (2, 3), (4, 1, 3)], ids=str)
@pytest.mark.parametrize("side", ["right", "left"])
def test_products_with_matrices_and_batches(side, shape):
    full = (*shape, ROWS) if side == "left" else (*shape[:-1], COLUMNS, shape[-1])
    operand = pt.tensor(shape=(None,) * len(full))
    point = {V.w: MATRIX.data, operand: RNG.normal(size=full)}
    found, expected = (
        run(with_gradients(operand @ x if side == "left" else x @ operand, point), point)
        for x in twins(MATRIX, V.w)
    )
    assert_all_close(found, expected)


@pytest.mark.parametrize(
    "hold", [np.asarray, list, pt.constant, pytensor.shared, lambda v: pt.exp(np.log(v))]
)
def test_any_kind_of_operand_may_stand_on_the_left(hold):
    x, beta = SparseMatrix(MATRIX), np.arange(1.0, COLUMNS + 1)
    left = hold(beta)
    results = [left @ x.T, pt.dot(left, x.T), pt.dot(x, left), x.dot(left), (left * x).sum(1)]
    assert_all_close(run(results), [DENSE @ beta] * 5)


def test_dot_orders_batches_as_numpy_does():
    batch = RNG.normal(size=(2, COLUMNS, 3))
    assert_all_close(run([SparseMatrix(MATRIX).dot(batch)]), [DENSE.dot(batch)])


@pytest.mark.parametrize("name", ["itself", "transpose", "rows by variable"])
def test_second_derivatives_in_values_and_operand(name):
    def curvature(x):
        x = DERIVED[name](x)
        cost = pt.cos(x @ (V.r if name == "transpose" else V.c)).sum()
        slopes = pytensor.grad(cost, [V.w, V.r, V.c], disconnected_inputs="ignore")
        return pt.concatenate(slopes)

    assert_twins_agree(curvature)


@pytest.mark.slow
def test_stored_values_can_be_replaced_on_any_derived_matrix():
    x = SparseMatrix(MATRIX)
    derived = SparseMatrix.hstack([x[[4, 4, 0]], x.T[:3] * 2])
    values = np.arange(1.0, derived.nnz + 1)
    expected = np.zeros(derived.shape)
    expected[tuple(run(list(derived.coords)))] = values
    replaced = derived.with_values(values)
    assert_all_close([replaced.toarray(), run(replaced.sum(0))], [expected, expected.sum(0)])
    assert ((expected != 0) == (np.hstack([DENSE[[4, 4, 0]], DENSE.T[:3]]) != 0)).all()


def test_normalising_leaves_empty_rows_and_columns_empty():
    x = abs(SparseMatrix(MATRIX).with_values(V.w))
    by_row, by_column = x / x.sum(1, keepdims=True), x * (1 / x.sum(0))
    totals = run([by_row.sum(1), by_column.sum(0)], POINT)
    assert_all_close(totals, [np.arange(ROWS) != 2, np.arange(COLUMNS) != 3])
    assert np.isfinite(run(pytensor.grad((by_row @ V.c).sum(), V.w), POINT)).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "select",
    [
        lambda x: x[[0, 2, 0]][:, [0, 2]],
        lambda x: x[:, ::2][np.array([True, False, True])],
        lambda x: x[:1],
        lambda x: x[:, 2:],
        lambda x: vstack([x, -x])[[0, 0]],
    ],
)
def test_a_map_is_not_spoiled_by_entries_that_were_not_selected(select):
    matrix = sp.csr_array([[1.0, 0, 2], [-3, -4, 0], [5, -6, 7]])
    point = {V.w: matrix.data, V.a: 1.7}
    found, expected = (
        run(with_gradients(uses(mapped(select(x), pt.log1p)), point), point)
        for x in twins(matrix, V.w)
    )
    assert_all_close(found, expected)
    with np.errstate(invalid="ignore"):
        mapped_first = run([uses(select(SparseMatrix(matrix).log1p()))], point)
    assert_all_close(mapped_first, expected[:1])


def test_scipy_and_numpy_spellings_mean_what_they_do_there():
    names = ["arcsinh", "arctan", "expm1", "log1p", "sign", "sin", "sqrt", "tanh"]
    for call in [
        *(lambda x, name=name: getattr(abs(x), name)() for name in names),
        lambda x: x.power(3).multiply(POINT[V.c]),
        lambda x: x.maximum(-0.5).minimum(0),
    ]:
        assert_all_close([call(SparseMatrix(MATRIX)).toarray()], [call(MATRIX).toarray()])

    def through_numpy(x):
        x = np.vstack([np.hstack([np.maximum(0, +x), DENSE]), np.ones((1, 2 * COLUMNS))])
        assert (np.shape(x), np.ndim(x)) == ((ROWS + 1, 2 * COLUMNS), 2)
        return [np.sum(x), np.mean(np.transpose(x), axis=0)]

    assert_all_close(run(through_numpy(SparseMatrix(MATRIX))), through_numpy(DENSE))


def test_shapes_are_static_but_for_the_stored_rows():
    x = SparseMatrix(MATRIX)
    assert (x.shape, x.T.shape, x[2:].shape, x[3].shape) == ((7, 5), (5, 7), (5, 5), (1, 5))
    assert all(type(length) is int for length in x.shape)
    assert (x.ndim, x.nnz, repr(x)) == (2, MATRIX.nnz, "SparseMatrix(7 x 5, float64)")
    assert (x.T @ V.r).type.shape == (COLUMNS,)
    assert (x @ np.ones((COLUMNS, 3))).type.shape == (None, 3)
    assert (x[[0, 1]] @ V.c).type.shape == (2,)


def test_float32_stays_float32_until_it_meets_float64():
    import torch

    x = DevicePolicy("cpu", torch.float32).sparse(MATRIX)
    single = pt.fvector()
    kept = [x, x / 3, x**2, x @ single, x.sum(), x.mean(0), (2.5 * x).T @ single, x.values]
    assert {result.dtype for result in kept} == {"float32"}
    beta = RNG.normal(size=COLUMNS)
    assert_all_close(run([x @ beta]), [DENSE.astype("float32").astype("float64") @ beta])


def test_set_value_reaches_compiled_functions_and_derived_matrices():
    x = SparseMatrix(MATRIX)
    derived = SparseMatrix.hstack([x**2, x * 3])[1:]
    outputs = [x @ V.c, (x @ V.c).shape, x.mean(0), derived.sum(1), x[[-1]] @ V.c]
    function = pytensor.function([V.c], outputs, mode="FAST_COMPILE")
    for rows in (11, 1, 4):
        new, beta = example(rows, seed=rows).toarray(), POINT[V.c]
        x.set_value(sp.coo_matrix(new))
        sums = (new**2 + 3 * new)[1:].sum(1)
        assert_all_close(function(beta), [new @ beta, [rows], new.mean(0), sums, new[-1:] @ beta])
        assert (x.shape, derived.shape) == ((rows, COLUMNS), (rows - 1, 2 * COLUMNS))


@pytest.mark.parametrize(
    "build",
    [
        lambda x: x[[6]] @ V.c,
        lambda x: x[MASK] @ V.c,
        lambda x: np.ones(ROWS) @ x,
        lambda x: (x * np.ones((ROWS, 1))) @ V.c,
        lambda x: (x * np.ones((ROWS, 1))).values,
        lambda x: (x * np.ones((ROWS, 1)))[[0]] @ V.c,
        lambda x: x.with_values(MATRIX.data).sum(),
        lambda x: SparseMatrix.hstack([x, MATRIX]).sum(1),
        lambda x: SparseMatrix.hstack([x, MATRIX]).coords[0],
        lambda x: SparseMatrix.hstack([x, MATRIX])[[0, 1]] @ np.ones(2 * COLUMNS),
    ],
)
def test_what_was_made_for_the_old_rows_raises_after_set_value(build):
    x = SparseMatrix(MATRIX)
    function = pytensor.function([V.c], build(x), mode=PYTHON, on_unused_input="ignore")
    function(POINT[V.c])
    x.set_value(example(4))
    with pytest.raises(ValueError):
        function(POINT[V.c])


def test_refused_set_value_changes_nothing():
    x = SparseMatrix(MATRIX)
    with pytest.raises(PplDevicesError, match="expected 5 columns"):
        x.set_value(example(columns=6))
    with pytest.raises(PplDevicesError, match="finite"):
        x.set_value(MATRIX * np.nan)
    with pytest.raises(PplDevicesError, match="derived"):
        x.T.set_value(MATRIX.T)
    assert (x.get_value() != MATRIX).nnz == 0


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_independent_and_steers_the_graphs_copied_with_it(duplicate):
    x = SparseMatrix(MATRIX)
    twin, total = duplicate((x, x.sum()))
    twin.set_value(2 * MATRIX)
    assert_all_close(run([total, x.sum()]), [2 * DENSE.sum(), DENSE.sum()])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: x @ np.ones(ROWS), r"must have length 5; found shape \(7,\)"),
        (lambda x: pt.ones((2, COLUMNS)) @ x, "must have length 7"),
        (lambda x: x @ 2, "use `\\*`"),
        (lambda x: x @ np.array(list("abcde")), "real numbers"),
        (lambda x: x @ pt.zvector(), "real numbers"),
        (lambda x: x * np.ones(ROWS), r"s\[:, None\] for rows"),
        (lambda x: x * MATRIX, "found a sparse matrix"),
        (lambda x: x + SparseMatrix(example(seed=3)), "X @ b \\+ Y @ b"),
        (lambda x: x[[0, 7]], "Index 7 is out of range"),
        (lambda x: x[:, -6], "Index -6 is out of range"),
        (lambda x: x[MASK[1:]], "boolean mask"),
        (lambda x: x[[0.5]], "found float64"),
        (lambda x: x[::0], "Cannot slice"),
        (lambda x: x[[0], [1]], "X.coords"),
        (lambda x: x.sum(axis=2), "axis must be"),
        (lambda x: x.with_values(np.ones(3)), "one value for each stored entry"),
        (lambda x: x.with_values(MATRIX.data * np.inf), "non-finite"),
        (lambda x: x.astype(int), "float32 or float64"),
        (lambda x: SparseMatrix.hstack([x, x.T]), "must agree"),
        (lambda x: SparseMatrix.vstack([]), "at least one"),
        (lambda x: (x * V.a).get_value(), "depends on model variables"),
    ],
)
def test_misuse_is_named_when_the_graph_is_built(build, message):
    with pytest.raises(PplDevicesError, match=message):
        build(SparseMatrix(MATRIX))


def test_three_names_are_exported():
    assert ppl_devices.sparse.__all__ == ["ICAR", "SparseMatrix", "shape", "structured_dot"]
