"""The torch form of a PyMC model has PyMC's own log density, and derivatives to match."""

import numpy as np
import pytest
import torch

from ppl_devices.core.placement import CPU, Placement

pm = pytest.importorskip("pymc")
pytensor = pytest.importorskip("pytensor")
pt = pytest.importorskip("pytensor.tensor")

from ppl_devices.models.pymc.density import PyMCDensity  # noqa: E402

RNG = np.random.default_rng(0)
X = RNG.normal(size=(70, 3))
REAL, POSITIVE, UNIT = RNG.normal(size=70), RNG.gamma(2, size=70), RNG.uniform(size=70)
COUNT, GROUP = RNG.poisson(2, size=70), RNG.integers(3, size=70)
MODELS = {}


def model(build):
    MODELS[build.__name__] = build
    return build


def predictor():
    return pm.Normal("a") + X @ pm.Normal("b", shape=3)


@model
def binary():
    eta = predictor()
    pm.Bernoulli("logit", logit_p=eta, observed=GROUP == 0)
    pm.Bernoulli("probit", pm.math.invprobit(eta / 3), observed=GROUP == 1)
    pm.Binomial("binomial", 12, pm.math.sigmoid(eta), observed=COUNT)
    pm.BetaBinomial("beta", n=12, alpha=pt.exp(eta), beta=2, observed=COUNT)


@model
def counts():
    rate, alpha = pt.exp(predictor()), pm.Exponential("alpha", 1)
    pm.Poisson("poisson", rate * (COUNT + GROUP > 0), observed=COUNT)
    pm.NegativeBinomial("negative", mu=rate, alpha=alpha, observed=COUNT)
    pm.ZeroInflatedPoisson("inflated", psi=pm.Beta("psi", 2, 2), mu=rate, observed=COUNT)
    pm.Geometric("geometric", 1 / (1 + rate), observed=COUNT + 1)


@model
def continuous():
    mu, s = pm.Uniform("mu", -2, 3), pm.HalfStudentT("s", 3, 1)
    pm.StudentT("t", nu=pm.Gamma("nu", 2, 0.1), mu=mu, sigma=s, observed=REAL)
    pm.SkewNormal("skew", mu=mu, sigma=s, alpha=0.5, observed=REAL)
    pm.Weibull("weibull", s, pm.InverseGamma("scale", 3, 2), observed=POSITIVE)
    pm.LogNormal("lognormal", mu, s, observed=POSITIVE)
    pm.Beta("beta", s, 2, observed=UNIT)
    pm.Logistic("logistic", mu, s, observed=REAL)
    pm.VonMises("circular", mu / 2, s, observed=UNIT)


@model
def far_tails():
    mu = pm.Normal("mu")
    pm.TruncatedNormal("truncated", mu, 1, lower=0, observed=POSITIVE)
    censored = pm.Normal.dist(mu + np.array([-50.0, 0, 15, 50]), 1)
    pm.Censored("censored", censored, lower=0, upper=None, observed=np.zeros(4))


@model
def categories():
    weights = pm.ZeroSumNormal("w", shape=(3, 3))
    pm.Categorical("softmax", logit_p=X @ weights, observed=GROUP)
    pm.Multinomial("multi", 6, pm.Dirichlet("p", np.ones(3)), observed=[[1, 0, 5], [2, 2, 2]])
    ordered = pm.distributions.transforms.ordered
    cuts = pm.Normal("cuts", [-1, 1], 2, transform=ordered)
    pm.OrderedLogistic("ordinal", eta=X @ weights[0], cutpoints=cuts, observed=GROUP)


@model
def mixture():
    w, mu = pm.Dirichlet("w", np.ones(3)), pm.Normal("mu", [-1, 0, 1], 1)
    pm.NormalMixture("y", w, mu, sigma=pm.HalfNormal("s", shape=3), observed=REAL)


@model
def covariances():
    chol, *_ = pm.LKJCholeskyCov("c", n=3, eta=2, sd_dist=pm.Exponential.dist(1, shape=3))
    pm.MvNormal("y", pm.Normal("mu", shape=3), chol=chol, observed=X)
    pm.MvStudentT("t", nu=4, mu=np.zeros(3), scale=chol @ chol.T + np.eye(3), observed=X)


@model
def gaussian_process():
    kernel = pm.HalfNormal("eta") ** 2 * pm.gp.cov.Matern52(3, pm.Gamma("length", 2, 1))
    gp = pm.gp.Marginal(cov_func=kernel)
    gp.marginal_likelihood("y", X[:12], REAL[:12], sigma=pm.HalfNormal("s"))


