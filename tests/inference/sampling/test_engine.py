"""Which engine runs, what is cached, and what the device is asked to do."""

import pyro
import pyro.distributions as dist
import pytest
import torch

from ppl_devices import DevicePolicy, PplDevicesError, PplDevicesWarning
from ppl_devices.compiler.backends.cpp.backend import CppBackend
from ppl_devices.compiler.build import preferring
from ppl_devices.compiler.trace.record import Trace
from tests.inference.sampling.support import (
    COMPILED,
    TRACED,
    Y,
    assert_moments,
    assert_same_draws,
    normal_mean,
    normal_mean_posterior,
    sample,
    short_runs,
)
from tests.support import memory_in_use

pytestmark = [pytest.mark.slow, short_runs]
BRIEF = {"warmup": 5, "draws": 5, "chains": 2}
NOISE = 0.7


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PPL_DEVICES_CACHE_DIR", str(tmp_path))
    return tmp_path


def test_auto_compiles_only_a_run_that_is_long_enough(empty_cache):
    brief = sample(DevicePolicy("cpu"), normal_mean, Y, **BRIEF).engine
    assert brief.kind == "traced" and "so short" in brief.reason
    assert not list(empty_cache.iterdir())
    assert sample(DevicePolicy("cpu"), normal_mean, Y).engine.kind == "compiled"
    assert sample(COMPILED, normal_mean, Y, **BRIEF).engine.kind == "compiled"
    assert "compile=False" in sample(TRACED, normal_mean, Y, **BRIEF).engine.reason


def test_without_a_compiler_the_graph_runs_and_nothing_warns(empty_cache, monkeypatch):
    monkeypatch.setenv("PATH", str(empty_cache))
    monkeypatch.delenv("CXX", raising=False)
    run = sample(COMPILED, normal_mean, Y, **BRIEF)
    assert run.engine.kind == "traced" and "no C++ compiler" in run.engine.reason
    assert_same_draws(run, sample(TRACED, normal_mean, Y, **BRIEF))


def test_a_compiler_that_fails_gives_a_warning_and_the_graph(empty_cache, monkeypatch):
    monkeypatch.setenv("CXX", "false")
    with pytest.warns(PplDevicesWarning, match="compiling failed"):
        assert sample(COMPILED, normal_mean, Y, **BRIEF).engine.kind == "traced"


class Miscompiling(CppBackend):
    def __init__(self, change):
        self.change = change

    def compile(self, job):
        return super().compile(self.change(job))


def test_a_wrongly_compiled_density_gives_way_to_the_next_back_end():
    def with_other_data(job):
        return job._replace(
            trace=Trace(
                job.trace.graph,
                [x + 0.01 if x.is_floating_point() else x for x in job.trace.constants],
            )
        )

    with (
        preferring(Miscompiling(with_other_data)),
        pytest.warns(PplDevicesWarning, match="does not give the model's values"),
    ):
        run = sample(COMPILED, normal_mean, Y, **BRIEF)
    assert "compiling failed" in run.engine.reason
    assert_same_draws(run, sample(COMPILED, normal_mean, Y, **BRIEF))


def test_a_wrongly_compiled_tick_is_not_used():
    def with_longer_steps(job):
        source = job.epilogue.source.replace("whole * scale[i]", "1.01 * whole * scale[i]")
        return job._replace(epilogue=job.epilogue._replace(source=source))

    with (
        preferring(Miscompiling(with_longer_steps)),
        pytest.warns(PplDevicesWarning, match="plain tick"),
    ):
        assert sample(COMPILED, normal_mean, Y, **BRIEF).engine.kind == "traced"


def test_other_data_reuses_the_code_and_is_never_stale(empty_cache, monkeypatch):
    closed_over = Y.clone()

    def model(y):
        normal_mean(y + closed_over, NOISE)

    def check(y, chains=4):
        run = sample(COMPILED, model, y, warmup=150, draws=500, chains=chains)
        assert run.engine.kind == "compiled"
        assert_moments(run.samples["mu"], *normal_mean_posterior(y + closed_over, NOISE))

    data = Y.clone()
    check(data)
    monkeypatch.setenv("CXX", "absent-compiler")
    check(Y - 5, chains=7)
    data.numpy()[:] = 9
    check(data)
    closed_over.mul_(-4)
    check(data)
    monkeypatch.setitem(globals(), "NOISE", 3.0)
    check(data)


