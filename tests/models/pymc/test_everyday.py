"""Everyday models have PyMC's density and gradient on the second device, and compile."""

import pytest
import torch

from ppl_devices import DevicePolicy
from ppl_devices.compiler.backends.protocol import Job
from ppl_devices.compiler.build import build as compile_graph
from ppl_devices.compiler.loops.builder import TorchCall
from ppl_devices.compiler.loops.lower import lower
from ppl_devices.models.batched import BatchedModel
from problems import posteriors
from problems.pymc_twins import twin
from tests.models.pymc.everyday import MODELS, build
from tests.models.pymc.support import (
    assert_is_pymcs,
    assert_twice_differentiable,
    density_of,
    near_start,
)

pytestmark = pytest.mark.slow
# Torch runs their Bessel functions and general solves, between our loops.
IN_STAGES = ("continuous", "stationary_state_space")
# The C++ compiler takes a second or more for each. These have the operators that Pyro's lack.
BUILT = ("garch", "survival")


@pytest.mark.filterwarnings("ignore:Input has data type int64", "ignore:Scan return signature")
@pytest.mark.parametrize("name", MODELS)
def test_an_everyday_model(name, device):
    density = density_of(build(name), device, hessian=False)
    flat = near_start(density)
    assert density.host_ops == () and density.log_prob(flat).device == device
    assert_is_pymcs(density, flat)
    assert_twice_differentiable(density, flat)

    batched = BatchedModel(density_of(density.model, hessian=False) if name in BUILT else density)
    batched.trace(flat.to(batched.density.start.device))
    assert batched.graph is not None and not batched.guards
    if name in BUILT:
        job = Job(batched.graph, [flat.cpu().repeat(4, 1)], has_rows=True)
        engine = compile_graph(job, True, calls=0, check=lambda code: batched.matches(code, 4))[1]
        assert (engine.kind, engine.reason) == ("compiled", None)
    with torch.no_grad():
        steps = lower(batched.graph).steps
    assert any(isinstance(step, TorchCall) for step in steps) == (name in IN_STAGES)


@pytest.mark.filterwarnings("ignore:.*ended in a divergence")
@pytest.mark.parametrize("name", [name for name in posteriors.NAMES if name != "radon"])
def test_a_published_posterior_is_reproduced(name):
    _, args, reference = posteriors.load(name)
    target = 0.99 if name == "gp_poisson" else 0.8
    run = DevicePolicy("cpu").sample(twin(name, args), target_accept=target, seed=0, progress=False)
    assert (run.engine.kind, run.engine.reason) == ("compiled", None)
    assert run.stats["diverging"].double().mean() < 0.01
    for label, published in reference.items():
        site, _, index = label.partition("[")
        draws = run.samples[site][:, :, int(index[:-1]) - 1] if index else run.samples[site]
        assert abs(draws.mean() - published["mean"]) < 0.2 * published["sd"], label
        assert draws.std() == pytest.approx(published["sd"], rel=0.2), label
