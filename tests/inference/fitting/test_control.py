"""Streams of minibatches, the ways in which a fit ends, bad input, and the result."""

import _thread
import threading

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoNormal, AutoNormalMessenger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ppl_devices import (
    DevicePolicy,
    NonFiniteLossError,
    PplDevicesError,
    PplDevicesWarning,
    to_arviz,
    to_cpu,
)
from tests.inference.fitting.support import (
    COMPILED,
    TRACED,
    X,
    Y,
    adam,
    assert_near,
    beside_stock,
    fit,
    no_guide,
    point,
    regression,
    stock_steps,
    stored,
)
from tests.support import memory_in_use

pytestmark = pytest.mark.slow

# The last is smaller.
BATCHES = list(DataLoader(TensorDataset(X, Y), batch_size=8))


def pair():
    return regression, point(regression)


def hooked():
    def make(parameters):
        optimizer = torch.optim.Adam(parameters, lr=0.03)
        optimizer.register_step_post_hook(lambda *_: None)
        return optimizer

    return pyro.optim.PyroOptim(make, {})


@pytest.fixture(params=["compiled", "device", "gradient alone", "eager"])
def way(request, policy):
    """A policy and an optimiser for each way of taking steps."""
    others = {"eager": hooked, "gradient alone": lambda: pyro.optim.Adamax({"lr": 0.03})}
    return policy if request.param == "device" else COMPILED, others.get(request.param, adam)


def test_a_stream_with_a_smaller_last_batch_is_stock_svi(way):
    policy, optim = way
    result = beside_stock(policy, pair, batches=BATCHES, steps=41, optim=optim)
    assert (result.engine.kind == "eager") == (optim is hooked)


def test_a_loader_that_refills_one_buffer_gives_each_step_its_own_batch():
    def refilling():
        x, y = np.empty((8, 2), np.float32), np.empty(8, np.float32)
        for step in range(30):
            x[:], y[:] = BATCHES[step % 3]
            yield {"y": y, "x": x}

    expected = stock_steps(*pair(), BATCHES[:3] * 10, adam())
    pyro.clear_param_store()
    with pytest.warns(PplDevicesWarning, match="ran out after 30 of 50"):
        result = fit(TRACED, *pair(), batches=refilling(), steps=50, optim=adam())
    assert_near(result.losses, expected)
    assert (result.engine.kind, result.stopped_by) == ("traced", "batches")


def test_no_more_batches_are_read_than_there_are_steps():
    stream = iter(BATCHES[:3] * 10)
    fit(TRACED, *pair(), stream, steps=20)
    assert len(list(stream)) == 10


