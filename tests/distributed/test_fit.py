"""`fit(shard_sites=)` under torchrun, against the fit of all the rows in one process."""

import os
import signal
from unittest import mock

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import infer
from pyro.infer.autoguide import AutoNormal, AutoNormalMessenger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ppl_devices import DevicePolicy, NonFiniteLossError, PplDevicesError
from ppl_devices.checkpoint.folder import Folder
from tests.distributed.launch import die, launch
from tests.inference.fitting.support import COMPILED, TRACED, X, Y, fit, no_guide, point, regression

pytestmark = pytest.mark.slow

X, Y = X.double(), Y.double()
IN_DOUBLE = DevicePolicy("cpu", torch.float64, compile=False)


def summary(result):
    return {
        "losses": result.losses,
        "params": result.params,
        "engine": result.engine.kind,
        "reason": result.engine.reason,
        "stop": result.stopped_by,
    }


def run(place, model=regression, guide=AutoNormal, policy=IN_DOUBLE, data=(X, Y), **options):
    """With no `place`, all the rows in this process."""
    pyro.clear_param_store()
    if place is not None:
        data, options = tuple(map(place.rows, data)), {"shard_sites": ["y"], **options}
    options = {"steps": 20, "seed": 0, **options}
    return summary(fit(policy, model, guide(model), data, **options))


def compiled(place):
    optim = pyro.optim.Adam({"lr": 0.05}, {"clip_norm": 30.0})
    policy = DevicePolicy("cpu", torch.float64, compile=True)
    return run(place, policy=policy, optim=optim, steps=200, progress=place is not None)


def optimiser_without_a_rule(place):
    return run(place, optim=pyro.optim.Adamax({"lr": 0.05}), steps=14)


def analytic_kl(place):
    loss = infer.TraceMeanField_ELBO(3, vectorize_particles=True, max_plate_nesting=1)

    def model(x, y):
        slope = pyro.sample("slope", dist.Normal(0.0, 2.0))
        with pyro.plate("row", len(y)):
            pyro.sample("y", dist.Normal(slope * x[:, 0], 1.0), obs=y)

    return run(place, model, loss=loss, optim=pyro.optim.SGD({"lr": 0.005}))


def switched(x, y, **options):
    switch = pyro.sample("switch", dist.Bernoulli(0.3), **options)
    with pyro.plate("row", len(y)):
        pyro.sample(
            "y", dist.Normal(switch * pyro.param("slope", torch.ones(())) * x[:, 0], 2.0), obs=y
        )


def switch_guide(**options):
    def guide(x, y):
        pyro.sample(
            "switch", dist.Bernoulli(logits=pyro.param("logit", torch.zeros(()))), **options
        )

    return lambda model: guide


def score_function(place):
    return run(place, switched, switch_guide(), optim=pyro.optim.SGD({"lr": 0.002}))


def enumerated_in_the_guide(place):
    loss = infer.TraceEnum_ELBO(max_plate_nesting=1)
    return run(place, switched, switch_guide(infer={"enumerate": "parallel"}), loss=loss, steps=6)


