"""Blocks of draws reach the host while the next block runs."""

import threading
import time

import torch

from ppl_devices import DevicePolicy
from ppl_devices.core import staging
from tests.inference.sampling.support import Y, normal_mean, short_runs


@short_runs
def test_a_result_waits_for_draws_that_another_thread_is_still_copying(device, monkeypatch):
    threads, copy_into = set(), staging.copy_into

    def slow_copy(target, source):
        threads.add(threading.current_thread())
        time.sleep(0.05)
        return copy_into(target, source)

    def samples(memory_limit):
        policy = DevicePolicy(device, memory_limit=memory_limit, compile=False)
        options = {"draws": 6, "warmup": 4, "chains": 2, "max_depth": 2, "progress": False}
        return policy.sample(normal_mean, (Y,), seed=0, **options).samples

    expected = samples(memory_limit=2**30)  # Under a limit, no draw waits on the device.
    monkeypatch.setattr(staging, "copy_into", slow_copy)
    torch.testing.assert_close(samples(memory_limit=None), expected, rtol=0, atol=0)
    assert threads and threading.current_thread() not in threads
