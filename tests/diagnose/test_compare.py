"""`compare`, with faults and with other rounding injected on the second device."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
import torch.nn.functional as F
from pyro import poutine
from pyro.infer import TraceEnum_ELBO
from pyro.infer.autoguide import AutoNormal
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map, tree_map_only

from ppl_devices import DevicePolicy, PplDevicesError
from problems import posteriors

pytestmark = pytest.mark.slow

aten = torch.ops.aten


class Kernels(TorchDispatchMode):
    """Replaces some of the second device's kernels."""

    def __init__(self, replace):
        super().__init__()
        self.replace = replace

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            on_device = any(isinstance(x, torch.Tensor) and not x.is_cpu for x in args)
            run = self.replace.get(operation.overloadpacket) if on_device else None
            return (
                run(operation, *args, **kwargs or {}) if run else operation(*args, **kwargs or {})
            )


def one_ulp_off(operation, *args, **kwargs):
    result = operation(*args, **kwargs)
    if not result.is_floating_point():
        return result
    return torch.where(result == result.round(), result, result.nextafter(result + 1))


def never_exact(operation, x):
    """One ulp from the CPU's result, which a GPU's own rounding could otherwise undo."""
    return one_ulp_off(operation, x.cpu()).to(x.device)


def correctly_rounded(operation, *args, **kwargs):
    """As a better kernel would be: the CPU's own error is then the whole difference."""
    result = operation(*args, **kwargs)
    wider = {torch.float32: torch.float64, torch.bfloat16: torch.float64}
    wider[torch.complex64] = torch.complex128
    args = tree_map_only(torch.Tensor, lambda x: x.to(wider.get(x.dtype, x.dtype)), args)
    exact = operation(*args, **kwargs)
    return tree_map(lambda x, y: x if x is None else y.to(x.dtype), result, exact)


def slightly_wrong(operation, *args, **kwargs):
    result = operation(*args, **kwargs)
    first = result if isinstance(result, torch.Tensor) else result[0]
    if first.dtype not in (torch.float64, torch.complex128):
        first.mul_(1.001 if first.dtype.itemsize > 2 else 2)
    return result


def backwards(operation, x, *args, **kwargs):
    is_whole = not args
    return operation(x.flip(list(range(x.dim()))) if is_whole else x, *args, **kwargs)


OTHER_ROUNDING = {aten.sum: backwards} | dict.fromkeys(
    (
        aten.exp,
        aten.log,
        aten.log1p,
        aten.lgamma,
        aten.pow,
        aten.mv,
        aten.mm,
        aten.addmm,
        aten.tanh,
    ),
    one_ulp_off,
)


def on_device_only(variant, usual=torch.sum):
    return lambda x: usual(x) if x.is_cpu else variant(x)


def sorted_then_in_rows(x):
    return one_by_one(x.flatten().sort()[0].view(100, -1).sum(1))


def one_by_one(x):
    return torch.tensor(x.detach().cpu().numpy().cumsum()[-1]) + (x - x.detach()).sum()


@pytest.fixture(scope="module", params=["positive", "cancelling"])
def million(request):
    generator = torch.Generator().manual_seed(0)
    draw = torch.rand if request.param == "positive" else torch.randn
    return draw(1000, 1000, generator=generator)


@pytest.mark.parametrize("variant", [sorted_then_in_rows, one_by_one])
def test_a_reordered_sum_of_a_million_values_is_rounding(policy, million, variant):
    assert policy.compare(on_device_only(variant), (million,)).verdict == "rounding"


@pytest.mark.parametrize(
    ("million", "dropped"), [("positive", 1000), ("cancelling", 1)], indirect=["million"]
)
def test_a_dropped_row_or_value_is_a_mismatch_and_the_kernel_is_named(policy, million, dropped):
    def total(x):
        return x.detach().sum()

    with Kernels({aten.sum: lambda operation, x: operation(x.flatten()[dropped:])}):
        report = policy.compare(total, (million.flatten(),))
    assert report.verdict == "mismatch"
    assert report.operation.startswith("sum of (1000000,)")
    assert "in `return x.detach().sum()`" in report.operation


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_each_dtype_is_judged_by_its_own_rounding(device, dtype):
    policy, x = DevicePolicy(device, dtype), torch.randn(100, 100)
    in_parts = on_device_only(lambda x: x.sum(0).sum())
    assert policy.compare(in_parts, (x,)).verdict != "mismatch"
    assert policy.compare(on_device_only(lambda x: x[1:].sum()), (x,)).verdict == "mismatch"


