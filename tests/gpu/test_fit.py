"""A step of SVI compiled and as a CUDA graph, against stock SVI on the CPU."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoMultivariateNormal, AutoNormal, init_to_feasible
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ppl_devices import DevicePolicy, NonFiniteLossError
from ppl_devices.compiler.backends.inductor import InductorBackend
from ppl_devices.compiler.build import preferring
from tests.inference.fitting.support import (
    X,
    Y,
    adam,
    beside_stock,
    fit,
    no_guide,
    point,
    regression,
)


def full_rank(model):
    # The default start is a median of random draws, and each device has its own stream.
    return AutoMultivariateNormal(model, init_loc_fn=init_to_feasible)


@pytest.mark.parametrize("guide", [point, AutoNormal, full_rank])
def test_compiled_steps_are_stock_svi(guide, compiled):
    result = beside_stock(compiled, lambda: (regression, guide(regression)), (X, Y), steps=60)
    assert (result.engine.kind, result.engine.reason) == ("compiled", None)


def test_inductor_can_stand_in(compiled):
    with preferring(InductorBackend()):
        test_compiled_steps_are_stock_svi(AutoNormal, compiled)


def test_a_graph_that_is_not_compiled_is_still_captured(device):
    policy = DevicePolicy(device, compile=False)
    result = beside_stock(policy, lambda: (regression, AutoNormal(regression)), (X, Y), steps=60)
    assert (result.engine.kind, result.engine.reason) == ("traced", "the policy has compile=False")


def test_a_network_learns_from_minibatches_that_are_not_contiguous(compiled):
    def make():
        net = nn.Sequential(nn.Linear(2, 4, False), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1))

        def model(x, y):
            pyro.sample("y", dist.Normal(pyro.module("net", net)(x)[:, 0], 1.0).to_event(1), obs=y)

        return model, no_guide

    batches = [(x.T.contiguous().T, y) for x, y in zip(X.split(10), Y.split(10), strict=True)]
    result = beside_stock(compiled, make, batches=batches, steps=30)
    assert (result.engine.kind, result.engine.reason) == ("compiled", None)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_loaders_pinning_thread_does_not_break_the_capture(device):
    data = TensorDataset(X.repeat(50, 1), Y.repeat(50))
    loader = DataLoader(data, 10, pin_memory=True, num_workers=1, prefetch_factor=100)
    policy = DevicePolicy(device, compile=False)
    result = fit(policy, regression, point(regression), batches=loader, steps=100)
    assert (result.engine.kind, result.engine.reason) == ("traced", "the policy has compile=False")


def test_a_bad_batch_stops_a_captured_fit_at_its_step(compiled):
    batches = [*[(X, Y)] * 15, (X, Y * torch.nan), *[(X, Y)] * 15]
    with pytest.raises(NonFiniteLossError, match=r'step 15 .* site "y"') as raised:
        fit(compiled, regression, point(regression), batches=batches, steps=30, optim=adam())
    assert raised.value.result.engine.kind == "compiled"
    assert all(value.isfinite().all() for value in raised.value.result.params.values())
