"""A fit that is stopped and started again is the fit that was never stopped."""

import contextlib
import errno
import itertools
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import RenyiELBO, Trace_ELBO, TraceGraph_ELBO
from pyro.infer.autoguide import AutoDelta, AutoIAFNormal, AutoNormal
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ppl_devices import DevicePolicy, PplDevicesError, PplDevicesWarning
from ppl_devices.checkpoint.folder import Folder
from tests.inference.fitting.support import (
    COMPILED,
    TRACED,
    X,
    Y,
    adam,
    assert_near,
    fit,
    no_guide,
    point,
    regression,
    stored,
)

pytestmark = pytest.mark.slow
STEPS = 36


class Killed(BaseException):
    pass


@contextlib.contextmanager
def killed_after(step):
    """Ends the fit after its first save of so many steps. A fast clock keeps blocks short."""
    save = Folder.save

    def save_and_die(self, kind, content):
        save(self, kind, content)
        if len(content["losses"].tensor) >= step:
            raise Killed

    with (
        mock.patch.object(Folder, "save", save_and_die),
        mock.patch("time.perf_counter", itertools.count(step=100.0).__next__),
        pytest.raises(Killed),
    ):
        yield


def run(script, policy=TRACED, process=0, **options):
    """As a new process would: the store is empty, and the generators are in another state."""
    pyro.clear_param_store()
    pyro.set_rng_seed(process)
    return fit(policy, **{"steps": STEPS, "seed": 3, "optim": adam(), **script(), **options})


def stop(script, folder, step, policy=TRACED, **options):
    with killed_after(step):
        run(script, policy, checkpoint=folder, checkpoint_every=0, **options)


def assert_same(found, expected):
    exactly = {"rtol": 0, "atol": 0}
    torch.testing.assert_close(found.losses, expected.losses, **exactly)
    torch.testing.assert_close(found.params, expected.params, **exactly)
    assert list(found.params) == list(expected.params)
    assert (found.engine, found.stopped_by) == (expected.engine, expected.stopped_by)


def plain():
    return {"model": regression, "guide": AutoNormal(regression), "args": (X, Y)}


def subsampled():
    def model():
        weights = pyro.sample("weights", dist.Normal(0.0, 2.0).expand([2]).to_event(1))
        with pyro.plate("row", len(Y), subsample_size=4) as rows:
            pyro.sample("y", dist.Normal(X[rows] @ weights, 1.0), obs=Y[rows])

    optim = pyro.optim.ClippedAdam({"lr": 0.05, "lrd": 0.98})
    return {"model": model, "guide": AutoNormal(model), "optim": optim}


def unseeded_flow():
    return plain() | {"guide": AutoIAFNormal(regression), "seed": None}


def network():
    net = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Linear(4, 1))
    count = torch.zeros(())

    def model(x, y):
        weight = count.add_(1) / (count + 5)
        pyro.factor("fit", -weight * ((pyro.module("net", net)(x)[:, 0] - y) ** 2).sum())
        pyro.factor("statistics", net[1].running_mean.sum())

    return {"model": model, "guide": no_guide, "args": (X, Y)}


def shuffled(generator=None):
    loader = DataLoader(TensorDataset(X, Y), 8, shuffle=True, generator=generator)
    return plain() | {"args": (), "batches": loader}


def own_shuffler():
    return shuffled(torch.Generator().manual_seed(1))


def two_shapes():
    return plain() | {"args": (), "batches": [(X, Y), (X[:9], Y[:9])], "steps": 140}


def scheduled():
    optim = pyro.optim.MultiStepLR(
        {"optimizer": torch.optim.Adam, "optim_args": {"lr": 0.05}, "milestones": [1, 3]}
    )

    def epochs():
        while True:
            for _ in range(7):
                rows = torch.randperm(30)[:8] if np.random.rand() < 0.5 else slice(8)
                yield X[rows], Y[rows]
            optim.step()

    return plain() | {"args": (), "batches": epochs(), "optim": optim}


