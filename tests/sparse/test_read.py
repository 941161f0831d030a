"""Matrices are taken as people hold them, checked, and never changed."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch
from hypothesis import given
from hypothesis import strategies as st

from ppl_devices import DevicePolicy, PplDevicesError
from ppl_devices.sparse import SparseMatrix
from tests.sparse.twins import assert_all_close, example, run

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .*(beta|invariant)")

DENSE = np.round(3 * example(6, 4).toarray())


def held(matrix):
    """The arrays in which a `SparseMatrix` keeps its values, indices and row pointers."""
    product = SparseMatrix(matrix) @ np.ones(matrix.shape[1])
    return [part.get_value(borrow=True) for part in product.owner.inputs[:3]]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["array", "matrix"])
@pytest.mark.parametrize("form", ["csr", "csc", "coo", "lil", "dok", "dia", "bsr"])
def test_every_scipy_format(form, kind):
    for dtype in (bool, "int8", "uint64", "float32", "float64"):
        dense = abs(DENSE).astype(dtype)
        x = SparseMatrix(getattr(sp, f"{form}_{kind}")(dense))
        assert x.dtype == ("float32" if dtype == "float32" else "float64")
        np.testing.assert_array_equal(x.toarray(), dense)


@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr", "bsc"])
def test_every_torch_layout(layout):
    blocks = {"blocksize": (3, 2)} if layout.startswith("b") else {}
    tensor = torch.tensor(DENSE).to_sparse(layout=getattr(torch, f"sparse_{layout}"), **blocks)
    np.testing.assert_array_equal(SparseMatrix(tensor.requires_grad_()).toarray(), DENSE)


def test_uncoalesced_half_precision_tensor():
    values = torch.tensor([1, 2, 4], dtype=torch.bfloat16)
    x = SparseMatrix(torch.sparse_coo_tensor([[1, 0, 1], [0, 1, 0]], values, (2, 2)))
    assert (x.dtype, x.toarray().tolist()) == ("float32", [[0, 2], [5, 0]])


def test_pandas_frames_with_sparse_and_dense_columns():
    np.testing.assert_array_equal(
        SparseMatrix(pd.DataFrame.sparse.from_spmatrix(sp.csr_array(DENSE))).toarray(), DENSE
    )
    frame = pd.get_dummies(pd.DataFrame({"age": [0.5, 0, 2], "town": list("aba")}), sparse=True)
    assert SparseMatrix(frame).toarray().tolist() == [[0.5, 1, 0], [0, 0, 1], [2, 1, 0]]


@pytest.mark.slow
@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 2), st.integers(-2, 2)), max_size=12),
    st.sampled_from(["int32", "int64"]),
    st.sampled_from(["csr", "csc", "coo"]),
)
def test_duplicates_disorder_and_zeros_leave_the_source_unchanged(entries, index_dtype, form):
    major = int(form == "csc")
    table = np.array(sorted(entries, key=lambda entry: entry[major]), index_dtype).reshape(-1, 3)
    values, dense = table[:, 2].astype(float), np.zeros((4, 3))
    np.add.at(dense, (table[:, 0], table[:, 1]), values)
    if form == "coo":
        matrix = sp.coo_array((values, (table[:, 0], table[:, 1])), shape=(4, 3))
    else:
        indptr = np.searchsorted(table[:, major], np.arange(5 - major)).astype(index_dtype)
        matrix = getattr(sp, f"{form}_array")((values, table[:, 1 - major], indptr), shape=(4, 3))
    before = pickle.dumps(matrix)
    x = SparseMatrix(matrix)
    assert pickle.dumps(matrix) == before
    matrix.data[:] = 99
    stored, rows, columns = run([x.values, *x.coords])
    assert list(zip(rows, columns, strict=True)) == sorted({entry[:2] for entry in entries})
    assert_all_close([stored], [dense[rows, columns]])


def test_duplicates_neither_overflow_nor_count_true_twice():
    places = ([0, 0], [0, 0])
    assert SparseMatrix(sp.coo_array((np.int8([100, 100]), places))).toarray() == 200
    assert SparseMatrix(sp.coo_array(([True, True], places))).toarray() == 1


@pytest.mark.parametrize("size", [(3, 4), (0, 4), (3, 0)], ids=str)
def test_no_entries_at_all(size):
    x = SparseMatrix(sp.csr_array(size))
    results = run([x @ np.ones(size[1]), np.ones((2, size[0])) @ x, (x**2).sum()])
    expected = [np.zeros(size[0]), np.zeros((2, size[1])), 0, np.zeros(size)]
    assert_all_close([*results, x.toarray()], expected)


def test_indices_are_held_in_32_bits_where_they_fit():
    matrix = example()
    matrix.indices, matrix.indptr = matrix.indices.astype("int64"), matrix.indptr.astype("int64")
    assert [array.dtype for array in held(matrix)] == ["float64", "int32", "int32"]


def test_the_policy_sets_the_precision():
    assert DevicePolicy("cpu", torch.float64).sparse(example().astype("float32")).dtype == "float64"
    assert DevicePolicy("cpu", torch.bfloat16).sparse(example()).dtype == "float32"
    with pytest.raises(PplDevicesError, match="too large for float32"):
        DevicePolicy("cpu", torch.float32).sparse(example() * 1e300)


def spoiled(form, attribute, change):
    matrix = sp.csr_array(DENSE).asformat(form)
    setattr(matrix, attribute, change(getattr(matrix, attribute)))
    return matrix


def frame(values, fill):
    return pd.DataFrame({"dose": pd.arrays.SparseArray(values, fill_value=fill)})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: DENSE, "scipy.sparse.csr_array"),
        (lambda: torch.ones(2, 2), "found Tensor"),
        (lambda: None, "found NoneType"),
        (lambda: sp.coo_array(np.ones(3)), "two dimensions"),
        (lambda: torch.ones(2, 2).to_sparse(1), "dense dimension"),
        (lambda: sp.csr_array(DENSE * 1j), "complex128"),
        (lambda: sp.csr_array([[0, 1], [np.nan, np.inf]]), "2 non-finite.*nan at row 1, column 0"),
        (lambda: spoiled("csr", "indices", lambda a: a + 10**6), "between 0 and 3"),
        (lambda: spoiled("csc", "indices", lambda a: a * 0 - 1), "include -1"),
        (lambda: spoiled("csr", "indices", lambda a: a * 1.0), "vector of integers"),
        (lambda: spoiled("csr", "indptr", lambda a: a[:-1]), "length 6, expected 7"),
        (lambda: spoiled("csr", "indptr", lambda a: a[::-1]), "never decrease"),
        (lambda: spoiled("bsr", "indptr", lambda a: a * 100), "indptr ends at"),
        (lambda: spoiled("csr", "data", lambda a: a[1:]), "values"),
        (lambda: spoiled("coo", "row", lambda a: a + 6), "row indices"),
        (lambda: spoiled("lil", "data", lambda a: a[::-1]), "differ in length"),
        (lambda: spoiled("dia", "offsets", lambda a: a[1:]), "corrupt"),
        (lambda: torch.sparse_coo_tensor([[0], [9]], [1.0], (2, 2)), "include 9"),
        (lambda: frame([1.0, 2.0], 1.0), "'dose' has the fill value 1"),
        (lambda: frame([np.nan, 2.0], np.nan), "'dose' has the fill value nan"),
        (lambda: frame([np.nan, 0.0], 0.0), "'dose' has non-finite"),
        (lambda: frame([1.0, 0.0], 0.0).assign(town=["a", "b"]), "'town' must hold numbers"),
    ],
)
def test_bad_input_is_named(make, message):
    matrix = make()
    with pytest.raises(PplDevicesError, match=message):
        SparseMatrix(matrix)
