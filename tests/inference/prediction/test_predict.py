import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import NUTS, SVI, Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from pyro.infer.reparam import LocScaleReparam
from pyro.optim import Adam

from ppl_devices import DevicePolicy, PplDevicesError, PplDevicesWarning, to_arviz
from problems.posteriors import load
from tests.export.support import (
    assert_close,
    randn,
    regression,
    regression_data,
    regression_draws,
    run,
)

CPU_POLICY = DevicePolicy("cpu")


def grouped(x, y=None):
    mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
    with pyro.plate("row", len(x)):
        z = pyro.sample("z", dist.Normal(mu, 1.0))
        pyro.sample("y", dist.Normal(z + x, 0.1), obs=y)


def stepped(model, *args, guide=None):
    svi = SVI(model, guide or AutoNormal(model), Adam({}), Trace_ELBO())
    svi.step(*args)
    return svi


SOURCES = {
    "mcmc": lambda model, *args: run(model, *args, num_chains=2, draws=4, warmup=2),
    "dict": lambda model, *args: run(model, *args, draws=8, warmup=2).get_samples(),
    "svi": stepped,
    "map": lambda model, *args: CPU_POLICY.find_map(model, args, progress=False),
}


@pytest.mark.parametrize("rows", [1, 3, 400])
@pytest.mark.parametrize("data", ["none", "placeholder", "left over"])
def test_new_rows_get_the_regressions_predictions(rows, data, policy):
    draws, x = regression_draws(1, 400), randn(rows, 3)
    y = {"none": None, "placeholder": torch.full((rows,), torch.nan), "left over": randn(6)}[data]
    found = policy.predict(regression, {**draws, "mean": randn(1, 400, 6)}, (x, y), seed=0)

    assert list(found) == ["mean", "y"]
    assert found["y"].is_cpu
    assert_close(found["mean"], draws["beta"] @ x.T)
    noise = (found["y"] - found["mean"]) / draws["sigma"][..., None]
    assert abs(noise.mean()) < 4 / noise.numel() ** 0.5
    assert abs(noise.std() - 1) < 3 / noise.numel() ** 0.5


@pytest.mark.parametrize(
    ("kind", "shape"), [("mcmc", (2, 4)), ("dict", (1, 8)), ("svi", (1, 1000)), ("map", (1, 1))]
)
def test_every_source_predicts_at_its_own_draws(kind, shape, policy):
    source, x = SOURCES[kind](regression, *regression_data()), randn(9, 3)
    found = policy.predict(regression, source, (x,), sites=["beta", "mean", "y"], seed=0)

    assert found["y"].shape == (*shape, 9)
    assert_close(found["mean"], found["beta"] @ x.T)
    own = {
        "mcmc": lambda: source.get_samples(group_by_chain=True)["beta"],
        "dict": lambda: source["beta"][None],
        "svi": lambda: source.guide.median()["beta"].expand(1, 1000, 3),
        "map": lambda: source.values["beta"][None, None],
    }[kind]()
    assert_close(found["beta"], own, 0.6 if kind == "svi" else 1e-12)


@pytest.mark.slow
@pytest.mark.parametrize(("fitted", "sizes"), [(4, (1, 3, 8, 99)), (1, (4, 8))])
@pytest.mark.parametrize("kind", SOURCES)
def test_a_latent_that_no_longer_fits_is_named(kind, fitted, sizes, policy):
    source = SOURCES[kind](grouped, torch.zeros(fitted), torch.ones(fitted))
    for rows in sizes:
        with pytest.raises(PplDevicesError, match=rf'site "z" has shape \({rows},\)'):
            policy.predict(grouped, source, (torch.zeros(rows),))

    found = policy.predict(grouped, source, (torch.zeros(99),), redraw="z", sites=["mu", "z"])
    assert abs((found["z"] - found["mu"][..., None]).std() - 1) < 0.4


def test_sizes_that_only_look_right_are_refused():
    def grid(rows, columns):
        with pyro.plate("row", rows, dim=-2), pyro.plate("column", columns, dim=-1):
            pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(0.0, 1.0)), 1.0))

    for draws, args in [(randn(9, 3, 1), (1, 3)), (randn(9, 2, 3), (3, 2)), (randn(9, 4), (1, 1))]:
        with pytest.raises(ValueError, match='site "z"'):
            CPU_POLICY.predict(grid, {"z": draws}, args)


