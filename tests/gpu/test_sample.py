"""The sampler's tick compiled and as a CUDA graph, against Pyro and the CPU."""

import os

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.mcmc.util import initialize_model

from ppl_devices import DevicePolicy
from ppl_devices.compiler.backends.inductor import InductorBackend
from ppl_devices.compiler.build import preferring
from problems import posteriors
from tests.inference.sampling.support import (
    TRACED,
    Y,
    assert_moments,
    assert_same_draws,
    normal_mean,
    normal_mean_posterior,
    sample,
    short_runs,
)

pytestmark = short_runs
GROUPS = torch.arange(3000) % 7


def assert_no_fallback(run, device):
    assert (run.engine.kind, run.engine.device, run.engine.reason) == ("compiled", device, None)


def grouped(y):
    """Many rows add to each group's gradient, and the number assigned is the host's."""
    effects = pyro.sample("effects", dist.Normal(torch.zeros(7), 1.0).to_event(1))
    mean = effects.index_select(0, GROUPS) + effects.gather(0, GROUPS.flip(0)) / 2
    mean[torch.tensor([3, 5])] = 0.0
    pyro.sample("y", dist.Normal(mean, 10.0).to_event(1), obs=y)


def problem(name):
    if name == "grouped":
        return grouped, (torch.arange(3000.0, dtype=torch.float64).sin(),)
    return posteriors.load(name)[:2]


@pytest.mark.parametrize("name", ["radon", "diamonds", "gauss_mix", "gp_poisson", "grouped"])
def test_compiled_ticks_have_the_log_density_that_pyro_gives(name, compiled, device):
    model, args = problem(name)
    run = sample(compiled, model, *args, chains=3, warmup=60, draws=5, max_depth=6)
    assert_no_fallback(run, device)
    with DevicePolicy("cpu", torch.float64).activate():
        _, potential, transforms, _ = initialize_model(model, args)
        for chain in range(3):
            free = {site: to(run.samples[site][chain, -1]) for site, to in transforms.items()}
            assert run.stats["lp"][chain, -1] == pytest.approx(-potential(free).item(), rel=1e-5)


@pytest.mark.parametrize("compile", [True, False])
@pytest.mark.parametrize("name", ["radon", "grouped"])
def test_whole_trees_are_those_that_the_cpu_builds(name, compile, device):
    """Few draws follow a warm-up that both share, since rounding grows from draw to draw."""
    model, args = problem(name)
    begun = sample(TRACED, model, *args, chains=3, warmup=40, draws=1, max_depth=6)
    found, expected = (
        policy.resume(begun, extra_draws=5, progress=False)
        for policy in (DevicePolicy(device, compile=compile), TRACED)
    )
    assert found.engine.kind == ("compiled" if compile else "traced")
    assert found.engine.device == device and "CUDA graph" not in str(found.engine.reason)
    assert expected.stats["tree_depth"][:, 1:].max() > 2
    torch.testing.assert_close(found.samples, expected.samples, rtol=1e-6, atol=1e-6)
    torch.testing.assert_close(found.stats, expected.stats, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("name", ["radon", "grouped"])
def test_a_seed_fixes_every_bit_and_a_run_in_two_parts_equals_one(name, compiled):
    model, args = problem(name)
    options = {"chains": 3, "warmup": 60, "max_depth": 6}
    part = sample(compiled, model, *args, draws=20, **options)
    whole = compiled.resume(part, extra_draws=30, progress=False)
    assert_same_draws(whole, sample(compiled, model, *args, draws=50, **options))


def test_inductor_can_stand_in(device):
    with preferring(InductorBackend()):
        test_whole_trees_are_those_that_the_cpu_builds("grouped", True, device)


def test_many_chains_reproduce_a_published_posterior(compiled, device):
    model, args, reference = posteriors.load("eight_schools")
    run = sample(compiled, model, *args, chains=256, warmup=300, draws=100)
    assert_no_fallback(run, device)
    for site in ("mu", "tau"):
        draws, published = run.samples[site], reference[site]
        assert abs(draws.mean() - published["mean"]) < 0.1 * published["sd"]
        assert draws.std() == pytest.approx(published["sd"], rel=0.1)


def test_float32_is_right_and_compiling_leaves_no_global_state_changed(device):
    def state():
        generator = torch.cuda.get_rng_state(device).tolist()
        deterministic = torch.are_deterministic_algorithms_enabled()
        return generator, deterministic, torch.cuda.current_stream(), os.getenv("TRITON_CACHE_DIR")

    before, policy = state(), DevicePolicy(device, torch.float32, compile=True)
    run = sample(policy, normal_mean, Y, chains=64, warmup=100, draws=200)
    assert state() == before
    assert_no_fallback(run, device)
    assert_moments(run.samples["mu"], *normal_mean_posterior(Y))


def test_a_profile_times_the_gradient_compiled_and_captured(policy):
    report = policy.profile(*problem("radon"), seconds=240)
    fastest = report.timings[-2:]
    assert [(each.device, each.kind) for each in fastest] == [(policy.device, "compiled")] * 2
    assert all(each.seconds > 0 for each in fastest) and report.notes == ()
