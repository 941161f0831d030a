"""Stores, guides and optimisers, each saved by itself."""

import copy

import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro.distributions import constraints
from pyro.infer import NUTS, Predictive
from pyro.infer.autoguide import AutoNormal
from pyro.nn import PyroModule, PyroParam
from pyro.params.param_store import ParamStoreDict
from torch.distributions import transform_to

from ppl_devices import DevicePolicy, PplDevicesError, to_cpu
from tests.checkpoint import subjects
from tests.checkpoint.subjects import SUBJECTS, X, Y, assert_equal, new_svi, steps, store_values
from tests.support import assert_all_on

HOST = DevicePolicy("cpu")
STORE = pyro.get_param_store()

ELEMENTWISE = st.sampled_from(
    [
        *(constraints.real, constraints.positive, constraints.softplus_positive),
        *(constraints.nonnegative, constraints.unit_interval, constraints.less_than(-2)),
        constraints.interval(torch.tensor(-1.0), torch.tensor(3.0)),
        constraints.half_open_interval(1.0, torch.tensor(2.0)),
    ]
)
PAIRS = st.lists(ELEMENTWISE, min_size=2, max_size=2)
CONSTRAINTS = st.one_of(
    ELEMENTWISE,
    st.sampled_from(
        [
            *(constraints.simplex, constraints.lower_cholesky, constraints.unit_lower_cholesky),
            *(constraints.softplus_lower_cholesky, constraints.positive_definite),
            *(constraints.corr_cholesky, constraints.corr_matrix, constraints.real_vector),
            *(constraints.ordered_vector, constraints.positive_ordered_vector, constraints.sphere),
        ]
    ),
    st.builds(constraints.independent, ELEMENTWISE, st.integers(0, 2)),
    st.builds(constraints.cat, PAIRS, st.just(-1), st.just([1, 2])),
    st.builds(constraints.stack, st.lists(ELEMENTWISE, min_size=3, max_size=3), st.just(-1)),
)


@given(constraint=CONSTRAINTS)
def test_a_constraint_comes_back(constraint, tmp_path, policy):
    store, path = ParamStoreDict(), tmp_path / "store"
    unconstrained = torch.randn(3, 3, requires_grad=True)
    store.set_state({"params": {"p": unconstrained}, "constraints": {"p": constraint}})
    policy.save(store, path)
    assert_equal(HOST.load(path)["p"], transform_to(constraint)(unconstrained))
    loaded = policy.load(path)
    assert type(loaded.get_state()["constraints"]["p"]) is type(constraint)
    assert_all_on(loaded, policy.device)
    assert not STORE


def test_a_store_is_filled_in_place_or_not_at_all(path):
    pyro.param("a", torch.ones(2), constraint=constraints.positive)
    pyro.param("b", torch.ones(2))
    HOST.save(STORE, path)
    pyro.clear_param_store()
    held = pyro.param("a", torch.full((2,), 3.0), constraint=constraints.positive).unconstrained()
    pyro.param("b", torch.zeros(3))
    before = store_values()
    with pytest.raises(PplDevicesError, match='shape of "b"'):
        HOST.load(path, into=STORE)
    assert_equal(store_values(), before)
    del STORE["b"]
    assert HOST.load(path, into=STORE) is STORE
    assert pyro.param("a").unconstrained() is held
    assert pyro.param("a", torch.zeros(2)).tolist() == pyro.param("b").tolist() == [1, 1]
    with pytest.raises(PplDevicesError, match="real in the checkpoint, and greater_than here"):
        pyro.param("b", torch.ones(2), constraint=constraints.positive)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["autoencoder", "AutoMultivariateNormal", "function"])
@pytest.mark.parametrize("order", [1, -1])
def test_a_store_and_an_optimiser_saved_apart_continue(name, order, tmp_path, policy):
    first = new_svi(SUBJECTS[name], 0)
    steps(first)
    HOST.save(STORE, tmp_path / "store")
    HOST.save(first.optim, tmp_path / "optim")
    second = new_svi(SUBJECTS[name], 1)
    for file, into in [("store", STORE), ("optim", second.optim)][::order]:
        policy.load(tmp_path / file, into=into)
    steps(policy.move(second))
    state = second.optim.get_state()
    assert [each["state"][0]["step"] for each in state.values()] == [4] * len(state) != []
    if name == "autoencoder":
        assert STORE._params["encoder$$$bias"] is second.guide.__wrapped__.__self__.encoder.bias
        pyro.clear_param_store()
        assert_equal(*(_after_loading(SUBJECTS[name], seed, tmp_path) for seed in (2, 3)))