def test_an_export_with_arguments_of_another_size_is_refused_too():
    mcmc = SOURCES["mcmc"](grouped, torch.zeros(1), torch.ones(1))
    with pytest.raises(ValueError, match='site "z"'):
        to_arviz(mcmc, args=(torch.zeros(3), torch.ones(3)))


def test_arguments_that_the_run_holds_are_not_mixed_in():
    def model(x, y=None, shift=0.0):
        pyro.deterministic("shift", torch.tensor(shift))
        regression(x, y)

    x, y = regression_data()
    mcmc = run(model, x, y, draws=2, warmup=2)
    mcmc.run(x, y=y, shift=5.0)
    assert not CPU_POLICY.predict(model, mcmc, (x,))["shift"].any()


def test_the_prior_has_every_site_and_the_right_moments(policy):
    found = policy.predict(grouped, None, (torch.ones(2), torch.zeros(2)), draws=4000, seed=0)

    assert list(found) == ["mu", "z", "y"]
    assert_close(found["y"][0].mean(0), [1.0, 1.0], 0.06)
    assert_close(found["y"][0].T.cov(), [[2.01, 1.0], [1.0, 2.01]], 0.08)


def test_a_flat_prior_is_named_unless_it_has_draws():
    def masked():
        pyro.sample("y", dist.Normal(pyro.sample("beta", dist.Normal(0.0, 1.0).mask(False)), 1.0))

    model, args, _ = load("kid_score")
    for call in [(model, None, args), (model, {"sigma": torch.ones(3)}, args), (masked, None)]:
        with pytest.raises(ValueError, match=r'"beta".*flat prior'):
            CPU_POLICY.predict(*call)
    found = CPU_POLICY.predict(model, {"sigma": torch.ones(3), "beta": randn(3, 2)}, args)
    assert found["score"].shape == (1, 3, len(args[0]))


def test_factors_are_skipped_and_masks_and_scales_change_nothing(policy):
    def model(y):
        mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
        pyro.factor("pull", -100 * mu**2)
        with pyro.plate("row", 2), poutine.mask(mask=y.isfinite()), poutine.scale(scale=9.0):
            pyro.sample("y", dist.Normal(mu, 1.0), obs=y)

    y = torch.tensor([torch.nan, 0.0])
    found = policy.predict(model, {"mu": torch.full((2000,), 5.0)}, (y,), seed=0)
    assert list(found) == ["y"]
    assert_close(torch.stack(torch.std_mean(found["y"][0], 0)), [[1.0, 1.0], [5.0, 5.0]], 0.04)
    with pytest.warns(PplDevicesWarning, match='ignore the factor "pull"'):
        policy.predict(model, None, (y,))


def test_obs_mask_draws_the_observed_part_afresh_and_keeps_the_imputed_part(policy):
    def model():
        mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
        with pyro.plate("row", 2):
            seen = torch.tensor([True, False])
            pyro.sample("y", dist.Normal(mu, 1e-9), obs=torch.zeros(2), obs_mask=seen)

    draws = {"mu": randn(5), "y_unobserved": randn(5, 2)}
    expected = torch.stack([draws["mu"], draws["y_unobserved"][:, 1]], -1)
    assert_close(policy.predict(model, draws)["y"][0], expected)


def test_a_subsampled_plate_is_predicted_whole_and_in_order(policy):
    def model(x, y=None):
        slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
        with pyro.plate("row", len(x), subsample_size=3) as rows:
            pyro.sample("y", dist.Normal(slope * x[rows], 1e-9), obs=y if y is None else y[rows])

    slope, x = randn(5), randn(11)
    assert_close(policy.predict(model, {"slope": slope}, (x,))["y"][0], slope[:, None] * x)


@pytest.mark.parametrize("rows", [1, 4])
def test_a_model_of_one_minibatch_predicts_that_batch(rows, policy):
    def model(x):
        slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
        with pyro.plate("row", 100, subsample_size=len(x)):
            pyro.sample("y", dist.Normal(slope * x, 1e-9))

    slope, x = randn(5), randn(rows)
    assert_close(policy.predict(model, {"slope": slope}, (x,))["y"][0], slope[:, None] * x)


def test_a_local_discrete_site_is_drawn_afresh_for_new_rows(policy):
    def mixture(rows, y=None):
        weight = pyro.sample("weight", dist.Beta(1.0, 1.0))
        with pyro.plate("row", rows):
            k = pyro.sample("k", dist.Bernoulli(weight), infer={"enumerate": "parallel"})
            pyro.sample("y", dist.Normal(10 * k, 0.1), obs=y)

    mcmc = run(mixture, 3, torch.tensor([0.0, 10.0, 10.0]), draws=4)
    for source in (mcmc, mcmc.get_samples()):
        found = policy.predict(mixture, source, (4000,), seed=0)
        assert_close(found["k"][0].mean(1), mcmc.get_samples()["weight"], 0.03)
        assert (found["y"] - 10 * found["k"]).abs().max() < 0.6


