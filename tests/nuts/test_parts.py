import math

import pytest
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro.ops.dual_averaging import DualAveraging

from ppl_devices.nuts._step_size import start_step_size, update_step_size
from ppl_devices.nuts._turning import Checkpoints, find_turns, leaf_plan
from ppl_devices.nuts.metric import diagonal_metric, restore_gradients, velocity, whiten_gradient
from ppl_devices.nuts.random import chain_keys, fold, normal, uniform
from ppl_devices.nuts.schedule import Settings, warmup_stages
from ppl_devices.nuts.window import empty_window, extend_window, fit_metric
from tests.support import CPU

F64 = torch.float64


def test_the_generator_is_splitmix64():
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    bits = fold(torch.tensor(1234567), torch.arange(3))
    assert [number % 2**64 for number in bits.tolist()] == published


@pytest.mark.parametrize("dtype", [F64, torch.float32])
def test_random_numbers_have_their_distributions_and_chains_are_independent(dtype):
    keys = chain_keys(0, 4, CPU)
    assert scipy.stats.kstest(uniform(keys, 20_000, dtype).flatten(), "uniform").pvalue > 0.01
    draws = normal(keys, 20_000, dtype)
    assert scipy.stats.kstest(draws.flatten(), "norm").pvalue > 0.01
    shifted = torch.cat([draws[:, 1:], draws[:, :-1]])
    assert (shifted.corrcoef() - torch.eye(8)).abs().max() < 0.03


def test_random_numbers_are_the_same_on_the_device(device):
    keys = chain_keys(5, 3, CPU)
    torch.testing.assert_close(normal(keys.to(device), 9, F64).cpu(), normal(keys, 9, F64))


def test_dual_averaging_matches_pyro():
    centre = torch.tensor([0.3], dtype=F64)
    ours, pyros = start_step_size(centre), DualAveraging(prox_center=0.3)
    for acceptance in torch.rand(50, 1, dtype=F64):
        ours = update_step_size(ours, acceptance, 0.8, centre)
        pyros.step(0.8 - acceptance.item())
        assert (ours.log_step.item(), ours.log_step_average.item()) == pytest.approx(
            pyros.get_state()
        )


@given(st.integers(0, 5000), st.integers(1, 12))
def test_stages_cover_the_warmup_and_end_with_the_step_size_alone(warmup, depth):
    stages = warmup_stages(Settings(warmup, 0.8, depth))
    ends = [stage.end for stage in stages]
    assert ends == sorted(set(ends)) and ends[-1] == warmup
    assert [stage.start for stage in stages] == [0, *ends[:-1]]
    kinds = "".join("m" if s.fits_metric else "r" if s.refines_step else "s" for s in stages)
    assert kinds.lstrip("m") == "sr" or (kinds.lstrip("m") == "s" and warmup < 40)
    assert stages[-1].max_depth == depth == max(stage.max_depth for stage in stages)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=5))
def test_a_window_has_the_moments_of_its_blocks_together(lengths):
    draws, gradients = 1e6 + torch.randn(2, 2, sum(lengths), 3, dtype=F64)
    window = empty_window(draws[:, 0])
    for block in zip(draws.split(lengths, 1), gradients.split(lengths, 1), strict=True):
        window = extend_window(window, *block)
    whole = torch.stack([draws, gradients], 1)
    torch.testing.assert_close(window.mean, whole.mean(2))
    torch.testing.assert_close(window.squares, whole.var(2, correction=0) * sum(lengths))


def fitted(draws, gradients):
    window = extend_window(empty_window(draws[:, 0]), draws, gradients)
    return fit_metric(window, diagonal_metric(torch.ones_like(draws[:, 0])))


def test_the_metric_of_a_gaussian_is_its_covariance_even_from_unconverged_draws():
    scales = torch.tensor([1e-4, 1.0, 1e4], dtype=F64)
    covariance = (0.1 * torch.eye(3) + 0.9) * scales * scales[:, None]
    draws = (5 + torch.rand(1, 40, 3, dtype=F64)) * scales
    metric = fitted(draws, -draws @ covariance.inverse())
    columns = [velocity(metric, whiten_gradient(metric, e[None])) for e in torch.eye(3).double()]
    ratios = torch.linalg.eigvals(torch.linalg.solve(covariance, torch.cat(columns))).real
    assert 1 / 1.7 < ratios.min() <= ratios.max() < 1.7  # Small stretches are left out.
    whitened = whiten_gradient(metric, 1 / scales[None])
    torch.testing.assert_close(restore_gradients(metric, whitened[:, None])[0, 0], 1 / scales)


def test_a_large_metric_is_of_low_rank_and_finds_the_long_direction():
    size, stretch = 20_000, 300
    direction = torch.full((size,), size**-0.5, dtype=F64)
    white = torch.randn(1, 20, size, dtype=F64)
    along = (white @ direction)[..., None] * direction
    metric = fitted(white + (stretch - 1) * along, -(white + (1 / stretch - 1) * along))
    assert metric.directions.shape == (1, 4, size)
    assert (metric.directions[0, 0] @ direction).abs() > 0.85 and metric.stretch[0, 0] > 2


def test_a_chain_that_has_not_moved_keeps_its_metric():
    metric = fitted(torch.full((1, 10, 2), 0.1, dtype=F64), torch.full((1, 10, 2), 0.7, dtype=F64))
    assert (metric.scale == 1).all() and (metric.stretch == 1).all()


def turns_as_in_stan(momenta):
    """Whether a whole subtree, or any within it, has turned, by the recursive definition."""
    if len(momenta) == 1:
        return False
    half = len(momenta) // 2
    spans = (momenta, momenta[: half + 1], momenta[half - 1 :])
    return any(min(span.sum(0) @ span[0], span.sum(0) @ span[-1]) <= 0 for span in spans) or any(
        map(turns_as_in_stan, momenta.split(half))
    )


@given(st.floats(0.02, 1.5), st.integers(0, 10**6))
def test_checkpoints_find_the_turns_that_recursion_finds(speed, seed):
    generator = torch.Generator().manual_seed(seed)
    frequency, phase = torch.rand(2, 3, generator=generator, dtype=F64)
    momenta = torch.cos(speed * frequency * torch.arange(32)[:, None] + 2 * math.pi * phase)
    plan, stack = leaf_plan(5, CPU), Checkpoints(*torch.zeros(3, 1, 6, 3, dtype=F64))
    stack.momentum[0, 0], inside, anywhere = momenta[0], False, False
    for leaf in range(1, 32):
        row, lowest = plan[leaf, :, None]
        total = momenta[: leaf + 1].sum(0)
        found = find_turns(stack, row, lowest, momenta[leaf][None], total[None])
        inside, anywhere = inside or bool(found[0]), anywhere or bool(found[1])
        for kept, value in zip(
            stack, (momenta[leaf], total - momenta[leaf], momenta[leaf - 1]), strict=True
        ):
            kept[0, row] = value
        if leaf & (leaf + 1) == 0:
            assert inside == turns_as_in_stan(momenta[(leaf + 1) // 2 : leaf + 1])
            assert anywhere == turns_as_in_stan(momenta[: leaf + 1])
            if anywhere:
                break