def test_data_larger_than_the_device_streams_through_it(device, sim):
    x = torch.randn(60_000, 2)
    batches = list(zip(x.split(1000), x.sum(1).split(1000), strict=True))
    with sim.memory_limit(memory_in_use(device) + x.nbytes // 2):
        result = fit(DevicePolicy(device), *pair(), batches=batches, steps=60)
    assert result.engine.kind == "traced" and len(result.losses) == 60


def annealed(x, y, factor):
    with poutine.scale(scale=factor):
        regression(x, y)


@pytest.mark.parametrize(("kind", "engine"), [(torch.tensor, "traced"), (float, "eager")])
def test_a_number_in_the_batch_may_change_at_every_step(kind, engine):
    batches = [(X, Y, kind(1 / step)) for step in range(1, 21)]
    result = beside_stock(TRACED, lambda: (annealed, point(annealed)), batches=batches)
    assert result.engine.kind == engine


@pytest.mark.parametrize("changed", ["factor", "tensor", "rate"])
def test_a_stream_that_changes_the_model_or_the_optimiser_is_followed(changed):
    def run(steps):
        pyro.clear_param_store()
        settings, optim = {"factor": 1.0, "tensor": torch.ones(())}, adam()

        def model(x, y):
            annealed(x, y, settings["factor"] * settings["tensor"])

        def stream():
            yield from [(X, Y)] * 15
            if changed == "factor":
                settings["factor"] = 0.5
            elif changed == "tensor":
                settings["tensor"].fill_(0.5)
            else:
                for optimizer in optim.optim_objs.values():
                    optimizer.param_groups[0]["lr"] = 0.2
            yield from [(X, Y)] * 5

        return steps(model, point(model), stream(), optim)

    result = run(lambda m, g, stream, optim: fit(TRACED, m, g, stream, steps=20, optim=optim))
    assert_near(result.losses, run(stock_steps))
    assert "changes between minibatches" in result.engine.reason


def rising_weight(change):
    """A weight that every step raises, and a stream that calls `change(weight, step)`."""
    pyro.clear_param_store()
    layer = nn.Linear(1, 1)
    nn.init.zeros_(layer.weight), nn.init.zeros_(layer.bias)

    def model(y):
        pyro.module("layer", layer)
        pyro.sample("y", dist.Normal(layer(torch.ones(1))[0], 1.0), obs=y)

    def stream():
        for step in range(40):
            change(layer.weight, step)
            yield (torch.tensor(100.0),)

    return model, stream(), layer.weight


@pytest.mark.filterwarnings("ignore:.*was not registered")
@pytest.mark.parametrize("is_trained_first", [True, False])
def test_a_stream_that_freezes_or_thaws_a_parameter_is_followed(is_trained_first):
    def change(weight, step):
        weight.requires_grad_((step < 20) == is_trained_first)

    model, stream, expected = rising_weight(change)
    stock_steps(model, no_guide, stream, adam())
    model, stream, weight = rising_weight(change)
    result = fit(TRACED, model, no_guide, batches=stream, steps=40, optim=adam())
    assert "as a graph" in result.engine.reason
    assert_near(weight, expected)


@pytest.mark.parametrize(
    ("change", "most"),
    [
        (lambda weight, step: step == 8 and weight.data.fill_(-50), -40),
        (lambda weight, step: weight.data.clamp_(max=0), 0.11),
    ],
    ids=["once", "at every step"],
)
def test_a_stream_that_writes_to_a_parameter_is_not_ignored(change, most):
    model, stream, weight = rising_weight(change)
    with pytest.warns(PplDevicesWarning, match="write to a parameter"):
        fit(TRACED, model, no_guide, batches=stream, steps=40, optim=pyro.optim.Adam({"lr": 0.1}))
    assert weight.item() < most


def test_a_bad_batch_names_its_step_and_site_and_leaves_no_mark(way):
    policy, optim = way
    good = BATCHES[:3] * 5
    reference = optim()
    expected = stock_steps(*pair(), good, reference)
    params, state = stored(), reference.get_state()
    pyro.clear_param_store()
    batches = [*good, (good[0][0], torch.full((8,), torch.nan)), *good]
    with pytest.raises(NonFiniteLossError, match=r'step 15 .* site "y"') as raised:
        fit(policy, *pair(), batches=batches, steps=30, optim=optim())
    result = raised.value.result
    assert (raised.value.step, raised.value.site, result.stopped_by) == (15, "y", "non-finite")
    assert_near(result.losses, expected)
    assert_near(stored(), params)
    for name, found in result.optim.get_state().items():
        assert_near(found["state"], state[name]["state"])


def test_an_update_that_leads_to_a_bad_loss_is_undone(way):
    def model():
        scale = pyro.param("scale", torch.tensor(0.5))  # It lacks its constraint.
        pyro.sample("y", dist.Normal(0.0, scale), obs=torch.tensor(0.0))

    policy, optim = way
    with pytest.raises(NonFiniteLossError, match=r'site "y".*undone') as raised:
        fit(policy, model, no_guide, steps=100, optim=optim())
    result = raised.value.result
    assert raised.value.step > 10 and result.params["scale"] > 0
    assert_near(stock_steps(model, no_guide, [()], adam())[0].cpu(), result.losses[-1])


def test_a_bad_gradient_under_a_finite_loss_is_named():
    def model():
        value = pyro.param("value", torch.tensor(0.5))
        pyro.sample("fine", dist.Normal(value, 1.0), obs=torch.tensor(-5.0))
        pyro.factor("root", torch.where(value > 0, 1e-3 * value.sqrt(), 0.0))

    with pytest.raises(NonFiniteLossError, match=r'gradient of "value".* site "root"'):
        fit(TRACED, model, no_guide, steps=100, optim=adam())
    assert pyro.param("value").isfinite()


def test_the_noise_that_made_a_loss_infinite_is_the_noise_that_is_blamed():
    def model():
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
        with pyro.plate("row", 40, subsample_size=3) as rows:
            pyro.factor("rare", torch.where((z > 1) & (rows == 7), -torch.inf, 0.0))

    with pytest.raises(NonFiniteLossError, match=r'loss is inf .* "rare"') as raised:
        fit(TRACED, model, AutoNormal(model, init_scale=1.0), steps=5000, seed=0)
    assert raised.value.result.engine.kind == "traced"


def test_a_bad_batch_does_not_reach_running_statistics():
    net = nn.BatchNorm1d(2)

    def model(x, y):
        pyro.factor("fit", -((pyro.module("net", net)(x).sum(1) - y) ** 2).sum())

    with pytest.raises(NonFiniteLossError):
        fit(TRACED, model, no_guide, batches=[(X, Y)] * 15 + [(X / 0, Y)], steps=16)
    assert net.num_batches_tracked == 15 and net.running_var.isfinite().all()


def test_data_that_pyro_rejects_is_rejected_in_a_late_batch_too():
    def model(y):
        pyro.sample("y", dist.Bernoulli(logits=pyro.param("logit", torch.zeros(()))), obs=y)

    batches = [torch.tensor(1.0)] * 15 + [torch.tensor(2.0)]
    with pytest.raises(ValueError, match="support"):
        fit(TRACED, model, no_guide, batches=batches, steps=16)


def test_an_interrupt_keeps_the_steps_taken():
    def stream():
        yield from [(X, Y)] * 17
        raise KeyboardInterrupt

    expected = stock_steps(*pair(), [(X, Y)] * 20, adam())
    pyro.clear_param_store()
    with pytest.warns(PplDevicesWarning, match="interrupted after 17 of 100"):
        result = fit(TRACED, *pair(), batches=stream(), steps=100, optim=adam())
    rest = stock_steps(regression, result.guide, [(X, Y)] * 3, result.optim)
    assert_near(torch.cat([result.losses, rest]), expected)


def test_ctrl_c_ends_a_long_fit_with_the_optimiser_in_step():
    timer = threading.Timer(1.0, _thread.interrupt_main)

    def model(x, y):
        regression(x, y)

    guide, optim = point(model), adam()
    stock_steps(model, guide, [(X, Y)], optim)
    with pytest.warns(PplDevicesWarning, match="interrupted"):
        timer.start()
        result = fit(TRACED, model, guide, (X, Y), steps=10**9, optim=optim)
    assert result.stopped_by == "interrupt"
    for state in optim.get_state().values():
        assert state["state"][0]["step"] == 1 + len(result.losses)


def test_patience_stops_at_the_first_window_that_is_no_better(capsys):
    options = {"steps": 10_000, "patience": 25, "min_delta": 0.01, "progress": True}
    result = fit(TRACED, *pair(), (X, Y), optim=adam(), **options)
    gains = -result.losses.view(-1, 25).mean(1).diff()
    assert result.stopped_by == "patience" and (gains[:-1] > 0.01).all() and gains[-1] <= 0.01
    assert f"{len(result.losses)}/10000" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 0}, "steps must be at least 1"),
        ({"steps": 1e3}, "steps must be a whole number"),
        ({"args": X}, r"args=\(x,\)"),
        ({"guide": None}, "guide must be"),
        ({"guide": AutoNormal}, "class AutoNormal itself"),
        ({"optim": torch.optim.Adam}, "Pyro optimiser"),
        ({"loss": pyro.infer.Trace_ELBO}, "class Trace_ELBO itself"),
        ({"batches": X}, "batches must be"),
        ({"batches": []}, "empty"),
        ({"args": (), "batches": (X, Y)}, "TensorDataset"),
        ({"args": (X.numpy(), Y.numpy())}, "policy.tensor"),
        ({"checkpoint": 3}, "checkpoint"),
        ({"checkpoint_every": -1}, "checkpoint_every must be"),
        ({"min_delta": 1.0}, "patience"),
        ({"seed": -1}, "seed must be"),
    ],
)
def test_bad_input_is_named(options, message):
    given = {"guide": point(regression), "args": (X, Y), "steps": 5, **options}
    with pytest.raises(PplDevicesError, match=message):
        fit(TRACED, regression, **given)
    assert not stored()


