import arviz as az
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import HMC, MCMC, NUTS
from pyro.infer.mcmc import RandomWalkKernel, StreamingMCMC
from pyro.infer.mcmc.util import initialize_model
from pyro.ops.streaming import StackStats, StatsOfDict
from scipy.stats import halfnorm, norm

from ppl_devices import PplDevicesError, PplDevicesWarning, to_arviz, to_cpu
from tests.export.support import (
    array,
    assert_close,
    groups_of,
    regression,
    regression_data,
    regression_log_likelihood,
    run,
)

pytestmark = pytest.mark.slow


def assert_regression_is_right(result, draws, x, y):
    beta, sigma = array(draws["beta"]), array(draws["sigma"])
    likelihood = regression_log_likelihood(draws, x, y)
    prior = norm.logpdf(beta).sum(-1) + halfnorm.logpdf(sigma)
    assert_close(result.posterior["beta"], beta)
    assert_close(result.posterior["mean"], beta @ array(x).T)
    assert_close(result.log_likelihood["y"], likelihood)
    assert_close(result.sample_stats["lp"], likelihood.sum(-1) + prior + np.log(sigma))
    assert_close(result.observed_data["y"], y)
    assert list(result.constant_data.data_vars) == ["x"]
    assert type(result.constant_data["x"].data) is np.ndarray
    assert_close(result.constant_data["x"], x)


@pytest.mark.parametrize("held", ["on the cpu", "hand-placed", "wrapped", "numpy", "moved back"])
def test_a_matrix_product_model_exports_from_wherever_it_is(held, policy, device):
    x, y = regression_data()
    model, args = {
        "on the cpu": (regression, (x, y)),
        "hand-placed": (regression, (x.to(device), y.to(device))),
        "wrapped": (policy.wrap(regression), (x, y)),
        "numpy": (policy.wrap(regression), (x.numpy(), y.numpy())),
        "moved back": (policy.wrap(regression), (x, y)),
    }[held]
    mcmc = run(model, *args, num_chains=2)
    if held == "moved back":
        to_cpu(mcmc)
    before = mcmc.get_samples()["beta"].device

    assert_regression_is_right(to_arviz(mcmc), mcmc.get_samples(group_by_chain=True), x, y)
    assert mcmc.get_samples()["beta"].device == before


def test_a_run_made_under_a_default_device_exports_outside_it(device):
    def model(y):
        with pyro.plate("row", len(y)):
            z = pyro.sample("z", dist.Normal(torch.zeros(len(y)), 1.0))
            pyro.sample("y", dist.Normal(z, torch.ones(len(y))), obs=y)

    y = torch.randn(3, device=device)
    with torch.device(device):
        mcmc = run(model, y)

    z = array(mcmc.get_samples(group_by_chain=True)["z"])
    assert_close(to_arviz(mcmc).log_likelihood["y"], norm.logpdf(array(y), z), 1e-5)


def test_a_model_under_handlers_keeps_its_argument_names(policy):
    x, y = regression_data()
    mcmc = run(pyro.condition(policy.wrap(regression), {"y": y}), x)
    assert_regression_is_right(to_arviz(mcmc), mcmc.get_samples(group_by_chain=True), x, y)


def test_as_many_draws_as_observations_is_not_mixed_up():
    x, y = regression_data(rows=8)
    mcmc = run(regression, x, y, draws=8)
    assert_regression_is_right(to_arviz(mcmc), mcmc.get_samples(group_by_chain=True), x, y)


def test_divergences_stay_with_their_chain_among_eleven():
    mcmc = run(regression, *regression_data(), num_chains=11, draws=3, warmup=0)
    for chain, diagnostics in enumerate(mcmc._diagnostics):
        diagnostics["divergences"] = [1] if chain == 10 else []

    assert np.argwhere(to_arviz(mcmc).sample_stats["diverging"].values).tolist() == [[10, 1]]


def test_real_divergences_are_marked():
    kernel = NUTS(regression, step_size=3.0, adapt_step_size=False, max_tree_depth=2)
    mcmc = run(regression, *regression_data(), kernel=kernel)
    expected = mcmc.diagnostics()["divergences"]["chain 0"]

    assert expected
    assert np.flatnonzero(to_arviz(mcmc).sample_stats["diverging"]).tolist() == expected


def test_only_statistics_that_pyro_kept_are_given():
    data = regression_data()
    kernel = HMC(regression, step_size=0.25, num_steps=2, adapt_step_size=False)
    stats = to_arviz(run(regression, *data, kernel=kernel)).sample_stats

    assert set(stats.data_vars) == {"diverging", "energy", "lp", "step_size", "n_steps"}
    assert (stats["step_size"] == 0.25).all() and (stats["n_steps"] == 2).all()
    several = to_arviz(run(regression, *data, num_chains=2)).sample_stats
    assert set(several.data_vars) == {"diverging", "energy", "lp"}


def test_a_random_walk_exports():
    x, y = regression_data()
    mcmc = run(regression, x, y, kernel=RandomWalkKernel(regression))
    result = to_arviz(mcmc)

    assert_regression_is_right(result, mcmc.get_samples(group_by_chain=True), x, y)
    assert list(result.sample_stats.data_vars) == ["lp"]


def test_a_streaming_run_gives_the_draws_it_stacked():
    x, y = regression_data()
    stack = StatsOfDict(default=StackStats)
    mcmc = run(regression, x, y, runner=StreamingMCMC, statistics=stack, num_chains=2)
    kept = mcmc.get_statistics()
    draws = {k: torch.stack([kept[c, k]["samples"] for c in (0, 1)]) for k in ("beta", "sigma")}

    assert_regression_is_right(to_arviz(mcmc), draws, x, y)


