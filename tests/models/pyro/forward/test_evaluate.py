import numpy as np
import pyro
import pyro.distributions as dist
import torch
from scipy.stats import norm

from ppl_devices import DevicePolicy, to_arviz


def test_the_callers_autocast_does_not_round_a_log_likelihood():
    x, slopes = torch.tensor([[100.3], [-37.1]]), torch.tensor([0.49, 0.5, 0.51])

    def model():
        slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(x @ slope.reshape(1, 1), 1.0), obs=x / 2)

    with torch.autocast("cpu"):
        found = to_arviz({"slope": slopes}, model=model).log_likelihood["y"][0]
    np.testing.assert_allclose(found, norm.logpdf(x / 2, slopes[:, None, None] * x), rtol=1e-4)


def test_nor_a_prediction():
    x, slopes = torch.tensor([[100.3], [-37.1]]), torch.tensor([0.49, 0.5, 0.51])

    def model():
        mean = x @ pyro.sample("slope", dist.Normal(0.5, 1e-6)).reshape(1, 1)
        pyro.sample("y", dist.Normal(mean, 1e-6), obs=x / 2)

    with torch.autocast("cpu"):
        predicted = DevicePolicy("cpu").predict(model, {"slope": slopes})["y"]
        exported = to_arviz({"slope": slopes}, model=model, posterior_predictive=True, prior=2)
        assert torch.is_autocast_enabled("cpu")
    for found in (predicted, exported.posterior_predictive["y"]):
        np.testing.assert_allclose(found[0], slopes[:, None, None] * x, rtol=1e-4)
    np.testing.assert_allclose(exported.prior_predictive["y"][0, 0], x / 2, rtol=1e-4)
