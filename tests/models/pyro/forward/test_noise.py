"""Each draw has noise of its own, from the right law, however the draws fall into blocks."""

import random

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from ppl_devices import DevicePolicy
from tests.export.support import regression, regression_data, regression_draws

CPU_POLICY = DevicePolicy("cpu")
# Each takes a positive number, which may differ between draws or not.
LAWS = {
    "normal": lambda a: dist.Normal(a, 2 * a),
    "normal64": lambda a: dist.Normal(a.double(), 2 * a.double()),
    "uniform": lambda a: dist.Uniform(-a, a),
    "exponential": lambda a: dist.Exponential(a),
    "gamma": lambda a: dist.Gamma(a, 2.0),
    "beta": lambda a: dist.Beta(a, 2.0),
    "student": lambda a: dist.StudentT(5 + a, a, 1.0),
    "laplace": lambda a: dist.Laplace(a, a),
    "cauchy": lambda a: dist.HalfCauchy(a),
    "lognormal": lambda a: dist.LogNormal(a, 0.5),
    "weibull": lambda a: dist.Weibull(a, 2.0),
    "ordered": lambda a: dist.OrderedLogistic(a, torch.tensor([0.0, 2.0])),
    "poisson": lambda a: dist.Poisson(5 * a),
    "bernoulli": lambda a: dist.Bernoulli(a / 4),
    "binomial": lambda a: dist.Binomial(20, a / 4),
    "geometric": lambda a: dist.Geometric(a / 4),
    "negative_binomial": lambda a: dist.NegativeBinomial(5, a / 4),
    "zero_inflated": lambda a: dist.ZeroInflatedPoisson(5 * a, gate=a / 8),
    "categorical": lambda a: dist.Categorical(logits=a * torch.tensor([0.0, 0.3, -0.3])),
    "multinomial": lambda a: dist.Multinomial(9, logits=a * torch.tensor([0.0, 0.3, -0.3])),
    "dirichlet": lambda a: dist.Dirichlet(a * torch.ones(3)),
    "mvn": lambda a: dist.MultivariateNormal(a * torch.ones(2), a * torch.eye(2) + 0.5),
    "mixture": lambda a: dist.MixtureSameFamily(
        dist.Categorical(torch.ones(2)), dist.Normal(a * torch.tensor([-1.0, 2.0]), 1.0)
    ),
}


@pytest.mark.parametrize("varies", [False, True])
@pytest.mark.parametrize("law", LAWS)
def test_batched_draws_are_independent_and_follow_their_law(law, varies, policy):
    calls = []

    def model():
        calls.append(1)
        a = pyro.sample("a", dist.LogNormal(0.0, 1.0))
        with pyro.plate("row", 2):
            for name in "yz":
                pyro.sample(name, LAWS[law](a if varies else torch.tensor(1.0)))

    count = 1000
    a = torch.tensor([1.0, 3.0]).repeat(count // 2)
    found = policy.predict(model, {"a": a}, seed=0)
    y, z = (found[name][0].reshape(count, 2, -1)[..., 0].double().numpy() for name in "yz")

    assert len(calls) < 30
    for start, value in enumerate(a[:2] if varies else torch.ones(2)):
        expected = LAWS[law](value).sample((4000,)).reshape(4000, -1)[:, 0]
        assert stats.ks_2samp(y[start::2].ravel(), expected, method="asymp").pvalue > 1e-4
    y, z = y[::2], z[::2]
    pairs = [(y[:, 0], y[:, 1]), (y[:, 0], z[:, 0]), (y[1:, 0], y[:-1, 0]), (y[64:, 0], y[:-64, 0])]
    for one, other in pairs:
        assert abs(stats.spearmanr(one, other).statistic) < 4.5 / len(one) ** 0.5


@pytest.mark.slow
@settings(max_examples=4)
@given(limit=st.integers(300_000, 3_000_000), count=st.integers(2, 300))
def test_a_seed_gives_the_same_draws_under_any_memory_limit(limit, count, device):
    def model():
        rate = pyro.sample("rate", dist.Gamma(2.0, 1.0))
        with pyro.plate("row", 501):
            k = pyro.sample("k", dist.Categorical(torch.ones(3)))
            n = pyro.sample("n", dist.Poisson(rate + k))
            pyro.sample("hits", dist.Binomial(n + 1, 0.5))
            pyro.sample("y", dist.Normal(n, 1.0))

    free, tight = (
        DevicePolicy(device, memory_limit=each).predict(model, None, draws=count, seed=3)
        for each in (None, limit)
    )
    assert all(torch.equal(free[name], tight[name]) for name in free)
    assert len(free["y"][0].unique(dim=0)) == count


def test_seeds_differ_and_the_global_state_is_left_alone(policy, device):
    def state():
        on_device = torch.get_device_module(device).get_rng_state(device)
        states = torch.get_rng_state(), on_device, np.random.get_state()[1]
        return [each.tolist() for each in states], random.getstate()

    call = regression, regression_draws(5), regression_data()
    before = state()
    found = [policy.predict(*call, seed=seed)["y"] for seed in (0, 0, 1, None, None)]

    assert state() == before
    assert torch.equal(found[0], found[1])
    assert torch.stack(found[1:]).unique().numel() == 4 * found[0].numel()


@pytest.mark.parametrize("source", ["numpy", "python", "generator"])
def test_noise_that_is_not_torchs_is_not_shared_by_a_block(source):
    coin = {
        "numpy": lambda: np.random.rand() < 0.05,
        "python": lambda: random.random() < 0.05,
        "generator": np.random.default_rng(0).normal,
    }[source]

    def model():
        pyro.deterministic("coin", torch.tensor(float(coin())))

    assert CPU_POLICY.predict(model, None, draws=200, seed=0)["coin"].std() > 0.1


def test_a_series_that_is_filled_in_step_by_step_is_batched(policy):
    calls = []

    def model():
        calls.append(1)
        level, path = torch.tensor(1.0), torch.zeros(4)
        for step in range(3):
            level += pyro.sample(f"step_{step}", dist.Normal(0.0, 1.0))
            path[step + 1] = level
        pyro.deterministic("path", path)

    found = policy.predict(model, None, draws=100, seed=0)
    steps = torch.stack([found[f"step_{step}"] for step in range(3)], -1)
    assert len(calls) < 20
    assert not found["path"][..., 0].any()
    torch.testing.assert_close(found["path"][..., 1:], 1 + steps.cumsum(-1))


def test_dropout_differs_between_draws(policy):
    def model():
        pyro.deterministic("kept", torch.nn.functional.dropout(torch.ones(60), 0.5))

    assert len(policy.predict(model, None, draws=300, seed=0)["kept"][0].unique(dim=0)) == 300
