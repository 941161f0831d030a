"""The models of `posteriors.py`, written in PyMC. They take the same arguments, as NumPy arrays."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.distributions.transforms import Chain, log, ordered


def eight_schools(y, sigma):
    mu, tau = pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5)
    z = pm.Normal("z", shape=len(y))
    pm.Normal("y", pm.Deterministic("theta", mu + tau * z), sigma, observed=y)


def radon(county, floor, log_radon):
    mu, beta = pm.Normal("mu", 0, 10), pm.Normal("beta", 0, 10)
    tau, sigma = pm.HalfNormal("tau"), pm.HalfNormal("sigma")
    z = pm.Normal("z", shape=85)
    pm.Normal("log_radon", mu + tau * z[county] + beta * floor, sigma, observed=log_radon)


def kid_score(mom_iq, score):
    beta, sigma = pm.Flat("beta", shape=2), pm.HalfCauchy("sigma", 2.5)
    pm.Normal("score", beta[0] + beta[1] * mom_iq, sigma, observed=score)


def diamonds(x, log_price):
    b = pm.Normal("b", shape=x.shape[1])
    intercept = pm.StudentT("Intercept", nu=3, mu=8, sigma=10)
    sigma = pm.HalfStudentT("sigma", nu=3, sigma=10)
    pm.Normal("log_price", intercept + (x - x.mean(0)) @ b, sigma, observed=log_price)


def ar5(y):
    alpha, beta = pm.Normal("alpha", 0, 10), pm.Normal("beta", 0, 10, shape=5)
    lags = np.stack([y[5 - k : -k] for k in range(1, 6)], axis=-1)
    pm.Normal("y", alpha + lags @ beta, pm.HalfCauchy("sigma", 2.5), observed=y[5:])


def gp_poisson(x, counts):
    rho, alpha = pm.Gamma("rho", 25, 4), pm.HalfNormal("alpha", 2)
    cov = alpha**2 * pt.exp(-0.5 * ((x[:, None] - x) / rho) ** 2)
    factor = pt.linalg.cholesky(cov + 1e-10 * np.eye(len(x)))
    f = pm.Deterministic("f", factor @ pm.Normal("z", shape=len(x)))
    pm.Poisson("counts", pt.exp(f), observed=counts)


def gauss_mix(y):
    mu = pm.Normal("mu", 0, 2, shape=2, transform=ordered, initval=[-1, 1])
    sigma, theta = pm.HalfNormal("sigma", 2, shape=2), pm.Beta("theta", 5, 5)
    pm.NormalMixture("y", [theta, 1 - theta], mu, sigma=sigma, observed=y)


def garch(y):
    mu, alpha0, alpha1 = pm.Flat("mu"), pm.HalfFlat("alpha0"), pm.Uniform("alpha1")
    beta1 = pm.Deterministic("beta1", pm.Uniform("share") * (1 - alpha1))
    pm.Potential("flat_in_beta1", pt.log1p(-alpha1))
    shocks = pm.GARCH11.dist(alpha0, alpha1, beta1, initial_vol=0.5, shape=len(y))
    pm.Potential("y", pm.logp(shocks, y - mu))


def hmm(y):
    rows = [pm.Dirichlet(name, np.ones(2)) for name in ("theta1", "theta2")]
    mu = pm.Normal("mu", [3, 10], 1, transform=Chain([log, ordered]))
    emission = pm.logp(pm.Normal.dist(mu, 1), y[:, None])
    forward = pytensor.scan(
        lambda step, last, transition: pt.logsumexp(last[:, None] + transition, axis=0) + step,
        sequences=[emission[1:]],
        outputs_info=[emission[0]],
        non_sequences=[pt.log(pt.stack(rows))],
        return_updates=False,
    )
    pm.Potential("y", pt.logsumexp(forward[-1]))


def twin(name, args):
    """The `pm.Model` for a name and arguments from `posteriors.load`."""
    with pm.Model() as model:
        globals()[name](*(arg.numpy() for arg in args))
    return model
