"""The optimiser on plain functions whose maxima are known."""

import numpy as np
import pytest
import scipy.optimize
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ppl_devices.optimize.derivatives import Autograd, Evaluation
from ppl_devices.optimize.krylov import BlockSolve
from ppl_devices.optimize.maximize import maximize
from ppl_devices.optimize.objective import Objective
from ppl_devices.optimize.verdict import Status, Verdict


def objective_of(log_prob, size):
    return Objective(
        differentiate=lambda at: Autograd(lambda x: Evaluation(log_prob(x)), at),
        blocks={"x": slice(0, size)},
        constrained=frozenset(),
        constrain=lambda x: {"x": x},
    )


def climb(log_prob, start):
    start = torch.as_tensor(start, dtype=torch.float64)
    return maximize(objective_of(log_prob, len(start)), start, tol=1e-6, max_steps=500)


def random_precision(size, spread, condition, seed):
    """With units that span 10**spread, and a condition number of 10**condition beside that."""
    torch.manual_seed(seed)
    basis = torch.linalg.qr(torch.randn(size, size, dtype=torch.float64))[0]
    units = 10 ** (spread * (torch.rand(size, dtype=torch.float64) - 0.5))
    inner = basis * torch.logspace(0, condition, size, dtype=torch.float64) @ basis.T
    return units[:, None] * inner * units


PRECISIONS = st.builds(
    random_precision, st.integers(1, 20), st.integers(0, 6), st.integers(0, 6), st.integers(0, 99)
)


@pytest.mark.slow
@given(PRECISIONS)
def test_finds_the_centre_of_any_gaussian(precision):
    centre = torch.randn(len(precision), dtype=torch.float64)
    found = climb(lambda x: -(x - centre) @ precision @ (x - centre) / 2, torch.zeros_like(centre))
    assert found.verdict == Verdict(Status.CONVERGED)
    torch.testing.assert_close(found.position, centre, atol=1e-6, rtol=0)


@given(PRECISIONS)
def test_a_block_solve_gives_columns_of_the_inverse(precision):
    targets = torch.eye(len(precision), dtype=torch.float64)[:, :3]
    found = BlockSolve(precision.matmul, targets, 1e-10).solution
    torch.testing.assert_close(found.diag(), precision.inverse().diag()[:3], rtol=1e-5, atol=0)


