"""Where chains start, and that they reach the posterior from there."""

import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

from ppl_devices import PplDevicesError, PplDevicesWarning
from ppl_devices.core.placement import CPU, Placement
from ppl_devices.models.batched import BatchedModel
from ppl_devices.models.chain_starts import first_point, starting_points
from ppl_devices.models.inits import ChainInits
from ppl_devices.models.model import as_model
from ppl_devices.nuts.random import chain_keys
from ppl_devices.nuts.state import start_groups
from tests.inference.sampling.support import (
    COMPILED,
    TRACED,
    Y,
    assert_same_draws,
    regression,
    sample,
    short_runs,
)

pytestmark = [pytest.mark.slow, short_runs]
F64 = torch.float64


def starts(model, chains, init=None, seed=0, args=()):
    inits, keys = ChainInits(init, chains), chain_keys(seed, chains, CPU)
    density = as_model(model, args, {}, Placement(CPU, F64)).density(
        jacobian=True, init=inits.first
    )
    batched = BatchedModel(density)
    return starting_points(batched, inits, keys, first_point(batched, inits.first, keys))


def vector_and_scale():
    pyro.sample("x", dist.Normal(0.0, 9.0).expand([3]).to_event(1))
    pyro.sample("scale", dist.HalfNormal(9.0))


def moving_average(y):
    """Its errors grow as theta**t, so the density is near -1e80 at theta = 2."""
    theta = pyro.sample("theta", dist.Normal(0.0, 2.0))
    sigma = pyro.sample("sigma", dist.HalfCauchy(2.5))
    lags = torch.arange(len(y))[:, None] - torch.arange(len(y))
    errors = ((-theta) ** lags.clamp(min=0)).tril() @ y
    pyro.factor("y", dist.Normal(0.0, sigma).log_prob(errors).sum())


@pytest.fixture(scope="module")
def series():
    noise = 0.2 * torch.randn(81, dtype=F64, generator=torch.Generator().manual_seed(0))
    return noise[1:] + 0.4 * noise[:-1]


def test_no_chain_starts_where_the_density_has_exploded(series):
    theta = starts(moving_average, 12, args=(series,))[:, 0]
    assert theta.abs().max() < 1.1 and theta.std() > 0.2  # twice the posterior's


def test_starts_climb_to_a_posterior_that_is_far_away_and_stay_wider_than_it():
    def model():
        pyro.sample("x", dist.Normal(1e4, 1e-3))

    distance = (starts(model, 4) - 1e4).abs() / 1e-3
    assert 3 < distance.min() <= distance.max() < 8


def test_starts_do_not_climb_into_the_neck_of_a_funnel():
    def funnel():
        log_scale = pyro.sample("log_scale", dist.Normal(0.0, 3.0))
        pyro.sample("x", dist.Normal(torch.zeros(50), log_scale.exp()).to_event(1))

    assert starts(funnel, 8)[:, 0].min() > -3.5


def test_chains_that_are_put_where_they_cannot_move_are_restarted(series):
    init = {"theta": [1.9, 0.0, -1.5, 1.2]}
    run = sample(COMPILED, moving_average, series, init=init, warmup=150, draws=50)
    assert (run.samples["theta"].mean(1) - 0.4).abs().max() < 0.3


@pytest.mark.parametrize("chains", [8, 64])
def test_a_wide_mode_and_a_narrow_one_both_get_chains_and_are_warned_of(chains):
    def model():
        x = pyro.sample("x", dist.Normal(0.0, 30.0))
        wells = dist.Normal(torch.tensor([-1.0, 2.0]), torch.tensor([0.05, 0.1])).log_prob(x)
        pyro.factor("wells", (wells + torch.tensor([0.9, 0.1]).log()).logsumexp(0))

    with pytest.warns(PplDevicesWarning, match="R-hat"):
        run = sample(COMPILED, model, chains=chains, warmup=100, draws=50)
    assert 0.2 < (run.samples["x"] > 0).double().mean() < 0.8


