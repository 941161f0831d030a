"""A `SparseMatrix` in PyMC's workflow: sampling, prediction, likelihoods, saving."""

import cloudpickle
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest

from ppl_devices import PplDevicesError
from ppl_devices.sparse import SparseMatrix
from tests.sparse.twins import COLUMNS, LARGE, assert_all_close, example, too_large

MATRIX = example(30)
DENSE = MATRIX.toarray()
NOISE = 0.5
Y = DENSE @ np.linspace(-1, 1, COLUMNS) + NOISE * np.random.default_rng(3).normal(size=30)
PRIOR_SCALE = 1 + (DENSE**2).mean(0)
COVARIANCE = np.linalg.inv(DENSE.T @ DENSE / NOISE**2 + np.diag(PRIOR_SCALE**-2))
MEAN = COVARIANCE @ DENSE.T @ Y / NOISE**2
SAMPLE = {"draws": 400, "tune": 300, "chains": 1, "random_seed": 0, "progressbar": False}


@pytest.fixture(autouse=True, scope="module")
def without_compilers():
    with pytensor.config.change_flags(mode="FAST_COMPILE", cxx=""):
        yield


def regression(prior_from_matrix=False):
    x = SparseMatrix(MATRIX)
    with pm.Model() as model:
        scale = 1 + (x**2).mean(0) if prior_from_matrix else PRIOR_SCALE
        mu = pm.Deterministic("mu", x @ pm.Normal("beta", sigma=scale, shape=x.shape[1]))
        pm.Normal("y", mu, NOISE, observed=pm.Data("response", Y), shape=mu.shape)
    return model, x


def draws(group, name):
    return group[name].values[0]


def assert_is_the_posterior(trace):
    beta, spread = draws(trace.posterior, "beta"), np.sqrt(np.diag(COVARIANCE))
    assert (abs(beta.mean(0) - MEAN) < 0.3 * spread).all()
    np.testing.assert_allclose(beta.std(0), spread, rtol=0.25)


@pytest.fixture(scope="module")
def trace():
    return pm.sample(model=regression(prior_from_matrix=True)[0], nuts_sampler="pymc", **SAMPLE)


@pytest.mark.slow
def test_the_default_sampler_finds_the_closed_form_posterior(trace):
    assert_is_the_posterior(trace)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:Numba will use object mode")
def test_nutpie_finds_the_closed_form_posterior():
    pytest.importorskip("nutpie")
    assert_is_the_posterior(pm.sample(model=regression()[0], nuts_sampler="nutpie", **SAMPLE))


def test_prior_predictive():
    prior = pm.sample_prior_predictive(50, model=regression()[0], random_seed=0)
    assert_all_close([draws(prior.prior, "mu")], [draws(prior.prior, "beta") @ DENSE.T])
    assert draws(prior.prior_predictive, "y").shape == (50, 30)


def test_log_likelihood(trace):
    found = pm.compute_log_likelihood(
        trace, model=regression()[0], extend_inferencedata=False, progressbar=False
    )
    z = (Y - draws(trace.posterior, "beta") @ DENSE.T) / NOISE
    assert_all_close([draws(found, "y")], [-(z**2) / 2 - np.log(NOISE * np.sqrt(2 * np.pi))], 1e-6)


def assert_predicts(model, trace, dense):
    result = pm.sample_posterior_predictive(trace, model=model, random_seed=0, progressbar=False)
    residuals = draws(result.posterior_predictive, "y") - draws(trace.posterior, "beta") @ dense.T
    assert residuals.std() == pytest.approx(NOISE, rel=0.1)


def test_a_variable_that_depends_on_an_unchanged_matrix_keeps_its_posterior(trace):
    assert_predicts(regression(prior_from_matrix=True)[0], trace, DENSE)


@pytest.mark.parametrize("holder", ["model", "clone", "pickle"])
def test_prediction_for_other_rows(trace, holder):
    model, x = regression()
    if holder == "clone":
        model = model.copy()
    elif holder == "pickle":
        model, x = cloudpickle.loads(cloudpickle.dumps((model, x)))
    new = example(12, seed=5)
    x.set_value(new)
    pm.set_data({"response": np.zeros(12)}, model=model)
    assert_predicts(model, trace, new.toarray())


