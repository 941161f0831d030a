"""`fit` under `module_local_params`, where a module's parameters are in no store."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoMultivariateNormal, init_to_feasible
from pyro.nn import PyroModule
from torch import nn

from ppl_devices import PplDevicesError
from tests.inference.fitting.support import TRACED, X, Y, assert_near, fit, fixed_noise


class Model(PyroModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(2, 1)
        self.shift = nn.Parameter(torch.zeros(()))

    def forward(self, x, y):
        level = pyro.sample("level", dist.Normal(self.shift, 1.0))
        with pyro.plate("row", len(y)):
            pyro.sample("y", dist.Normal(level + self.net(x)[:, 0], 1.0), obs=y)


def run(policy, is_local, steps=20, **options):
    pyro.clear_param_store()
    torch.manual_seed(0)
    with pyro.settings.context(module_local_params=is_local):
        model = Model()
        guide = AutoMultivariateNormal(model, init_loc_fn=init_to_feasible)
        return fit(policy, model, guide, (X, Y), steps=steps, **options)


@pytest.mark.slow
def test_the_fit_is_that_with_global_parameters(policy):
    with fixed_noise():
        expected, found = run(TRACED, False), run(policy, True)
    assert_near((found.losses, found.params), (expected.losses, expected.params))
    assert found.guide.loc.device == policy.device


@pytest.mark.slow
def test_a_checkpoint_continues_it(tmp_path):
    run(TRACED, True, 15, checkpoint=tmp_path)
    found, expected = run(TRACED, True, checkpoint=tmp_path), run(TRACED, True)
    assert torch.equal(found.losses, expected.losses)
    torch.testing.assert_close(TRACED.load(tmp_path).params, expected.params, rtol=0, atol=0)


def test_two_parameters_of_one_name_are_refused():
    class Guide(Model):
        def forward(self, x, y):
            pyro.sample("level", dist.Normal(self.shift, 1.0))

    with (
        pyro.settings.context(module_local_params=True),
        pytest.raises(PplDevicesError, match='parameter named "shift"'),
    ):
        fit(TRACED, Model(), Guide(), (X, Y), steps=2)
