"""The three jobs end to end, on the second device."""

import re

import arviz as az
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import MCMC, NUTS, SVI, Trace_ELBO
from pyro.infer.autoguide import AutoDelta, init_to_value
from pyro.optim import AdagradRMSProp

import demo
from ppl_devices import to_arviz, to_cpu
from tests.inference.sampling.support import short_runs
from tests.support import CPU, assert_all_on

pytestmark = pytest.mark.slow


def test_map_then_nuts_then_arviz_with_host_data_and_a_captured_matrix(policy, device):
    rotation = torch.tensor([[0.6, -0.8], [0.8, 0.6]])
    x = torch.randn(30, 2)
    y = x @ torch.tensor([1.0, -2.0]) + torch.randn(30)

    def model(x, y):
        beta = pyro.sample("beta", dist.Normal(torch.zeros(2), 1.0).to_event(1))
        with pyro.plate("row", len(y)):
            pyro.sample("y", dist.Normal(x @ rotation @ beta, 1.0), obs=y)

    design = (x @ rotation).numpy()
    covariance = np.linalg.inv(design.T @ design + np.eye(2))
    mean, sd = covariance @ design.T @ y.numpy(), np.sqrt(covariance.diagonal())

    svi = policy.move(SVI(model, AutoDelta(model), AdagradRMSProp({}), Trace_ELBO()))
    for _ in range(200):
        svi.step(x, y)
    mode = svi.guide.median()
    assert_all_on(mode, device)
    assert mode["beta"].tolist() == pytest.approx(mean, abs=0.05)

    kernel = NUTS(policy.wrap(model), init_strategy=init_to_value(values=mode), max_tree_depth=3)
    mcmc = MCMC(kernel, 200, 50, disable_progbar=True)
    mcmc.run(x, y)
    assert_all_on(mcmc.get_samples(), device)
    assert_all_on((to_cpu(mcmc), x, y, rotation), CPU)

    result = to_arviz(mcmc)
    summary = az.summary(result, kind="stats", round_to=4)
    assert summary["mean"].tolist() == pytest.approx(mean, abs=0.4 * sd.max())
    assert summary["sd"].tolist() == pytest.approx(sd, rel=0.3)
    assert result.log_likelihood["y"].dims == ("chain", "draw", "row")


@short_runs
def test_the_demo_says_where_it_runs_and_saves_its_plot(device, tmp_path, capsys):
    demo.main(["--steps", "10", "--draws", "10", "--output", str(tmp_path)])
    printed = capsys.readouterr().out
    assert f"Running on {device}" in printed
    assert "NUTS: 4 chains" in printed
    assert "r_hat" in printed
    assert "Converged" in printed
    laplace_tau = float(re.search(r"(?m)^tau .* (\S+) +\S+$", printed)[1])
    assert laplace_tau == pytest.approx(0.32, abs=0.02)  # The joint mode has 3.2.
    assert 95 < float(re.search(r"Held-out accuracy: (.*?)%", printed)[1]) < 99.5
    assert (tmp_path / "radon_trace.png").stat().st_size > 10_000
