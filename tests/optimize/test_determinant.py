"""The log determinant, its derivative and its solves, against dense algebra."""

import math

import pytest
import torch

from ppl_devices.models.products.hessian import sparse_hessian
from ppl_devices.optimize.determinant import Determinant, Effort, ReducedHessian, ScaledHessian

SIZES = (320, 30, 5)
GENERATOR = torch.Generator().manual_seed(0)
CODES = [torch.randint(size, (1500,), generator=GENERATOR) for size in SIZES]
POINT = torch.linspace(-1, 1, sum(SIZES), dtype=torch.float64)


def loss(flat):
    """Crossed effects. The second factor's sum is penalised, which couples its levels."""
    effects = flat.split(SIZES)
    eta = sum(each[codes.to(flat.device)] for each, codes in zip(effects, CODES, strict=True))
    return eta.exp().sum() + flat.square().sum() + effects[1].sum() ** 2


@pytest.mark.parametrize("exact", [35, 5])
def test_the_largest_factor_is_eliminated_without_changing_the_answers(exact, device):
    leaf = POINT.to(device).requires_grad_()
    slope = torch.autograd.grad(loss(leaf), leaf, create_graph=True)[0]
    assembled = sparse_hessian(slope, leaf, math.inf)
    groups = torch.arange(len(POINT)).to(device).split(SIZES)
    whole = ScaledHessian(assembled, assembled.diagonal, groups, leaf.detach())
    reduced = ReducedHessian(whole, assembled.complement)
    assert reduced.rest.size == 35

    dense = torch.autograd.functional.hessian(loss, POINT, vectorize=True)
    determinant = Determinant(reduced, Effort(exact, 64, 1e-10))
    solution = determinant.solve(POINT[:, None].to(device)).cpu()
    torch.testing.assert_close(dense @ solution, POINT[:, None])

    def along_the_diagonal(left, right):  # The derivative by a multiple of the identity.
        return (left * right).sum().item()

    known = along_the_diagonal(*determinant.exact_pairs())
    found = [(log, known + along_the_diagonal(*pairs)) for log, *pairs in determinant.replicates()]
    found = torch.tensor(found, dtype=torch.float64)
    errors = found.std(0) / 8 if exact == 5 else 0
    expected = torch.stack([dense.logdet(), dense.inverse().trace()])
    assert ((found.mean(0) - expected).abs() < 4 * errors + 1e-8).all()
