"""Repeated work holds no more memory, and changes no global state. benchmarks/soak.py runs 100."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

# A new process, since an earlier test may already have made a change that happens only once.
SCRIPT = """
import json, torch
from ppl_devices import DevicePolicy
from tests import rounds, simdevice

device = torch.device("cuda", 0) if torch.cuda.is_available() else simdevice.install()
print(json.dumps({
    "device": rounds.soak(DevicePolicy(device, compile=False), 16, changing_shapes=True, every=8),
    "compiled": rounds.soak(DevicePolicy("cpu", compile=True), 4, changing_shapes=True, every=2),
}))
"""
EXACT = ("device bytes", "tensors", "open files", "child processes", "shared libraries")
cases = pytest.mark.parametrize("case", ["device", "compiled"])


@pytest.fixture(scope="module")
def outcomes():
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], cwd=Path(__file__).parents[1])
    return json.loads(output.splitlines()[-1])


@cases
def test_no_round_changes_global_state(outcomes, case):
    _, changes = outcomes[case]
    assert changes == []


@cases
def test_memory_stays_flat_as_data_and_shapes_change(outcomes, case):
    halfway, end = outcomes[case][0].values()
    assert {name: end[name] for name in EXACT} == {name: halfway[name] for name in EXACT}
    # A graph, a guide or a model that was kept would be hundreds of objects in every round.
    assert end["Python objects"] - halfway["Python objects"] < 100
    assert end["resident bytes"] - halfway["resident bytes"] < 16 * 2**20
