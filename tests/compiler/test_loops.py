"""Compiled graphs against torch itself."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from ppl_devices.compiler.backends.cpp.backend import CppBackend
from ppl_devices.compiler.backends.cpp.render import render
from ppl_devices.compiler.backends.cuda.backend import CudaBackend
from ppl_devices.compiler.backends.cuda.driver import Driver
from ppl_devices.compiler.backends.protocol import Job
from ppl_devices.compiler.loops.lower import lower
from ppl_devices.compiler.loops.pointwise import UNARY_FUNCTIONS
from ppl_devices.compiler.trace.functionalize import trace_pure
from ppl_devices.compiler.trace.record import Trace
from tests import cuda_emulator

pytestmark = pytest.mark.slow

aten = torch.ops.aten
F64 = torch.float64
EDGES = [0.0, 1.0, -1.0, 0.3, -0.7, 2.5, -12.25, 30.0, -800.0, 1e-12, math.inf, -math.inf, math.nan]


def compiled(function, *rows, backend=None, device="cpu"):
    """`rows` are the inputs, each with a leading axis."""
    graph, constants = trace_pure(function, [x[0] for x in rows], [x[-1] for x in rows])
    job = Job(Trace(graph, [x.to(device) for x in constants]), [x.to(device) for x in rows], True)
    return (backend or CppBackend()).compile(job)


@pytest.fixture(params=["cpp", "block", "grid"])
def assert_matches_torch(request, device):
    """For each back end: CUDA's runs on a GPU, or emulated with the lanes in both orders."""
    options, orders = {}, [False]
    driver = Driver() if device.type == "cuda" else cuda_emulator.EmulatedDriver()
    if request.param != "cpp":
        backend = CudaBackend(driver, cuda_emulator.GRID_ABOVE[request.param])
        options, orders = {"backend": backend, "device": device}, [False, True]

    def check(function, *rows, names=None, tolerance=1e-11):
        program = compiled(function, *rows, **options)
        expected = [torch.stack(x) for x in zip(*map(function, *rows), strict=True)]
        for driver.reverse in orders:
            program.memory.fill_(255)
            for index, (ours, truth) in enumerate(zip(program(*rows), expected, strict=True)):
                torch.testing.assert_close(
                    ours.cpu(),
                    truth,
                    rtol=tolerance,
                    atol=tolerance,
                    equal_nan=True,
                    msg=lambda text, index=index: f"{names[index] if names else index}: {text}",
                )
        return program

    return check


def calls_torch(program):
    return len(program.kernels) <= max(program.kernels)


def with_gradients(functions):
    def run(x):
        results = []
        for function in functions.values():
            with torch.enable_grad():
                leaf = x.detach().requires_grad_()
                value = function(leaf)
                weights = torch.arange(value.numel(), dtype=x.dtype).cos().view(value.shape)
                results += [value.detach(), *torch.autograd.grad((value * weights).sum(), leaf)]
        return results

    return run, [f"{name}{part}" for name in functions for part in ("", " gradient")]


