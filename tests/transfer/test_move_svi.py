"""The store, guides, Pyro's optimisers and SVI, against runs that never moved."""

import contextlib
import pickle

import pyro
import pyro.contrib.gp as gp
import pyro.distributions as dist
import pytest
import torch
from pyro import infer, optim, poutine
from pyro.distributions import constraints
from pyro.infer import SVI, Predictive, Trace_ELBO, autoguide
from pyro.nn import PyroModule, PyroParam, PyroSample

from ppl_devices import DevicePolicy, PplDevicesError, to_cpu
from tests.support import CPU, HostNoise, assert_all_on, memory_in_use

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning"),
]
Y = torch.tensor([0.3, -1.2, 0.8, 2.0])
UPPER = torch.tensor([2.0, 3.0])


def model(y):
    loc = pyro.sample("loc", dist.Normal(torch.zeros(2), 1.0).to_event(1))
    scale = pyro.sample("scale", dist.Uniform(torch.full((2,), 0.5), UPPER).to_event(1))
    with pyro.plate("n", len(y)):
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(loc.sum(-1) + z, scale.mean(-1)), obs=y)


def guide(y):
    mean = pyro.param("mean", torch.zeros(2))
    pyro.sample("loc", dist.Normal(mean, 0.1).to_event(1))
    bounds = constraints.interval(torch.full((2,), 0.5), UPPER)
    pyro.sample("scale", dist.Delta(pyro.param("point", torch.ones(2), bounds)).to_event(1))
    with pyro.plate("n", len(y)):
        pyro.sample("z", dist.Normal(pyro.param("shift", torch.zeros(4)), 0.5))


def mixture(y):
    with pyro.plate("n", len(y)):
        k = pyro.sample("k", dist.Categorical(torch.ones(2)))
        pyro.sample("y", dist.Normal(torch.tensor(2.0) * k - 1, 1.0), obs=y)


def mixture_guide(y):
    baseline = {"use_decaying_avg_baseline": True}
    with pyro.plate("n", len(y)):
        logits = pyro.param("logits", torch.zeros(4, 2))
        pyro.sample("k", dist.Categorical(logits=logits), infer={"baseline": baseline})


def guide_list(model):
    parts = autoguide.AutoGuideList(model)
    parts.append(autoguide.AutoDelta(poutine.block(model, expose=["scale"])))
    parts.append(autoguide.AutoMultivariateNormal(poutine.block(model, hide=["scale"])))
    return parts


def losses(make_svi, moves, steps=6, after_step=lambda svi: None, noise=HostNoise):
    pyro.clear_param_store()
    torch.manual_seed(0)
    with noise():
        svi, found = make_svi(), []
        for step in range(steps):
            if step in moves:
                moves[step](svi)
            found.append(svi.step(Y))
            after_step(svi)
    return found


def assert_continues(make_svi, policy, *, first=2, **options):
    def there(svi):
        assert policy.move(svi) is svi
        if first:
            store = pyro.get_param_store()
            assert_all_on((svi, store), policy.device, host_scalars=len(store))

    def back(svi):
        assert all(each.device == policy.device for each in pyro.get_param_store().values())
        to_cpu(svi)
        assert all(each.is_cpu for each in pyro.get_param_store().values())

    expected = losses(make_svi, {}, **options)
    assert len(set(expected)) == len(expected)
    assert losses(make_svi, {first: there, 4: back}, **options) == pytest.approx(expected, rel=1e-4)


GUIDES = [
    getattr(autoguide, f"Auto{name}")
    for name in (
        *("Delta", "Normal", "DiagonalNormal", "MultivariateNormal", "LowRankMultivariateNormal"),
        *("IAFNormal", "LaplaceApproximation", "Structured", "Gaussian", "NormalMessenger"),
        *("HierarchicalNormalMessenger", "RegressiveMessenger"),
    )
] + [guide_list, lambda model: autoguide.AutoCallable(model, guide)]


@pytest.mark.parametrize("first", [0, 2], ids=["fresh", "mid-run"])
@pytest.mark.parametrize("make_guide", GUIDES, ids=lambda make: make.__name__)
def test_svi_continues_with_every_guide(policy, make_guide, first):
    def make():
        return SVI(model, make_guide(model), optim.Adam({"lr": 0.1}), Trace_ELBO())

    assert_continues(make, policy, first=first)


