import arviz as az
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.contrib.autoname import scope
from scipy.stats import norm

from ppl_devices import PplDevicesWarning, to_arviz
from tests.export.support import assert_close, regression, regression_data, regression_draws


def dims_of(group):
    return {name: value.dims[2:] for name, value in group.data_vars.items()}


def test_nested_plates_and_event_axes_are_named():
    def model(y):
        school, pupil = pyro.plate("school", 3, dim=-2), pyro.plate("pupil", 3, dim=-1)
        with school:
            level = pyro.sample("level", dist.Normal(torch.zeros(2), 1.0).to_event(1))
            pyro.deterministic("gap", level[..., 0] - level[..., 1])
            with pupil:
                pyro.sample("y", dist.Normal(level, 1.0).to_event(1), obs=y)

    level, y = torch.randn(5, 3, 1, 2), torch.randn(3, 3, 2)
    result = to_arviz({"level": level}, model=model, args=(y,))

    assert dims_of(result.posterior) == {"level": ("school", "level_dim_1"), "gap": ("school",)}
    assert result.observed_data["y"].dims == ("school", "pupil", "y_dim_2")
    assert dims_of(result.log_likelihood) == {"y": ("school", "pupil")}
    assert_close(result.posterior["level"][0], level[:, :, 0])
    assert_close(result.log_likelihood["y"][0], norm.logpdf(y, level).sum(-1), 1e-5)


@pytest.mark.parametrize("plate", ["y", "chain", "draw", "sample"])
def test_a_plate_whose_name_is_taken_gets_another(plate):
    def model(y):
        with pyro.plate(plate, 3):
            z = pyro.sample("z", dist.Normal(0.0, 1.0))
            pyro.sample("y", dist.Normal(z, 1.0), obs=y)

    options = {"model": model, "args": (torch.randn(3),), "coords": {f"{plate}_dim": list("abc")}}
    result = to_arviz({"z": torch.randn(2, 5, 3)}, **options)

    assert result.log_likelihood["y"].dims == ("chain", "draw", f"{plate}_dim")
    assert list(az.summary(result, kind="stats").index) == ["z[a]", "z[b]", "z[c]"]


def test_scoped_names_are_exported():
    def model(y):
        with scope(prefix="a"), pyro.plate("b/row", 2):
            pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(0.0, 1.0)), 1.0), obs=y)

    z, y = torch.randn(5, 2), torch.randn(2)
    result = to_arviz({"a/z": z}, model=model, args=(y,), coords={"b/row": ["p", "q"]})

    mark = "/" if az.__version__.startswith("0.") else "."
    assert list(az.summary(result, kind="stats").index) == [f"a{mark}z[p]", f"a{mark}z[q]"]
    assert_close(result.log_likelihood[f"a{mark}y"][0], norm.logpdf(y, z), 1e-5)


def test_an_argument_may_share_its_name_with_a_plate():
    def model(group):
        with pyro.plate("group"):
            pyro.sample("z", dist.Normal(torch.zeros(2), 1.0))

    result = to_arviz({"z": torch.randn(5, 2)}, model=model, args=(torch.tensor([0, 1, 1]),))

    assert dims_of(result.posterior) == {"z": ("group",)}
    assert result.constant_data["group"].values.tolist() == [0, 1, 1]


@pytest.mark.slow
def test_observations_in_sequential_plates_are_joined():
    def model(y):
        mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
        columns = pyro.plate("column", 2)
        for i in pyro.plate("row", 11):
            for j in columns:
                pyro.sample(f"y_{i}_{j}", dist.Normal(mu, 1.0), obs=y[i, j])

    mu, y = torch.randn(5), torch.randn(11, 2)
    result = to_arviz({"mu": mu}, model=model, args=(y,), posterior_predictive=True)

    expected = {"y": ("row", "column")}
    assert dims_of(result.log_likelihood) == dims_of(result.posterior_predictive) == expected
    assert_close(result.observed_data["y"], y)
    assert_close(result.log_likelihood["y"][0], norm.logpdf(y, mu[:, None, None]), 1e-5)


@pytest.mark.parametrize("labels", [list, tuple, pd.Index, pd.Series, torch.tensor])
def test_dims_and_coords_label_every_group(labels):
    result = to_arviz(
        regression_draws(5),
        model=regression,
        args=regression_data(rows=2),
        dims={"beta": ["feature"], "x": ["row", "feature"]},
        coords={"feature": ["a", "b", "c"], "row": labels([7, 9])},
    )

    assert result.posterior["beta"].coords["feature"].values.tolist() == ["a", "b", "c"]
    for group in (result.observed_data, result.log_likelihood, result.constant_data):
        assert group["row"].values.tolist() == [7, 9]


def test_dims_for_no_variable_are_reported():
    with pytest.warns(PplDevicesWarning, match='"betta"'):
        to_arviz(regression_draws(5), dims={"betta": ["feature"]})