ELEMENTWISE = {
    **{
        name: lambda x, y, name=name: getattr(torch, name)(x)
        for name in (
            *(name for name in UNARY_FUNCTIONS if name != "fabs"),
            *("abs", "neg", "sign", "sgn", "relu", "reciprocal", "rsqrt", "digamma", "sigmoid"),
            *("erfinv", "logit", "isnan", "isinf", "isfinite", "nan_to_num", "logical_not"),
        )
    },
    **{
        name: getattr(torch, name)
        for name in (
            *("add", "sub", "mul", "div", "pow", "atan2", "fmod", "hypot", "remainder", "xlogy"),
            *("maximum", "minimum", "logaddexp", "eq", "ne", "lt", "le", "gt", "ge"),
            *("logical_and", "logical_or", "logical_xor"),
        )
    },
    **{f"power {n}": lambda x, y, n=n: x**n for n in (0, 2, 3, 0.5, -0.5, -1, -2, 1.7)},
    "scaled add": lambda x, y: torch.add(x, y, alpha=3),
    "scaled rsub": lambda x, y: torch.rsub(x, y, alpha=3),
    "number base": lambda x, y: 2**x,
    "xlog1py": torch.special.xlog1py,
    "clamp": lambda x, y: x.clamp(-0.5, 2),
    "clamp by tensor": lambda x, y: x.clamp(max=y),
    "where": lambda x, y: torch.where((x > 0) & ~(y > 1) | (x == y), x, -math.inf),
    "masked_fill": lambda x, y: x.masked_fill(y < 0, 4),
    "addcmul": lambda x, y: torch.addcmul(x, x, y, value=2),
    "addcdiv": lambda x, y: torch.addcdiv(x, x, y, value=2),
    "lerp": lambda x, y: torch.lerp(x.clamp(-9, 9), y.clamp(-9, 9), x.sigmoid()),
    "softplus": lambda x, y: F.softplus(x, 2, 10),
    "logsigmoid": lambda x, y: F.logsigmoid(x),
    "leaky_relu": lambda x, y: F.leaky_relu(x, 0.2),
    "silu": lambda x, y: F.silu(x),
    "gelu": lambda x, y: (
        F.gelu(x.clamp(-40, 40)) + 3 * F.gelu(y.clamp(-40, 40), approximate="tanh")
    ),
    "elu": lambda x, y: F.elu(x, 0.7) + F.selu(y),
    "bounded logit": lambda x, y: x.logit(0.01),
    "erfinv in the tails": lambda x, y: (x.clamp(-2.5, 2.5) * 2).erf().erfinv().clamp(-2, 2),
    "log_ndtr": lambda x, y: torch.special.log_ndtr(x * 1.1),
    "erfcx": lambda x, y: torch.special.erfcx(x.clamp(min=-5) * 1.1),
    "trigamma": lambda x, y: (x.clamp(-9, 1e30) + 0.3).polygamma(1).log(),
    "logit gradient": lambda x, y: aten.logit_backward(y, x.nan_to_num(), 0.01),
    "logits": lambda x, y: F.binary_cross_entropy_with_logits(x, y.sigmoid(), reduction="none"),
    "softplus gradient": lambda x, y: aten.softplus_backward(y, x.nan_to_num(), 2, 10),
    "relu gradient": lambda x, y: aten.threshold_backward(y, x, 0),
    "leaky gradient": lambda x, y: aten.leaky_relu_backward(y, x, 0.2, False),
    "tanh gradient": lambda x, y: aten.tanh_backward(y, x.tanh()),
    "counts": lambda x, y: (x > 0).long() * 3 - (y > 0).int(),
    "infinite counts": lambda x, y: (x > 0).long().isinf(),
    "mixed comparison": lambda x, y: (x > 0).long() < 0.5,
    "narrowed": lambda x, y: x.clamp(-9, 9).nan_to_num().long() / 2,
}


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_elementwise_operators_match_at_ordinary_and_edge_values(assert_matches_torch, dtype):
    x, y = torch.cartesian_prod(*[torch.tensor(EDGES, dtype=dtype)] * 2).T.contiguous()
    program = assert_matches_torch(
        lambda x, y: [function(x, y) for function in ELEMENTWISE.values()],
        x[None],
        y[None],
        names=list(ELEMENTWISE),
        tolerance=1e-11 if dtype is F64 else 1e-4,
    )
    assert not calls_torch(program)


PICKS = torch.tensor([2, 0, -1, 2])
GRID = torch.tensor([[1, 1, 0], [3, 2, 0], [0, 0, 0]])
MATRIX = torch.arange(36, dtype=F64).sin().view(9, 4)


def covariance(x):
    return x.T @ x + torch.eye(4, dtype=F64)


def filled_by_loop(x):
    out = torch.zeros(3, 4, dtype=F64)
    for t in range(3):
        out[t] = x[t] + (out[t - 1].clone().tanh() if t else 0)
    out.T[1].mul_(2)
    return out


def solve(x, **options):
    return torch.linalg.solve_triangular(covariance(x), x.T @ x[:, [1, 0, 3, 2]], **options)


