"""The check that guards all traced and compiled code."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ppl_devices.core.tolerances import agree

DTYPES = [torch.float32, torch.float64]


def test_agreement_allows_rounding_and_no_more():
    truth = torch.tensor([1.0, math.nan, 50.0], dtype=torch.float64)
    assert agree([truth * (1 + 1e-9)], [truth])
    assert not agree([truth + 0.01], [truth])
    assert not agree([truth.nan_to_num()], [truth])
    assert not agree([truth], [truth.nan_to_num()])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("others", [[1000.0], [1000.0] * 9, [1e6], [1e-3]])
def test_a_wrong_sign_shows_beside_any_other_entries(dtype, others):
    found, truth = (torch.tensor([*others, x], dtype=dtype) for x in (-5, 5))
    assert not agree([found], [truth])


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_wrong_sign_shows_when_all_entries_are_small(dtype):
    truth = torch.tensor([2e-3, 1e-3], dtype=dtype)
    assert not agree([-truth], [truth])


@given(st.integers(0, 2**31), st.sampled_from(DTYPES), st.floats(-6, 6))
def test_sums_in_another_order_agree_even_where_they_cancel(seed, dtype, log_scale):
    terms = torch.randn(5, 400, generator=torch.Generator().manual_seed(seed), dtype=dtype)
    terms[0] -= terms[0].mean()
    terms *= 10**log_scale
    assert agree([terms.flip(1).cumsum(1)[:, -1]], [terms.sum(1)])
