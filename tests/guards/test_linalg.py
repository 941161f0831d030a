"""`lstsq`, `pinv` and `solve`, against SciPy in float64 and against finite differences."""

import numpy as np
import pytest
import scipy.linalg
import torch
from hypothesis import given
from hypothesis import strategies as st

from ppl_devices import DevicePolicy, PplDevicesError
from tests.support import memory_in_use

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def wide(tensor):
    return tensor.detach().cpu().double().numpy()


def assert_near(found, expected, dtype, roundings=1):
    eps = max(torch.finfo(dtype).eps, 1e-12)
    assert found.shape == expected.shape
    assert np.abs(wide(found) - expected).max() <= roundings * eps * np.abs(expected).max()


def of_rank(rows, columns, rank):
    """Singular values from 1 to 2."""
    left, right = (torch.linalg.qr(torch.randn(n, rank).double()).Q for n in (rows, columns))
    return left * (1 + torch.rand(rank)) @ right.mT


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("autocast", [False, True])
def test_results_have_the_inputs_dtype_and_all_its_digits(policy, dtype, autocast):
    a, b = torch.randn(300, 7).to(dtype), torch.randn(300, 2).to(dtype)
    square = (torch.randn(7, 7) + 6 * torch.eye(7)).to(dtype)
    with torch.autocast("cpu", enabled=autocast):
        found = policy.lstsq(a, b), policy.pinv(a), policy.solve(square, b[:7])
    expected = (
        scipy.linalg.lstsq(wide(a), wide(b))[0],
        scipy.linalg.pinv(wide(a)),
        scipy.linalg.solve(wide(square), wide(b[:7])),
    )
    for result, truth in zip(found, expected, strict=True):
        assert (result.dtype, result.device) == (dtype, policy.device)
        assert_near(result, truth, dtype)


@given(st.integers(1, 40), st.integers(1, 9), st.integers(0, 9), st.integers(1, 12), st.booleans())
def test_the_solution_has_the_least_norm_at_any_rank(device, rows, columns, rank, extra, tight):
    torch.manual_seed(rows)
    rank = min(rank, rows, columns)
    a = of_rank(rows, columns, rank) * 10.0 ** torch.randint(-1, 2, (columns,))
    b = torch.randn(rows, extra).double()
    policy = DevicePolicy(device, memory_limit=30_000 if tight else None)
    inverse = scipy.linalg.pinv(wide(a), rtol=1e-10)
    assert_near(policy.pinv(a), inverse, torch.float64, 10)
    assert_near(policy.lstsq(a, b), inverse @ wide(b), torch.float64, 100)


@pytest.mark.parametrize("dtype", DTYPES)
def test_dummy_columns_beside_an_intercept_are_found_dependent(policy, dtype):
    groups = torch.nn.functional.one_hot(torch.randint(5, (50_000,)))
    x = torch.randn(50_000, 2) * torch.tensor([1e-2, 1e2])
    a = torch.cat([torch.ones(50_000, 1), groups, x, x[:, 1:], 0 * x[:, :1]], 1).to(dtype)
    b = (groups[:, 0] + torch.randn(50_000)).to(dtype)
    expected = scipy.linalg.lstsq(wide(a), wide(b), cond=1e-10)[0]
    assert_near(policy.lstsq(a, b), expected, dtype, 1e4 if dtype is torch.float64 else 1)


def test_the_rank_is_judged_on_unit_columns_at_the_inputs_epsilon_or_at_rtol(policy):
    x, z = torch.randn(2, 5000, 1)

    def rank(a, **options):
        return round(np.trace(wide(policy.pinv(a, **options)) @ wide(a)))

    assert rank(torch.cat([100 * x, z / 100], 1).half()) == 2
    close = torch.cat([x, x + z / 2000], 1)
    assert (rank(close), rank(close, rtol=1e-3)) == (2, 1)
    assert (rank(close.half()), rank(close.half(), rtol=1e-6)) == (1, 2)