def test_a_fault_in_the_float32_kernel_alone_is_found(policy):
    def coarse(operation, a, b):
        return operation(a.bfloat16().float(), b) if a.dtype is torch.float32 else operation(a, b)

    with Kernels({aten.mm: coarse}):
        report = policy.compare(torch.mm, (torch.randn(20, 50), torch.randn(50, 20)))
    assert (report.verdict, report.operation[:5]) == ("mismatch", "mm of")


def test_cancellation_widens_the_tolerance(policy):
    def variance(x):
        return (x * x).mean() - x.mean() ** 2

    with Kernels({aten.mean: never_exact}):
        report = policy.compare(variance, (1000 + torch.randn(1000),))
    assert report.verdict == "rounding"


def test_integers_must_match_exactly(policy):
    x = torch.ones(3000, 100)
    assert policy.compare(torch.count_nonzero, (x,)).verdict == "exact"
    with Kernels({aten.count_nonzero: lambda operation, *args: operation(*args) - 1}):
        report = policy.compare(lambda x: int(torch.count_nonzero(x)), (x,))
    assert report.verdict == "mismatch"
    assert "299999 on the device, 300000 on the CPU" in str(report)


@pytest.mark.parametrize(
    ("is_faulty", "layouts"),
    [
        (lambda x: x.stride(-1) == 2, {"contiguous copy": "exact", "flat view": "mismatch"}),
        (lambda x: x.dim() > 1, {"contiguous copy": "mismatch", "flat view": "exact"}),
    ],
)
def test_other_layouts_are_tried(policy, is_faulty, layouts):
    with Kernels({aten.count_nonzero: lambda op, x, *args: op(x, *args) + is_faulty(x)}):
        report = policy.compare(torch.count_nonzero, (torch.ones(4, 6)[:, ::2],))
    assert report.layouts == layouts
    assert "the layout is the cause" in str(report)


def test_a_wrong_gradient_is_found_though_the_values_agree(policy):
    with Kernels({aten.tanh_backward: lambda operation, *args: operation(*args) * 1.001}):
        report = policy.compare(
            torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Tanh()), (torch.randn(4, 3),)
        )
    assert [each.name for each in report.differences if each.verdict == "mismatch"] == [
        f"gradient for {name}" for name in ("args[0]", "fn.0.weight", "fn.0.bias")
    ]
    assert "tanh_backward of (4, 2), (4, 2) in TanhBackward0" in report.operation


def test_a_line_that_only_the_device_runs_is_named(policy):
    def total(x):
        x = x.exp()
        if not x.is_cpu:
            x = x[:-1]
        return x.sum()

    assert "in `x = x[:-1]` on the device" in policy.compare(total, (torch.ones(9),)).operation


@pytest.mark.parametrize("dtype", [None, torch.float32])
@pytest.mark.parametrize("name", posteriors.NAMES)
def test_real_models_raise_no_false_alarm(device, name, dtype):
    model, args, _ = posteriors.load(name)
    if name in ("garch", "hmm"):
        args = (args[0][:8],)
    with Kernels(OTHER_ROUNDING):
        report = DevicePolicy(device, dtype).compare(model, args)
    assert (report.verdict, report.notes) == ("rounding", ())
    assert any(each.startswith("gradient for site") for each in report.compared)


def test_a_fault_in_a_model_names_its_site(policy):
    model, args, _ = posteriors.load("gp_poisson")
    with Kernels({aten.linalg_cholesky_ex: lambda op, x, **kw: op(x * 1.01, **kw)}):
        report = policy.compare(model, args)
    assert report.differences[0].name == 'site "f", value'
    assert "linalg_cholesky_ex of (11, 11) at posteriors.py" in report.operation