@model
def time_series():
    start = pm.Normal.dist(0, 1)
    walk = pm.GaussianRandomWalk("walk", sigma=pm.HalfNormal("s"), init_dist=start, steps=9)
    pm.Normal("y", walk, observed=REAL[:10])
    pm.AR("ar", pm.Normal("rho", shape=2), init_dist=pm.Normal.dist(shape=2), observed=REAL)
    alpha, beta = pm.Beta("alpha", 2, 5), pm.Beta("beta", 2, 5)
    pm.GARCH11("garch", 0.5, alpha, beta, 1.0, observed=REAL[:12])


@model
def indexing():
    w = pm.Normal("w", shape=(3, 4))
    filled = pt.zeros((3, 4))[GROUP[:9], GROUP[9:18]].inc(w[0, 1])
    filled = filled[::-1, 1:3].set(w[:, :2])[[0, 0, 2]].inc(w)
    parts = [w[GROUP, -1], w[:, [3, 0]].ravel(), w[REAL[:3] > 0].ravel(), filled.ravel()]
    parts += [pt.sort(w[0]), pt.cumsum(w, 1).prod(0), pt.repeat(w[1], 2), w.max(0), pt.diag(w)]
    parts += [w[pt.argmax(w[:, 0])], pt.einsum("ij,kj->ik", w, w).ravel(), pt.logsumexp(w, 0)]
    joined = pt.concatenate(parts)
    pm.Potential("p", pt.sin(joined + pt.arange(joined.size)).sum())


@model
def indices_that_vary():
    """NumPy, unlike torch, puts an array's axis first if a slice parts it from an integer."""
    w = pm.Normal("w", shape=(3, 3, 3))
    order, best = pt.argsort(w[0, 0]), pt.argmax(w[1, 1])
    parts = [
        w[1, :, order],
        w[order, :, 2],
        w[best, :, [2, 0, 1]],
        w[:, best, order],
        w[best, :, 0],
    ]
    joined = pt.concatenate([part.ravel() for part in parts])
    pm.Potential("p", pt.sin(joined + pt.arange(joined.size)).sum())


@model
def flags():
    w = pm.Normal("w", 1, shape=(3, 3))
    pm.Normal("y", w * pt.dot(w > 0, w > 0) + w[0] * pt.argmax(w > 1, axis=1), observed=X[:3])


@model
def missing_data():
    with pytest.warns(pm.exceptions.ImputationWarning):
        pm.Normal("y", predictor(), pm.HalfNormal("s"), observed=np.where(GROUP, REAL, np.nan))


@model
def zero_doses():
    pm.Normal("y", (POSITIVE * GROUP) ** pm.Gamma("hill", 4, 2), observed=REAL)


@model
def alike_branches():
    a, b = predictor(), pm.Normal("c")
    pairs = [(pt.exp(a), pt.exp(-a)), (pt.sin(-a), pt.sin(a)), (pt.tanh(a), pt.tanh(b))]
    for index, pair in enumerate(pairs):
        pm.Normal(f"y{index}", pt.switch(GROUP, *pair) + pt.switch(a > b, *pair), observed=REAL)


@model
def moving_bounds():
    top = pm.HalfNormal("top", 2)
    pm.Normal("y", pm.Uniform("x", -1, top), observed=pm.Data("data", REAL))


def densities(name, device):
    with pm.Model() as built:
        MODELS[name]()
    density = PyMCDensity(built, Placement(device, torch.float64))
    noise = torch.randn(density.layout.size, dtype=torch.float64)
    return built, density, density.start + 0.2 * noise.to(device)


def gradient(density, flat):
    flat = flat.detach().requires_grad_()
    return flat, torch.autograd.grad(density.log_prob(flat), flat, create_graph=True)[0]


@pytest.mark.parametrize("name", MODELS)
def test_density_is_pymcs_and_twice_differentiable_on_both_devices(name, device):
    built, density, flat = densities(name, device)
    assert density.host_ops == ()
    assert density.placement.device == device
    pieces = density.layout.split(flat.cpu())
    point = {built.rvs_to_values[rv].name: pieces[rv.name].numpy() for rv in built.free_RVs}
    with pytensor.config.change_flags(cxx=""):
        expected = built.compile_logp(jacobian=False, mode="FAST_COMPILE")(point)
    assert density.log_prob(flat).item() == pytest.approx(expected, rel=1e-7)

    step = 1e-6 * torch.randn_like(flat)
    leaf, slope = gradient(density, flat)
    rise = density.log_prob(flat + step) - density.log_prob(flat - step)
    assert (2 * slope @ step).item() == pytest.approx(rise.item(), rel=1e-5)
    (bend,) = torch.autograd.grad(slope, leaf, step)
    change = gradient(density, flat + step)[1] - gradient(density, flat - step)[1]
    assert (2 * bend - change).norm() < 1e-5 * change.norm()

    on_cpu = PyMCDensity(built, Placement(CPU, torch.float64))
    torch.testing.assert_close(gradient(on_cpu, flat.cpu())[1], slope.cpu())
