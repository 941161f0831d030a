"""Fixtures for the whole suite, which runs unchanged on CUDA and on the simulated device."""

import gc
import os
import signal
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

from ppl_devices import DevicePolicy
from tests import simdevice

pytest_plugins = ["tests.optional", "tests.time_limit"]

settings.register_profile(
    "quick",
    max_examples=40,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("quick")
# A shell's background jobs ignore Ctrl-C, and the tests that press it would never end.
signal.signal(signal.SIGINT, signal.default_int_handler)
# With torch and PyMC loaded, a full collection takes most of a second.
gc.set_threshold(*gc.get_threshold()[:2], 1000)

# Installed before any test runs: autograd counts devices once, in its first backward pass.
SECOND_DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else simdevice.install()
collect_ignore = [] if SECOND_DEVICE.type == "sim" else ["simdevice"]


@pytest.fixture(scope="session")
def device():
    """A real second device: CUDA where there is one, else the simulated one."""
    torch.zeros(1, device=SECOND_DEVICE)  # CUDA has no memory statistics until it has started.
    return SECOND_DEVICE


@pytest.fixture(scope="session")
def other_device(device):
    if torch.accelerator.device_count() < 2:
        pytest.skip("needs two devices besides the CPU")
    return torch.device(device.type, 1)


@pytest.fixture(scope="session")
def sim(device):
    """The simulated device's counters and memory limit."""
    if device.type != "sim":
        pytest.skip("needs the simulated device's counters")
    return simdevice


@pytest.fixture(scope="session")
def policy(device):
    return DevicePolicy(device)


@pytest.fixture(autouse=True)
def fresh_global_state():
    torch.manual_seed(0)
    yield
    if "pyro" in sys.modules:
        sys.modules["pyro"].clear_param_store()


@pytest.fixture(scope="session", autouse=True)
def own_compile_cache(tmp_path_factory):
    """An empty one, unless the caller names a cache, which makes repeated runs quicker."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base  # One for all workers.
    with pytest.MonkeyPatch.context() as patch:
        if "PPL_DEVICES_CACHE_DIR" not in os.environ:
            patch.setenv("PPL_DEVICES_CACHE_DIR", str(shared / "compiled"))
        yield
