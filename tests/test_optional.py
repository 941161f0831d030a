"""Pyro's tests run where PyMC, ArviZ and the like are not installed."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

BLOCKED = ("pymc", "pytensor", "arviz", "jax", "nutpie", "matplotlib")
PYRO_FOLDERS = "checkpoint|core|diagnose|distributed|gpu|guards|inference|nuts|transfer"
RUN = "test_a_run_opens_and_resumes"
SKIPPED = "test_e_bfmi_is_that_of_arviz"
SCRIPT = f"""
import sys
sys.modules.update(dict.fromkeys({BLOCKED}))
import pytest
assert pytest.main(["--require-all"]) == pytest.ExitCode.USAGE_ERROR
sys.exit(pytest.main(sys.argv[1:]))
"""


def test_only_the_tests_that_need_a_missing_package_are_skipped(tmp_path):
    report = tmp_path / "report.xml"
    options = ["-p", "no:cacheprovider", f"--junit-xml={report}", "-k", f"{RUN} or {SKIPPED}"]
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, *options],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped: pymc, pytensor, arviz" in done.stdout
    assert " 1 passed" in done.stdout
    skipped = re.findall(r' name="([\w.]+)"[^>]*><skipped', report.read_text())
    assert {SKIPPED, "tests.inference.mode.test_pymc"} <= set(skipped)
    of_pyro = [name for name in skipped if re.match(rf"tests\.({PYRO_FOLDERS})\.", name)]
    assert [name for name in of_pyro if not re.search("pymc|arviz", name)] == []
