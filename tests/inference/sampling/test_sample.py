"""The options, results, warnings and errors of `policy.sample`."""

import math
import random

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import (
    AutoLaplaceApproximation,
    AutoNormal,
    init_to_median,
    init_to_sample,
    init_to_value,
)

from ppl_devices import DevicePolicy, PplDevicesError, PplDevicesWarning, to_arviz
from tests.inference.sampling.support import (
    COMPILED,
    TRACED,
    Y,
    assert_moments,
    assert_same_draws,
    normal_mean,
    regression,
    sample,
    short_runs,
)

pytestmark = short_runs
BRIEF = {"warmup": 12, "draws": 6, "chains": 2, "max_depth": 3}


@pytest.fixture(scope="module")
def run():
    return sample(COMPILED, regression, Y, chains=3, warmup=300, draws=400, target_accept=0.9)


def test_samples_and_statistics_mean_what_they_say(run):
    samples, stats = run.samples, run.stats
    assert {name: value.shape[2:] for name, value in samples.items()} == {
        "slope": (2,),
        "sigma": (),
        "mean": (5,),
    }
    assert {value.shape for value in stats.values()} == {(3, 400)}
    slope, sigma = samples["slope"], samples["sigma"]
    torch.testing.assert_close(samples["mean"], slope[..., :1] + slope[..., 1:] * torch.arange(5))
    lp = (
        dist.Normal(0.0, 1.0).log_prob(slope).sum(-1)
        + dist.Normal(0.0, 0.3).log_prob(sigma.log())
        + dist.Normal(samples["mean"], sigma[..., None]).log_prob(Y).sum(-1)
    )
    torch.testing.assert_close(stats["lp"], lp, rtol=1e-6, atol=1e-6)
    assert (stats["energy"] + stats["lp"]).mean() == pytest.approx(1.5, abs=0.15)
    assert (stats["n_steps"] < 2 ** stats["tree_depth"]).all()
    assert (stats["n_steps"] >= 2 ** (stats["tree_depth"] - 1)).all()
    assert (stats["step_size"] == stats["step_size"][:, :1]).all()
    assert stats["acceptance_rate"].mean() == pytest.approx(0.92, abs=0.04)
    assert stats["diverging"].dtype is torch.bool


def test_to_arviz_gives_every_group(run):
    import arviz as az

    data = to_arviz(run, posterior_predictive=True, prior=10)
    assert data.posterior["mean"].dims == ("chain", "draw", "row")
    assert set(data.sample_stats.data_vars) == set(run.stats)
    expected = dist.Normal(run.samples["mean"], run.samples["sigma"][..., None]).log_prob(Y)
    np.testing.assert_allclose(data.log_likelihood["y"], expected, rtol=1e-6)
    np.testing.assert_array_equal(data.observed_data["y"], Y)
    assert data.posterior_predictive["y"].shape == (3, 400, 5)
    assert data.prior["sigma"].shape == (1, 10)
    assert len(az.summary(data, var_names=["slope"])) == 2


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["compiled", "device"])
def test_a_seed_fixes_the_draws_and_global_state_is_untouched(engine, policy):
    policy = COMPILED if engine == "compiled" else policy
    before = (torch.get_rng_state(), random.getstate(), np.random.get_state()[1].copy())
    first = sample(policy, regression, Y, **BRIEF)
    unseeded = [sample(policy, regression, Y, seed=None, **BRIEF) for _ in range(2)]
    assert torch.equal(before[0], torch.get_rng_state()) and before[1] == random.getstate()
    assert (before[2] == np.random.get_state()[1]).all()
    assert torch.get_default_dtype() is torch.float32 and not list(pyro.get_param_store())

    torch.manual_seed(99)
    assert_same_draws(first, sample(policy, regression, Y, **BRIEF))
    ends = torch.cat([run.samples["sigma"][:, -1] for run in (first, *unseeded)])
    assert len(ends.unique()) == 6


