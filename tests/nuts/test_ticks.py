"""The tick in torch and the tick in C++, over plain densities."""

import pytest
import torch

from ppl_devices.compiler.backends.cpp.backend import CppBackend
from ppl_devices.compiler.backends.graph import replayed
from ppl_devices.compiler.backends.protocol import Job
from ppl_devices.compiler.trace.functionalize import trace_pure
from ppl_devices.nuts.block import BlockRun, new_workspace
from ppl_devices.nuts.chains import Advance, advance
from ppl_devices.nuts.metric import strongest_directions
from ppl_devices.nuts.native import NativeStepper, tick_epilogue
from ppl_devices.nuts.random import chain_keys
from ppl_devices.nuts.schedule import Settings
from ppl_devices.nuts.state import start_chains
from ppl_devices.nuts.stepper import EagerStepper, GraphStepper
from tests.support import CPU

pytestmark = pytest.mark.slow

F64 = torch.float64


def gaussian(x):
    return -0.5 * (x * x).sum(-1), -x


def walled(x):
    """Heavy tails, and a wall at which trajectories diverge."""
    value = -3 * (1 + x * x).log().sum(-1)
    return torch.where(x[..., 0] > 0.9, torch.nan, value), -6 * x / (1 + x * x)


def native(density, state, work):
    trace = trace_pure(density, [state.position[0]], [state.position[1]])
    epilogue = tick_epilogue(state.position, has_guards=False)
    return NativeStepper(CppBackend().compile(Job(trace, [state.position], True, epilogue)), work)


def eager(density, state, work):
    return EagerStepper(density, work)


def traced(density, state, work):
    return GraphStepper(density, work, replayed)


def run(make_stepper, density, state, settings, draws, length, device=CPU):
    work = new_workspace(state, settings, length, device)
    stepper, blocks = make_stepper(density, state, work), []

    def run_block(state, count, **options):
        block = BlockRun(stepper, state, count, **options)
        block.run(lambda finished: None)
        return Advance(*block.collect())

    while state.iteration[0] < settings.warmup + draws:
        state, block, _ = advance(state, settings, run_block, length, settings.warmup + draws)
        blocks += [] if block is None else [[block.positions.to(CPU, copy=True), *block.summary]]
    return [torch.cat(parts, dim=1) for parts in zip(*blocks, strict=True)]


def test_every_stepper_makes_the_same_draws_however_blocks_are_cut(device):
    chains, settings = 24, Settings(warmup=4, target_accept=0.9, max_depth=4, fits_metric=False)
    rotation = torch.linalg.qr(torch.randn(chains, 3, 3, dtype=F64)).Q
    metric = strongest_directions(
        *torch.rand(1, chains, 3, dtype=F64) + 0.5, rotation, 0.5 + torch.rand(chains, 3, dtype=F64)
    )
    position = torch.rand(chains, 3, dtype=F64) - 0.5
    state = start_chains(walled, position, chain_keys(0, chains, CPU), metric, step=0.1)

    expected = run(eager, walled, state, settings, 8, 8)
    *_, steps, _, diverging, at_limit = expected
    assert diverging.any() and at_limit.any() and len(steps.unique()) > 8
    for found in (
        run(native, walled, state, settings, 8, 3),
        run(traced, walled, state, settings, 8, 5, device),
    ):
        torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    ("make_stepper", "chains", "draws"), [(native, 1000, 200), (traced, 20_000, 6)]
)
@pytest.mark.parametrize("step", [0.35, 1.3])
def test_a_gaussian_stays_a_gaussian_to_within_one_per_cent(make_stepper, chains, draws, step):
    """With the long step, energy errors are large, and only right weights undo them."""
    position = torch.randn(chains, 3, dtype=F64)
    metric = strongest_directions(
        torch.tensor([1.0, 0.7, 0.5], dtype=F64).repeat(chains, 1),
        torch.tensor([[[0.0, 0.6, 0.8]]], dtype=F64).repeat(chains, 1, 1),
        torch.full((chains, 1), 1.6, dtype=F64),
    )
    state = start_chains(gaussian, position, chain_keys(1, chains, CPU), metric, step)
    settings = Settings(warmup=0, target_accept=0.8, max_depth=4)
    positions, log_density, energy, *_ = run(make_stepper, gaussian, state, settings, draws, draws)
    assert positions.mean().abs() < 0.01
    assert positions.square().mean() == pytest.approx(1, abs=0.008)
    assert positions.pow(4).mean() == pytest.approx(3, rel=0.03)
    assert (energy + log_density).mean() == pytest.approx(1.5, rel=0.01)
