"""On an accelerator, a graph adds to repeated positions in one order and fetches no numbers."""

import pytest
import torch
import torch.nn.functional as F

from ppl_devices.compiler.backends.replay import replay
from ppl_devices.compiler.trace._accelerator import suit_accelerator
from ppl_devices.compiler.trace._simplify import simplify
from ppl_devices.compiler.trace.batch import batched
from ppl_devices.compiler.trace.functionalize import trace_pure

ATOMIC = ("index_add", "scatter_add", "embedding_dense_backward")
FUNCTIONS = {
    "index_select": lambda x, rows: x.index_select(-1, rows),
    "index_add": lambda x, rows: x.index_add(1, rows[:3], x.sin(), alpha=2.5),
    "gather": lambda x, rows: x.gather(-1, rows.view(2, 3)),
    "gather of fewer columns": lambda x, rows: x.gather(0, rows.view(3, 2)),
    "gather at sampled places": lambda x, rows: x.gather(1, (x > 0).long()),
    "embedding": lambda x, rows: F.embedding(rows.view(2, 3), x),
}


def suited(function, points):
    return simplify(suit_accelerator(trace_pure(function, [points[0]], [points[1]])))


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_a_gradient_is_the_same_without_atomic_additions(function, device):
    rows = torch.tensor([2, 0, 2, 1, 2, 0], device=device)

    def gradient(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(function(x, rows).cumsum(0).sin().sum(), x)

    points = torch.randn(5, 4, 3, dtype=torch.float64).to(device)
    trace = batched(replay(suited(gradient, points)), [points * 0])
    assert not [node for node in trace.operations if any(op in str(node.target) for op in ATOMIC)]
    expected = torch.stack([gradient(point)[0] for point in points])
    torch.testing.assert_close(replay(trace)(points)[0].cpu(), expected.cpu())


def test_a_number_that_is_assigned_is_kept_on_the_device(device):
    """CUDA's indexing makes a CPU tensor of the number in `x[rows] = 7.0`."""
    rows, seven = torch.tensor([0, 2], device=device), torch.tensor(7.0)
    points = torch.ones(2, 3, device=device)
    trace = suited(lambda x: [x.index_put((rows,), seven)], points)
    assert {constant.device for constant in trace.constants} == {device}
    assert len(trace.operations) == 1
    assert replay(trace)(points[0] * 2)[0].tolist() == [7, 2, 7]
