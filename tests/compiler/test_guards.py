"""A boolean that Python reads is checked by the graph, which says where it is not the function."""

import pytest
import torch

from ppl_devices.compiler.trace.batch import map_over_rows
from ppl_devices.compiler.trace.functionalize import trace_guarded

TABLE = torch.tensor([5.0, 6.0, 7.0])


def with_jitter(x):
    try:
        return torch.linalg.cholesky(x.diag_embed()).sum(0)
    except torch.linalg.LinAlgError:
        return x


class Checked(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, g: g if torch.equal(g, g.abs()) else -g)


def in_a_backward_pass(x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(Checked.apply(x).square().sum(), x)[0]


# Each takes one branch where x[0] is positive, and another where it is negative.
BRANCHING = {
    "if": lambda x: x.sqrt() if x[0] > 0 else x,
    "item": lambda x: x * (x[:1] > 0).item(),
    "max": lambda x: x * max(x[0], 0 * x[1]),
    "count": lambda x: -x if (x < 0).sum() else x,
    "equal": lambda x: x * torch.equal(x, x.abs()),
    "allclose": lambda x: x * x.allclose(x.abs(), atol=0.1),
    "index in range": lambda x: TABLE.to(x)[(x[:1] ** 2).long()] * x if x[0].abs() < 1.5 else x,
    "caught error": with_jitter,
    "backward pass": in_a_backward_pass,
}


@pytest.mark.parametrize("function", BRANCHING.values(), ids=BRANCHING)
def test_a_graph_is_nan_and_says_so_where_a_guard_fails(function, device):
    points = torch.tensor([[1.0, 2.0], [0.5, 3.0], [-4.0, 1.0]], device=device)
    trace, guards = trace_guarded(lambda x: [function(x)], [points[0]], [points[1]])
    values, failed = map_over_rows(trace)(points)
    assert failed.tolist() == [False, False, True] and values[2].isnan().all()
    torch.testing.assert_close(values[1].cpu(), function(points[1]).cpu())
    assert "test_guards.py:" in guards[0].line


def test_a_graph_recorded_after_a_caught_error_holds_only_where_it_is_raised():
    points = torch.tensor([[-1.0, 2.0], [1.0, 2.0]])
    trace, _ = trace_guarded(lambda x: [with_jitter(x)], [points[0]])
    assert map_over_rows(trace)(points)[1].tolist() == [False, True]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.linalg.cholesky(x.diag_embed()),
        lambda x: torch.distributions.Exponential(x, validate_args=True).mean,
    ],
)
def test_what_is_sure_to_raise_an_error_is_nan_without_a_guard(function):
    points = torch.tensor([[1.0, 2.0], [-1.0, 2.0]])
    trace, guards = trace_guarded(lambda x: [function(x)], [points[0]])
    values, failed = map_over_rows(trace)(points)
    assert not guards and not failed.any()
    assert values[0].isfinite().all() and values[1].isnan().all()
