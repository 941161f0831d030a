"""`chunked`, against the unsplit call."""

import dataclasses
import pickle

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from ppl_devices import DevicePolicy, PplDevicesError, PplDevicesWarning
from tests.support import memory_in_use

INDEX_ERROR = "input tensor must fit into 32-bit index math"


def recording(fn, pieces, most=None, error=None):
    def limited(x, *args, **kwargs):
        pieces.append(x)
        if most is not None and x.numel() > most:
            raise error or RuntimeError(INDEX_ERROR)
        return fn(x, *args, **kwargs)

    return limited


def pad(x):
    return F.pad(x, (1, 1, 1, 1), mode="reflect")


def last_offset(tensor):
    return sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))


def test_reflection_padding_and_its_gradient_equal_the_unsplit_call(policy, device):
    x, pieces = torch.randn(11, 2, 4, 4, device=device, requires_grad=True), []
    found = policy.chunked(recording(pad, pieces), max_elements=150)(x)
    assert torch.equal(found, pad(x))
    assert torch.equal(*(torch.autograd.grad(y.square().sum(), x)[0] for y in (found, pad(x))))
    # The backward pass indexes the padded output, so that must stay below the limit too.
    assert [len(piece) for piece in pieces] == [4, 2, 2, 2, 2, 2, 1]


@pytest.mark.parametrize(
    ("shape", "dim", "lengths"),
    [
        ((512, 64, 46, 140), 0, [512]),
        ((4096, 32, 92, 280), 0, [2048, 2048]),
        ((4096, 32, 92, 280), 1, [16, 16]),
        ((2048, 2**10, 2**5, 2**5), 0, [1024, 1023, 1]),
    ],
)
def test_the_plan_for_real_shapes(policy, shape, dim, lengths):
    x, pieces = torch.empty(shape, device="meta"), []
    assert policy.chunked(recording(pad, pieces), dim)(x).shape == pad(x).shape
    assert [piece.shape[dim] for piece in pieces] == lengths
    assert all(max(piece.numel(), last_offset(piece)) < 2**31 for piece in pieces)


def test_a_small_view_of_a_huge_tensor_is_split_by_its_offsets(policy):
    x, pieces = torch.empty(4096, 2**20, device="meta")[:, :8], []
    policy.chunked(recording(torch.neg, pieces))(x)
    assert [(len(piece), piece.stride(0)) for piece in pieces] == [(2048, 2**20)] * 2


@given(
    st.lists(st.integers(1, 6), min_size=3, max_size=3),
    st.permutations(range(3)),
    st.integers(-3, 2),
    st.integers(37, 200),
)
def test_any_layout_gives_the_same_result_within_the_limit(policy, shape, order, dim, limit):
    x, pieces = torch.randn(shape, device=policy.device).permute(order)[::2], []
    found = policy.chunked(recording(torch.neg, pieces), dim, max_elements=limit)(x)
    assert torch.equal(found, -x)
    assert all(max(piece.numel(), last_offset(piece)) < limit for piece in pieces)


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError(INDEX_ERROR),
        RuntimeError("Expected canUse32BitIndexMath(input) to be true, but got false."),
        RuntimeError("Expected iter.can_use_32bit_indexing() to be true"),
        RuntimeError("upsample_bilinear2d_nhwc only supports tensors with less than INT_MAX"),
        RuntimeError("Expected output.numel() <= std::numeric_limits<int32_t>::max() to be true"),
        RuntimeError("cuDNN error: CUDNN_STATUS_NOT_SUPPORTED. This error may appear if"),
        RuntimeError("cuDNN error: CUDNN_STATUS_ALLOC_FAILED"),
        RuntimeError("GET was unable to find an engine to execute this computation"),
        torch.OutOfMemoryError("CUDA out of memory."),
    ],
)
def test_it_halves_on_an_error_and_remembers_what_worked(policy, error):
    x, pieces = torch.randn(20, 3), []
    chunked = policy.chunked(recording(torch.neg, pieces, 15, error))
    assert torch.equal(chunked(x), -x)
    assert [len(piece) for piece in pieces] == [20, 10, 5, 5, 5, 5]
    pieces.clear()
    chunked(x[:12]), chunked(x[:12, :1])
    assert [len(piece) for piece in pieces] == [5, 5, 2, 12]


@pytest.mark.slow
def test_training_fits_where_the_unsplit_activations_do_not(policy, device, sim):
    layers = torch.nn.Linear(2, 2000), torch.nn.Tanh(), torch.nn.Linear(2000, 1)
    net, x = torch.nn.Sequential(*layers).to(device), torch.randn(500, 2, device=device)
    expected = torch.autograd.grad(net(x).sum(), list(net.parameters()))
    chunked = policy.chunked(net)
    with sim.memory_limit(memory_in_use() + 2_000_000):
        with pytest.raises(torch.OutOfMemoryError):
            net(x)
        chunked(x).sum().backward()
    found = tuple(each.grad for each in chunked.parameters())
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_the_policys_memory_limit_bounds_a_pieces_inputs(device):
    pieces = []
    DevicePolicy(device, memory_limit=40).chunked(recording(torch.neg, pieces))(torch.ones(9, 2))
    assert [len(piece) for piece in pieces] == [5, 4]


@dataclasses.dataclass
class Scores:
    best: tuple
    label: str


