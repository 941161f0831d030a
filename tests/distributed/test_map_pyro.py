"""`find_map` of a Pyro model whose rows three ranks divide, and the checks that come before it."""

import functools
import signal

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.nn import PyroModule, PyroParam
from torch.distributions import constraints

from ppl_devices import DevicePolicy, PplDevicesError
from ppl_devices.core.placement import CPU, Placement
from ppl_devices.models.pyro.density import PyroDensity
from ppl_devices.models.shards import share_density
from ppl_devices.ranks.collectives import join_ranks
from tests.distributed.launch import die, launch
from tests.inference.mode.support import assert_close, design, fit, logistic_mode

pytestmark = pytest.mark.slow

MATRIX, PREDICTOR, RNG = design(rows=120, columns=8)
X = torch.tensor(MATRIX.toarray())
CLICKS = torch.tensor(RNG.logistic(size=120) < PREDICTOR).double()
Y = torch.tensor(PREDICTOR + RNG.normal(size=120))
PRIOR = dist.Normal(0.0, 1.0)


def shared(model, *args, sites=("y",), **options):
    return fit(model, *args, shard_sites=sites, **options)


def fields(best):
    return best.values, best.converged, best.logp, best.evaluations, best.message


def logistic(x, y):
    beta = pyro.sample("beta", PRIOR.expand([8]).to_event(1))
    pyro.deterministic("odds", beta.exp())
    logits = pyro.deterministic("logits", x @ beta)
    pyro.sample("y", dist.Bernoulli(logits=logits).to_event(1), obs=y)


def many_terms(x, y):
    """Two sharded sites; and data, a factor and a mixture that all ranks have."""
    beta = pyro.sample("beta", PRIOR.expand([8]).to_event(1))
    sigma = pyro.sample("sigma", dist.Gamma(2.0, 1.0))
    shift = pyro.param("shift", lambda: torch.rand(()) + 0.5, constraint=constraints.positive)
    pyro.factor("penalty", -(beta.sum() ** 2))
    with pyro.plate("experts", 2):
        is_wild = pyro.sample("is_wild", dist.Bernoulli(0.2))
        pyro.sample("guess", dist.Normal(shift, 1 + is_wild), obs=torch.tensor([2.0, 3.0]))
    with pyro.plate("rows", len(y)), pyro.poutine.scale(scale=0.5):
        pyro.sample("y", dist.Normal(x @ beta + shift, sigma), obs=y)
        pyro.factor("sign", -((x[:, 0] * beta[0] - y.sign()) ** 2))


def distances(y, is_smooth):
    """Torch has no second derivative of `cdist`."""
    at = pyro.sample("at", dist.Normal(9.0, 1.0))
    gaps = at - y if is_smooth else torch.cdist(at.reshape(1, 1), y[:, None], p=1)[0]
    pyro.factor("y", -(gaps**2).sum() / 100)


def dense(place):
    best = shared(logistic, place.rows(X), place.rows(CLICKS), device=place.device)
    return fields(best), best.standard_errors("beta", [0, 5]), best._fit.get().model


def drawn(place):
    best = shared(logistic, place.rows(X), place.rows(CLICKS))
    return best.draw(5, seed=0).samples, best.draw(5).samples


def sparse(place):
    torch.set_num_threads(1 + place.rank % 2)
    rows = slice(0, 0) if place.rank == 1 else slice(place.rank // 2, None, 2)
    arguments = X[rows].to_sparse(), CLICKS[rows]
    try:
        return DevicePolicy("cpu").find_map(logistic, arguments, shard_sites=["y"]).values
    finally:
        torch.set_num_threads(1)


def equal_shards(place):
    rows = slice(place.rank, None, 3)
    return shared(logistic, X[rows], CLICKS[rows], dtype=torch.float32).values


def as_many_rows_as_columns(place):
    rows = slice(8 * place.rank, 8 * place.rank + 8)
    return shared(logistic, X[rows], CLICKS[rows]).values


def grouped(group, y):
    with pyro.plate("groups", 4):
        effect = pyro.sample("effect", PRIOR)
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(effect[group], 1.0), obs=y)


