"""Small models and short runs for the export tests."""

import warnings
from unittest import mock

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import MCMC, NUTS
from scipy.stats import norm


def regression(x, y=None):
    x = torch.as_tensor(x)
    beta = pyro.sample("beta", dist.Normal(x.new_zeros(x.shape[1]), 1.0).to_event(1))
    sigma = pyro.sample("sigma", dist.HalfNormal(x.new_ones(())))
    with pyro.plate("row", x.shape[0]):
        mean = pyro.deterministic("mean", x @ beta)
        pyro.sample("y", dist.Normal(mean, sigma), obs=y)


def regression_data(rows=6):
    return randn(rows, 3), randn(rows)


def regression_draws(*leading):
    return {"beta": randn(*leading, 3), "sigma": randn(*leading).abs() + 0.5}


def regression_log_likelihood(draws, x, y):
    beta, sigma, x, y = (array(value) for value in (draws["beta"], draws["sigma"], x, y))
    return norm.logpdf(y, beta @ x.T, sigma[..., None])


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def array(value):
    return value.detach().cpu().double().numpy() if torch.is_tensor(value) else np.asarray(value)


def assert_close(found, expected, tolerance=1e-6):
    found, expected = array(found), array(expected)
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)


def groups_of(result):
    return set(result.children if hasattr(result, "children") else result.groups())


def run(model, *args, kernel=None, runner=MCMC, draws=8, warmup=4, **options):
    """A short run whose chains follow one another in this process."""
    with warnings.catch_warnings(), mock.patch("torch.multiprocessing.cpu_count", lambda: 1):
        warnings.filterwarnings("ignore", "num_chains")
        kernel = kernel or NUTS(model, max_tree_depth=2)
        mcmc = runner(kernel, draws, warmup, disable_progbar=True, **options)
    mcmc.run(*args)
    return mcmc
