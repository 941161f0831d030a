"""One run of one sampler on one model, in this process. nuts.py and gpu.py start it.

The clock runs from the call to the result, compiling included and imports not.
"""

import json
import math
import os
import sys
import time
import warnings
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np

import harness  # noqa: F401  (sets the path)

# Its published posterior needs this, of every sampler.
TARGET_ACCEPT = {"gp_poisson": 0.99}


class Request(NamedTuple):
    name: str
    chains: int = 4
    warmup: int = 1000
    draws: int = 1000
    dense: bool = False  # whether a peer uses its metric for correlated parameters
    pymc: bool = False  # whether we are given the PyMC twin
    device: str = "cpu"
    cap: float = math.inf  # seconds, for Pyro

    @property
    def target_accept(self):
        return TARGET_ACCEPT.get(self.name, 0.8)


def pymc_twin(name, args):
    from problems.pymc_twins import twin

    return twin(name, args)


def ours(request, model, args):
    from ppl_devices import DevicePolicy

    if request.pymc:
        model, args = pymc_twin(request.name, args), ()
    start = time.perf_counter()
    run = DevicePolicy(request.device).sample(
        model,
        args,
        draws=request.draws,
        warmup=request.warmup,
        chains=request.chains,
        seed=0,
        target_accept=request.target_accept,
        progress=False,
    )
    seconds = time.perf_counter() - start
    assert run.engine.kind == "compiled", run.engine
    found = {"gradients": int(run.stats["n_steps"].sum()), "fallback": run.engine.reason}
    return found | {"seconds": seconds, "samples": run.samples}


def numpyro(request, model, args):
    import jax
    from numpyro.infer import MCMC, NUTS

    import nuts_numpyro

    twin, on_gpu = getattr(nuts_numpyro, request.name), request.device != "cpu"
    kernel = NUTS(twin, target_accept_prob=request.target_accept, dense_mass=request.dense)
    arrays, compiling = [arg.numpy() for arg in args], []

    def record(event, seconds, **_):
        if event.endswith(("backend_compile_duration", "jaxpr_to_mlir_module_duration")):
            compiling.append(seconds)

    jax.monitoring.register_event_duration_secs_listener(record)
    start = time.perf_counter()
    mcmc = MCMC(
        kernel,
        num_warmup=request.warmup,
        num_samples=request.draws,
        num_chains=request.chains,
        # On the CPU, `parallel` compiles once, and no chain waits for another's tree.
        chain_method="vectorized" if on_gpu else "parallel",
        progress_bar=False,
        jit_model_args=on_gpu,  # Or XLA compiles the data in, which is slow if it is large.
    )
    mcmc.run(jax.random.PRNGKey(0), *arrays, extra_fields=["num_steps"])
    samples = jax.block_until_ready(mcmc.get_samples(group_by_chain=True))
    seconds = time.perf_counter() - start
    gradients = int(mcmc.get_extra_fields()["num_steps"].sum())
    found = {"gradients": gradients, "compiling": sum(compiling)}
    return found | {"seconds": seconds, "samples": samples}


def pyro(request, model, args):
    """Stopped at the cap, it gives only the time of a gradient."""
    import torch
    from pyro.infer import MCMC, NUTS
    from pyro.ops import integrator

    class OutOfTime(Exception):
        pass

    torch.set_default_dtype(torch.float64)
    if request.device != "cpu":
        torch.set_default_device(request.device)
        args = [arg.to(request.device) for arg in args]
    torch.manual_seed(0)
    clock, gradient_of = [], integrator.potential_grad

    def counted(*arguments):
        clock.append(time.perf_counter())
        if clock[-1] - clock[0] > request.cap and len(clock) > 2:
            raise OutOfTime
        return gradient_of(*arguments)

    integrator.potential_grad = counted
    start, runs = time.perf_counter(), []
    try:
        for _ in range(request.chains):
            kernel = NUTS(model, target_accept_prob=request.target_accept)
            mcmc = MCMC(kernel, request.draws, request.warmup, disable_progbar=True)
            mcmc.run(*args)
            runs.append(mcmc.get_samples())
    except OutOfTime:
        return {"seconds_per_gradient": (clock[-1] - clock[1]) / (len(clock) - 2)}
    finally:
        torch.set_default_device(None)
    seconds = time.perf_counter() - start
    samples = {site: np.stack([run[site].cpu() for run in runs]) for site in runs[0]}
    return {"seconds": seconds, "samples": samples}


def nutpie(request, model, args):
    import nutpie

    twin = pymc_twin(request.name, args)
    start = time.perf_counter()
    compiled = nutpie.compile_pymc_model(twin)
    compiling = time.perf_counter() - start
    trace = nutpie.sample(
        compiled,
        draws=request.draws,
        tune=request.warmup,
        chains=request.chains,
        cores=1,
        seed=0,
        progress_bar=False,
        target_accept=request.target_accept,
        adaptation="low_rank" if request.dense else "diag",
    )
    seconds = time.perf_counter() - start
    samples = {x.name: trace.posterior[x.name] for x in (*twin.free_RVs, *twin.deterministics)}
    return {
        "seconds": seconds,
        "compiling": compiling,
        "samples": samples,
        "gradients": int(trace.sample_stats.n_steps.sum()),
    }


def columns_of(samples):
    """(element, chain, draw), in the order of the sites' names."""
    arrays = (np.asarray(samples[site]) for site in sorted(samples))
    columns = np.concatenate([array.reshape(*array.shape[:2], -1) for array in arrays], axis=2)
    return np.moveaxis(columns, 2, 0)


def smallest_ess(samples):
    """ArviZ's bulk ESS, or without ArviZ Pyro's estimate."""
    if find_spec("arviz") is None:
        return min(map(plain_ess, columns_of(samples)))
    import arviz as az

    return min(float(az.ess(column, method="bulk")) for column in columns_of(samples))


def plain_ess(column):
    """Over the chains' halves. It does not rank the draws, which takes long for a million."""
    import torch
    from pyro.ops.stats import effective_sample_size

    draws = torch.tensor(column)
    halves = torch.cat(draws.split(draws.shape[1] // 2, dim=1)[:2])
    # Pyro's estimate passes infinity and turns negative if draws alternate. This is ArviZ's bound.
    count = halves.numel()
    return count / max(count / float(effective_sample_size(halves)), 1 / math.log10(count))


if __name__ == "__main__":
    if hasattr(os, "sched_setaffinity"):  # One core, for compilers and XLA's threads too.
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    from problems.posteriors import load

    warnings.simplefilter("ignore")
    sampler, request = sys.argv[1], Request(*json.loads(sys.argv[2]))
    os.environ["XLA_FLAGS"] = f"--xla_force_host_platform_device_count={request.chains}"
    found = globals()[sampler](request, *load(request.name)[:2])
    if found and "samples" in found:
        np.save(sys.argv[3], columns_of(found.pop("samples")).transpose(1, 2, 0))
    print(json.dumps(found))