def one_row_a_group(place):
    return shared(grouped, torch.arange(4), Y[:12].view(3, 4)[place.rank]).values


def mixed(place):
    return fields(shared(many_terms, place.rows(X), place.rows(Y), sites=["y", "sign"]))


class Regression(PyroModule):
    """Its initial values are random, and so differ between ranks."""

    def __init__(self, is_frozen=False):
        super().__init__()
        self.linear = PyroModule[torch.nn.Linear](8, 1)
        self.sigma = PyroParam(torch.rand(()) + 0.5, constraint=constraints.positive)
        self.features = torch.nn.Linear(8, 8) if is_frozen else torch.nn.Identity()
        self.features.requires_grad_(False)

    def forward(self, x, y):
        mean = self.linear(self.features(x))[:, 0]
        pyro.sample("y", dist.Normal(mean, self.sigma).to_event(1), obs=y)


def module(place):
    return shared(Regression(), place.rows(X), place.rows(Y)).values


def by_differences(place):
    return shared(distances, place.rows(Y), place.rank != 1).values["at"]


def out_of_budget(place):
    return fields(shared(logistic, place.rows(X), place.rows(CLICKS), max_evaluations=9))


def interrupted(place):
    def model(x, y):
        calls.append(None)
        if place.rank == 2 and len(calls) == 12:
            die(signal.SIGINT)
        many_terms(x, y)

    calls = []
    return fields(shared(model, place.rows(X), place.rows(Y), sites=["y", "sign"]))


def copies(place):
    shared(logistic, X, CLICKS)


def located(y, prior=PRIOR, before=lambda mu: 0.0):
    mu = pyro.sample("mu", prior)
    mean = mu + before(mu)
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y)


def in_plate(y):
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(pyro.sample("z", PRIOR), 1.0), obs=y)


def mixture(y):
    mu = pyro.sample("mu", PRIOR)
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(mu * pyro.sample("z", dist.Bernoulli(0.5)), 1.0), obs=y)


def scaled_up(y):
    mu = pyro.sample("mu", PRIOR)
    with pyro.plate("rows", 120, subsample=torch.arange(len(y))):
        pyro.sample("y", dist.Normal(mu, 1.0), obs=y)


def noise(y):
    return pyro.sample("z", PRIOR.expand([len(y)]).to_event(1))


def nothing_but(term):
    def before(mu):
        term(mu)
        return 0.0

    return before


def flat(bound):
    return dist.ImproperUniform(constraints.greater_than(bound - 9), (), ())


