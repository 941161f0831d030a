"""`find_map` and `sample` of a PyMC model whose rows or chains two ranks divide."""

import warnings

import numpy as np
import pymc as pm
import pytest

from ppl_devices import DevicePolicy, PplDevicesError, PplDevicesWarning, to_arviz
from tests.distributed.launch import launch
from tests.inference.mode.support import assert_close, design, fit, logistic_mode

pytestmark = pytest.mark.slow

MATRIX, PREDICTOR, RNG = design(rows=120, columns=8)
CLICKS = (RNG.logistic(size=120) < PREDICTOR).astype(int)
Y = PREDICTOR + RNG.normal(size=120)
BRIEF = {"warmup": 3, "draws": 2, "chains": 2, "max_depth": 3, "seed": 0, "progress": False}


def logistic(matrix, y):
    with pm.Model() as model:
        x = DevicePolicy("cpu").sparse(matrix)
        pm.Bernoulli("y", logit_p=x @ pm.Normal("beta", shape=8), observed=y)
    return model


def linear(x, y):
    with pm.Model(coords={"column": list("abcdefgh"), "row": range(len(y))}) as model:
        beta, sigma = pm.Normal("beta", dims="column"), pm.Gamma("sigma", 2, 1)
        pm.Deterministic("variance", sigma**2)
        mean = pm.Deterministic("mean", pm.Data("x", x) @ beta)
        pm.Normal("y", mean, sigma, observed=pm.Data("seen", y), dims="row")
        pm.Potential("sign", -((mean - np.sign(y)) ** 2))
        pm.Potential("penalty", -(beta.sum() ** 2))
        pm.Normal("guess", sigma, 1, observed=[2.0, 3.0])
    return model


def sparse(place):
    model = logistic(place.rows(MATRIX), place.rows(CLICKS))
    best = fit(model, device=place.device, shard_sites=["y"])
    exported = to_arviz(best)
    groups = [hasattr(exported, group) for group in ("posterior", "log_likelihood")]
    return best.values["beta"], best.standard_errors("beta"), groups


def no_rows(place):
    rows = slice(120 * place.rank)
    return fit(logistic(MATRIX[rows], CLICKS[rows]), shard_sites=["y"]).values["beta"]


def dense(place):
    rows = slice(place.rank, None, 2)
    best = fit(linear(MATRIX[rows].toarray(), Y[rows]), shard_sites=["y", "sign"])
    return best.values, best.logp


def sampled(place):
    rows, policy = slice(place.rank, None, 2), DevicePolicy("cpu", compile=False)
    whole, own = linear(MATRIX.toarray(), Y), linear(MATRIX[rows].toarray(), Y[rows])
    with warnings.catch_warnings(action="ignore", category=PplDevicesWarning):
        return (
            policy.sample(whole, **BRIEF).samples["beta"],
            policy.sample(whole, shard_chains=True, **BRIEF).samples["beta"],
            to_arviz(policy.sample(own, shard_sites=["y", "sign"], **BRIEF))["posterior"]["beta"],
        )


def observe(y, mean, **options):
    pm.Normal("y", mean, 1, observed=y, **options)


def one_row_a_group(place):
    with pm.Model() as model:
        group = pm.Data("group", np.arange(4))
        observe(Y[:8].reshape(2, 4)[place.rank], pm.Normal("effect", shape=4)[group])
    return fit(model, shard_sites=["y"]).values["effect"]


def with_classes(y, rank):
    pm.Categorical("y", logit_p=pm.Normal("z", shape=(len(y), 2)), observed=(y > 0).astype(int))


def with_dims(y, rank):
    pm.modelcontext(None).add_coord("row", range(len(y)))
    observe(y, pm.Normal("z", dims="row"), dims="row")


def with_local_codes(y, rank):
    pm.modelcontext(None).add_coord("town", ["Ayr", "Ely"][:: 1 - 2 * rank])
    observe(y, pm.Normal("level", dims="town")[np.arange(len(y)) % 2])


REFUSED = {
    "scaled prior": (lambda y, rank: observe(y, pm.Normal("mu", 0, y.std())), 'about "mu"'),
    "dims": (with_dims, '"z" has the dimension "row"'),
    "shape": (lambda y, rank: observe(y, pm.Normal("z", shape=len(y))), '"z" has an entry for'),
    "classes": (with_classes, '"z" has an entry for'),
    "labels": (with_local_codes, 'the labels of "town"'),
    "total size": (lambda y, rank: observe(y, pm.Normal("mu"), total_size=120), "total_size"),
    "missing": (
        lambda y, rank: observe(np.where(y > 2, np.nan, y), pm.Normal("mu")),
        'holds the missing values of "y"',
    ),
    "latent": (lambda y, rank: pm.Normal("y"), "is not observed"),
}


def refused(place):
    told = {}
    for name, (build, _) in REFUSED.items():
        with pm.Model() as model:
            build(Y[place.rank :: 2], place.rank)
        try:
            fit(model, shard_sites=["y"])
        except PplDevicesError as error:
            told[name] = str(error)
    return told


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    cases = [sparse, no_rows, dense, refused, one_row_a_group, sampled]
    return launch(cases, tmp_path_factory.mktemp("map"), second_device=True)


def test_a_sparse_optimum_and_its_errors_are_those_of_all_rows(job):
    mode, covariance = logistic_mode(MATRIX, CLICKS)
    for beta, errors, _ in job.values(sparse):
        assert_close(beta, mode)
        assert_close(errors, np.sqrt(np.diag(covariance)))


def test_one_ranks_log_likelihood_is_not_exported_as_the_whole(job):
    assert [groups for *_, groups in job.values(sparse)] == [[True, False]] * 2


def test_a_run_divided_by_chains_or_by_rows_has_the_draws_of_one_process(job):
    for alone, by_chains, by_rows in job.values(sampled):
        assert_close(by_chains, alone)
        assert_close(by_rows, alone)
        assert list(by_rows["column"].values) == list("abcdefgh")


def test_a_rank_may_have_no_rows(job):
    for beta in job.values(no_rows):
        assert_close(beta, logistic_mode(MATRIX, CLICKS)[0])


def test_groups_may_be_as_many_as_a_ranks_rows(job):
    for effect in job.values(one_row_a_group):
        assert_close(effect, Y[:8].reshape(2, 4).sum(0) / 3)


def test_potentials_are_summed_if_named_and_counted_once_if_not(job):
    whole = fit(linear(MATRIX.toarray(), Y))
    for values, logp in job.values(dense):
        assert list(values) == ["beta", "sigma", "variance"]
        assert logp == pytest.approx(whole.logp, rel=1e-12)
        for name, value in values.items():
            assert_close(value, whole.values[name])


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_summed_is_refused_on_every_rank(job, name):
    for told in job.values(refused):
        assert REFUSED[name][1] in told[name]
