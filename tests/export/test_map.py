"""`to_arviz` of a `MapResult`."""

import pickle

import numpy as np
import pymc as pm
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

from ppl_devices import PplDevicesWarning, to_arviz
from tests.inference.mode.support import assert_close, design, fit

pytestmark = pytest.mark.slow

X, ETA, RNG = design(30, 4)
Y = ETA + RNG.normal(size=30)


def pyro_model(x, y):
    scale = pyro.param("scale", torch.tensor(9.0), constraint=dist.constraints.positive)
    with pyro.plate("feature", 4):
        beta = pyro.sample("beta", dist.Normal(0.0, 1.0))
    with pyro.plate("row", 30):
        pyro.sample("y", dist.Normal(pyro.deterministic("mean", x @ beta), scale), obs=y)


def pymc_model(policy):
    with pm.Model(coords={"feature": list("abcd"), "row": range(30)}) as model:
        held, beta = policy.sparse(X), pm.Normal("beta", dims="feature")
        mean = pm.Deterministic("mean", held @ beta + pm.Data("offset", 0.0), dims="row")
        pm.Normal("y", mean, pm.HalfNormal("scale"), observed=Y, dims="row")
    return model, held


def assert_is_export_of(best, export):
    beta, scale = best.values["beta"].numpy(), best.values["scale"].item()
    assert export["posterior"]["beta"].dims == ("chain", "draw", "feature")
    assert_close(export["posterior"]["beta"], beta[None, None])
    assert_close(export["posterior"]["mean"][0, 0], X @ beta)
    assert export["posterior"]["scale"].item() == scale
    assert export["posterior"].attrs["converged"] == 1
    assert export["sample_stats"]["lp"].item() == best.logp
    assert export["log_likelihood"]["y"].dims == ("chain", "draw", "row")
    assert_close(export["log_likelihood"]["y"][0, 0], stats.norm(X @ beta, scale).logpdf(Y))
    assert_close(export["observed_data"]["y"], Y)


@pytest.mark.parametrize("layout", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr])
def test_a_pyro_fit_is_exported_with_its_fitted_params(layout, device):
    args = layout(torch.from_numpy(X.toarray()).float()), torch.from_numpy(Y)
    best = fit(pyro_model, *args, device=device)
    export = to_arviz(best, posterior_predictive=True)
    assert_is_export_of(best, export)
    assert export["posterior_predictive"]["y"].std() < 3
    assert not pyro.get_param_store().keys()

    loaded = pickle.loads(pickle.dumps(best))
    assert_close(to_arviz(loaded)["posterior"]["beta"][0, 0], best.values["beta"])
    assert_is_export_of(best, to_arviz(loaded, model=pyro_model, args=args))


def test_a_modules_fitted_weights_give_the_likelihood(device):
    net, x, y = torch.nn.Linear(1, 1), torch.arange(5.0)[:, None], torch.arange(5.0) * 3

    def model():
        pyro.module("net", net)
        with pyro.plate("row", 5):
            pyro.sample("y", dist.Normal(net(x)[:, 0], 1.0), obs=y)

    export = to_arviz(fit(model, device=device))
    assert_close(export["log_likelihood"]["y"][0, 0], np.full(5, stats.norm.logpdf(0)))


def test_a_pymc_fit_keeps_its_labels_and_leaves_the_matrix_out(policy):
    best = policy.find_map(pymc_model(policy)[0], progress=False)
    export = to_arviz(best)
    assert_is_export_of(best, export)
    assert list(export["posterior"]["feature"].values) == list("abcd")
    assert list(export["constant_data"].data_vars) == ["offset"]


@pytest.mark.parametrize("rows", [X[::-1], X[:7]])
def test_no_likelihood_is_computed_from_data_that_came_after_the_fit(rows, policy):
    model, held = pymc_model(policy)
    best = fit(model)
    held.set_value(rows)
    with pytest.warns(PplDevicesWarning, match="changed since the fit"):
        export = to_arviz(best)
    assert "log_likelihood" not in export
    assert_close(export["posterior"]["beta"][0, 0], best.values["beta"])