def factor_with_a_counter(place):
    count = torch.zeros((), dtype=torch.float64)

    def model(x, y):
        weights = pyro.sample("weights", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
        mean = pyro.deterministic("mean", x @ weights)
        pyro.factor("y", -count.add_(1) * ((mean - y) ** 2).sum())

    return run(place, model)


def messenger_guide(place):
    return run(place, guide=AutoNormalMessenger, steps=6)


def with_network(net):
    def model(x, y):
        with pyro.plate("row", len(y)):
            pyro.sample("y", dist.Normal(pyro.module("net", net)(x)[:, 0], 1.0), obs=y)

    return {"model": model, "guide": lambda _: no_guide}


def random_start(place):
    torch.manual_seed(place.rank if place else 0)
    return run(place, **with_network(nn.Linear(2, 1).double()), seed=None)


def untraceable_on_one_rank(place):
    def model(x, y):
        regression(x, y)
        shift = pyro.param("shift", torch.ones(()))
        is_read = place is None or place.rank == 1
        pyro.factor("pull", -(shift**2) + (0 * shift.item() if is_read else 0))

    return run(place, model, steps=14)


def early_stop(place):
    return run(place, patience=5, min_delta=5.0, steps=500)


def batches_of_unlike_shapes(place):
    """Rank 0 has one shape, and rank 1 two."""
    cuts = [(0, 10, 20), (0, 10, 20), (5, 15, 30)]
    rows = [slice(c[place.rank], c[place.rank + 1]) if place else slice(c[0], c[2]) for c in cuts]
    return run(place, guide=point, data=(), batches=[(X[r], Y[r]) for r in rows], steps=30)


def on_the_device(place):
    policy = DevicePolicy(place.device if place else "cpu", torch.float64)
    return run(place, guide=point, policy=policy)


MATCHING = {
    compiled: "compiled",
    optimiser_without_a_rule: "traced",
    analytic_kl: "traced",
    score_function: "traced",
    enumerated_in_the_guide: "eager",
    factor_with_a_counter: "traced",
    messenger_guide: "eager",
    random_start: "traced",
    untraceable_on_one_rank: "eager",
    early_stop: "traced",
    batches_of_unlike_shapes: "traced",
    on_the_device: "traced",
}


def subsampled_rows(place):
    def model(x, y):
        with pyro.plate("row", len(y), subsample_size=5 + place.rank) as rows:
            pass
        mean = pyro.sample("mean", dist.Normal(0.0, 0.3))
        with pyro.plate("chosen", len(y), subsample=rows):
            pyro.sample("y", dist.Normal(mean, 2.0), obs=3 + y[rows])

    optim = pyro.optim.ClippedAdam({"lr": 0.05, "lrd": 0.996})
    return run(place, model, steps=1200, optim=optim, seed=None)


def batches_run_out(place):
    return run(place, data=(), batches=iter([(X, Y + place.rank)] * (15 + place.rank)), steps=30)


def interrupt_on_one_rank(place):
    def batches():
        for step in range(10**6):
            if step == 9 and place.rank == 1:
                os.kill(os.getpid(), signal.SIGINT)
            yield X, Y

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        return run(place, data=(), batches=batches(), steps=10**6)
    finally:
        signal.signal(signal.SIGINT, handler)


def bad_batch_on_one_rank(place):
    batches = [(X, Y / (step != 15 or place.rank != 1)) for step in range(20)]
    with pytest.raises(NonFiniteLossError, match=r'on rank 1 in step 15 .* site "y"') as raised:
        run(place, data=(), batches=batches)
    return summary(raised.value.result)


def drifting(place):
    def batches():
        for step in range(10):
            if step == 6 and place.rank == 1:
                pyro.param("AutoNormal.locs.noise").unconstrained().data += 1e-9
            yield X, Y

    return run(place, data=(), batches=batches(), steps=10)


ENDINGS = {
    batches_run_out: ("batches", 15),
    interrupt_on_one_rank: ("interrupt", None),
    bad_batch_on_one_rank: ("non-finite", 15),
    drifting: ("steps", 10),
}


def with_extra(place, extra, **options):
    def model(x, y):
        regression(x, y)
        extra(y)

    return run(place, model, **options)


def term_of_the_rows(place):
    with_extra(place, lambda y: pyro.sample("level", dist.Normal(y.mean(), 1.0)))


def term_that_differs_later(place):
    def extra(y):
        shift = pyro.param("shift", torch.zeros(()))
        pyro.factor("pull", shift - len(y) * (shift - 0.1).relu() ** 2)

    with_extra(place, extra, steps=30)


def parameter_of_the_rows(place):
    with_extra(place, lambda y: pyro.factor("f", pyro.param("each", torch.zeros(len(y))).sum()))


def local_latent(place):
    def model(x, y):
        with pyro.plate("row", len(y)):
            pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(0.0, 1.0)), 1.0), obs=y)

    run(place, model, data=(), batches=[(X, Y)])


def local_parameter(place):
    def model(x, y):
        with pyro.plate("row", len(y)):
            each = pyro.param("each", torch.zeros(len(y)), event_dim=0)
            pyro.sample("y", dist.Normal(each, 1.0), obs=y)

    run(place, model, lambda _: no_guide, data=(), batches=[(X, Y)])


def latent_by_row_outside_the_plate(place):
    def model(x, y):
        z = pyro.sample("z", dist.Normal(0.0, 1.0).expand([len(y)]).to_event(1))
        with pyro.plate("row", len(y)):
            pyro.sample("y", dist.Normal(z, 1.0), obs=y)

    run(place, model, data=(), batches=[(X, Y)])


