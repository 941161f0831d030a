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

import numpy as np

import harness  # noqa: F401  (sets the path)

# Its published posterior needs this, of every sampler.
TARGET_ACCEPT = {"gp_poisson": 0.99}


def ours(name, model, args, chains, length, cap, device="cpu", compile="auto"):
    from ppl_devices import DevicePolicy

    policy = DevicePolicy(device, compile=compile)
    start = time.perf_counter()
    run = policy.sample(
        model,
        args,
        draws=length,
        warmup=length,
        chains=chains,
        seed=0,
        target_accept=TARGET_ACCEPT.get(name, 0.8),
        progress=False,
    )
    seconds = time.perf_counter() - start
    assert run.engine.kind == "compiled", run.engine
    return {"seconds": seconds, "samples": run.samples, "fallback": run.engine.reason}


def numpyro(name, model, args, chains, length, cap, device="cpu"):
    import jax
    from numpyro.infer import MCMC, NUTS

    import nuts_numpyro

    kernel = NUTS(getattr(nuts_numpyro, name), target_accept_prob=TARGET_ACCEPT.get(name, 0.8))
    arrays = [arg.numpy() for arg in args]
    start = time.perf_counter()
    mcmc = MCMC(
        kernel,
        num_warmup=length,
        num_samples=length,
        num_chains=chains,
        chain_method="vectorized",  # On one core, "sequential" takes about as long.
        progress_bar=False,
        jit_model_args=device
        != "cpu",  # Or XLA compiles the data in, which is slow if it is large.
    )
    mcmc.run(jax.random.PRNGKey(0), *arrays, extra_fields=["num_steps"])
    samples = jax.block_until_ready(mcmc.get_samples(group_by_chain=True))
    seconds = time.perf_counter() - start
    # Warm-up is taken to need no more gradients than sampling, which is generous.
    gradients = 2 * int(mcmc.get_extra_fields()["num_steps"].sum())
    return {"seconds": seconds, "samples": samples, "gradients": gradients}


def pyro(name, model, args, chains, length, cap, device="cpu"):
    """Stopped at the cap, it gives only the time of a gradient."""
    import torch
    from pyro.infer import MCMC, NUTS
    from pyro.ops import integrator

    class OutOfTime(Exception):
        pass

    torch.set_default_dtype(torch.float64)
    if device != "cpu":
        torch.set_default_device(device)
        args = [arg.to(device) for arg in args]
    torch.manual_seed(0)
    clock, gradient_of = [], integrator.potential_grad

    def counted(*arguments):
        clock.append(time.perf_counter())
        if clock[-1] - clock[0] > cap and len(clock) > 2:
            raise OutOfTime
        return gradient_of(*arguments)

    integrator.potential_grad = counted
    start, runs = time.perf_counter(), []
    try:
        for _ in range(chains):
            kernel = NUTS(model, target_accept_prob=TARGET_ACCEPT.get(name, 0.8))
            mcmc = MCMC(kernel, length, length, disable_progbar=True)
            mcmc.run(*args)
            runs.append(mcmc.get_samples())
    except OutOfTime:
        return {"seconds_per_gradient": (clock[-1] - clock[1]) / (len(clock) - 2)}
    finally:
        torch.set_default_device(None)
    seconds = time.perf_counter() - start
    samples = {site: np.stack([run[site].cpu() for run in runs]) for site in runs[0]}
    return {"seconds": seconds, "samples": samples}


def nutpie(name, model, args, chains, length, cap):
    import nutpie
    import pymc as pm

    import nuts_pymc

    with pm.Model() as twin:
        getattr(nuts_pymc, name)(*(arg.numpy() for arg in args))
    start = time.perf_counter()
    trace = nutpie.sample(
        nutpie.compile_pymc_model(twin),
        draws=length,
        tune=length,
        chains=chains,
        cores=1,
        seed=0,
        progress_bar=False,
        # Its best setting for correlated coefficients, and not its default.
        low_rank_modified_mass_matrix=name == "diamonds",
    )
    seconds = time.perf_counter() - start
    samples = {variable.name: trace.posterior[variable.name] for variable in twin.free_RVs}
    return {"seconds": seconds, "samples": samples}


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

    warnings.filterwarnings("ignore", message=".*ended in a divergence")
    sampler, name, chains, length, cap = sys.argv[1:]
    model, args, _ = load(name)
    found = globals()[sampler](name, model, args, int(chains), int(length), float(cap))
    if "samples" in found:
        found["ess"] = smallest_ess(found.pop("samples"))
    print(json.dumps(found))
