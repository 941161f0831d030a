import numpy as np
import pyro
import pyro.distributions as dist
import torch
from scipy.stats import norm

from ppl_devices import to_arviz


def test_the_callers_autocast_does_not_round_a_log_likelihood():
    x, slopes = torch.tensor([[100.3], [-37.1]]), torch.tensor([0.49, 0.5, 0.51])

    def model():
        slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(x @ slope.reshape(1, 1), 1.0), obs=x / 2)

    with torch.autocast("cpu"):
        found = to_arviz({"slope": slopes}, model=model).log_likelihood["y"][0]
    np.testing.assert_allclose(found, norm.logpdf(x / 2, slopes[:, None, None] * x), rtol=1e-4)
