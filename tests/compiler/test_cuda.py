"""The CUDA back end against the CPU: on a GPU if there is one, and otherwise emulated.

The emulator reverses the order of the lanes from each chain to the next, and from step to step.
"""

import functools

import pytest
import torch

from ppl_devices import DevicePolicy, PplDevicesWarning
from ppl_devices.compiler.backends.cuda.backend import CudaBackend
from ppl_devices.compiler.backends.cuda.driver import Driver
from ppl_devices.compiler.build import preferring
from tests import cuda_emulator
from tests.compiler.subjects import FITS, MODELS, fitted, problem
from tests.inference.sampling.support import (
    COMPILED,
    TRACED,
    assert_same_draws,
    sample,
    short_runs,
)

pytestmark = [short_runs, pytest.mark.slow]


@pytest.fixture(params=["block", "grid"])
def cuda(request, device):
    """A policy that uses the back end in each of its modes."""
    if device.type == "cuda":
        context = preferring(CudaBackend(Driver(), cuda_emulator.GRID_ABOVE[request.param]))
    else:
        context = cuda_emulator.installed(request.param)
    with context:
        yield DevicePolicy(device, compile=True)


@functools.cache
def on_the_cpu(name):
    """A run after its warm-up, and continued. Few draws follow, since rounding grows with each."""
    model, args = problem(name)
    begun = sample(COMPILED, model, *args, chains=2, warmup=100, draws=1, max_depth=5)
    return begun, COMPILED.resume(begun, extra_draws=3, progress=False)


@pytest.mark.parametrize("name", MODELS)
def test_draws_are_those_of_the_cpu(cuda, name):
    begun, expected = on_the_cpu(name)
    found = cuda.resume(begun, extra_draws=3, progress=False)
    assert (found.engine.kind, found.engine.device) == ("compiled", cuda.device)
    assert found.engine.reason is None and expected.stats["n_steps"][:, 1:].max() > 1
    torch.testing.assert_close(found.samples, expected.samples, rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(found.stats, expected.stats, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", FITS)
def test_losses_are_those_of_the_cpu(cuda, name):
    found, expected = fitted(cuda, name), fitted(TRACED, name)
    assert (found.engine.kind, found.engine.reason) == ("compiled", None)
    torch.testing.assert_close(found.losses, expected.losses, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(found.params, expected.params, rtol=2e-3, atol=2e-3)


def test_in_float32_a_run_in_two_parts_equals_one(cuda):
    policy, (model, args) = DevicePolicy(cuda.device, torch.float32, compile=True), problem("ar5")
    options = {"chains": 2, "warmup": 20, "max_depth": 3}
    whole = sample(policy, model, *args, draws=6, **options)
    part = sample(policy, model, *args, draws=2, **options)
    assert (whole.engine.kind, whole.engine.reason) == ("compiled", None)
    assert_same_draws(policy.resume(part, extra_draws=4, progress=False), whole)


@pytest.mark.parametrize("barrier", ["SYNC();\nconst", "epilogue.run();\n        SYNC();"])
def test_a_missing_barrier_is_found(sim, device, barrier):
    class Careless(cuda_emulator.EmulatedDriver):
        def load(self, binary, shared, device):
            source = binary.decode().replace(barrier, barrier.replace("SYNC();", ""), 1)
            return super().load(source.encode(), shared, device)

    with (
        cuda_emulator.installed(driver=Careless()),
        pytest.warns(PplDevicesWarning, match="does not give"),
    ):
        begun, _ = on_the_cpu("radon")
        run = DevicePolicy(device, compile=True).resume(begun, extra_draws=1, progress=False)
    assert run.engine.kind == "traced"


def test_launches_and_copies_do_not_grow_with_the_ticks(sim, device):
    def counts(max_depth):
        model, args = problem("eight_schools")
        with cuda_emulator.installed() as driver:
            sim.reset_stats()
            policy = DevicePolicy(device, compile=True)
            run = sample(policy, model, *args, chains=2, warmup=0, draws=40, max_depth=max_depth)
        stats = sim.stats()
        copies = stats.d2h_copies, stats.h2d_copies, stats.scalar_reads
        return (driver.launches, *copies), run.stats["n_steps"].sum()

    (few, short), (many, long) = counts(1), counts(6)
    assert many == few and long > 3 * short