def test_a_streaming_run_without_draws_gives_its_moments():
    mcmc = run(regression, *regression_data(), runner=StreamingMCMC, num_chains=2)
    with pytest.warns(PplDevicesWarning, match="StackStats"):
        result = to_arviz(mcmc)

    assert "posterior" not in groups_of(result)
    kept = mcmc.get_statistics()[1, "beta"]
    assert_close(result["posterior_mean"]["beta"].sel(chain=1), kept["mean"])
    assert_close(result["posterior_variance"]["beta"].sel(chain=1), kept["variance"])


def test_a_potential_function_gives_draws_and_lp(device):
    centre = torch.tensor([1.0, 2.0], device=device)
    kernel = NUTS(potential_fn=lambda z: ((z["a"] - centre) ** 2).sum(), max_tree_depth=2)
    result = to_arviz(run(None, kernel=kernel, initial_params={"a": torch.zeros_like(centre)}))

    assert groups_of(result) == {"posterior", "sample_stats"}
    a = result.posterior["a"].values
    assert_close(result.sample_stats["lp"], -((a - [1, 2]) ** 2).sum(-1), 1e-5)


@pytest.mark.parametrize("transformed", [True, False])
def test_a_models_potential_is_read_in_the_models_own_space(transformed):
    x, y = regression_data()
    start, potential, transforms, _ = initialize_model(regression, (x, y))
    kernel = NUTS(potential_fn=potential, max_tree_depth=2)
    options = {"transforms": transforms} if transformed else {}
    mcmc = run(None, kernel=kernel, initial_params=start, **options)
    draws = dict(mcmc.get_samples(group_by_chain=True))
    if not transformed:
        draws["sigma"] = draws["sigma"].exp()

    assert_regression_is_right(to_arviz(mcmc, model=regression, args=(x, y)), draws, x, y)


@pytest.mark.parametrize("streaming", [False, True])
def test_unsorted_save_params_are_put_right(streaming):
    x, y = regression_data()
    pyro.set_rng_seed(1)
    truth = run(regression, x, y).get_samples(group_by_chain=True)
    pyro.set_rng_seed(1)
    options = {"runner": StreamingMCMC, "statistics": StatsOfDict(default=StackStats)}
    mcmc = run(regression, x, y, save_params=["sigma", "beta"], **(options if streaming else {}))

    with pytest.warns(PplDevicesWarning, match="true names"):
        assert_regression_is_right(to_arviz(mcmc), truth, x, y)


def test_unsorted_save_params_beyond_repair_are_refused():
    def model():
        pyro.sample("a", dist.Beta(2.0, 2.0))
        pyro.sample("b", dist.Normal(50.0, 1.0))

    start = {"a": torch.tensor(0.0), "b": torch.tensor(50.0)}
    mcmc = run(model, save_params=["b", "a"], initial_params=start)
    with pytest.raises(PplDevicesError, match=r"save_params=\['a', 'b'\]"):
        to_arviz(mcmc)


def test_what_needs_an_unsaved_site_is_left_out():
    x, y = regression_data()
    mcmc = run(regression, x, y, save_params=["beta"])
    with pytest.warns(PplDevicesWarning, match='likelihood of "y".*no draws.*"sigma"'):
        result = to_arviz(mcmc)

    assert set(result.posterior.data_vars) == {"beta", "mean"}
    assert "log_likelihood" not in groups_of(result) and "lp" not in result.sample_stats


def test_other_arguments_give_their_likelihood_and_no_lp():
    mcmc = run(regression, *regression_data())
    x, y = regression_data(rows=4)
    result = to_arviz(mcmc, args=(x, y))

    draws = mcmc.get_samples(group_by_chain=True)
    assert_close(result.log_likelihood["y"], regression_log_likelihood(draws, x, y))
    assert "lp" not in result.sample_stats


def test_a_discrete_site_that_nuts_enumerates_unasked_is_summed_out():
    def model(y):
        shift = pyro.sample("shift", dist.Normal(y.new_zeros(()), 1.0))
        with pyro.plate("row", len(y)):
            on = pyro.sample("on", dist.Bernoulli(y.new_tensor(0.3)))
            pyro.sample("y", dist.Normal(shift * on, 1.0), obs=y)

    _, y = regression_data()
    result = to_arviz(run(model, y))

    shift = result.posterior["shift"].values
    expected = np.log(0.7 * norm.pdf(y) + 0.3 * norm.pdf(y, shift[..., None]))
    assert_close(result.log_likelihood["y"], expected)
    assert_close(result.sample_stats["lp"], expected.sum(-1) + norm.logpdf(shift))


def test_writing_to_the_export_leaves_the_run_alone():
    x, y = regression_data()
    mcmc = run(regression, x, y)
    result = to_arviz(mcmc)
    result.posterior["beta"].values[:] = 0
    result.observed_data["y"].values[:] = 0
    result.constant_data["x"].values[:] = 0

    assert mcmc.get_samples()["beta"].all() and x.all() and y.all()
    assert list(mcmc.get_samples()) == ["beta", "sigma"]
    assert "beta[0]" in az.summary(result, kind="stats").index


@pytest.mark.parametrize("runner", [MCMC, StreamingMCMC])
def test_a_sampler_that_has_not_run_is_refused(runner):
    with pytest.raises(PplDevicesError, match="run"):
        to_arviz(runner(NUTS(regression), 5))
