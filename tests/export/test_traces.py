import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import Predictive

from ppl_devices import PplDevicesError, PplDevicesWarning, to_arviz
from tests.export.support import (
    assert_close,
    regression,
    regression_data,
    regression_draws,
    regression_log_likelihood,
)


def trace_of(model, *args):
    return poutine.trace(model).get_trace(*args)


@pytest.mark.parametrize("shape", [(), (3,), (2, 3)])
def test_traces_become_draws_and_lists_of_them_chains(shape, policy):
    x, y = regression_data()
    model = policy.wrap(poutine.scale(regression, 2.0))
    chains, draws = (1, 1, *shape)[-2:]
    traces = [[trace_of(model, x, y) for _ in range(draws)] for _ in range(chains)]
    last = traces[-1][-1]
    keys = set(last.nodes["y"])

    result = to_arviz([last, traces[0], traces][len(shape)])

    assert set(last.nodes["y"]) == keys
    assert result.posterior["mean"].dims == ("chain", "draw", "row")
    assert result.posterior["mean"].shape == (chains, draws, 6)
    assert_close(result.posterior["beta"][-1, -1], last.nodes["beta"]["value"])
    assert_close(result.log_likelihood["y"], regression_log_likelihood(result.posterior, x, y))
    assert_close(result.sample_stats["lp"][-1, -1], last.log_prob_sum())
    assert_close(result.observed_data["y"], y)


def test_conditioned_sites_are_draws_not_data():
    x, y = regression_data()
    draws = regression_draws(3)
    traces = [
        trace_of(poutine.condition(regression, {k: v[i] for k, v in draws.items()}), x, y)
        for i in range(3)
    ]
    with pytest.warns(PplDevicesWarning, match="poutine.condition"):
        alone = to_arviz(traces)

    for result in (alone, to_arviz(traces, model=regression)):
        assert (
            list(result.observed_data.data_vars) == list(result.log_likelihood.data_vars) == ["y"]
        )
        assert_close(result.log_likelihood["y"][0], regression_log_likelihood(draws, x, y))


def test_an_enumerated_trace_needs_its_model():
    def model():
        p = pyro.sample("p", dist.Beta(2.0, 2.0))
        with pyro.plate("row", 2):
            k = pyro.sample("k", dist.Bernoulli(p), infer={"enumerate": "parallel"})
            pyro.sample("y", dist.Bernoulli(0.5 * k + 0.25), obs=torch.ones(2))

    trace = trace_of(poutine.enum(model, first_available_dim=-2))
    with pytest.raises(PplDevicesError, match="Pass model="):
        to_arviz(trace)
    expected = (0.5 * trace.nodes["p"]["value"] + 0.25).log().expand(1, 1, 2)
    assert_close(to_arviz(trace, model=model).log_likelihood["y"], expected)


def test_traces_that_do_not_line_up_are_refused():
    def subsampled():
        with pyro.plate("row", 100, subsample_size=5):
            pyro.sample("z", dist.Normal(0.0, 1.0))

    data = regression_data()
    one = trace_of(regression, *data)
    vectorized = Predictive(subsampled, num_samples=2).get_vectorized_trace()
    for traces, message in [
        ([trace_of(subsampled), trace_of(subsampled)], "other rows"),
        ([one, trace_of(subsampled)], "differ in the sites"),
        ([[one], [one, one]], "same number"),
        (vectorized, "Export the Predictive itself"),
    ]:
        with pytest.raises(PplDevicesError, match=message):
            to_arviz(traces)
