"""CUDA graphs: what one holds on to, and what a failed capture leaves behind."""

import gc

import pytest
import torch

from ppl_devices.compiler.backends.capture import capture


def adding(total, amount):
    def step():
        total.add_(amount @ amount)

    return step


def assert_captures(device):
    total = torch.zeros(8, 8, device=device)
    launch = capture(adding(total, torch.ones(8, 8, device=device)), device)
    gc.collect()
    # Had the matrix of ones been freed, one of these would now lie at its address.
    others = [torch.full((8, 8), torch.nan, device=device) for _ in range(2000)]
    total.zero_()
    launch(), launch()
    assert total.eq(16).all() and others[0].isnan().all()


def test_a_graph_keeps_the_tensors_that_only_its_step_held(device):
    assert_captures(device)


def test_a_graph_still_multiplies_once_another_has_been_freed(device):
    # cuBLAS divides so long a sum among its cores, and adds up their parts in its workspace.
    total, tall = torch.zeros(16, 16, device=device), torch.ones(2**18, 16, device=device)
    launch = capture(lambda: total.add_(tall.T @ tall), device)
    assert_captures(device)
    gc.collect()
    torch.cuda.empty_cache()
    other = torch.zeros(2**26, dtype=torch.uint8, device=device)
    total.zero_()
    launch()
    assert total.eq(2**18).all() and not other.any()


FAULTS = {
    "a read that torch reports": lambda x: x.add_(x.item()),
    "a call that only CUDA objects to": lambda x: (x.add_(1), torch.cuda.current_stream().query()),
}


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_a_step_that_cannot_be_captured_leaves_cuda_as_it_was(fault, device):
    x, stream = torch.ones(1, device=device), torch.cuda.current_stream()
    state = torch.cuda.get_rng_state(device)
    expected = torch.randn(5, device=device)
    torch.cuda.set_rng_state(state, device)

    assert capture(lambda: fault(x), device) is None

    assert torch.equal(torch.randn(5, device=device), expected)
    assert torch.cuda.current_stream() == stream and torch.cuda.get_sync_debug_mode() == 0
    torch.empty(2**28, dtype=torch.uint8, device=device)
    reserved = torch.cuda.memory_reserved(device)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved(device) < reserved
    assert_captures(device)


def test_captures_do_not_pile_up_memory(device):
    def used_after(count):
        for _ in range(count):
            capture(adding(*torch.ones(2, 512, 512, device=device)), device)()
        gc.collect()
        return torch.cuda.memory_allocated(device)

    before = used_after(1)
    assert used_after(20) <= before


def test_a_graph_runs_on_a_device_that_is_not_the_current_one(other_device):
    assert_captures(other_device)
    assert torch.cuda.current_device() == 0
