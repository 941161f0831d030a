"""`shape` and `structured_dot` on SciPy matrices and PyTensor's own sparse variables."""

import numpy as np
import pytensor
import pytensor.sparse as ps
import pytensor.tensor as pt
import pytest
import scipy.sparse as sp

from ppl_devices import PplDevicesError
from ppl_devices.sparse import SparseMatrix, shape, structured_dot
from tests.sparse.twins import assert_all_close, eager_test_values, example, run, with_gradients

HOLDERS = {
    "ours": SparseMatrix,
    "scipy": sp.coo_array,
    "constant": lambda m: ps.as_sparse_variable(sp.csr_matrix(m)),
    "shared csr": lambda m: pytensor.shared(sp.csr_matrix(m)),
    "shared csc": lambda m: pytensor.shared(sp.csc_matrix(m)),
    "transposed": lambda m: pytensor.shared(sp.csr_matrix(m.T)).T,
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_large_matrix_in_any_holder_stays_sparse(holder):
    size = (300_000, 200_000)
    matrix = sp.coo_array(([2, 3], ([5, 299_999], [7, 0])), shape=size)
    u, v = np.arange(size[0] * 1.0), np.arange(size[1] * 1.0)
    with eager_test_values():
        x = HOLDERS[holder](matrix)
        assert shape(x) == size
        products = [structured_dot(x, v), structured_dot(u, x), structured_dot(x, v[:, None])]
    assert_all_close(run(products), [matrix @ v, u @ matrix, matrix @ v[:, None]])


@pytest.mark.parametrize("form", ["csr", "csc"])
def test_a_function_input_has_a_symbolic_shape_and_a_sparse_gradient(form):
    x, b = ps.matrix(form, dtype="float64"), pt.vector()
    matrix, beta = sp.csr_matrix(example()).asformat(form), np.arange(1.0, 6)
    gradients = pytensor.grad((structured_dot(x, b) ** 2).sum() / 2, [x, b])
    height, width, for_x, for_b = run([*shape(x), *gradients], {x: matrix, b: beta})
    dense = matrix.toarray()
    expected = [7, 5, np.outer(dense @ beta, beta) * (dense != 0), dense.T @ dense @ beta]
    assert_all_close([height, width, for_x.toarray(), for_b], expected)


def test_duplicate_entries_each_get_their_own_first_and_second_derivatives():
    values, b = pt.vector(), pt.vector()
    indices, indptr = np.int32([2, 0, 2, 1]), np.int32([0, 3, 4])
    stock = ps.CSR(values, indices, indptr, np.int32([2, 3]))
    dense = pt.zeros((2, 3))[[0, 0, 0, 1], indices].inc(values)
    point = {values: [1.0, 2.0, 3.0, 4.0], b: [0.1, 0.2, 0.3]}
    found, expected = (
        run(with_gradients(with_gradients(product, point)[1], point), point)
        for product in (structured_dot(stock, b), dense @ b)
    )
    assert shape(stock) == (2, 3)
    assert_all_close(found, expected)


def test_a_stock_shared_variable_may_change_its_shape():
    x, b = pytensor.shared(sp.csc_matrix(example())), pt.vector()
    product = structured_dot(x, b)
    x.set_value(sp.csc_matrix(example(3, 2)))
    assert_all_close(run([product], {b: [1.0, 2.0]}), [example(3, 2) @ [1, 2]])


def test_a_corrupt_function_input_is_refused_when_it_runs():
    x, matrix = ps.csr_matrix(dtype="float64"), sp.csr_matrix(example())
    matrix.indices[0] = 10**9
    with pytest.raises(PplDevicesError, match="index arrays"):
        run(structured_dot(x, np.ones(5)), {x: matrix})


def test_stock_variables_too_wide_for_32_bits_keep_their_shape_and_refuse_products():
    x = pytensor.shared(sp.csr_matrix(([1.0], [2**32], [0, 1]), shape=(1, 2**33)))
    assert shape(x) == (1, 2**33)
    with pytest.raises(PplDevicesError, match=r"policy\.sparse"):
        structured_dot(x, pt.vector())


def test_operands_of_the_wrong_kind_are_named():
    with pytest.raises(PplDevicesError, match="found ndarray"):
        shape(np.eye(2))
    with pytest.raises(PplDevicesError, match="one sparse operand"):
        structured_dot(np.eye(2), pt.vector())
    with pytest.raises(PplDevicesError, match="two sparse matrices"):
        structured_dot(example(), ps.csr_matrix())
