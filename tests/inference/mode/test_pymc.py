"""`find_map` on PyMC models, against closed forms, dense twins and `pm.find_MAP`."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import scipy.optimize
import scipy.sparse as sp
import scipy.special
import torch
from pytensor import sparse as stock
from pytensor.graph.op import Op

from ppl_devices import DevicePolicy, PplDevicesError, PplDevicesWarning
from problems import sparse as problems
from tests.inference.mode.support import (
    POOLED_MEAN,
    SCHOOL_EFFECTS,
    SCHOOL_ERRORS,
    assert_close,
    design,
    fit,
    joint_mode,
    logistic_mode,
)

pytestmark = pytest.mark.slow

X, ETA, RNG = design()
CLICKED, MEASURED = RNG.logistic(size=300) < ETA, ETA + RNG.normal(size=300)
sparse = DevicePolicy("cpu").sparse
PRODUCTS = {
    "ours": lambda m, b: sparse(m) @ b,
    "ours, transposed": lambda m, b: sparse(m.T).T @ b,
    "ours, stacked rows": lambda m, b: pt.concatenate([sparse(m)[:99] @ b, sparse(m)[99:] @ b]),
    "structured_dot": lambda m, b: stock.structured_dot(as_stock(m), b[:, None])[:, 0],
    "stock dot, CSC": lambda m, b: stock.dot(as_stock(m, sp.csc_matrix), b),
    "stock shared": lambda m, b: stock.dot(pytensor.shared(sp.csr_matrix(m)), b),
}


def as_stock(matrix, kind=sp.csr_matrix):
    return stock.as_sparse_variable(kind(matrix))


def logistic(matrix=X, y=CLICKED, product=PRODUCTS["ours"]):
    with pm.Model() as model:
        beta = pm.Normal("beta", shape=matrix.shape[1])
        pm.Bernoulli("y", logit_p=product(matrix, beta), observed=y)
    return model


def schools(centred):
    with pm.Model() as model:
        mu, tau = pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5)
        if centred:
            theta = pm.Normal("theta", mu, tau, shape=8)
        else:
            theta = pm.Deterministic("theta", mu + tau * pm.Normal("z", shape=8))
        pm.Normal("y", theta, SCHOOL_ERRORS, observed=SCHOOL_EFFECTS)
    return model


@pytest.mark.parametrize("product", PRODUCTS)
def test_logistic_regression_reaches_the_dense_newton_mode(product, device):
    for place in (torch.device("cpu"), device):
        best = fit(logistic(product=PRODUCTS[product]), device=place)
        assert best.converged and not best.at_boundary
        assert (best.engine.device, best.engine.reason) == (place, None)
        assert_close(best.values["beta"], logistic_mode(X, CLICKED)[0])


@pytest.mark.parametrize("family", ["normal", "poisson", "negative binomial"])
def test_a_hierarchy_with_two_sparse_terms_agrees_with_pymc_on_the_dense_twin(family, device):
    rng = np.random.default_rng(1)
    groups = problems.one_hot(np.arange(300) % 6)
    mean = np.exp(1 + ETA + groups @ np.linspace(-1, 1, 6))
    measured, counts = rng.normal(np.log(mean), 0.5), rng.negative_binomial(4, 4 / (4 + mean))

    def build(hold):
        with pm.Model() as model:
            effects = pm.HalfNormal("tau") * pm.Normal("z", shape=6)
            eta = pm.Normal("a", 0, 5) + hold(X) @ pm.Normal("b", shape=40) + hold(groups) @ effects
            if family == "normal":
                pm.Normal("y", eta, pm.HalfNormal("sigma"), observed=measured)
            elif family == "poisson":
                pm.Poisson("y", pt.exp(eta), observed=counts)
            else:
                alpha = pm.Exponential("alpha", 0.1)
                pm.NegativeBinomial("y", mu=pt.exp(eta), alpha=alpha, observed=counts)
        return model

    best, twin = fit(build(sparse), device=device), build(lambda m: pt.as_tensor(m.toarray()))
    with pytensor.config.change_flags(cxx="", mode=pytensor.compile.Mode("py", "fast_compile")):
        tight = {"ftol": 0, "gtol": 1e-8, "maxcor": 50}
        expected, raw = pm.find_MAP(model=twin, progressbar=False, options=tight, return_raw=True)
    assert best.converged
    assert best.logp == pytest.approx(-raw.fun, abs=1e-6)
    for name, value in best.values.items():
        assert_close(value, expected[name], 1e-4)


def test_real_text_data_takes_few_passes_and_ends_within_the_promised_error():
    matrix, spam = problems.sms_spam()
    best = fit(logistic(matrix, spam))
    beta = best.values["beta"].numpy()
    # The prior keeps all curvature above 1, so the gradient's norm bounds the error.
    assert np.linalg.norm(matrix.T @ (spam - scipy.special.expit(matrix @ beta)) - beta) < 1e-5
    assert best.converged and best.evaluations < 250


def test_a_matrix_too_large_to_densify_with_as_many_parameters():
    size, rng = 200_000, np.random.default_rng(0)
    entries, y = rng.integers(3, size=size), rng.normal(size=size)
    with pm.Model() as model:
        held = sparse(sp.diags_array(entries, dtype=int))
        pm.Normal("y", held @ pm.Normal("b", shape=size), 1, observed=y)
    best = fit(model)
    assert_close(best.values["b"], entries * y / (entries**2 + 1))
    assert_close(best.standard_errors("b", [7, 8]), (entries[7:9] ** 2 + 1) ** -0.5)


def test_modes_are_of_the_constrained_density_without_a_jacobian():
    with pm.Model() as model:
        pm.Gamma("g", 3, 2)
        pm.Binomial("k", 10, pm.Beta("p", 2, 3), observed=7)
        pm.Multinomial("c", 9, pm.Dirichlet("w", [2, 2, 3]), observed=[0, 4, 5])
    best = fit(model)
    assert_close(best.values["g"], 1)
    assert_close(best.values["p"], 8 / 13)
    assert_close(best.values["w"], np.array([1, 5, 7]) / 13)


def test_badly_scaled_columns_give_least_squares():
    rng = np.random.default_rng(0)
    x = np.c_[np.ones(99), 2000 + rng.integers(9, size=99), rng.normal(size=(99, 2)) * [1e6, 1e-4]]
    y = x @ [5, 3, 1e-3, 1e4] + rng.normal(size=99)
    with pm.Model() as model:
        pm.Normal("y", x @ pm.Flat("b", shape=4), pm.HalfFlat("s"), observed=y)
    best, units = fit(model), np.abs(x).max(0)
    expected = np.linalg.lstsq(x / units, y, rcond=None)[0] / units
    np.testing.assert_allclose(best.values["b"], expected, rtol=1e-6)
    assert_close(best.values["s"], (y - x @ expected).std())


def test_a_start_with_saturated_logits_has_a_finite_density():
    best = fit(logistic(), init={"beta": 300.0})
    assert_close(best.values["beta"], logistic_mode(X, CLICKED)[0])


def test_a_scale_that_goes_to_zero_with_finite_density_is_converged_at_the_boundary(device):
    best = fit(schools(centred=False), device=device)
    assert best.converged and best.at_boundary == ("tau",)
    assert_close(best.values["tau"], 0, 1e-5)
    assert_close(best.values["theta"], np.full(8, POOLED_MEAN), 1e-5)
    with pytest.raises(PplDevicesError, match='boundary of "tau"'):
        best.standard_errors("mu")


def test_many_coefficients_at_their_bound_give_non_negative_least_squares():
    with pm.Model() as model:
        pm.Normal("y", sparse(X) @ pm.HalfFlat("b", shape=40), 1, observed=MEASURED)
    best = fit(model)
    assert best.converged and best.at_boundary == ("b",)
    assert_close(best.values["b"], scipy.optimize.nnls(X.toarray(), MEASURED)[0], 1e-5)


def test_a_start_next_to_the_edge_is_not_taken_for_a_boundary():
    with pm.Model() as model:
        pm.Normal("y", pm.HalfFlat("m"), 1, observed=[2, 3])
    best = fit(model, init={"m": 1e-30})
    assert not best.at_boundary
    assert_close(best.values["m"], 2.5)


def separable():
    pm.Bernoulli("y", logit_p=pm.Normal("a") + ETA * pm.Flat("b"), observed=ETA > 0)


def empty_group():
    group = np.arange(9) % 3
    pm.Poisson("y", pt.exp(pm.Flat("b", shape=3)[group]), observed=group)


def light_tails():
    pm.StudentT("y", nu=pm.HalfFlat("b"), mu=0, sigma=1, observed=np.linspace(-1, 1, 100))


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (separable, "no maximum at a finite value"),
        (empty_group, "no maximum at a finite value"),
        (light_tails, "no maximum at a finite value"),
        (lambda: pm.Beta("b", 0.5, 0.5), "unbounded"),
        (lambda: pm.Normal("y", pm.Flat("m"), pm.HalfNormal("b"), observed=[1, 1]), "unbounded"),
        (lambda: pm.Uniform("y", 0, pm.HalfNormal("b", 9), observed=[1, 2]), "small change"),
    ],
)
def test_a_density_without_a_smooth_maximum_is_not_converged_and_is_named(build, reason):
    with pm.Model() as model:
        build()
    with pytest.warns(PplDevicesWarning, match=f'{reason}.*"b"'):
        best = fit(model)
    assert not best.converged
    with pytest.raises(PplDevicesError, match="did not converge"):
        best.standard_errors("b")


def test_moving_a_model_says_which_calls_place_it():
    with pytest.raises(PplDevicesError, match=r"policy\.find_map place it"):
        DevicePolicy("cpu").move(schools(centred=True))


def test_a_centred_hierarchy_collapses_and_says_so():
    with pytest.warns(PplDevicesWarning, match='unbounded.*"tau".*integrate='):
        assert not fit(schools(centred=True)).converged


def test_a_lasso_converges_to_its_solution_and_has_no_standard_errors(device):
    with pm.Model() as model:
        pm.Normal("y", sparse(X) @ pm.Laplace("b", 0, 0.1, shape=40), 1, observed=MEASURED)
    best = fit(model, device=device)
    expected = np.zeros(40)
    for _ in range(2000):  # Proximal gradient steps.
        moved = expected + X.T @ (MEASURED - X @ expected) / 200
        expected = np.sign(moved) * np.maximum(abs(moved) - 10 / 200, 0)
    assert best.converged and 5 < (expected == 0).sum() < 35
    assert_close(best.values["b"], expected, 1e-5)
    with pytest.raises(PplDevicesError, match='kink of the density in "b"'):
        best.standard_errors("b")


@pytest.mark.parametrize("width", [1, 30])
def test_a_logistic_lasso_converges_although_its_rows_saturate(width):
    matrix, y = problems.sms_spam()
    matrix, y = matrix[:400], y[:400]
    with pm.Model() as model:
        eta = sparse(matrix) @ pm.Laplace("b", 0, width, shape=matrix.shape[1])
        pm.Bernoulli("y", logit_p=pm.Flat("a") + eta, observed=y)
    best = fit(model)
    b = best.values["b"].numpy()
    residual = y - scipy.special.expit(best.values["a"].item() + matrix @ b)
    slope = width * (matrix.T @ residual)
    assert best.converged and best.evaluations < 10_000 and 5 < (b != 0).sum() < 400
    assert abs(residual.sum()) < 1e-5 and abs(slope).max() < 1 + 1e-4
    assert_close(slope[b != 0], np.sign(b[b != 0]), 1e-4)


def wide_horseshoe(rows, columns, noise):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, columns))
    with pm.Model() as model:
        scales = pm.HalfStudentT("tau", 2, 0.02) * pm.HalfStudentT("lam", 5, 1, shape=columns)
        b = pm.Deterministic("b", pm.Normal("z", shape=columns) * scales)
        pm.Normal("y", x @ b, noise(), observed=9 * x[:, 0] + rng.normal(size=rows))
    return model


@joint_mode
def test_a_horseshoe_with_more_columns_than_rows_finds_its_signal():
    best = fit(wide_horseshoe(20, 60, lambda: 1))
    assert best.converged and best.at_boundary == ("lam",) and best.values["b"][0] > 8


@joint_mode
def test_a_horseshoe_that_can_fit_every_row_is_unbounded_rather_than_all_zero():
    with pytest.warns(PplDevicesWarning, match='unbounded.*"noise"'):
        assert not fit(wide_horseshoe(3, 4, lambda: pm.HalfNormal("noise", 2.5))).converged


def test_quantile_regression_reaches_the_solution_of_its_linear_programme(device):
    x, y = np.c_[np.ones(60), ETA[:60]], MEASURED[:60]
    with pm.Model() as model:
        pm.AsymmetricLaplace("y", q=0.77, mu=x @ pm.Flat("c", shape=2), b=1, observed=y)
    dual = scipy.optimize.linprog(-y, A_eq=x.T, b_eq=[0, 0], bounds=(-0.23, 0.77))
    best = fit(model, device=device)
    assert best.converged
    assert_close(best.values["c"], -dual.eqlin.marginals, 1e-5)


@joint_mode
def test_a_centred_hierarchy_whose_scale_collapses_at_first_finds_its_interior_mode(device):
    rng = np.random.default_rng(3)
    group = rng.integers(50, size=500)
    y = 1 + rng.normal(0, 0.7, 50)[group] + rng.normal(size=500)
    with pm.Model() as model:
        a = pm.Normal("a", pm.Normal("m", 0, 10), pm.Exponential("scale", 1), shape=50)
        pm.Normal("y", a[group], pm.Exponential("noise", 1), observed=y)
    best = fit(model, device=device, init={"scale": 0.05})
    informed = fit(model, init={"a": np.bincount(group, y) / np.bincount(group), "m": 1.0})
    assert best.converged and "only a local maximum" in best.message
    assert best.logp == pytest.approx(informed.logp) and best.values["scale"] > 0.3


def test_standard_errors_are_marginal_and_follow_transforms(device):
    best, covariance = fit(logistic(), device=device), logistic_mode(X, CLICKED)[1]
    assert_close(best.standard_errors("beta", [3, 0]), np.sqrt(covariance.diagonal()[[3, 0]]))
    with pm.Model() as model:
        mu, sigma = pm.Flat("mu"), pm.HalfFlat("sigma")
        pm.Deterministic("double", 2 * mu)
        pm.Normal("y", mu, sigma, observed=MEASURED)
    best = fit(model)
    assert_close(best.standard_errors("sigma"), MEASURED.std() / np.sqrt(600))
    assert_close(best.standard_errors("double"), 2 * MEASURED.std() / np.sqrt(300))


def test_standard_errors_are_refused_for_what_the_model_leaves_open():
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("a") + pm.Flat("b"), 1, observed=MEASURED)
    best = fit(model)
    assert best.converged and "not unique" in best.message
    with pytest.raises(PplDevicesError, match='does not determine "a"'):
        best.standard_errors("a")


def test_new_rows_are_fitted_after_set_value():
    with pm.Model() as model:
        held, y = sparse(X), pm.Data("clicked", CLICKED.astype(int))
        pm.Bernoulli("y", logit_p=held @ pm.Normal("beta", shape=40), observed=y)
        fit(model)
        held.set_value(X[:50])
        pm.set_data({"clicked": CLICKED[:50].astype(int)})
    assert_close(fit(model).values["beta"], logistic_mode(X[:50], CLICKED[:50])[0])


@pytest.mark.parametrize("product", ["ours", "structured_dot"])
def test_the_matrix_crosses_once_and_only_the_answer_comes_back(product, sim, device):
    model = logistic(product=PRODUCTS[product])
    sim.reset_stats()
    best = fit(model, device=device)
    traffic, matrix_bytes = sim.stats(), X.data.nbytes + X.indices.nbytes + X.indptr.nbytes
    assert best.evaluations > 20
    assert matrix_bytes <= traffic.h2d_bytes < 1.3 * matrix_bytes
    assert traffic.d2h_bytes == best.values["beta"].nbytes


class Cube(Op):
    __props__ = ()
    itypes = otypes = (pt.dscalar,)

    def perform(self, node, inputs, outputs):
        outputs[0][0] = np.asarray(inputs[0] ** 3)

    def grad(self, inputs, cotangents):
        return [3 * inputs[0] ** 2 * cotangents[0]]


def test_an_op_without_a_torch_form_runs_on_the_host_and_is_named(device):
    with pm.Model() as model:
        pm.Normal("y", Cube()(pm.Flat("x", initval=1.0)), 1, observed=8.0)
    best = fit(model, device=device)
    assert best.engine.device == device and "Cube" in best.engine.reason
    assert_close(best.values["x"], 2)


def test_float32_converges_to_its_own_tolerance(device):
    best = fit(logistic(), device=device, dtype=torch.float32)
    assert best.converged and best.values["beta"].dtype is torch.float32
    assert_close(best.values["beta"], logistic_mode(X, CLICKED)[0], 1e-3)


def minibatched():
    pm.Normal("y", pm.Normal("m"), observed=pm.Minibatch(MEASURED, batch_size=9), total_size=300)


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (lambda: pm.Poisson("k", pm.HalfNormal("s")), {}, 'Discrete.*"k"'),
        (lambda: pm.Normal("y", observed=1.0), {}, "nothing to fit"),
        (lambda: pm.Gamma("y", pm.HalfNormal("s"), 1, observed=-1), {}, '-inf.*because of "y"'),
        (lambda: pm.HalfNormal("s"), {"init": {"s": -1}}, 'value of "s".*support'),
        (lambda: pm.HalfNormal("s"), {"init": {"t": 1}}, 'init names "t"'),
        (lambda: pm.Normal("s", shape=2), {"init": {"s": [1, 2, 3]}}, r"expected \(2,\)"),
        (minibatched, {}, '"y" draws random numbers'),
        (lambda: pm.Normal("s"), {"kwargs": {"x": 1}}, "holds its own data"),
        (lambda: pm.Normal("s"), {"tol": 0}, "tol must be"),
        (lambda: pm.Normal("s"), {"max_steps": 0}, "max_steps must be"),
    ],
)
def test_bad_input_gets_a_clear_error(build, options, message):
    with pm.Model() as model:
        build()
    with pytest.raises(PplDevicesError, match=message):
        fit(model, **options)
