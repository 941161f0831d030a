"""The Hessian that is read from a gradient's graph, against autograd's dense one."""

import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from ppl_devices.models.products.hessian import sparse_hessian

GENERATOR = torch.Generator().manual_seed(0)
PLACES = torch.randint(12, (12,), generator=GENERATOR)
ROOT = torch.tensor([[1.0, 0.0], [0.5, 2.0]], dtype=torch.float64)
STEPS = {
    "bend": torch.tanh,
    "fold": lambda x: x.abs() * x,
    "gather": lambda x: x[PLACES],
    "scatter": lambda x: torch.zeros_like(x).index_add(0, PLACES, x),
    "centre": lambda x: x - x.mean(),
    "join": lambda x: torch.cat([x[4:] * x[:8], x[:4]]),
    "switch": lambda x: torch.where(x > 0, x, x * x / 2),
    "mix": lambda x: (x.view(6, 2) @ ROOT).flatten(),
    "solve": lambda x: torch.linalg.solve_triangular(ROOT, x.view(2, 6), upper=False).flatten(),
    "softmax": lambda x: x.view(4, 3).log_softmax(1).flatten(),
}


def read(loss, point, **options):
    leaf = point.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(loss(leaf), leaf, create_graph=True)
    return sparse_hessian(gradient, leaf, math.inf, **options)


@given(st.lists(st.sampled_from(sorted(STEPS)), max_size=4))
def test_any_chain_of_common_operations_is_read(names):
    def loss(x):
        y = x
        for name in names:
            y = STEPS[name](y)
        return y.exp().sum() + x.square().sum()

    point = torch.linspace(-1, 1, 12, dtype=torch.float64)
    found, dense = read(loss, point), torch.autograd.functional.hessian(loss, point)
    torch.testing.assert_close(found(torch.eye(12, dtype=torch.float64)), dense)
    torch.testing.assert_close(found.diagonal, dense.diagonal())
    among = torch.tensor([1, 4, 5, 11])
    part = read(loss, point, among=among)
    torch.testing.assert_close(part(torch.eye(4, dtype=torch.float64)), dense[among][:, among])


def test_a_term_of_low_rank_stays_in_factors():
    point = torch.zeros(5000, dtype=torch.float64)
    found = read(lambda x: x.exp().sum() + x.sum() ** 2 / 2, point)
    assert found.entries == 3 * 5000
    torch.testing.assert_close(found.diagonal, point + 2)
    torch.testing.assert_close(found(point + 1), point + 5001)
