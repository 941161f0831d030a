"""A card that really is full, and tensors that really pass 2**31 elements."""

import pyro
import pyro.distributions as dist
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ppl_devices import DevicePolicy, PplDevicesError, to_cpu
from tests.inference.sampling.support import Y, normal_mean, sample, short_runs
from tests.support import CPU, assert_all_on

MIB = 2**20
ROOM = 512 * MIB


def test_a_move_that_does_not_fit_changes_nothing_and_leaks_nothing(policy, only_room_for):
    module = nn.ParameterList(torch.ones(ROOM // 16) for _ in range(6))
    with only_room_for(ROOM):
        in_use = torch.cuda.memory_allocated()
        with pytest.raises(torch.OutOfMemoryError, match="nothing was moved") as caught:
            policy.move(module)
        assert torch.cuda.memory_allocated() <= in_use
    assert isinstance(caught.value, PplDevicesError)
    assert_all_on(module, CPU)
    assert_all_on(policy.move(module), policy.device)


def test_chunked_training_fits_where_the_unsplit_activations_do_not(policy, device, only_room_for):
    net = nn.Sequential(nn.Linear(2, 4096), nn.Tanh(), nn.Linear(4096, 1)).to(device).double()
    x = torch.randn(2 * ROOM // (8 * 4096), 2, device=device, dtype=torch.float64)
    expected = torch.autograd.grad(net(x).mean(), list(net.parameters()))
    with only_room_for(ROOM):
        with pytest.raises(torch.OutOfMemoryError):
            net(x)
        found = torch.autograd.grad(policy.chunked(net)(x).mean(), list(net.parameters()))
    torch.testing.assert_close(found, expected)


def tall_problem():
    """In float64 the matrix is as large as the room."""
    a = torch.randn(ROOM // (8 * 32), 32)
    return a, a @ torch.arange(32.0)


def test_least_squares_streams_through_what_is_free(policy, only_room_for):
    a, b = tall_problem()
    policy.lstsq(a[:10_000], b[:10_000])  # cuSOLVER loads its kernels into free memory.
    with only_room_for(ROOM):
        found = policy.lstsq(a, b)
    torch.testing.assert_close(found.cpu(), torch.arange(32.0), rtol=0, atol=1e-4)


def test_least_squares_keeps_to_the_policys_limit(device):
    (a, b), policy = tall_problem(), DevicePolicy(device, memory_limit=ROOM // 2)
    policy.lstsq(a[:10_000], b[:10_000])
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    policy.lstsq(a, b)
    assert torch.cuda.max_memory_allocated() - before <= policy.memory_limit


def test_predictions_larger_than_the_room_arrive_whole(policy, only_room_for):
    def model():
        mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(mu * torch.ones(MIB // 4), 1e-3).to_event(1))

    mu = torch.randn(2 * ROOM // MIB)
    policy.predict(model, {"mu": mu[:4]})
    with only_room_for(ROOM):
        y = policy.predict(model, {"mu": mu}, seed=0)["y"][0]
    torch.testing.assert_close(y.mean(1), mu, rtol=0, atol=1e-3)


@short_runs
def test_a_run_that_does_not_fit_names_the_remedy_and_the_next_one_works(policy, only_room_for):
    def wide():
        mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
        pyro.factor("rows", -(mu * torch.linspace(0, 1, ROOM // 1024)).cosh().mean())

    brief = {"warmup": 5, "draws": 5}
    expected = sample(policy, normal_mean, Y, **brief).samples
    with only_room_for(ROOM), pytest.raises(torch.OutOfMemoryError, match="fewer chains"):
        sample(policy, wide, chains=256, **brief)
    torch.testing.assert_close(sample(policy, normal_mean, Y, **brief).samples, expected)


def test_a_tensor_past_32_bit_indices_moves_there_and_back(policy, whole_card):
    if whole_card < 2**32:
        pytest.skip("needs 4 GiB on the card")
    source = torch.zeros(2**31 + 9, dtype=torch.uint8)
    source[-3:] = 7
    moved = policy.move(source)
    assert moved[-4:].tolist() == [0, 7, 7, 7]
    assert torch.equal(to_cpu(moved), source)


def test_padding_past_32_bit_indices_is_right_in_both_passes(policy, device, whole_card):
    def pad(images):
        return F.pad(images, (1, 1, 1, 1), mode="reflect")

    if whole_card < 40 * 2**30:
        pytest.skip("needs 40 GiB on the card")
    x = torch.randn(2700, 32, 92, 280, dtype=torch.float16, device=device, requires_grad=True)
    assert x.numel() > 2**31
    padded = policy.chunked(pad)(x)
    (gradient,) = torch.autograd.grad(padded, x, padded.new_ones(()).expand(padded.shape))
    for index in (0, len(x) // 2, len(x) - 1):
        item = x[index].detach().cpu().float().requires_grad_()
        assert torch.equal(padded[index].cpu().float(), pad(item))
        (expected,) = torch.autograd.grad(pad(item).sum(), item)
        assert torch.equal(gradient[index].cpu().float(), expected)
