"""The torch form of a graph has PyTensor's own value and gradient, and derivatives to match."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import torch

from ppl_devices.models.batched import BatchedModel
from tests.models.pymc.everyday import GROUP, POSITIVE, REAL, X, predictor, scan
from tests.models.pymc.support import (
    assert_has_pymcs_value_and_its_slope,
    assert_is_pymcs,
    assert_twice_differentiable,
    density_of,
    gradient,
    near_start,
)

CASES = {}


def case(build):
    CASES[build.__name__] = build
    return build


def observe(*parts):
    joined = pt.concatenate([part.ravel() for part in parts])
    pm.Potential("p", pt.sin(joined + pt.arange(joined.size)).sum())


@case
def indexing():
    w = pm.Normal("w", shape=(3, 4))
    filled = pt.zeros((3, 4))[GROUP[:9], GROUP[9:18]].inc(w[0, 1])
    filled = filled[::-1, 1:3].set(w[:, :2])[[0, 0, 2]].inc(w)
    parts = [w[GROUP, -1], w[:, [3, 0]].ravel(), w[REAL[:3] > 0].ravel(), filled.ravel()]
    parts += [pt.sort(w[0]), pt.cumsum(w, 1).prod(0), pt.repeat(w[1], 2), w.max(0), pt.diag(w)]
    parts += [w[pt.argmax(w[:, 0])], pt.einsum("ij,kj->ik", w, w).ravel(), pt.logsumexp(w, 0)]
    observe(*parts)


@case
def indices_that_vary():
    """NumPy, unlike torch, puts an array's axis first if a slice parts it from an integer."""
    w = pm.Normal("w", shape=(3, 3, 3))
    order, best = pt.argsort(w[0, 0]), pt.argmax(w[1, 1])
    parts = [
        w[1, :, order],
        w[order, :, 2],
        w[best, :, [2, 0, 1]],
        w[:, best, order],
        w[best, :, 0],
        pt.vectorize(lambda x, i: x[i], "(n,m),()->(m)")(w, order[:, None]),
    ]
    observe(*parts)


@case
def flags():
    w = pm.Normal("w", 1, shape=(3, 3))
    pm.Normal("y", w * pt.dot(w > 0, w > 0) + w[0] * pt.argmax(w > 1, axis=1), observed=X[:3])


@case
def alike_branches():
    a, b = predictor(), pm.Normal("c")
    pairs = [(pt.exp(a), pt.exp(-a)), (pt.sin(-a), pt.sin(a)), (pt.tanh(a), pt.tanh(b))]
    for index, pair in enumerate(pairs):
        pm.Normal(f"y{index}", pt.switch(GROUP, *pair) + pt.switch(a > b, *pair), observed=REAL)


@case
def one_triangle():
    w = pm.Normal("w", 0, 0.2, shape=(3, 3)) + 2 * np.eye(3)
    observe(pt.linalg.cholesky(w), pt.linalg.cholesky(w, lower=False))


@case
def matrices():
    w = pm.Normal("w", shape=(2, 3, 3))
    blocks = pt.linalg.block_diag(w, w[0, :2], np.ones((1, 2)))
    solved = pt.linalg.solve_sylvester(w[0] + 3 * np.eye(3), w[1, :2, :2] + np.eye(2), w[1, :, :2])
    observe(blocks, solved, pt.fill_diagonal(w[0, :, :2], w[1, 0, 0]))


@case
def convolutions():
    w, convolve = pm.Normal("w", shape=(2, 5)), pt.signal.convolve1d
    modes = [convolve(w, w[0, :3], mode) for mode in ("full", "valid", "same")]
    observe(*modes, convolve(w[1, :2], REAL[:9], "valid"))


@case
def searches():
    w = pm.Normal("w", shape=4)
    long = pt.searchsorted(np.sort(REAL), w)
    ties = [pt.searchsorted(w, w, side, sorter=pt.argsort(w)) for side in ("left", "right")]
    observe(*(w * found for found in (long, *ties)))


@case
def special_functions():
    a, b = pt.exp(pm.Normal("a", shape=3)), pm.HalfNormal("b")
    x = a[::-1] / (1 + a[::-1])
    tails = [pt.gammainc(a, b), pt.gammaincc(a, 3 * b), pt.gammainc(2.5, a)]
    observe(*tails, pt.betainc(a, b, x), pt.betainc(a, 1, x), pt.polygamma(2, a + 1))


@case
def linear_recurrences():
    rate, level = pm.Beta("rate", 2, 2, shape=2), pm.Normal("level", shape=2)

    def step(x, smooth, faster, rate):
        smooth = rate * x + (1 - rate) * smooth
        return (
            smooth,
            smooth - faster * pt.tanh(x) / 2,
            pt.specify_shape(smooth[:, None], (2, None)),
        )

    starts = [level, level**2, None]
    observe(
        *scan(step, sequences=[pt.as_tensor(X[:11, :2])], outputs_info=starts, non_sequences=rate)
    )