STRUCTURAL = {
    "sum": lambda x: x.sum(0) * x.sum() + x.sum((0, 1), keepdim=True),
    "mean": lambda x: x.mean(1, keepdim=True) - x.mean(),
    "extremes": lambda x: x.amax(0) + x.min() + x.detach().max(1, keepdim=True).values,
    "any": lambda x: x * (x > 1).any(0) + (x > -1).all(),
    "logsumexp": lambda x: x.logsumexp(0) + x.masked_fill(x < -9, -math.inf).logsumexp((0, 1)),
    "softmax": lambda x: x.softmax(0) + x.log_softmax(-1),
    "cumsum": lambda x: x.cumsum(0) + x.T.cumsum(0).T,
    "products": lambda x: x.detach().cumprod(1) * x * x.detach().prod(0),
    "views": lambda x: x.T.reshape(2, 6)[:, 1::2].exp().T.flatten() + x.diagonal(1).sum(),
    "pieces": lambda x: torch.cat([*x.split([1, 3], 1)[::-1], torch.stack(x.unbind(1)[:2], 1)], 1),
    "empty": lambda x: torch.cat([x[:0], x]) + x[:0].sum(0),
    "index": lambda x: x[PICKS].exp() + x[:, PICKS].sum(0) + x[PICKS, PICKS],
    "mask": lambda x: x[:, :3][GRID > 0],
    "gather": lambda x: x.gather(1, GRID) + x.index_select(1, GRID[1]),
    "scatter": lambda x: (
        x.scatter_add(1, GRID, x[:, 1:] ** 2) + x.index_add(0, GRID[0], x, alpha=2)
    ),
    "flips": lambda x: x.flip(0).roll(1, 1).repeat(2, 1),
    "triangles": lambda x: x.tril(-1) + x.triu(2) + torch.diag_embed(x[0])[:3],
    "pad": lambda x: F.pad(x, [1, -2, 0, 2], value=3.0),
    "in place": filled_by_loop,
    "matrix products": lambda x: (MATRIX @ x.T) @ x + MATRIX @ x[0] @ MATRIX + x[1] @ x[2],
    "added products": lambda x: torch.addmm(x[:, 0], MATRIX, x.T, beta=2, alpha=3),
    "batched products": lambda x: x.view(2, 3, 2) @ x.view(2, 2, 3),
    "cholesky": lambda x: torch.linalg.cholesky(torch.stack([covariance(x), covariance(x * x)])),
    "upper cholesky": lambda x: torch.linalg.cholesky(covariance(x), upper=True),
    "lower solve": lambda x: solve(x, upper=False),
    "right solve": lambda x: solve(x, upper=True, left=False, unitriangular=True),
    "cholesky solve": lambda x: (
        torch.cholesky_solve(x.T, covariance(x).tril())
        + torch.cholesky_solve(x.T, covariance(x), True)
    ),
    "positions of extremes": lambda x: x.max(0).values * x.min(1, keepdim=True).values * x.argmax(),
    "sampled index": lambda x: x[x[:, 0].argmax()[None]] + x[:, x.argmin(1) - 4].sum(),
    "sampled gather": lambda x: (
        x.gather(1, (x > 0).long() * 2) + x.index_select(0, x.argmax(0))[1:]
    ),
    "overwritten": lambda x: x.scatter(1, GRID[:, 1:].flip(0)[:, :1], x[:, :1].exp()),
    "variance": lambda x: x.var(0) + x.std(correction=0) + x.var(1, keepdim=True),
    "norms": lambda x: x.norm(dim=0) + x.norm(1) + x.norm(3, 1, True) + x.detach().norm(math.inf),
    "logcumsumexp": lambda x: x.logcumsumexp(1),
    "layers": lambda x: F.gelu(x) * F.elu(x) + F.gelu(x, approximate="tanh") * F.silu(x),
    "quantiles": lambda x: x.sigmoid().logit() * x.tanh().erfinv() + torch.special.log_ndtr(x),
    "simplex": torch.distributions.StickBreakingTransform(),
    "correlations": lambda x: torch.distributions.CorrCholeskyTransform()(x.flatten()[:10]),
    "LKJ's constant": lambda x: (x.exp() + 1).mvlgamma(3),
    "sparse": lambda x: (MATRIX.relu().to_sparse_csr() @ x.T).sum(1) + MATRIX.to_sparse() @ x[0],
}


