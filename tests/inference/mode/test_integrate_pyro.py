"""`find_map(integrate=)` on Pyro models, against dense marginal likelihoods."""

import pickle
from dataclasses import replace

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import scipy.optimize
import scipy.stats
import torch
from torch.distributions import constraints

from ppl_devices import DevicePolicy, PplDevicesError, PplDevicesWarning
from tests.inference.mode.mixed import crossed

pytestmark = pytest.mark.slow
CPU = DevicePolicy("cpu")
EFFECTS = ["user", "item"]


def flat(name, support, *shape):
    return pyro.sample(name, dist.ImproperUniform(support, (), shape))


def model(data, is_centred=True):
    fixed = flat("fixed", constraints.real, 2)
    eta = fixed[0] + fixed[1] * torch.tensor(data.x)
    for name, count, codes in zip(EFFECTS, data.levels, data.codes, strict=True):
        scale = flat(f"{name}_scale", constraints.positive)
        with pyro.plate(f"{name}s", count):
            effects = pyro.sample(name, dist.Normal(0.0, scale if is_centred else 1.0))
        effects = pyro.deterministic(f"by_{name}", effects if is_centred else scale * effects)
        eta = eta + effects[torch.tensor(codes)]
    spread = flat("spread", constraints.positive) if data.has_spread else None
    likelihood = {
        "gaussian": lambda: dist.Normal(eta, spread),
        "bernoulli": lambda: dist.Bernoulli(logits=eta),
        "poisson": lambda: dist.Poisson(eta.exp()),
        "negative binomial": lambda: dist.NegativeBinomial(spread, logits=eta - spread.log()),
    }[data.family]()
    pyro.sample("y", likelihood.to_event(1), obs=torch.tensor(data.y / 1))


def fit(*args, policy=CPU, model=model, integrate=EFFECTS, **options):
    return policy.find_map(model, args, integrate=integrate, progress=False, **options)


@pytest.fixture(scope="module")
def best():
    return fit(crossed())


@pytest.mark.parametrize(
    ("family", "is_centred"),
    [("bernoulli", False), ("poisson", True), ("negative binomial", False)],
)
def test_small_problems_have_the_exact_laplace_approximation(family, is_centred):
    data = crossed(family)
    found = fit(data, is_centred)
    log_marginal, effects, _ = data.conditional(data.optimum)
    assert found.converged and found.logp_error == 0 and found.monte_carlo_errors is None
    np.testing.assert_allclose(data.theta(found.values), data.optimum, atol=2e-5)
    assert found.logp == pytest.approx(log_marginal, abs=1e-7)
    np.testing.assert_allclose(found.values["by_user"], effects[:25], atol=2e-5)


def test_a_gaussian_model_has_its_marginal_likelihood_on_the_device(policy):
    data = crossed()
    found = fit(data, policy=policy)
    theta = data.theta(found.values)
    variances = np.repeat(np.exp(2 * theta[2:4]), data.levels)
    covariance = data.design * variances @ data.design.T + np.exp(2 * theta[4]) * np.eye(300)
    exact = scipy.stats.multivariate_normal.logpdf(data.y, theta[0] + theta[1] * data.x, covariance)
    assert found.logp == pytest.approx(exact, abs=1e-7)
    np.testing.assert_allclose(theta, data.optimum, atol=2e-5)
    assert found.engine.device == policy.device
    assert found.draw(3, seed=0).samples["user"].shape == (1, 3, 25)


def test_errors_and_draws_allow_for_the_uncertainty_in_the_scales(best):
    outer, effects = (np.sqrt(np.diag(each)) for each in crossed().covariances)
    np.testing.assert_allclose(best.standard_errors("fixed"), outer[:2], rtol=1e-3)
    relative = best.standard_errors("item_scale") / best.values["item_scale"]
    assert relative.item() == pytest.approx(outer[3], rel=1e-3)
    np.testing.assert_allclose(best.standard_errors("by_item"), effects[25:], rtol=1e-3)
    draws = best.draw(200, seed=0).samples
    np.testing.assert_allclose(draws["by_item"][0].std(0), effects[25:], rtol=0.15)
    assert draws["item_scale"].log().std().item() == pytest.approx(outer[3], rel=0.15)


