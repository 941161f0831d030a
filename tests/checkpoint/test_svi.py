"""An SVI that is saved and loaded takes the steps of one that was never stopped."""

import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import infer
from pyro.infer.autoguide import AutoNormal

from ppl_devices import DevicePolicy, PplDevicesError, PplDevicesWarning
from tests.checkpoint import subjects
from tests.checkpoint.subjects import SUBJECTS, X, Y, assert_equal, new_svi, steps, store_values
from tests.support import assert_all_on, memory_in_use

HOST = DevicePolicy("cpu")


def assert_continues(make, path, policy=HOST, run=steps):
    first = make(0)
    run(first if policy is HOST else policy.move(first))  # On the host, stock Pyro is the truth.
    policy.save(first, path)
    expected, values = run(first), store_values()
    second = make(1)
    assert policy.load(path, into=second) is second
    assert run(second) == expected
    assert_equal(store_values(), values)


@pytest.mark.parametrize("name", SUBJECTS)
def test_a_new_svi_continues_exactly(name, path):
    assert_continues(lambda seed: new_svi(SUBJECTS[name], seed), path)


@pytest.mark.parametrize(
    "name", ["AutoIAFNormal", "AutoNormalMessenger", "modules in a closure", "network", "function"]
)
def test_it_continues_exactly_on_the_device(name, path, policy):
    assert_continues(lambda seed: new_svi(SUBJECTS[name], seed), path, policy)
    assert all(each.device == policy.device for each in pyro.get_param_store().values())


@pytest.mark.parametrize("name", ["random support", "AutoStructured", "function", "autoencoder"])
def test_an_svi_that_has_stepped_goes_back(name, path):
    svi = new_svi(SUBJECTS[name], 0)
    steps(svi)
    HOST.save(svi, path)
    expected = steps(svi)
    with torch.inference_mode():
        HOST.load(path, into=svi)
    assert steps(svi) == expected
    other = new_svi(SUBJECTS[name], 1)
    steps(other, 1)
    assert steps(HOST.load(path, into=other)) == expected


@pytest.mark.parametrize("name", ["AutoNormal", "list with a flow and a function", "autoencoder"])
def test_it_can_be_saved_again_before_its_first_step_and_loaded_over_a_used_store(name, path):
    first = new_svi(SUBJECTS[name], 0)
    steps(first)
    HOST.save(first, path)
    expected = steps(first)
    HOST.save(HOST.load(path, into=new_svi(SUBJECTS[name], 1)), path)
    third = infer.SVI(*SUBJECTS[name](), pyro.optim.Adam({}), infer.Trace_ELBO())
    assert steps(HOST.load(path, into=third)) == expected


def test_one_saved_before_its_first_step_starts_alike(path):
    first = new_svi(SUBJECTS["AutoDelta"], 0)
    HOST.save(first, path)
    expected = steps(first)
    assert steps(HOST.load(path, into=new_svi(SUBJECTS["AutoDelta"], 1))) == expected


def scheduled(name, **options):
    inner = {"optimizer": torch.optim.SGD, "optim_args": {"lr": 0.01, "momentum": 0.9}}
    return lambda: getattr(pyro.optim, name)(inner | options)


OPTIMISERS = {
    "decaying": lambda: pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.5}),
    "clipped": lambda: pyro.optim.NAdam(lambda name: {"lr": len(name) / 200}, {"clip_norm": 0.1}),
    "Pyro's own": lambda: pyro.optim.AdagradRMSProp({}),
    "milestones": scheduled("MultiStepLR", milestones=[1, 3]),
    "lambda": scheduled("LambdaLR", lr_lambda=lambda epoch: 0.5**epoch),
}


@pytest.mark.parametrize("name", OPTIMISERS)
def test_optimisers_continue(name, path):
    def run(svi):
        losses = []
        for _ in range(3):
            getattr(svi.optim, "step", list)()  # A scheduler may tick before the first step.
            losses += steps(svi, 1)
        return losses

    make = lambda seed: new_svi(SUBJECTS["AutoNormal"], seed, OPTIMISERS[name]())  # noqa: E731
    assert_continues(make, path, run=run)


def coin_with_baseline():
    def model(x, y):
        heads = pyro.sample("heads", dist.Bernoulli(0.5))
        pyro.sample("y", dist.Normal(heads, 1.0), obs=y[0])

    def guide(x, y):
        odds = pyro.param("odds", torch.randn(()))
        baseline = {"baseline": {"use_decaying_avg_baseline": True}}
        pyro.sample("heads", dist.Bernoulli(logits=odds), infer=baseline)

    return model, guide


