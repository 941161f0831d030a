"""An unchanged model runs on the device, and computes what it computes on the CPU."""

import inspect
import pickle

import numpy as np
import pandas as pd
import pyro
import pyro.contrib.gp as gp
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO, TraceEnum_ELBO, config_enumerate
from pyro.infer.autoguide import AutoDelta, AutoNormal
from pyro.infer.mcmc.util import initialize_model
from pyro.infer.reparam import LocScaleReparam
from pyro.optim import Adam
from scipy import stats
from torch.utils.data import DataLoader

from ppl_devices import DevicePolicy, PplDevicesError, to_cpu
from problems import posteriors
from tests.support import CPU, HostNoise, assert_all_on

OFFSET = torch.tensor([1.0, 2.0])


def sites(trace):
    return [site for site in trace.nodes.values() if site["type"] == "sample"]


def run_everything(model, args):
    """SVI losses, the potential and its gradient at a point, NUTS draws and predictive draws."""
    pyro.clear_param_store()
    torch.manual_seed(0)
    with HostNoise():
        loss = TraceEnum_ELBO(max_plate_nesting=1, strict_enumeration_warning=False)
        svi = SVI(model, AutoNormal(poutine.block(model, hide=["k"])), Adam({"lr": 0.01}), loss)
        losses = [svi.step(*args) for _ in range(2)]
    start = initialize_model(model, args)[0]
    kernel = NUTS(model, max_tree_depth=1, step_size=1e-4, adapt_step_size=False)
    start = {name: torch.full_like(value, 0.1) for name, value in start.items()}
    mcmc = MCMC(kernel, 2, 0, initial_params=start, disable_progbar=True)
    mcmc.run(*args)
    samples = mcmc.get_samples()
    return losses, kernel.potential_fn(start).item(), (samples, Predictive(model, samples)(*args))


@pytest.mark.slow
@pytest.mark.parametrize("name", posteriors.NAMES)
def test_real_models_run_under_svi_nuts_and_predictive(device, name):
    model, args, _ = posteriors.load(name)
    with DevicePolicy("cpu", torch.float64).activate():
        expected_losses, expected_potential, _ = run_everything(model, args)
    losses, potential, draws = run_everything(DevicePolicy(device, torch.float64).wrap(model), args)
    assert_all_on(draws, device, torch.float64)
    assert losses == pytest.approx(expected_losses, rel=1e-6)
    assert potential == pytest.approx(expected_potential, rel=1e-6)
    # With no dtype, the model's float32 constants meet its float64 data.
    _, potential, draws = run_everything(DevicePolicy(device).wrap(model), args)
    assert_all_on(draws, device)
    assert potential == pytest.approx(expected_potential, rel=1e-4)
    assert_all_on(args, CPU)


def test_arguments_constants_closures_and_globals_all_arrive(policy, device):
    rotation, prior = torch.tensor([[0.0, 1.0], [1.0, 0.0]]), dist.Normal(torch.zeros(2), 2.0)

    def model(data, *, scale):
        x = pyro.sample("x", prior.to_event(1))
        mean = x @ rotation.T + OFFSET + torch.ones(2) + torch.Tensor([1, 1])
        with pyro.plate("n", 2), poutine.mask(mask=OFFSET > 1):
            pyro.sample("y", dist.Normal(mean, scale), obs=data["y"][0])
        return OFFSET

    given, kwargs = {"y": [torch.zeros(2)]}, {"scale": torch.ones(2)}
    trace = poutine.trace(policy.wrap(model)).get_trace(given, **kwargs)
    assert_all_on((sites(trace), trace.nodes["_RETURN"]), device)
    replayed = poutine.condition(model, {"x": trace.nodes["x"]["value"].cpu()})
    expected = poutine.trace(replayed).get_trace(given, **kwargs).log_prob_sum()
    assert trace.log_prob_sum().item() == pytest.approx(expected.item())
    assert_all_on((given, rotation, prior, OFFSET), CPU)


@pytest.mark.parametrize("obs", [np.array([2.0, 1.0])[::-1], pd.Series([1.0, 2.0]), [1.0, 2.0]])
def test_an_observation_need_not_be_a_tensor(policy, obs):
    def model():
        pyro.sample("y", dist.MultivariateNormal(torch.zeros(2), torch.eye(2)), obs=obs)

    log_prob = poutine.trace(policy.wrap(model)).get_trace().log_prob_sum()
    assert log_prob.device == policy.device
    assert log_prob.item() == pytest.approx(stats.norm.logpdf([1, 2]).sum())


def located():
    with pyro.plate("n", 2):
        return pyro.sample("x", dist.Normal(torch.zeros(2), 2.0))


