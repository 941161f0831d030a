"""`as_model` and `Density`: one model, written in Pyro and in PyMC, against its closed form."""

import math
import pickle

import pyro
import pyro.distributions as dist
import pytest
import torch

from ppl_devices import PplDevicesError
from ppl_devices.core.placement import CPU, Placement
from ppl_devices.models.errors import ModelError, is_rejection, kind_of
from ppl_devices.models.model import as_model

IN_DOUBLE = Placement(CPU, torch.float64)


def in_pyro(y=2.0):
    def model():
        rate = pyro.sample("rate", dist.Exponential(1.0))
        pyro.sample("free", dist.Laplace(0.0, 0.5))
        pyro.deterministic("mean", 1 / rate)
        pyro.sample("y", dist.Exponential(rate), obs=torch.tensor(y))

    return as_model(model, placement=IN_DOUBLE)


def in_pymc(y=2.0):
    pm = pytest.importorskip("pymc")
    with pm.Model() as model:
        rate = pm.Exponential("rate", 1.0)
        pm.Laplace("free", 0.0, 0.5)
        pm.Deterministic("mean", 1 / rate)
        pm.Exponential("y", rate, observed=y)
    return as_model(model, placement=IN_DOUBLE)


both = pytest.mark.parametrize("make", [in_pyro, in_pymc])


@both
@pytest.mark.parametrize("jacobian", [False, True])
def test_the_terms_are_the_closed_forms_and_add_up(make, jacobian):
    density = make().density(jacobian=jacobian, init={"rate": 3.0, "free": 1.0})
    terms = {name: float(term) for name, term in density.terms(density.start).items()}
    expected = {"rate": -3 + jacobian * math.log(3), "free": -2, "y": math.log(3) - 6}
    assert terms == pytest.approx(expected)
    assert float(density.check(density.start)) == pytest.approx(sum(expected.values()))
    assert float(density.constrain(density.start, deterministic=True)["mean"]) == pytest.approx(
        1 / 3
    )


@both
def test_a_start_keeps_what_was_given_and_draws_the_rest_by_its_seed(make):
    density = make().density(jacobian=True)
    one, same, other = (density.initial_point({"rate": 3.0}, seed=s, spread=2) for s in (1, 1, 2))
    assert torch.equal(one, same) and one[1] != other[1] and abs(one[1]) < 2
    assert float(one[0]) == float(other[0]) == pytest.approx(math.log(3))


@both
def test_an_error_names_its_site_and_kind(make):
    density = make(y=-1.0).density(jacobian=True)
    with pytest.raises(ModelError) as raised:
        density.check(density.start)
    error = pickle.loads(pickle.dumps(raised.value))
    assert (error.site, error.kind) == ("y", "support" if make is in_pyro else "not_finite")
    with pytest.raises(ModelError) as raised:
        make().density(jacobian=True, init={"rate": -1.0})
    assert (raised.value.site, raised.value.kind) == ("rate", "start")


@pytest.mark.parametrize(
    ("fail", "kind"),
    [
        (lambda: dist.Normal(0.0, -1.0), "parameter"),
        (lambda: dist.Exponential(1.0).log_prob(torch.tensor(-1.0)), "support"),
        (lambda: dist.Normal(torch.zeros(2), 1.0).log_prob(torch.zeros(3)), "structure"),
        (lambda: torch.linalg.cholesky(-torch.eye(2)), "arithmetic"),
        (lambda: math.log(-1), "arithmetic"),
        (lambda: int("Expected parameter"), "structure"),
    ],
)
def test_errors_of_torch_and_python_have_kinds(fail, kind):
    with pytest.raises((ValueError, RuntimeError)) as raised:
        fail()
    assert kind_of(raised.value) == kind
    assert is_rejection(raised.value) == (kind != "structure")


def test_what_is_no_model_is_refused():
    with pytest.raises(PplDevicesError, match="or a Pyro model"):
        as_model(3)
