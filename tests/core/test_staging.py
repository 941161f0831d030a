"""Staged and packed copies give what torch's own give, in fewer or smaller transfers."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import forward_ad

from ppl_devices import DevicePolicy, to_cpu
from ppl_devices.core import staging
from ppl_devices.core.placement import Placement
from tests import simdevice
from tests.support import CPU, memory_in_use

DTYPES = (torch.bool, torch.int16, torch.bfloat16, torch.float32, torch.float64, torch.complex64)
SHAPES = st.lists(st.integers(0, 7), max_size=4)
LARGE = staging.STAGED_FROM_BYTES // 4  # float32 elements


@pytest.fixture(autouse=True)
def late_copies(device):
    """A copy that nothing waits for has then not happened."""
    with simdevice.late_copies() if device.type == "sim" else contextlib.nullcontext():
        yield


@pytest.fixture
def tiny_pieces(monkeypatch):
    monkeypatch.setattr(staging, "STAGED_FROM_BYTES", 16)


def random(shape, dtype):
    return (torch.randn(shape) * 100).to(dtype)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_stride=expected.numel() > 0)
    assert found._base is None or not found.numel()
    assert found.untyped_storage().nbytes() == found.nbytes and not found.is_pinned()


@given(SHAPES, st.sampled_from(DTYPES), st.sampled_from((None, torch.float64)), st.data())
def test_any_layout_is_copied_as_torch_would(device, tiny_pieces, shape, dtype, wider, data):
    order = data.draw(st.permutations(range(len(shape))))
    steps = tuple(slice(None, None, data.draw(st.integers(1, 2))) for _ in shape)
    whole, wanted = random(shape, dtype), Placement(CPU, wider).dtype_for(dtype)
    for source, target in ((whole, device), (whole.to(device), CPU)):
        view = source.permute(order)[steps]
        assert_same(staging.copy_to(view, target, wanted), view.to(target, wanted))


@pytest.mark.slow
def test_a_large_tensor_goes_in_pieces_and_takes_no_other_memory(policy, sim):
    host = torch.randn(staging.BUFFER_BYTES + 3)
    sim.reset_stats()
    with sim.memory_limit(memory_in_use() + host.nbytes):
        back = to_cpu(policy.move(host))
    assert sim.stats()[:4] == (5, host.nbytes, 5, host.nbytes)
    assert torch.equal(back, host) and back.resize_(len(host) + 1) is back


def test_a_copy_into_a_slice_leaves_the_rest(device, tiny_pieces):
    source, target = torch.randn(5, 3, 4), torch.zeros(5, 9, 4)
    staging.copy_into(target[:, 2:5], source.to(device))
    assert torch.equal(target, torch.nn.functional.pad(source, (0, 0, 2, 4)))


def test_threads_do_not_share_a_buffer(device, tiny_pieces):
    def round_trips(value):
        host = torch.full((50_000,), float(value))
        copies = (staging.copy_to(staging.copy_to(host, device), CPU) for _ in range(20))
        return all(torch.equal(each, host) for each in copies)

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(round_trips, range(6)))


@pytest.mark.slow
@pytest.mark.parametrize(("count", "size"), [(1, LARGE), (40, 3)])
def test_derivatives_and_vmap_pass_through_a_move(policy, count, size):
    def total(x):
        return sum(each.sum() for each in policy.move([x * 2 for _ in range(count)])).cpu()

    x = torch.ones(size, requires_grad=True)
    assert torch.autograd.grad(total(x), x)[0].eq(2 * count).all()
    assert torch.vmap(total)(torch.ones(2, size)).tolist() == [2 * count * size] * 2
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(torch.ones(size), torch.ones(size))
        assert forward_ad.unpack_dual(total(dual)).tangent == 2 * count * size


def test_buffers_first_made_in_inference_mode_or_in_a_wrap_serve_later(policy, device):
    host = torch.randn(LARGE)
    with torch.inference_mode(), policy.activate():
        assert torch.equal(staging.copy_to(host, device).cpu(), host)
    assert torch.equal(policy.wrap(lambda x: to_cpu(x + host))(host).cpu(), 2 * host)
    assert torch.equal(policy.tensor(host.numpy()).cpu(), host)


@pytest.mark.slow
@settings(max_examples=20)
@given(
    st.lists(st.tuples(SHAPES, st.sampled_from(DTYPES), st.booleans()), min_size=1, max_size=3),
    st.sampled_from((None, torch.float16)),
)
def test_packed_tensors_are_ordinary_tensors(device, kinds, dtype):
    host = [
        random(shape, own).permute(sorted(range(len(shape)), reverse=is_transposed))
        for _ in range(staging.PACKED_FROM_COUNT)
        for shape, own, is_transposed in kinds
    ]
    moved = DevicePolicy(device, dtype).move(host)
    for source, there, back in zip(host, moved, to_cpu(moved), strict=True):
        assert_same(there, source.to(device, dtype if source.is_floating_point() else None))
        assert_same(back, there.cpu())


def test_packing_keeps_every_bit(policy):
    bits = torch.tensor([-(2**63), 1, 0x7FF00000000007A2])  # -0.0, a subnormal, and R's NA
    back = to_cpu(policy.move([bits.clone().view(torch.float64) for _ in range(20)]))
    assert all(torch.equal(each.view(torch.int64), bits) for each in back)


@pytest.mark.slow
def test_many_small_tensors_take_a_few_copies_and_are_freed_one_by_one(policy, sim):
    host = {index: torch.full((1 + index % 7, 2), float(index)) for index in range(2000)}
    before = memory_in_use()
    sim.reset_stats()
    moved = policy.move(host)
    back = to_cpu(moved)
    assert sim.stats().h2d_copies == sim.stats().d2h_copies <= 3
    assert all(torch.equal(back[index], host[index]) for index in host)
    kept = moved[5]
    del moved
    assert memory_in_use() - before == kept.nbytes


def test_packing_keeps_the_rules_of_move(policy, device):
    net = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(20)))
    optimizer, parameters = torch.optim.Adam(net.parameters()), list(net.parameters())
    net(torch.ones(2)).sum().backward()
    optimizer.step()
    base, leaf = torch.zeros(4), torch.ones(4, requires_grad=True)
    rest = {"base": base, "view": base[1:], "again": base, "leaf": leaf, "twice": leaf * 2}
    rest |= {"broadcast": torch.ones(1).expand(9), "rng": torch.get_rng_state()}
    *_, moved = policy.move((net, optimizer, rest))
    for old, new in zip(parameters, net.parameters(), strict=True):
        assert old is new and new.is_leaf and new.device == new.grad.device == device
    assert all(state["step"].is_cpu for state in optimizer.state.values()) and moved["rng"].is_cpu
    moved["base"].add_(1)
    assert moved["view"].eq(1).all() and moved["again"] is moved["base"] and not base.any()
    assert moved["broadcast"].stride() == (0,) and moved["leaf"].requires_grad
    assert torch.autograd.grad(moved["twice"].sum(), leaf)[0].tolist() == [2] * 4
    assert not to_cpu([moved["twice"] * k for k in range(20)])[3].requires_grad


def test_a_move_that_fits_only_without_packing_is_made(policy, sim):
    host = [torch.randn(100) for _ in range(50)]
    with sim.memory_limit(memory_in_use() + 50 * 400):
        moved = policy.move(host)
    assert all(torch.equal(a.cpu(), b) for a, b in zip(moved, host, strict=True))


@pytest.mark.parametrize("on_host", [False, True])
def test_a_later_copy_fills_its_targets_or_raises_when_awaited(device, on_host):
    host, room = [torch.randn(2, LARGE), torch.arange(3.0)], torch.zeros(2, LARGE + 3)
    sources = [each.to(CPU if on_host else device) for each in host]
    staging.copy_later([room[:, 3:], room[0, :3]], sources)()
    assert torch.equal(room[:, 3:], host[0]) and room[:, :3].tolist() == [[0, 1, 2], [0, 0, 0]]
    with pytest.raises(RuntimeError, match="size"):
        staging.copy_later([room], sources[1:])()
