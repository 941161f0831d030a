"""Models and checks that the tests of `sample` and `resume` share."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.ops.stats import effective_sample_size

from ppl_devices import DevicePolicy

COMPILED = DevicePolicy("cpu", compile=True)
TRACED = DevicePolicy("cpu", compile=False)
Y = torch.tensor([1.2, 0.4, 2.3, 1.7, 0.9], dtype=torch.float64)

# A short run may well diverge or mix poorly. Any other warning of ours is still an error.
short_runs = pytest.mark.filterwarnings(
    "ignore:.*(ended in a divergence|R-hat is above|maximum tree depth|nearly every step"
    "|effective sample size|E-BFMI|a transient)"
)


def normal_mean(y, noise=1.0):
    mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
    pyro.deterministic("twice", 2 * mu)
    with pyro.plate("row", len(y)):
        pyro.sample("y", dist.Normal(mu, noise), obs=y)


def normal_mean_posterior(y, noise=1.0):
    precision = 1 + len(y) / noise**2
    return float(y.sum()) / noise**2 / precision, precision**-0.5


def regression(y):
    slope = pyro.sample("slope", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
    sigma = pyro.sample("sigma", dist.LogNormal(0.0, 0.3))
    with pyro.plate("row", len(y)):
        mean = pyro.deterministic("mean", slope[0] + slope[1] * torch.arange(len(y)), event_dim=0)
        pyro.sample("y", dist.Normal(mean, sigma), obs=y)


def sample(policy, model, *args, **options):
    return policy.sample(model, args, **{"seed": 0, "progress": False, **options})


def assert_moments(draws, mean, sd):
    """Within four Monte Carlo standard errors."""
    values = draws.double()
    for found, truth in ((values, mean), ((values - mean) ** 2, sd**2)):
        halves = torch.cat(found.split(found.shape[1] // 2, dim=1)[:2])
        effective = min(float(effective_sample_size(halves)), 3 * found.numel())
        assert abs(found.mean() - truth) < 4 * found.std() / effective**0.5
        assert effective > found.numel() / 20


def assert_same_draws(one, other):
    torch.testing.assert_close(one.samples, other.samples, rtol=0, atol=0)
    torch.testing.assert_close(one.stats, other.stats, rtol=0, atol=0)