def test_draws_of_non_centred_effects_keep_what_the_data_fix():
    data = crossed(levels=(25, 4), scales=(0.7, 8.0))
    found = fit(data, False)
    draws = found.draw(100, seed=0).samples
    means = draws["fixed"][0, :, :1] + draws["by_item"][0] + draws["by_user"][0].mean(1, True)
    exact = found.values["spread"].item() / np.sqrt(np.bincount(data.codes[1]))
    np.testing.assert_allclose(means.std(0), exact, rtol=0.25)


def test_draws_warn_of_a_scale_that_is_barely_off_zero():
    def weak():
        scale = flat("scale", constraints.positive)
        with pyro.plate("groups", 10):
            mean = scale * pyro.sample("u", dist.Normal(0.0, 1.0))
            pyro.sample("y", dist.Normal(mean, 1.0), obs=torch.full((10,), 1.02))

    with pytest.warns(PplDevicesWarning, match='say little about "scale"'):
        fit(model=weak, integrate="u").draw(2)


@pytest.mark.parametrize("is_centred", [True, False])
def test_a_scale_whose_optimum_is_zero_is_at_the_boundary(is_centred):
    data = crossed(scales=(0.7, 0.0), seed=0)
    assert data.optimum[3] < -5
    found = fit(data, is_centred)
    assert found.converged and found.at_boundary == ("item_scale",)
    assert found.values["item_scale"] < 1e-4
    assert found.logp == pytest.approx(data.log_marginal(data.optimum), abs=1e-4)
    with pytest.raises(PplDevicesError, match='boundary of "item_scale"'):
        found.standard_errors("item_scale")
    with pytest.warns(PplDevicesWarning, match='hold "item_scale" on the boundary'):
        errors = found.standard_errors("fixed")
    variances = np.repeat(np.exp(2 * data.optimum[2:4]), data.levels)
    covariance = data.design * variances @ data.design.T + np.exp(2 * data.optimum[4]) * np.eye(300)
    x = np.c_[np.ones(300), data.x]
    exact = np.diag(np.linalg.inv(x.T @ np.linalg.solve(covariance, x))) ** 0.5
    np.testing.assert_allclose(errors, exact, rtol=0.01)


def test_a_large_problem_is_within_its_reported_monte_carlo_error():
    rng = np.random.default_rng(0)
    codes, count = [torch.tensor(rng.integers(1100, size=5000)) for _ in EFFECTS], 1100
    y = sum(rng.normal(0, 0.8, count)[each] for each in codes) + rng.normal(size=5000)

    def large():
        scale = flat("scale", constraints.positive)
        effects = [
            pyro.sample(n, dist.Normal(0.0, 1.0).expand([count]).to_event(1)) for n in EFFECTS
        ]
        eta = scale * (effects[0][codes[0]] + effects[1][codes[1]])
        pyro.sample("y", dist.Normal(eta, 1.0).to_event(1), obs=torch.tensor(y))

    design = scipy.sparse.hstack([scipy.sparse.eye_array(count).tocsr()[c.numpy()] for c in codes])
    values, vectors = np.linalg.eigh((design.T @ design).toarray())
    squares = (vectors.T @ (design.T @ y)) ** 2

    def loss(scale):
        explained = (squares / (values + scale**-2)).sum()
        return (
            np.log1p(scale**2 * values).sum() + y @ y - explained + 5000 * np.log(2 * np.pi)
        ) / 2

    exact, found = scipy.optimize.minimize_scalar(loss, (0.5, 1)), fit(model=large)
    error = found.monte_carlo_errors["scale"].item()
    assert found.converged and "Monte Carlo" in found.message
    assert 0 < error < 1e-3 and abs(found.values["scale"] - exact.x) < 4 * error
    assert 0 < found.logp_error < 0.5 and abs(found.logp + exact.fun) < 4 * found.logp_error


