"""Dtypes, the log prior, and an export as the input of a prediction."""

import arviz as az
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.contrib.autoname import scope
from scipy import stats

from ppl_devices import DevicePolicy, PplDevicesError, PplDevicesWarning, to_arviz
from tests.export.support import assert_close, randn, regression, regression_data, regression_draws

HOST = DevicePolicy("cpu")


def test_discrete_sites_are_integers_and_whole_reals_are_not(policy):
    counts = torch.tensor([0.0, 1.0, 1.0])
    gaps = counts.where(counts > 0, torch.nan)

    def model():
        p = pyro.sample("p", dist.Beta(1.0, 1.0))
        with pyro.plate("row", 3):
            pyro.sample("poisson", dist.Poisson(p), obs=counts)
            pyro.sample("binomial", dist.Binomial(4, p), obs=counts)
            pyro.sample("inflated", dist.ZeroInflatedPoisson(p, gate=p), obs=counts)
            pyro.sample("real", dist.Normal(p, 1.0), obs=counts)
            with poutine.mask(mask=counts > 0):
                pyro.sample("gaps", dist.Bernoulli(p), obs=gaps)

    result = policy.to_arviz({"p": torch.rand(4)}, model=model, posterior_predictive=True, prior=2)
    for group in ("observed_data", "posterior_predictive", "prior_predictive"):
        kinds = "".join(value.dtype.kind for value in result[group].data_vars.values())
        assert kinds == ("iiiff" if group == "observed_data" else "iiifi")
    assert_close(result.observed_data["poisson"], counts)
    assert_close(result.observed_data["gaps"], gaps)


def test_the_log_prior_is_scipys_and_serves_psense():
    draws = regression_draws(2, 100)
    options = {"model": regression, "args": regression_data(), "dims": {"beta": ["feature"]}}
    result = to_arviz(draws, log_prior=True, **options)

    assert list(result.log_prior.data_vars) == ["beta", "sigma"]
    assert_close(result.log_prior["beta"], stats.norm.logpdf(draws["beta"]).sum(-1))
    assert_close(result.log_prior["sigma"], stats.halfnorm.logpdf(draws["sigma"]))
    if hasattr(az, "psense"):  # ArviZ 1
        assert np.isfinite(az.psense(result, var_names=["sigma"])["sigma"])
    with pytest.raises(PplDevicesError, match="Pass model="):
        to_arviz(draws, group_by_chain=True, log_prior=True)


@pytest.mark.slow
def test_a_log_prior_that_the_draws_do_not_determine_is_left_out():
    def model():
        pyro.factor("pull", -(pyro.sample("mu", dist.Normal(0.0, 1.0)) ** 2))
        pyro.sample("h", dist.Normal(pyro.sample("z", dist.Bernoulli(0.5)), 1.0))

    draws = {"mu": randn(40), "h": randn(40)}
    with pytest.warns(PplDevicesWarning, match='log prior of "(pull|h)"') as said:
        result = to_arviz(draws, model=model, log_prior=True, log_likelihood=False)
    assert len(said) == 2 and list(result.log_prior.data_vars) == ["mu"]


@pytest.mark.slow
def test_an_export_predicts_what_predict_does_and_is_taken_back():
    @scope(prefix="a")
    def model(y):
        with pyro.plate("group", 2, dim=-2):
            mean = pyro.sample("mean", dist.Normal(torch.zeros(2), 3.0).to_event(1))
            with pyro.plate("row", 3, dim=-1):
                pyro.sample("y", dist.MultivariateNormal(mean, torch.eye(2)), obs=y)

    draws, args = {"a/mean": randn(2, 5, 2, 1, 2)}, (torch.randn(2, 3, 2),)
    expected = HOST.predict(model, draws, args, seed=0)["a/y"]
    result = to_arviz(draws, model=model, args=args, posterior_predictive=True, seed=0)

    assert_close(*result.posterior_predictive.data_vars.values(), expected)
    for source in (result, result.posterior):
        assert torch.equal(HOST.predict(model, source, args, seed=0)["a/y"], expected)
    with pytest.raises(PplDevicesError, match="lacks the dimensions"):
        HOST.predict(model, result.posterior.sel(chain=0), args)
    with pytest.raises(PplDevicesError, match="no posterior group"):
        HOST.predict(model, to_arviz(pyro.infer.Predictive(model, num_samples=2), args=args), args)


@pytest.mark.filterwarnings("ignore::ppl_devices.PplDevicesWarning")
def test_draws_at_the_depth_limit_are_marked_also_in_an_old_run():
    def model():
        pyro.sample("x", dist.Normal(torch.zeros(3), 1.0).to_event(1))

    options = {"chains": 1, "warmup": 0, "draws": 20, "seed": 0, "progress": False}
    run = DevicePolicy("cpu", compile=False).sample(model, max_depth=1, **options)
    recorded = to_arviz(run).sample_stats["reached_max_treedepth"]
    assert recorded.dtype == bool and recorded.any()
    del run.stats["reached_max_treedepth"]
    assert (to_arviz(run).sample_stats["reached_max_treedepth"] >= recorded).all()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ppl_devices.PplDevicesWarning")
def test_what_a_run_did_not_keep_neither_comes_back_nor_comes_from_the_prior():
    options = {"chains": 1, "warmup": 0, "draws": 3, "max_depth": 1, "progress": False}
    data = regression_data()
    run = DevicePolicy("cpu", compile=False).sample(regression, data, sites="beta", **options)

    with pytest.warns(PplDevicesWarning, match='likelihood of "y".*did not keep "sigma"'):
        assert list(to_arviz(run).posterior.data_vars) == ["beta"]
    with pytest.raises(PplDevicesError, match='"sigma", which its sites= did not keep'):
        to_arviz(run, posterior_predictive=True)
    with pytest.raises(PplDevicesError, match='"sigma", which its sites= did not keep'):
        HOST.predict(regression, run, data)
    found = HOST.predict(regression, run, data, redraw="sigma")
    assert_close(found["mean"], run.samples["beta"] @ data[0].T)