def branching():
    late = nn.Linear(1, 1)

    def model(x, y):
        regression(x, y)
        shift = pyro.param("shift", torch.tensor(0.0))
        pyro.factor("pull", -((shift - 1 - np.random.randn()) ** 2))
        if shift > 0.1:
            scale = pyro.param("scale", torch.tensor(2.0), constraint=dist.constraints.positive)
            pyro.factor("late", -scale - pyro.module("late", late)(shift[None]).square().sum())

    torch.nn.init.ones_(late.weight), torch.nn.init.ones_(late.bias)
    return plain() | {"model": model, "optim": pyro.optim.Adamax({"lr": 0.03})}


def baseline():
    def guide():
        logit = pyro.param("logit", torch.zeros(()))
        infer = {"baseline": {"use_decaying_avg_baseline": True}}
        pyro.sample("flag", dist.Bernoulli(logits=logit), infer=infer)

    def model():
        pyro.sample("flag", dist.Bernoulli(0.9))

    return {"model": model, "guide": guide, "loss": TraceGraph_ELBO()}


def without_a_rule():
    return plain() | {"optim": pyro.optim.NAdam({"lr": 0.03})}


def patient():
    return plain() | {"patience": 5, "min_delta": 5.0, "steps": 500}


@pytest.mark.parametrize(
    ("script", "policy", "stops", "engine"),
    [
        (plain, COMPILED, (1, 2, 3, 12), "compiled"),
        (subsampled, TRACED, (12,), "traced"),
        (unseeded_flow, TRACED, (12,), "traced"),
        (network, TRACED, (2, 12), "traced"),
        (shuffled, TRACED, (4, 18), "traced"),
        (own_shuffler, TRACED, (18,), "traced"),
        (two_shapes, TRACED, (5, 20), "traced"),
        (scheduled, TRACED, (7, 16), "eager"),
        (branching, TRACED, (2, 20), "eager"),
        (baseline, TRACED, (12,), "eager"),
        (without_a_rule, TRACED, (2, 12), "traced"),
        (patient, TRACED, (10,), "traced"),
    ],
)
@pytest.mark.filterwarnings("error::ppl_devices.PplDevicesWarning")
def test_a_restarted_fit_is_the_uninterrupted_one(script, policy, stops, engine, tmp_path):
    expected = run(script, policy)
    for process, step in enumerate(stops):
        stop(script, tmp_path, step, policy, process=process)
    assert stops[-1] <= len(policy.load(tmp_path).losses) < len(expected.losses)
    assert_same(run(script, policy, process=9, checkpoint=tmp_path), expected)
    assert expected.engine.kind == engine


def test_a_restart_on_the_device_is_exact_across_blocks_of_noise(policy, tmp_path, monkeypatch):
    monkeypatch.setattr("ppl_devices.inference.fitting.step.noise._MOST_STEPS", 5)
    expected = run(subsampled, policy)
    for step in (8, 15):
        stop(subsampled, tmp_path, step, policy)
    assert_same(run(subsampled, policy, checkpoint=tmp_path), expected)


def test_a_finished_fit_returns_at_once_and_more_steps_continue_it(tmp_path):
    def state(result):
        return {name: each["state"] for name, each in result.optim.get_state().items()}

    longer = run(shuffled, steps=50)
    first = run(shuffled, checkpoint=tmp_path)
    median, moments, files = first.guide.median(), state(first), contents(tmp_path)
    again = run(shuffled, checkpoint=tmp_path, process=1)
    assert_same(again, first)
    torch.testing.assert_close((again.guide.median(), state(again)), (median, moments))
    assert contents(tmp_path) == files
    assert_same(run(shuffled, checkpoint=tmp_path, steps=50), longer)


def test_without_a_seed_the_global_generator_ends_where_it_would_have(tmp_path):
    run(plain, seed=None, steps=5)
    expected = torch.rand(3)
    for process in (0, 1):
        run(plain, seed=None, steps=5, checkpoint=tmp_path, process=process)
        assert torch.equal(torch.rand(3), expected)


def test_ctrl_c_saves_and_the_same_objects_carry_on(tmp_path):
    def batches(interrupt=None):
        for step in itertools.count():
            if step == interrupt:
                raise KeyboardInterrupt
            yield X, Y

    expected = run(plain, args=batches())
    with pytest.warns(PplDevicesWarning, match="interrupted after 17 of"):
        part = run(plain, args=batches(17), checkpoint=tmp_path)
    assert torch.equal(TRACED.load(tmp_path).losses, expected.losses[:17])
    options = {"steps": STEPS, "seed": 3, "optim": part.optim, "checkpoint": tmp_path}
    assert_same(fit(TRACED, regression, part.guide, batches(), **options), expected)