def _after_loading(build, seed, folder):
    svi = new_svi(build, seed)
    HOST.load(folder / "store", into=STORE)
    pyro.set_rng_seed(0)
    return svi.evaluate_loss(X, Y)


def test_an_optimiser_for_other_parameters_fails_at_every_step(path):
    first = new_svi(SUBJECTS["AutoNormal"], 0)
    steps(first, 1)
    HOST.save(first.optim, path)
    other = new_svi(SUBJECTS["function"], 1)
    HOST.load(path, into=other.optim)
    for _ in range(3):
        with pytest.raises(PplDevicesError, match="has state for"):
            other.step(X, Y)


class _Doubled(constraints.Constraint):
    def check(self, value):
        return value == value


@transform_to.register(_Doubled)
def _doubling(constraint):
    return dist.transforms.AffineTransform(0.0, 2.0)


def test_a_users_constraint_comes_from_their_code(path):
    def module(value):
        made = PyroModule("m")
        made.p = PyroParam(torch.tensor([value]), _Doubled())
        return made

    pyro.param("p", torch.tensor([6.0]), constraint=constraints.independent(_Doubled(), 1))
    HOST.save(STORE, path)
    pyro.clear_param_store()
    HOST.load(path, into=STORE)
    with pytest.raises(PplDevicesError, match="_Doubled"):
        pyro.param("p")
    assert pyro.param("p", torch.zeros(1), constraints.independent(_Doubled(), 1)).item() == 6
    HOST.save(module(6.0), path)
    assert HOST.load(path, into=module(0.0)).p.item() == pyro.param("m.p").item() == 6


@pytest.mark.parametrize("name", SUBJECTS)
def test_a_guide_draws_as_it_did(name, path):
    def draws(guide):
        pyro.set_rng_seed(7)
        nodes = pyro.poutine.trace(guide).get_trace(X, Y).nodes
        return {name: site["value"] for name, site in nodes.items() if site["type"] == "sample"}

    first = new_svi(SUBJECTS[name], 0)
    steps(first, 1)
    HOST.save(first.guide, path)
    expected = draws(first.guide)
    guide = new_svi(SUBJECTS[name], 1).guide
    state = torch.get_rng_state()
    HOST.load(path, into=guide)
    assert torch.equal(torch.get_rng_state(), state)
    assert_equal(draws(guide), expected)


@pytest.mark.parametrize(
    "name", ["AutoNormal", "AutoDelta", "AutoLowRankMultivariateNormal", "random support", "list"]
)
def test_an_autoguide_works_at_once_without_its_data(name, path, policy):
    first = new_svi(SUBJECTS[name], 0)
    steps(first)
    median = first.guide.median()
    pyro.clear_param_store()
    policy.save(first.guide, path)
    second = new_svi(SUBJECTS[name], 1)
    steps(new_svi(SUBJECTS[name], 2), 1)  # Its namesakes are in the store.
    guide = HOST.load(path, into=second.guide)
    assert_equal(guide.median(), median)
    assert Predictive(second.model, guide=guide, num_samples=2)(X[:4])["y"].shape == (2, 4)
    assert_equal(guide.median(), median)
    moved = policy.load(path, into=new_svi(SUBJECTS[name], 3).guide)
    # A GPU's exp rounds otherwise, so the exact comparison is made on the host.
    torch.testing.assert_close(to_cpu(moved.median()), to_cpu(median))
    assert_equal(to_cpu(moved).median(), median)


def test_a_guide_that_needs_its_model_says_so(path):
    first = new_svi(SUBJECTS["AutoStructured"], 0)
    steps(first, 1)
    HOST.save(first.guide, path)
    median = first.guide.median()
    guide = HOST.load(path, into=new_svi(SUBJECTS["AutoStructured"], 1).guide)
    with pytest.raises(PplDevicesError, match="Call it once"):
        guide.median()
    assert_equal(guide.median(X, Y), median)


