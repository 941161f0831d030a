"""`make gpu-check`: which Python it takes, and that its table hides no failure."""

import importlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy.signal import lfilter

ROOT = Path(__file__).parents[1]


def script(path, body):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.mark.skipif(shutil.which("make") is None, reason="needs make")
@pytest.mark.parametrize(
    ("has_torch", "has_gpu", "said"),
    [
        (True, False, "own benchmarks/gpu_check.py radon"),
        (False, True, "virtual benchmarks/gpu_check.py radon"),
        (False, False, "gpu-check FAILED: nvidia-smi finds no NVIDIA GPU"),
    ],
)
def test_make_takes_the_python_that_can_run_it_and_passes_its_failure_on(
    has_torch, has_gpu, said, tmp_path
):
    for name in ("pyproject.toml", ".with-torch", ".with-test", ".with-benchmark"):
        (tmp_path / name).touch()
    probe = f'[ "$1" = -c ] && exit {int(not has_torch)}'
    script(tmp_path / "path/python3", f'{probe}; echo own "$@"; exit 1')
    script(tmp_path / "path/nvidia-smi", f"exit {int(not has_gpu)}")
    script(tmp_path / "bin/python", 'echo virtual "$@"; exit 1')
    shutil.copy(ROOT / "Makefile", tmp_path)
    command = [shutil.which("make"), "gpu-check", f"VENV={tmp_path}", "PARTS=radon"]
    env = {"PATH": str(tmp_path / "path")}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode != 0 and said in done.stdout + done.stderr


@pytest.fixture
def gpu_check(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    module = importlib.import_module("gpu_check")
    monkeypatch.setattr(module, "describe_gpu", lambda: "a GPU")
    return module


@pytest.mark.parametrize(
    ("part", "status", "outcome", "row"),
    [
        ("cuda", 0, "", "1 passed, 0 failed, 0 skipped | ok"),
        ("cuda", 1, "<failure/>", "0 passed, 1 failed, 0 skipped | FAILED"),
        ("cuda", 0, "<skipped/>", "0 passed, 0 failed, 1 skipped | FAILED"),
        ("cuda", None, "", "stopped at 570 s | FAILED"),
        ("radon", -9, "", "ended with status -9 | FAILED"),
    ],
)
def test_a_part_passes_only_if_it_ran_to_its_end_and_proved_something(
    gpu_check, part, status, outcome, row, monkeypatch, capsys
):
    def run(arguments, **variables):
        for argument in map(str, arguments):
            if argument.startswith("--junit-xml="):
                report = f'<testsuite><testcase name="a">{outcome}</testcase></testsuite>'
                Path(argument.partition("=")[2]).write_text(report)
        return status

    monkeypatch.setattr(gpu_check, "run", run)
    monkeypatch.setattr(sys, "argv", ["gpu_check.py", part])
    if "FAILED" in row:
        with pytest.raises(SystemExit, match=f"gpu-check FAILED in: {part}"):
            gpu_check.main()
    else:
        gpu_check.main()
    assert row in " ".join(capsys.readouterr().out.split()).replace("| | ", "| ")


@pytest.mark.slow
def test_a_test_that_hangs_fails_and_the_next_one_runs(tmp_path):
    (tmp_path / "test_hangs.py").write_text(
        "import signal, time\n"
        "def test_in_python(): time.sleep(60)\n"
        "def test_after(): pass\n"
        "def test_deaf(): signal.signal(signal.SIGALRM, signal.SIG_IGN); time.sleep(60)\n"
    )
    command = [sys.executable, "-m", "pytest", "-v", "-p", "tests.time_limit", "--time-limit=1"]
    env = {
        "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert "test_in_python FAILED" in done.stdout and "test_after PASSED" in done.stdout
    assert done.returncode == 1 and "in test_deaf" in done.stderr


@pytest.mark.parametrize("correlation", [-0.95, -0.3, 0.5])
def test_effective_draws_are_those_of_an_autoregression(gpu_check, correlation):
    noise = np.random.default_rng(0).normal(size=(5, 4, 2500))
    expected = 10_000 * min((1 - correlation) / (1 + correlation), np.log10(10_000))
    found = map(
        importlib.import_module("nuts_runs").plain_ess, lfilter([1], [1, -correlation], noise)
    )
    assert min(found) == pytest.approx(expected, rel=0.2)
