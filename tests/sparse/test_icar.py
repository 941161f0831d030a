"""`sparse.ICAR`, against `pm.ICAR` and dense algebra."""

import numpy as np
import pymc as pm
import pytest
import scipy.optimize
import scipy.sparse as sp
import scipy.stats

from ppl_devices import DevicePolicy, PplDevicesError, sparse
from tests.inference.sampling.support import short_runs

pytestmark = pytest.mark.slow
CPU = DevicePolicy("cpu", compile=False)


def grid(side):
    line = sp.diags_array([np.ones(side - 1)] * 2, offsets=[-1, 1])
    return sp.csr_array(sp.kronsum(line, line))


def log_density(variable, value):
    return pm.logp(variable, value).eval(mode="FAST_COMPILE")


def test_it_is_the_density_of_pm_icar_normalised_in_sigma():
    W = sp.block_diag([grid(3), grid(2), [[0]]], "csr")  # Three components, of 14 areas in all.
    value = np.random.default_rng(0).normal(size=(2, 14))
    expected = [log_density(pm.ICAR.dist(W.toarray(), 2.0, 0.1), row) for row in value]
    for given in (W, CPU.sparse(W), W.toarray()):
        found = log_density(sparse.ICAR.dist(given, 2.0, 0.1, shape=(2, 14)), value)
        np.testing.assert_allclose(found, np.array(expected) - 11 * np.log(2), rtol=1e-6)


@short_runs
def test_a_bym_model_has_its_marginal_likelihood_and_can_be_sampled(policy):
    W, rng = grid(8), np.random.default_rng(1)
    laplacian = np.diag(W.sum(1)) - W.toarray()
    y = 2 * np.sin(np.arange(64) // 8 / 2) + rng.normal(0, 1.5, 64)
    with pm.Model() as model:
        spatial = sparse.ICAR("spatial", CPU.sparse(W), sigma=pm.Exponential("sigma", 1))
        own = pm.Exponential("tau", 1) * pm.Normal("own", shape=64)
        pm.Normal("y", spatial + own, 0.3, observed=y)
    best = policy.find_map(model, integrate=["spatial", "own"], progress=False)

    def loss(scales):
        prior = np.linalg.inv(laplacian / scales[0] ** 2 + 1 / 0.064**2)
        covariance = prior + (scales[1] ** 2 + 0.09) * np.eye(64)
        return scales.sum() - scipy.stats.multivariate_normal.logpdf(y, cov=covariance)

    exact = scipy.optimize.minimize(loss, [0.5, 0.5], jac="3-point").x
    np.testing.assert_allclose([best.values["sigma"], best.values["tau"]], exact, rtol=1e-4)
    run = policy.sample(model, init=best, chains=1, warmup=2, draws=4, max_depth=3, progress=False)
    assert run.samples["spatial"].shape == (1, 4, 64)
    assert best.engine.device == run.engine.device == policy.device


@pytest.mark.parametrize(
    ("W", "message"),
    [(2 * grid(2), "zeros and ones"), (sp.triu(grid(2)), "symmetric"), (np.ones(3), "square")],
)
def test_what_is_no_adjacency_matrix_is_refused(W, message):
    with pytest.raises(PplDevicesError, match=message):
        sparse.ICAR.dist(W)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda W: pm.ICAR("x", W=W), r"ppl_devices\.sparse\.ICAR"),
        (lambda W: pm.CAR("x", np.zeros(4), W, 0.5, 1), r"pm\.CAR.* W=scipy\.sparse\.csr_matrix"),
        (lambda W: pm.Normal("x", observed=W), r"observed=X\.get_value\(\)\.data"),
    ],
)
def test_where_pymc_cannot_take_a_sparse_matrix_the_error_says_what_to_pass(use, message):
    with pm.Model(), pytest.raises(PplDevicesError, match=message):
        use(CPU.sparse(grid(2)))
    pm.CAR.dist(np.zeros(4), sp.csr_matrix(CPU.sparse(grid(2)).get_value()), 0.5, 1)
