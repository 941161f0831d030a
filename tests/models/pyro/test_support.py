"""Supports that move or are hidden, and priors whose supports torch cannot map by itself."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro.distributions import transforms
from scipy import stats

from ppl_devices.core.placement import CPU, Placement
from ppl_devices.models.model import as_model

ones, zeros = torch.ones, torch.zeros


def density_of(model):
    return as_model(model, placement=Placement(CPU, torch.float64)).density(jacobian=True)


def shifted(base, by):
    return dist.TransformedDistribution(base, transforms.AffineTransform(by, 1.0))


def waiting(x, y):
    return {
        "shifted": (shifted(dist.Exponential(1.0), x), y),
        "twice shifted": (shifted(shifted(dist.Exponential(1.0), x / 2), x / 2), y),
        "shifted event": (shifted(dist.Exponential(ones(2)).to_event(1), x), y),
        "event of shifted": (shifted(dist.Exponential(ones(2)), x).to_event(1), y),
        "masked": (shifted(dist.Exponential(1.0), x).mask(ones(2, dtype=torch.bool)), y),
        "shifted data": (dist.Exponential(1.0), y - x),
    }


@pytest.mark.slow
@pytest.mark.parametrize("form", waiting(ones(()), ones(2)))
def test_there_is_no_density_outside_a_support_that_moves(form):
    def model():
        x = pyro.sample("x", dist.Normal(0.0, 1.0))
        fn, y = waiting(x, torch.tensor([2.0, 3.0]))[form]
        pyro.sample("y", fn, obs=y)

    density = density_of(model)

    @given(st.floats(-4, 4))
    def check(x):
        found = density.terms(torch.tensor([x], dtype=torch.float64, requires_grad=True))["y"]
        assert found.item() == pytest.approx(stats.expon(x).logpdf([2, 3]).sum())

    check()


def test_masked_entries_may_lie_outside():
    def model():
        x = pyro.sample("x", dist.Normal(0.0, 1.0))
        fn = shifted(dist.Exponential(1.0), x).mask(torch.tensor([False, True]))
        pyro.sample("y", fn, obs=torch.tensor([-9.0, 3.0]))

    assert density_of(model).terms(ones(1).double().requires_grad_())["y"].item() == -2


def test_a_shifted_prior_has_no_density_below_its_shift():
    density = density_of(lambda: pyro.sample("x", shifted(dist.Exponential(1.0), 5.0)))
    found = [density.log_prob(torch.tensor([x]).double().requires_grad_()).item() for x in (4, 6)]
    assert found == [-math.inf, -1]


def mixture(components):
    return dist.MixtureSameFamily(dist.Categorical(ones(2)), components)


PRIORS = {
    "logistic normal": lambda: dist.LogisticNormal(zeros(1), ones(1)),
    "normals": lambda: mixture(dist.Normal(zeros(2), torch.tensor([0.5, 2.0]))),
    "event of gammas": lambda: mixture(dist.Gamma(2 * ones(2), 1.0)).expand([1]).to_event(1),
    "dirichlets": lambda: mixture(dist.Dirichlet(torch.tensor([[2.0, 1.0], [1.0, 3.0]]))),
    "uniforms": lambda: mixture(dist.Uniform(-torch.tensor([1.0, 3.0]), torch.tensor([1.0, 3.0]))),
    "paretos": lambda: mixture(dist.Pareto(torch.tensor([1.0, 2.0]), 1.0)),
}


@pytest.mark.parametrize("name", PRIORS)
def test_the_unconstrained_density_of_a_prior_integrates_to_one(name):
    density = density_of(lambda: pyro.sample("x", PRIORS[name]()))
    grid = torch.linspace(-9, 9, 91, dtype=torch.float64)
    heights = torch.stack([density.log_prob(x[None]).exp() for x in grid])
    assert torch.trapezoid(heights, grid).item() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("shape", [(), (1,)])
def test_a_component_of_a_mixture_counts_only_within_its_support(shape):
    def model():
        least = pyro.sample("x", dist.Normal(0.0, 1.0)) + torch.tensor([1.0, 2.0])
        components = dist.Pareto(least.reshape(2, *shape), 3.0).to_event(len(shape))
        with pyro.plate("row", 1):
            pyro.sample("y", mixture(components), obs=torch.full((1, *shape), 2.5))

    density = density_of(model)
    for x in (0.0, 1.0, 2.0):
        found = density.terms(torch.tensor([x]).double())["y"].exp().item()
        assert found == pytest.approx(stats.pareto(3, scale=[x + 1, x + 2]).pdf(2.5).mean())
    assert density.check(ones(1).double(), for_sampling=True).isfinite()


def test_a_prior_may_have_parameters_of_another_shape_than_its_values():
    density = density_of(lambda: pyro.sample("x", dist.LogisticNormal(zeros(3), ones(3))))
    assert density.layout.shapes == {"x": (3,)}
    torch.testing.assert_close(density.constrain(density.start)["x"], ones(4).double() / 4)


def test_a_start_outside_the_support_is_told_the_support():
    density = density_of(lambda: pyro.sample("x", dist.HalfNormal(1.0)))
    with pytest.raises(ValueError, match=r"support, GreaterThanEq\(lower_bound=0"):
        density.initial_point({"x": -2.0})
