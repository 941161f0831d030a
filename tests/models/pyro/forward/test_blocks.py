import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ppl_devices import PplDevicesError
from ppl_devices.models.pyro.forward.blocks import map_draws
from tests.support import memory_in_use

CPU = torch.device("cpu")


@given(count=st.integers(1, 2100))
def test_every_draw_gets_its_own_result(count, device):
    draws = {"a": torch.arange(count)}
    result = map_draws(lambda draw: {"b": 2 * draw["a"]}, draws, count, device)
    assert torch.equal(result["b"], 2 * draws["a"])


def test_a_batch_that_differs_from_the_single_run_is_thrown_away():
    def fn(draw):
        try:
            return {"b": torch.tensor(draw["a"].item())}
        except RuntimeError:
            return {"b": torch.tensor(0.0)}

    draws = {"a": torch.arange(9.0)}
    assert torch.equal(map_draws(fn, draws, 9, CPU)["b"], draws["a"])


@pytest.mark.parametrize("source", ["torch", "in place", "numpy"])
def test_random_draws_are_never_shared_within_a_block(source):
    generator = np.random.default_rng(0)
    noise = {
        "torch": lambda: torch.normal(torch.zeros(()), torch.ones(())),
        "in place": lambda: torch.empty(()).normal_(),
        "numpy": lambda: torch.tensor(generator.normal()),
    }[source]
    assert len(map_draws(lambda _: {"b": noise()}, {}, 50, CPU, seed=0)["b"].unique()) == 50


@pytest.mark.slow
def test_blocks_shrink_until_they_fit_the_device(device, sim):
    calls = []

    def fn(draw):
        calls.append(1)
        return {"b": (draw["a"].to(device) * torch.ones(1000, device=device)).sum()}

    draws = {"a": torch.arange(1000.0)}
    with sim.memory_limit(memory_in_use(device) + 500_000):
        result = map_draws(fn, draws, 1000, device)

    assert torch.equal(result["b"], 1000 * draws["a"])
    assert len(calls) < 40


def test_a_result_whose_shape_changes_is_refused():
    with pytest.raises(PplDevicesError, match="must have one shape"):
        map_draws(lambda draw: {"b": torch.ones(int(draw["a"]))}, {"a": torch.arange(3)}, 3, CPU)


@pytest.mark.filterwarnings("error")
def test_batched_binomial_draws_follow_their_own_parameter():
    def fn(draw):
        return {"b": torch.binomial(torch.tensor(50.0), draw["p"])}

    draws = {"p": torch.tensor([0.0, 1.0]).repeat(5)}
    assert torch.equal(map_draws(fn, draws, 10, CPU, seed=0)["b"], 50 * draws["p"])
