"""A caller's CUDA autocast, or TF32, changes nothing that we promise in full precision."""

import pyro
import pyro.distributions as dist
import pytest
import torch

from ppl_devices import DevicePolicy
from tests.inference.fitting.support import fit, point
from tests.inference.sampling.support import sample, short_runs

_generator = torch.Generator().manual_seed(0)
A, B = (torch.randn(200, columns, generator=_generator) for columns in (8, 2))


def model(x, y):
    weights = pyro.sample("weights", dist.Normal(torch.zeros(8, 2), 1.0).to_event(2))
    pyro.sample("y", dist.Normal(pyro.deterministic("mean", x @ weights), 1.0).to_event(2), obs=y)


def with_gradient(function):
    def job(policy):
        a = A.to(policy.device, copy=True).requires_grad_()
        result = function(policy, a, B.to(policy.device))
        return result, torch.autograd.grad(result.square().sum(), a)

    return job


def fitted(policy):
    pyro.clear_param_store()
    return fit(policy, model, point(model), (A, B), steps=30, seed=0).params


JOBS = {
    "lstsq": with_gradient(lambda policy, a, b: policy.lstsq(a, b)),
    "pinv": with_gradient(lambda policy, a, b: policy.pinv(a)),
    "solve": with_gradient(lambda policy, a, b: policy.solve(a[:8], b[:8])),
    "full_precision": with_gradient(lambda policy, a, b: policy.full_precision(torch.mm)(a.T, b)),
    "sample": lambda policy: sample(policy, model, A, B, chains=2, warmup=5, draws=5).samples,
    "fit": fitted,
    "find_map": lambda policy: policy.find_map(model, (A, B), progress=False).values,
    "predict": lambda policy: policy.predict(model, None, (A, B), draws=5, seed=0),
}


@short_runs
@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
def test_autocast_changes_no_result(job, half, device):
    policy = DevicePolicy(device, torch.float32)
    expected = job(policy)
    with torch.autocast(device.type, half):
        found = job(policy)
        assert (A.to(device).T @ A.to(device)).dtype is half
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_least_squares_keeps_its_digits_under_tf32(policy, dtype):
    a, b = A.to(dtype), B.to(dtype)
    expected = torch.linalg.lstsq(a.double(), b.double()).solution
    torch.set_float32_matmul_precision("high")
    try:
        error = (policy.lstsq(a, b).cpu() - expected).abs().max()
    finally:
        torch.set_float32_matmul_precision("highest")
    assert error <= torch.finfo(dtype).eps * expected.abs().max()
