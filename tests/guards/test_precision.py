"""`full_precision`, and log probabilities under a half-precision policy."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import Trace_ELBO, TraceMeanField_ELBO
from scipy import stats

from ppl_devices import DevicePolicy, PplDevicesError

HALVES = [torch.float16, torch.bfloat16]


def test_autocast_is_kept_out_of_both_passes_and_left_on_around_them(policy):
    x, captured = torch.randn(2, 30, 30).unbind()
    x.requires_grad_(), captured.requires_grad_()

    def product(x):
        return {"y": [x @ captured @ x]}

    expected = product(x)["y"][0]
    expected_gradients = torch.autograd.grad(expected.sum(), (x, captured))
    with torch.autocast("cpu"):
        found = policy.full_precision(product)(x)["y"][0]
        gradients = torch.autograd.grad(found.sum(), (x, captured))
        assert (x @ x).dtype == torch.bfloat16
    assert torch.equal(found, expected)
    assert all(map(torch.equal, gradients, expected_gradients))


@pytest.mark.parametrize("dtype", HALVES)
def test_half_arguments_and_weights_are_widened_and_still_learn(policy, device, dtype):
    net = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2)).to(device, dtype)
    x = torch.randn(5, 3).to(device, dtype)
    guarded = policy.full_precision(net)
    result = guarded(x)
    result[0].sum().backward()
    assert all(each.grad.dtype == dtype for each in guarded.parameters())
    assert net[1].running_mean.abs().min() > 0
    torch.testing.assert_close(result, net.float()(x.float()))
    inverse = policy.full_precision(torch.linalg.pinv)(x)
    assert (inverse.dtype, inverse.device) == (torch.float32, device)


def test_float64_stays_and_a_method_can_be_decorated(policy):
    class Model:
        @policy.full_precision
        def third(self, x):
            """Divides."""
            return x / 3

    assert Model().third(torch.ones(()).double()).item() == 1 / 3
    assert Model.third.__doc__ == "Divides."
    with pytest.raises(PplDevicesError, match="takes a function or a module"):
        policy.full_precision(torch.ones(1))


@pytest.mark.parametrize("dtype", HALVES)
def test_a_half_precision_wrap_accumulates_log_probabilities_in_float32(device, dtype):
    y = torch.randn(100_000).to(dtype)

    def model():
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
        pyro.sample("event", dist.Normal(torch.zeros(len(y)), 1.0).to_event(1), obs=y)
        pyro.factor("factor", dist.Normal(0.0, 1.0).log_prob(y).sum())
        with pyro.plate("n", len(y)):
            pyro.sample("y", dist.Normal(0.0, 1.0), obs=y)
            pyro.sample("coin", dist.Bernoulli(logits=0.0), obs=(y > 0).float())
        return z

    policy = DevicePolicy(device, dtype)
    trace = poutine.trace(policy.wrap(model)).get_trace()
    trace.compute_log_prob()
    expected = stats.norm.logpdf(y.double()).sum()
    found = {name: site.get("log_prob_sum") for name, site in trace.nodes.items()}
    assert trace.nodes["z"]["value"].dtype == dtype
    assert [found["event"].item(), found["y"].item()] == pytest.approx([expected] * 2, rel=1e-5)
    assert found["coin"].item() == pytest.approx(-len(y) * np.log(2), rel=1e-5)
    assert found["factor"].item() == pytest.approx(expected, rel=torch.finfo(dtype).eps)
    assert policy.audit(policy.wrap(model)).ok


@pytest.mark.parametrize("loss", [Trace_ELBO(), TraceMeanField_ELBO()])
def test_an_elbo_too_large_for_float16_is_finite(device, loss):
    def centred_on(loc):
        def model():
            with pyro.plate("n", 100_000):
                pyro.sample("z", dist.Normal(loc, 1.0))

        return DevicePolicy(device, torch.float16).wrap(model)

    assert loss.loss(centred_on(0.0), centred_on(2.0)) == pytest.approx(200_000, rel=0.02)


@pytest.mark.parametrize("inference", [False, True])
def test_a_write_to_a_widened_argument_reaches_the_original(policy, inference):
    with torch.inference_mode(inference):
        total = torch.zeros(2, dtype=torch.float16)
        policy.full_precision(lambda total: total[1:].add_(3))(total)
    assert total.tolist() == [0, 3]
