"""`find_map` on Pyro models, against closed forms, dense twins and `AutoDelta`."""

import copy
import pickle

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.distributions import constraints
from pyro.infer import Trace_ELBO, TraceEnum_ELBO
from pyro.infer.autoguide import AutoDelta, init_to_value
from pyro.nn import PyroModule, PyroParam, PyroSample

from ppl_devices import PplDevicesError, PplDevicesWarning, to_cpu
from problems import posteriors
from tests.inference.mode.support import (
    POOLED_MEAN,
    assert_close,
    design,
    fit,
    joint_mode,
    logistic_mode,
)

X, ETA, RNG = design()
CLICKED = torch.from_numpy(RNG.logistic(size=300) < ETA).double()
DENSE = torch.from_numpy(X.toarray())
MODE = logistic_mode(X, CLICKED.numpy())[0]
PRODUCTS = {
    "csr": (DENSE.to_sparse_csr, lambda x, b: x @ b),
    "coo": (DENSE.to_sparse, lambda x, b: torch.sparse.mm(x, b[:, None])[:, 0]),
    "csc": (DENSE.to_sparse_csc, torch.mv),
    "from the right": (DENSE.to_sparse, lambda x, b: b @ x.t()),
    "linear": (DENSE.to_sparse_csr, lambda x, b: torch.nn.functional.linear(x, b[None])[:, 0]),
    "dense": (DENSE.clone, torch.matmul),
}
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Sparse CS. tensor support")]


def logistic(x, y, product=torch.matmul):
    beta = pyro.sample("beta", dist.Normal(torch.zeros(x.shape[1]), 1.0).to_event(1))
    with pyro.plate("row", len(y)):
        pyro.sample("y", dist.Bernoulli(logits=product(x, beta)), obs=y)


@pytest.mark.parametrize("form", PRODUCTS)
def test_logistic_regression_reaches_the_dense_newton_mode(form, device):
    make, product = PRODUCTS[form]
    for place in (torch.device("cpu"), device):
        best = fit(logistic, make(), CLICKED, product, device=place)
        assert best.converged and best.engine.device == place
        assert_close(best.values["beta"], MODE)


@pytest.mark.parametrize("make", [DENSE.to_sparse_csr, DENSE.to_sparse])
@joint_mode
def test_a_sparse_tensor_scaled_by_a_variable_which_torch_differentiates_only_once(make, device):
    def scaled(x):
        logistic(x * pyro.sample("s", dist.Gamma(50.0, 50.0)), CLICKED)

    best, twin = (fit(scaled, x, device=device) for x in (make(), DENSE))
    assert best.converged
    torch.testing.assert_close(best.values, twin.values, atol=1e-6, rtol=0)


@pytest.mark.parametrize("passed", ["as an argument", "in a closure", "on the device"])
def test_the_matrix_crosses_once_and_only_the_answer_comes_back(passed, sim, device):
    matrix = DENSE.to_sparse_csr()
    indices = len(matrix.col_indices()) + len(matrix.crow_indices())
    size = matrix.values().nbytes + 4 * indices  # They are narrowed to 32 bits first.
    if passed == "on the device":
        matrix, size = matrix.to(device), 0
    call = [lambda: logistic(matrix, CLICKED)] if "closure" in passed else None
    sim.reset_stats()
    best = fit(*(call or (logistic, matrix, CLICKED)), device=device)
    traffic = sim.stats()
    assert_close(best.values["beta"], MODE)
    assert size <= traffic.h2d_bytes < size + 2 * CLICKED.nbytes
    assert traffic.d2h_bytes == best.values["beta"].nbytes


@pytest.mark.parametrize("name", ["radon", "kid_score", "ar5", "gp_poisson", "gauss_mix"])
@joint_mode
def test_the_mode_is_a_stationary_point_of_autodeltas_loss(name, device):
    model, args, _ = posteriors.load(name)
    best = fit(model, *args, device=device)
    assert best.converged and not best.at_boundary
    torch.set_default_dtype(torch.float64)
    try:
        guide = AutoDelta(pyro.poutine.block(model, hide=["k"]), init_to_value(values=best.values))
        elbo = TraceEnum_ELBO(max_plate_nesting=1) if name == "gauss_mix" else Trace_ELBO()
        loss = elbo.differentiable_loss(model, guide, *args)
    finally:
        torch.set_default_dtype(torch.float32)
    assert best.logp == pytest.approx(-loss.item(), abs=1e-6)
    for slope in torch.autograd.grad(loss, list(guide.parameters())):
        assert slope.abs().max() < 1e-5


def test_eight_schools_is_converged_at_the_boundary():
    model, args, _ = posteriors.load("eight_schools")
    best = fit(model, *args)
    assert best.converged and best.at_boundary == ("tau",)
    assert_close(best.values["theta"], np.full(8, POOLED_MEAN), 1e-5)