def test_a_fit_ignores_the_callers_autograd_modes():
    with torch.inference_mode():
        result = fit(TRACED, *pair(), (X, Y), steps=15, optim=adam())
    assert result.engine.kind == "traced" and result.losses[-1] < result.losses[0]


def test_the_export_is_of_the_result_whatever_happens_to_the_store(policy):
    import arviz as az

    result = fit(policy, regression, AutoNormal(regression), (X, Y), steps=40, optim=adam())
    fit(policy, regression, result.guide, (X, -Y), steps=40, optim=pyro.optim.Adam({"lr": 0.2}))
    later = stored()
    exported = [to_arviz(result, draws=400, seed=0)]
    assert_near(stored(), later)
    pyro.clear_param_store()
    exported.append(to_arviz(to_cpu(result), draws=400, seed=0))
    assert not stored()
    for data in exported:
        means = az.summary(data, var_names="weights", kind="stats", round_to="none")["mean"]
        np.testing.assert_allclose(means, result.params["AutoNormal.locs.weights"], atol=0.05)
        assert data.log_likelihood["y"].shape == (1, 400, 30)


def module_guide(x, y):
    pyro.sample("weights", dist.Delta(pyro.param("centre", torch.zeros(2)), event_dim=1))
    pyro.sample("noise", dist.Delta(pyro.param("level", torch.zeros(())).exp()))


