"""`sample`, `to_arviz`, `predict` and `profile` on PyMC models, against closed forms and PyMC."""

import warnings

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
import scipy.sparse as sp
import torch
from scipy import stats

from ppl_devices import DevicePolicy, PplDevicesError, PplDevicesWarning, to_arviz
from tests.inference.mode.support import design
from tests.models.pymc.support import without_compilers

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings(
        "ignore:.*(effective|R-hat|ESS|warm-up|divergence|tree depth|energy)"
    ),
]

HOST = DevicePolicy("cpu")
X, ETA, RNG = design(60, 3)
X = sp.csr_array(X + np.eye(3)[np.arange(60) % 3])  # With an empty row, az.loo has no tail to fit.
OFFSET = RNG.normal(size=60)
Y = ETA + OFFSET + RNG.normal(size=60)
COVARIANCE = np.linalg.inv((X.T @ X).toarray() + np.eye(3))
MEAN = COVARIANCE @ (X.T @ (Y - OFFSET))
SHORT = {"draws": 4, "warmup": 4, "chains": 2, "max_depth": 2, "seed": 0, "progress": False}


def regression():
    with pm.Model(coords={"feature": list("abc"), "row": range(60)}) as model:
        held, beta = HOST.sparse(X), pm.Normal("beta", dims="feature")
        pm.Gamma("apart", 5, 2)
        mean = pm.Deterministic("mean", held @ beta + pm.Data("offset", OFFSET), dims="row")
        pm.Normal("y", mean, 1, observed=Y)
    return model, held


def with_new_rows(count=7):
    model, held = regression()
    held.set_value(X[:count])
    pm.set_data({"offset": np.full(count, 100.0)}, model=model)
    return model


@pytest.fixture(scope="module")
def run():
    with without_compilers():
        return HOST.sample(regression()[0], draws=500, warmup=300, seed=0, progress=False)


def test_a_sparse_regression_is_compiled_and_has_its_exact_posterior(run):
    beta = run.samples["beta"].flatten(0, 1).numpy()
    assert (run.engine.kind, run.engine.reason) == ("compiled", None)
    np.testing.assert_allclose(beta.mean(0), MEAN, atol=0.04)
    np.testing.assert_allclose(beta.std(0), np.sqrt(COVARIANCE.diagonal()), rtol=0.1)
    assert run.samples["apart"].mean() == pytest.approx(2.5, abs=0.12)  # It is 2 with no Jacobian.
    np.testing.assert_allclose(run.samples["mean"].flatten(0, 1), beta @ X.T + OFFSET)


def test_a_matrix_too_large_to_densify_stays_sparse(device):
    size = 100_000
    with pm.Model() as model:
        held = HOST.sparse(sp.eye_array(size))
        pm.Normal("y", held @ pm.Normal("b", shape=size), observed=np.ones(size))
    short = SHORT | {"draws": 1, "warmup": 0, "chains": 1}
    run = DevicePolicy(device, compile=False).sample(model, **short)
    b = run.samples["b"][0, 0].numpy()
    assert run.engine.kind == "traced" and run.engine.device == device
    assert run.stats["lp"].item() == pytest.approx(stats.norm.logpdf([b, 1 - b]).sum())


def test_a_run_with_chosen_sites_goes_on_from_a_file_or_a_checkpoint(tmp_path):
    policy, options = DevicePolicy("cpu", compile=False), SHORT | {"sites": ["beta"], "thin": 2}
    whole = policy.sample(regression()[0], **options | {"draws": 8})
    part = policy.sample(regression()[0], checkpoint=tmp_path / "folder", **options)
    policy.save(part, tmp_path / "file")
    resumed = policy.resume(
        policy.load(tmp_path / "file"), extra_draws=4, model=regression()[0], progress=False
    )
    again = policy.sample(regression()[0], checkpoint=tmp_path / "folder", **options | {"draws": 8})
    assert list(whole.samples) == ["beta"]
    for longer in (resumed, again):
        assert torch.equal(longer.samples["beta"], whole.samples["beta"])
    with pytest.raises(PplDevicesError, match="data has changed"):
        model = regression()[0]
        pm.set_data({"offset": OFFSET + 1}, model=model)
        policy.resume(part, extra_draws=1, model=model)


def test_chains_start_around_the_models_initial_point_or_at_init():
    with pm.Model() as model:
        pm.Normal("far", 1e6, 1e3)
        pm.Flat("chosen", initval=-500.0)
        pm.HalfFlat("given")
    options = SHORT | {"warmup": 0, "draws": 1, "max_depth": 1, "init": {"given": [1e-30, 1e30]}}
    for init in (None, options["init"]):
        first = DevicePolicy("cpu", compile=False).sample(model, **options | {"init": init}).samples
        np.testing.assert_allclose(first["far"], 1e6, rtol=0.01)
        np.testing.assert_allclose(first["chosen"], -500, rtol=0.2)
    assert first["given"][0] < 1e-20 < 1e20 < first["given"][1]


