import threading
from concurrent.futures import ThreadPoolExecutor

import pyro
import pyro.distributions as dist
import torch

from ppl_devices import DevicePolicy, to_arviz


def test_two_threads_take_turns_and_leave_validation_on():
    policy, order, has_begun = DevicePolicy("cpu"), [], threading.Event()

    def model(mean):
        order.append(mean)
        has_begun.set()
        pyro.sample("y", dist.Normal(pyro.sample("x", dist.Normal(mean, 1.0)), 1e-3), obs=mean)

    def second():
        has_begun.wait()
        return to_arviz({"x": torch.ones(3)}, model=model, args=(10.0,), prior=400, seed=0)

    with ThreadPoolExecutor(2) as pool:
        export = pool.submit(second)
        mode = pool.submit(policy.find_map, model, (2.0,), progress=False)

    assert order == sorted(order)
    assert abs(mode.result().values["x"] - 2) < 1e-6
    assert abs(export.result().prior["x"].mean() - 10) < 0.2
    assert dist.is_validation_enabled() and torch.get_default_dtype() is torch.float32
