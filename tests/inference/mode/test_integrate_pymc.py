"""`find_map(integrate=)` on PyMC models, and what is done with its result."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import scipy.optimize
import scipy.sparse as sp
import scipy.stats
import torch

from ppl_devices import DevicePolicy, PplDevicesError, PplDevicesWarning, to_arviz
from ppl_devices.core.placement import Placement
from ppl_devices.inference.mode._marginal import Marginal
from ppl_devices.models.pymc.density import PyMCDensity
from ppl_devices.optimize.determinant import Effort
from tests.inference.mode.mixed import crossed

pytestmark = pytest.mark.slow
CPU = DevicePolicy("cpu")
ITEMS = list("abcdefgh")


def crossed_model(data):
    """Users are non-centred and sparse; items are centred and indexed."""
    with pm.Model(coords={"items": ITEMS, "users": range(100, 125)}) as model:
        fixed, x = pm.Flat("fixed", shape=2), pm.Data("x", data.x)
        by_user = pm.HalfFlat("user_scale") * pm.Normal("user", dims="users")
        item = pm.Normal("item", 0, pm.HalfFlat("item_scale"), dims="items")
        users = CPU.sparse(sp.csr_array(data.design[:, :25]))
        eta = fixed[0] + fixed[1] * x + users @ by_user + item[data.codes[1]]
        if data.family == "gaussian":
            pm.Normal("y", eta, pm.HalfFlat("spread"), observed=data.y)
        elif data.family == "bernoulli":
            pm.Bernoulli("y", logit_p=eta, observed=data.y)
        elif data.family == "poisson":
            pm.Poisson("y", pt.exp(eta), observed=data.y)
        else:
            pm.NegativeBinomial("y", pt.exp(eta), pm.HalfFlat("spread"), observed=data.y)
    return model


@pytest.fixture(scope="module")
def fitted():
    model = crossed_model(crossed())
    return model, CPU.find_map(model, integrate=["user", "item"], progress=False)


@pytest.mark.parametrize("family", ["bernoulli", "poisson", "negative binomial"])
def test_small_problems_have_the_exact_laplace_approximation(family, policy):
    data, policy = crossed(family), policy if family == "bernoulli" else CPU
    found = policy.find_map(crossed_model(data), integrate=["user", "item"], progress=False)
    assert found.converged
    np.testing.assert_allclose(data.theta(found.values), data.optimum, atol=2e-5)
    assert found.logp == pytest.approx(data.log_marginal(data.optimum), abs=1e-7)


@pytest.mark.parametrize("is_centred", [True, False])
def test_correlated_slopes_have_their_maximum_likelihood(is_centred):
    rng = np.random.default_rng(0)
    subject, x = np.repeat(np.arange(60), 6), np.c_[np.ones(360), rng.normal(size=360)]
    true = rng.multivariate_normal([0, 0], [[1, 0.4], [0.4, 0.5]], 60)
    y = (true[subject] * x).sum(1) + rng.normal(0, 0.5, 360)
    with pm.Model() as model:
        scales, rho = pm.HalfFlat("scales", shape=2), pm.Uniform("rho", -1, 1)
        root = scales[:, None] * pt.stack([pt.stack([1, 0]), pt.stack([rho, pt.sqrt(1 - rho**2)])])
        if is_centred:
            effects = pm.MvNormal("effects", np.zeros(2), chol=root, shape=(60, 2))
        else:
            effects = pm.Normal("effects", shape=(60, 2)) @ root.T
        pm.Normal("y", (effects[subject] * x).sum(1), 0.5, observed=y)
    found = CPU.find_map(model, integrate="effects", progress=False)

    def loss(theta):
        covariance = np.outer(theta[:2], theta[:2]) * [[1, theta[2]], [theta[2], 1]]
        whole = (x @ covariance @ x.T) * (subject == subject[:, None]) + 0.25 * np.eye(360)
        return (np.linalg.slogdet(2 * np.pi * whole)[1] + y @ np.linalg.solve(whole, y)) / 2

    theta = np.hstack([found.values["scales"], found.values["rho"]])
    assert found.converged and found.logp_error == 0
    assert found.logp == pytest.approx(np.log(1 / 2) - loss(theta), abs=1e-5)
    np.testing.assert_allclose(scipy.optimize.approx_fprime(theta, loss, 1e-6), 0, atol=1e-3)


Y = np.linspace(0.1, 2.9, 24)
LIKELIHOODS = {
    "student": lambda eta, s: pm.StudentT("y", nu=5 * s, mu=eta, sigma=s, observed=Y),
    "beta": lambda eta, s: pm.Beta("y", s * pt.exp(eta), s, observed=Y / 3),
    "tobit": lambda eta, s: pm.Censored("y", pm.Normal.dist(eta, s), 1, 2, observed=Y.clip(1, 2)),
    "censored gamma": lambda eta, s: pm.Censored(
        "y", pm.Gamma.dist(s, pt.exp(eta)), None, 2, observed=Y.clip(max=2)
    ),
    "ordered": lambda eta, s: pm.OrderedLogistic("y", eta, pt.stack([0, s]), observed=Y // 1),
}


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_the_gradient_has_the_third_derivatives_of_special_functions(name):
    with pm.Model() as model:
        eta = pm.HalfFlat("scale") * pm.Normal("u", shape=4)[np.arange(24) % 4]
        LIKELIHOODS[name](eta, pm.HalfFlat("spread"))
    density = PyMCDensity(model, Placement(torch.device("cpu"), torch.float64))
    marginal = Marginal(density, ["u"], np.inf)
    position, step = torch.tensor([[0.3, 0.2], [1e-4, 2e-4]], dtype=torch.float64)
    below, middle, above = (
        marginal.estimate(position + k * step, position.new_zeros(4), Effort(4, 1, 1e-7))
        for k in (-1, 0, 1)
    )
    assert (middle.gradient @ step).item() == pytest.approx((above.loss - below.loss) / 2, rel=1e-5)


def test_a_slope_that_does_not_vary_is_held_at_the_pole_of_its_prior():
    rng = np.random.default_rng(0)
    subject, x = np.repeat(np.arange(20), 4), np.tile([-1.0, 1, -1, 1], 20)
    y = rng.normal(size=20)[subject] + np.tile([1, 1, -1, -1], 20)  # No subject has any slope.

    def fit(sd_dist):
        with pm.Model() as model:
            root, *_ = pm.LKJCholeskyCov("root", n=2, eta=2, sd_dist=sd_dist)
            effects = (pm.Normal("effects", shape=(20, 2)) @ root.T)[subject]
            pm.Normal("y", effects[:, 0] + effects[:, 1] * x, 1, observed=y)
        return CPU.find_map(model, integrate="effects", progress=False)

    with pytest.warns(PplDevicesWarning, match='singular fit: "root"'):
        found = fit(pm.HalfNormal.dist(1e3))
    assert found.converged and found.at_boundary == ("root",)
    intercepts = np.sqrt(np.mean(y.reshape(20, 4).mean(1) ** 2) - 1 / 4)
    np.testing.assert_allclose(found.values["root_stds"], [intercepts, 0], atol=1e-3)
    remedied = fit(pm.Gamma.dist(3, 1))
    assert remedied.converged and not remedied.at_boundary


def test_zero_sum_effects_are_warned_of_and_integrated():
    y = np.random.default_rng(0).normal(0, 2, 30)
    with pm.Model() as model:
        pm.Normal("y", pm.ZeroSumNormal("u", pm.HalfFlat("scale"), shape=30), 1, observed=y)
    with pytest.warns(PplDevicesWarning) as caught:
        CPU.find_map(model, max_steps=1, progress=False)
    assert 'integrate=["u"]' in str(caught[-1].message)
    found = CPU.find_map(model, integrate=["u"], progress=False)
    assert found.values["scale"].item() == pytest.approx(np.sqrt(y.var(ddof=1) - 1), rel=1e-5)


def test_standard_errors_take_coordinate_labels(fitted):
    best, exact = fitted[1], np.sqrt(np.diag(crossed().covariances[1]))[25:]
    np.testing.assert_allclose(best.standard_errors("item", ["c", "a"]), exact[[2, 0]], rtol=1e-3)
    assert best.standard_errors("item", "h").item() == pytest.approx(exact[7], rel=1e-3)
    by_label = best.standard_errors("user", {"users": [103, 100]})
    np.testing.assert_allclose(by_label, best.standard_errors("user", [3, 0]))
    for name, index, message in [
        ("item", "z", "\"items\" has no label 'z'"),
        ("item", {"users": 100}, 'no dimension "users"'),
        ("fixed", "a", "no coordinate labels"),
    ]:
        with pytest.raises(PplDevicesError, match=message):
            best.standard_errors(name, index)


def test_the_mode_and_its_draws_are_exported_saved_and_predicted_from(fitted, tmp_path):
    model, best = fitted
    assert to_arviz(best)["log_likelihood"]["y"].shape == (1, 1, 300)
    draws = best.draw(20, seed=0)
    CPU.save(best, tmp_path / "best")
    CPU.save(draws, tmp_path / "draws")
    assert "observed_data" in to_arviz(CPU.load(tmp_path / "best"), model=model)
    export = to_arviz(CPU.load(tmp_path / "draws"), model=model)
    assert export["posterior"]["item"].coords["items"].values.tolist() == ITEMS
    assert export["log_likelihood"]["y"].shape == (1, 20, 300)
    with model:
        pm.set_data({"x": crossed().x + 100})
        try:
            predicted = CPU.predict(model, draws, seed=0)["y"]
            with pytest.warns(PplDevicesWarning, match="data has changed"):
                to_arviz(draws)
        finally:
            pm.set_data({"x": crossed().x})
    slopes = draws.samples["fixed"][0, :, 1]
    np.testing.assert_allclose(predicted.reshape(20, -1).mean(1), 100 * slopes, atol=1.5)