@case
def other_recurrences():
    w, picks = pm.Normal("w", shape=3), pt.as_tensor(GROUP[:5])

    def step(pick, before, last, count, w):
        now = pt.tanh(last * w[pick]) + before / 2
        return now, count + 1, now**2 + w[count % 3], w[:2]

    starts = [{"initial": w[:2], "taps": [-2, -1]}, pt.constant(np.int64(0)), None, None]
    observe(*scan(step, sequences=[picks], outputs_info=starts, non_sequences=w))


@case
def recurrences_as_distributions():
    def step(last, rho, sigma):
        now = pm.Normal.dist(rho * last, sigma)
        return now, pm.pytensorf.collect_default_updates([now])

    def series(rho, sigma, size):
        return pytensor.scan(step, None, [pt.zeros(())], [rho, sigma], n_steps=70, strict=True)[0]

    pm.CustomDist("y", pm.Normal("rho"), pm.HalfNormal("s"), dist=series, observed=REAL)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Scan return signature")
@pytest.mark.parametrize("name", CASES)
def test_the_density_is_pymcs_twice_differentiable_and_traceable(name, device):
    with pm.Model() as model:
        CASES[name]()
    density = density_of(model, device)
    assert density.host_ops == ()
    flat = near_start(density)
    assert_has_pymcs_value_and_its_slope(density, flat)
    assert_twice_differentiable(density, flat)
    batched = BatchedModel(density)
    batched.trace(flat)
    assert batched.graph is not None


def test_a_tie_sends_the_gradient_where_pytensor_does():
    with pm.Model() as model:
        w = pm.Normal("w", shape=2)
        observe(pt.maximum(w[0], 0), pt.minimum(0, w[1]), pt.maximum(w[0], w[1]))
    density = density_of(model)
    assert_is_pymcs(density, density.start)


DOSE = POSITIVE * GROUP
GIVEN = DOSE > 0
# Each is finite, and has a finite slope, only where the dose is positive.
BRANCHES = {
    "infinite slope": lambda k, dose: pt.sqrt(k * dose),
    "infinite curvature": lambda k, dose: (k * dose) ** 1.5,
    "infinite value": lambda k, dose: k * pt.log(k * dose),
    "not a number": lambda k, dose: pt.exp(k * pt.log(dose - 1e-9)),
    "through an index": lambda k, dose: pt.sqrt(k * dose[::-1])[::-1] * k,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", BRANCHES)
def test_what_a_switch_discards_has_no_part_in_any_derivative(name, device):
    def derivatives(mean, y):
        with pm.Model() as model:
            pm.Normal("y", mean(pm.LogNormal("k")), observed=y)
        density = density_of(model, device)
        leaf, slope = gradient(density, density.start + 0.3)
        return slope, *torch.autograd.grad(slope.sum(), leaf)

    def switched(k):
        is_given = k * DOSE > 0 if name.startswith("infinite") else GIVEN
        return pt.switch(is_given, BRANCHES[name](k, DOSE), 0.0)

    expected = derivatives(lambda k: BRANCHES[name](k, DOSE[GIVEN]), REAL[GIVEN])
    torch.testing.assert_close(derivatives(switched, REAL), expected)


def test_a_residual_of_exactly_zero_keeps_its_curvature():
    with pm.Model() as model:
        pm.Normal("y", pt.switch(GIVEN, pt.exp(pm.Flat("x")), 1.0), observed=np.ones(70))
    density = density_of(model)
    leaf, slope = gradient(density, density.start)
    assert torch.autograd.grad(slope.sum(), leaf)[0].item() == pytest.approx(-GIVEN.sum())


def test_a_recording_serves_both_sides_of_a_switch_that_divides_by_zero():
    x = np.linspace(0.1, 2, 30)
    with pm.Model() as model:
        shape = pm.Normal("shape", 0, 0.2)
        near, far = pt.exp(shape * x**2 / 2 - x), (1 + shape * x) ** (-1 / shape)
        pm.Normal("y", pt.switch(pt.isclose(shape, 0), near, far), observed=x)
    batched = BatchedModel(density_of(model))
    batched.trace(batched.density.start)
    slopes = batched(torch.tensor([[0.0], [1e-6]], dtype=torch.float64))[1]
    assert batched.graph is not None
    torch.testing.assert_close(slopes[0], slopes[1], rtol=1e-3, atol=0)


@pytest.mark.slow
def test_a_linear_recurrence_is_not_unrolled():
    def operations(steps):
        with pm.Model() as model:
            y = np.resize(REAL, steps)
            pm.GARCH11("y", pm.HalfNormal("w"), 0.2, pm.Beta("b", 2, 2), 1.0, observed=y)
        batched = BatchedModel(density_of(model))
        batched.trace(batched.density.start)
        return len(batched.graph.operations)

    assert operations(4000) < 2 * operations(64)
