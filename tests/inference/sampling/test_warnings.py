"""The diagnostics against ArviZ's, and the warnings on draws whose faults are known."""

import warnings

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from ppl_devices import SampleResult
from ppl_devices.inference.sampling._diagnostics import Ranked, bfmi, f_tail, suspects
from ppl_devices.inference.sampling._warnings import warn_of_trouble
from ppl_devices.nuts.schedule import Settings
from ppl_devices.results.sample import SampleState
from tests.inference.sampling.support import COMPILED, sample


def chains_of(chains, draws, *shape, memory=0.0):
    """Stationary standard normal chains, with the correlation `memory` from draw to draw."""
    x = torch.randn(chains, draws, *shape, dtype=torch.float64)
    for n in range(1, draws if memory else 0):
        x[:, n] = memory * x[:, n - 1] + (1 - memory**2) ** 0.5 * x[:, n]
    return x


def said_by(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    return "\n".join(str(each.message) for each in caught)


def said_of(samples, groups=0, latent=None, **stats):
    """The warnings about a run with these draws, whose other statistics are sound."""
    chains, draws = next(iter(samples.values())).shape[:2]
    never = torch.zeros(chains, draws, dtype=torch.bool)
    sound = {"lp": chains_of(chains, draws), "energy": chains_of(chains, draws)}
    sound |= {"diverging": never, "reached_max_treedepth": never, "acceptance_rate": never + 0.8}
    state = SampleState(
        chains=None,
        settings=Settings(warmup=5, target_accept=0.8, max_depth=10),
        shapes=dict.fromkeys(latent or samples),
        sites=latent and tuple(samples),
        groups=torch.arange(chains) * groups // chains if groups else None,
    )
    run = SampleResult(samples=samples, stats=sound | stats, state=state, engine=None)
    return said_by(lambda: warn_of_trouble(run))


@settings(max_examples=20)
@example(3, 66, 0.0, 3)
@given(st.integers(2, 5), st.integers(40, 120), st.floats(-0.6, 0.98), st.integers(0, 99))
def test_the_figures_are_those_of_arviz(chains, draws, memory, seed):
    import arviz as az

    torch.manual_seed(seed)
    scale = torch.rand(chains, 1, 1) + 0.3
    x = (chains_of(chains, draws, 2, memory=memory) * scale).exp().numpy().transpose(2, 0, 1)
    x[1, :, 1::3] = x[1, :, :-1:3]  # Rejections give ties.
    ranked = Ranked(x)
    for n, each in enumerate(x):
        assert ranked.r_hat()[n] == pytest.approx(float(az.rhat(each)))
        if np.isin(np.quantile(each, [0.05, 0.95]), each).any():
            continue  # ArviZ's quantile can round to either side of a draw that lies on it.
        tail = az.ess(each, method="tail", prob=(0.05, 0.95))
        assert ranked.ess()[n] == pytest.approx(min(az.ess(each, method="bulk"), tail))


def test_e_bfmi_is_that_of_arviz():
    import arviz as az

    energy = chains_of(3, 50, memory=0.7).numpy()
    np.testing.assert_allclose(bfmi(energy), az.bfmi(energy), rtol=0.03)  # Versions differ in ddof.


@pytest.mark.parametrize("draws", [1, 11])
def test_nested_r_hat_is_the_papers_and_its_test_an_analysis_of_variance(draws):
    from scipy.stats import f_oneway

    groups = np.arange(48) // 6
    ranked = Ranked(chains_of(48, draws).numpy()[None] + groups[:, None] / 4)
    expected = []
    for scores in (ranked.bulk[0], ranked.folded[0]):
        x = scores.reshape(-1, 8, 6, scores.shape[1])  # (half, group, chain, draw)
        within = x.mean(3).var((0, 2), ddof=1).mean() + (draws > 1 and x.var(3, ddof=1).mean())
        r_hat = (1 + x.mean((0, 2, 3)).var(ddof=1) / within) ** 0.5
        expected.append([r_hat, f_oneway(*x.mean((0, 3))).statistic])
    np.testing.assert_allclose(np.ravel(ranked.nested_r_hat(groups)), np.max(expected, 0))


@pytest.mark.parametrize("degrees", [(15, 16), (7, 32), (15, 1008)])
def test_the_tail_of_f_is_never_understated_by_much(degrees):
    from scipy.stats import f

    chances = np.array([1e-2, 1e-4, 1e-6])
    ratios = f_tail(f.isf(chances, *degrees), *degrees) / chances
    assert ((ratios > 0.9) & (ratios < 5)).all()


@pytest.mark.parametrize("fault", ["shifted", "narrow", "slow"])
def test_one_bad_element_of_a_large_run_is_found(fault):
    big = chains_of(4, 200, 1000)
    if fault == "slow":
        big[..., 777] = chains_of(4, 200, memory=0.9)
    else:
        big[0, :, 777] = big[0, :, 777] + 3 if fault == "shifted" else big[0, :, 777] / 100
    sites = {"constant": torch.zeros(4, 200), "big": big}
    with np.errstate(all="ignore"):
        names, values = suspects(sites)
    assert len(names) < 1000 and (values == big[..., 777].numpy()).all((1, 2)).any()
    assert f'{"below 400" if fault == "slow" else "above 1.05"} for "big" (' in said_of(sites)


@pytest.mark.parametrize(
    ("chains", "draws", "groups", "memory"),
    [
        (4, 1000, 0, 0.3),
        (256, 10, 16, 0.6),
        (256, 10, 0, 0.3),
        (1024, 1, 16, 0),
        (64, 30, 16, 0.2),
        (128, 100, 8, 0.8),
    ],
)
def test_sound_draws_give_no_warning(chains, draws, groups, memory):
    for _ in range(3):
        x = chains_of(chains, draws, 12, memory=memory)
        lp = -x.square().sum(2) / 2
        assert not said_of({"x": x, "skewed": x.exp(), "constant": 0 * x}, groups, lp=lp)


@pytest.mark.parametrize("draws", [1, 10])
def test_many_short_chains_that_remember_their_start_are_warned_of(draws):
    start = torch.randn(16).repeat_interleave(16)[:, None]
    said = said_of({"x": chains_of(256, draws) + 0.7 * start, "y": chains_of(256, draws)}, 16)
    assert 'Nested R-hat is above 1.01 for "x" (' in said


def test_many_short_chains_that_each_remember_their_own_start_are_warned_of():
    assert "not converged" in said_of({"x": chains_of(256, 10) + chains_of(256, 1)})


@pytest.mark.parametrize("draws", [10, 200])
def test_modes_that_cut_across_the_groups_are_warned_of(draws):
    modes = 12.0 * (torch.arange(256)[:, None] % 2)
    assert "not converged" in said_of({"x": chains_of(256, draws) + modes}, 16)


def test_what_was_kept_stands_in_for_the_latent_sites():
    apart = chains_of(4, 200) + torch.arange(4)[:, None]
    assert 'above 1.05 for "total"' in said_of({"total": apart}, latent=["x"])
    assert 'above 1.05 for "lp"' in said_of({"total": chains_of(4, 200)}, latent=["x"], lp=apart)


def test_a_transient_is_warned_of():
    x, lp = {"x": chains_of(4, 1000)}, chains_of(4, 1000)
    lp[2, :3] -= torch.tensor([1e4, 300, 20])
    assert "1 of 4 chains began far" in (said := said_of(x, lp=lp)) and "warmup from 5" in said
    drifting = chains_of(256, 10) + torch.arange(10) / 5
    assert "drift together" in said_of({"x": chains_of(256, 10)}, 16, lp=drifting)


def test_slow_energy_is_warned_of():
    said = said_of({"x": chains_of(4, 500)}, energy=chains_of(4, 500, memory=0.95))
    assert "E-BFMI is below 0.3 in 4 of 4 chains" in said


def test_remedies_fit_the_fault():
    sites = {"theta": chains_of(4, 500, 50), "tau": chains_of(4, 500).exp()}
    assert 'where "tau" is small' in said_of(sites, diverging=sites["tau"] < 0.1)
    said = said_of(sites, diverging=torch.rand(4, 500) < 0.02)
    assert "Raise target_accept from 0.8" in said and "where" not in said and "float" not in said
    said = said_of(sites, diverging=sites["tau"] > 8, lp=torch.randn(4, 500))
    assert '"tau" is large' in said and "float32" in said

    lp = chains_of(4, 500)
    assert "lp" not in said_of({"theta": sites["theta"]}, latent=["tau"], lp=lp, diverging=lp > 2)

    is_stuck = (torch.arange(4) == 1)[:, None].expand(4, 500)
    said = said_of(sites, diverging=is_stuck, acceptance_rate=0.8 * ~is_stuck)
    assert "1 of 4 chains rejected" in said and "init=" in said and "target_accept" not in said


def eight_schools(is_centred):
    y = torch.tensor([28.0, 8, -3, 7, -1, 1, 18, 12])
    sigma = torch.tensor([15.0, 10, 16, 11, 9, 11, 10, 18])
    mu, tau = pyro.sample("mu", dist.Normal(0.0, 5.0)), pyro.sample("tau", dist.HalfCauchy(5.0))
    with pyro.plate("school", 8):
        z = pyro.sample("z", dist.Normal(mu, tau) if is_centred else dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(z if is_centred else mu + tau * z, sigma), obs=y)


@pytest.mark.slow
def test_the_scale_of_a_funnel_is_named():
    assert '"tau" is small' in said_by(
        lambda: sample(COMPILED, eight_schools, True, target_accept=0.6)
    )


@pytest.mark.slow
def test_many_short_chains_are_judged_by_their_groups_also_when_they_go_on():
    runs = []

    def run(**options):
        runs.append(sample(COMPILED, eight_schools, False, draws=10, **options))

    assert "not converged" not in said_by(lambda: run(chains=256, warmup=200))
    assert "not converged" not in said_by(lambda: run(chains=128, warmup=60, init=runs[0]))
    assert runs[1].state.groups.bincount().tolist() == [8] * 16


@pytest.mark.slow
def test_groups_that_find_two_modes_are_warned_of():
    def model():
        x = pyro.sample("x", dist.Normal(0.0, 30.0))
        pyro.factor("wells", -((x.abs() - 30) ** 2))

    said = said_by(lambda: sample(COMPILED, model, chains=64, warmup=100, draws=4))
    assert "Nested R-hat" in said


def test_draws_at_which_the_model_failed_are_counted():
    x = chains_of(4, 300, 2)
    x[1, 5:8] = torch.nan
    assert "3 draws are NaN" in said_of({"x": x})
