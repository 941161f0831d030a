"""Pinned and non-blocking copies, behind a stream that is still at work."""

import contextlib

import pyro
import pytest
import torch

from ppl_devices import DevicePolicy, to_cpu
from ppl_devices.core.staging import copy_later
from tests.inference.fitting.support import (
    X,
    Y,
    adam,
    assert_near,
    fit,
    point,
    regression,
    stock_steps,
)

SIZE = 2**20
TO_DEVICE = {
    "move": lambda policy, x: policy.move({"x": x})["x"],
    "move of a broadcast": lambda policy, x: policy.move(x.expand(3, -1))[2],
    "tensor": lambda policy, x: policy.tensor(x),
    "a wrap's argument": lambda policy, x: policy.wrap(torch.clone)(x),
    "a wrap's closure": lambda policy, x: policy.wrap(lambda: x.clone())(),
}


@pytest.fixture(params=["default stream", "side stream"])
def stream(request):
    is_side = request.param == "side stream"
    with torch.cuda.stream(torch.cuda.Stream()) if is_side else contextlib.nullcontext():
        yield


def test_a_bare_non_blocking_copy_does_lose_this_race(device, keep_busy):
    """Or the tests below would prove nothing."""
    source, target = torch.ones(SIZE).pin_memory(), torch.empty(SIZE, device=device)
    keep_busy()
    target.copy_(source, non_blocking=True)
    source.zero_()
    assert not target.any()


@pytest.mark.parametrize("dtype", [None, torch.float64])
@pytest.mark.parametrize("send", TO_DEVICE.values(), ids=TO_DEVICE)
def test_pinned_memory_may_be_reused_once_the_call_returns(send, dtype, device, stream, keep_busy):
    policy, source = DevicePolicy(device, dtype), torch.ones(SIZE).pin_memory()
    send(policy, source.clone())  # A first allocation or kernel would itself wait for the stream.
    keep_busy()
    sent = send(policy, source)
    source.zero_()
    assert sent.device == device and sent.eq(1).all()


def test_a_copy_to_the_cpu_has_finished_and_is_not_pinned(device, stream, keep_busy):
    values = torch.zeros(SIZE, device=device).add_(1)
    keep_busy()
    found = to_cpu([values.add_(1)])[0]
    assert found.numpy().min() == 2 and not found.is_pinned()


def test_a_loader_that_refills_one_pinned_buffer_gives_each_step_its_own_batch(policy, keep_busy):
    batches = list(zip(X.split(10), Y.split(10), strict=True)) * 10

    def refilling():
        x, y = (part.pin_memory() for part in batches[0])
        for step, (rows, responses) in enumerate(batches):
            if step % 10 == 5:
                keep_busy()
            yield x.copy_(rows), y.copy_(responses)

    expected = stock_steps(regression, point(regression), batches, adam())
    pyro.clear_param_store()
    result = fit(policy, regression, point(regression), batches=refilling(), steps=30, optim=adam())
    assert result.engine.kind != "eager"
    assert_near(result.losses, expected)


@pytest.mark.parametrize(("count", "size"), [(1, 20 * SIZE), (2000, 16)])
def test_staged_and_packed_copies_wait_their_turn(policy, count, size, stream, keep_busy):
    host = [torch.randn(size) for _ in range(count)]
    to_cpu(policy.move(host))  # A first allocation or kernel would itself wait for the stream.
    keep_busy()
    moved = policy.move(host)
    keep_busy()
    back = to_cpu([each.neg_() for each in moved])
    assert all(torch.equal(-found, each) for found, each in zip(back, host, strict=True))


@pytest.mark.parametrize("size", [100, 4 * SIZE])
def test_a_later_copy_waits_for_earlier_work_only(device, size, stream, keep_busy):
    draws, room = torch.zeros(size, device=device).add_(1), torch.zeros(size)
    copy_later([room], [draws])()
    keep_busy()
    wait = copy_later([room], [draws.add_(1)])
    keep_busy()
    keep_busy()
    wait()
    assert not torch.cuda.current_stream().query() and room.eq(2).all()