def switching(rows, y=None, groups=2):
    mu = pyro.sample("mu", dist.Normal(0.0, 0.1))
    with pyro.plate("group", groups, dim=-2):
        k = pyro.sample("k", dist.Bernoulli(0.5), infer={"enumerate": "parallel"})
        with pyro.plate("row", rows, dim=-1):
            pyro.sample("y", dist.Normal(mu + 10 * k, 1.0), obs=y)


def test_a_shared_discrete_site_is_inferred_from_the_fitted_data(policy):
    mcmc = run(switching, 3, torch.tensor([[10.0] * 3, [0.0] * 3]), draws=10)
    for y in (None, torch.zeros(2, 50)):
        found = policy.predict(switching, mcmc, (50, y), seed=0)
        assert_close(found["y"][0].mean((0, 2)) - torch.tensor([10.0, 0.0]), [0.0, 0.0], 0.3)

    with pytest.raises(ValueError, match='site "k"'):
        policy.predict(switching, mcmc, (5, None, 7))
    assert 0.2 < policy.predict(switching, mcmc, (5, None, 7), redraw="k", seed=0)["k"].mean() < 0.8
    with pytest.warns(PplDevicesWarning, match='"k" has no draws'):
        policy.predict(switching, mcmc.get_samples(), (5,), seed=0)


def test_a_markov_chain_is_continued_or_started_anew():
    def chain(steps, y=()):
        mu, state = pyro.sample("mu", dist.Normal(0.0, 0.1)), 0
        for t in pyro.markov(range(steps)):
            stay = dist.Categorical(torch.tensor([[0.9, 0.1], [0.1, 0.9]])[state])
            state = pyro.sample(f"s_{t}", stay, infer={"enumerate": "parallel"})
            pyro.sample(f"y_{t}", dist.Normal(mu + 10 * state, 1.0), obs=y[t] if len(y) else None)

    mcmc = run(chain, 2, torch.tensor([10.0, 10.0]), draws=40, warmup=2)
    forecast = CPU_POLICY.predict(chain, mcmc, (3,), sites="s_*", seed=0)
    assert list(forecast) == ["s_0", "s_1", "s_2"]
    assert forecast["s_1"].all()
    assert forecast["s_2"].sum() > 28
    assert CPU_POLICY.predict(chain, mcmc, (3,), redraw="s_*", seed=0)["s_2"].sum() < 20


def test_counts_with_their_own_totals_are_predicted(policy):
    def model(trials):
        p = pyro.sample("p", dist.Beta(1.0, 1.0))
        with pyro.plate("row", 2):
            pyro.sample("hits", dist.Binomial(trials, p))

    p, trials = torch.rand(5, dtype=torch.float64), torch.tensor([1e11, 1e12], dtype=torch.float64)
    hits = policy.predict(model, {"p": p}, (trials,), seed=0)["hits"][0]
    assert_close(hits / trials, p[:, None].expand(5, 2), 1e-4)


def test_a_site_that_the_run_did_not_keep_is_reported():
    x, y = regression_data()
    mcmc = run(regression, x, y, kernel=NUTS(regression, max_tree_depth=2), save_params=["beta"])
    with pytest.warns(PplDevicesWarning, match='no draws of "sigma"'):
        CPU_POLICY.predict(regression, mcmc, (x,))


def test_a_lost_reparameterisation_is_reported():
    draws = {"mu": randn(5), "z_decentered": randn(5, 3)}
    with pytest.warns(PplDevicesWarning, match=r'"z_decentered", while "z"'):
        CPU_POLICY.predict(grouped, draws, (randn(3),))
    model = poutine.reparam(grouped, {"z": LocScaleReparam(0.0)})
    found = CPU_POLICY.predict(model, draws, (randn(3),))
    assert_close(found["z"][0], draws["mu"][:, None] + draws["z_decentered"])


def test_a_reparameterised_observation_is_never_handed_back_as_a_draw():
    model = poutine.reparam(regression, {"y": LocScaleReparam(0.0)})
    draws, (x, y) = regression_draws(5), regression_data()
    with pytest.raises(ValueError, match=r'"y" is reparameterised'):
        CPU_POLICY.predict(model, draws, (x, y))
    with pytest.raises(ValueError, match=r'"y" is reparameterised'):
        CPU_POLICY.predict(model, None, (x, y))
    assert CPU_POLICY.predict(model, draws, (x,))["y"].unique().numel() == 30


