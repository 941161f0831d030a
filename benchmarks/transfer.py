"""`move` and `wrap` against the bare torch calls that they replace.

python benchmarks/transfer.py    # on the accelerator, or else on the simulated device
"""

import argparse
import json
from pathlib import Path

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from pyro.optim import Adam

import harness
from harness import Row
from ppl_devices import DevicePolicy, to_cpu
from problems import posteriors
from tests import simdevice

CPU = torch.device("cpu")


def compared(what: str, ours: float, peer: float) -> Row:
    return Row("copies", what, f"{ours:.4f}", f"by hand, {peer:.4f} s", f"{peer / ours:.2f}")


def bare_move(tensors: dict[int, torch.Tensor], device: torch.device) -> dict[int, torch.Tensor]:
    moved = {name: tensor.to(device) for name, tensor in tensors.items()}
    torch.accelerator.synchronize()
    return moved


def round_trip(policy: DevicePolicy, what: str, count: int, size: int, rounds: int) -> list[Row]:
    host = {index: torch.rand(size) for index in range(count)}
    up = harness.best_of(rounds, lambda: policy.move(host), lambda: bare_move(host, policy.device))
    placed = policy.move(host)
    down = harness.best_of(rounds, lambda: to_cpu(placed), lambda: bare_move(placed, CPU))
    is_same = all(map(torch.equal, host.values(), to_cpu(placed).values()))
    rows = [compared(f"{what} to the device", *up), compared(f"{what} to the CPU", *down)]
    return [row.failing_unless(is_same) for row in rows]


def copies(policy: DevicePolicy) -> list[Row]:
    return [
        *round_trip(policy, "1 GiB", 1, 2**28, rounds=3),
        *round_trip(policy, "10,000 tensors of 16 numbers", 10_000, 16, rounds=7),
        *round_trip(policy, "100,000 of them", 100_000, 16, rounds=2),
    ]


def hand_placed_models(device: torch.device) -> dict:
    """Two of the example models, with every constant made on the device beforehand."""
    zero, one, five, ten = torch.tensor([0.0, 1.0, 5.0, 10.0], device=device).double()

    def eight_schools(y, sigma):
        mu = pyro.sample("mu", dist.Normal(zero, five))
        tau = pyro.sample("tau", dist.HalfCauchy(five))
        with pyro.plate("school", len(y), device=device):
            z = pyro.sample("z", dist.Normal(zero, one))
            theta = pyro.deterministic("theta", mu + tau * z, event_dim=0)
            pyro.sample("y", dist.Normal(theta, sigma), obs=y)

    def radon(county, floor, log_radon):
        mu = pyro.sample("mu", dist.Normal(zero, ten))
        beta = pyro.sample("beta", dist.Normal(zero, ten))
        tau = pyro.sample("tau", dist.HalfNormal(one))
        sigma = pyro.sample("sigma", dist.HalfNormal(one))
        with pyro.plate("county", 85, device=device):
            z = pyro.sample("z", dist.Normal(zero, one))
        with pyro.plate("house", len(floor), device=device):
            mean = mu + tau * z[county] + beta * floor
            pyro.sample("log_radon", dist.Normal(mean, sigma), obs=log_radon)

    return {"eight_schools": eight_schools, "radon": radon}


def stepper(make_svi, args):
    """Ten steps a call, with a parameter store of its own."""
    store = pyro.get_param_store()
    with store.scope() as state:
        svi = make_svi()
        svi.step(*args)

    def steps():
        with store.scope(state):
            for _ in range(10):
                svi.step(*args)

    return steps


def svi_steps(policy: DevicePolicy, name: str, by_hand) -> list[Row]:
    model, args, _ = posteriors.load(name)

    def make(model):
        return SVI(model, AutoNormal(model), Adam({}), Trace_ELBO())

    hand, wrapped, moved = harness.best_of(
        8,
        stepper(lambda: make(by_hand), policy.move(args)),
        stepper(lambda: make(policy.wrap(model)), args),
        stepper(lambda: policy.move(make(model)), args),
    )
    return [
        compared(f"SVI step, {name} on {policy.device}, wrapped", wrapped / 10, hand / 10),
        compared(f"SVI step, {name} on {policy.device}, moved", moved / 10, hand / 10),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows-to", type=Path, help="time the copies only, and write them here")
    rows_to = parser.parse_args().rows_to
    policy = DevicePolicy("auto" if torch.accelerator.is_available() else simdevice.install())
    rows = copies(policy)
    if rows_to:
        rows_to.write_text(json.dumps(rows))
        return
    torch.set_num_threads(1)
    # The CPU's operations are the cheapest, so a wrap's own cost shows most there.
    for device in (policy.device, CPU):
        for name, by_hand in hand_placed_models(device).items():
            rows += svi_steps(DevicePolicy(device, torch.float64), name, by_hand)
    harness.print_hardware(policy.device)
    harness.print_table(("work", "seconds", "peer", "ours is faster by", ""), [r[1:] for r in rows])


if __name__ == "__main__":
    main()
