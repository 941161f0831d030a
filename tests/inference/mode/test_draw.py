"""Draws and whole vectors of standard errors, against the dense normal that they stand for."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import scipy.sparse as sp
import torch

from ppl_devices import DevicePolicy, PplDevicesError, PplDevicesWarning, to_arviz
from tests.inference.sampling.support import short_runs

pytestmark = pytest.mark.slow
CPU = DevicePolicy("cpu")
RNG = np.random.default_rng(0)
X = RNG.normal(size=(40, 6)) + 3 * RNG.normal(size=(40, 1))
Y = RNG.normal(size=40)
ARGS = torch.tensor(X), torch.tensor(Y)


def regression(x, y=None):
    beta = pyro.sample("beta", dist.Normal(0.0, 1.0).expand([x.shape[1]]).to_event(1))
    pyro.deterministic("total", beta.sum())
    pyro.sample("y", dist.Normal(x @ beta, 1.0).to_event(1), obs=y)


@pytest.fixture(scope="module")
def best():
    return CPU.find_map(regression, ARGS, progress=False)


@pytest.mark.parametrize("limit", [None, 400])  # The second keeps no Hessian and no residuals.
def test_draws_are_exact_and_include_deterministic_sites(limit):
    best = DevicePolicy("cpu", memory_limit=limit).find_map(regression, ARGS, progress=False)
    samples, generator = best.draw(12, seed=0).samples, torch.Generator().manual_seed(0)
    noise = torch.stack([torch.randn(6, generator=generator) for _ in range(12)]).double().numpy()
    # Any linear map of the noise has the right covariance if it keeps these inner products.
    deviations = (samples["beta"][0] - best.values["beta"]).numpy()
    products = deviations @ (X.T @ X + np.eye(6)) @ deviations.T
    np.testing.assert_allclose(products, noise @ noise.T, atol=0.02)
    torch.testing.assert_close(samples["total"], samples["beta"].sum(-1))


def test_a_seed_fixes_the_draws_on_any_device(best, policy):
    expected = best.draw(10, seed=3).samples["beta"]
    state = torch.get_rng_state()
    assert not torch.equal(best.draw(10).samples["beta"], best.draw(10).samples["beta"])
    assert torch.equal(torch.get_rng_state(), state)
    found = policy.find_map(regression, ARGS, progress=False).draw(10, seed=3).samples["beta"]
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


@short_runs
def test_draws_serve_as_a_run_but_cannot_be_resumed(best, tmp_path):
    CPU.save(best.draw(50, seed=0), tmp_path / "draws")
    draws = CPU.load(tmp_path / "draws")
    assert to_arviz(best.draw(5))["log_likelihood"]["y"].shape[:2] == (1, 5)
    assert {"mean", "r_hat"} & set(best.draw(5).summary().columns) == {"mean"}
    rows = 1000 * torch.eye(6, dtype=torch.float64)
    predicted = CPU.predict(regression, draws, (rows,), seed=0)["y"].reshape(1, 50, 6)
    torch.testing.assert_close(predicted / 1000, draws.samples["beta"], atol=0.01, rtol=0)
    assert CPU.find_map(regression, ARGS, init=draws, progress=False).converged
    run = DevicePolicy("cpu", compile=False).sample(
        regression, ARGS, init=draws, chains=2, warmup=2, draws=4, max_depth=3, progress=False
    )
    assert run.samples["beta"].shape == (2, 4, 6)
    with pytest.raises(PplDevicesError, match="Laplace approximation"):
        CPU.resume(draws, extra_draws=5)


def test_a_prediction_uses_the_drawn_parameters():
    def located(y=None, noise=1.0):
        mean = pyro.param("mean", torch.tensor(0.0))
        pyro.sample("y", dist.Normal(mean, noise).expand([40]).to_event(1), obs=y)

    draws = CPU.find_map(located, ARGS[1:], progress=False).draw(300, seed=0)
    assert draws.samples["mean"].std().item() == pytest.approx(40**-0.5, rel=0.15)
    predicted = CPU.predict(located, draws, (None, 1e-6), seed=0)["y"].reshape(1, 300, 40)
    torch.testing.assert_close(predicted[..., 0], draws.samples["mean"], atol=1e-4, rtol=0)
    assert "mean" not in pyro.get_param_store()


def test_the_errors_of_a_large_variable_are_estimated_and_say_so(policy):
    blocks = [RNG.normal(size=(8, 4)) + RNG.normal(size=(8, 1)) for _ in range(1000)]
    exact = np.hstack([np.diag(np.linalg.inv(x.T @ x + np.eye(4))) for x in blocks]) ** 0.5
    args = (
        CPU.tensor(sp.block_diag([*map(sp.coo_array, blocks)], "csr")),
        torch.zeros(8000, dtype=torch.float64),
    )
    large = policy.find_map(regression, args, progress=False)
    with pytest.warns(PplDevicesWarning, match="estimated from 200 draws"):
        ratios = large.standard_errors("beta").numpy() / exact
    assert abs(ratios.mean() - 1) < 0.003 and ratios.std() < 0.03
    np.testing.assert_allclose(large.standard_errors("beta", slice(20)), exact[:20], rtol=1e-6)


def test_draws_are_refused_where_they_would_mislead(best):
    def open_ended():
        pair = pyro.sample("pair", dist.ImproperUniform(dist.constraints.real, (), (2,)))
        pyro.sample("y", dist.Normal(pair.sum(), 1.0), obs=torch.tensor(1.0))

    with pytest.raises(PplDevicesError, match="does not determine"):
        CPU.find_map(open_ended, progress=False).draw(10, seed=0)
    with pytest.raises(PplDevicesError, match="n must be"):
        best.draw(0)