@pytest.mark.slow
@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.device("meta")]
)
def test_the_callers_modes_change_nothing(mode):
    expected = sample(COMPILED, regression, Y, **BRIEF)
    with mode():
        found = sample(COMPILED, regression, Y, **BRIEF)
    assert_same_draws(found, expected)


@pytest.mark.parametrize("form", [torch.clone, torch.Tensor.to_sparse_csr])
def test_data_may_come_from_inference_mode(form):
    def model(x):
        beta = pyro.sample("beta", dist.Normal(0.0, 1.0).expand([5]).to_event(1))
        pyro.sample("y", dist.Normal(x @ beta, 1.0).to_event(1), obs=Y)

    with torch.inference_mode():
        x = form(Y.diag().double())
    best = COMPILED.find_map(model, (x,), progress=False)
    torch.testing.assert_close(best.values["beta"], (Y**2 / (1 + Y**2)).double())
    expected = sample(COMPILED, model, form(Y.diag().double()), **BRIEF)
    assert_same_draws(sample(COMPILED, model, x, **BRIEF), expected)


def two_modes():
    """A chain stays near 0 or 60, whichever it starts by."""
    x = pyro.sample("x", dist.Normal(60.0, 20.0))
    pyro.factor("wells", torch.logaddexp(-(x**2), -((x - 60) ** 2)))


def fitted_guide(kind=AutoNormal):
    guide = kind(two_modes, init_loc_fn=init_to_value(values={"x": torch.tensor(60.0)}))
    guide()
    return guide


@pytest.mark.parametrize(
    "make_init",
    [
        lambda: {"x": 60.0},
        lambda: TRACED.find_map(lambda: pyro.sample("x", dist.Normal(60.0, 1.0)), progress=False),
        fitted_guide,
        lambda: fitted_guide(AutoLaplaceApproximation),
        lambda: init_to_value(values={"x": torch.tensor(60.0)}),
        lambda: init_to_median,
    ],
)
def test_chains_start_near_init_and_apart(make_init, monkeypatch):
    from ppl_devices.inference.sampling import sample as _sample

    starts, start_chains = [], _sample.start_chains

    def noting(density, points, keys):
        starts.append(points)
        return start_chains(density, points, keys)

    monkeypatch.setattr(_sample, "start_chains", noting)
    run = sample(COMPILED, two_modes, init=make_init(), warmup=100, draws=50)
    assert len(starts[0].unique()) == 4
    assert (run.samples["x"] - 60).abs().max() < 5


def test_chains_in_different_modes_are_warned_of():
    def model():
        x = pyro.sample("x", dist.Normal(0.0, 30.0))
        pyro.factor("wells", -((x.abs() - 30) ** 2))

    with pytest.warns(PplDevicesWarning, match='R-hat is above 1.05 for "x"'):
        sample(COMPILED, model, init=init_to_sample, chains=8, warmup=100, draws=100)


def test_trees_at_the_depth_limit_are_warned_of():
    with pytest.warns(PplDevicesWarning, match="maximum tree depth.*from 1"):
        run = sample(COMPILED, regression, Y, max_depth=1, warmup=50, draws=50)
    assert (run.stats["n_steps"] == 1).all()


def test_the_progress_bar_shows_divergences_and_step_size(capsys):
    sample(COMPILED, regression, Y, **BRIEF)
    assert capsys.readouterr().err == ""
    sample(COMPILED, regression, Y, **BRIEF, progress=True)
    shown = capsys.readouterr().err
    assert "18/18" in shown and "divergences, step size" in shown


def test_a_start_is_found_where_most_points_have_no_density():
    def model():
        x = pyro.sample("x", dist.Normal(0.0, 1.0))
        pyro.factor("edge", (x - 1.5).log())

    assert sample(COMPILED, model, chains=16, warmup=50, draws=20).samples["x"].min() > 1.5


def log_binomial(y):
    """Its density is finite for any `log_risk`, but only a negative one gives a probability."""
    log_risk = pyro.sample("log_risk", dist.Normal(0.0, 1.0))
    pyro.sample("y", dist.Bernoulli(log_risk.exp()).expand([len(y)]).to_event(1), obs=y)