@pytest.mark.parametrize("dtype", [None, torch.float64])
def test_a_fit_continues_on_another_device(device, dtype, tmp_path):
    def script():
        return plain() | {"guide": point(regression)}

    expected = run(script)
    stop(script, tmp_path, 12)
    result = run(script, DevicePolicy(device, dtype), checkpoint=tmp_path)
    assert_near(result.losses, expected.losses)
    assert (result.engine.kind, result.engine.device) == ("traced", device)
    assert pyro.param("AutoDelta.weights").device == device


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def captured(x=X, scale=2.0):
    def model(y):
        weights = pyro.sample("weights", dist.Normal(0.0, scale).expand([2]).to_event(1))
        with pyro.plate("row", len(y)):
            pyro.sample("y", dist.Normal(x @ weights, 1.0), obs=y)

    return {"model": model, "guide": AutoNormal(model), "args": (Y,)}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fit")
    run(captured, steps=5, checkpoint=folder)
    return folder


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (lambda: captured() | {"seed": 4}, "seed was 3, and is now 4"),
        (lambda: captured() | {"seed": None}, "seed was 3"),
        (lambda: captured() | {"steps": 4}, "has 5 steps"),
        (lambda: captured() | {"optim": pyro.optim.SGD({"lr": 0.03})}, "optimiser was Adam"),
        (lambda: captured() | {"optim": pyro.optim.Adam({"lr": 0.1})}, "lr: 0.03"),
        (lambda: captured() | {"loss": Trace_ELBO(2)}, "num_particles=1"),
        (lambda: captured() | {"args": (Y + 1e-3 * (Y > 2),)}, r"args\[0\] has other values"),
        (lambda: captured() | {"args": (), "batches": [Y]}, "another data set"),
        (lambda: captured(x=X.flip(0)), 'site "y" has other values'),
        (lambda: captured(scale=2.5), 'site "weights" has other values'),
        (lambda: captured() | {"guide": AutoDelta(captured()["model"])}, "AutoNormal.locs"),
    ],
)
@pytest.mark.parametrize("is_moved", [False, True])
def test_another_fits_checkpoint_is_refused(script, message, is_moved, saved, policy):
    before, given = contents(saved), {"steps": 9, "seed": 3, "optim": adam()} | script()
    pyro.clear_param_store()
    generator = torch.get_rng_state()
    with pytest.raises(PplDevicesError, match=message):
        fit(policy if is_moved else TRACED, checkpoint=saved, **given)
    assert contents(saved) == before and torch.equal(torch.get_rng_state(), generator)
    assert not stored() and not given["optim"].get_state()


def weighted_loss(weight):
    return lambda *call: weight * Trace_ELBO().differentiable_loss(*call)


@pytest.mark.parametrize("loss", [weighted_loss, RenyiELBO])
def test_a_loss_with_other_constants_is_refused(loss, tmp_path):
    for _ in range(2):
        run(plain, loss=loss(0.5), steps=2, checkpoint=tmp_path)
    with pytest.raises(PplDevicesError, match="the loss has other values"):
        run(plain, loss=loss(2.0), steps=2, checkpoint=tmp_path)


def test_captured_rows_outside_the_subsample_are_compared(tmp_path):
    def script(data):
        def level():
            mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
            with pyro.plate("row", len(data), subsample_size=2) as rows:
                pyro.sample("y", dist.Normal(mean, 1.0), obs=data[rows])

        return lambda: {"model": level, "guide": AutoNormal(level), "steps": 2}

    data = torch.linspace(0, 1, 1000)
    for _ in range(2):
        run(script(data.clone()), checkpoint=tmp_path)
    data[500] += 1
    with pytest.raises(PplDevicesError, match=r"data.* has other values"):
        run(script(data), checkpoint=tmp_path)