def test_an_ill_conditioned_problem_keeps_the_digits_that_normal_equations_lose(device):
    a = torch.vander(torch.linspace(0, 1, 500).double(), 12)
    x = torch.ones(12).double()
    policy = DevicePolicy(device, memory_limit=100_000)
    assert wide(policy.lstsq(a, a @ x)) == pytest.approx(1, abs=1e-6)
    assert wide(policy.pinv(a)) @ wide(a @ x) == pytest.approx(1, abs=1e-6)


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((4, 4), (4,)),
        ((3, 4, 4), (4,)),
        ((3, 4, 4), (3, 4)),
        ((4, 4), (2, 3, 4, 5)),
        ((1, 1, 4, 4), (3, 4, 2)),
        ((2, 1, 4, 4), (3, 4, 2)),
        ((0, 4, 4), (0, 4, 2)),
        ((4, 4), (4, 0)),
    ],
)
def test_batches_broadcast_as_in_torch(device, a_shape, b_shape):
    a, b = torch.randn(a_shape).double() + 5 * torch.eye(4), torch.randn(b_shape).double()
    policy = DevicePolicy(device, memory_limit=20_000 if len(b_shape) == 4 else 6000)
    for found in (policy.lstsq(a, b), policy.solve(a, b)):
        torch.testing.assert_close(found.cpu(), torch.linalg.solve(a, b))
    torch.testing.assert_close(policy.pinv(a).cpu(), torch.linalg.inv(a))


def test_matrices_of_different_ranks_share_a_batch(policy):
    a = torch.stack([of_rank(6, 4, rank) for rank in range(5)])
    assert_near(policy.pinv(a), np.linalg.pinv(wide(a), 1e-10), torch.float64)


