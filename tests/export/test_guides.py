import random

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import SVI, Predictive, Trace_ELBO, autoguide
from pyro.nn import PyroModule, PyroParam, PyroSample
from scipy import stats
from scipy.stats import norm

from ppl_devices import PplDevicesError, PplDevicesWarning, to_arviz, to_cpu
from tests.export.support import (
    array,
    assert_close,
    groups_of,
    regression,
    regression_data,
    regression_draws,
    regression_log_likelihood,
)

pytestmark = pytest.mark.slow


def fit(model, guide, *args, steps=2):
    svi = SVI(model, guide, pyro.optim.Adam({"lr": 0.1}), Trace_ELBO())
    for _ in range(steps):
        svi.step(*args)
    return svi


def guide_by_hand(x, y=None):
    loc = pyro.param("loc", lambda: x.new_tensor([1.0, 2.0, 3.0]))
    pyro.sample("beta", dist.Normal(loc, 0.5).to_event(1))
    pyro.sample("sigma", dist.LogNormal(x.new_zeros(()), 0.1))


@pytest.mark.parametrize(
    "guide", ["AutoDelta", "AutoNormal", "AutoMultivariateNormal", "AutoNormalMessenger"]
)
@pytest.mark.parametrize("held", ["hand-placed", "moved", "moved back"])
def test_an_svi_gives_draws_from_its_guide(guide, held, policy, device):
    x, y = regression_data()
    args = (x.to(device), y.to(device)) if held == "hand-placed" else (x, y)
    svi = fit(regression, getattr(autoguide, guide)(regression), *args)
    if held != "hand-placed":
        policy.move(svi)
    if held == "moved back":
        to_cpu(svi)
    places = [value.device for _, value in pyro.get_param_store().named_parameters()]

    result = to_arviz(svi, args=args, draws=20)

    assert set(result.posterior.data_vars) == {"beta", "sigma", "mean"}
    assert (np.ptp(result.posterior["sigma"].values) > 0) == (guide != "AutoDelta")
    assert_close(result.log_likelihood["y"], regression_log_likelihood(result.posterior, x, y))
    assert places == [value.device for _, value in pyro.get_param_store().named_parameters()]
    assert np.isfinite(svi.step(*args))


def test_the_draws_have_the_guides_distribution():
    data = regression_data()
    svi = fit(regression, guide_by_hand, *data)
    beta = to_arviz(svi, args=data).posterior["beta"].values[0]

    assert beta.shape == (1000, 3)
    assert_close(beta.mean(0), pyro.param("loc"), 0.06)
    assert_close(np.cov(beta.T), 0.25 * np.eye(3), 0.05)


def test_an_export_changes_neither_the_store_nor_the_random_state(device):
    def model(x, y):
        pyro.param("unused", torch.tensor(random.random() + np.random.rand()))
        regression(x, y)

    def state():
        generator = torch.get_device_module(device).get_rng_state(device)
        torch_states = torch.get_rng_state().tolist(), generator.tolist()
        return torch_states, random.getstate(), np.random.get_state()[2]

    data = [value.to(device) for value in regression_data()]
    svi = fit(regression, guide_by_hand, *data)
    before, loc = state(), pyro.param("loc").unconstrained()

    with pytest.warns(PplDevicesWarning, match='"unused" is not in the parameter store'):
        to_arviz(svi, model=model, args=data, draws=5, prior=5, posterior_predictive=True)

    assert state() == before
    assert list(pyro.get_param_store().keys()) == ["loc"]
    assert pyro.param("loc").unconstrained() is loc and loc.requires_grad
    assert pyro.poutine.is_validation_enabled() and torch.is_grad_enabled()


def test_a_seed_fixes_the_draws():
    data = regression_data()
    svi = fit(regression, guide_by_hand, *data)

    def sigma(seed):
        torch.rand(1)
        return to_arviz(svi, args=data, draws=3, seed=seed).posterior["sigma"].values.tolist()

    assert sigma(1) == sigma(1) != sigma(2)