def test_two_large_nested_factors_are_exact_on_the_device(policy):
    rng = np.random.default_rng(0)
    y = sum(rng.normal(size=shape) for shape in [(150, 1, 1), (150, 8, 1), (150, 8, 3)])

    def nested():
        mean = flat("mean", constraints.real)
        for name, shape in {"school": (150, 1, 1), "pupil": (150, 8, 1)}.items():
            effects = pyro.sample(name, dist.Normal(0.0, 1.0).expand(shape).to_event(3))
            mean = mean + flat(f"{name}_scale", constraints.positive) * effects
        likelihood = dist.Normal(mean, flat("noise", constraints.positive)).expand(y.shape)
        pyro.sample("y", likelihood.to_event(3), obs=torch.tensor(y))

    found = fit(model=nested, integrate=["school", "pupil"], policy=policy)
    noise, pupils = y.var(2, ddof=1).mean(), y.mean(2).var(1, ddof=1).mean()
    exact = [y.mean((1, 2)).var() - pupils / 8, pupils - noise / 3, noise]
    scales = [found.values[name] for name in ("school_scale", "pupil_scale", "noise")]
    assert found.converged and found.logp_error == 0
    np.testing.assert_allclose(scales, np.sqrt(exact), atol=1e-5)
    assert found.draw(2, seed=0).samples["pupil"].isfinite().all()


def test_probes_that_tie_in_a_balanced_design_are_not_taken_for_exact():
    rng, (users, items) = np.random.default_rng(0), (3600, 43)  # Two probes of 43 signs tie.
    y = rng.normal(size=(users, 1)) + rng.normal(size=items) + rng.normal(size=(users, items))

    def balanced():
        user = pyro.sample("user", dist.Normal(0.0, 1.0).expand([users]).to_event(1))
        item = pyro.sample("item", dist.Normal(0.0, 1.0).expand([items]).to_event(1))
        pyro.sample("y", dist.Normal(user[:, None] + item, 1.0).to_event(2), obs=torch.tensor(y))

    # The covariance has four eigenvalues: for the mean, each factor, and the residuals.
    by_user, by_item = y.mean(1, keepdims=True) - y.mean(), y.mean(0) - y.mean()
    parts = [y.mean(), by_user, by_item, y - y.mean() - by_user - by_item]
    squares = np.array([np.mean(part**2) * y.size for part in parts])
    values = np.array([1 + users + items, 1 + items, 1 + users, 1])
    counts = np.array([1, users - 1, items - 1, (users - 1) * (items - 1)])
    found = fit(model=balanced)
    assert found.logp_error == 0
    exact = -(counts * np.log(2 * np.pi * values) + squares / values).sum() / 2
    assert found.logp == pytest.approx(exact, abs=1e-5)


def test_only_the_integrated_variables_have_jacobians():
    counts = torch.tensor([3.0, 0, 9, 4, 1, 14, 2, 6])

    def frailty():
        rate = pyro.sample("rate", dist.Exponential(1.0))
        with pyro.plate("units", 8):
            pyro.sample("y", dist.Poisson(pyro.sample("own", dist.Gamma(2.0, rate))), obs=counts)

    def loss(rate):  # In the logarithm, each integrand is exp(a * u - b * exp(u)).
        a, b = 2 + counts.numpy(), 1 + rate
        peak = a * np.log(a / b) - a + np.log(2 * np.pi / a) / 2
        return rate - (peak + 2 * np.log(rate) - torch.lgamma(counts + 1).numpy()).sum()

    exact = scipy.optimize.minimize_scalar(loss, bounds=(0.01, 3), options={"xatol": 1e-8})
    found = fit(model=frailty, integrate="own")
    assert found.values["rate"].item() == pytest.approx(exact.x, abs=1e-5)
    assert found.logp == pytest.approx(-exact.fun, abs=1e-7)


def test_everything_may_be_integrated_and_any_operation_may_be_used():
    y = torch.linspace(0, 1, 30, dtype=torch.float64)

    def walk():
        steps = pyro.sample("steps", dist.Normal(0.0, 1.0).expand([30]).to_event(1))
        pyro.sample("y", dist.Normal(steps.cumsum(0), 1.0).to_event(1), obs=y)

    sums = np.tril(np.ones((30, 30)))
    exact = scipy.stats.multivariate_normal.logpdf(y, cov=sums @ sums.T + np.eye(30))
    for limit in (None, 1000):  # The second has no room for the Hessian, and uses autograd.
        found = fit(model=walk, integrate="steps", policy=DevicePolicy("cpu", memory_limit=limit))
        assert found.converged and found.logp == pytest.approx(exact, abs=1e-7)


