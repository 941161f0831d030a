"""NumPyro twins of examples/problems/posteriors.py: the same densities, in NumPyro's idiom."""

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax.scipy.special import logsumexp
from numpyro import factor, plate, sample
from numpyro.distributions import constraints

numpyro.enable_x64()


def flat(support=constraints.real, shape=()):
    return dist.ImproperUniform(support, (), shape)


def eight_schools(y, sigma):
    mu = sample("mu", dist.Normal(0.0, 5.0))
    tau = sample("tau", dist.HalfCauchy(5.0))
    with plate("school", len(y)):
        z = sample("z", dist.Normal(0.0, 1.0))
        sample("y", dist.Normal(numpyro.deterministic("theta", mu + tau * z), sigma), obs=y)


def radon(county, floor, log_radon):
    mu = sample("mu", dist.Normal(0.0, 10.0))
    beta = sample("beta", dist.Normal(0.0, 10.0))
    tau = sample("tau", dist.HalfNormal(1.0))
    sigma = sample("sigma", dist.HalfNormal(1.0))
    with plate("county", 85):
        z = sample("z", dist.Normal(0.0, 1.0))
    sample("log_radon", dist.Normal(mu + tau * z[county] + beta * floor, sigma), obs=log_radon)


def kid_score(mom_iq, score):
    beta = sample("beta", flat(shape=(2,)))
    sigma = sample("sigma", dist.HalfCauchy(2.5))
    sample("score", dist.Normal(beta[0] + beta[1] * mom_iq, sigma), obs=score)


def diamonds(x, log_price):
    b = sample("b", dist.Normal(jnp.zeros(x.shape[1]), 1.0).to_event(1))
    intercept = sample("Intercept", dist.StudentT(3.0, 8.0, 10.0))
    sigma = sample("sigma", dist.FoldedDistribution(dist.StudentT(3.0, 0.0, 10.0)))
    # Centred by NumPy, as JAX traces, and so only once.
    sample("log_price", dist.Normal(intercept + (x - x.mean(0)) @ b, sigma), obs=log_price)


def ar5(y):
    alpha = sample("alpha", dist.Normal(0.0, 10.0))
    beta = sample("beta", dist.Normal(0.0, 10.0).expand([5]).to_event(1))
    sigma = sample("sigma", dist.HalfCauchy(2.5))
    lags = jnp.stack([y[5 - k : -k] for k in range(1, 6)], axis=-1)
    sample("y", dist.Normal(alpha + lags @ beta, sigma), obs=y[5:])


def gp_poisson(x, counts):
    rho = sample("rho", dist.Gamma(25.0, 4.0))
    alpha = sample("alpha", dist.HalfNormal(2.0))
    z = sample("z", dist.Normal(jnp.zeros(len(x)), 1.0).to_event(1))
    cov = alpha**2 * jnp.exp(-0.5 * ((x[:, None] - x) / rho) ** 2)
    f = numpyro.deterministic("f", jnp.linalg.cholesky(cov + 1e-10 * jnp.eye(len(x))) @ z)
    sample("counts", dist.Poisson(jnp.exp(f)), obs=counts)


def gauss_mix(y):
    mu = sample("mu", flat(constraints.ordered_vector, (2,)))
    factor("mu_prior", dist.Normal(0.0, 2.0).log_prob(mu).sum())
    sigma = sample("sigma", dist.HalfNormal(2.0).expand([2]).to_event(1))
    theta = sample("theta", dist.Beta(5.0, 5.0))
    # Summed out by a mixture, which NumPyro compiles sooner than it does an enumerated site.
    weights = dist.Categorical(jnp.stack([theta, 1 - theta]))
    sample("y", dist.MixtureSameFamily(weights, dist.Normal(mu, sigma)), obs=y)


def garch(y):
    mu = sample("mu", flat())
    alpha0 = sample("alpha0", flat(constraints.positive))
    alpha1 = sample("alpha1", dist.Uniform(0.0, 1.0))
    share = sample("share", dist.Uniform(0.0, 1.0))
    beta1 = numpyro.deterministic("beta1", share * (1 - alpha1))
    factor("flat_in_beta1", jnp.log1p(-alpha1))
    shocks = alpha0 + alpha1 * (y - mu) ** 2
    _, variance = jax.lax.scan(lambda last, shock: (shock + beta1 * last, last), 0.25, shocks)
    sample("y", dist.Normal(mu, jnp.sqrt(variance)), obs=y)


def hmm(y):
    theta1 = sample("theta1", dist.Dirichlet(jnp.ones(2)))
    theta2 = sample("theta2", dist.Dirichlet(jnp.ones(2)))
    mu = sample("mu", flat(constraints.positive_ordered_vector, (2,)))
    factor("mu_prior", dist.Normal(jnp.array([3.0, 10.0]), 1.0).log_prob(mu).sum())
    transition = jnp.log(jnp.stack([theta1, theta2]))
    emission = dist.Normal(mu, 1.0).log_prob(y[:, None])

    def step(forward, emitted):
        return logsumexp(forward[:, None] + transition, axis=0) + emitted, None

    factor("y", logsumexp(jax.lax.scan(step, emission[0], emission[1:])[0]))


def logistic(x, y):
    """The twin of the model in gpu.py."""
    beta = sample("beta", dist.Normal(jnp.zeros(x.shape[1]), 1.0).to_event(1))
    sample("y", dist.Bernoulli(logits=x @ beta), obs=y)
