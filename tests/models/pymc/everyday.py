"""Everyday PyMC models on small data, written as users write them."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest

RNG = np.random.default_rng(0)
X = RNG.normal(size=(70, 3))
REAL, POSITIVE, UNIT = RNG.normal(size=70), RNG.gamma(2, size=70), RNG.uniform(size=70)
COUNT, GROUP = RNG.poisson(2, size=70), RNG.integers(3, size=70)
RING = np.roll(np.eye(8, dtype=int), 1, 0) + np.roll(np.eye(8, dtype=int), -1, 0)
MODELS = {}


def build(name):
    with pm.Model() as built:
        MODELS[name]()
    return built


def model(function):
    MODELS[function.__name__] = function
    return function


def predictor():
    return pm.Normal("a") + X @ pm.Normal("b", shape=3)


def scan(step, **options):
    return pytensor.scan(step, return_updates=False, **options)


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
    pm.Beta("beta", s, 2, observed=UNIT)
    pm.VonMises("circular", mu / 2, s, observed=UNIT)


@model
def horseshoe():
    scales = pm.HalfCauchy("tau", 1) * pm.HalfCauchy("local", 1, shape=3)
    pm.Logistic("y", X @ (scales * pm.Laplace("z", 0, 1, shape=3)), 1, observed=REAL)


@model
def varying_intercepts():
    a = pm.Normal("a", pm.Normal("mu"), pm.HalfNormal("tau"), shape=3)
    pm.LogNormal("y", a[pm.Data("group", GROUP)], pm.Exponential("s", 1), observed=POSITIVE)


@model
def correlated_slopes():
    chol, *_ = pm.LKJCholeskyCov("c", n=2, eta=2, sd_dist=pm.Exponential.dist(1, shape=2))
    effects = (chol @ pm.Normal("z", shape=(2, 3))).T
    pm.Normal("y", effects[GROUP, 0] + effects[GROUP, 1] * X[:, 0], observed=REAL)


@model
def covariances():
    chol, *_ = pm.LKJCholeskyCov("c", n=3, eta=2, sd_dist=pm.Exponential.dist(1, shape=3))
    pm.MvNormal("y", pm.Normal("mu", shape=3), chol=chol, observed=X)
    pm.MvStudentT("t", nu=4, mu=np.zeros(3), scale=chol @ chol.T + np.eye(3), observed=X)


@model
def item_responses():
    ability, difficulty = pm.Normal("ability", shape=(10, 1)), pm.Normal("difficulty", shape=7)
    logits = pm.LogNormal("slope", shape=7) * (ability - difficulty)
    pm.Bernoulli("y", logit_p=logits, observed=(GROUP == 0).reshape(10, 7))


@model
def categories():
    pm.Categorical("softmax", logit_p=X @ pm.ZeroSumNormal("w", shape=(3, 3)), observed=GROUP)
    pm.Multinomial("multi", 6, pm.Dirichlet("p", np.ones(3)), observed=[[1, 0, 5], [2, 2, 2]])


@model
def ordinal():
    cuts = pm.Normal("cuts", [-1, 1], 2, transform=pm.distributions.transforms.ordered)
    eta = X @ pm.Normal("b", shape=3)
    pm.OrderedLogistic("logit", eta=eta, cutpoints=cuts, observed=GROUP)
    pm.OrderedProbit("probit", eta=eta, cutpoints=cuts, observed=GROUP)


@model
def mixture():
    w, mu = pm.Dirichlet("w", np.ones(3)), pm.Normal("mu", [-1, 0, 1], 1)
    pm.NormalMixture("y", w, mu, sigma=pm.HalfNormal("s", shape=3), observed=REAL)


@model
def stick_breaking():
    w = pm.StickBreakingWeights("w", alpha=pm.Gamma("alpha", 2, 1), K=3)
    pm.Mixture("y", w, pm.Poisson.dist(pm.Gamma("rate", 2, 1, shape=4)), observed=COUNT)


@model
def gaussian_process():
    kernel = pm.HalfNormal("eta") ** 2 * pm.gp.cov.Matern52(3, pm.Gamma("length", 2, 1))
    gp = pm.gp.Marginal(cov_func=kernel)
    gp.marginal_likelihood("y", X[:12], REAL[:12], sigma=pm.HalfNormal("s"))


@model
def latent_gaussian_process():
    gp = pm.gp.Latent(cov_func=pm.gp.cov.ExpQuad(3, pm.Gamma("length", 2, 2)))
    pm.Poisson("y", pt.exp(gp.prior("f", X[:8])), observed=COUNT[:8])


@model
def hilbert_space_process():
    kernel = pm.HalfNormal("eta") ** 2 * pm.gp.cov.Matern32(1, pm.LogNormal("length"))
    pm.Normal("y", pm.gp.HSGP(m=[6], c=1.5, cov_func=kernel).prior("f", X[:, :1]), observed=REAL)


@model
def splines():
    knots = np.linspace(-3, 3, 7)
    heights = pm.Normal("start") + pt.cumsum(pm.Normal("steps", 0, pm.HalfNormal("tau"), shape=7))
    basis = np.maximum(1 - abs(X[:, :1] - knots), 0)
    warped = pt.interp(X[:, 1] * pm.LogNormal("speed"), knots, heights)
    pm.Normal("y", basis @ heights + warped, observed=REAL)


@model
def change_points():
    late = pm.math.sigmoid(2 * (np.arange(70) - pm.Uniform("when", 0, 70)))
    hinge = pt.maximum(X[:, 0] - pm.Normal("knot"), 0)
    pm.Poisson("y", pm.Exponential("rate", 1) + late + hinge, observed=COUNT)


@model
def stochastic_volatility():
    walk = pm.GaussianRandomWalk("h", 0, pm.HalfNormal("s"), init_dist=pm.Normal.dist(), steps=19)
    pm.StudentT("y", nu=5, lam=pt.exp(-2 * walk), observed=REAL[:20])


@model
def autoregression():
    rho, start = pm.Normal("rho", 0, 0.5, shape=3), pm.Normal.dist(shape=2)
    pm.AR("y", rho, pm.HalfNormal("s"), constant=True, init_dist=start, observed=REAL)


@model
def garch():
    alpha, beta = pm.Beta("alpha", 2, 5), pm.Beta("beta", 2, 5)
    pm.GARCH11("y", pm.HalfNormal("omega"), alpha, beta, 1.0, observed=REAL)


@model
def moving_average():
    mu, phi, theta = (pm.Normal(name, 0, 0.5) for name in ("mu", "phi", "theta"))
    errors = scan(
        lambda last, now, error, mu, phi, theta: now - (mu + phi * last + theta * error),
        sequences=[pt.as_tensor(REAL[:-1]), pt.as_tensor(REAL[1:])],
        non_sequences=[mu, phi, theta],
        outputs_info=[REAL[0] - mu],
    )
    pm.Potential("y", pm.logp(pm.Normal.dist(0, pm.HalfNormal("s")), errors))


@model
def hidden_markov():
    moves = pt.log(pm.Dirichlet("moves", np.ones(2), shape=(2, 2)))
    emissions = pm.logp(pm.Normal.dist(pm.Normal("mu", [-1, 1])), REAL[:6, None])
    forward = scan(
        lambda emission, last, moves: pt.logsumexp(last[:, None] + moves, 0) + emission,
        sequences=[emissions[1:]],
        outputs_info=[emissions[0]],
        non_sequences=[moves],
    )
    pm.Potential("y", pt.logsumexp(forward[-1]))


@model
def media_mix():
    weights = pm.Beta("decay", 2, 2, shape=(2, 1)) ** np.arange(4)
    carried = pt.signal.convolve1d(abs(X.T[:2]), weights)[:, :70]
    pm.Normal("y", pm.HalfNormal("b", shape=2) @ pt.tanh(carried), observed=REAL)


@model
def dose_response():
    dose = POSITIVE * GROUP
    root = pt.switch(dose > 0, pt.sqrt(pm.LogNormal("k") * dose), 0.0)
    pm.Normal("y", root + dose ** pm.Gamma("hill", 4, 2), observed=REAL)


@model
def tobit():
    mu = pm.Normal("mu")
    pm.TruncatedNormal("truncated", mu, 1, lower=0, observed=POSITIVE)
    censored = pm.Normal.dist(mu + np.array([-50.0, 0, 15, 50]), 1)
    pm.Censored("censored", censored, lower=0, upper=None, observed=np.zeros(4))


@model
def survival():
    shape, scale, ends = pm.Gamma("shape", 4, 2), pt.exp(predictor()[:9]), POSITIVE[:9].clip(0, 2)
    pm.Censored("weibull", pm.Weibull.dist(shape, scale), None, 2, observed=ends)
    pm.Censored("gamma", pm.Gamma.dist(shape, 1 / scale), None, 2, observed=ends)


@model
def truncated_student():
    student = pm.StudentT.dist(pm.Gamma("nu", 4, 1), mu=pm.Normal("mu"), sigma=1)
    pm.Truncated("y", student, lower=-0.5, observed=POSITIVE)


@model
def hurdles():
    psi, mu, alpha = pm.Beta("psi", 2, 2), pm.Gamma("mu", 2, 0.5), pm.Gamma("alpha", 4, 2)
    pm.HurdleNegativeBinomial("counts", psi=psi, mu=mu, alpha=alpha, observed=COUNT)
    pm.HurdleGamma("amounts", psi=psi, alpha=alpha, beta=1 / mu, observed=POSITIVE * GROUP)


@model
def missing_data():
    with pytest.warns(pm.exceptions.ImputationWarning):
        pm.Normal("y", predictor(), pm.HalfNormal("s"), observed=np.where(GROUP, REAL, np.nan))


@model
def moving_bounds():
    top = pm.HalfNormal("top", 2)
    pm.Normal("y", pm.Uniform("x", -1, top), observed=pm.Data("data", REAL))


@model
def spatial():
    smooth = pm.ICAR("smooth", W=RING, sigma=pm.HalfNormal("s"))
    proper = pm.CAR("proper", np.zeros(8), RING, pm.Beta("alpha", 2, 2), pm.Gamma("tau", 2, 2))
    pm.Poisson("y", pt.exp(smooth + proper), observed=COUNT[:8])


@model
def stationary_state_space():
    transition = pm.Normal("A", 0, 0.2, shape=(2, 2))
    state = pt.linalg.solve_discrete_lyapunov(transition, pt.eye(2))
    noise = pt.fill_diagonal(pt.full((1, 1), 0.1), pm.HalfNormal("s"))
    pm.MvNormal("y", np.zeros(3), pt.linalg.block_diag(state, noise), observed=X)


@model
def named_dimensions():
    import pymc.dims as pmd

    pm.modelcontext(None).add_coords({"row": range(70), "column": list("abc")})
    x = pmd.Data("x", X, dims=("row", "column"))
    mean = pmd.Deterministic("mean", x.dot(pmd.Normal("b", dims="column")))
    pmd.Normal("y", mean, pmd.HalfNormal("s"), observed=pmd.as_xtensor(REAL, dims=("row",)))
