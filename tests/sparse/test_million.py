"""A million rows and columns, fitted by PyMC's own optimiser in PyTensor's default mode."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

BENCHMARK = Path(__file__).parents[2] / "benchmarks" / "sparse_million.py"


def test_find_map_matches_the_closed_form_in_little_memory():
    pytest.importorskip("pymc")
    done = subprocess.run(
        [sys.executable, BENCHMARK, "ppl_devices"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    fit = json.loads(done.stdout.splitlines()[-1])
    assert fit["error"] < 1e-4
    assert fit["bytes"] < 1.2 * 2**30
