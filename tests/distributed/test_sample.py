"""`sample` under torchrun. The truths are a closed form, and one process with all of the data."""

import contextlib
import itertools

import pyro
import pyro.distributions as dist
import pytest
import torch

from ppl_devices import DevicePolicy, PplDevicesError
from ppl_devices.nuts.block import BlockRun
from tests.distributed.launch import die, launch
from tests.inference.sampling.support import (
    COMPILED,
    Y,
    assert_moments,
    assert_same_draws,
    normal_mean,
    normal_mean_posterior,
    sample,
    short_runs,
)

pytestmark = [pytest.mark.slow, short_runs]
BRIEF = {"warmup": 22, "draws": 6, "chains": 3, "max_depth": 3}
BY_CHAINS, BY_SITES = {"shard_chains": True}, {"shard_sites": ["y"]}


def with_fitted_values(y):
    normal_mean(y)
    pyro.deterministic("own", y * pyro.sample("weight", dist.HalfNormal(1.0)))


def with_a_latent_a_row(y):
    with pyro.plate("row", len(y)):
        pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(0.0, 1.0)), 1.0), obs=y)


def with_a_prior_from_the_rows(y):
    mu = pyro.sample("mu", dist.Normal(y.mean(), 1.0))
    with pyro.plate("row", len(y)):
        pyro.sample("y", dist.Normal(mu, 1.0), obs=y)


def branching(y):
    normal_mean(y)
    if len(y) > 2 and pyro.sample("z", dist.Normal(0.0, 1.0)) > 0:
        pyro.factor("nothing", torch.zeros(()))


def uneven_chains(place):
    options = {"chains": 5, "warmup": 200, "draws": 400, "seed": None, "progress": True}
    return sample(COMPILED, normal_mean, Y, **options, **BY_CHAINS)


def many_chains(place):
    return sample(COMPILED, normal_mean, Y, **{**BRIEF, "chains": 33}, **BY_CHAINS)


def rows(place):
    options = {"chains": 24, "warmup": 60, "draws": 50, "progress": True}
    return sample(COMPILED, with_fitted_values, place.rows(Y), **options, **BY_SITES)


def on_the_device(place):
    policy, options = DevicePolicy(place.device), {**BRIEF, "warmup": 3, "draws": 2}
    return (
        sample(policy, normal_mean, Y, **options, **BY_CHAINS),
        sample(policy, normal_mean, place.rows(Y), **options, **BY_SITES),
    )


def resumed(place):
    found = []
    for y, shards in ((Y, BY_CHAINS), (place.rows(Y), BY_SITES)):
        kept = {"sites": "tw*", "thin": 2}
        part = sample(COMPILED, normal_mean, y, **{**BRIEF, "draws": 2}, **kept, **shards)
        options = {"model": normal_mean, "args": (y,), "progress": False, **shards}
        whole = sample(COMPILED, normal_mean, y, **{**BRIEF, "draws": 12}, **shards)
        found.append((COMPILED.resume(part, extra_draws=4, **options), whole))
    return found


def begun_alone(place):
    options = {**BRIEF, "warmup": 3, "checkpoint": place.folder / f"alone{place.rank}"}
    part = sample(COMPILED, with_fitted_values, Y, **{**options, "draws": 2})
    return part, sample(COMPILED, with_fitted_values, place.rows(Y), **options, **BY_SITES)


def other_data(place):
    sample(COMPILED, normal_mean, Y + 1e-3 * place.rank, **BRIEF, **BY_CHAINS)


def other_seeds(place):
    sample(COMPILED, normal_mean, Y, seed=place.rank, **BRIEF, **BY_CHAINS)


def too_few_chains(place):
    sample(COMPILED, normal_mean, Y, chains=1, **BY_CHAINS)


def other_priors(place):
    sample(COMPILED, with_a_prior_from_the_rows, place.rows(Y), **BRIEF, **BY_SITES)


def local_latents(place):
    sample(COMPILED, with_a_latent_a_row, Y[2 * place.rank :][:2], **BRIEF, **BY_SITES)


def other_parameters(place):
    sample(COMPILED, branching, place.rows(Y), **BRIEF, **BY_SITES)


def bad_rows_on_one_rank(place):
    y = place.rows(Y) * (torch.nan if place.rank else 1)
    sample(COMPILED, normal_mean, y, **BRIEF, **BY_SITES)


REFUSALS = {
    other_data: "different models or data",
    other_seeds: "seed is 0 on rank 0 and 1 on rank 1",
    too_few_chains: "a chain for each of the 2 ranks",
    other_priors: '"mu"',
    local_latents: '"z"',
    other_parameters: "z",
    bad_rows_on_one_rank: '"y"',
}


