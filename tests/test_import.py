import subprocess
import sys

import pytest

SCRIPT = """
import sys
import ppl_devices

def loaded(*names):
    return [name for name in names if name in sys.modules]

assert not loaded("torch", "pyro", "arviz", "pymc", "pytensor", "scipy")

import torch

def global_state():
    return (
        torch.get_default_dtype(), torch.get_default_device(), torch.is_grad_enabled(),
        torch.get_rng_state().tolist(), dict(vars(torch.Tensor)), torch.cuda.is_initialized(),
    )

before = global_state()
ppl_devices.DevicePolicy("auto")
policy = ppl_devices.DevicePolicy("cpu", torch.float64)
assert global_state() == before
moved = policy.move({"x": policy.tensor([1.0]), "y": torch.nn.ReLU()})
assert policy.audit(ppl_devices.to_cpu(moved)).ok
assert not loaded("pyro", "arviz", "pymc", "pytensor", "scipy", "pandas")
"""


@pytest.mark.slow
def test_dependencies_load_only_when_used_and_no_global_state_changes():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)
