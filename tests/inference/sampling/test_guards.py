"""A model that branches keeps its graph for as long as no other branch has a density."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.util import warn_if_nan

from ppl_devices import PplDevicesWarning
from ppl_devices.core.placement import CPU, Placement
from ppl_devices.models.batched import BatchedModel
from ppl_devices.models.model import as_model
from tests.inference.sampling.support import COMPILED, TRACED, assert_moments, sample, short_runs

pytestmark = [pytest.mark.slow, short_runs]


def with_factor(term):
    def model():
        pyro.factor("term", term(pyro.sample("x", dist.Normal(0.0, 1.0))))

    return model


def traced_at(model, x):
    density = as_model(model, placement=Placement(CPU, torch.float64)).density(jacobian=True)
    batched = BatchedModel(density)
    batched.trace(column(x)[0])
    assert batched.guards
    return batched


def column(*values):
    return torch.tensor(values, dtype=torch.float64)[:, None]


def checked_log(x):
    return warn_if_nan((x + 1).log())


@pytest.mark.filterwarnings("ignore:Encountered NaN")
@pytest.mark.parametrize("policy", [COMPILED, TRACED], ids=["compiled", "traced"])
def test_a_guard_that_fails_only_where_there_is_no_density_keeps_the_graph(policy):
    run = sample(policy, with_factor(checked_log), chains=2, warmup=40, draws=150, init={"x": 9.0})
    assert run.engine.kind != "eager" and run.stats["diverging"].any()
    grid = torch.linspace(-1, 8, 9001, dtype=torch.float64)
    weights = torch.softmax((grid + 1).log() - grid**2 / 2, 0)
    mean = weights @ grid
    assert_moments(run.samples["x"], float(mean), float(weights @ (grid - mean) ** 2) ** 0.5)


@pytest.mark.parametrize("policy", [COMPILED, TRACED], ids=["compiled", "traced"])
def test_a_branch_that_is_first_met_while_sampling_is_followed(policy):
    def term(x):
        return 2 * (x - 1.8) if x > 1.8 else 0 * x

    with pytest.warns(PplDevicesWarning, match="branches on a sampled value"):
        run = sample(policy, with_factor(term), chains=1, warmup=15, draws=40, init={"x": 0.0})
    assert run.engine.kind == "eager"
    assert run.engine.reason.endswith(f"test_guards.py:{term.__code__.co_firstlineno + 1}")
    x = run.samples["x"]
    assert x.max() > 1.8 and not run.stats["diverging"].any()
    expected = 2 * (x - 1.8).relu() - x**2 / 2 - math.log(2 * math.pi) / 2
    torch.testing.assert_close(run.stats["lp"], expected)


@pytest.mark.filterwarnings("ignore:Encountered NaN")
def test_the_model_is_asked_and_not_the_graph_and_the_failed_guard_is_named():
    def term(x):
        warn_if_nan((x + 50).log())
        return (x.sqrt() if x > 0 else x) + (x + 50).log()

    model = traced_at(with_factor(term), 20.0)
    assert model(column(1.0, -60.0))[0].isnan().tolist() == [False, True] and model.graph
    with pytest.warns(PplDevicesWarning, match=f":{term.__code__.co_firstlineno + 2}"):
        value, _ = model(column(-60.0, -1.0))
    assert value[1] == pytest.approx(-1.5 + math.log(49 / math.sqrt(2 * math.pi)))
    assert model.graph is None


def test_an_error_behind_a_guard_is_raised_as_the_model_raises_it():
    def term(x):
        if x < -10:
            raise KeyError("mine")
        return -x.abs()

    with pytest.raises(KeyError, match="mine"):
        traced_at(with_factor(term), 1.0).check_guards(column(-11.0))


def test_site_values_beyond_a_guard_are_the_models_own():
    def model():
        x = pyro.sample("x", dist.Normal(0.0, 1.0))
        pyro.deterministic("folded", x if x > -10 else -x)

    values = traced_at(model, 1.0).site_values(column(2.0, -12.0)[None], 0, None)
    assert values["folded"].tolist() == [[2.0, 12.0]]


def test_a_split_at_a_sampled_position_is_not_frozen():
    def term(x):
        return -1e4 * torch.tensor_split(torch.ones(2), (x[None] > 1).long())[0].sum()

    with pytest.warns(PplDevicesWarning, match="tensor_split.*test_guards.py"):
        run = sample(TRACED, with_factor(term), chains=1, warmup=10, draws=40, init={"x": -9.0})
    assert run.samples["x"].max() <= 1


def test_a_counter_that_matters_only_later_is_found():
    calls = [0]

    def term(x):
        calls[0] += 1
        return x * (calls[0] > 10_000)

    with pytest.warns(PplDevicesWarning, match="calls.* changes from run to run"):
        assert sample(TRACED, with_factor(term), chains=1, warmup=0, draws=1).engine.kind == "eager"


@pytest.mark.parametrize("by_handler", [True, False])
def test_each_site_has_the_mask_of_its_own_time(by_handler):
    seen = torch.tensor([[0.0, 1, 1], [0, 0, 1], [1, 1, 0]])

    def model():
        p = pyro.sample("p", dist.Uniform(0.0, 1.0))
        active, animals = torch.zeros(3, dtype=torch.bool), pyro.plate("animal", 3)
        for t in range(3):
            fn = dist.Bernoulli(p).expand([3])
            with animals, poutine.mask(mask=active if by_handler else True):
                pyro.sample(f"y{t}", fn if by_handler else fn.mask(active), obs=seen[:, t])
            active |= seen[:, t].bool()

    run = sample(TRACED, model, chains=1, warmup=0, draws=3)
    p = run.samples["p"]  # Two recaptures, one miss, and the Jacobian.
    torch.testing.assert_close(run.stats["lp"], 3 * p.log() + 2 * (1 - p).log())
    assert run.engine.kind == "traced"
