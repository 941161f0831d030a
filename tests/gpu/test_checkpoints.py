"""Checkpoints of work that is captured, still queued, or drawn from CUDA's generator."""

import pyro
import pytest
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoNormal

from ppl_devices import DevicePolicy
from problems import posteriors
from tests.inference.fitting.support import X, Y, adam, fit, regression
from tests.inference.sampling.support import assert_same_draws, sample, short_runs
from tests.inference.sampling.test_restart import killed_after


def test_saving_waits_for_the_stream_and_makes_no_second_copy(policy, device, keep_busy, tmp_path):
    draws = torch.zeros(4, 2**22, device=device).add_(1).T
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    keep_busy()
    policy.save({"x": draws.add_(1)}, tmp_path / "draws")
    assert torch.cuda.max_memory_allocated() - before < draws.nbytes / 2
    loaded = policy.load(tmp_path / "draws")["x"]
    assert loaded.device == device and loaded.eq(2).all()


def test_svi_goes_on_with_cudas_noise_and_opens_on_the_cpu(policy, tmp_path):
    def fresh(policy):
        pyro.clear_param_store()
        return policy.move(SVI(regression, AutoNormal(regression), adam(), Trace_ELBO()))

    def steps(svi):
        return [svi.step(X, Y) for _ in range(5)]

    svi = fresh(policy)
    steps(svi)
    policy.save(svi, tmp_path / "svi")
    median = svi.guide.median()["weights"].tolist()
    expected = steps(svi)
    assert steps(policy.load(tmp_path / "svi", into=fresh(policy))) == expected

    host = DevicePolicy("cpu")
    host.load(tmp_path / "svi", into=fresh(host))
    assert pyro.param("AutoNormal.locs.weights").is_cpu
    assert pyro.param("AutoNormal.locs.weights").tolist() == median


@short_runs
def test_a_compiled_run_that_was_stopped_ends_as_if_it_never_was(compiled, tmp_path):
    model, args, _ = posteriors.load("radon")
    options = {"chains": 3, "warmup": 30, "draws": 10, "max_depth": 4}
    with killed_after(3):
        sample(compiled, model, *args, checkpoint=tmp_path, checkpoint_every=0, **options)
    run = sample(compiled, model, *args, checkpoint=tmp_path, **options)
    assert (run.engine.kind, run.engine.reason) == ("compiled", None)
    assert_same_draws(run, sample(compiled, model, *args, **options))
    assert_same_draws(run, DevicePolicy("cpu").load(tmp_path))


@pytest.mark.parametrize("saves", [2, 5])
def test_a_compiled_fit_that_was_stopped_ends_as_if_it_never_was(saves, compiled, tmp_path):
    model, args, _ = posteriors.load("radon")

    def fitted(**options):
        pyro.clear_param_store()
        return fit(compiled, model, AutoNormal(model), args, steps=800, seed=0, **options)

    with killed_after(saves):
        fitted(checkpoint=tmp_path, checkpoint_every=0)
    found, expected = fitted(checkpoint=tmp_path), fitted()
    assert (found.engine.kind, found.engine.reason) == ("compiled", None)
    assert torch.equal(found.losses, expected.losses)
    torch.testing.assert_close(found.params, expected.params, rtol=0, atol=0)
