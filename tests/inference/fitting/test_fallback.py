"""What a graph would get wrong runs as stock SVI, and says why."""

import itertools
import linecache
import random
import re
import types

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import TraceGraph_ELBO
from pyro.nn import PyroModule
from pyro.util import warn_if_nan

from ppl_devices import DevicePolicy, PplDevicesWarning
from tests.inference.fitting.support import (
    COMPILED,
    TRACED,
    X,
    Y,
    beside_stock,
    fit,
    no_guide,
    point,
    regression,
)

pytestmark = pytest.mark.slow

SETTINGS = types.SimpleNamespace(step=0)


def scaled_by(factor):
    def model(x, y):
        with poutine.scale(scale=factor()):
            regression(x, y)

    return model


def late(step):
    """The same in the steps that are recorded."""
    return 1.0 if step < 12 else 0.3


def closure_counter():
    step = 0

    def factor():
        nonlocal step
        step += 1
        return late(step)

    return scaled_by(factor)


def global_counter():
    def factor():
        SETTINGS.step += 1
        return late(SETTINGS.step)

    SETTINGS.step = 0
    return scaled_by(factor)


def attribute_counter():
    class Annealed(PyroModule):
        def __init__(self):
            super().__init__()
            self.history = []

        def forward(self, x, y):
            self.history.append(None)
            scaled_by(lambda: late(len(self.history)))(x, y)

    return Annealed()


def array_counter():
    count = np.zeros(1)
    return scaled_by(lambda: late(np.add(count, 1, out=count)[0]))


def schedule():
    factors = map(late, itertools.count())
    return scaled_by(lambda: next(factors))


def python_coin():
    random.seed(0)
    return scaled_by(lambda: 1.0 if random.random() < 0.9 else 0.5)


def own_generator():
    generator = torch.Generator().manual_seed(0)
    return scaled_by(lambda: 1 + torch.rand((), generator=generator))


def reseeding():
    def factor():
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(5)
            return 1 + torch.rand(())

    return scaled_by(factor)


def with_value(use):
    def model(x, y):
        regression(x, y)
        shift = pyro.param("shift", torch.tensor(0.0))
        pyro.factor("pull", use(shift) - (shift - 1) ** 2)

    return model


def running_best():
    kept = {"best": torch.tensor(0.3)}

    def use(shift):
        kept["best"] = torch.maximum(kept["best"], shift.detach())
        return kept["best"]

    return with_value(use)


def late_parameter():
    return with_value(
        lambda shift: -(pyro.param("late", torch.ones(())) ** 2) if shift > 0.3 else 0
    )


def assigned_data():
    def use(shift):
        shift.data = shift.data.clamp(max=0.3)
        return 0

    return with_value(use)


def clamped_in_place():
    return with_value(lambda shift: 0 * shift.data.clamp_(max=0.3))


def counter_behind_data():
    count = torch.zeros(())

    def factor():
        count.data = count.data + 1
        return torch.where(count < 12, 1.0, 0.3)

    return scaled_by(factor)


def counter_behind_numpy():
    count = torch.zeros(1)
    return scaled_by(lambda: late(np.add(count.numpy(), 1, out=count.numpy())[0]))


CASES = {
    clamped_in_place: "writes to a parameter",
    counter_behind_data: r"\.data",
    counter_behind_numpy: "count` changes",
    closure_counter: "step` changes from step to step",
    global_counter: "`SETTINGS.step` changes",
    attribute_counter: "`model.history` changes",
    array_counter: "count` changes",
    schedule: "iterator",
    python_coin: "Python's or NumPy's generator",
    own_generator: "draws random numbers",
    reseeding: "sets the seed",
    running_best: "keeps a tensor from one step for the next",
    late_parameter: 'only some of its steps train "late"',
    assigned_data: r"\.data",
    (lambda: with_value(lambda shift: shift.item())): r"\.item\(\)",
    (lambda: with_value(lambda shift: torch.tensor(np.sin(shift.detach().numpy())))): "NumPy",
}


@pytest.mark.parametrize(("model", "reason"), CASES.items())
def test_what_cannot_be_traced_is_stock_svi_from_the_first_step(model, reason):
    result = beside_stock(COMPILED, lambda: (model(), point(regression)), (X, Y))
    assert result.engine.kind == "eager"
    assert re.search(reason, result.engine.reason)
    line = re.search(r", at (.*test_fallback.py):(\d+)$", result.engine.reason)
    assert line and "def " not in linecache.getline(line[1], int(line[2]))


def test_a_cache_that_settles_in_the_second_step_is_traced():
    def make():
        calls = []

        def factor():
            calls[:] = [*calls, None][:2]
            return len(calls)

        return scaled_by(factor), point(regression)

    assert beside_stock(TRACED, make, (X, Y)).engine.kind == "traced"


def test_a_branch_that_is_seldom_taken_is_left_to_the_model():
    def model(x, y):
        regression(x, y)
        slope = pyro.param("slope", torch.tensor(0.5))
        # The graph's branch is NaN exactly where its guard fails.
        pyro.factor("pull", -((slope - (y.sum().sqrt() if y.sum() > 0 else y.sum())) ** 2))

    batches = [(X, Y.abs())] * 6 + [(X, -Y.abs())]
    result = beside_stock(COMPILED, lambda: (model, point(regression)), batches=batches, steps=30)
    assert (result.engine.kind, result.engine.reason) == ("compiled", None)


