"""CUDA's own generator, whose state is a seed and an offset."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoNormal
from scipy import stats

from ppl_devices import DevicePolicy
from ppl_devices.compiler.trace.draws import Drawing
from problems import posteriors
from tests.inference.fitting.support import fit


def test_a_seed_repeats_a_compiled_fit_and_leaves_the_generator_alone(compiled, device):
    model, args, _ = posteriors.load("radon")

    def losses(steps, seed):
        pyro.clear_param_store()
        result = fit(compiled, model, AutoNormal(model), args, steps=steps, seed=seed)
        assert (result.engine.kind, result.engine.reason) == ("compiled", None)
        return result.losses

    state = torch.cuda.get_rng_state(device)
    first = losses(100, seed=3)
    assert torch.equal(first, losses(300, seed=3)[:100])
    assert not torch.equal(first, losses(100, seed=4))
    assert torch.equal(torch.cuda.get_rng_state(device), state)


def test_a_captured_step_gets_fresh_subsamples_and_reaches_the_posterior(compiled):
    y = torch.linspace(-2, 4, 203)

    def model():
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        with pyro.plate("row", len(y), subsample_size=50) as rows:
            pyro.sample("y", dist.Normal(mean, 3.0), obs=y[rows])

    steps, precision = 20_000, 1 + len(y) / 9
    optim = pyro.optim.ClippedAdam({"lr": 0.05, "lrd": 0.005 ** (1 / steps), "clip_norm": 1e6})
    result = fit(compiled, model, AutoNormal(model), steps=steps, optim=optim, seed=0)
    assert (result.engine.kind, result.engine.reason) == ("compiled", None)
    mean, scale = (result.params[f"AutoNormal.{part}.mean"].item() for part in ("locs", "scales"))
    assert mean == pytest.approx(len(y) / 9 / precision, abs=0.04)
    assert scale == pytest.approx(precision**-0.5, rel=0.12)


@pytest.mark.parametrize(
    ("make", "law"),
    [
        (lambda one: dist.Normal(one, 2 * one), stats.norm(1, 2)),
        (lambda one: dist.Gamma(one / 2, one), stats.gamma(0.5)),
        (lambda one: dist.Beta(2 * one, one), stats.beta(2, 1)),
        (lambda one: dist.Exponential(one), stats.expon()),
    ],
)
def test_noise_split_off_from_a_sampler_has_its_law(make, law, device):
    with Drawing(lambda draw, place: draw.make(place)):
        values = make(torch.ones((), device=device)).sample([20_000])
    assert stats.kstest(values.cpu().double(), law.cdf).pvalue > 1e-4


def test_a_cuda_generator_serves_a_model_that_is_wrapped_for_the_cpu(device):
    def noise():
        return torch.randn(5, generator=torch.Generator(device).manual_seed(1))

    found = DevicePolicy("cpu").wrap(noise)()
    assert found.is_cpu and torch.equal(found, DevicePolicy(device).wrap(noise)().cpu())
