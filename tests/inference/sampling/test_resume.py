import copy
import pickle

import pyro
import pytest
import torch
from pyro.infer import HMC, MCMC, NUTS

from ppl_devices import DevicePolicy, PplDevicesError, PplDevicesWarning, to_arviz, to_cpu
from ppl_devices.inference.sampling._buffer import DrawBuffer
from ppl_devices.nuts.block import BlockRun
from ppl_devices.nuts.metric import velocity, whiten_gradient
from tests.inference.sampling.support import (
    COMPILED,
    TRACED,
    Y,
    assert_moments,
    assert_same_draws,
    normal_mean,
    normal_mean_posterior,
    regression,
    sample,
    short_runs,
)

pytestmark = [pytest.mark.slow, short_runs]
BRIEF = {"warmup": 25, "chains": 2, "max_depth": 3}


def resume(policy, run, extra, **options):
    return policy.resume(run, extra_draws=extra, progress=False, **options)


def branching(y):
    regression(y)
    if pyro.sample("z", pyro.distributions.Normal(0.0, 1.0)) > 0:
        pyro.factor("nothing", torch.zeros(()))


def test_500_draws_and_500_more_equal_1000():
    policy = DevicePolicy("cpu")
    half = sample(policy, regression, Y, draws=500)
    before = copy.deepcopy(half)
    whole = resume(policy, half, 500)
    assert whole.engine == half.engine
    assert_same_draws(whole, sample(policy, regression, Y, draws=1000))
    assert_same_draws(half, before)
    assert_same_draws(resume(policy, resume(policy, half, 1), 499), whole)


@pytest.mark.filterwarnings("ignore:The model runs eagerly")
@pytest.mark.parametrize("model", [regression, branching])
def test_a_run_in_two_parts_equals_one_on_the_device(policy, model):
    part = sample(policy, model, Y, draws=7, **BRIEF)
    assert_same_draws(resume(policy, part, 5), sample(policy, model, Y, draws=12, **BRIEF))


def test_a_run_continues_on_another_device_and_in_another_dtype(policy, device):
    begun = sample(policy, normal_mean, Y, chains=16, warmup=40, draws=10)
    run = resume(DevicePolicy("cpu"), to_cpu(begun), 500)
    assert (run.engine.kind, run.engine.device.type) == ("compiled", "cpu")
    assert torch.equal(run.samples["mu"][:, :10], begun.samples["mu"])
    assert torch.allclose(run.stats["step_size"][:, -1], begun.stats["step_size"][:, 0])
    assert_moments(run.samples["mu"], *normal_mean_posterior(Y))
    back = resume(DevicePolicy(device, torch.float32), policy.move(run), 20)
    assert back.engine.device == device and back.samples["twice"].shape == (16, 530)
    assert torch.equal(back.samples["mu"][:, :510], run.samples["mu"].float())


def test_a_chain_that_cannot_move_is_warned_of():
    run = sample(COMPILED, normal_mean, Y, warmup=50, draws=1, chains=1)
    run.state.chains.step_size.log_step.fill_(3.0)
    with pytest.warns(PplDevicesWarning, match="1 of 1 chains rejected nearly every step"):
        resume(COMPILED, run, 50)


def test_a_run_keeps_its_engine():
    run = sample(DevicePolicy("cpu"), normal_mean, Y, warmup=10, draws=5, chains=1)
    assert resume(DevicePolicy("cpu"), run, 150).engine.kind == run.engine.kind == "traced"
    assert resume(COMPILED, run, 5).engine.kind == "compiled"


@pytest.mark.parametrize(
    ("owner", "method", "call", "has_draws"),
    [
        (BlockRun, "advance", 5, False),  # in warm-up
        (BlockRun, "collect", 9, True),
        (DrawBuffer, "add", 9, True),
    ],
)
def test_ctrl_c_returns_a_run_that_resumes_as_if_uninterrupted(
    owner, method, call, has_draws, monkeypatch
):
    options = {"warmup": 100, "draws": 1500}
    whole = sample(COMPILED, regression, Y, **options)
    original, calls = getattr(owner, method), []

    def interrupting(*args):
        calls.append(None)
        if len(calls) == call:
            raise KeyboardInterrupt
        return original(*args)

    monkeypatch.setattr(owner, method, interrupting)
    with pytest.warns(PplDevicesWarning, match="interrupted after"):
        part = sample(COMPILED, regression, Y, **options)
    count = part.samples["sigma"].shape[1]
    assert (count > 0) == has_draws and count < 1500
    assert_same_draws(resume(COMPILED, part, 1500 - count), whole)


def test_ctrl_c_within_a_block_keeps_its_finished_draws(policy, monkeypatch):
    whole, advance = sample(policy, regression, Y, draws=60, **BRIEF), BlockRun.advance

    def interrupting(block, ticks):
        if block.finished > 15:
            raise KeyboardInterrupt
        return advance(block, ticks)

    with monkeypatch.context() as patch, pytest.warns(PplDevicesWarning, match="interrupted"):
        patch.setattr(BlockRun, "advance", interrupting)
        part = sample(policy, regression, Y, draws=60, **BRIEF)
    count = part.samples["sigma"].shape[1]
    assert 15 < count < 60
    assert_same_draws(resume(policy, part, 60 - count), whole)


