"""Models for the tests of `fit`, and stock SVI to hold it against."""

from unittest import mock

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoDelta, init_to_feasible

from ppl_devices import DevicePolicy

TRACED = DevicePolicy("cpu", compile=False)
COMPILED = DevicePolicy("cpu", compile=True)

_generator = torch.Generator().manual_seed(1)
X = torch.randn(30, 2, generator=_generator)
Y = X @ torch.tensor([1.0, -2.0]) + 0.5 * torch.randn(30, generator=_generator)


def regression(x, y):
    weights = pyro.sample("weights", dist.Normal(0.0, 2.0).expand([2]).to_event(1))
    noise = pyro.sample("noise", dist.LogNormal(0.0, 1.0))
    with pyro.plate("row", len(y)):
        pyro.sample("y", dist.Normal((x * weights).sum(-1), noise), obs=y)


def point(model):
    return AutoDelta(model, init_loc_fn=init_to_feasible)


def no_guide(*args, **kwargs):
    pass


def adam():
    return pyro.optim.Adam({"lr": 0.03})


def fit(policy, model, guide, args=(), **options):
    return policy.fit(model, guide, args, **{"progress": False, **options})


def stock_steps(model, guide, calls, optim, loss=None):
    svi = SVI(model, guide, optim, loss or Trace_ELBO())
    return torch.tensor([svi.step(*args) for args in calls], dtype=torch.float64)


def stored():
    return {name: value.detach().cpu().clone() for name, value in pyro.get_param_store().items()}


def assert_near(found, expected):
    torch.testing.assert_close(found, expected, rtol=5e-4, atol=5e-4, check_device=False)


def beside_stock(policy, make, args=(), *, steps=20, optim=adam, loss=Trace_ELBO, batches=None):
    """Fit `make()`'s model and guide, and check all that is left against stock SVI on a twin."""
    calls = [(*batches[i % len(batches)], *args) if batches else args for i in range(steps)]
    torch.manual_seed(0)
    reference = optim()
    with fixed_noise():
        losses = stock_steps(*make(), calls, reference, loss())
    params, state = stored(), reference.get_state()
    pyro.clear_param_store()
    torch.manual_seed(0)
    with fixed_noise():
        result = fit(
            policy, *make(), args, steps=steps, optim=optim(), loss=loss(), batches=batches
        )
    assert_near(result.losses, losses)
    assert_near(result.params, params)
    assert_near(stored(), params)
    for name, found in result.optim.get_state().items():
        found, expected = (each.get("optimizer", each) for each in (found, state.pop(name)))
        assert found["param_groups"] == expected["param_groups"]
        torch.testing.assert_close(
            found["state"], expected["state"], rtol=1e-2, atol=1e-2, check_device=False
        )
    assert not state
    return result


def fixed_noise():
    """Gives all reparameterised normal noise one value, so that runs can be compared."""
    return mock.patch.object(torch.Tensor, "normal_", lambda self, *_, **__: self.fill_(0.6))