def test_random_draws_are_shared_and_nothing_is_left_changed(policy):
    layers = torch.nn.Linear(4, 30), torch.nn.BatchNorm1d(30), torch.nn.ReLU(), torch.nn.Dropout()
    net = torch.nn.Sequential(*layers)

    def model(x):
        with pyro.plate("n", len(x), subsample_size=20) as rows:
            coin = pyro.sample("coin", dist.Bernoulli(pyro.param("p", torch.tensor(0.3))))
        hidden = pyro.module("net", net)(x.add_(1)[rows] + torch.randn(4) + np.random.rand())
        return hidden * coin[:, None]

    x = torch.randn(50, 4)
    original, state = x.clone(), torch.get_rng_state()
    with Kernels(OTHER_ROUNDING):
        report = policy.compare(model, (x,))
    assert (report.verdict, report.notes) == ("rounding", ())
    assert 'gradient for param "p"' in report.compared
    assert torch.equal(x, original)
    assert torch.equal(torch.get_rng_state(), state)
    assert (net[1].num_batches_tracked, net[0].weight.grad) == (0, None)
    assert not pyro.get_param_store().keys()


def test_what_could_not_be_checked_is_said(policy):
    report = policy.compare(lambda x: x.numpy().sum(), (torch.ones(3),))
    assert report.verdict == "exact"
    assert "Gradients were not compared" in str(report)
    assert "device is the CPU" in str(DevicePolicy("cpu").compare(torch.neg, (torch.ones(3),)))


def test_bad_input_is_named(policy):
    with pytest.raises(PplDevicesError, match=r"args=\(x,\)"):
        policy.compare(torch.sum, torch.ones(3))
    with pytest.raises(PplDevicesError, match="nothing to compare"):
        policy.compare(lambda: "text")
    with pytest.raises(ZeroDivisionError):
        policy.compare(lambda: 1 / 0)


KERNELS = {
    "gelu": (aten.gelu, lambda x: F.gelu(2 * x)),
    "gelu after a cast": (aten.gelu, lambda x: F.gelu(2 * x.float())),
    "interpolation": (aten.upsample_linear1d, lambda x: F.interpolate(x[None], 333, mode="linear")),
    "batch norm": (
        aten.native_batch_norm,
        lambda x: torch.native_batch_norm(x.view(-1, 2) + 9, *[None] * 4, True, 0.1, 1e-5)[0],
    ),
    "layer norm of counts": (aten.native_layer_norm, lambda x: F.layer_norm(x.round(), (64,))),
    "inverse of counts": (aten.linalg_inv_ex, lambda x: (3 * x).round().inverse()),
    "fft": (aten._fft_c2c, lambda x: torch.fft.fft(x.to(torch.complex64))),
    "softmax": (aten._softmax, lambda x: (20 * x).softmax(1)),
    "half scatter": (
        aten.index_put,
        lambda x: (
            x.new_zeros(2)
            .bfloat16()
            .index_put(((x > 0).long(),), x.abs().bfloat16(), accumulate=True)
        ),
    ),
}


@pytest.mark.parametrize("name", KERNELS)
def test_what_cancels_inside_a_kernel_is_rounding(policy, name):
    operation, fn = KERNELS[name]
    with Kernels({operation: correctly_rounded}):
        assert policy.compare(fn, (torch.randn(64, 64),)).verdict == "rounding"


def test_a_tail_that_float32_loses_altogether_may_differ_in_float64(policy):
    def without_cancellation(operation, x):
        return x * torch.erfc(-x * 0.5**0.5) / 2

    with Kernels({aten.gelu: without_cancellation}):
        assert policy.compare(F.gelu, (torch.linspace(-8, 3, 500),)).verdict == "rounding"


@pytest.mark.parametrize("name", ["gelu", "layer norm of counts", "fft", "softmax"])
def test_a_fault_in_such_a_kernel_is_still_found(policy, name):
    operation, fn = KERNELS[name]
    with Kernels({operation: slightly_wrong}):
        report = policy.compare(fn, (torch.randn(4, 64),))
    assert report.verdict == "mismatch"
    assert report.operation.startswith(operation.__name__)