@pytest.mark.parametrize(
    ("build", "loss"),
    [
        (coin_with_baseline, infer.TraceGraph_ELBO),
        (SUBJECTS["AutoNormal"], infer.TraceEnum_ELBO),
        (SUBJECTS["subsampled"], lambda: infer.Trace_ELBO(3, vectorize_particles=True)),
        (SUBJECTS["AutoDelta"], lambda: infer.Trace_ELBO().differentiable_loss),
    ],
)
def test_a_loss_with_state_or_first_call_work_continues(build, loss, path):
    assert_continues(lambda seed: new_svi(build, seed, loss=loss()), path)


def test_minibatches_from_numpy_and_python_continue(path):
    def run(svi):
        rows = [[random.randrange(6), np.random.randint(6)] for _ in range(2)]
        return [svi.step(X[each], Y[each]) for each in rows]

    assert_continues(lambda seed: new_svi(SUBJECTS["AutoNormal"], seed), path, run=run)


def test_a_module_that_is_an_argument_takes_its_weights(path):
    def model(net):
        pyro.sample("y", dist.Normal(pyro.module("net", net)(X)[:, 0], 1.0).to_event(1), obs=Y)

    def make(seed):
        svi = new_svi(lambda: (model, lambda net: None), seed)
        svi.net = torch.nn.Linear(2, 1)
        return svi

    assert_continues(make, path, run=lambda svi: steps(svi, args=(svi.net,)))


def test_module_local_parameters_continue(path):
    with pyro.settings.context(module_local_params=True):
        assert_continues(lambda seed: new_svi(SUBJECTS["AutoNormal"], seed), path)


def test_only_its_own_parameters_are_saved(path):
    svi = new_svi(SUBJECTS["AutoNormal"], 0)
    pyro.param("unrelated", torch.zeros(1))
    steps(svi, 1)
    HOST.save(svi, path)
    second = new_svi(SUBJECTS["AutoNormal"], 1)
    pyro.param("unrelated", torch.ones(3))
    steps(HOST.load(path, into=second), 1)
    assert pyro.param("unrelated").tolist() == [1, 1, 1]


def test_it_goes_between_devices_and_dtypes(path, policy):
    svi = policy.move(new_svi(SUBJECTS["network"], 0))
    steps(svi)
    policy.save(svi, path)
    values = store_values()
    for target in (DevicePolicy("cpu", torch.float64), policy):
        loaded = target.load(path, into=new_svi(SUBJECTS["network"], 1))
        assert_equal({name: each.float() for name, each in store_values().items()}, values)
        assert np.isfinite(steps(loaded)).all()
        assert_all_on(loaded, target.device, target.dtype, host_scalars=len(values))


@pytest.mark.slow
def test_it_continues_in_another_process(path, policy):
    names = ["list with a flow and a function", "modules in a closure"]
    expected = []
    for index, name in enumerate(names):
        svi = policy.move(new_svi(SUBJECTS[name], 0))
        steps(svi)
        policy.save(svi, f"{path}{index}")
        expected.append(steps(svi))
    script = f"""
from tests.conftest import SECOND_DEVICE, DevicePolicy
from tests.checkpoint.subjects import *
load = DevicePolicy(SECOND_DEVICE).load
print([steps(load(f"{path}{{i}}", new_svi(SUBJECTS[k], 5))) for i, k in enumerate({names})])
"""
    root = Path(__file__).parents[2]
    assert subprocess.check_output([sys.executable, "-c", script], cwd=root, text=True) == (
        f"{expected}\n"
    )


def large(size=2**16):
    def model(x, y):
        pyro.sample("z", dist.Normal(torch.zeros(size), 1.0).to_event(1))

    return model, AutoNormal(model)


@pytest.mark.slow
def test_saving_changes_nothing_and_takes_no_device_memory(path, policy, sim):
    twin = policy.move(new_svi(large, 0))
    expected = steps(twin, 3)
    svi = policy.move(new_svi(large, 0))
    losses = steps(svi)
    sim.reset_stats()
    with sim.memory_limit(memory_in_use() + 4096):
        policy.save(svi, path)
    assert sim.stats().h2d_bytes == 0
    assert losses + steps(svi, 1) == expected


