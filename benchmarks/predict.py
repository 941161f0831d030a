"""`policy.predict` against Pyro's `Predictive`, and under a memory limit.

python benchmarks/predict.py [--device cuda] [--draws 1000 4000]
"""

import argparse
from functools import partial

import torch
from pyro import poutine
from pyro.infer import Predictive

from harness import best_of, print_hardware, print_table, seconds
from ppl_devices import DevicePolicy
from problems.posteriors import load

OBSERVED = {"radon": "log_radon", "diamonds": "log_price"}


def posterior(name: str, count: int) -> dict[str, torch.Tensor]:
    """Draws of the right shapes; their values do not affect the time."""
    shapes = {
        "radon": {"mu": (), "beta": (), "tau": (), "sigma": (), "z": (85,)},
        "diamonds": {"b": (24,), "Intercept": (), "sigma": ()},
    }[name]
    return {k: torch.rand(count, *shape, dtype=torch.float64) + 0.1 for k, shape in shapes.items()}


def speed(policy: DevicePolicy, name: str, count: int) -> list[object]:
    model, args, _ = load(name)
    draws, site = posterior(name, count), OBSERVED[name]
    # Predictive would hand the data back, so it gets the model without its observations.
    stock = Predictive(poutine.uncondition(model), draws, return_sites=[site])
    ours = partial(policy.predict, model, draws, args, sites=[site], seed=0)
    first = seconds(ours)
    theirs, best = best_of(2, partial(stock, *args), ours)
    best = min(best, *best_of(3, ours))
    times = [f"{1000 * each:,.0f} ms" for each in (theirs, first, best)]
    return [name, count, *times, f"{theirs / first:.1f}x", f"{theirs / best:.1f}x"]


def memory(device: torch.device, count: int) -> list[list[object]]:
    """On the simulated device if there is no other, since the CPU's allocator has no cap."""
    from tests import simdevice

    if device.type == "cpu":
        device = simdevice.install()
    model, args, _ = load("radon")
    call = (model, posterior("radon", count), args)
    expected = DevicePolicy(device).predict(*call, seed=0)["log_radon"]
    limit = expected.nbytes // 10

    def row(how: str, policy: DevicePolicy) -> list[object]:
        before = torch.accelerator.memory_allocated(device)
        torch.accelerator.reset_peak_memory_stats(device)
        found = policy.predict(*call, seed=0)["log_radon"]
        peak = torch.accelerator.max_memory_allocated(device) - before
        sizes = [f"{each / 1e6:.2f} MB" for each in (expected.nbytes, limit, peak)]
        return [device, how, *sizes, torch.equal(found, expected)]

    rows = [row("memory_limit", DevicePolicy(device, memory_limit=limit))]
    if device.type == "sim":
        with simdevice.memory_limit(limit):
            rows.append(row("out-of-memory errors", DevicePolicy(device)))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--draws", type=int, nargs="+", default=[1000, 4000])
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)  # Predictive needs the model and its data to agree.
    policy = DevicePolicy(options.device)
    print_hardware(policy.device)

    print("Target: 20 times sequential Predictive on radon\n")
    cases = [*(("radon", count) for count in options.draws), ("diamonds", options.draws[0])]
    header = ["model", "draws", "Predictive", "first call", "best", "ratio, first", "ratio, best"]
    print_table(header, [speed(policy, *case) for case in cases])

    print("\nTarget: radon completes under a device limit a tenth the size of its output\n")
    header = ["device", "limit known from", "output", "limit", "peak", "same draws as with none"]
    print_table(header, memory(policy.device, options.draws[0]))


if __name__ == "__main__":
    main()