def test_a_result_can_be_saved_and_keeps_the_rows_it_was_made_with(tmp_path):
    model, x = regression()
    data = pm.sample_prior_predictive(2, model=model).constant_data
    (name,) = (name for name in data.data_vars if name.endswith("_values"))
    assert np.shares_memory(data[name].values, x.values.get_value(borrow=True))
    x.set_value(example(3))
    np.testing.assert_array_equal(data[name], MATRIX.data)
    data = data.to_dataset() if hasattr(data, "to_dataset") else data
    data.to_netcdf(tmp_path / "data.nc", engine="scipy")
    assert (tmp_path / "data.nc").stat().st_size > MATRIX.data.nbytes


def test_the_workflow_runs_on_a_matrix_too_large_to_be_dense():
    large, pattern = too_large(), np.cos(np.arange(LARGE))
    with pm.Model():
        x = SparseMatrix(large)
        mu = x @ (pm.Normal("slope") * pattern)
        pm.Normal("y", mu, 0.01, observed=3 * large @ pattern, shape=mu.shape)
        best = pm.find_MAP(progressbar=False)
        x.set_value(large[::2])
        result = pm.sample_posterior_predictive([best], random_seed=0, progressbar=False)
    assert best["slope"] == pytest.approx(3, abs=1e-5)
    assert_all_close(draws(result.posterior_predictive, "y"), [3 * large[::2] @ pattern], 0.06)


def test_a_model_made_from_another_follows_set_value():
    model, x = regression()
    fixed = pm.do(model, {"beta": MEAN})
    x.set_value(new := example(4, seed=5))
    assert_all_close([fixed["mu"].eval()], [new @ MEAN])


def test_stored_values_may_be_random_variables():
    x, point = SparseMatrix(MATRIX), {"w": np.cos(MATRIX.data)}
    with pm.Model() as model:
        w = pm.Normal("w", mu=x.values, shape=x.nnz)
        pm.Normal("y", x.with_values(w) @ MEAN, observed=Y)
    moved, coo = MATRIX.copy(), MATRIX.tocoo()
    moved.data = point["w"]
    expected = MATRIX.data - point["w"] + (Y - moved @ MEAN)[coo.row] * MEAN[coo.col]
    assert_all_close([model.compile_dlogp()(point)], [expected])


def test_minibatches_keep_rows_and_responses_together():
    x = SparseMatrix(MATRIX)
    with pm.Model() as model:
        rows, batch = pm.Minibatch(np.arange(30), Y, batch_size=10)
        mu = x[rows] @ pm.Normal("beta", sigma=PRIOR_SCALE, shape=COLUMNS)
        pm.Normal("y", mu, NOISE, observed=batch, total_size=30)
    slope = model.compile_fn(model.dlogp(), inputs=model.value_vars, random_seed=0)
    slopes = np.array([slope({"beta": MEAN}) for _ in range(400)])
    assert slopes.std(0).max() > 1
    assert (abs(slopes.mean(0)) <= 4 * slopes.std(0) / 20 + 1e-9).all()


def test_equal_matrices_in_one_model_stay_apart():
    with pm.Model("outer") as model:
        first, second = SparseMatrix(MATRIX), SparseMatrix(MATRIX)
        with pm.Model("inner"):
            total = first.sum() + second.sum() + pt.dot(first, MEAN).sum() * 0
    second.set_value(2 * MATRIX)
    assert len({variable.name for variable in model.data_vars}) == len(model.data_vars) == 6
    assert total.eval() == pytest.approx(3 * DENSE.sum())


def test_pymc_data_containers_say_what_to_write_instead():
    model, x = regression()
    with model:
        with pytest.raises(PplDevicesError, match=r"needs no pm\.Data"):
            pm.Data("x", x)
        with pytest.raises(PplDevicesError, match=r"X\[rows\]"):
            pm.Minibatch(x, Y, batch_size=2)
        with pytest.raises(PplDevicesError, match=r"X\.set_value"):
            pm.set_data({x.values.name: MATRIX.data})
        with pytest.raises(PplDevicesError, match="dense"):
            pm.Normal("z", mu=x)