def test_reductions_indexing_and_linear_algebra_match_with_their_gradients(assert_matches_torch):
    function, names = with_gradients(STRUCTURAL)
    program = assert_matches_torch(function, torch.randn(3, 3, 4, dtype=F64), names=names)
    assert not calls_torch(program)


GROUPS = torch.arange(1500).square() % 1000 // 400 * 7  # Some are empty, and two are long.
NARROW = torch.arange(700 * 5, dtype=F64).sin().view(700, 5)
LONG = {
    "mixture": lambda x: ((x[:, :1] - x[:3, 1]).square() * x[3:6, 2]).logsumexp(1).sum(),
    "regression": lambda x: (NARROW @ x[0, :5] - x.flatten()[:700]).square().mean() / x[1, 1],
    "groups": lambda x: x[:15, 0][GROUPS] * x.flatten()[:1500],
    "rows of groups": lambda x: x[GROUPS[:100], :3].tanh(),
    "rows and columns": lambda x: x.exp() / x.exp().sum(0) + x.amax(1, keepdim=True) + x.max(),
    "tall": lambda x: x.view(-1, 40).repeat(8, 1).sum(0) + x.view(-1, 40).repeat(8, 1).amax(0),
    "scans": lambda x: x.flatten().cumsum(0).view_as(x).sin() + x.logcumsumexp(0),
    "overlapping": lambda x: x.exp()[1:, 0] * x.exp()[:-1, 0] + x.exp().flip(0)[1:, 1],
    "transposed": lambda x: x[:36].exp() + x[:36].exp().T,
    "factor": lambda x: torch.cholesky_solve(
        x[:3].T, torch.linalg.cholesky(x.T @ x / 99 + torch.eye(36))
    ),
    "many factors": lambda x: (
        torch.linalg.cholesky(x.view(-1, 2, 2) / 99 + torch.eye(2)).detach().sum() * x
    ),
}


def test_long_axes_match_where_loops_are_fused_and_shared_among_lanes(assert_matches_torch):
    function, names = with_gradients(LONG)
    assert_matches_torch(function, torch.randn(2, 50, 36, dtype=F64), names=names, tolerance=1e-8)


def test_a_regression_passes_over_its_rows_once():
    function, _ = with_gradients(
        {"": lambda x: (NARROW @ x[:5] * x[5].exp()).sigmoid().log().sum()}
    )
    lowered = lower(trace_pure(function, *torch.randn(2, 1, 6, dtype=F64)))
    (long,) = (kernel for kernel in lowered.steps if kernel.axes == (700,))
    assert long.totals == list(long.stores)


def test_a_quotient_that_is_rounded_or_compared_is_exact():
    def function(x):
        return [(x / 49).floor(), (x / 49.0 + 0).long(), x / x[1] >= 1]

    rows = torch.arange(0.0, 49 * 64, 49, dtype=F64).repeat(2, 1)
    torch.testing.assert_close(
        [x[0] for x in compiled(function, rows)(rows)], function(rows[0]), rtol=0, atol=0
    )


def test_a_sampled_index_that_is_out_of_bounds_gives_nan():
    def function(x):
        index = x[:2].long()
        return [
            x[index].sum(),
            x.index_add(0, index, x[:2]).sum(),
            x.scatter(0, index[:1], 1.0).sum(),
        ]

    rows = torch.tensor([[1.0, 2.0, 5.0], [3e9, 0.0, 5.0], [0.0, 1.0, 5.0]], dtype=F64)
    for found in compiled(function, rows)(rows):
        assert found.isnan().tolist() == [False, True, False]


