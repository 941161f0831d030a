"""Results, samples and stock MCMC: saved, loaded, and used."""

import numpy as np
import pyro
import pytest
import torch
from pyro.infer import MCMC, NUTS, SVI, Trace_ELBO

from ppl_devices import DevicePolicy, PplDevicesError, to_arviz
from ppl_devices.checkpoint.file import read_file, write_file
from tests.checkpoint.subjects import SUBJECTS, X, Y, assert_equal, new_svi, regression, steps

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:.*(divergence|R-hat|depth|sample size|transient)"),
]
HOST = DevicePolicy("cpu", compile=False)
MODEL = {"model": regression, "args": (X, Y)}


@pytest.fixture(scope="module")
def policy(device):
    return DevicePolicy(device, compile=False)


def test_samples_load_onto_the_device(path, policy):
    shared = torch.arange(6.0).reshape(2, 3).T
    samples = {"a": shared, "b": shared, "count": np.arange(3)[::-1], "flag": torch.tensor(True)}
    policy.save(samples, path)
    loaded = DevicePolicy(policy.device, torch.float64).load(path)
    assert {each.device for each in loaded.values()} == {policy.device}
    assert loaded["a"] is loaded["b"]
    expected = {"a": shared.double(), "b": shared.double(), "count": torch.tensor([2, 1, 0])}
    assert_equal(loaded, samples | expected)


def test_a_run_resumes_exactly_and_only_with_its_own_data(path, policy):
    options = {"warmup": 10, "chains": 2, "seed": 0, "max_depth": 2, "progress": False}
    whole = policy.sample(regression, (X, Y), draws=5, **options)
    policy.save(policy.move(policy.sample(regression, (X, Y), draws=3, **options)), path)
    run = policy.load(path)
    assert run.engine == whole.engine
    assert run.samples["noise"].is_cpu
    longer = policy.resume(run, extra_draws=2, progress=False, **MODEL)
    assert_equal((longer.samples, longer.stats), (whole.samples, whole.stats))
    with pytest.raises(PplDevicesError, match="Pass model="):
        policy.resume(run, extra_draws=1)
    with pytest.raises(PplDevicesError, match="log density"):
        policy.resume(run, extra_draws=1, model=regression, args=(X, Y + 0.01))
    assert policy.predict(regression, run, (X[:4],))["y"].shape == (2, 3, 4)

    (kind, content), _ = read_file(path)
    content["engine"]["device"] = "elsewhere:3"
    write_file(path, kind, content)
    run = HOST.load(path)
    assert "elsewhere:3" in repr(run)
    assert HOST.resume(run, extra_draws=1, progress=False, **MODEL).stats["lp"].shape == (2, 4)


def stock_mcmc(kernel, **options):
    mcmc = MCMC(kernel, num_samples=4, warmup_steps=4, disable_progbar=True, **options)
    mcmc.run(X, Y)
    return mcmc


def test_an_mcmc_loads_as_a_run(path, policy):
    mcmc = stock_mcmc(NUTS(policy.wrap(regression), max_tree_depth=2))
    state, samples = torch.get_rng_state(), mcmc.get_samples(group_by_chain=True)
    policy.save(mcmc, path)
    assert torch.equal(torch.get_rng_state(), state)
    assert_equal(mcmc.get_samples(group_by_chain=True), samples)
    run = HOST.load(path)
    assert_equal(run.samples, samples)
    longer = HOST.resume(run, extra_draws=2, progress=False, **MODEL)
    assert_equal(longer.samples, HOST.resume(mcmc, extra_draws=2, progress=False).samples)
    with pytest.raises(PplDevicesError, match="log density"):
        HOST.resume(run, extra_draws=1, model=regression, args=(X, -Y))
    pytest.importorskip("arviz")
    ours, stock = to_arviz(run, **MODEL), to_arviz(mcmc)
    assert ours.posterior.attrs["tuning_steps"] == 4
    np.testing.assert_allclose(ours.sample_stats["lp"], stock.sample_stats["lp"], rtol=1e-4)
    np.testing.assert_allclose(ours.log_likelihood["y"], stock.log_likelihood["y"], rtol=1e-4)


@pytest.mark.parametrize("way", ["potential_fn", "save_params"])
def test_an_mcmc_that_cannot_go_on_keeps_its_draws(way, path):
    if way == "potential_fn":
        kernel = NUTS(potential_fn=lambda z: z["z"].square().sum(), max_tree_depth=2)
        mcmc = stock_mcmc(kernel, initial_params={"z": torch.ones(2)})
    else:
        mcmc = stock_mcmc(NUTS(regression, max_tree_depth=2), save_params=["noise"])
    HOST.save(mcmc, path)
    HOST.save(HOST.load(path), path)
    assert_equal(HOST.load(path).samples, mcmc.get_samples(group_by_chain=True))
    with pytest.raises(PplDevicesError, match=way):
        HOST.resume(HOST.load(path), extra_draws=1, **MODEL)


