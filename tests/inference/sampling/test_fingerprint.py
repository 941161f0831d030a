"""A stored run is never returned or continued as the posterior of another model."""

import dataclasses
import shutil
from pathlib import Path

import pyro
import pyro.distributions as dist
import pytest
import torch

from ppl_devices import DevicePolicy, PplDevicesError
from tests.inference.sampling.support import assert_same_draws, sample, short_runs
from tests.inference.sampling.test_restart import contents, cut_short

pytestmark = [short_runs, pytest.mark.slow]
SINGLE = DevicePolicy("cpu", torch.float32, compile=True)
OPTIONS = {"draws": 50, "warmup": 100, "chains": 2}
ROWS = torch.arange(100_000, dtype=torch.float64).sin().mul(2**0.5).float()


def many_rows(scale=1.0, bound=4.0, wall=None, name="y"):
    """In float32, the likelihood's rounding is as large as the priors' terms."""
    a = pyro.sample("a", dist.Normal(0.0, 1.0))
    x = pyro.sample("x", dist.Normal(0.0, scale))
    pyro.sample("u", dist.Uniform(0.0, bound))
    pyro.sample(name, dist.Normal(a, 1.0).expand(ROWS.shape).to_event(1), obs=ROWS)
    if wall is not None:
        pyro.factor("wall", -2 * (x - wall).relu())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    sample(SINGLE, many_rows, checkpoint=(folder := tmp_path_factory.mktemp("run")), **OPTIONS)
    return folder


@pytest.mark.parametrize(
    ("change", "message"),
    [({"scale": 1.02}, 'term of "x"'), ({"bound": 5.0}, 'mean of "u"'), ({"wall": 1.5}, "other")],
)
def test_another_prior_or_bound_is_refused(folder, change, message):
    before = contents(folder)
    with pytest.raises(PplDevicesError, match=f"{message}.*delete the folder"):
        sample(SINGLE, many_rows, kwargs=change, checkpoint=folder, **OPTIONS)
    with pytest.raises(PplDevicesError, match=message):
        SINGLE.resume(SINGLE.load(folder), extra_draws=1, model=many_rows, kwargs=change)
    assert contents(folder) == before


def test_the_same_model_is_known_under_other_names_dtypes_and_devices(folder, policy):
    for each in (SINGLE, policy):
        run = sample(each, many_rows, kwargs={"name": "obs"}, checkpoint=folder, **OPTIONS)
        assert_same_draws(run, SINGLE.load(folder))


def test_a_run_without_a_checkpoint_and_one_in_warm_up_know_their_priors(tmp_path):
    options = {"draws": 5, "warmup": 20, "chains": 2, "max_depth": 3}
    with pytest.raises(PplDevicesError, match='term of "x"'):
        SINGLE.resume(sample(SINGLE, many_rows, **options), extra_draws=1, args=(1.1,))
    cut_short(19, SINGLE, lambda _: many_rows(), tmp_path, **options)
    with pytest.raises(PplDevicesError, match='term of "x"'):
        sample(SINGLE, many_rows, 1.1, checkpoint=tmp_path, **options)


def test_a_folder_of_the_first_release_is_judged_by_its_log_densities(tmp_path):
    """It was made from `many_rows` with `OPTIONS`, and holds no terms."""
    folder = shutil.copytree(Path(__file__).parents[2] / "stored/v1/run-float32", tmp_path / "run")
    stored = SINGLE.load(folder)
    for change in ({"scale": 3.0}, {"bound": 40.0}):
        with pytest.raises(PplDevicesError, match="model or its data has changed"):
            sample(SINGLE, many_rows, kwargs=change, checkpoint=folder, **OPTIONS)
    run = sample(SINGLE, many_rows, checkpoint=folder, **OPTIONS | {"draws": 55})
    assert torch.equal(run.samples["x"][:, :50], stored.samples["x"])
    assert_same_draws(SINGLE.load(folder), run)


def rounds_badly():
    """In float32, draws fall on the bounds, and rounding decides whether the factor exists."""
    share = pyro.sample("share", dist.Beta(0.1, 0.1))
    pyro.sample("u", dist.Uniform(1000.0, 1001.0 + share))
    length = pyro.sample("length", dist.LogNormal(1.0, 0.5))
    kernel = (-(((torch.arange(6.0) - torch.arange(6.0)[:, None]) / length) ** 2) / 2).exp()
    pyro.factor("volume", torch.linalg.cholesky(kernel).diagonal().log().sum() / 100)


@pytest.mark.filterwarnings("ignore:The posterior is probably wrong|.* draws are NaN")
def test_a_model_that_magnifies_rounding_is_known_again(tmp_path):
    # A run cannot go on from a draw at which the model fails, and processors round differently.
    for seed in range(10):
        options = OPTIONS | {"seed": seed, "checkpoint": tmp_path / str(seed), "max_depth": 5}
        if (run := sample(SINGLE, rounds_badly, **options)).samples["u"][:, -1].isfinite().all():
            break
    again = sample(SINGLE, rounds_badly, **options)
    for part in ("samples", "stats"):
        pair = getattr(again, part), getattr(run, part)
        torch.testing.assert_close(*pair, rtol=0, atol=0, equal_nan=True)
    run.samples["u"][:, :5] = torch.nan  # As where the model failed.
    as_released = dataclasses.replace(run, state=run.state._replace(fingerprint=None))
    assert SINGLE.resume(as_released, extra_draws=1, progress=False).samples["u"].shape == (2, 51)
