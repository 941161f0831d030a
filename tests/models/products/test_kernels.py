"""The sparse kernels give a dense twin's products, in every way that they can be split up."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from hypothesis import given
from hypothesis import strategies as st

from ppl_devices.core.placement import CPU, Placement
from ppl_devices.models.errors import ModelError
from ppl_devices.models.products import kernels
from ppl_devices.models.products.product import Tape


def kernel_of(matrix, device=CPU):
    parts = kernels.Csr(matrix.data, matrix.indices, matrix.indptr, matrix.shape[1])
    return kernels.make_kernel(parts, Placement(device, torch.float64))


def assert_matches_dense_twin(kernel, matrix, device=CPU):
    for transposed in (False, True):
        twin = torch.from_numpy(matrix.toarray().T if transposed else matrix.toarray())
        for width in ((), (3,)):
            dense = torch.randn(twin.shape[1], *width, dtype=torch.float64)
            for power in (1, 2):
                found = kernel.multiply(dense.to(device), transposed=transposed, squared=power == 2)
                torch.testing.assert_close(found.cpu(), twin**power @ dense)


@given(st.integers(1, 30), st.integers(1, 9), st.sampled_from([0, 0.03, 0.5, 1]), st.integers(0, 9))
def test_products_match_a_dense_twin(device, rows, columns, density, seed):
    matrix = sp.random(rows, columns, density, format="csr", random_state=seed)
    for place in (CPU, device):
        assert_matches_dense_twin(kernel_of(matrix, place), matrix, place)


@pytest.mark.parametrize("density", [0.05, 0.6])
def test_threads_pieces_and_the_transposed_copy_change_no_product(density, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(kernels, "ENTRIES_PER_THREAD", 10)
    monkeypatch.setattr(kernels, "_ENTRIES_PER_PIECE", 10)
    monkeypatch.setattr(kernels, "_PASSES_BEFORE_TRANSPOSING", 9)
    matrix = sp.random(3000, 7, density, format="csr", random_state=0)
    kernel = kernel_of(matrix)
    assert kernel.threads == 3
    for _ in range(2):
        assert_matches_dense_twin(kernel, matrix)


def test_corrupt_indices_are_refused_before_any_kernel_runs():
    matrix = sp.eye(3, format="csr")
    matrix.indices[1] = 7
    with pytest.raises(ModelError, match="column indices from 0 to 7"):
        kernel_of(matrix)


def test_a_sketch_is_the_hessians_diagonal_and_costs_one_pass():
    matrix = sp.random(40, 6, 0.4, format="csr", random_state=0)
    kernel, tape, twin = kernel_of(matrix), Tape(), torch.from_numpy(matrix.toarray())
    beta = torch.randn(6, dtype=torch.float64, requires_grad=True)
    (slope,) = torch.autograd.grad(tape.multiply(kernel, beta).exp().sum(), beta, create_graph=True)
    hessian = twin.T @ ((twin @ beta).exp()[:, None] * twin)
    probe, before = torch.from_numpy(np.arange(1.0, 7)), kernel.passes
    with tape.sketch():
        (sketched,) = torch.autograd.grad(slope, beta, probe, retain_graph=True)
    assert kernel.passes == before + 1
    torch.testing.assert_close(sketched, hessian.diag() * probe)
    torch.testing.assert_close(torch.autograd.grad(slope, beta, probe)[0], hessian @ probe)
    assert kernel.passes == before + 3