def test_a_streamed_result_is_exported_with_the_data_given():
    result = fit(TRACED, regression, module_guide, batches=BATCHES, steps=5)
    pyro.clear_param_store()
    with pytest.warns(PplDevicesWarning, match="first minibatch"):
        to_arviz(result, draws=5)
    data = to_arviz(result, args=(X, Y), draws=5)
    np.testing.assert_allclose(data.posterior["weights"][0, 0], result.params["centre"])
    assert data.log_likelihood["y"].shape == (1, 5, 30) and "5 steps" in repr(result)


def test_predictions_use_the_results_own_parameters(policy):
    def model(x, y=None):
        mean = pyro.param("offset", torch.zeros(())) + pyro.sample("slope", dist.Normal(0, 1)) * x
        with pyro.plate("row", len(x)):
            pyro.sample("y", dist.Normal(mean, 0.01), obs=y)

    result = fit(policy, model, point(model), (Y, 5 + Y), steps=20, optim=adam())
    pyro.clear_param_store()
    found = policy.predict(model, result, (torch.tensor([0.0, 2.0]),), draws=50, seed=0)["y"]
    offset, slope = result.params["offset"], result.params["AutoDelta.slope"]
    expected = torch.stack([offset, offset + 2 * slope])
    assert offset > 0.5
    torch.testing.assert_close(found.mean((0, 1)), expected, atol=0.01, rtol=0)


def shifted_rows(rows, y=None):
    shift = pyro.param("shift", torch.zeros(()))
    with pyro.plate("row", len(rows)):
        z = pyro.sample("z", dist.Normal(0.0, 0.1))
        pyro.sample("y", dist.Normal(shift + z, 0.1), obs=y)


def encoder_of_rows(rows, y=None):
    with pyro.plate("row", len(rows)):
        pyro.sample("z", dist.Normal(y / 100, 0.1))


def test_the_rows_of_the_first_minibatch_never_stand_in_for_new_ones(policy):
    batches = [(Y[:4], Y[:4]), (Y[4:8], Y[4:8])]
    result = fit(policy, shifted_rows, encoder_of_rows, batches=batches, steps=2)
    with pytest.raises(PplDevicesError, match='"z" would belong to other rows'):
        policy.predict(shifted_rows, result, (Y[4:8],))
    y = torch.tensor([100.0, 200.0, 300.0, 400.0])
    found = policy.predict(shifted_rows, result, (y, y), sites="z", reduce="mean", seed=0)
    torch.testing.assert_close(found["z"], y / 100, atol=0.02, rtol=0, check_dtype=False)


@pytest.mark.parametrize(("guide", "redraw"), [(encoder_of_rows, "z"), (no_guide, ())])
@pytest.mark.filterwarnings("ignore:Found vars in model but not guide")
def test_a_prediction_may_take_only_the_parameters_from_a_fit(policy, guide, redraw):
    result = fit(policy, shifted_rows, guide, (Y, 50 + Y), steps=20, optim=adam())
    pyro.clear_param_store()
    y = policy.predict(shifted_rows, result, (Y[:3],), redraw=redraw, seed=0)["y"]
    assert y.shape == (1, 1000, 3)
    assert result.params["shift"] > 0.5
    assert y.mean() == pytest.approx(float(result.params["shift"]), abs=0.02)
    assert y.std() == pytest.approx(0.02**0.5, rel=0.1)


def test_a_guide_that_follows_the_model_does_not_draw_the_observations(policy):
    def model(x, y=None):
        slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
        with pyro.plate("row", len(x)):
            pyro.sample("y", dist.Normal(slope * x, 0.01), obs=y)

    guide, x = AutoNormalMessenger(model), torch.tensor([10.0, -20.0])
    result = fit(policy, model, guide, (Y, Y), steps=3, optim=adam())
    for _ in range(2):
        found = policy.predict(model, result, (x,), sites=["slope", "y"], draws=50, seed=0)
        torch.testing.assert_close(found["y"], found["slope"][..., None] * x, atol=0.06, rtol=0)
        policy.wrap(guide)(x)  # As Predictive does, which gives the guide parameters for "y".
