"""Warm-up over plain densities: the shared metric, and restarts of stuck chains."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ppl_devices.nuts.metric import diagonal_metric, velocity, whiten_gradient
from ppl_devices.nuts.random import chain_keys
from ppl_devices.nuts.schedule import Settings
from ppl_devices.nuts.state import start_chains, start_groups
from ppl_devices.nuts.stuck import find_stuck, restart
from ppl_devices.nuts.window import empty_window, extend_window, fit_metric
from tests.nuts.test_ticks import gaussian, native, run
from tests.support import CPU

F64 = torch.float64


def correlated(dimension, widest):
    """A factor of a covariance whose scales run from 1 / widest to widest, in random directions."""
    rotation = torch.linalg.qr(torch.randn(dimension, dimension, dtype=F64)).Q
    return rotation * widest ** torch.linspace(-1, 1, dimension, dtype=F64)


def started(density, position):
    return start_chains(density, position.double(), chain_keys(0, len(position), CPU))


def test_a_shared_metric_is_misled_neither_by_modes_nor_by_a_wild_chain():
    factor = correlated(6, 10)
    white = torch.randn(64, 8, 6, dtype=F64)
    draws, gradients = white @ factor.T, -white @ factor.inverse()
    draws[::2] += 1000
    gradients[1] *= 1e30
    draws[2] = 5.0
    window = extend_window(empty_window(draws[:, 0]), draws, gradients)
    metric = fit_metric(window, diagonal_metric(torch.ones(1, 6, dtype=F64)))
    assert [len(field) for field in metric] == [1, 1, 1]
    covariance = velocity(metric, whiten_gradient(metric, torch.eye(6, dtype=F64)))
    ratios = torch.linalg.eigvals(torch.linalg.solve(factor @ factor.T, covariance)).real
    assert ratios.max() / ratios.min() < 9  # from 1e4


@pytest.mark.slow
def test_many_chains_learn_a_badly_correlated_posterior_in_100_iterations():
    whitening = correlated(60, 100).inverse()

    def density(x):
        white = x @ whitening.T
        return -0.5 * (white * white).sum(-1), -white @ whitening

    state, settings = started(density, 4 * torch.rand(32, 60) - 2), Settings(100, 0.8, 10)
    found = run(native, density, state, settings, 100, 50)
    positions, _, _, step, steps, *_ = found
    white = positions.flatten(0, 1) @ whitening.T
    assert (white.T.cov() - torch.eye(60)).abs().max() < 0.2
    assert steps.mean() < 12 and len(step.unique()) == 1
    torch.testing.assert_close(run(native, density, state, settings, 100, 7), found, rtol=0, atol=0)


def warmed_up(density, chains, dimension, settings):
    state = started(density, torch.randn(chains, dimension))
    *_, step, _, acceptance, diverging, _ = run(native, density, state, settings, 300, 250)
    return step, acceptance, diverging


@pytest.mark.slow
@pytest.mark.parametrize("target", [0.7, 0.8, 0.95])
@pytest.mark.parametrize("chains", [8, 32])
def test_the_acceptance_rate_meets_its_target(chains, target):
    _, acceptance, _ = warmed_up(gaussian, chains, 20, Settings(600, target, 10))
    # Over seeds, a target of 0.8 gives 0.82 +- 0.01. Dual averaging alone would give 0.9.
    assert acceptance.mean() == pytest.approx(target, abs=(1 - target) / 4)


@pytest.mark.slow
def test_the_step_size_retreats_where_the_target_would_give_divergences():
    def log_gamma(x):
        return (2 * x - x.exp()).sum(-1), 2 - x.exp()

    _, acceptance, diverging = warmed_up(log_gamma, 256, 1, Settings(300, 0.8, 10))
    assert 0.85 < acceptance.mean() < 0.92 and diverging.mean() < 1e-4


def two_wells(width, log_weight):
    """In 20 dimensions: a standard normal at -20, and one of this width and weight at 20."""

    def density(x):
        left, right = x + 20, (x - 20) / width
        log_left = -0.5 * (left * left).sum(-1)
        log_right = -0.5 * (right * right).sum(-1) + (log_weight - 20 * math.log(width))
        slope = torch.where((log_left > log_right)[..., None], -left, -right / width)
        return torch.maximum(log_left, log_right), slope

    return density


@pytest.mark.slow
@pytest.mark.parametrize("chains", [4, 32])
@pytest.mark.parametrize(
    ("width", "log_weight", "share"), [(1e-4, 0, 0.5), (1, -10, 0.5), (1, -1000, 0)]
)
def test_a_chain_leaves_a_mode_only_if_that_has_no_mass(chains, width, log_weight, share):
    density, noise = two_wells(width, log_weight), torch.randn(chains, 20, dtype=F64)
    position = torch.where(torch.arange(chains)[:, None] % 2 == 0, noise - 20, width * noise + 20)
    positions, *_ = run(native, density, started(density, position), Settings(100, 0.8, 5), 2, 50)
    assert (positions > 0).double().mean() == share
    assert len(positions[:, -1, 0].unique()) == chains


def test_a_chain_that_is_closing_in_is_left_to_find_its_own_way():
    state = started(gaussian, torch.zeros(4, 2))._replace(
        stage_log_density=torch.tensor([-1.0, -1e6, -1.1e4, -1e50], dtype=F64),
        log_density=torch.tensor([-1.0, -1e4, -1e4, -1e45], dtype=F64),
    )
    assert find_stuck(state, torch.ones(4, 2), 3).tolist() == [False, False, True, True]


@given(st.lists(st.booleans(), min_size=2, max_size=40).filter(lambda stuck: not all(stuck)))
def test_a_restart_copies_the_nearest_healthy_chain_but_not_its_random_numbers(stuck):
    state = started(gaussian, torch.arange(len(stuck))[:, None])
    after = restart(state, torch.tensor(stuck))
    healthy = [chain for chain, is_stuck in enumerate(stuck) if not is_stuck]
    for chain, source in enumerate(after.position.flatten().tolist()):
        assert source in healthy and abs(source - chain) == min(abs(h - chain) for h in healthy)
    torch.testing.assert_close(after.log_density, gaussian(after.position)[0])
    torch.testing.assert_close(after.gradient, whiten_gradient(after.metric, -after.position))
    assert torch.equal(after.key, state.key)


def test_neighbours_with_one_start_are_a_group():
    points = torch.tensor([[1, 2], [1, 2], [1, 3], [1, 2], [1, 2]])
    assert start_groups(points).tolist() == [0, 0, 1, 2, 2]