# What each rank calls, given its third of the rows and its number; and what every rank is told.
REFUSED = {
    "scaled prior": (
        lambda y, rank: shared(located, y, dist.Normal(0.0, y.std())),
        'disagree about "mu", which is not sharded',
    ),
    "equal at the start": (
        lambda y, rank: shared(located, y, PRIOR, nothing_but(lambda mu: pyro.factor("f", mu * y))),
        'disagree about "f"',
    ),
    "only at the end": (
        lambda y, rank: shared(
            located, y + 9, PRIOR, nothing_but(lambda mu: pyro.factor("f", -rank * (mu - 5).relu()))
        ),
        'disagree about "f"',
    ),
    "forgotten site": (lambda y, rank: shared(many_terms, X[:40], y), 'disagree about "sign"'),
    "support": (lambda y, rank: shared(located, y, flat(y.min())), '"mu" has another support'),
    "names": (
        lambda y, rank: shared(located, y, PRIOR, lambda mu: pyro.sample(f"s{rank}", PRIOR)),
        '"s0" has shape () on rank 0 and is missing on rank 1',
    ),
    "shapes": (
        lambda y, rank: shared(located, y[rank:], PRIOR, lambda mu: noise(y[rank:])),
        '"z" has shape (40,) on rank 0 and has shape (39,) on rank 1',
    ),
    "latent in the plate": (lambda y, rank: shared(in_plate, y), '"z" is inside the plate "rows"'),
    "discrete in the plate": (lambda y, rank: shared(mixture, y), '"z" is inside the plate'),
    "latent by row": (
        lambda y, rank: shared(located, y, PRIOR, lambda mu: noise(y)),
        '"z" has an entry for each',
    ),
    "masked latent by row": (
        lambda y, rank: shared(located, y, PRIOR, lambda mu: noise(y)[y.isfinite()]),
        '"z" has an entry for each',
    ),
    "walk": (
        lambda y, rank: shared(located, y, PRIOR, lambda mu: noise(y).cumsum(0)),
        '"z" has an entry for each',
    ),
    "global discrete": (
        lambda y, rank: shared(located, y, PRIOR, lambda mu: pyro.sample("k", dist.Bernoulli(0.5))),
        "depends on a discrete latent",
    ),
    "global size": (lambda y, rank: shared(scaled_up, y), '40 rows of "y" up to 120'),
    "frozen layer": (lambda y, rank: shared(Regression(True), X[:40], y), '"features.weight" has'),
    "other sites": (
        lambda y, rank: shared(located, y, sites=["y", "x"][: 1 + rank]),
        "shard_sites is ['y'] on rank 0",
    ),
    "other tol": (lambda y, rank: shared(located, y, tol=0.1**rank), "tol is 1.0 on rank 0"),
    "bad option": (lambda y, rank: shared(located, y, max_steps=rank), "a positive integer"),
    "bad row": (lambda y, rank: shared(logistic, X[:40], (y > 0) * (1.0 + rank // 2)), '"y"'),
}


def refused(place):
    told = {}
    for name, (call, _) in REFUSED.items():
        try:
            call(Y[place.rank :: 3], place.rank)
        except PplDevicesError as error:
            told[name] = str(error)
    return told


def constant_param(place):
    """As `sample` sees a model: a parameter that only the sharded site uses is no coordinate."""
    pyro.param("offset", torch.randn(()))
    arguments = place.rows(Y), PRIOR, lambda mu: pyro.param("offset")
    with join_ranks(CPU, "a test") as ranks:
        density = PyroDensity(located, arguments, {}, Placement(CPU, torch.float64), jacobian=True)
        share_density(density, ["y"], ranks)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    cases = [refused, dense, sparse, equal_shards, as_many_rows_as_columns, mixed, by_differences]
    cases += [out_of_budget, interrupted, copies, constant_param, module, one_row_a_group, drawn]
    return launch(cases, tmp_path_factory.mktemp("map"), ranks=3, second_device=True)


def same_everywhere(job, case):
    first, *others = job.values(case)
    for other in others:
        assert _exactly(other) == _exactly(first)
    return first


def _exactly(data):
    return torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.tolist, data)


@functools.cache
def truth():
    return logistic_mode(MATRIX, CLICKS.numpy())


def test_the_optimum_and_its_errors_are_those_of_all_rows(job):
    (values, converged, logp, *_), errors, model = same_everywhere(job, dense)
    assert converged and model is None
    assert_close(values["beta"], truth()[0])
    assert_close(errors, np.sqrt(np.diag(truth()[1]))[[0, 5]])
    assert logp == pytest.approx(fit(logistic, X, CLICKS).logp, rel=1e-12)


def test_every_rank_gets_the_same_draws_of_the_whole_posterior(job):
    seeded, unseeded = same_everywhere(job, drawn)
    assert seeded.keys() == unseeded.keys() == {"beta", "odds"}
    generator = torch.Generator().manual_seed(0)
    noise = torch.stack([torch.randn(8, generator=generator) for _ in range(5)])
    deviations = seeded["beta"][0].numpy() - truth()[0]
    assert_close(deviations @ np.linalg.solve(truth()[1], deviations.T), noise @ noise.T, 0.02)


def test_sparse_shards_may_be_empty_and_only_rank_0_prints(job):
    assert_close(same_everywhere(job, sparse)["beta"], truth()[0])
    assert [bool(outcome.printed) for outcome in job.outcomes(sparse)] == [True, False, False]


def test_deterministic_sites_of_a_ranks_own_rows_are_left_out(job):
    values = same_everywhere(job, equal_shards)
    assert list(values) == ["beta", "odds"]
    assert_close(values["beta"], truth()[0], 2e-3)


def test_a_coefficient_for_each_column_is_not_taken_for_one_for_each_row(job):
    expected = logistic_mode(MATRIX[:24], CLICKS[:24].numpy())[0]
    assert_close(same_everywhere(job, as_many_rows_as_columns)["beta"], expected)


def test_groups_may_be_as_many_as_a_ranks_rows(job):
    assert_close(same_everywhere(job, one_row_a_group)["effect"], Y[:12].view(3, 4).sum(0) / 4)
    (message,) = job.outcomes(one_row_a_group)[0].warnings
    assert "right if each rank has one row of each group" in message


def test_every_other_term_is_counted_once(job):
    (values, converged, logp, *_), whole = same_everywhere(job, mixed), fit(many_terms, X, Y)
    assert converged and logp == pytest.approx(whole.logp, rel=1e-12)
    for name, expected in whole.values.items():
        assert_close(values[name], expected)


def test_a_modules_parameters_start_from_rank_0s(job):
    values = same_everywhere(job, module)
    solution, squares, *_ = np.linalg.lstsq(np.c_[X.numpy(), np.ones(120)], Y.numpy(), rcond=None)
    assert_close(values["linear.weight"][0], solution[:8])
    assert_close(values["sigma"], np.sqrt(squares[0] / 120))


def test_all_take_differences_if_one_rank_lacks_a_second_derivative(job):
    expected = (9 + Y.sum() / 50) / (1 + len(Y) / 50)
    assert_close(same_everywhere(job, by_differences), expected)


@pytest.mark.parametrize(("case", "why"), [(out_of_budget, "budget"), (interrupted, "Interrupted")])
def test_a_search_that_is_cut_short_gives_every_rank_the_best_point(job, case, why):
    _, converged, *_, message = same_everywhere(job, case)
    assert not converged and why in message
    assert [len(outcome.warnings) for outcome in job.outcomes(case)] == [1, 0, 0]


def test_only_ranks_with_the_same_rows_are_warned_of(job):
    (message,) = job.outcomes(copies)[0].warnings
    assert 'the same data for "y"' in message
    for case in (dense, sparse, equal_shards, mixed):
        assert not job.outcomes(case)[0].warnings


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_summed_is_refused_on_every_rank(job, name):
    for told in job.values(refused):
        assert REFUSED[name][1] in told[name]


def test_constant_parameters_must_agree(job):
    assert all('"offset" has another support or' in each for each in job.errors(constant_param))


def test_the_ranks_exit_cleanly_and_quietly(job):
    assert (job.returncode, job.output) == (0, "")


def test_a_plain_process_is_one_rank(policy):
    best = shared(logistic, X, CLICKS, sites="y", device=policy.device)
    assert_close(best.values["beta"], truth()[0])


@pytest.mark.parametrize(
    ("sites", "told"),
    [
        ([0], "must be a list"),
        ([], "is empty"),
        (["why"], 'the model does not have.*Choose from "y"'),
        (["beta"], "is not observed"),
        (["logits"], "is not observed"),
    ],
)
def test_names_are_checked_in_a_plain_process(sites, told):
    with pytest.raises(PplDevicesError, match=told):
        shared(logistic, X, CLICKS, sites=sites)