def test_a_start_with_an_invalid_parameter_is_passed_over():
    y, grid = torch.tensor([1.0, 0, 0, 0, 1, 0]), torch.linspace(-8, 0, 4000).double()
    weights = (2 * grid + 4 * (-grid.exp()).log1p() - grid**2 / 2).softmax(0)
    mean = float(weights @ grid)
    starts = iter([0.5, 1.5, -1.0])
    run = sample(COMPILED, log_binomial, y, init=lambda site: next(starts, -1.0), warmup=200)
    assert_moments(run.samples["log_risk"], mean, float(weights @ (grid - mean) ** 2) ** 0.5)


def test_draws_at_which_the_model_is_invalid_are_warned_of():
    with pytest.warns(PplDevicesWarning, match="probably wrong.*parameter probs"):
        sample(COMPILED, log_binomial, torch.ones(30), init={"log_risk": -1}, warmup=50, draws=5)


def test_a_few_draws_outside_a_support_that_only_a_factor_knows_are_warned_of():
    def model():
        x = pyro.sample("x", dist.Normal(0.0, 1.0))
        pyro.factor("y", dist.Exponential(1.0).log_prob(2.5 - x))

    with pytest.warns(PplDevicesWarning, match="probably wrong.*within the support"):
        sample(COMPILED, model, warmup=50, draws=100)


def impossible():
    x = pyro.sample("x", dist.Normal(0.0, 1.0))
    pyro.factor("never", x - math.inf)


def observing(fn, value):
    def model():
        pyro.sample("data", fn(pyro.sample("x", dist.LogNormal(0.0, 1.0))), obs=value)

    return model


def subsampled():
    mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", 5, subsample_size=2) as rows:
        pyro.sample("y", dist.Normal(mu, 1.0), obs=Y[rows])


@pytest.mark.slow
@pytest.mark.parametrize("validating", [True, False])
@pytest.mark.parametrize(
    ("model", "message"),
    [
        (impossible, '"never"'),
        (observing(lambda x: dist.Normal(x, 1.0), torch.tensor(math.nan)), '"data"'),
        (observing(dist.Exponential, torch.tensor(-1.0)), '"data"'),
        (observing(dist.Poisson, torch.tensor(1.5)), '"data"'),
        (observing(lambda x: dist.Bernoulli(logits=x), torch.tensor(2.0)), '"data"'),
        (lambda: pyro.sample("y", dist.Normal(0.0, 1.0), obs=Y[0]), "no continuous latent site"),
        (lambda: pyro.sample("count", dist.Poisson(3.0)), '"count".*cannot be enumerated'),
        (subsampled, '"rows".*subsample_size'),
    ],
)
def test_a_model_that_cannot_be_sampled_is_named(model, message, validating):
    with pyro.validation_enabled(validating), pytest.raises(PplDevicesError, match=message):
        sample(TRACED, model, **BRIEF)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"draws": 0}, "draws must be at least 1"),
        ({"warmup": -1}, "warmup"),
        ({"chains": 2.5}, "chains must be a whole number"),
        ({"seed": -1}, "seed"),
        ({"max_depth": 40}, "max_depth"),
        ({"target_accept": 1}, "target_accept"),
        ({"init": {"nu": 1.0}}, '"nu"'),
        ({"init": {"mu": math.nan}}, '"mu"'),
        ({"init": 3}, "init must be"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(PplDevicesError, match=message):
        sample(TRACED, normal_mean, Y, **options)


def test_half_precision_is_refused():
    with pytest.raises(PplDevicesError, match="float16"):
        sample(DevicePolicy("cpu", torch.float16), normal_mean, Y)


def test_nan_in_a_covariate_names_the_site_that_it_reaches(policy):
    def model(x):
        slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
        pyro.sample("response", dist.Normal(slope * x, 1.0).to_event(1), obs=torch.zeros(2))

    with pytest.raises(PplDevicesError, match='because of "response"'):
        policy.sample(model, (torch.tensor([1.0, torch.nan]),), progress=False)
