"""Sparse expressions run on the device, with the values and gradients of their dense twins."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import scipy.sparse as sp
import torch
from pytensor import sparse as stock

from ppl_devices.core.placement import Placement
from ppl_devices.models.pymc.density import PyMCDensity
from ppl_devices.sparse import SparseMatrix

MATRIX = sp.random(9, 9, 0.4, format="csr", random_state=0)
ROWS = np.array([4, 4, -1, 0])
SIGNS = np.array([1.0, -1, -1, -1, 1, -1, -1, -1, 1])  # Positive at `ROWS`.
# Each takes a matrix `x`, sparse or dense, and two vectors of variables.
EXPRESSIONS = {
    "from the right": lambda x, b, s: b @ x.T,
    "batch": lambda x, b, s: x @ (b[:, None] * s[:2, None, None] * s[:3]),
    "rows": lambda x, b, s: x[ROWS] @ b,
    "rows, transposed": lambda x, b, s: x[ROWS].T @ b[:4],
    "columns": lambda x, b, s: x[:, ROWS] @ b[:4],
    "scaled": lambda x, b, s: (x * s[:, None] * s / s[0]) @ b,
    "mapped data": lambda x, b, s: np.log1p(x**2) @ b,
    "mapped variables": lambda x, b, s: np.tanh(x * s) @ b,
    "mapped rows of variables": lambda x, b, s: np.tanh((x * s[:, None])[ROWS]) @ b,
    "mapped, then selected": lambda x, b, s: np.sqrt(x * SIGNS[:, None])[ROWS] @ b,
    "mapped, then columns": lambda x, b, s: np.sqrt(x * SIGNS)[:, ROWS] @ b[:4],
    "centred": lambda x, b, s: x @ b - x.mean(0) @ b + (x * s).sum(1),
    "stacked": lambda x, b, s: _stack(x)([x, x * s]) @ b,
}
STOCK = {
    "transposed": (lambda x, b, s: stock.dot(x.T, b), lambda x, b, s: x.T @ b),
    "from the right": (lambda x, b, s: stock.dot(b, x), lambda x, b, s: b @ x),
    "scalar": (lambda x, b, s: stock.dot(x * s[0], b), lambda x, b, s: x * s[0] @ b),
    "columns": (lambda x, b, s: stock.dot(stock.col_scale(x, s), b), lambda x, b, s: x * s @ b),
    "rows": (lambda x, b, s: stock.dot(stock.row_scale(x, s), b), lambda x, b, s: s * (x @ b)),
    "sum": (lambda x, b, s: stock.sp_sum(x * s[0], 0), lambda x, b, s: s[0] * x.sum(0)),
}


def _stack(x):
    return SparseMatrix.vstack if isinstance(x, SparseMatrix) else pt.concatenate


def value_and_gradient(expression, matrix, device):
    with pm.Model() as model:
        result = expression(matrix, pm.Flat("b", shape=9), pm.Flat("s", shape=9)).ravel()
        pm.Potential("p", pt.sin(result + pt.arange(result.size)).sum())
    density = PyMCDensity(model, Placement(device, torch.float64))
    assert density.host_ops == ()
    flat = torch.linspace(-1, 2, 18, dtype=torch.float64, device=device).requires_grad_()
    value = density.log_prob(flat)
    return value.item(), torch.autograd.grad(value, flat)[0].cpu()


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_our_matrix(name, device):
    found = value_and_gradient(EXPRESSIONS[name], SparseMatrix(MATRIX), device)
    twin = value_and_gradient(EXPRESSIONS[name], pt.as_tensor(MATRIX.toarray()), device)
    torch.testing.assert_close(found, twin)


@pytest.mark.parametrize("name", STOCK)
def test_pytensors_matrix(name, device):
    found = value_and_gradient(STOCK[name][0], stock.as_sparse_variable(MATRIX), device)
    twin = value_and_gradient(STOCK[name][1], pt.as_tensor(MATRIX.toarray()), device)
    torch.testing.assert_close(found, twin)
