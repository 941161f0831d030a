"""`find_map` with compiled gradients and Hessian products."""

import numpy as np
import pymc as pm
import pyro
import pyro.distributions as dist
import pytest
import torch

from ppl_devices import DevicePolicy
from ppl_devices.core.placement import CPU, Placement
from ppl_devices.inference.mode._compiled import Compiling
from ppl_devices.models.model import as_model
from tests.inference.mode.support import assert_close, design

pytestmark = pytest.mark.slow
COMPILED = DevicePolicy("cpu", compile=True)
Y = np.random.default_rng(0).gamma(3, size=40)


def gamma_model():
    with pm.Model() as model:
        pm.Gamma("y", pm.HalfFlat("shape"), pm.HalfFlat("rate"), observed=Y)
    return model


def test_the_mode_is_the_one_that_autograd_finds():
    eager, compiled = (
        policy.find_map(gamma_model(), progress=False) for policy in (DevicePolicy("cpu"), COMPILED)
    )
    assert (eager.engine.kind, compiled.engine.kind) == ("traced", "compiled")
    assert compiled.converged and compiled.evaluations == eager.evaluations
    assert_close(compiled.values["shape"] / compiled.values["rate"], Y.mean())
    assert_close(compiled.standard_errors("shape"), eager.standard_errors("shape"))


def test_only_a_long_search_is_compiled_unasked():
    density = as_model(gamma_model(), placement=Placement(CPU, torch.float64)).density(
        jacobian=False, hessian=True
    )
    differentiate = Compiling(density, "auto", with_curvature=True)
    kinds = []
    for differentiate.evaluations in (100, 300, 100_000):
        differentiate(density.start)
        kinds.append(differentiate.engine.kind)
    assert kinds == ["traced", "traced", "compiled"]


def test_a_graph_that_is_wrong_at_the_mode_is_not_believed():
    def model():
        x = pyro.sample("x", dist.Normal(0.0, 10.0))
        with torch.utils._python_dispatch._disable_current_modes(), torch._C.DisableTorchFunction():
            centre = 7.0 if x.item() > 4 else 6.0  # No recorder sees this branch.
        pyro.sample("y", dist.Normal(x, 0.001), obs=torch.tensor(centre))

    best = COMPILED.find_map(model, progress=False)
    assert best.engine.kind == "eager"
    assert_close(best.values["x"], 7, 1e-3)


def test_a_model_that_cannot_be_compiled_says_why():
    def branching():
        x = pyro.sample("x", dist.Normal(1.0, 1.0))
        pyro.factor("f", x * (1.0 if x > -5 else 2.0))

    matrix, y, _ = design(30, 4)
    with pm.Model() as sparse:
        pm.Normal("y", COMPILED.sparse(matrix) @ pm.Normal("x", shape=4), observed=y)
    for model, reason in ((branching, "branches"), (sparse, "sparse")):
        best = COMPILED.find_map(model, progress=False)
        assert best.converged and best.engine.kind != "compiled" and reason in best.engine.reason
