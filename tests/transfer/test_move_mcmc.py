"""Kernels and MCMC, against runs that never moved."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import HMC, MCMC, NUTS, RandomWalkKernel
from pyro.infer.autoguide import init_to_value
from pyro.infer.mcmc import ArrowheadMassMatrix, StreamingMCMC
from pyro.infer.mcmc.util import _PEMaker
from torch.utils._python_dispatch import _disable_current_modes

from ppl_devices import DevicePolicy, PplDevicesWarning, to_cpu
from tests.support import CPU, HostNoise, assert_all_on

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning"),
]
Y = torch.tensor([0.3, -1.2, 0.8], dtype=torch.float64)
UPPER = torch.tensor([2.0, 3.0], dtype=torch.float64)


def model(y):
    loc = pyro.sample("loc", dist.Normal(torch.zeros((), dtype=torch.float64), 1.0))
    scale = pyro.sample("scale", dist.Uniform(UPPER / 4, UPPER).to_event(1))
    with pyro.plate("n", len(y)):
        pyro.sample("y", dist.Normal(loc, scale.mean()), obs=y)


def arrowhead():
    kernel = NUTS(model, full_mass=[("loc",)], max_tree_depth=2)
    kernel.mass_matrix_adapter = ArrowheadMassMatrix()
    return kernel


def from_potential():
    kernel = NUTS(potential_fn=lambda z: ((z["x"] - UPPER) ** 2).sum(), max_tree_depth=2)
    kernel.initial_params = {"x": torch.zeros(2, dtype=torch.float64)}
    return kernel


KERNELS = {
    "diagonal": lambda: NUTS(model, max_tree_depth=2),
    "dense": lambda: NUTS(model, full_mass=True, max_tree_depth=2),
    "arrowhead": arrowhead,
    "HMC": lambda: HMC(model, step_size=0.3, num_steps=2, adapt_step_size=False),
    "random walk": lambda: RandomWalkKernel(model),
    "potential": from_potential,
    "jit": lambda: NUTS(model, jit_compile=True, ignore_jit_warnings=True, max_tree_depth=2),
}


@pytest.mark.parametrize("make", KERNELS.values(), ids=KERNELS)
def test_a_kernel_moved_during_adaptation_gives_the_same_draws(policy, make, monkeypatch):
    # TorchScript cannot run under a dispatch mode, and a potential draws no noise.
    jit_potential = _disable_current_modes()(_PEMaker._potential_fn_jit)
    monkeypatch.setattr(_PEMaker, "_potential_fn_jit", jit_potential)

    def draws(moves):
        torch.manual_seed(0)
        kernel, found = make(), []
        with HostNoise():
            kernel.setup(20, Y)
            position = kernel.initial_params
            for step in range(24):
                if step in moves:
                    kernel, position = moves[step].move((kernel, position))
                    assert_all_on(kernel, moves[step].device)
                position = kernel.sample(position)
                found += torch.cat([each.reshape(-1) for each in position.values()]).tolist()
        return found

    # The mass matrix is estimated from steps 3 to 17.
    expected = draws({})
    assert len(set(expected)) > 10
    assert draws({10: policy, 22: DevicePolicy("cpu")}) == pytest.approx(expected, rel=1e-6)


def short_run(kind=MCMC, **options):
    return kind(NUTS(model, max_tree_depth=2), 5, 5, disable_progbar=True, **options)


def test_a_finished_mcmc_moves_and_runs_again(policy, device):
    mcmc = short_run()
    mcmc.run(Y)
    expected = mcmc.get_samples()["scale"].tolist()
    twin = policy.move(mcmc, copy=True)
    assert_all_on(mcmc, CPU)
    assert mcmc.kernel.model is model
    for moved in (twin, policy.move(mcmc)):
        assert_all_on(moved, device)
        assert moved.get_samples()["scale"].tolist() == expected
        moved.run(Y)
        assert_all_on(moved.get_samples(), device)
    assert_all_on(to_cpu(mcmc), CPU)
    assert mcmc.diagnostics()["loc"]["r_hat"].numpy().shape == ()


def test_starting_points_move_with_an_mcmc_that_has_not_run(device):
    start = {"loc": torch.tensor(0.0), "scale": torch.ones(2)}
    by_value = MCMC(
        NUTS(model, init_strategy=init_to_value(values=start)), 2, 0, disable_progbar=True
    )
    for mcmc in (by_value, short_run(initial_params=start)):
        assert_all_on(DevicePolicy(device, torch.float64).move(mcmc), device, torch.float64)
        mcmc.run(Y)
        assert_all_on(mcmc.get_samples(), device, torch.float64)
    assert_all_on(start, CPU, torch.float32)


def test_streaming_statistics_move_and_go_on_counting(policy, device):
    mcmc = short_run(StreamingMCMC)
    mcmc.run(Y)
    expected = mcmc.get_statistics()[0, "scale"]["mean"].tolist()
    assert_all_on(policy.move(mcmc), device)
    assert mcmc.get_statistics()[0, "scale"]["mean"].tolist() == expected
    mcmc.run(Y)
    assert mcmc.get_statistics()[0, "scale"]["count"] == 10


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_chains_that_would_fork_run_in_turn_on_a_device(policy, device, monkeypatch, is_wrapped):
    monkeypatch.setattr(torch.multiprocessing, "cpu_count", lambda: 8)
    mcmc = short_run(num_chains=2, mp_context="fork")
    if is_wrapped:
        mcmc.kernel.model = policy.wrap(model)
    parallel = mcmc.sampler
    with pytest.warns(PplDevicesWarning, match="one after another"):
        policy.move(mcmc)
    parallel.terminate()
    mcmc.run(Y)
    draws = mcmc.get_samples(group_by_chain=True)["loc"]
    assert (draws.shape, draws.device) == ((2, 5), device)