def test_a_simplex_with_an_unseen_category_is_at_the_boundary():
    def model(counts):
        shares = pyro.sample("shares", dist.Dirichlet(torch.ones(3)))
        pyro.sample("counts", dist.Multinomial(10, shares), obs=counts)

    best = fit(model, torch.tensor([3.0, 0, 7]))
    assert best.at_boundary == ("shares",)
    assert_close(best.values["shares"], [0.3, 0, 0.7], 1e-5)


def test_discrete_sites_are_summed_out_without_being_marked():
    def model(tests):
        prevalence = pyro.sample("prevalence", dist.Uniform(0.0, 1.0))
        with pyro.plate("person", 100):
            is_ill = pyro.sample("is_ill", dist.Bernoulli(prevalence))
            pyro.sample("test", dist.Bernoulli(0.1 + 0.8 * is_ill), obs=tests)

    best = fit(model, (torch.arange(100) < 30).float())
    assert list(best.values) == ["prevalence"]
    assert_close(best.values["prevalence"], 0.25)


def test_params_are_optimised_and_the_store_and_random_state_are_left_alone(device):
    points = torch.randn(50, 2, dtype=torch.float64) @ torch.tensor([[1.0, 2], [0, 1]]).double()
    pyro.param("mean", torch.ones(2))

    def model():
        cov = pyro.param("cov", torch.eye(2), constraint=constraints.positive_definite)
        with pyro.plate("point", 50):
            pyro.sample("x", dist.MultivariateNormal(pyro.param("mean"), cov), obs=points)

    state = torch.get_rng_state()
    best = fit(model, device=device)
    assert_close(best.values["mean"], points.mean(0))
    assert_close(best.values["cov"], points.T.cov(correction=0))
    assert best.converged and "not unique" not in best.message
    assert {k: v.tolist() for k, v in pyro.get_param_store().items()} == {"mean": [1, 1]}
    assert torch.equal(state, torch.get_rng_state())


def test_a_modules_parameters_are_optimised(device):
    net, x, y = torch.nn.Linear(2, 1), torch.randn(30, 2), torch.randn(30, 1)

    def model():
        pyro.module("net", net)
        pyro.sample("y", dist.Normal(net(x), 1.0).to_event(2), obs=y)

    best = fit(model, device=device)
    expected = torch.linalg.lstsq(torch.cat([x, torch.ones(30, 1)], 1).double(), y.double())[0]
    assert_close(best.values["net$$$weight"], expected[:2].T)
    assert_close(best.values["net$$$bias"], expected[2])


def test_a_pyro_modules_constrained_parameter_and_prior(device):
    class Model(PyroModule):
        def __init__(self):
            super().__init__()
            self.scale = PyroParam(torch.tensor(9.0), constraint=constraints.positive)
            self.loc = PyroSample(dist.Uniform(-9.0, 9.0))

        def forward(self, y):
            pyro.sample("y", dist.Normal(self.loc, self.scale).expand([2]).to_event(1), obs=y)

    best = fit(Model(), torch.tensor([1.0, 5.0]), device=device)
    assert_close([best.values["loc"], best.values["scale"]], [3, 2])


def test_scales_masks_and_missing_observations_are_honoured():
    y, is_known = torch.tensor([1.0, 2, 90]), torch.tensor([True, True, False])

    def model():
        loc = normal("loc")
        with pyro.plate("row", 3):
            with pyro.poutine.scale(scale=3.0), pyro.poutine.mask(mask=is_known):
                pyro.sample("weighted", dist.Normal(loc, 1.0), obs=y)
            pyro.sample("gappy", dist.Normal(loc, 1.0), obs=y, obs_mask=is_known)

    best = fit(model)
    assert best.converged
    assert_close(best.values["loc"], 4 * 3 / (1 + 4 * 2))
    assert_close(best.values["gappy"], [1, 2, 4 / 3])


def test_init_chooses_between_modes():
    def model():
        pyro.sample("y", dist.Normal(normal() ** 2, 1.0), obs=torch.tensor(4.5))

    guide = AutoDelta(model, init_to_value(values={"x": torch.tensor(-1.0)}))
    guide()
    for init, mode in (({"x": 1}, 2), (init_to_value(values={"x": -3.0}), -2), (guide, -2)):
        assert_close(fit(model, init=init).values["x"], mode)


def test_a_backward_pass_that_cannot_be_differentiated_again():
    class Exp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.result = x.exp()
            return ctx.result.clone()

        @staticmethod
        def backward(ctx, cotangent):
            return cotangent * ctx.result

    def model():
        x = pyro.param("x", torch.tensor(0.0))
        pyro.factor("poisson", 5 * x - Exp.apply(x))

    best = fit(model)
    assert_close(best.values["x"], np.log(5))
    assert_close(best.standard_errors("x"), 5**-0.5)


