"""Predictions, reductions and log likelihoods in bounded memory."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ppl_devices import DevicePolicy, PplDevicesError
from tests.export.support import (
    assert_close,
    regression,
    regression_data,
    regression_draws,
    regression_log_likelihood,
)
from tests.support import memory_in_use

pytestmark = pytest.mark.slow

ROWS, DRAWS = 1000, 400
OUTPUT = ROWS * DRAWS * 8


def peak_of(work, device):
    before = memory_in_use(device)
    torch.accelerator.reset_peak_memory_stats(device)
    return work(), torch.accelerator.max_memory_allocated(device) - before


@pytest.mark.parametrize("told", [True, False])
def test_it_completes_in_a_tenth_of_its_output(told, device, sim):
    call = regression, regression_draws(DRAWS), regression_data(ROWS)
    expected = DevicePolicy(device).predict(*call, sites="y", seed=0)["y"]
    policy = DevicePolicy(device, memory_limit=OUTPUT // 10 if told else None)
    cap = 100 * OUTPUT if told else memory_in_use(device) + OUTPUT // 10

    sim.reset_stats()
    with sim.memory_limit(cap):
        found, peak = peak_of(lambda: policy.predict(*call, sites="y", seed=0)["y"], device)

    assert ROWS * 8 < peak <= OUTPUT // 10
    assert sim.stats().d2h_copies < DRAWS / 2
    assert_close(found, expected, 1e-12)


def test_a_posterior_larger_than_the_device_stays_on_the_host(policy, device, sim):
    def model():
        z = pyro.sample("z", dist.Normal(torch.zeros(ROWS), 1.0))
        pyro.deterministic("total", z.sum())

    z = torch.randn(DRAWS, ROWS, dtype=torch.float64)
    with sim.memory_limit(memory_in_use(device) + OUTPUT // 10):
        assert_close(policy.predict(model, {"z": z})["total"][0], z.sum(1))


def test_the_log_likelihood_keeps_to_the_limit_on_the_policys_device(device, sim):
    draws, (x, y) = regression_draws(1, DRAWS), regression_data(ROWS)
    policy = DevicePolicy(device, memory_limit=OUTPUT // 5)
    result, peak = peak_of(lambda: policy.to_arviz(draws, model=regression, args=(x, y)), device)

    assert ROWS * 8 < peak <= OUTPUT // 5
    assert_close(result.log_likelihood["y"], regression_log_likelihood(draws, x, y))


def test_a_draw_that_cannot_fit_is_refused(device, sim):
    call = regression, regression_draws(5), regression_data(ROWS)
    with pytest.raises(PplDevicesError, match=r"One draw.*memory_limit"):
        DevicePolicy(device, memory_limit=1000).predict(*call)
    for room in (1000, 36_000):  # less than the arguments, and little more than them
        with (
            sim.memory_limit(memory_in_use(device) + room),
            pytest.raises(torch.OutOfMemoryError, match="fewer rows"),
        ):
            DevicePolicy(device).predict(*call)


def test_an_output_that_the_host_cannot_hold_is_refused_before_the_work():
    def model():
        pyro.sample("y", dist.Normal(torch.zeros(10_000), 1.0))

    with pytest.raises(MemoryError, match="reduce="):
        DevicePolicy("cpu").predict(model, None, draws=10**10)


def test_what_draws_share_does_not_shrink_the_block():
    calls = []

    def model(x):
        calls.append(1)
        mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(mu + (x - x.mean()).sum(), 1.0))

    policy = DevicePolicy("cpu", memory_limit=100_000)
    policy.predict(model, None, (torch.randn(100_000),), draws=500)
    assert len(calls) < 15


def counts_and_offsets(rows):
    rate = pyro.sample("rate", dist.Gamma(2.0, 1.0))
    with pyro.plate("row", rows):
        pyro.sample("k", dist.Categorical(torch.ones(4)))
        pyro.sample("y", dist.Normal(1e9 + rate.double(), 1.0))


@settings(max_examples=10)
@given(
    rows=st.integers(1, 40),
    count=st.integers(2, 150),
    limit=st.sampled_from([None, 20_000, 60_000]),
    level=st.floats(0, 1),
)
def test_reductions_equal_those_of_the_kept_draws(rows, count, limit, level):
    policy = DevicePolicy("cpu", memory_limit=limit)
    options = {"args": (rows,), "draws": count, "seed": 1}
    kept = policy.predict(counts_and_offsets, None, **options)
    reduced = policy.predict(counts_and_offsets, None, **options, reduce=["mean", "sd", level, 1])

    for name, found in reduced.items():
        draws = kept[name][0].double().numpy()
        offset = 1e9 if name == "y" else 0.0
        assert_close(found["mean"] - offset, (draws - offset).mean(0), 1e-5)
        assert_close(found["sd"], (draws - offset).std(0, ddof=1), 1e-5)
        assert_close(found[level] - offset, np.quantile(draws - offset, level, axis=0), 1e-5)
        assert_close(found[1] - offset, draws.max(0) - offset)


@pytest.mark.parametrize("batched", [True, False])
def test_every_pass_sees_the_same_draws(batched, device):
    def model():
        mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
        mu = mu if batched else mu + np.random.normal()
        pyro.sample("y", dist.Normal(mu * torch.ones(100), 1.0))

    for policy in (DevicePolicy("cpu", memory_limit=16_000), DevicePolicy(device)):
        kept = policy.predict(model, None, draws=41, seed=0)["y"]
        median = policy.predict(model, None, draws=41, seed=0, reduce=0.5)["y"]
        assert torch.equal(median, kept[0].median(0).values)


def test_reductions_pool_the_chains_and_carry_nan_and_infinity():
    def model():
        pyro.deterministic("copy", pyro.sample("a", dist.Normal(torch.zeros(3), 1.0).to_event(1)))

    a = torch.arange(6.0).reshape(2, 3, 1).repeat(1, 1, 3)
    a[0, 0, 1], a[1, 2, 2] = torch.nan, torch.inf
    found = DevicePolicy("cpu").predict(model, {"a": a}, reduce=("mean", 0.5, 0.9))["copy"]

    assert_close(found["mean"], [2.5, np.nan, np.inf])
    assert_close(found[0.5], [2.5, np.nan, 2.5])
    assert_close(found[0.9], [4.5, np.nan, np.inf])
