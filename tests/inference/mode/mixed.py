"""Crossed effects, and their Laplace approximation by dense algebra in NumPy."""

import functools

import numpy as np
import scipy.optimize
import scipy.stats
from scipy.special import expit

# For each likelihood: the log density, and its first and negated second derivatives in `eta`.
FAMILIES = {
    "gaussian": lambda y, eta, s: (
        scipy.stats.norm.logpdf(y, eta, s),
        (y - eta) / s**2,
        np.full_like(eta, s**-2),
    ),
    "bernoulli": lambda y, eta, _: (
        y * eta - np.logaddexp(0, eta),
        y - expit(eta),
        expit(eta) * expit(-eta),
    ),
    "poisson": lambda y, eta, _: (
        scipy.stats.poisson.logpmf(y, np.exp(eta)),
        y - np.exp(eta),
        np.exp(eta),
    ),
    "negative binomial": lambda y, eta, s: (
        scipy.stats.nbinom.logpmf(y, s, s / (s + np.exp(eta))),
        s * (y - np.exp(eta)) / (s + np.exp(eta)),
        s * (s + y) * np.exp(eta) / (s + np.exp(eta)) ** 2,
    ),
}


class Crossed:
    """`y` by an intercept, a slope, and an effect for each user and item, under flat priors."""

    def __init__(self, family="gaussian", rows=300, levels=(25, 8), scales=(0.7, 0.9), seed=0):
        rng = np.random.default_rng(seed)
        self.family, self.levels = family, levels
        self.has_spread = family in ("gaussian", "negative binomial")
        self.codes = [rng.integers(count, size=rows) for count in levels]
        self.x = rng.normal(size=rows)
        self.design = np.hstack([np.eye(n)[c] for n, c in zip(levels, self.codes, strict=True)])
        eta = 0.3 + 0.5 * self.x + self.design @ rng.normal(0, np.repeat(scales, levels))
        self.y = {
            "gaussian": rng.normal(eta, 0.8),
            "bernoulli": rng.binomial(1, expit(eta)),
            "poisson": rng.poisson(np.exp(eta)),
            "negative binomial": rng.negative_binomial(3, 3 / (3 + np.exp(eta))),
        }[family]
        self.names = ["fixed", "user_scale", "item_scale", *["spread"] * self.has_spread]

    def conditional(self, theta):
        """The log marginal density, and the mode and Hessian of the effects."""
        scales, spread = np.repeat(np.exp(theta[2:4]), self.levels), np.exp(theta[-1])
        effects, fixed = np.zeros(len(scales)), theta[0] + theta[1] * self.x
        for _ in range(100):
            log_prob, slope, bend = FAMILIES[self.family](
                self.y, fixed + self.design @ effects, spread
            )
            hessian = self.design.T @ (bend[:, None] * self.design) + np.diag(scales**-2)
            step = np.linalg.solve(hessian, self.design.T @ slope - effects / scales**2)
            if np.abs(step).max() < 1e-11:
                break
            effects = effects + step / max(1, np.abs(step).max())
        joint = log_prob.sum() + scipy.stats.norm.logpdf(effects, 0, scales).sum()
        return joint - np.linalg.slogdet(hessian / (2 * np.pi))[1] / 2, effects, hessian

    def log_marginal(self, theta):
        return self.conditional(theta)[0]

    def theta(self, values):
        """The fixed effects, and the logarithms of the scales."""
        return np.hstack([values["fixed"], *(values[name].log() for name in self.names[1:])])

    @functools.cached_property
    def optimum(self):
        start = np.zeros(4 + self.has_spread)
        return scipy.optimize.minimize(lambda t: -self.log_marginal(t), start, jac="3-point").x

    @functools.cached_property
    def covariances(self):
        """Of `theta`, and of the effects with the uncertainty in `theta`."""
        theta, steps = self.optimum, 1e-3 * np.eye(len(self.optimum))

        def slopes(function, at):
            return np.array([function(at + h) - function(at - h) for h in steps]) / 2e-3

        outer = -np.linalg.inv(slopes(functools.partial(slopes, self.log_marginal), theta))
        moves = slopes(lambda t: self.conditional(t)[1], theta)
        return outer, np.linalg.inv(self.conditional(theta)[2]) + moves.T @ outer @ moves


crossed = functools.cache(Crossed)
