"""`sites=`, `thin=`, `get_samples` and `summary`. The truth is a run that keeps everything."""

import pickle

import pyro
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pyro.infer import Predictive

from ppl_devices import PplDevicesError, PplDevicesWarning
from ppl_devices.results.sample import dropped_latents
from tests.inference.sampling.support import COMPILED, Y, regression, sample, short_runs
from tests.inference.sampling.test_restart import cut_short

pytestmark = [short_runs, pytest.mark.slow]
BRIEF = {"warmup": 12, "chains": 2, "max_depth": 3}
MODEL = {"model": regression, "args": (Y,), "progress": False}


@pytest.fixture(scope="module")
def whole():
    return sample(COMPILED, regression, Y, draws=600, **BRIEF)


def assert_kept(run, whole, names, thin, draws):
    kept = slice(thin - 1, thin * draws, thin)
    torch.testing.assert_close(run.samples, {k: whole.samples[k][:, kept] for k in names})
    stats = {name: value[:, kept] for name, value in whole.stats.items()}
    torch.testing.assert_close(run.stats, stats, rtol=0, atol=0)


@settings(max_examples=3)
@given(st.sampled_from([7, 290, 2]), st.integers(1, 4))
def test_sites_and_thin_hold_through_resume(whole, thin, first):
    draws = 600 // thin
    first = min(first, draws - 1)
    part = sample(COMPILED, regression, Y, draws=first, sites="s*", thin=thin, **BRIEF)
    run = COMPILED.resume(pickle.loads(pickle.dumps(part)), extra_draws=draws - first, **MODEL)
    assert_kept(run, whole, ["slope", "sigma"], thin, draws)


def test_they_hold_through_a_checkpoint_made_between_two_kept_draws(whole, tmp_path):
    options = {**BRIEF, "draws": 4, "sites": ["mean", "sigma"], "thin": 3}
    cut_short(12 + 5, COMPILED, regression, tmp_path, **options)
    so_far = COMPILED.load(tmp_path)
    assert_kept(so_far, whole, ["sigma", "mean"], 3, 1)
    assert dropped_latents(so_far) == ["slope"]
    assert_kept(COMPILED.resume(so_far, extra_draws=3, **MODEL), whole, ["sigma", "mean"], 3, 4)
    for change, message in [({"thin": 2}, "thin=3, not 2"), ({"sites": None}, "sites=.*not None")]:
        with pytest.raises(PplDevicesError, match=message):
            sample(COMPILED, regression, Y, checkpoint=tmp_path, **options | change)
    run = sample(COMPILED, regression, Y, checkpoint=tmp_path, **options)
    assert_kept(run, whole, ["sigma", "mean"], 3, 4)


def test_divergences_that_are_thinned_out_still_count():
    options = {**BRIEF, "target_accept": 0.05}
    count = int(sample(COMPILED, regression, Y, draws=60, **options).stats["diverging"].sum())
    part = sample(COMPILED, regression, Y, draws=2, thin=10, **options)
    with pytest.warns(PplDevicesWarning, match=f"^{count} of 120 draws ended in a divergence"):
        run = COMPILED.resume(part, extra_draws=4, progress=False)
    assert run.stats["diverging"].sum() < count


def test_only_what_is_kept_leaves_the_device(sim, policy):
    def model(y):
        regression(y)
        pyro.deterministic("large", pyro.sample("z", pyro.distributions.Normal(0.0, 1.0)) + ones)

    ones = torch.ones(100_000)
    sim.reset_stats()
    run = sample(policy, model, Y, sites="mean", draws=3, **BRIEF | {"warmup": 0})
    assert list(run.samples) == ["mean"] and sim.stats().d2h_bytes < ones.nbytes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sites": ["sigma", "sigm"]}, 'names "sigm".*"slope", "sigma", "mean"'),
        ({"sites": "y"}, 'names "y"'),
        ({"sites": []}, "sites is empty"),
        ({"sites": 3}, "sites must be"),
        ({"thin": 0}, "thin must be at least 1"),
    ],
)
def test_a_bad_choice_is_named(options, message):
    with pytest.raises(PplDevicesError, match=message):
        sample(COMPILED, regression, Y, **options)


def test_get_samples_serves_pyros_predictive_on_new_data(whole, tmp_path):
    flat = whole.get_samples()
    assert list(flat) == ["slope", "sigma"] and flat["mean"].shape == (1200, 5)
    assert torch.equal(flat["slope"][600:], whole.samples["slope"][1])
    assert torch.equal(whole.get_samples(group_by_chain=True)["sigma"], whole.samples["sigma"])
    torch.save(flat, tmp_path / "draws")
    for copy in (torch.load(tmp_path / "draws"), COMPILED.move(flat)):
        torch.testing.assert_close(dict(copy), dict(flat))
    few = {name: value[:2] for name, value in flat.items()}
    assert Predictive(regression, few)(torch.zeros(7))["mean"].shape == (2, 7)
    with pytest.raises(PplDevicesError, match="group_by_chain"):
        whole.get_samples(100)


def test_summary_is_the_table_of_arviz(whole):
    table = whole.summary(round_to="none")
    assert len(table) == 8 and "r_hat" in table
    assert table.loc["slope[1]", "mean"] == pytest.approx(whole.samples["slope"][..., 1].mean())


def test_asking_for_a_site_that_was_not_kept_names_the_cause():
    run = sample(COMPILED, regression, Y, sites=["sigma"], warmup=20, draws=10)
    with pytest.raises(KeyError, match=r'"slope" was not kept.*sites=\["sigma"\]'):
        run.get_samples()["slope"]
    with pytest.raises(KeyError, match=r'kept only sites=\["sigma"\]'):
        run.summary(var_names=["slope"])
