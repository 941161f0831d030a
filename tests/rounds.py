"""Rounds of move, sample, fit and find_map, and what a process holds and has set between them."""

import gc
import multiprocessing
import os
import random
import signal
import sys
import threading
import warnings
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import psutil
import pyro
import pyro.distributions as dist
import scipy.sparse
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from pyro.poutine import runtime

from ppl_devices import to_cpu

ROWS = 2000
BRIEF_RUNS = ".*(divergence|R-hat|maximum tree depth|every step|sample size|E-BFMI|a transient)"


def import_dependencies():
    """These imports add warning filters and environment variables, with or without our package."""
    torch.optim.Adam([torch.zeros(1)])  # The first optimiser imports Dynamo and SymPy.
    if find_spec("pymc"):
        import_module("pymc")


def play_round(policy, number, *, rows=ROWS):
    """New data, models and guides, as a loop over data sets would make. Gives the engines."""
    generator = np.random.default_rng(number)
    x = generator.normal(size=(rows, 2))
    y = x @ [1.0, -2.0] + generator.normal(size=rows)
    features, targets = torch.tensor(x, dtype=torch.float32), torch.tensor(y, dtype=torch.float32)
    exact = np.linalg.solve(x.T @ x + np.eye(2), x.T @ y)

    def model(targets):
        slope = pyro.sample("slope", dist.Normal(torch.zeros(2), 1.0).to_event(1))
        with pyro.plate("row", rows):
            pyro.sample("y", dist.Normal(features @ slope, 1.0), obs=targets)

    args, quiet = (targets,), {"progress": False}
    with pyro.get_param_store().scope():
        fit = policy.fit(model, AutoNormal(model), args, steps=10, seed=number, **quiet)
        svi = to_cpu(SVI(model, fit.guide, fit.optim, Trace_ELBO()))
        assert all(each.device == policy.device for each in policy.move(svi).guide.parameters())
    run = policy.sample(model, args, draws=2, warmup=2, chains=2, max_depth=2, seed=number, **quiet)
    assert to_cpu(policy.move(run)).samples["slope"].equal(run.samples["slope"])
    modes = [policy.find_map(model, args, **quiet)]
    if find_spec("pymc"):
        modes.append(policy.find_map(_sparse_model(policy, x, y), **quiet))
    for mode in modes:
        np.testing.assert_allclose(mode.values["slope"], exact, rtol=1e-4)
    return [result.engine for result in (run, fit, *modes)]


def _sparse_model(policy, x, y):
    import pymc as pm

    with pm.Model() as model:
        slope = pm.Normal("slope", shape=2)
        pm.Normal("y", policy.sparse(scipy.sparse.csr_array(x)) @ slope, observed=y)
    return model


def global_state(device):
    """What a caller may have set, or may rely on."""
    numpy_state = np.random.get_state()
    return {
        "default device": torch.get_default_device(),
        "default dtype": torch.get_default_dtype(),
        "current device": device.type == "cpu" or torch.accelerator.current_device_index(),
        "torch's random state": torch.get_rng_state().tolist(),
        "the device's random state": _device_random_state(device),
        "NumPy's random state": (numpy_state[1].tolist(), *numpy_state[2:]),
        "Python's random state": random.getstate(),
        "validation": (
            torch.distributions.Distribution._validate_args,
            dist.is_validation_enabled(),
            pyro.infer.util.is_validation_enabled(),
            pyro.poutine.util.is_validation_enabled(),
        ),
        "grad mode": (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        "autograd's threads": torch.autograd.is_multithreading_enabled(),
        "autocast": torch.is_autocast_enabled("cpu"),
        "torch's modes": (
            torch._C._len_torch_function_stack(),
            torch._C._len_torch_dispatch_stack(),
        ),
        "module hooks": list(torch.nn.modules.module._global_forward_pre_hooks),
        "torch's threads": torch.get_num_threads(),
        "Pyro's handlers": list(runtime._PYRO_STACK),
        "Pyro's plates": list(runtime._DIM_ALLOCATOR._stack),
        "the parameter store": {k: id(v) for k, v in pyro.get_param_store().named_parameters()},
        "signal handlers": [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)],
        "warning filters": list(warnings.filters),
        "NumPy's error handling": np.geterr(),
        "the recursion limit": sys.getrecursionlimit(),
        "garbage collection": gc.isenabled(),
        "multiprocessing's start method": multiprocessing.get_start_method(allow_none=True),
        "threads": threading.enumerate(),
        "environment": dict(os.environ),
        "working directory": os.getcwd(),
    }


def _device_random_state(device):
    if device.type == "cpu":
        return None
    return torch.get_device_module(device).get_rng_state(device).tolist()


def changed(before, after):
    return [name for name in before if before[name] != after[name]]


def footprint(device):
    """What the process holds, once garbage has been collected."""
    uncollected = 0 if device.type == "cpu" else torch.accelerator.memory_allocated(device)
    while gc.collect():
        pass
    process, objects = psutil.Process(), gc.get_objects()
    with open("/proc/self/maps") if sys.platform == "linux" else open(os.devnull) as maps:
        libraries = {line.split(None, 5)[-1] for line in maps if ".so" in line}
    return {
        "device bytes": 0 if device.type == "cpu" else torch.accelerator.memory_allocated(device),
        "device bytes before collection": uncollected,
        "resident bytes": process.memory_info().rss,
        "tensors": sum(issubclass(type(each), torch.Tensor) for each in objects),
        "Python objects": len(objects),
        "open files": process.num_fds(),
        "child processes": len(process.children()),
        "shared libraries": len(libraries),
    }


def soak(policy, count, *, changing_shapes=False, every=1):
    """The footprint after every few rounds, and the names of what any round has changed."""
    import_dependencies()
    footprints, changes = {}, set()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", BRIEF_RUNS)
        before = global_state(policy.device)
        for number in range(1, count + 1):
            engines = play_round(policy, number, rows=ROWS + number * changing_shapes)
            assert {engine.device for engine in engines} == {policy.device}
            changes.update(changed(before, global_state(policy.device)))
            if number % every == 0:
                footprints[number] = footprint(policy.device)
    return footprints, sorted(changes)
