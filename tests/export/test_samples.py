import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro.infer import Predictive

from ppl_devices import PplDevicesError, PplDevicesWarning, to_arviz
from tests.export.support import (
    assert_close,
    groups_of,
    randn,
    regression,
    regression_data,
    regression_draws,
    regression_log_likelihood,
)


@pytest.mark.slow
@given(chains=st.integers(0, 4), draws=st.integers(2, 4), rows=st.integers(1, 4))
def test_the_model_tells_whether_there_is_a_chain_axis(chains, draws, rows):
    x, y = regression_data(rows)
    samples = regression_draws(chains, draws) if chains else regression_draws(draws)
    result = to_arviz(samples, model=regression, args=(x, y))

    expected = regression_log_likelihood(samples, x, y)
    assert_close(result.log_likelihood["y"], expected if chains else expected[None])
    assert result.log_likelihood["y"].dims == ("chain", "draw", "row")


def test_shapes_that_allow_one_reading_need_no_model():
    assert to_arviz(regression_draws(5)).posterior["beta"].shape == (1, 5, 3)
    assert to_arviz({"a": randn(5, 2), "b": randn(5, 3)}).posterior["a"].shape == (1, 5, 2)


@pytest.mark.parametrize(
    ("shape", "reading", "found"),
    [((4, 100), "4 chains of 100", (4, 100)), ((100, 4), "100 draws", (1, 100, 4))],
)
def test_a_guess_about_the_chain_axis_is_announced(shape, reading, found):
    with pytest.warns(PplDevicesWarning, match=reading):
        assert to_arviz({"a": randn(*shape)}).posterior["a"].shape == found


def test_the_caller_can_settle_the_chain_axis():
    samples = {"a": randn(4, 100)}
    assert to_arviz(samples, group_by_chain=False).posterior["a"].shape == (1, 4, 100)
    assert to_arviz(samples, group_by_chain=True).posterior["a"].shape == (4, 100)
    assert to_arviz(samples, dims={"a": ["k"]}).posterior["a"].dims == ("chain", "draw", "k")


@pytest.mark.parametrize("observed", [True, False])
def test_the_output_of_predictive_is_unpadded_and_sorted_into_groups(observed):
    x, y = regression_data()
    samples = regression_draws(5)
    sites = ["beta", "sigma", "mean", "y"]
    output = Predictive(regression, samples, return_sites=sites)(x, y if observed else None)
    assert output["sigma"].shape == (5, 1)

    result = to_arviz(output, model=regression, args=(x, y))

    shapes = {name: value.shape for name, value in result.posterior.data_vars.items()}
    assert shapes == {"beta": (1, 5, 3), "sigma": (1, 5), "mean": (1, 5, 6)}
    if observed:
        assert "posterior_predictive" not in groups_of(result)
    else:
        assert_close(result.posterior_predictive["y"], output["y"][None])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_widened_before_the_likelihood_is_computed(dtype, device):
    x, y = (value.to(device, dtype) for value in regression_data())
    samples = {name: value.to(device, dtype) for name, value in regression_draws(5).items()}
    result = to_arviz(samples, model=regression, args=(x, y))

    assert result.posterior["beta"].dtype == result.constant_data["x"].dtype == np.float32
    assert_close(result.log_likelihood["y"][0], regression_log_likelihood(samples, x, y), 1e-5)


def test_numpy_draws_and_arguments_work_with_a_float32_model():
    x, y = (value.float().numpy() for value in regression_data())
    samples = {name: value.numpy()[::-1] for name, value in regression_draws(5).items()}
    result = to_arviz(samples, model=regression, kwargs={"x": x, "y": y})

    assert_close(result.log_likelihood["y"][0], regression_log_likelihood(samples, x, y), 1e-5)


def test_draws_on_the_cpu_meet_arguments_on_the_device(device):
    x, y = regression_data()
    samples = regression_draws(5)
    result = to_arviz(samples, model=regression, args=(x.to(device), y.to(device)))

    assert_close(result.log_likelihood["y"][0], regression_log_likelihood(samples, x, y))


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_argument_is_never_made_dense(layout):
    size = 200_000  # 320 GB if dense
    index = torch.arange(size)
    x = torch.sparse_coo_tensor(torch.stack([index, index]), 2 * torch.ones(size).double())
    x = x.coalesce().to_sparse(layout=layout)

    def model(x, y):
        beta = pyro.sample("beta", dist.Normal(y.new_zeros(size), 1.0).to_event(1))
        with pyro.plate("row", size):
            pyro.sample("y", dist.Normal(x @ beta, 1.0), obs=y)

    beta, y = randn(3, size), randn(size)
    result = to_arviz({"beta": beta}, model=model, args=(x, y))

    assert "constant_data" not in groups_of(result)
    assert_close(result.log_likelihood["y"][0], -0.5 * ((y - 2 * beta) ** 2 + np.log(2 * np.pi)))


def test_draws_outside_the_support_are_reported():
    samples = {"beta": randn(4, 3), "sigma": -torch.ones(4).double()}
    with pytest.warns(PplDevicesWarning, match="NaN"):
        to_arviz(samples, model=regression, args=regression_data())


X, Y = torch.ones(6, 3).double(), torch.ones(6).double()
DRAWS = {"beta": X[:4], "sigma": Y[:4]}
MODEL = {"model": regression, "args": (X, Y)}


@pytest.mark.parametrize(
    ("obj", "options", "message"),
    [
        (X, {}, "Cannot read draws from a Tensor"),
        ({}, {}, "is empty"),
        ([], {}, "no traces"),
        ([DRAWS], {}, "holds dict"),
        ({"a": ["x", "y"]}, {}, "numeric array"),
        ({"a": X.to_sparse()}, {}, "dense tensor"),
        ({"a": Y[0]}, {}, "at least one draw"),
        ({"a": Y, "b": Y[:2]}, {}, "same number of draws"),
        ({"beta": X[:4, :2], "sigma": Y[:4]}, MODEL, r'"beta" has shape \(3,\)'),
        (DRAWS, {"group_by_chain": True}, r"\(chain, draw, ...\)"),
        (DRAWS, {"model": regression}, r"args=\(...\)"),
        (DRAWS, {"model": regression, "args": (X, Y[:2])}, "`regression` failed"),
        (DRAWS, {"model": regression, "args": X}, "must be a tuple"),
        (DRAWS, {"args": (X, Y)}, "Pass model="),
        (DRAWS, {"posterior_predictive": True}, "need the model"),
        (DRAWS, {"draws": 5}, "holds its own draws"),
        (DRAWS, {"prior": -1}, "at least 0"),
        (DRAWS, {"dims": {"beta": ["a", "b"]}}, "names 2 axes"),
        (DRAWS, {"dims": {"beta": ["sigma"]}}, "both a variable and a dimension"),
        (DRAWS, {**MODEL, "dims": {"beta": ["row"]}}, "already names an axis"),
        (DRAWS, {**MODEL, "coords": {"row": ["a"]}}, "one label for each"),
    ],
)
def test_bad_input_gets_a_clear_error(obj, options, message):
    with pytest.raises(PplDevicesError, match=message):
        to_arviz(obj, **options)