@pytest.mark.parametrize(("rows", "columns", "rank"), [(9, 3, 3), (9, 4, 2), (3, 5, 3), (3, 5, 2)])
@pytest.mark.parametrize("call", ["lstsq", "pinv"])
def test_first_and_second_derivatives_hold_along_matrices_of_one_rank(
    device, call, rows, columns, rank
):
    policy = DevicePolicy(device, memory_limit=8000)

    def solution(left, right, b):
        return (
            policy.lstsq(left @ right, b) if call == "lstsq" else policy.pinv(left @ right)
        ).cpu()

    shapes = (2, rows, rank), (2, rank, columns), (2, rows, 2)
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradcheck(solution, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(solution, inputs, fast_mode=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("call", ["lstsq", "pinv", "solve"])
def test_gradients_are_right_at_repeated_singular_values_under_autocast(policy, call, dtype):
    a, b, weights = (2 * torch.eye(4)).to(dtype), *torch.randn(2, 4, 4).to(dtype)
    a.requires_grad_()
    with torch.autocast("cpu"):
        result = policy.pinv(a) if call == "pinv" else getattr(policy, call)(a, b)
        result.backward(weights.to(result.device))
        assert torch.is_autocast_enabled("cpu")
    expected = -wide(weights) @ (np.eye(4) if call == "pinv" else wide(b).T) / 4
    assert a.grad.dtype == dtype
    assert_near(a.grad, expected, dtype)


@pytest.mark.slow
@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("call", ["lstsq", "pinv"])
def test_a_tall_matrix_stays_within_the_limit_forward_and_backward(device, call, on_device):
    a, b = (torch.randn(20_000, n).half().to(device if on_device else "cpu") for n in (16, 1))
    limit = 200_000 + a.nbytes * (call == "pinv")
    policy = DevicePolicy(device, memory_limit=limit)
    twin = a.cpu().double().requires_grad_()
    a.requires_grad_()
    incoming = torch.full((16, 1 if call == "lstsq" else 20_000), 100.0).half().to(device)

    if device.type == "cuda":
        limit += (
            2**27
        )  # cuBLAS's and cuSOLVER's workspaces. tests/gpu has a limit that dwarfs them.
    torch.accelerator.reset_peak_memory_stats()
    before = memory_in_use()
    result = policy.lstsq(a, b) if call == "lstsq" else policy.pinv(a)
    assert torch.accelerator.max_memory_allocated() - before <= limit
    result.backward(incoming)
    assert torch.accelerator.max_memory_allocated() - before <= limit + a.nbytes * on_device

    expected = torch.linalg.solve(twin.T @ twin, twin.T)
    expected = expected @ b.cpu().double() if call == "lstsq" else expected
    expected.backward(incoming.cpu().double())
    assert_near(result, wide(expected), torch.float16)
    assert_near(a.grad, wide(twin.grad), torch.float16)


def test_blocks_shrink_on_a_device_that_has_less_than_it_says(policy, sim):
    a, b = torch.randn(20_000, 8), torch.randn(20_000)
    with sim.memory_limit(memory_in_use() + 100_000):
        found = policy.lstsq(a, b)
        with pytest.raises(PplDevicesError, match=r"needs about [\d,]+ bytes"):
            policy.pinv(a)
    assert_near(found, scipy.linalg.lstsq(wide(a), wide(b))[0], torch.float32)


def test_work_that_cannot_fit_is_refused_before_anything_is_allocated(device):
    huge = torch.ones(()).half().expand(10**6, 10**6)
    with pytest.raises(MemoryError, match=r"needs [\d,]+ bytes.*TiB.*available"):
        DevicePolicy("cpu").pinv(huge)
    torch.accelerator.reset_peak_memory_stats()
    policy, a = DevicePolicy(device, memory_limit=5000), torch.eye(100)
    for call in (policy.lstsq, policy.solve):
        with pytest.raises(PplDevicesError, match=r"5,000 bytes.*memory_limit"):
            call(a, a)
    assert torch.accelerator.max_memory_allocated() == torch.accelerator.memory_allocated()


@pytest.mark.parametrize("dtype", DTYPES)
def test_solve_names_a_singular_matrix_but_takes_a_badly_scaled_one(policy, dtype):
    batch = torch.stack([of_rank(5, 5, 5), of_rank(5, 5, 4)]).to(dtype)
    with pytest.raises(torch.linalg.LinAlgError, match=r"Matrix 1 .* singular: its rank is 4 of 5"):
        policy.solve(batch, torch.ones(5, dtype=dtype))
    scaled = torch.tensor([[256, 256], [1 / 256, -1 / 256]], dtype=dtype)
    assert policy.solve(scaled, scaled[:, 0]).tolist() == [1, 0]


def test_a_result_that_would_overflow_is_an_error(policy):
    a, b = torch.eye(2).half() / 100_000, torch.ones(2).half()
    for call in (lambda: policy.lstsq(a, b), lambda: policy.solve(a, b), lambda: policy.pinv(a)):
        with pytest.raises(OverflowError, match="overflows float16"):
            call()


def test_columns_whose_squares_overflow_are_no_trouble(policy):
    a = (torch.randn(50, 2) * 1e37).bfloat16()
    assert wide(policy.lstsq(a, a[:, 0])) == pytest.approx([1, 0], abs=1e-3)


def test_integers_and_mixed_dtypes_are_promoted(policy):
    a = torch.tensor([[2, 0], [0, 4]])
    assert policy.pinv(a).tolist() == [[0.5, 0], [0, 0.25]]
    assert policy.lstsq(a.half(), torch.ones(2).double()).dtype == torch.float64


@pytest.mark.parametrize("call", ["lstsq", "solve"])
@pytest.mark.parametrize(
    ("a", "b", "options", "message"),
    [
        (np.eye(2), torch.ones(2), {}, "`a` is a ndarray"),
        (torch.ones(2), torch.ones(2), {}, "at least 2 dimensions"),
        (torch.eye(2), torch.ones(3), {}, "to have 2 rows"),
        (torch.ones(2, 2, 2), torch.ones(3, 2, 1), {}, "broadcast"),
        (torch.eye(2).to_sparse(), torch.ones(2), {}, "is sparse"),
        (torch.eye(2) * 1j, torch.ones(2), {}, "is complex"),
        (torch.eye(2), torch.ones(2), {"rtol": -1}, "rtol must"),
        (torch.eye(2).log(), torch.ones(2), {}, "`a` holds NaN"),
        (torch.eye(2), torch.full((2,), 1e5).half(), {}, "`b` holds NaN.*65,504"),
    ],
)
def test_bad_input_is_named(policy, call, a, b, options, message):
    with pytest.raises(PplDevicesError, match=message):
        getattr(policy, call)(a, b, **options)


def test_solve_is_not_misled_by_a_large_row(policy):
    a = torch.tensor([[2, 2e10], [1, 1]]).bfloat16()
    assert policy.solve(a, torch.stack([a[0, 1], a[0, 0]])).tolist() == [1, 1]


@pytest.mark.parametrize("call", ["lstsq", "pinv"])
def test_a_wrap_for_another_device_does_not_lose_the_result(policy, call):
    def solution(a, b):
        return policy.lstsq(a, b) if call == "lstsq" else policy.pinv(a) @ b

    a, b = torch.randn(50, 3, requires_grad=True), torch.randn(50)
    found = DevicePolicy("cpu").wrap(solution)(a, b)
    assert_near(found, scipy.linalg.lstsq(wide(a), wide(b))[0], torch.float32, 10)


def test_no_product_is_in_float32_while_those_may_be_shortened(monkeypatch):
    factorise, dtypes = torch.linalg.qr, set()
    monkeypatch.setattr(
        torch.linalg, "qr", lambda x, **kwargs: dtypes.add(x.dtype) or factorise(x, **kwargs)
    )
    torch.set_float32_matmul_precision("medium")
    try:
        DevicePolicy("cpu").pinv(torch.randn(9, 2).half())
    finally:
        torch.set_float32_matmul_precision("highest")
    assert dtypes == {torch.float64}