def test_an_op_on_the_host_is_named_and_the_rest_is_compiled():
    with pm.Model() as model:
        pm.Potential("p", pt.owens_t(pm.Normal("x"), 1.0))
    run = DevicePolicy("cpu", compile=True).sample(model, **SHORT)
    assert run.engine.kind == "compiled" and "Owens_t" in run.engine.reason


def test_a_shape_that_varies_runs_eagerly_with_pymcs_remedy():
    with pm.Model() as model:
        x = pm.Normal("x", shape=3)
        pm.Potential("p", -x[x > 0].sum())
    with pytest.warns(PplDevicesWarning, match="eagerly.*pt.switch"):
        assert HOST.sample(model, **SHORT).engine.kind == "eager"


def test_a_discrete_variable_is_named_with_the_remedy():
    with pm.Model() as model:
        pm.Normal("y", pm.Poisson("k", 3), observed=1.0)
    with pytest.raises(PplDevicesError, match=r'"k".*marginalise'):
        HOST.sample(model)


def test_the_export_has_what_pymcs_has_and_pymc_takes_it(run):
    export, model = to_arviz(run, log_prior=True), regression()[0]
    mean = run.samples["mean"].numpy()
    assert export["posterior"]["mean"].dims == ("chain", "draw", "row")
    assert list(export["posterior"]["feature"].values) == list("abc")
    assert export["posterior"].attrs["inference_library"] == "pymc"
    assert {"diverging", "energy", "lp", "tree_depth"} <= set(export["sample_stats"].data_vars)
    assert list(export["constant_data"].data_vars) == ["offset"]
    np.testing.assert_array_equal(export["observed_data"]["y"], Y)
    np.testing.assert_allclose(export["log_likelihood"]["y"], stats.norm.logpdf(Y, mean))
    np.testing.assert_allclose(export["log_prior"]["beta"], stats.norm.logpdf(run.samples["beta"]))
    assert az.loo(export) is not None
    few = export.sel(draw=slice(0, 24))
    drawn = pm.sample_posterior_predictive(few, model, random_seed=0, progressbar=False)
    assert (drawn["posterior_predictive"]["y"].values - mean[:, :25]).std() == pytest.approx(
        1, 0.05
    )


def test_a_model_still_serves_after_pymc_has_predicted_from_it():
    policy, model = DevicePolicy("cpu", compile=False), regression()[0]
    run = policy.sample(model, **SHORT)
    export = to_arviz(run)
    pm.sample_posterior_predictive(export, model, progressbar=False)
    assert torch.equal(policy.sample(model, **SHORT).stats["lp"], run.stats["lp"])
    assert to_arviz(run)["log_likelihood"]["y"].equals(export["log_likelihood"]["y"])
    assert policy.predict(model, run)["y"].shape == (2, 4, 60)


def test_data_that_came_after_the_run_is_not_exported_with_it():
    model, held = regression()
    run = DevicePolicy("cpu", compile=False).sample(model, **SHORT)
    held.set_value(X[::-1])
    with pytest.warns(PplDevicesWarning, match="changed since the fit"):
        export = to_arviz(run)
    assert "log_likelihood" not in export and "feature" in export["posterior"].coords
    assert "beta[a]" in run.summary(kind="stats").index  # This needs no data, so it does not warn.
    with pytest.raises(PplDevicesError, match="data that it was fitted to"):
        to_arviz(run, model=with_new_rows())


def test_new_rows_without_their_observations_are_explained():
    with pytest.raises(PplDevicesError, match="put the fitted data back"):
        HOST.sample(with_new_rows(), **SHORT)


def test_a_boolean_deterministic_is_summarised_as_a_probability():
    with pm.Model() as model:
        pm.Deterministic("is_positive", pm.Normal("x") > 0)
    run = DevicePolicy("cpu", compile=False).sample(model, **SHORT)
    found = run.summary(kind="stats", round_to=4)["mean"]["is_positive"]
    assert found == (run.samples["x"] > 0).double().mean()


def test_labels_of_any_kind_survive_a_file(run, tmp_path):
    coords = {
        "word": ["cat", "dog"],
        "day": pd.date_range("2020-02-28", periods=3),
        "dose": [0.5, np.nan],
        "pair": [("a", 1), ("b", 2)],
    }
    with pm.Model(coords=coords) as model:
        pm.Normal("b", dims=tuple(coords))
    for result in (HOST.find_map(model, progress=False), run):
        HOST.save(result, tmp_path / "result")
        before, after = (
            to_arviz(each, log_likelihood=False)["posterior"]
            for each in (result, HOST.load(tmp_path / "result"))
        )
        assert all(after[name].equals(before[name]) for name in before.data_vars)
    assert list(after["feature"].values) == list("abc")


def test_predictions_follow_new_rows_whatever_the_blocks(run):
    model = with_new_rows()
    found = HOST.predict(model, run, draws=100, seed=0)
    assert list(found) == ["mean", "y"] and found["y"].shape == (4, 100, 7)
    np.testing.assert_allclose(
        found["mean"], run.samples["beta"][:, ::5].numpy() @ X[:7].T.toarray() + 100
    )
    noise = (found["y"] - found["mean"]).flatten(0, 1)
    np.testing.assert_allclose(noise.T.cov(), np.eye(7), atol=0.25)
    small = DevicePolicy("cpu", memory_limit=50_000)
    reduced = small.predict(model, run, sites="y", draws=100, seed=0, reduce=["mean", 0.9])["y"]
    np.testing.assert_allclose(reduced["mean"], found["y"].mean((0, 1)))
    np.testing.assert_allclose(reduced[0.9], found["y"].flatten(0, 1).quantile(0.9, 0))