def centred(y, sigma):
    mu, tau = pyro.sample("mu", dist.Normal(0.0, 5.0)), pyro.sample("tau", dist.HalfCauchy(5.0))
    with pyro.plate("school", 8):
        pyro.sample("y", dist.Normal(pyro.sample("theta", dist.Normal(mu, tau)), sigma), obs=y)


def separable(y, sigma):
    slope = pyro.sample("slope", posteriors.flat())
    pyro.sample("y", dist.Bernoulli(logits=slope * y).to_event(1), obs=(y > 0).double())


@pytest.mark.parametrize(
    ("model", "reason"),
    [(centred, 'unbounded.*"tau"'), (separable, 'no maximum.*"slope"')],
)
def test_a_density_without_a_smooth_maximum_is_not_converged_and_is_named(model, reason):
    with pytest.warns(PplDevicesWarning, match=reason):
        assert not fit(model, *posteriors.load("eight_schools").args).converged


@pytest.mark.parametrize("budget", [{"max_steps": 1}, {"max_evaluations": 9}])
def test_a_spent_budget_is_not_converged_and_the_search_can_go_on(budget):
    with pytest.warns(PplDevicesWarning, match=f'{next(iter(budget))}=.*"beta"'):
        early = fit(logistic, DENSE, CLICKED, **budget)
    assert not early.converged and early.evaluations <= budget.get("max_evaluations", 99)
    assert_close(fit(logistic, DENSE, CLICKED, init=early).values["beta"], MODE)


def test_ctrl_c_returns_the_best_point_so_far():
    seen = []

    def model():
        if len(seen) == 6:
            seen.append(-np.inf)
            raise KeyboardInterrupt
        trace = pyro.poutine.trace(logistic).get_trace(DENSE, CLICKED)
        seen.append(trace.log_prob_sum().item())

    with pytest.warns(PplDevicesWarning, match="Interrupted"):
        best = fit(model)
    assert not best.converged
    assert best.logp == pytest.approx(max(seen)) == seen[-1]
    assert best.logp > seen[0] + 10


def test_progress_is_shown_unless_turned_off(policy, capsys):
    best = policy.find_map(logistic, (DENSE, CLICKED))
    assert f"logp={best.logp:.10g}" in capsys.readouterr().err
    policy.find_map(logistic, (DENSE, CLICKED), progress=False)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_the_caller_may_have_turned_autograd_off(context, device):
    with context():
        best = fit(logistic, DENSE.clone(), CLICKED.clone(), device=device)
    assert_close(best.values["beta"], MODE)


def test_a_result_moves_copies_and_pickles_without_its_model(policy):
    best = fit(lambda: logistic(DENSE, CLICKED))
    moved = policy.move(best)
    assert moved.values["beta"].device == policy.device
    for twin in (to_cpu(moved), copy.deepcopy(best)):
        assert twin.standard_errors("beta", 0) == best.standard_errors("beta", 0)
    loaded = pickle.loads(pickle.dumps(best))
    assert torch.equal(loaded.values["beta"], best.values["beta"])
    with pytest.raises(PplDevicesError, match="saved without its model"):
        loaded.standard_errors("beta", 0)


def normal(name="x"):
    return pyro.sample(name, dist.Normal(0.0, 1.0))


def subsampled():
    with pyro.plate("row", 9, subsample_size=3):
        normal()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: pyro.sample("k", dist.Poisson(normal().exp())), '"k".*discrete'),
        (lambda: pyro.factor("f", normal().log()), '-inf at the start.*"f"'),
        (lambda: logistic(DENSE * torch.nan, CLICKED), "start.*logits.*Bernoulli.*NaN"),
        (lambda: pyro.factor("f", normal().abs().sqrt()), 'gradient for "x"'),
        (lambda: pyro.factor("f", normal() * torch.randn(())), "draws random numbers"),
        (subsampled, "Remove subsample_size"),
        (lambda: None, "no continuous latent site"),
        ("model", "pm.Model or a Pyro model"),
    ],
)
def test_bad_models_get_a_clear_error(model, message):
    with pytest.raises(PplDevicesError, match=message):
        fit(model)


def test_the_callers_autocast_does_not_reach_the_model():
    x, y = torch.randn(200, 3), torch.randn(200)

    def model():
        beta = pyro.sample("beta", dist.Normal(0.0, 1.0).expand([3, 1]).to_event(2))
        pyro.sample("y", dist.Normal((x @ beta)[:, 0], 1.0).to_event(1), obs=y)

    with torch.autocast("cpu"):
        best = fit(model, dtype=torch.float32)
        errors = best.standard_errors("beta")
    covariance = torch.linalg.inv(x.T @ x + torch.eye(3))
    assert_close(best.values["beta"][:, 0], covariance @ x.T @ y, 1e-4)
    assert_close(errors[:, 0], covariance.diag().sqrt(), 1e-5)
