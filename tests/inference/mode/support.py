"""Data and closed forms that the tests of `find_map` share."""

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.special import expit

from ppl_devices import DevicePolicy

SCHOOL_EFFECTS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
SCHOOL_ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
POOLED_MEAN = (SCHOOL_EFFECTS / SCHOOL_ERRORS**2).sum() / ((SCHOOL_ERRORS**-2).sum() + 1 / 25)


joint_mode = pytest.mark.filterwarnings("ignore:The scale of the many effects")


def fit(model, *args, device="cpu", dtype=None, **options):
    return DevicePolicy(device, dtype).find_map(model, args, progress=False, **options)


def design(rows=300, columns=40, seed=0):
    """A sparse matrix, a linear predictor from it, and the generator for a response."""
    rng = np.random.default_rng(seed)
    matrix = sp.csr_array(rng.normal(size=(rows, columns)) * (rng.random((rows, columns)) < 0.15))
    return matrix, matrix @ rng.normal(scale=0.5, size=columns), rng


def logistic_mode(matrix, y):
    """The mode under N(0, 1) priors, and the covariance there, by dense Newton steps."""
    dense, beta = matrix.toarray(), np.zeros(matrix.shape[1])
    for _ in range(15):
        mean = expit(dense @ beta)
        covariance = np.linalg.inv(dense.T * (mean * (1 - mean)) @ dense + np.eye(len(beta)))
        beta = beta + covariance @ (dense.T @ (y - mean) - beta)
    return beta, covariance


def assert_close(found, expected, tol=1e-6):
    np.testing.assert_allclose(found, expected, rtol=0, atol=tol)