def plate_of_all_the_rows(place):
    def model(y):
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        with pyro.plate("row", len(Y), subsample=y):
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    run(place, model, data=(), batches=DataLoader(place.rows(Y), 5))


def scaled(scale):
    def model(y):
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        with pyro.plate("row", len(y)), pyro.poutine.scale(scale=scale(y)):
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    return pyro.poutine.scale(model, 0.1)


def batch_scaled_to_all_the_rows(place):
    run(place, scaled(lambda y: len(Y) / len(y)), data=(), batches=DataLoader(place.rows(Y), 5))


def shard_scaled_to_all_the_rows(place):
    run(place, scaled(lambda y: len(Y) / len(y)), data=(Y,))


def batch_scaled_to_its_shard(place):
    own = place.rows(Y)
    run(place, scaled(lambda y: len(own) / len(y)), data=(), batches=DataLoader(own, 5), steps=1)


def equal_shards_counted_twice(place):
    run(None, scaled(lambda y: 2.0), data=(Y[place.rank :: 2],), shard_sites=["y"], steps=1)


def with_features(place, net):
    return run(place, lambda x, y: regression(net(x), y), steps=1)


def frozen_weights_differ(place):
    with_features(place, nn.Linear(2, 2).double().requires_grad_(False))


def unregistered_weights_differ(place):
    with_features(place, nn.Linear(2, 2).double())


def frozen_weights_agree(place):
    torch.manual_seed(0)
    return with_features(place, nn.Linear(2, 2).double().requires_grad_(False))


def unsplit_data(place):
    return run(place, data=(), batches=[(X, Y)], steps=1)


def enumerated_in_the_model(place):
    def model(x, y):
        switched(x, y, infer={"enumerate": "parallel"})

    run(place, model, lambda _: no_guide, loss=infer.TraceEnum_ELBO(max_plate_nesting=1))


def local_mixture(place):
    def model(x, y):
        with pyro.plate("row", len(y)):
            kind = pyro.sample("kind", dist.Bernoulli(0.5), infer={"enumerate": "parallel"})
            pyro.sample("y", dist.Normal(kind * pyro.param("gap", torch.ones(())), 1.0), obs=y)

    run(place, model, lambda _: no_guide, loss=infer.TraceEnum_ELBO(max_plate_nesting=1))


def running_baseline(place):
    guide = switch_guide(infer={"baseline": {"use_decaying_avg_baseline": True}})
    run(place, switched, guide, loss=infer.TraceGraph_ELBO())


def batch_norm(place):
    run(place, **with_network(nn.BatchNorm1d(2).double()))


def other_steps(place):
    run(place, steps=20 + place.rank)


def other_rate(place):
    run(place, optim=pyro.optim.Adam(lambda name: {"lr": 0.1 + place.rank}))


def unknown_site(place):
    run(place, shard_sites=["y", "z"])


def latent_site(place):
    run(place, shard_sites=["noise"])


def error_on_one_rank(place):
    def batches():
        yield from [(X, Y)] * (12 if place.rank else 20)
        raise PplDevicesError("no more today")

    run(place, data=(), batches=batches())


REFUSED = {
    term_of_the_rows: '"level"',
    term_that_differs_later: '"pull"',
    parameter_of_the_rows: "each is 'float64 of shape (10,)' on rank 0",
    local_latent: '"z"',
    local_parameter: '"each"',
    latent_by_row_outside_the_plate: '"z" has an entry for each',
    plate_of_all_the_rows: "count the data several times",
    batch_scaled_to_all_the_rows: "up to 30, which is the number of all ranks' rows",
    shard_scaled_to_all_the_rows: "own number of rows (10 on rank 0)",
    frozen_weights_differ: "if it is not trained, another value",
    unregistered_weights_differ: "if it is not trained, another value",
    enumerated_in_the_model: '"switch"',
    local_mixture: '"kind" is inside the plate "row"',
    running_baseline: "baseline",
    batch_norm: "Batch normalisation",
    other_steps: "steps is 20 on rank 0 and 21 on rank 1",
    other_rate: "optimiser",
    unknown_site: '"z"',
    latent_site: '"noise"',
    error_on_one_rank: "no more today",
}