def test_an_earlier_autoguide_keeps_its_own_parameters():
    data = regression_data()
    first = fit(regression, autoguide.AutoDelta(regression), *data)
    expected = first.guide.median(*data)["sigma"].clone()
    pyro.clear_param_store()
    fit(regression, autoguide.AutoDelta(regression), *data, steps=6)

    with pytest.warns(PplDevicesWarning, match="Its own values are used"):
        result = to_arviz(first, args=data, draws=2)

    assert_close(result.posterior["sigma"][0, 0], expected)
    assert_close(first.guide.sigma, expected)


def test_parameters_replaced_by_a_later_fit_are_reported():
    data = regression_data()
    first = fit(regression, guide_by_hand, *data)
    pyro.clear_param_store()
    fit(regression, guide_by_hand, *data)
    with pytest.warns(PplDevicesWarning, match="another fit"):
        to_arviz(first, args=data, draws=2)


@pytest.mark.parametrize("guide", [guide_by_hand, autoguide.AutoNormal(regression)])
def test_a_guide_that_was_never_fitted_is_refused(guide):
    with pytest.raises(PplDevicesError, match="not been fitted"):
        to_arviz(fit(regression, guide, steps=0), args=regression_data())
    assert not pyro.get_param_store()


def test_a_laplace_guide_says_how_to_get_its_gaussian():
    data = regression_data()
    svi = fit(regression, autoguide.AutoLaplaceApproximation(regression), *data)
    with pytest.warns(PplDevicesWarning, match="laplace_approximation"):
        to_arviz(svi, args=data, draws=2)


def test_an_svi_asks_for_its_arguments():
    svi = fit(regression, autoguide.AutoNormal(regression), *regression_data())
    with pytest.raises(PplDevicesError, match=r"args=\(...\)"):
        to_arviz(svi)
    with pytest.warns(PplDevicesWarning, match='observes nothing.*"y"'):
        to_arviz(svi, args=regression_data()[:1], draws=2)


def test_a_subsampled_fit_is_exported_on_all_its_rows():
    def model(y):
        with pyro.plate("row", len(y), subsample_size=2) as rows:
            z = pyro.sample("z", dist.Normal(0.0, 1.0))
            pyro.sample("y", dist.Normal(z, 1.0), obs=y[rows])

    y = torch.randn(7)
    svi = fit(model, autoguide.AutoDelta(model), y, steps=9)
    result = to_arviz(svi, args=(y,), draws=3)

    assert_close(result.posterior["z"][0, 0], svi.guide.z)
    assert_close(result.observed_data["y"], y)
    assert_close(result.log_likelihood["y"][0, 0], norm.logpdf(y, array(svi.guide.z)), 1e-5)
    assert svi.guide(y)["z"].shape == (2,)


@pytest.mark.parametrize("rows", [1, 3])
def test_a_model_that_takes_one_minibatch_is_exported_on_it(rows):
    def model(batch):
        mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
        with pyro.plate("row", 100, subsample_size=len(batch)):
            pyro.sample("y", dist.Normal(mu, 1.0), obs=batch)

    mu, batch = torch.randn(5), torch.randn(rows)
    with pytest.warns(PplDevicesWarning, match=f"{rows} rows are exported"):
        result = to_arviz({"mu": mu}, model=model, args=(batch,))

    assert_close(result.log_likelihood["y"][0], norm.logpdf(batch, mu[:, None]), 1e-5)
    assert "sample_stats" not in groups_of(result)


class Network(PyroModule):
    def __init__(self):
        super().__init__()
        self.linear = PyroModule[torch.nn.Linear](3, 1, bias=False)
        self.linear.weight = PyroSample(dist.Normal(torch.zeros(1, 3), 1.0).to_event(2))
        self.noise = PyroParam(torch.tensor(2.0), dist.constraints.positive)
        self.norm = torch.nn.BatchNorm1d(3, affine=False)

    def forward(self, x, y):
        mean = self.linear(self.norm(x)).squeeze(-1)
        with pyro.plate("row", len(x)):
            pyro.sample("y", dist.Normal(mean, self.noise), obs=y)


