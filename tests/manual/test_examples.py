"""The README's code and the examples run, on the second device, and show what they say."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest

from problems import sparse
from scripts import run_readme

ROOT = Path(__file__).parents[2]
SHOWN = {
    "half_precision": ["least norm: [2.0, -1.0, 0.0, 3.0]", "finite: True"],
    "large_batch": ["(2048, 32, 92, 280)", "unsplit call: True"],
    "rounding_or_bug": ["rounding: ", "mismatch: ", "in `x = x[:-1]`"],
}


def test_no_example_is_without_a_test():
    with_their_own = {"demo", "flights"}  # The demo's is in test_workflow.py.
    assert {path.stem for path in (ROOT / "examples").glob("*.py")} == {*SHOWN, *with_their_own}


def test_the_readme_runs_as_printed_and_is_right(device, capsys):
    names = run_readme.run(ROOT / "README.md")
    run_readme.check(names)
    assert names["mcmc"].get_samples()["slope"].is_cpu
    assert names["run"].engine.device == names["best"].engine.device == device
    assert "r_hat" in capsys.readouterr().out


@pytest.mark.parametrize("example", SHOWN)
def test_an_example_shows_what_it_says(capsys, example):
    runpy.run_module(example, run_name="__main__")
    printed = capsys.readouterr().out.replace("-0.0", "0.0")
    assert [line for line in SHOWN[example] if line not in printed] == []


def test_flights_prints_the_mode_on_a_part_of_its_rows(monkeypatch, capsys):
    matrix, delay = (whole[::30] for whole in sparse.flights())
    monkeypatch.setattr(sparse, "flights", lambda: (matrix, delay))
    values = runpy.run_module("flights", run_name="__main__")["best"].values
    intercept, beta, sigma = (values[name].numpy() for name in ("intercept", "beta", "sigma"))
    pull = matrix.T @ (delay - intercept - matrix @ beta) / sigma**2
    np.testing.assert_allclose(pull, beta / 0.1**2, atol=1e-2)
    assert len(re.findall(r"Carrier \d+, .* ± \d", capsys.readouterr().out)) == 2