@pytest.mark.parametrize(
    "handler",
    [
        lambda model: poutine.condition(model, {"x": OFFSET}),
        lambda model: poutine.mask(poutine.condition(model, {"x": OFFSET}), OFFSET > 1),
        lambda model: poutine.scale(poutine.condition(model, {"x": OFFSET}), OFFSET),
        lambda model: poutine.replay(model, poutine.trace(located).get_trace()),
        lambda model: poutine.reparam(model, {"x": LocScaleReparam(0.0)}),
        lambda model: pyro.plate("particles", 3, dim=-2)(model),
    ],
    ids=["condition", "mask", "scale", "replay", "reparam", "plate"],
)
def test_handlers_outside_the_wrap_may_bring_host_tensors(policy, handler):
    def log_prob(model):
        torch.manual_seed(0)
        with HostNoise():
            return poutine.trace(handler(model)).get_trace().log_prob_sum()

    found = log_prob(policy.wrap(located))
    assert found.device == policy.device
    assert found.item() == pytest.approx(log_prob(located).item())


def test_a_block_outside_the_wrap_still_hides_sites(policy):
    trace = poutine.trace(poutine.block(policy.wrap(located), hide=["x"])).get_trace()
    assert [site["name"] for site in sites(trace)] == ["n"]


def test_a_users_distribution_computes_its_density_on_the_device(policy):
    class Shifted(dist.Normal):
        def log_prob(self, value):
            return super().log_prob(value - OFFSET + torch.zeros(2))

    def model():
        pyro.sample("y", Shifted(torch.zeros(2), 1.0), obs=OFFSET)

    trace = poutine.trace(policy.wrap(model)).get_trace()
    assert type(trace.nodes["y"]["fn"]) is Shifted
    for each in (to_cpu(trace), trace):
        assert each.log_prob_sum().item() == pytest.approx(2 * stats.norm.logpdf(0))


def test_subsampled_parameters_are_made_on_the_device_and_learn_as_on_the_cpu(policy, device):
    data, start = torch.arange(6.0), torch.zeros(6)
    floor = dist.constraints.greater_than(torch.full((6,), -1.0))

    def fit(wrap, start):
        def model():
            with pyro.plate("n", 6, subsample_size=3):
                loc = pyro.param("loc", start, floor, event_dim=0)
                pyro.sample("y", dist.Normal(loc, 1.0), obs=pyro.subsample(data, event_dim=0))

        pyro.clear_param_store()
        torch.manual_seed(0)
        svi = SVI(wrap(model), lambda: None, Adam({"lr": 0.1}), Trace_ELBO())
        with HostNoise():
            return [svi.step() for _ in range(5)]

    assert fit(lambda model: model, start.clone()) == pytest.approx(fit(policy.wrap, start))
    assert_all_on(pyro.get_param_store(), device)
    assert start.tolist() == [0] * 6
    assert not start.requires_grad


def test_enumeration_in_the_guide_with_float64_data(policy):
    y = np.array([0.5, -2.0])

    def model():
        with pyro.plate("n", 2):
            k = pyro.sample("k", dist.Bernoulli(0.5))
            pyro.sample("y", dist.Normal(k, 1.0), obs=y)

    @config_enumerate
    def guide():
        with pyro.plate("n", 2):
            pyro.sample("k", dist.Bernoulli(pyro.param("p", torch.tensor(0.5))))

    loss = TraceEnum_ELBO(max_plate_nesting=1).loss(policy.wrap(model), policy.wrap(guide))
    assert loss == pytest.approx(-(stats.norm.logpdf(y) + stats.norm.logpdf(y, 1)).sum() / 2)


def test_mixed_dtypes_meet_in_the_wider_one_or_in_the_tensor_written_to(policy):
    def model(x):
        out = torch.zeros(2)
        out[torch.tensor([0, 1])] = x
        return torch.eye(2) @ x, torch.linalg.solve(torch.eye(2), x), out, torch.ones(1)

    results = policy.wrap(model)(OFFSET.double())
    assert [each.dtype for each in results] == [torch.float64] * 2 + [torch.float32] * 2
    assert [each.tolist() for each in results[:3]] == [[1, 2]] * 3


def test_the_policys_dtype_reaches_constants_with_all_their_digits(device):
    def model():
        pyro.sample("counts", dist.Poisson(1000.1), obs=torch.tensor(1000))
        return torch.tensor(0.1), torch.tensor(0.1, dtype=torch.float32), torch.arange(2) / 10

    trace = poutine.trace(DevicePolicy(device, torch.float64).wrap(model)).get_trace()
    assert [each.sum().item() for each in trace.nodes["_RETURN"]["value"]] == [0.1] * 3
    assert trace.log_prob_sum().item() == pytest.approx(stats.poisson.logpmf(1000, 1000.1), 1e-10)
    assert torch.get_default_dtype() == torch.float32