def test_an_amortised_guide_reads_the_new_arguments(policy):
    def guide(x, y=None):
        pyro.sample("mu", dist.Normal(pyro.param("loc", torch.zeros(())), 1.0))
        with pyro.plate("row", len(x)):
            pyro.sample("z", dist.Normal(2 * x, 1e-9))

    svi, x = stepped(grouped, randn(3), randn(3), guide=guide), randn(7)
    found = policy.predict(grouped, svi, (x,), sites="z", draws=2)
    assert_close(found["z"], 2 * x.expand(1, 2, 7))


def test_a_point_uses_its_own_parameters_and_can_be_repeated(policy):
    def model(y=None):
        with pyro.plate("row", 2):
            pyro.sample("y", dist.Normal(pyro.param("loc", torch.zeros(())), 1.0), obs=y)

    best = CPU_POLICY.find_map(model, (torch.tensor([6.0, 8.0]),), progress=False)
    pyro.clear_param_store()
    y = policy.predict(model, best, draws=4000, seed=0)["y"]
    assert y.shape == (1, 4000, 2)
    assert_close([y.mean() - 7, y.std()], [0.0, 1.0], 0.05)
    assert not pyro.get_param_store().keys()


def test_draws_thins_each_chain_evenly():
    draws = regression_draws(2, 8)
    found = CPU_POLICY.predict(regression, draws, regression_data(), sites="sigma", draws=4)
    assert torch.equal(found["sigma"], draws["sigma"][:, ::2])


def test_the_padded_output_of_predictive_can_be_passed():
    x = randn(3)
    draws = Predictive(grouped, num_samples=3, parallel=True)(x)
    found = CPU_POLICY.predict(grouped, draws, (x, x), seed=0)
    assert (found["y"][0] - draws["z"] - x).abs().max() < 0.5


@pytest.mark.parametrize("home", ["cpu", "device"])
def test_the_model_runs_where_the_policy_says(home, policy, device):
    scale, seen = torch.ones(3), []

    def model(x):
        beta = pyro.sample("beta", dist.Normal(torch.zeros(3), 1.0).to_event(1))
        mean = x @ (beta * scale)
        seen.append((mean.device, mean.dtype))
        return mean

    here, there = (device, "cpu") if home == "device" else ("cpu", device)
    beta, x = randn(5, 3), torch.randn(4, 3)
    for dtype in (None, torch.float32):
        runner = DevicePolicy(here, dtype)
        wrapped = DevicePolicy(there).wrap(model)
        for each in (model, wrapped):
            found = runner.predict(each, {"beta": beta.to(there)}, (x.to(there),), sites="_RETURN")
            assert seen[-1] == (runner.device, dtype or torch.float64)
            assert_close(found["_RETURN"][0], beta @ x.double().T, 1e-5)


def test_a_model_that_cannot_be_batched_is_followed_draw_by_draw(policy):
    def model():
        mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(5.0 if mu > 0 else -5.0, 1.0))

    mu = randn(50)
    y = policy.predict(model, {"mu": mu}, seed=0)["y"][0]
    assert torch.equal(y.sign().double(), mu.sign())
    assert len(y.unique()) == 50


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sites": ["yy"]}, r'"yy".*"y"'),
        ({"sites": []}, "nothing to predict"),
        ({"sites": 3}, "list of site names"),
        ({"redraw": "mean"}, '"mean"'),
        ({"reduce": "median"}, "quantile"),
        ({"reduce": [95]}, "found 95"),
        ({"reduce": []}, "reduce takes"),
        ({"draws": 6}, "more than the 5"),
        ({"draws": 0}, "from 1"),
        ({"seed": 1.5}, "whole number"),
        ({"args": randn(6, 3)}, "tuple"),
        ({"args": ()}, "args="),
        ({"posterior": {"b": randn(5)}}, "fixes none"),
        ({"posterior": {}}, "empty"),
        ({"posterior": regression}, "Cannot read draws from a function"),
        ({"model": {}}, "must be a.* Pyro model"),
    ],
)
def test_bad_input_is_explained(options, message):
    call = {"model": regression, "posterior": regression_draws(5), "args": regression_data()}
    with pytest.raises(PplDevicesError, match=message):
        CPU_POLICY.predict(**{**call, **options})