@pytest.mark.parametrize("has_stepped", [False, True])
def test_a_load_that_runs_out_of_memory_changes_nothing(has_stepped, path, policy, sim):
    saved = new_svi(large, 0)
    steps(saved)
    policy.save(saved, path)
    expected = steps(new_svi(large, 1), 2 + has_stepped)[-2:]
    svi = new_svi(large, 1)
    steps(svi, has_stepped)
    with (
        sim.memory_limit(memory_in_use() + 5 * 2**18),
        pytest.raises(torch.OutOfMemoryError),
    ):
        policy.load(path, into=svi)
    assert steps(svi) == expected


def wider(x, y=None):
    subjects.regression(torch.cat([x, x], -1), y)


def longer(x, y=None):
    pyro.sample("extra", dist.Normal(0.0, 1.0))
    subjects.regression(x, y)


@pytest.mark.parametrize(
    ("saved", "given", "optim", "has_stepped", "message"),
    [
        ("AutoNormal", SUBJECTS["AutoDelta"], None, False, "AutoNormal in the checkpoint"),
        ("AutoNormal", SUBJECTS["function"], None, False, "function here"),
        ("AutoNormal", SUBJECTS["AutoNormal"], OPTIMISERS["decaying"], False, "ClippedAdam"),
        ("AutoNormal", subjects.auto("AutoNormal", wider), None, True, "shape"),
        ("AutoNormal", subjects.auto("AutoNormal", longer), None, True, "extra"),
        ("autoencoder", lambda: subjects.autoencoder(3), None, False, "shape"),
        ("function", lambda: subjects.function_guide(name="mean"), None, True, "mean"),
    ],
)
def test_a_misfit_is_refused_and_changes_nothing(saved, given, optim, has_stepped, message, path):
    first = new_svi(SUBJECTS[saved], 0)
    steps(first, 1)
    HOST.save(first, path)
    expected = steps(new_svi(given, 1, optim and optim()), 2 + has_stepped)[-2:]
    svi = new_svi(given, 1, optim and optim())
    steps(svi, has_stepped)
    with pytest.raises(PplDevicesError, match=message):
        HOST.load(path, into=svi)
    assert steps(svi) == expected


@pytest.mark.parametrize(
    ("saved", "given", "message"),
    [
        *(
            (name, subjects.auto(name, model), message)
            for name in ("AutoMultivariateNormal", "AutoNormalMessenger", "AutoStructured")
            for model, message in ((wider, "shape"), (longer, "extra"))
        ),
        ("function", lambda: subjects.function_guide(name="mean"), "mean"),
        ("function", lambda: subjects.function_guide(size=1), "shape"),
    ],
)
@pytest.mark.parametrize("whole", [True, False])
def test_a_misfit_that_only_a_call_shows_fails_every_call(saved, given, message, whole, path):
    first = new_svi(SUBJECTS[saved], 0)
    steps(first, 1)
    HOST.save(first, path)
    svi = new_svi(given, 1)
    HOST.load(path, into=svi if whole else svi.guide)
    values = store_values()
    for _ in range(2):
        with pytest.raises(PplDevicesError, match=message):
            svi.step(X, Y)
    assert_equal(store_values(), values)


def test_a_parameter_can_be_added_on_purpose_and_an_unused_one_is_reported(path):
    first = new_svi(SUBJECTS["function"], 0)
    steps(first, 1)
    HOST.save(first, path)
    svi = HOST.load(path, into=new_svi(lambda: subjects.function_guide(name="mean"), 1))
    pyro.param("mean", torch.zeros(2))
    with pytest.warns(PplDevicesWarning, match='"loc"'):
        steps(svi, 1)
    assert pyro.param("mean").abs().min() > 0


def test_clearing_the_store_after_a_load_is_noticed(path):
    first = new_svi(SUBJECTS["function"], 0)
    steps(first, 1)
    HOST.save(first, path)
    svi = HOST.load(path, into=new_svi(SUBJECTS["function"], 1))
    pyro.clear_param_store()
    with pytest.raises(PplDevicesError, match="no longer in the parameter store"):
        svi.step(X, Y)


def test_a_guide_that_the_models_owner_holds_continues(path):
    class Owner:
        def __init__(self):
            self.guide = infer.autoguide.AutoStructured(self.model)

        def model(self, x, y):
            subjects.regression(x, y)

    def build():
        owner = Owner()
        return owner.model, owner.guide

    assert_continues(lambda seed: new_svi(build, seed), path)
