"""`python -m ppl_devices`."""

import os
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import torch

from ppl_devices.diagnose import environment as _environment

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def run_with_broken(folder, *packages):
    for package in packages:
        (folder / f"{package}.py").write_text("raise OSError('a library is gone')")
    paths = [str(folder), str(ROOT), *filter(None, [os.getenv("PYTHONPATH")])]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, "-m", "ppl_devices"]
    return subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True)


def described():
    return " ".join(_environment.describe_environment()[0].split())


def test_it_prints_versions_devices_and_the_compiler_and_loads_no_slow_package(tmp_path):
    outcome = run_with_broken(tmp_path, "pymc", "pytensor", "arviz", "pyro")
    assert outcome.returncode == 0, outcome.stderr
    assert re.search(rf"torch +{re.escape(metadata.version('torch'))}\n", outcome.stdout)
    assert re.search(r"cpu +\d+ of \d+ threads.* free", outcome.stdout)
    assert re.search(r"cpu +ready: \S+\+\+", outcome.stdout)


def test_a_broken_torch_is_reported_with_the_rest(tmp_path):
    outcome = run_with_broken(tmp_path, "torch")
    assert (outcome.returncode, outcome.stderr) == (1, "")
    assert "torch cannot be loaded (OSError: a library is gone)" in outcome.stdout
    assert metadata.version("pyro-ppl") in outcome.stdout


@pytest.mark.parametrize(
    ("cxx", "cause", "remedy"),
    [("absent++", "no C++ compiler", "Install g++"), ("false", "status 1", "builds C++17")],
)
def test_a_compiler_that_has_gone_or_broken_is_not_hidden_by_the_cache(
    monkeypatch, cxx, cause, remedy
):
    before = dict(os.environ)
    assert "cpu ready" in described() and os.environ == before
    monkeypatch.setenv("CXX", cxx)
    text = described()
    assert "cpu not available" in text and cause in text and remedy in text


def test_every_device_is_listed_with_what_it_lacks(sim):
    text = described()
    assert 'sim:0 chosen by "auto" sim:1' in text
    assert text.count("there is no compiler for sim devices") == 1


def test_a_device_that_fails_is_reported(device, monkeypatch):
    def ones(size, device):
        if device.type != "cpu":
            raise RuntimeError("no kernel image")
        return torch.zeros(size)

    monkeypatch.setattr(torch, "ones", ones)
    assert f"{device} fails (no kernel image)" in described()


def test_an_absent_package_and_an_unused_gpu_are_named(monkeypatch):
    monkeypatch.setitem(_environment._PACKAGES, "absent-package", "something")
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: None)
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(_environment.shutil, "which", {"nvidia-smi": "/bin/nvidia-smi"}.get)
    text = described()
    assert "absent-package not installed" in text and "pip install absent-package" in text
    assert "this torch has no CUDA" in text