def test_other_indices_and_other_branches_on_data_are_not_stale():
    def model(group, is_negated):
        mu = pyro.sample("mu", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
        mean = -mu[group] if is_negated.item() else mu[group]
        pyro.sample("y", dist.Normal(mean, 1.0).to_event(1), obs=Y)

    for group, sign in (([0, 0, 0, 0, 1], 1), ([1, 1, 0, 1, 1], 1), ([1, 1, 0, 1, 1], -1)):
        group = torch.tensor(group)
        run = sample(COMPILED, model, group, torch.tensor(sign < 0), warmup=150, draws=500)
        assert_moments(run.samples["mu"][..., 0], *normal_mean_posterior(sign * Y[group == 0]))


def test_a_large_design_matrix_is_one_product_for_all_chains():
    x = torch.randn(6000, 50, dtype=torch.float64)
    y = x[:, 0] + torch.randn(6000)

    def model(x, y):
        beta = pyro.sample("beta", dist.Normal(0.0, 1.0).expand([50]).to_event(1))
        pyro.sample("y", dist.Normal(x @ beta, 1.0).to_event(1), obs=y)

    run = sample(COMPILED, model, x, y, chains=8, warmup=80, draws=80)
    covariance = (x.T @ x + torch.eye(50)).inverse()
    assert run.engine.kind == "compiled"
    assert_moments(
        run.samples["beta"][..., 0],
        (covariance @ x.T @ y)[0].item(),
        covariance[0, 0].item() ** 0.5,
    )


def test_chains_in_threads_make_the_same_draws():
    """With no warm-up, whose linear algebra LAPACK rounds differently in threads."""
    runs, before = [], torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            runs.append(sample(COMPILED, normal_mean, Y, warmup=0, draws=2000, chains=16))
    finally:
        torch.set_num_threads(before)
    assert_same_draws(*runs)


def test_the_host_does_not_read_the_device_at_each_step(sim, policy):
    def reads(draws):
        sim.reset_stats()
        run = sample(policy, normal_mean, Y, warmup=0, draws=draws, chains=2, init={"mu": 1.0})
        return sim.stats().scalar_reads + sim.stats().d2h_copies, run.stats["n_steps"][0].sum()

    (few, short), (more, long) = reads(10), reads(100)
    assert more - few < (long - short) / 8


def wide():
    pyro.sample("x", dist.Normal(torch.zeros(2000), 1.0).to_event(1))


def test_draws_larger_than_the_device_go_to_the_host_in_blocks(sim, device):
    limit = 4 * 2**20
    policy = DevicePolicy(device, memory_limit=limit)
    with sim.memory_limit(memory_in_use(device) + limit):
        run = sample(policy, wide, chains=1, warmup=0, draws=270, max_depth=1)
    assert run.samples["x"].nbytes > limit


def test_too_little_memory_is_an_error_with_a_remedy(sim, device, policy):
    with pytest.raises(PplDevicesError, match="fewer chains"):
        sample(DevicePolicy(device, memory_limit=10_000), wide)
    used = memory_in_use(device)
    with (
        sim.memory_limit(used + 2**20),
        pytest.raises(torch.OutOfMemoryError, match="fewer chains"),
    ):
        sample(policy, wide, **BRIEF)


def latent_process(x, jitter):
    length = pyro.sample("length", dist.LogNormal(0.0, 1.0))
    z = pyro.sample("z", dist.Normal(torch.zeros(len(x)), 1.0).to_event(1))
    covariance = (-((x[:, None] - x) ** 2) / length).exp() + jitter * torch.eye(len(x))
    mean = torch.linalg.cholesky(covariance) @ z
    pyro.sample("y", dist.Normal(mean, 0.3).to_event(1), obs=x.sin())


def large_counts(counts):
    size = pyro.sample("size", dist.LogNormal(5.0, 2.0))
    logits = pyro.sample("log_mean", dist.Normal(5.0, 3.0)) - size.log()
    with pyro.plate("row", len(counts)):
        pyro.sample("counts", dist.NegativeBinomial(size, logits=logits), obs=counts)


@pytest.mark.filterwarnings("ignore:.*draws are NaN")
@pytest.mark.parametrize(
    ("model", "args"),
    [(latent_process, (torch.linspace(0, 3, 30), 3e-6)), (large_counts, (torch.arange(9e3, 1e4),))],
)
def test_a_model_that_magnifies_rounding_stays_compiled_and_can_be_resumed(model, args):
    policy = DevicePolicy("cpu", torch.float32, compile=True)
    run = sample(policy, model, *args, warmup=40, draws=5, max_depth=4)
    assert policy.resume(run, extra_draws=1, progress=False).engine.kind == "compiled"
