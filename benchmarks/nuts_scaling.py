"""How the sampler scales with chains, threads and parameters: `nuts.py --scaling`."""

import json
import sys
import time
import warnings

import harness


def ticks_and_rest(chains, threads, length):
    """On `radon` with a warm cache: seconds in ticks, their steps, and the call's other seconds."""
    import torch

    from ppl_devices import DevicePolicy
    from problems.posteriors import load

    torch.set_num_threads(threads)
    model, args, _ = load("radon")

    def sample(**options):
        return DevicePolicy("cpu", compile=True).sample(
            model, args, seed=0, progress=False, **options
        )

    sample(warmup=20, draws=5)
    with harness.timing_ticks() as batches:
        start = time.perf_counter()
        run = sample(chains=chains, warmup=500, draws=length)
    whole, ticks = time.perf_counter() - start, sum(seconds for seconds, _ in batches)
    return ticks, int(run.state.chains.steps.sum()), whole - ticks


def peak_bytes(parameters):
    import pyro
    import pyro.distributions as dist
    import torch

    from ppl_devices import DevicePolicy

    def model():
        pyro.sample("x", dist.Normal(torch.zeros(parameters), 1.0).to_event(1))

    DevicePolicy("cpu").sample(model, chains=2, warmup=20, draws=20, seed=0, progress=False)
    return harness.peak_memory()


def main():
    few, many, two = (
        harness.in_new_process(__file__, "ticks_and_rest", *arguments)
        for arguments in ((4, 1, 20_000), (1024, 1, 500), (1024, 2, 500))
    )
    peak = harness.in_new_process(__file__, "peak_bytes", 10**6)
    rows = [
        ["1,024 chains of radon, 500 + 500: outside the ticks", f"{many[2]:.2f} s"],
        ["in the ticks", f"{many[0]:.2f} s"],
        ["a chain's step there", f"{1e6 * many[0] / many[1]:.2f} us"],
        ["a chain's step with 4 chains", f"{1e6 * few[0] / few[1]:.2f} us"],
        [
            "speed of the whole call on two threads",
            f"{(many[0] + many[2]) / (two[0] + two[2]):.2f}",
        ],
        ["a million parameters, 2 chains, 20 + 20: peak memory", f"{peak / 1e9:.2f} GB"],
    ]
    harness.print_table(["", "found"], rows)


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # Some of these runs are too short to converge.
    print(json.dumps(globals()[sys.argv[1]](*map(int, sys.argv[2:]))))