def loader_fit(place, **options):
    loader = DataLoader(TensorDataset(place.rows(X), place.rows(Y)), 5, shuffle=True)
    return run(place, policy=COMPILED, data=(), batches=loader, steps=150, **options)


def a_rank_dies(place):
    saves, save = [], Folder.save

    def save_and_die(self, kind, content):
        save(self, kind, content)
        saves.append(len(content["losses"].tensor))
        if saves[-1] > 20 and not place.restarts:
            die()

    with mock.patch.object(Folder, "save", save_and_die):
        restarted = loader_fit(place, checkpoint=place.folder / "fit", checkpoint_every=0)
    return restarted, loader_fit(place), saves


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    cases = [a_rank_dies, *MATCHING, subsampled_rows, unsplit_data, *ENDINGS, *REFUSED]
    cases += [batch_scaled_to_its_shard, equal_shards_counted_twice, frozen_weights_agree]
    return launch(cases, tmp_path_factory.mktemp("fits"), second_device=True, restarts=1)


def assert_identical(one, other):
    for key in ("losses", "params"):
        torch.testing.assert_close(one[key], other[key], rtol=0, atol=0)
    assert all(one[key] == other[key] for key in ("engine", "reason", "stop"))


@pytest.mark.parametrize(("case", "engine"), MATCHING.items())
def test_the_sharded_fit_is_the_one_process_fit(job, case, engine):
    first, second = job.values(case)
    assert_identical(first, second)
    whole = case(None)
    for key in ("losses", "params"):
        torch.testing.assert_close(first[key], whole[key], rtol=1e-8, atol=1e-8)
    assert (first["engine"], first["stop"]) == (engine, whole["stop"])


def test_subsampling_each_ranks_rows_finds_the_exact_posterior(job):
    first, second = job.values(subsampled_rows)
    assert_identical(first, second)
    precision, found = 1 / 0.3**2 + len(Y) / 4, first["params"]
    mean = float((3 + Y).sum() / 4 / precision)
    assert found["AutoNormal.locs.mean"] == pytest.approx(mean, abs=0.06)
    assert found["AutoNormal.scales.mean"] == pytest.approx(precision**-0.5, rel=0.15)


@pytest.mark.parametrize(("case", "ending"), ENDINGS.items())
def test_the_ranks_end_together(job, case, ending):
    first, second = job.values(case)
    assert_identical(first, second)
    assert first["stop"] == ending[0] and ending[1] in (None, len(first["losses"]))


@pytest.mark.parametrize(("case", "words"), REFUSED.items())
def test_what_would_be_wrong_is_an_error_on_every_rank(job, case, words):
    for message in job.errors(case):
        assert words in message


def test_a_restart_after_a_death_continues_exactly(job):
    (restarted, whole, saves), (other, _, no_saves) = job.values(a_rank_dies)
    assert_identical(restarted, whole)
    assert_identical(other, whole)
    assert saves[0] > 20 and not no_saves


def test_passing_all_the_rows_on_every_rank_is_noticed(job):
    assert "the same data" in job.outcomes(unsplit_data)[0].warnings[0]


@pytest.mark.parametrize(
    ("case", "count"),
    [(batch_scaled_to_its_shard, 0), (frozen_weights_agree, 0), (equal_shards_counted_twice, 1)],
)
def test_what_may_be_meant_is_at_most_a_warning(job, case, count):
    job.values(case)
    assert ["several times" in x for x in job.outcomes(case)[0].warnings] == [True] * count


def test_only_rank_0_prints_and_warns(job):
    assert [bool(each.printed) for each in job.outcomes(compiled)] == [True, False]
    assert [len(each.warnings) for each in job.outcomes(batches_run_out)] == [1, 0]


@pytest.mark.parametrize("loss", [infer.RenyiELBO(), lambda model, guide, *args: 0.0])
def test_a_loss_that_is_not_a_sum_over_rows_is_refused(loss):
    with pytest.raises(PplDevicesError, match="sum over the rows"):
        run(None, loss=loss, shard_sites=["y"])


def test_in_a_plain_process_sharding_changes_nothing():
    assert_identical(run(None, policy=TRACED, shard_sites=["y"]), run(None, policy=TRACED))
