"""The whole sampler, against posteriors that are known."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import scipy.stats
import torch
from pyro.infer.reparam import LocScaleReparam

from ppl_devices import DevicePolicy, PplDevicesWarning
from problems import posteriors
from tests.inference.sampling.support import (
    COMPILED,
    Y,
    assert_moments,
    normal_mean,
    normal_mean_posterior,
    sample,
    short_runs,
)

pytestmark = pytest.mark.slow

F64 = torch.float64


@pytest.mark.filterwarnings("ignore:.*ended in a divergence")
@pytest.mark.parametrize("name", [name for name in posteriors.NAMES if name != "radon"])
def test_a_published_posterior_is_reproduced(name):
    model, args, reference = posteriors.load(name)
    options = {"target_accept": 0.99, "draws": 2000} if name == "gp_poisson" else {}
    run = sample(DevicePolicy("cpu"), model, *args, **options)
    assert (run.engine.kind, run.engine.reason) == ("compiled", None)
    assert run.stats["diverging"].double().mean() < 0.01
    for label, published in reference.items():
        site, _, index = label.partition("[")
        draws = run.samples[site][:, :, int(index[:-1]) - 1] if index else run.samples[site]
        assert abs(draws.mean() - published["mean"]) < 0.2 * published["sd"], label
        assert draws.std() == pytest.approx(published["sd"], rel=0.2), label


def test_a_correlated_gaussian_has_its_variance_to_within_one_per_cent():
    scales = torch.logspace(-4, 4, 5, dtype=F64)
    lags = (torch.arange(5) - torch.arange(5)[:, None]).abs()
    factor = scales[:, None] * torch.linalg.cholesky(0.95 ** lags.double())

    def model():
        pyro.sample("x", dist.MultivariateNormal(3 * scales, scale_tril=factor))

    run = sample(COMPILED, model, chains=1024, warmup=150, draws=400)
    white = (run.samples["x"].flatten(0, 1) - 3 * scales) @ factor.inverse().T
    assert white.mean(0).abs().max() < 0.006
    assert (white.T.cov() - torch.eye(5)).abs().max() < 0.01
    assert run.stats["n_steps"].double().mean() < 8


def test_scales_from_1e_minus_4_to_1e4_are_learned_in_many_dimensions():
    scales = torch.logspace(-4, 4, 200, dtype=F64)

    def model():
        pyro.sample("x", dist.Normal(scales, scales).to_event(1))

    run = sample(COMPILED, model, warmup=300, draws=500)
    white = run.samples["x"] / scales - 1
    assert white.square().mean() == pytest.approx(1, abs=0.015)
    assert (white.std((0, 1)) - 1).abs().max() < 0.12
    assert run.stats["n_steps"].double().mean() < 20


def test_a_hundred_thousand_parameters():
    scales = torch.logspace(-1, 1, 100_000, dtype=F64)

    def model():
        pyro.sample("x", dist.Normal(0.0, scales).to_event(1))

    run = sample(COMPILED, model, chains=1, warmup=45, draws=3, max_depth=6)
    assert (run.samples["x"] / scales).square().mean() == pytest.approx(1, abs=0.02)


@short_runs
def test_a_funnel_reports_divergences_and_its_reparameterisation_has_none():
    def funnel():
        log_scale = pyro.sample("log_scale", dist.Normal(0.0, 3.0))
        pyro.sample("x", dist.Normal(torch.zeros(4), (log_scale / 2).exp()).to_event(1))

    with pytest.warns(PplDevicesWarning, match=r"\d+ of 8000 draws ended in a divergence"):
        run = sample(COMPILED, funnel, chains=8)
    log_scale = run.samples["log_scale"]
    assert log_scale[run.stats["diverging"]].mean() < log_scale.mean() - 1

    config = {"x": LocScaleReparam(0.0)}
    run = sample(COMPILED, pyro.poutine.reparam(funnel, config))
    assert not run.stats["diverging"].any() and "x" in run.samples
    assert_moments(run.samples["log_scale"], 0, 3)


@short_runs
def test_simulation_based_calibration():
    """Independent replicates share a model, so that a few runs give many ranks."""

    def model(counts=None):
        with pyro.plate("replicate", 20, dim=-1):
            rate = pyro.sample("rate", dist.Gamma(3.0, 1.0))
            share = pyro.sample("share", dist.Beta(2.0, 2.0))
            rates = torch.stack([rate * share, rate, rate / (1 + share)], -1)
            pyro.sample("counts", dist.Poisson(rates).to_event(1), obs=counts)

    ranks = {"rate": [], "share": []}
    for seed in range(20):
        truth = pyro.poutine.trace(model).get_trace().nodes
        counts = truth["counts"]["value"]
        run = sample(COMPILED, model, counts, chains=1, warmup=150, draws=99 * 4, seed=seed)
        for name, found in ranks.items():
            found += (run.samples[name][0, ::4] < truth[name]["value"]).sum(0).tolist()
    for found in ranks.values():
        assert scipy.stats.chisquare(np.bincount(np.array(found) // 10, minlength=10)).pvalue > 0.01


def test_constrained_conjugate_posteriors():
    def model():
        weights = pyro.sample("weights", dist.Dirichlet(torch.ones(3)))
        pyro.sample("kinds", dist.Multinomial(10, weights), obs=torch.tensor([7.0, 3.0, 0.0]))
        limit = pyro.sample("limit", dist.Gamma(2.0, 1.0))
        pyro.sample("below", dist.Uniform(0.0, limit))  # Its support moves with `limit`.
        flat = pyro.sample("flat", dist.ImproperUniform(dist.constraints.positive, (), ()))
        pyro.sample("count", dist.Poisson(flat), obs=torch.tensor(4.0))

    run = sample(COMPILED, model, draws=4000, target_accept=0.9)
    beta = scipy.stats.beta(1, 12)
    assert_moments(run.samples["weights"][..., 2], beta.mean(), beta.std())
    assert_moments(run.samples["below"], 1, 1)
    assert_moments(run.samples["flat"], 5, 5**0.5)


@pytest.mark.parametrize("dtype", [None, torch.float32])
def test_the_posterior_is_right_on_the_device(device, dtype):
    run = sample(DevicePolicy(device, dtype), normal_mean, Y, chains=64, warmup=60, draws=60)
    assert run.engine.device == device
    assert run.samples["mu"].dtype is (dtype or F64) and run.samples["mu"].is_cpu
    assert_moments(run.samples["mu"], *normal_mean_posterior(Y))


def test_the_posterior_is_right_compiled_in_float32():
    run = sample(DevicePolicy("cpu", torch.float32), normal_mean, Y, draws=5000)
    assert run.engine.kind == "compiled" and run.samples["mu"].dtype is torch.float32
    assert_moments(run.samples["mu"], *normal_mean_posterior(Y))
