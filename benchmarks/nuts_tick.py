"""The cost of a tick, one leapfrog step of every chain, with tracing and compiling left out."""

import argparse
import time
import warnings
from unittest import mock

import pyro
import pyro.distributions as dist
import torch

import harness
from ppl_devices import DevicePolicy, PplDevicesWarning
from ppl_devices.nuts.block import BlockRun
from problems.posteriors import load


def tick_seconds(policy, model, args, **options):
    """The time spent in blocks of ticks, over the steps of the chain that took the most."""
    spent, run_block = [], BlockRun.run

    def timed(*arguments):
        start = time.perf_counter()
        run_block(*arguments)
        spent.append(time.perf_counter() - start)

    with mock.patch.object(BlockRun, "run", timed):
        run = policy.sample(model, args, seed=0, progress=False, **options)
    return sum(spent) / int(run.state.chains.steps.max()), run.engine.kind


def many_chains(device):
    model, args, _ = load("eight_schools")
    for compile, length in ((True, 1000), (False, 60)):
        policy = DevicePolicy(device, compile=compile)
        (few, kind), (many, _) = (
            tick_seconds(policy, model, args, chains=chains, warmup=length, draws=length)
            for chains in (4, 64)
        )
        yield [f"eight_schools, {kind}: 64 chains / 4", *cells(many, few)]


def logistic(x, y):
    beta = pyro.sample("beta", dist.Normal(0.0, 1.0).expand([x.shape[1]]).to_event(1))
    with pyro.plate("row", len(y)):
        pyro.sample("y", dist.Bernoulli(logits=x @ beta), obs=y)


def large_regression(device, rows=100_000, columns=50, chains=16):
    policy = DevicePolicy(device, torch.float64, compile=True)
    x, truth = torch.randn(rows, columns), torch.randn(columns) / 7
    x, y, beta = policy.move((x, torch.bernoulli((x @ truth).sigmoid()), truth.repeat(chains, 1)))
    logits, residual = x.new_empty(2, chains, rows)

    def bare():
        torch.mm(beta, x.T, out=logits)
        value = torch.nn.functional.binary_cross_entropy_with_logits(
            logits, y.expand_as(logits), reduction="none"
        ).sum(1)
        torch.sub(y, logits.sigmoid_(), out=residual)
        return value.cpu(), (residual @ x).cpu()

    options = {"chains": chains, "warmup": 0, "draws": 20, "max_depth": 2, "init": {"beta": truth}}
    tick, kind = tick_seconds(policy, logistic, (x, y), **options)
    name = f"{rows:,} x {columns} logistic, {kind}: tick / bare products and likelihood"
    yield [name, *cells(tick, harness.best_of(10, bare)[0])]


def cells(ours, base):
    return [f"{ours * 1e6:,.1f}", f"{base * 1e6:,.1f}", f"{ours / base:.2f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    torch.set_num_threads(1)
    torch.manual_seed(0)
    warnings.simplefilter("ignore", PplDevicesWarning)  # These runs are too short to converge.
    harness.print_hardware(device)
    rows = [*many_chains(device), *large_regression(device)]
    harness.print_table(["", "microseconds", "against", "ratio"], rows)
