"""What users have pickled must keep opening. Never write these files again: add new ones.

They name private classes, so a class that moves needs an alias in its old place.
"""

import pickle
from pathlib import Path

import numpy as np
import pyro
import pytest
import torch
from pyro import poutine

from ppl_devices import DevicePolicy
from problems import posteriors

pytestmark = pytest.mark.filterwarnings("ignore:.*(divergence|R-hat)")


@pytest.fixture(scope="module")
def stored():
    """Made from the eight schools model."""
    return pickle.loads(Path(__file__).with_name("0.1.0.pickle").read_bytes())


def test_a_run_opens_and_resumes(stored):
    run = stored["run"]
    longer = stored["policy"].resume(run, extra_draws=2, progress=False)
    assert longer.samples["theta"].shape == (2, 7, 8)
    assert torch.equal(longer.samples["theta"][:, :5], run.samples["theta"])


def test_a_mode_opens(stored):
    y, sigma = posteriors.load("eight_schools").args
    pooled = (y / sigma**2).sum() / (1 / 25 + (1 / sigma**2).sum())
    assert stored["mode"].at_boundary == ("tau",)
    assert stored["mode"].values["mu"].item() == pytest.approx(pooled.item(), abs=1e-4)


def test_a_policy_and_a_wrap_open(stored):
    assert stored["policy"] == DevicePolicy("cpu", torch.float64, compile=False)
    trace = poutine.trace(stored["wrap"]).get_trace(*posteriors.load("eight_schools").args)
    assert trace.nodes["mu"]["value"].dtype == torch.float64


def test_a_sparse_matrix_opens():
    """PyTensor's own pickles open only in the major version that wrote them."""
    import pytensor

    name = f"0.1.0-sparse-pytensor{pytensor.__version__.partition('.')[0]}.pickle"
    stored = pickle.loads(Path(__file__).with_name(name).read_bytes())
    matrix, derived = stored["matrix"], stored["derived"]  # The second is 2 * matrix.T.
    assert matrix.get_value().toarray().tolist() == [[0, 2, 0], [1, 0, -3]]
    matrix.set_value(-matrix.get_value())
    product = pytensor.function([], derived @ np.ones(2), mode="FAST_COMPILE")
    assert product().tolist() == [-2, -4, 6]


def test_an_optimizer_that_was_loaded_and_pickled_before_its_first_step_keeps_its_state():
    optim = pickle.loads(Path(__file__).with_name("0.1.0-loaded-optimizer.pickle").read_bytes())
    location = pyro.param("AutoNormal.locs.z", torch.tensor(0.0)).unconstrained()
    location.grad = torch.tensor(1.0)
    optim([location])
    assert optim.optim_objs[location].state[location]["step"] == 2
