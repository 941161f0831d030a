"""PyMC twins of three models in examples/problems/posteriors.py, for nutpie."""

import pymc as pm


def eight_schools(y, sigma):
    mu, tau = pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5)
    z = pm.Normal("z", shape=len(y))
    pm.Normal("y", pm.Deterministic("theta", mu + tau * z), sigma, observed=y)


def radon(county, floor, log_radon):
    mu, beta = pm.Normal("mu", 0, 10), pm.Normal("beta", 0, 10)
    tau, sigma = pm.HalfNormal("tau"), pm.HalfNormal("sigma")
    z = pm.Normal("z", shape=85)
    pm.Normal("log_radon", mu + tau * z[county] + beta * floor, sigma, observed=log_radon)


def diamonds(x, log_price):
    b = pm.Normal("b", shape=x.shape[1])
    intercept = pm.StudentT("Intercept", nu=3, mu=8, sigma=10)
    sigma = pm.HalfStudentT("sigma", nu=3, sigma=10)
    pm.Normal("log_price", intercept + (x - x.mean(0)) @ b, sigma, observed=log_price)