OPTIMISERS = {
    "clipped": lambda: optim.Adam({"lr": 0.1}, {"clip_norm": 0.5}),
    "decaying": lambda: optim.ClippedAdam({"lr": 0.1, "lrd": 0.7}),
    "AdagradRMSProp": lambda: optim.AdagradRMSProp({}),
    "per parameter": lambda: optim.SGD(lambda name: {"lr": 0.01 * len(name), "momentum": 0.9}),
    "scheduled": lambda: optim.ExponentialLR(
        {"optimizer": torch.optim.Adam, "optim_args": {"lr": 0.1}, "gamma": 0.5}
    ),
}


@pytest.mark.parametrize("make_optim", OPTIMISERS.values(), ids=OPTIMISERS)
def test_svi_continues_with_every_optimiser(policy, make_optim):
    def schedule(svi):
        getattr(svi.optim, "step", lambda: None)()

    assert_continues(
        lambda: SVI(model, guide, make_optim(), Trace_ELBO()), policy, after_step=schedule
    )


ENUMERATED = infer.config_enumerate(mixture_guide)
LOSSES = {
    "particles": (model, guide, lambda: Trace_ELBO(num_particles=3)),
    "vectorised": (mixture, mixture_guide, lambda: Trace_ELBO(3, 1, vectorize_particles=True)),
    "mean field": (model, guide, infer.TraceMeanField_ELBO),
    "graph": (mixture, mixture_guide, infer.TraceGraph_ELBO),
    "enum": (mixture, ENUMERATED, lambda: infer.TraceEnum_ELBO(max_plate_nesting=1)),
    "Renyi": (model, guide, infer.RenyiELBO),
    "function": (model, guide, lambda: Trace_ELBO().differentiable_loss),
}


@pytest.mark.parametrize("name", LOSSES)
def test_svi_continues_with_every_loss(policy, name):
    its_model, its_guide, make_loss = LOSSES[name]
    assert_continues(
        lambda: SVI(its_model, its_guide, optim.Adam({"lr": 0.1}), make_loss()), policy
    )


@pytest.mark.parametrize("name", ["Trace", "TraceMeanField", "TraceGraph", "TraceEnum"])
@pytest.mark.parametrize("first", [0, 2], ids=["fresh", "mid-run"])
def test_svi_continues_with_every_jit_loss(policy, name, first):
    # Noise cannot be injected into a JIT trace, so these guides have none.
    def make():
        loss = getattr(infer, f"Jit{name}_ELBO")(
            max_plate_nesting=1, strict_enumeration_warning=False
        )
        if name == "TraceEnum":
            return SVI(mixture, ENUMERATED, optim.Adam({"lr": 0.1}), loss)
        point = autoguide.AutoDelta(model, autoguide.init_to_feasible)
        return SVI(model, point, optim.Adam({"lr": 0.1}), loss)

    assert_continues(make, policy, first=first, noise=contextlib.nullcontext)


def test_autodiscreteparallel_moves(policy):
    def make():
        loss = infer.TraceEnum_ELBO(max_plate_nesting=1)
        return SVI(mixture, autoguide.AutoDiscreteParallel(mixture), optim.Adam({"lr": 0.1}), loss)

    assert_continues(make, policy)


def test_svi_continues_across_devices_and_dtypes(policy, other_device):
    def make():
        point = autoguide.AutoDelta(model, autoguide.init_to_feasible)
        return SVI(model, point, optim.Adam({"lr": 0.1}), Trace_ELBO())

    moves = {1: policy.move, 3: DevicePolicy(other_device, torch.float64).move, 5: to_cpu}
    expected = losses(make, {})
    assert losses(make, moves) == pytest.approx(expected, rel=1e-5)
    assert_all_on(pyro.get_param_store(), CPU, torch.float64)


def trained(its_guide=guide):
    svi = SVI(model, its_guide, optim.Adam({"lr": 0.1}), Trace_ELBO())
    svi.step(Y)
    return svi


def test_svi_moves_only_its_own_parameters_and_only_once(policy, sim):
    pyro.param("someone else's", torch.ones(2))
    svi = policy.move(trained())
    wraps = svi.model, svi.guide
    assert pyro.param("someone else's").is_cpu
    assert pyro.param("point").device == policy.device
    sim.reset_stats()
    policy.move(svi)
    assert sim.stats().h2d_copies == 0
    assert (svi.model, svi.guide) == wraps
    assert to_cpu(svi).model.__wrapped__ is model