def test_captured_float32_data_is_judged_as_float32(policy):
    data = torch.rand(1000)
    with Kernels({aten.sum: never_exact}):
        assert policy.compare(lambda: float(data.sum())).verdict == "rounding"


def mixture(y):
    with pyro.plate("components", 3):
        scales = pyro.sample("scales", dist.LogNormal(0.0, 1.0))
    with pyro.plate("n", len(y), subsample_size=10) as rows:
        z = pyro.sample("z", dist.Categorical(torch.ones(3)), infer={"enumerate": "parallel"})
        pyro.sample("y", dist.Normal(0.0, scales[z]), obs=y[rows])


@pytest.mark.parametrize("part", ["enumerated model", "guide", "loss"])
def test_guides_and_losses_can_be_compared(policy, part):
    y, guide = torch.randn(30), AutoNormal(poutine.block(mixture, hide=["z"]))
    guide(y)
    fn = {
        "enumerated model": poutine.enum(mixture, first_available_dim=-2),
        "guide": guide,
        "loss": lambda y: TraceEnum_ELBO(max_plate_nesting=1).loss(mixture, guide, y),
    }[part]
    with Kernels(OTHER_ROUNDING):
        assert policy.compare(fn, (y,)).verdict == "rounding"
    if part == "guide":
        with Kernels({aten.exp: slightly_wrong}):
            assert policy.compare(fn, (y,)).differences[0].name.startswith('site "scales')


def test_a_write_to_an_argument_is_compared(policy):
    def accumulate(total, x):
        total.add_(x if x.is_cpu else 2 * x)

    report = policy.compare(accumulate, (torch.zeros(3), torch.ones(3)))
    assert (report.verdict, report.differences[0].name) == ("mismatch", "args[0], after the call")


def test_a_gradient_that_the_function_takes_itself_is_compared(policy):
    def slope(x):
        x.requires_grad_().tanh().sum().backward()
        return x.grad

    with Kernels({aten.tanh_backward: slightly_wrong}):
        assert policy.compare(slope, (torch.randn(5),)).differences[0].name == "output"


def test_every_way_to_draw_is_shared(policy):
    generator = torch.Generator().manual_seed(0)

    def draws(x):
        own = torch.randn(9, generator=generator), torch.poisson(x.abs(), generator=generator)
        return own, F.rrelu(x, training=True), torch.rand(3, out=torch.empty(3))

    assert policy.compare(draws, (torch.randn(9),)).verdict == "exact"


def test_a_run_in_float64_that_fails_is_explained(policy):
    def total(x, fails_on_cpu):
        if x.dtype is torch.float64 and x.is_cpu == fails_on_cpu:
            raise RuntimeError("no such kernel")
        return x.sum()

    with Kernels({aten.sum: never_exact}):
        report = policy.compare(total, (torch.rand(9), False))
        with pytest.raises(PplDevicesError, match=r"differ.*float64.*no such kernel"):
            policy.compare(total, (torch.rand(9), True))
    assert report.verdict == "rounding"
    assert report.notes == ("Not confirmed on the device in float64: no such kernel",)


def test_a_result_that_disturbances_turn_into_nan_still_has_a_tolerance(policy):
    def total(x):
        return (x.exp() - 1).log().sum()

    x = torch.cat([torch.full((100,), 3e-7), torch.rand(100)])
    with Kernels({aten.exp: one_ulp_off}):
        assert policy.compare(total, (x,)).verdict == "rounding"


def test_a_shuffle_on_the_device_alone_is_rounding_even_under_inference_mode(policy):
    shuffled = on_device_only(lambda x: x[torch.randperm(len(x))].sum(0), lambda x: x.sum(0))
    with torch.inference_mode():
        report = policy.compare(shuffled, (torch.randn(1000, 20),))
    assert (report.verdict, report.compared) == ("rounding", ("output", "gradient for args[0]"))


def test_a_fault_above_the_kernels_is_named(policy):
    class DropsARow(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.sum and not args[0].is_cpu:
                args = (args[0][1:],)
            return function(*args, **kwargs or {})

    with DropsARow():
        report = policy.compare(lambda x: torch.sum(x.exp()).log(), (torch.rand(100),))
    assert report.operation.startswith("sum of (100,) at test_compare.py")