def test_a_mode_comes_back_with_its_parameters(path, policy):
    def model(x, y=None):
        regression(x * pyro.param("gain", torch.ones(())).sigmoid(), y)
        pyro.factor("prior", -(pyro.param("gain") ** 2))

    mode = policy.find_map(model, (X, Y), progress=False)
    expected = policy.predict(model, mode, (X,), seed=0)
    policy.save(mode, path)
    pyro.clear_param_store()
    loaded = policy.load(path)
    assert repr(loaded) == repr(mode)
    assert_equal(loaded.values, mode.values)
    assert_equal(policy.predict(model, loaded, (X,), seed=0), expected)


def test_a_pymc_mode_is_exported_with_its_model(path):
    pm = pytest.importorskip("pymc")

    def build(y):
        with pm.Model(coords={"row": list("abcdef")}) as model:
            pm.Normal("y", pm.Normal("mu"), pm.HalfNormal("sd"), observed=y.numpy(), dims="row")
            pm.Exponential("on_the_edge", 1.0)
        return model

    mode = HOST.find_map(build(Y), progress=False)
    HOST.save(mode, path)
    found = to_arviz(HOST.load(path), model=build(Y)).log_likelihood["y"]
    np.testing.assert_allclose(found, to_arviz(mode).log_likelihood["y"])
    assert found.dims[-1] == "row"
    with pytest.raises(PplDevicesError, match="log density"):
        to_arviz(HOST.load(path), model=build(Y + 1))


def fitted(name, policy):
    svi = new_svi(SUBJECTS[name], 0)
    return svi.model, policy.fit(svi.model, svi.guide, (X, Y), steps=2, seed=0, progress=False)


def predicted(policy, model, fit, args=(X,)):
    return policy.predict(model, fit, args, seed=0, draws=3)


@pytest.mark.parametrize("name", ["AutoLowRankMultivariateNormal", "list", "subsampled"])
def test_a_fit_of_a_plain_autoguide_needs_no_code_but_the_model(name, path, policy):
    model, fit = fitted(name, policy)
    expected = predicted(policy, model, fit)
    policy.save(fit, path)
    pyro.clear_param_store()
    policy.save(policy.load(path), path)
    loaded = policy.load(path)
    assert repr(loaded) == repr(fit)
    assert_equal((loaded.losses, loaded.params), (fit.losses, fit.params))
    assert_equal(predicted(policy, model, loaded), expected)
    assert not pyro.get_param_store()


@pytest.mark.parametrize(
    "name",
    ["AutoIAFNormal", "AutoNormalMessenger", "AutoGaussian", "function", "autoencoder", "network"],
)
def test_any_other_fit_is_loaded_into_its_guide(name, path):
    model, fit = fitted(name, HOST)
    args = (X, Y) if name == "AutoGaussian" else (X,)
    expected = predicted(HOST, model, fit, args)
    HOST.save(fit, path)
    new = new_svi(SUBJECTS[name], 1)
    with pytest.raises(PplDevicesError, match="into="):
        predicted(HOST, new.model, HOST.load(path))
    loaded = HOST.load(path, into=new.guide)
    assert loaded.guide is new.guide
    for _ in range(2):
        found = predicted(HOST, new.model, loaded, args)
        if name == "AutoNormalMessenger":  # It is run on other data, which takes other numbers.
            assert found["y"].shape == expected["y"].shape
        else:
            assert_equal(found, expected)


@pytest.mark.parametrize("name", ["AutoIAFNormal", "AutoStructured", "modules in a closure"])
def test_a_fit_goes_on_from_an_svi(name, path, policy):
    def more(model, fit):
        options = {"steps": 2, "optim": fit.optim, "seed": 3, "progress": False}
        return policy.fit(model, fit.guide, (X, Y), **options).params

    model, fit = fitted(name, policy)
    policy.save(fit, path)
    expected = more(model, fit)
    new = new_svi(SUBJECTS[name], 1)
    loaded = policy.load(path, into=new)
    assert_equal(more(new.model, loaded), expected)


def test_a_fit_is_saved_as_it_ended(path):
    model, fit = fitted("AutoNormal", HOST)
    median = fit.guide.median()
    steps(SVI(model, fit.guide, fit.optim, Trace_ELBO()))
    pyro.clear_param_store()
    HOST.save(fit, path)
    loaded = HOST.load(path)
    assert_equal(loaded.guide.median(), median)
    loaded.guide()
    with pytest.raises(PplDevicesError, match="of another fit"):
        HOST.load(path).guide()
    with pytest.raises(PplDevicesError, match="Pass model="):
        to_arviz(loaded)
    pytest.importorskip("arviz")
    ours, theirs = (to_arviz(each, draws=3, seed=0, **MODEL) for each in (loaded, fit))
    np.testing.assert_array_equal(ours.log_likelihood["y"], theirs.log_likelihood["y"])


@pytest.mark.parametrize("was_called_without_y", [False, True])
def test_a_messenger_guide_leaves_an_omitted_observation_to_the_model(was_called_without_y):
    svi = new_svi(SUBJECTS["AutoNormalMessenger"], 0)
    steps(svi, 1)
    if was_called_without_y:
        svi.guide(X)
    with torch.no_grad():
        svi.guide.locs.weights_unconstrained.copy_(torch.tensor([30.0, 0.0]))
    mean = HOST.predict(regression, svi, (X,), seed=0, draws=200, reduce="mean")["y"]
    torch.testing.assert_close(mean, 30 * X[:, 0], atol=0.6, rtol=0, check_dtype=False)
