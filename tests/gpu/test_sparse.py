"""cuSPARSE's products, against SciPy's."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import scipy.sparse as sp
import torch

from ppl_devices.core.placement import Placement
from ppl_devices.models.products.kernels import Csr, make_kernel
from problems.sparse import clicks
from tests.inference.mode.support import design, logistic_mode
from tests.inference.sampling.support import assert_moments, sample, short_runs

pytestmark = pytest.mark.filterwarnings("ignore:Sparse CS. tensor support")


def assert_products(kernel, matrix, placement):
    tolerance = 1e-10 if placement.dtype is torch.float64 else 1e-4
    for transposed, twin in ((False, matrix), (True, matrix.T)):
        for width in ((), (1,), (5,)):
            dense = torch.randn(twin.shape[1], *width, dtype=placement.dtype)
            found = kernel.multiply(dense.to(placement.device), transposed=transposed)
            expected = twin @ dense.double().numpy()
            np.testing.assert_allclose(found.cpu(), expected, atol=tolerance * abs(expected).max())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("index", [np.int32, np.int64])
def test_unsorted_repeated_and_skewed_entries_stay_on_cusparse(index, dtype, device):
    rng, placement = np.random.default_rng(0), Placement(device, dtype)
    indptr = np.r_[0, rng.integers(0, 20, 50_000).cumsum()].astype(index)
    indices = (rng.zipf(1.5, indptr[-1]) % 3000).astype(index)
    values = rng.normal(size=len(indices))
    kernel = make_kernel(Csr(values, indices, indptr, 3001), placement)
    assert_products(kernel, sp.csr_array((values, indices, indptr), (50_000, 3001)), placement)
    assert kernel._has_csr


def test_a_matrix_with_more_entries_than_places_is_multiplied_too(device):
    parts, placement = (
        (np.arange(5.0), np.zeros(5, int), np.array([0, 5])),
        Placement(device, torch.float64),
    )
    assert_products(make_kernel(Csr(*parts, 2), placement), sp.csr_array(parts, (1, 2)), placement)


def regression(x, y, likelihood):
    beta = pyro.sample("beta", dist.Normal(torch.zeros(x.shape[1]), 1.0).to_event(1))
    pyro.sample("y", likelihood(x @ beta).to_event(1), obs=y)


def test_the_mode_of_a_click_model_is_the_dense_newton_mode(policy):
    matrix, y = clicks(20_000, 300)
    args = (policy.tensor(matrix), policy.tensor(y / 1), lambda eta: dist.Bernoulli(logits=eta))
    best = policy.find_map(regression, args, progress=False)
    assert best.converged and best.engine.device == policy.device
    np.testing.assert_allclose(best.values["beta"], logistic_mode(matrix, y)[0], atol=1e-5)


@short_runs
def test_a_sparse_product_runs_inside_a_compiled_and_captured_tick(compiled):
    matrix, eta, rng = design()
    y, dense = eta + rng.normal(size=len(eta)), matrix.toarray()
    covariance = np.linalg.inv(dense.T @ dense + np.eye(dense.shape[1]))
    args = (compiled.tensor(matrix), compiled.tensor(y), lambda mean: dist.Normal(mean, 1.0))
    run = sample(compiled, regression, *args, chains=16, warmup=150, draws=100)
    assert (run.engine.kind, run.engine.reason) == ("compiled", None)
    mean, sd = (covariance @ dense.T @ y)[0], covariance[0, 0] ** 0.5
    assert_moments(run.samples["beta"][..., 0], float(mean), float(sd))