def test_parameters_that_the_optimiser_has_not_met_move_at_the_first_step(policy, device):
    guide(Y)
    policy.move(SVI(model, guide, optim.Adam({}), Trace_ELBO())).step(Y)
    assert_all_on(pyro.get_param_store(), device)


def test_optimiser_state_that_was_loaded_but_not_yet_used_moves(policy):
    def reload(svi):
        state = svi.optim.get_state()
        svi.optim = optim.Adam({"lr": 0.1})
        svi.optim.set_state(state)
        assert_all_on(policy.move(svi), policy.device, host_scalars=3)

    def make():
        return SVI(model, guide, optim.Adam({"lr": 0.1}), Trace_ELBO())

    assert losses(make, {3: reload}) == pytest.approx(losses(make, {}), rel=1e-4)


def test_the_store_moves_with_its_bounds_and_keeps_its_names(policy, device):
    guide(Y)
    store = pyro.get_param_store()
    before = pyro.param("point").unconstrained()
    assert policy.move(store) is store
    assert_all_on(store, device)
    assert pyro.param("point").unconstrained() is before
    assert store.param_name(before) == "point"
    assert pyro.param("point").tolist() == pytest.approx([1, 1])


def test_a_guide_moved_alone_works_before_and_after_its_first_run(policy, device):
    for fitted in (False, True):
        pyro.clear_param_store()
        normal = autoguide.AutoNormal(model)
        if fitted:
            normal(Y)
        assert policy.move(normal) is normal
        assert_all_on((normal(Y), normal.median(), normal.quantiles([0.1])), device)
        assert_all_on(pyro.get_param_store(), device)


def test_a_moved_svi_forwards_to_its_guide_and_pickles_its_model(policy, device):
    svi = policy.move(trained(autoguide.AutoNormal(model)))
    assert svi.guide.median()["loc"].device == device
    assert_all_on(
        poutine.trace(pickle.loads(pickle.dumps(svi.model))).get_trace(Y).nodes["y"], device
    )


def test_what_is_bound_to_the_store_cannot_be_copied(policy):
    svi = trained(autoguide.AutoNormal(model))
    for bound in (svi, svi.guide, svi.optim, pyro.get_param_store(), [svi.guide]):
        with pytest.raises(PplDevicesError, match="global parameter store"):
            policy.move(bound, copy=True)
    assert_all_on(svi, CPU)
    assert svi.guide.model is not None


def test_svi_carries_on_after_running_out_of_memory(policy, sim):
    def fail(svi):
        limit = memory_in_use() + 60
        with sim.memory_limit(limit), pytest.raises(PplDevicesError, match="nothing was moved"):
            policy.move(svi)
        assert svi.model is model
        assert_all_on(svi, CPU)

    def make():
        return SVI(model, guide, optim.Adam({"lr": 0.1}), Trace_ELBO())

    assert losses(make, {2: fail}) == losses(make, {})


class Regression(PyroModule):
    def __init__(self):
        super().__init__()
        self.linear = PyroModule[torch.nn.Linear](1, 1)
        self.linear.weight = PyroSample(dist.Normal(torch.zeros(1, 1), 1.0).to_event(2))
        self.noise = PyroParam(torch.ones(4), constraints.greater_than(torch.full((4,), 0.1)))

    def forward(self, y):
        with pyro.plate("n", len(y)):
            mean = self.linear.bias + self.slope() * torch.arange(4.0)
            return pyro.sample("y", dist.Normal(mean, self.noise), obs=y)

    def slope(self):
        return self.linear.weight.reshape(-1)


def test_a_pyro_module_moves_with_its_priors_and_bounds(policy):
    def make():
        module = Regression()
        return SVI(module, autoguide.AutoNormal(module), optim.Adam({"lr": 0.1}), Trace_ELBO())

    assert_continues(make, policy)


def test_modules_with_local_parameters_move_with_a_torch_optimiser(policy, device):
    with pyro.settings.context(module_local_params=True):
        module = Regression()
        loss = Trace_ELBO()(module, autoguide.AutoNormal(module))
        loss(Y)
        adam = torch.optim.Adam(loss.parameters())
        count = len(list(loss.parameters()))
        policy.move((loss, adam))
        loss(Y).backward()
        adam.step()
    assert [each.grad.device for each in loss.parameters()] == [device] * count