def test_a_pickled_run_resumes_with_its_model_or_asks_for_it():
    run = sample(COMPILED, regression, Y, draws=5, **BRIEF)
    expected = resume(COMPILED, run, 5)
    assert_same_draws(resume(COMPILED, pickle.loads(pickle.dumps(run)), 5), expected)

    local = sample(COMPILED, lambda y: regression(y), Y, draws=5, **BRIEF)
    opened = pickle.loads(pickle.dumps(local))
    assert "mean" in to_arviz(opened).posterior
    with pytest.raises(PplDevicesError, match="Pass model="):
        resume(COMPILED, opened, 5)
    assert_same_draws(resume(COMPILED, opened, 5, model=regression, args=(Y,)), expected)


def test_another_model_or_other_data_is_refused():
    run = sample(COMPILED, regression, Y, draws=5, **BRIEF)
    with pytest.raises(PplDevicesError, match="latent sites"):
        resume(COMPILED, run, 5, model=normal_mean)
    with pytest.raises(PplDevicesError, match="model or its data has changed"):
        resume(COMPILED, run, 5, args=(Y + 1e-3,))
    with pytest.raises(PplDevicesError, match="extra_draws"):
        resume(COMPILED, run, 0)
    with pytest.raises(PplDevicesError, match="found dict"):
        resume(COMPILED, run.samples, 5)


def test_one_changed_row_among_thousands_is_refused_in_float32():
    policy, y = DevicePolicy("cpu", torch.float32, compile=True), torch.randn(5000)
    run = sample(policy, normal_mean, y, draws=5, **BRIEF)
    assert resume(policy, run, 1, args=(y.clone(),)).samples["mu"].shape == (2, 6)
    changed = y.index_fill(0, y.abs().argmin(), 2.0)
    with pytest.raises(PplDevicesError, match="model or its data has changed"):
        resume(policy, run, 1, args=(changed,))


@pytest.mark.parametrize("full_mass", [False, True])
def test_a_stock_mcmc_continues_with_its_adaptation(full_mass):
    kernel = NUTS(regression, full_mass=full_mass, max_tree_depth=3, target_accept_prob=0.9)
    mcmc = MCMC(kernel, 10, 60, disable_progbar=True)
    mcmc.run(Y.float())
    run = resume(COMPILED, mcmc, 50)

    assert run.samples["mean"].shape == (1, 60, 5)
    assert torch.equal(run.samples["slope"][0, :10].float(), mcmc.get_samples()["slope"])
    assert run.stats["step_size"][0, 10:].tolist() == pytest.approx([kernel.step_size] * 50)
    assert run.stats["tree_depth"].max() <= 3
    metric, (theirs,) = run.state.chains.metric, kernel.inverse_mass_matrix.values()
    ours = torch.cat([velocity(metric, whiten_gradient(metric, e[None])) for e in torch.eye(3)])
    order = [2, 0, 1]  # Pyro sorts the sites by name.
    torch.testing.assert_close(
        ours[order][:, order].float(), theirs if full_mass else theirs.diag()
    )
    assert torch.equal(resume(COMPILED, mcmc, 50).samples["slope"], run.samples["slope"])


def test_a_stock_mcmc_from_the_device_gives_the_right_posterior_here(policy):
    kernel = HMC(policy.wrap(normal_mean), num_steps=2, trajectory_length=1.0)
    mcmc = MCMC(kernel, 10, 20, disable_progbar=True)
    with pytest.raises(PplDevicesError, match="no draws"):
        resume(COMPILED, mcmc, 5)
    mcmc.run(Y)
    kernel._adapter.step_size = 50.0  # as a short warm-up can leave it
    run = resume(COMPILED, mcmc, 3000)
    assert_moments(run.samples["mu"], *normal_mean_posterior(Y))
    assert to_arviz(run).log_likelihood["y"].shape == (1, 3010, 5)


def test_a_stock_mcmc_is_not_continued_with_other_data():
    mcmc = MCMC(NUTS(normal_mean, max_tree_depth=2), 3, 3, disable_progbar=True)
    mcmc.run(Y)
    with pytest.raises(PplDevicesError, match="model or its data has changed"):
        resume(COMPILED, mcmc, 5, args=(Y + 1,))
    same = resume(COMPILED, mcmc, 5, args=(Y.clone(),))
    assert torch.equal(same.samples["mu"], resume(COMPILED, mcmc, 5).samples["mu"])


def test_correlation_factors_drawn_in_float32_continue_in_float64():
    def model():
        pyro.sample("factor", pyro.distributions.LKJCholesky(4, 2.0))

    mcmc = MCMC(NUTS(model, max_tree_depth=2), 5, 3, disable_progbar=True)
    mcmc.run()
    factors = resume(COMPILED, mcmc, 2000).samples["factor"]
    assert torch.equal(factors[0, :5].float(), mcmc.get_samples()["factor"])
    assert_moments(factors[..., 1, 0], 0.0, 7**-0.5)


def test_a_deterministic_site_that_has_changed_does_not_pass_for_the_runs_own():
    def model(y, new_x):
        mu = pyro.sample("mu", pyro.distributions.Normal(0.0, 1.0))
        pyro.deterministic("forecast", mu * new_x)
        pyro.sample("y", pyro.distributions.Normal(mu, 1.0).expand(y.shape).to_event(1), obs=y)

    run = sample(TRACED, model, Y, 1.0, draws=2, **BRIEF)
    assert resume(TRACED, run, 1, args=(Y, 1.0)).samples["forecast"].shape == (2, 3)
    with pytest.warns(PplDevicesWarning, match='other values for "forecast"'):
        resume(TRACED, run, 1, args=(Y, 100.0))