def test_running_statistics_that_a_renaming_hides_are_reported(tmp_path):
    def script(is_renamed=False):
        old = new = nn.BatchNorm1d(2)
        models = [
            lambda: pyro.factor("fit", pyro.module("net", old)(X).sum()),
            lambda: pyro.factor("fit", pyro.module("net", new)(X).sum()),
        ]
        return {"model": models[is_renamed], "guide": no_guide}

    run(script, steps=2, checkpoint=tmp_path)
    with pytest.warns(PplDevicesWarning, match="old.*running_mean.* not restored"):
        run(lambda: script(True), steps=3, checkpoint=tmp_path)


def test_a_noisy_guide_is_recognised_on_another_device(saved, policy):
    assert len(run(captured, policy, steps=5, checkpoint=saved).losses) == 5


@pytest.mark.parametrize(("rows", "message"), [([9] * 20, "first batch"), ([8] * 3, "end sooner")])
def test_other_batches_are_refused(rows, message, tmp_path):
    def batches(sizes):
        return ((X[:size], Y[:size]) for size in sizes)

    run(plain, args=batches([8] * 20), steps=5, checkpoint=tmp_path)
    with pytest.raises(PplDevicesError, match=message):
        run(plain, args=batches(rows), checkpoint=tmp_path)


def counted_in_a_list():
    calls = []
    return lambda: calls.append(None) or len(calls)


def counted_by_an_iterator():
    calls = itertools.count(1)
    return lambda: next(calls)


def counted_in_new_tensors():
    calls = [torch.zeros(())]
    return lambda: calls.append(calls.pop() + 1) or calls[0]


@pytest.mark.parametrize(
    "counter", [counted_in_a_list, counted_by_an_iterator, counted_in_new_tensors]
)
def test_python_state_is_not_disturbed_by_saving_and_its_loss_is_reported(counter, tmp_path):
    def script():
        count = counter()

        def model(x, y):
            with poutine.scale(scale=count()):
                regression(x, y)

        return plain() | {"model": model}

    expected = run(script, steps=6)
    assert_same(run(script, steps=6, checkpoint=tmp_path, checkpoint_every=0), expected)
    with pytest.warns(PplDevicesWarning, match="calls.* may have changed"):
        assert len(run(script, steps=8, checkpoint=tmp_path).losses) == 8


def test_only_the_losses_grow(tmp_path):
    def index_size(steps):
        run(plain, COMPILED, steps=steps, checkpoint=tmp_path)
        return (tmp_path / "index.safetensors").stat().st_size

    short, long = index_size(100), index_size(20_000)
    assert long < short + 200
    assert max(each.stat().st_size for each in tmp_path.glob("piece*")) < 8 * 20_000 + 2000


def test_sigkill_at_random_moments_changes_nothing(tmp_path):
    command = [sys.executable, "-m", "tests.inference.fitting.killed_fits", str(tmp_path)]
    root, env = Path(__file__).parents[3], os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    report = json.loads(subprocess.check_output(command, cwd=root, env=env).splitlines()[-1])
    assert len(set(report["steps at kills"])) >= 3
    assert report["restarted"] == report["uninterrupted"]


def test_closures_of_one_factory_each_get_their_running_statistics(tmp_path):
    def normalised(name, scale):
        net = nn.BatchNorm1d(2)
        nets.append(net)
        return lambda: pyro.factor(name, pyro.module(name, net)(scale * X).sum())

    def script():
        one, other = normalised("one", 1.0), normalised("other", 3.0)
        return {"model": lambda: (one(), other()), "guide": no_guide, "steps": 3}

    nets = []
    for _ in range(2):
        run(script, checkpoint=tmp_path)
    states = [net.state_dict() for net in nets]
    torch.testing.assert_close(states[2:], states[:2], rtol=0, atol=0)


def test_a_full_disk_stops_a_fit_unless_it_has_finished(tmp_path):
    full = mock.patch.object(os, "replace", side_effect=OSError(errno.ENOSPC, "No space left"))
    whole = run(plain)
    with full, pytest.raises(OSError, match="No space left"):
        run(plain, checkpoint=tmp_path, checkpoint_every=0)
    with full, pytest.warns(PplDevicesWarning, match="not up to date.*No space left"):
        assert_same(run(plain, checkpoint=tmp_path), whole)