def test_a_pyro_module_is_exported_and_keeps_its_running_statistics():
    x, y = (value.float() for value in regression_data())
    model = Network()
    svi = fit(model, autoguide.AutoNormal(model), x, y)
    before = {name: value.clone() for name, value in model.state_dict().items()}

    result = to_arviz(svi, args=(x, y), draws=5)

    weight = result.posterior["linear.weight"].values[0, :, 0]
    mean = weight @ array(torch.nn.functional.batch_norm(x, None, None, training=True)).T
    assert_close(result.log_likelihood["y"][0], norm.logpdf(y, mean, array(model.noise)), 1e-5)
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    assert list(result.constant_data.data_vars) == ["x"]


@pytest.mark.parametrize("observed", [True, False])
def test_a_predictive_draws_its_observed_sites_afresh(observed, policy):
    x, y = regression_data()
    samples = policy.move(regression_draws(400))
    predictive = Predictive(policy.wrap(regression), samples)
    result = policy.to_arviz(predictive, args=(x, y if observed else None))

    assert result.posterior_predictive["y"].dims == ("chain", "draw", "row")
    noise = (result.posterior_predictive["y"] - result.posterior["mean"]) / result.posterior[
        "sigma"
    ]
    assert_close(np.cov(noise.values[0].T), np.eye(6), 0.2)
    assert ("log_likelihood" in groups_of(result)) == observed


def test_a_predictive_with_a_guide_gives_the_posterior_too():
    data = regression_data()
    fit(regression, guide_by_hand, *data)
    result = to_arviz(Predictive(regression, guide=guide_by_hand, num_samples=7), args=data)

    assert result.posterior["sigma"].shape == (1, 7)
    assert result.posterior_predictive["y"].shape == (1, 7, 6)


def test_a_predictive_without_a_posterior_gives_the_prior():
    result = to_arviz(Predictive(regression, num_samples=500), args=regression_data())

    assert groups_of(result) == {"prior", "prior_predictive", "observed_data", "constant_data"}
    assert_close(result.prior["sigma"].mean(), np.sqrt(2 / np.pi), 0.06)
    assert result.prior_predictive["y"].shape == (1, 500, 6)


def test_predictions_made_by_the_caller_are_split_into_the_posteriors_chains():
    x, y = regression_data()
    samples = regression_draws(2, 4)
    predictive = Predictive(regression, {k: v.flatten(0, 1) for k, v in samples.items()})
    made, prior = predictive(x), Predictive(regression, num_samples=3)(x)
    options = {"model": regression, "args": (x, y)}
    result = to_arviz(samples, posterior_predictive=made, prior=prior, **options)

    assert_close(result.posterior_predictive["y"], made["y"].reshape(2, 4, 6))
    assert_close(result.prior_predictive["y"][0], prior["y"])
    assert_close(result.prior["sigma"][0], prior["sigma"][:, 0])
    with pytest.warns(PplDevicesWarning, match="every draw is the data"):
        echoed = to_arviz(samples, posterior_predictive=predictive(x, y), **options)
    assert "y" not in echoed.posterior_predictive


def test_predictions_that_fall_back_on_a_prior_are_reported():
    samples = {"beta": regression_draws(4)["beta"]}
    options = {"posterior_predictive": True, "log_likelihood": False}
    with pytest.warns(PplDevicesWarning, match='"sigma".*from the prior'):
        to_arviz(samples, model=regression, args=regression_data(), **options)


@pytest.mark.parametrize(
    ("make", "truth"),
    [
        (lambda: dist.Gamma(2.0, 1.0), stats.gamma(2)),
        (lambda: dist.Beta(2.0, 3.0), stats.beta(2, 3)),
        (lambda: dist.Poisson(9.0), stats.poisson(9)),
        (lambda: dist.Binomial(20, 0.3), stats.binom(20, 0.3)),
        (lambda: dist.Bernoulli(0.4), stats.bernoulli(0.4)),
        (lambda: dist.Categorical(torch.ones(7)), stats.randint(0, 7)),
    ],
)
@pytest.mark.filterwarnings("error")
def test_batched_draws_have_the_right_moments(make, truth, policy):
    def model():
        with pyro.plate("row", 2):
            pyro.sample("u", make())

    drawn = to_arviz(Predictive(policy.wrap(model), num_samples=2000)).prior["u"].values[0]
    standard = (drawn - truth.mean()) / truth.std()

    assert_close(standard.mean(0), np.zeros(2), 0.1)
    assert_close(np.cov(standard.T), np.eye(2), 0.1)
