from concurrent.futures import ThreadPoolExecutor

import pyro
import pytest
import torch
from pyro import poutine

from ppl_devices.models.pyro.sandbox import sandbox


@pytest.mark.parametrize("keeps_setup", [False, True])
def test_a_run_leaves_no_mark_but_what_it_is_asked_to_keep(keeps_setup):
    norm, old = torch.nn.BatchNorm1d(2), pyro.param("old", torch.ones(2)).unconstrained()
    old.grad, state = torch.full((2,), 7.0), torch.get_rng_state()

    with poutine.trace() as outer, sandbox(grad=True, keeps_setup=keeps_setup):
        new = pyro.param("new", torch.ones(2))
        (norm(torch.randn(5, 2)) * new * pyro.param("old")).square().sum().backward()
        norm.note = "made at the first call"

    assert not outer.trace.nodes and torch.equal(torch.get_rng_state(), state)
    assert old.grad.tolist() == [7, 7] and norm.weight.grad is None
    assert not norm.running_mean.any() and norm.num_batches_tracked == 0
    assert ("new" in pyro.get_param_store()) == hasattr(norm, "note") == keeps_setup


def test_a_module_that_another_thread_trains_is_left_alone():
    norm = torch.nn.BatchNorm1d(2)
    with sandbox(), ThreadPoolExecutor(1) as pool:
        pool.submit(norm, torch.randn(5, 2)).result()
    assert norm.num_batches_tracked == 1
