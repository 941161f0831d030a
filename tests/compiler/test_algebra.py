"""Simplified arithmetic gives autograd's own values and gradients, with less work."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributions import Normal, Poisson

from ppl_devices.compiler.trace.algebra import simplify_algebra
from ppl_devices.compiler.trace.batch import map_over_rows
from ppl_devices.compiler.trace.functionalize import trace_pure

SHAPE = (5, 14)
DATA = torch.arange(70, dtype=torch.float64).sin().view(SHAPE)


def with_gradient(function):
    def both(x):
        x = x.detach().requires_grad_()
        value = function(x)
        return value.detach(), *torch.autograd.grad(value, x)

    return both


def simplified(function, point):
    return simplify_algebra(trace_pure(with_gradient(function), [point]))


def results(function, points):
    """The simplified graph's, and autograd's."""
    found = map_over_rows(simplified(function, torch.ones_like(points[0])))(points)
    expected = zip(*map(with_gradient(function), points), strict=True)
    return found, [torch.stack(column) for column in expected]


def operations_on(trace, size):
    return [str(node.target) for node in trace.operations if node.meta.get("shape") == (size,)]


LEAVES = {
    "scalar": lambda x: x[0].expand(SHAPE),
    "column": lambda x: x[1:6, None].expand(SHAPE),
    "row": lambda x: x[6:].expand(SHAPE),
    "whole": lambda x: x[1:6, None] + x[6:],
    "data": lambda x: DATA,
    "repeated data": lambda x: DATA[0].repeat(5, 1),
    **{f"{n}s": lambda x, n=n: torch.full_like(DATA, n) for n in (0.0, 1.0, -2.0, 0.3)},
}
UNARY = {
    "neg": torch.neg,
    "square": lambda a: a**2,
    "half": lambda a: a / 2,
    "times": lambda a: -3 * a,
    "from one": lambda a: 1 - a,
    "shift": lambda a: a + 0.7,
    "tanh": torch.tanh,
    "log of exp": lambda a: a.tanh().exp().log(),
    "transposed": lambda a: (a.T[None] * 4).transpose(1, 2).reshape(SHAPE),
    "largest": lambda a: a.detach().amax(0, keepdim=True).expand(SHAPE),
    "row sums": lambda a: a.sum(1, keepdim=True).expand(SHAPE),
    "column sums": lambda a: a.sum(0).expand(SHAPE),
}
BINARY = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": lambda a, b: a / (b * b + 1),
    "xlogy": lambda a, b: torch.xlogy(a, b.tanh().exp()),
    "where": lambda a, b: torch.where(DATA > 0, a, b),
}
expressions = st.recursive(
    st.tuples(st.sampled_from(list(LEAVES))),
    lambda inner: (
        st.tuples(st.sampled_from(list(UNARY)), inner)
        | st.tuples(st.sampled_from(list(BINARY)), inner, inner)
    ),
    max_leaves=8,
)


def evaluate(expression, x):
    name, *operands = expression
    if not operands:
        return LEAVES[name](x)
    return (UNARY | BINARY)[name](*(evaluate(operand, x) for operand in operands))


@pytest.mark.slow
@settings(max_examples=60)
@given(expressions, expressions)
def test_any_expression_keeps_its_values_and_is_finite_at_the_same_points(first, second):
    points = torch.randn(6, 20, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    points[2, 0], points[3, 2], points[4, 9], points[5] = math.inf, math.nan, -math.inf, 0.0

    def function(x):
        return (evaluate(first, x) * evaluate(second, x)).sum() - 1.5 + x[0] - 0.2

    for found, expected in zip(*results(function, points), strict=True):
        finite = expected.isfinite()
        assert torch.equal(found.isfinite(), finite)
        slack = 1e-11 * (1 + expected[finite].abs().max())
        torch.testing.assert_close(found[finite], expected[finite], rtol=0, atol=slack)


def test_a_shared_scale_is_not_divided_by_or_logged_for_each_datum():
    y = torch.randn(100, dtype=torch.float64)
    trace = simplified(lambda x: Normal(x[0], x[1].exp(), False).log_prob(y).sum(), y[:2])
    assert operations_on(trace, 100) == ["aten.sub.Tensor", "aten.pow.Tensor_Scalar"]


def test_a_log_link_takes_no_logarithms_and_still_overflows():
    counts, signs = torch.arange(100.0).double() % 3, torch.ones(100).double().cumsum(0) / 100

    def function(x):
        return Poisson((x[0] * signs).exp(), False).log_prob(counts).sum()

    points = torch.tensor([[0.5], [-800.0], [800.0], [math.nan]], dtype=torch.float64)
    found, expected = results(function, points)
    torch.testing.assert_close(found[0], expected[0], equal_nan=True)
    assert found[0][1] == -math.inf
    assert not [op for op in operations_on(simplified(function, points[0]), 100) if "log." in op]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (1 - x + 1e-20).log().sum(),  # The constants must not be added up first.
        lambda x: (-1 / (1 - x)).exp().sum(),  # 1 - 1 must stay a positive zero.
        lambda x: (1 - x * (1 - 1e-16)).sum().log(),  # The sum must not cancel.
    ],
)
def test_what_is_exact_near_zero_stays_so(function):
    found, expected = results(function, torch.ones(1, 9, dtype=torch.float64))
    assert expected[0].isfinite()
    torch.testing.assert_close(found[0], expected[0])


def test_large_totals_that_cancel_are_not_summed_apart_in_float32():
    counts = torch.poisson(torch.full((20_000,), 500.0))

    def function(x):
        return Poisson(x[0] * 500, False).log_prob(counts.to(x.dtype)).sum()

    points = torch.linspace(0.999, 1.001, 8)[:, None]
    (found, _), (expected, _) = results(function, points)
    assert (found - expected).abs().max() < 0.1
