"""Ops with a gradient of their own, and Ops that PyTensor runs on the host."""

import inspect

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import scipy.sparse as sp
import torch
from pytensor import sparse
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import wrap_py
from pytensor.gradient import grad_clip, grad_scale, zero_grad
from pytensor.scan import until

from ppl_devices import DevicePolicy, PplDevicesError
from ppl_devices.models.batched import BatchedModel
from tests.models.pymc.everyday import scan
from tests.models.pymc.support import (
    assert_is_pymcs,
    assert_twice_differentiable,
    density_of,
    gradient,
    near_start,
)


def root_by_bisection():
    """Its steps have no derivative, and it brings the right one."""
    square, root, width = pt.dscalar(), pt.constant(np.float64(0)), 8.0
    for _ in range(12):
        width /= 2
        root = root + width * ((root + width) ** 2 < square)
    is_new = "pullback" in inspect.signature(OpFromGraph.__init__).parameters
    keyword = "pullback" if is_new else "lop_overrides"
    return OpFromGraph([square], [root], **{keyword: lambda _, outs, g: [g[0] / (2 * outs[0])]})


def test_an_ops_own_gradient_is_used_and_differentiated(device):
    with pm.Model() as model:
        pm.Potential("root", root_by_bisection()(pm.Flat("x", initval=9.0)))
    density = density_of(model, device)
    leaf, slope = gradient(density, density.start)
    (bend,) = torch.autograd.grad(slope.sum(), leaf)
    assert density.host_ops == ()
    assert (slope.item(), bend.item()) == pytest.approx((1 / 6, -1 / 108), rel=5e-3)


def test_ops_that_change_only_the_gradient_do_so():
    with pm.Model() as model:
        x = pm.Flat("x", shape=3)
        pm.Potential("p", 5 * (grad_clip(x[0], -1, 2) + grad_scale(x[1], 3) + zero_grad(x[2])))
    density = density_of(model)
    assert gradient(density, density.start)[1].tolist() == [2, 15, 0]


def halve_until_small(w):
    step = lambda x: (x / 2, until(x < 0.1))  # noqa: E731
    return scan(step, outputs_info=[1 + w[0] ** 2], n_steps=50)[-1]


def through_a_sparse_sum(w):
    matrix = sparse.as_sparse_variable(sp.csr_matrix(np.eye(3)[::-1]))
    return sparse.dense_from_sparse(sparse.col_scale(matrix, w) + matrix) @ w


HOSTED = {
    "Owens_t": lambda w: pt.owens_t(w, w[::-1]),
    "Scan": halve_until_small,
    "SolveSylvester": lambda w: pt.linalg.solve_continuous_lyapunov(
        w[0] - 9 * pt.eye(17), pt.eye(17)
    ),
    "Add": through_a_sparse_sum,
}


@pytest.mark.parametrize("name", HOSTED)
def test_other_ops_run_on_the_host_between_steps_on_the_device(name, device):
    with pm.Model() as model:
        pm.Potential("p", pt.sin(HOSTED[name](pm.Normal("w", shape=3))).sum())
    density = density_of(model, device)
    flat = near_start(density)
    assert density.engine.device == device and name in density.engine.reason
    assert density.log_prob(flat).device == device
    assert_is_pymcs(density, flat)


def test_an_op_on_the_host_is_recorded_batched_and_differentiated_twice(device):
    with pm.Model() as model:
        pm.Normal("y", HOSTED["Owens_t"](pm.Normal("w", shape=3)), observed=np.ones(3))
    density = density_of(model, device)
    points = torch.stack([near_start(density) for _ in range(3)])
    assert_twice_differentiable(density, points[0])
    batched = BatchedModel(density)
    batched.trace(density.start)
    assert batched.graph is not None
    expected = torch.stack([gradient(density, point)[1] for point in points])
    torch.testing.assert_close(batched(points)[1], expected)


def test_an_op_without_a_gradient_is_named():
    @wrap_py(itypes=[pt.dscalar], otypes=[pt.dscalar])
    def doubled(x):
        return np.asarray(2 * x)

    with pm.Model() as model:
        pm.Normal("y", doubled(pm.Normal("x")), observed=1.0)
    with pytest.raises(PplDevicesError, match="has no gradient"):
        DevicePolicy("cpu").find_map(model, progress=False)


@pytest.mark.slow
def test_a_differential_equation_has_the_mode_and_error_of_its_solution():
    times = np.arange(1.0, 4)
    ode = pm.ode.DifferentialEquation(lambda y, t, p: -p[0] * y[0], times, n_states=1, n_theta=1)

    def fit(solution):
        with pm.Model() as model:
            pm.Normal("y", solution(pm.LogNormal("rate")), 0.2, observed=[0.9, 0.1, 0.5])
        best = DevicePolicy("cpu").find_map(model, progress=False, tol=1e-5)
        return best.values["rate"], best.standard_errors("rate")

    found, expected = fit(lambda r: ode([1.0], [r])[:, 0]), fit(lambda r: pt.exp(-r * times))
    torch.testing.assert_close(found, expected, rtol=2e-3, atol=0)