def test_a_float32_policy_still_integrates_in_float64(best):
    found = fit(crossed(), policy=DevicePolicy("cpu", dtype=torch.float32), init=best)
    assert found.logp == pytest.approx(best.logp, abs=1e-7) and "float64" in found.engine.reason


def test_a_result_is_saved_and_pickled_with_what_was_integrated(best, tmp_path):
    best = replace(best, logp_error=0.25, monte_carlo_errors={"fixed": torch.tensor([0.5, 2.0])})
    CPU.save(best, tmp_path / "best")
    for copy in (CPU.load(tmp_path / "best"), pickle.loads(pickle.dumps(best))):
        assert (copy.integrated, copy.logp, copy.logp_error) == (("user", "item"), best.logp, 0.25)
        assert copy.monte_carlo_errors["fixed"].tolist() == [0.5, 2.0]
        with pytest.raises(PplDevicesError, match=r"init=result, integrate=\['user', 'item'\]"):
            copy.draw(2)


def test_separable_data_have_no_maximum():
    data = crossed("bernoulli")
    y, is_marked = torch.tensor(data.y / 1), torch.tensor((data.x > 1) & (data.y == 1))

    def separable():
        item = pyro.sample("item", dist.Normal(0.0, 1.0).expand([8]).to_event(1))
        eta = item[data.codes[1]] + flat("mark", constraints.real) * is_marked
        pyro.sample("y", dist.Bernoulli(logits=eta).to_event(1), obs=y)

    with pytest.warns(PplDevicesWarning, match='no maximum at a finite value of "mark"'):
        assert not fit(model=separable, integrate="item").converged


def test_a_spent_budget_gives_the_best_point_so_far():
    for budget in ({"max_steps": 1}, {"max_evaluations": 1}):
        with pytest.warns(PplDevicesWarning, match="budget"):
            assert not fit(crossed(), **budget).converged


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"integrate": ["users"]}, '"users", but the model.* "fixed", "user_scale", "user"'),
        ({"integrate": "by_user"}, "name the effects that it is made from"),
        ({"integrate": True}, "must be the names of variables"),
        ({"shard_sites": "y"}, "cannot be combined"),
    ],
)
def test_bad_names_are_refused(options, message):
    with pytest.raises(PplDevicesError, match=message):
        fit(crossed(), **options)


def test_effects_without_a_smooth_peak_are_refused():
    def lasso():
        beta = pyro.sample("beta", dist.Laplace(0.0, 1.0).expand([3]).to_event(1))
        pyro.sample("y", dist.Normal(beta, 1.0).to_event(1), obs=torch.tensor([0.3, 2.0, -0.5]))

    with pytest.raises(PplDevicesError, match='Cannot integrate "beta" out'):
        fit(model=lasso, integrate="beta")


@pytest.mark.parametrize("is_centred", [True, False])
def test_a_joint_mode_warns_of_a_free_scale_and_gives_the_call(is_centred):
    with pytest.warns(PplDevicesWarning) as caught:
        fit(crossed(), is_centred, integrate=None, max_steps=1)
    (message,) = (str(w.message) for w in caught if "many effects" in str(w.message))
    assert '"user_scale", "item_scale", and' in message and 'integrate=["user", "item"]' in message


@pytest.mark.parametrize("role", ["log scale", "mean"])
def test_a_log_scale_is_warned_of_but_a_mean_is_not(role, recwarn):
    def hierarchy():
        free = pyro.sample("free", dist.Normal(0.0, 1.0))
        prior = dist.Normal(free, 1.0) if role == "mean" else dist.Normal(0.0, free.exp())
        with pyro.plate("groups", 30):
            pyro.sample("y", dist.Normal(pyro.sample("u", prior), 0.1), obs=torch.arange(30.0))

    fit(model=hierarchy, integrate=None)
    assert any('set by "free"' in str(w.message) for w in recwarn) == (role == "log scale")
