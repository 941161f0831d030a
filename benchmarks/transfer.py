"""`move` and `wrap` against the bare torch calls that they replace.

python benchmarks/transfer.py    # on the accelerator, or else on the simulated device
"""

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from pyro.optim import Adam

import harness
from ppl_devices import DevicePolicy, to_cpu
from problems import posteriors
from tests import simdevice

Row = tuple[str, str, str, str, str]


def compared(name: str, ours: float, peer: float, target: str) -> Row:
    return name, f"{ours * 1e3:,.1f} ms", f"{peer * 1e3:,.1f} ms", f"{ours / peer:.2f}", target


def bare_move(tensors: dict[str, torch.Tensor], device: torch.device) -> dict[str, torch.Tensor]:
    moved = {name: tensor.to(device) for name, tensor in tensors.items()}
    torch.accelerator.synchronize()
    return moved


def large_samples(policy: DevicePolicy) -> list[Row]:
    host = {f"site{index}": torch.rand(4, 1000, 6250) for index in range(10)}
    there = harness.best_of(4, lambda: policy.move(host), lambda: bare_move(host, policy.device))
    placed, cpu = policy.move(host), torch.device("cpu")
    back = harness.best_of(4, lambda: to_cpu(placed), lambda: bare_move(placed, cpu))
    return [
        compared("1 GB of samples to the device", *there, "1.15"),
        compared("1 GB of samples to the CPU", *back, "1.15"),
    ]


def small_tensors(policy: DevicePolicy) -> list[Row]:
    few, many = ({f"x{i}": torch.rand(8) for i in range(count)} for count in (10_000, 100_000))
    ours, bare = harness.best_of(9, lambda: policy.move(few), lambda: bare_move(few, policy.device))
    tenfold = harness.best_of(2, lambda: policy.move(many), lambda: bare_move(many, policy.device))
    return [
        compared("10,000 small tensors", ours, bare, "4"),
        compared("100,000 against 10,000", tenfold[0], ours, "10"),
        compared("the same, for the bare loop", tenfold[1], bare, ""),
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
        compared(f"SVI step, {name} on {policy.device}, wrapped", wrapped / 10, hand / 10, "1.5"),
        compared(f"SVI step, {name} on {policy.device}, moved", moved / 10, hand / 10, "1.5"),
    ]


def print_copies(policy: DevicePolicy) -> None:
    def copies(work) -> int:
        simdevice.reset_stats()
        work()
        return simdevice.stats().h2d_copies + simdevice.stats().d2h_copies

    tensors = [torch.rand(8) for _ in range(100)]
    placed = policy.move(tensors)
    model = policy.wrap(lambda: sum(tensors))
    rows = [
        ("100 tensors, each held twice", copies(lambda: policy.move([tensors, tensors[:]])), 100),
        ("to where they already are", copies(lambda: policy.move(placed)), 0),
        ("100 captured tensors, first call", copies(model), 100),
        ("100 captured tensors, second call", copies(model), 0),
    ]
    harness.print_table(("copies", "made", "target"), rows)


def main() -> None:
    simulated = not torch.accelerator.is_available()
    policy = DevicePolicy(simdevice.install() if simulated else "auto")
    torch.set_num_threads(1)
    harness.print_hardware(policy.device)
    rows = large_samples(policy) + small_tensors(policy)
    # The CPU's operations are the cheapest, so a wrap's own cost shows most there.
    for device in (policy.device, torch.device("cpu")):
        for name, by_hand in hand_placed_models(device).items():
            rows += svi_steps(DevicePolicy(device, torch.float64), name, by_hand)
    harness.print_table(("work", "ours", "peer", "ratio", "target"), rows)
    if simulated:
        print()
        print_copies(policy)


if __name__ == "__main__":
    main()
