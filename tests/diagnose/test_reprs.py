"""Whatever a call returns prints as a few readable lines, however large it is."""

import dataclasses

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoNormal

from ppl_devices import DevicePolicy
from tests.rounds import BRIEF_RUNS

pytestmark = pytest.mark.filterwarnings(f"ignore:{BRIEF_RUNS}")
POLICY = DevicePolicy("cpu", compile=False)
MANY = {f"site_{index}": torch.zeros(2, 3, 50) for index in range(300)}


def model():
    pyro.sample("slope", dist.Normal(torch.ones(1000), 1.0).to_event(1))


def assert_readable(obj, *facts, lines=1, width=400):
    for text in (repr(obj), str(obj)):
        assert all(fact in text for fact in facts), text
        assert len(text.splitlines()) <= lines and max(map(len, text.splitlines())) <= width, text
        assert "object at 0x" not in text and "tensor(" not in text, text


def test_a_run_its_state_and_its_engine():
    run = POLICY.sample(model, draws=3, warmup=2, chains=2, max_depth=2, seed=0, progress=False)
    assert_readable(run, "2 chains", "3 draws", "slope", "traced on cpu")
    assert_readable(dataclasses.replace(run, samples=MANY), "site_0", "more")
    assert_readable(run.state, "2 chains")
    assert_readable(run.engine, "traced on cpu", "compile=False")


def test_a_fit():
    fit = POLICY.fit(model, AutoNormal(model), steps=3, seed=0, progress=False)
    assert_readable(fit, "3 steps", "slope", "on cpu")
    assert_readable(dataclasses.replace(fit, params=MANY), "site_0", "more")
    assert_readable(dataclasses.replace(fit, losses=fit.losses[:0]), "0 steps")


def test_a_mode():
    mode = POLICY.find_map(model, progress=False)
    assert_readable(mode, "converged", "slope", f"{-500 * np.log(2 * np.pi):.2f}"[:-1])
    assert_readable(dataclasses.replace(mode, values=MANY, at_boundary=tuple(MANY)), "more")
    assert_readable(dataclasses.replace(mode, converged=False, message="No luck."), "No luck.")


def test_an_audit(policy):
    assert_readable(POLICY.audit(MANY), "Every tensor is on cpu")
    report = policy.audit(MANY)
    assert_readable(report, "300 tensors", "site_0", "more", "policy.move", lines=50, width=100)
    assert_readable(report.findings[0], "site_0", "cpu", width=200)
    deep = torch.zeros(1)
    for _ in range(100):
        deep = {"inner": deep}
    assert_readable(policy.audit([deep, torch.zeros(1)]), "inner", lines=4, width=160)


def test_a_comparison(policy):
    def faulty(x):
        return [x + (not x.is_cpu) for _ in range(40)]

    assert_readable(policy.compare(torch.neg, (torch.ones(1000),)), "exact")
    assert_readable(policy.compare(faulty, (torch.arange(3),)), "mismatch", "more", lines=20)


def test_a_policy_and_its_wraps(device):
    policy = DevicePolicy(device, torch.float32, memory_limit=2**30)
    assert_readable(policy, str(device), "float32", width=120)
    network = torch.nn.Sequential(*(torch.nn.ReLU() for _ in range(100)))
    for fn, name in ((model, "model"), (AutoNormal(model), "AutoNormal"), (network, "Sequential")):
        assert_readable(policy.wrap(fn), name, str(device), width=100)


def test_a_sparse_matrix():
    pytest.importorskip("pytensor")
    import scipy.sparse

    matrix = POLICY.sparse(scipy.sparse.eye_array(10_000, 20_000, format="csr"))
    assert_readable(matrix, "10000 x 20000", "float64", width=100)
    assert_readable(2 * matrix.T, "20000 x 10000", width=100)