def test_a_branch_that_is_often_taken_is_named():
    def use(shift):
        return 0.1 * shift if shift > 0.3 else 0.0

    result = beside_stock(TRACED, lambda: (with_value(use), point(regression)), (X, Y), steps=25)
    line = use.__code__.co_firstlineno + 1
    assert re.match(rf"after \d+ steps as a graph, it branches .*py:{line}$", result.engine.reason)


@pytest.mark.parametrize("kind", ["number", "tensor", "replaced"])
def test_what_a_seldom_taken_branch_changes_reaches_later_steps(kind):
    def make():
        held = {"number": 1.0, "tensor": torch.ones(100), "replaced": torch.ones(100)}

        def model(x, y):
            if y.sum() < 0 and kind == "tensor":
                held[kind].mul_(2)
            elif y.sum() < 0:
                held[kind] = held[kind] * 2
            with poutine.scale(scale=held["number"] * (held["tensor"] * held["replaced"]).mean()):
                regression(x, y)

        return model, point(regression)

    result = beside_stock(TRACED, make, batches=[(X, Y.abs())] * 6 + [(X, -Y.abs())])
    assert f"['{kind}']` changes in some steps" in result.engine.reason


def test_a_check_that_only_warns_still_warns():
    def model(x, y, extra):
        regression(x, y)
        warn_if_nan(extra, "extra")

    batches = [(X, Y, torch.tensor(value)) for value in [0.0] * 12 + [torch.nan]]
    with pytest.warns(UserWarning, match="NaN: extra"):
        result = fit(TRACED, model, point(model), batches=batches, steps=15)
    assert result.engine.kind == "traced"


def test_stock_svi_runs_on_the_device(policy, device):
    result = beside_stock(policy, lambda: (late_parameter(), point(regression)), (X, Y))
    assert (result.engine.kind, result.engine.device) == ("eager", device)
    assert pyro.param("late").device == device


def test_a_host_tensor_that_the_model_writes_is_kept_up(policy):
    def make():
        count = torch.zeros(())
        return scaled_by(lambda: count.add_(1).clone()), point(regression)

    assert re.search("writes to .*fallback.py:", beside_stock(policy, make, (X, Y)).engine.reason)


def test_an_optimiser_that_reads_the_subsample_gets_stock_steps():
    def model():
        with pyro.plate("row", 30, subsample_size=5) as rows:
            pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(0.0, 1.0)), 1.0), obs=Y[rows])

    optim = lambda: pyro.optim.DCTAdam({"lr": 0.05, "subsample_aware": True})  # noqa: E731
    result = beside_stock(TRACED, lambda: (model, point(model)), optim=optim)
    assert result.engine.kind == "eager" and "subsample" in result.engine.reason


def test_baselines_in_the_store_are_kept_up():
    def model():
        pyro.sample("flag", dist.Bernoulli(0.9))

    def guide():
        infer = {"baseline": {"use_decaying_avg_baseline": True}}
        pyro.sample(
            "flag", dist.Bernoulli(logits=pyro.param("logit", torch.zeros(()))), infer=infer
        )

    assert fit(TRACED, model, guide, steps=15, loss=TraceGraph_ELBO()).engine.kind == "eager"


def test_a_branch_inside_pyro_is_taken_by_stock_svi_when_it_comes():
    def model():
        loc = pyro.param("loc", torch.zeros(()))
        # Pyro draws from this by rejection, in a loop whose length varies.
        angle = dist.VonMises(0.0, 2.0).sample()
        pyro.factor("pull", -((loc - angle.cos()) ** 2))

    result = fit(TRACED, model, no_guide, steps=300, optim=pyro.optim.Adam({"lr": 0.03}), seed=1)
    assert result.params["loc"].item() == pytest.approx(0.698, abs=0.15)


def test_the_engine_says_why_it_did_not_compile(monkeypatch, tmp_path):
    def engine(policy, steps):
        pyro.clear_param_store()
        return fit(policy, regression, point(regression), (X, Y), steps=steps).engine

    short, medium = (engine(DevicePolicy("cpu"), steps) for steps in (5, 20))
    assert (short.kind, medium.kind) == ("eager", "traced")
    assert "so short" in short.reason and "so short" in medium.reason
    monkeypatch.setenv("PPL_DEVICES_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "no C++ compiler" in engine(COMPILED, 8).reason
    monkeypatch.setenv("CXX", "false")
    with pytest.warns(PplDevicesWarning, match="compiling failed"):
        assert engine(COMPILED, 8).kind == "traced"


def test_an_update_that_differs_from_the_optimisers_is_never_used(monkeypatch):
    from ppl_devices.inference.fitting.step._updates import UPDATES

    monkeypatch.setitem(UPDATES, torch.optim.Adam, UPDATES[torch.optim.SGD].__base__)
    monkeypatch.setattr(UPDATES[torch.optim.Adam], "apply", lambda self, value, *_: value - 0.03)
    result = beside_stock(COMPILED, lambda: (regression, point(regression)), (X, Y))
    assert result.engine.kind == "eager"


def test_a_counter_is_not_hidden_by_its_namesake_in_another_closure():
    def counter(step):
        count = 0

        def advance():
            nonlocal count
            count += step
            return count

        return advance

    def make():
        moving, still = counter(1), counter(0)

        def model(x, y):
            with pyro.poutine.scale(scale=2.0 if moving() + still() > 10 else 1.0):
                regression(x, y)

        return model, point(regression)

    assert "count" in beside_stock(TRACED, make, (X, Y)).engine.reason