def test_a_models_own_cast_to_float64_is_respected(device):
    result = DevicePolicy(device, torch.float32).wrap(lambda x: (x.double() + 1e-10) - 1)(
        torch.ones(1)
    )
    assert result.dtype == torch.float32
    assert result.item() == pytest.approx(1e-10, rel=1e-4)


def test_code_that_assumes_the_host_still_works(policy, device):
    def model(x):
        generator = torch.Generator().manual_seed(0)
        packed = torch.nn.utils.rnn.pack_padded_sequence(torch.ones(2, 2), OFFSET.flip(0).long())
        noise = torch.randn(2, generator=generator) + torch.empty(2).normal_(generator=generator)
        return noise + torch.from_numpy(np.log(x.numpy())) * np.ones(2) + packed.data.sum()

    result = policy.wrap(model)(OFFSET)
    assert result.device == device
    assert result.tolist() == pytest.approx(model(OFFSET).tolist())


def test_a_write_through_numpy_to_a_device_tensor_fails_and_is_not_lost(policy):
    with pytest.raises(ValueError, match="read-only"):
        policy.wrap(lambda: torch.zeros(2).numpy().fill(1))()


def test_a_guides_summaries_and_a_modules_model_and_guide_run_under_the_wrap(policy, device):
    guide = policy.wrap(AutoNormal(lambda: pyro.sample("x", dist.Uniform(-OFFSET, OFFSET))))
    guide()
    assert_all_on((guide.median(), guide.quantiles([0.1, 0.9])), device)
    process = policy.wrap(gp.models.GPRegression(OFFSET, OFFSET, gp.kernels.RBF(1)))
    assert poutine.trace(process.model).get_trace().log_prob_sum().device == device
    assert_all_on(process.forward(OFFSET), device)
    assert_all_on(process.state_dict(), CPU)


def test_a_wrapped_guide_moves_in_place_and_a_wrapped_function_comes_back_new(policy, device):
    guide, model = policy.wrap(AutoNormal(located)), policy.wrap(located)
    guide()
    assert to_cpu(guide) is guide
    assert_all_on((guide, guide(), guide.median(), to_cpu(model)()), CPU)
    assert model().device == device


def test_a_wrap_looks_like_its_model_and_replaces_an_earlier_one(policy):
    wrapped = policy.wrap(DevicePolicy("cpu").wrap(posteriors.radon))
    assert (wrapped.__name__, wrapped.__wrapped__) == ("radon", posteriors.radon)
    assert inspect.signature(wrapped) == inspect.signature(posteriors.radon)
    assert pickle.loads(pickle.dumps(policy.wrap(located)))().device == policy.device
    assert policy.move(located)().device == policy.device
    guide = policy.wrap(AutoDelta(located))
    guide()
    assert guide.median()["x"].device == policy.device
    assert len(list(Trace_ELBO()(located, guide).parameters())) == 1


def test_the_outer_of_two_wraps_decides(policy):
    inner = DevicePolicy("cpu").wrap(located)
    trace = poutine.trace(policy.wrap(lambda: inner())).get_trace()
    assert_all_on(sites(trace), policy.device)


def test_a_failing_model_leaves_no_state_behind(device):
    with pytest.raises(RuntimeError, match="must match the size"):
        DevicePolicy(device, torch.float64).wrap(lambda: OFFSET + torch.ones(3))()
    assert (torch.ones(1).device, torch.ones(1).dtype) == (CPU, torch.float32)
    assert not poutine.runtime.am_i_wrapped()


def test_bad_input_is_named(policy, sim):
    with pytest.raises(PplDevicesError, match="cannot be called"):
        policy.wrap(OFFSET)
    with pytest.raises(PplDevicesError, match='text in site "y"'):
        policy.wrap(lambda: pyro.sample("y", dist.Normal(0.0, 1.0), obs=np.array(["a"])))()
    with sim.memory_limit(0), pytest.raises(PplDevicesError, match=r"shape \(2,\).*out of memory"):
        policy.wrap(lambda x: x)(OFFSET)


def test_activate_sets_the_defaults_and_restores_them(device):
    with pytest.raises(KeyError), DevicePolicy(device, torch.float64).activate():
        assert_all_on(
            (dist.Normal(0.0, 1.0).sample(), torch.nn.Linear(1, 1)), device, torch.float64
        )
        assert_all_on(torch.tensor(np.ones(2, np.float32)), device, torch.float64)
        assert torch.arange(2).dtype == torch.int64
        assert torch.get_default_device() == device
        raise KeyError
    assert (torch.ones(1).device, torch.ones(1).dtype) == (CPU, torch.float32)


@pytest.mark.parametrize("generator", [None, torch.Generator()])
def test_a_data_loader_shuffles_under_activate(policy, device, generator):
    with policy.activate():
        batches = list(DataLoader(range(6), 2, shuffle=True, generator=generator))
    assert_all_on(batches, device)
    assert sorted(torch.cat(batches).tolist()) == list(range(6))
