"""The README's code and the examples run, and show what they say."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from scipy.special import expit

from ppl_devices import DevicePolicy
from problems import sparse
from scripts import run_readme
from tests.distributed.launch import launch
from tests.inference.sampling.support import short_runs

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
SIGMA = 18.28  # The published posterior mean in `kid_score`.
SHOWN = {
    "half_precision": ["least norm: [2.0, -1.0, 0.0, 3.0]", "finite: True"],
    "large_batch": ["(2048, 32, 92, 280)", "unsplit call: True"],
    "rounding_or_bug": ["rounding: ", "mismatch: ", "in `x = x[:-1]`"],
}


def test_no_example_is_without_a_test():
    # The demo's is in test_workflow.py.
    with_their_own = {"checkpoints", "demo", "flights", "sharded"}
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


@pytest.mark.filterwarnings("ignore:Draws hold")  # So few rows leave a scale at zero.
def test_flights_has_the_marginal_density_of_a_part_of_its_rows(monkeypatch, tmp_path, capsys):
    codes, delay = sparse.flight_factors(slice(0, 3000, 20))
    codes = {name: own % 6 for name, own in codes.items()}  # Else most levels would have one row.
    monkeypatch.setattr(sparse, "flight_factors", lambda: (codes, delay))
    monkeypatch.setattr("ppl_devices.DevicePolicy", lambda _: DevicePolicy("cpu"))
    monkeypatch.chdir(tmp_path)
    best = runpy.run_module("flights", run_name="__main__")["best"]
    scales = {name: best.values[f"{name}_scale"].item() for name in codes}
    intercept, noise = best.values["intercept"].item(), best.values["noise_scale"].item()
    shared = sum(scales[name] ** 2 * (own == own[:, None]) for name, own in codes.items())
    exact = stats.multivariate_normal.logpdf(delay - intercept, cov=shared + noise**2 * np.eye(150))
    exact += stats.halfnorm.logpdf([*scales.values(), noise], scale=[0.5] * 5 + [1]).sum()
    assert best.converged and best.logp == pytest.approx(exact + stats.norm.logpdf(intercept))
    assert len(re.findall(r"a spread of \d", capsys.readouterr().out)) == 6
    assert (tmp_path / "output/flights.png").stat().st_size > 10_000


@short_runs
def test_checkpoints_gives_the_same_run_a_second_time(monkeypatch, tmp_path, device):
    monkeypatch.chdir(tmp_path)
    first = runpy.run_module("checkpoints", run_name="__main__")
    assert (first["run"].engine.device, first["longer"].engine.device.type) == (device, "cpu")
    assert first["longer"].samples["sigma"].mean() == pytest.approx(SIGMA, abs=0.15)
    saved = {path: path.stat().st_mtime_ns for path in tmp_path.glob("output/kid_score/*")}
    second = runpy.run_module("checkpoints", run_name="__main__")
    assert saved == {path: path.stat().st_mtime_ns for path in saved} != {}
    torch.testing.assert_close(second["longer"].samples, first["longer"].samples, rtol=0, atol=0)


def sharded_example(place):
    names = runpy.run_module("sharded", run_name="__main__")
    return names["best"].values["beta"].numpy(), names["run"].samples["sigma"].numpy()


def test_sharded_finds_the_mode_of_all_the_rows_under_torchrun(tmp_path):
    job = launch([sharded_example], tmp_path, ranks=2, env={"CUDA_VISIBLE_DEVICES": ""})
    words, spam = sparse.sms_spam()
    for beta, sigma in job.values(sharded_example):
        np.testing.assert_allclose(words.T @ (spam - expit(words @ beta)), beta, atol=1e-3)
        assert sigma.shape == (4, 1000)
        assert sigma.mean() == pytest.approx(SIGMA, abs=0.15)
    first, second = (outcome.printed for outcome in job.outcomes(sharded_example))
    assert "2,787 rows on this rank" in first
    assert second == ""