@pytest.mark.parametrize("rows", [1, 3])
def test_large_products_and_rare_operators_are_left_to_torch(assert_matches_torch, rows):
    tall = torch.randn(70_000, 4, dtype=F64)
    function, names = with_gradients(
        {
            "tall": lambda x: (tall @ x[0]).tanh().sum() + (x @ tall[:9000].T).sin().sum(),
            "sort": lambda x: x.exp().sort(1).values * x.max(0).values,
            "solve": lambda x: torch.linalg.solve(covariance(x), x.T) + covariance(x).logdet(),
            "eigenvalues": lambda x: torch.linalg.eigvalsh(covariance(x)),
            "complex": lambda x: torch.fft.irfft(torch.fft.rfft(x).conj() ** 2),
            "floor division": lambda x: x * x.div(0.3, rounding_mode="floor").detach(),
            "layers": lambda x: F.gelu(F.layer_norm(x.T, [3])),
        }
    )
    inputs = torch.randn(rows, 3, 4, dtype=F64)
    assert calls_torch(assert_matches_torch(function, inputs, names=names, tolerance=1e-9))


def test_a_failed_factorisation_spoils_only_its_own_row():
    def function(x):
        return [torch.linalg.cholesky(x).sum()]

    good = torch.eye(2, dtype=F64) * 4
    rows = torch.stack([good, -good, good / 4])
    (found,) = compiled(function, rows)(rows)
    torch.testing.assert_close(found, torch.tensor([4, math.nan, 2], dtype=F64), equal_nan=True)


def test_a_failed_validation_spoils_only_its_own_row():
    def function(x):
        return [torch.distributions.Exponential(2.0, validate_args=True).log_prob(x)]

    program = compiled(function, torch.tensor([1.0, 2.0]))
    assert program(torch.tensor([1.0, -1.0]))[0].isnan().tolist() == [False, True]


def test_a_longer_python_loop_needs_no_more_code():
    def loops_for(steps):
        def function(x):
            for t in range(steps):
                x = (x * (t + 1.5)).sin() + x.sum()
            return [x]

        trace = trace_pure(function, [torch.ones(3)], [torch.zeros(3)])
        return {render(kernel).code for kernel in lower(trace).steps}

    assert loops_for(200) == loops_for(20)


def test_threads_change_no_result():
    rows, results, before = torch.rand(5, 400_000), [], torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results += compiled(lambda x: [x.exp().cumsum(0).sin().sum()], rows)(rows)
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*results)


MOVES = [
    lambda x, y: x * y.sum(),
    lambda x, y: x.transpose(0, -1),
    lambda x, y: x.reshape(-1, 2) if x.numel() % 2 == 0 else x.reshape(1, -1),
    lambda x, y: x[None].expand(9, *x.shape) if x.numel() < 300 else x,
    lambda x, y: x[..., ::2],
    lambda x, y: x[-1][None],
    lambda x, y: x.sum(0, keepdim=True),
    lambda x, y: x - x.logsumexp(-1, keepdim=True),
    lambda x, y: torch.cat([x, x.tanh()], -1),
    lambda x, y: x.sin() + x * x,
    lambda x, y: x[..., None] * y.flatten()[:3],
    lambda x, y: (
        x[..., None] + y.repeat(2, 1).flatten()[:40] if x.numel() < 50 else x.mean(-1)[None]
    ),
    lambda x, y: x.flip(-1).cumsum(0),
]


@settings(max_examples=3)
@given(st.lists(st.lists(st.sampled_from(MOVES), min_size=2, max_size=7), min_size=5, max_size=5))
def test_chains_of_views_and_arithmetic_match(assert_matches_torch, chains):
    def follow(moves):
        def function(start):
            x = start
            for move in moves:
                x = move(x, start)
            return x

        return function

    function, _ = with_gradients(dict(enumerate(map(follow, chains))))
    assert_matches_torch(function, torch.randn(2, 3, 10, dtype=F64), tolerance=1e-8)


def test_a_result_that_nothing_reads_has_a_place_on_a_grid_too(assert_matches_torch):
    def function(x):
        return [torch.linalg.cholesky_ex(x / 99 + torch.eye(2)).L]

    assert_matches_torch(function, torch.randn(2, 30, 2, 2, dtype=F64))
