"""GPyTorch branches on tensors throughout, and its users cannot rewrite it."""

import math

import gpytorch
import pyro
import pyro.distributions as dist
import pytest
import torch
from gpytorch.kernels import MaternKernel, RBFKernel, ScaleKernel
from gpytorch.priors import LogNormalPrior

from ppl_devices.core.placement import CPU, Placement
from ppl_devices.models.batched import BatchedModel
from ppl_devices.models.model import as_model
from tests.inference.fitting.support import TRACED, beside_stock, no_guide
from tests.inference.sampling.support import sample, short_runs

pytestmark = [short_runs, pytest.mark.slow]
X = torch.linspace(0, 1, 8, dtype=torch.float64)[:, None]
Y = (5 * X[:, 0]).sin()


class ExactGP(gpytorch.models.ExactGP):
    def __init__(self):
        super().__init__(X, Y, gpytorch.likelihoods.FixedNoiseGaussianLikelihood(0.1 + 0 * Y))
        self.kernel = RBFKernel(lengthscale_prior=LogNormalPrior(0.0, 1.0))

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(0 * x[:, 0], self.kernel(x))


@pytest.fixture
def model():
    gp = ExactGP().double()

    def model():  # as in GPyTorch's own example of NUTS
        with gpytorch.settings.fast_computations(False, False, False):
            drawn = gp.pyro_sample_from_prior()
            pyro.sample("y", drawn.likelihood(drawn(X)), obs=Y)

    return model


def test_a_sampled_exact_gp_is_traced_and_has_the_closed_form_density(model):
    run = sample(TRACED, model, chains=1, warmup=5, draws=3, max_depth=3)
    assert run.engine.kind == "traced"
    (lengths,) = run.samples.values()
    for length, found in zip(lengths.flatten(), run.stats["lp"][0], strict=True):
        covariance = torch.exp(-0.5 * ((X - X.T) / length) ** 2) + 0.1 * torch.eye(8).double()
        prior = -0.5 * length.log() ** 2 - 0.5 * math.log(2 * math.pi)
        expected = prior + dist.MultivariateNormal(0 * Y, covariance).log_prob(Y)
        assert found.item() == pytest.approx(expected.item(), rel=1e-6)


def test_a_point_at_which_gpytorch_cannot_factorise_is_rejected_and_the_graph_kept(model):
    density = as_model(model, placement=Placement(CPU, torch.float64)).density(jacobian=True)
    batched = BatchedModel(density)
    batched.trace(density.start)
    log_density, _ = batched(torch.tensor([[0.0], [-700.0]], dtype=torch.float64))
    assert log_density.isnan().tolist() == [False, True] and batched.graph is not None


def test_a_trained_kernel_is_traced_and_follows_stock_svi():
    def make():
        kernel = ScaleKernel(MaternKernel()).double()

        def model():
            pyro.module("kernel", kernel)
            covariance = kernel(X).to_dense() + 0.1 * torch.eye(8).double()
            pyro.sample("y", dist.MultivariateNormal(0 * Y, covariance), obs=Y)

        return model, no_guide

    assert beside_stock(TRACED, make).engine.kind == "traced"