@pytest.mark.parametrize(
    "make",
    [
        lambda net: torch.optim.NAdam([{"params": [net.weight]}, {"params": [net.bias], "lr": 1}]),
        lambda net: torch.optim.LBFGS(net.parameters(), max_iter=2),
        lambda net: torch.optim.lr_scheduler.OneCycleLR(torch.optim.Adam(net.parameters()), 1, 9),
    ],
)
def test_a_torch_optimiser_continues(make, path, policy):
    def train(net, held):
        optimiser = getattr(held, "optimizer", held)

        def loss():
            optimiser.zero_grad()
            value = (net(X.to(net.bias))[:, 0] - Y.to(net.bias)).pow(4).sum()
            value.backward()
            return value

        for _ in range(2):
            optimiser.step(loss)
            if held is not optimiser:
                held.step()
        return copy.deepcopy(net.state_dict())

    net = policy.move(torch.nn.Linear(2, 1).double())
    train(net, held := make(net))
    policy.save(held, path)
    twin = copy.deepcopy(net)
    assert_equal(train(twin, policy.load(path, into=make(twin))), train(net, held))
    with pytest.raises(PplDevicesError, match="shape"):
        policy.load(path, into=make(torch.nn.Linear(3, 1)))
    with pytest.raises(PplDevicesError, match="SGD here"):
        policy.load(path, into=torch.optim.SGD(net.parameters()))


def test_sparse_momentum_comes_back(path):
    table = torch.nn.Embedding(4, 2, sparse=True)
    first, second = (torch.optim.SGD(table.parameters(), momentum=0.9) for _ in range(2))
    table(torch.tensor([1, 1])).sum().backward()
    first.step()
    HOST.save(first, path)
    momentum = HOST.load(path, into=second).state[table.weight]["momentum_buffer"]
    assert momentum.to_dense()[:, 0].tolist() == [0, 2, 0, 0]


def test_what_cannot_be_saved_or_filled_is_named(path):
    kernel, predictive = NUTS(subjects.regression), Predictive(subjects.regression, num_samples=1)
    for obj in (3, [torch.ones(1)], AutoNormal, predictive, kernel):
        with pytest.raises(TypeError, match="Cannot save"):
            HOST.save(obj, path)
    svi = new_svi(SUBJECTS["AutoNormal"], 0)
    for obj in (svi.model, svi.guide):
        with pytest.raises(PplDevicesError, match="no parameters"):
            HOST.save(obj, path)
    assert not path.exists()
    steps(svi, 1)
    HOST.save(svi.guide, path)
    for into in (None, svi, svi.optim, {}, kernel):
        with pytest.raises(PplDevicesError, match="into=guide"):
            HOST.load(path, into=into)
    HOST.save({"a": torch.ones(1)}, path)
    with pytest.raises(PplDevicesError, match="Leave out into="):
        HOST.load(path, into=svi)


def test_the_private_attributes_that_are_relied_on_exist():
    svi = new_svi(
        SUBJECTS["AutoNormal"],
        0,
        pyro.optim.StepLR({"optimizer": torch.optim.SGD, "optim_args": {}, "step_size": 1}),
    )
    steps(svi, 1)
    called = {name: SUBJECTS[name]()[1] for name in ("AutoGaussian", "AutoStructured")}
    for guide in called.values():
        guide(X, Y)
    relied_on = [
        (STORE, "_params _constraints _param_to_name setdefault"),
        (svi.optim, "_state_waiting_to_be_consumed _get_optim _get_grad_clip grad_clip"),
        (svi.optim, "pt_optim_constructor pt_scheduler_constructor"),
        (next(iter(svi.optim.optim_objs.values())).optimizer, "_opt_called"),
        (svi.guide, "_model _setup_prototype _pyro_params _pyro_name"),
        (
            svi.guide,
            "_forward_pre_hooks _forward_pre_hooks_with_kwargs _non_persistent_buffers_set",
        ),
        (svi.guide._pyro_context, "used cache"),
        (called["AutoGaussian"], "_factors"),
        (called["AutoStructured"], "_sorted_sites"),
        (SUBJECTS["AutoNormalMessenger"]()[1], "_get_params get_traces"),
    ]
    assert [
        name for obj, names in relied_on for name in names.split() if not hasattr(obj, name)
    ] == []


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_traced_module_computes_with_its_loaded_weights(path):
    first, second = (torch.jit.trace(torch.nn.Linear(2, 1), X) for _ in range(2))
    HOST.save(first, path)
    assert_equal(HOST.load(path, into=second)(X), first(X))