@pytest.mark.parametrize(
    ("chains", "sizes"), [(5, [1] * 5), (32, [2] * 16), (50, [5] * 10), (47, [3] * 15 + [2])]
)
@pytest.mark.parametrize("init", [None, {"x": 1.0, "scale": 2.0}])
def test_many_chains_start_in_groups_that_are_apart(chains, sizes, init):
    points = starts(vector_and_scale, chains, init)
    assert start_groups(points).bincount().tolist() == sizes
    assert len(points.unique()) == 4 * len(sizes)


@pytest.mark.parametrize(
    "init",
    [
        [{"x": float(chain), "scale": 2.0**chain} for chain in range(3)],
        {"x": torch.arange(3.0)[:, None].expand(3, 3), "scale": [1, 2, 4]},
        {"x": np.arange(3)[:, None], "scale": np.array([1, 2, 4])},
    ],
)
def test_each_chain_starts_at_its_own_init(init):
    expected = torch.arange(3, dtype=F64)[:, None] * torch.tensor([1, 1, 1, math.log(2)], dtype=F64)
    torch.testing.assert_close(starts(vector_and_scale, 3, init), expected)


def test_a_site_as_long_as_there_are_chains_is_one_value_for_all():
    points = starts(vector_and_scale, 3, {"x": [-30.0, 0.0, 30.0], "scale": 1.0})
    assert (points[:, :3] - torch.tensor([-30, 0, 30])).abs().max() <= 1
    assert len(points.unique()) == 12


def test_chains_start_at_the_last_draws_of_an_earlier_run():
    def shifted():
        pyro.sample("sigma", dist.Pareto(0.01, 1.0))

    def shifted_with_slope():
        pyro.sample("slope", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
        shifted()

    run = sample(TRACED, regression, Y, chains=4, warmup=0, draws=2, max_depth=2)
    slope, sigma = run.samples["slope"][:, -1], run.samples["sigma"][:, -1:]
    last = torch.cat([slope, sigma.log()], 1)
    torch.testing.assert_close(starts(regression, 4, run, args=(Y,)), last)
    torch.testing.assert_close(starts(regression, 2, run, args=(Y,)), last[::2])
    more = starts(regression, 8, run, args=(Y,))
    assert (more - last.repeat_interleave(2, 0)).abs().max() <= 1 and len(more.unique()) == 24
    # In another model the same value has other unconstrained coordinates.
    for model in (shifted, shifted_with_slope):
        torch.testing.assert_close(starts(model, 4, run)[:, -1:], (sigma - 0.01).log())
    with pytest.raises(PplDevicesError, match=r'"slope".*"x"'):
        starts(vector_and_scale, 4, run)


@pytest.mark.parametrize(
    ("init", "message"),
    [
        ([{}, {}], "list of 2, and there are 4 chains"),
        ({"scale": [1.0, 2.0]}, "one entry a chain"),
        ({"scale": [1.0, 2.0, -1.0, 1.0]}, '"scale".*support'),
        ({"scale": [1.0, 2.0, 1e200, 1.0]}, "chain 2"),
    ],
)
def test_a_bad_init_for_one_chain_is_named(init, message):
    with pytest.raises(PplDevicesError, match=message):
        starts(vector_and_scale, 4, init)


def test_a_shared_metric_is_stored_once_and_its_run_continues_exactly(tmp_path):
    options = {"chains": 32, "warmup": 40}
    COMPILED.save(sample(COMPILED, regression, Y, draws=4, **options), tmp_path / "run")
    run = COMPILED.load(tmp_path / "run")
    assert len(run.state.chains.metric.directions) == 1
    run = COMPILED.resume(run, extra_draws=4, model=regression, args=(Y,), progress=False)
    assert_same_draws(run, sample(COMPILED, regression, Y, draws=8, **options))
