"""The nine reference models, on the second device, through to ArviZ's own functions."""

import contextlib

import arviz as az
import matplotlib
import numpy as np
import pytest
import torch
from pyro.infer.mcmc.util import initialize_model
from scipy import stats
from scipy.special import logsumexp

from ppl_devices import DevicePolicy, PplDevicesError, PplDevicesWarning, to_arviz
from problems import posteriors
from tests.export.support import assert_close, groups_of, randn, run

pytestmark = pytest.mark.slow


def garch(d, y):
    variance = [0.25]
    for value in y[:-1]:
        shock = d["alpha0"] + d["alpha1"] * (value - d["mu"]) ** 2
        variance.append(shock + d["share"] * (1 - d["alpha1"]) * variance[-1])
    return stats.norm.logpdf(y, d["mu"], np.sqrt(variance))


def gp_poisson(d, x, counts):
    cov = d["alpha"] ** 2 * np.exp(-0.5 * ((x[:, None] - x) / d["rho"]) ** 2)
    f = np.linalg.cholesky(cov + 1e-10 * np.eye(len(x))) @ d["z"]
    return stats.poisson.logpmf(counts, np.exp(f))


normal = stats.norm.logpdf
LOG_LIKELIHOODS = {
    "eight_schools": lambda d, y, sigma: normal(y, d["mu"] + d["tau"] * d["z"], sigma),
    "radon": lambda d, county, floor, y: normal(
        y, d["mu"] + d["tau"] * d["z"][county] + d["beta"] * floor, d["sigma"]
    ),
    "kid_score": lambda d, iq, y: normal(y, d["beta"][0] + d["beta"][1] * iq, d["sigma"]),
    "diamonds": lambda d, x, y: normal(y, d["Intercept"] + (x - x.mean(0)) @ d["b"], d["sigma"]),
    "ar5": lambda d, y: normal(
        y[5:], d["alpha"] + np.convolve(y, d["beta"], "valid")[:-1], d["sigma"]
    ),
    "gp_poisson": gp_poisson,
    "gauss_mix": lambda d, y: logsumexp(
        normal(y[:, None], d["mu"], d["sigma"]), 1, [d["theta"], 1 - d["theta"]]
    ),
    "garch": garch,
}


@pytest.mark.parametrize("name", posteriors.NAMES)
def test_a_reference_model_has_scipys_likelihood_and_pyros_lp(name, device):
    model, args, _ = posteriors.load(name)
    mcmc = run(DevicePolicy(device, torch.float64).wrap(model), *args, draws=4, warmup=1)
    warns = pytest.warns(PplDevicesWarning, match='factor "mu_prior", "y"')
    with warns if name == "hmm" else contextlib.nullcontext():
        result = to_arviz(mcmc)

    last = {key: value[-1] for key, value in mcmc.get_samples().items()}
    potential = mcmc.kernel.potential_fn({k: mcmc.transforms[k](v) for k, v in last.items()})
    assert_close(result.sample_stats["lp"][0, -1], -potential)
    if name == "hmm":
        assert not {"log_likelihood", "observed_data"} & groups_of(result)
    else:
        (found,) = result.log_likelihood.data_vars.values()
        draw = {key: value.cpu().numpy() for key, value in last.items()}
        assert_close(found[0, -1], LOG_LIKELIHOODS[name](draw, *(a.numpy() for a in args)), 1e-5)


def test_summary_loo_and_the_trace_plot_work():
    matplotlib.use("agg")
    model, args, _ = posteriors.load("eight_schools")
    draws = {"mu": 4 + 3 * randn(2, 200), "tau": randn(2, 200).exp(), "z": randn(2, 200, 8)}
    coords = {"school": list("ABCDEFGH")}
    result = to_arviz(draws, model=model, args=args, coords=coords, posterior_predictive=True)

    assert_close(float(az.summary(result, round_to=6).loc["mu", "mean"]), draws["mu"].mean(), 1e-4)
    assert "theta[H]" in az.summary(result).index
    loo = az.loo(result)
    importance = np.log(400) - logsumexp(-result.log_likelihood["y"].values, (0, 1))
    assert_close(loo.elpd if hasattr(loo, "elpd") else loo.elpd_loo, importance.sum(), 0.01)
    az.plot_trace(result, var_names=["mu", "theta"])
    figure = matplotlib.pyplot.gcf()
    assert sum(len(axes.lines) for axes in figure.axes) >= 2 * 9
    matplotlib.pyplot.close("all")


@pytest.mark.parametrize("name", ["radon", "gauss_mix"])
def test_the_model_is_run_in_blocks_not_at_every_draw(name):
    model, args, _ = posteriors.load(name)
    in_float64 = DevicePolicy("cpu", torch.float64).wrap(model)
    start, _, transforms, _ = initialize_model(in_float64, args)
    draws = {k: transforms[k].inv(randn(2, 200, *v.shape)) for k, v in start.items()}
    calls = []

    result = to_arviz(
        draws, model=lambda *a: calls.append(model(*a)), args=args, posterior_predictive=True
    )

    assert len(calls) < 40
    assert len(result.posterior_predictive.data_vars) == 1


def test_a_flat_prior_cannot_be_drawn_from():
    model, args, _ = posteriors.load("kid_score")
    with pytest.raises(PplDevicesError, match='"beta" in `kid_score` has a flat prior'):
        to_arviz({"beta": randn(3, 2), "sigma": torch.ones(3)}, model=model, args=args, prior=5)