def rosenbrock(x):
    return -(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


@pytest.mark.parametrize(
    ("log_prob", "start", "highest"),
    [
        pytest.param(rosenbrock, [-1.2] * 10, 0, id="curved valley"),
        pytest.param(lambda x: -((x @ x - 1) ** 2) - x[0] ** 2, [1, 0], 0, id="saddle"),
        pytest.param(lambda x: -((x.prod() - 2) ** 2), [0, 0, 0], 0, id="third-order saddle"),
        pytest.param(lambda x: (x.abs() - x**2).sum(), [0], 0.25, id="kink that is a minimum"),
        pytest.param(lambda x: (-(x**2)).exp().sum(), [40], 1, id="plateau"),
        pytest.param(lambda x: -((x - 1) ** 4).sum(), [0], 0, id="no curvature at the top"),
        pytest.param(lambda x: (x**3 - x**4).sum(), [-1], 27 / 256, id="inflection on the way"),
        pytest.param(
            lambda x: -((x[0].relu() * x[1] - 1) ** 2), [0, 0], 0, id="saddle behind a ReLU"
        ),
    ],
)
def test_does_not_stop_where_the_gradient_merely_vanishes(log_prob, start, highest):
    found = climb(log_prob, start)
    assert found.verdict.status is Status.CONVERGED
    assert found.log_prob == pytest.approx(highest, abs=1e-10)


@pytest.mark.parametrize(
    ("log_prob", "status"),
    [
        (lambda x: x.sum(), Status.DIVERGING),
        (lambda x: ((x - 1) ** 3).sum(), Status.DIVERGING),
        (lambda x: -(-x).exp().sum(), Status.DIVERGING),
        (lambda x: torch.where(x < 1, x - x**2 / 9, -torch.inf).sum(), Status.WALL),
    ],
)
def test_says_why_there_is_no_smooth_maximum(log_prob, status):
    assert climb(log_prob, [0, 0]).verdict[:2] == (status, ("x",))


def test_a_ridge_of_equal_maxima_is_converged_and_named():
    found = climb(lambda x: -((x.sum() - 3) ** 2), [0, 0])
    assert found.verdict == Verdict(Status.CONVERGED, ("x",))
    assert found.position.sum().item() == pytest.approx(3)


def test_a_kink_does_not_hide_that_another_coordinate_has_no_maximum():
    y = torch.tensor([0.3, 1.1, 2.7])
    found = climb(lambda x: -(x[0] - y).abs().sum() - x[0] ** 2 / 9 - (-x[1]).exp(), [0, 0])
    assert found.verdict.status is not Status.CONVERGED


def regression(seed, rows, columns):
    """Its columns are strongly correlated."""
    torch.manual_seed(seed)
    x = torch.randn(rows, columns, dtype=torch.float64).cumsum(1)
    return x, x[:, 1] + torch.randn(rows, dtype=torch.float64)


@pytest.mark.slow
@settings(max_examples=10)
@given(st.integers(0, 99), st.sampled_from([5, 30]), st.sampled_from([0.0, 1.0]))
def test_a_lasso_ends_where_zero_is_a_subgradient(seed, rows, start):
    x, y = regression(seed, rows, 12)
    found = climb(lambda b: -(x @ b - y).square().sum() / 2 - 3 * b.abs().sum(), [start] * 12)
    slope, is_zero = x.T @ (y - x @ found.position), found.position.abs() < 1e-20
    assert found.verdict == Verdict(Status.CONVERGED, on_kink=("x",))
    assert slope[is_zero].abs().max() <= 3 + 1e-4
    assert ((slope - 3 * found.position.sign())[~is_zero].abs() < 1e-3).all()


@pytest.mark.slow
@pytest.mark.parametrize("penalty", ["none", "lasso", "fused lasso"])
@settings(max_examples=4)
@given(seed=st.integers(0, 99))
def test_least_absolute_deviations_reach_the_value_of_their_linear_programme(penalty, seed):
    x, y = regression(seed, 25, 3)
    rows = 6 * torch.eye(3, dtype=torch.float64)
    rows = {"none": rows[:0], "lasso": rows, "fused lasso": torch.cat([rows, rows.diff(dim=0)])}
    x, y = torch.cat([x, rows[penalty]]), torch.cat([y, torch.zeros(len(rows[penalty]))])
    found = climb(lambda b: -(x @ b - y).abs().sum(), [0] * 3)
    dual = scipy.optimize.linprog(-y.numpy(), A_eq=x.T.numpy(), b_eq=np.zeros(3), bounds=(-1, 1))
    assert found.verdict.status is Status.CONVERGED
    assert found.log_prob == pytest.approx(dual.fun, abs=1e-5)


def test_a_kink_that_two_coordinates_share_is_no_maximum_if_they_can_leave_it_together():
    def log_prob(x):
        return -9 * (x[0] + x[1]).abs() - (x - x.new_tensor([2.0, 1.0])).square().sum() / 2

    found = climb(log_prob, [0, 0])
    assert found.verdict.status is Status.CONVERGED
    np.testing.assert_allclose(found.position, [0.5, -0.5], atol=2e-3)


def test_a_maximum_on_a_boundary_gives_way_to_a_higher_one_inside():
    def log_prob(x):
        scale, z = x[0].exp(), x[1]
        return -3 * scale.log1p() - z**2 / 2 - 4 * (scale * z - 3) ** 2

    objective = objective_of(log_prob, 2)
    objective.blocks, objective.constrained = {"scale": slice(0, 1), "z": slice(1, 2)}, {"scale"}
    objective.constrain = lambda x: {"scale": x[0].exp(), "z": x[1]}
    start = torch.tensor([-7.0, 0.0], dtype=torch.float64)
    expected = scipy.optimize.minimize(lambda x: -log_prob(torch.tensor(x)).item(), [0.5, 2])
    found = maximize(objective, start, tol=1e-6, max_steps=500)
    assert found.verdict == Verdict(Status.CONVERGED)
    assert found.log_prob == pytest.approx(-expected.fun)


@pytest.mark.parametrize("kink", [0, 0.1])
def test_a_kink_does_not_hide_a_saddle_in_other_coordinates(kink):
    def log_prob(x):
        return (
            -3 * (x[0] - kink).abs() - (x[0] - 1) ** 2 / 2 - (x[1] ** 2 - 1) ** 2 - (x[2] - 1) ** 2
        )

    found = climb(log_prob, [0, 0, 0])
    assert found.verdict.status is Status.CONVERGED
    np.testing.assert_allclose(found.position.abs(), [kink, 1, 1], atol=2e-3)


def test_a_lasso_in_float32_does_not_hide_separable_data():
    def log_prob(x):
        return -3 * x[0].abs() - (x[0] - 1) ** 2 - (-x[1]).exp().log1p()

    found = maximize(objective_of(log_prob, 2), torch.zeros(2), tol=1e-3, max_steps=500)
    assert found.verdict.status is Status.DIVERGING


@pytest.mark.slow
def test_a_lasso_around_another_value_converges_in_float32():
    x, y = regression(0, 60, 12)
    expected = climb(lambda b: -(x @ b - y).square().sum() / 2 - 9 * b.abs().sum(), [0] * 12)
    x, y = x.float(), y.float()

    def log_prob(b):
        return -(x @ (b - 0.5) - y).square().sum() / 2 - 9 * (b - 0.5).abs().sum()

    found = maximize(objective_of(log_prob, 12), torch.full((12,), 0.5), tol=1e-3, max_steps=500)
    assert found.verdict.status is Status.CONVERGED
    assert found.log_prob == pytest.approx(expected.log_prob, abs=2e-3)