def test_predictions_from_the_prior_a_mode_and_redrawn_variables(run):
    model = regression()[0]
    prior = HOST.predict(model, None, draws=400, seed=0)
    assert list(prior) == ["beta", "apart", "mean", "y"]
    assert prior["beta"].std() == pytest.approx(1, abs=0.1)
    redrawn = HOST.predict(model, run, draws=100, redraw="beta", sites="beta", seed=1)
    assert redrawn["beta"].std() == pytest.approx(1, abs=0.1)
    at_mode = HOST.predict(model, HOST.find_map(model, progress=False), draws=2)
    np.testing.assert_allclose(at_mode["mean"][0, 1], X @ MEAN + OFFSET, atol=1e-6)


def test_a_variable_of_another_size_and_a_flat_prior_are_refused(run):
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("beta", shape=5), observed=np.ones(5))
    with pytest.raises(PplDevicesError, match=r'"beta" has shape \(5,\).*redraw'):
        HOST.predict(model, run)
    with pytest.raises(PplDevicesError, match="flat prior"):
        HOST.predict(model, None)


def repeated(**values):
    return {
        name: torch.tensor(x).double().expand(1, 50, *np.shape(x)) for name, x in values.items()
    }


def test_pymc_keeps_the_draws_of_a_variable_whose_prior_reads_the_observations():
    with pm.Model() as model:
        data = pm.Data("data", Y)
        pm.Normal("y", pm.Normal("a", data.mean(), 100), observed=data)
    export = to_arviz(repeated(a=3.0), model=model, group_by_chain=True)
    assert set(export.get("constant_data", ())) == set(pm.backends.arviz.find_constants(model))
    drawn = pm.sample_posterior_predictive(export, model, random_seed=0, progressbar=False)
    assert drawn["posterior_predictive"]["y"].values.std() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    "draw",
    [
        {"random": lambda x, b, rng=None, size=None: rng.normal(b[0] + b[1] * x, 1e-6, size)},
        {"dist": lambda x, b, size: pm.Normal.dist(b[0] + b[1] * x, 1e-6, size=size)},
    ],
    ids=["random", "dist"],
)
@pytest.mark.parametrize("has_rows", [False, True])
def test_a_custom_distribution_has_the_rows_of_its_data_and_not_of_its_coefficients(draw, has_rows):
    with pm.Model(coords={"term": ["intercept", "slope"]}) as model:
        x = pm.Data("x", OFFSET if has_rows else 0.0)
        pm.CustomDist("y", x, pm.Normal("b", dims="term"), observed=Y, **draw)
    pm.set_data({"x": np.ones(5) if has_rows else 1.0}, model=model)
    found = HOST.predict(model, repeated(b=[1.0, 2.0]), group_by_chain=True)["y"]
    assert found.shape == (1, 50, 5 if has_rows else 60)
    np.testing.assert_allclose(found, 3, atol=1e-4)


def test_a_fitted_variable_without_draws_is_not_taken_from_its_prior_in_silence():
    with pm.Model() as model:
        effect = pm.Deterministic("effect", 100 * pm.Normal("z"))
        pm.Normal("y", effect, pm.HalfNormal("s"), observed=Y)
        pm.Normal("new", effect)
    kept = repeated(effect=5.0, s=1.0)  # As after `pm.sample(var_names=["effect", "s"])`.
    with pytest.warns(PplDevicesWarning, match='no draws of "z", which'):
        HOST.predict(model, kept, group_by_chain=True)
    with warnings.catch_warnings(action="error", category=PplDevicesWarning):
        HOST.predict(model, kept, group_by_chain=True, redraw="z")


def test_a_modelled_covariate_is_not_drawn_afresh_unseen():
    with pm.Model() as model:
        covariate = pm.Normal("x", pm.Normal("a"), observed=OFFSET + 10)
        pm.Normal("y", 2 * covariate, 1e-6, observed=Y)
    draws, options = repeated(a=0.0), {"group_by_chain": True, "sites": "y"}
    with pytest.warns(PplDevicesWarning, match='"x" bears on the result.*given='):
        HOST.predict(model, draws, **options)
    with warnings.catch_warnings(action="error", category=PplDevicesWarning):
        HOST.predict(model, draws, group_by_chain=True)
        found = HOST.predict(model, draws, given="x", **options)["y"]
    np.testing.assert_allclose(found[0, 0], 2 * (OFFSET + 10), atol=1e-4)


def test_profile_times_a_pymc_model():
    report = DevicePolicy("cpu", compile=False).profile(regression()[0], chains=2, seconds=2)
    assert report.timings[0].kind == "eager" and report.timings[0].seconds > 0
