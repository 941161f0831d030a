"""Whatever is done between a load and the first call, no parameter starts afresh in silence."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import Predictive
from pyro.infer.autoguide import AutoNormal

from ppl_devices import DevicePolicy, PplDevicesError
from tests.checkpoint import subjects
from tests.checkpoint.subjects import SUBJECTS, X, Y, assert_equal, new_svi, steps

HOST = DevicePolicy("cpu", compile=False)


def saved(build, path):
    """An SVI that was saved after two steps, and the losses of its next two."""
    svi = new_svi(build, 0)
    steps(svi)
    HOST.save(svi, path)
    return svi, steps(svi)


@pytest.mark.slow
@pytest.mark.parametrize("twin_of", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_the_store_is_apart_from_it(twin_of, path):
    saved(SUBJECTS["function"], path)
    pyro.clear_param_store()
    store = HOST.load(path, into=pyro.get_param_store())
    twin = twin_of(store)
    twin.get_param("new", torch.ones(()))
    assert "new" in twin
    assert "new" not in store
    assert b"ppl_devices" not in pickle.dumps(store)
    assert store.setdefault("other", init_constrained_value=torch.ones(())) == 1


def test_the_store_is_pyros_own_again_after_the_first_step(path):
    vars(pyro.get_param_store()).pop("setdefault", None)  # Other tests' parameters may still wait.
    saved(SUBJECTS["function"], path)
    svi = HOST.load(path, into=new_svi(SUBJECTS["function"], 1))
    steps(svi, 1)
    assert vars(pyro.get_param_store()).keys() == vars(type(pyro.get_param_store())()).keys()


def test_another_thread_is_not_checked_but_its_modules_get_their_weights(path):
    def guide(net, name="loc", size=2):
        pyro.module("net", net)
        return pyro.param(name, torch.zeros(size))

    guide(trained := torch.nn.Linear(1, 1))
    HOST.save(guide, path)
    pyro.clear_param_store()
    HOST.load(path, into=guide)
    net = torch.nn.Linear(1, 1)
    with ThreadPoolExecutor(1) as other:
        assert other.submit(guide, net, size=3).result().shape == (2,)
        assert other.submit(guide, net, "new").result().shape == (2,)
    assert_equal(net.state_dict(), trained.state_dict())
    with pytest.raises(PplDevicesError, match='shape of "loc"'):
        guide(net, size=3)


def shifted(name="shift"):
    def model(x, y=None):
        shift = pyro.param(name, lambda: torch.randn(()))
        subjects.regression(x + pyro.deterministic("moved by", shift), y)

    return model, AutoNormal(model)


@pytest.mark.parametrize(
    ("build", "other"),
    [
        (subjects.function_guide, lambda: subjects.function_guide(name="renamed")),
        (shifted, lambda: shifted("renamed")),
    ],
)
def test_a_misfit_svi_is_refused_outside_its_steps_too(build, other, path):
    saved(build, path)
    svi = HOST.load(path, into=new_svi(other, 1))
    for _ in range(2):
        with pytest.raises(PplDevicesError, match="renamed"):
            Predictive(svi.model, guide=svi.guide, num_samples=1)(X)


def test_a_guide_that_has_run_with_other_parameters_is_refused(path):
    saved(subjects.function_guide, path)
    guide = new_svi(lambda: subjects.function_guide(name="renamed"), 1).guide
    guide(X)
    HOST.load(path, into=guide)
    with pytest.raises(PplDevicesError, match="renamed"):
        guide(X)


def test_a_messenger_guide_notices_that_the_store_was_cleared(path):
    saved(SUBJECTS["AutoNormalMessenger"], path)
    guide = HOST.load(path, into=new_svi(SUBJECTS["AutoNormalMessenger"], 1).guide)
    pyro.clear_param_store()
    for _ in range(2):
        with pytest.raises(PplDevicesError, match="no longer in the parameter store"):
            guide(X, Y)


def test_a_messenger_guide_with_local_parameters_is_filled_or_refused(path):
    build = SUBJECTS["AutoNormalMessenger"]
    with pyro.settings.context(module_local_params=True):
        guide = new_svi(build, 0).guide
        guide(X, Y)
        with torch.no_grad():
            guide.locs.weights_unconstrained.fill_(7.0)
        HOST.save(guide, path)
        guide = HOST.load(path, into=new_svi(build, 1).guide)
        with pytest.raises(PplDevicesError, match="before loading"):
            guide(X, Y)
        HOST.load(path, into=guide)
        assert guide(X, Y)["weights"].min() > 6


def test_a_pickle_made_before_the_first_step_works_or_says_why_not(path):
    _, expected = saved(SUBJECTS["AutoNormal"], path)
    svi = HOST.load(path, into=new_svi(SUBJECTS["AutoNormal"], 1))
    loss = pickle.loads(pickle.dumps(svi.loss))
    assert loss(svi.model, svi.guide, X, Y) == pytest.approx(expected[0])

    saved(SUBJECTS["AutoStructured"], path)
    guide = HOST.load(path, into=new_svi(SUBJECTS["AutoStructured"], 1).guide)
    with pytest.raises(PplDevicesError, match="was pickled"):
        pickle.loads(pickle.dumps(guide.median))()


def test_a_module_built_in_each_call_keeps_its_optimiser_state(path):
    def model(x, y):
        net = pyro.module("net", torch.nn.Linear(2, 1), update_module_params=True)
        pyro.sample("y", dist.Normal(net(x)[:, 0], 1.0).to_event(1), obs=y)

    svi, expected = saved(lambda: (model, lambda x, y: None), path)
    assert steps(HOST.load(path, into=svi)) == expected


def test_a_loaded_optimiser_takes_more_state_from_pyro(path):
    svi, _ = saved(subjects.function_guide, path)
    state = svi.optim.get_state()
    svi = new_svi(subjects.function_guide, 1)
    HOST.load(path, into=svi.optim).set_state({"extra": state["scale"]})
    pyro.param("loc", torch.zeros(2))
    svi.optim([pyro.param("extra", torch.zeros(())).unconstrained()])
    assert svi.optim.get_state()["extra"]["state"][0]["step"] == 4


def test_a_rebuilt_guide_brings_the_models_parameters(path):
    model, guide = shifted()
    fit = HOST.fit(model, guide, (X, Y), steps=2, seed=0, progress=False)
    HOST.save(fit, path)
    pyro.clear_param_store()
    predictive = Predictive(model, guide=HOST.load(path).guide, num_samples=2)
    for _ in range(2):
        assert_equal(predictive(X)["moved by"].flatten(), fit.params["shift"].expand(2))

    pyro.clear_param_store()
    model(X)
    with pytest.raises(PplDevicesError, match='"shift" of another fit'):
        predictive(X)


def test_comparing_a_loaded_autoguide_with_its_model_leaves_running_statistics_alone(tmp_path):
    policy, norm = DevicePolicy("cpu"), torch.nn.BatchNorm1d(1, affine=False)

    def model():
        scale = norm(torch.arange(4.0)[:, None]).exp().sum()
        pyro.sample("z", pyro.distributions.Normal(0.0, scale))

    (guide := AutoNormal(model))()
    policy.save(guide, tmp_path / "guide")
    pyro.clear_param_store()
    before = int(norm.num_batches_tracked)
    policy.load(tmp_path / "guide", into=AutoNormal(model))()
    assert int(norm.num_batches_tracked) == before