@pytest.mark.parametrize("parallel", [False, True])
def test_predictive_moves_with_samples_or_a_guide(policy, device, parallel):
    def scalar_model(y):
        loc = pyro.sample("loc", dist.Normal(0.0, 1.0))
        with pyro.plate("n", 4):
            pyro.sample("y", dist.Normal(loc + UPPER[0], 1e-3), obs=y)

    samples = {"loc": torch.arange(3.0)}
    predictive = Predictive(scalar_model, samples, parallel=parallel)
    twin = policy.move(predictive, copy=True)
    assert predictive(None)["y"].is_cpu
    for moved in (twin, policy.move(predictive)):
        draws = moved(None)["y"]
        assert draws.device == device
        assert draws[:, 0].tolist() == pytest.approx([2, 3, 4], abs=0.01)
    assert samples["loc"].is_cpu
    normal = autoguide.AutoNormal(scalar_model)
    normal(Y)
    guided = policy.move(Predictive(scalar_model, guide=normal, num_samples=2, parallel=parallel))
    assert_all_on(guided(None), device)


GAUSSIAN_PROCESSES = {
    "exact": lambda x, kernel: gp.models.GPRegression(x, Y, kernel),
    "sparse": lambda x, kernel: gp.models.SparseGPRegression(x, Y, kernel, x[:2].clone()),
    "variational": lambda x, kernel: gp.models.VariationalSparseGP(
        x, Y, kernel, x[:2].clone(), gp.likelihoods.Gaussian()
    ),
}


@pytest.mark.parametrize("make", GAUSSIAN_PROCESSES.values(), ids=GAUSSIAN_PROCESSES)
def test_a_gaussian_process_trains_and_predicts_as_on_the_cpu(policy, make):
    def predict(policy):
        pyro.clear_param_store()
        torch.manual_seed(0)
        with HostNoise():
            kernel = gp.kernels.RBF(1)
            kernel.lengthscale = PyroSample(dist.LogNormal(0.0, 1.0))
            process = make(torch.arange(4.0), kernel)
            gp.util.train(process, num_steps=2)
            assert_all_on(policy.move(process), policy.device)
            gp.util.train(process, num_steps=2)
            return process(policy.tensor([0.5, 1.5]))[0].tolist()

    assert predict(policy) == pytest.approx(predict(DevicePolicy("cpu")), rel=1e-3)


def test_the_stores_state_still_trains_after_to_cpu(policy):
    def make():
        return SVI(model, guide, optim.SGD({"lr": 0.01}), Trace_ELBO())

    def restore(svi):
        state = to_cpu(pyro.get_param_store().get_state())
        to_cpu(svi)
        pyro.clear_param_store()
        pyro.get_param_store().set_state(state)

    assert losses(make, {1: policy.move, 2: restore}) == pytest.approx(losses(make, {}), rel=1e-4)


def test_a_parameter_that_did_not_fit_is_named_and_moves_at_the_next_step(policy, sim, device):
    pyro.param("wide", torch.zeros(10_000))

    def wide_model():
        pyro.factor("sum", pyro.param("wide").sum())

    svi = policy.move(SVI(wide_model, lambda: None, optim.Adam({}), Trace_ELBO()))
    limit = sim.memory_limit(memory_in_use() + 1000)
    with limit, pytest.raises(PplDevicesError, match='parameter "wide"'):
        svi.step()
    svi.step()
    assert pyro.param("wide").device == device


def test_svgd_and_importance_sampling_work_after_a_move(policy, device):
    def small(y):
        loc = pyro.sample("loc", dist.Uniform(-UPPER, UPPER).to_event(1))
        pyro.sample("y", dist.Normal(loc, 1.0).to_event(1), obs=y[:2])

    def run(move):
        pyro.clear_param_store()
        torch.manual_seed(0)
        with HostNoise():
            svgd = infer.SVGD(small, infer.RBFSteinKernel(), optim.Adam({"lr": 0.1}), 3, 0)
            svgd.step(Y)
            move(svgd).step(Y)
            weights = move(infer.Importance(small, num_samples=3)).run(Y).log_weights
        return svgd.get_named_particles()["loc"], torch.stack(weights)

    moved = run(policy.move)
    assert_all_on(moved, device)
    torch.testing.assert_close(moved, run(lambda each: each), check_device=False)