def restarted(place):
    """At the first start, rank 0 fails in one run and rank 1 is killed in the other."""
    advance, found = BlockRun.advance, []

    def fail():
        raise OSError("the node is lost")

    for y, shards, culprit, end in ((place.rows(Y), BY_SITES, 0, fail), (Y, BY_CHAINS, 1, die)):
        folder, batches = place.folder / f"{end.__name__}-{place.rank}", itertools.count()

        def ending(*args, culprit=culprit, end=end, batches=batches):
            if (place.restarts, place.rank, next(batches)) == (0, culprit, 15):
                end()
            return advance(*args)

        options = {"checkpoint": folder, "checkpoint_every": 0, **BRIEF, **shards}
        saved = COMPILED.load(folder).state.chains.iteration[0] if folder.exists() else None
        with pytest.MonkeyPatch.context() as patch, contextlib.suppress(OSError, PplDevicesError):
            patch.setattr(BlockRun, "advance", ending)
            run = sample(COMPILED, normal_mean, y, **options)
            found.append((saved, run, sample(COMPILED, normal_mean, y, **BRIEF, **shards)))
    return found


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    cases = [restarted, uneven_chains, many_chains, rows, on_the_device, resumed, begun_alone]
    return launch(
        [*cases, *REFUSALS], tmp_path_factory.mktemp("job"), second_device=True, restarts=1
    )


def test_uneven_chains_are_gathered_and_independent(job):
    run, other = job.values(uneven_chains)
    assert_same_draws(run, other)
    mu = run.samples["mu"]
    assert mu.shape == (5, 400) and torch.equal(run.samples["twice"], 2 * mu)
    assert (torch.corrcoef(mu) - torch.eye(5)).abs().max() < 0.3
    assert_moments(mu, *normal_mean_posterior(Y))
    assert len(run.state.chains.key.unique()) == 5


def test_the_rows_of_all_ranks_count_once(job):
    run, other = job.values(rows)
    assert_same_draws(run, other)
    assert_moments(run.samples["mu"], *normal_mean_posterior(Y))
    assert_moments(run.samples["weight"], (2 / torch.pi) ** 0.5, (1 - 2 / torch.pi) ** 0.5)
    assert run.samples.keys() == {"mu", "twice", "weight"}
    # One process with all of the data finds the same log density, and can go on.
    longer = COMPILED.resume(
        run, extra_draws=1, model=with_fitted_values, args=(Y,), progress=False
    )
    assert longer.samples["mu"].shape == (24, 51)


def test_only_rank_0_prints(job):
    for case in (uneven_chains, rows):
        first, second = job.outcomes(case)
        assert "Sampling" in first.printed and not second.printed and not second.warnings


def test_both_ways_follow_one_process_on_the_device(job):
    alone = sample(COMPILED, normal_mean, Y, **{**BRIEF, "warmup": 3, "draws": 2})
    for runs in job.values(on_the_device):
        for run in runs:
            assert run.engine.device.type != "cpu"
            torch.testing.assert_close(run.samples, alone.samples)


def test_a_shared_run_resumes_exactly_and_keeps_what_it_was_told_to(job):
    for pairs in job.values(resumed):
        for in_two_parts, whole in pairs:
            expected = {"twice": whole.samples["twice"][:, 1::2]}
            torch.testing.assert_close(in_two_parts.samples, expected, rtol=0, atol=0)


def test_ranks_continue_what_one_process_began_with_a_site_for_each_row(job):
    for part, run in job.values(begun_alone):
        assert part.samples.keys() - run.samples.keys() == {"own"}
        assert run.samples["mu"].shape == (3, 6)
        assert torch.equal(run.samples["mu"][:, :2], part.samples["mu"])


def test_many_chains_share_one_metric_across_the_ranks(job):
    alone = sample(COMPILED, normal_mean, Y, **{**BRIEF, "chains": 33})
    for run in job.values(many_chains):
        torch.testing.assert_close(run.samples, alone.samples)
        assert len(run.state.chains.metric.scale) == 1


@pytest.mark.parametrize("case", REFUSALS)
def test_every_rank_is_told_what_is_wrong(job, case):
    for message in job.errors(case):
        assert REFUSALS[case] in message


def test_a_restart_continues_from_what_rank_0_saved(job):
    first, second = job.values(restarted)
    assert len(first) == len(second) == 2
    for (saved, run, whole), (nothing, same, _) in zip(first, second, strict=True):
        assert 0 < saved < BRIEF["warmup"] + BRIEF["draws"] and nothing is None
        assert_same_draws(run, whole)
        assert_same_draws(same, whole)
    assert not list(job.folder.glob("*-1"))
