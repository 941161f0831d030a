"""The incomplete gamma and beta functions are SciPy's, in the bulk and far into the tails."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special

from ppl_devices.models.pymc.lowering._special import betainc, gammainc

SHAPES = st.floats(-2.5, 4).map(lambda exponent: 10**exponent)
TAILS = np.array([1e-40, 1e-9, 1e-3, 0.05, 0.3, 0.5])


def tensors(*values):
    return (torch.tensor(value, dtype=torch.float64) for value in values)


@settings(max_examples=100)
@given(SHAPES)
def test_gamma(a):
    x = np.r_[0, special.gammaincinv(a, TAILS), special.gammainccinv(a, TAILS), a, a + 1, np.inf]
    np.testing.assert_allclose(gammainc(*tensors(a, x)), special.gammainc(a, x), 1e-8)
    np.testing.assert_allclose(gammainc(*tensors(a, x), upper=True), special.gammaincc(a, x), 1e-7)


@pytest.mark.slow
@settings(max_examples=200)
@given(SHAPES, SHAPES)
def test_beta(a, b):
    x = np.r_[0, special.betaincinv(a, b, [*TAILS, 0.8, 0.999]), (a + 1) / (a + b + 2), 1]
    x = np.where(x < 1e-300, 0, x)
    np.testing.assert_allclose(betainc(*tensors(a, b, x)), special.betainc(a, b, x), 1e-7)


@pytest.mark.parametrize(
    ("ours", "scipys", "point"),
    [
        (gammainc, special.gammainc, [0.05, 0.3]),
        (gammainc, special.gammainc, [400.0, 410.0]),
        (betainc, special.betainc, [0.5, 300.0, 0.01]),
        (betainc, special.betainc, [40.0, 2.0, 0.3]),
    ],
)
def test_gradients_in_every_argument(ours, scipys, point):
    found = torch.func.grad(lambda x: ours(*x))(*tensors(point))
    steps = 1e-6 * np.diag(point)
    expected = [
        (scipys(*point + step) - scipys(*point - step)) / (2 * step.sum()) for step in steps
    ]
    np.testing.assert_allclose(found, expected, 1e-6)