def test_several_arguments_and_nested_outputs(policy):
    def score(x, weight, *, extras):
        y = x @ weight + extras["offset"][:, None] * extras["scale"]
        return {"y": y, "again": [y, None], "scores": Scores(y.max(1), "fixed")}

    x, extras = torch.randn(7, 7), {"offset": torch.randn(7), "scale": 2}
    for weight, split in ((torch.randn(7, 3), ("x", "extras")), (torch.randn(7, 7), (0, "extras"))):
        found = policy.chunked(score, split=split, max_elements=20)(x, weight, extras=extras)
        expected = score(x, weight, extras=extras)
        torch.testing.assert_close(found["y"], expected["y"])
        assert found["again"][0] is found["y"]
        assert torch.equal(found["scores"].best.indices, expected["scores"].best.indices)
    x, weight = torch.randn(7, 4), torch.randn(4, 3)
    found = policy.chunked(score, max_elements=10)(x, weight, extras=extras)
    torch.testing.assert_close(found["y"], score(x, weight, extras=extras)["y"])


def test_the_outputs_batch_axis_may_be_another(policy):
    x = torch.randn(6, 3)
    assert torch.equal(policy.chunked(torch.t, out_dim=1, max_elements=10)(x), x.T)


@pytest.mark.parametrize(
    "fn",
    [torch.sum, torch.t, lambda x: x.mean(0), lambda x: x.sum().item(), lambda x: x.numpy()],
)
def test_an_output_that_is_not_one_entry_per_item_is_an_error(policy, fn):
    with pytest.raises(PplDevicesError, match=r"Reduce over the batch|cannot be joined"):
        policy.chunked(fn, max_elements=10)(torch.randn(6, 3))


def test_other_errors_pass_through_untouched(policy):
    error, pieces = RuntimeError("mat1 and mat2 shapes cannot be multiplied"), []
    with pytest.raises(RuntimeError) as raised:
        policy.chunked(recording(torch.neg, pieces, 0, error))(torch.ones(8))
    assert raised.value is error
    assert len(pieces) == 1


def test_an_item_that_cannot_fit_is_named(policy):
    x = torch.ones(4, 10)
    for chunked in (policy.chunked(recording(pad, [], 5)), policy.chunked(pad, max_elements=10)):
        with pytest.raises(PplDevicesError, match=r"One item along dim 0 .* \(4, 10\)"):
            chunked(x)


def test_a_change_in_place_is_not_applied_twice(policy):
    with pytest.raises(PplDevicesError, match="in place"):
        policy.chunked(lambda x: recording(torch.neg, [], 4)(x.add_(1)))(torch.ones(8))


def test_batch_normalisation_warns_only_when_a_training_batch_is_split(policy):
    norm, x = torch.nn.BatchNorm1d(2), torch.randn(8, 2)
    for fn in (norm, lambda x: norm(x)):
        with pytest.warns(PplDevicesWarning, match="batch normalisation"):
            policy.chunked(fn, max_elements=10)(x)
    policy.chunked(norm)(x)
    chunked = pickle.loads(pickle.dumps(policy.chunked(norm, max_elements=10))).eval()
    torch.testing.assert_close(chunked(x), norm.eval()(x))


def test_an_empty_batch_is_passed_on(policy):
    assert policy.chunked(torch.neg)(torch.ones(0, 3)).shape == (0, 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dim": 2}, "along dim 2"),
        ({"dim": "0"}, "dim must be an integer"),
        ({"split": (0, 1)}, r"\[\(4, 2\), \(2,\)\]"),
        ({"split": ("z",)}, "names the argument 'z'"),
        ({"split": ()}, "split lists arguments"),
    ],
)
def test_bad_options_are_named(policy, options, message):
    with pytest.raises(PplDevicesError, match=message):
        policy.chunked(lambda x, y: x + y, **options)(torch.ones(4, 2), torch.ones(2))


def test_recomputed_activations_have_the_first_calls_random_numbers(device):
    policy, weight = DevicePolicy(device, memory_limit=400), torch.ones((), requires_grad=True)
    total = policy.chunked(policy.wrap(lambda x: F.dropout(x * weight)))(torch.randn(100, 4)).sum()
    state = torch.get_device_module(device).get_rng_state(device)
    total.backward()
    assert weight.grad.item() == pytest.approx(total.item(), rel=1e-4)
    assert torch.equal(torch.get_device_module(device).get_rng_state(device), state)


@pytest.mark.parametrize("outer", ["wrap", "full_precision"])
def test_activations_are_recomputed_under_the_same_wrap_or_guard(device, outer):
    policy, x = DevicePolicy(device, memory_limit=200), torch.randn(100, 4).half()
    net = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Tanh()).half()
    found, expected = (
        torch.autograd.grad(getattr(policy, outer)(each)(x).sum(), net[0].bias)
        for each in (policy.chunked(net), net)
    )
    torch.testing.assert_close(found, expected, rtol=1e-2, atol=0)


def test_activations_are_not_recomputed_from_an_input_that_has_changed():
    weight, x = torch.ones((), requires_grad=True), torch.randn(100, 4)
    total = DevicePolicy("cpu", memory_limit=400).chunked(lambda x: x.exp() * weight)(x).sum()
    x.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()


def test_a_failed_piece_leaves_later_graphs_alone(policy):
    error, pieces = torch.OutOfMemoryError("CUDA out of memory."), []
    policy.chunked(recording(torch.neg, pieces, 15, error))(torch.randn(20, 3))
    x = torch.ones((), requires_grad=True)
    assert torch.autograd.grad(x * x, x) == (2,)


def test_distributions_are_not_joined_with_a_pieces_batch_shape(policy):
    with pytest.raises(PplDevicesError, match="Return their parameters"):
        policy.chunked(lambda x: torch.distributions.Normal(x, 1.0), max_elements=5)(torch.ones(8))


def test_a_chunked_module_is_in_its_originals_mode(policy):
    assert not policy.chunked(torch.nn.Dropout().eval()).training
